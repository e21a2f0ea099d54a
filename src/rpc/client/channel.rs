//! A client's pending calls, and the connection that it keeps for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use socket2::SockAddr;

use crate::limits::{MAX_OUTBOX_BYTES, MAX_STALL};
use crate::rpc::client::calls::{BULKY_BYTES, Calls, Tag, Ticket};
use crate::rpc::protocol::marshal::Encode;
use crate::rpc::protocol::wire::{self, Answer, Nonce, ReplyHeader};
use crate::rpc::transport::address::Endpoint;
use crate::rpc::transport::buffer::{Inbox, Outbox};
use crate::rpc::transport::lossy::Lossy;
use crate::rpc::transport::spin::Spinner;
use crate::rpc::transport::stream::{Stream, Transport, refusal_in};
use crate::rpc::transport::tls::Connector;
use crate::sys::{self, Origin, Readiness, Time};
use crate::{Error, ErrorKind, Result};

/// Breaks in a row that are answered by dialling again at once.
const FREE_REDIALS: u32 = 4;
const MAX_BACKOFF: Duration = Duration::from_millis(400);
/// A connection that breaks sooner than this, with no reply, did not end the trouble before it.
const PROBATION: Duration = Duration::from_secs(1);
/// After this the host's next address gets its turn.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
/// Buffers up to this size are kept for the next call.
pub(super) const KEPT_BUFFER_BYTES: usize = 2 << 20;

pub(super) struct Link {
    pub stream: Arc<Stream>,
    /// The reading thread takes it away while it reads.
    pub inbox: Inbox,
    outbox: Outbox,
    /// Set until the first byte goes out. Till then no call has been sent on this link.
    dialling_until: Option<Time>,
    handshake: Handshake,
}

/// No call is sent until the server has accepted our certificate, so a refused call did not run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Handshake {
    HelloUnsent,
    AwaitingWelcome,
    /// Or the link is plain.
    Done,
}

const NO_WELCOME: &str = "no answer to the TLS handshake; the server may not speak TLS";

impl Link {
    /// Reading does the rest.
    fn advance_handshake(&mut self, until: Time) -> std::io::Result<()> {
        let connecting = self.handshake == Handshake::HelloUnsent;
        if connecting && self.stream.send_hello()? {
            // A server that all its clients dial at once needs longer than a host that is down.
            (self.handshake, self.dialling_until) =
                (Handshake::AwaitingWelcome, Some(Time::now() + MAX_STALL));
        } else if Time::now() >= until {
            return Err(std::io::Error::other(if connecting { "connecting timed out" } else { NO_WELCOME }));
        }
        Ok(())
    }
}

/// Why calls are not getting through, and since when.
pub struct Trouble {
    pub since: Time,
    pub cause: String,
}

pub struct Channel {
    pub calls: Calls,
    pub endpoint: Endpoint,
    targets: Vec<SockAddr>,
    tls: Option<Connector>,
    pub(super) link: Option<Link>,
    pub(super) spinner: Spinner,
    /// Calls that ended without a reply, for the shared connection to deliver.
    pub(super) failed: VecDeque<(Tag, Error)>,
    /// The reading thread may be waiting for the wrong thing.
    pub(super) disturbed: bool,
    /// Only while there is no connection: a call that blocks is silent on a sound one too.
    pub trouble: Option<Trouble>,
    /// The trouble that a new connection seems to have ended, and when that was.
    eased: Option<(Trouble, Time)>,
    breaks: u32,
    redial_at: Time,
    retransmit: bool,
    reachable: bool,
    lossy: Lossy,
    /// Under `RPC_LOSSY`, a finished request, and whether it is old enough to replay.
    replay: Option<(Vec<u8>, bool)>,
    origin: Origin,
}

impl Channel {
    pub fn new(endpoint: Endpoint, transport: &Transport, nonce: Nonce) -> Result<Self> {
        Ok(Self {
            calls: Calls::new(nonce),
            targets: endpoint.resolve()?,
            tls: transport.tls.as_ref().map(|tls| tls.connector(&endpoint)).transpose()?,
            endpoint,
            link: None,
            spinner: Spinner::new(transport.poll),
            failed: VecDeque::new(),
            disturbed: false,
            trouble: None,
            eased: None,
            breaks: 0,
            redial_at: Time::ZERO,
            retransmit: nonce != 0,
            reachable: true,
            lossy: Lossy::new(transport.loss_percent),
            replay: None,
            origin: Origin::here(),
        })
    }

    /// Starts a call. It never blocks.
    pub fn begin(&mut self, tag: Tag, procedure: u32, arguments: &(impl Encode + ?Sized)) -> Result<Ticket> {
        // A call that cannot be sent again must not be spent on finding that an idle link died.
        if !self.retransmit
            && self.calls.is_idle()
            && self.link.as_ref().is_some_and(|link| link.stream.has_ended())
        {
            self.break_link("the connection was closed");
        }
        let ticket = self.calls.begin(tag, procedure, arguments)?;
        if let Some((frame, _)) = self.replay.take_if(|(_, due)| *due) {
            self.send_one_way(&frame);
        }
        match &mut self.link {
            Some(link) if link.dialling_until.is_none() => {
                let sent = match self.lossy.strikes() {
                    true => Err(std::io::Error::other("cut by RPC_LOSSY")),
                    false => link.outbox.send(&link.stream, self.calls.send(ticket)),
                };
                self.disturbed |= link.outbox.unsent() > 0;
                sent.unwrap_or_else(|cause| self.break_link(cause));
            }
            _ => self.disturbed = true,
        }
        if self.disturbed {
            self.advance();
        }
        Ok(ticket)
    }

    /// Gives up on a call, and says whether it may have run.
    pub fn abandon(&mut self, ticket: Ticket) -> bool {
        let was_sent = self.calls.was_sent(ticket);
        self.calls.finish(ticket);
        if self.link.as_ref().is_some_and(|link| link.outbox.unsent() > MAX_OUTBOX_BYTES) {
            self.break_link("the server is not reading");
        } else if was_sent {
            self.forget(ticket);
        }
        was_sent
    }

    /// Ends every pending call with an error.
    pub fn fail_all(&mut self, error: &Error) {
        for ticket in self.calls.pending() {
            self.failed.push_back((self.calls.finish(ticket), error.clone()));
            self.forget(ticket);
        }
    }

    /// Matches a frame with its call.
    pub(super) fn receive<'a>(&mut self, frame: &'a [u8]) -> Option<(Tag, Result<Answer<'a>>)> {
        let (header, body) = wire::split_frame::<ReplyHeader>(frame);
        let answer = Answer::from_frame(header.status, body);
        if header.xid == 0 {
            match answer {
                Ok(_) => self.welcomed(),
                Err(refusal) => self.refused(&refusal),
            }
            return None;
        }
        (self.breaks, self.trouble, self.eased) = (0, None, None);
        let ticket = self.calls.find(&header)?;
        if self.lossy.is_on() && self.retransmit && self.calls.is_extended() {
            self.consider_replay(ticket);
        }
        let tag = self.calls.finish(ticket);
        if body.len() > BULKY_BYTES {
            self.forget(ticket);
        }
        Some((tag, answer))
    }

    fn welcomed(&mut self) {
        self.link.iter_mut().for_each(|link| link.handshake = Handshake::Done);
        self.flush();
    }

    /// There will be no such connection. A client that has yet to bind gives up. A bound one
    /// keeps trying to learn the results of calls that may have run.
    pub(super) fn refused(&mut self, refusal: &Error) {
        let error = refusal.kind().because(format!("{}: {refusal}", self.endpoint));
        if !self.calls.is_bound() {
            self.fail_all(&error);
        }
        self.break_link(refusal);
        // After the break, so that a caller that tries again at once meets the backoff.
        if refusal.kind() == ErrorKind::Denied {
            self.fail_where(|calls, ticket| !calls.was_sent(ticket), &error);
        }
    }

    pub(super) fn read_failed(&mut self, cause: std::io::Error) {
        match refusal_in(&cause) {
            Some(refusal) => self.refused(refusal),
            None => self.break_link(cause),
        }
    }

    /// The best guess at why a call has had no reply.
    pub fn cause_of_silence(&self) -> &str {
        match (&self.trouble, &self.link) {
            (Some(trouble), _) => &trouble.cause,
            (None, Some(Link { handshake: Handshake::AwaitingWelcome, .. })) => NO_WELCOME,
            (None, _) => "no answer",
        }
    }

    fn fail_where(&mut self, condition: impl Fn(&Calls, Ticket) -> bool, error: &Error) {
        for ticket in self.calls.pending() {
            if condition(&self.calls, ticket) {
                self.failed.push_back((self.calls.finish(ticket), error.clone()));
            }
        }
    }

    /// Dials and sends as far as is possible without blocking.
    pub(super) fn advance(&mut self) {
        while self.link.is_none() && self.redial_time().is_some_and(|at| at <= Time::now()) {
            self.disturbed = true;
            match Stream::dial(&self.targets[0], self.tls.as_ref()) {
                Ok(stream) => {
                    let dialling_until = Some(Time::now() + DIAL_TIMEOUT);
                    self.link = Some(Link {
                        handshake: if stream.is_tls() { Handshake::HelloUnsent } else { Handshake::Done },
                        stream: Arc::new(stream),
                        inbox: Inbox::default(),
                        outbox: Outbox::default(),
                        dialling_until,
                    });
                    self.flush();
                }
                // Waiting for a server that starts late would not cure these.
                Err(cause) if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::EACCES)) => {
                    self.refused(&Error::system("connect", cause));
                }
                Err(cause) => self.break_link(cause),
            }
        }
        self.flush();
    }

    fn flush(&mut self) {
        let Some(link) = &mut self.link else { return };
        let Some(dialling_until) = link.dialling_until else {
            let flushed = link.outbox.flush(&link.stream);
            link.outbox.release_above(KEPT_BUFFER_BYTES);
            return flushed.map_or_else(|cause| self.break_link(cause), drop);
        };
        if link.handshake != Handshake::Done {
            return match link.advance_handshake(dialling_until) {
                Ok(()) if link.handshake == Handshake::AwaitingWelcome => self.connected(),
                Ok(()) => {}
                Err(cause) => self.break_link(cause),
            };
        }
        // Built anew at each try, so that a call that gave up meanwhile truly did not run.
        let pending = self.calls.pending();
        link.outbox = Outbox::default();
        for &ticket in &pending {
            link.outbox.bytes.extend_from_slice(self.calls.frame(ticket));
        }
        if pending.is_empty() {
            return self.break_link("no call needs it");
        }
        // One throw for the whole batch: with one each, a long batch would never get through.
        if self.lossy.strikes() {
            return self.break_link("cut by RPC_LOSSY");
        }
        match link.outbox.flush(&link.stream) {
            Ok(0) if Time::now() >= dialling_until => self.break_link("connecting timed out"),
            Ok(0) => {}
            Ok(_) => {
                link.dialling_until = None;
                pending.into_iter().for_each(|ticket| _ = self.calls.send(ticket));
                self.connected();
            }
            Err(cause) => self.break_link(cause),
        }
    }

    fn connected(&mut self) {
        if let Some(trouble) = self.trouble.take() {
            self.eased = Some((trouble, Time::now()));
        }
    }

    /// What the reading thread should sleep for, and until when at the latest.
    pub(super) fn interest(&self) -> (Readiness, Time) {
        match &self.link {
            None => (Readiness::Read, self.redial_time().unwrap_or(Time::NEVER)),
            Some(Link { handshake: Handshake::AwaitingWelcome, dialling_until: Some(until), .. }) => {
                (Readiness::Read, *until)
            }
            Some(Link { dialling_until: Some(until), .. }) => (Readiness::ReadOrWrite, *until),
            Some(link) if link.outbox.unsent() > 0 => (Readiness::ReadOrWrite, Time::NEVER),
            Some(_) => (Readiness::Read, Time::NEVER),
        }
    }

    /// Drops the connection. Pending calls go out again on the next one.
    pub fn break_link(&mut self, cause: impl ToString) {
        let link = self.link.take();
        link.iter().for_each(|link| link.stream.shut_down());
        if link.is_none_or(|link| link.dialling_until.is_some()) {
            self.targets.rotate_left(1);
        }
        self.disturbed = true;
        let (now, cause) = (Time::now(), cause.to_string());
        log::debug!("connection to {} ended: {cause}", self.endpoint);
        if !self.retransmit {
            let lost = ErrorKind::Timeout
                .because(format!("{}: {cause}; the call may have run, once", self.endpoint));
            self.fail_where(Calls::was_sent, &lost);
        }
        let relapse = self.eased.take().filter(|&(_, at)| now - at < PROBATION).map(|(trouble, _)| trouble);
        if self.calls.is_idle() {
            (self.breaks, self.redial_at, self.trouble) = (0, now, None);
            return;
        }
        self.breaks = self.breaks.saturating_add(1);
        self.redial_at = now + backoff(self.breaks);
        let since = self.trouble.take().or(relapse).map_or(now, |trouble| trouble.since);
        self.trouble = Some(Trouble { since, cause });
    }

    /// For a server that is known to answer: a backoff would only put the next dial off again.
    pub fn redial(&mut self, cause: &str) {
        self.break_link(cause);
        self.redial_at = Time::now();
    }

    pub fn set_reachable(&mut self, reachable: bool) {
        self.reachable = reachable;
        self.disturbed = true;
        if !reachable {
            self.break_link("the client is set unreachable");
        }
    }

    fn redial_time(&self) -> Option<Time> {
        (self.reachable && !self.calls.is_idle()).then_some(self.redial_at)
    }

    fn forget(&mut self, ticket: Ticket) {
        if let Some(frame) = self.calls.forget_frame(ticket) {
            self.send_one_way(&frame);
        }
    }

    /// Losing such a frame does no harm, and the next read or call finds a broken link.
    fn send_one_way(&mut self, frame: &[u8]) {
        if let Some(link) = self.link.as_mut().filter(|link| link.dialling_until.is_none()) {
            let _ = link.outbox.send(&link.stream, frame);
            self.disturbed |= link.outbox.unsent() > 0;
        }
    }

    /// Like the lab's, a lossy client replays old requests to try the server's window. Classic
    /// servers are spared: in editions whose client never replays, some would run the call again.
    fn consider_replay(&mut self, answered: Ticket) {
        match &mut self.replay {
            None => self.replay = Some((self.calls.frame(answered).to_vec(), false)),
            Some((_, due)) => *due = true,
        }
    }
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
        self.link.iter().for_each(|link| link.stream.shut_down());
    }
}

/// Nothing at first, then doubling, with jitter so that clients do not return in step.
fn backoff(breaks: u32) -> Duration {
    let Some(doublings) = breaks.checked_sub(FREE_REDIALS + 1) else {
        return Duration::ZERO;
    };
    let ceiling = MAX_BACKOFF.min(Duration::from_millis(1 << doublings.min(16)));
    ceiling / 2 + ceiling / 2 * (sys::random_u64() % 256) as u32 / 256
}
