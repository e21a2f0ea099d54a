//! The waiters for one lock, in order of arrival.

use std::collections::BTreeSet;

use crate::lock::protocol::name::Mode;
use crate::lock::server::work::pieces;

/// Rises with arrival, so it is also the place in every queue.
pub type WaiterId = u64;

#[derive(Default)]
struct ByMode {
    exclusive: BTreeSet<WaiterId>,
    shared: BTreeSet<WaiterId>,
}

impl ByMode {
    fn of(&mut self, mode: Mode) -> &mut BTreeSet<WaiterId> {
        match mode {
            Mode::Exclusive => &mut self.exclusive,
            Mode::Shared => &mut self.shared,
        }
    }

    fn both(&self) -> [(&BTreeSet<WaiterId>, Mode); 2] {
        [(&self.exclusive, Mode::Exclusive), (&self.shared, Mode::Shared)]
    }

    fn into_pieces(self) -> impl Iterator<Item = ()> {
        pieces(self.exclusive).chain(pieces(self.shared))
    }
}

#[derive(Default)]
pub struct Queue {
    waiters: ByMode,
    tries: ByMode,
    /// Those that were last found to be blocked here. The others are blocked at another of their
    /// locks, so a change to this one need not look at them.
    blocked: BTreeSet<WaiterId>,
}

impl Queue {
    pub fn count(&self) -> usize {
        self.waiters.exclusive.len() + self.waiters.shared.len()
    }

    pub fn oldest(&self, count: usize) -> Vec<(WaiterId, Mode)> {
        let mut oldest = Vec::new();
        for (ids, mode) in self.waiters.both() {
            oldest.extend(ids.iter().take(count).map(|&id| (id, mode)));
        }
        oldest.sort_by_key(|&(id, _)| id);
        oldest.truncate(count);
        oldest
    }

    pub fn oldest_conflicting(&self, mode: Mode) -> Option<WaiterId> {
        let rivals = self.waiters.both().into_iter().filter(|(_, theirs)| theirs.conflicts_with(mode));
        rivals.filter_map(|(ids, _)| ids.first().copied()).min()
    }

    pub fn oldest_blocked(&self) -> Option<(WaiterId, Mode)> {
        let &id = self.blocked.first()?;
        Some((id, if self.waiters.shared.contains(&id) { Mode::Shared } else { Mode::Exclusive }))
    }

    /// Of each mode. What dooms any try dooms these.
    pub fn newest_tries(&self) -> impl Iterator<Item = (WaiterId, Mode)> {
        self.tries.both().into_iter().filter_map(|(ids, mode)| Some((*ids.last()?, mode)))
    }

    pub(super) fn insert(&mut self, id: WaiterId, mode: Mode, is_try: bool) {
        assert!(self.waiters.of(mode).insert(id), "a waiter was queued twice");
        if is_try {
            self.tries.of(mode).insert(id);
        }
    }

    pub(super) fn remove(&mut self, id: WaiterId, mode: Mode) {
        assert!(self.waiters.of(mode).remove(&id), "a waiter was missing from its queue");
        self.tries.of(mode).remove(&id);
        self.blocked.remove(&id);
    }

    pub(super) fn block(&mut self, id: WaiterId) {
        self.blocked.insert(id);
    }

    pub(super) fn unblock(&mut self, id: WaiterId) {
        self.blocked.remove(&id);
    }

    pub(super) fn into_pieces(self) -> impl Iterator<Item = ()> {
        self.waiters.into_pieces().chain(self.tries.into_pieces()).chain(pieces(self.blocked))
    }
}
