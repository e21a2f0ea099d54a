//! A client's pending calls, and the connection that it keeps for them.
//!
//! It dials while any call is pending, and sends them all, oldest first, on each new connection. Every call
//! ends once: through `receive` or through `next_failure`. It runs under the client's mutex, so it
//! never blocks, not even on the log.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::calls::{BULKY_BYTES, Calls, PendingCall, Ticket};
use super::dialler::Dialler;
use super::link::{Link, ReadTurn};
use super::rebinding::{Rebinding, disowns};
use super::redial::Trouble;
use super::silence::Remedy;
use crate::limits::{MAX_OUTBOX_BYTES, NARROW_RINGS_BYTES, WIDE_RINGS_BYTES};
use crate::rpc::protocol::marshal::Encode;
use crate::rpc::protocol::wire::{self, Answer, Nonce, ReplyHeader, Xid};
use crate::rpc::transport::address::Endpoint;
use crate::rpc::transport::address::host::Host;
use crate::rpc::transport::lossy::Lossy;
use crate::rpc::transport::stream::Transport;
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
    dialler: Dialler,
    duty: Duty,
    now: Time,
    /// The reading thread may be waiting for the wrong thing.
    disturbed: bool,
    /// Until then the server is owed a connection, to hear of a cancel.
    owes_cancel_until: Time,
    rebinding: Option<Rebinding>,
    lossy: Lossy,
    /// Like the lab's, a client under `RPC_LOSSY` sends an old request again, to try the server.
    replay: Option<Vec<u8>>,
    origin: Origin,
}

impl<P> Channel<P> {
    pub fn new(host: Arc<Host>, transport: &Transport, nonce: Nonce, duty: Duty) -> Result<Self> {
        Ok(Self {
            calls: Calls::new(nonce),
            dialler: Dialler::new(host, transport)?,
            duty,
            now: Time::now(),
            disturbed: false,
            owes_cancel_until: Time::ZERO,
            rebinding: None,
            lossy: Lossy::new(transport.loss_percent),
            replay: None,
            origin: Origin::here(),
        })
    }

    /// For a probe that has found its server.
    pub fn adopt(&mut self) {
        self.duty = Duty::Session;
        // A session's calls have none, so its waits need no timer once those of ended calls are forgotten.
        self.calls.overdue(Time::ZERO);
    }

    /// This one's calls are never answered.
    pub fn replace_with(&mut self, other: Self) {
        *self = other;
        (self.now, self.disturbed) = (Time::now(), true);
    }

    pub fn calls(&self) -> &Calls<Option<P>> {
        &self.calls
    }

    pub fn endpoint(&self) -> &Endpoint {
        self.dialler.endpoint()
    }

    /// The time at which this thread took the client's mutex, or last came back from a wait.
    pub fn now(&self) -> Time {
        self.now
    }

    pub(super) fn read_clock(&mut self) {
        self.now = Time::now();
    }

    pub(super) fn polls(&self) -> bool {
        self.dialler.polls()
    }

    /// A bind has succeeded, if perhaps to a server that has gone since.
    pub(super) fn has_bound(&self) -> bool {
        self.calls.is_bound() || self.rebinding.is_some()
    }

    pub fn trouble(&self) -> Option<&Trouble> {
        self.dialler.trouble()
    }

    pub fn cause_of_silence(&self) -> String {
        self.dialler.cause_of_silence(self.now)
    }

    pub fn needs_reader(&self) -> bool {
        self.dialler.needs_reader(self.needs_connection())
    }

    /// Whether the thread that waits on the connection should look again at what it waits for.
    pub(super) fn is_disturbed(&self) -> bool {
        self.disturbed || self.dialler.link().is_some_and(Link::is_blocked)
    }

    // Calls.

    /// Starts a call. Its frame may wait for `flush`, to share a write.
    pub fn begin(
        &mut self,
        purpose: P,
        procedure: u32,
        arguments: &(impl Encode + ?Sized),
        deadline: Time,
    ) -> Result<Ticket> {
        // A call that can go to only one server, or on only one connection, is not spent on finding it gone.
        let is_at_risk = self.rebinding.is_some() || (!self.calls.may_resend() && self.calls.is_idle());
        if is_at_risk && self.dialler.link().is_some_and(Link::has_hung_up) {
            self.doubt_server();
            // Otherwise replies may lie unread.
            if self.calls.is_idle() {
                self.disconnect("the connection was closed");
            }
        }
        self.disturbed |= deadline < self.calls.next_deadline();
        let ticket = self.calls.begin(self.now, Some(purpose), procedure, arguments, deadline)?;
        if self.dialler.is_open() && self.lossy.strikes() {
            self.disconnect("cut by RPC_LOSSY");
        }
        if self.takes_calls() {
            self.send(ticket);
        } else {
            self.disturbed = true;
            self.connect();
        }
        Ok(ticket)
    }

    /// False if the call has ended already.
    pub fn cancel(&mut self, ticket: Ticket) -> bool {
        self.calls.cancel(ticket)
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.calls.fail_where(&|_| true, error);
    }

    /// Gives a call that has ended with no reply, and tells the server that nobody waits for it.
    pub(super) fn next_failure(&mut self) -> Option<(Ticket, P, Error)> {
        loop {
            let (PendingCall { purpose, ticket, deadline, .. }, error) = self.calls.next_failure()?;
            if self.dialler.link().map_or(0, Link::unsent) > self.calls.pending_bytes() + MAX_OUTBOX_BYTES {
                self.disconnect("the server is not reading");
            }
            if self.calls.is_given_up(ticket) && self.dialler.is_open() {
                self.send_one_way(self.calls.forget_frame(ticket));
            } else if self.calls.is_given_up(ticket) && self.calls.is_extended() && !self.is_for_locks() {
                // After the deadline the server drops the call by itself.
                self.owes_cancel_until = self.owes_cancel_until.max(deadline.min(self.now + CANCEL_PATIENCE));
            }
            if let Some(purpose) = purpose {
                return Some((ticket, purpose, error));
            }
        }
    }

    // Sending.

    /// Dials and sends as far as is possible without blocking.
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        if !self.takes_calls() {
            self.connect();
        }
        if let Some(Err(cause)) = self.dialler.link_mut().map(Link::flush) {
            self.broke(cause);
        }
    }

    /// Writes the frames that are queued. What the stream has refused is left to the reader, who waits for room.
    #[inline(always)]
    pub(super) fn flush(&mut self) {
        if let Some(link) = self.dialler.link_mut().filter(|link| link.has_queued())
            && let Err(cause) = link.flush()
        {
            self.broke(cause);
        }
    }

    /// This and the next two are for an open connection, which may break meanwhile.
    #[inline(always)]
    fn send(&mut self, ticket: Ticket) {
        if let Some(link) = self.dialler.link_mut()
            && let Err(cause) = link.send(self.calls.send(self.now, ticket))
        {
            self.broke(cause);
        }
    }

    fn send_where(&mut self, condition: &dyn Fn(&PendingCall<Option<P>>) -> bool) {
        for ticket in self.calls.tickets(condition) {
            self.send(ticket);
        }
    }

    /// There is no such frame for a classic server. The next read or call finds a broken connection.
    #[cold]
    fn send_one_way(&mut self, frame: Option<Vec<u8>>) {
        if let (Some(link), Some(frame)) = (self.dialler.link_mut(), frame) {
            let _ = link.send(&frame);
        }
    }

    // Connecting.

    fn takes_calls(&self) -> bool {
        self.dialler.is_open() && !self.rebinding.as_ref().is_some_and(Rebinding::holds_calls)
    }

    fn is_for_locks(&self) -> bool {
        matches!(self.duty, Duty::Probe | Duty::Session)
    }

    fn needs_connection(&self) -> bool {
        !self.calls.is_idle() || self.now < self.owes_cancel_until
    }

    #[cold]
    fn connect(&mut self) {
        loop {
            let step = self.dialler.advance(self.now, self.needs_connection(), self.calls.is_bound());
            // Reading the TLS files may have taken a while.
            self.read_clock();
            match step {
                Ok(true) => self.opened(),
                Ok(false) => break,
                Err(cause) => self.broke(cause),
            }
        }
        if let Some(rebinding) = self.rebinding.as_mut().filter(|_| self.dialler.is_open())
            && let Some(check) = rebinding.begin_check(self.now, &mut self.calls)
        {
            self.send(check);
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
        if self.calls.is_bound() || !self.calls.may_resend() {
            self.dialler.stay();
        }
        self.ask_for_memory();
        // The last connection may have lost these.
        for ticket in self.calls.given_up() {
            self.send_one_way(self.calls.forget_frame(ticket));
        }
        self.owes_cancel_until = Time::ZERO;
        let takes_calls = self.takes_calls();
        self.send_where(&|call| call.was_sent || takes_calls);
    }

    fn ask_for_memory(&mut self) {
        let bytes = if self.is_for_locks() { NARROW_RINGS_BYTES } else { WIDE_RINGS_BYTES };
        if self.calls.is_extended() && self.dialler.expect_memory(bytes) {
            self.send_one_way(self.calls.share_memory_frame(bytes as u32));
        }
    }

    /// For a server that has answered this probe: drops the connection, and dials where the probe did.
    pub fn redial_as(&mut self, mut probe: Self) {
        self.disconnect(SILENT);
        self.dialler.follow(&mut probe.dialler);
    }

    /// While it is not, the channel has no descriptor.
    pub fn set_reachable(&mut self, reachable: bool) {
        self.dialler.set_reachable(reachable);
        self.disturbed = true;
        if !reachable {
            self.disconnect("the client is set unreachable");
        }
    }

    // A server that may have restarted.

    fn doubt_server(&mut self) {
        if let Some(rebinding) = &mut self.rebinding {
            rebinding.doubt_server();
        }
    }

    #[cold]
    fn server_checked(&mut self, answer: Result<Answer<'_>>) {
        let rebinding = self.rebinding.as_mut().expect("only a check has no purpose");
        if let Err(error) = rebinding.end_check(answer, &mut self.calls) {
            self.disconnect(&error.to_string());
            self.replay = None;
        } else if self.takes_calls() {
            self.send_where(&|call| !call.was_sent);
        }
    }

    // Reading: `start_reading`, a wait without the mutex, `next_frame` and `receive` for each, `finish_reading`.

    #[inline(always)]
    pub(super) fn start_reading(&mut self, until: Time) -> ReadTurn {
        self.disturbed = false;
        let mut until = until.min(self.calls.next_deadline());
        if self.duty != Duty::Session && !self.calls.is_idle() && self.dialler.is_open() {
            let due = self.dialler.expect_reply(self.now);
            if self.calls.may_ping() {
                until = until.min(due);
            }
        }
        self.dialler.start_reading(until, self.needs_connection())
    }

    /// A connection that has been dropped meanwhile has no more.
    #[inline(always)]
    pub(super) fn next_frame<'a>(&mut self, turn: &'a mut ReadTurn) -> Option<&'a [u8]> {
        self.dialler.link().filter(|link| link.is_being_read())?;
        turn.next_frame().unwrap_or_else(|cause| {
            self.broke(cause);
            None
        })
    }

    /// Ends the call that a frame answers.
    #[inline(always)]
    pub(super) fn receive<'a>(&mut self, frame: &'a [u8]) -> Option<(Ticket, P, Result<Answer<'a>>)> {
        let (header, body) = wire::split_frame::<ReplyHeader>(frame);
        let mut answer = self.calls.read_answer(header.status, body);
        if header.xid == Xid::NONE {
            match self.dialler.link_mut()?.receive_control(answer) {
                Ok(()) => self.opened(),
                Err(cause) => self.broke(cause),
            }
            return None;
        }
        let found = self.calls.find(&header);
        self.dialler.answered(found.is_some());
        let ticket = found?;
        if header.status == ErrorKind::Denied.code() {
            // A lock server refuses requests in this way too, but saves those refusals.
            if !self.is_for_locks() {
                answer = answer.map_err(|refusal| self.calls.denied(ticket, refusal));
            }
        } else if self.lossy.is_on() && self.calls.is_extended() {
            // Not a denied request, which left no record, nor to a classic server: either might run the copy.
            match self.replay.take() {
                None => self.replay = Some(self.calls.frame(ticket).to_vec()),
                old => self.send_one_way(old),
            }
        }
        let purpose = self.calls.finish(ticket);
        if body.len() > BULKY_BYTES {
            self.send_one_way(self.calls.forget_frame(ticket));
        }
        match answer {
            // Until a bind has succeeded, no other call is sent.
            Ok(bind) if !self.calls.is_bound() => answer = self.bound(bind).map(|()| bind),
            Err(ref error) if disowns(error) => self.doubt_server(),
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
        if self.duty == Duty::Rebinding {
            self.rebinding.get_or_insert_default();
        }
        self.ask_for_memory();
        Ok(())
    }

    /// Timers run only here, just after a read, since an answer may have lain unread for long.
    #[inline(always)]
    pub(super) fn finish_reading(&mut self, turn: ReadTurn, filled: io::Result<usize>) {
        if let Some(link) = self.dialler.link_mut().filter(|link| link.is_being_read()) {
            link.finish_reading(turn);
            match filled {
                Ok(0) => self.look_into_silence(),
                Ok(_) => self.dialler.end_silence(),
                Err(cause) => self.broke(cause),
            }
        }
        if self.calls.next_deadline() <= self.now {
            self.end_overdue_calls();
        }
    }

    // Silences and breaks.

    #[cold]
    fn end_overdue_calls(&mut self) {
        // A classic server has no ping, so only a call that timed out speaks against its connection.
        if self.calls.time_out(self.now, self.dialler.endpoint(), &self.cause_of_silence())
            && !self.calls.may_ping()
            && (self.calls.may_resend() || self.calls.iter().all(|call| !call.was_sent))
            && self.dialler.look_into_silence(self.now, true).is_some()
        {
            self.leave_silent_address();
        }
    }

    #[inline(never)]
    fn look_into_silence(&mut self) {
        match self.dialler.look_into_silence(self.now, self.calls.may_ping()) {
            // Bind is its own ping.
            Some(Remedy::Ping) if self.calls.is_bound() => match self.calls.ping_frame(self.now) {
                // Every lane is taken, so nothing can be learnt.
                None => self.dialler.end_silence(),
                frame => self.send_one_way(frame),
            },
            Some(Remedy::Ping) | None => {}
            Some(Remedy::Redial) => self.leave_silent_address(),
        }
    }

    fn leave_silent_address(&mut self) {
        self.dialler.move_on(self.now);
        self.disconnect(SILENT);
    }

    /// At a refusal, a client that has yet to bind gives up. A bound one keeps trying to learn the results of
    /// calls that may have run.
    #[cold]
    fn broke(&mut self, cause: io::Error) {
        let refusal = self.dialler.broke(self.now, &cause, self.calls.is_bound());
        if let Some(refusal) = refusal.as_ref().filter(|_| !self.calls.is_bound()) {
            self.fail_all(refusal);
        }
        self.disconnect(&cause.to_string());
        // After the break, so that a caller that tries again at once meets the backoff.
        if let Some(denial) = refusal.filter(|refusal| refusal.kind() == ErrorKind::Denied) {
            self.calls.fail_where(&|call| !call.was_sent, &denial);
        }
        if self.duty == Duty::Probe && self.dialler.has_failed_everywhere() {
            let cut = format!("no reply from {} ({cause})", self.endpoint());
            self.calls.fail_where(&|call| call.was_sent, &ErrorKind::Timeout.because(cut));
            self.fail_all(&ErrorKind::Unreachable.into());
        }
    }

    /// Drops the connection. Pending calls go out again on the next one.
    #[cold]
    fn disconnect(&mut self, cause: &str) {
        self.disturbed = true;
        self.doubt_server();
        if !self.calls.may_resend() {
            let lost = format!("{}: {cause}; the call may have run, once", self.endpoint());
            self.calls.fail_where(&|call| call.was_sent, &ErrorKind::Timeout.because(lost));
        }
        self.dialler.close(self.now, cause, self.needs_connection());
    }
}

impl<P> Drop for Channel<P> {
    fn drop(&mut self) {
        // In a forked child the connection, and the server's record, are still the parent's.
        if !self.origin.is_here() {
            return;
        }
        if self.duty == Duty::Probe {
            self.dialler.move_on(Time::now());
        }
        if self.dialler.is_open() {
            self.send_one_way(self.calls.goodbye_frame());
            let _ = self.dialler.link_mut().map(Link::flush);
        }
        self.dialler.close(self.now, "the client is closing", false);
    }
}
