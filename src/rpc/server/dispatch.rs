//! From a request frame to the code that serves it, and from another thread's reply to its caller.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::call_counts::CallCounts;
use super::commands::{Command, CommandReceiver};
use super::connection::Input;
use super::connections::Served;
use super::handlers::{Handlers, Thread};
use super::procedure::Arrival;
use super::read_queue::CLASSES;
use super::reply_cache::{CacheLink, CallId, Notice};
use super::schedule::{Job, Slice};
use super::service::{Context, Request, Service};
use crate::ErrorKind;
use crate::limits::{MAX_EARLY_CALL_BYTES, REGISTRATION_GRACE};
use crate::rpc::protocol::marshal::Reader;
use crate::rpc::protocol::spare;
use crate::rpc::protocol::wire::{self, RequestHeader};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;

pub struct Dispatcher {
    pub context: Context,
    pub commands: CommandReceiver,
    service: Option<Box<dyn Service>>,
    handlers: Arc<Handlers>,
    /// A call has gone to the pool in this turn.
    handed_over: bool,
    is_stopped: bool,
    /// Calls given up since the pool's queue was last cleared of such.
    given_up: usize,
    /// Calls that came before their procedures were registered.
    early: VecDeque<Arrival>,
    /// How many at the front have not been tried since the procedures last changed.
    untried: usize,
    early_bytes: usize,
    registering_until: Time,
    counts: CallCounts,
}

impl Dispatcher {
    pub fn new(
        context: Context,
        commands: CommandReceiver,
        handlers: Arc<Handlers>,
        report_every: u32,
    ) -> Self {
        Self {
            registering_until: context.now + REGISTRATION_GRACE,
            context,
            commands,
            service: None,
            handlers,
            handed_over: false,
            is_stopped: false,
            given_up: 0,
            early: VecDeque::new(),
            untried: 0,
            early_bytes: 0,
            counts: CallCounts::new(report_every),
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn has_handed_over(&self) -> bool {
        self.handed_over
    }

    /// Whether this turn's whole work is to read one connection.
    #[inline]
    pub fn has_only_one_read(&self) -> bool {
        self.context.connections.read_queue.total() == 1
            && self.context.now < self.context.schedule.next()
            && !self.commands.have_come()
    }

    /// One read for each connection in a turn keeps a busy one from starving the rest of its class.
    #[inline]
    pub fn read_connections(&mut self) {
        self.handed_over = false;
        self.report_closed_connections();
        let is_crowded = self.context.connections.read_queue.total() > 1;
        for class in CLASSES {
            let began = self.context.now;
            for _ in 0..self.context.connections.read_queue.len(class) {
                match self.context.connections.start_reading(class, &mut self.context.now) {
                    Some(input) => self.serve(input, is_crowded),
                    None => self.context.now = Time::now(),
                }
                self.context.schedule.plan_sweep(self.context.now);
                self.report_closed_connections();
                if is_crowded && Slice::from(began).is_over_at(self.context.now) {
                    break;
                }
            }
        }
    }

    /// Serves one connection's frames for at most a slice.
    #[inline]
    fn serve(&mut self, mut input: Box<Input>, is_crowded: bool) {
        let (id, read_at, mut took) = (input.link.id, self.context.now, None);
        loop {
            match input.inbox.next_frame() {
                Ok(Some(frame)) => self.frame(&mut input.link, frame),
                Ok(None) => break,
                Err(error) => break self.context.connections.refuse(id, &error),
            }
            if input.inbox.is_empty() && !is_crowded {
                took = Some(self.context.now - read_at);
                break;
            }
            self.context.now = Time::now();
            took = Some(self.context.now - read_at);
            // Closing can happen in the middle, and then the client sends the rest again.
            if Slice::from(read_at).is_over_at(self.context.now)
                || !self.context.connections.takes_requests(id)
            {
                break;
            }
        }
        self.context.connections.finish_reading(
            self.context.now,
            input,
            Served { took, handed_over: self.handed_over },
        );
    }

    #[inline]
    fn frame(&mut self, link: &mut CacheLink, frame: &[u8]) {
        if !self.handlers.reachable.load(Ordering::Relaxed) {
            return;
        }
        let (header, arguments) = wire::split_frame::<RequestHeader>(frame);
        let Context { now, reply_cache, connections, .. } = &mut self.context;
        let procedure = header.procedure;
        if procedure == wire::SHARE_MEMORY {
            let bytes = Reader::new(arguments).read_last::<u32>().unwrap_or(0);
            return connections.share_memory(link.id, bytes as usize);
        }
        let call = reply_cache.receive(*now, link, header, arguments, connections);
        self.pass_on_notices();
        let Some(call) = call else { return };
        if procedure == wire::BIND {
            return self.counts.count(procedure);
        }
        if !self.offer_to_service(call, procedure, arguments, &link.peer) {
            let Context { now, reply_cache, .. } = &mut self.context;
            let time_left = header.time_left().filter(|_| reply_cache.is_extended(call.caller));
            let arrival = Arrival {
                id: call,
                procedure,
                arguments: spare::copy(arguments),
                peer: link.peer.clone(),
                at: *now,
                deadline: time_left.map_or(Time::NEVER, |left| *now + left),
                wanted: reply_cache.wanted(call),
            };
            self.offer_to_handler(arrival);
        }
    }

    /// False if no service has the procedure.
    #[inline]
    fn offer_to_service(&mut self, call: CallId, procedure: u32, arguments: &[u8], peer: &Arc<Peer>) -> bool {
        let Some(service) = self.service.as_mut().filter(|service| service.serves(procedure)) else {
            return false;
        };
        self.context.complaints.procedure = procedure;
        let ticket = self.context.reply_cache.issue_ticket(call);
        service.call(&mut self.context, Request { call, ticket, procedure, arguments, peer });
        self.counts.count(procedure);
        true
    }

    fn offer_to_handler(&mut self, arrival: Arrival) {
        let procedure = arrival.procedure;
        if let Some(handler) = self.handlers.get(procedure) {
            self.counts.count(procedure);
            // Dead calls must not keep this one out. Each pays for looking at a few of the others.
            if self.given_up > self.handlers.pool.queue_length() / 8 {
                self.given_up = 0;
                self.handlers.pool.drop_unwanted();
            }
            match self.handlers.run(self.context.now, handler, arrival) {
                // Its reply is taken at once, so that a peer which does not read is throttled.
                Thread::Network => self.obey_commands(),
                Thread::Pool => self.handed_over = true,
            }
            if self.handlers.pool.is_short_of_threads() {
                self.context.schedule.run_by(Job::RetryThreads, self.context.now);
            }
        } else if self.context.now < self.holds_early_calls_until()
            && self.early_bytes + arrival.cost() <= MAX_EARLY_CALL_BYTES
        {
            self.early_bytes += arrival.cost();
            self.early.push_back(arrival);
            self.context.schedule.run_by(Job::RetryEarlyCalls, self.holds_early_calls_until());
        } else {
            self.handlers.unknown_calls.fetch_add(u64::from(!wire::is_probe(procedure)), Ordering::Relaxed);
            self.context.complaints.procedure = procedure;
            let refusal =
                ErrorKind::NoProcedure.because(format!("the server has no procedure {procedure:#x}"));
            self.context.fail(arrival.id, &refusal);
        }
    }

    /// For a slice, does what other threads have asked for.
    pub fn obey_commands(&mut self) {
        let slice = Slice::from(self.context.now);
        while !self.is_stopped
            && let Some(command) = self.commands.next()
        {
            self.obey(command);
            if !self.commands.have_come() {
                return;
            }
            self.context.now = Time::now();
            if slice.is_over_at(self.context.now) {
                return;
            }
        }
    }

    /// An inline handler that has stopped its server replies after that.
    pub fn obey_last_commands(&mut self) {
        while let Some(command) = self.commands.next() {
            self.obey(command);
        }
    }

    fn obey(&mut self, command: Command) {
        self.context.schedule.plan_sweep(self.context.now);
        match command {
            Command::Reply { call, outcome: Ok((status, body)), .. } => {
                self.context.send(call, status, body.into())
            }
            Command::Reply { call, procedure, outcome: Err(error) } => {
                self.context.complaints.procedure = procedure;
                self.context.fail(call, &error);
            }
            Command::Attach(service) => {
                if service.keeps_users_apart() {
                    self.context.reply_cache.keep_users_apart();
                }
                self.service = Some(service);
                self.procedures_changed();
            }
            Command::Tick => self.procedures_changed(),
            Command::Stop => self.is_stopped = true,
        }
    }

    /// Lets the service run, sends the replies, and returns when the next turn is due.
    #[inline]
    pub fn finish_turn(&mut self) -> Time {
        let settled = self.context.connections.read_queue.settled();
        let due =
            self.service.as_mut().map_or(Time::NEVER, |service| service.tick(&mut self.context, settled));
        self.context.connections.flush(self.context.now, None);
        due.min(self.context.schedule.next())
    }

    #[inline]
    pub fn pass_on_notices(&mut self) {
        while let Some(notice) = self.context.reply_cache.next_notice() {
            match notice {
                Notice::GaveUp(..) => self.given_up = self.given_up.saturating_add(1),
                Notice::Gone(_) => self.given_up = usize::MAX,
                Notice::Absent(_) | Notice::Present(_) => {}
            }
            if let Some(service) = &mut self.service {
                service.notice(&mut self.context, notice);
            }
        }
    }

    /// Only between frames, so that a call never outlives the news that its caller left.
    #[inline]
    pub fn report_closed_connections(&mut self) {
        while let Some(link) = self.context.connections.next_closed() {
            self.report_closed(link);
        }
    }

    #[cold]
    fn report_closed(&mut self, link: CacheLink) {
        self.context.reply_cache.disconnected(self.context.now, link);
        self.context.schedule.plan_sweep(self.context.now);
        self.pass_on_notices();
    }

    /// This and the next two are jobs, and return when to go on.
    pub fn tell_service(&mut self, ready: &mut VecDeque<usize>) -> Time {
        let slice = Slice::from(self.context.now);
        while let (Some(service), Some(key)) = (&mut self.service, ready.pop_front()) {
            service.ready(&mut self.context, key);
            self.context.now = Time::now();
            if slice.is_over_at(self.context.now) {
                return Time::ZERO;
            }
        }
        Time::NEVER
    }

    pub fn retry_threads(&self) -> Time {
        self.handlers.pool.catch_up(self.context.now)
    }

    pub fn retry_early_calls(&mut self) -> Time {
        let slice = Slice::from(self.context.now);
        if self.context.now >= self.holds_early_calls_until() {
            self.untried = self.early.len();
        }
        while self.untried > 0
            && let Some(arrival) = self.early.pop_front()
        {
            self.untried -= 1;
            self.early_bytes -= arrival.cost();
            let Arrival { id: call, procedure, ref arguments, ref peer, .. } = arrival;
            if !self.offer_to_service(call, procedure, arguments, peer) {
                self.offer_to_handler(arrival);
            }
            if slice.is_over() {
                return Time::ZERO;
            }
        }
        if self.early.is_empty() { Time::NEVER } else { self.holds_early_calls_until() }
    }

    /// A handler or a service may have been added.
    fn procedures_changed(&mut self) {
        self.untried = self.early.len();
        if self.untried > 0 {
            self.context.schedule.run_by(Job::RetryEarlyCalls, Time::ZERO);
        }
    }

    /// A service may be slow to start, and a client told "no such procedure" meanwhile would
    /// take this for a classic server.
    fn holds_early_calls_until(&self) -> Time {
        let is_starting = self.service.is_none() && self.handlers.has_service.load(Ordering::Relaxed);
        if is_starting { Time::NEVER } else { self.registering_until }
    }
}
