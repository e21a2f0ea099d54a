//! Releases that nobody waits for, kept back for a moment to ride with the next acquire.
//!
//! A wrong guess keeps a lock from its waiters, and costs more than the message that it would have
//! saved. So only a client that is taking one lock after another, with no pause, postpones any.

use std::time::Duration;

use crate::limits::MAX_LOCKS_PER_CALL;
use crate::lock::protocol::name::Grants;
use crate::sys::Time;

/// How long a release may wait for an acquire to ride with.
const MAX_DELAY: Duration = Duration::from_millis(1);
/// A timer that fires every pair or two costs as much as the message. So in a long run, which seldom
/// ends, slow pairs get the time of this many, up to a few times the usual delay.
const PAIRS_PER_TIMER: u32 = 12;
const MAX_STRETCH: u32 = 4;
const LONG_RUN: u8 = 32;
/// An acquire this soon after a release is worth waiting for.
const AT_ONCE: Duration = Duration::from_micros(50);
/// So many in a row make a run. A few locks and then a rest do not.
const RUN: u8 = 4;

pub struct Postponed {
    grants: Grants,
    /// It outlives the grants that an acquire takes, so that a run wakes the timer's thread only
    /// when that is due, and not for each release.
    due: Time,
    last_release: Option<Time>,
    /// Between the last two releases.
    pair_time: Duration,
    /// Whether an acquire has come since then.
    followed: bool,
    /// The releases in a row that an acquire followed at once.
    run: u8,
    at_once: Duration,
    max_delay: Duration,
}

impl Postponed {
    pub fn new() -> Self {
        Self {
            grants: Grants::new(),
            due: Time::NEVER,
            last_release: None,
            pair_time: Duration::MAX,
            followed: true,
            run: 0,
            at_once: AT_ONCE,
            max_delay: MAX_DELAY,
        }
    }

    /// The simulation's programs are thousands of times slower than real ones.
    #[cfg(test)]
    pub fn slowed_to(pace: Duration) -> Self {
        Self { at_once: pace, max_delay: 4 * pace, run: RUN, ..Self::new() }
    }

    /// Notes a release of so many locks, and says whether to postpone it. One that was long in
    /// coming is not: waiters may have gathered, and one message is little beside that time.
    pub fn note_release(&mut self, now: Time, count: usize) -> bool {
        self.pair_time = self.last_release.map_or(Duration::MAX, |last| now - last);
        (self.last_release, self.followed) = (Some(now), false);
        self.pair_time < self.max_delay && self.run >= RUN && self.grants.len() + count <= MAX_LOCKS_PER_CALL
    }

    pub fn add(&mut self, now: Time, grants: Grants) {
        if !self.grants.is_empty() {
            return self.grants.extend(grants);
        }
        let longest = if self.run >= LONG_RUN { MAX_STRETCH * self.max_delay } else { self.max_delay };
        let due = now + (PAIRS_PER_TIMER * self.pair_time).clamp(self.max_delay, longest);
        // To bring it forward would wake the timer's thread.
        self.due = if self.due == Time::NEVER { due } else { due.max(self.due) };
        self.grants = grants;
    }

    /// Notes an acquire that is being sent, and returns what it is to carry.
    pub fn take_for_acquire(&mut self, now: Time) -> Option<Grants> {
        if !std::mem::replace(&mut self.followed, true) {
            let at_once = self.last_release.is_some_and(|last| now - last <= self.at_once);
            self.run = if at_once { self.run.saturating_add(1) } else { 0 };
        }
        if self.grants.is_empty() { None } else { Some(std::mem::take(&mut self.grants)) }
    }

    pub fn take_all(&mut self) -> Grants {
        self.due = Time::NEVER;
        std::mem::take(&mut self.grants)
    }

    /// When to stop waiting for an acquire.
    pub fn due(&self) -> Time {
        self.due
    }

    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lock::protocol::name::Token;

    /// How long the last release of a run waits.
    fn delay_after(pairs: u32, pair_time: Duration) -> Option<Duration> {
        let (mut postponed, mut now) = (Postponed::new(), Time::ZERO);
        for _ in 0..pairs {
            postponed.take_for_acquire(now);
            now = now + pair_time;
            if postponed.note_release(now, 1) {
                postponed.add(now, [(7.into(), Token(1))].into());
            }
        }
        (!postponed.is_empty()).then(|| postponed.due() - now)
    }

    #[test]
    fn only_a_long_run_of_slow_pairs_waits_over_a_millisecond_and_none_over_four() {
        let runs = [(4, 10), (5, 10), (1000, 10), (30, 900), (1000, 200), (1000, 900), (1000, 1000)];
        let delays = runs.map(|(pairs, micros)| delay_after(pairs, Duration::from_micros(micros)));
        let expected = [None, Some(1000), Some(1000), Some(1000), Some(2400), Some(4000), None];
        assert_eq!(delays, expected.map(|micros| micros.map(Duration::from_micros)));
    }
}
