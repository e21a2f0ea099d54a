//! One accepted connection: its stream, its buffers, and how far it has come.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::buffer_budget::BufferBudget;
use super::read_queue::{Class, ReadQueue, Weight};
use super::reply_cache::{CacheLink, ConnectionId};
use super::rings::RingSet;
use crate::Error;
use crate::limits::{MAX_STALL, OUTBOX_BACKPRESSURE_BYTES, UNCOUNTED_BUFFER_BYTES};
use crate::rpc::protocol::wire::{self, Lane, ReplyHeader, Xid};
use crate::rpc::transport::buffer::{Inbox, Outbox};
use crate::rpc::transport::stream::{Peer, Stream};
use crate::sys::Time;

/// From this size on, one more system call costs less than copying a reply to the outbox.
const UNCOPIED_REPLY_BYTES: usize = 256 << 10;

/// The receiving half of a connection. It is lent to the code that serves its frames, which may
/// meanwhile reply on any connection, or close this one.
pub struct ConnectionInput {
    pub inbox: Inbox,
    pub link: CacheLink,
}

pub struct ServerConnection {
    id: ConnectionId,
    stream: Stream,
    peer: Arc<Peer>,
    input: Option<Box<ConnectionInput>>,
    inbox_bytes: usize,
    outbox: Outbox,
    /// Readiness is reported once, so it is remembered until a read comes up short and its frames are served.
    readable: bool,
    /// The peer has closed its side, so reading goes on until the end.
    hung_up: bool,
    /// Under TLS, the peer has yet to prove who it is.
    unidentified: bool,
    /// The last flush left something.
    blocked: bool,
    watching_writes: bool,
    awaits_read: bool,
    awaits_flush: bool,
    last_progress: Time,
    weight: Weight,
    /// What the server's budgets have of it.
    budgeted_bytes: usize,
    shared_bytes: usize,
}

impl ServerConnection {
    pub fn new(
        now: Time,
        id: ConnectionId,
        stream: Stream,
        peer: Peer,
        registry: &Registry,
    ) -> io::Result<Self> {
        registry.register(&mut SourceFd(&stream.as_fd().as_raw_fd()), Token(id.slot), Interest::READABLE)?;
        let peer = Arc::new(peer);
        let link = CacheLink::new(id, peer.clone());
        Ok(Self {
            id,
            unidentified: stream.is_tls(),
            stream,
            input: Some(Box::new(ConnectionInput { inbox: Inbox::default(), link })),
            peer,
            inbox_bytes: 0,
            outbox: Outbox::default(),
            readable: true,
            hung_up: false,
            blocked: false,
            watching_writes: false,
            awaits_read: false,
            last_progress: now,
            weight: Weight::default(),
            awaits_flush: false,
            budgeted_bytes: 0,
            shared_bytes: 0,
        })
    }

    pub fn id(&self) -> ConnectionId {
        self.id
    }

    pub fn host(&self) -> &str {
        &self.peer.host
    }

    pub fn unsent(&self) -> usize {
        self.outbox.unsent()
    }

    /// True if the size of its buffers has changed.
    #[inline]
    pub fn update_budget(&mut self, budget: &mut BufferBudget) -> bool {
        let bytes = self.inbox_bytes + self.outbox.capacity();
        let before = mem::replace(&mut self.budgeted_bytes, bytes);
        if before != bytes {
            budget.resize(self.id, before, bytes);
        }
        before != bytes
    }

    /// The memory goes with the next reply. A client that gets none stays on its socket.
    pub fn share_memory(&mut self, bytes: usize, rings: &mut RingSet) {
        if let Some(shm) = self.stream.shm()
            && self.shared_bytes == 0
            && rings.reserve(bytes)
        {
            shm.offer(bytes);
            self.shared_bytes = bytes;
        }
    }

    /// True if there may be room for replies too, since a doorbell can mean either.
    pub fn socket_became_readable(&mut self, hung_up: bool) -> bool {
        self.readable = true;
        self.hung_up |= hung_up;
        let Some(shm) = self.stream.shm() else { return false };
        shm.socket_became_ready();
        self.unsent() > 0 && shm.sends_on_ring()
    }

    /// True if it is going to be read.
    pub fn ring_became_readable(&mut self, queue: &mut ReadQueue) -> bool {
        self.readable = true;
        self.queue_for_reading(queue)
    }

    fn sends_on_ring(&self) -> bool {
        self.stream.shm().is_some_and(|shm| shm.sends_on_ring())
    }

    /// The peer is behind with its replies, so its requests wait.
    pub fn is_throttled(&self) -> bool {
        self.outbox.unsent() >= OUTBOX_BACKPRESSURE_BYTES && !self.hung_up
    }

    /// Joins the queue if reading would lead to something. True if it is there now.
    #[inline]
    pub fn queue_for_reading(&mut self, queue: &mut ReadQueue) -> bool {
        if self.readable && !self.awaits_read && !self.is_throttled() {
            self.awaits_read = true;
            queue.push(if self.hung_up { Class::HungUp } else { self.weight.class() }, self.id);
        }
        self.awaits_read
    }

    /// For one that has left the queue: reads once, unless frames are left over from the last time.
    /// Only then does it read the clock, since a lease must count from after its renewal was sent.
    #[inline]
    pub fn lend_input(&mut self, now: &mut Time) -> io::Result<Option<Box<ConnectionInput>>> {
        self.awaits_read = false;
        if self.is_throttled() {
            return Ok(None);
        }
        let input = self.input.as_mut().expect("one connection is served at a time");
        let mut has_progressed = input.inbox.has_frame();
        if !has_progressed {
            // The end may lie behind doorbells, and has had its one event.
            if let Some(shm) = self.stream.shm().filter(|_| self.hung_up) {
                shm.socket_became_ready();
            }
            has_progressed = input.inbox.fill(&self.stream)? > 0;
            self.readable = input.inbox.is_full() || self.hung_up;
            self.inbox_bytes = input.inbox.capacity();
        }
        *now = Time::now();
        if has_progressed {
            self.last_progress = *now;
        }
        // No request can come before the handshake ends, but one may come with its end.
        if self.unidentified {
            self.welcome()?;
        }
        Ok(self.input.take())
    }

    /// Ends a TLS handshake with the frame that the client waits for.
    #[cold]
    fn welcome(&mut self) -> io::Result<()> {
        if let (Some(identity), Some(input)) = (self.stream.identity(), &mut self.input) {
            self.unidentified = false;
            Arc::make_mut(&mut self.peer).identity = Some(identity.map_err(io::Error::other)?);
            input.link.peer = self.peer.clone();
            self.queue_reply(ReplyHeader { xid: Xid::NONE, lane: Lane::FIRST, status: 0 }, &[])?;
        }
        Ok(())
    }

    /// `took` is how long its frames took to serve, if there were any. True if it has replies to write.
    #[inline]
    pub fn return_input(&mut self, input: Box<ConnectionInput>, took: Option<Duration>) -> bool {
        self.readable |= input.inbox.has_frame();
        self.input = Some(input);
        if let Some(took) = took {
            self.weight.record(took);
        }
        self.unsent() > 0 && !self.blocked
    }

    /// For one that has just been read. A request `may_be_queued`, as for a lock, unless it went to a handler.
    /// True if replies go by ring too.
    #[inline]
    pub fn ring_was_read(&mut self, now: Time, rings: &mut RingSet, may_be_queued: bool) -> bool {
        let Some(shm) = self.stream.shm().filter(|shm| shm.receives_on_ring()) else { return false };
        self.readable |= rings.was_read(now, self.id, shm, may_be_queued && self.unsent() == 0);
        shm.sends_on_ring()
    }

    /// One that is being served is flushed after that anyway.
    pub fn queue_for_flushing(&mut self, queue: &mut VecDeque<ConnectionId>) {
        if self.input.is_some() && !mem::replace(&mut self.awaits_flush, true) {
            queue.push_back(self.id);
        }
    }

    pub fn leave_flush_queue(&mut self) {
        self.awaits_flush = false;
    }

    #[inline]
    pub fn queue_reply(&mut self, header: ReplyHeader, body: &[u8]) -> io::Result<()> {
        let queue = self.outbox.end();
        queue.extend_from_slice(&wire::head(&header, body.len()));
        if body.len() < UNCOPIED_REPLY_BYTES || self.blocked {
            queue.extend_from_slice(body);
            return Ok(());
        }
        self.outbox.flush(&self.stream)?;
        self.outbox.send(&self.stream, body)
    }

    pub fn queue_refusal(&mut self, reason: &Error) {
        // In the middle of a handshake the stream has said what can be said.
        if !self.unidentified {
            self.outbox.end().extend(wire::refusal_frame(reason));
        }
    }

    #[inline(always)]
    pub fn flush(&mut self, now: Time, registry: &Registry) -> io::Result<()> {
        let sent = self.outbox.flush(&self.stream)?;
        // A reply to a long wait starts the stall clock afresh.
        if sent > 0 || !self.blocked {
            self.last_progress = now;
        }
        if self.blocked || self.outbox.unsent() > 0 { self.watch_for_room(now, registry) } else { Ok(()) }
    }

    /// Starts or stops waiting for the peer to take more.
    #[cold]
    fn watch_for_room(&mut self, now: Time, registry: &Registry) -> io::Result<()> {
        if self.outbox.unsent() > 0
            && let Some(shm) = self.stream.shm().filter(|shm| shm.sends_on_ring())
        {
            // A connection that is throttled, or whose server is stopping, is not read.
            self.readable |= self.stream.drain_doorbells();
            shm.ask_for_room();
            if self.outbox.flush(&self.stream)? > 0 {
                self.last_progress = now;
            }
        }
        self.blocked = self.outbox.unsent() > 0;
        // Room in a ring is announced by a doorbell.
        let watch = self.blocked && !self.sends_on_ring();
        if watch != self.watching_writes {
            self.watching_writes = watch;
            let interest = if watch { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
            let descriptor = self.stream.as_fd().as_raw_fd();
            registry.reregister(&mut SourceFd(&descriptor), Token(self.id.slot), interest)?;
        }
        Ok(())
    }

    /// Frees those that are large and empty.
    pub fn release_buffers(&mut self) {
        self.outbox.release_above(UNCOUNTED_BUFFER_BYTES / 2);
        if let Some(input) = &mut self.input {
            input.inbox.release_above(UNCOUNTED_BUFFER_BYTES / 2);
            self.inbox_bytes = input.inbox.capacity();
        }
    }

    /// When it counts as stalled, if the peer has left something unfinished.
    pub fn stalls_at(&self) -> Option<Time> {
        let half_sent = self.input.as_ref().is_some_and(|it| !it.inbox.is_empty() && !it.inbox.has_frame());
        (self.unidentified || half_sent || self.outbox.unsent() > 0).then_some(self.last_progress + MAX_STALL)
    }

    pub fn leave_budgets(&self, budget: &mut BufferBudget, rings: &mut RingSet) {
        budget.resize(self.id, self.budgeted_bytes, 0);
        rings.closed(self.id, self.shared_bytes);
    }

    /// Sends what it can of the queued replies first. Its link is returned unless it is on loan.
    /// It asserts nothing, since it also runs while a panic unwinds.
    pub fn close(mut self, registry: &Registry) -> Option<CacheLink> {
        let _ = self.outbox.flush(&self.stream);
        // Closing alone would leave it registered if a forked child has a copy.
        let _ = registry.deregister(&mut SourceFd(&self.stream.as_fd().as_raw_fd()));
        self.stream.shut_down();
        Some(self.input?.link)
    }
}
