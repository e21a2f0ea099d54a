//! Grants that come with a [shared word](crate::lock::protocol::word), by which they are released and taken
//! again with no message.
//!
//! - An idle one is not held. It is never reclaimed, reported lost or given back, but only dropped.
//! - Before anything is decided about the session as a whole, its words are [called in](Holds::call_in_words).
//! - On `local:`, a word is taken, and a grant is believed, only just after a look at the folder's path.

use super::grant::Grant;
use super::holds::Holds;
use super::lease::Lease;
use super::uses::Waiting;
use crate::limits::{MAX_WORDS_PER_SESSION, PATH_CHECK_TIME};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::word::{Offer, WordInbox};
use crate::sys::Time;

pub struct WordSource {
    /// On `unix:`.
    inbox: Option<WordInbox>,
    since_sweep: usize,
}

impl WordSource {
    pub fn new(inbox: Option<WordInbox>) -> Self {
        Self { inbox, since_sweep: 0 }
    }

    /// For a new grant. It stays an ordinary one if its word cannot be had.
    #[inline(never)]
    pub fn accept(&mut self, holds: &mut Holds, lease: &mut Lease, offer: Offer, grant: &mut Grant) {
        let word = match lease.file() {
            Some(file) => file.word(offer, grant.token()),
            None => self.inbox.as_mut().and_then(|inbox| inbox.word(offer, grant.token())),
        };
        if word.is_some() {
            grant.keep(word);
        }
        // The server ends the oldest loans without telling, so this bounds the records that they leave.
        self.since_sweep += 1;
        if self.since_sweep > MAX_WORDS_PER_SESSION.max(holds.len() / 2) {
            self.since_sweep = 0;
            holds.drop_ended_words();
        }
    }
}

/// An acquire that an idle word serves: the short way, with the exact time and a look at the path.
#[inline]
pub fn take(
    holds: &mut Holds,
    lease: &Lease,
    now: Time,
    lock: &(Name, Mode),
    taker: Option<Waiting>,
) -> Option<Token> {
    if !holds.has_words() || has_moved(holds, lease, now) {
        return None;
    }
    holds.records().take_at(&lock.0, lock.1, taker, now)
}

/// Whether the client's path has stopped leading to its folder, if it has one.
#[inline]
pub fn has_moved(holds: &mut Holds, lease: &Lease, now: Time) -> bool {
    if !lease.has_folder() || now < holds.records().takes_until() {
        return false;
    }
    let has_moved = lease.folder_has_moved();
    if has_moved {
        holds.call_in_words();
    } else {
        holds.records().set_takes_until(now + PATH_CHECK_TIME);
    }
    has_moved
}
