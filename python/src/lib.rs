//! `yfs_lock._native`. What must not be cut in two by a `KeyboardInterrupt`, or must be quick, is here;
//! the rest of the package is Python.

mod callbacks;
mod convert;
mod interpreter;

mod connection;
mod grant;
mod lock;
mod orphans;
mod owners;
mod server;
mod status;
mod watch;

use std::path::PathBuf;

use pyo3::prelude::*;

/// Names the `lock_server` that serves `local:` addresses.
#[pyfunction]
fn set_server_program(program: PathBuf) {
    yfs::lock::local::set_program(program);
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        callbacks::{CallbackQueue, CallbackRun},
        connection::{ClientHandle, ProcessClient, StartedRequest},
        grant::BaseGrant,
        interpreter::gevent,
        lock::BaseLock,
        server::Server,
        set_server_program,
        watch::BaseWatch,
    };
    use pyo3::prelude::*;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::interpreter::prepare(module.py(), super::orphans::close_all)
    }
}
