//! A client's way to its server: the connection of the moment, and the dials and timers that lead to the next.
//!
//! It carries frames, and knows nothing of calls. It reports what goes wrong, and its channel then closes it.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use super::calls::BULKY_BYTES;
use super::dialler::Dialler;
use super::reading::Reading;
use super::silence::{Remedy, Silence};
use crate::Result;
use crate::limits::MAX_STALL;
use crate::rpc::transport::address::host::Host;
use crate::rpc::transport::buffer::{Inbox, Outbox};
use crate::rpc::transport::stream::{Stream, Transport};
use crate::sys::{self, Readiness, Time, log_later};

/// After this a dial starts afresh, since the kernel's own retries grow far apart.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// Buffers up to this size are kept for the next call.
const KEPT_BUFFER_BYTES: usize = 2 << 20;
/// Frames that share a write. More would leave the server idle while they gather.
const MAX_QUEUED_FRAMES: usize = 32;
/// Copying a larger one costs more than a write of its own.
const MAX_QUEUED_FRAME_BYTES: usize = 4 << 10;
/// On a slow machine.
const TIME_TO_COPY_A_KIB: Duration = Duration::from_nanos(200);

const NO_WELCOME: &str = "no answer to the TLS handshake; the server may not speak TLS";

/// A connection goes through these in order, and from any of them back to the first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LinkStage {
    Closed,
    /// Until this time, as for the next.
    Connecting(Time),
    /// Under TLS no call is sent until the server has accepted our certificate, so a refused call did not run.
    AwaitingWelcome(Time),
    Open,
}

/// What the pending calls allow a link to do about a silence.
#[derive(Clone, Copy)]
pub struct Vigil {
    /// Nothing that may be slow has been sent, so no answer speaks against the address.
    pub may_move: bool,
    /// The server can be made to answer at once, and the calls can be sent again.
    pub may_ping: bool,
}

pub struct Link {
    pub dialler: Dialler,
    pub silence: Silence,
    /// The reading thread may be waiting for the wrong thing.
    pub disturbed: bool,
    pub polls: bool,
    shares_memory: bool,
    stage: LinkStage,
    stream: Option<Arc<Stream>>,
    /// The reading thread takes it away while it reads.
    inbox: Inbox,
    outbox: Outbox,
    /// Frames in the outbox that the stream has not been offered yet.
    queued: usize,
}

impl Link {
    pub fn new(host: Arc<Host>, transport: &Transport) -> Result<Self> {
        Ok(Self {
            dialler: Dialler::new(host, transport)?,
            silence: Silence::default(),
            disturbed: false,
            polls: transport.poll,
            shares_memory: transport.shm,
            stage: LinkStage::Closed,
            stream: None,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            queued: 0,
        })
    }

    pub fn is_closed(&self) -> bool {
        self.stage == LinkStage::Closed
    }

    pub fn is_open(&self) -> bool {
        self.stage == LinkStage::Open
    }

    pub fn has_hung_up(&self) -> bool {
        self.is_open() && self.stream.as_ref().is_some_and(|stream| sys::has_hung_up(stream.as_fd()))
    }

    pub fn unsent(&self) -> usize {
        self.outbox.unsent()
    }

    pub fn has_queued(&self) -> bool {
        self.queued > 0
    }

    /// The best guess at why a call has had no reply. A `brief` one fits the middle of a sentence:
    /// `connection refused`, with no error number.
    pub fn cause_of_silence(&self, now: Time, brief: bool) -> String {
        let cause = match self.dialler.redial.trouble() {
            Some(trouble) => trouble.cause.to_string(),
            None if matches!(self.stage, LinkStage::AwaitingWelcome(_)) => NO_WELCOME.into(),
            None => "no answer".into(),
        };
        let cause = match cause.split_once(" (os error") {
            Some((text, _)) if brief => text.to_lowercase(),
            _ => cause,
        };
        let host = self.dialler.host();
        match host.lookup_trouble(now) {
            Some(trouble) if host.address_count() == 0 => trouble,
            Some(trouble) => format!("{cause} at its last known address; {trouble}"),
            None => cause,
        }
    }

    /// Begins a connection, unless the host's name is still being looked up.
    pub fn dial(&mut self, now: Time) -> io::Result<()> {
        self.disturbed = true;
        if let Some(stream) = self.dialler.dial(now)? {
            (self.stream, self.stage) = (Some(Arc::new(stream)), LinkStage::Connecting(now + DIAL_TIMEOUT));
        }
        Ok(())
    }

    /// True if the connection has just opened.
    pub fn advance_handshake(&mut self, now: Time) -> io::Result<bool> {
        let Some(stream) = &self.stream else { return Ok(false) };
        match self.stage {
            LinkStage::Connecting(_) if stream.finish_connecting()? => {
                self.dialler.redial.connected(now);
                // A server that all its clients dial at once needs longer than a host that is down.
                self.stage = if stream.is_tls() {
                    LinkStage::AwaitingWelcome(now + MAX_STALL)
                } else {
                    LinkStage::Open
                };
                Ok(self.is_open())
            }
            LinkStage::Connecting(until) if now >= until => Err(io::Error::other("connecting timed out")),
            LinkStage::AwaitingWelcome(until) if now >= until => Err(io::Error::other(NO_WELCOME)),
            _ => Ok(false),
        }
    }

    /// Opens a connection that awaits its welcome. False if it does not.
    pub fn welcome(&mut self) -> bool {
        let is_awaited = matches!(self.stage, LinkStage::AwaitingWelcome(_));
        if is_awaited {
            self.stage = LinkStage::Open;
        }
        is_awaited
    }

    /// Sends the request, if this connection can have shared memory.
    pub fn ask_for_memory(&mut self, bytes: usize, request: &[u8]) {
        if self.shares_memory
            && let Some(shm) = self.stream.as_ref().and_then(|stream| stream.shm())
        {
            shm.expect(bytes);
            self.send_one_way(request);
        }
    }

    /// Only while it is open. A small frame waits for `flush`, so that it can share a write.
    #[inline(always)]
    pub fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        let shm = self.stream.as_ref().and_then(|stream| stream.shm());
        if frame.len() > MAX_QUEUED_FRAME_BYTES || shm.is_some_and(|shm| shm.sends_on_ring()) {
            return self.send_now(frame);
        }
        self.outbox.end().extend_from_slice(frame);
        self.queued += 1;
        if self.queued < MAX_QUEUED_FRAMES { Ok(()) } else { self.flush() }
    }

    fn send_now(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        if self.has_queued() {
            self.flush()?;
        }
        let stream = self.stream.as_ref().expect("the link is open");
        // A server on another core empties the ring about as fast as the outbox could take a copy.
        if bytes.len() > BULKY_BYTES && self.polls && self.unsent() == 0 {
            let until = Time::now() + TIME_TO_COPY_A_KIB * (bytes.len() >> 10) as u32;
            while !bytes.is_empty()
                && stream.shm().is_some_and(|shm| shm.peer_is_elsewhere() && !shm.outlook().is_crowded)
                && Time::now() < until
            {
                bytes = &bytes[stream.send(bytes)?..];
            }
        }
        self.outbox.send(stream, bytes)?;
        self.disturbed |= self.unsent() > 0;
        Ok(())
    }

    /// The next read or call finds a broken connection.
    #[inline(never)]
    pub fn send_one_way(&mut self, frame: &[u8]) {
        if self.is_open() {
            let _ = self.send(frame);
        }
    }

    #[inline(always)]
    pub fn flush(&mut self) -> io::Result<()> {
        let Some(stream) = &self.stream else { return Ok(()) };
        self.queued = 0;
        self.outbox.flush(stream)?;
        self.outbox.release_above(KEPT_BUFFER_BYTES);
        self.disturbed |= self.unsent() > 0;
        Ok(())
    }

    /// `expects_reply` starts the clock on a silence.
    #[inline]
    pub fn start_reading(
        &mut self,
        now: Time,
        mut until: Time,
        vigil: Vigil,
        expects_reply: bool,
    ) -> Reading {
        self.disturbed = false;
        match self.stage {
            LinkStage::Closed => {}
            LinkStage::Connecting(given_up) | LinkStage::AwaitingWelcome(given_up) => {
                until = until.min(given_up).min(self.dialler.review_at());
            }
            LinkStage::Open => {
                if vigil.may_move {
                    until = until.min(self.dialler.review_at());
                }
                if expects_reply {
                    let due = self.silence.expect(now);
                    if vigil.may_ping {
                        until = until.min(due);
                    }
                }
            }
        }
        let writes = matches!(self.stage, LinkStage::Connecting(_)) || self.unsent() > 0;
        let readiness = if writes { Readiness::ReadOrWrite } else { Readiness::Read };
        Reading { stream: self.stream.clone(), inbox: mem::take(&mut self.inbox), readiness, until }
    }

    /// False once the connection that it reads has been closed.
    pub fn is_read_by(&self, reading: &Reading) -> bool {
        matches!((&self.stream, &reading.stream), (Some(own), Some(read)) if Arc::ptr_eq(own, read))
    }

    #[inline]
    pub fn finish_reading(&mut self, reading: &mut Reading) {
        mem::swap(&mut self.inbox, &mut reading.inbox);
        self.inbox.release_above(KEPT_BUFFER_BYTES);
    }

    fn may_move(&self, vigil: Vigil) -> bool {
        if self.is_open() { vigil.may_move } else { !self.is_closed() }
    }

    /// For a read that found nothing.
    pub fn look_into_silence(&mut self, now: Time, vigil: Vigil) -> Option<Remedy> {
        if self.may_move(vigil)
            && self.dialler.has_better(now, !matches!(self.stage, LinkStage::Connecting(_)))
        {
            return Some(Remedy::Redial);
        }
        if vigil.may_ping { self.poll_silence(now) } else { None }
    }

    pub fn poll_silence(&mut self, now: Time) -> Option<Remedy> {
        let stream = self.stream.as_ref()?;
        self.silence.poll(now, || self.outbox.unsent() + sys::undelivered_bytes(stream.as_fd()))
    }

    pub fn close(&mut self, cause: &str) {
        if let Some(stream) = self.stream.take() {
            stream.shut_down();
        }
        (self.stage, self.disturbed) = (LinkStage::Closed, true);
        (self.inbox, self.outbox, self.queued) = (Inbox::default(), Outbox::default(), 0);
        self.silence.end();
        log_later!(Debug, "connection to {} ended: {cause}", self.dialler.host().endpoint());
    }
}
