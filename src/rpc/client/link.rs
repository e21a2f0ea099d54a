//! One connection of a client, from its dial to its end.
//!
//! It carries frames, and knows nothing of calls. It reports what goes wrong, and its channel then closes it.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use crate::limits::MAX_STALL;
use crate::rpc::protocol::wire::Answer;
use crate::rpc::transport::buffer::{Inbox, Outbox};
use crate::rpc::transport::spin::{FirstPoll, Spinner};
use crate::rpc::transport::stream::Stream;
use crate::sys::{self, Alarm, Event, Readiness, Time};
use crate::{ErrorKind, Result};

/// After this a dial starts afresh, since the kernel's own retries grow far apart.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// Buffers up to this size are kept for the next call.
const KEPT_BUFFER_BYTES: usize = 2 << 20;
/// Frames that share a write. More would leave the server idle while they gather.
const MAX_QUEUED_FRAMES: usize = 32;
/// Copying a larger one costs more than a write of its own.
const MAX_QUEUED_FRAME_BYTES: usize = 4 << 10;

const NO_WELCOME: &str = "no answer to the TLS handshake; the server may not speak TLS";

/// A connection goes through these in order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LinkStage {
    Connecting,
    /// Under TLS no call is sent until the server has accepted our certificate, so a refused call did not run.
    AwaitingWelcome,
    Open,
}

pub struct Link {
    stream: Arc<Stream>,
    stage: LinkStage,
    /// Unless it has reached the next stage by then.
    fails_at: Time,
    /// The reading thread takes it away while it reads.
    inlet: Option<Box<Inlet>>,
    outbox: Outbox,
    /// Frames in the outbox that the stream has not been offered yet.
    queued: usize,
}

struct Inlet {
    stream: Arc<Stream>,
    inbox: Inbox,
}

impl Link {
    pub fn new(now: Time, stream: Stream) -> Self {
        let stream = Arc::new(stream);
        Self {
            inlet: Some(Box::new(Inlet { stream: stream.clone(), inbox: Inbox::default() })),
            stream,
            stage: LinkStage::Connecting,
            fails_at: now + DIAL_TIMEOUT,
            outbox: Outbox::default(),
            queued: 0,
        }
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn is_connected(&self) -> bool {
        self.stage != LinkStage::Connecting
    }

    pub fn is_open(&self) -> bool {
        self.stage == LinkStage::Open
    }

    pub fn cause_of_silence(&self) -> Option<&str> {
        (self.stage == LinkStage::AwaitingWelcome).then_some(NO_WELCOME)
    }

    pub fn unsent(&self) -> usize {
        self.outbox.unsent()
    }

    /// The bytes that have yet to reach the server, the kernel's included.
    pub fn backlog(&self) -> usize {
        self.unsent() + sys::undelivered_bytes(self.stream.as_fd())
    }

    pub fn has_queued(&self) -> bool {
        self.queued > 0
    }

    /// Whether the stream has left some of what it was offered.
    pub fn is_blocked(&self) -> bool {
        self.unsent() > 0 && !self.has_queued()
    }

    pub fn has_hung_up(&self) -> bool {
        self.is_open() && sys::has_hung_up(self.stream.as_fd())
    }

    /// True if it has just connected.
    pub fn advance_handshake(&mut self, now: Time) -> io::Result<bool> {
        match self.stage {
            LinkStage::Connecting if self.stream.finish_connecting()? => {
                (self.stage, self.fails_at) = match self.stream.is_tls() {
                    // A server that all its clients dial at once needs longer than a host that is down.
                    true => (LinkStage::AwaitingWelcome, now + MAX_STALL),
                    false => (LinkStage::Open, Time::NEVER),
                };
                Ok(true)
            }
            _ if now < self.fails_at => Ok(false),
            LinkStage::Connecting => Err(io::Error::other("connecting timed out")),
            _ => Err(io::Error::other(NO_WELCOME)),
        }
    }

    /// A frame about the connection itself: the welcome that opens it, or else the reason for closing it.
    pub fn receive_control(&mut self, answer: Result<Answer<'_>>) -> io::Result<()> {
        let Answer { status, body } = answer.map_err(io::Error::other)?;
        if status != 0 || !body.is_empty() || self.stage != LinkStage::AwaitingWelcome {
            return Err(bad_reply(format!(
                "the server sent an unknown control message, with status {status}"
            )));
        }
        (self.stage, self.fails_at) = (LinkStage::Open, Time::NEVER);
        Ok(())
    }

    /// Only while it is open. A small frame waits for `flush`, to share a system call; on a ring there is none.
    #[inline(always)]
    pub fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        if frame.len() > MAX_QUEUED_FRAME_BYTES || self.stream.shm().is_some_and(|shm| shm.sends_on_ring()) {
            return self.send_now(frame);
        }
        self.outbox.end().extend_from_slice(frame);
        self.queued += 1;
        if self.queued < MAX_QUEUED_FRAMES { Ok(()) } else { self.flush() }
    }

    fn send_now(&mut self, frame: &[u8]) -> io::Result<()> {
        self.flush()?;
        self.outbox.send(&self.stream, frame)
    }

    #[inline(always)]
    pub fn flush(&mut self) -> io::Result<()> {
        if self.unsent() > 0 {
            self.queued = 0;
            self.outbox.flush(&self.stream)?;
            self.outbox.release_above(KEPT_BUFFER_BYTES);
        }
        Ok(())
    }

    #[inline]
    pub fn start_reading(&mut self, until: Time) -> ReadTurn {
        let writes = self.stage == LinkStage::Connecting || self.unsent() > 0;
        let readiness = if writes { Readiness::ReadOrWrite } else { Readiness::Read };
        ReadTurn { inlet: self.inlet.take(), readiness, until: until.min(self.fails_at) }
    }

    /// False if the reading thread has the inlet of an earlier connection.
    pub fn is_being_read(&self) -> bool {
        self.inlet.is_none()
    }

    #[inline]
    pub fn finish_reading(&mut self, turn: ReadTurn) {
        self.inlet = turn.inlet;
        if let Some(inlet) = &mut self.inlet {
            inlet.inbox.release_above(KEPT_BUFFER_BYTES);
        }
    }
}

/// A wait for the connection's bytes, made without the client's mutex.
pub struct ReadTurn {
    /// Absent between connections.
    inlet: Option<Box<Inlet>>,
    readiness: Readiness,
    until: Time,
}

impl ReadTurn {
    pub fn without_link(until: Time) -> Self {
        Self { inlet: None, readiness: Readiness::Read, until }
    }

    /// Polls for a short while. `None` if no byte came, and the alarm did not ring either.
    #[inline(always)]
    pub fn poll(&mut self, spinner: &mut Spinner, alarm: &Alarm) -> Option<io::Result<usize>> {
        let Inlet { stream, inbox } = self.inlet.as_deref_mut()?;
        match stream.shm().filter(|shm| shm.receives_on_ring()) {
            Some(shm) => {
                let is_ready = || shm.is_ready(self.readiness) || alarm.has_rung();
                let found = (shm.peer_is_elsewhere()
                    && spinner.spin_eagerly(|| is_ready() || shm.outlook().is_queued)
                    && is_ready())
                    || spinner
                        .spin_with(|| shm.outlook(), FirstPoll::AfterYield, || is_ready().then_some(()))
                        .is_some();
                if found { Some(inbox.fill(stream)) } else { None }
            }
            None if self.readiness != Readiness::Read => None,
            None => spinner.spin(FirstPoll::AfterYield, || match inbox.fill(stream) {
                Ok(0) if !alarm.has_rung() => None,
                filled => Some(filled),
            }),
        }
    }

    /// Sleeps until there is something to do, and returns how many bytes came.
    #[inline(always)]
    pub fn wait(&mut self, interrupt: Option<(&Alarm, &Event)>) -> io::Result<usize> {
        let (alarm, event) = interrupt.unzip();
        let until = if alarm.is_none_or(Alarm::fall_asleep) { self.until } else { Time::ZERO };
        let Some(Inlet { stream, inbox }) = self.inlet.as_deref_mut() else {
            sys::wait_for_socket(None, event, until);
            return Ok(0);
        };
        stream.wait(self.readiness, event, until);
        inbox.fill(stream)
    }

    #[inline(always)]
    pub fn next_frame(&mut self) -> io::Result<Option<&[u8]>> {
        match self.inlet.as_deref_mut() {
            Some(Inlet { inbox, .. }) if !inbox.is_empty() => inbox.next_frame().map_err(bad_reply),
            _ => Ok(None),
        }
    }
}

#[cold]
fn bad_reply(cause: impl ToString) -> io::Error {
    io::Error::other(ErrorKind::BadReply.because(cause.to_string()))
}
