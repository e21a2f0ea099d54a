//! Names, times and errors, from Python and to it.

use std::time::Duration;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyInt, PyString};
use yfs::ErrorKind;
use yfs::lock::Name;

/// Text is UTF-8, and the surrogates of `os.fsdecode` stand for the bytes that are not.
pub fn bytes(text: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    if let Ok(bytes) = text.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    let Ok(string) = text.cast::<PyString>() else {
        return Err(PyTypeError::new_err(format!("expected str or bytes, not {}", text.get_type().name()?)));
    };
    match string.to_str() {
        Ok(valid) => Ok(valid.into()),
        Err(_) => bytes(&string.call_method1("encode", ("utf-8", "surrogateescape"))?),
    }
}

pub fn text<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    PyBytes::new(py, bytes).call_method1("decode", ("utf-8", "surrogateescape"))
}

pub fn name(name: &Bound<'_, PyAny>) -> PyResult<Name> {
    if name.is_instance_of::<PyInt>() && !name.is_instance_of::<PyBool>() {
        return Ok(name.extract::<u64>()?.into());
    }
    Ok(bytes(name)?.as_slice().into())
}

/// `None` is for ever.
pub fn seconds(what: &str, seconds: Option<f64>) -> PyResult<Duration> {
    match seconds {
        None => Ok(Duration::MAX),
        Some(seconds) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        Some(bad) => {
            Err(PyValueError::new_err(format!("{what} must be 0 or more seconds, or None, not {bad}")))
        }
    }
}

/// The exception for it, from `yfs_lock._errors`.
pub fn raise(error: yfs::Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Retry => "Timeout",
        ErrorKind::Lost => "LockLost",
        ErrorKind::NotHeld => "NotHeld",
        ErrorKind::Unreachable | ErrorKind::Timeout | ErrorKind::Standby | ErrorKind::Store => "Unavailable",
        ErrorKind::Denied => "Denied",
        ErrorKind::Invalid | ErrorKind::Limit => "Invalid",
        ErrorKind::Conflict | ErrorKind::Deadlock => "Conflict",
        _ => "Error",
    };
    Python::attach(|py| {
        let exception = py.import("yfs_lock._errors").and_then(|errors| {
            let exception = errors.getattr(class)?.call1((error.to_string(),))?;
            exception.setattr("code", error.kind().code())?;
            Ok(exception)
        });
        exception.map_or_else(|failure| failure, PyErr::from_value)
    })
}
