//! A lock server inside the Python process.

use std::sync::Mutex;

use pyo3::prelude::*;

use crate::interpreter::{briefly, wait};

/// A lock server on threads of this process, which never need the GIL.
///
/// The address is `[HOST:]PORT` or `unix:PATH`, with options such as `?state=DIR`. By default it is
/// a free port on loopback. It serves until it is closed, or no longer referred to.
#[pyclass(frozen, module = "yfs_lock")]
pub struct Server {
    /// Where it listens, in a form that `Client` takes.
    #[pyo3(get)]
    address: String,
    /// The TCP port; `None` for a Unix socket.
    #[pyo3(get)]
    port: Option<u16>,
    server: Mutex<Option<yfs::lock::Server>>,
}

#[pymethods]
impl Server {
    #[new]
    #[pyo3(signature = (address="0"))]
    fn new(py: Python<'_>, address: &str) -> PyResult<Self> {
        let server = wait(py, || yfs::lock::Server::listen(address))?;
        Ok(Self { address: server.address(), port: server.port(), server: Mutex::new(Some(server)) })
    }

    /// Stops serving, and frees the port.
    fn close(&self, py: Python<'_>) {
        let server = briefly(&self.server).take();
        py.detach(|| drop(server));
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        _class: &Bound<'_, PyAny>,
        _raised: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) {
        self.close(py);
    }
}
