//! The lock client. Each module uses only those above it.

// State machines.
pub(super) mod session;

pub(super) mod search;

// The parts that the driver joins under one mutex.
mod callbacks;
mod results;
mod schedule;

mod driver;

// What runs on the driver.
pub(super) mod settings;

mod exit;
mod probe;

mod threads;

// What the program sees.
mod health;
mod request;

mod handle;

mod operator;
mod started;

mod guard;

pub use self::guard::{AsyncGuard, Guard};
pub use self::handle::Client;
pub use self::health::Health;
pub use self::request::Request;
pub use self::results::Finished;
pub use self::session::{Loss, LossCause, RequestId, Watch};
