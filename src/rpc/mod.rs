//! At-most-once remote procedure calls, in the wire format of the yfs lab.
//!
//! ```
//! use std::time::Duration;
//! use yfs::rpc::{Client, Server};
//!
//! let server = Server::listen("127.0.0.1:0")?;
//! server.register(22, |call| match call.decode::<(String, String)>() {
//!     Ok((left, right)) => call.reply(0, &(left + &right)),
//!     Err(error) => call.fail(error),
//! })?;
//!
//! let timeout = Duration::from_secs(60);
//! let client = Client::connect(&server.address(), timeout)?;
//! let reply = client.call::<String>(22, &("hello", " world"), timeout)?;
//! assert_eq!(reply.value, "hello world");
//! # Ok::<(), yfs::Error>(())
//! ```

pub(crate) mod client;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
pub(crate) mod pool;
pub(crate) mod protocol;
pub(crate) mod server;
#[cfg(test)]
mod simulation;
pub(crate) mod transport;

pub use client::{Client, Finished, Reply, ReplyFuture, Ticket};
pub use protocol::marshal::{Decode, Encode, Reader};
pub use server::{Call, ProcedureMetrics, Server};
/// For this package's programs; no part of the library's interface.
#[doc(hidden)]
pub use transport::address::Options;

/// The same cases in every run, and no file of past failures.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7749), failure_persistence: None, ..Config::default() }
}
