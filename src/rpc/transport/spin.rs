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
/// Several round trips through shared memory, and about what it costs to switch threads.
const EAGER_BUDGET: Duration = Duration::from_micros(3);
/// A call that is queued, as for a lock, is polled for only while that is quicker than being woken.
const QUEUED_BUDGET: Duration = Duration::from_micros(30);
const POLLS_PER_CLOCK_READ: u32 = 32;

#[derive(Clone, Copy)]
pub struct Spinner {
    paused_until: Time,
    /// Time lost to starving, less the time polled since.
    debt: Duration,
    yielding: Backoff,
    eager: Backoff,
    queued: Backoff,
}

/// What a server says through shared memory about its next reply.
#[derive(Clone, Copy, Default)]
pub struct Outlook {
    /// Its own clients keep the cores busy. Sleeping would then slow them all, for the sake of no other work.
    pub is_saturated: bool,
    /// It has read the last request, and the reply waits for something else.
    pub is_queued: bool,
}

/// Tries to skip before the next one, and how many after the next miss.
#[derive(Clone, Copy, Default)]
struct Backoff {
    skips: u32,
    next_skips: u32,
}

impl Backoff {
    fn skip(&mut self) -> bool {
        let skipped = self.skips > 0;
        self.skips -= u32::from(skipped);
        skipped
    }

    fn hit(&mut self) {
        self.next_skips = 0;
    }

    fn miss(&mut self) {
        self.skips = self.next_skips;
        self.next_skips = (self.next_skips * 2 + 1).min(MAX_SKIPS);
    }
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
        Self {
            paused_until,
            debt: Duration::ZERO,
            yielding: Backoff::default(),
            eager: Backoff::default(),
            queued: Backoff::default(),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.paused_until != Time::NEVER
    }

    /// Polls memory for a moment, and keeps the core. Only for a peer that runs on another.
    pub fn spin_eagerly(&mut self, mut is_ready: impl FnMut() -> bool) -> bool {
        if !self.is_enabled() || self.eager.skip() {
            return false;
        }
        let mut until = Time::NEVER;
        loop {
            for _ in 0..POLLS_PER_CLOCK_READ {
                if is_ready() {
                    self.eager.hit();
                    return true;
                }
                std::hint::spin_loop();
            }
            let now = Time::now();
            until = until.min(now + EAGER_BUDGET);
            if now >= until {
                self.eager.miss();
                return false;
            }
        }
    }

    /// Calls `poll` until it has something. `None` means that it is time to sleep.
    pub fn spin<T>(&mut self, first: FirstPoll, poll: impl FnMut() -> Option<T>) -> Option<T> {
        self.spin_with(Outlook::default, first, poll)
    }

    pub fn spin_with<T>(
        &mut self,
        outlook: impl Fn() -> Outlook,
        first: FirstPoll,
        mut poll: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        if self.yielding.skip() {
            return None;
        }
        let started = Time::now();
        let (mut now, mut polls) = (started, 0);
        while now >= self.paused_until {
            let Outlook { is_saturated, is_queued } = outlook();
            if is_queued {
                return self.spin_while_queued(now, poll);
            }
            if polls > 0 || first == FirstPoll::AfterYield {
                // The peer may need this very core.
                std::thread::yield_now();
            }
            let (found, before) = (poll(), std::mem::replace(&mut now, Time::now()));
            if !is_saturated {
                self.account(now, now - before);
            }
            polls += 1;
            if found.is_some() {
                self.yielding.hit();
                return found;
            }
            if polls >= MIN_POLLS && now - started > BUDGET {
                self.yielding.miss();
                break;
            }
        }
        None
    }

    /// Those who poll in a long queue take turns at the cores with the one at its head.
    fn spin_while_queued<T>(&mut self, started: Time, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        if self.queued.skip() {
            return poll();
        }
        loop {
            std::thread::yield_now();
            let found = poll();
            if Time::now() - started > QUEUED_BUDGET {
                self.queued.miss();
                return found;
            }
            if found.is_some() {
                self.queued.hit();
                return found;
            }
        }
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
