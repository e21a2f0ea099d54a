//! A client's pending calls, and the connection that it keeps for them.
//!
//! It runs under the client's mutex, so it never blocks, not even on the log.

mod failures;
mod liveness;
mod replay;

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, mem};

use self::replay::Replay;
use super::calls::{BULKY_BYTES, Calls, Tag, Ticket};
use super::dialled::{Dialled, Reading, Stage};
use super::dialler::Dialler;
use super::redial::{Redial, Trouble};
use super::silence::Silence;
use crate::limits::{MAX_OUTBOX_BYTES, NARROW_RINGS_BYTES, WIDE_RINGS_BYTES};
use crate::rpc::protocol::marshal::Encode;
use crate::rpc::protocol::wire::{self, Answer, Nonce, ReplyHeader};
use crate::rpc::transport::address::Endpoint;
use crate::rpc::transport::address::host::Host;
use crate::rpc::transport::lossy::Lossy;
use crate::rpc::transport::spin::Spinner;
use crate::rpc::transport::stream::Transport;
use crate::sys::{self, Origin, Time, log_later};
use crate::{Error, ErrorKind, Result};

/// A reserved procedure. No server has it, and an extended one says so at once.
pub const PING: u32 = 0xffff_ff03;

const SILENT: &str = "the connection went silent";

/// Who looks after a connection that fails or goes silent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    /// The channel does.
    Plain,
    /// Likewise, but its call fails once every address has: a search paces its own tries.
    Probe,
    /// A lock session, whose renewals show a silence.
    Session,
}

pub struct Channel {
    calls: Calls,
    duty: Duty,
    dialler: Dialler,
    dialled: Option<Dialled>,
    redial: Redial,
    silence: Silence,
    /// The last reply on this connection came from the server that the client is bound to.
    confirmed: bool,
    spinner: Spinner,
    /// How much shared memory to ask for.
    shared_bytes: Option<usize>,
    /// Another thread is about to call `send_deferred`.
    defers: bool,
    /// Calls that ended without a reply, for the shared connection to deliver.
    failed: VecDeque<(Tag, Error)>,
    /// The reading thread may be waiting for the wrong thing.
    disturbed: bool,
    /// The system's number for the cause of the last break, if it has one.
    os_error: Option<i32>,
    /// From one address of a name, while the others are tried.
    first_refusal: Option<Error>,
    retransmit: bool,
    reachable: bool,
    lossy: Lossy,
    replay: Replay,
    origin: Origin,
}

impl Channel {
    pub fn new(host: Arc<Host>, transport: &Transport, nonce: Nonce, duty: Duty) -> Result<Self> {
        Ok(Self {
            calls: Calls::new(nonce),
            duty,
            dialler: Dialler::new(host, transport)?,
            dialled: None,
            redial: Redial::default(),
            silence: Silence::default(),
            confirmed: false,
            spinner: Spinner::new(transport.poll),
            shared_bytes: transport.shm.then_some(if duty == Duty::Plain {
                WIDE_RINGS_BYTES
            } else {
                NARROW_RINGS_BYTES
            }),
            defers: false,
            failed: VecDeque::new(),
            disturbed: false,
            os_error: None,
            first_refusal: None,
            retransmit: nonce != 0,
            reachable: true,
            lossy: Lossy::new(transport.loss_percent),
            replay: Replay::default(),
            origin: Origin::here(),
        })
    }

    pub fn calls(&self) -> &Calls {
        &self.calls
    }

    pub fn endpoint(&self) -> &Endpoint {
        self.dialler.host().endpoint()
    }

    pub fn trouble(&self) -> Option<&Trouble> {
        self.redial.trouble()
    }

    /// Takes bind's result.
    pub fn bound(&mut self, answer: Answer<'_>) -> Result<()> {
        self.calls.bound(answer)?;
        if let (Some(dialled), Some(bytes)) = (&self.dialled, self.shared_bytes)
            && let Some(frame) = dialled.ask_for_memory(&self.calls, bytes)
        {
            self.send_one_way(&frame);
        }
        Ok(())
    }

    /// Forgets the server, so that the client can bind again as a stranger with this nonce.
    pub fn unbind(&mut self, nonce: Nonce, error: &Error) {
        self.fail_all(error);
        // A late reply must not be taken for that of a new call with the same xid.
        self.disconnect(error);
        (self.calls, self.replay) = (Calls::new(nonce), Replay::default());
    }

    /// Whether a call that began now would go to the bound server, as far as can be known.
    pub fn is_confirmed(&self) -> bool {
        self.confirmed && self.dialled.as_ref().is_some_and(|dialled| !dialled.has_hung_up())
    }

    pub fn set_duty(&mut self, duty: Duty) {
        self.duty = duty;
    }

    /// For a probe that did not find its server: the next one begins with the host's next address.
    pub fn pass_over_address(&mut self) {
        self.dialler.move_on(Time::now());
    }

    /// Starts a call.
    pub fn begin(&mut self, tag: Tag, procedure: u32, arguments: &(impl Encode + ?Sized)) -> Result<Ticket> {
        // A call that cannot be sent again must not be spent on finding that an idle connection died.
        if !self.retransmit && self.calls.is_idle() && self.dialled.as_ref().is_some_and(Dialled::has_ended) {
            self.disconnect("the connection was closed");
        }
        let ticket = self.calls.begin(tag, procedure, arguments)?;
        if let Some(frame) = self.replay.take_due() {
            self.send_one_way(&frame);
        }
        match &mut self.dialled {
            Some(dialled) if dialled.stage() == Stage::InUse => {
                if self.lossy.strikes() {
                    self.disconnect("cut by RPC_LOSSY");
                } else if self.defers && dialled.defer(self.calls.frame(ticket)) {
                    self.calls.send(ticket);
                } else if let Err(cause) = dialled.send(self.calls.send(ticket)) {
                    self.stream_failed(cause);
                } else {
                    self.disturbed |= dialled.unsent() > 0;
                }
            }
            _ => self.disturbed = true,
        }
        if self.disturbed {
            self.advance();
        }
        Ok(ticket)
    }

    /// Gives up on a call.
    pub fn abandon(&mut self, ticket: Ticket) {
        let was_sent = self.calls.was_sent(ticket);
        self.calls.finish(ticket);
        if self.dialled.as_ref().is_some_and(|dialled| dialled.unsent() > MAX_OUTBOX_BYTES) {
            self.disconnect("the server is not reading");
        } else if was_sent {
            self.forget(ticket);
            self.look_into_timeout();
        }
    }

    /// Ends every pending call with an error.
    pub fn fail_all(&mut self, error: &Error) {
        for ticket in self.calls.pending() {
            self.failed.push_back((self.calls.finish(ticket), error.clone()));
            self.forget(ticket);
        }
    }

    /// For a server that has answered this probe: drops the connection, and dials with no backoff
    /// where the probe did, which may be another of the server's names.
    pub fn redial_as(&mut self, mut probe: Self) {
        self.disconnect(SILENT);
        mem::swap(&mut self.dialler, &mut probe.dialler);
        self.redial.skip_backoff();
    }

    /// For a server that is of no more use: frees the descriptor, and never dials again.
    pub fn retire(&mut self) {
        self.reachable = false;
        if self.dialled.is_some() {
            self.disconnect("its descriptor is needed");
        }
    }

    pub fn set_reachable(&mut self, reachable: bool) {
        self.reachable = reachable;
        self.disturbed = true;
        if !reachable {
            self.disconnect("the client is set unreachable");
        }
    }

    /// Dials and sends as far as is possible without blocking.
    pub(super) fn advance(&mut self) {
        while self.dialled.is_none() && self.dial_time() <= Time::now() {
            self.disturbed = true;
            match self.dialler.dial(Time::now()) {
                Ok(None) => break,
                Ok(Some(stream)) => {
                    self.dialled = Some(Dialled::new(stream, self.spinner.is_enabled()));
                    self.flush();
                }
                // Waiting for a server that starts late would not cure these.
                Err(cause) if cause.raw_os_error() == Some(libc::EACCES) && !self.calls.is_bound() => {
                    self.refused(&ErrorKind::Denied.because(format!("cannot connect: {cause}")));
                }
                Err(cause) if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::EACCES)) => {
                    self.refused(&Error::system("connect", cause));
                }
                Err(cause) => self.stream_failed(cause),
            }
        }
        self.flush();
    }

    /// Whether calls stay unsent until some thread waits on the connection.
    pub fn needs_reader(&self) -> bool {
        match &self.dialled {
            Some(dialled) => {
                dialled.stage() != Stage::InUse || (dialled.unsent() > 0 && !dialled.has_deferred())
            }
            None => self.dial_time() != Time::NEVER,
        }
    }

    pub(super) fn polls(&self) -> bool {
        self.spinner.is_enabled()
    }

    pub(super) fn defer_sends(&mut self, defers: bool) {
        self.defers = defers;
    }

    pub(super) fn send_deferred(&mut self) {
        if self.dialled.as_ref().is_some_and(Dialled::has_deferred) {
            self.flush();
            self.disturbed |= self.dialled.as_ref().is_some_and(|dialled| dialled.unsent() > 0);
        }
    }

    /// When to dial, if there is no connection.
    pub(super) fn dial_time(&self) -> Time {
        let is_needed = self.reachable && !self.calls.is_idle();
        if is_needed { self.redial.at().max(self.dialler.ready_at()) } else { Time::NEVER }
    }

    /// `None` while there is no connection.
    pub(super) fn start_reading(&mut self) -> Option<Reading> {
        self.disturbed = false;
        let until = self.next_look();
        Some(self.dialled.as_mut()?.start_reading(self.spinner, until))
    }

    /// False once the connection that it reads has been dropped.
    pub(super) fn is_read_by(&self, reading: &Reading) -> bool {
        self.dialled.as_ref().is_some_and(|dialled| dialled.is_read_by(reading))
    }

    pub(super) fn finish_reading(&mut self, reading: Reading) {
        self.spinner = reading.spinner();
        let heard = reading.has_heard();
        if let Some(dialled) = &mut self.dialled {
            dialled.finish_reading(reading);
        }
        if heard {
            self.silence.end();
        } else {
            self.look_into_silence();
        }
    }

    /// Whether the reading thread must look again at what it waits for.
    pub(super) fn take_disturbed(&mut self) -> bool {
        mem::take(&mut self.disturbed)
    }

    pub(super) fn disturb(&mut self) {
        self.disturbed = true;
    }

    pub(super) fn next_failure(&mut self) -> Option<(Tag, Error)> {
        self.failed.pop_front()
    }

    /// Matches a frame with its call.
    pub(super) fn receive<'a>(&mut self, frame: &'a [u8]) -> Option<(Tag, Result<Answer<'a>>)> {
        let (header, body) = wire::split_frame::<ReplyHeader>(frame);
        let answer = self.calls.read_answer(header.status, body);
        if header.xid == 0 {
            self.receive_control(answer);
            return None;
        }
        self.redial.reset();
        self.dialler.answered();
        self.first_refusal = None;
        self.confirmed = !answer.as_ref().is_err_and(disowns);
        let ticket = self.calls.find(&header)?;
        self.silence.reset();
        // Classic servers are spared: in editions whose client never replays, some would run the call again.
        if self.lossy.is_on() && self.retransmit && self.calls.is_extended() {
            self.replay.answered(self.calls.frame(ticket));
        }
        let tag = self.calls.finish(ticket);
        if body.len() > BULKY_BYTES {
            self.forget(ticket);
        }
        Some((tag, answer))
    }

    /// A frame about the connection itself.
    fn receive_control(&mut self, answer: Result<Answer<'_>>) {
        match (answer, &mut self.dialled) {
            (Ok(Answer { status: 0, body: [] }), Some(dialled))
                if dialled.stage() == Stage::AwaitingWelcome =>
            {
                dialled.welcomed();
                self.flush();
            }
            (Ok(Answer { status, .. }), _) => {
                let cause = format!("the server sent an unknown control message, with status {status}");
                self.refused(&ErrorKind::BadReply.because(cause));
            }
            (Err(refusal), _) => self.refused(&refusal),
        }
    }

    fn stage(&self) -> Option<Stage> {
        self.dialled.as_ref().map(Dialled::stage)
    }

    fn fail_where(&mut self, condition: impl Fn(&Calls, Ticket) -> bool, error: &Error) {
        for ticket in self.calls.pending() {
            if condition(&self.calls, ticket) {
                self.failed.push_back((self.calls.finish(ticket), error.clone()));
            }
        }
    }

    fn flush(&mut self) {
        if let Err(cause) = self.try_flush() {
            self.stream_failed(cause);
        }
    }

    fn try_flush(&mut self) -> io::Result<()> {
        let Some(dialled) = &mut self.dialled else { return Ok(()) };
        match dialled.stage() {
            Stage::InUse => dialled.flush()?,
            Stage::HelloUnsent | Stage::AwaitingWelcome => {
                if dialled.advance_handshake()? {
                    self.redial.connected(Time::now());
                }
            }
            Stage::Unused if self.calls.is_idle() => self.disconnect("no call needs it"),
            // One throw for the whole batch: with one each, a long batch would never get through.
            Stage::Unused if self.lossy.strikes() => self.disconnect("cut by RPC_LOSSY"),
            Stage::Unused => {
                let pending = self.calls.pending();
                let request = self.shared_bytes.and_then(|bytes| dialled.ask_for_memory(&self.calls, bytes));
                let mut frames = request.unwrap_or_default();
                for &ticket in &pending {
                    frames.extend_from_slice(self.calls.frame(ticket));
                }
                if dialled.send_first(&frames)? {
                    for ticket in pending {
                        self.calls.send(ticket);
                    }
                    self.redial.connected(Time::now());
                }
            }
        }
        Ok(())
    }

    /// Drops the connection. Pending calls go out again on the next one.
    fn disconnect(&mut self, cause: impl ToString) {
        if let Some(dialled) = self.dialled.take() {
            dialled.shut_down();
        }
        self.silence.end();
        (self.disturbed, self.os_error, self.confirmed) = (true, None, false);
        let cause = cause.to_string();
        log_later!(Debug, "connection to {} ended: {cause}", self.endpoint());
        if !self.retransmit {
            let lost = ErrorKind::Timeout
                .because(format!("{}: {cause}; the call may have run, once", self.endpoint()));
            self.fail_where(Calls::was_sent, &lost);
        }
        if self.calls.is_idle() {
            self.redial.reset();
        } else {
            self.redial.broke(Time::now(), cause, sys::random_u64() as u8);
        }
    }

    fn forget(&mut self, ticket: Ticket) {
        if let Some(frame) = self.calls.forget_frame(ticket) {
            self.send_one_way(&frame);
        }
    }

    /// Losing such a frame does no harm, and the next read or call finds a broken connection.
    fn send_one_way(&mut self, frame: &[u8]) {
        if let Some(dialled) = &mut self.dialled
            && dialled.stage() == Stage::InUse
        {
            let _ = dialled.send(frame);
            self.disturbed |= dialled.unsent() > 0;
        }
    }
}

/// Whether the server that sent this error may not know the client.
pub fn disowns(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::ServerRestarted | ErrorKind::Forgotten)
}

impl Drop for Channel {
    fn drop(&mut self) {
        // In a forked child the connection, and the server's record, are still the parent's.
        if !self.origin.is_here() {
            return;
        }
        if let Some(frame) = self.calls.goodbye_frame() {
            self.send_one_way(&frame);
        }
        if let Some(dialled) = &self.dialled {
            dialled.shut_down();
        }
    }
}
