//! Telling a handle that it has crossed a `fork`, without a system call.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::{ErrorKind, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);
static COUNTING: AtomicBool = AtomicBool::new(false);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// The process in which a handle was made. A child has the handle's sockets and mutexes
/// but not its threads, so it must not touch any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    pub fn here() -> Self {
        // Not a `Once`, which a fork could leave locked. Registering twice does no harm.
        if !COUNTING.load(Ordering::Acquire) {
            // SAFETY: the handler only touches an atomic, which is safe in a forked child.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            COUNTING.store(true, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn is_here(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }

    pub fn check(self) -> Result<()> {
        if self.is_here() {
            return Ok(());
        }
        Err(ErrorKind::Forked.because("this handle was made before a fork; make a new one in the child"))
    }
}
