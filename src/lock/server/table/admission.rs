//! The one rule for who may hold a lock. Each question costs a logarithm, however large the crowd.
//!
//! The table relies on one property: if the rule turns a waiter away, it turns away every later
//! waiter of that lock too.

use super::holders::Holders;
use super::kind::Kind;
use super::queue::{Queue, WaiterId};

/// One name, as the rule sees it.
#[derive(Clone, Copy)]
pub struct Lock<'a> {
    pub holders: Option<&'a Holders>,
    pub queue: Option<&'a Queue>,
}

impl Lock<'_> {
    /// Only a reader passes an earlier waiter, and only another reader, so nobody starves. An upgrade
    /// goes first, since the others wait for its hold.
    pub fn admits(self, id: WaiterId, kind: Kind) -> bool {
        self.has_room_for(kind) && !self.is_behind(id, kind)
    }

    /// The half of the rule that safety needs. A reclaim is held to this alone.
    pub fn has_room_for(self, kind: Kind) -> bool {
        let Some(holders) = self.holders else { return true };
        match kind {
            Kind::Upgrade => holders.count() == 1,
            _ if !holders.oldest().kind.mixes_with(kind) => false,
            Kind::Slots(slots) => holders.taken_slot_count() + slots.take <= slots.count,
            _ => true,
        }
    }

    /// Whether a try would have to wait for more than the return of cached holds.
    pub fn dooms_try(self, id: WaiterId, kind: Kind) -> bool {
        let own = usize::from(kind == Kind::Upgrade);
        self.is_behind(id, kind)
            || (!self.has_room_for(kind) && self.holders.is_some_and(|holders| holders.in_use_count() > own))
    }

    /// Whether somebody waits for its holders to leave.
    pub fn is_wanted(self) -> bool {
        let (Some(holders), Some(queue)) = (self.holders, self.queue) else { return false };
        queue.oldest_rival_of(holders.oldest().kind).is_some()
    }

    /// How many slots its holders say that it has.
    pub fn slot_count(self) -> Option<u16> {
        Some(self.holders?.oldest().kind.slots()?.count)
    }

    fn is_behind(self, id: WaiterId, kind: Kind) -> bool {
        let Some(queue) = self.queue.filter(|_| kind != Kind::Upgrade) else { return false };
        queue.has_upgrader() || queue.oldest_rival_of(kind).is_some_and(|rival| rival < id)
    }
}
