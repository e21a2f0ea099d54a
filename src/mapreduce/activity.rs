//! What a running attempt shares with the thread that reports on it: its progress, and its cancellation.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use crate::sys::children::ProcessGroup;
use crate::sys::locked;
use crate::{ErrorKind, Result};

#[derive(Default)]
pub(super) struct Activity {
    steps: AtomicU64,
    cancelled: AtomicBool,
    command: Mutex<Weak<ProcessGroup>>,
}

impl Activity {
    /// Records a step of progress, and fails once the attempt is cancelled.
    #[inline]
    pub fn record_step(&self) -> Result<()> {
        // Not an atomic increment, which would be slow: only a change matters, not the count.
        self.steps.store(self.steps.load(Relaxed).wrapping_add(1), Relaxed);
        if self.cancelled.load(Relaxed) { Err(ErrorKind::Cancelled.into()) } else { Ok(()) }
    }

    /// A number that changes while the attempt makes progress.
    pub fn progress(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    /// Has `cancel` kill `group`, even if it came first.
    pub fn watch(&self, group: &Arc<ProcessGroup>) {
        *locked(&self.command) = Arc::downgrade(group);
        if self.cancelled.load(Relaxed) {
            group.kill();
        }
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
        if let Some(group) = locked(&self.command).upgrade() {
            group.kill();
        }
    }
}
