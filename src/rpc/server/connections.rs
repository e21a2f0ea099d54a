//! A server's open connections, and the queues in which they wait to be read or written.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::{io, mem};

use mio::{Registry, Token};

use super::buffer_budget::BufferBudget;
use super::connection::{Connection, Requests};
use super::read_queue::{Class, ReadQueue};
use super::reply_cache::{ConnectionId, Transmit};
use super::rings::RingSet;
use super::slice::Slice;
use crate::limits::{MAX_BUFFERED_BYTES, MAX_OUTBOX_BYTES, MAX_STALL};
use crate::rpc::protocol::wire::ReplyHeader;
use crate::rpc::transport::lossy::Lossy;
use crate::rpc::transport::stream::{Peer, Stream, Transport, refusal_in};
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind};

/// A connection, and what the tables below know of it.
struct Entry {
    connection: Connection,
    awaits_read: bool,
    awaits_flush: bool,
    was_just_read: bool,
    budgeted_bytes: usize,
    shared_bytes: usize,
}

pub struct Connections {
    registry: Registry,
    open: BTreeMap<ConnectionId, Box<Entry>>,
    last_id: ConnectionId,
    lossy: Lossy,
    budget: BufferBudget,
    rings: RingSet,
    read_queue: ReadQueue,
    unflushed: VecDeque<ConnectionId>,
    /// Read since the last flush, and owed a reply. However long `unflushed` is, they get it in this turn.
    just_read: Vec<ConnectionId>,
    /// Closed, and the reply cache has yet to hear of it.
    closed: Vec<ConnectionId>,
    /// Where the sweep goes on, and whether it has met anything unfinished since it began.
    sweep: (ConnectionId, bool),
}

/// What is left for sweeping to do.
pub enum Swept {
    Partly,
    /// A later sweep may find that a connection has stalled.
    ForNow,
    Wholly,
}

impl Connections {
    pub fn new(registry: Registry, transport: &Transport) -> Self {
        Self {
            registry,
            open: BTreeMap::new(),
            last_id: 0,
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
        !(self.read_queue.is_empty() && self.unflushed.is_empty() && self.closed.is_empty())
    }

    pub fn add(&mut self, now: Time, stream: Stream, peer: Peer) -> io::Result<()> {
        self.last_id += 1;
        let connection = Connection::new(now, stream, peer, Token(self.last_id as usize), &self.registry)?;
        let mut entry = Entry {
            connection,
            awaits_read: false,
            awaits_flush: false,
            was_just_read: false,
            budgeted_bytes: 0,
            shared_bytes: 0,
        };
        entry.queue_for_reading(self.last_id, &mut self.read_queue);
        self.open.insert(self.last_id, Box::new(entry));
        Ok(())
    }

    pub fn last_added(&self) -> ConnectionId {
        self.last_id
    }

    pub fn became_readable(&mut self, id: ConnectionId, hung_up: bool) {
        if let Some(entry) = self.open.get_mut(&id) {
            entry.connection.became_readable(hung_up);
            entry.queue_for_reading(id, &mut self.read_queue);
            // A doorbell may mean room as well as bytes.
            if entry.connection.unsent() > 0 && entry.connection.sends_on_ring() {
                entry.queue_for_flushing(id, &mut self.unflushed);
            }
        }
    }

    /// The memory goes with the next reply. A client that gets none stays on its socket.
    pub fn share_memory(&mut self, id: ConnectionId, bytes: usize) {
        if let Some(entry) = self.open.get_mut(&id)
            && let Some(shm) = entry.connection.shm()
            && entry.shared_bytes == 0
            && self.rings.reserve(bytes)
        {
            shm.offer(bytes);
            entry.shared_bytes = bytes;
        }
    }

    pub fn rings(&self) -> &RingSet {
        &self.rings
    }

    /// Queues the polled rings that have bytes.
    pub fn poll_rings(&mut self, now: Time) {
        self.rings.poll(now, queue_ring(&mut self.open, &mut self.read_queue));
    }

    /// The same, for the last time before a sleep.
    pub fn stop_polling_rings(&mut self) {
        self.rings.stop_polling(queue_ring(&mut self.open, &mut self.read_queue));
    }

    pub fn became_writable(&mut self, id: ConnectionId) {
        if let Some(entry) = self.open.get_mut(&id) {
            entry.queue_for_flushing(id, &mut self.unflushed);
        }
    }

    /// Every event that had happened by this moment has been passed on.
    pub fn polled(&mut self, moment: Time) {
        self.read_queue.polled(moment);
    }

    /// Every connection that was readable at this moment has been read since.
    pub fn settled(&self) -> Time {
        self.read_queue.settled()
    }

    pub fn waiting(&self, class: Class) -> usize {
        self.read_queue.len(class)
    }

    /// Reads the first connection of this class. What it returns goes back through `finish_reading`.
    pub fn start_reading(&mut self, class: Class) -> Option<(ConnectionId, Requests)> {
        let id = self.read_queue.pop(class)?;
        let entry = self.open.get_mut(&id)?;
        entry.awaits_read = false;
        if entry.connection.is_throttled() {
            return None;
        }
        match entry.connection.take_requests() {
            Ok(requests) => return Some((id, requests)),
            Err(cause) => match refusal_in(&cause) {
                Some(refusal) => self.refuse(id, refusal),
                None => self.close(id, cause),
            },
        }
        None
    }

    pub fn takes_requests(&self, id: ConnectionId) -> bool {
        self.open.get(&id).is_some_and(|entry| !entry.connection.is_throttled())
    }

    pub fn finish_reading(&mut self, id: ConnectionId, requests: Requests, served_until: Option<Time>) {
        let Some(entry) = self.open.get_mut(&id) else { return };
        let is_queued = served_until.is_some() && !requests.handed_over && entry.connection.unsent() == 0;
        // No system call is saved by waiting for the turn's flush, which also finds any error again.
        if entry.connection.sends_on_ring() && entry.connection.unsent() > 0 {
            let _ = entry.connection.flush(requests.read_at, &self.registry);
        }
        if let Some(shm) = entry.connection.shm().filter(|shm| shm.receives_on_ring())
            && self.rings.was_read(requests.read_at, id, shm, is_queued)
        {
            entry.connection.ring_became_readable();
        }
        entry.connection.return_requests(requests, served_until);
        entry.queue_for_reading(id, &mut self.read_queue);
        entry.update_budget(id, &mut self.budget);
        if entry.awaits_flush && !mem::replace(&mut entry.was_just_read, true) {
            self.just_read.push(id);
        }
        self.keep_within_budget();
    }

    pub fn next_closed(&mut self) -> Option<ConnectionId> {
        self.closed.pop()
    }

    /// Closes a connection, and tells both ends why.
    pub fn refuse(&mut self, id: ConnectionId, reason: &Error) {
        let Some(entry) = self.open.get_mut(&id) else { return };
        log_later!(Warn, "refused a connection from {}: {reason}", entry.connection.host());
        entry.connection.queue_refusal(reason);
        self.close(id, reason);
    }

    /// Replies that became ready together leave in one write. Those who have waited go first, for
    /// one slice: so on sockets a lock's next holder is at work while the release is answered.
    pub fn flush(&mut self, now: Time, slice: Slice) {
        while let Some(id) = self.unflushed.pop_front() {
            let Some(entry) = self.open.get_mut(&id) else { continue };
            entry.awaits_flush = false;
            if entry.was_just_read {
                continue;
            }
            self.flush_one(now, id);
            if !self.unflushed.is_empty() && slice.is_over() {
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
        let behind = self.open.iter().filter(|(_, entry)| entry.connection.unsent() > 0);
        for id in Vec::from_iter(behind.map(|(&id, _)| id)) {
            self.flush_one(now, id);
        }
        self.open.values().any(|entry| entry.connection.unsent() > 0)
    }

    /// For one slice, closes the connections that had stalled by `settled`, and frees large buffers.
    pub fn sweep(&mut self, settled: Time, slice: Slice) -> Swept {
        while let Some((&id, entry)) = self.open.range_mut(self.sweep.0..).next() {
            self.sweep.0 = id + 1;
            entry.connection.release_buffers();
            entry.update_budget(id, &mut self.budget);
            match entry.connection.stalls_at() {
                Some(deadline) if deadline <= settled => {
                    log_later!(
                        Warn,
                        "closed a connection that left a frame or handshake unfinished, or replies unread, for {MAX_STALL:?}"
                    );
                    self.close(id, "it stalled");
                }
                Some(_) => self.sweep.1 = true,
                None => {}
            }
            if slice.is_over() {
                return Swept::Partly;
            }
        }
        if mem::take(&mut self.sweep).1 { Swept::ForNow } else { Swept::Wholly }
    }

    fn flush_one(&mut self, now: Time, id: ConnectionId) {
        let Some(entry) = self.open.get_mut(&id) else { return };
        entry.was_just_read = false;
        match entry.connection.flush(now, &self.registry) {
            Ok(()) => entry.queue_for_reading(id, &mut self.read_queue),
            Err(cause) => self.close(id, cause),
        }
    }

    fn keep_within_budget(&mut self) {
        while let Some(id) = self.budget.over_the_limit() {
            let entry = self.open.get_mut(&id).expect("only open connections are budgeted");
            entry.connection.release_buffers();
            if !entry.update_budget(id, &mut self.budget) {
                let cause = format!("the server's buffers are full, at {} MiB", MAX_BUFFERED_BYTES >> 20);
                self.refuse(id, &ErrorKind::Limit.because(cause));
            }
        }
    }

    fn close(&mut self, id: ConnectionId, cause: impl Display) {
        let Some(entry) = self.open.remove(&id) else { return };
        log_later!(Debug, "connection from {} ended: {cause}", entry.connection.host());
        self.budget.resize(id, entry.budgeted_bytes, 0);
        self.rings.closed(id, entry.shared_bytes);
        entry.connection.close(&self.registry);
        self.closed.push(id);
    }
}

/// What to do with a ring that has bytes. It says whether the connection now waits to be read.
fn queue_ring(
    open: &mut BTreeMap<ConnectionId, Box<Entry>>,
    queue: &mut ReadQueue,
) -> impl FnMut(ConnectionId) -> bool {
    |id| {
        let entry = open.get_mut(&id).expect("only open connections are polled");
        entry.connection.ring_became_readable();
        entry.queue_for_reading(id, queue);
        entry.awaits_read
    }
}

impl Entry {
    fn queue_for_reading(&mut self, id: ConnectionId, queue: &mut ReadQueue) {
        if !self.awaits_read
            && let Some(class) = self.connection.class_for_reading()
        {
            self.awaits_read = true;
            queue.push(class, id);
        }
    }

    fn queue_for_flushing(&mut self, id: ConnectionId, queue: &mut VecDeque<ConnectionId>) {
        if !mem::replace(&mut self.awaits_flush, true) {
            queue.push_back(id);
        }
    }

    /// True if the size has changed.
    fn update_budget(&mut self, id: ConnectionId, budget: &mut BufferBudget) -> bool {
        let before = mem::replace(&mut self.budgeted_bytes, self.connection.buffer_bytes());
        let changed = before != self.budgeted_bytes;
        if changed {
            budget.resize(id, before, self.budgeted_bytes);
        }
        changed
    }
}

impl Transmit for Connections {
    fn transmit(&mut self, id: ConnectionId, header: ReplyHeader, body: &[u8]) {
        let Some(entry) = self.open.get_mut(&id) else { return };
        let queued = entry.connection.unsent();
        if self.lossy.strikes() {
            return self.close(id, "cut by RPC_LOSSY");
        }
        if queued + body.len() > MAX_OUTBOX_BYTES {
            log_later!(
                Warn,
                "closed a connection from {} that does not read its replies",
                entry.connection.host()
            );
            return self.close(id, "it does not read");
        }
        entry.connection.queue_reply(header, body);
        if queued == 0 {
            entry.queue_for_flushing(id, &mut self.unflushed);
        }
        if entry.update_budget(id, &mut self.budget) {
            self.keep_within_budget();
        }
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        while let Some((&id, _)) = self.open.first_key_value() {
            self.close(id, "the server stopped");
        }
    }
}

#[cfg(test)]
mod tests;
