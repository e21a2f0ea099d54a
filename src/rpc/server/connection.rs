//! One accepted connection: its stream, its buffers, and how far it has come.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::{io, mem};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::read_queue::{Class, Weight};
use crate::limits::{MAX_STALL, OUTBOX_BACKPRESSURE_BYTES, UNCOUNTED_BUFFER_BYTES};
use crate::rpc::protocol::marshal::Raw;
use crate::rpc::protocol::wire::{self, ReplyHeader};
use crate::rpc::transport::buffer::{Inbox, Outbox};
use crate::rpc::transport::shm::Shm;
use crate::rpc::transport::stream::{Peer, Stream};
use crate::sys::Time;
use crate::{Error, Result};

pub struct Connection {
    stream: Stream,
    token: Token,
    peer: Arc<Peer>,
    /// Lent out while its frames are served.
    inbox: Inbox,
    inbox_bytes: usize,
    outbox: Outbox,
    /// Readiness is reported once, so it is remembered until a read comes up short.
    readable: bool,
    /// The peer has closed its side, so reading goes on until the end.
    hung_up: bool,
    /// Under TLS, the peer has yet to prove who it is.
    unidentified: bool,
    /// The last flush left something.
    blocked: bool,
    watching_writes: bool,
    last_progress: Time,
    weight: Weight,
}

/// What has come on a connection, on loan to the code that serves it.
pub struct Requests {
    pub inbox: Inbox,
    pub peer: Arc<Peer>,
    /// Set once, when a TLS handshake has ended.
    pub identity: Option<Result<String>>,
    /// After the last of them had arrived: a lease must count from after its renewal was sent.
    pub read_at: Time,
    /// Set by the code that serves them, if a handler's thread has been given work.
    pub handed_over: bool,
}

impl Connection {
    pub fn new(now: Time, stream: Stream, peer: Peer, token: Token, registry: &Registry) -> io::Result<Self> {
        registry.register(&mut SourceFd(&stream.as_fd().as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self {
            unidentified: stream.is_tls(),
            stream,
            token,
            peer: Arc::new(peer),
            inbox: Inbox::default(),
            inbox_bytes: 0,
            outbox: Outbox::default(),
            readable: true,
            hung_up: false,
            blocked: false,
            watching_writes: false,
            last_progress: now,
            weight: Weight::default(),
        })
    }

    pub fn host(&self) -> &str {
        &self.peer.host
    }

    pub fn unsent(&self) -> usize {
        self.outbox.unsent()
    }

    pub fn buffer_bytes(&self) -> usize {
        self.inbox_bytes + self.outbox.capacity()
    }

    pub fn became_readable(&mut self, hung_up: bool) {
        self.readable = true;
        self.hung_up |= hung_up;
        if let Some(shm) = self.shm() {
            shm.socket_became_ready();
        }
    }

    pub fn ring_became_readable(&mut self) {
        self.readable = true;
    }

    pub fn shm(&self) -> Option<&Arc<Shm>> {
        self.stream.shm()
    }

    pub fn sends_on_ring(&self) -> bool {
        self.shm().is_some_and(|shm| shm.sends_on_ring())
    }

    /// The peer is behind with its replies, so its requests wait.
    pub fn is_throttled(&self) -> bool {
        self.outbox.unsent() >= OUTBOX_BACKPRESSURE_BYTES && !self.hung_up
    }

    /// `None` if reading it now would lead to nothing.
    pub fn class_for_reading(&self) -> Option<Class> {
        if self.is_throttled() || !(self.readable || self.inbox.has_frame()) {
            return None;
        }
        Some(if self.hung_up { Class::HungUp } else { self.weight.class() })
    }

    /// Reads once, unless frames are left over from the last time.
    pub fn take_requests(&mut self) -> io::Result<Requests> {
        let mut progress = true;
        if !self.inbox.has_frame() {
            // The end may lie behind doorbells, and has had its one event.
            if let Some(shm) = self.shm().filter(|_| self.hung_up) {
                shm.socket_became_ready();
            }
            progress = self.inbox.fill(&self.stream)? > 0;
            self.readable = self.inbox.is_full() || self.hung_up;
            self.inbox_bytes = self.inbox.capacity();
        }
        let read_at = Time::now();
        if progress {
            self.last_progress = read_at;
        }
        // No request can come before the handshake ends, but one may come with its end.
        let identity = if self.unidentified { self.stream.identity() } else { None };
        if let Some(identity) = &identity {
            self.unidentified = false;
            Arc::make_mut(&mut self.peer).identity = identity.clone().ok();
        }
        Ok(Requests {
            inbox: mem::take(&mut self.inbox),
            peer: self.peer.clone(),
            identity,
            read_at,
            handed_over: false,
        })
    }

    /// `served_until` is `None` if there was no whole frame.
    pub fn return_requests(&mut self, requests: Requests, served_until: Option<Time>) {
        self.inbox = requests.inbox;
        if let Some(end) = served_until {
            self.weight.record(end - requests.read_at);
        }
    }

    pub fn queue_reply(&mut self, header: ReplyHeader, body: &[u8]) {
        wire::write_frame(self.outbox.end(), &header, &Raw(body)).expect("the reply cache checked the size");
    }

    pub fn queue_refusal(&mut self, reason: &Error) {
        // In the middle of a handshake the stream has said what can be said.
        if !self.unidentified {
            self.outbox.end().extend(wire::refusal_frame(reason));
        }
    }

    pub fn flush(&mut self, now: Time, registry: &Registry) -> io::Result<()> {
        let mut sent = self.outbox.flush(&self.stream)?;
        if self.outbox.unsent() > 0
            && let Some(shm) = self.stream.shm().filter(|shm| shm.sends_on_ring())
        {
            // A connection that is throttled, or whose server is stopping, is not read.
            self.readable |= self.stream.drain_doorbells();
            shm.ask_for_room();
            sent += self.outbox.flush(&self.stream)?;
        }
        // A reply to a long wait starts the stall clock afresh.
        if sent > 0 || !self.blocked {
            self.last_progress = now;
        }
        self.blocked = self.outbox.unsent() > 0;
        // Room in a ring is announced by a doorbell.
        let watch = self.blocked && !self.sends_on_ring();
        if watch != self.watching_writes {
            self.watching_writes = watch;
            let interest = if watch { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
            registry.reregister(&mut SourceFd(&self.stream.as_fd().as_raw_fd()), self.token, interest)?;
        }
        Ok(())
    }

    /// Frees those that are large and empty.
    pub fn release_buffers(&mut self) {
        self.outbox.release_above(UNCOUNTED_BUFFER_BYTES / 2);
        if self.inbox.capacity() == self.inbox_bytes {
            self.inbox.release_above(UNCOUNTED_BUFFER_BYTES / 2);
            self.inbox_bytes = self.inbox.capacity();
        }
    }

    /// When it counts as stalled, if the peer has left something unfinished.
    pub fn stalls_at(&self) -> Option<Time> {
        let half_sent = !self.inbox.is_empty() && !self.inbox.has_frame();
        (self.unidentified || half_sent || self.outbox.unsent() > 0).then_some(self.last_progress + MAX_STALL)
    }

    /// Sends what it can of the queued replies first.
    pub fn close(mut self, registry: &Registry) {
        let _ = self.outbox.flush(&self.stream);
        // Closing alone would leave it registered if a forked child has a copy.
        let _ = registry.deregister(&mut SourceFd(&self.stream.as_fd().as_raw_fd()));
        self.stream.shut_down();
    }
}
