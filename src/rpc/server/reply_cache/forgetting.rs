//! How the reply cache stays within its limits. Whatever it forgets is refused from then on.

use super::{Caller, Notice, ReplyCache, Transmit, reply_header};
use crate::ErrorKind;
use crate::limits::{FRESH_REPLY_AGE, MAX_RETRY_AGE, MAX_STALE_SAVED_BYTES};
use crate::rpc::protocol::wire::{Lane, Nonce, Xid};
use crate::rpc::server::reply_cache::window::{Entry, SavedReply};
use crate::sys::Time;

impl ReplyCache {
    /// Frees what nobody can still be waiting for. True while a later sweep may find more.
    pub fn sweep(&mut self, now: Time) -> bool {
        let mut waiting_on_absent = false;
        let mut expired = Vec::new();
        for (nonce, lane, entry) in self.entries() {
            let record = &self.clients[&nonce];
            let since = match &entry.reply {
                Some(reply) => reply.saved_at,
                None if record.connection.is_none() => record.last_seen,
                None => continue,
            };
            if now - since >= MAX_RETRY_AGE {
                expired.push((nonce, lane, entry.xid));
            } else {
                waiting_on_absent = true;
            }
        }
        for (nonce, lane, xid) in expired {
            self.forget_call(nonce, lane, xid);
        }
        if self.books.saved_bytes > MAX_STALE_SAVED_BYTES {
            let stale = |reply: &SavedReply| reply.body.spilled() && now - reply.saved_at >= FRESH_REPLY_AGE;
            self.shed_replies(stale, MAX_STALE_SAVED_BYTES);
        }
        waiting_on_absent
    }

    /// Drops expendable replies until the rest fit. Bulky ones go first, oldest
    /// first, so that bulk data cannot push out the reply that says "you hold the lock".
    pub(super) fn shed_replies(&mut self, expendable: impl Fn(&SavedReply) -> bool, room: usize) {
        let mut replies: Vec<_> = self
            .entries()
            .filter_map(|(nonce, lane, entry)| {
                let reply = entry.reply.as_ref().filter(|reply| expendable(reply))?;
                Some((!reply.body.spilled(), reply.saved_at, nonce, lane, entry.xid))
            })
            .collect();
        replies.sort_unstable();
        for (.., nonce, lane, xid) in replies {
            if self.books.saved_bytes <= room {
                break;
            }
            self.forget_call(nonce, lane, xid);
        }
    }

    /// Makes room by forgetting an eighth of the clients. Our own clients say goodbye when they
    /// leave, so those without a connection are mostly dead and go first; connected ones go last.
    pub(super) fn forget_idle_clients(&mut self, out: &mut impl Transmit) {
        let mut clients: Vec<_> = self
            .clients
            .iter()
            .map(|(&nonce, record)| (record.connection.is_some(), !record.extended, record.last_seen, nonce))
            .collect();
        clients.sort_unstable();
        clients.truncate(self.max_clients.div_ceil(8));
        if clients.iter().any(|&(_, classic, ..)| classic) {
            self.srv_nonces.count += 1;
        }
        for (.., nonce) in clients {
            self.refuse_running_calls(nonce, out);
            self.forget_client(nonce);
        }
    }

    /// A client resends only after a break, so it would wait on an open connection for ever.
    fn refuse_running_calls(&self, nonce: Nonce, out: &mut impl Transmit) {
        let record = &self.clients[&nonce];
        let Some(connection) = record.connection else { return };
        for (&lane, window) in &record.lanes {
            for entry in window.entries().filter(|entry| entry.reply.is_none()) {
                out.transmit(connection, reply_header(entry.xid, lane, ErrorKind::Forgotten.code()), &[]);
            }
        }
    }

    pub(super) fn forget_client(&mut self, nonce: Nonce) {
        let Some(record) = self.clients.remove(&nonce) else { return };
        if let Some(connection) = record.connection {
            self.by_connection.remove(&(connection, nonce));
        }
        let entries = record.lanes.values().flat_map(|window| window.entries());
        self.books.saved_bytes -=
            entries.flat_map(|entry| &entry.reply).map(|reply| reply.cost()).sum::<usize>();
        self.books.notices.push_back(Notice::Gone(Caller::Client(nonce)));
    }

    fn forget_call(&mut self, nonce: Nonce, lane: Lane, xid: Xid) {
        let window = self.clients.get_mut(&nonce).and_then(|record| record.lanes.get_mut(&lane));
        window.and_then(|window| window.forget(xid)).map(self.books.write_off(nonce, lane));
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (Nonce, Lane, &Entry)> {
        self.clients.iter().flat_map(|(&nonce, record)| {
            let lanes = record.lanes.iter();
            lanes.flat_map(move |(&lane, window)| window.entries().map(move |entry| (nonce, lane, entry)))
        })
    }
}
