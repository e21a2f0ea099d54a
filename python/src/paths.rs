//! Where a `FileLock`'s path leads. It is asked at every acquire, and Python's `realpath` would cost
//! more than the lock.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// The folder, with no link in it; the file's name; and the folder's mode and group.
type Place = (OsString, OsString, u32, u32);

/// The file need not exist. Its folder is made if it is missing.
#[pyfunction]
pub fn locate(py: Python<'_>, path: PathBuf) -> PyResult<Place> {
    let cause = match find(path.clone()) {
        Ok(place) => return Ok(place),
        Err(cause) => cause,
    };
    let Some(number) = cause.raw_os_error() else { return Err(PyValueError::new_err("embedded null byte")) };
    let words: String = py.import("os")?.call_method1("strerror", (number,))?.extract()?;
    Err(PyOSError::new_err((number, words, path.into_os_string())))
}

fn find(mut path: PathBuf) -> io::Result<Place> {
    for _ in 0..MAX_LINKS {
        match fs::symlink_metadata(&path) {
            Ok(file) if file.is_symlink() => path = path.with_file_name(fs::read_link(&path)?),
            Ok(file) if file.is_dir() => return Err(io::Error::from_raw_os_error(libc::EISDIR)),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
            _ => return place_of(&path),
        }
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}

fn place_of(path: &Path) -> io::Result<Place> {
    let name = path.file_name().ok_or_else(|| io::Error::from_raw_os_error(libc::ENOENT))?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if !folder.exists() {
        fs::create_dir_all(folder)?;
    }
    let facts = fs::metadata(folder)?;
    Ok((fs::canonicalize(folder)?.into(), name.into(), facts.mode(), facts.gid()))
}
