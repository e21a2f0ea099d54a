//! Which calls are worth a thread when every thread is busy.
//!
//! A queue that is longer than its callers' patience serves nobody, since each call times out just as
//! it is reached. So a call that would have to wait is refused if it cannot finish in time. That is
//! judged on its arrival, and again at its turn, by how long its procedure has lately taken.
//! A call that hardly waits always runs, so a wrong estimate is soon put right.

use std::time::Duration;

use slab::Slab;

use crate::sys::Time;

/// How long a procedure's handler keeps its thread: a moving mean, and zero before the first run.
#[derive(Clone, Copy, Default)]
pub struct Estimate(Duration);

impl Estimate {
    pub fn record(&mut self, took: Duration) {
        // One pause must not have every later call refused.
        self.0 = if self.0.is_zero() { took } else { (self.0 * 7 + took.min(self.0 * 4)) / 8 };
    }

    /// Whether a call that starts at `start` has waited too long to finish in time.
    pub fn is_too_late(self, arrival: Time, start: Time, deadline: Time) -> bool {
        // Runs vary, and the reply has yet to travel.
        let margin = self.0 / 4;
        start > arrival + margin && start + self.0 + margin > deadline
    }
}

/// The calls that have a thread or wait for one.
#[derive(Default)]
pub struct Load {
    threads: u32,
    calls: Slab<Admitted>,
    admitted: u64,
    /// The sum of their estimates.
    work: Duration,
    /// How many have started, and the sum of the times at which they did.
    running: u32,
    starts: Duration,
}

struct Admitted {
    serial: u64,
    work: Duration,
    start: Option<Duration>,
}

/// Names one of those calls.
#[derive(Clone, Copy)]
pub struct Turn {
    slot: usize,
    serial: u64,
}

impl Load {
    pub fn new(threads: u32) -> Self {
        Self { threads, ..Self::default() }
    }

    /// `None` if the call should be refused.
    pub fn admit(&mut self, now: Time, deadline: Time, estimate: Estimate) -> Option<Turn> {
        if self.calls.len() >= self.threads as usize {
            let done = ((now - Time::ZERO) * self.running).saturating_sub(self.starts);
            let wait = self.work.saturating_sub(done) / self.threads;
            // Without this margin, calls would be let in only to be refused at their turn.
            if estimate.is_too_late(now, now + wait + wait / 8, deadline) {
                return None;
            }
        }
        self.admitted += 1;
        self.work += estimate.0;
        let serial = self.admitted;
        Some(Turn { slot: self.calls.insert(Admitted { serial, work: estimate.0, start: None }), serial })
    }

    pub fn start(&mut self, now: Time, turn: Turn) {
        self.running += 1;
        self.starts += *self.calls[turn.slot].start.insert(now - Time::ZERO);
    }

    /// The call has been refused after all, or its handler has replied or returned. A second end does nothing.
    pub fn end(&mut self, turn: Turn) {
        if self.calls.get(turn.slot).is_some_and(|call| call.serial == turn.serial) {
            let Admitted { work, start, .. } = self.calls.remove(turn.slot);
            self.work -= work;
            self.running -= u32::from(start.is_some());
            self.starts -= start.unwrap_or_default();
        }
    }
}

#[cfg(test)]
mod tests;
