//! Telling a connection that swallows everything from one whose calls are slow.
//!
//! A state machine: the time is an argument.

use std::time::Duration;

use crate::sys::Time;

/// Each ping in a row waits twice as long, so a call that blocks costs little.
const FIRST_PING: Duration = Duration::from_millis(500);
const MAX_PING_DOUBLINGS: u32 = 3;
/// Doubles with each redial in a row, so that a slow link is not cut for ever.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const MAX_PATIENCE_DOUBLINGS: u32 = 5;

#[derive(Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Send something that a server answers at once.
    Ping,
    Redial,
}

#[derive(Default)]
pub struct Silence {
    due: Option<Time>,
    /// Once a ping is out: the bytes that had yet to leave at the last look.
    backlog: Option<usize>,
    pings: u32,
    redials: u32,
}

impl Silence {
    /// A call waits. Returns when to poll.
    pub fn expect(&mut self, now: Time) -> Time {
        *self.due.get_or_insert(now + FIRST_PING * (1 << self.pings.min(MAX_PING_DOUBLINGS)))
    }

    /// Bytes came, or the connection ended.
    pub fn end(&mut self) {
        (self.due, self.backlog) = (None, None);
    }

    /// A call was answered.
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    /// Only just after reading, since an answer may have lain unread for long.
    pub fn poll(&mut self, now: Time, backlog: impl FnOnce() -> usize) -> Option<Remedy> {
        if self.due? > now {
            return None;
        }
        self.due = Some(now + FIRST_PATIENCE * (1 << self.redials.min(MAX_PATIENCE_DOUBLINGS)));
        let backlog = backlog();
        match self.backlog.replace(backlog) {
            None => {
                self.pings = self.pings.saturating_add(1);
                Some(Remedy::Ping)
            }
            // The ping is behind a bulky call, which is getting through.
            Some(earlier) if backlog < earlier => None,
            Some(_) => {
                (self.pings, self.redials) = (0, self.redials.saturating_add(1));
                Some(Remedy::Redial)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Remedy::{Ping, Redial};
    use super::*;

    /// Waits for the next poll, and returns how many milliseconds that took.
    fn step(silence: &mut Silence, now: &mut Time, backlog: usize) -> (u128, Option<Remedy>) {
        let waited = silence.expect(*now) - *now;
        assert_eq!(silence.poll(*now + waited / 2, || backlog), None);
        *now = *now + waited;
        (waited.as_millis(), silence.poll(*now, || backlog))
    }

    #[test]
    fn a_server_that_answers_pings_is_pinged_ever_less_and_never_redialled() {
        let (mut silence, mut now) = (Silence::default(), Time::ZERO);
        for wait in [500, 1000, 2000, 4000, 4000] {
            assert_eq!(step(&mut silence, &mut now, 0), (wait, Some(Ping)));
            silence.end();
        }
    }

    #[test]
    fn each_silent_connection_in_a_row_gets_twice_the_time() {
        let (mut silence, mut now) = (Silence::default(), Time::ZERO);
        for patience in [1000, 2000, 4000, 8000, 16_000, 32_000, 32_000] {
            assert_eq!(step(&mut silence, &mut now, 0), (500, Some(Ping)));
            assert_eq!(step(&mut silence, &mut now, 0), (patience, Some(Redial)));
            silence.end();
        }
    }

    #[test]
    fn a_bulky_call_is_not_cut_while_it_gets_through() {
        let (mut silence, mut now) = (Silence::default(), Time::ZERO);
        let remedies = [900, 800, 700, 700].map(|backlog| step(&mut silence, &mut now, backlog).1);
        assert_eq!(remedies, [Some(Ping), None, None, Some(Redial)]);
    }
}
