//! A server's open connections, and the queues in which they wait to be read or written.
//!
//! A connection's slot is its poll token. Queues may still name one that has closed, so they hold
//! whole ids. Every way of ending goes through `close`.

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::Duration;
use std::{io, mem};

use mio::Registry;
use slab::Slab;

use super::buffer_budget::BufferBudget;
use super::connection::{ConnectionInput, ServerConnection};
use super::event_loop::{SLICE, SWEEP_INTERVAL};
use super::read_queue::{Class, ReadQueue};
use super::reply_cache::{CacheLink, ConnectionId, Transmit};
use super::rings::RingSet;
use crate::limits::MAX_STALL;
use crate::rpc::protocol::wire::ReplyHeader;
use crate::rpc::transport::lossy::Lossy;
use crate::rpc::transport::stream::{Peer, Stream, Transport, refusal_in};
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind};

pub struct Connections {
    /// The network thread's clock. It is here so that no request is served with a time from before its read.
    now: Time,
    registry: Registry,
    open: Slab<ServerConnection>,
    accepted: u64,
    lossy: Lossy,
    budget: BufferBudget,
    rings: RingSet,
    read_queue: ReadQueue,
    unflushed: VecDeque<ConnectionId>,
    /// Read since the last flush, and owed a reply. However long `unflushed` is, they get it in this turn.
    just_read: Vec<ConnectionId>,
    /// The reply cache has yet to hear of these.
    closed: Vec<CacheLink>,
    /// The slot where the sweep goes on, and whether it has met anything unfinished since it began.
    sweep: (usize, bool),
}

#[inline]
fn find(open: &mut Slab<ServerConnection>, id: ConnectionId) -> Option<&mut ServerConnection> {
    open.get_mut(id.slot).filter(|connection| connection.id().serial == id.serial)
}

impl Connections {
    pub fn new(registry: Registry, transport: &Transport) -> Self {
        Self {
            now: Time::now(),
            registry,
            open: Slab::new(),
            accepted: 0,
            lossy: Lossy::new(transport.loss_percent),
            budget: BufferBudget::default(),
            rings: RingSet::new(transport),
            read_queue: ReadQueue::default(),
            unflushed: VecDeque::new(),
            just_read: Vec::new(),
            closed: Vec::new(),
            sweep: (0, false),
        }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn read_clock(&mut self) {
        self.now = Time::now();
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn read_queue(&self) -> &ReadQueue {
        &self.read_queue
    }

    /// Every connection that was readable at this moment has been queued.
    pub fn all_were_polled(&mut self, moment: Time) {
        self.read_queue.polled(moment);
    }

    /// Whether a turn is needed although no event comes.
    pub fn have_work(&self) -> bool {
        self.read_queue.total() > 0 || !self.unflushed.is_empty() || !self.closed.is_empty()
    }

    pub fn add(&mut self, stream: Stream, peer: Peer) -> io::Result<ConnectionId> {
        self.accepted += 1;
        let slot = self.open.vacant_entry();
        let id = ConnectionId { serial: self.accepted, slot: slot.key() };
        slot.insert(ServerConnection::new(self.now, id, stream, peer, &self.registry)?)
            .queue_for_reading(&mut self.read_queue);
        Ok(id)
    }

    #[inline]
    pub fn became_readable(&mut self, slot: usize, hung_up: bool) {
        let Some(connection) = self.open.get_mut(slot) else { return };
        if connection.socket_became_readable(hung_up) {
            connection.queue_for_flushing(&mut self.unflushed);
        }
        connection.queue_for_reading(&mut self.read_queue);
    }

    pub fn became_writable(&mut self, slot: usize) {
        if let Some(connection) = self.open.get_mut(slot) {
            connection.queue_for_flushing(&mut self.unflushed);
        }
    }

    pub fn share_memory(&mut self, id: ConnectionId, bytes: usize) {
        if let Some(connection) = find(&mut self.open, id) {
            connection.share_memory(bytes, &mut self.rings);
        }
    }

    pub fn rings(&self) -> &RingSet {
        &self.rings
    }

    /// Queues the polled rings that have bytes. Those that have been idle go back to their doorbells,
    /// as all do at [`Time::NEVER`], before a sleep.
    #[inline]
    pub fn poll_rings(&mut self, now: Time) {
        if self.rings.are_polled() {
            self.rings.poll(now, |id| self.open[id.slot].ring_became_readable(&mut self.read_queue));
        }
    }

    /// Reads the first connection of this class, and then the clock. The input goes back through `finish_reading`.
    #[inline]
    pub fn start_reading(&mut self, class: Class) -> Option<Box<ConnectionInput>> {
        let id = self.read_queue.pop(class)?;
        match find(&mut self.open, id)?.lend_input(&mut self.now) {
            Ok(input) => return input,
            Err(cause) => match refusal_in(&cause) {
                Some(refusal) => self.refuse(id, refusal),
                None => self.close(id, &cause),
            },
        }
        None
    }

    #[inline]
    pub fn takes_requests(&mut self, id: ConnectionId) -> bool {
        find(&mut self.open, id).is_some_and(|connection| !connection.is_throttled())
    }

    /// `took` is `None` if there was no whole frame. `handed_over` is whether a handler's thread has been given work.
    #[inline]
    pub fn finish_reading(&mut self, input: Box<ConnectionInput>, took: Option<Duration>, handed_over: bool) {
        let id = input.link.id;
        let Some(connection) = find(&mut self.open, id) else { return self.closed.push(input.link) };
        let has_replies = connection.return_input(input, took);
        let has_rings = connection.ring_was_read(self.now, &mut self.rings, took.is_some() && !handed_over);
        // On a ring no system call is saved by waiting for the turn's flush, which finds any error again.
        if has_replies && (!has_rings || connection.flush(self.now, &self.registry).is_err()) {
            self.just_read.push(id);
        }
        connection.queue_for_reading(&mut self.read_queue);
        if connection.update_budget(&mut self.budget) {
            self.keep_within_budget();
        }
    }

    #[inline]
    pub fn next_closed(&mut self) -> Option<CacheLink> {
        self.closed.pop()
    }

    /// Replies that became ready together leave in one write. Those who have waited go first, for
    /// one slice: so on sockets a lock's next holder is at work while the release is answered.
    #[inline]
    pub fn flush(&mut self, mut until: Option<Time>) {
        while let Some(id) = self.unflushed.pop_front() {
            if let Some(connection) = find(&mut self.open, id) {
                connection.leave_flush_queue();
                self.flush_one(id);
            }
            if !self.unflushed.is_empty() && Time::now() >= *until.get_or_insert_with(|| Time::now() + SLICE)
            {
                break;
            }
        }
        for index in 0..self.just_read.len() {
            self.flush_one(self.just_read[index]);
        }
        self.just_read.clear();
    }

    /// For a server that is stopping: writes to every connection. True if something is left.
    pub fn flush_remaining(&mut self) -> bool {
        self.read_clock();
        let behind = self.open.iter().filter(|(_, connection)| connection.unsent() > 0);
        for id in Vec::from_iter(behind.map(|(_, connection)| connection.id())) {
            self.flush_one(id);
        }
        self.open.iter().any(|(_, connection)| connection.unsent() > 0)
    }

    /// Closes the connections that had stalled by `settled`, and frees large buffers. Returns when to go on.
    pub fn sweep(&mut self, settled: Time, until: Time) -> Time {
        while self.sweep.0 < self.open.capacity() {
            self.sweep.0 += 1;
            let Some(connection) = self.open.get_mut(self.sweep.0 - 1) else { continue };
            connection.release_buffers();
            connection.update_budget(&mut self.budget);
            match (connection.id(), connection.stalls_at()) {
                (id, Some(deadline)) if deadline <= settled => {
                    log_later!(
                        Warn,
                        "closed a connection that left a frame or handshake unfinished, or replies unread, for {MAX_STALL:?}"
                    );
                    self.close(id, &"it stalled");
                }
                (_, deadline) => self.sweep.1 |= deadline.is_some(),
            }
            if Time::now() >= until {
                return Time::ZERO;
            }
        }
        if mem::take(&mut self.sweep).1 { until + SWEEP_INTERVAL } else { Time::NEVER }
    }

    #[inline(always)]
    fn flush_one(&mut self, id: ConnectionId) {
        let Some(connection) = find(&mut self.open, id) else { return };
        match connection.flush(self.now, &self.registry) {
            Ok(()) => _ = connection.queue_for_reading(&mut self.read_queue),
            Err(cause) => self.close(id, &cause),
        }
    }

    #[cold]
    fn keep_within_budget(&mut self) {
        while let Some(id) = self.budget.over_the_limit() {
            let connection = &mut self.open[id.slot];
            connection.release_buffers();
            if !connection.update_budget(&mut self.budget) {
                let cause = format!("the server's buffers are full, at {} MiB", BufferBudget::limit() >> 20);
                self.refuse(id, &ErrorKind::Limit.because(cause));
            }
        }
    }

    /// Closes a connection, and tells both ends why.
    #[cold]
    pub fn refuse(&mut self, id: ConnectionId, reason: &Error) {
        if let Some(connection) = find(&mut self.open, id) {
            log_later!(Warn, "refused a connection from {}: {reason}", connection.host());
            connection.queue_refusal(reason);
            self.close(id, reason);
        }
    }

    #[cold]
    fn close(&mut self, id: ConnectionId, cause: &dyn Display) {
        let connection = self.open.remove(id.slot);
        log_later!(Debug, "connection from {} ended: {cause}", connection.host());
        connection.leave_budgets(&mut self.budget, &mut self.rings);
        self.closed.extend(connection.close(&self.registry));
    }
}

impl Transmit for Connections {
    fn transmit(&mut self, id: ConnectionId, header: ReplyHeader, body: &[u8]) {
        let Some(connection) = find(&mut self.open, id) else { return };
        let queued = connection.unsent();
        if self.lossy.strikes() {
            return self.close(id, &"cut by RPC_LOSSY");
        }
        if let Err(cause) = connection.queue_reply(header, body) {
            return self.close(id, &cause);
        }
        if queued == 0 {
            connection.queue_for_flushing(&mut self.unflushed);
        }
        if connection.update_budget(&mut self.budget) {
            self.keep_within_budget();
        }
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        for connection in self.open.drain() {
            connection.close(&self.registry);
        }
    }
}

#[cfg(test)]
mod tests;
