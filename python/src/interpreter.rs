//! Living with the interpreter: its lock, its signals and its forks.

use std::cell::RefCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;

use crate::convert::raise;

/// How often the main thread looks for Ctrl-C while it waits.
pub const SIGNAL_POLL: Duration = Duration::from_millis(20);

static FORKS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// What a signal's handler raised during this thread's wait.
    static INTERRUPTION: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Tells this process from its parent.
pub fn generation() -> usize {
    FORKS.load(SeqCst)
}

/// For the child of a fork.
#[pyfunction]
pub fn after_fork() {
    FORKS.fetch_add(1, SeqCst);
}

/// The library's wait hook. Only the main thread runs signal handlers, so the others ask once.
pub fn keep_waiting() -> Option<Duration> {
    if !is_main_thread() {
        return Some(Duration::MAX);
    }
    let Some(Err(interruption)) = Python::try_attach(|py| py.check_signals()) else {
        return Some(SIGNAL_POLL);
    };
    INTERRUPTION.set(Some(interruption));
    None
}

#[expect(unsafe_code, reason = "asking Python would take the GIL")]
fn is_main_thread() -> bool {
    // SAFETY: it takes no arguments, and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 == std::process::id() }
}

/// Makes a call that may block, without the GIL. If it succeeded as a signal's handler raised, its
/// result goes to `undo`.
pub fn wait_or_undo<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> yfs::Result<T> + Send,
    undo: impl FnOnce(T),
) -> PyResult<T> {
    let result = py.detach(call);
    let Some(interruption) = INTERRUPTION.take().or_else(|| py.check_signals().err()) else {
        return result.map_err(raise);
    };
    if let Ok(value) = result {
        undo(value);
    }
    Err(interruption)
}

pub fn wait<T: Send>(py: Python<'_>, call: impl FnOnce() -> yfs::Result<T> + Send) -> PyResult<T> {
    wait_or_undo(py, call, drop)
}

/// For a mutex that is held only with the GIL, and while no Python runs. So no fork finds it locked.
pub fn briefly<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
