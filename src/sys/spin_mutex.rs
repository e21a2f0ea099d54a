//! A mutex for work of a few nanoseconds.
//!
//! It wakes nobody, so unlocking is a plain store, which halves the cost of a lock and an unlock. A thread that
//! finds it taken spins, then yields, and then naps, so that a holder of lower priority gets to run.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crossbeam::utils::Backoff;

const NAP: Duration = Duration::from_micros(50);

/// A panic does not poison it.
#[derive(Default)]
pub struct SpinMutex<T> {
    is_locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: only the one guard reaches the value, so threads use it in turn.
unsafe impl<T: Send> Sync for SpinMutex<T> {}

/// As `Mutex` is. Its users fail as a whole after a panic.
impl<T> std::panic::RefUnwindSafe for SpinMutex<T> {}

impl<T> SpinMutex<T> {
    #[inline]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        while self.is_locked.swap(true, Acquire) {
            self.wait();
        }
        SpinGuard(self, PhantomData)
    }

    pub fn is_locked(&self) -> bool {
        self.is_locked.load(Relaxed)
    }

    #[cold]
    fn wait(&self) {
        // A nap is a cancellation point, and the short way does not disable those.
        let (backoff, _no_cancel) = (Backoff::new(), super::NoCancel::enter());
        while self.is_locked() {
            if backoff.is_completed() {
                std::thread::sleep(NAP);
            } else {
                backoff.snooze();
            }
        }
    }
}

pub struct SpinGuard<'a, T>(&'a SpinMutex<T>, PhantomData<&'a mut T>);

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard set the flag, so there is no other until it is dropped.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.is_locked.store(false, Release);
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
        assert!(!count.is_locked());
    }
}
