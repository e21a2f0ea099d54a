//! `yfs_lock._native`. What must not be cut in two by a `KeyboardInterrupt`, or must be quick, is here;
//! the rest of the package is Python.

mod convert;
mod interpreter;
mod losses;

mod connection;
mod grant;
mod lock;
mod paths;
mod server;
mod watch;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use yfs::lock::local;

/// Names the command that serves `local:` addresses.
#[pyfunction]
fn set_server_program(program: PathBuf, arguments: Vec<OsString>) {
    local::set_program(program, arguments);
}

/// The whole of that command. It forks, and the process must exit with the result.
#[pyfunction]
fn serve(arguments: Vec<OsString>) -> u8 {
    local::serve(&arguments)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        connection::{Connection, Handle, Ticket},
        grant::Grant,
        interpreter::after_fork,
        lock::BaseLock,
        losses::{Loss, Losses},
        paths::locate,
        serve,
        server::Server,
        set_server_program,
        watch::BaseWatch,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
