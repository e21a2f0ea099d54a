//! One lock, and the one rule for who may hold it. Each question costs a logarithm, however large the
//! crowd.
//!
//! The table relies on one property: if the rule turns a waiter away, it turns away every later
//! waiter of that lock too.

use super::holders::{Hold, Holders, OwnerKey, Usage};
use super::queue::Queue;
use super::waiter::{Kind, WaiterId};
use crate::lock::protocol::name::Token;
use crate::lock::protocol::terms::{Attachment, Terms};

pub struct Lock {
    holders: Holders,
    /// Never empty.
    queue: Option<Box<Queue>>,
}

/// What a change to a lock calls for.
pub(super) enum Need {
    Refuse(WaiterId),
    RefuseMiscount(WaiterId),
    Unblock(WaiterId),
    Recall(Token),
}

impl Lock {
    pub(super) const FREE: Self = Self { holders: Holders::NONE, queue: None };

    pub(super) fn held_by(hold: Hold) -> Self {
        Self { holders: Holders::One(hold), queue: None }
    }

    pub fn holders(&self) -> &Holders {
        &self.holders
    }

    /// Its first so many waiters, in order.
    pub fn waiters(&self, count: usize) -> Vec<(WaiterId, Kind)> {
        self.queue.as_ref().map_or(Vec::new(), |queue| queue.first(count))
    }

    /// Only a reader passes an earlier waiter, and only another reader, so nobody starves. An upgrade
    /// goes first, since the others wait for its hold.
    #[inline]
    pub fn admits(&self, id: WaiterId, kind: Kind) -> bool {
        self.has_room_for(kind) && !self.is_behind(id, kind)
    }

    /// The half of the rule that safety needs.
    #[inline]
    pub fn has_room_for(&self, kind: Kind) -> bool {
        let Some(oldest) = self.holders.oldest() else { return true };
        match kind {
            Kind::Upgrade => self.holders.count() == 1,
            _ if !oldest.kind().mixes_with(kind) => false,
            Kind::Slots(slots) => self.holders.taken_slot_count() <= usize::from(slots.count - slots.take),
            _ => true,
        }
    }

    /// Whether a hold from before a restart, which names its own token and slots, can be put back.
    pub fn can_restore(&self, hold: &Hold) -> bool {
        if self.holders.get(hold.token).is_some() || !self.has_room_for(hold.kind()) {
            return false;
        }
        let Some(slots) = hold.kind().slots() else { return true };
        let free = self.holders.free_slots(slots.count);
        hold.slots().iter().all(|slot| free.binary_search(slot).is_ok())
    }

    /// Whether a try would have to wait for more than the return of cached holds.
    pub fn dooms_try(&self, id: WaiterId, kind: Kind) -> bool {
        let own = usize::from(kind == Kind::Upgrade);
        self.is_behind(id, kind) || (!self.has_room_for(kind) && self.holders.in_use_count() > own)
    }

    /// How many slots it has, by its holders or else, if they are to be believed, by its waiters.
    pub fn slot_count(&self, believes_waiters: bool) -> Option<u16> {
        let held = self.holders.oldest().and_then(|hold| hold.kind().slots()).map(|slots| slots.count);
        held.or_else(|| self.queue.as_ref().filter(|_| believes_waiters)?.slot_count())
    }

    /// What a hold on these terms gets, for a waiter that it admits.
    pub fn attachment_for(&self, kind: Kind, terms: &Terms) -> Attachment {
        let mut attachment = Attachment { value: terms.value.clone(), ..Attachment::default() };
        if let Kind::Slots(slots) = kind {
            let free = self.holders.free_slots(slots.count);
            (attachment.slot_count, attachment.slots) = (slots.count, free[..slots.take.into()].to_vec());
        }
        attachment
    }

    pub fn waiter_count(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.count())
    }

    #[inline]
    pub(super) fn insert(&mut self, hold: Hold) {
        assert!(self.has_room_for(hold.kind()), "a lock was granted twice");
        self.holders.insert(hold);
    }

    pub(super) fn remove(&mut self, token: Token) -> Option<Hold> {
        self.holders.remove(token)
    }

    #[inline]
    pub(super) fn into_only_hold(self) -> Hold {
        let Holders::One(only) = self.holders else { unreachable!("a lone hold is never in a list") };
        only
    }

    /// Returns its owner.
    pub(super) fn mark_recalled(&mut self, token: Token) -> Option<OwnerKey> {
        let hold @ Hold { owner, .. } = self.holders.remove(token)?;
        self.holders.insert(Hold { usage: Usage::Recalled, ..hold });
        Some(owner)
    }

    pub(super) fn join(&mut self, id: WaiterId, kind: Kind, is_try: bool) {
        self.queue.get_or_insert_default().insert(id, kind, is_try);
    }

    pub(super) fn leave(&mut self, id: WaiterId, kind: Kind, is_try: bool) {
        self.queue.as_mut().expect("a queued waiter has its queues").remove(id, kind, is_try);
        self.queue.take_if(|queue| queue.count() == 0);
    }

    pub(super) fn set_blocked(&mut self, id: WaiterId, is_blocked: bool) {
        self.queue.as_mut().expect("a queued waiter has its queues").set_blocked(id, is_blocked);
    }

    pub(super) fn is_unused(&self) -> bool {
        self.queue.is_none() && self.holders.count() == 0
    }

    #[inline]
    pub(super) fn need(&self) -> Option<Need> {
        self.need_of(self.queue.as_ref()?)
    }

    fn need_of(&self, queue: &Queue) -> Option<Need> {
        if queue.has_tries()
            && let Some((id, _)) = queue.last_tries().find(|&(id, kind)| self.dooms_try(id, kind))
        {
            return Some(Need::Refuse(id));
        }
        match queue.first_blocked() {
            Some((id, kind)) if self.admits(id, kind) => return Some(Need::Unblock(id)),
            // Most are refused when they arrive. This one came during recovery, or was suspended.
            Some((id, Kind::Slots(slots)))
                if self.slot_count(false).is_some_and(|count| count != slots.count) =>
            {
                return Some(Need::RefuseMiscount(id));
            }
            _ => {}
        }
        let cached = self.holders.first_cached()?;
        queue.oldest_rival_of(self.holders.oldest()?.kind()).map(|_| Need::Recall(cached))
    }

    fn is_behind(&self, id: WaiterId, kind: Kind) -> bool {
        let Some(queue) = self.queue.as_ref().filter(|_| kind != Kind::Upgrade) else { return false };
        queue.has_upgrader() || queue.oldest_rival_of(kind).is_some_and(|rival| rival < id)
    }
}
