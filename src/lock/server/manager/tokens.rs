//! The one counter behind fencing tokens and session ids.
//!
//! No token is issued twice, even after a crash. So a grant's token is below a ceiling that is in the
//! store. It is also not ahead of the date in microseconds, from which a term with no ceiling starts.
//! The date is read once, when the term begins, so setting it back stops nothing.

use std::time::Duration;

use super::agenda::{Agenda, ChangeNumber};
use crate::lock::protocol::name::Token;
use crate::lock::server::store::Change;
use crate::sys::Time;

/// Tokens reserved by one write. Each term skips what the last one reserved, so this is only two
/// seconds of the date: they must not run far ahead of it, in case the store is lost.
const BLOCK: u64 = 1 << 21;
/// What a term that begins ahead of the date may issue at once.
const HEAD_START: u64 = 1 << 16;
/// After that it leaves out one microsecond in so many.
const CATCH_UP: u64 = 16;

pub struct Tokens {
    next: u64,
    /// The last ceiling that was sent to the store, and the write that has it.
    reserved: u64,
    reserved_by: ChangeNumber,
    /// The last that is known to be there.
    stored: u64,
    /// The first that was too early when the clock was last looked at.
    too_early: u64,
    began: Time,
    date: u64,
    /// A stored ceiling may be ahead of the date: by two seconds after a quick restart, and by any
    /// time if the date was set back. Tokens then rise from here a little slower, until it has caught up.
    ahead: Option<u64>,
}

impl Tokens {
    /// Starts with none that a grant may use.
    pub fn new(agenda: &mut Agenda, Token(date): Token, Token(ceiling): Token) -> Self {
        let next = ceiling.max(date).max(1);
        let ahead = (next > date).then_some(next + HEAD_START);
        let (reserved, reserved_by, too_early) = Default::default();
        let mut tokens =
            Self { next, reserved, reserved_by, stored: next, too_early, began: agenda.now(), date, ahead };
        tokens.reserve(agenda);
        tokens
    }

    pub fn next(&self) -> Token {
        Token(self.next)
    }

    pub fn last(&self) -> Token {
        Token(self.next - 1)
    }

    /// Above every grant so far, and above none to come, even after a crash.
    pub fn bound(&self) -> Token {
        Token(self.next.min(self.stored))
    }

    #[inline]
    pub fn are_left(&self) -> bool {
        self.next < self.stored.min(self.too_early)
    }

    /// When the next one may be used, if time alone will bring that about.
    pub fn available_at(&self) -> Time {
        if self.next >= self.stored {
            return Time::NEVER;
        }
        let slowed = |count: u64| count + count.div_ceil(CATCH_UP - 1);
        let from_ahead = self.ahead.map_or(u64::MAX, |ahead| slowed(self.next.saturating_sub(ahead)));
        self.began + Duration::from_micros(self.next.saturating_sub(self.date).min(from_ahead))
    }

    #[inline]
    pub fn replenish(&mut self, now: Time) {
        if !self.are_left() {
            self.follow_clock(now);
        }
    }

    fn follow_clock(&mut self, now: Time) {
        let elapsed = (now - self.began).as_micros() as u64;
        let from_ahead = self.ahead.map_or(0, |ahead| ahead + elapsed - elapsed.div_ceil(CATCH_UP));
        self.too_early = (self.date + elapsed).max(from_ahead) + 1;
    }

    /// It is under a stored ceiling once every change so far is stored.
    #[inline]
    pub fn take(&mut self, agenda: &mut Agenda) -> Token {
        self.next += 1;
        // Early, so that grants need not wait for it.
        if self.next + BLOCK / 2 > self.reserved {
            self.reserve(agenda);
        }
        Token(self.next - 1)
    }

    /// Makes the last token the first of up to so many in a row, and says how many. It leaves half of what
    /// there is for grants.
    pub fn extend(&mut self, agenda: &mut Agenda, wanted: u16) -> u16 {
        if wanted > 1 {
            self.follow_clock(agenda.now());
        }
        let more = u64::from(wanted - 1).min(self.stored.min(self.too_early).saturating_sub(self.next) / 2);
        if more > 0 {
            self.next += more - 1;
            self.take(agenda);
        }
        1 + more as u16
    }

    pub fn follow_store(&mut self, agenda: &Agenda) {
        if agenda.is_stored(self.reserved_by) {
            assert!(self.reserved >= self.stored, "the token ceiling went backwards");
            self.stored = self.reserved;
        }
    }

    fn reserve(&mut self, agenda: &mut Agenda) {
        self.reserved = self.next + BLOCK;
        self.reserved_by = agenda.write(Change::TokenCeiling(Token(self.reserved)));
        // Without a store it counts at once.
        self.follow_store(agenda);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_grant_nor_the_bound_for_a_break_goes_past_the_ceiling_that_is_stored() {
        let mut agenda = Agenda::new(Time::ZERO, true, Default::default());
        let mut tokens = Tokens::new(&mut agenda, Token(0), Token(1));
        tokens.follow_clock(Time::ZERO);
        tokens.follow_store(&agenda);
        assert!(!tokens.are_left());
        tokens.stored = 3;
        let after_each = [(); 3].map(|()| (tokens.take(&mut agenda).0, tokens.are_left(), tokens.bound().0));
        assert_eq!(after_each, [(1, true, 2), (2, false, 3), (3, false, 3)]);
    }
}
