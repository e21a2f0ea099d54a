//! The clients that a server remembers, with their calls, and what it forgets to stay within its limits.
//!
//! What must go next is first in some order, so no step scans the clients or the replies. Peers choose some of the
//! keys, so the indexes are trees: no seed to guess, and no pause to grow. A client's usual request touches none.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::calls::ClientCalls;
use super::ids::{CallId, Caller, ConnectionId, Notice, Transmit};
use super::nonces::Nonces;
use super::record::{CallRecord, CallStage, CallVerdict};
use super::saved::{SavedReplies, SavedReply};
use crate::ErrorKind;
use crate::limits::{
    FRESH_REPLY_AGE, LANE_BYTES, MAX_DEPARTED_CLIENTS, MAX_LANES, MAX_RETRY_AGE, MAX_SAVED_BYTES,
    MAX_STALE_SAVED_BYTES, UNCOUNTED_LANES,
};
use crate::rpc::protocol::wire::{Nonce, RequestHeader};
use crate::rpc::transport::stream::Peer;
use crate::sys::{self, Time};

/// One sweep, or one new reply, stops dropping things once it has dropped this many.
pub const STEPS_PER_SLICE: usize = 1_024;
/// Passing over so many empty lanes counts as a step.
const LANES_PER_STEP: usize = 128;
/// A busy client is put in its new place in the order of idleness no more often than this.
const IDLENESS_PRECISION: Duration = Duration::from_secs(1);

/// In the order in which clients are forgotten: those without a connection are mostly dead.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Attendance {
    /// Absent for so long that its calls have been dropped.
    Departed,
    Absent,
    Connected,
}

/// A client's place in an order. The first goes first.
type Rank = (Attendance, u64, Caller);

pub struct ClientRecord {
    pub caller: Caller,
    /// The server nonce that it was told.
    pub srv_nonce: Nonce,
    /// Who bound. Nonces are easy to guess, so another may not use the record.
    pub bound_by: Arc<Peer>,
    /// Its newest, on which its replies go.
    pub connection: Option<ConnectionId>,
    pub calls: ClientCalls,
    attendance: Attendance,
    last_seen: Time,
}

impl ClientRecord {
    /// Whether the request is this client's, and leaves its place in every index as it is, as most do.
    #[inline]
    pub fn is_as_before(&self, now: Time, connection: ConnectionId, request: RequestHeader) -> bool {
        (self.caller.nonce(), self.srv_nonce) == (request.clt_nonce, request.srv_nonce)
            && self.connection == Some(connection)
            && now < self.last_seen + IDLENESS_PRECISION
            && (!self.calls.is_extended() || request.lane().index() < self.calls.lane_count())
    }

    /// Those that are running or done.
    pub fn call_stages(&self) -> impl Iterator<Item = (CallId, &CallStage)> {
        self.calls
            .iter()
            .map(|(lane, record)| (CallId { caller: self.caller, lane, xid: record.xid }, &record.stage))
    }

    /// An anonymous client has no rank: the limit on connections is its limit.
    fn idleness(&self) -> Option<Rank> {
        (!self.caller.is_anonymous()).then_some((self.attendance, self.last_seen.as_nanos(), self.caller))
    }

    fn width(&self) -> Option<Rank> {
        let (lanes, attendance) = (self.calls.lane_count(), self.attendance.max(Attendance::Absent));
        (lanes > UNCOUNTED_LANES).then_some((attendance, u64::MAX - lanes as u64, self.caller))
    }
}

pub struct ClientTable {
    slots: Slab<ClientRecord>,
    added: u32,
    max_clients: usize,
    nonces: Nonces,
    by_nonce: BTreeMap<Nonce, Caller>,
    by_idleness: BTreeSet<Rank>,
    by_width: BTreeSet<Rank>,
    /// Of the clients in `by_width`.
    counted_lanes: usize,
    departed: usize,
    saved: SavedReplies,
    notices: VecDeque<Notice>,
}

impl ClientTable {
    pub fn new(random: u64, max_clients: usize) -> Self {
        Self {
            slots: Slab::new(),
            added: 0,
            max_clients,
            nonces: Nonces::new(random),
            by_nonce: BTreeMap::new(),
            by_idleness: BTreeSet::new(),
            by_width: BTreeSet::new(),
            counted_lanes: 0,
            departed: 0,
            saved: SavedReplies::new(),
            notices: VecDeque::new(),
        }
    }

    pub fn nonces(&self) -> &Nonces {
        &self.nonces
    }

    pub fn slots(&self) -> &Slab<ClientRecord> {
        &self.slots
    }

    #[inline]
    pub fn get(&self, caller: Caller) -> Option<&ClientRecord> {
        self.slots.get(caller.index()).filter(|client| client.caller == caller)
    }

    pub fn with_nonce(&self, nonce: Nonce) -> Option<&ClientRecord> {
        self.get(*self.by_nonce.get(&nonce)?)
    }

    #[inline]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    // Calls.

    /// For the request of a client that is known and has the lane.
    #[inline(always)]
    pub fn check(&mut self, caller: Caller, request: RequestHeader) -> (CallId, CallVerdict<'_>) {
        let (lane, verdict) = self.slots[caller.index()].calls.check(
            request,
            #[inline(always)]
            |lane, old| {
                write_off(&mut self.saved, &mut self.notices, CallId { caller, lane, xid: old.xid }, old);
            },
        );
        (CallId { caller, lane, xid: request.xid }, verdict)
    }

    #[inline]
    pub fn running(&mut self, call: CallId) -> Option<&mut CallStage> {
        let record = find(&mut self.slots, call.caller)?.calls.get_mut(call)?;
        record.is_running().then_some(&mut record.stage)
    }

    /// Saves the reply to a running call, and sends it on the client's newest connection, if it has one.
    #[inline]
    pub fn save(&mut self, now: Time, call: CallId, reply: SavedReply, out: &mut impl Transmit) {
        let Some(client) = find(&mut self.slots, call.caller) else { return };
        let is_listed = reply.body.spilled() || !client.calls.is_extended();
        let saved = client.calls.save(call, reply, |old| {
            write_off(&mut self.saved, &mut self.notices, CallId { xid: old.xid, ..call }, old);
        });
        let Some(saved) = saved else { return };
        if let Some(connection) = client.connection {
            out.transmit(connection, call.reply_header(saved.status), &saved.body);
        }
        if call.caller.is_anonymous() {
            self.forget_call(call);
        } else if is_listed {
            self.saved.list(now, call, saved);
            let mut dropped = 0;
            while self.saved.bytes() > sys::affordable(MAX_SAVED_BYTES, 1) {
                let (_, oldest) = self.saved.oldest_bulky().or(self.saved.oldest()).expect("bytes are saved");
                // The others fitted before it came, so the loop ends with the new reply at the latest.
                self.forget_call(if dropped < STEPS_PER_SLICE { oldest } else { call });
                dropped += 1;
            }
        }
    }

    #[inline(never)]
    pub fn forget_call(&mut self, call: CallId) {
        let client = find(&mut self.slots, call.caller).expect("a forgotten client's replies went with it");
        if let Some(record) = client.calls.forget(call) {
            write_off(&mut self.saved, &mut self.notices, call, record);
        }
    }

    // Clients.

    /// For a new extended client.
    pub fn issue_nonce(&mut self) -> Option<Nonce> {
        std::iter::from_fn(|| self.nonces.issue_to_client()).find(|nonce| !self.by_nonce.contains_key(nonce))
    }

    pub fn insert(
        &mut self,
        now: Time,
        nonce: Nonce,
        bound_by: Arc<Peer>,
        calls: ClientCalls,
        out: &mut impl Transmit,
    ) -> Caller {
        if nonce != Nonce::NONE && self.by_nonce.len() >= self.max_clients {
            self.evict(first(&self.by_idleness), out);
        }
        self.added = self.added.wrapping_add(1);
        let caller = Caller::new(self.added, self.slots.vacant_key(), nonce);
        let (srv_nonce, connection, attendance) = (self.nonces.latest_of_server(), None, Attendance::Absent);
        self.slots.insert(ClientRecord {
            caller,
            srv_nonce,
            bound_by,
            connection,
            calls,
            attendance,
            last_seen: now,
        });
        if nonce != Nonce::NONE {
            let replaced = self.by_nonce.insert(nonce, caller);
            assert!(replaced.is_none(), "a new record would forget the old one's calls");
        }
        self.list(caller);
        caller
    }

    /// A client was heard on this connection, and if extended it needs so many lanes. Returns the connection that it
    /// had. Making room for the lanes may cost this very client its record.
    pub fn attach(
        &mut self,
        now: Time,
        caller: Caller,
        connection: ConnectionId,
        lanes: usize,
        out: &mut impl Transmit,
    ) -> Option<ConnectionId> {
        let client = self.unlist(caller);
        // A late frame on an old connection must not draw replies away from the new one.
        let old = client.connection;
        (client.connection, client.attendance, client.last_seen) =
            (old.max(Some(connection)), Attendance::Connected, now);
        client.calls.widen(lanes);
        self.list(caller);
        while self.counted_lanes > sys::affordable(MAX_LANES, LANE_BYTES) {
            self.evict(first(&self.by_width), out);
        }
        old
    }

    /// Tells the service that a client has a connection again, unless it has been forgotten.
    pub fn announce(&mut self, caller: Caller) {
        if self.get(caller).is_some() {
            self.notices.push_back(Notice::Present(caller));
        }
    }

    /// Its newest connection has closed.
    pub fn detach(&mut self, now: Time, caller: Caller) {
        if caller.is_anonymous() {
            self.forget_client(caller);
            return;
        }
        let client = self.unlist(caller);
        (client.connection, client.attendance, client.last_seen) = (None, Attendance::Absent, now);
        self.list(caller);
        self.notices.push_back(Notice::Absent(caller));
    }

    pub fn forget_client(&mut self, caller: Caller) -> ClientRecord {
        self.unlist(caller);
        self.by_nonce.remove(&caller.nonce());
        let client = self.slots.remove(caller.index());
        if matches!(client.calls, ClientCalls::Window(_)) {
            self.nonces.retire(client.srv_nonce);
        }
        for (_, stage) in client.call_stages() {
            if let CallStage::Done(reply) = stage {
                self.saved.unlist(reply);
            }
        }
        self.notices.push_back(Notice::Gone(caller));
        client
    }

    /// Forgets a client, and tells it. It resends only after a break, so it would wait on an open connection for ever.
    pub fn evict(&mut self, caller: Caller, out: &mut impl Transmit) {
        let client = self.forget_client(caller);
        let Some(connection) = client.connection else { return };
        for (call, _) in client.call_stages().filter(|(_, stage)| !matches!(stage, CallStage::Done(_))) {
            out.transmit(connection, call.reply_header(ErrorKind::Forgotten.code()), &[]);
        }
    }

    /// Drops a slice of what nobody can still be waiting for, and returns when there is more to drop.
    pub fn sweep(&mut self, now: Time) -> Time {
        let mut steps = 0;
        while steps < STEPS_PER_SLICE {
            let stale = self.saved.oldest_bulky().filter(|_| self.saved.bytes() > MAX_STALE_SAVED_BYTES);
            let stale = stale.map(|(saved_at, call)| (saved_at + FRESH_REPLY_AGE, call));
            let old = self.saved.oldest().map(|(saved_at, call)| (saved_at + MAX_RETRY_AGE, call));
            let (reply, absent) = (stale.into_iter().chain(old).min(), self.longest_absent());
            let reply_due = reply.map_or(Time::NEVER, |(due, _)| due);
            let absent_due = absent.map_or(Time::NEVER, |client| client.last_seen + MAX_RETRY_AGE);
            if self.departed > MAX_DEPARTED_CLIENTS {
                steps += self.forget_client(first(&self.by_idleness)).calls.lane_count();
            } else if let Some((_, call)) = reply.filter(|_| reply_due <= now) {
                self.forget_call(call);
            } else if let Some(client) = absent.filter(|_| absent_due <= now) {
                steps += self.forget_calls_of(client.caller, STEPS_PER_SLICE - steps);
            } else {
                return reply_due.min(absent_due);
            }
            steps += 1;
        }
        now
    }

    fn longest_absent(&self) -> Option<&ClientRecord> {
        let &(.., caller) =
            self.by_idleness.range((Attendance::Absent, 0, Caller::new(0, 0, Nonce::NONE))..).next()?;
        self.get(caller).filter(|client| client.attendance == Attendance::Absent)
    }

    /// At most so many. Once it has none left it has departed. Returns the steps that this took.
    fn forget_calls_of(&mut self, caller: Caller, most: usize) -> usize {
        let client = &self.slots[caller.index()];
        let calls = Vec::from_iter(client.call_stages().map(|(call, _)| call).take(most));
        let steps = calls.len() + client.calls.lane_count() / LANES_PER_STEP;
        if calls.len() < most {
            self.unlist(caller).attendance = Attendance::Departed;
            self.list(caller);
        }
        for call in calls {
            self.forget_call(call);
        }
        steps
    }

    /// Takes a client out of the orders, so that it can be changed and listed again.
    fn unlist(&mut self, caller: Caller) -> &mut ClientRecord {
        let client = find(&mut self.slots, caller).expect("only a known client is changed");
        if let Some(rank) = client.idleness() {
            assert!(self.by_idleness.remove(&rank), "a client changed behind its indexes");
        }
        if client.width().is_some_and(|rank| self.by_width.remove(&rank)) {
            self.counted_lanes -= client.calls.lane_count();
        }
        self.departed -= usize::from(client.attendance == Attendance::Departed);
        client
    }

    fn list(&mut self, caller: Caller) {
        let client = &self.slots[caller.index()];
        self.by_idleness.extend(client.idleness());
        if client.width().is_some_and(|rank| self.by_width.insert(rank)) {
            self.counted_lanes += client.calls.lane_count();
        }
        self.departed += usize::from(client.attendance == Attendance::Departed);
    }

    /// The clients that count, their counted lanes, and the saved bytes.
    #[cfg(test)]
    pub fn totals(&self) -> (usize, usize, usize) {
        (self.by_nonce.len(), self.counted_lanes, self.saved.bytes())
    }
}

#[inline]
fn find(slots: &mut Slab<ClientRecord>, caller: Caller) -> Option<&mut ClientRecord> {
    slots.get_mut(caller.index()).filter(|client| client.caller == caller)
}

fn first(order: &BTreeSet<Rank>) -> Caller {
    order.first().expect("what is over a limit is listed").2
}

/// For a call's record that has been dropped.
#[inline(always)]
fn write_off(saved: &mut SavedReplies, notices: &mut VecDeque<Notice>, call: CallId, record: CallRecord) {
    match record.stage {
        CallStage::Running(_) => notices.push_back(Notice::GaveUp(call, None)),
        CallStage::InService(ticket) => notices.push_back(Notice::GaveUp(call, Some(ticket))),
        CallStage::Done(reply) => saved.unlist(&reply),
        CallStage::Forgotten => {}
    }
}
