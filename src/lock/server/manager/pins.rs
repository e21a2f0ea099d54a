//! The names that clients without a lease are using.
//!
//! Sessions with a lease reclaim their own locks. Other owners cannot, so a name is *pinned* in
//! the store before they get it, and a name that is pinned at a restart stays locked.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::journal::{ChangeNumber, Journal};
use crate::limits::MAX_PINNED_NAMES;
use crate::lock::protocol::name::{Locks, Name};
use crate::lock::server::store::Change;
use crate::lock::server::work::{Budget, pieces};
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// A name in steady use is thus written once, and one left alone soon stops being at risk.
const LINGER: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Pin {
    /// Holds and waits by owners without a lease.
    users: usize,
    /// The write that records it.
    change: ChangeNumber,
    idle_since: Time,
    lingering: bool,
}

pub struct Pins {
    pins: BTreeMap<Name, Pin>,
    /// When to look at an unused pin again.
    lingering: VecDeque<(Time, Name)>,
}

impl Pins {
    /// Each name of the last term counts as in use until recovery has decided on it.
    pub fn new(inherited: &BTreeSet<Name>) -> Self {
        let pins = inherited.iter().map(|name| (name.clone(), Pin { users: 1, ..Pin::default() })).collect();
        Self { pins, lingering: VecDeque::new() }
    }

    /// Counts a use of each name, and says whether they are all in the store already.
    pub fn start_using(&mut self, locks: &Locks, journal: &mut Journal) -> Result<bool> {
        if !journal.is_durable() {
            return Ok(true);
        }
        let is_stored = |name| self.pins.get(name).is_some_and(|pin: &Pin| journal.is_stored(pin.change));
        let stored = locks.iter().all(|(name, _)| is_stored(name));
        if !stored {
            journal.check_writable()?;
            if self.pins.len() + locks.len() > MAX_PINNED_NAMES {
                return Err(ErrorKind::Limit.because(format!(
                    "clients without a lease are using {MAX_PINNED_NAMES} locks, the limit with a state store"
                )));
            }
        }
        for (name, _) in locks {
            if let Some(pin) = self.pins.get_mut(name) {
                pin.users += 1;
            } else {
                let change = journal.record(Change::Pin(name.clone()));
                self.pins.insert(name.clone(), Pin { users: 1, change, ..Pin::default() });
            }
        }
        Ok(stored)
    }

    pub fn stop_using(&mut self, now: Time, name: &Name) {
        let Some(pin) = self.pins.get_mut(name) else { return };
        pin.users = pin.users.checked_sub(1).expect("a pin counts all its users");
        pin.idle_since = now;
        if pin.users == 0 && !pin.lingering {
            pin.lingering = true;
            self.lingering.push_back((now + LINGER, name.clone()));
        }
    }

    pub fn next_deadline(&self) -> Time {
        self.lingering.front().map_or(Time::NEVER, |&(at, _)| at)
    }

    pub fn unpin_idle(&mut self, now: Time, budget: &mut Budget, journal: &mut Journal) {
        while budget.is_left()
            && self.next_deadline() <= now
            && let Some((_, name)) = self.lingering.pop_front()
        {
            budget.spend(1);
            match self.pins.get_mut(&name) {
                Some(pin) if pin.users > 0 => pin.lingering = false,
                Some(pin) if now - pin.idle_since < LINGER => self.lingering.push_back((now + LINGER, name)),
                _ => self.unpin_if_unused(&name, journal),
            }
        }
    }

    pub fn unpin_all_unused(&mut self, journal: &mut Journal) {
        for (_, name) in std::mem::take(&mut self.lingering) {
            self.unpin_if_unused(&name, journal);
        }
    }

    pub fn unpin_if_unused(&mut self, name: &Name, journal: &mut Journal) {
        if self.pins.get(name).is_some_and(|pin| pin.users == 0) {
            self.pins.remove(name);
            journal.record(Change::Unpin(name.clone()));
        }
    }

    pub fn into_pieces(self) -> impl Iterator<Item = ()> {
        pieces(self.pins).chain(pieces(self.lingering))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.pins.is_empty() && self.lingering.is_empty()
    }
}
