//! The acquires that asked to fail in a deadlock, and when to search among them.

use std::collections::BTreeSet;
use std::time::Duration;

use super::agenda::{Agenda, Job};
use super::room::check_limit;
use crate::Result;
use crate::limits::MAX_SEARCHED_WAITS;
use crate::lock::server::table::{Waiter, WaiterId};
use crate::sys::Time;

/// Most waits end sooner, and then cost no search.
const DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct DeadlockCandidates {
    waiters: BTreeSet<WaiterId>,
    wanted: usize,
    search_at: Option<Time>,
}

impl DeadlockCandidates {
    pub fn check_room(&self, more: usize) -> Result<()> {
        check_limit(self.wanted + more, MAX_SEARCHED_WAITS, "locks waited for with deadlock=fail")
    }

    pub(super) fn insert(&mut self, now: Time, id: WaiterId, waiter: &Waiter, agenda: &mut Agenda) {
        if waiter.fails_on_deadlock() {
            self.waiters.insert(id);
            self.wanted += waiter.locks.len();
            self.search_later(now, agenda);
        }
    }

    pub(super) fn remove(&mut self, id: WaiterId, waiter: &Waiter) {
        if waiter.fails_on_deadlock() {
            self.waiters.remove(&id);
            self.wanted -= waiter.locks.len();
        }
    }

    pub fn search_later(&mut self, now: Time, agenda: &mut Agenda) {
        if self.search_at.is_none() {
            self.search_at = Some(now + DELAY);
            agenda.add_at(now + DELAY, Job::SearchForDeadlocks);
        }
    }

    /// The newest candidate, if a search is due.
    pub fn begin_search(&mut self, now: Time) -> Option<WaiterId> {
        self.search_at.take_if(|at| *at <= now)?;
        self.waiters.last().copied()
    }

    /// Nobody else is part of a cycle.
    pub fn waiters(&self) -> &BTreeSet<WaiterId> {
        &self.waiters
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.waiters.len() + self.wanted == 0
    }
}
