//! A server's open connections, and the replies queued on them.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::limits::{MAX_OUTBOX_BYTES, MAX_STALL, OUTBOX_BACKPRESSURE_BYTES};
use crate::rpc::client::calls::BULKY_BYTES;
use crate::rpc::protocol::marshal::Raw;
use crate::rpc::protocol::wire::{self, ReplyHeader};
use crate::rpc::server::reply_cache::{ConnectionId, Transmit};
use crate::rpc::transport::buffer::{Inbox, Outbox};
use crate::rpc::transport::lossy::Lossy;
use crate::rpc::transport::stream::{Peer, Stream};
use crate::sys::Time;
use crate::{Error, Map, Result};

pub struct Connection {
    pub stream: Stream,
    pub peer: Arc<Peer>,
    pub inbox: Inbox,
    pub outbox: Outbox,
    /// Reading stopped because the peer is behind with its replies.
    pub throttled: bool,
    /// The peer has closed its side, so reading goes on until the end.
    pub hung_up: bool,
    pub last_progress: Time,
    /// Under TLS, the peer has yet to prove who it is.
    pub unidentified: bool,
    watching_writes: bool,
}

pub struct Connections {
    pub registry: Registry,
    open: Map<ConnectionId, Connection>,
    last_id: ConnectionId,
    lossy: Lossy,
    /// Have replies that were queued since the last flush.
    unflushed: Vec<ConnectionId>,
    /// May have requests to read. Readiness is reported once, so it is remembered here.
    pub readable: Vec<ConnectionId>,
    /// Closed, and the reply cache has yet to hear of it.
    pub closed: Vec<ConnectionId>,
}

impl Connections {
    pub fn new(registry: Registry, lossy: Lossy) -> Self {
        Self {
            registry,
            open: Map::default(),
            last_id: 0,
            lossy,
            unflushed: Vec::new(),
            readable: Vec::new(),
            closed: Vec::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn get(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.open.get_mut(&id)
    }

    pub fn add(&mut self, now: Time, stream: Stream, peer: Peer) -> io::Result<()> {
        self.last_id += 1;
        let token = Token(self.last_id as usize);
        self.registry.register(&mut SourceFd(&stream.as_fd().as_raw_fd()), token, Interest::READABLE)?;
        let connection = Connection {
            unidentified: stream.is_tls(),
            stream,
            peer: Arc::new(peer),
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            throttled: false,
            hung_up: false,
            last_progress: now,
            watching_writes: false,
        };
        self.open.insert(self.last_id, connection);
        self.readable.push(self.last_id);
        Ok(())
    }

    /// Sends what it can of the queued replies first.
    pub fn close(&mut self, id: ConnectionId, cause: impl std::fmt::Display) {
        let Some(mut connection) = self.open.remove(&id) else { return };
        log::debug!("connection from {} ended: {cause}", connection.peer.host);
        let _ = connection.outbox.flush(&connection.stream);
        // Closing alone would leave it registered if a forked child has a copy.
        let _ = self.registry.deregister(&mut SourceFd(&connection.stream.as_fd().as_raw_fd()));
        connection.stream.shut_down();
        self.closed.push(id);
    }

    /// Closes a connection, and tells both ends why.
    pub fn refuse(&mut self, id: ConnectionId, reason: &Error) {
        let Some(connection) = self.open.get_mut(&id) else { return };
        log::warn!("refused a connection from {}: {reason}", connection.peer.host);
        // In the middle of a handshake the stream has said what can be said.
        if !connection.unidentified {
            connection.outbox.bytes.extend(wire::refusal_frame(reason));
        }
        self.close(id, reason);
    }

    /// Replies that became ready together leave in one write.
    pub fn flush_all(&mut self, now: Time) {
        for index in 0..self.unflushed.len() {
            self.flush(now, self.unflushed[index]);
        }
        self.unflushed.clear();
    }

    /// Writes to every connection that has something queued. True if some of it is left.
    pub fn flush_remaining(&mut self, now: Time) -> bool {
        let behind = self.open.iter().filter(|(_, connection)| connection.outbox.unsent() > 0);
        self.unflushed = behind.map(|(&id, _)| id).collect();
        self.flush_all(now);
        self.open.values().any(|connection| connection.outbox.unsent() > 0)
    }

    pub fn flush(&mut self, now: Time, id: ConnectionId) {
        let Some(connection) = self.open.get_mut(&id) else { return };
        match connection.flush(now, id, &self.registry) {
            Ok(()) if connection.throttled && connection.outbox.unsent() < OUTBOX_BACKPRESSURE_BYTES => {
                connection.throttled = false;
                self.readable.push(id);
            }
            Ok(()) => {}
            Err(cause) => self.close(id, cause),
        }
    }

    /// Closes stalled connections and frees large buffers. True while a later sweep may find more.
    pub fn sweep(&mut self, now: Time) -> bool {
        let mut unfinished = Vec::new();
        for (&id, connection) in &mut self.open {
            connection.inbox.release_above(BULKY_BYTES / 16);
            connection.outbox.release_above(BULKY_BYTES / 16);
            if connection.unidentified || !connection.inbox.is_empty() || connection.outbox.unsent() > 0 {
                unfinished.push((id, now - connection.last_progress));
            }
        }
        for &(id, _) in unfinished.iter().filter(|&&(_, idle)| idle >= MAX_STALL) {
            log::warn!(
                "closed a connection that left a frame or handshake unfinished, or replies unread, for {MAX_STALL:?}"
            );
            self.close(id, "it stalled");
        }
        !unfinished.is_empty()
    }
}

impl Connection {
    /// Once the handshake is done, notes who the peer is.
    pub fn identify(&mut self) -> Option<Result<String>> {
        let identity = self.stream.identity()?;
        self.unidentified = false;
        Arc::make_mut(&mut self.peer).identity = identity.clone().ok();
        Some(identity)
    }

    fn flush(&mut self, now: Time, id: ConnectionId, registry: &Registry) -> io::Result<()> {
        // A reply to a long wait starts the stall clock afresh.
        if self.outbox.flush(&self.stream)? > 0 || !self.watching_writes {
            self.last_progress = now;
        }
        let blocked = self.outbox.unsent() > 0;
        if blocked != self.watching_writes {
            self.watching_writes = blocked;
            let interest = if blocked { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
            registry.reregister(
                &mut SourceFd(&self.stream.as_fd().as_raw_fd()),
                Token(id as usize),
                interest,
            )?;
        }
        Ok(())
    }
}

impl Transmit for Connections {
    fn transmit(&mut self, id: ConnectionId, header: ReplyHeader, body: &[u8]) {
        let Some(connection) = self.open.get_mut(&id) else { return };
        let queued = connection.outbox.unsent();
        if self.lossy.strikes() {
            return self.close(id, "cut by RPC_LOSSY");
        }
        if queued + body.len() > MAX_OUTBOX_BYTES {
            log::warn!("closed a connection from {} that does not read its replies", connection.peer.host);
            return self.close(id, "it does not read");
        }
        wire::write_frame(&mut connection.outbox.bytes, &header, &Raw(body))
            .expect("the reply_cache checked the size");
        if queued == 0 {
            self.unflushed.push(id);
        }
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        for id in self.open.keys().copied().collect::<Vec<_>>() {
            self.close(id, "the server stopped");
        }
    }
}
