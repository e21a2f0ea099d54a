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
    queued: u32,
    running: Slab<Running>,
    started: u64,
    /// The sum of the estimates of all those calls.
    work: Duration,
    /// The sum of the times at which the running ones started.
    starts: Duration,
}

/// A call in the queue, with what it is expected to take.
pub struct Admission(Duration);

struct Running {
    serial: u64,
    work: Duration,
    since: Duration,
}

/// Names a call that has a thread.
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
    pub fn admit(&mut self, now: Time, deadline: Time, estimate: Estimate) -> Option<Admission> {
        let running = self.running.len() as u32;
        if self.queued + running >= self.threads {
            let done = ((now - Time::ZERO) * running).saturating_sub(self.starts);
            let wait = self.work.saturating_sub(done) / self.threads;
            // Without this margin, calls would be let in only to be refused at their turn.
            if estimate.is_too_late(now, now + wait + wait / 8, deadline) {
                return None;
            }
        }
        self.queued += 1;
        self.work += estimate.0;
        Some(Admission(estimate.0))
    }

    /// The call has been refused after all.
    pub fn withdraw(&mut self, Admission(work): Admission) {
        self.queued -= 1;
        self.work -= work;
    }

    pub fn start(&mut self, now: Time, Admission(work): Admission) -> Turn {
        let (serial, since) = (self.started, now - Time::ZERO);
        self.started += 1;
        self.queued -= 1;
        self.starts += since;
        Turn { slot: self.running.insert(Running { serial, work, since }), serial }
    }

    /// The handler has replied or returned. Whichever comes second does nothing.
    pub fn end(&mut self, turn: Turn) {
        if self.running.get(turn.slot).is_some_and(|running| running.serial == turn.serial) {
            let Running { work, since, .. } = self.running.remove(turn.slot);
            self.work -= work;
            self.starts -= since;
        }
    }
}

#[cfg(test)]
mod tests;
