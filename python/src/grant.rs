//! Locks that are held.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use yfs::ErrorKind;
use yfs::lock::{Client, Name, Token};

use crate::connection::{Connection, Ticket};
use crate::convert::{self, raise, text};
use crate::interpreter::wait;

/// One grant of one or more locks. Any thread may use it; a forked child does not hold it.
///
/// It is released, at the latest, when neither it nor its `Lock` is referred to any more.
#[pyclass(frozen, module = "yfs_lock")]
pub struct Grant {
    connection: Py<Connection>,
    names: Arc<[Name]>,
    token: AtomicU64,
    is_released: AtomicBool,
}

impl Grant {
    pub fn new(connection: Py<Connection>, names: Arc<[Name]>, token: Token) -> Self {
        Self { connection, names, token: token.into(), is_released: false.into() }
    }

    pub fn is_released(&self) -> bool {
        self.is_released.load(Relaxed)
    }

    fn client(&self) -> &Client {
        &self.connection.get().client
    }

    fn check_own(&self) -> PyResult<()> {
        let why = match self.is_released() {
            true => "has been released",
            false if self.connection.get().is_inherited() => "is held by the parent process",
            false => return Ok(()),
        };
        Err(raise(ErrorKind::NotHeld.because(format!("lock {} {why}", self.names[0]))))
    }

    /// For what applies to one lock.
    fn only_name(&self) -> PyResult<&Name> {
        self.check_own()?;
        match &*self.names {
            [name] => Ok(name),
            _ => Err(raise(ErrorKind::Invalid.because("that needs a grant of one lock, not of several"))),
        }
    }

    /// True if the caller is to release it.
    fn begin_release(&self) -> bool {
        !self.is_released.swap(true, Relaxed) && !self.connection.get().is_inherited()
    }

    /// The end of a `with` block.
    pub fn leave(&self, py: Python<'_>, raised: &Bound<'_, PyAny>) -> PyResult<()> {
        match self.release(py) {
            // An error of ours must not turn Ctrl-C, an exit or a cancel into something that is caught.
            Err(error)
                if !raised.is_none()
                    && !raised.is_instance_of::<PyException>()
                    && error.is_instance_of::<PyException>(py) =>
            {
                Ok(())
            }
            released => released,
        }
    }
}

/// A grant did hold its locks, so it can only have lost them.
fn as_loss(error: yfs::Error) -> yfs::Error {
    if error.kind() == ErrorKind::NotHeld { ErrorKind::Lost.because(error.to_string()) } else { error }
}

#[pymethods]
impl Grant {
    /// The fencing token: for any one lock, it is above that of every earlier grant.
    #[getter]
    fn token(&self) -> Token {
        self.token.load(Relaxed)
    }

    /// The names of its locks.
    #[getter]
    fn names<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.names.iter().map(|name| text(py, name.as_bytes())).collect()
    }

    /// The numbers of the slots that it holds, from 0; empty for a plain lock.
    #[getter]
    fn slots(&self) -> PyResult<Vec<u32>> {
        self.client().slots(self.only_name()?, self.token()).map_err(as_loss).map_err(raise)
    }

    /// Whether `check()` would pass.
    #[getter]
    fn held(&self) -> bool {
        self.check().is_ok()
    }

    /// Raises `LockLost` unless the locks are still held. It reads the clock, and sends no message.
    fn check(&self) -> PyResult<()> {
        self.check_own()?;
        for name in &*self.names {
            self.client().check(name, self.token()).map_err(as_loss).map_err(raise)?;
        }
        Ok(())
    }

    /// Frees the locks, or raises `LockLost` if they were lost first. A second call does nothing.
    pub fn release(&self, py: Python<'_>) -> PyResult<()> {
        if !self.begin_release() {
            return Ok(());
        }
        wait(py, || self.client().release(&self.names, Some(self.token())).map_err(as_loss))
    }

    /// `release()` for asyncio. Once begun, the release completes even if the task is cancelled.
    fn release_async<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("yfs_lock._aio")?.call_method1("release", (this,))
    }

    /// Changes what `Client.leader` and watchers see.
    fn set_value(&self, py: Python<'_>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let (name, value) = (self.only_name()?, convert::bytes(value)?);
        wait(py, || self.client().set_value(name, self.token(), &value).map_err(as_loss))
    }

    /// Asks the server whether anyone waits for the lock.
    fn has_waiters(&self, py: Python<'_>) -> PyResult<bool> {
        let name = self.only_name()?;
        Ok(wait(py, || self.client().waiter_count(name))? > 0)
    }

    /// Makes an exclusive hold a shared one, with the same token.
    fn downgrade(&self, py: Python<'_>) -> PyResult<()> {
        let name = self.only_name()?;
        wait(py, || self.client().downgrade(name, self.token()).map_err(as_loss))
    }

    /// Makes a shared hold an exclusive one, with a new token. After `Timeout`, or `Conflict` if
    /// another holder is upgrading, the shared hold stays.
    #[pyo3(signature = (timeout=None))]
    fn upgrade(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let (name, timeout) = (self.only_name()?, convert::seconds("timeout", timeout)?);
        wait(py, || {
            self.token.store(self.client().upgrade(name, self.token(), timeout).map_err(as_loss)?, Relaxed);
            Ok(())
        })
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        _class: &Bound<'_, PyAny>,
        raised: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        self.leave(py, raised)
    }

    fn __repr__(&self) -> String {
        format!("<yfs_lock.Grant of {:?} with token {}>", self.names, self.token())
    }

    #[getter]
    fn _connection(&self, py: Python<'_>) -> Py<Connection> {
        self.connection.clone_ref(py)
    }

    #[getter]
    fn _is_own(&self) -> bool {
        !self.is_released() && !self.connection.get().is_inherited()
    }

    fn _start_release(&self) -> PyResult<Option<Ticket>> {
        if !self.begin_release() {
            return Ok(None);
        }
        let started = self.client().start_release(&self.names, self.token());
        Ok(started.map_err(as_loss).map_err(raise)?.map(Ticket))
    }

    fn _release_in_background(&self) {
        if self.begin_release()
            && let Ok(Some(request)) = self.client().start_release(&self.names, self.token())
        {
            self.client().abandon(request, &[]);
        }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self._release_in_background();
    }
}
