//! The wording of errors that every stage gives.

use std::io;
use std::path::Path;

use crate::Error;

/// Turns an I/O error into one that names the path.
pub fn cannot(action: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::system(format_args!("{action} {path:?}"), cause)
}

pub fn no_thread(cause: io::Error) -> Error {
    Error::system("start a thread", cause)
}
