//! What `yfs lock` was asked to do.

use std::ffi::OsString;
use std::time::Duration;

use yfs::lock::{Name, Request};

/// The arguments, checked.
pub struct LockJob {
    pub address: String,
    /// Never empty. Only the first has slots.
    pub names: Vec<Name>,
    /// For those locks, with no timeout.
    pub request: Request,
    pub has_slots: bool,
    /// Zero for `-n`, and `Duration::MAX` for no limit.
    pub max_wait: Duration,
    pub conflict_status: u8,
    pub lets_leftovers_go: bool,
    pub verbose: bool,
    /// Never empty.
    pub command: Vec<OsString>,
}

impl LockJob {
    pub fn names_in_words(&self) -> String {
        Vec::from_iter(self.names.iter().map(Name::to_string)).join(" and ")
    }
}
