mod limits;
mod loans;
mod races;
mod terms;
mod tokens;
mod transcript;

use super::LockManager;
use super::core::Core;
use super::reports::View;
use crate::lock::LockStatus;
use crate::lock::server::access::Prefixes;
use crate::sys::Time;

impl LockManager {
    pub fn locks(&self) -> Vec<LockStatus> {
        let view = View { now: Time::ZERO, core: &self.core, timed: &self.timed };
        let mut locks = view.page(&Default::default(), &Prefixes::everything());
        // As if their loans had ended, which a look must not bring about.
        locks.retain_mut(|lock| {
            let Some(used) = self.core.loans.look_at(&lock.name) else { return true };
            lock.holders[0].token = used.token.0;
            used.is_held
        });
        locks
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
        let Core { table, owners, callers, pins, deadlocks, journal, agenda, .. } = &self.core;
        let locks = table.is_empty() && owners.is_empty() && callers.is_empty() && pins.is_empty();
        let features = self.timed.is_empty() && self.leaders.is_empty() && self.breaks.calls().count() == 0;
        locks
            && features
            && self.core.loans.has_forgotten_all()
            && deadlocks.is_empty()
            && self.search.is_none()
            && self.core.other_bytes == 0
            && journal.is_empty()
            && agenda.is_empty()
    }
}
