//! Who uses a grant, and which use a release or a check means.
//!
//! - Each acquire leaves a use, which lasts until its release, also when the grant is lost.
//! - A stale holder never frees, or vouches for, its successor's grant. With a token that is certain. With
//!   none, a lost use comes first, unless the asking thread has a sound one and is known not to be stale.
//! - A token that an acquire has returned counts as read, unless its release says that it was not.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::lock::protocol::name::Token;
use crate::sys::ThreadId;

/// A thread that waits for its request. An acquire that has none always returns its token.
#[derive(Clone, Copy)]
pub struct Waiting {
    pub thread: ThreadId,
    pub gets_token: bool,
}

impl Waiting {
    #[inline]
    pub fn here(gets_token: bool) -> Self {
        Self { thread: ThreadId::current(), gets_token }
    }
}

/// Whoever releases or checks a lock.
#[derive(Clone, Copy)]
pub struct Asker {
    /// The grant that it means, if it says.
    pub token: Option<Token>,
    pub thread: ThreadId,
    /// It is a guard that has shown its token to nobody and never will, so the next take may have that token.
    pub is_unread: bool,
}

impl Asker {
    #[inline]
    pub fn here(token: Option<Token>) -> Self {
        Self { token, thread: ThreadId::current(), is_unread: false }
    }

    #[inline]
    pub fn may_mean(self, token: Token) -> bool {
        self.token.is_none_or(|meant| meant == token)
    }
}

/// Whether the program has ever released, with no token, on another thread than it acquired.
#[derive(Default)]
pub struct HandsOver(AtomicBool);

impl HandsOver {
    pub fn is_seen(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn note(&self) {
        // Once it is set, threads write to no common memory.
        if !self.is_seen() {
            self.0.store(true, Relaxed);
        }
    }
}

#[derive(Clone, Copy)]
pub struct GrantUse {
    taker: Option<Waiting>,
    /// The program has heard of its loss.
    was_told: bool,
    /// Its thread has acquired the lock again since it was told, and may never release this one. Or it may
    /// have handed it to another thread, which will.
    has_moved_on: bool,
}

impl GrantUse {
    #[inline]
    pub fn new(taker: Option<Waiting>) -> Self {
        Self { taker, was_told: false, has_moved_on: false }
    }

    pub fn thread(self) -> Option<ThreadId> {
        self.taker.map(|taker| taker.thread)
    }

    pub fn tell_of_loss(&mut self) {
        self.was_told = true;
    }

    /// That thread has acquired the lock again.
    pub fn move_on(&mut self, thread: ThreadId) {
        self.has_moved_on |= self.was_told && self.thread() == Some(thread);
    }

    pub fn has_moved_on(self) -> bool {
        self.has_moved_on
    }

    #[inline]
    pub fn is_handed_over_to(self, asker: Asker) -> bool {
        asker.token.is_none() && self.taker.is_some_and(|taker| taker.thread != asker.thread)
    }

    /// Whether the program may still have the token that the acquire returned, after this release.
    #[inline]
    pub fn leaves_token_behind(self, asker: Asker) -> bool {
        self.taker.is_none_or(|taker| taker.gets_token) && !asker.is_unread
    }

    /// The asker means the use of the lowest rank.
    pub fn rank(self, is_lost: bool, asker: Asker, hands_over: &HandsOver) -> u8 {
        let is_own = self.thread() == Some(asker.thread);
        match is_lost {
            true if (is_own && !self.has_moved_on) || (hands_over.is_seen() && !self.was_told) => 0,
            false if is_own => 1,
            true => 2,
            false => 3,
        }
    }
}
