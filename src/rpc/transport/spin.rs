//! Polling briefly before sleeping. Waking a thread costs more than a whole round trip on
//! loopback, so both ends poll while that pays, and back off when it does not.

use std::time::Duration;

use crate::sys::Time;

/// Long enough for a sleeping peer to wake and answer.
const BUDGET: Duration = Duration::from_micros(100);
/// On a shared core the time goes to others, and these few polls are all that waiting costs.
const MIN_POLLS: u32 = 8;
/// A yield that takes this long gave the core to other work for a whole time slice.
const STARVED: Duration = Duration::from_millis(2);
/// More than a hiccup: starving this much longer than polling means that the cores are busy.
const MAX_DEBT: Duration = Duration::from_millis(4);
/// Then sleep instead for this many times each loss, which bounds it at 1%.
const STARVED_PENALTY: u32 = 100;
const MAX_PAUSE: Duration = Duration::from_millis(500);
const MAX_SKIPS: u32 = 256;

#[derive(Clone, Copy)]
pub struct Spinner {
    paused_until: Time,
    /// Time lost to starving, less the time polled since.
    debt: Duration,
    /// Waits to sleep through before the next try, and how many after the next miss.
    skips: u32,
    next_skips: u32,
}

/// When to poll for the first time.
#[derive(PartialEq, Eq)]
pub enum FirstPoll {
    /// A server's next request may be there already.
    AtOnce,
    /// A caller has only just sent.
    AfterYield,
}

impl Spinner {
    pub fn new(enabled: bool) -> Self {
        let paused_until = if enabled { Time::ZERO } else { Time::NEVER };
        Self { paused_until, debt: Duration::ZERO, skips: 0, next_skips: 0 }
    }

    /// Calls `poll` until it has something. `None` means that it is time to sleep.
    pub fn spin<T>(&mut self, first: FirstPoll, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        if self.skips > 0 {
            self.skips -= 1;
            return None;
        }
        let started = Time::now();
        let (mut now, mut polls) = (started, 0);
        while now >= self.paused_until {
            if polls > 0 || first == FirstPoll::AfterYield {
                // The peer may need this very core.
                std::thread::yield_now();
            }
            let (found, before) = (poll(), std::mem::replace(&mut now, Time::now()));
            self.account(now, now - before);
            polls += 1;
            if found.is_some() {
                self.next_skips = 0;
                return found;
            }
            if polls >= MIN_POLLS && now - started > BUDGET {
                self.skips = self.next_skips;
                self.next_skips = (self.next_skips * 2 + 1).min(MAX_SKIPS);
                break;
            }
        }
        None
    }

    fn account(&mut self, now: Time, gap: Duration) {
        if gap < STARVED {
            self.debt = self.debt.saturating_sub(gap);
            return;
        }
        // However long, one stall alone proves nothing.
        self.debt += gap.min(MAX_DEBT);
        if self.debt > MAX_DEBT {
            self.debt = MAX_DEBT;
            self.paused_until = now + MAX_PAUSE.min(gap * STARVED_PENALTY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stalls_stop_polling_only_when_they_outweigh_it() {
        let (mut spinner, now) = (Spinner::new(true), Time::ZERO + Duration::from_secs(60));
        spinner.account(now, Duration::from_secs(1));
        for _ in 0..4 {
            spinner.account(now, MAX_DEBT / 4);
        }
        spinner.account(now, MAX_DEBT);
        assert!(spinner.paused_until < now);
        spinner.account(now, STARVED);
        assert_eq!(spinner.paused_until, now + STARVED * STARVED_PENALTY);
    }
}
