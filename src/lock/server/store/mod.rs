//! What a server must remember through a restart, where that is kept, and the thread that writes it.

mod batch;
pub mod directory;
#[cfg(any(test, feature = "etcd"))]
pub mod etcd;
mod events;
mod files;
pub mod format;
pub mod local;
mod queue;
mod state;
pub mod writer;

#[cfg(test)]
pub use batch::Batch;
pub use events::{Reporter, StoreEvent};
pub use queue::ChangeQueue;
pub use state::{Change, Date, SessionRecord, Snapshot, TimedRecord};
