//! The lab's `rpcc`, and the one mechanism under blocking calls, started calls and the lock client.
//!
//! ```text
//! handle, results        the program's calls, and where each result goes
//! shared_connection      threads take turns at reading for each other
//! channel                keeps a connection for the pending calls, and sends them again on a new one
//! calls, dialler, link   one record for each pending call; when to dial and when to hang up; one connection
//! ```

pub mod calls;
pub mod channel;
mod dialler;
mod future;
mod handle;
mod link;
mod probe;
pub mod ready;
mod rebinding;
pub mod redial;
mod reply;
mod results;
pub mod shared_connection;
mod silence;

pub use calls::Ticket;
pub use future::ReplyFuture;
pub use handle::Client;
pub use reply::Reply;
pub use results::Finished;
