//! Every hold on the server, by lock and by owner.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{self, Unbounded};

use super::holders::{Hold, HoldKey, Holders, OwnerId, Usage};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::work::pieces;

/// Ordered trees: they never pause to rehash, no choice of names makes them slow, and a listing
/// can resume at a name.
#[derive(Default)]
pub struct Holds {
    by_name: BTreeMap<Name, Holders>,
    by_owner: BTreeSet<(OwnerId, Token, Name)>,
}

impl Holds {
    pub fn of(&self, name: &Name) -> Option<&Holders> {
        self.by_name.get(name)
    }

    pub fn oldest_of_owner(&self, owner: OwnerId) -> Option<(Name, HoldKey)> {
        let (found, token, name) = self.by_owner.range((owner, 0, Name::from(""))..).next()?;
        (*found == owner).then(|| (name.clone(), (*token, owner)))
    }

    pub fn next_name(&self, after: Bound<&Name>) -> Option<&Name> {
        self.by_name.range((after, Unbounded)).next().map(|(name, _)| name)
    }

    pub fn name_count(&self) -> usize {
        self.by_name.len()
    }

    pub fn count(&self) -> usize {
        self.by_owner.len()
    }

    pub fn insert(&mut self, name: &Name, hold: Hold) {
        assert!(self.by_owner.insert((hold.owner, hold.token, name.clone())), "a hold was added twice");
        match self.by_name.entry(name.clone()) {
            Entry::Vacant(free) => _ = free.insert(Holders::One(hold)),
            Entry::Occupied(mut held) => {
                assert!(!held.get().oldest().mode.conflicts_with(hold.mode), "a lock was granted twice");
                held.get_mut().insert(hold);
            }
        }
    }

    pub fn remove(&mut self, name: &Name, key: HoldKey) -> Option<Hold> {
        let Entry::Occupied(mut held) = self.by_name.entry(name.clone()) else { return None };
        let hold = held.get_mut().remove(key)?;
        if held.get().count() == 0 {
            held.remove();
        }
        assert!(self.by_owner.remove(&(hold.owner, hold.token, name.clone())), "a hold had no owner");
        Some(hold)
    }

    pub fn set_usage(&mut self, name: &Name, key: HoldKey, usage: Usage) {
        if let Some(holders) = self.by_name.get_mut(name) {
            holders.set_usage(key, usage);
        }
    }

    pub fn into_pieces(self) -> impl Iterator<Item = ()> {
        self.by_name.into_values().flat_map(Holders::into_pieces).chain(pieces(self.by_owner))
    }
}
