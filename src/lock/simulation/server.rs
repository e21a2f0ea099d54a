//! Drives the [`ReplyCache`] and the [`LockManager`], as `rpc::server` and `lock::server::service` do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::coverage::Path;
use super::env::{Env, Event, Pid};
use super::network::{Address, Frame, Wire};
use super::plan::StoreKind;
use super::store::StoreStep;
use crate::limits::MAX_CLIENTS;
use crate::lock::protocol::messages::{self, Greeting, Message, OK, SessionId, Term};
use crate::lock::protocol::report::Metrics;
use crate::lock::server::manager::{Effect, LockManager};
use crate::lock::server::store::Change;
use crate::rpc::Encode;
use crate::rpc::protocol::marshal::Raw;
use crate::rpc::protocol::wire::{self, ReplyHeader, RequestHeader};
use crate::rpc::server::reply_cache::{CallId, ConnectionId, Notice, ReplyCache, Transmit};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{ErrorKind, Map};

const SWEEP_PAUSE: Duration = Duration::from_secs(100);

pub struct Serving {
    pub term: Term,
    pub manager: LockManager,
    pub unwritten: Vec<Change>,
    pub writing: bool,
    /// Each is owed one answer, unless its caller gives up.
    unanswered: BTreeMap<CallId, Message>,
    watched: BTreeMap<SessionId, Pid>,
}

pub struct Server {
    pub pid: Pid,
    pub serving: Option<Serving>,
    pub serve_until: Time,
    reply_cache: ReplyCache,
    peers: Map<Wire, Arc<Peer>>,
    sweep_at: Time,
}

struct Sockets<'a>(&'a mut Env, Pid);

impl Transmit for Sockets<'_> {
    fn transmit(&mut self, connection: ConnectionId, header: ReplyHeader, body: &[u8]) {
        let mut bytes = Vec::with_capacity(wire::HEADER_BYTES + body.len());
        wire::write_frame(&mut bytes, &header, &Raw(body)).expect("replies are small");
        self.0.send(self.1, connection as Wire, Frame { bytes, serial: 0 });
    }
}

impl Server {
    pub fn start(env: &mut Env, address: Address) -> Self {
        let pid = env.add_host();
        trace!(env, "p{pid} is a server at address {address}");
        env.network.listeners[address] = Some(pid);
        env.schedule(0, pid, Event::Store(StoreStep::Campaign));
        // Server nonces differ, but the client nonces that two servers issue are the same.
        let reply_cache = ReplyCache::with_client_limit(
            (pid as u64 + 1) << 16,
            if env.plan.forgetful { env.plan.client_count + 2 } else { MAX_CLIENTS },
        );
        let sweep_at = env.clock(pid) + SWEEP_PAUSE;
        Self { pid, serving: None, serve_until: Time::ZERO, reply_cache, peers: Map::default(), sweep_at }
    }

    pub fn on_event(&mut self, env: &mut Env, event: Event) {
        let now = env.clock(self.pid);
        if self.serving.is_some() && now >= self.serve_until {
            env.coverage.reach(Path::LeaderLapsed);
            self.end_term(env);
        }
        match event {
            Event::Frame(wire, frame) if env.network.is_open(wire, self.pid) => {
                self.on_frame(env, wire, &frame)
            }
            Event::Closed(wire) if env.network.is_open(wire, self.pid) => {
                trace!(env, "p{} sees wire {wire} close", self.pid);
                env.hang_up(self.pid, wire);
                self.reply_cache.disconnected(now, wire as ConnectionId);
            }
            Event::Store(step) => self.on_store_step(env, step),
            Event::ProcessDied(pid) => self.on_process_died(env, pid),
            _ => {}
        }
        if env.hosts[self.pid].alive {
            self.finish_turn(env);
        }
    }

    pub fn begin_term(&mut self, env: &mut Env) {
        let (term, durable) = (env.store.term, env.plan.store != StoreKind::None);
        trace!(env, "p{} begins term {term} from {:?}", self.pid, env.store.snapshot);
        env.oracle.term_began(durable);
        // With a store, tokens must rise even if the date is of no help.
        let (floor, snapshot) = if durable { (0, Some(env.store.snapshot.clone())) } else { (env.now, None) };
        self.serving = Some(Serving {
            term,
            manager: LockManager::new(env.clock(self.pid), term, floor, snapshot, Metrics::default()),
            unwritten: Vec::new(),
            writing: false,
            unanswered: BTreeMap::new(),
            watched: BTreeMap::new(),
        });
    }

    pub fn end_term(&mut self, env: &mut Env) {
        trace!(env, "p{} stands down", self.pid);
        self.serving.iter_mut().for_each(|serving| serving.manager.resign(&ErrorKind::Standby.into()));
        self.carry_out_effects(env);
        self.check_all_answered();
        self.serving = None;
    }

    pub fn crash(&mut self, env: &mut Env) {
        let in_grace = self.serving.take().is_some_and(|serving| serving.manager.report().recovering);
        env.coverage.reach_if(in_grace, Path::CrashDuringGrace);
        env.exit(self.pid);
    }

    pub fn check_all_answered(&self) {
        let unanswered: Vec<_> = self.serving.iter().flat_map(|serving| &serving.unanswered).collect();
        assert!(unanswered.is_empty(), "calls were never answered: {unanswered:?}");
    }

    fn on_frame(&mut self, env: &mut Env, wire: Wire, frame: &Frame) {
        let now = env.clock(self.pid);
        let (header, arguments) = wire::split_frame::<RequestHeader>(&frame.bytes);
        let duplicates = self.reply_cache.duplicates;
        let call = self.reply_cache.receive(
            now,
            wire as ConnectionId,
            header,
            arguments,
            &mut Sockets(env, self.pid),
        );
        env.coverage.reach_if(self.reply_cache.duplicates > duplicates, Path::DuplicateRecognised);
        self.pass_on_notices(env);
        let Some(call) = call.filter(|_| header.procedure != wire::BIND) else { return };
        let message = Message::parse(header.procedure, arguments).expect("our own messages parse");
        let client = env.network.client_of(wire);
        trace!(env, "p{} runs {message:?} of p{client}, wire {wire}, {call:?}", self.pid);
        env.oracle.call_runs(frame.serial, &message);
        match (&message, &mut self.serving) {
            (Message::Hello { .. }, serving) => {
                let term = serving.as_ref().map(|serving| serving.term);
                self.reply(env, call, OK, &Greeting { version: messages::VERSION, term, leader: None });
            }
            (_, Some(serving)) => {
                let pid = env.hosts[client].local.then_some(client as u32);
                let peer =
                    self.peers.entry(wire).or_insert_with(|| Arc::new(Peer { pid, ..Peer::default() }));
                serving.unanswered.insert(call, message.clone());
                serving.manager.handle(now, call, peer, message);
            }
            (_, None) => {
                self.reply_cache.fail(now, call, &ErrorKind::Standby.into(), &mut Sockets(env, self.pid))
            }
        }
        self.carry_out_effects(env);
    }

    fn on_process_died(&mut self, env: &mut Env, pid: Pid) {
        let Some(Serving { manager, watched, .. }) = &mut self.serving else { return };
        for (&session, _) in watched.iter().filter(|&(_, &watched)| watched == pid) {
            env.coverage.reach(Path::ProcessDeathSeen);
            manager.process_died(env.clock(self.pid), session);
        }
    }

    pub fn finish_turn(&mut self, env: &mut Env) {
        let now = env.clock(self.pid);
        if self.sweep_at <= now {
            self.sweep_at = now + SWEEP_PAUSE;
            self.reply_cache.sweep(now);
        }
        self.carry_out_effects(env);
        self.pass_on_notices(env);
        let mut due = self.sweep_at;
        if let Some(Serving { manager, .. }) = &mut self.serving {
            if manager.next_deadline() <= now {
                let expiries = manager.metrics.expiries;
                manager.tick(now, now);
                env.coverage.reach_if(manager.metrics.expiries > expiries, Path::LeaseRanOut);
            }
            due = due.min(manager.next_deadline()).min(self.serve_until);
        }
        self.carry_out_effects(env);
        self.start_writing(env);
        env.set_alarm(self.pid, due);
    }

    fn pass_on_notices(&mut self, env: &mut Env) {
        while let Some(notice) = self.reply_cache.next_notice() {
            let Some(serving) = &mut self.serving else { continue };
            serving.manager.notice(env.clock(self.pid), notice);
            self.carry_out_effects(env);
            let Some(Serving { unanswered, .. }) = &mut self.serving else { continue };
            match notice {
                Notice::GaveUp(call) => {
                    env.coverage.reach_if(unanswered.remove(&call).is_some(), Path::CallGivenUp)
                }
                Notice::Gone(caller) => unanswered.retain(|call, _| call.caller != caller),
                Notice::Absent(_) | Notice::Present(_) => {}
            }
        }
    }

    fn carry_out_effects(&mut self, env: &mut Env) {
        while let Some(serving) = &mut self.serving
            && let Some(effect) = serving.manager.next_effect()
        {
            trace!(env, "p{}   {effect:?}", self.pid);
            match effect {
                Effect::Reply { call, status, result } => {
                    if let Some(message) = serving.unanswered.remove(&call) {
                        env.server_answers(call, &message, status, &result);
                    }
                    self.reply(env, call, status, &result);
                }
                Effect::Fail { call, error } => {
                    serving.unanswered.remove(&call);
                    self.reply_cache.fail(env.clock(self.pid), call, &error, &mut Sockets(env, self.pid));
                }
                Effect::Store(change) => serving.unwritten.push(change),
                Effect::WatchProcess { session, pid } => _ = serving.watched.insert(session, pid as Pid),
                Effect::SessionEnded(session) => _ = serving.watched.remove(&session),
            }
        }
    }

    fn reply(&mut self, env: &mut Env, call: CallId, status: i32, result: &impl Encode) {
        let mut body = Vec::new();
        result.encode(&mut body);
        self.reply_cache.reply(env.clock(self.pid), call, status, body.into(), &mut Sockets(env, self.pid));
    }
}
