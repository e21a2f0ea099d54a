//! An embeddable lock service and at-most-once RPC library.
//!
//! Locks and RPC need no Cargo feature. One who turns the default features off names those wanted:
//!
//! | Feature | Gives |
//! |---|---|
//! | `tls` | the `tls_*` address options |
//! | `mapreduce` | the `mapreduce` module |
//! | `capi` | the C functions of `yfs.h` |
//! | `cli` | the programs `lock_server` and `yfs` |
//! | `etcd`, off by default | failover on etcd |

// A few accessors are only for the C functions. The default build still finds dead code.
#![cfg_attr(not(feature = "capi"), allow(dead_code))]

mod error;
mod fault;
#[cfg(feature = "capi")]
mod ffi;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod limits;
pub mod lock;
#[cfg(feature = "mapreduce")]
pub mod mapreduce;
/// For this package's programs; no part of the library's interface.
#[doc(hidden)]
pub mod prometheus;
pub mod rpc;
#[cfg(test)]
mod simulation;
mod sys;

pub use error::{Error, ErrorKind, Result};
/// For this package's programs; no part of the library's interface.
#[doc(hidden)]
pub use sys::{logger, receive_with_descriptor, send_with_descriptor};

/// A fixed seed keeps the state machines deterministic, which the simulation needs.
type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;

#[cfg(doctest)]
#[doc = include_str!("../docs/rpc.md")]
struct RpcExamples;

#[cfg(doctest)]
#[doc = include_str!("../docs/locks.md")]
struct ManualExamples;
