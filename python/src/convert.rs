//! Names, times and errors, from Python and to it.

use std::time::Duration;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyInt, PyString};
use yfs::ErrorKind;
use yfs::lock::{Loss, LossCause, Name};

/// Text is UTF-8, and the surrogates of `os.fsdecode` stand for the bytes that are not. A path or a
/// UUID stands for its text.
pub fn bytes(text: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    if let Ok(bytes) = text.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    let Ok(string) = text.cast::<PyString>() else {
        return bytes(&spelling(text)?);
    };
    match string.to_str() {
        Ok(valid) => Ok(valid.into()),
        Err(_) => bytes(&string.call_method1("encode", ("utf-8", "surrogateescape"))?),
    }
}

fn spelling<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    if object.hasattr("__fspath__")? {
        return py.import("os")?.call_method1("fspath", (object,));
    }
    if object.is_instance(&py.import("uuid")?.getattr("UUID")?)? {
        return Ok(object.str()?.into_any());
    }
    let class = object.get_type().name()?;
    Err(PyTypeError::new_err(format!("expected str, bytes, a path or a UUID, not {class}")))
}

pub fn text<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    PyBytes::new(py, bytes).call_method1("decode", ("utf-8", "surrogateescape"))
}

pub fn name(name: &Bound<'_, PyAny>) -> PyResult<Name> {
    if let Some(valid) = name.cast::<PyString>().ok().and_then(|string| string.to_str().ok()) {
        return Ok(valid.into());
    }
    if name.is_instance_of::<PyInt>() && !name.is_instance_of::<PyBool>() {
        let digits = name.py().get_type::<PyInt>().call_method1("__repr__", (name,))?;
        return Ok(bytes(&digits)?.as_slice().into());
    }
    Ok(bytes(name)?.as_slice().into())
}

/// A number of seconds, or a `timedelta`. `None` is for ever.
pub fn duration(what: &str, time: Option<&Bound<'_, PyAny>>) -> PyResult<Duration> {
    let Some(time) = time else { return Ok(Duration::MAX) };
    let seconds: f64 = match time.extract() {
        Ok(seconds) if !time.is_instance_of::<PyBool>() => seconds,
        _ if time.hasattr("total_seconds")? => time.call_method0("total_seconds")?.extract()?,
        _ => return Err(PyTypeError::new_err(format!("{what} is seconds or a timedelta, not {time:?}"))),
    };
    if seconds < 0.0 || seconds.is_nan() {
        return Err(PyValueError::new_err(format!(
            "{what} must be 0 or more seconds, or None, not {seconds}"
        )));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// A `yfs_lock.Loss`.
pub fn loss<'py>(py: Python<'py>, loss: &Loss) -> PyResult<Bound<'py, PyAny>> {
    let cause = match loss.cause() {
        LossCause::Broken => "broken",
        LossCause::Forgotten => "forgotten",
        LossCause::NotRenewed => "not_renewed",
        _ => "other",
    };
    py.import("yfs_lock._errors")?.call_method1("Loss", (cause, loss.to_string()))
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
