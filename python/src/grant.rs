//! Locks that are held.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use yfs::ErrorKind;
use yfs::lock::{Client, Name, Token};

use crate::connection::{ProcessClient, StartedRequest};
use crate::convert::{self, raise, text};
use crate::interpreter::{gevent, is_only_reference, wait};
use crate::lock::BaseLock;

#[pyclass(frozen, subclass, module = "yfs_lock._native")]
pub struct BaseGrant {
    #[pyo3(get, name = "_connection")]
    connection: Py<ProcessClient>,
    names: Arc<[Name]>,
    token: AtomicU64,
    is_token_read: AtomicBool,
    is_released: AtomicBool,
}

impl BaseGrant {
    /// Makes a `yfs_lock.Grant`.
    pub fn create<'py>(
        lock: &Bound<'py, BaseLock>,
        connection: Py<ProcessClient>,
        token: Token,
    ) -> PyResult<Bound<'py, Self>> {
        let class = lock.getattr(intern!(lock.py(), "_grant_class"))?;
        Ok(class.call1((lock, connection, token))?.cast_into()?)
    }

    pub fn is_released(&self) -> bool {
        self.is_released.load(Relaxed)
    }

    pub fn is_inherited(&self) -> bool {
        self.connection.get().is_inherited()
    }

    fn token(&self) -> Token {
        self.token.load(Relaxed)
    }

    fn client(&self) -> &Client {
        &self.connection.get().client
    }

    fn check_own(&self) -> PyResult<()> {
        let why = match self.is_released() {
            true => "has been released",
            false if self.is_inherited() => "is held by the parent process",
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
        !self.is_released.swap(true, Relaxed) && !self.is_inherited()
    }

    /// Gives back a grant that the program never saw.
    pub fn decline(&self) {
        if self.begin_release() {
            // It fails only if the locks are gone already.
            let _ = self.client().decline(&self.names, self.token());
        }
    }

    /// For a lock object that lets go of its grant. If nothing else refers to that, nobody can ask for its
    /// token any more.
    pub fn release_and_drop(this: Bound<'_, Self>) -> PyResult<()> {
        let is_unread = is_only_reference(&this) && !this.get().is_token_read.load(Relaxed);
        Self::release_as(&this, is_unread)
    }

    fn release_as(this: &Bound<'_, Self>, is_unread: bool) -> PyResult<()> {
        let (py, grant) = (this.py(), this.get());
        if let Some(gevent) = gevent(py)? {
            return gevent.call_method1(intern!(py, "release"), (this,)).map(drop);
        }
        if !grant.begin_release() || grant.client().put_back(&grant.names, grant.token(), is_unread) {
            return Ok(());
        }
        grant.wait(py, || grant.client().release(&grant.names, Some(grant.token())))
    }

    /// What the end of a `with` block makes of its release.
    pub fn leave(released: PyResult<()>, raised: &Bound<'_, PyAny>) -> PyResult<()> {
        match released {
            // An error of ours must not turn Ctrl-C, an exit or a cancel into something that is caught.
            Err(error)
                if !raised.is_none()
                    && !raised.is_instance_of::<PyException>()
                    && error.is_instance_of::<PyException>(raised.py()) =>
            {
                Ok(())
            }
            released => released,
        }
    }

    /// Makes a call about this grant that may block.
    fn wait<T: Send>(&self, py: Python<'_>, call: impl FnOnce() -> yfs::Result<T> + Send) -> PyResult<T> {
        wait(py, || Ok(call()))?.map_err(|error| self.raise(py, error))
    }

    /// A grant did hold its locks, so if it does not now, it has lost them.
    fn raise(&self, py: Python<'_>, error: yfs::Error) -> PyErr {
        if !matches!(error.kind(), ErrorKind::Lost | ErrorKind::NotHeld) {
            return raise(error);
        }
        for name in &*self.names {
            if let Some(loss) = self.client().loss_reason(name, self.token()) {
                let lost = raise(ErrorKind::Lost.because(format!("lock {name} was lost: {loss}")));
                let explained =
                    convert::loss(py, &loss).and_then(|loss| lost.value(py).setattr("reason", loss));
                return explained.err().unwrap_or(lost);
            }
        }
        raise(ErrorKind::Lost.because(error.to_string()))
    }
}

#[pymethods]
impl BaseGrant {
    #[new]
    fn new(lock: &BaseLock, connection: Py<ProcessClient>, token: Token) -> Self {
        let (names, token) = (lock.names.clone(), token.into());
        Self { connection, names, token, is_token_read: false.into(), is_released: false.into() }
    }

    /// The fencing token: for any one lock, it is above that of every earlier grant.
    #[getter(token)]
    fn read_token(&self) -> Token {
        self.is_token_read.store(true, Relaxed);
        self.token.load(Relaxed)
    }

    /// The names of its locks.
    #[getter]
    fn names<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.names.iter().map(|name| text(py, name.as_bytes())).collect()
    }

    /// The numbers of the slots that it holds, from 0; empty for a plain lock.
    #[getter]
    fn slots(&self, py: Python<'_>) -> PyResult<Vec<u32>> {
        self.client().slots(self.only_name()?, self.token()).map_err(|error| self.raise(py, error))
    }

    /// Whether `check()` would pass.
    #[getter]
    fn held(&self, py: Python<'_>) -> bool {
        self.check(py).is_ok()
    }

    /// Raises `LockLost` unless the locks are still held. It sends no message.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.check_own()?;
        for name in &*self.names {
            self.client().check(name, self.token()).map_err(|error| self.raise(py, error))?;
        }
        Ok(())
    }

    /// Frees the locks, or raises `LockLost` if they were lost first. A second call does nothing.
    fn release(this: &Bound<'_, Self>) -> PyResult<()> {
        Self::release_as(this, false)
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __exit__(
        this: &Bound<'_, Self>,
        _class: &Bound<'_, PyAny>,
        raised: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        Self::leave(Self::release(this), raised)
    }

    fn __repr__(&self) -> String {
        format!("<yfs_lock.Grant of {:?} with token {}>", self.names, self.read_token())
    }

    fn _set_value(&self, py: Python<'_>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let (name, value) = (self.only_name()?, convert::bytes(value)?);
        self.wait(py, || self.client().set_value(name, self.token(), &value))
    }

    fn _has_waiters(&self, py: Python<'_>) -> PyResult<bool> {
        let name = self.only_name()?;
        Ok(wait(py, || self.client().waiter_count(name))? > 0)
    }

    fn _downgrade(&self, py: Python<'_>) -> PyResult<()> {
        let name = self.only_name()?;
        self.wait(py, || self.client().downgrade(name, self.token()))
    }

    fn _upgrade(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let (name, timeout) = (self.only_name()?, convert::duration("timeout", timeout)?);
        self.wait(py, || {
            self.client().upgrade(name, self.token(), timeout).map(|token| self._upgraded(token))
        })
    }

    fn _start_upgrade(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<StartedRequest> {
        let (name, timeout) = (self.only_name()?, convert::duration("timeout", timeout)?);
        let started = self.client().start_upgrade(name, self.token(), timeout);
        started.map(StartedRequest).map_err(|error| self.raise(py, error))
    }

    fn _upgraded(&self, token: Token) {
        self.token.store(token, Relaxed);
        // A release that crossed the upgrade named the old token.
        if self.is_released() {
            let _ = self.client().decline(&self.names, token);
        }
    }

    #[getter]
    fn _is_own(&self) -> bool {
        !self.is_released() && !self.is_inherited()
    }

    fn _start_release(&self, py: Python<'_>) -> PyResult<Option<StartedRequest>> {
        if !self.begin_release() {
            return Ok(None);
        }
        let started = self.client().start_release(&self.names, self.token());
        Ok(started.map_err(|error| self.raise(py, error))?.map(StartedRequest))
    }

    fn _release_in_background(&self) {
        if self.begin_release()
            && let Ok(Some(request)) = self.client().start_release(&self.names, self.token())
        {
            self.client().abandon(request, &[]);
        }
    }
}

impl Drop for BaseGrant {
    fn drop(&mut self) {
        if self._is_own() {
            self.connection.get().adopt(self.names.clone(), self.token());
        }
    }
}
