//! Polling briefly before sleeping. Waking a thread costs more than a whole round trip on
//! loopback, so both ends poll while that pays, and back off when it does not.

use std::time::Duration;

use crate::sys::Time;

/// Long enough for a sleeping peer to wake and answer.
const BUDGET: Duration = Duration::from_micros(100);
/// A yield that takes this long gave the core to other work for a whole time slice.
const STARVED: Duration = Duration::from_millis(1);
/// About what a wait saves by not sleeping.
const SAVING: Duration = Duration::from_micros(50);
/// More than a hiccup: starving this much beyond the savings means that the cores are busy.
const MAX_DEBT: Duration = Duration::from_millis(4);
/// Then sleep instead for this many times each loss, which bounds it at 1%.
const STARVED_PENALTY: u32 = 100;
const MAX_PAUSE: Duration = Duration::from_millis(500);
const MAX_SKIPS: u32 = 256;

#[derive(Clone, Copy)]
pub struct Spinner {
    paused_until: Time,
    /// Time lost to starving, less the time saved since.
    debt: Duration,
    /// Waits to sleep through before the next try, and how many after the next miss.
    skips: u32,
    next_skips: u32,
}

impl Spinner {
    pub fn new(enabled: bool) -> Self {
        let paused_until = if enabled { Time::ZERO } else { Time::NEVER };
        Self { paused_until, debt: Duration::ZERO, skips: 0, next_skips: 0 }
    }

    /// Calls `poll` until it has something. `None` means that it is time to sleep.
    pub fn spin<T>(&mut self, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        if self.skips > 0 {
            self.skips -= 1;
            return None;
        }
        let started = Time::now();
        if started < self.paused_until {
            return None;
        }
        loop {
            // The peer may need this very core.
            std::thread::yield_now();
            let found = poll();
            let now = Time::now();
            let spent = now - started;
            if spent > STARVED {
                self.starved(now, spent);
            }
            if found.is_some() {
                self.debt = self.debt.saturating_sub(SAVING);
                self.next_skips = 0;
                return found;
            }
            if spent > BUDGET {
                self.skips = self.next_skips;
                self.next_skips = (self.next_skips * 2 + 1).min(MAX_SKIPS);
                return None;
            }
        }
    }

    fn starved(&mut self, now: Time, loss: Duration) {
        // However long, one stall alone proves nothing.
        self.debt += loss.min(MAX_DEBT);
        if self.debt > MAX_DEBT {
            self.debt = MAX_DEBT;
            self.paused_until = now + MAX_PAUSE.min(loss * STARVED_PENALTY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_stall_does_not_stop_polling_but_the_next_does() {
        let (mut spinner, now) = (Spinner::new(true), Time::ZERO + Duration::from_secs(60));
        spinner.starved(now, Duration::from_secs(1));
        assert!(spinner.paused_until < now);
        spinner.starved(now, 2 * STARVED);
        assert_eq!(spinner.paused_until, now + 2 * STARVED * STARVED_PENALTY);
    }
}
