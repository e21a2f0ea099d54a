//! The lock client. Each module uses only those above it.

// State machines.
pub(super) mod session;

pub(super) mod search;

// The parts that the driver joins under one mutex.
mod callbacks;
mod closing;
mod completions;
mod schedule;

mod driver;

// What runs on the driver.
pub(super) mod settings;

mod close;
mod exit;
mod lease_thread;
mod probe;

mod search_thread;

// What the program sees.
mod handle;
mod health;

mod operator;

mod holding;
mod watch;

mod guard;

mod request;

mod event_loops;
mod futures;

pub use self::completions::{Finished, RequestId};
pub use self::futures::AsyncGuard;
pub use self::guard::Guard;
pub use self::handle::Client;
pub use self::health::Health;
pub use self::request::Request;
pub use self::session::{Loss, LossCause};
pub use self::watch::Watch;
