//! Drives a [`Session`], as `lock::client`'s driver, lease thread and search do.

use std::time::Duration;

use super::channel::Channel;
use super::coverage::Path;
use super::env::Env;
use super::event::{Event, Job, MS, Pid, Wire};
use super::host::CLIENT_DRIFT;
use super::plan::StoreKind;
use super::program::Program;
use crate::lock::client::session::{Binding, Output, Session};
use crate::lock::protocol::messages::{self, Greeting, Message, Profile, STAT};
use crate::rpc::client::calls::Tag;
use crate::rpc::protocol::wire::{self, Answer};
use crate::sys::Time;
use crate::{ErrorKind, Result};

const PROBE_TIME: Duration = Duration::from_millis(750);
const SEARCH_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Leased,
    Unleased,
    /// Makes no offer in bind, and so speaks the lab's protocol.
    Classic,
    /// Only breaks locks.
    Operator,
}

pub struct Client {
    pub pid: Pid,
    pub kind: Kind,
    pub caches: bool,
    pub session: Session,
    pub program: Program,
    pub channel: Option<Channel>,
    link: Option<Binding>,
    probe: Option<Channel>,
    /// When the probe is given up, or else when the next may start.
    search_at: Time,
    probes: usize,
}

impl Client {
    pub fn start(env: &mut Env, kind: Kind) -> Self {
        let pid = env.add_host(CLIENT_DRIFT);
        let caches = matches!(kind, Kind::Leased | Kind::Unleased) && env.chance(env.plan.cache_rate);
        let lease = (kind == Kind::Leased).then(|| Duration::from_millis(env.rng.u64(500..2500)));
        let profile = Profile { lease, cache: caches, pid: pid as u32, ..Profile::default() };
        trace!(env, "p{pid} is {kind:?}, {profile:?}");
        let patience = Duration::from_millis(env.rng.u64(300..3000));
        env.set_alarm(pid, Time::ZERO);
        Self {
            pid,
            kind,
            caches,
            session: Session::new(env.clock(pid), profile, patience),
            program: Program::default(),
            channel: None,
            link: None,
            probe: None,
            search_at: Time::ZERO,
            probes: env.rng.usize(..2),
        }
    }

    pub fn on_event(&mut self, env: &mut Env, event: Event) {
        let now = env.clock(self.pid);
        match event {
            Event::Frame(wire, frame) => self.on_frame(env, wire, &frame.bytes),
            Event::Closed(wire) => {
                let channels = self.channel.iter_mut().chain(&mut self.probe);
                channels
                    .filter(|channel| channel.wire == Some(wire))
                    .for_each(|channel| channel.disconnect(env));
            }
            Event::Alarm => self.session.tick(now),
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
        let searching = self.search(env);
        let mut due = self.session.next_deadline().min(if searching { self.search_at } else { Time::NEVER });
        for channel in self.channel.iter_mut().chain(&mut self.probe) {
            due = due.min(channel.advance(env));
        }
        env.set_alarm(self.pid, due);
    }

    pub fn pump(&mut self, env: &mut Env) {
        while let Some(output) = self.session.next_output() {
            trace!(env, "p{} {output:?}", self.pid);
            match output {
                Output::Call(tag, message) => {
                    if matches!(message, Message::ClassicAcquire { .. }) && env.mishap(30) {
                        let wait = env.span(1000 * MS);
                        env.schedule(wait, self.pid, Event::Job(Job::GiveUp(tag)));
                    }
                    let channel = self.channel.as_mut().expect("a call is made on a link");
                    channel.begin(env, tag, message.procedure(), &message);
                }
                Output::Finished(id, result) => self.on_finished(env, id, result),
                Output::Lost { name, token, broken } => self.on_loss(env, name, token, broken),
                Output::Returning { name, token } => self.on_return(env, name, token),
            }
        }
        self.session.set_down_since(self.channel.as_ref().and_then(Channel::down_since));
    }

    /// The lab's client times out in silence, and so may strand a lock.
    pub fn give_up(&mut self, env: &mut Env, tag: Tag) {
        if self.channel.as_mut().is_some_and(|channel| channel.abandon(tag)) {
            self.program.careless = true;
            self.session.receive(env.clock(self.pid), tag, Err(ErrorKind::Timeout.into()));
        }
    }

    /// The number by which a server's status lists what this client answers for.
    pub fn party(&self) -> Option<u64> {
        match self.link {
            Some(Binding::Classic { clt, .. }) => self.session.is_bound().then_some(clt.into()),
            _ => self.session.id(),
        }
    }

    fn on_frame(&mut self, env: &mut Env, wire: Wire, frame: &[u8]) {
        let is_on_wire = |channel: &&mut Channel| channel.wire == Some(wire);
        if let Some(channel) = self.channel.as_mut().filter(is_on_wire) {
            let Some((tag, answer)) = channel.receive(frame) else { return };
            trace!(env, "p{} hears for {tag}: {answer:?}", self.pid);
            let forgotten = answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::Forgotten);
            assert!(!forgotten || env.plan.forgetful, "a reply was forgotten while its call was pending");
            env.coverage.reach_if(forgotten, Path::CallerForgotten);
            let was_valid = self.kind == Kind::Leased && self.session.has_valid_lease(env.clock(self.pid));
            let evicted = self.session.id().is_some_and(|id| env.oracle.is_evicted(id));
            self.session.receive(env.clock(self.pid), tag, answer);
            let lost = self.session.has_loss_to_report();
            let disowned = was_valid && lost && self.session.id().is_none();
            assert!(
                !disowned || forgotten || evicted || env.plan.store == StoreKind::None,
                "a valid lease was disowned"
            );
            // A program can do no better with a classic server that has forgotten it.
            self.program.closing |= forgotten && self.kind == Kind::Classic;
        } else if let Some((_, answer)) =
            self.probe.as_mut().filter(is_on_wire).and_then(|it| it.receive(frame))
        {
            self.on_probe_answer(env, answer);
        }
    }

    /// Asks one server after another. False if there is no need.
    fn search(&mut self, env: &mut Env) -> bool {
        let now = env.clock(self.pid);
        if self.probe.as_ref().is_some_and(|probe| self.search_at <= now || probe.down_since().is_some()) {
            self.end_probe(env);
        }
        let on_classic_server = self.kind == Kind::Classic && self.session.is_bound();
        let wanted = self.link.is_none() || (self.session.wants_server(now) && !on_classic_server);
        if wanted && self.probe.is_none() && self.search_at <= now {
            self.probes += 1;
            let address = if env.plan.store == StoreKind::Replicated { self.probes % 2 } else { 0 };
            let mut probe = Channel::new(env, self.pid, address);
            let offer = if self.kind == Kind::Classic { 0 } else { probe.calls.bind_argument() };
            probe.begin(env, 0, wire::BIND, &offer);
            (self.probe, self.search_at) = (Some(probe), now + PROBE_TIME);
        }
        wanted || self.probe.is_some()
    }

    fn on_probe_answer(&mut self, env: &mut Env, answer: Result<Answer<'_>>) {
        let (Some(probe), Ok(answer)) = (&mut self.probe, answer) else { return self.end_probe(env) };
        let link = if probe.calls.is_bound() {
            Binding::greeted(&answer.decode::<Greeting>().expect("it is a greeting"))
                .expect("it has a version")
        } else {
            probe.calls.bound(answer).expect("it is bind's result");
            if probe.calls.is_extended() {
                return probe.begin(env, 0, messages::HELLO, &Message::Hello { version: messages::VERSION });
            }
            Some(Binding::Classic { clt: probe.nonce, stat_procedure: STAT })
        };
        link.into_iter().for_each(|link| self.adopt(env, link));
        self.end_probe(env);
    }

    fn adopt(&mut self, env: &mut Env, link: Binding) {
        let now = env.clock(self.pid);
        if self.link != Some(link) || !self.session.is_bound() {
            trace!(env, "p{} now uses {link:?}", self.pid);
            std::mem::replace(&mut self.channel, self.probe.take())
                .into_iter()
                .for_each(|old| old.close(env));
            if self.link.replace(link).is_none() {
                self.start_threads(env);
            }
            self.session.connect(now, link);
        } else if self.session.wants_server(now) {
            env.coverage.reach(Path::SilentConnectionCut);
            self.channel.iter_mut().for_each(|channel| channel.redial(env));
        }
    }

    fn end_probe(&mut self, env: &mut Env) {
        self.probe.take().into_iter().for_each(|probe| probe.close(env));
        self.search_at = env.clock(self.pid) + SEARCH_PAUSE;
    }
}
