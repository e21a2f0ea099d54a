//! Whom a channel dials and when, and what is known of why it has no connection.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use socket2::SockAddr;

use super::redial::Redial;
use crate::rpc::transport::address::host::{FIRST_TURN, Host, Next};
use crate::rpc::transport::lifeline::Lifeline;
use crate::rpc::transport::stream::{Stream, Transport};
use crate::rpc::transport::tls::Connector;
use crate::sys::{ReservedStdio, Time};
use crate::{Error, ErrorKind, Result};

const REVIEW_INTERVAL: Duration = Duration::from_millis(50);
/// An address that has accepted the connection may only be busy, so its turn is this much longer.
const CONNECTED_TURNS: u32 = 4;

pub struct Dialler {
    pub redial: Redial,
    /// From one address of a name, while the others are tried.
    pub first_refusal: Option<Error>,
    host: Arc<Host>,
    tls: Option<Connector>,
    lifeline: Option<Arc<Lifeline>>,
    attempt: Option<DialAttempt>,
    /// Attempts in a row that were refused or cut.
    failures: usize,
    /// When a lookup may have ended.
    ready_at: Time,
}

struct DialAttempt {
    address: SockAddr,
    began: Time,
    review_at: Time,
    answered: bool,
}

impl Dialler {
    pub fn new(host: Arc<Host>, transport: &Transport) -> Result<Self> {
        let tls = transport
            .tls
            .as_ref()
            .map(|tls| tls.connector(host.endpoint(), transport.file_patience))
            .transpose()?;
        let redial = Redial::default();
        Ok(Self {
            redial,
            first_refusal: None,
            host,
            tls,
            lifeline: transport.lifeline.clone(),
            attempt: None,
            failures: 0,
            ready_at: Time::ZERO,
        })
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn ready_at(&self) -> Time {
        self.ready_at.max(self.redial.at())
    }

    /// Dials where a probe got an answer, which may be another of the server's names, and with no pause.
    pub fn follow(&mut self, probe: &mut Self) {
        (self.host, self.tls) = (probe.host.clone(), probe.tls.take());
        (self.attempt, self.failures, self.ready_at) = (None, 0, Time::ZERO);
        self.redial.end_pause_by(Time::ZERO);
    }

    /// `None` while it waits for a first address; try again at [`ready_at`](Self::ready_at).
    pub fn dial(&mut self, now: Time) -> io::Result<Option<Stream>> {
        self.attempt = None;
        let address = match self.host.next(now) {
            Next::Dial(address) => address,
            Next::Lookup { ask_again, .. } => {
                self.ready_at = ask_again;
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
        if let (Some(shm), Some(lifeline)) = (stream.shm(), &self.lifeline) {
            shm.pass_lifeline(lifeline.clone());
        }
        Ok(Some(stream))
    }

    #[inline]
    pub fn answered(&mut self) {
        if let Some(attempt) = &mut self.attempt
            && !attempt.answered
        {
            (attempt.answered, attempt.review_at, self.failures) = (true, Time::NEVER, 0);
            self.host.worked(&attempt.address);
            self.redial.reset();
            self.first_refusal = None;
        }
    }

    /// The connection was refused or cut. An address that had answered is dialled once more.
    pub fn broke(&mut self, now: Time) {
        if let Some(attempt) = self.attempt.take().filter(|attempt| !attempt.answered) {
            self.failures += 1;
            self.host.failed(now, &attempt.address);
        }
    }

    /// Whether the name has an address that has yet to fail.
    pub fn has_others(&self) -> bool {
        self.host.address_count() > 1 && !self.has_failed_everywhere()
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

    /// When to call [`has_better`](Self::has_better).
    pub fn review_at(&self) -> Time {
        self.attempt.as_ref().map_or(Time::NEVER, |attempt| attempt.review_at)
    }

    /// For an attempt that has had no answer yet: whether to try another address.
    pub fn has_better(&mut self, now: Time, connected: bool) -> bool {
        let Some(attempt) = self.attempt.as_mut().filter(|attempt| attempt.review_at <= now) else {
            return false;
        };
        attempt.review_at = now + REVIEW_INTERVAL;
        self.host.look_up_again(now);
        let waited = (now - attempt.began) / if connected { CONNECTED_TURNS } else { 1 };
        self.host.has_better(&attempt.address, waited)
    }
}
