//! A client in one process, and the handle that makes another after a fork.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use yfs::ErrorKind;
use yfs::lock::{Client, Finished, LockStatus, Mode, Party, Query, RequestId};

use crate::convert::{self, raise, text};
use crate::interpreter::{self, SIGNAL_POLL, briefly, wait};
use crate::losses::Losses;

/// Names a request that was started.
#[pyclass(frozen, eq, hash, module = "yfs_lock._native")]
#[derive(PartialEq, Hash)]
pub struct Ticket(pub RequestId);

/// It closes when the last of its users is gone.
#[pyclass(frozen, module = "yfs_lock._native")]
pub struct Connection {
    pub client: Client,
    is_closing: Arc<AtomicBool>,
    generation: usize,
}

impl Connection {
    fn open(py: Python<'_>, address: &str) -> PyResult<Py<Self>> {
        // On a thread, so that Ctrl-C need not wait for a silent server.
        let ((sender, mut receiver), address) = (channel(), address.to_owned());
        let thread = std::thread::Builder::new().spawn(move || _ = sender.send(Client::connect(&address)))?;
        let client = loop {
            let receiver = &mut receiver;
            match py.detach(move || receiver.recv_timeout(SIGNAL_POLL)) {
                Ok(client) => break client,
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                Err(RecvTimeoutError::Disconnected) => break Err(ErrorKind::Internal.into()),
            }
        };
        let _ = py.detach(|| thread.join());
        let client = client.map_err(raise)?;
        client.set_wait_hook(SIGNAL_POLL, interpreter::keep_waiting).map_err(raise)?;
        Py::new(py, Self { client, is_closing: Arc::default(), generation: interpreter::generation() })
    }

    pub fn is_inherited(&self) -> bool {
        self.generation != interpreter::generation()
    }

    fn close(&self, py: Python<'_>) {
        self.is_closing.store(true, Ordering::Relaxed);
        py.detach(|| self.client.close());
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        Python::attach(|py| self.close(py));
    }
}

#[pymethods]
impl Connection {
    fn fileno(&self) -> PyResult<i32> {
        Ok(self.client.fd().map_err(raise)?.as_raw_fd())
    }

    /// The oldest request that has ended, with its token or its exception.
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<(Ticket, Bound<'py, PyAny>)>> {
        let Some(Finished { request, result, .. }) = self.client.next().map_err(raise)? else {
            return Ok(None);
        };
        let result = match result {
            Ok(token) => token.into_pyobject(py)?.into_any(),
            Err(error) => raise(error).into_value(py).into_bound(py).into_any(),
        };
        Ok(Some((Ticket(request), result)))
    }

    /// For a request that is not an acquire: `next` will not return it.
    fn abandon(&self, ticket: &Ticket) {
        self.client.abandon(ticket.0, &[]);
    }

    fn status<'py>(
        &self,
        py: Python<'py>,
        name: Option<&Bound<'py, PyAny>>,
        contended: bool,
    ) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let (mut query, mut locks) = (Query::default(), Vec::new());
        (query.name, query.contended) = (name.map(convert::name).transpose()?, contended);
        loop {
            let page = wait(py, || self.client.status(&query))?;
            for lock in &page {
                locks.push(lock_fields(py, lock)?);
            }
            match page.last() {
                Some(last) if query.name.is_none() => query.after = Some(last.name.clone()),
                _ => return Ok(locks),
            }
        }
    }

    fn break_lock(&self, py: Python<'_>, name: &Bound<'_, PyAny>) -> PyResult<bool> {
        let name = convert::name(name)?;
        wait(py, || match self.client.break_lock(&name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            broken => broken.map(|()| true),
        })
    }
}

fn lock_fields<'py>(py: Python<'py>, lock: &LockStatus) -> PyResult<Bound<'py, PyDict>> {
    let parties =
        |all: &[Party]| all.iter().map(|party| party_fields(py, party)).collect::<PyResult<Vec<_>>>();
    let fields = PyDict::new(py);
    fields.set_item("name", text(py, lock.name.as_bytes())?)?;
    fields.set_item("holders", parties(&lock.holders)?)?;
    fields.set_item("waiters", parties(&lock.waiters)?)?;
    fields.set_item("holder_count", lock.holder_count)?;
    fields.set_item("waiter_count", lock.waiter_count)?;
    Ok(fields)
}

fn party_fields<'py>(py: Python<'py>, party: &Party) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    fields.set_item("client", party.client)?;
    fields.set_item("host", text(py, &party.host)?)?;
    fields.set_item("pid", party.pid)?;
    fields.set_item("label", text(py, &party.label)?)?;
    fields.set_item("shared", party.mode == Mode::Shared)?;
    fields.set_item("age", party.age.as_secs_f64())?;
    fields.set_item("token", party.token)?;
    fields.set_item("slots", &party.slots)?;
    fields.set_item("value", text(py, &party.value)?)?;
    Ok(fields)
}

/// What a `Client` and its locks share.
#[pyclass(frozen, module = "yfs_lock._native")]
pub struct Handle {
    address: String,
    /// Is given the losses of each connection.
    listen: Option<Py<PyAny>>,
    connection: Mutex<Py<Connection>>,
    is_closed: AtomicBool,
}

fn connect(py: Python<'_>, address: &str, listen: Option<&Py<PyAny>>) -> PyResult<Py<Connection>> {
    let connection = Connection::open(py, address)?;
    if let Some(listen) = listen {
        let Connection { client, is_closing, .. } = connection.get();
        listen.call1(py, (Losses::of(client, is_closing.clone())?,))?;
    }
    Ok(connection)
}

#[pymethods]
impl Handle {
    #[new]
    fn new(py: Python<'_>, address: String, listen: Option<Py<PyAny>>) -> PyResult<Self> {
        let connection = Mutex::new(connect(py, &address, listen.as_ref())?);
        Ok(Self { address, listen, connection, is_closed: AtomicBool::new(false) })
    }

    /// This process's connection. The first call in a forked child makes it.
    pub fn connection(&self, py: Python<'_>) -> PyResult<Py<Connection>> {
        if self.is_closed.load(Ordering::Relaxed) {
            return Err(raise(ErrorKind::Cancelled.because("the client was closed")));
        }
        if self.must_connect() {
            let mut new = connect(py, &self.address, self.listen.as_ref())?;
            // Another thread may have been quicker. The loser is dropped outside the mutex.
            if self.must_connect() {
                std::mem::swap(&mut *briefly(&self.connection), &mut new);
            }
        }
        Ok(briefly(&self.connection).clone_ref(py))
    }

    fn must_connect(&self) -> bool {
        briefly(&self.connection).get().is_inherited()
    }

    fn close(&self, py: Python<'_>) {
        self.is_closed.store(true, Ordering::Relaxed);
        let connection = briefly(&self.connection).clone_ref(py);
        connection.get().close(py);
    }
}
