//! Polling briefly before sleeping. Waking a thread costs more than a whole round trip on
//! loopback, so both ends poll while that pays, and back off when it does not.

use std::time::Duration;

use crate::sys::Time;

/// Long enough for a sleeping peer to wake and answer.
const BUDGET: Duration = Duration::from_micros(100);
/// A yield that takes this long gave the core to other work for a whole time slice.
const STARVED: Duration = Duration::from_millis(1);
/// After starving, sleep instead for this many times the loss, which bounds it at 2%.
const STARVED_PENALTY: u32 = 50;
const MAX_PAUSE: Duration = Duration::from_millis(250);
const MAX_SKIPS: u32 = 256;

#[derive(Clone, Copy)]
pub struct Spinner {
    paused_until: Time,
    /// Waits to sleep through before the next try, and how many after the next miss.
    skips: u32,
    next_skips: u32,
}

impl Spinner {
    pub fn new(enabled: bool) -> Self {
        let paused_until = if enabled { Time::ZERO } else { Time::NEVER };
        Self { paused_until, skips: 0, next_skips: 0 }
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
                self.paused_until = now + MAX_PAUSE.min(spent * STARVED_PENALTY);
            }
            if found.is_some() {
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
}
