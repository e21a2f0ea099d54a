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
use super::connection::{Connection, Input};
use super::read_queue::{Class, ReadQueue};
use super::reply_cache::{CacheLink, ConnectionId, Transmit};
use super::rings::RingSet;
use super::schedule::Slice;
use crate::limits::MAX_STALL;
use crate::rpc::protocol::wire::ReplyHeader;
use crate::rpc::transport::lossy::Lossy;
use crate::rpc::transport::stream::{Peer, Stream, Transport, refusal_in};
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind};

pub struct Connections {
    registry: Registry,
    open: Slab<Connection>,
    accepted: u64,
    lossy: Lossy,
    budget: BufferBudget,
    rings: RingSet,
    pub read_queue: ReadQueue,
    unflushed: VecDeque<ConnectionId>,
    /// Read since the last flush, and owed a reply. However long `unflushed` is, they get it in this turn.
    just_read: Vec<ConnectionId>,
    /// The reply cache has yet to hear of these.
    closed: Vec<CacheLink>,
    /// The slot where the sweep goes on, and whether it has met anything unfinished since it began.
    sweep: (usize, bool),
}

/// What came of serving a connection's input.
pub struct Served {
    /// `None` if there was no whole frame.
    pub took: Option<Duration>,
    /// A handler's thread has been given work.
    pub handed_over: bool,
}

/// What is left for sweeping to do.
pub enum Swept {
    Partly,
    /// A later sweep may find that a connection has stalled.
    ForNow,
    Wholly,
}

#[inline]
fn find(open: &mut Slab<Connection>, id: ConnectionId) -> Option<&mut Connection> {
    open.get_mut(id.slot).filter(|connection| connection.id.serial == id.serial)
}

impl Connections {
    pub fn new(registry: Registry, transport: &Transport) -> Self {
        Self {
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

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    /// Whether a turn is needed although no event comes.
    pub fn have_work(&self) -> bool {
        self.read_queue.total() > 0 || !self.unflushed.is_empty() || !self.closed.is_empty()
    }

    pub fn add(&mut self, now: Time, stream: Stream, peer: Peer) -> io::Result<ConnectionId> {
        self.accepted += 1;
        let slot = self.open.vacant_entry();
        let id = ConnectionId { serial: self.accepted, slot: slot.key() };
        slot.insert(Connection::new(now, id, stream, peer, &self.registry)?)
            .queue_for_reading(&mut self.read_queue);
        Ok(id)
    }

    #[inline]
    pub fn became_readable(&mut self, slot: usize, hung_up: bool) {
        let Some(connection) = self.open.get_mut(slot) else { return };
        connection.socket_became_readable(hung_up);
        connection.queue_for_reading(&mut self.read_queue);
        // A doorbell may mean room as well as bytes.
        if connection.unsent() > 0 && connection.sends_on_ring() {
            queue_for_flushing(connection, &mut self.unflushed);
        }
    }

    pub fn became_writable(&mut self, slot: usize) {
        if let Some(connection) = self.open.get_mut(slot) {
            queue_for_flushing(connection, &mut self.unflushed);
        }
    }

    /// The memory goes with the next reply. A client that gets none stays on its socket.
    pub fn share_memory(&mut self, id: ConnectionId, bytes: usize) {
        if let Some(connection) = find(&mut self.open, id)
            && let Some(shm) = connection.shm()
            && connection.shared_bytes == 0
            && self.rings.reserve(bytes)
        {
            shm.offer(bytes);
            connection.shared_bytes = bytes;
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
            self.rings.poll(now, |id| {
                let connection = &mut self.open[id.slot];
                connection.ring_became_readable();
                connection.queue_for_reading(&mut self.read_queue)
            });
        }
    }

    /// Reads the first connection of this class, and then the clock. The input goes back through `finish_reading`.
    #[inline]
    pub fn start_reading(&mut self, class: Class, now: &mut Time) -> Option<Box<Input>> {
        let id = self.read_queue.pop(class)?;
        match find(&mut self.open, id)?.lend_input(now) {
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

    #[inline]
    pub fn finish_reading(&mut self, now: Time, input: Box<Input>, served: Served) {
        let id = input.link.id;
        let Some(connection) = find(&mut self.open, id) else { return self.closed.push(input.link) };
        connection.return_input(input, served.took);
        if let Some(shm) = connection.shm().filter(|shm| shm.receives_on_ring()) {
            let is_queued = served.took.is_some() && !served.handed_over && connection.unsent() == 0;
            if self.rings.was_read(now, id, shm, is_queued) {
                connection.ring_became_readable();
            }
            // No system call is saved by waiting for the turn's flush, which also finds any error again.
            if connection.can_flush() && connection.sends_on_ring() {
                let _ = connection.flush(now, &self.registry);
            }
        }
        connection.queue_for_reading(&mut self.read_queue);
        if connection.can_flush() {
            self.just_read.push(id);
        }
        if self.budget.update(connection) {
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
    pub fn flush(&mut self, now: Time, mut slice: Option<Slice>) {
        while let Some(id) = self.unflushed.pop_front() {
            if let Some(connection) = find(&mut self.open, id) {
                connection.awaits_flush = false;
                self.flush_one(now, id);
            }
            if !self.unflushed.is_empty() && slice.get_or_insert_with(|| Time::now().into()).is_over() {
                break;
            }
        }
        for index in 0..self.just_read.len() {
            self.flush_one(now, self.just_read[index]);
        }
        self.just_read.clear();
    }

    /// For a server that is stopping: writes to every connection. True if something is left.
    pub fn flush_remaining(&mut self, now: Time) -> bool {
        let behind = self.open.iter().filter(|(_, connection)| connection.unsent() > 0);
        for id in Vec::from_iter(behind.map(|(_, connection)| connection.id)) {
            self.flush_one(now, id);
        }
        self.open.iter().any(|(_, connection)| connection.unsent() > 0)
    }

    /// For one slice, closes the connections that had stalled by `settled`, and frees large buffers.
    pub fn sweep(&mut self, settled: Time, slice: Slice) -> Swept {
        while self.sweep.0 < self.open.capacity() {
            self.sweep.0 += 1;
            let Some(connection) = self.open.get_mut(self.sweep.0 - 1) else { continue };
            connection.release_buffers();
            self.budget.update(connection);
            match (connection.id, connection.stalls_at()) {
                (id, Some(deadline)) if deadline <= settled => {
                    log_later!(
                        Warn,
                        "closed a connection that left a frame or handshake unfinished, or replies unread, for {MAX_STALL:?}"
                    );
                    self.close(id, &"it stalled");
                }
                (_, deadline) => self.sweep.1 |= deadline.is_some(),
            }
            if slice.is_over() {
                return Swept::Partly;
            }
        }
        if mem::take(&mut self.sweep).1 { Swept::ForNow } else { Swept::Wholly }
    }

    #[inline(always)]
    fn flush_one(&mut self, now: Time, id: ConnectionId) {
        let Some(connection) = find(&mut self.open, id) else { return };
        match connection.flush(now, &self.registry) {
            Ok(()) => _ = connection.queue_for_reading(&mut self.read_queue),
            Err(cause) => self.close(id, &cause),
        }
    }

    #[cold]
    fn keep_within_budget(&mut self) {
        while let Some(id) = self.budget.over_the_limit() {
            let connection = &mut self.open[id.slot];
            connection.release_buffers();
            if !self.budget.update(connection) {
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
        self.budget.resize(id, connection.budgeted_bytes, 0);
        self.rings.closed(id, connection.shared_bytes);
        self.closed.extend(connection.close(&self.registry));
    }
}

fn queue_for_flushing(connection: &mut Connection, queue: &mut VecDeque<ConnectionId>) {
    if !mem::replace(&mut connection.awaits_flush, true) {
        queue.push_back(connection.id);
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
        if queued == 0 && !connection.is_being_served() {
            queue_for_flushing(connection, &mut self.unflushed);
        }
        if self.budget.update(connection) {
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
