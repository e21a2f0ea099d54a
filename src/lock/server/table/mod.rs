//! Who holds each lock and who is next: first come, first served, with direct hand-off.
//!
//! A request for several locks joins all their queues in one step, with one number. The oldest
//! request is thus at the head of each of its queues, and such requests cannot deadlock.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{self, Excluded, Unbounded};

use smallvec::SmallVec;

use crate::Map;
use crate::lock::protocol::messages::Granted;
use crate::lock::protocol::name::{Locks, Mode, Name, Token};
use crate::rpc::server::reply_cache::CallId;
use crate::sys::Time;

pub type OwnerId = u32;
/// Rises with arrival, so it is also the place in every queue.
pub type WaiterId = u64;

#[derive(Clone, Copy, Debug)]
pub struct Hold {
    pub owner: OwnerId,
    pub token: Token,
    pub since: Time,
    pub mode: Mode,
    pub keeping: Keeping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeping {
    /// It comes back when its user is done.
    InUse,
    /// It comes back only if asked for.
    Cached,
    /// Asked for; the holder has yet to say whether it is in use.
    Recalled,
}

#[derive(Debug)]
pub struct Waiter {
    pub owner: OwnerId,
    pub call: CallId,
    /// The client's number for it; a classic client has none.
    pub request: Option<u64>,
    pub locks: Locks,
    /// Waits only for cached locks to come back.
    pub is_try: bool,
    pub may_cache: bool,
    pub since: Time,
    pub holdup: Holdup,
}

/// Why a waiter is passed over for now. It keeps its place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holdup {
    pub absent: bool,
    pub unrecorded: bool,
}

#[derive(Debug)]
pub enum Event {
    Granted {
        waiter: Waiter,
        granted: Granted,
        queued: bool,
    },
    /// A try that met a lock in use.
    Refused(Waiter),
    Recall {
        owner: OwnerId,
        name: Name,
        token: Token,
    },
}

pub struct Table {
    /// Ordered trees: no rehash ever stalls the server, and listing can resume at a name.
    held: BTreeMap<Name, SmallVec<[Hold; 1]>>,
    /// Only waiters without a holdup are in the queues.
    queues: BTreeMap<Name, BTreeMap<WaiterId, Mode>>,
    waiters: Map<WaiterId, Waiter>,
    last_waiter: WaiterId,
    next_token: Token,
    /// Tokens from here up could be issued again after a crash.
    token_limit: Token,
    /// Grants nothing while clients reclaim.
    frozen: bool,
    pub events: VecDeque<Event>,
}

impl Table {
    /// Starts frozen, and with no token that it may issue.
    pub fn new(first_token: Token) -> Self {
        Self {
            held: BTreeMap::new(),
            queues: BTreeMap::new(),
            waiters: Map::default(),
            last_waiter: 0,
            next_token: first_token,
            token_limit: first_token,
            frozen: true,
            events: VecDeque::new(),
        }
    }

    /// Returns its id, unless it was granted at once.
    pub fn submit(&mut self, now: Time, waiter: Waiter) -> Option<WaiterId> {
        let (id, ready) = (self.last_waiter + 1, waiter.holdup == Holdup::default());
        if ready && self.can_grant(id, &waiter.locks) {
            self.grant(now, waiter, false);
            return None;
        }
        self.last_waiter = id;
        self.waiters.insert(id, waiter);
        if ready {
            self.enqueue(now, id);
        }
        Some(id)
    }

    pub fn change_holdup(&mut self, now: Time, id: WaiterId, change: impl FnOnce(&mut Holdup)) {
        let Some(waiter) = self.waiters.get_mut(&id) else { return };
        let was_ready = waiter.holdup == Holdup::default();
        change(&mut waiter.holdup);
        match (was_ready, waiter.holdup == Holdup::default()) {
            (false, true) => self.enqueue(now, id),
            (true, false) => {
                let locks = waiter.locks.clone();
                self.dequeue(id, &locks);
                locks.iter().for_each(|(name, _)| self.promote(now, name));
            }
            _ => {}
        }
    }

    /// Takes them all out before anyone moves up, so that none of them is granted meanwhile.
    pub fn withdraw(&mut self, now: Time, ids: impl IntoIterator<Item = WaiterId>) -> Vec<Waiter> {
        let withdrawn: Vec<_> = ids.into_iter().filter_map(|id| self.remove_waiter(id)).collect();
        withdrawn.iter().flat_map(|waiter| &waiter.locks).for_each(|(name, _)| self.promote(now, name));
        withdrawn
    }

    /// Ends the first hold that matches.
    pub fn release(&mut self, now: Time, name: &Name, matches: impl Fn(&Hold) -> bool) -> Option<Hold> {
        let holds = self.held.get_mut(name)?;
        let hold = holds.remove(holds.iter().position(matches)?);
        if holds.is_empty() {
            self.held.remove(name);
        }
        self.promote(now, name);
        Some(hold)
    }

    /// Scans the table: an index by owner would cost a third more memory for a rare event.
    pub fn holds_of(&self, matches: impl Fn(OwnerId) -> bool) -> Vec<(Name, Token)> {
        let holds = self.held.iter().flat_map(|(name, holds)| holds.iter().map(move |hold| (name, hold)));
        holds.filter(|(_, hold)| matches(hold.owner)).map(|(name, hold)| (name.clone(), hold.token)).collect()
    }

    /// The holder of a recalled lock is using it, so the tries that wait for it fail.
    pub fn mark_in_use(&mut self, now: Time, name: &Name, owner: OwnerId, token: Token) {
        let holds = self.held.get_mut(name).into_iter().flatten();
        holds
            .filter(|hold| (hold.owner, hold.token) == (owner, token))
            .for_each(|hold| hold.keeping = Keeping::InUse);
        let queue = self.queues.get(name).into_iter().flatten();
        let tries: Vec<_> = queue.map(|(&id, _)| id).filter(|&id| self.is_hopeless_try(id)).collect();
        let refused = self.withdraw(now, tries);
        self.events.extend(refused.into_iter().map(Event::Refused));
    }

    /// Puts back a hold from before a restart, unless it conflicts with another.
    pub fn restore(&mut self, name: Name, hold: Hold) -> bool {
        assert!(self.frozen, "a hold was restored after grants began");
        let fits = !self.is_held_against(&name, hold.mode);
        if fits {
            self.held.entry(name).or_default().push(hold);
        }
        fits
    }

    pub fn thaw(&mut self, now: Time) {
        self.frozen = false;
        self.reconsider_all(now);
    }

    pub fn raise_token_limit(&mut self, now: Time, limit: Token) {
        let was_exhausted = self.next_token >= self.token_limit;
        self.token_limit = limit;
        if was_exhausted {
            self.reconsider_all(now);
        }
    }

    /// Also the source of ids that must not repeat after a restart.
    pub fn take_token(&mut self) -> Token {
        self.next_token += 1;
        self.next_token - 1
    }

    pub fn next_token(&self) -> Token {
        self.next_token
    }

    /// Above every grant so far, and above none to come, even after a crash.
    pub fn token_bound(&self) -> Token {
        self.next_token.min(self.token_limit)
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen
    }

    pub fn holders(&self, name: &Name) -> &[Hold] {
        self.held.get(name).map_or(&[], |holds| holds)
    }

    pub fn queue(&self, name: &Name) -> impl ExactSizeIterator<Item = (&Waiter, Mode)> {
        let queue = self.queues.get(name).map(BTreeMap::iter).unwrap_or_default();
        queue.map(|(id, &mode)| (&self.waiters[id], mode))
    }

    /// The first lock after the bound that has a waiter or, if those count, a holder.
    pub fn next_name(&self, after: Bound<&Name>, contended: bool) -> Option<&Name> {
        let waited = self.queues.range((after, Unbounded)).next().map(|(name, _)| name);
        let held = self.held.range((after, Unbounded)).next().map(|(name, _)| name);
        waited.into_iter().chain(held.filter(|_| !contended)).min()
    }

    pub fn held_count(&self) -> usize {
        self.held.len()
    }

    pub fn waiter_count(&self) -> usize {
        self.waiters.len()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.held.is_empty() && self.queues.is_empty() && self.waiters.is_empty()
    }

    fn enqueue(&mut self, now: Time, id: WaiterId) {
        for (name, mode) in &self.waiters[&id].locks {
            self.queues.entry(name.clone()).or_default().insert(id, *mode);
        }
        if self.is_hopeless_try(id) {
            let refused = self.remove_waiter(id);
            self.events.extend(refused.map(Event::Refused));
        } else {
            self.grant_or_recall(now, id);
        }
    }

    fn reconsider_all(&mut self, now: Time) {
        let mut queued: Vec<_> = self.queues.values().flat_map(BTreeMap::keys).copied().collect();
        queued.sort_unstable();
        queued.dedup();
        queued.into_iter().for_each(|id| self.grant_or_recall(now, id));
    }

    fn grant_or_recall(&mut self, now: Time, id: WaiterId) {
        if self.try_grant(now, id) || self.frozen {
            return;
        }
        for (name, mode) in &self.waiters[&id].locks {
            for hold in self.held.get_mut(name).into_iter().flatten() {
                if hold.keeping == Keeping::Cached && hold.mode.conflicts_with(*mode) {
                    hold.keeping = Keeping::Recalled;
                    self.events.push_back(Event::Recall {
                        owner: hold.owner,
                        name: name.clone(),
                        token: hold.token,
                    });
                }
            }
        }
    }

    /// Grants to those at the head of a queue. Nobody passes an exclusive waiter, so no writer starves.
    fn promote(&mut self, now: Time, name: &Name) {
        let mut after = Unbounded;
        while let Some((&id, &mode)) =
            self.queues.get(name).and_then(|queue| queue.range((after, Unbounded)).next())
        {
            if self.is_held_against(name, mode) {
                return;
            }
            self.try_grant(now, id);
            if mode == Mode::Exclusive {
                return;
            }
            after = Excluded(id);
        }
    }

    fn try_grant(&mut self, now: Time, id: WaiterId) -> bool {
        let grantable = self.can_grant(id, &self.waiters[&id].locks);
        if let Some(waiter) = grantable.then(|| self.remove_waiter(id)).flatten() {
            self.grant(now, waiter, true);
        }
        grantable
    }

    fn can_grant(&self, id: WaiterId, locks: &Locks) -> bool {
        !self.frozen
            && self.next_token < self.token_limit
            && locks
                .iter()
                .all(|(name, mode)| !self.is_held_against(name, *mode) && !self.is_behind(id, name, *mode))
    }

    fn is_hopeless_try(&self, id: WaiterId) -> bool {
        let waiter = &self.waiters[&id];
        let in_use = |name, mode| {
            self.holders(name)
                .iter()
                .any(|hold| hold.keeping == Keeping::InUse && hold.mode.conflicts_with(mode))
        };
        waiter.is_try
            && (self.frozen
                || waiter
                    .locks
                    .iter()
                    .any(|(name, mode)| in_use(name, *mode) || self.is_behind(id, name, *mode)))
    }

    fn is_held_against(&self, name: &Name, mode: Mode) -> bool {
        self.holders(name).first().is_some_and(|hold| hold.mode.conflicts_with(mode))
    }

    fn is_behind(&self, id: WaiterId, name: &Name, mode: Mode) -> bool {
        self.queues
            .get(name)
            .is_some_and(|queue| queue.range(..id).any(|(_, earlier)| earlier.conflicts_with(mode)))
    }

    fn grant(&mut self, now: Time, waiter: Waiter, queued: bool) {
        let token = self.take_token();
        // A lock that others wait for would only have to be recalled.
        let cached = waiter.may_cache && waiter.locks.iter().all(|(name, _)| !self.queues.contains_key(name));
        let keeping = if cached { Keeping::Cached } else { Keeping::InUse };
        for (name, mode) in &waiter.locks {
            let holds = self.held.entry(name.clone()).or_default();
            assert!(
                holds.first().is_none_or(|hold| !hold.mode.conflicts_with(*mode)),
                "a lock was granted twice"
            );
            holds.push(Hold { owner: waiter.owner, token, since: now, mode: *mode, keeping });
        }
        self.events.push_back(Event::Granted { waiter, granted: Granted { token, cached }, queued });
    }

    fn remove_waiter(&mut self, id: WaiterId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        self.dequeue(id, &waiter.locks);
        Some(waiter)
    }

    fn dequeue(&mut self, id: WaiterId, locks: &Locks) {
        for (name, _) in locks {
            if self.queues.get_mut(name).is_some_and(|queue| queue.remove(&id).is_some() && queue.is_empty())
            {
                self.queues.remove(name);
            }
        }
    }
}

#[cfg(test)]
mod tests;
