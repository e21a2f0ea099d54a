//! Every hold on the server, by lock and by owner.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{self, Unbounded};

use super::holders::{Hold, HoldKey, Holders, OwnerId};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::protocol::terms::Attachment;
use crate::lock::server::work::pieces;

/// Ordered trees: they never pause to rehash, no choice of names makes them slow, and a listing
/// can resume at a name.
#[derive(Default)]
pub struct Holds {
    by_name: BTreeMap<Name, Holders>,
    by_owner: BTreeSet<(OwnerId, Token, Name)>,
    slot_count: usize,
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

    pub fn slot_count(&self) -> usize {
        self.slot_count
    }

    pub fn insert(&mut self, name: &Name, hold: Hold) {
        self.slot_count += slots_of(hold);
        assert!(self.by_owner.insert((hold.owner, hold.token, name.clone())), "a hold was added twice");
        match self.by_name.entry(name.clone()) {
            Entry::Vacant(free) => _ = free.insert(Holders::One(hold)),
            Entry::Occupied(mut held) => {
                assert!(held.get().oldest().kind.mixes_with(hold.kind), "a lock was granted twice");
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
        self.slot_count -= slots_of(hold);
        Some(hold)
    }

    /// False if there is no such hold. It keeps its slots and its value.
    pub fn change(&mut self, name: &Name, key: HoldKey, change: impl FnOnce(&mut Hold)) -> bool {
        let Some(holders) = self.by_name.get_mut(name) else { return false };
        let Some(mut hold) = holders.get(key).copied() else { return false };
        change(&mut hold);
        holders.replace(key, hold);
        if hold.key() != key {
            self.by_owner.remove(&(key.1, key.0, name.clone()));
            self.by_owner.insert((hold.owner, hold.token, name.clone()));
        }
        true
    }

    pub fn attach(&mut self, name: &Name, key: HoldKey, attachment: Attachment) {
        if !attachment.is_empty() {
            self.by_name.get_mut(name).expect("only a hold has an attachment").attach(key, attachment);
        }
    }

    pub fn into_pieces(self) -> impl Iterator<Item = ()> {
        self.by_name.into_values().flat_map(Holders::into_pieces).chain(pieces(self.by_owner))
    }
}

fn slots_of(hold: Hold) -> usize {
    hold.kind.slots().map_or(0, |slots| slots.take.into())
}
