//! File operations that the standard library lacks.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::checked;

/// Closes `file` and reports the error, which is how NFS tells of a full disk.
pub(crate) fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is ours, and is not used again.
    checked(unsafe { libc::close(file.into_raw_fd()) }).map(drop)
}

/// Swaps two paths in one step. Fails with `InvalidInput` on a file system that cannot.
pub(crate) fn exchange(a: &Path, b: &Path) -> io::Result<()> {
    let a = CString::new(a.as_os_str().as_bytes())?;
    let b = CString::new(b.as_os_str().as_bytes())?;
    let here = libc::AT_FDCWD;
    // SAFETY: both are C strings that outlive the call.
    checked(unsafe { libc::renameat2(here, a.as_ptr(), here, b.as_ptr(), libc::RENAME_EXCHANGE) }).map(drop)
}
