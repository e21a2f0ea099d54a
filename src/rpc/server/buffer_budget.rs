//! The memory in the buffers of all of a server's connections.

use std::collections::BTreeSet;

use super::reply_cache::ConnectionId;
use crate::limits::{MAX_BUFFERED_BYTES, UNCOUNTED_BUFFER_BYTES};
use crate::sys;

#[derive(Default)]
pub struct BufferBudget {
    /// Sizes between the same powers of two count as equal.
    by_size: BTreeSet<(u32, ConnectionId)>,
    total: usize,
}

impl BufferBudget {
    pub fn limit() -> usize {
        sys::affordable(MAX_BUFFERED_BYTES, 1)
    }

    /// A connection's buffers have gone from one size to another.
    pub fn resize(&mut self, id: ConnectionId, before: usize, after: usize) {
        if before > UNCOUNTED_BUFFER_BYTES {
            assert!(self.by_size.remove(&(before.ilog2(), id)), "a connection's last size is listed");
            self.total -= before;
        }
        if after > UNCOUNTED_BUFFER_BYTES {
            self.by_size.insert((after.ilog2(), id));
            self.total += after;
        }
    }

    /// Who must give way, if anyone. Of equals it is the newest, so that the others can finish.
    pub fn over_the_limit(&self) -> Option<ConnectionId> {
        if self.total > Self::limit() { Some(self.by_size.last()?.1) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_gives_way_and_small_ones_never_do() {
        let mut budget = BufferBudget::default();
        let [first, second, third] = [1, 2, 3].map(|serial| ConnectionId { serial, slot: 0 });
        for id in [first, second] {
            budget.resize(id, 0, BufferBudget::limit() / 2);
        }
        budget.resize(third, 0, UNCOUNTED_BUFFER_BYTES);
        assert_eq!(budget.over_the_limit(), None);
        budget.resize(third, UNCOUNTED_BUFFER_BYTES, UNCOUNTED_BUFFER_BYTES + 1);
        assert_eq!(budget.over_the_limit(), Some(second));
        budget.resize(second, BufferBudget::limit() / 2, 0);
        assert_eq!(budget.over_the_limit(), None);
    }
}
