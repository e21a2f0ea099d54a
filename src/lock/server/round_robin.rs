//! Things that have work waiting. They take turns, so that a long chore does not hold up a short one.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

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

    pub fn is_empty(&self) -> bool {
        self.due.is_empty()
    }

    /// One that is added again waits until the others have had their turn.
    pub fn take(&mut self) -> Option<T> {
        let later = match &self.last {
            Some(last) if self.due.len() > 1 => self.due.range((Excluded(last), Unbounded)).next().cloned(),
            _ => None,
        };
        self.last = match later {
            Some(item) => self.due.take(&item),
            None => self.due.pop_first(),
        };
        self.last.clone()
    }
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
