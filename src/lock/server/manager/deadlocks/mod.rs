//! The acquires that asked to fail in a deadlock, and when to search among them.

mod graph;
mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use self::search::{Cycle, Link};
use self::search::{Progress, Scene, Search};
use super::waiters::Waiters;
use crate::limits::MAX_SEARCHED_WAITS;
use crate::lock::server::table::{OwnerId, Table, Waiter, WaiterId};
use crate::lock::server::work::{Budget, pieces};
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// Most waits end sooner, and then cost no search.
const DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Deadlocks {
    waiters: BTreeSet<WaiterId>,
    counts: BTreeMap<OwnerId, usize>,
    wanted: usize,
    search_at: Option<Time>,
    search: Option<Search>,
}

impl Deadlocks {
    pub fn check_room(&self, more: usize) -> Result<()> {
        if self.wanted + more > MAX_SEARCHED_WAITS {
            return Err(ErrorKind::Limit.because(format!(
                "the limit of {MAX_SEARCHED_WAITS} locks waited for with deadlock=fail is reached"
            )));
        }
        Ok(())
    }

    pub fn insert(&mut self, now: Time, id: WaiterId, waiter: &Waiter) {
        if waiter.fails_on_deadlock() && !waiter.is_try {
            self.waiters.insert(id);
            self.wanted += waiter.locks.len();
            *self.counts.entry(waiter.owner).or_default() += 1;
            self.note_change(now, waiter.owner);
        }
    }

    pub fn remove(&mut self, id: WaiterId, waiter: &Waiter) {
        if self.waiters.remove(&id) {
            self.wanted -= waiter.locks.len();
            let count = self.counts.get_mut(&waiter.owner).expect("its owner is counted");
            *count -= 1;
            if *count == 0 {
                self.counts.remove(&waiter.owner);
            }
        }
    }

    /// The owner has begun to wait, or to use a lock. Only that can close a cycle.
    pub fn note_change(&mut self, now: Time, owner: OwnerId) {
        if self.counts.contains_key(&owner) {
            self.search_at.get_or_insert(now + DELAY);
        }
    }

    pub fn next_deadline(&self) -> Time {
        self.search_at.unwrap_or(Time::NEVER)
    }

    /// The caller must fail the cycle's victim before it asks again.
    pub fn next_cycle(
        &mut self,
        now: Time,
        budget: &mut Budget,
        table: &Table,
        waiters: &Waiters,
    ) -> Option<Cycle> {
        if self.search.is_none() && self.next_deadline() <= now {
            (self.search, self.search_at) = (self.waiters.last().copied().map(Search::new), None);
        }
        let scene = Scene { table, waiters, candidates: &self.waiters };
        while budget.is_left() {
            match self.search.as_mut()?.step(&scene, budget) {
                Progress::Going => {}
                Progress::Found(cycle) => return Some(cycle),
                Progress::Outdated => _ = self.search_at.get_or_insert(now + DELAY),
                Progress::Done => self.search = None,
            }
        }
        None
    }

    pub fn into_pieces(self) -> impl Iterator<Item = ()> {
        let mut search = self.search;
        let graph = std::iter::from_fn(move || search.as_mut()?.free_some().then_some(()));
        pieces(self.waiters).chain(pieces(self.counts)).chain(graph)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty() && self.counts.is_empty() && self.wanted == 0 && self.search.is_none()
    }
}
