//! The lock procedures on the RPC server's network thread: what outlasts a term, and when one ends.

use crossbeam::channel::{Receiver, Sender};

use super::access::{Access, Rules};
use super::lifelines::{self, Lifelines};
use super::manager::{Beginning, Effect, LocalFolder, LockManager, Policy};
use super::memory::Trimmer;
use super::store::{ChangeQueue, Date, Snapshot, StoreEvent};
use crate::lock::protocol::messages::{self, Greeting, Message, OK, SessionId, Term};
use crate::lock::protocol::name::Token;
use crate::lock::protocol::report::Metrics;
use crate::rpc::server::reply_cache::{Notice, Refusal};
use crate::rpc::server::service::{Context, Service, ServiceRequest};
use crate::sys::{self, Time, log_later};
use crate::{Error, ErrorKind, Result};

/// From the [`Server`](super::Server) handle.
pub enum Order {
    Metrics(Sender<Metrics>),
    Enforce(Rules),
    /// The last term is sent back, to be freed. Dropping the sender says that it is done.
    Stop(Sender<Box<ActiveTerm>>),
}

/// A term's manager, and what carries out its effects.
pub struct ActiveTerm {
    manager: LockManager,
    store: Option<ChangeQueue>,
    lifelines: Lifelines,
}

impl ActiveTerm {
    fn carry_out_effects(&mut self, context: &mut Context) {
        while let Some(effect) = self.manager.next_effect() {
            match effect {
                Effect::Reply { call, status, result } => context.reply(call, status, &result),
                Effect::Fail { call, error } => context.fail(call, &error),
                Effect::Store(mut change) => {
                    change.set_date(Date::now());
                    self.store.as_ref().expect("only a store is written to").push(change)
                }
                Effect::WatchProcess { session, peer } => self.lifelines.watch(context, session, &peer),
                Effect::SessionEnded(session) => self.lifelines.unwatch(context, session),
            }
        }
    }
}

pub struct LockService {
    active: Option<Box<ActiveTerm>>,
    /// Of the calls that waited when the last term ended.
    refusing: Option<Refusal>,
    serve_until: Time,
    leader: Option<String>,
    /// Why this standby could not take over.
    store_failure: Option<Error>,
    stopped: bool,
    /// Kept until every waiting call has been refused.
    stop_done: Option<Sender<Box<ActiveTerm>>>,
    /// Those of the terms that have ended.
    counters: Metrics,
    access: Access,
    policy: Policy,
    /// For the one term of a `local:` server.
    local: Option<LocalFolder>,
    trimmer: Trimmer,
    store_events: Receiver<StoreEvent>,
    orders: Receiver<Order>,
}

impl LockService {
    pub fn new(
        store_events: Receiver<StoreEvent>,
        orders: Receiver<Order>,
        access: Access,
        policy: Policy,
        local: Option<LocalFolder>,
    ) -> Self {
        Self {
            active: None,
            refusing: None,
            serve_until: Time::ZERO,
            leader: None,
            store_failure: None,
            stopped: false,
            stop_done: None,
            counters: Metrics::default(),
            access,
            policy,
            local,
            trimmer: Trimmer::new(),
            store_events,
            orders,
        }
    }

    fn begin_term(&mut self, now: Time, store: Option<(Snapshot, ChangeQueue)>) {
        let ((mut stored, store), today) = (store.unzip(), Date::now());
        if let Some(snapshot) = &mut stored {
            snapshot.advance_to(today);
        }
        let beginning = Beginning {
            term: Term(sys::random_u64()),
            // With the date as a floor, tokens rise even when the state is lost, and stay below 2^53.
            token_floor: Token(today.micros),
            // Without a store the next server would grant a lock at once, while its word could still be taken.
            pool_maker: if store.is_some() { Some(Box::new(lifelines::send_pool)) } else { None },
            stored,
            local: self.local.take(),
            counters: self.counters.clone(),
            policy: self.policy,
        };
        let mut manager = LockManager::new(now, beginning);
        manager.set_rules(self.access.rules().clone());
        self.active = Some(Box::new(ActiveTerm { manager, store, lifelines: Lifelines::default() }));
        self.store_failure = None;
    }

    fn end_term(&mut self, context: &mut Context) {
        let Some(mut active) = self.active.take() else { return };
        active.manager.resign(self.stopped);
        active.carry_out_effects(context);
        // The store may then begin another term.
        (active.store, self.counters) = (None, active.manager.counters());
        self.refusing = Some(context.begin_refusal(self.refusal()));
        // Freeing gigabytes would stall this thread, which does that only if it can get no other.
        match &self.stop_done {
            Some(stopper) => _ = stopper.send(active),
            None => _ = sys::spawn("yfs-free", move || drop(active)),
        }
    }

    /// Every input goes through here, so nothing is granted or renewed past the term's end.
    fn active(&mut self, context: &mut Context) -> Option<&mut ActiveTerm> {
        if self.active.is_none() || context.now() >= self.serve_until {
            self.read_store_events(context);
        }
        self.active.as_deref_mut()
    }

    fn read_store_events(&mut self, context: &mut Context) {
        while let Ok(event) = self.store_events.try_recv() {
            match (event, &mut self.active) {
                (StoreEvent::ServeUntil(deadline), _) => self.serve_until = deadline,
                (StoreEvent::Leader(leader), _) => self.leader = leader,
                (StoreEvent::StandingBy(outcome), _) => self.store_failure = outcome.err(),
                (StoreEvent::TermBegan(store), _) if !self.stopped => {
                    self.end_term(context);
                    // Leases of the last term count from a moment when its server had stopped.
                    context.read_clock();
                    self.begin_term(context.now(), store);
                }
                (StoreEvent::Wrote(outcome), Some(active)) => active.manager.end_write(outcome),
                (StoreEvent::TermBegan(_) | StoreEvent::Wrote(_), _) => {}
            }
        }
        if let Some(active) = &mut self.active {
            active.carry_out_effects(context);
            if context.now() >= self.serve_until {
                log_later!(Warn, "this server's right to serve has lapsed; it is now a standby");
                self.end_term(context);
            }
        }
    }

    fn obey(&mut self, context: &mut Context, order: Order) {
        match order {
            Order::Metrics(reply) => {
                let metrics = match &mut self.active {
                    Some(active) => active.manager.metrics(),
                    None => Metrics { store_failing: self.store_failure.is_some(), ..self.counters.clone() },
                };
                let (connections, duplicates) =
                    (context.connection_count() as u64, context.duplicate_count());
                let _ = reply.send(Metrics { connections, duplicates, ..metrics });
            }
            Order::Enforce(rules) => {
                if let Some(active) = &mut self.active {
                    active.manager.set_rules(rules.clone());
                }
                self.access.set_rules(rules);
            }
            Order::Stop(done) => {
                (self.stopped, self.stop_done) = (true, Some(done));
                self.end_term(context);
            }
        }
    }

    fn refusal(&self) -> Error {
        ErrorKind::Standby.because(match (&self.leader, &self.store_failure) {
            _ if self.stopped => "the lock server has stopped".into(),
            // The cause may name a key, and so a lock.
            (_, Some(_)) if self.access.rules().are_in_force() => {
                "this server is a standby, and its store is failing; its log says why".into()
            }
            (_, Some(cause)) => format!("this server is a standby, and its store is failing: {cause}"),
            (Some(leader), None) => format!("this server is a standby; the active one is {leader}"),
            (None, None) => "this server is a standby, and knows of no active one".into(),
        })
    }
}

impl Service for LockService {
    fn serves(&self, procedure: u32) -> bool {
        messages::is_lock_procedure(procedure)
    }

    fn keeps_users_apart(&self) -> bool {
        self.access.rules().are_in_force()
    }

    fn call(&mut self, context: &mut Context, request: ServiceRequest<'_>) -> Result<()> {
        let ServiceRequest { call, procedure, arguments, peer, .. } = request;
        let message = Message::parse(procedure, arguments)?;
        self.access.check(&message, peer)?;
        if let Message::Hello { version } = message {
            messages::check_versions(version, messages::VERSION)?;
            let term = self.active(context).map(|active| active.manager.term());
            context.reply(call, OK, &Greeting { version, term, leader: self.leader.clone() });
            return Ok(());
        }
        let owner = self.access.as_owner(&message, peer);
        let Some(active) = self.active(context) else { return Err(self.refusal()) };
        let request = ServiceRequest { peer: owner.as_ref().unwrap_or(peer), ..request };
        active.manager.handle(context.now(), &request, message);
        active.carry_out_effects(context);
        Ok(())
    }

    fn notice(&mut self, context: &mut Context, notice: Notice) {
        if let Some(active) = self.active(context) {
            active.manager.notice(context.now(), notice);
            active.carry_out_effects(context);
        }
    }

    fn ready(&mut self, context: &mut Context, key: usize) {
        let session = SessionId(key as u64);
        if let Some(active) = self.active(context).filter(|active| active.lifelines.has_died(session)) {
            active.manager.process_died(session);
            active.carry_out_effects(context);
        }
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
        let (mut due, mut bytes) = (Time::NEVER, 0);
        if let Some(active) = self.active(context) {
            due = active.manager.next_deadline();
            if due <= context.now() {
                active.manager.tick(context.now(), settled);
                active.carry_out_effects(context);
                due = active.manager.next_deadline();
            }
            bytes = active.manager.bytes();
            due = due.min(self.serve_until);
        }
        if self.refusing.as_mut().is_some_and(|refusal| context.refuse_some(refusal)) {
            due = Time::ZERO;
        } else if self.refusing.is_some() || self.stop_done.is_some() {
            (self.refusing, self.stop_done) = (None, None);
        }
        due.min(self.trimmer.update(context.now(), bytes))
    }
}
