//! From a request frame to the code that serves it.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write as _;
use std::io::Write as _;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::call::Call;
use super::commands::Command;
use super::connection::Requests;
use super::service::{Context, Request, Service};
use super::shared::Shared;
use super::slice::Slice;
use crate::limits::{MAX_EARLY_CALL_BYTES, REGISTRATION_GRACE};
use crate::rpc::protocol::marshal::Reader;
use crate::rpc::protocol::wire::{self, RequestHeader, reply_header};
use crate::rpc::server::reply_cache::{CallId, ConnectionId, Transmit};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// A call that came before its procedure was registered.
struct EarlyCall {
    call: CallId,
    procedure: u32,
    arguments: Vec<u8>,
    peer: Arc<Peer>,
}

pub struct Dispatcher {
    pub context: Context,
    pub service: Option<Box<dyn Service>>,
    /// A call has gone to the pool since the network thread last waited.
    pub handed_over: bool,
    shared: Arc<Shared>,
    early: VecDeque<EarlyCall>,
    /// How many at the front have not been tried since the procedures last changed.
    untried: usize,
    early_bytes: usize,
    registering_until: Time,
    counts: BTreeMap<u32, u64>,
    counted: u64,
    report_every: u64,
}

impl Dispatcher {
    pub fn new(context: Context, shared: Arc<Shared>, report_every: u32) -> Self {
        let registering_until = context.now + REGISTRATION_GRACE;
        Self {
            context,
            service: None,
            handed_over: false,
            shared,
            early: VecDeque::new(),
            untried: 0,
            early_bytes: 0,
            registering_until,
            counts: BTreeMap::new(),
            counted: 0,
            report_every: report_every.into(),
        }
    }

    /// Serves one connection's frames for at most a slice.
    pub fn serve(&mut self, connection: ConnectionId, mut requests: Requests) {
        self.context.now = requests.read_at;
        if let Some(identity) = requests.identity.take() {
            self.admit(connection, identity);
        }
        let (slice, mut served_until) = (Slice::from(requests.read_at), None);
        // Closing can happen in the middle, and then the client sends the rest again.
        while !slice.is_over_at(self.context.now) && self.context.connections.takes_requests(connection) {
            match requests.inbox.next_frame() {
                Ok(Some(frame)) => self.frame(connection, &requests.peer, frame),
                Ok(None) => break,
                Err(error) => self.context.connections.refuse(connection, &error),
            }
            self.context.now = Time::now();
            served_until = Some(self.context.now);
        }
        requests.handed_over = self.handed_over;
        self.context.connections.finish_reading(connection, requests, served_until);
    }

    fn frame(&mut self, connection: ConnectionId, peer: &Arc<Peer>, frame: &[u8]) {
        if !self.shared.reachable.load(Ordering::Relaxed) {
            return;
        }
        let (header, arguments) = wire::split_frame::<RequestHeader>(frame);
        if header.procedure == wire::SHARE_MEMORY {
            let bytes = Reader::new(arguments).read_last::<u32>().unwrap_or(0);
            return self.context.connections.share_memory(connection, bytes as usize);
        }
        let Context { now, reply_cache, connections, .. } = &mut self.context;
        let call = reply_cache.receive(*now, connection, header, arguments, connections);
        self.pass_on_notices();
        match (call, header.procedure) {
            (None, _) => {}
            (Some(_), wire::BIND) => self.count(wire::BIND),
            (Some(call), procedure) => self.run(Request { call, procedure, arguments, peer }),
        }
    }

    /// Ends a TLS handshake with the frame that the client waits for: a welcome or a refusal.
    fn admit(&mut self, connection: ConnectionId, identity: Result<String>) {
        match identity {
            Ok(identity) => {
                self.context.reply_cache.identify(connection, identity.into());
                self.context.connections.transmit(connection, reply_header(0, 0, 0), &[]);
            }
            Err(refusal) => self.context.connections.refuse(connection, &refusal),
        }
    }

    pub fn pass_on_notices(&mut self) {
        while let Some(notice) = self.context.reply_cache.next_notice() {
            if let Some(service) = &mut self.service {
                service.notice(&mut self.context, notice);
            }
        }
    }

    /// Only between frames, so that a call never outlives the news that its caller left.
    pub fn report_closed_connections(&mut self) {
        while let Some(connection) = self.context.connections.next_closed() {
            self.context.reply_cache.disconnected(self.context.now, connection);
            self.pass_on_notices();
        }
    }

    /// A handler or a service may have been added.
    pub fn procedures_changed(&mut self) {
        self.untried = self.early.len();
    }

    /// Tries early calls again for a slice, and returns when to go on.
    pub fn retry_early_calls(&mut self) -> Time {
        let now = self.context.now;
        if !self.early.is_empty() && now >= self.holds_early_calls_until() {
            self.untried = self.early.len();
        }
        while self.untried > 0
            && let Some(EarlyCall { call, procedure, arguments, peer }) = self.early.pop_front()
        {
            self.untried -= 1;
            self.early_bytes -= size_of::<EarlyCall>() + arguments.len();
            self.run(Request { call, procedure, arguments: &arguments, peer: &peer });
            if Slice::from(now).is_over() {
                return now;
            }
        }
        if self.early.is_empty() { Time::NEVER } else { self.holds_early_calls_until() }
    }

    /// A service may be slow to start, and a client told "no such procedure" meanwhile would
    /// take this for a classic server.
    fn holds_early_calls_until(&self) -> Time {
        let starting = self.service.is_none() && self.shared.has_service.load(Ordering::Relaxed);
        if starting { Time::NEVER } else { self.registering_until }
    }

    /// Starts the handlers' threads that could not start earlier, and returns when to try again.
    pub fn retry_threads(&self) -> Time {
        self.shared.pool.catch_up(self.context.now)
    }

    fn run(&mut self, request: Request<'_>) {
        let Request { call, procedure, arguments, peer } = request;
        if let Some(service) = &mut self.service
            && service.serves(procedure)
        {
            service.call(&mut self.context, request);
            return self.count(procedure);
        }
        let handler = self.shared.handlers().get(&procedure).cloned();
        let cost = size_of::<EarlyCall>() + arguments.len();
        if let Some(handler) = handler {
            self.count(procedure);
            self.handed_over = true;
            let (server, arguments) = (self.shared.commands.clone(), arguments.to_vec());
            let queued = self.shared.pool.run(arguments.len(), move |started| match started {
                Ok(()) => handler(Call::new(server, call, arguments)),
                Err(refusal) => server.send(Command::Reply(call, Err(refusal))),
            });
            if let Err(refusal) = queued {
                self.context.fail(call, &refusal);
            }
        } else if self.context.now < self.holds_early_calls_until()
            && self.early_bytes + cost <= MAX_EARLY_CALL_BYTES
        {
            self.early_bytes += cost;
            self.early.push_back(EarlyCall {
                call,
                procedure,
                arguments: arguments.to_vec(),
                peer: peer.clone(),
            });
        } else {
            self.context.fail(
                call,
                &ErrorKind::NoProcedure.because(format!("the server has no procedure {procedure:#x}")),
            );
        }
    }

    /// The lab's `RPC_COUNT` report.
    fn count(&mut self, procedure: u32) {
        if self.report_every == 0 {
            return;
        }
        *self.counts.entry(procedure).or_default() += 1;
        self.counted += 1;
        if self.counted.is_multiple_of(self.report_every) {
            let mut line = String::from("RPC STATS: ");
            for (procedure, count) in &self.counts {
                let _ = write!(line, "{procedure:x}:{count} ");
            }
            let _ = writeln!(std::io::stdout(), "{line}");
        }
    }
}
