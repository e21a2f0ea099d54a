//! When a client tries again after a failure, and since when it has not got through.
//!
//! A state machine: the time is an argument. A channel has one for the dials of its server, and a lock client's
//! search has one for its rounds among several.

use std::time::Duration;

use crate::Error;
use crate::sys::Time;

/// The lab's headers count on its longest pause, in `yfs_detail/restart.h`.
const ONE_SERVER: Pace =
    Pace { free_tries: 4, first_pause: Duration::from_millis(5), longest_pause: Duration::from_millis(400) };
/// A connection that breaks sooner than this, with no reply, did not end the trouble before it.
const PROBATION: Duration = Duration::from_secs(1);

/// Each pause is twice the last, less up to a third, so that clients do not return in step.
pub struct Pace {
    /// Failures in a row that are answered by trying again at once.
    pub free_tries: u32,
    pub first_pause: Duration,
    pub longest_pause: Duration,
}

/// Why calls are not getting through, and since when.
pub struct Trouble {
    pub since: Time,
    pub cause: Error,
}

pub struct Redial {
    pace: &'static Pace,
    /// In a row.
    failures: u32,
    at: Time,
    trouble: Option<Trouble>,
    /// The start of the trouble that a new connection seems to have ended, and when that was.
    eased: Option<(Time, Time)>,
}

impl Default for Redial {
    fn default() -> Self {
        Self::new(&ONE_SERVER)
    }
}

impl Redial {
    pub fn new(pace: &'static Pace) -> Self {
        Self { pace, failures: 0, at: Time::ZERO, trouble: None, eased: None }
    }

    /// The earliest time for the next try.
    pub fn at(&self) -> Time {
        self.at
    }

    /// Only while there is no connection: a call that blocks is silent on a sound one too.
    pub fn trouble(&self) -> Option<&Trouble> {
        self.trouble.as_ref()
    }

    /// A try has failed, or a connection that was needed.
    pub fn broke(&mut self, now: Time, cause: Error) {
        let since = match (self.trouble.take(), self.eased.take()) {
            (Some(trouble), _) => trouble.since,
            (None, Some((since, eased_at))) if now - eased_at < PROBATION => since,
            (None, _) => now,
        };
        self.trouble = Some(Trouble { since, cause });
        if self.failures < self.pace.free_tries {
            self.failures += 1;
        } else {
            self.pause(now);
        }
    }

    /// The next try waits, even if a free one is left.
    pub fn pause(&mut self, now: Time) {
        let pauses = self.failures.saturating_sub(self.pace.free_tries).min(16);
        let ceiling = self.pace.longest_pause.min(self.pace.first_pause * (1 << pauses));
        // The clock's nanoseconds differ between clients, which is all that jitter needs.
        let jitter = fastrand::Rng::with_seed(now.as_nanos()).u32(..256);
        self.at = now + (ceiling - ceiling / 3 * jitter / 256);
        self.failures = self.pace.free_tries + pauses + 1;
    }

    pub fn end_pause_by(&mut self, time: Time) {
        self.at = self.at.min(time);
    }

    pub fn connected(&mut self, now: Time) {
        if let Some(trouble) = self.trouble.take() {
            self.eased = Some((trouble.since, now));
        }
    }

    /// A pause that has begun runs on, but the next failure is the first again.
    pub fn forget_failures(&mut self) {
        (self.failures, self.trouble, self.eased) = (0, None, None);
    }

    /// A reply came, or the connection broke with no call pending.
    pub fn reset(&mut self) {
        *self = Self::new(self.pace);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn the_pause_is_nothing_at_first_and_grows_up_to_a_limit() {
        let (mut redial, mut now) = (Redial::default(), Time::ZERO);
        for ceiling in [0, 0, 0, 0, 5, 10, 20, 40, 80, 160, 320].into_iter().chain([400; 40]) {
            redial.broke(now, ErrorKind::Unreachable.into());
            let (pause, ceiling) = (redial.at() - now, Duration::from_millis(ceiling));
            assert!((ceiling * 2 / 3..=ceiling).contains(&pause), "{pause:?} for {ceiling:?}");
            now = now + pause;
        }
    }

    #[test]
    fn a_connection_that_soon_breaks_does_not_end_the_trouble() {
        let (mut redial, start) = (Redial::default(), Time::ZERO + PROBATION);
        redial.broke(start, ErrorKind::Unreachable.into());
        for (lasted, since) in [(PROBATION / 2, start), (PROBATION, start + PROBATION)] {
            redial.connected(start);
            assert!(redial.trouble().is_none());
            redial.broke(start + lasted, ErrorKind::Unreachable.into());
            assert_eq!(redial.trouble().unwrap().since, since);
        }
    }
}
