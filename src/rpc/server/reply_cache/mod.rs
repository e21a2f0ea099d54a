//! Whether a request may run, and where its reply goes. A state machine: requests and replies go
//! in, and frames to send and notices come out.
//!
//! ```text
//! CacheLink (kept by its connection) -> ClientRecord (in a slab) -> lane (in the record) -> saved reply
//! ```
//!
//! A request follows those arrows, and a reply starts from the slot and the lane in its [`CallId`],
//! so neither searches. Whatever is forgotten, to stay within a limit or by age, is refused from
//! then on: a call's record leaves its xid behind, and a client's leaves its nonce in `nonces`.
//! This file finds a request's client, and `clients` has the records.

mod calls;
mod clients;
mod ids;
mod nonces;
mod record;
mod saved;
mod window;

use std::sync::{Arc, Weak};

use slab::Slab;
use smallvec::SmallVec;

use self::calls::ClientCalls;
use self::clients::ClientTable;
pub use self::ids::{CallId, Caller, ConnectionId, Notice, ServiceTicket, Transmit};
use self::record::{CallStage, CallVerdict};
pub use self::saved::Body;
use self::saved::SavedReply;
use self::window::Window;
use crate::limits::MAX_CLIENTS_PER_CONNECTION;
use crate::rpc::protocol::bind::{self, Extension};
use crate::rpc::protocol::marshal::{Encode, Reader};
use crate::rpc::protocol::wire::{self, Lane, Nonce, ReplyHeader, RequestHeader};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{Error, ErrorKind};

/// How many clients, lanes and calls one slice of a [`Refusal`] looks at, and how many calls it answers.
const LOOKS_PER_SLICE: usize = 16_384;
const REFUSALS_PER_SLICE: usize = 512;

/// A connection as the reply cache knows it.
pub struct CacheLink {
    pub id: ConnectionId,
    pub peer: Arc<Peer>,
    /// Those heard on it, in the order in which they came. Some may have moved on, or be forgotten.
    callers: SmallVec<[Caller; 1]>,
}

impl CacheLink {
    pub fn new(id: ConnectionId, peer: Arc<Peer>) -> Self {
        Self { id, peer, callers: SmallVec::new() }
    }
}

/// Fails the calls that the service had when this began. They may be a million, so it goes in slices.
pub struct Refusal {
    error: Error,
    up_to: ServiceTicket,
    next_slot: usize,
}

pub struct ReplyCache {
    clients: ClientTable,
    keeps_users_apart: bool,
    last_ticket: ServiceTicket,
    duplicates: u64,
}

impl ReplyCache {
    pub fn new(random: u64, max_clients: usize) -> Self {
        let clients = ClientTable::new(random, max_clients);
        Self { clients, keeps_users_apart: false, last_ticket: ServiceTicket::default(), duplicates: 0 }
    }

    /// Retries that got a saved reply, or were recognised as still running.
    pub fn duplicates(&self) -> u64 {
        self.duplicates
    }

    /// From now on a client that one Unix user bound is refused to another. That is not the default,
    /// since a daemon that drops its privileges comes back as another user. TLS names are always compared.
    pub fn keep_users_apart(&mut self) {
        self.keeps_users_apart = true;
    }

    /// Notices must reach the service before the call that `receive` returned with them.
    #[inline]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.clients.next_notice()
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
        let known = link.callers.last().and_then(|&caller| self.clients.get(caller));
        if let Some(client) = known.filter(|client| client.is_as_before(now, link.id, request))
            && request.procedure != wire::BIND
        {
            return self.check(client.caller, link.id, request, out);
        }
        let received = match request.procedure {
            wire::BIND => self.bind(now, link, request, arguments, out),
            _ => self.attach_and_check(now, link, request, out),
        };
        received.unwrap_or_else(|refusal| {
            // Of a stranger we know only what its nonce suggests; a classic one ignores the lane.
            let is_extended = request.clt_nonce.0 >> 31 == 1 && request.procedure != wire::BIND;
            let lane = if is_extended { request.lane() } else { Lane::FIRST };
            out.transmit(link.id, ReplyHeader { xid: request.xid, lane, status: refusal.code() }, &[]);
            None
        })
    }

    #[inline]
    pub fn reply(&mut self, now: Time, call: CallId, status: i32, body: Body, out: &mut impl Transmit) {
        if body.len() > wire::MAX_BODY_BYTES {
            let cause = format!("the handler ran, but {}", wire::too_large(body.len()));
            return self.fail(now, call, &ErrorKind::Handler.because(cause), out);
        }
        self.clients.save(now, call, SavedReply::new(status, body), out);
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
        self.clients.get(caller).is_some_and(|client| client.calls.is_extended())
    }

    #[cfg(test)]
    pub fn is_running(&mut self, call: CallId) -> bool {
        self.clients.running(call).is_some()
    }

    /// Something that lives for as long as this running call's reply is wanted.
    pub fn wanted(&mut self, call: CallId) -> Weak<()> {
        match self.clients.running(call) {
            Some(CallStage::Running(wanted)) => Arc::downgrade(wanted.get_or_insert_default()),
            _ => Weak::new(),
        }
    }

    /// That of the call which the service is about to get.
    pub fn next_ticket(&self) -> ServiceTicket {
        ServiceTicket(self.last_ticket.0 + 1)
    }

    /// Once the service has taken the call. A refusal that it began meanwhile is for earlier calls only.
    #[inline]
    pub fn issue_ticket(&mut self, call: CallId) -> ServiceTicket {
        self.last_ticket = self.next_ticket();
        if let Some(stage) = self.clients.running(call) {
            *stage = CallStage::InService(self.last_ticket);
        }
        self.last_ticket
    }

    pub fn begin_refusal(&self, error: Error) -> Refusal {
        Refusal { error, up_to: self.last_ticket, next_slot: 0 }
    }

    /// One slice. False once no call is left.
    pub fn refuse_some(&mut self, now: Time, refusal: &mut Refusal, out: &mut impl Transmit) -> bool {
        let (mut calls, mut looks, end) = (Vec::new(), 0, self.clients.slots().capacity());
        'slice: while looks < LOOKS_PER_SLICE && refusal.next_slot < end {
            if let Some(client) = self.clients.slots().get(refusal.next_slot) {
                for (call, stage) in client.call_stages() {
                    if calls.len() == REFUSALS_PER_SLICE {
                        break 'slice;
                    }
                    if matches!(*stage, CallStage::InService(ticket) if ticket <= refusal.up_to) {
                        calls.push(call);
                    }
                    looks += 1;
                }
                // Lanes that have no call were passed over too.
                looks += client.calls.lane_count();
            }
            (refusal.next_slot, looks) = (refusal.next_slot + 1, looks + 1);
        }
        for call in calls {
            self.fail(now, call, &refusal.error, out);
        }
        refusal.next_slot < end
    }

    pub fn disconnected(&mut self, now: Time, link: CacheLink) {
        for caller in link.callers {
            if self.is_attached(caller, link.id) {
                self.clients.detach(now, caller);
            }
        }
    }

    /// Drops a slice of what nobody can still be waiting for, and returns when there is more to drop.
    pub fn sweep(&mut self, now: Time) -> Time {
        self.clients.sweep(now)
    }

    /// Decides on the request of a client that is known and has the lane.
    #[inline(always)]
    fn check(
        &mut self,
        caller: Caller,
        connection: ConnectionId,
        request: RequestHeader,
        out: &mut impl Transmit,
    ) -> Option<CallId> {
        match request.procedure {
            wire::GOODBYE if self.is_extended(caller) => _ = self.clients.forget_client(caller),
            wire::FORGET if self.is_extended(caller) => {
                self.clients.forget_call(CallId { caller, lane: request.lane(), xid: request.xid });
            }
            _ => match self.clients.check(caller, request) {
                (call, CallVerdict::New) => return Some(call),
                (_, CallVerdict::InProgress) => self.duplicates += 1,
                (call, CallVerdict::Done(reply)) => {
                    self.duplicates += 1;
                    out.transmit(connection, call.reply_header(reply.status), &reply.body);
                }
                (call, CallVerdict::Forgotten) => {
                    out.transmit(connection, call.reply_header(ErrorKind::Forgotten.code()), &[]);
                }
            },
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
    ) -> Result<Option<CallId>, ErrorKind> {
        let caller = self.identify(now, link, request, out)?;
        let has_returned = self.attach(now, link, caller, request.lane().index() + 1, out)?;
        let call = self.check(caller, link.id, request, out);
        // After the calls it gave up, so that none of those is served on its return.
        if has_returned {
            self.clients.announce(caller);
        }
        Ok(call)
    }

    /// Finds the request's client. An unknown classic one gets a record, unless an earlier one may have been dropped.
    fn identify(
        &mut self,
        now: Time,
        link: &CacheLink,
        request: RequestHeader,
        out: &mut impl Transmit,
    ) -> Result<Caller, ErrorKind> {
        let (nonces, nonce, is_bind) =
            (self.clients.nonces(), request.clt_nonce, request.procedure == wire::BIND);
        let told = nonces.told(request.srv_nonce).ok_or(ErrorKind::ServerRestarted)?;
        if nonce == Nonce::NONE {
            return Ok(match link.callers.iter().find(|caller| caller.is_anonymous()) {
                Some(&caller) => caller,
                None => self.clients.insert(
                    now,
                    nonce,
                    link.peer.clone(),
                    ClientCalls::Anonymous(Slab::new()),
                    out,
                ),
            });
        }
        let may_be_new =
            !nonces.was_issued_to_client(nonce) && (is_bind || told == nonces.latest_of_server());
        if may_be_new && self.clients.with_nonce(nonce).is_none() {
            self.clients.insert(now, nonce, link.peer.clone(), ClientCalls::Window(Window::default()), out);
        }
        let client = self.clients.with_nonce(nonce).ok_or(ErrorKind::Forgotten)?;
        let fits = if is_bind { !client.calls.is_extended() } else { client.srv_nonce == told };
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

    /// Notes that a client was heard on this link. True if it had no connection.
    fn attach(
        &mut self,
        now: Time,
        link: &mut CacheLink,
        caller: Caller,
        lanes: usize,
        out: &mut impl Transmit,
    ) -> Result<bool, ErrorKind> {
        let old = self.clients.attach(now, caller, link.id, lanes, out);
        self.clients.get(caller).ok_or(ErrorKind::Forgotten)?;
        if old < Some(link.id) {
            link.callers.retain(|other| *other != caller && self.is_attached(*other, link.id));
            link.callers.push(caller);
            if link.callers.len() > MAX_CLIENTS_PER_CONNECTION {
                self.clients.evict(link.callers.remove(0), out);
            }
        }
        Ok(old.is_none())
    }

    fn is_attached(&self, caller: Caller, connection: ConnectionId) -> bool {
        self.clients.get(caller).is_some_and(|client| client.connection == Some(connection))
    }

    #[cold]
    fn bind(
        &mut self,
        now: Time,
        link: &mut CacheLink,
        request: RequestHeader,
        arguments: &[u8],
        out: &mut impl Transmit,
    ) -> Result<Option<CallId>, ErrorKind> {
        let argument = Reader::new(arguments).read_last::<u32>();
        let version = argument.as_ref().map_or(bind::CLASSIC, |&offer| bind::agree(offer, bind::HIGHEST));
        if request.clt_nonce == Nonce::NONE || version == bind::CLASSIC {
            let Some(call) = self.attach_and_check(now, link, request, out)? else { return Ok(None) };
            let srv_nonce = self.clients.slots()[call.caller.index()].srv_nonce;
            match argument {
                Ok(_) => self.reply(now, call, 0, Body::from_slice(&srv_nonce.0.to_be_bytes()), out),
                Err(error) => self.fail(now, call, &error, out),
            }
            return Ok(Some(call));
        }
        // An extended bind is not saved: a resent one just draws another nonce, and the unused one ages out.
        let clt_nonce = self.clients.issue_nonce().ok_or(ErrorKind::Limit)?;
        let lanes = ClientCalls::Lanes(Vec::with_capacity(1));
        let caller = self.clients.insert(now, clt_nonce, link.peer.clone(), lanes, out);
        let (call, mut result) = (CallId { caller, lane: Lane::FIRST, xid: request.xid }, Vec::new());
        (self.clients.nonces().latest_of_server(), Extension { version, clt_nonce }).encode(&mut result);
        // Else the next bind into a full table would forget this client before its first call.
        self.attach(now, link, caller, 0, out)?;
        self.clients.announce(caller);
        out.transmit(link.id, call.reply_header(0), &result);
        Ok(Some(call))
    }
}

#[cfg(test)]
mod tests;
