//! What to ask for, and the grants that came of it.

use std::sync::{Arc, Mutex};

use pyo3::intern;
use pyo3::prelude::*;
use yfs::ErrorKind;
use yfs::lock::{Guard, Mode, Name, Request, Token};

use crate::connection::{Connection, Handle, Ticket};
use crate::convert::{self, raise};
use crate::grant::Grant;
use crate::interpreter::{briefly, wait_or_undo};

/// A thread, a generator or a task.
type Owner = usize;

fn this_thread() -> Owner {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Blocks nest within a thread, but those of its generators end in any order.
fn this_block(py: Python<'_>) -> Owner {
    const GENERATOR_FLAGS: u32 = 0x20 | 0x200;
    let generator = || -> PyResult<Option<Owner>> {
        let frame = py.import(intern!(py, "sys"))?.call_method0(intern!(py, "_getframe"))?;
        let flags: u32 = frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_flags"))?.extract()?;
        Ok((flags & GENERATOR_FLAGS != 0).then_some(frame.as_ptr().addr()))
    };
    // A caller that is not Python code has no frame.
    generator().ok().flatten().unwrap_or_else(this_thread)
}

/// The grants that one object has given out, since many threads or tasks may use it at once.
#[derive(Default)]
struct Grants(Mutex<Vec<(Owner, Py<Grant>)>>);

impl Grants {
    fn push(&self, owner: Owner, grant: Py<Grant>) {
        briefly(&self.0).push((owner, grant));
    }

    /// The owner's latest. One that has none, such as a thread that releases for another, gets the oldest.
    fn pop(&self, owner: Owner) -> Option<Py<Grant>> {
        let mut grants = briefly(&self.0);
        let index = grants.iter().rposition(|(other, _)| *other == owner).unwrap_or(0);
        if grants.is_empty() { None } else { Some(grants.remove(index).1) }
    }

    fn forget_released(&self) {
        // Dropped outside the mutex, since the last user of a connection lets go of the GIL.
        let _released: Vec<_> =
            briefly(&self.0).extract_if(.., |(_, grant)| grant.get().is_released()).collect();
    }
}

#[pyclass(frozen, subclass, module = "yfs_lock._native")]
pub struct BaseLock {
    #[pyo3(get, name = "_handle")]
    handle: Py<Handle>,
    request: Request,
    names: Arc<[Name]>,
    in_blocks: Grants,
    acquired: Grants,
}

impl BaseLock {
    fn with_timeout(&self, timeout: Option<f64>) -> PyResult<Request> {
        match timeout {
            None => Ok(self.request.clone()),
            Some(_) => Ok(self.request.clone().timeout(convert::seconds("timeout", timeout)?)),
        }
    }

    fn obtain(&self, py: Python<'_>, request: &Request) -> PyResult<Py<Grant>> {
        let connection = self.handle.get().connection(py)?;
        let client = &connection.get().client;
        let decline = |token| _ = client.decline(&self.names, token);
        let token = wait_or_undo(py, || client.request(request).map(Guard::keep), decline)?;
        Py::new(py, self._granted(connection, token))
    }

    fn not_held(&self) -> PyErr {
        raise(
            ErrorKind::NotHeld
                .because(format!("lock {} was not acquired through this object", self.names[0])),
        )
    }
}

#[pymethods]
impl BaseLock {
    #[new]
    fn new(
        handle: Py<Handle>,
        locks: Vec<(Bound<'_, PyAny>, bool)>,
        timeout: Option<f64>,
        slots: Option<(u32, u32)>,
        value: Option<&Bound<'_, PyAny>>,
        at_least: Option<f64>,
    ) -> PyResult<Self> {
        let mut request = Request::new().timeout(convert::seconds("timeout", timeout)?);
        for (name, is_shared) in &locks {
            let name = convert::name(name)?;
            request = match slots {
                Some((count, take)) => request.slots(name, count, take),
                None => request.lock(name, if *is_shared { Mode::Shared } else { Mode::Exclusive }),
            };
        }
        if let Some(value) = value {
            request = request.value(convert::bytes(value)?);
        }
        if at_least.is_some() {
            request = request.at_least(convert::seconds("at_least", at_least)?);
        }
        if locks.is_empty() {
            return Err(raise(ErrorKind::Invalid.because("name at least one lock")));
        }
        let names = request.names().cloned().collect();
        Ok(Self { handle, request, names, in_blocks: Grants::default(), acquired: Grants::default() })
    }

    /// Waits for the locks, or raises `Timeout`. A timeout here takes the place of the lock's own.
    #[pyo3(signature = (timeout=None))]
    fn acquire(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<Grant>> {
        let grant = self.obtain(py, &self.with_timeout(timeout)?)?;
        self._keep(grant.clone_ref(py));
        Ok(grant)
    }

    /// Releases what `acquire()` obtained: this thread's latest grant, or else the oldest.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        self.acquired.forget_released();
        self.acquired.pop(this_thread()).ok_or_else(|| self.not_held())?.get().release(py)
    }

    fn __enter__(&self, py: Python<'_>) -> PyResult<Py<Grant>> {
        let block = this_block(py);
        let grant = self.obtain(py, &self.request)?;
        self.in_blocks.push(block, grant.clone_ref(py));
        Ok(grant)
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        _class: &Bound<'_, PyAny>,
        raised: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        self._leave(this_block(py))?.get().leave(py, raised)
    }

    fn __repr__(&self) -> String {
        format!("<yfs_lock.Lock {:?}>", self.names)
    }

    fn _keep(&self, grant: Py<Grant>) {
        self.acquired.forget_released();
        self.acquired.push(this_thread(), grant);
    }

    fn _enter(&self, owner: Owner, grant: Py<Grant>) {
        self.in_blocks.push(owner, grant);
    }

    fn _leave(&self, owner: Owner) -> PyResult<Py<Grant>> {
        self.in_blocks.pop(owner).ok_or_else(|| self.not_held())
    }

    fn _start(&self, connection: &Connection, timeout: Option<f64>) -> PyResult<Ticket> {
        connection.client.start_request(&self.with_timeout(timeout)?).map(Ticket).map_err(raise)
    }

    fn _granted(&self, connection: Py<Connection>, token: Token) -> Grant {
        Grant::new(connection, self.names.clone(), token)
    }

    fn _abandon(&self, connection: &Connection, ticket: &Ticket) {
        connection.client.abandon(ticket.0, &self.names);
    }

    fn _decline(&self, connection: &Connection, token: Token) {
        // It fails only if the locks are gone already.
        let _ = connection.client.decline(&self.names, token);
    }
}
