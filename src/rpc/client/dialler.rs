//! A client's way to its server: whom to dial and when, the connection of the moment, and when that has gone silent.
//!
//! It knows nothing of calls, so it is told whether a connection is needed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use socket2::SockAddr;

use super::link::{Link, ReadTurn};
use super::redial::{Redial, Trouble};
use super::silence::{Remedy, Silence};
use crate::rpc::transport::address::Endpoint;
use crate::rpc::transport::address::host::{FIRST_TURN, Host, Next};
use crate::rpc::transport::stream::{Stream, Transport, refusal_in};
use crate::rpc::transport::tls::Connector;
use crate::sys::{ReservedStdio, Time, log_later};
use crate::{Error, ErrorKind, Result};

const REVIEW_INTERVAL: Duration = Duration::from_millis(50);
/// An address that has accepted the connection may only be busy, so its turn is this much longer.
const CONNECTED_TURNS: u32 = 4;

pub struct Dialler {
    host: Arc<Host>,
    tls: Option<Connector>,
    transport: Transport,
    reachable: bool,
    link: Option<Link>,
    silence: Silence,
    redial: Redial,
    /// When a lookup may have ended.
    ask_again: Time,
    attempt: Option<DialAttempt>,
    /// Attempts in a row that were refused or cut.
    failures: usize,
    /// From one address of a name, while the others are tried.
    denial: Option<Error>,
}

struct DialAttempt {
    address: SockAddr,
    began: Time,
    review_at: Time,
    answered: bool,
}

impl Dialler {
    pub fn new(host: Arc<Host>, transport: &Transport) -> Result<Self> {
        let tls = transport.tls.as_ref().map(|tls| tls.connector(host.endpoint(), transport.file_patience));
        Ok(Self {
            host,
            tls: tls.transpose()?,
            transport: transport.clone(),
            reachable: true,
            link: None,
            silence: Silence::default(),
            redial: Redial::default(),
            ask_again: Time::ZERO,
            attempt: None,
            failures: 0,
            denial: None,
        })
    }

    pub fn endpoint(&self) -> &Endpoint {
        self.host.endpoint()
    }

    pub fn polls(&self) -> bool {
        self.transport.poll
    }

    pub fn trouble(&self) -> Option<&Trouble> {
        self.redial.trouble()
    }

    /// The best guess at why nothing is heard.
    pub fn cause_of_silence(&self, now: Time) -> String {
        let cause = match self.trouble() {
            Some(trouble) => trouble.cause.to_string(),
            None => self.link().and_then(Link::cause_of_silence).unwrap_or("no answer").into(),
        };
        match self.host.lookup_trouble(now) {
            Some(trouble) if self.host.address_count() == 0 => trouble,
            Some(trouble) => format!("{cause} at its last known address; {trouble}"),
            None => cause,
        }
    }

    pub fn link(&self) -> Option<&Link> {
        self.link.as_ref()
    }

    pub fn link_mut(&mut self) -> Option<&mut Link> {
        self.link.as_mut()
    }

    pub fn is_open(&self) -> bool {
        self.link().is_some_and(Link::is_open)
    }

    /// Whether nothing more is sent until some thread waits on the connection.
    pub fn needs_reader(&self, is_needed: bool) -> bool {
        match &self.link {
            Some(link) => !link.is_open() || link.is_blocked(),
            None => self.dial_time(is_needed) != Time::NEVER,
        }
    }

    // Dialling.

    pub fn set_reachable(&mut self, reachable: bool) {
        self.reachable = reachable;
    }

    /// When to dial, if there is no connection.
    fn dial_time(&self, is_needed: bool) -> Time {
        if is_needed && self.reachable { self.ask_again.max(self.redial.at()) } else { Time::NEVER }
    }

    /// Dials where a probe got an answer, which may be another of the server's names, and with no pause.
    pub fn follow(&mut self, probe: &mut Self) {
        (self.host, self.tls) = (probe.host.clone(), probe.tls.take());
        (self.attempt, self.failures, self.ask_again) = (None, 0, Time::ZERO);
        self.redial.end_pause_by(Time::ZERO);
    }

    /// Dials if it is time to, and goes on with the handshake. True if the connection has just opened.
    pub fn advance(&mut self, now: Time, is_needed: bool, is_bound: bool) -> io::Result<bool> {
        if self.link.is_none() && self.dial_time(is_needed) <= now {
            // Waiting for a server that starts late would not cure these, so they are refusals.
            self.link = self.dial(now).map_err(|cause| match cause.raw_os_error() {
                Some(libc::EACCES) if !is_bound => {
                    io::Error::other(ErrorKind::Denied.because(format!("cannot connect: {cause}")))
                }
                Some(libc::EMFILE | libc::EACCES) => io::Error::other(Error::system("connect", cause)),
                _ => cause,
            })?;
        }
        let Some(link) = &mut self.link else { return Ok(false) };
        if !link.advance_handshake(now)? {
            return Ok(false);
        }
        self.redial.connected(now);
        Ok(link.is_open())
    }

    /// `None` while it waits for a first address.
    fn dial(&mut self, now: Time) -> io::Result<Option<Link>> {
        self.attempt = None;
        let address = match self.host.next(now) {
            Next::Dial(address) => address,
            Next::Lookup { ask_again, .. } => {
                self.ask_again = ask_again;
                return Ok(None);
            }
            Next::Unresolved(error) if error.kind() == ErrorKind::System => {
                return Err(io::Error::other(error));
            }
            // Not a refusal, since the name may yet appear.
            Next::Unresolved(error) => return Err(io::Error::other(error.to_string())),
        };
        let review_at = if self.host.is_name() { now + FIRST_TURN } else { Time::NEVER };
        let attempt = self.attempt.insert(DialAttempt { address, began: now, review_at, answered: false });
        let _stdio = ReservedStdio::new();
        let stream = Stream::dial(&attempt.address, self.tls.as_ref())?;
        if let (Some(shm), Some(lifeline)) = (stream.shm(), &self.transport.lifeline) {
            shm.pass_lifeline(lifeline.clone());
        }
        Ok(Some(Link::new(now, stream)))
    }

    /// False if the connection cannot have shared memory.
    pub fn expect_memory(&self, bytes: usize) -> bool {
        let Some(shm) = self.link().and_then(|link| link.stream().shm()).filter(|_| self.transport.shm)
        else {
            return false;
        };
        shm.expect(bytes);
        true
    }

    // Listening.

    /// The calls may be slow, or cannot be sent again, so a silence no longer speaks against the address.
    pub fn stay(&mut self) {
        if let Some(attempt) = &mut self.attempt {
            attempt.review_at = Time::NEVER;
        }
    }

    /// A reply has come, if perhaps only to a ping.
    #[inline(always)]
    pub fn answered(&mut self, ends_a_call: bool) {
        if ends_a_call {
            self.silence.reset();
        }
        if let Some(attempt) = &mut self.attempt
            && !attempt.answered
        {
            (attempt.answered, attempt.review_at) = (true, Time::NEVER);
            (self.failures, self.denial) = (0, None);
            self.host.worked(&attempt.address);
            self.redial.reset();
        }
    }

    /// Starts the clock on a silence, and returns when to look into it.
    pub fn expect_reply(&mut self, now: Time) -> Time {
        self.silence.expect(now)
    }

    pub fn end_silence(&mut self) {
        self.silence.end();
    }

    #[inline(always)]
    pub fn start_reading(&mut self, until: Time, is_needed: bool) -> ReadTurn {
        let review_at = self.attempt.as_ref().map_or(Time::NEVER, |attempt| attempt.review_at);
        match &mut self.link {
            Some(link) => link.start_reading(until.min(review_at)),
            None => ReadTurn::without_link(until.min(self.dial_time(is_needed))),
        }
    }

    /// For a read that found nothing.
    pub fn look_into_silence(&mut self, now: Time, may_ping: bool) -> Option<Remedy> {
        let link = self.link.as_ref()?;
        if let Some(attempt) = self.attempt.as_mut().filter(|attempt| attempt.review_at <= now) {
            attempt.review_at = now + REVIEW_INTERVAL;
            self.host.look_up_again(now);
            let waited = (now - attempt.began) / if link.is_connected() { CONNECTED_TURNS } else { 1 };
            if self.host.has_better(&attempt.address, waited) {
                return Some(Remedy::Redial);
            }
        }
        if may_ping { self.silence.poll(now, || link.backlog()) } else { None }
    }

    // Ending: `broke` or `move_on` if the address is to blame, and then `close`.

    /// The connection was refused or cut. An address that had answered is dialled once more.
    ///
    /// Returns a refusal that is final. Until the client has bound, another address may have the server that is
    /// meant, so a denial is final only once all have failed. It says more than a closed port does.
    pub fn broke(&mut self, now: Time, cause: &io::Error, is_bound: bool) -> Option<Error> {
        if let Some(attempt) = self.attempt.take().filter(|attempt| !attempt.answered) {
            self.failures += 1;
            self.host.failed(now, &attempt.address);
        }
        match refusal_in(cause).map(|it| it.kind().because(format!("{}: {it}", self.endpoint()))) {
            Some(refusal) if is_bound || refusal.kind() != ErrorKind::Denied => return Some(refusal),
            denial => self.denial = denial.or(self.denial.take()),
        }
        if self.has_failed_everywhere() { self.denial.take() } else { None }
    }

    pub fn has_failed_everywhere(&self) -> bool {
        self.failures >= self.host.address_count()
    }

    /// The address is silent, or its server is not the one wanted. One that has had no time to
    /// answer keeps its turn.
    pub fn move_on(&mut self, now: Time) {
        self.failures = 0;
        if let Some(attempt) = self.attempt.take()
            && (attempt.answered || now - attempt.began >= FIRST_TURN)
        {
            self.host.failed(now, &attempt.address);
        }
    }

    /// Only if the connection `is_needed` does this put the next dial off.
    pub fn close(&mut self, now: Time, cause: &str, is_needed: bool) {
        if let Some(link) = self.link.take() {
            link.stream().shut_down();
        }
        log_later!(Debug, "connection to {} ended: {cause}", self.endpoint());
        self.silence.end();
        if is_needed {
            self.redial.broke(now, ErrorKind::Unreachable.because(cause.to_string()));
        } else {
            self.redial.reset();
        }
    }
}
