//! What a server forgets and when, to stay within its limits, and the notices that follow from that.
//!
//! What must go next is first in some order, so no step scans the clients or the replies.

use std::collections::VecDeque;

use super::clients::{Client, Clients};
use super::ids::{CallId, Caller, Notice, Transmit};
use super::record::{CallRecord, Stage};
use super::saved::SavedReplies;
use crate::ErrorKind;
use crate::limits::{
    FRESH_REPLY_AGE, MAX_DEPARTED_CLIENTS, MAX_RETRY_AGE, MAX_SAVED_BYTES, MAX_STALE_SAVED_BYTES,
};
use crate::rpc::protocol::wire::{Lane, ReplyHeader};
use crate::sys::{self, Time};

/// One sweep, or one new reply, stops dropping things once it has dropped this many.
pub const STEPS_PER_SLICE: usize = 1_024;

pub struct Retention {
    pub saved: SavedReplies,
    pub notices: VecDeque<Notice>,
    /// The absent client whose calls the sweep is dropping, and how many steps that has taken.
    sweeping: Option<((Time, Caller), u32)>,
}

impl Retention {
    pub fn new() -> Self {
        Self { saved: SavedReplies::new(), notices: VecDeque::new(), sweeping: None }
    }

    /// For a call's record that has been dropped.
    #[inline(always)]
    pub fn write_off(&mut self, caller: Caller, lane: Lane, CallRecord { xid, stage }: CallRecord) {
        let call = CallId { caller, lane, xid };
        match stage {
            Stage::Running(_) => self.notices.push_back(Notice::GaveUp(call, None)),
            Stage::InService(ticket) => self.notices.push_back(Notice::GaveUp(call, Some(ticket))),
            Stage::Done(reply) => self.saved.unlist(&reply),
            Stage::Forgotten => {}
        }
    }

    /// Drops a slice of what nobody can still be waiting for, and returns when there is more to drop.
    pub fn sweep(&mut self, clients: &mut Clients, now: Time) -> Time {
        let mut steps = 0;
        while steps < STEPS_PER_SLICE {
            let saved = &self.saved;
            let stale = saved.oldest_bulky().filter(|_| saved.bytes() > MAX_STALE_SAVED_BYTES);
            let stale = stale.map(|(saved_at, call)| (saved_at + FRESH_REPLY_AGE, call));
            let old = saved.oldest().map(|(saved_at, call)| (saved_at + MAX_RETRY_AGE, call));
            let (reply, absent) = (stale.into_iter().chain(old).min(), clients.longest_absent());
            let reply_due = reply.map_or(Time::NEVER, |(due, _)| due);
            let absent_due = absent.map_or(Time::NEVER, |(since, _)| since + MAX_RETRY_AGE);
            steps += 1;
            if clients.departed_count() > MAX_DEPARTED_CLIENTS {
                let first = clients.most_idle().expect("the departed are the most idle");
                steps += self.forget_client(clients, first).calls.lanes().len();
            } else if let Some((_, call)) = reply.filter(|_| reply_due <= now) {
                self.forget_call(clients, call);
            } else if let Some(absent) = absent.filter(|_| absent_due <= now) {
                self.forget_next_call(clients, absent);
            } else {
                return reply_due.min(absent_due);
            }
        }
        now
    }

    /// Brings the saved replies back within their limit, after this call's has joined them.
    pub fn make_room_for(&mut self, clients: &mut Clients, call: CallId) {
        let mut dropped = 0;
        while self.saved.bytes() > sys::affordable(MAX_SAVED_BYTES, 1) {
            let saved = &self.saved;
            let (_, oldest) = saved.oldest_bulky().or(saved.oldest()).expect("bytes are saved");
            // The others fitted before it came, so the loop ends with the new reply at the latest.
            self.forget_call(clients, if dropped < STEPS_PER_SLICE { oldest } else { call });
            dropped += 1;
        }
    }

    pub fn forget_call(&mut self, clients: &mut Clients, call: CallId) {
        let client = clients.get_mut(call.caller).expect("a forgotten client's replies went with it");
        if let Some(record) = client.calls.forget(call) {
            self.write_off(call.caller, call.lane, record);
        }
    }

    /// One step through the calls of a client that has been absent since then. After the last it has departed.
    fn forget_next_call(&mut self, clients: &mut Clients, absent @ (_, caller): (Time, Caller)) {
        let step = self.sweeping.filter(|&(sweeping, _)| sweeping == absent).map_or(0, |(_, step)| step);
        self.sweeping = Some((absent, step + 1));
        match clients.get_mut(caller).and_then(|client| client.calls.forget_next(step)) {
            Some((lane, record)) => self.write_off(caller, lane, record),
            None => clients.change(caller, |client| client.has_departed = true),
        }
    }

    pub fn forget_client(&mut self, clients: &mut Clients, caller: Caller) -> Client {
        let client = clients.remove(caller);
        for (_, call) in client.calls.iter() {
            if let Stage::Done(reply) = &call.stage {
                self.saved.unlist(reply);
            }
        }
        self.notices.push_back(Notice::Gone(caller));
        client
    }

    /// Forgets a client, and tells it. It resends only after a break, so it would wait on an open connection for ever.
    pub fn evict(&mut self, clients: &mut Clients, caller: Caller, out: &mut impl Transmit) {
        let client = self.forget_client(clients, caller);
        let Some(connection) = client.connection else { return };
        for (lane, call) in client.calls.iter().filter(|(_, call)| call.is_running()) {
            out.transmit(
                connection,
                ReplyHeader { xid: call.xid, lane, status: ErrorKind::Forgotten.code() },
                &[],
            );
        }
    }
}
