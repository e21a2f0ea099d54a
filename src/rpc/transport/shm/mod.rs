//! A Unix socket whose bytes move to shared memory. `docs/protocol.md` has the steps.
//!
//! The server passes the memory along with a reply. Each end then switches between two of its sends,
//! and notes in the memory how many bytes it had sent by then. What follows those on the socket is
//! only a doorbell for a sleeper. If the memory never arrives, nobody switches.

#[cfg(any(test, fuzzing))]
pub mod fuzzing;
#[cfg(test)]
mod model;
mod ring;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use socket2::Socket;

use self::ring::{Hint, Moved, RingEnd, Rings};
use super::lifeline::{Lifeline, PassedLifeline, is_lifeline};
use super::socket::{closed, send, zero_if_not_now};
use super::spin::Outlook;
use crate::sys::{self, Event, Mapping, Readiness, Time, locked, log_later};

const DOORBELLS_PER_READ: usize = 256;

/// One thread at a time may send, and one at a time receive.
#[derive(Debug, Default)]
pub struct Shm {
    rings: OnceLock<Rings<Mapping>>,
    /// The size of the memory that a client has asked for, until the next bytes come with it or without.
    expected_bytes: AtomicUsize,
    sends_on_ring: AtomicBool,
    receives_on_ring: AtomicBool,
    /// The socket may have a doorbell, or its end.
    socket_is_ready: AtomicBool,
    sending: Mutex<Sending>,
    receiving: Mutex<Receiving>,
}

#[derive(Debug, Default)]
struct Sending {
    on_socket: u64,
    /// The size of the memory that a server passes with its next bytes.
    offer: Option<usize>,
    /// What a client passes with its first.
    lifeline: Option<Arc<Lifeline>>,
}

#[derive(Debug, Default)]
struct Receiving {
    on_socket: u64,
    /// Once the socket has ended, how much more the ring can hold that was written before.
    last_bytes: Option<usize>,
    /// For a server, until the first bytes have come.
    lifeline: Option<PassedLifeline>,
}

impl Shm {
    /// For a client that is asking for memory of this size, while no reply is due.
    pub fn expect(&self, bytes: usize) {
        self.expected_bytes.store(bytes, Relaxed);
    }

    /// For a server whose client has asked. It is tried once.
    pub fn offer(&self, bytes: usize) {
        locked(&self.sending).offer = Some(bytes);
    }

    /// For a client that has sent nothing yet.
    pub fn pass_lifeline(&self, lifeline: Arc<Lifeline>) {
        locked(&self.sending).lifeline = Some(lifeline);
    }

    /// For a server that has read nothing yet.
    pub fn expect_lifeline(&self) -> PassedLifeline {
        locked(&self.receiving).lifeline.insert(Arc::default()).clone()
    }

    /// As `Stream::send`.
    pub fn send(&self, socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
        if let Some(rings) = self.outgoing() {
            rings.give_hint(Hint::Processor, sys::current_processor());
            return Ok(ring_doorbell(socket, rings.write(bytes)?));
        }
        let mut sending = locked(&self.sending);
        if self.outgoing().is_some() {
            drop(sending);
            return self.send(socket, bytes);
        }
        // If it cannot be passed, the lease stands in for it.
        let sent = match sending.lifeline.take() {
            Some(lifeline) => sys::send_with_descriptor(socket.as_fd(), bytes, lifeline.passed()).ok(),
            None => sending.offer.take().and_then(|size| self.send_with_memory(socket, bytes, size)),
        };
        let count = match sent {
            Some(count) => count,
            None => send(socket, bytes)?,
        };
        sending.on_socket += count as u64;
        Ok(count)
    }

    /// As `Stream::receive`. On the ring it may leave bytes for `has_unread` to show, and looks at the
    /// socket only after `socket_became_ready`.
    pub fn receive(&self, socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
        match self.incoming() {
            Some(rings) if !self.socket_is_ready.load(Relaxed) => {
                Ok(ring_doorbell(socket, rings.read(buffer)?))
            }
            Some(rings) => self.receive_after_doorbell(socket, rings, buffer),
            None => self.receive_on_socket(socket, buffer),
        }
    }

    /// As `Stream::wait`.
    pub fn wait(&self, socket: &Socket, readiness: Readiness, interrupt: Option<&Event>, until: Time) {
        let on_socket = if self.sends_on_ring() { Readiness::Read } else { readiness };
        self.ask_for_bytes();
        if readiness == Readiness::ReadOrWrite {
            self.ask_for_room();
        }
        if !self.is_ready(readiness) {
            sys::wait_for_socket(Some((socket.as_fd(), on_socket)), interrupt, until);
            self.socket_became_ready();
        }
        self.stop_asking_for_bytes();
    }

    pub fn socket_became_ready(&self) {
        self.socket_is_ready.store(true, Relaxed);
    }

    /// For an end that is not receiving: once the socket is full, a doorbell no longer wakes it.
    /// True if there were any. They may have meant bytes, of which no event will now tell.
    pub fn drain_doorbells(&self, mut socket: &Socket) -> bool {
        self.receives_on_ring() && matches!(socket.read(&mut [0; DOORBELLS_PER_READ]), Ok(1..))
    }

    pub fn sends_on_ring(&self) -> bool {
        self.outgoing().is_some()
    }

    pub fn receives_on_ring(&self) -> bool {
        self.incoming().is_some()
    }

    /// Whether `receive` has something that no new event on the socket will announce.
    #[inline]
    pub fn has_unread(&self) -> bool {
        self.incoming().is_some_and(|rings| rings.has_unread() || self.socket_is_ready.load(Relaxed))
    }

    #[inline]
    pub fn is_ready(&self, readiness: Readiness) -> bool {
        self.has_unread()
            || (readiness == Readiness::ReadOrWrite && self.outgoing().is_some_and(Rings::has_room))
    }

    /// Bytes that `has_unread` does not show after this will make the socket readable.
    pub fn ask_for_bytes(&self) {
        if let Some(rings) = self.incoming() {
            rings.ask_for_bytes();
        }
    }

    /// Room that `send` or `is_ready` does not find after this will make the socket readable.
    pub fn ask_for_room(&self) {
        if let Some(rings) = self.outgoing() {
            rings.ask_for_room();
        }
    }

    pub fn stop_asking_for_bytes(&self) {
        if let Some(rings) = self.incoming() {
            rings.stop_asking_for_bytes();
        }
    }

    /// Whether the peer last wrote from another processor, and so can answer while this thread keeps its own.
    pub fn peer_is_elsewhere(&self) -> bool {
        self.incoming().is_some_and(|rings| rings.peers_hint(Hint::Processor) != sys::current_processor())
    }

    /// For a server that has served what it read.
    pub fn give_outlook(&self, outlook: Outlook) {
        if let Some(rings) = self.incoming() {
            rings.give_hint(Hint::Crowded, outlook.is_crowded.into());
            if outlook.is_queued {
                rings.give_hint(Hint::Unanswered, rings.total_read());
            }
        }
    }

    /// For a client that waits for a reply.
    pub fn outlook(&self) -> Outlook {
        self.incoming().map_or_else(Outlook::default, |rings| Outlook {
            is_crowded: rings.peers_hint(Hint::Crowded) != 0,
            is_queued: rings.peers_hint(Hint::Unanswered) == rings.total_written(),
        })
    }

    #[inline]
    fn outgoing(&self) -> Option<&Rings<Mapping>> {
        if self.sends_on_ring.load(Acquire) { self.rings.get() } else { None }
    }

    #[inline]
    fn incoming(&self) -> Option<&Rings<Mapping>> {
        if self.receives_on_ring.load(Acquire) { self.rings.get() } else { None }
    }

    /// `None` if nothing was sent.
    fn send_with_memory(&self, socket: &Socket, bytes: &[u8], size: usize) -> Option<usize> {
        let _stdio = sys::ReservedStdio::new();
        let sent = Mapping::create(size).and_then(|(memory, file)| {
            let count = sys::send_with_descriptor(socket.as_fd(), bytes, file.as_fd())?;
            self.rings.get_or_init(|| Rings::new(memory, RingEnd::Server));
            Ok(count)
        });
        sent.map_err(stay_on_socket).ok()
    }

    fn receive_on_socket(&self, socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
        let outcome = match self.read_socket(socket, buffer) {
            Ok(0) => Err(closed()),
            other => other.or_else(zero_if_not_now),
        };
        let count = *outcome.as_ref().unwrap_or(&0);
        let mut receiving = locked(&self.receiving);
        // Looked at after the read, since the peer announces its switch before its first doorbell.
        if let Some(rings) = self.rings.get()
            && let Some(total) = rings.peers_switch()
        {
            self.switch_sending(rings);
            let left = total.checked_sub(receiving.on_socket).ok_or_else(ring::garbled)?;
            if left <= count as u64 {
                drop(receiving);
                self.receives_on_ring.store(true, Release);
                self.socket_became_ready();
                return if left > 0 { Ok(left as usize) } else { self.receive(socket, buffer) };
            }
        }
        receiving.on_socket += count as u64;
        outcome
    }

    fn read_socket(&self, mut socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
        if let lifeline @ Some(_) = &mut locked(&self.receiving).lifeline {
            let (count, passed) = sys::receive_with_descriptor(socket.as_fd(), buffer)?;
            if let (Some(lifeline), Some(passed)) = (lifeline.take(), passed.filter(is_lifeline)) {
                let _ = lifeline.set(passed);
            }
            return Ok(count);
        }
        if self.rings.get().is_some() || self.expected_bytes.load(Relaxed) == 0 {
            return socket.read(buffer);
        }
        let _stdio = sys::ReservedStdio::new();
        let (count, passed) = sys::receive_with_descriptor(socket.as_fd(), buffer)?;
        let size = self.expected_bytes.swap(0, Relaxed);
        if let Some(file) = passed.map(File::from) {
            match Mapping::of(&file, size) {
                Ok(memory) => {
                    self.switch_sending(self.rings.get_or_init(|| Rings::new(memory, RingEnd::Client)))
                }
                Err(cause) => stay_on_socket(cause),
            }
        }
        Ok(count)
    }

    fn switch_sending(&self, rings: &Rings<Mapping>) {
        let sending = locked(&self.sending);
        if !self.sends_on_ring.load(Relaxed) {
            rings.announce_switch(sending.on_socket);
            self.sends_on_ring.store(true, Release);
        }
    }

    /// What the peer wrote before it closed is delivered, and a peer that goes on writing is cut off.
    fn receive_after_doorbell(
        &self,
        mut socket: &Socket,
        rings: &Rings<Mapping>,
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        let mut receiving = locked(&self.receiving);
        if receiving.last_bytes.is_none() {
            let mut doorbells = [0; DOORBELLS_PER_READ];
            match socket.read(&mut doorbells) {
                Ok(count @ 1..) => self.socket_is_ready.store(count == doorbells.len(), Relaxed),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.socket_is_ready.store(false, Relaxed)
                }
                Ok(0) | Err(_) => receiving.last_bytes = Some(rings.capacity()),
            }
        }
        let Some(left) = &mut receiving.last_bytes else {
            return Ok(ring_doorbell(socket, rings.read(buffer)?));
        };
        let wanted = buffer.len().min(*left);
        let count = rings.read(&mut buffer[..wanted])?.count;
        *left -= count;
        if count == 0 { Err(closed()) } else { Ok(count) }
    }
}

fn ring_doorbell(socket: &Socket, moved: Moved) -> usize {
    if moved.wake_peer {
        // A full socket has doorbells enough, and `receive` finds a broken one.
        let _ = send(socket, &[0]);
    }
    moved.count
}

fn stay_on_socket(cause: io::Error) {
    log_later!(Debug, "a connection stays on its socket, for want of shared memory: {cause}");
}
