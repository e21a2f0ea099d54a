//! Drives a [`ClientSession`] and a [`ServerSearch`], as `lock::client`'s driver and threads do.

use std::sync::Arc;
use std::time::Duration;

use super::channel::SimulatedChannel;
use super::coverage::Path;
use super::env::Env;
use super::event::{Event, Job, MS, Pid, Wire, endpoint};
use super::host::CLIENT_DRIFT;
use super::plan::StoreKind;
use super::program_state::LockProgram;
use crate::lock::client::search::{ProbeResult, ProbeStep, ProbeVerdict, ServerSearch};
use crate::lock::client::session::{
    Binding, CallTag, Callback, ClientSession, DueCallback, Patience, Postponed, SessionOptions,
};
use crate::lock::protocol::messages::{self, Message, Profile, STAT};
use crate::rpc::protocol::marshal::Raw;
use crate::rpc::protocol::wire::{self, Answer};
use crate::sys::Time;
use crate::{ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientKind {
    Leased,
    Unleased,
    /// Makes no offer in bind, and so speaks the lab's protocol.
    Classic,
    /// Only breaks locks, and watches a leader.
    Operator,
}

pub struct ClientProcess {
    pub pid: Pid,
    pub kind: ClientKind,
    pub caches: bool,
    pub fails_on_deadlock: bool,
    pub session: ClientSession,
    pub program: LockProgram,
    pub channel: Option<SimulatedChannel>,
    binding: Option<Binding>,
    search: ServerSearch,
    probe: Option<SimulatedChannel>,
    probe_until: Time,
}

impl ClientProcess {
    pub fn start(env: &mut Env, kind: ClientKind) -> Self {
        let pid = env.add_host(CLIENT_DRIFT);
        env.hosts[pid].local |= env.plan.favours_words;
        let caches =
            matches!(kind, ClientKind::Leased | ClientKind::Unleased) && env.chance(env.plan.cache_rate);
        let lease = (kind == ClientKind::Leased).then(|| Duration::from_millis(env.rng.u64(500..2500)));
        let profile = Profile { lease, cache: caches, pid: pid as u32, ..Profile::default() };
        trace!(env, "p{pid} is {kind:?}, {profile:?}");
        let patience = Duration::from_millis(env.rng.u64(300..3000));
        let mut servers: Vec<_> = (0..env.plan.server_count()).map(endpoint).collect();
        env.rng.shuffle(&mut servers);
        env.set_alarm(pid, Time::ZERO);
        let mut folder = None;
        if matches!(kind, ClientKind::Leased | ClientKind::Unleased) && env.chance(env.plan.file_rate) {
            trace!(env, "p{pid} has files");
            env.hosts[pid].has_files = true;
            folder = Some(Arc::new(env.folder.for_process(pid)) as _);
        }
        let fails_on_deadlock =
            kind != ClientKind::Classic && (env.plan.single_owners || env.chance(env.plan.terms_rate / 2));
        let has_files = folder.is_some();
        let options = SessionOptions {
            profile,
            folder,
            has_files,
            patience: Patience { time: patience, waits_out_outages: env.rng.bool(), server_leaves: false },
            releases_async: env.rng.bool(),
            fails_on_deadlock,
        };
        let (now, postponed) = (env.clock(pid), Postponed::slowed_to(Duration::from_micros(env.plan.pace)));
        let inbox =
            (env.hosts[pid].local && kind != ClientKind::Classic && !has_files).then(|| env.pools.inbox(pid));
        let mut session = ClientSession::new(now, options, inbox, postponed);
        if caches || env.chance(700) {
            session.expect(Callback::Loss);
        }
        if caches {
            session.expect(Callback::Return);
        }
        Self {
            pid,
            kind,
            caches,
            fails_on_deadlock,
            session,
            program: LockProgram::default(),
            channel: None,
            binding: None,
            search: ServerSearch::new(servers, Some(patience)),
            probe: None,
            probe_until: Time::ZERO,
        }
    }

    pub fn on_event(&mut self, env: &mut Env, event: Event) {
        let now = env.clock(self.pid);
        match event {
            Event::Frame(wire, frame) => self.on_frame(env, wire, &frame.bytes),
            Event::Closed(wire) => {
                for channel in self.channel.iter_mut().chain(&mut self.probe) {
                    if channel.wire == Some(wire) {
                        channel.disconnect(env);
                    }
                }
            }
            Event::Alarm => {
                self.session.tick(now);
                self.pump(env);
                self.session.set_trouble(
                    self.search.is_wanted(now, &self.session).then(|| ErrorKind::Timeout.into()),
                );
            }
            Event::Job(job) => self.run_job(env, job),
            Event::Store(_) | Event::Etcd(_) | Event::ProcessDied(_) => unreachable!("those are for servers"),
        }
        self.finish_turn(env);
    }

    pub fn finish_turn(&mut self, env: &mut Env) {
        self.pump(env);
        self.advance_close(env);
        if !env.hosts[self.pid].alive {
            return;
        }
        let mut due = self.advance_search(env).min(self.session.next_deadline());
        for channel in self.channel.iter_mut().chain(&mut self.probe) {
            due = due.min(channel.advance(env));
        }
        env.set_alarm(self.pid, due);
    }

    pub fn pump(&mut self, env: &mut Env) {
        loop {
            for (tag, procedure, arguments) in self.session.take_calls(env.clock(self.pid)) {
                let message = Message::parse(procedure, &arguments);
                trace!(env, "p{} calls {tag:?}: {message:?}", self.pid);
                if matches!(message, Ok(Message::ClassicAcquire { .. })) && env.mishap(30) {
                    let wait = env.span(1000 * MS);
                    env.schedule(wait, self.pid, Event::Job(Job::GiveUp(tag)));
                }
                let channel = self.channel.as_mut().expect("a call is made to a server");
                channel.begin(env, tag, procedure, &Raw(&arguments));
            }
            if let Some(notice) = self.session.next_callback() {
                trace!(env, "p{} {notice:?}", self.pid);
                let DueCallback { callback, name, token, gives_back } = notice;
                match callback {
                    Callback::Loss => self.on_loss(env, name, token, gives_back),
                    Callback::Return => self.on_return(env, name, token),
                }
            } else if let Some((id, recipient, result)) = self.session.next_result() {
                trace!(env, "p{} {id:?} ends with {result:?}", self.pid);
                if !recipient.is_nobody() {
                    self.on_finished(env, id, result);
                }
            } else {
                break;
            }
        }
        self.session.set_down_since(self.channel.as_ref().and_then(SimulatedChannel::down_since));
    }

    /// The lab's client times out in silence, and so may strand a lock.
    pub fn give_up(&mut self, env: &mut Env, tag: CallTag) {
        if self.channel.as_mut().is_some_and(|channel| channel.abandon(tag)) {
            self.program.careless = true;
            self.session.receive(env.clock(self.pid), tag, Err(ErrorKind::Timeout.into()));
        }
    }

    /// The number by which a server's status lists what this client answers for.
    pub fn party(&self) -> Option<u64> {
        match self.binding {
            Some(Binding::Classic { clt, .. }) => self.session.server().binding().and(Some(clt.into())),
            _ => self.session.id().map(|(id, _)| id.0),
        }
    }

    fn on_frame(&mut self, env: &mut Env, wire: Wire, frame: &[u8]) {
        let is_on_wire = |channel: &&mut SimulatedChannel| channel.wire == Some(wire);
        if let Some(channel) = self.channel.as_mut().filter(is_on_wire) {
            let Some((tag, answer)) = channel.receive(frame) else { return };
            trace!(env, "p{} hears for {tag:?}: {answer:?}", self.pid);
            let forgotten = answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::Forgotten);
            assert!(!forgotten || env.plan.forgetful, "a reply was forgotten while its call was pending");
            env.coverage.reach_if(forgotten, Path::CallerForgotten);
            let was_valid = self.kind == ClientKind::Leased
                && self.session.id().is_some_and(|(_, until)| env.clock(self.pid) < until);
            let evicted = self.session.id().is_some_and(|(id, _)| env.oracle.is_evicted(id));
            self.session.receive(env.clock(self.pid), tag, answer);
            let lost = self.session.holds().has_loss_to_report();
            let disowned = was_valid && lost && self.session.id().is_none();
            assert!(
                !disowned || forgotten || evicted || env.plan.store == StoreKind::None,
                "a valid lease was disowned"
            );
            // A program can do no better with a classic server that has forgotten it.
            self.program.closing |= forgotten && self.kind == ClientKind::Classic;
        } else if let Some((_, answer)) =
            self.probe.as_mut().filter(is_on_wire).and_then(|it| it.receive(frame))
        {
            self.on_probe_answer(env, answer);
        }
    }

    /// Returns when to call it again.
    fn advance_search(&mut self, env: &mut Env) -> Time {
        let now = env.clock(self.pid);
        if let Some(probe) = &self.probe {
            if probe.down_since().is_some() {
                self.end_probe(env, Err(ErrorKind::Unreachable.into()));
            } else if self.probe_until <= now {
                self.end_probe(env, Err(ErrorKind::Timeout.into()));
            } else {
                return self.probe_until;
            }
        }
        match self.search.poll(now, &self.session) {
            ProbeStep::Wait(until) => until,
            ProbeStep::Probe { server, timeout } => {
                let address = (0..2).find(|&address| endpoint(address) == server).expect("it is a server's");
                let mut probe = SimulatedChannel::new(env, self.pid, address);
                let offer = if self.kind == ClientKind::Classic { 0 } else { probe.calls.bind_argument() };
                probe.begin(env, CallTag::default(), wire::BIND, &offer);
                (self.probe, self.probe_until) = (Some(probe), now + timeout);
                self.probe_until
            }
        }
    }

    fn on_probe_answer(&mut self, env: &mut Env, answer: Result<Answer<'_>>) {
        let probe = self.probe.as_mut().expect("it was answered");
        let found = match answer {
            Err(error) => Err(error),
            Ok(answer) if probe.calls.is_bound() => answer.decode().and_then(|it| ProbeResult::greeted(&it)),
            Ok(answer) => {
                probe.calls.bound(answer).expect("it is bind's result");
                if probe.calls.is_extended() {
                    let hello = Message::Hello { version: messages::VERSION };
                    return probe.begin(env, CallTag::default(), messages::HELLO, &hello);
                }
                Ok(ProbeResult::Active(Binding::Classic { clt: probe.nonce, stat_procedure: STAT }))
            }
        };
        env.coverage.reach_if(matches!(found, Ok(ProbeResult::Standby(Some(_)))), Path::Redirected);
        self.end_probe(env, found);
    }

    fn end_probe(&mut self, env: &mut Env, found: Result<ProbeResult>) {
        let now = env.clock(self.pid);
        let mut unwanted = self.probe.take();
        match self.search.probed(now, &mut self.session, found) {
            ProbeVerdict::Connect => {
                let binding = self.session.server().binding().expect("it has connected");
                trace!(env, "p{} now uses {binding:?}", self.pid);
                std::mem::swap(&mut self.channel, &mut unwanted);
                if self.binding.replace(binding).is_none() {
                    self.start_threads(env);
                }
            }
            ProbeVerdict::Redial => {
                env.coverage.reach(Path::SilentConnectionCut);
                self.channel.as_mut().expect("the session is bound").redial(env);
            }
            // This program tries again until it has a client.
            ProbeVerdict::Discard | ProbeVerdict::GiveUp(_) => {}
        }
        if let Some(channel) = unwanted {
            channel.close(env);
        }
    }
}
