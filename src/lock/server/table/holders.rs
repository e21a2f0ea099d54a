//! The holders of one lock, oldest first.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use crate::lock::protocol::name::{Mode, Token};
use crate::lock::server::work::pieces;
use crate::sys::Time;

/// Up to this many are kept in a list, which is scanned. A tree for each would triple their memory.
const FEW: usize = 16;

/// Whoever can hold a lock. It is never reused, so a job that outlives its owner finds nothing.
pub type OwnerId = u64;
/// Tells the holds of one lock apart, and orders them by age.
pub type HoldKey = (Token, OwnerId);

#[derive(Clone, Copy, Debug)]
pub struct Hold {
    pub owner: OwnerId,
    pub token: Token,
    pub since: Time,
    pub mode: Mode,
    pub usage: Usage,
}

impl Hold {
    pub fn key(&self) -> HoldKey {
        (self.token, self.owner)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// It comes back when its user is done.
    InUse,
    /// It comes back only if asked for.
    Cached,
    /// Asked for; the holder has yet to say whether it is in use.
    Recalled,
}

pub enum Holders {
    One(Hold),
    Few(Vec<Hold>),
    Many(Box<Indexed>),
}

#[derive(Default)]
pub struct Indexed {
    holds: BTreeMap<HoldKey, Hold>,
    cached: BTreeSet<HoldKey>,
    in_use: usize,
}

impl Indexed {
    fn insert(&mut self, hold: Hold) {
        match hold.usage {
            Usage::InUse => self.in_use += 1,
            Usage::Cached => _ = self.cached.insert(hold.key()),
            Usage::Recalled => {}
        }
        self.holds.insert(hold.key(), hold);
    }

    fn remove(&mut self, key: HoldKey) -> Option<Hold> {
        let hold = self.holds.remove(&key)?;
        match hold.usage {
            Usage::InUse => self.in_use -= 1,
            Usage::Cached => _ = self.cached.remove(&key),
            Usage::Recalled => {}
        }
        Some(hold)
    }
}

impl Holders {
    pub fn count(&self) -> usize {
        self.indexed().map_or(self.listed().len(), |many| many.holds.len())
    }

    pub fn oldest(&self) -> &Hold {
        self.after(None).next().expect("a lock without a holder is not in the table")
    }

    pub fn after(&self, key: Option<HoldKey>) -> impl Iterator<Item = &Hold> {
        let listed = self.listed().iter().filter(move |hold| Some(hold.key()) > key);
        let rest = (key.map_or(Unbounded, Excluded), Unbounded);
        let indexed = self.indexed().into_iter().flat_map(move |many| many.holds.range(rest));
        listed.chain(indexed.map(|(_, hold)| hold))
    }

    pub fn contains(&self, key: HoldKey) -> bool {
        match self.indexed() {
            Some(many) => many.holds.contains_key(&key),
            None => self.listed().iter().any(|hold| hold.key() == key),
        }
    }

    pub fn is_in_use(&self) -> bool {
        match self.indexed() {
            Some(many) => many.in_use > 0,
            None => self.listed().iter().any(|hold| hold.usage == Usage::InUse),
        }
    }

    pub fn first_cached(&self) -> Option<HoldKey> {
        match self.indexed() {
            Some(many) => many.cached.first().copied(),
            None => self.listed().iter().find(|hold| hold.usage == Usage::Cached).map(Hold::key),
        }
    }

    pub(super) fn insert(&mut self, hold: Hold) {
        match self {
            Self::One(only) => {
                let mut both = vec![*only, hold];
                both.sort_by_key(Hold::key);
                *self = Self::Few(both);
            }
            Self::Few(few) if few.len() < FEW => {
                few.insert(few.partition_point(|other| other.key() < hold.key()), hold);
            }
            Self::Few(few) => {
                let mut many = Box::<Indexed>::default();
                for &hold in few.iter().chain([&hold]) {
                    many.insert(hold);
                }
                *self = Self::Many(many);
            }
            Self::Many(many) => many.insert(hold),
        }
    }

    /// May leave none, and then the table drops the lock.
    pub(super) fn remove(&mut self, key: HoldKey) -> Option<Hold> {
        match self {
            Self::One(only) if only.key() == key => {
                let hold = *only;
                *self = Self::Few(Vec::new());
                Some(hold)
            }
            Self::One(_) => None,
            Self::Few(few) => Some(few.remove(few.iter().position(|hold| hold.key() == key)?)),
            Self::Many(many) => many.remove(key),
        }
    }

    pub(super) fn set_usage(&mut self, key: HoldKey, usage: Usage) {
        match self {
            Self::One(only) if only.key() == key => only.usage = usage,
            _ => {
                if let Some(hold) = self.remove(key) {
                    self.insert(Hold { usage, ..hold });
                }
            }
        }
    }

    pub(super) fn into_pieces(self) -> impl Iterator<Item = ()> {
        let Indexed { holds, cached, .. } = match self {
            Self::Many(many) => *many,
            _ => Indexed::default(),
        };
        pieces(holds).chain(pieces(cached)).chain([()])
    }

    fn listed(&self) -> &[Hold] {
        match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Few(few) => few,
            Self::Many(_) => &[],
        }
    }

    fn indexed(&self) -> Option<&Indexed> {
        match self {
            Self::Many(many) => Some(many),
            _ => None,
        }
    }
}
