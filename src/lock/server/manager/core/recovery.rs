//! What a new term must settle before it grants anything.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use super::owners::Owners;
use super::session::Session;
use crate::limits::MAX_AWAITED_LISTED;
use crate::lock::protocol::condition::{AwaitedClient, Recovery};
use crate::lock::protocol::messages::{Profile, SessionId};
use crate::lock::protocol::name::Name;
use crate::sys::{Time, log_later};

/// The log's first line names only these.
const CLIENTS_IN_A_SENTENCE: usize = 3;

pub struct RecoveryPeriod {
    began: Time,
    /// Sessions of the last term that have neither reclaimed nor been recorded as ended. The
    /// longest leases come first, since those are the ones that an operator may want to evict.
    awaited: BTreeSet<(Reverse<Duration>, SessionId)>,
    /// Pinned in the last term, so a client without a lease may hold them.
    pinned: BTreeSet<Name>,
    announced: bool,
}

impl RecoveryPeriod {
    pub fn new(now: Time, pinned: BTreeSet<Name>) -> Self {
        Self { began: now, awaited: BTreeSet::new(), pinned, announced: false }
    }

    pub fn await_session(&mut self, session: &Session) {
        self.awaited.insert(key(session));
    }

    pub fn announce(&mut self, now: Time, owners: &Owners) {
        self.announced = self.awaits_anyone();
        if self.announced {
            let recovery = self.report(now, owners, MAX_AWAITED_LISTED);
            log_later!(Warn, "{recovery}");
            for client in recovery.awaited.iter().skip(CLIENTS_IN_A_SENTENCE) {
                log_later!(Warn, "it also waits for {client}, for up to {}", in_words(client.remaining));
            }
        }
    }

    /// Does nothing for a session that is not awaited.
    pub fn stop_awaiting(&mut self, session: &Session) {
        self.awaited.remove(&key(session));
    }

    pub fn began(&self) -> Time {
        self.began
    }

    pub fn awaits(&self, session: &Session) -> bool {
        self.awaited.contains(&key(session))
    }

    pub fn awaits_anyone(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn take_pinned_name(&mut self) -> Option<Name> {
        self.pinned.pop_first()
    }

    pub fn end(self, now: Time) {
        assert!(self.awaited.is_empty() && self.pinned.is_empty(), "recovery ended early");
        if self.announced {
            log_later!(
                Warn,
                "recovery has ended after {}; the server grants locks again",
                in_words(now - self.began)
            );
        }
    }

    pub fn report(&self, now: Time, owners: &Owners, listed: usize) -> Recovery {
        let mut awaited = Vec::new();
        for &(_, id) in self.awaited.iter().take(listed) {
            let (_, session) = owners.find(id).expect("a session is awaited only while it exists");
            let Profile { host, pid, label, .. } = session.profile().clone();
            awaited.push(AwaitedClient {
                client: id.0,
                host,
                pid,
                label,
                remaining: session.expires() - now,
            });
        }
        let remaining = awaited.iter().map(|client| client.remaining).max().unwrap_or_default();
        Recovery { remaining, awaited, awaited_count: self.awaited.len() as u64 }
    }

    /// Has what its sentence needs, and so costs the same however many are awaited.
    pub fn summary(&self, now: Time, owners: &Owners) -> Recovery {
        self.report(now, owners, CLIENTS_IN_A_SENTENCE)
    }
}

fn key(session: &Session) -> (Reverse<Duration>, SessionId) {
    (Reverse(session.profile().lease.unwrap_or_default()), session.id())
}

fn in_words(time: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_millis(time.as_millis() as u64))
}
