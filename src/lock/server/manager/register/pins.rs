//! The names that clients without a lease are using.
//!
//! Sessions with a lease reclaim their own locks. Other owners cannot, so a name is *pinned* in
//! the store before they get it, and a name that is pinned at a restart stays locked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::Result;
use crate::limits::MAX_PINNED_NAMES;
use crate::lock::protocol::name::{Locks, Name};
use crate::lock::server::manager::agenda::{Agenda, ChangeNumber};
use crate::lock::server::manager::chores::Chore;
use crate::lock::server::manager::room::check_limit;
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
    unpin_at: Option<Time>,
}

#[derive(Default)]
pub struct Pins(BTreeMap<Name, Pin>);

impl Pins {
    /// Each name of the last term counts as in use until recovery has decided on it.
    pub fn new(inherited: &BTreeSet<Name>) -> Self {
        let mut pins = Self::default();
        pins.0.extend(inherited.iter().map(|name| (name.clone(), Pin { users: 1, ..Pin::default() })));
        pins
    }

    /// Counts a use of each name, and says whether they are all in the store already.
    pub fn start_using(&mut self, agenda: &mut Agenda, locks: &Locks) -> Result<bool> {
        if !agenda.has_store() {
            return Ok(true);
        }
        let stored =
            locks.iter().all(|(name, _)| self.0.get(name).is_some_and(|pin| agenda.is_stored(pin.change)));
        if !stored {
            agenda.check_writable()?;
            check_limit(
                self.0.len() + locks.len(),
                MAX_PINNED_NAMES,
                "locks in use by clients without a lease",
            )?;
        }
        for (name, _) in locks {
            let pin = || Pin { change: agenda.write(Change::Pin(name.clone())), ..Pin::default() };
            self.0.entry(name.clone()).or_insert_with(pin).users += 1;
        }
        Ok(stored)
    }

    pub fn stop_using(&mut self, agenda: &mut Agenda, name: &Name) {
        let Some(pin) = self.0.get_mut(name) else { return };
        pin.users = pin.users.checked_sub(1).expect("a pin counts all its users");
        if pin.users == 0 {
            agenda.move_timer(&mut pin.unpin_at, Some(agenda.now() + LINGER), Chore::Unpin(name.clone()));
        }
    }

    pub fn unpin_if_unused(&mut self, agenda: &mut Agenda, name: &Name) {
        if let Some(pin) = self.0.get_mut(name).filter(|pin| pin.users == 0) {
            agenda.move_timer(&mut pin.unpin_at, None, Chore::Unpin(name.clone()));
            agenda.write(Change::Unpin(name.clone()));
            self.0.remove(name);
        }
    }

    pub fn unpin_all_unused(&mut self, agenda: &mut Agenda) {
        for name in Vec::from_iter(self.0.keys().cloned()) {
            self.unpin_if_unused(agenda, &name);
        }
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * PIN_BYTES
    }
}
