//! An embeddable lock service and at-most-once RPC library.

mod error;
mod fault;
mod ffi;
mod limits;
pub mod lock;
pub mod mapreduce;
pub mod rpc;
mod sys;

pub use error::{Error, ErrorKind, Result};

/// A fixed seed keeps the state machines deterministic, which the simulation needs.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;

#[cfg(doctest)]
#[doc = include_str!("../docs/locks.md")]
struct ManualExamples;
