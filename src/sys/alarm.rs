//! Ending one thread's wait, with a system call only if that thread has stopped polling and sleeps.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::futex;

use super::Time;

const AWAKE: u32 = 0;
const ASLEEP: u32 = 1;
const RUNG: u32 = 2;

/// One word, so that the thread never sleeps through a ring. It orders no memory: the news is under a mutex.
#[derive(Default)]
pub struct Alarm(AtomicU32);

impl Alarm {
    /// True if the thread must be woken: by [`wake`](Self::wake), or through the descriptor that it sleeps on.
    #[must_use]
    pub fn ring(&self) -> bool {
        self.0.swap(RUNG, Relaxed) == ASLEEP
    }

    pub fn has_rung(&self) -> bool {
        self.0.load(Relaxed) == RUNG
    }

    pub fn is_asleep(&self) -> bool {
        self.0.load(Relaxed) == ASLEEP
    }

    /// For the thread, while it has the mutex and so can miss no news.
    pub fn reset(&self) {
        self.0.store(AWAKE, Relaxed);
    }

    /// Before a sleep on a descriptor. False if it has rung already.
    pub fn fall_asleep(&self) -> bool {
        self.0.compare_exchange(AWAKE, ASLEEP, Relaxed, Relaxed).is_ok()
    }

    /// After such a sleep.
    pub fn get_up(&self) {
        let _ = self.0.compare_exchange(ASLEEP, AWAKE, Relaxed, Relaxed);
    }

    /// Until it rings or the time comes.
    pub fn sleep(&self, until: Time) {
        self.fall_asleep();
        while self.is_asleep() && until.timeout().is_none_or(|left| !left.is_zero()) {
            let left = until.timeout().and_then(|left| left.try_into().ok());
            // Whatever ends the wait, the loop looks for itself.
            let _ = futex::wait(&self.0, futex::Flags::PRIVATE, ASLEEP, left.as_ref());
        }
    }

    pub fn wake(&self) {
        let _ = futex::wake(&self.0, futex::Flags::PRIVATE, 1);
    }
}
