//! The lock service: leases, fencing tokens, shared and multiple locks, and caching.
//!
//! ```
//! use yfs::lock::{Client, Server};
//!
//! let server = Server::listen("127.0.0.1:0")?;
//! let client = Client::connect(&server.address())?;
//!
//! let guard = client.lock("nightly-report")?;
//! println!("working under fencing token {}", guard.token());
//! guard.release()?;
//! # Ok::<(), yfs::Error>(())
//! ```
//!
//! The bytes that these types encode to are the lock protocol's, and may grow with it: do not store them.

// State machines and codecs.
#[doc(hidden)]
pub mod cycles;
mod protocol;
#[cfg(test)]
mod simulation;

// Their drivers.
mod client;
#[doc(hidden)]
pub mod local;
mod server;

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;

pub use crate::limits::{MAX_LABEL_BYTES, MAX_MINIMUM_HOLD, MAX_NAME_BYTES, MAX_SLOTS, MAX_VALUE_BYTES};
pub use client::{AsyncGuard, Client, Finished, Guard, Health, Loss, LossCause, Request, RequestId, Watch};
pub use protocol::condition::{AwaitedClient, Condition, Recovery};
pub use protocol::leader::Leader;
#[cfg(feature = "capi")]
pub(crate) use protocol::name::Token as GrantToken;
pub use protocol::name::{Mode, Name};
pub use protocol::report::{LockStatus, Metrics, Party, PartyKind, Query};
pub use server::Server;

/// A fencing token. For any one lock, each grant's token is above all earlier ones.
pub type Token = u64;
