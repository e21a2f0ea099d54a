//! Living with the interpreter: its lock, its signals, its forks, and gevent.

use std::cell::RefCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use pyo3::exceptions::PyImportError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::convert::raise;

/// How often the main thread looks for Ctrl-C while it waits.
pub const SIGNAL_POLL: Duration = Duration::from_millis(20);

static FORKS: AtomicUsize = AtomicUsize::new(0);
static SYS: OnceLock<Sys> = OnceLock::new();

/// What every acquire needs of the module `sys`.
struct Sys {
    modules: Py<PyDict>,
    get_frame: Py<PyAny>,
}

thread_local! {
    /// What a signal's handler raised during this thread's wait.
    static INTERRUPTION: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Tells this process from its parent.
pub fn generation() -> usize {
    FORKS.load(SeqCst)
}

/// Called once, at the import. `at_exit` will run when no thread can run Python any more.
#[expect(unsafe_code, reason = "Python's own fork hooks miss a fork that a host such as uWSGI makes in C")]
pub fn prepare(py: Python<'_>, at_exit: extern "C" fn()) -> PyResult<()> {
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, SeqCst);
    }
    // SAFETY: the handler only touches an atomic, which is safe in a forked child.
    if unsafe { libc::pthread_atfork(None, None, Some(count_fork)) } != 0 {
        return Err(PyImportError::new_err("yfs_lock cannot register its fork handler"));
    }
    // If its table is full, such locks pass on as those of a killed process do.
    // SAFETY: we hold the GIL, and an extension module is never unloaded.
    unsafe { pyo3::ffi::Py_AtExit(Some(at_exit)) };
    let sys = py.import("sys")?;
    let (modules, get_frame) = (sys.getattr("modules")?.extract()?, sys.getattr("_getframe")?.unbind());
    let _ = SYS.set(Sys { modules, get_frame });
    Ok(())
}

/// Whether Python's threads can still run.
#[expect(unsafe_code, reason = "the caller cannot take the GIL")]
pub fn is_running() -> bool {
    // SAFETY: it reads a flag, and may be called at any time, with or without the GIL.
    unsafe { pyo3::ffi::Py_IsInitialized() != 0 }
}

/// A module, if the program has imported it.
pub fn loaded<'py>(name: &Bound<'py, PyString>) -> Option<Bound<'py, PyAny>> {
    SYS.get()?.modules.bind(name.py()).get_item(name).ok()?
}

/// The frame of the Python code that called us, or Python's `None` if there is none.
pub fn calling_frame(py: Python<'_>) -> Bound<'_, PyAny> {
    let frame = SYS.get().and_then(|sys| sys.get_frame.bind(py).call0().ok());
    frame.unwrap_or_else(|| py.None().into_bound(py))
}

/// The module `yfs_lock._gevent`, if a call that blocks this thread would stop other greenlets.
#[pyfunction]
pub fn gevent(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    if loaded(intern!(py, "gevent.hub")).is_none() {
        return Ok(None);
    }
    let module = py.import(intern!(py, "yfs_lock._gevent"))?.into_any();
    Ok(module.call_method0(intern!(py, "can_yield"))?.is_truthy()?.then_some(module))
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

#[expect(unsafe_code, reason = "PyO3 has no safe way to count references")]
pub fn is_only_reference(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: a `Bound` keeps its object alive, and shows that this thread is attached.
    unsafe { pyo3::ffi::Py_REFCNT(object.as_ptr()) == 1 }
}
