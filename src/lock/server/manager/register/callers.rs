//! The waiters of each RPC client, and whether it is there to hear of a grant.
//!
//! A caller's going or coming is noted at once, so that no grant overlooks it. Its waiters, which
//! may be thousands, are then visited one by one.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};

use crate::Map;
use crate::lock::server::manager::agenda::Agenda;
use crate::lock::server::manager::chores::Chore;
use crate::lock::server::table::{Waiter, WaiterId};
use crate::rpc::server::reply_cache::{Caller, ServiceTicket};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Eligible,
    /// It keeps its place: its caller is absent, or its names are not yet pinned in the store.
    PassedOver,
    /// Nobody will read its answer.
    Abandoned,
}

/// Kept for a caller with waiters that is absent, or whose waiters have yet to be visited.
struct Presence {
    standing: Standing,
    visited_up_to: ServiceTicket,
}

#[derive(Default)]
pub struct Callers {
    waiters: BTreeMap<(Caller, ServiceTicket), WaiterId>,
    unsettled: Map<Caller, Presence>,
}

impl Callers {
    pub fn insert(&mut self, id: WaiterId, waiter: &Waiter) {
        self.waiters.insert((waiter.call.caller, waiter.ticket), id);
    }

    pub fn remove(&mut self, waiter: &Waiter) {
        let caller = waiter.call.caller;
        self.waiters.remove(&(caller, waiter.ticket));
        if !self.is_settled(caller) && !self.has_waiters(caller) {
            self.unsettled.remove(&caller);
        }
    }

    pub fn waiter(&self, caller: Caller, ticket: ServiceTicket) -> Option<WaiterId> {
        self.waiters.get(&(caller, ticket)).copied()
    }

    pub fn standing(&self, waiter: &Waiter) -> Standing {
        match self.unsettled.get(&waiter.call.caller).map_or(Standing::Eligible, |it| it.standing) {
            Standing::Eligible if waiter.awaits_pins => Standing::PassedOver,
            standing => standing,
        }
    }

    /// Otherwise a new acquire of its would pass its older ones, which are not yet back in their queues.
    #[inline]
    pub fn is_settled(&self, caller: Caller) -> bool {
        self.unsettled.is_empty() || !self.unsettled.contains_key(&caller)
    }

    /// For a caller that has left, come back, or gone for good.
    pub fn set_standing(&mut self, agenda: &mut Agenda, caller: Caller, standing: Standing) {
        if self.has_waiters(caller) {
            self.unsettled.insert(caller, Presence { standing, visited_up_to: ServiceTicket(0) });
            agenda.add(Chore::FollowCaller(caller));
        }
    }

    /// Its next waiter whose standing may have changed, oldest first.
    pub fn visit(&mut self, caller: Caller) -> Option<WaiterId> {
        let presence = self.unsettled.get_mut(&caller)?;
        let rest = (Excluded((caller, presence.visited_up_to)), Included((caller, ServiceTicket(u64::MAX))));
        let Some((&(_, ticket), &id)) = self.waiters.range(rest).next() else {
            if presence.standing == Standing::Eligible {
                self.unsettled.remove(&caller);
            }
            return None;
        };
        presence.visited_up_to = ticket;
        Some(id)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.waiters.len() + self.unsettled.len() == 0
    }

    fn has_waiters(&self, caller: Caller) -> bool {
        self.waiters.range((caller, ServiceTicket(0))..=(caller, ServiceTicket(u64::MAX))).next().is_some()
    }
}
