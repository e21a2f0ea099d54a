//! What a server must remember through a restart, where that is kept, and the thread that writes it.

mod batch;
pub mod directory;
#[cfg(any(test, feature = "etcd"))]
pub mod etcd;
mod files;
pub mod format;
mod link;
pub mod local;
mod state;
pub mod writer;

#[cfg(test)]
pub use batch::Batch;
pub use link::{ChangeQueue, Reporter, StoreEvent};
pub use state::{Change, Date, SessionRecord, Snapshot, TimedRecord};
