//! Who uses a grant.

use crate::sys::ThreadId;

/// One acquire that is not yet released, by the thread that made it, if that one waited.
pub type User = Option<ThreadId>;
