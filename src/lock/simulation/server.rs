//! Drives the [`ReplyCache`] and the [`LockManager`], as `rpc::server` and `lock::server::service` do.

use std::collections::BTreeMap;
use std::time::Duration;

use super::coverage::Path;
use super::env::Env;
use super::event::{Address, Event, Frame, Pid, StoreReport, Wire};
use super::host::SERVER_DRIFT;
use super::plan::StoreKind;
use super::sockets;
use super::store_thread::StoreThread;
use crate::limits::MAX_CLIENTS;
use crate::lock::protocol::messages::{self, Greeting, Message, NOENT, OK, SessionId, Term};
use crate::lock::protocol::name::Token;
use crate::lock::protocol::terms::Amendment;
use crate::lock::server::manager::{Beginning, Effect, LocalFolder, LockManager, Outcome};
use crate::lock::server::store::Date;
use crate::rpc::Encode;
use crate::rpc::protocol::marshal::Raw;
use crate::rpc::protocol::wire::{self, ReplyHeader, RequestHeader};
use crate::rpc::server::reply_cache::{CacheLink, CallId, ConnectionId, Notice, ReplyCache, Transmit};
use crate::rpc::server::service::ServiceRequest;
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{ErrorKind, Map};

const LONGEST_SLICE_MICROS: u64 = 4_000;
const SWEEP_PAUSE: Duration = Duration::from_secs(100);

struct Serving {
    term: Term,
    manager: LockManager,
    /// Each is owed one answer, unless its caller gives up.
    unanswered: BTreeMap<CallId, Message>,
    watched: BTreeMap<SessionId, Pid>,
}

pub struct Server {
    pub pid: Pid,
    serving: Option<Serving>,
    serve_until: Time,
    /// Where a standby sends clients.
    leader: Option<String>,
    store: StoreThread,
    reply_cache: ReplyCache,
    links: Map<Wire, CacheLink>,
    sweep_at: Time,
}

struct Sockets<'a>(&'a mut Env, Pid);

impl Transmit for Sockets<'_> {
    fn transmit(&mut self, connection: ConnectionId, header: ReplyHeader, body: &[u8]) {
        let mut bytes = Vec::with_capacity(wire::HEADER_BYTES + body.len());
        wire::write_frame(&mut bytes, &header, &Raw(body)).expect("replies are small");
        sockets::send(self.0, self.1, connection.slot as Wire, Frame { bytes, serial: 0 });
    }
}

impl Server {
    pub fn start(env: &mut Env, address: Address) -> Self {
        let pid = env.add_host(SERVER_DRIFT);
        trace!(env, "p{pid} is a server at address {address}");
        env.network.listen(address, pid);
        env.set_alarm(pid, Time::ZERO);
        // Server nonces differ, but the client nonces that two servers issue are the same.
        let reply_cache = ReplyCache::new(
            (pid as u64 + 1) << 16,
            if env.plan.forgetful { env.plan.client_count + 2 } else { MAX_CLIENTS },
        );
        let sweep_at = env.clock(pid) + SWEEP_PAUSE;
        Self {
            pid,
            serving: None,
            serve_until: Time::ZERO,
            leader: None,
            store: StoreThread::new(env, pid, address),
            reply_cache,
            links: Map::default(),
            sweep_at,
        }
    }

    pub fn on_event(&mut self, env: &mut Env, event: Event) {
        let now = env.clock(self.pid);
        if let Event::Store(step) = event {
            self.store.on_step(env, step);
            return self.finish_turn(env);
        }
        self.read_reports(env);
        match event {
            Event::Frame(wire, frame) if env.network.is_open(wire, self.pid) => {
                self.on_frame(env, wire, &frame)
            }
            Event::Closed(wire) if env.network.is_open(wire, self.pid) => {
                trace!(env, "p{} sees wire {wire} close", self.pid);
                sockets::hang_up(env, self.pid, wire);
                if let Some(link) = self.links.remove(&wire) {
                    self.reply_cache.disconnected(now, link);
                }
            }
            Event::ProcessDied(pid) => self.on_process_died(env, pid),
            _ => {}
        }
        self.finish_turn(env);
    }

    /// If it serves in this term.
    pub fn manager(&self, term: Term) -> Option<&LockManager> {
        self.serving.as_ref().filter(|serving| serving.term == term).map(|serving| &serving.manager)
    }

    pub fn is_serving(&self) -> bool {
        self.serving.is_some()
    }

    /// If it leads and has no change under way, it does so for good.
    pub fn lead_for_good(&mut self, env: &mut Env) {
        if self.is_serving() && self.store.is_settled_leader(env) {
            env.store.stop_elections();
            self.serve_until = Time::NEVER;
        }
    }

    /// As at a SIGTERM, but the process stays and may be the next to lead.
    pub fn stand_down(&mut self, env: &mut Env) {
        self.end_term(env);
        env.set_alarm(self.pid, Time::ZERO);
    }

    /// As in the service, an extension counts if it is read before the end of the term is noticed.
    fn read_reports(&mut self, env: &mut Env) {
        let (now, mut stored, mut failed) = (env.clock(self.pid), 0, false);
        for report in self.store.take_reports() {
            match report {
                StoreReport::ServeUntil(until) => self.serve_until = until,
                StoreReport::Leader(leader) => self.leader = leader,
                StoreReport::TermBegan => self.begin_term(env),
                StoreReport::Stored(count) => stored += count,
                StoreReport::WriteFailed => failed = true,
                StoreReport::Crash => return self.crash(env),
            }
        }
        let Some(Serving { manager, .. }) = &mut self.serving else { return };
        if now >= self.serve_until {
            env.coverage.reach(Path::LeaderLapsed);
            return self.end_term(env);
        }
        let (oracle, moment) = env.judge();
        oracle.may_serve(moment, self.pid, self.serve_until);
        if stored > 0 {
            manager.end_write(Ok(stored));
        }
        if failed {
            manager.end_write(Err(ErrorKind::Store.into()));
        }
    }

    fn begin_term(&mut self, env: &mut Env) {
        assert!(self.serving.is_none(), "a term began within another");
        let (term, durable) = (env.store.begin_term(), env.plan.store != StoreKind::None);
        self.store.begin_term(term);
        trace!(env, "p{} begins {term:?} from {:?}", self.pid, env.store.snapshot());
        env.oracle.term_began(durable);
        env.coverage.reach_if(!env.store.snapshot().timed.is_empty(), Path::MinimumHoldInherited);
        // With a store, tokens must rise even if the date is of no help.
        let (floor, mut snapshot) =
            if durable { (0, Some(env.store.snapshot().clone())) } else { (env.now, None) };
        if let Some(snapshot) = &mut snapshot {
            snapshot.advance_to(Date { micros: env.now });
        }
        let local =
            LocalFolder { folder: Box::new(env.folder.clone()), sessions: env.folder.find_sessions() };
        env.coverage.reach_if(local.sessions.iter().any(|it| !it.holds.is_empty()), Path::HoldReadFromFile);
        let beginning = Beginning {
            term,
            token_floor: Token(floor),
            stored: snapshot,
            local: Some(local),
            pool_maker: durable.then(|| env.pools.maker()),
            ..Default::default()
        };
        let mut manager = LockManager::new(env.clock(self.pid), beginning);
        // Here every chore is short, so only the smallest slices let inputs arrive in the middle of one.
        manager.set_slice([1, 1, 4, usize::MAX][env.rng.usize(..4)]);
        self.serving = Some(Serving { term, manager, unanswered: BTreeMap::new(), watched: BTreeMap::new() });
    }

    fn end_term(&mut self, env: &mut Env) {
        trace!(env, "p{} stands down", self.pid);
        self.carry_out_effects(env);
        if let Some(Serving { mut manager, unanswered, .. }) = self.serving.take() {
            manager.resign(false);
            let (now, mut refusal) =
                (env.clock(self.pid), self.reply_cache.begin_refusal(ErrorKind::Standby.into()));
            while self.reply_cache.refuse_some(now, &mut refusal, &mut Sockets(env, self.pid)) {}
            let is_running = |call: &&CallId| self.reply_cache.is_running(**call);
            let unanswered = Vec::from_iter(unanswered.keys().filter(is_running));
            assert!(unanswered.is_empty(), "calls were never answered: {unanswered:?}");
        }
        self.store.end_term(env);
        let (oracle, moment) = env.judge();
        oracle.may_serve(moment, self.pid, Time::ZERO);
    }

    pub fn crash(&mut self, env: &mut Env) {
        let recovering = self.serving.take().is_some_and(|serving| serving.manager.metrics().recovering);
        env.coverage.reach_if(recovering, Path::CrashDuringRecovery);
        sockets::end_process(env, self.pid);
    }

    pub fn check_all_answered(&self) {
        let unanswered: Vec<_> = self.serving.iter().flat_map(|serving| &serving.unanswered).collect();
        assert!(unanswered.is_empty(), "calls were never answered: {unanswered:?}");
    }

    fn on_frame(&mut self, env: &mut Env, wire: Wire, frame: &Frame) {
        let now = env.clock(self.pid);
        let (header, arguments) = wire::split_frame::<RequestHeader>(&frame.bytes);
        let duplicates = self.reply_cache.duplicates();
        let client = env.network.peer_of(wire, self.pid);
        let link = self.links.entry(wire).or_insert_with(|| {
            let lifeline = env.hosts[client].local.then(Default::default);
            let peer = Peer { pid: Some(client as u32), lifeline, ..Peer::default() };
            CacheLink::new(ConnectionId { serial: wire as u64, slot: wire }, peer.into())
        });
        let call = self.reply_cache.receive(now, link, header, arguments, &mut Sockets(env, self.pid));
        env.coverage.reach_if(self.reply_cache.duplicates() > duplicates, Path::DuplicateRecognised);
        self.pass_on_notices(env);
        let Some(call) = call.filter(|_| header.procedure != wire::BIND) else { return };
        let message = Message::parse(header.procedure, arguments).expect("our own messages parse");
        trace!(env, "p{} runs {message:?} of p{client}, wire {wire}, {call:?}", self.pid);
        env.oracle.call_runs(frame.serial, &message);
        env.oracle.promises.call_runs(env.now, &message);
        env.oracle.note_evictions(env.store.snapshot());
        match (&message, &mut self.serving) {
            (Message::Hello { .. }, serving) => {
                let term = serving.as_ref().map(|serving| serving.term);
                self.reply(
                    env,
                    call,
                    OK,
                    &Greeting { version: messages::VERSION, term, leader: self.leader.clone() },
                );
            }
            (_, Some(serving)) => {
                serving.unanswered.insert(call, message.clone());
                let ticket = self.reply_cache.issue_ticket(call);
                let (procedure, peer) = (header.procedure, &self.links[&wire].peer);
                serving.manager.handle(
                    now,
                    &ServiceRequest { call, ticket, procedure, arguments, peer },
                    message,
                );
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
            manager.process_died(session);
        }
    }

    fn finish_turn(&mut self, env: &mut Env) {
        loop {
            self.read_reports(env);
            if !env.hosts[self.pid].alive {
                return;
            }
            let due = self.tick(env).min(self.store.advance(env));
            if !self.store.has_reports() {
                return env.set_alarm(self.pid, due);
            }
        }
    }

    /// Returns when the next is due.
    fn tick(&mut self, env: &mut Env) -> Time {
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
                let expiries = manager.expiry_count();
                manager.tick(now, now);
                env.coverage.reach_if(manager.expiry_count() > expiries, Path::LeaseRanOut);
            }
            let slice_ends = now + Duration::from_micros(env.rng.u64(..LONGEST_SLICE_MICROS));
            let next = if manager.next_deadline() <= now { slice_ends } else { manager.next_deadline() };
            due = due.min(next).min(self.serve_until);
        }
        self.carry_out_effects(env);
        if let Some(Serving { manager, .. }) = &self.serving {
            manager.check_loans();
        }
        due
    }

    fn pass_on_notices(&mut self, env: &mut Env) {
        while let Some(notice) = self.reply_cache.next_notice() {
            let Some(Serving { manager, unanswered, .. }) = &mut self.serving else { continue };
            match notice {
                Notice::GaveUp(call, _) => {
                    env.coverage.reach_if(unanswered.remove(&call).is_some(), Path::CallGivenUp)
                }
                Notice::Gone(caller) => unanswered.retain(|call, _| call.caller != caller),
                Notice::Absent(_) | Notice::Present(_) => {}
            }
            manager.notice(env.clock(self.pid), notice);
            self.carry_out_effects(env);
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
                        count_answer(env, &serving.manager, &message, status, &result);
                        let (oracle, moment) = env.judge();
                        oracle.server_answers(moment, call, &message, status, &result);
                    }
                    self.reply(env, call, status, &result);
                }
                Effect::Fail { call, error } => {
                    if let Some(message) = serving.unanswered.remove(&call) {
                        if error.kind() == ErrorKind::Deadlock {
                            env.oracle.promises.check_deadlock(&message);
                        }
                        env.oracle.promises.acquire_ends(env.now, &message, None);
                    }
                    self.reply_cache.fail(env.clock(self.pid), call, &error, &mut Sockets(env, self.pid));
                }
                Effect::Store(mut change) => {
                    change.set_date(Date { micros: env.now });
                    self.store.push(change);
                }
                Effect::WatchProcess { session, peer } => {
                    _ = serving.watched.insert(session, peer.pid.unwrap() as Pid)
                }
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

fn count_answer(env: &mut Env, manager: &LockManager, message: &Message, status: i32, result: &Outcome) {
    let coverage = &mut env.coverage;
    match (message, status, result) {
        (Message::Acquire { locks, releases, terms, .. }, OK, _) => {
            coverage
                .reach_if(terms.as_ref().is_some_and(|it| !it.at_least.is_zero()), Path::MinimumHoldGranted);
            coverage.reach_if(!releases.is_empty(), Path::ReleaseCarried);
            coverage.reach(Path::Grant);
            let is_lent = matches!(result, Outcome::Lent(..));
            coverage.reach_if(is_lent, Path::WordLent);
            coverage.reach_if(is_lent && manager.holder_count(&locks[0].0) > 1, Path::WordLentBesideReaders);
            coverage.reach_if(locks.len() > 1, Path::SeveralLocksGranted);
        }
        (_, OK, Outcome::Recalls(recalls)) => {
            coverage.reach_if(recalls.breakers.iter().any(|by| by.contains("at_most")), Path::MaximumReached);
        }
        (Message::ClassicAcquire { .. }, OK, _) => coverage.reach(Path::ClassicGrant),
        (Message::Break { below: Some(_), .. }, OK, _) => coverage.reach(Path::BreakFinished),
        (Message::Evict { .. }, OK, _) => {
            coverage.reach(Path::Evicted);
            coverage.reach_if(manager.metrics().recovering, Path::EvictedDuringRecovery);
        }
        (Message::Reclaim { claims, attachments, .. }, OK, _) => {
            coverage.reach_if(!claims.is_empty(), Path::LockReclaimed);
            coverage.reach_if(attachments.iter().any(|it| it.slot_count > 0), Path::SlotsReclaimed);
        }
        (Message::Amend { amendment: Amendment::Decline, .. }, OK, _) => coverage.reach(Path::GrantDeclined),
        (Message::Reclaim { session, .. }, NOENT, _) => {
            coverage.reach(Path::ReclaimRefused);
            coverage.reach_if(env.oracle.is_evicted(*session), Path::EvictedReclaimRefused);
        }
        _ => {}
    }
}
