//! From a request frame to the code that serves it, and from another thread's reply to its caller.

use std::sync::Arc;

use super::call_counts::CallCounts;
use super::commands::{CommandReceiver, NetworkCommand};
use super::complaints::Complaints;
use super::event_loop::SLICE;
use super::handlers::Handlers;
use super::procedure::Arrival;
use super::reply_cache::{CacheLink, CallId, Notice};
use super::service::{Context, Service, ServiceRequest};
use super::settings::ListenSettings;
use crate::limits::{MAX_EARLY_CALL_BYTES, REGISTRATION_GRACE};
use crate::rpc::protocol::marshal::Reader;
use crate::rpc::protocol::spare;
use crate::rpc::protocol::wire::{self, RequestHeader};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{Error, ErrorKind};

pub struct Dispatcher {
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
    pub fn frame(&mut self, context: &mut Context, link: &mut CacheLink, frame: &[u8]) -> bool {
        if !self.handlers.is_reachable() {
            return false;
        }
        let (header, arguments) = wire::split_frame::<RequestHeader>(frame);
        let (now, procedure) = (context.now, header.procedure);
        if procedure == wire::SHARE_MEMORY {
            let bytes = Reader::new(arguments).read_last::<u32>().unwrap_or(0);
            context.connections.share_memory(link.id, bytes as usize);
            return false;
        }
        let call = context.reply_cache.receive(now, link, header, arguments, &mut context.connections);
        self.pass_on_notices(context);
        let Some(call) = call else { return false };
        if procedure == wire::BIND || self.offer_to_service(context, call, procedure, arguments, &link.peer) {
            self.counts.count(procedure);
            return false;
        }
        let time_left = header.time_left().filter(|_| context.reply_cache.is_extended(call.caller));
        let arrival = Arrival {
            id: call,
            procedure,
            arguments: spare::copy(arguments),
            peer: link.peer.clone(),
            at: now,
            deadline: time_left.map_or(Time::NEVER, |left| now + left),
            wanted: context.reply_cache.wanted(call),
        };
        let handed_over = self.offer_to_handler(context, arrival);
        // An inline handler's reply, or a refusal, is taken at once, so that a peer which does not read is throttled.
        if !handed_over {
            self.obey_commands(context, now + SLICE);
        }
        handed_over
    }

    /// False if no service has the procedure.
    #[inline(always)]
    fn offer_to_service(
        &mut self,
        context: &mut Context,
        call: CallId,
        procedure: u32,
        arguments: &[u8],
        peer: &Arc<Peer>,
    ) -> bool {
        let Some(service) = self.service.as_mut().filter(|service| service.serves(procedure)) else {
            return false;
        };
        let ticket = context.reply_cache.next_ticket();
        match service.call(context, ServiceRequest { call, ticket, procedure, arguments, peer }) {
            Ok(()) => _ = context.reply_cache.issue_ticket(call),
            Err(error) => self.fail(context, call, procedure, &error),
        }
        true
    }

    /// True if the call has gone to the pool.
    fn offer_to_handler(&mut self, context: &mut Context, arrival: Arrival) -> bool {
        let (procedure, pool) = (arrival.procedure, self.handlers.pool());
        if let Some(handler) = self.handlers.get(procedure) {
            self.counts.count(procedure);
            // Dead calls must not keep this one out.
            if self.given_up > 0 && pool.drop_unwanted(self.given_up) {
                self.given_up = 0;
            }
            if self.handlers.run(context.now, handler, arrival) {
                self.retry_at = self.retry_at.min(pool.catch_up(context.now));
                return true;
            }
        } else if context.now < self.holds_early_calls_until()
            && self.early_bytes + arrival.cost() <= MAX_EARLY_CALL_BYTES
        {
            self.early_bytes += arrival.cost();
            self.early.push(NetworkCommand::Retry(Box::new(arrival)));
            self.retry_at = self.retry_at.min(self.holds_early_calls_until());
        } else {
            self.handlers.count_unknown_call(procedure);
            let refusal =
                ErrorKind::NoProcedure.because(format!("the server has no procedure {procedure:#x}"));
            self.fail(context, arrival.id, procedure, &refusal);
        }
        false
    }

    #[cold]
    fn fail(&mut self, context: &mut Context, call: CallId, procedure: u32, error: &Error) {
        self.complaints.note(procedure, error);
        context.fail(call, error);
    }

    /// For work that the network thread gives itself.
    pub fn queue(&mut self, command: NetworkCommand) {
        self.commands.extend([command]);
    }

    /// Does what has been asked for, until the time is up.
    pub fn obey_commands(&mut self, context: &mut Context, until: Time) {
        while let Some(command) = self.commands.next() {
            self.obey(context, command);
            if !self.commands.have_come() {
                return;
            }
            context.read_clock();
            if context.now >= until {
                return;
            }
        }
    }

    fn obey(&mut self, context: &mut Context, command: NetworkCommand) {
        match command {
            NetworkCommand::Reply { call, outcome: Ok((status, body)), .. } => {
                context.send(call, status, body.into());
            }
            NetworkCommand::Reply { call, procedure, outcome: Err(error) } => {
                self.fail(context, call, procedure, &error);
            }
            NetworkCommand::AwaitService => self.awaits_service = true,
            NetworkCommand::Attach(service) => {
                if service.as_ref().is_some_and(|service| service.keeps_users_apart()) {
                    context.reply_cache.keep_users_apart();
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
                if self.offer_to_service(context, id, procedure, arguments, peer) {
                    self.counts.count(procedure);
                } else {
                    self.offer_to_handler(context, *arrival);
                }
            }
            NetworkCommand::Ready(key) => {
                if let Some(service) = &mut self.service {
                    service.ready(context, key);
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
    pub fn tick_service(&mut self, context: &mut Context) -> Time {
        let settled = context.connections.read_queue().settled();
        self.service.as_mut().map_or(Time::NEVER, |service| service.tick(context, settled))
    }

    #[inline]
    pub fn pass_on_notices(&mut self, context: &mut Context) {
        while let Some(notice) = context.reply_cache.next_notice() {
            match notice {
                Notice::GaveUp(..) => self.given_up = self.given_up.saturating_add(1),
                Notice::Gone(_) => self.given_up = usize::MAX,
                Notice::Absent(_) | Notice::Present(_) => {}
            }
            if let Some(service) = &mut self.service {
                service.notice(context, notice);
            }
        }
    }

    /// Only between frames, so that a call never outlives the news that its caller left.
    #[inline(always)]
    pub fn report_closed_connections(&mut self, context: &mut Context) {
        while let Some(link) = context.connections.next_closed() {
            context.reply_cache.disconnected(context.now, link);
            self.pass_on_notices(context);
        }
    }
}
