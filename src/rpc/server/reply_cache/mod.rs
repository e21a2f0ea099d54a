//! What a server knows of its clients: their windows and connections, in bounded memory.
//!
//! A state machine: requests and replies go in; frames to send and notices come out.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use self::window::{Body, Entry, SavedReply, Verdict, Window};
use crate::limits::{MAX_CALLS_PER_CLIENT, MAX_CLIENTS, MAX_SAVED_BYTES};
use crate::rpc::protocol::bind::{self, Extension};
use crate::rpc::protocol::marshal::{Encode, Reader};
use crate::rpc::protocol::wire::{self, Lane, Nonce, ReplyHeader, RequestHeader, Xid, reply_header};
use crate::sys::Time;
use crate::{Error, ErrorKind, Map};

mod forgetting;
pub mod window;

/// Rises with each accepted connection, and is never reused.
pub type ConnectionId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Caller {
    Client(Nonce),
    /// A client with nonce 0 never resends, so it lasts as long as its connection.
    Anonymous(ConnectionId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId {
    pub caller: Caller,
    pub lane: Lane,
    pub xid: Xid,
}

/// News for a service that keeps calls waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The caller's connection closed. It may well come back.
    Absent(Caller),
    Present(Caller),
    /// Nobody will read the replies to any of this caller's calls.
    Gone(Caller),
    GaveUp(CallId),
}

/// Where the reply cache puts the frames it wants sent.
pub trait Transmit {
    fn transmit(&mut self, connection: ConnectionId, header: ReplyHeader, body: &[u8]);
}

struct Record {
    extended: bool,
    /// Under TLS, who bound it. Nobody else may use it: nonces are easy to guess.
    identity: Option<Arc<str>>,
    /// The server nonce that this client was told.
    srv_nonce: Nonce,
    /// A classic client has lane 0 alone.
    lanes: Map<Lane, Window>,
    connection: Option<ConnectionId>,
    last_seen: Time,
}

/// The effects of entries leaving windows.
#[derive(Default)]
struct Books {
    saved_bytes: usize,
    notices: VecDeque<Notice>,
}

impl Books {
    fn write_off(&mut self, nonce: Nonce, lane: Lane) -> impl FnMut(Entry) {
        let caller = Caller::Client(nonce);
        move |Entry { xid, reply }| match reply {
            Some(reply) => self.saved_bytes -= reply.cost(),
            None => self.notices.push_back(Notice::GaveUp(CallId { caller, lane, xid })),
        }
    }
}

/// A run of numbers from a random start.
#[derive(Clone, Copy)]
struct Series {
    first: u32,
    count: u32,
}

impl Series {
    fn contains(self, number: u32) -> bool {
        number.wrapping_sub(self.first) < self.count
    }

    fn last(self) -> u32 {
        self.first + (self.count - 1)
    }
}

pub struct ReplyCache {
    /// A new one is issued whenever classic clients are forgotten. An unknown client that
    /// carries an older one may be among them, so it is refused.
    srv_nonces: Series,
    /// Issued to extended clients, above the lab's 31 bits. One without a record was forgotten.
    clt_nonces: Series,
    clients: Map<Nonce, Record>,
    by_connection: BTreeSet<(ConnectionId, Nonce)>,
    identities: Map<ConnectionId, Arc<str>>,
    anonymous_calls: Lane,
    books: Books,
    max_clients: usize,
    /// Retries answered from a window, or recognised as still running.
    pub duplicates: u64,
}

impl ReplyCache {
    pub fn new(random: u64) -> Self {
        Self::with_client_limit(random, MAX_CLIENTS)
    }

    pub fn with_client_limit(random: u64, max_clients: usize) -> Self {
        Self {
            srv_nonces: Series { first: (random as u32 >> 1).max(1), count: 1 },
            clt_nonces: Series { first: (1 << 31) + ((random >> 32) as u32 >> 4), count: 0 },
            clients: Map::default(),
            by_connection: BTreeSet::new(),
            identities: Map::default(),
            anonymous_calls: 0,
            books: Books::default(),
            max_clients,
            duplicates: 0,
        }
    }

    /// Returns the call if it is new and must run; it is then owed one `reply` or `fail`.
    /// Binds, duplicates and refusals are answered here. A new bind is returned already answered.
    pub fn receive(
        &mut self,
        now: Time,
        connection: ConnectionId,
        request: RequestHeader,
        arguments: &[u8],
        out: &mut impl Transmit,
    ) -> Option<CallId> {
        if request.procedure != wire::BIND {
            return self.admit(now, connection, request, out);
        }
        let argument = Reader::new(arguments).read_last::<u32>();
        if request.clt_nonce != 0
            && argument.as_ref().is_ok_and(|&offer| bind::agree(offer, bind::HIGHEST) != bind::CLASSIC)
        {
            return self.bind_extended(now, connection, request.xid, out);
        }
        let call = self.admit(now, connection, request, out)?;
        let record = self.clients.get(&request.clt_nonce);
        let srv_nonce = record.map_or(self.srv_nonces.last(), |record| record.srv_nonce);
        match argument {
            Ok(_) => self.reply(now, call, 0, Body::from_slice(&srv_nonce.to_be_bytes()), out),
            Err(error) => self.fail(now, call, &error, out),
        }
        Some(call)
    }

    /// Saves the reply and sends it on the client's newest connection, if it has one.
    pub fn reply(&mut self, now: Time, call: CallId, status: i32, body: Body, out: &mut impl Transmit) {
        if body.len() > wire::MAX_BODY_BYTES {
            let cause = format!("the handler ran, but {}", wire::too_large(body.len()));
            return self.fail(now, call, &ErrorKind::Handler.because(cause), out);
        }
        let nonce = match call.caller {
            Caller::Anonymous(connection) => {
                return out.transmit(connection, reply_header(call.xid, 0, status), &body);
            }
            Caller::Client(nonce) => nonce,
        };
        let Some(record) = self.clients.get_mut(&nonce) else { return };
        let Some(window) = record.lanes.get_mut(&call.lane) else { return };
        let reply = SavedReply { status, body, saved_at: now };
        let Some(reply) = window.save(call.xid, reply, self.books.write_off(nonce, call.lane)) else {
            return;
        };
        self.books.saved_bytes += reply.cost();
        if let Some(connection) = record.connection {
            out.transmit(connection, reply_header(call.xid, call.lane, status), &reply.body);
        }
        if self.books.saved_bytes > MAX_SAVED_BYTES {
            // Going well under the limit spreads the cost of the scan.
            self.shed_replies(|_| true, MAX_SAVED_BYTES / 4 * 3);
        }
    }

    /// Replies with a negative status. Only an extended client can take the reason with it.
    pub fn fail(&mut self, now: Time, call: CallId, error: &Error, out: &mut impl Transmit) {
        let code = error.kind().code();
        let status = if code < 0 { code } else { ErrorKind::Handler.code() };
        let reason = if self.is_extended(call.caller) { error.to_string() } else { String::new() };
        self.reply(now, call, status, reason.into_bytes().into(), out);
    }

    /// Says who is on a TLS connection, before its first request.
    pub fn identify(&mut self, connection: ConnectionId, identity: Arc<str>) {
        self.identities.insert(connection, identity);
    }

    pub fn disconnected(&mut self, now: Time, connection: ConnectionId) {
        self.identities.remove(&connection);
        let attached = (connection, 0)..=(connection, Nonce::MAX);
        while let Some(&(_, nonce)) = self.by_connection.range(attached.clone()).next() {
            self.by_connection.remove(&(connection, nonce));
            if let Some(record) = self.clients.get_mut(&nonce) {
                (record.connection, record.last_seen) = (None, now);
                self.books.notices.push_back(Notice::Absent(Caller::Client(nonce)));
            }
        }
        self.books.notices.push_back(Notice::Gone(Caller::Anonymous(connection)));
    }

    /// Notices must reach the service before the call that `receive` returned with them.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.books.notices.pop_front()
    }

    pub fn is_extended(&self, caller: Caller) -> bool {
        matches!(caller, Caller::Client(nonce) if self.clients.get(&nonce).is_some_and(|r| r.extended))
    }

    fn admit(
        &mut self,
        now: Time,
        connection: ConnectionId,
        request: RequestHeader,
        out: &mut impl Transmit,
    ) -> Option<CallId> {
        let RequestHeader { xid, clt_nonce: nonce, .. } = request;
        let refuse = |kind: ErrorKind, out: &mut dyn Transmit| {
            // Of a stranger we know only what its nonce suggests; a classic one ignores the lane.
            let extended = nonce >> 31 == 1 && request.procedure != wire::BIND;
            let lane = if extended { wire::swap_lane_and_xid_rep(xid, request.xid_rep) } else { 0 };
            out.transmit(connection, reply_header(xid, lane, kind.code()), &[]);
            None
        };
        if request.srv_nonce != 0 && !self.srv_nonces.contains(request.srv_nonce) {
            return refuse(ErrorKind::ServerRestarted, out);
        }
        if nonce == 0 {
            // Its xids may repeat, so a count keeps its calls apart.
            self.anonymous_calls = self.anonymous_calls.wrapping_add(1);
            return Some(CallId { caller: Caller::Anonymous(connection), lane: self.anonymous_calls, xid });
        }
        if !self.recognise(now, connection, request, out) {
            return refuse(ErrorKind::Forgotten, out);
        }
        let record = self.clients.get_mut(&nonce)?;
        if record.connection != Some(connection)
            && record.identity.as_ref() != self.identities.get(&connection)
        {
            return refuse(ErrorKind::Denied, out);
        }
        let (lane, xid_rep) = match record.extended {
            true => (wire::swap_lane_and_xid_rep(xid, request.xid_rep), xid.saturating_sub(1)),
            false => (0, request.xid_rep),
        };
        if lane as usize >= MAX_CALLS_PER_CLIENT {
            return refuse(ErrorKind::Limit, out);
        }
        if record.extended && request.procedure == wire::GOODBYE {
            self.forget_client(nonce);
            return None;
        }
        record.last_seen = now;
        // A late frame on an old connection must not draw replies away from the new one.
        let returned = record.connection.is_none();
        if record.connection < Some(connection) {
            if let Some(old) = record.connection.replace(connection) {
                self.by_connection.remove(&(old, nonce));
            }
            self.by_connection.insert((connection, nonce));
        }
        let window = record.lanes.entry(lane).or_default();
        let mut call = None;
        if record.extended && request.procedure == wire::FORGET {
            window.acknowledge(xid, self.books.write_off(nonce, lane));
        } else {
            match window.check_and_record(xid, xid_rep, self.books.write_off(nonce, lane)) {
                Verdict::New => call = Some(CallId { caller: Caller::Client(nonce), lane, xid }),
                Verdict::InProgress => self.duplicates += 1,
                Verdict::Done(reply) => {
                    self.duplicates += 1;
                    out.transmit(connection, reply_header(xid, lane, reply.status), &reply.body);
                }
                Verdict::Forgotten => {
                    out.transmit(connection, reply_header(xid, lane, ErrorKind::Forgotten.code()), &[]);
                }
            }
        }
        // After the calls it gave up, so that none of those is served on its return.
        if returned {
            self.books.notices.push_back(Notice::Present(Caller::Client(nonce)));
        }
        call
    }

    /// Finds or makes the client's record; false if an earlier one may have been dropped.
    fn recognise(
        &mut self,
        now: Time,
        connection: ConnectionId,
        request: RequestHeader,
        out: &mut impl Transmit,
    ) -> bool {
        let binding = request.procedure == wire::BIND;
        let told = if request.srv_nonce == 0 { self.srv_nonces.first } else { request.srv_nonce };
        if let Some(record) = self.clients.get(&request.clt_nonce) {
            return if binding { !record.extended } else { record.srv_nonce == told };
        }
        if self.clt_nonces.contains(request.clt_nonce) || (!binding && told != self.srv_nonces.last()) {
            return false;
        }
        self.add_client(now, connection, request.clt_nonce, false, out);
        binding || told == self.srv_nonces.last()
    }

    /// Not saved: a resent bind just draws another nonce, and the unused one ages out.
    fn bind_extended(
        &mut self,
        now: Time,
        connection: ConnectionId,
        xid: Xid,
        out: &mut impl Transmit,
    ) -> Option<CallId> {
        let clt_nonce = loop {
            let Some(next) = self.clt_nonces.first.checked_add(self.clt_nonces.count) else {
                out.transmit(connection, reply_header(xid, 0, ErrorKind::Limit.code()), &[]);
                return None;
            };
            self.clt_nonces.count += 1;
            if !self.clients.contains_key(&next) {
                break next;
            }
        };
        self.add_client(now, connection, clt_nonce, true, out);
        let mut result = Vec::new();
        (self.srv_nonces.last(), Extension { version: bind::HIGHEST, clt_nonce }).encode(&mut result);
        out.transmit(connection, reply_header(xid, 0, 0), &result);
        Some(CallId { caller: Caller::Client(clt_nonce), lane: 0, xid })
    }

    fn add_client(
        &mut self,
        now: Time,
        connection: ConnectionId,
        nonce: Nonce,
        extended: bool,
        out: &mut impl Transmit,
    ) {
        if self.clients.len() >= self.max_clients {
            self.forget_idle_clients(out);
        }
        let srv_nonce = self.srv_nonces.last();
        let identity = self.identities.get(&connection).cloned();
        let record =
            Record { extended, identity, srv_nonce, lanes: Map::default(), connection: None, last_seen: now };
        self.clients.insert(nonce, record);
    }
}

#[cfg(test)]
mod tests;
