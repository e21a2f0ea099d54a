//! An embeddable lock service and at-most-once RPC library.

mod error;

pub use error::{Error, ErrorKind, Result};
