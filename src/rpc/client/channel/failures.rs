//! Which calls fail when a channel's connection is refused or breaks, and the cause that they are given.

use std::io;

use super::{Channel, Duty};
use crate::rpc::client::calls::Calls;
use crate::rpc::client::dialled::{NO_WELCOME, Stage};
use crate::rpc::transport::stream::refusal_in;
use crate::sys::{self, Time};
use crate::{Error, ErrorKind};

impl Channel {
    /// There will be no such connection. A client that has yet to bind gives up. A bound one
    /// keeps trying to learn the results of calls that may have run.
    pub(in crate::rpc::client) fn refused(&mut self, refusal: &Error) {
        let error = refusal.kind().because(format!("{}: {refusal}", self.endpoint()));
        self.dialler.broke(Time::now());
        if !self.calls.is_bound() {
            // Another address may have the server that is meant.
            if refusal.kind() == ErrorKind::Denied && self.dialler.has_others() {
                self.first_refusal.get_or_insert(error);
                return self.disconnect(refusal);
            }
            self.first_refusal = None;
            self.fail_all(&error);
        }
        self.disconnect(refusal);
        // After the break, so that a caller that tries again at once meets the backoff.
        if refusal.kind() == ErrorKind::Denied {
            self.fail_where(|calls, ticket| !calls.was_sent(ticket), &error);
        }
    }

    pub(in crate::rpc::client) fn stream_failed(&mut self, cause: io::Error) {
        if let Some(refusal) = refusal_in(&cause) {
            return self.refused(refusal);
        }
        self.dialler.broke(Time::now());
        self.disconnect(&cause);
        self.os_error = cause.raw_os_error();
        // A refusal says more than a closed port does.
        if self.dialler.has_failed_everywhere()
            && let Some(refusal) = self.first_refusal.take()
        {
            self.fail_all(&refusal);
        }
        if self.duty == Duty::Probe && self.dialler.has_failed_everywhere() {
            let cut = ErrorKind::Timeout.because(format!("no reply from {} ({cause})", self.endpoint()));
            self.fail_where(Calls::was_sent, &cut);
            self.fail_all(&ErrorKind::Unreachable.into());
        }
    }

    /// The best guess at why a call has had no reply.
    pub fn cause_of_silence(&self) -> String {
        self.with_lookup_trouble(match self.trouble() {
            Some(trouble) => &trouble.cause,
            None if self.stage() == Some(Stage::AwaitingWelcome) => NO_WELCOME,
            None => "no answer",
        })
    }

    /// The same for the middle of a sentence: `connection refused`, with no error number.
    pub fn brief_cause_of_silence(&self) -> String {
        match (self.trouble(), self.os_error) {
            (Some(_), Some(number)) => self.with_lookup_trouble(&sys::error_text(number).to_lowercase()),
            _ => self.cause_of_silence(),
        }
    }

    fn with_lookup_trouble(&self, cause: &str) -> String {
        let host = self.dialler.host();
        match host.lookup_trouble(Time::now()) {
            Some(trouble) if host.address_count() == 0 => trouble,
            Some(trouble) => format!("{cause} at its last known address; {trouble}"),
            None => cause.into(),
        }
    }
}
