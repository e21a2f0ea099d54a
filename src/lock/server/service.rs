//! The lock procedures on the RPC server's network thread: what outlasts a term, and when one ends.

use crossbeam::channel::{Receiver, Sender};

use super::access::{Access, Rules};
use super::manager::{Beginning, LocalFolder, Policy};
use super::memory::Trimmer;
use super::store::{ChangeQueue, Snapshot, StoreEvent};
use super::term::ActiveTerm;
use crate::lock::protocol::messages::{self, Greeting, Message, OK, SessionId};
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
            local: None,
            trimmer: Trimmer::new(),
            store_events,
            orders,
        }
    }

    pub fn serve_in(&mut self, folder: LocalFolder) {
        self.local = Some(folder);
    }

    pub fn serve_without_store(&mut self) {
        self.serve_until = Time::NEVER;
        self.begin_term(Time::now(), None);
    }

    fn begin_term(&mut self, now: Time, store: Option<(Snapshot, ChangeQueue)>) {
        let ((stored, store), local, counters) = (store.unzip(), self.local.take(), self.counters.clone());
        let beginning = Beginning { stored, local, counters, policy: self.policy, ..Beginning::default() };
        let mut active = ActiveTerm::begin(now, beginning, store);
        active.manager.set_rules(self.access.rules().clone());
        (self.active, self.store_failure) = (Some(active), None);
    }

    fn end_term(&mut self, context: &mut Context) {
        let Some(mut active) = self.active.take() else { return };
        active.manager.resign(self.stopped);
        active.carry_out_effects(context);
        self.counters = active.manager.counters();
        active.end();
        self.refusing = Some(context.begin_refusal(self.refusal()));
        // Freeing gigabytes would stall this thread, which does that only if it can get no other.
        match &self.stop_done {
            Some(stopper) => _ = stopper.send(active),
            None => _ = sys::spawn("yfs-free", move || drop(active)),
        }
    }

    /// Every input goes through here, so nothing is granted or renewed past the term's end.
    fn active(&mut self, context: &mut Context) -> Option<&mut ActiveTerm> {
        if self.active.is_none() || context.now >= self.serve_until {
            self.read_store_events(context);
        }
        self.active.as_deref_mut()
    }

    fn read_store_events(&mut self, context: &mut Context) {
        while let Ok(event) = self.store_events.try_recv() {
            match (event, self.active.as_mut().map(|active| &mut active.manager)) {
                (StoreEvent::ServeUntil(deadline), _) => self.serve_until = deadline,
                (StoreEvent::Leader(leader), _) => self.leader = leader,
                (StoreEvent::StandingBy(outcome), _) => self.store_failure = outcome.err(),
                (StoreEvent::TermBegan(..), _) if self.stopped => {}
                (StoreEvent::TermBegan(snapshot, store), _) => {
                    self.end_term(context);
                    // Leases of the last term count from a moment when its server had stopped.
                    context.read_clock();
                    self.begin_term(context.now, Some((snapshot, store)));
                    self.carry_out_effects(context);
                }
                (StoreEvent::TermOver, _) => self.serve_until = Time::ZERO,
                (StoreEvent::Stored(count), Some(manager)) => manager.end_write(Ok(count)),
                (StoreEvent::WriteFailed(error), Some(manager)) => manager.end_write(Err(error)),
                (StoreEvent::Stored(_) | StoreEvent::WriteFailed(_), None) => {}
            }
        }
        if self.active.is_some() && context.now >= self.serve_until {
            log_later!(Warn, "this server's right to serve has lapsed; it is now a standby");
            self.end_term(context);
        }
    }

    fn carry_out_effects(&mut self, context: &mut Context) {
        if let Some(active) = &mut self.active {
            active.carry_out_effects(context);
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

    fn serve(
        &mut self,
        context: &mut Context,
        ServiceRequest { call, ticket, procedure, arguments, peer }: ServiceRequest<'_>,
    ) -> Result<()> {
        let message = Message::parse(procedure, arguments)?;
        self.access.check(&message, peer)?;
        if let Message::Hello { version } = message {
            messages::check_versions(version, messages::VERSION)?;
            let term = self.active(context).map(|active| active.manager.term());
            context.reply(
                call,
                OK,
                &Greeting { version: messages::VERSION, term, leader: self.leader.clone() },
            );
            return Ok(());
        }
        let owner = self.access.as_owner(&message, peer);
        let Some(active) = self.active(context) else { return Err(self.refusal()) };
        active.manager.handle(context.now, call, ticket, owner.as_ref().unwrap_or(peer), message);
        Ok(())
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

    /// Returns when to go on.
    fn refuse_some_calls(&mut self, context: &mut Context) -> Time {
        if self.refusing.as_mut().is_some_and(|refusal| context.refuse_some(refusal)) {
            return Time::ZERO;
        }
        (self.refusing, self.stop_done) = (None, None);
        Time::NEVER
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
        let served = self.serve(context, request);
        self.carry_out_effects(context);
        served
    }

    fn notice(&mut self, context: &mut Context, notice: Notice) {
        if let Some(active) = self.active(context) {
            active.manager.notice(context.now, notice);
        }
        self.carry_out_effects(context);
    }

    fn ready(&mut self, context: &mut Context, key: usize) {
        if let Some(active) = self.active(context) {
            active.process_died(SessionId(key as u64));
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
        let (mut due, mut bytes) = (Time::NEVER, 0);
        if let Some(active) = self.active(context) {
            due = active.manager.next_deadline();
            if due <= context.now {
                active.manager.tick(context.now, settled);
                active.carry_out_effects(context);
                due = active.manager.next_deadline();
            }
            bytes = active.manager.bytes();
            due = due.min(self.serve_until);
        }
        if self.stopped || self.refusing.is_some() {
            due = due.min(self.refuse_some_calls(context));
        }
        due.min(self.trimmer.update(context.now, bytes))
    }
}
