//! The names that clients without a lease are using.
//!
//! Sessions with a lease reclaim their own locks. Other owners cannot, so a name is *pinned* in
//! the store before they get it, and a name that is pinned at a restart stays locked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::agenda::{Agenda, Job};
use super::journal::{ChangeNumber, Journal};
use super::room::check_limit;
use crate::Result;
use crate::limits::MAX_PINNED_NAMES;
use crate::lock::protocol::name::{Locks, Name};
use crate::lock::server::store::Change;
use crate::sys::Time;

/// A name in steady use is thus written once, and one left alone soon stops being at risk.
const LINGER: Duration = Duration::from_millis(250);

/// About the most memory that one takes, here and in the store's copy.
const PIN_BYTES: usize = 1_500;

#[derive(Default)]
struct Pin {
    /// Holds and waits by owners without a lease.
    users: usize,
    /// The write that records it.
    change: ChangeNumber,
    idle_since: Time,
    has_timer: bool,
}

pub struct Pins {
    pins: BTreeMap<Name, Pin>,
}

impl Pins {
    /// Each name of the last term counts as in use until recovery has decided on it.
    pub fn new(inherited: &BTreeSet<Name>) -> Self {
        let mut pins = BTreeMap::new();
        for name in inherited {
            pins.insert(name.clone(), Pin { users: 1, ..Pin::default() });
        }
        Self { pins }
    }

    /// Counts a use of each name, and says whether they are all in the store already.
    pub(super) fn start_using(&mut self, locks: &Locks, journal: &mut Journal) -> Result<bool> {
        if !journal.is_durable() {
            return Ok(true);
        }
        let is_stored = |name| self.pins.get(name).is_some_and(|pin: &Pin| journal.is_stored(pin.change));
        let stored = locks.iter().all(|(name, _)| is_stored(name));
        if !stored {
            journal.check_writable()?;
            let what = "locks in use by clients without a lease";
            check_limit(self.pins.len() + locks.len(), MAX_PINNED_NAMES, what)?;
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

    pub fn stop_using(&mut self, now: Time, name: &Name, agenda: &mut Agenda) {
        let Some(pin) = self.pins.get_mut(name) else { return };
        pin.users = pin.users.checked_sub(1).expect("a pin counts all its users");
        pin.idle_since = now;
        if pin.users == 0 && !std::mem::replace(&mut pin.has_timer, true) {
            agenda.add_at(now + LINGER, Job::Unpin(name.clone()));
        }
    }

    pub fn unpin_if_idle(&mut self, now: Time, name: &Name, journal: &mut Journal, agenda: &mut Agenda) {
        match self.pins.get_mut(name) {
            Some(pin) if pin.users > 0 => pin.has_timer = false,
            Some(pin) if now - pin.idle_since < LINGER => {
                agenda.add_at(now + LINGER, Job::Unpin(name.clone()))
            }
            _ => self.unpin_if_unused(name, journal),
        }
    }

    pub fn unpin_if_unused(&mut self, name: &Name, journal: &mut Journal) {
        if self.pins.get(name).is_some_and(|pin| pin.users == 0) {
            self.pins.remove(name);
            journal.record(Change::Unpin(name.clone()));
        }
    }

    pub fn unpin_all_unused(&mut self, journal: &mut Journal) {
        for name in Vec::from_iter(self.pins.keys().cloned()) {
            self.unpin_if_unused(&name, journal);
        }
    }

    pub fn bytes(&self) -> usize {
        self.pins.len() * PIN_BYTES
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.pins.is_empty()
    }
}
