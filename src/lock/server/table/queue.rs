//! The waiters for one lock, in order of arrival.

use std::collections::{BTreeMap, BTreeSet};

use super::waiter::{Kind, WaiterId};
use crate::lock::protocol::terms::Slots;

/// Readers may pass each other, and nobody else passes anyone.
#[derive(Default)]
struct Lines {
    readers: BTreeSet<WaiterId>,
    others: BTreeSet<WaiterId>,
}

impl Lines {
    fn of(&mut self, kind: Kind) -> &mut BTreeSet<WaiterId> {
        if kind == Kind::Shared { &mut self.readers } else { &mut self.others }
    }
}

#[derive(Default)]
pub struct Queue {
    waiters: Lines,
    tries: Lines,
    /// Those that were last found to be blocked here. The others are blocked at another of their
    /// locks, so a change to this one need not look at them.
    blocked: BTreeSet<WaiterId>,
    slots: BTreeMap<WaiterId, Slots>,
    /// It is first, whatever its number.
    upgrader: Option<WaiterId>,
}

impl Queue {
    pub fn count(&self) -> usize {
        self.waiters.readers.len() + self.waiters.others.len()
    }

    pub fn first(&self, count: usize) -> Vec<(WaiterId, Kind)> {
        let Lines { readers, others } = &self.waiters;
        let mut ids = BTreeSet::new();
        for &id in readers.iter().take(count).chain(others.iter().take(count)) {
            if Some(id) != self.upgrader {
                ids.insert(id);
            }
        }
        self.upgrader.into_iter().chain(ids).take(count).map(|id| self.with_kind(id)).collect()
    }

    pub fn oldest_rival_of(&self, kind: Kind) -> Option<WaiterId> {
        let reader = if kind == Kind::Shared { None } else { self.waiters.readers.first() };
        match (self.waiters.others.first(), reader) {
            (Some(other), Some(reader)) => Some(*other.min(reader)),
            (other, reader) => other.or(reader).copied(),
        }
    }

    pub fn has_upgrader(&self) -> bool {
        self.upgrader.is_some()
    }

    /// How many slots the oldest waiter for slots says that the lock has.
    pub fn slot_count(&self) -> Option<u16> {
        self.slots.values().next().map(|slots| slots.count)
    }

    pub fn first_blocked(&self) -> Option<(WaiterId, Kind)> {
        let upgrader = self.upgrader.filter(|id| self.blocked.contains(id));
        Some(self.with_kind(upgrader.or(self.blocked.first().copied())?))
    }

    pub fn has_tries(&self) -> bool {
        !(self.tries.others.is_empty() && self.tries.readers.is_empty())
    }

    /// What dooms any try dooms one of these.
    pub fn last_tries(&self) -> impl Iterator<Item = (WaiterId, Kind)> {
        // One of the last two may be the upgrader, which is behind nobody.
        let others = self.tries.others.iter().rev().take(2);
        others.chain(self.tries.readers.last()).map(|&id| self.with_kind(id))
    }

    pub(super) fn insert(&mut self, id: WaiterId, kind: Kind, is_try: bool) {
        assert!(self.waiters.of(kind).insert(id), "a waiter was queued twice");
        if is_try {
            self.tries.of(kind).insert(id);
        }
        match kind {
            Kind::Slots(slots) => _ = self.slots.insert(id, slots),
            Kind::Upgrade => assert!(self.upgrader.replace(id).is_none(), "a lock has two upgraders"),
            Kind::Exclusive | Kind::Shared => {}
        }
    }

    /// For one that is not among the blocked.
    pub(super) fn remove(&mut self, id: WaiterId, kind: Kind, is_try: bool) {
        assert!(self.waiters.of(kind).remove(&id), "a waiter was missing from its queue");
        if is_try {
            self.tries.of(kind).remove(&id);
        }
        match kind {
            Kind::Slots(_) => _ = self.slots.remove(&id),
            Kind::Upgrade => self.upgrader = None,
            Kind::Exclusive | Kind::Shared => {}
        }
    }

    pub(super) fn set_blocked(&mut self, id: WaiterId, is_blocked: bool) {
        if is_blocked {
            self.blocked.insert(id);
        } else {
            self.blocked.remove(&id);
        }
    }

    fn with_kind(&self, id: WaiterId) -> (WaiterId, Kind) {
        match self.slots.get(&id) {
            Some(&slots) => (id, Kind::Slots(slots)),
            None if self.upgrader == Some(id) => (id, Kind::Upgrade),
            None if self.waiters.readers.contains(&id) => (id, Kind::Shared),
            None => (id, Kind::Exclusive),
        }
    }
}
