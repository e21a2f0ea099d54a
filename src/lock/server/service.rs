//! Drives the manager from the RPC server's network thread.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, SystemTime};

use crossbeam::channel::{Receiver, Sender};

use crate::lock::protocol::messages::{
    self, FIRST_VERSION, Greeting, Message, OK, OUTAGE_VERSION, SessionId, Term,
};
use crate::lock::protocol::report::Metrics;
use crate::lock::server::access::Access;
use crate::lock::server::manager::{Effect, LockManager, Outcome};
use crate::lock::server::store::{ChangeQueue, Snapshot, StoreEvent};
use crate::lock::server::versions::Versions;
use crate::rpc::server::reply_cache::Notice;
use crate::rpc::server::service::{Context, Request, Service};
use crate::sys::{self, Time};
use crate::{Error, ErrorKind, Map, Result};

/// A table that shrinks to a quarter from at least this many locks gives its memory back.
const LARGE_TABLE: usize = 1 << 14;
const TRIM_DELAY: Duration = Duration::from_millis(200);

/// From the [`Server`](super::Server) handle.
pub enum Order {
    Report(Sender<Metrics>),
    /// Dropping the sender says that it is done.
    Stop(Sender<()>),
}

struct Serving {
    term: Term,
    manager: LockManager,
    store: Option<ChangeQueue>,
}

pub struct LockService {
    serving: Option<Serving>,
    serve_until: Time,
    leader: Option<String>,
    stopped: bool,
    /// Counters, kept between terms.
    metrics: Metrics,
    access: Access,
    versions: Versions,
    processes: Map<SessionId, OwnedFd>,
    store_events: Receiver<StoreEvent>,
    orders: Receiver<Order>,
    most_held: usize,
    trim_at: Time,
}

impl LockService {
    pub fn new(store_events: Receiver<StoreEvent>, orders: Receiver<Order>, access: Access) -> Self {
        Self {
            serving: None,
            serve_until: Time::ZERO,
            leader: None,
            stopped: false,
            metrics: Metrics::default(),
            access,
            versions: Versions::default(),
            processes: Map::default(),
            store_events,
            orders,
            most_held: 0,
            trim_at: Time::NEVER,
        }
    }

    pub fn serve_without_store(&mut self) {
        self.serve_until = Time::NEVER;
        self.begin_term(Time::now(), None);
    }

    fn begin_term(&mut self, now: Time, store: Option<(Snapshot, ChangeQueue)>) {
        // With the date as a floor, tokens rise even when the state is lost, and stay below 2^53.
        let token_floor = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let (snapshot, store) = store.unzip();
        if let Some(sessions) =
            snapshot.as_ref().map(|snapshot| snapshot.sessions.len()).filter(|&count| count > 0)
        {
            log::info!("waiting for {sessions} clients to reclaim their locks");
        }
        let term = sys::random_u64();
        let manager = LockManager::new(now, term, token_floor, snapshot, self.metrics.clone());
        self.serving = Some(Serving { term, manager, store });
    }

    fn end_term(&mut self, context: &mut Context) {
        let refusal = self.refusal();
        self.serving.iter_mut().for_each(|serving| serving.manager.resign(&refusal));
        self.carry_out_effects(context);
        self.processes.drain().for_each(|(_, process)| context.unwatch(process.as_fd()));
        if let Some(serving) = self.serving.take() {
            self.metrics = serving.manager.metrics;
        }
    }

    /// Every input goes through here, so nothing is granted or renewed past the term's end.
    fn manager(&mut self, context: &mut Context) -> Option<&mut LockManager> {
        if self.serving.is_none() || context.now >= self.serve_until {
            self.read_store_events(context);
        }
        self.serving.as_mut().map(|serving| &mut serving.manager)
    }

    fn read_store_events(&mut self, context: &mut Context) {
        let (mut stored, mut failure) = (0, None);
        while let Ok(event) = self.store_events.try_recv() {
            match event {
                StoreEvent::ServeUntil(deadline) => self.serve_until = deadline,
                StoreEvent::Leader(leader) => self.leader = leader,
                StoreEvent::TermBegan(..) if self.stopped => {}
                StoreEvent::TermBegan(snapshot, store) => {
                    // Leases of the last term count from a moment when its server had stopped.
                    context.now = Time::now();
                    self.begin_term(context.now, Some((snapshot, store)));
                    (stored, failure) = (0, None);
                }
                StoreEvent::TermOver => self.serve_until = Time::ZERO,
                StoreEvent::Stored(count) => (stored, failure) = (stored + count, None),
                StoreEvent::WriteFailed(error) => failure = Some(error),
            }
        }
        let Some(Serving { manager, .. }) = &mut self.serving else { return };
        if context.now >= self.serve_until {
            log::warn!("this server's right to serve has lapsed; it is now a standby");
            return self.end_term(context);
        }
        if stored > 0 {
            manager.stored(context.now, stored);
        }
        failure.inspect(|error| manager.store_failed(context.now, error));
    }

    fn carry_out_effects(&mut self, context: &mut Context) {
        let Some(Serving { manager, store, .. }) = &mut self.serving else { return };
        while let Some(effect) = manager.next_effect() {
            match effect {
                Effect::Reply { call, status, result: Outcome::Outage(_) }
                    if self.versions.of(call.caller) < OUTAGE_VERSION =>
                {
                    context.reply(call, status, &())
                }
                Effect::Reply { call, status, result } => context.reply(call, status, &result),
                Effect::Fail { call, error } => context.fail(call, &error),
                Effect::Store(change) => {
                    if let Some(store) = store {
                        store.push(change);
                    }
                }
                // If the process cannot be watched, its lease still covers it.
                Effect::WatchProcess { session, pid } => {
                    let process = sys::watch_process(pid).ok();
                    let watched =
                        process.filter(|process| context.watch(process.as_fd(), session as usize).is_ok());
                    self.processes.extend(watched.map(|process| (session, process)));
                }
                Effect::SessionEnded(session) => {
                    self.processes.remove(&session).inspect(|process| context.unwatch(process.as_fd()));
                }
            }
        }
    }

    fn obey(&mut self, context: &mut Context, order: Order) {
        match order {
            Order::Report(reply) => {
                let metrics = self
                    .serving
                    .as_ref()
                    .map_or_else(|| self.metrics.clone(), |serving| serving.manager.report());
                let _ = reply.send(Metrics {
                    connections: context.connection_count() as u64,
                    duplicates: context.duplicate_count(),
                    ..metrics
                });
            }
            Order::Stop(_done) => {
                self.stopped = true;
                self.serving.iter_mut().for_each(|serving| serving.manager.unpin_unused_names());
                self.end_term(context);
            }
        }
    }

    fn accept(&mut self, request: &Request<'_>) -> Result<Message> {
        let message = Message::parse(request.procedure, request.arguments)?;
        if let Message::Hello { version } = message {
            self.versions.agree(request.call.caller, version)?;
        }
        if message.version() > FIRST_VERSION {
            message.check_version(self.versions.of(request.call.caller))?;
        }
        self.access.check(&message, request.peer)?;
        Ok(message)
    }

    fn refusal(&self) -> Error {
        ErrorKind::Standby.because(match &self.leader {
            _ if self.stopped => "the lock server has stopped".into(),
            Some(leader) => format!("this server is a standby; the active one is {leader}"),
            None => "this server is a standby, and knows of no active one".into(),
        })
    }

    /// Waits a little, so that one pass covers a run of releases.
    fn return_memory(&mut self, now: Time, held: usize) {
        self.most_held = self.most_held.max(held);
        if self.most_held >= LARGE_TABLE && held <= self.most_held / 4 {
            (self.most_held, self.trim_at) = (held, now + TRIM_DELAY);
        } else if self.trim_at <= now {
            self.trim_at = Time::NEVER;
            sys::return_free_memory();
        }
    }
}

impl Service for LockService {
    fn serves(&self, procedure: u32) -> bool {
        messages::is_lock_procedure(procedure)
    }

    fn call(&mut self, context: &mut Context, request: Request<'_>) {
        let (message, Request { call, peer, .. }) = (self.accept(&request), request);
        match (message, self.manager(context)) {
            (Err(error), _) => context.fail(call, &error),
            (Ok(Message::Hello { .. }), _) => {
                let term = self.serving.as_ref().map(|serving| serving.term);
                context.reply(
                    call,
                    OK,
                    &Greeting { version: messages::VERSION, term, leader: self.leader.clone() },
                );
            }
            (Ok(message), Some(manager)) => manager.handle(context.now, call, peer, message),
            (Ok(_), None) => context.fail(call, &self.refusal()),
        }
        self.carry_out_effects(context);
    }

    fn notice(&mut self, context: &mut Context, notice: Notice) {
        if let Notice::Gone(caller) = notice {
            self.versions.forget(caller);
        }
        if let Some(manager) = self.manager(context) {
            manager.notice(context.now, notice);
        }
        self.carry_out_effects(context);
    }

    fn ready(&mut self, context: &mut Context, key: usize) {
        let session = key as SessionId;
        if self.processes.contains_key(&session)
            && let Some(manager) = self.manager(context)
        {
            manager.process_died(context.now, session);
        }
        self.carry_out_effects(context);
    }

    fn tick(&mut self, context: &mut Context, settled: Time) -> Time {
        if !self.store_events.is_empty() {
            self.read_store_events(context);
        }
        while !self.orders.is_empty()
            && let Ok(order) = self.orders.try_recv()
        {
            self.obey(context, order);
        }
        let Some(manager) = self.manager(context) else { return Time::NEVER };
        if manager.next_deadline() <= context.now {
            manager.tick(context.now, settled);
        }
        let (due, held) = (manager.next_deadline(), manager.held_count());
        self.carry_out_effects(context);
        self.return_memory(context.now, held);
        due.min(self.serve_until).min(self.trim_at)
    }
}
