//! A client in one process, and the handle that makes another after a fork.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use yfs::ErrorKind;
use yfs::lock::{Client, Finished, Name, Query, RequestId, Token};

use crate::callbacks::{self, CallbackQueue, Wanted};
use crate::convert::{self, raise};
use crate::interpreter::{self, SIGNAL_POLL, briefly, wait};
use crate::orphans::{self, Orphans};
use crate::status;

/// Names a request that was started.
#[pyclass(frozen, eq, hash, module = "yfs_lock._native")]
#[derive(PartialEq, Hash)]
pub struct StartedRequest(pub RequestId);

/// It closes when the last of its users is gone, unless it still holds a lock.
#[pyclass(frozen, weakref, module = "yfs_lock._native")]
pub struct ProcessClient {
    pub client: Arc<Client>,
    is_closing: Arc<AtomicBool>,
    /// Its close waits for a callback.
    flushes: bool,
    orphans: Mutex<Orphans>,
    generation: usize,
}

impl ProcessClient {
    fn open(py: Python<'_>, address: &str, flushes: bool) -> PyResult<Py<Self>> {
        orphans::close_idle(py);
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
        let client = Arc::new(client.map_err(raise)?);
        client.set_wait_hook(SIGNAL_POLL, interpreter::keep_waiting).map_err(raise)?;
        let (is_closing, orphans, generation) = (Arc::default(), Mutex::default(), interpreter::generation());
        Py::new(py, Self { client, is_closing, flushes, orphans, generation })
    }

    /// Takes over a grant that was dropped unreleased.
    pub fn adopt(&self, names: Arc<[Name]>, token: Token) {
        briefly(&self.orphans).add(&self.client, names, token);
    }

    pub fn is_inherited(&self) -> bool {
        self.generation != interpreter::generation()
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.is_closing.store(true, Ordering::Relaxed);
        // The close would wait for this very thread.
        if self.flushes && callbacks::runs_on_this_thread() {
            let client = self.client.clone();
            std::thread::Builder::new().spawn(move || client.close())?;
        } else {
            py.detach(|| self.client.close());
        }
        Ok(())
    }
}

impl Drop for ProcessClient {
    fn drop(&mut self) {
        let orphans = std::mem::take(&mut *briefly(&self.orphans));
        if orphans.are_any_held(&self.client) || Python::attach(|py| self.close(py)).is_err() {
            orphans.keep(self.client.clone());
        }
    }
}

#[pymethods]
impl ProcessClient {
    fn fileno(&self) -> PyResult<i32> {
        Ok(self.client.fd().map_err(raise)?.as_raw_fd())
    }

    /// The oldest request that has ended, with its token or its exception.
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<(StartedRequest, Bound<'py, PyAny>)>> {
        let Some(Finished { request, result, .. }) = self.client.next().map_err(raise)? else {
            return Ok(None);
        };
        let result = match result {
            Ok(token) => token.into_pyobject(py)?.into_any(),
            Err(error) => raise(error).into_value(py).into_bound(py).into_any(),
        };
        Ok(Some((StartedRequest(request), result)))
    }

    /// For a request that is not an acquire: `next` will not return it.
    fn abandon(&self, ticket: &StartedRequest) {
        self.client.abandon(ticket.0, &[]);
    }

    /// `next` will still return it, perhaps with a success that came first.
    fn cancel(&self, ticket: &StartedRequest) {
        // It fails only if the request has ended.
        let _ = self.client.cancel_request(ticket.0);
    }

    fn status<'py>(
        &self,
        py: Python<'py>,
        name: Option<&Bound<'py, PyAny>>,
        contended: bool,
    ) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let mut query = Query::default();
        (query.name, query.contended) = (name.map(convert::name).transpose()?, contended);
        status::every_page(py, &self.client, query)
    }

    fn loss_reason<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        token: Token,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let loss = self.client.loss_reason(&convert::name(name)?, token);
        loss.map(|loss| convert::loss(name.py(), &loss)).transpose()
    }

    /// The seconds that a holder has between a loss and the next grant.
    #[getter]
    fn loss_margin(&self) -> f64 {
        self.client.loss_margin().as_secs_f64()
    }

    fn break_lock(&self, py: Python<'_>, name: &Bound<'_, PyAny>) -> PyResult<bool> {
        let name = convert::name(name)?;
        wait(py, || match self.client.break_lock(&name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            broken => broken.map(|()| true),
        })
    }
}

/// What a `Client` and its locks share.
#[pyclass(frozen, module = "yfs_lock._native")]
pub struct ClientHandle {
    address: String,
    callbacks: Option<Wanted>,
    connection: Mutex<Py<ProcessClient>>,
    is_closed: AtomicBool,
}

fn connect(py: Python<'_>, address: &str, callbacks: Option<&Wanted>) -> PyResult<Py<ProcessClient>> {
    let connection = ProcessClient::open(py, address, callbacks.is_some_and(Wanted::has_on_return))?;
    if let Some(wanted) = callbacks {
        let ProcessClient { client, is_closing, .. } = connection.get();
        CallbackQueue::start(py, wanted, client, is_closing.clone())?;
    }
    Ok(connection)
}

#[pymethods]
impl ClientHandle {
    #[new]
    fn new(py: Python<'_>, address: String, callbacks: Option<Wanted>) -> PyResult<Self> {
        let connection = Mutex::new(connect(py, &address, callbacks.as_ref())?);
        Ok(Self { address, callbacks, connection, is_closed: AtomicBool::new(false) })
    }

    /// This process's connection. The first call in a forked child makes it.
    pub fn connection(&self, py: Python<'_>) -> PyResult<Py<ProcessClient>> {
        if self.is_closed.load(Ordering::Relaxed) {
            return Err(raise(ErrorKind::Cancelled.because("the client was closed")));
        }
        let known = briefly(&self.connection).clone_ref(py);
        if !known.get().is_inherited() {
            return Ok(known);
        }
        // Another thread may be quicker. The loser is declared first, so that it is dropped outside the mutex.
        let mut new = connect(py, &self.address, self.callbacks.as_ref())?;
        let mut current = briefly(&self.connection);
        if current.get().is_inherited() {
            std::mem::swap(&mut *current, &mut new);
        }
        Ok(current.clone_ref(py))
    }

    fn must_connect(&self) -> bool {
        briefly(&self.connection).get().is_inherited()
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.is_closed.store(true, Ordering::Relaxed);
        let connection = briefly(&self.connection).clone_ref(py);
        connection.get().close(py)
    }
}
