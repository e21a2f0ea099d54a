//! What to ask for, and the grants that came of it.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyTuple};
use yfs::ErrorKind;
use yfs::lock::{Guard, Mode, Name, Request, Token};

use crate::connection::{ClientHandle, ProcessClient, StartedRequest};
use crate::convert::{self, raise, text};
use crate::grant::BaseGrant;
use crate::interpreter::{calling_frame, gevent, wait_or_undo};
use crate::owners::{Acquired, Blocks};

type Seconds<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

#[pyclass(frozen, subclass, module = "yfs_lock._native")]
pub struct BaseLock {
    #[pyo3(get, name = "_handle")]
    handle: Py<ClientHandle>,
    request: Request,
    pub names: Arc<[Name]>,
    blocks: Blocks,
    acquired: Acquired,
}

impl BaseLock {
    fn with_timeout(&self, timeout: Seconds) -> PyResult<Request> {
        match timeout {
            None => Ok(self.request.clone()),
            Some(_) => Ok(self.request.clone().timeout(convert::duration("timeout", timeout)?)),
        }
    }

    fn obtain<'py>(this: &Bound<'py, Self>, timeout: Seconds<'_, 'py>) -> PyResult<Bound<'py, BaseGrant>> {
        let (py, lock) = (this.py(), this.get());
        if let Some(gevent) = gevent(py)? {
            return Ok(gevent.call_method1(intern!(py, "acquire"), (this, timeout))?.cast_into()?);
        }
        let changed = timeout.map(|_| lock.with_timeout(timeout)).transpose()?;
        let request = changed.as_ref().unwrap_or(&lock.request);
        let connection = lock.handle.get().connection(py)?;
        let client = &connection.get().client;
        let decline = |token| _ = client.decline(&lock.names, token);
        // Letting go of the GIL would take longer than a kept grant does, and far longer if another thread wants it.
        let token = match client.take_kept(request) {
            Some(token) => token,
            None => wait_or_undo(py, || client.request(request).map(Guard::keep), decline)?,
        };
        BaseGrant::create(this, connection, token)
    }
}

#[pymethods]
impl BaseLock {
    #[new]
    fn new(
        handle: Py<ClientHandle>,
        locks: (Bound<'_, PyTuple>, Bound<'_, PyAny>),
        timeout: Seconds,
        slots: Option<(u32, u32)>,
        value: Option<&Bound<'_, PyAny>>,
        at_least: Seconds,
        at_most: Seconds,
    ) -> PyResult<Self> {
        let (names, shared) = locks;
        let mut request = Request::new().timeout(convert::duration("timeout", timeout)?);
        for name in &names {
            let is_shared = match shared.cast::<PyBool>() {
                Ok(all) => all.is_true(),
                Err(_) => shared.contains(&name)?,
            };
            let name = convert::name(&name)?;
            request = match slots {
                Some((count, take)) => request.slots(name, count, take),
                None => request.lock(name, if is_shared { Mode::Shared } else { Mode::Exclusive }),
            };
        }
        if let Some(value) = value {
            request = request.value(convert::bytes(value)?);
        }
        if at_least.is_some() {
            request = request.at_least(convert::duration("at_least", at_least)?);
        }
        if at_most.is_some() {
            request = request.at_most(convert::duration("at_most", at_most)?);
        }
        if names.is_empty() {
            return Err(raise(ErrorKind::Invalid.because("name at least one lock")));
        }
        let names = request.names().cloned().collect();
        Ok(Self { handle, request, names, blocks: Blocks::default(), acquired: Acquired::default() })
    }

    /// Releases what `acquire()` obtained: the latest grant of this thread or task, or else the oldest.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        let Some(grant) = self.acquired.pop(py) else {
            let why = format!("lock {} was not acquired through this object", self.names[0]);
            return Err(raise(ErrorKind::NotHeld.because(why)));
        };
        BaseGrant::release_and_drop(grant.into_bound(py))
    }

    fn __enter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, BaseGrant>> {
        let grant = Self::obtain(this, None)?;
        this.get()._enter(calling_frame(this.py()), &grant)?;
        Ok(grant)
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        _class: &Bound<'_, PyAny>,
        raised: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let grant = self.blocks.leave(&calling_frame(py))?.into_bound(py);
        BaseGrant::leave(BaseGrant::release_and_drop(grant), raised)
    }

    fn __repr__(&self) -> String {
        format!("<yfs_lock.Lock {:?}>", self.names)
    }

    #[getter]
    fn _names<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.names.iter().map(|name| text(py, name.as_bytes())).collect()
    }

    fn _acquire<'py>(this: &Bound<'py, Self>, timeout: Seconds<'_, 'py>) -> PyResult<Bound<'py, BaseGrant>> {
        let grant = Self::obtain(this, timeout)?;
        this.get()._keep(grant.clone());
        Ok(grant)
    }

    fn _keep(&self, grant: Bound<'_, BaseGrant>) {
        self.acquired.push(grant);
    }

    fn _enter(&self, frame: Bound<'_, PyAny>, grant: &Bound<'_, BaseGrant>) -> PyResult<()> {
        self.blocks.enter(frame, grant).inspect_err(|_| grant.get().decline())
    }

    fn _leave(&self, frame: &Bound<'_, PyAny>) -> PyResult<Py<BaseGrant>> {
        self.blocks.leave(frame)
    }

    fn _start(&self, connection: &ProcessClient, timeout: Seconds) -> PyResult<StartedRequest> {
        connection.client.start_request(&self.with_timeout(timeout)?).map(StartedRequest).map_err(raise)
    }

    fn _abandon(&self, connection: &ProcessClient, ticket: &StartedRequest) {
        connection.client.abandon(ticket.0, &self.names);
    }

    fn _decline(&self, connection: &ProcessClient, token: Token) {
        // It fails only if the locks are gone already.
        let _ = connection.client.decline(&self.names, token);
    }
}
