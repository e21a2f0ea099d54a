//! What the reply cache remembers, within its limits. Whatever it forgets is refused from then on.
//!
//! No step scans the clients or the replies: what must go next is first in some order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::call_id::{CallId, Caller, Notice, Transmit};
use super::clients::{Binding, Clients, ConnectionId, Record};
use super::nonces::Nonces;
use super::saved::{Place, SavedReplies};
use super::window::{Entry, SavedReply, Verdict};
use crate::ErrorKind;
use crate::limits::{
    FRESH_REPLY_AGE, MAX_CLIENTS_PER_CONNECTION, MAX_DEPARTED_CLIENTS, MAX_LANES, MAX_RETRY_AGE,
    MAX_SAVED_BYTES, MAX_STALE_SAVED_BYTES,
};
use crate::rpc::protocol::bind::Version;
use crate::rpc::protocol::wire::{Lane, Nonce, Xid, reply_header};
use crate::sys::Time;

/// One sweep, or one new reply, stops dropping things once it has dropped this many.
pub const STEPS_PER_SLICE: usize = 1_024;

pub struct Records {
    nonces: Nonces,
    clients: Clients,
    saved: SavedReplies,
    notices: VecDeque<Notice>,
    max_clients: usize,
    /// How far the sweep has come through the absent clients, giving up their running calls.
    swept_to: ((Time, Nonce), Lane),
}

/// The next thing for the sweep to drop.
enum Expiry {
    Reply(Place),
    RunningCalls(Time, Nonce),
    Client(Nonce),
}

impl Records {
    pub fn new(random: u64, max_clients: usize) -> Self {
        Self {
            nonces: Nonces::new(random),
            clients: Clients::default(),
            saved: SavedReplies::default(),
            notices: VecDeque::new(),
            max_clients,
            swept_to: ((Time::ZERO, 0), 0),
        }
    }

    pub fn nonces(&self) -> &Nonces {
        &self.nonces
    }

    pub fn clients(&self) -> &Clients {
        &self.clients
    }

    #[cfg(test)]
    pub fn saved_bytes(&self) -> usize {
        self.saved.bytes()
    }

    pub fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    pub fn unused_client_nonce(&mut self) -> Option<Nonce> {
        loop {
            let nonce = self.nonces.issue_to_client()?;
            if self.clients.get(nonce).is_none() {
                return Some(nonce);
            }
        }
    }

    pub fn add_client(
        &mut self,
        now: Time,
        nonce: Nonce,
        version: Version,
        identity: Option<Arc<str>>,
        out: &mut impl Transmit,
    ) {
        if self.clients.count() >= self.max_clients {
            self.evict(self.clients.most_idle().expect("the table is full"), out);
        }
        let srv_nonce = self.nonces.latest_of_server();
        self.clients.insert(now, nonce, Binding { version, identity, srv_nonce });
    }

    /// Notes that a client was heard on this connection. True if it had none.
    pub fn attach(
        &mut self,
        now: Time,
        nonce: Nonce,
        connection: ConnectionId,
        out: &mut impl Transmit,
    ) -> bool {
        let returned = self.clients.attach(now, nonce, connection);
        let sharing = self.clients.on(connection);
        if sharing.len() > MAX_CLIENTS_PER_CONNECTION {
            self.evict(sharing[0], out);
        }
        returned
    }

    /// Making room for the lanes may cost this very client its record.
    pub fn add_lanes(&mut self, nonce: Nonce, lane: Lane, out: &mut impl Transmit) {
        self.clients.add_lanes(nonce, lane);
        while self.clients.counted_lanes() > MAX_LANES {
            self.evict(self.clients.widest().expect("somebody has the lanes"), out);
        }
    }

    pub fn disconnected(&mut self, now: Time, connection: ConnectionId) {
        for nonce in self.clients.detach_all(now, connection) {
            self.notices.push_back(Notice::Absent(Caller::Client(nonce)));
        }
        self.notices.push_back(Notice::Gone(Caller::Anonymous(connection)));
    }

    pub fn check_and_record(&mut self, (nonce, lane, xid): Place, xid_rep: Xid) -> Verdict<'_> {
        let Some((window, _)) = self.clients.window(nonce, lane) else { return Verdict::Forgotten };
        window.check_and_record(xid, xid_rep, write_off(&mut self.saved, &mut self.notices, nonce, lane))
    }

    pub fn acknowledge(&mut self, (nonce, lane, xid): Place) {
        if let Some((window, _)) = self.clients.window(nonce, lane) {
            window.acknowledge(xid, write_off(&mut self.saved, &mut self.notices, nonce, lane));
        }
    }

    /// Saves a running call's reply, and sends it on the client's newest connection if it has one.
    pub fn save_and_send(&mut self, place: Place, reply: SavedReply, out: &mut impl Transmit) {
        let (nonce, lane, xid) = place;
        let Some((window, connection)) = self.clients.window(nonce, lane) else { return };
        let removed = write_off(&mut self.saved, &mut self.notices, nonce, lane);
        let Some(reply) = window.save(xid, reply, removed) else { return };
        self.saved.insert(place, reply);
        if let Some(connection) = connection {
            out.transmit(connection, reply_header(xid, lane, reply.status), &reply.body);
        }
        let mut dropped = 0;
        while self.saved.bytes() > MAX_SAVED_BYTES {
            let (_, oldest) = self.saved.oldest_bulky().or(self.saved.oldest()).expect("bytes are saved");
            // The others fitted before it came, so the loop ends with the new reply at the latest.
            self.forget_call(if dropped < STEPS_PER_SLICE { oldest } else { place });
            dropped += 1;
        }
    }

    /// Drops a slice of what nobody can still be waiting for, and returns when there is more to drop.
    pub fn sweep(&mut self, now: Time) -> Time {
        let mut steps = 0;
        while let Some((due, expiry)) = self.next_expiry() {
            if due > now || steps >= STEPS_PER_SLICE {
                return due;
            }
            steps += 1;
            match expiry {
                Expiry::Reply(place) => self.forget_call(place),
                Expiry::RunningCalls(since, nonce) => self.give_up_next_call(since, nonce),
                Expiry::Client(nonce) => steps += self.forget_client(nonce).lanes().len(),
            }
        }
        Time::NEVER
    }

    pub fn forget_client(&mut self, nonce: Nonce) -> Record {
        let record = self.clients.remove(nonce);
        if !record.is_extended() {
            self.nonces.retire(record.binding().srv_nonce);
        }
        for (lane, window) in (0..).zip(record.lanes()) {
            for entry in window.entries() {
                if let Some(reply) = &entry.reply {
                    self.saved.remove((nonce, lane, entry.xid), reply);
                }
            }
        }
        self.notices.push_back(Notice::Gone(Caller::Client(nonce)));
        record
    }

    /// A client resends only after a break, so it would wait on an open connection for ever.
    fn evict(&mut self, nonce: Nonce, out: &mut impl Transmit) {
        let record = self.forget_client(nonce);
        let Some(connection) = record.connection() else { return };
        for (lane, window) in (0..).zip(record.lanes()) {
            for entry in window.entries().filter(|entry| entry.reply.is_none()) {
                out.transmit(connection, reply_header(entry.xid, lane, ErrorKind::Forgotten.code()), &[]);
            }
        }
    }

    fn next_expiry(&self) -> Option<(Time, Expiry)> {
        let reply = |(saved_at, place), age| (saved_at + age, Expiry::Reply(place));
        let crowded = self.clients.absent_count() > MAX_DEPARTED_CLIENTS;
        let departed = self.clients.absent_from((Time::ZERO, 0)).filter(|_| crowded);
        let stale = self.saved.oldest_bulky().filter(|_| self.saved.bytes() > MAX_STALE_SAVED_BYTES);
        let unswept = self.clients.absent_from(self.swept_to.0);
        let candidates = [
            departed.map(|(since, nonce)| (since + MAX_RETRY_AGE, Expiry::Client(nonce))),
            self.saved.oldest().map(|oldest| reply(oldest, MAX_RETRY_AGE)),
            stale.map(|oldest| reply(oldest, FRESH_REPLY_AGE)),
            unswept.map(|(since, nonce)| (since + MAX_RETRY_AGE, Expiry::RunningCalls(since, nonce))),
        ];
        candidates.into_iter().flatten().min_by_key(|&(due, _)| due)
    }

    /// One step through a client that has been absent since then: a call, a lane, or on to the next.
    fn give_up_next_call(&mut self, since: Time, nonce: Nonce) {
        let lane = if self.swept_to.0 == (since, nonce) { self.swept_to.1 } else { 0 };
        self.swept_to = match self.clients.window(nonce, lane).map(|(window, _)| window.first_running()) {
            Some(Some(xid)) => {
                self.forget_call((nonce, lane, xid));
                ((since, nonce), lane)
            }
            Some(None) => ((since, nonce), lane + 1),
            None if nonce < Nonce::MAX => ((since, nonce + 1), 0),
            None => ((since + Duration::from_nanos(1), 0), 0),
        };
    }

    fn forget_call(&mut self, (nonce, lane, xid): Place) {
        let entry = self.clients.window(nonce, lane).and_then(|(window, _)| window.forget(xid));
        write_off(&mut self.saved, &mut self.notices, nonce, lane)(entry.expect("the call was listed"));
    }
}

/// What follows when an entry leaves this lane's window.
fn write_off(
    saved: &mut SavedReplies,
    notices: &mut VecDeque<Notice>,
    nonce: Nonce,
    lane: Lane,
) -> impl FnMut(Entry) {
    move |Entry { xid, reply }| match reply {
        Some(reply) => saved.remove((nonce, lane, xid), &reply),
        None => notices.push_back(Notice::GaveUp(CallId { caller: Caller::Client(nonce), lane, xid })),
    }
}
