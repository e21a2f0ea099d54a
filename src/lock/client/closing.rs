//! How far a client's close has come, and whom it waits for.

use std::collections::BTreeSet;

use crate::lock::protocol::name::{Grants, Name, Token};
use crate::sys::ThreadId;

#[derive(Default)]
pub struct Closing {
    /// The program's threads that are inside the return callback, once for each call.
    flushing: Vec<ThreadId>,
    /// Once a caching client's close has begun: the grants that were in use, which it flushes and frees.
    taken_over: Option<BTreeSet<(Name, Token)>>,
    stopped: bool,
}

impl Closing {
    pub fn begin_flush(&mut self, thread: ThreadId) {
        self.flushing.push(thread);
    }

    pub fn end_flush(&mut self, thread: ThreadId) {
        let index = self.flushing.iter().position(|&other| other == thread);
        self.flushing.swap_remove(index.expect("a flush ends on the thread that began it"));
    }

    pub fn others_are_flushing(&self, thread: ThreadId) -> bool {
        self.flushing.iter().any(|&other| other != thread)
    }

    pub fn take_over(&mut self, in_use: &[(Name, Token)]) {
        assert!(self.taken_over.is_none(), "a client is closed once");
        self.taken_over = Some(in_use.iter().cloned().collect());
    }

    pub fn is_emptying_cache(&self) -> bool {
        self.taken_over.is_some()
    }

    /// A release leaves to the close the grants that it may still be flushing.
    pub fn remove_taken_over(&self, grants: &mut Grants) {
        if let Some(taken_over) = &self.taken_over {
            grants.retain(|grant| !taken_over.contains(grant));
        }
    }

    pub fn stop(&mut self) {
        self.stopped = true;
    }

    /// The client's threads are to end, and no answer will be read.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }
}
