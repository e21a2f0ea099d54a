//! The one rule for who may hold a lock. Each question costs a logarithm, however large the crowd.
//!
//! The table relies on one property: if the rule turns a waiter away, it turns away every later
//! waiter of that lock too.

use super::holders::Holders;
use super::queue::{Queue, WaiterId};
use crate::lock::protocol::name::Mode;

/// One name, as the rule sees it.
#[derive(Clone, Copy)]
pub struct Lock<'a> {
    pub holders: Option<&'a Holders>,
    pub queue: Option<&'a Queue>,
}

impl Lock<'_> {
    /// Nobody passes an earlier waiter that it conflicts with, so no writer starves.
    pub fn admits(self, id: WaiterId, mode: Mode) -> bool {
        self.has_room_for(mode) && !self.is_behind(id, mode)
    }

    /// The half of the rule that safety needs. A reclaim is held to this alone.
    pub fn has_room_for(self, mode: Mode) -> bool {
        self.holders.is_none_or(|holders| !holders.oldest().mode.conflicts_with(mode))
    }

    /// Whether a try would have to wait for more than the return of cached holds.
    pub fn dooms_try(self, id: WaiterId, mode: Mode) -> bool {
        self.is_behind(id, mode) || (!self.has_room_for(mode) && self.holders.is_some_and(Holders::is_in_use))
    }

    /// Whether somebody waits for its holders to leave.
    pub fn is_wanted(self) -> bool {
        let (Some(holders), Some(queue)) = (self.holders, self.queue) else { return false };
        queue.oldest_conflicting(holders.oldest().mode).is_some()
    }

    fn is_behind(self, id: WaiterId, mode: Mode) -> bool {
        self.queue.and_then(|queue| queue.oldest_conflicting(mode)).is_some_and(|rival| rival < id)
    }
}
