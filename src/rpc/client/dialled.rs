//! One connection of a client, from its dial until it breaks.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, mem};

use super::calls::{BULKY_BYTES, Calls};
use crate::Result;
use crate::limits::MAX_STALL;
use crate::rpc::transport::buffer::{Inbox, Outbox};
use crate::rpc::transport::spin::{FirstPoll, Spinner};
use crate::rpc::transport::stream::Stream;
use crate::sys::{self, Event, Readiness, Time};

/// After this a dial starts afresh, since the kernel's own retries grow far apart.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// Buffers up to this size are kept for the next call.
const KEPT_BUFFER_BYTES: usize = 2 << 20;
/// Calls that share a write. More would leave the server idle while they gather.
const MAX_DEFERRED_CALLS: usize = 64;
/// On a slow machine.
const TIME_TO_COPY_A_KIB: Duration = Duration::from_nanos(200);
const MAX_DEFERRED_FRAME_BYTES: usize = 4 << 10;

pub const NO_WELCOME: &str = "no answer to the TLS handshake; the server may not speak TLS";
const TIMED_OUT: &str = "connecting timed out";

/// No call is sent until the server has accepted our certificate, so a refused call did not run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    HelloUnsent,
    AwaitingWelcome,
    /// Calls may go, and no byte of one has. A plain connection starts here.
    Unused,
    InUse,
}

pub struct Dialled {
    stream: Arc<Stream>,
    /// The reading thread takes it away while it reads.
    inbox: Inbox,
    outbox: Outbox,
    /// Calls in the outbox that the stream has not been offered yet.
    deferred: usize,
    polls: bool,
    stage: Stage,
    /// When it is given up, unless it is in use by then.
    deadline: Time,
}

impl Dialled {
    pub fn new(stream: Stream, polls: bool) -> Self {
        Self {
            stage: if stream.is_tls() { Stage::HelloUnsent } else { Stage::Unused },
            stream: Arc::new(stream),
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            deferred: 0,
            polls,
            deadline: Time::now() + DIAL_TIMEOUT,
        }
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn unsent(&self) -> usize {
        self.outbox.unsent()
    }

    pub fn has_ended(&self) -> bool {
        self.stream.has_ended()
    }

    pub fn has_hung_up(&self) -> bool {
        sys::has_hung_up(self.stream.as_fd())
    }

    /// The bytes that have yet to reach the other host.
    pub fn backlog(&self) -> usize {
        self.unsent() + sys::undelivered_bytes(self.stream.as_fd())
    }

    pub fn shut_down(&self) {
        self.stream.shut_down();
    }

    /// Sends the TLS hello; reading does the rest. True once that has left.
    pub fn advance_handshake(&mut self) -> io::Result<bool> {
        let connecting = self.stage == Stage::HelloUnsent;
        if connecting && self.stream.send_hello()? {
            // A server that all its clients dial at once needs longer than a host that is down.
            (self.stage, self.deadline) = (Stage::AwaitingWelcome, Time::now() + MAX_STALL);
        } else if Time::now() >= self.deadline {
            return Err(io::Error::other(if connecting { TIMED_OUT } else { NO_WELCOME }));
        }
        Ok(self.stage == Stage::AwaitingWelcome)
    }

    pub fn welcomed(&mut self) {
        assert!(self.stage == Stage::AwaitingWelcome, "a welcome ends a handshake");
        self.stage = Stage::Unused;
    }

    /// Offers the first calls. If that is false no byte has left, and none of them is kept:
    /// so a call that gives up before the next try truly did not run.
    pub fn send_first(&mut self, frames: &[u8]) -> io::Result<bool> {
        assert!(self.stage == Stage::Unused, "calls were sent before or during a handshake");
        self.outbox.send(&self.stream, frames)?;
        if self.outbox.unsent() < frames.len() {
            (self.stage, self.deadline) = (Stage::InUse, Time::NEVER);
            return Ok(true);
        }
        self.outbox = Outbox::default();
        if Time::now() >= self.deadline { Err(io::Error::other(TIMED_OUT)) } else { Ok(false) }
    }

    #[inline(always)]
    pub fn send(&mut self, mut frame: &[u8]) -> io::Result<()> {
        if frame.len() > BULKY_BYTES && self.polls && self.unsent() == 0 {
            frame = self.send_while_read(frame)?;
        }
        self.outbox.send(&self.stream, frame)?;
        if self.has_deferred() { self.flush() } else { Ok(()) }
    }

    /// A server on another core empties the ring about as fast as the outbox could take a copy. Returns the rest.
    fn send_while_read<'a>(&self, mut bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        let until = Time::now() + TIME_TO_COPY_A_KIB * (bytes.len() >> 10) as u32;
        while !bytes.is_empty()
            && self.stream.shm().is_some_and(|shm| shm.peer_is_elsewhere())
            && Time::now() < until
        {
            bytes = &bytes[self.stream.send(bytes)?..];
        }
        Ok(bytes)
    }

    /// Keeps a frame for the next write. False if it should go now.
    pub fn defer(&mut self, frame: &[u8]) -> bool {
        let saves_a_system_call = !self.stream.shm().is_some_and(|shm| shm.sends_on_ring());
        let fits = self.deferred + 1 < MAX_DEFERRED_CALLS && frame.len() <= MAX_DEFERRED_FRAME_BYTES;
        if saves_a_system_call && fits {
            self.outbox.end().extend_from_slice(frame);
            self.deferred += 1;
        }
        saves_a_system_call && fits
    }

    pub fn has_deferred(&self) -> bool {
        self.deferred > 0
    }

    /// The frame that asks for shared memory, if both the stream and the server can have that.
    pub fn ask_for_memory(&self, calls: &Calls, bytes: usize) -> Option<Vec<u8>> {
        let (shm, frame) = (self.stream.shm()?, calls.share_memory_frame(bytes as u32)?);
        shm.expect(bytes);
        Some(frame)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.deferred = 0;
        self.outbox.flush(&self.stream)?;
        self.outbox.release_above(KEPT_BUFFER_BYTES);
        Ok(())
    }

    pub fn start_reading(&mut self, spinner: Spinner, until: Time) -> Reading {
        let only_reads = match self.stage {
            Stage::AwaitingWelcome => true,
            Stage::HelloUnsent | Stage::Unused => false,
            Stage::InUse => self.outbox.unsent() == 0,
        };
        Reading {
            stream: self.stream.clone(),
            inbox: mem::take(&mut self.inbox),
            spinner,
            readiness: if only_reads { Readiness::Read } else { Readiness::ReadOrWrite },
            deadline: self.deadline.min(until),
            heard: false,
        }
    }

    pub fn is_read_by(&self, reading: &Reading) -> bool {
        Arc::ptr_eq(&self.stream, &reading.stream)
    }

    pub fn finish_reading(&mut self, reading: Reading) {
        self.inbox = reading.inbox;
        self.inbox.release_above(KEPT_BUFFER_BYTES);
    }
}

/// What a thread needs in order to read without the client's mutex.
pub struct Reading {
    stream: Arc<Stream>,
    inbox: Inbox,
    spinner: Spinner,
    readiness: Readiness,
    deadline: Time,
    heard: bool,
}

impl Reading {
    /// Polls for a short while. `None` if no byte came, and `interrupted` was not set either.
    #[inline(always)]
    pub fn poll(&mut self, interrupted: &AtomicBool) -> Option<io::Result<usize>> {
        let is_interrupted = || interrupted.load(Ordering::Relaxed);
        let filled = match self.stream.shm().filter(|shm| shm.receives_on_ring()) {
            Some(shm) => {
                let is_ready = || shm.is_ready(self.readiness) || is_interrupted();
                let found = (shm.peer_is_elsewhere()
                    && self.spinner.spin_eagerly(|| is_ready() || shm.outlook().is_queued)
                    && is_ready())
                    || self
                        .spinner
                        .spin_with(|| shm.outlook(), FirstPoll::AfterYield, || is_ready().then_some(()))
                        .is_some();
                found.then(|| self.inbox.fill(&self.stream))
            }
            None if self.readiness != Readiness::Read => None,
            None => self.spinner.spin(FirstPoll::AfterYield, || match self.inbox.fill(&self.stream) {
                Ok(0) if !is_interrupted() => None,
                filled => Some(filled),
            }),
        };
        self.heard |= matches!(filled, Some(Ok(1..)));
        filled
    }

    /// Sleeps until there is something to do, and reads what came.
    #[inline(always)]
    pub fn wait(&mut self, interrupt: Option<&Event>, until: Time) -> io::Result<usize> {
        self.stream.wait(self.readiness, interrupt, until.min(self.deadline));
        let count = self.inbox.fill(&self.stream)?;
        self.heard |= count > 0;
        Ok(count)
    }

    /// Whether any byte came.
    pub fn has_heard(&self) -> bool {
        self.heard
    }

    pub fn next_frame(&mut self) -> Result<Option<&[u8]>> {
        self.inbox.next_frame()
    }

    pub fn spinner(&self) -> Spinner {
        self.spinner
    }
}
