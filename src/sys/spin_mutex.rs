//! A mutex for work of a few nanoseconds.
//!
//! It wakes nobody, so unlocking is a plain store, which halves the cost of a lock and an unlock. A thread that
//! finds it taken spins briefly, and then naps, so that a holder of lower priority gets to run.

use std::sync::{Mutex, TryLockError};
use std::time::Duration;

use crossbeam::utils::Backoff;
pub use spin::mutex::SpinMutexGuard as SpinGuard;

use super::{NoCancel, locked};

const NAP: Duration = Duration::from_micros(50);
/// Tries, at growing intervals that come to a few microseconds.
const SPINS: usize = 7;

/// A panic does not poison it.
#[derive(Default)]
pub struct SpinMutex<T> {
    value: spin::mutex::SpinMutex<T>,
    /// One waiter naps, and the others sleep here. The wake-ups of hundreds would keep the holder off the cores.
    napper: Mutex<()>,
}

/// As `Mutex` is. Its users fail as a whole after a panic.
impl<T> std::panic::RefUnwindSafe for SpinMutex<T> {}

impl<T> SpinMutex<T> {
    #[inline]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        self.value.try_lock().unwrap_or_else(|| self.wait())
    }

    /// Whether any thread holds it, or has the turn to.
    pub fn is_busy(&self) -> bool {
        self.value.is_locked() || matches!(self.napper.try_lock(), Err(TryLockError::WouldBlock))
    }

    #[cold]
    fn wait(&self) -> SpinGuard<'_, T> {
        if let Some(guard) = self.spin() {
            return guard;
        }
        // A nap is a cancellation point, and the short way does not disable those.
        let (_no_cancel, _turn) = (NoCancel::enter(), locked(&self.napper));
        loop {
            match self.spin() {
                Some(guard) => return guard,
                None => std::thread::sleep(NAP),
            }
        }
    }

    fn spin(&self) -> Option<SpinGuard<'_, T>> {
        let backoff = Backoff::new();
        for _ in 0..SPINS {
            if !self.value.is_locked()
                && let Some(guard) = self.value.try_lock()
            {
                return Some(guard);
            }
            backoff.spin();
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns_also_when_the_holder_sleeps() {
        let count = SpinMutex::<u32>::default();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for round in 0..2_000 {
                        let mut count = count.lock();
                        let before = *count;
                        if round % 500 == 0 {
                            std::thread::sleep(20 * NAP);
                        }
                        *count = before + 1;
                    }
                });
            }
        });
        assert_eq!(*count.lock(), 8_000);
        assert!(!count.is_busy());
    }

    fn sleeps_of(thread: i32) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/self/task/{thread}/status")).unwrap();
        let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse().unwrap()
    }

    #[test]
    fn of_many_that_wait_for_a_stalled_holder_only_one_keeps_waking() {
        let (mutex, (sender, receiver)) = (SpinMutex::<()>::default(), std::sync::mpsc::channel());
        std::thread::scope(|scope| {
            let _held = mutex.lock();
            for _ in 0..8 {
                scope.spawn(|| {
                    sender.send(rustix::thread::gettid().as_raw_nonzero().get()).unwrap();
                    drop(mutex.lock());
                });
            }
            let waiters = Vec::from_iter(receiver.iter().take(8));
            while waiters.iter().all(|&thread| sleeps_of(thread) < 500) {
                std::thread::sleep(NAP);
            }
            assert_eq!(waiters.iter().filter(|&&thread| sleeps_of(thread) > 100).count(), 1);
        });
    }
}
