//! Following who holds a lock.

use std::sync::{Mutex, MutexGuard};

use pyo3::prelude::*;
use yfs::ErrorKind;
use yfs::lock::{Leader, Token, Watch};

use crate::connection::{ProcessClient, StartedRequest};
use crate::convert::{self, raise, text};
use crate::interpreter::wait;

type Fields<'py> = Option<(Token, Bound<'py, PyAny>)>;

fn fields(py: Python<'_>, leader: Option<Leader>) -> PyResult<Fields<'_>> {
    leader.map(|leader| Ok((leader.token, text(py, &leader.value)?))).transpose()
}

#[pyclass(frozen, module = "yfs_lock._native")]
pub struct BaseWatch(Mutex<Watch>);

impl BaseWatch {
    fn watch(&self) -> yfs::Result<MutexGuard<'_, Watch>> {
        self.0.try_lock().map_err(|_| ErrorKind::Invalid.because("another thread waits on this watch"))
    }
}

#[pymethods]
impl BaseWatch {
    #[new]
    fn new(name: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(Mutex::new(Watch::new(convert::name(name)?))))
    }

    fn wait<'py>(
        &self,
        py: Python<'py>,
        connection: &ProcessClient,
        timeout: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Fields<'py>> {
        let timeout = convert::duration("timeout", timeout)?;
        fields(py, wait(py, || connection.client.next_leader(&mut *self.watch()?, timeout))?)
    }

    fn start(
        &self,
        connection: &ProcessClient,
        timeout: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<StartedRequest> {
        let timeout = convert::duration("timeout", timeout)?;
        let started = self.watch().and_then(|mut watch| connection.client.start_watch(&mut watch, timeout));
        started.map(StartedRequest).map_err(raise)
    }

    /// What the request that `start` began has heard.
    fn leader<'py>(&self, py: Python<'py>) -> PyResult<Fields<'py>> {
        let leader = self.watch().map_err(raise)?.leader();
        fields(py, leader)
    }
}
