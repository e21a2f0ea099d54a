//! Long jobs go in slices, so that the server's thread reads renewals in between.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

/// How much a job may do in one go. A unit is about the cost of granting or releasing one lock.
pub struct Budget {
    allowed: usize,
    spent: usize,
}

impl Budget {
    pub fn new(allowed: usize) -> Self {
        Self { allowed, spent: 0 }
    }

    /// A step that has begun is finished, so this may go over.
    pub fn spend(&mut self, units: usize) {
        self.spent += units;
    }

    pub fn is_left(&self) -> bool {
        self.spent < self.allowed
    }

    pub fn spent(&self) -> usize {
        self.spent
    }
}

/// Things that have work waiting. They take turns, so that a long job does not hold up a short one.
pub struct RoundRobin<T> {
    due: BTreeSet<T>,
    last: Option<T>,
}

impl<T> Default for RoundRobin<T> {
    fn default() -> Self {
        Self { due: BTreeSet::new(), last: None }
    }
}

impl<T: Ord + Clone> RoundRobin<T> {
    pub fn add(&mut self, item: T) {
        self.due.insert(item);
    }

    /// One that is added again waits until the others have had their turn.
    #[inline]
    pub fn take(&mut self) -> Option<T> {
        // Most jobs have nothing to do, and each is asked after every request.
        if self.due.is_empty() { None } else { self.take_next() }
    }

    fn take_next(&mut self) -> Option<T> {
        let after = self.last.take().map_or(Unbounded, Excluded);
        let item = self.due.range((after, Unbounded)).next().or(self.due.first())?.clone();
        self.last = self.due.take(&item);
        Some(item)
    }

    pub fn into_pieces(self) -> impl Iterator<Item = ()> {
        pieces(self.due)
    }
}

/// Frees a collection an item at a time, as the result is iterated.
pub fn pieces(collection: impl IntoIterator) -> impl Iterator<Item = ()> {
    collection.into_iter().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_that_comes_back_waits_for_the_others() {
        let (mut turns, mut taken) = (RoundRobin::default(), Vec::new());
        for item in [2, 1, 3, 2] {
            turns.add(item);
        }
        for _ in 0..5 {
            taken.extend(turns.take());
            turns.add(1);
        }
        assert_eq!(taken, [1, 2, 3, 1, 1]);
    }
}
