//! The manager's reports.

use std::ops::Bound::{Excluded, Unbounded};

use super::{LockManager, OwnerKind};
use crate::limits::{MAX_PARTIES_PER_LOCK, MAX_PARTIES_PER_PAGE};
use crate::lock::protocol::name::{Mode, Name};
use crate::lock::protocol::report::{LockStatus, Metrics, Party, PartyKind, Query};
use crate::lock::server::table::{Keeping, OwnerId};
use crate::sys::Time;

impl LockManager {
    pub fn report(&self) -> Metrics {
        Metrics {
            active: true,
            recovering: self.table.is_frozen(),
            store_failing: self.journal.is_failing(),
            sessions: self.sessions.len() as u64,
            held_locks: self.table.held_count() as u64,
            waiters: self.table.waiter_count() as u64,
            ..self.metrics.clone()
        }
    }

    pub fn held_count(&self) -> usize {
        self.table.held_count()
    }

    /// Nothing is remembered of any client.
    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
            && self.journal.is_empty()
            && self
                .owners
                .iter()
                .all(|(_, owner)| matches!((&owner.kind, owner.holds), (OwnerKind::BeforeRestart, 0)))
            && self.sessions.len() + self.classic.len() + self.expiries.len() + self.breaks.len() == 0
            && self.waiters_by_call.len() + self.waiters_by_request.len() + self.unreported == 0
    }

    /// One page, small enough that other clients do not notice the pause.
    pub fn status(&self, now: Time, query: &Query) -> Vec<LockStatus> {
        if let Some(name) = &query.name {
            let lock = self.lock_status(now, name);
            let listed = lock.waiter_count > 0 || (lock.holder_count > 0 && !query.contended);
            return Vec::from_iter(
                (listed && query.after.as_ref().is_none_or(|after| name > after)).then_some(lock),
            );
        }
        let (mut page, mut parties) = (Vec::new(), 0);
        let mut after = query.after.as_ref().map_or(Unbounded, Excluded);
        while let Some(name) =
            self.table.next_name(after, query.contended).filter(|_| parties < MAX_PARTIES_PER_PAGE)
        {
            let lock = self.lock_status(now, name);
            parties += lock.holders.len() + lock.waiters.len();
            page.push(lock);
            after = Excluded(name);
        }
        page
    }

    fn lock_status(&self, now: Time, name: &Name) -> LockStatus {
        let (holds, queue) = (self.table.holders(name), self.table.queue(name));
        let holders = holds.iter().take(MAX_PARTIES_PER_LOCK).map(|hold| Party {
            token: hold.token,
            cached: hold.keeping != Keeping::InUse,
            breaking: self.position_of_break(hold.owner, name, hold.token).is_some(),
            ..self.party(now, hold.owner, hold.mode, hold.since)
        });
        LockStatus {
            name: name.clone(),
            holder_count: holds.len() as u64,
            waiter_count: queue.len() as u64,
            holders: holders.collect(),
            waiters: queue
                .take(MAX_PARTIES_PER_LOCK)
                .map(|(waiter, mode)| self.party(now, waiter.owner, mode, waiter.since))
                .collect(),
        }
    }

    fn party(&self, now: Time, owner: OwnerId, mode: Mode, since: Time) -> Party {
        let owner = &self.owners[owner as usize];
        let (client, kind) = match &owner.kind {
            OwnerKind::Session(session) if owner.has_lease() => (session.id, PartyKind::Leased),
            OwnerKind::Session(session) => (session.id, PartyKind::Unleased),
            OwnerKind::Classic(_, clt) => (u64::from(*clt), PartyKind::Classic),
            OwnerKind::BeforeRestart => (0, PartyKind::BeforeRestart),
        };
        let profile = owner.session().map(|session| session.record.profile.clone()).unwrap_or_default();
        Party {
            client,
            kind,
            address: owner.peer.host.clone(),
            host: profile.host,
            pid: profile.pid,
            label: profile.label,
            mode,
            age: now - since,
            token: 0,
            cached: false,
            breaking: false,
        }
    }
}
