//! What the server keeps of a session's file in a `local:` folder, where it stands in for a stored record.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use crate::lock::protocol::name::{Locks, Name, Token};
use crate::lock::protocol::session_file::Ledger;
use crate::sys::Time;
use crate::{Error, ErrorKind};

/// No event tells that a file's lock is gone. A closed socket is only a hint: it comes a moment before
/// the death, or long before it if a command has inherited the file, or never if a child has the socket.
/// So every file is looked at, and one without a connection more often: its pause doubles up to the last.
const PAUSE_BETWEEN_LOOKS: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LAST_PAUSE: Duration = Duration::from_millis(20);

/// A waiter that takes longer to accept its grant counts as stopped, and loses its turn.
const ACCEPT_TIME: Duration = Duration::from_millis(500);

pub struct ClientFile {
    ledger: Ledger,
    /// Of the grants that an earlier server listed, those that the client has yet to name.
    unclaimed: BTreeSet<(Token, Name)>,
    /// The grants from the queue that the client may not have accepted yet, oldest first.
    tentative: VecDeque<(Time, Token, Locks)>,
    /// Until the next look at its lock, while its client has no connection.
    pause: Option<Duration>,
}

impl ClientFile {
    pub fn new(ledger: Ledger) -> Self {
        let mut unclaimed = BTreeSet::new();
        unclaimed.extend(ledger.grants());
        Self { ledger, unclaimed, tentative: VecDeque::new(), pause: None }
    }

    pub fn ledger(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    pub fn set_connected(&mut self, is_connected: bool) {
        self.pause = if is_connected { None } else { Some(FIRST_PAUSE) };
    }

    pub fn claim(&mut self, token: Token, name: &Name) {
        self.unclaimed.remove(&(token, name.clone()));
    }

    pub fn take_unclaimed(&mut self) -> Option<(Token, Name)> {
        self.unclaimed.pop_first()
    }

    pub fn add_tentative(&mut self, now: Time, token: Token, locks: Locks) {
        while self.tentative.front().is_some_and(|&(_, token, _)| self.ledger.has_accepted(token)) {
            self.tentative.pop_front();
        }
        for (name, _) in &locks {
            self.ledger.mark_tentative(name, token);
        }
        self.tentative.push_back((now, token, locks));
    }

    /// The next grant that a stopped client has not accepted in time, or a dead one at all. The caller frees
    /// its locks. The time of one that `is_unanswered` has yet to begin.
    pub fn withdraw_tentative(
        &mut self,
        now: Time,
        is_unanswered: &dyn Fn(Token) -> bool,
    ) -> Option<(Token, Locks)> {
        loop {
            let (since, token, _) = self.tentative.front_mut()?;
            if is_unanswered(*token) {
                *since = now;
                return None;
            }
            if now - *since < ACCEPT_TIME && self.ledger.is_locked() {
                return None;
            }
            let (_, token, locks) = self.tentative.pop_front()?;
            if self.ledger.withdraw(token) {
                return Some((token, locks));
            }
        }
    }

    pub(super) fn next_look(&mut self, now: Time) -> Time {
        if let Some(pause) = &mut self.pause {
            return now + std::mem::replace(pause, LAST_PAUSE.min(*pause * 2));
        }
        // All at the same moments, so that an idle server wakes rarely.
        let since_last = now.as_nanos() % PAUSE_BETWEEN_LOOKS.as_nanos() as u64;
        now + (PAUSE_BETWEEN_LOOKS - Duration::from_nanos(since_last))
    }

    pub(super) fn end(self) {
        self.ledger.end();
    }
}

pub fn cannot_write_file(cause: std::io::Error) -> Error {
    ErrorKind::Store.because(format!("cannot write this client's file in the local folder: {cause}"))
}
