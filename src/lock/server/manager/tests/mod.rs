mod limits;
mod loans;
mod races;
mod terms;
mod tokens;
mod transcript;

use super::LockManager;
use super::core::Core;
use super::reports::View;
use crate::lock::server::access::Prefixes;
use crate::lock::{LockStatus, Name};
use crate::sys::Time;

impl LockManager {
    pub fn locks(&self) -> Vec<LockStatus> {
        let view = View { now: Time::ZERO, core: &self.core, timed: &self.timed };
        let mut locks = view.page(&Default::default(), &Prefixes::everything());
        // As if their loans had ended, which a look must not bring about.
        locks.retain_mut(|lock| {
            let Some(reading) = self.core.loans().look_at(&lock.name) else { return true };
            let mut newest = lock.holders.pop().expect("a loan has its hold");
            newest.token = reading.token.0;
            lock.holders.extend(reading.is_held.then_some(newest));
            !lock.holders.is_empty()
        });
        locks
    }

    /// A take by a word must pass no waiter, and have a token above every other holder's.
    pub fn check_loans(&self) {
        for (name, grant) in self.core.loans().grants() {
            let lock = self.core.table().lock(name);
            assert_eq!(lock.waiter_count(), 0, "lock {name} is lent while it is waited for");
            let newest = lock.holders.after(None).last().map(|hold| hold.token);
            assert_eq!(newest, Some(grant), "the loan of lock {name} is not of its newest grant");
        }
    }

    pub fn holder_count(&self, name: &Name) -> usize {
        self.core.table().lock(name).holders.count()
    }

    pub fn expiry_count(&self) -> u64 {
        self.core.metrics.expiries
    }

    /// A small slice lets a test put inputs between any two steps.
    pub fn set_slice(&mut self, units: usize) {
        self.slice = units;
    }

    /// Nothing is remembered of any client.
    pub fn is_empty(&self) -> bool {
        let Core { owners, pins, candidates, journal, agenda, .. } = &self.core;
        let locks = self.core.table().is_empty()
            && owners.is_empty()
            && self.core.callers().is_empty()
            && pins.is_empty();
        let features = self.timed.is_empty() && self.leaders.is_empty() && self.breaks.calls().count() == 0;
        locks
            && features
            && self.core.loans().has_forgotten_all()
            && candidates.is_empty()
            && self.deadlocks.is_idle()
            && self.core.bytes() == 0
            && journal.is_empty()
            && agenda.is_empty()
    }
}
