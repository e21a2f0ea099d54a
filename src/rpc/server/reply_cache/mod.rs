//! Whether a request may run, and where its reply goes. A state machine: requests and replies go
//! in, and frames to send and notices come out.
//!
//! ```text
//! CacheLink (kept by its connection) -> Client (in a slab) -> lane (in the client) -> saved reply
//! ```
//!
//! A request follows those arrows, and a reply starts from the slot and the lane in its [`CallId`],
//! so neither searches. Whatever is forgotten, to stay within a limit or by age, is refused from
//! then on: a call's record leaves its xid behind, and a client's leaves its nonce in `nonces`.
//! `retention` decides what that is.

mod calls;
mod clients;
mod ids;
mod nonces;
mod record;
mod retention;
mod saved;
mod window;

use std::sync::{Arc, Weak};
use std::time::Duration;

use slab::Slab;
use smallvec::SmallVec;

use self::calls::Calls;
use self::clients::{Client, Clients};
pub use self::ids::{CallId, Caller, ConnectionId, Notice, Ticket, Transmit};
use self::record::{CallRecord, Stage, Verdict};
use self::retention::Retention;
pub use self::saved::Body;
use self::saved::SavedReply;
use self::window::Window;
use crate::limits::{LANE_BYTES, MAX_CLIENTS_PER_CONNECTION, MAX_LANES};
use crate::rpc::protocol::bind::{self, Extension, Version};
use crate::rpc::protocol::marshal::{Encode, Reader};
use crate::rpc::protocol::wire::{self, Lane, Nonce, ReplyHeader, RequestHeader, Xid};
use crate::rpc::transport::stream::Peer;
use crate::sys::{self, Time};
use crate::{Error, ErrorKind};

/// A busy client is put in its new place in the order of idleness no more often than this.
const IDLENESS_PRECISION: Duration = Duration::from_secs(1);

/// A connection as the reply cache knows it.
pub struct CacheLink {
    pub id: ConnectionId,
    pub peer: Arc<Peer>,
    /// Those heard on it, in the order in which they came. Some may have moved on, or be forgotten.
    callers: SmallVec<[Caller; 1]>,
    anonymous: Option<Caller>,
}

impl CacheLink {
    pub fn new(id: ConnectionId, peer: Arc<Peer>) -> Self {
        Self { id, peer, callers: SmallVec::new(), anonymous: None }
    }
}

/// How many clients and calls one slice of a [`Refusal`] looks at, and how many calls it answers.
const LOOKS_PER_SLICE: usize = 16_384;
const REFUSALS_PER_SLICE: usize = 512;

/// Fails the calls that the service had when this began. They may be a million, so it goes in slices.
pub struct Refusal {
    error: Error,
    up_to: Ticket,
    next_slot: usize,
}

pub struct ReplyCache {
    clients: Clients,
    max_clients: usize,
    retention: Retention,
    keeps_users_apart: bool,
    last_ticket: Ticket,
    /// Retries that got a saved reply, or were recognised as still running.
    pub duplicates: u64,
}

impl ReplyCache {
    pub fn new(random: u64, max_clients: usize) -> Self {
        Self {
            clients: Clients::new(random),
            max_clients,
            retention: Retention::new(),
            keeps_users_apart: false,
            last_ticket: Ticket::default(),
            duplicates: 0,
        }
    }

    /// From now on a client that one Unix user bound is refused to another. That is not the default,
    /// since a daemon that drops its privileges comes back as another user. TLS names are always compared.
    pub fn keep_users_apart(&mut self) {
        self.keeps_users_apart = true;
    }

    /// Notices must reach the service before the call that `receive` returned with them.
    #[inline]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.retention.notices.pop_front()
    }

    /// Returns the call if it is new and must run; it is then owed one `reply` or `fail`.
    /// Binds, duplicates and refusals are answered here. A new bind is returned already answered.
    #[inline]
    pub fn receive(
        &mut self,
        now: Time,
        link: &mut CacheLink,
        request: RequestHeader,
        arguments: &[u8],
        out: &mut impl Transmit,
    ) -> Option<CallId> {
        if request.procedure == wire::BIND {
            return self.bind(now, link, request, arguments, out);
        }
        match link.callers.last().and_then(|&caller| self.clients.get(caller)) {
            Some(client) if is_as_before(client, now, link, request) => {
                self.check(client.caller, link, request, out)
            }
            _ => self.attach_and_check(now, link, request, out),
        }
    }

    /// Saves the reply and sends it on the client's newest connection, if it has one.
    #[inline]
    pub fn reply(&mut self, now: Time, call: CallId, status: i32, body: Body, out: &mut impl Transmit) {
        if body.len() > wire::MAX_BODY_BYTES {
            let cause = format!("the handler ran, but {}", wire::too_large(body.len()));
            return self.fail(now, call, &ErrorKind::Handler.because(cause), out);
        }
        let CallId { caller, lane, xid } = call;
        let Some(client) = self.clients.get_mut(caller) else { return };
        let (is_listed, reply) = (body.spilled() || !client.is_extended(), SavedReply::new(status, body));
        let saved = match &mut client.calls {
            Calls::Lanes(lanes) => lanes[lane.index()].save(xid, reply),
            Calls::Window(window) => {
                window.save(xid, reply, |old| self.retention.write_off(caller, Lane::FIRST, old))
            }
            Calls::Anonymous(calls) => {
                calls.try_remove(lane.index());
                let connection = client.connection.expect("an anonymous client ends with its connection");
                return out.transmit(connection, ReplyHeader { xid, lane: Lane::FIRST, status }, &reply.body);
            }
        };
        let Some(saved) = saved else { return };
        if let Some(connection) = client.connection {
            out.transmit(connection, ReplyHeader { xid, lane, status }, &saved.body);
        }
        if is_listed {
            self.retention.saved.list(now, call, saved);
            self.retention.make_room_for(&mut self.clients, call);
        }
    }

    /// Replies with a negative status. Only an extended client can take the reason with it.
    #[inline(never)]
    pub fn fail(&mut self, now: Time, call: CallId, error: &Error, out: &mut impl Transmit) {
        let code = error.kind().code();
        let status = if code < 0 { code } else { ErrorKind::Handler.code() };
        let reason = if self.is_extended(call.caller) { error.to_string() } else { String::new() };
        self.reply(now, call, status, reason.into_bytes().into(), out);
    }

    pub fn is_extended(&self, caller: Caller) -> bool {
        self.clients.get(caller).is_some_and(Client::is_extended)
    }

    /// Something that lives for as long as this running call's reply is wanted.
    pub fn wanted(&mut self, call: CallId) -> Weak<()> {
        match self.running(call) {
            Some(Stage::Running(wanted)) => Arc::downgrade(wanted.get_or_insert_default()),
            _ => Weak::new(),
        }
    }

    /// For a call that the service is about to get.
    #[inline]
    pub fn issue_ticket(&mut self, call: CallId) -> Ticket {
        self.last_ticket.0 += 1;
        let ticket = self.last_ticket;
        if let Some(stage) = self.running(call) {
            *stage = Stage::InService(ticket);
        }
        ticket
    }

    pub fn begin_refusal(&self, error: Error) -> Refusal {
        Refusal { error, up_to: self.last_ticket, next_slot: 0 }
    }

    /// One slice. False once no call is left.
    pub fn refuse_some(&mut self, now: Time, refusal: &mut Refusal, out: &mut impl Transmit) -> bool {
        let (mut calls, mut looks) = (Vec::new(), 0);
        'slice: while looks < LOOKS_PER_SLICE && refusal.next_slot < self.clients.slot_count() {
            if let Some(client) = self.clients.in_slot(refusal.next_slot) {
                for (lane, record) in client.calls.iter() {
                    if calls.len() == REFUSALS_PER_SLICE {
                        break 'slice;
                    }
                    if matches!(record.stage, Stage::InService(ticket) if ticket <= refusal.up_to) {
                        calls.push(CallId { caller: client.caller, lane, xid: record.xid });
                    }
                    looks += 1;
                }
            }
            (refusal.next_slot, looks) = (refusal.next_slot + 1, looks + 1);
        }
        for call in calls {
            self.fail(now, call, &refusal.error, out);
        }
        refusal.next_slot < self.clients.slot_count()
    }

    pub fn disconnected(&mut self, now: Time, link: CacheLink) {
        for caller in link.callers {
            if is_attached(&self.clients, caller, link.id) {
                self.clients.change(caller, |client| (client.connection, client.last_seen) = (None, now));
                self.retention.notices.push_back(Notice::Absent(caller));
            }
        }
        if let Some(caller) = link.anonymous {
            self.retention.forget_client(&mut self.clients, caller);
        }
    }

    /// Drops a slice of what nobody can still be waiting for, and returns when there is more to drop.
    pub fn sweep(&mut self, now: Time) -> Time {
        self.retention.sweep(&mut self.clients, now)
    }

    #[cfg(test)]
    pub fn is_running(&mut self, call: CallId) -> bool {
        self.running(call).is_some()
    }

    #[inline]
    fn running(&mut self, call: CallId) -> Option<&mut Stage> {
        Some(&mut self.clients.get_mut(call.caller)?.calls.running(call)?.stage)
    }

    /// Decides on the request of a client that is known and has the lane.
    #[inline(always)]
    fn check(
        &mut self,
        caller: Caller,
        link: &CacheLink,
        request: RequestHeader,
        out: &mut impl Transmit,
    ) -> Option<CallId> {
        let RequestHeader { xid, procedure, xid_rep, .. } = request;
        let mut call = CallId { caller, lane: Lane::FIRST, xid };
        let verdict = match &mut self.clients.get_mut(caller).expect("the client was found just now").calls {
            Calls::Lanes(_) if procedure == wire::GOODBYE => {
                self.retention.forget_client(&mut self.clients, caller);
                return None;
            }
            Calls::Lanes(_) if procedure == wire::FORGET => {
                self.retention.forget_call(&mut self.clients, CallId { lane: request.lane(), ..call });
                return None;
            }
            Calls::Lanes(lanes) => {
                call.lane = request.lane();
                lanes[call.lane.index()]
                    .check_and_record(xid, |old| self.retention.write_off(caller, call.lane, old))
            }
            Calls::Window(window) => window
                .check_and_record(xid, xid_rep, |old| self.retention.write_off(caller, Lane::FIRST, old)),
            Calls::Anonymous(calls) => {
                return Some(CallId { lane: Lane(calls.insert(CallRecord::running(xid)) as u32), ..call });
            }
        };
        match verdict {
            Verdict::New => return Some(call),
            Verdict::InProgress => self.duplicates += 1,
            Verdict::Done(reply) => {
                self.duplicates += 1;
                out.transmit(
                    link.id,
                    ReplyHeader { xid, lane: call.lane, status: reply.status },
                    &reply.body,
                );
            }
            Verdict::Forgotten => out.transmit(
                link.id,
                ReplyHeader { xid, lane: call.lane, status: ErrorKind::Forgotten.code() },
                &[],
            ),
        }
        None
    }

    /// For a client that is new, has moved, has been idle, or needs another lane.
    #[cold]
    fn attach_and_check(
        &mut self,
        now: Time,
        link: &mut CacheLink,
        request: RequestHeader,
        out: &mut impl Transmit,
    ) -> Option<CallId> {
        let attached = self.identify(now, link, request, out).and_then(|caller| {
            let lanes = if self.is_extended(caller) { request.lane().index() + 1 } else { 0 };
            Ok((caller, self.attach(now, link, caller, lanes, out)?))
        });
        match attached {
            Ok((caller, has_returned)) => {
                let call = self.check(caller, link, request, out);
                // After the calls it gave up, so that none of those is served on its return.
                if has_returned && self.clients.get(caller).is_some() {
                    self.retention.notices.push_back(Notice::Present(caller));
                }
                call
            }
            Err(refusal) => {
                // Of a stranger we know only what its nonce suggests; a classic one ignores the lane.
                let is_extended = request.clt_nonce.0 >> 31 == 1 && request.procedure != wire::BIND;
                let lane = if is_extended { request.lane() } else { Lane::FIRST };
                out.transmit(link.id, ReplyHeader { xid: request.xid, lane, status: refusal.code() }, &[]);
                None
            }
        }
    }

    /// Finds the request's client. An unknown classic one gets a record, unless an earlier one may have been dropped.
    fn identify(
        &mut self,
        now: Time,
        link: &mut CacheLink,
        request: RequestHeader,
        out: &mut impl Transmit,
    ) -> Result<Caller, ErrorKind> {
        let told = self.clients.nonces.told(request.srv_nonce).ok_or(ErrorKind::ServerRestarted)?;
        let (nonce, is_bind) = (request.clt_nonce, request.procedure == wire::BIND);
        if nonce == Nonce::NONE {
            return Ok(*link.anonymous.get_or_insert_with(|| {
                let calls = Calls::Anonymous(Slab::new());
                let caller = self.clients.insert(now, nonce, told, link.peer.clone(), calls);
                self.clients.change(caller, |client| client.connection = Some(link.id));
                caller
            }));
        }
        let may_be_new = !self.clients.nonces.was_issued_to_client(nonce)
            && (is_bind || told == self.clients.nonces.latest_of_server());
        if self.clients.with_nonce(nonce).is_none() && may_be_new {
            self.add_client(now, link, nonce, Calls::Window(Window::default()), out);
        }
        let client = self.clients.with_nonce(nonce).ok_or(ErrorKind::Forgotten)?;
        let fits = if is_bind { !client.is_extended() } else { client.srv_nonce == told };
        let (binder, peer) = (&client.bound_by, &link.peer);
        let is_binder =
            binder.identity == peer.identity && (!self.keeps_users_apart || binder.name() == peer.name());
        if !fits {
            Err(ErrorKind::Forgotten)
        } else if client.connection != Some(link.id) && !is_binder {
            Err(ErrorKind::Denied)
        } else {
            Ok(client.caller)
        }
    }

    /// Notes that a client was heard on this link, and gives it so many lanes. True if it had no connection.
    /// Making room for the lanes may cost this very client its record.
    fn attach(
        &mut self,
        now: Time,
        link: &mut CacheLink,
        caller: Caller,
        lanes: usize,
        out: &mut impl Transmit,
    ) -> Result<bool, ErrorKind> {
        let mut old = None;
        self.clients.change(caller, |client| {
            // A late frame on an old connection must not draw replies away from the new one.
            old = client.connection;
            (client.connection, client.has_departed, client.last_seen) = (old.max(Some(link.id)), false, now);
            if let Calls::Lanes(present) = &mut client.calls {
                present.resize_with(lanes.max(present.len()), CallRecord::default);
            }
        });
        if old < Some(link.id) {
            link.callers.retain(|other| *other != caller && is_attached(&self.clients, *other, link.id));
            link.callers.push(caller);
            if link.callers.len() > MAX_CLIENTS_PER_CONNECTION {
                self.retention.evict(&mut self.clients, link.callers.remove(0), out);
            }
        }
        while self.clients.counted_lanes() > sys::affordable(MAX_LANES, LANE_BYTES) {
            let widest = self.clients.widest().expect("somebody has the lanes");
            self.retention.evict(&mut self.clients, widest, out);
        }
        self.clients.get(caller).map(|_| old.is_none()).ok_or(ErrorKind::Forgotten)
    }

    #[cold]
    fn bind(
        &mut self,
        now: Time,
        link: &mut CacheLink,
        request: RequestHeader,
        arguments: &[u8],
        out: &mut impl Transmit,
    ) -> Option<CallId> {
        let argument = Reader::new(arguments).read_last::<u32>();
        let version = argument.as_ref().map_or(bind::CLASSIC, |&offer| bind::agree(offer, bind::HIGHEST));
        if request.clt_nonce != Nonce::NONE && version != bind::CLASSIC {
            return self.bind_extended(now, link, request.xid, version, out);
        }
        let call = self.attach_and_check(now, link, request, out)?;
        let srv_nonce = self
            .clients
            .with_nonce(request.clt_nonce)
            .map_or(self.clients.nonces.latest_of_server(), |client| client.srv_nonce);
        match argument {
            Ok(_) => self.reply(now, call, 0, Body::from_slice(&srv_nonce.0.to_be_bytes()), out),
            Err(error) => self.fail(now, call, &error, out),
        }
        Some(call)
    }

    /// Not saved: a resent bind just draws another nonce, and the unused one ages out.
    fn bind_extended(
        &mut self,
        now: Time,
        link: &mut CacheLink,
        xid: Xid,
        version: Version,
        out: &mut impl Transmit,
    ) -> Option<CallId> {
        let Some(clt_nonce) = self.clients.issue_nonce() else {
            out.transmit(
                link.id,
                ReplyHeader { xid, lane: Lane::FIRST, status: ErrorKind::Limit.code() },
                &[],
            );
            return None;
        };
        let caller = self.add_client(now, link, clt_nonce, Calls::Lanes(Vec::with_capacity(1)), out);
        let mut result = Vec::new();
        (self.clients.nonces.latest_of_server(), Extension { version, clt_nonce }).encode(&mut result);
        // Else the next bind into a full table would forget this client before its first call.
        self.attach(now, link, caller, 0, out).expect("only lanes cost a client its own record");
        self.retention.notices.push_back(Notice::Present(caller));
        out.transmit(link.id, ReplyHeader { xid, lane: Lane::FIRST, status: 0 }, &result);
        Some(CallId { caller, lane: Lane::FIRST, xid })
    }

    fn add_client(
        &mut self,
        now: Time,
        link: &CacheLink,
        nonce: Nonce,
        calls: Calls,
        out: &mut impl Transmit,
    ) -> Caller {
        if self.clients.count() >= self.max_clients {
            let most_idle = self.clients.most_idle().expect("the table is full");
            self.retention.evict(&mut self.clients, most_idle, out);
        }
        self.clients.insert(now, nonce, self.clients.nonces.latest_of_server(), link.peer.clone(), calls)
    }
}

/// Whether the request is this client's, and leaves its place in every index as it is, as most do.
#[inline]
fn is_as_before(client: &Client, now: Time, link: &CacheLink, request: RequestHeader) -> bool {
    (client.caller.nonce(), client.srv_nonce) == (request.clt_nonce, request.srv_nonce)
        && client.connection == Some(link.id)
        && now < client.last_seen + IDLENESS_PRECISION
        && (!client.is_extended() || request.lane().index() < client.calls.lanes().len())
}

fn is_attached(clients: &Clients, caller: Caller, connection: ConnectionId) -> bool {
    clients.get(caller).is_some_and(|client| client.connection == Some(connection))
}

#[cfg(test)]
mod tests;
