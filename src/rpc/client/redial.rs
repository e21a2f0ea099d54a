//! When a client dials again after a break, and since when its calls have not got through.
//!
//! A state machine: the time and the randomness are arguments.

use std::time::Duration;

use crate::sys::Time;

/// Breaks in a row that are answered by dialling again at once.
const FREE_REDIALS: u32 = 4;
/// The lab's headers count on it, in `yfs_detail/restart.h`.
const MAX_BACKOFF: Duration = Duration::from_millis(400);
/// A connection that breaks sooner than this, with no reply, did not end the trouble before it.
const PROBATION: Duration = Duration::from_secs(1);

/// Why calls are not getting through, and since when.
pub struct Trouble {
    pub since: Time,
    pub cause: String,
}

#[derive(Default)]
pub struct Redial {
    breaks: u32,
    at: Time,
    trouble: Option<Trouble>,
    /// The start of the trouble that a new connection seems to have ended, and when that was.
    eased: Option<(Time, Time)>,
}

impl Redial {
    /// The earliest time for the next dial.
    pub fn at(&self) -> Time {
        self.at
    }

    /// Only while there is no connection: a call that blocks is silent on a sound one too.
    pub fn trouble(&self) -> Option<&Trouble> {
        self.trouble.as_ref()
    }

    /// A connection or a dial failed while calls were pending. `jitter` is random.
    pub fn broke(&mut self, now: Time, cause: String, jitter: u8) {
        let since = match (self.trouble.take(), self.eased.take()) {
            (Some(trouble), _) => trouble.since,
            (None, Some((since, eased_at))) if now - eased_at < PROBATION => since,
            (None, _) => now,
        };
        self.trouble = Some(Trouble { since, cause });
        self.breaks = self.breaks.saturating_add(1);
        self.at = now + backoff(self.breaks, jitter);
    }

    pub fn connected(&mut self, now: Time) {
        if let Some(trouble) = self.trouble.take() {
            self.eased = Some((trouble.since, now));
        }
    }

    /// A reply came, or the connection broke with no call pending.
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    /// For a server that is known to answer: a backoff would only put the next dial off again.
    pub fn skip_backoff(&mut self) {
        self.at = Time::ZERO;
    }
}

/// Nothing at first, then four times as long each time, with jitter so that clients do not return in step.
fn backoff(breaks: u32, jitter: u8) -> Duration {
    let Some(steps) = breaks.checked_sub(FREE_REDIALS + 1) else {
        return Duration::ZERO;
    };
    let ceiling = MAX_BACKOFF.min(Duration::from_millis(1 << (2 * steps.min(8))));
    ceiling - ceiling / 3 * u32::from(jitter) / 256
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_is_nothing_at_first_and_grows_up_to_a_limit() {
        let mut redial = Redial::default();
        let pauses = [(); 12].map(|()| {
            redial.broke(Time::ZERO, String::new(), 0);
            (redial.at() - Time::ZERO).as_millis()
        });
        assert_eq!(pauses, [0, 0, 0, 0, 1, 4, 16, 64, 256, 400, 400, 400]);
        assert_eq!(backoff(u32::MAX, u8::MAX).as_millis(), 267);
    }

    #[test]
    fn a_connection_that_soon_breaks_does_not_end_the_trouble() {
        let (mut redial, start) = (Redial::default(), Time::ZERO + PROBATION);
        redial.broke(start, String::new(), 0);
        for (lasted, since) in [(PROBATION / 2, start), (PROBATION, start + PROBATION)] {
            redial.connected(start);
            assert!(redial.trouble().is_none());
            redial.broke(start + lasted, String::new(), 0);
            assert_eq!(redial.trouble().unwrap().since, since);
        }
    }
}
