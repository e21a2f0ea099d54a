//! A client's pending calls, and the connection that it keeps for them.
//!
//! It dials while any call is pending, and sends them all, oldest first, on each new connection. Every call
//! ends once: through `receive`, through `next_failure`, or by `abandon`. It runs under the client's mutex,
//! so it never blocks, not even on the log.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::calls::{BULKY_BYTES, Calls, Pending, Ticket};
use super::link::Link;
use super::reading::Reading;
use super::rebinding::{Finding, Rebinding};
use super::redial::Trouble;
use super::replay::Replay;
use super::silence::Remedy;
use crate::limits::{MAX_OUTBOX_BYTES, NARROW_RINGS_BYTES, WIDE_RINGS_BYTES};
use crate::rpc::protocol::marshal::Encode;
use crate::rpc::protocol::wire::{self, Answer, Nonce, ReplyHeader, Xid};
use crate::rpc::transport::address::Endpoint;
use crate::rpc::transport::address::host::Host;
use crate::rpc::transport::lossy::Lossy;
use crate::rpc::transport::stream::{Transport, refusal_in};
use crate::sys::{Origin, Time};
use crate::{Error, ErrorKind, Result};

/// How long a client with no call pending goes on dialling, to tell the server of one that it cancelled.
const CANCEL_PATIENCE: Duration = Duration::from_secs(10);

const SILENT: &str = "the connection went silent";

/// Who looks after a connection that fails or goes silent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    /// The channel does.
    Plain,
    /// Likewise, and it binds again to a server that has restarted.
    Rebinding,
    /// The channel does, but its call fails once every address has: a search paces its own tries.
    Probe,
    /// A lock session, whose renewals show a silence.
    Session,
}

pub struct Channel<P> {
    /// The channel's own calls have no purpose.
    calls: Calls<Option<P>>,
    duty: Duty,
    pub(super) link: Link,
    now: Time,
    /// A bind has succeeded, if perhaps to a server that has gone since.
    has_bound: bool,
    rebinding: Rebinding,
    /// Calls that ended without a reply.
    failed: VecDeque<(Ticket, P, Error)>,
    /// Until then the server is owed a connection, to hear of a cancel.
    owes_cancel_until: Time,
    reachable: bool,
    lossy: Lossy,
    replay: Replay,
    origin: Origin,
}

impl<P> Channel<P> {
    pub fn new(host: Arc<Host>, transport: &Transport, nonce: Nonce, duty: Duty) -> Result<Self> {
        Ok(Self {
            calls: Calls::new(nonce),
            duty,
            link: Link::new(host, transport)?,
            now: Time::now(),
            has_bound: false,
            rebinding: Rebinding::default(),
            failed: VecDeque::new(),
            owes_cancel_until: Time::ZERO,
            reachable: true,
            lossy: Lossy::new(transport.loss_percent),
            replay: Replay::default(),
            origin: Origin::here(),
        })
    }

    /// For a probe that has found its server.
    pub fn adopt(&mut self) {
        self.duty = Duty::Session;
        // A session's calls have none, so its waits need no timer.
        self.calls.forget_deadlines_of_ended_calls();
    }

    pub fn calls(&self) -> &Calls<Option<P>> {
        &self.calls
    }

    pub fn endpoint(&self) -> &Endpoint {
        self.link.dialler.host().endpoint()
    }

    /// The time at which this thread took the client's mutex, or last came back from a wait.
    pub fn now(&self) -> Time {
        self.now
    }

    pub(super) fn read_clock(&mut self) {
        self.now = Time::now();
    }

    pub(super) fn has_bound(&self) -> bool {
        self.has_bound
    }

    pub fn trouble(&self) -> Option<&Trouble> {
        self.link.dialler.redial.trouble()
    }

    /// The best guess at why a call has had no reply.
    pub fn cause_of_silence(&self) -> String {
        self.link.cause_of_silence(self.now, false)
    }

    /// The same for the middle of a sentence.
    pub fn brief_cause_of_silence(&self) -> String {
        self.link.cause_of_silence(self.now, true)
    }

    /// Whether calls stay unsent until some thread waits on the connection.
    pub fn needs_reader(&self) -> bool {
        if self.link.is_open() {
            return self.link.unsent() > 0 && !self.link.has_queued();
        }
        !self.link.is_closed() || self.dial_time() != Time::NEVER
    }

    /// Starts a call. Its frame may wait for `flush`, to share a write.
    pub fn begin(
        &mut self,
        purpose: P,
        procedure: u32,
        arguments: &(impl Encode + ?Sized),
        deadline: Time,
    ) -> Result<Ticket> {
        // A call that can go to only one server, or on only one connection, is not spent on finding it gone.
        let is_at_risk = self.rebinding.is_on() || (!self.calls.may_resend() && self.calls.is_idle());
        if is_at_risk && self.link.has_hung_up() {
            self.rebinding.doubt_server();
            // Otherwise replies may lie unread.
            if self.calls.is_idle() {
                self.disconnect("the connection was closed");
            }
        }
        self.link.disturbed |= deadline < self.calls.next_deadline();
        let ticket = self.calls.begin(self.now, Some(purpose), procedure, arguments, deadline)?;
        if self.link.is_open() && self.lossy.strikes() {
            self.disconnect("cut by RPC_LOSSY");
        }
        if !self.link.is_open() || self.rebinding.holds_calls() {
            self.link.disturbed = true;
            self.connect();
            return Ok(ticket);
        }
        if self.lossy.is_on()
            && let Some(frame) = self.replay.take_due()
        {
            self.link.send_one_way(&frame);
        }
        self.send(ticket);
        Ok(ticket)
    }

    /// Ends a pending call with no result, and tells the server that nobody waits for it.
    pub fn abandon(&mut self, ticket: Ticket) -> Option<P> {
        let &Pending { was_sent, deadline, .. } = self.calls.get(ticket)?;
        self.rebinding.call_given_up(ticket);
        let purpose = self.calls.give_up(ticket);
        if self.link.unsent() > self.calls.pending_bytes() + MAX_OUTBOX_BYTES {
            self.disconnect("the server is not reading");
        }
        if was_sent && self.link.is_open() {
            self.forget(ticket);
        } else if was_sent && self.calls.is_extended() && !self.is_for_locks() {
            // After the deadline the server drops the call by itself.
            self.owes_cancel_until = self.owes_cancel_until.max(deadline.min(self.now + CANCEL_PATIENCE));
        }
        purpose
    }

    /// Ends a call with an error, unless it has ended already.
    pub fn fail(&mut self, ticket: Ticket, error: Error) {
        if let Some(purpose) = self.abandon(ticket) {
            self.failed.push_back((ticket, purpose, error));
        }
    }

    /// False if the call has ended already.
    pub fn cancel(&mut self, ticket: Ticket) -> bool {
        let Some(call) = self.calls.get(ticket) else { return false };
        let fate = if call.was_sent { "may have run, once" } else { "did not run" };
        self.fail(ticket, ErrorKind::Cancelled.because(format!("the call was cancelled; it {fate}")));
        true
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.fail_where(&|_| true, error);
    }

    fn fail_where(&mut self, condition: &dyn Fn(&Pending<Option<P>>) -> bool, error: &Error) {
        for ticket in self.calls.tickets(condition) {
            self.fail(ticket, error.clone());
        }
    }

    /// For a server that has answered this probe: drops the connection, and dials where the probe did.
    pub fn redial_as(&mut self, mut probe: Self) {
        self.disconnect(SILENT);
        self.link.dialler.follow(&mut probe.link.dialler);
    }

    /// While it is not, the channel has no descriptor.
    pub fn set_reachable(&mut self, reachable: bool) {
        (self.reachable, self.link.disturbed) = (reachable, true);
        if !reachable {
            self.disconnect("the client is set unreachable");
        }
    }

    // Sending.

    /// Dials and sends as far as is possible without blocking.
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        if !self.link.is_open() || self.rebinding.holds_calls() {
            self.connect();
        }
        if self.link.unsent() > 0
            && let Err(cause) = self.link.flush()
        {
            self.stream_failed(cause);
        }
    }

    /// Writes the frames that are queued.
    #[inline(always)]
    pub(super) fn flush(&mut self) {
        if self.link.has_queued()
            && let Err(cause) = self.link.flush()
        {
            self.stream_failed(cause);
        }
    }

    #[inline(always)]
    fn send(&mut self, ticket: Ticket) {
        if self.link.is_open()
            && let Err(cause) = self.link.send(self.calls.send(self.now, ticket))
        {
            self.stream_failed(cause);
        }
    }

    fn send_where(&mut self, condition: &dyn Fn(&Pending<Option<P>>) -> bool) {
        for ticket in self.calls.tickets(condition) {
            self.send(ticket);
        }
    }

    #[cold]
    fn forget(&mut self, ticket: Ticket) {
        if let Some(frame) = self.calls.forget_frame(ticket) {
            self.link.send_one_way(&frame);
        }
    }

    // Connecting.

    fn is_for_locks(&self) -> bool {
        matches!(self.duty, Duty::Probe | Duty::Session)
    }

    fn needs_connection(&self) -> bool {
        !self.calls.is_idle() || self.now < self.owes_cancel_until
    }

    /// When to dial, if there is no connection.
    fn dial_time(&self) -> Time {
        if self.reachable && self.needs_connection() { self.link.dialler.ready_at() } else { Time::NEVER }
    }

    #[cold]
    fn connect(&mut self) {
        self.advance_handshake();
        while self.link.is_closed() && self.dial_time() <= self.now {
            let dialled = self.link.dial(self.now);
            // Reading the TLS files may have taken a while.
            self.read_clock();
            match dialled {
                Ok(()) if self.link.is_closed() => break,
                Ok(()) => self.advance_handshake(),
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
        if self.link.is_open() {
            match self.rebinding.begin_check(self.now, &mut self.calls) {
                Ok(Some(check)) => self.send_where(&|call| call.ticket == check),
                Ok(None) => {}
                Err(error) => self.fail_where(&|call| !call.was_sent, &error),
            }
        }
    }

    fn advance_handshake(&mut self) {
        match self.link.advance_handshake(self.now) {
            Ok(true) => self.opened(),
            Ok(false) => {}
            Err(cause) => self.stream_failed(cause),
        }
    }

    fn opened(&mut self) {
        if !self.needs_connection() {
            return self.disconnect("no call needs it");
        }
        // One throw for the whole batch: with one each, a long batch would never get through.
        if self.lossy.strikes() {
            return self.disconnect("cut by RPC_LOSSY");
        }
        self.ask_for_memory();
        // The last connection may have lost these.
        for ticket in self.calls.given_up() {
            self.forget(ticket);
        }
        self.owes_cancel_until = Time::ZERO;
        let holds_calls = self.rebinding.holds_calls();
        self.send_where(&|call| call.was_sent || !holds_calls);
    }

    fn ask_for_memory(&mut self) {
        let bytes = if self.is_for_locks() { NARROW_RINGS_BYTES } else { WIDE_RINGS_BYTES };
        if let Some(request) = self.calls.share_memory_frame(bytes as u32) {
            self.link.ask_for_memory(bytes, &request);
        }
    }

    #[cold]
    fn server_checked(&mut self, answer: Result<Answer<'_>>) {
        match self.rebinding.end_check(answer, self.calls.is_bound()) {
            Finding::Known => self.send_where(&|call| !call.was_sent),
            Finding::Failed(error) => self.fail_where(&|call| !call.was_sent, &error),
            Finding::Disowned(error) => {
                self.fail_where(&|call| call.was_sent, &error);
                self.disconnect(&error);
                self.calls.unbind();
                self.replay = Replay::default();
            }
        }
    }

    // Reading: `start_reading`, a wait without the mutex, `next_frame` and `receive` for each, `finish_reading`.

    #[inline(always)]
    pub(super) fn start_reading(&mut self, until: Time) -> Reading {
        let mut until = until.min(self.calls.next_deadline());
        if self.link.is_closed() {
            until = until.min(self.dial_time());
        }
        let expects_reply = self.duty != Duty::Session && !self.calls.is_idle();
        self.link.start_reading(self.now, until, self.calls.vigil(), expects_reply)
    }

    /// A connection that has been dropped meanwhile has no more.
    #[inline(always)]
    pub(super) fn next_frame<'a>(&mut self, reading: &'a mut Reading) -> Option<&'a [u8]> {
        if reading.inbox.is_empty() || !self.link.is_read_by(reading) {
            return None;
        }
        match reading.inbox.next_frame() {
            Ok(frame) => frame,
            Err(cause) => {
                self.refused(&ErrorKind::BadReply.because(cause.to_string()));
                None
            }
        }
    }

    /// Ends the call that a frame answers.
    #[inline(always)]
    pub(super) fn receive<'a>(&mut self, frame: &'a [u8]) -> Option<(Ticket, P, Result<Answer<'a>>)> {
        let (header, body) = wire::split_frame::<ReplyHeader>(frame);
        let mut answer = self.calls.read_answer(header.status, body);
        if header.xid == Xid::NONE {
            self.receive_control(answer);
            return None;
        }
        self.link.dialler.answered();
        let ticket = self.calls.find(&header)?;
        self.link.silence.reset();
        // Classic servers are spared: in editions whose client never replays, some would run the call again.
        // A denied request left no record, so a copy might run.
        if self.lossy.is_on() && self.calls.is_extended() && header.status != ErrorKind::Denied.code() {
            self.replay.answered(self.calls.frame(ticket));
        }
        // A lock server refuses requests in this way too, but saves those refusals.
        if header.status == ErrorKind::Denied.code() && !self.is_for_locks() {
            answer = answer.map_err(|refusal| self.calls.denied(ticket, refusal));
        }
        let purpose = self.calls.finish(ticket);
        if body.len() > BULKY_BYTES {
            self.forget(ticket);
        }
        match answer {
            // Until a bind has succeeded, no other call is sent.
            Ok(bind) if !self.calls.is_bound() => answer = self.bound(bind).map(|()| bind),
            Err(ref error) => self.rebinding.call_failed(error),
            _ => {}
        }
        let Some(purpose) = purpose else {
            self.server_checked(answer);
            return None;
        };
        Some((ticket, purpose, answer))
    }

    #[cold]
    fn bound(&mut self, answer: Answer<'_>) -> Result<()> {
        self.calls.bound(answer)?;
        self.has_bound = true;
        if self.duty == Duty::Rebinding {
            self.rebinding.turn_on();
        }
        self.ask_for_memory();
        Ok(())
    }

    /// A frame about the connection itself.
    #[cold]
    fn receive_control(&mut self, answer: Result<Answer<'_>>) {
        match answer {
            Ok(Answer { status: 0, body: [] }) if self.link.welcome() => self.opened(),
            Ok(Answer { status, .. }) => {
                let cause = format!("the server sent an unknown control message, with status {status}");
                self.refused(&ErrorKind::BadReply.because(cause));
            }
            Err(refusal) => self.refused(&refusal),
        }
    }

    /// Timers run only here, just after a read, since an answer may have lain unread for long.
    #[inline(always)]
    pub(super) fn finish_reading(&mut self, reading: &mut Reading, filled: io::Result<usize>) {
        if self.link.is_read_by(reading) {
            self.link.finish_reading(reading);
            match filled {
                Ok(0) => self.look_into_silence(),
                Ok(_) => self.link.silence.end(),
                Err(cause) => self.stream_failed(cause),
            }
        }
        if self.calls.next_deadline() <= self.now {
            self.end_overdue_calls();
        }
    }

    pub(super) fn next_failure(&mut self) -> Option<(Ticket, P, Error)> {
        self.failed.pop_front()
    }

    pub(super) fn has_failures(&self) -> bool {
        !self.failed.is_empty()
    }

    // Silence.

    #[cold]
    fn end_overdue_calls(&mut self) {
        let mut any_was_sent = false;
        for ticket in self.calls.overdue(self.now) {
            let Some(call) = self.calls.get(ticket) else { continue };
            let error = call.timed_out(self.now, self.endpoint(), &self.cause_of_silence());
            any_was_sent |= call.was_sent;
            self.fail(ticket, error);
        }
        // A classic server has no ping, so only a call that timed out speaks against its connection.
        let loses_no_call = self.calls.may_resend() || self.calls.iter().all(|call| !call.was_sent);
        if any_was_sent
            && !self.calls.vigil().may_ping
            && loses_no_call
            && self.link.poll_silence(self.now).is_some()
        {
            self.leave_silent_address();
        }
    }

    #[inline(never)]
    fn look_into_silence(&mut self) {
        match self.link.look_into_silence(self.now, self.calls.vigil()) {
            // Bind is its own ping.
            Some(Remedy::Ping) if self.calls.is_bound() => match self.calls.ping_frame(self.now) {
                Some(frame) => self.link.send_one_way(&frame),
                // Every lane is taken, so nothing can be learnt.
                None => self.link.silence.end(),
            },
            Some(Remedy::Ping) | None => {}
            Some(Remedy::Redial) => self.leave_silent_address(),
        }
    }

    fn leave_silent_address(&mut self) {
        self.link.dialler.move_on(self.now);
        self.disconnect(SILENT);
    }

    // Breaks.

    /// There will be no such connection. A client that has yet to bind gives up. A bound one
    /// keeps trying to learn the results of calls that may have run.
    #[cold]
    fn refused(&mut self, refusal: &Error) {
        let error = refusal.kind().because(format!("{}: {refusal}", self.endpoint()));
        self.link.dialler.broke(self.now);
        if !self.calls.is_bound() {
            // Another address may have the server that is meant.
            if refusal.kind() == ErrorKind::Denied && self.link.dialler.has_others() {
                self.link.dialler.first_refusal.get_or_insert(error);
                return self.disconnect(refusal);
            }
            self.link.dialler.first_refusal = None;
            self.fail_all(&error);
        }
        self.disconnect(refusal);
        // After the break, so that a caller that tries again at once meets the backoff.
        if refusal.kind() == ErrorKind::Denied {
            self.fail_where(&|call| !call.was_sent, &error);
        }
    }

    #[cold]
    fn stream_failed(&mut self, cause: io::Error) {
        if let Some(refusal) = refusal_in(&cause) {
            return self.refused(refusal);
        }
        self.link.dialler.broke(self.now);
        self.disconnect(&cause);
        if !self.link.dialler.has_failed_everywhere() {
            return;
        }
        // A refusal says more than a closed port does.
        if let Some(refusal) = self.link.dialler.first_refusal.take() {
            self.fail_all(&refusal);
        }
        if self.duty == Duty::Probe {
            let cut = ErrorKind::Timeout.because(format!("no reply from {} ({cause})", self.endpoint()));
            self.fail_where(&|call| call.was_sent, &cut);
            self.fail_all(&ErrorKind::Unreachable.into());
        }
    }

    /// Drops the connection. Pending calls go out again on the next one.
    #[cold]
    fn disconnect(&mut self, cause: impl ToString) {
        let cause = cause.to_string();
        self.link.close(&cause);
        self.rebinding.doubt_server();
        if !self.calls.may_resend() {
            let lost = format!("{}: {cause}; the call may have run, once", self.endpoint());
            self.fail_where(&|call| call.was_sent, &ErrorKind::Timeout.because(lost));
        }
        if self.needs_connection() {
            self.link.dialler.redial.broke(self.now, ErrorKind::Unreachable.because(cause));
        } else {
            self.link.dialler.redial.reset();
        }
    }
}

impl<P> Drop for Channel<P> {
    fn drop(&mut self) {
        // In a forked child the connection, and the server's record, are still the parent's.
        if !self.origin.is_here() {
            return;
        }
        if self.duty == Duty::Probe {
            self.link.dialler.move_on(Time::now());
        }
        if let Some(frame) = self.calls.goodbye_frame() {
            self.link.send_one_way(&frame);
        }
        let _ = self.link.flush();
        self.link.close("the client is closing");
    }
}
