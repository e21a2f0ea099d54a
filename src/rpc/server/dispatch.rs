//! From a request frame to the code that serves it, and from another thread's reply to its caller.

use std::sync::Arc;

use super::call_counts::CallCounts;
use super::commands::{CommandReceiver, NetworkCommand};
use super::complaints::Complaints;
use super::connections::Connections;
use super::event_loop::SLICE;
use super::handlers::Handlers;
use super::procedure::Arrival;
use super::reply_cache::{CacheLink, CallId, Notice, ReplyCache};
use super::service::{Context, Service, ServiceRequest};
use super::settings::ListenSettings;
use crate::limits::{MAX_EARLY_CALL_BYTES, REGISTRATION_GRACE};
use crate::rpc::protocol::marshal::Reader;
use crate::rpc::protocol::spare;
use crate::rpc::protocol::wire::{self, RequestHeader};
use crate::rpc::transport::stream::Peer;
use crate::sys::{self, Time};
use crate::{Error, ErrorKind};

pub struct Dispatcher {
    reply_cache: ReplyCache,
    /// The service encodes its replies here.
    scratch: Vec<u8>,
    commands: CommandReceiver,
    service: Option<Box<dyn Service>>,
    handlers: Arc<Handlers>,
    is_stopped: bool,
    /// Calls given up since the pool's queue was last cleared of such.
    given_up: usize,
    /// Calls that came before their procedures were registered, each as the command that tries it again.
    early: Vec<NetworkCommand>,
    /// Until they are tried.
    early_bytes: usize,
    registering_until: Time,
    /// A service may be slow to start, and a client told "no such procedure" meanwhile would
    /// take this for a classic server.
    awaits_service: bool,
    /// For early calls, and for threads that could not start.
    retry_at: Time,
    counts: CallCounts,
    complaints: Complaints,
}

impl Dispatcher {
    pub fn new(commands: CommandReceiver, handlers: Arc<Handlers>, settings: &ListenSettings) -> Self {
        Self {
            reply_cache: ReplyCache::new(sys::random_u64(), settings.max_clients),
            scratch: Vec::new(),
            commands,
            service: None,
            handlers,
            is_stopped: false,
            given_up: 0,
            early: Vec::new(),
            early_bytes: 0,
            registering_until: Time::now() + REGISTRATION_GRACE,
            awaits_service: false,
            retry_at: Time::NEVER,
            counts: CallCounts::new(settings.report_every),
            complaints: Complaints::new(settings.prints_errors),
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn commands(&self) -> &CommandReceiver {
        &self.commands
    }

    pub fn retry_at(&self) -> Time {
        self.retry_at
    }

    /// True if a handler's thread has been given work.
    #[inline]
    pub fn frame(&mut self, connections: &mut Connections, link: &mut CacheLink, frame: &[u8]) -> bool {
        if !self.handlers.is_reachable() {
            return false;
        }
        let (header, arguments) = wire::split_frame::<RequestHeader>(frame);
        let (now, procedure) = (connections.now(), header.procedure);
        if procedure == wire::SHARE_MEMORY {
            let bytes = Reader::new(arguments).read_last::<u32>().unwrap_or(0);
            connections.share_memory(link.id, bytes as usize);
            return false;
        }
        let call = self.reply_cache.receive(now, link, header, arguments, connections);
        self.pass_on_notices(connections);
        let Some(call) = call else { return false };
        if procedure == wire::BIND
            || self.offer_to_service(connections, call, procedure, arguments, &link.peer)
        {
            self.counts.count(procedure);
            return false;
        }
        let time_left = header.time_left().filter(|_| self.reply_cache.is_extended(call.caller));
        let arrival = Arrival {
            id: call,
            procedure,
            arguments: spare::copy(arguments),
            peer: link.peer.clone(),
            at: now,
            deadline: time_left.map_or(Time::NEVER, |left| now + left),
            wanted: self.reply_cache.wanted(call),
        };
        let handed_over = self.offer_to_handler(connections, arrival);
        // An inline handler's reply, or a refusal, is taken at once, so that a peer which does not read is throttled.
        if !handed_over {
            self.obey_commands(connections, now + SLICE);
        }
        handed_over
    }

    #[inline(always)]
    fn service<'a>(
        &'a mut self,
        connections: &'a mut Connections,
    ) -> Option<(&'a mut dyn Service, Context<'a>)> {
        let context = Context { reply_cache: &mut self.reply_cache, connections, scratch: &mut self.scratch };
        Some((self.service.as_deref_mut()?, context))
    }

    /// False if no service has the procedure.
    #[inline(always)]
    fn offer_to_service(
        &mut self,
        connections: &mut Connections,
        call: CallId,
        procedure: u32,
        arguments: &[u8],
        peer: &Arc<Peer>,
    ) -> bool {
        let ticket = self.reply_cache.next_ticket();
        let Some((service, mut context)) = self.service(connections).filter(|(it, _)| it.serves(procedure))
        else {
            return false;
        };
        match service.call(&mut context, ServiceRequest { call, ticket, procedure, arguments, peer }) {
            Ok(()) => _ = self.reply_cache.issue_ticket(call),
            Err(error) => self.fail(connections, call, procedure, &error),
        }
        true
    }

    /// True if the call has gone to the pool.
    fn offer_to_handler(&mut self, connections: &mut Connections, arrival: Arrival) -> bool {
        let (procedure, pool) = (arrival.procedure, self.handlers.pool());
        if let Some(handler) = self.handlers.get(procedure) {
            self.counts.count(procedure);
            // Dead calls must not keep this one out.
            if self.given_up > 0 && pool.drop_unwanted(self.given_up) {
                self.given_up = 0;
            }
            if self.handlers.run(connections.now(), handler, arrival) {
                self.retry_at = self.retry_at.min(pool.catch_up(connections.now()));
                return true;
            }
        } else if connections.now() < self.holds_early_calls_until()
            && self.early_bytes + arrival.cost() <= MAX_EARLY_CALL_BYTES
        {
            self.early_bytes += arrival.cost();
            self.early.push(NetworkCommand::Retry(Box::new(arrival)));
            self.retry_at = self.retry_at.min(self.holds_early_calls_until());
        } else {
            self.handlers.count_unknown_call(procedure);
            let refusal =
                ErrorKind::NoProcedure.because(format!("the server has no procedure {procedure:#x}"));
            self.fail(connections, arrival.id, procedure, &refusal);
        }
        false
    }

    #[cold]
    fn fail(&mut self, connections: &mut Connections, call: CallId, procedure: u32, error: &Error) {
        self.complaints.note(procedure, error);
        self.reply_cache.fail(connections.now(), call, error, connections);
    }

    /// For work that the network thread gives itself.
    pub fn queue(&mut self, command: NetworkCommand) {
        self.commands.extend([command]);
    }

    /// Does what has been asked for, until the time is up.
    pub fn obey_commands(&mut self, connections: &mut Connections, until: Time) {
        while let Some(command) = self.commands.next() {
            self.obey(connections, command);
            if !self.commands.have_come() {
                return;
            }
            connections.read_clock();
            if connections.now() >= until {
                return;
            }
        }
    }

    fn obey(&mut self, connections: &mut Connections, command: NetworkCommand) {
        match command {
            NetworkCommand::Reply { call, outcome: Ok((status, body)), .. } => {
                self.reply_cache.reply(connections.now(), call, status, body.into(), connections);
            }
            NetworkCommand::Reply { call, procedure, outcome: Err(error) } => {
                self.fail(connections, call, procedure, &error);
            }
            NetworkCommand::AwaitService => self.awaits_service = true,
            NetworkCommand::Attach(service) => {
                if service.as_ref().is_some_and(|service| service.keeps_users_apart()) {
                    self.reply_cache.keep_users_apart();
                }
                (self.service, self.awaits_service) = (service, false);
                self.commands.extend(self.early.drain(..));
            }
            NetworkCommand::Tick => self.commands.extend(self.early.drain(..)),
            NetworkCommand::Retry(arrival) => {
                self.early_bytes -= arrival.cost();
                let Arrival { id, procedure, ref arguments, ref peer, ref wanted, .. } = *arrival;
                // A service would never hear that this caller has given up. A handler looks for itself.
                if wanted.strong_count() == 0 && self.service.as_ref().is_some_and(|it| it.serves(procedure))
                {
                    return;
                }
                if self.offer_to_service(connections, id, procedure, arguments, peer) {
                    self.counts.count(procedure);
                } else {
                    self.offer_to_handler(connections, *arrival);
                }
            }
            NetworkCommand::Ready(key) => {
                if let Some((service, mut context)) = self.service(connections) {
                    service.ready(&mut context, key);
                }
            }
            NetworkCommand::Stop => self.is_stopped = true,
        }
    }

    pub fn retry(&mut self, now: Time) {
        if self.retry_at <= now {
            self.commands.extend(self.early.drain(..));
            self.retry_at = self.handlers.pool().catch_up(now);
        }
    }

    fn holds_early_calls_until(&self) -> Time {
        if self.awaits_service { Time::NEVER } else { self.registering_until }
    }

    /// Returns when the service must run next.
    #[inline]
    pub fn tick_service(&mut self, connections: &mut Connections) -> Time {
        let settled = connections.read_queue().settled();
        let Some((service, mut context)) = self.service(connections) else { return Time::NEVER };
        service.tick(&mut context, settled)
    }

    /// Drops a slice of what nobody can still be waiting for, and returns when there is more to drop.
    pub fn sweep(&mut self, connections: &mut Connections) -> Time {
        let next = self.reply_cache.sweep(connections.now());
        self.pass_on_notices(connections);
        next
    }

    #[cfg(test)]
    pub fn duplicates(&self) -> u64 {
        self.reply_cache.duplicates()
    }

    #[inline]
    fn pass_on_notices(&mut self, connections: &mut Connections) {
        while let Some(notice) = self.reply_cache.next_notice() {
            match notice {
                Notice::GaveUp(..) => self.given_up = self.given_up.saturating_add(1),
                Notice::Gone(_) => self.given_up = usize::MAX,
                Notice::Absent(_) | Notice::Present(_) => {}
            }
            if let Some((service, mut context)) = self.service(connections) {
                service.notice(&mut context, notice);
            }
        }
    }

    /// Only between frames, so that a call never outlives the news that its caller left.
    #[inline(always)]
    pub fn report_closed_connections(&mut self, connections: &mut Connections) {
        while let Some(link) = connections.next_closed() {
            self.reply_cache.disconnected(connections.now(), link);
            self.pass_on_notices(connections);
        }
    }
}
