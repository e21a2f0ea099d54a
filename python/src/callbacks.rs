//! Passing `on_loss` and `on_return` to Python's own threads. One of the library's must never run
//! Python: an exiting interpreter ends such a thread by force, which aborts the process.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use pyo3::prelude::*;
use yfs::lock::{Client, Name, Token};

use crate::convert::{raise, text};
use crate::interpreter::{self, briefly};

const CLOSE_POLL: Duration = Duration::from_millis(20);

thread_local! {
    static RUNS_CALLBACKS: Cell<bool> = const { Cell::new(false) };
}

pub fn runs_on_this_thread() -> bool {
    RUNS_CALLBACKS.get()
}

/// A `yfs_lock._callbacks.Callbacks`.
pub struct Wanted {
    /// Is given the calls of each connection.
    listen: Py<PyAny>,
    has_on_loss: bool,
    has_on_return: bool,
}

impl Wanted {
    pub fn has_on_return(&self) -> bool {
        self.has_on_return
    }
}

impl FromPyObject<'_, '_> for Wanted {
    type Error = PyErr;

    fn extract(callbacks: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            listen: callbacks.getattr("listen")?.unbind(),
            has_on_loss: !callbacks.getattr("on_loss")?.is_none(),
            has_on_return: !callbacks.getattr("on_return")?.is_none(),
        })
    }
}

/// A callback that is due. Its lock does not pass on before `done`.
#[pyclass(frozen, module = "yfs_lock._native")]
pub struct CallbackRun {
    #[pyo3(get)]
    is_loss: bool,
    name: Name,
    #[pyo3(get)]
    token: Token,
    hold: Mutex<Option<Sender<()>>>,
}

#[pymethods]
impl CallbackRun {
    #[getter]
    fn name<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        text(py, self.name.as_bytes())
    }

    /// Says that the calling thread runs it.
    fn begin(&self) {
        RUNS_CALLBACKS.set(true);
    }

    fn done(&self) {
        briefly(&self.hold).take();
    }
}

/// Hands a call to Python, and waits until it is done or `gives_up`.
fn pass_on(
    calls: &Sender<CallbackRun>,
    is_loss: bool,
    name: &Name,
    token: Token,
    gives_up: impl Fn() -> bool,
) {
    let (hold, done) = channel();
    let _ = calls.send(CallbackRun { is_loss, name: name.clone(), token, hold: Mutex::new(Some(hold)) });
    while !gives_up()
        && interpreter::is_running()
        && done.recv_timeout(CLOSE_POLL) == Err(RecvTimeoutError::Timeout)
    {}
}

/// The calls of one connection, for one thread to read.
#[pyclass(frozen, module = "yfs_lock._native")]
pub struct CallbackQueue {
    calls: Mutex<Receiver<CallbackRun>>,
    client: Weak<Client>,
    is_closing: Arc<AtomicBool>,
}

impl CallbackQueue {
    pub fn start(
        py: Python<'_>,
        wanted: &Wanted,
        client: &Arc<Client>,
        is_closing: Arc<AtomicBool>,
    ) -> PyResult<()> {
        let (sender, calls) = channel();
        if wanted.has_on_loss {
            // A close does not wait for this one, which may be the one that closes, or never end.
            let (sender, is_closing) = (sender.clone(), is_closing.clone());
            let on_loss = move |name: &Name, token| {
                pass_on(&sender, true, name, token, || is_closing.load(Ordering::Relaxed));
            };
            client.on_loss(on_loss).map_err(raise)?;
        }
        if wanted.has_on_return {
            client
                .on_return(move |name, token| pass_on(&sender, false, name, token, || false))
                .map_err(raise)?;
        }
        let calls = Self { calls: Mutex::new(calls), client: Arc::downgrade(client), is_closing };
        wanted.listen.call1(py, (calls,)).map(drop)
    }
}

#[pymethods]
impl CallbackQueue {
    /// `None` once the client is closed.
    fn next(&self, py: Python<'_>) -> Option<CallbackRun> {
        RUNS_CALLBACKS.set(true);
        py.detach(|| self.calls.lock().ok()?.recv().ok())
    }

    fn close_client(&self, py: Python<'_>) {
        self.is_closing.store(true, Ordering::Relaxed);
        if let Some(client) = self.client.upgrade() {
            py.detach(move || client.close());
        }
    }
}
