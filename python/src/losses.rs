//! Passing losses to Python's own threads. One of the library's must never run Python: an exiting
//! interpreter ends such a thread by force, which aborts the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use yfs::lock::{Client, Name, Token};

use crate::convert::{raise, text};
use crate::interpreter::briefly;

const CLOSE_POLL: Duration = Duration::from_millis(20);

/// A broken lock does not pass on before `done`.
#[pyclass(frozen, module = "yfs_lock._native")]
pub struct Loss {
    name: Name,
    #[pyo3(get)]
    token: Token,
    hold: Mutex<Option<Sender<()>>>,
}

#[pymethods]
impl Loss {
    #[getter]
    fn name<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        text(py, self.name.as_bytes())
    }

    fn done(&self) {
        briefly(&self.hold).take();
    }
}

/// For one thread to read.
#[pyclass(frozen, module = "yfs_lock._native")]
pub struct Losses(Mutex<Receiver<Loss>>);

impl Losses {
    /// A close does not wait for a callback, which may be the one that closes, or never run again.
    pub fn of(client: &Client, is_closing: Arc<AtomicBool>) -> PyResult<Self> {
        let (sender, losses) = channel();
        let result = client.on_loss(move |name, token| {
            let (hold, done) = channel();
            let _ = sender.send(Loss { name: name.clone(), token, hold: Mutex::new(Some(hold)) });
            while !is_closing.load(Ordering::Relaxed)
                && done.recv_timeout(CLOSE_POLL) == Err(RecvTimeoutError::Timeout)
            {}
        });
        result.map(|()| Self(Mutex::new(losses))).map_err(raise)
    }
}

#[pymethods]
impl Losses {
    /// `None` once the client is closed.
    fn next(&self, py: Python<'_>) -> Option<Loss> {
        py.detach(|| self.0.lock().ok()?.recv().ok())
    }
}
