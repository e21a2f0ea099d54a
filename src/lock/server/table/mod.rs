//! Who holds each lock and who is next: first come, first served, with direct hand-off.
//!
//! A request for several locks joins all their queues in one step, with one number. The oldest
//! request is thus at the head of each of its queues, and such requests cannot deadlock.
//!
//! ```text
//!             resume                  its locks admit it
//! Suspended ----------> Blocked(i) <--------------------> Ready ---> withdrawn, and granted
//!           <----------            one of them does not
//!             suspend
//! ```
//!
//! A change costs only its own size. What it makes possible, which may be a million grants, is
//! found by [`Table::step`]. Every step asks the admission rule afresh, so whatever happens between
//! two steps, no lock is granted twice or out of turn.

mod holders;
mod lock;
mod queue;
mod waiter;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{self, Unbounded};

use slab::Slab;

pub use self::holders::{Hold, OwnerKey, TimeLimit, Usage};
pub use self::lock::Lock;
use self::lock::Need;
pub use self::waiter::{Kind, Waiter, WaiterId};
use super::round_robin::RoundRobin;
use crate::lock::protocol::name::{Name, Token};
use crate::{Error, ErrorKind, Result};

/// About the most memory that each takes, besides names, values and slots. A place in a queue may be
/// its only one, and counts for more than the hold that it may become.
const HOLD_BYTES: usize = 190;
const ATTACHMENT_BYTES: usize = 128;
const WAITER_BYTES: usize = 600;
const QUEUED_BYTES: usize = 850;

static FREE_LOCK: Lock = Lock::FREE;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    /// In no queue, so others pass it. It keeps its number, and with that its turn.
    Suspended,
    /// Queued, and among the blocked at the lock with this index.
    Blocked(usize),
    /// Queued, and nothing was in its way when it was last looked at.
    Ready,
}

struct Positioned {
    id: WaiterId,
    position: Position,
    waiter: Waiter,
}

/// What a step has found. A waiter must be withdrawn or suspended before the next.
#[derive(Debug)]
pub enum Task {
    Grant(WaiterId),
    /// A try that met a lock in use, or with an error, a waiter that gives a lock the wrong number of slots.
    Refuse(WaiterId, Option<Error>),
    Recall(OwnerKey, Name, Token),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub held_locks: usize,
    pub holds: usize,
    pub held_slots: usize,
    pub waiters: usize,
    /// The locks that fallible waiters want.
    pub fallible_waits: usize,
    pub bytes: usize,
}

#[derive(Default)]
pub struct Table {
    /// An ordered tree: it never pauses to rehash, no choice of names makes it slow, and a listing
    /// can resume at a name.
    locks: BTreeMap<Name, Lock>,
    /// The locks that have a queue.
    contended: BTreeSet<Name>,
    waiters: Slab<Box<Positioned>>,
    /// Two would wait for each other, so a lock has one at the most, queued or not.
    upgraders: BTreeMap<Name, WaiterId>,
    /// Those that asked to fail in a deadlock. Nobody else is part of a cycle.
    fallible: BTreeSet<WaiterId>,
    /// The locks that may have a [`Need`].
    changed: RoundRobin<Name>,
    ready: BTreeSet<WaiterId>,
    /// Whether the next step is for a ready waiter, or for a changed lock.
    ready_goes_next: bool,
    totals: Totals,
}

impl Table {
    #[inline]
    pub fn lock(&self, name: &Name) -> &Lock {
        self.locks.get(name).unwrap_or(&FREE_LOCK)
    }

    pub fn hold(&self, name: &Name, token: Token) -> Option<&Hold> {
        self.lock(name).holders().get(token)
    }

    pub fn hold_of(&self, owner: OwnerKey, name: &Name, token: Token) -> Option<&Hold> {
        self.hold(name, token).filter(|hold| hold.owner == owner)
    }

    /// For a hold that the lock has room for.
    #[inline]
    pub fn insert(&mut self, name: &Name, hold: Hold) {
        self.totals.holds += 1;
        self.totals.held_slots += hold.slots().len();
        self.totals.bytes += bytes_of_hold(name, &hold);
        match self.locks.entry(name.clone()) {
            Entry::Vacant(entry) => {
                self.totals.held_locks += 1;
                entry.insert(Lock::held_by(hold));
            }
            Entry::Occupied(mut entry) => {
                self.totals.held_locks += usize::from(entry.get().holders().count() == 0);
                entry.get_mut().insert(hold);
                note_change(&mut self.changed, name, entry.get());
            }
        }
    }

    /// Nothing, unless the hold is that owner's.
    #[inline(always)]
    pub fn remove(&mut self, owner: OwnerKey, name: &Name, token: Token) -> Option<Hold> {
        let Entry::Occupied(mut entry) = self.locks.entry(name.clone()) else { return None };
        let lock = entry.get_mut();
        lock.holders().get(token).filter(|hold| hold.owner == owner)?;
        self.totals.held_locks -= usize::from(lock.holders().count() == 1);
        let hold = if lock.holders().count() == 1 && lock.waiter_count() == 0 {
            entry.remove().into_only_hold()
        } else {
            let hold = lock.remove(token)?;
            note_change(&mut self.changed, name, lock);
            hold
        };
        self.totals.holds -= 1;
        self.totals.held_slots -= hold.slots().len();
        self.totals.bytes -= bytes_of_hold(name, &hold);
        Some(hold)
    }

    /// Whether an acquire that has just come may have its locks.
    #[inline]
    pub fn admits(&self, waiter: &Waiter) -> bool {
        waiter.wants().all(|(name, kind)| self.lock(name).admits(WaiterId::LAST, kind))
    }

    /// Refuses a waiter that gives a lock another number of slots than its holders do, or else,
    /// if they are to be believed, its waiters.
    pub fn check_slot_counts(&self, waiter: &Waiter, believes_waiters: bool) -> Result<()> {
        for (name, kind) in waiter.wants() {
            let Some(asked) = kind.slots().map(|slots| slots.count) else { continue };
            if let Some(count) = self.lock(name).slot_count(believes_waiters).filter(|&count| count != asked)
            {
                return Err(ErrorKind::Conflict.because(format!(
                    "lock {name} is in use with {count} slots, and this request says {asked}"
                )));
            }
        }
        Ok(())
    }

    /// It starts suspended.
    pub fn add_waiter(&mut self, waiter: Waiter) -> (WaiterId, &Waiter) {
        let id = WaiterId { arrival: waiter.ticket, index: self.waiters.vacant_key() };
        self.totals.waiters += 1;
        self.totals.bytes += bytes_of_waiter(&waiter);
        if waiter.upgrades().is_some() {
            self.upgraders.insert(waiter.locks[0].0.clone(), id);
        }
        if waiter.fails_on_deadlock() {
            self.fallible.insert(id);
            self.totals.fallible_waits += waiter.locks.len();
        }
        (
            id,
            &self
                .waiters
                .vacant_entry()
                .insert(Box::new(Positioned { id, position: Position::Suspended, waiter }))
                .waiter,
        )
    }

    /// Puts a suspended waiter in its queues.
    pub fn resume(&mut self, id: WaiterId) {
        let Positioned { position: Position::Suspended, waiter, .. } = &*self.waiters[id.index] else {
            return;
        };
        let mut obstacle = None;
        for (index, (name, kind)) in waiter.wants().enumerate() {
            let lock = self.locks.entry(name.clone()).or_insert(Lock::FREE);
            if lock.waiter_count() == 0 {
                self.contended.insert(name.clone());
            }
            lock.join(id, kind, waiter.is_try);
            if obstacle.is_none() && !lock.admits(id, kind) {
                obstacle = Some(index);
                lock.set_blocked(id, true);
            }
            note_change(&mut self.changed, name, lock);
        }
        self.waiters[id.index].position = obstacle.map_or(Position::Ready, Position::Blocked);
        if obstacle.is_none() {
            self.ready.insert(id);
        }
    }

    pub fn suspend(&mut self, id: WaiterId) {
        if self.move_to(id, Position::Suspended) == Position::Suspended {
            return;
        }
        let waiter = &self.waiters[id.index].waiter;
        for (name, kind) in waiter.wants() {
            let lock = self.locks.get_mut(name).expect("a queued waiter has its locks");
            lock.leave(id, kind, waiter.is_try);
            if lock.waiter_count() == 0 {
                self.contended.remove(name);
            }
            if lock.is_unused() {
                self.locks.remove(name);
            } else {
                note_change(&mut self.changed, name, lock);
            }
        }
    }

    pub fn withdraw(&mut self, id: WaiterId) -> Waiter {
        self.suspend(id);
        let Positioned { id: found, waiter, .. } = *self.waiters.remove(id.index);
        assert_eq!(found, id, "a waiter left twice");
        self.totals.waiters -= 1;
        self.totals.bytes -= bytes_of_waiter(&waiter);
        if waiter.upgrades().is_some() {
            self.upgraders.remove(&waiter.locks[0].0);
        }
        if self.fallible.remove(&id) {
            self.totals.fallible_waits -= waiter.locks.len();
        }
        waiter
    }

    pub fn waiter(&self, id: WaiterId) -> Option<&Waiter> {
        self.waiters.get(id.index).filter(|it| it.id == id).map(|it| &it.waiter)
    }

    pub fn fallible_waiters(&self) -> &BTreeSet<WaiterId> {
        &self.fallible
    }

    pub fn note_pinned(&mut self, id: WaiterId) {
        self.waiters[id.index].waiter.awaits_pins = false;
    }

    /// With the hold that it would replace.
    #[inline]
    pub fn upgrader(&self, name: &Name) -> Option<(WaiterId, &Hold)> {
        if self.upgraders.is_empty() {
            return None;
        }
        let &id = self.upgraders.get(name)?;
        Some((id, self.hold(name, self.waiter(id)?.upgrades()?)?))
    }

    #[inline]
    pub fn has_changed_lock(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Whether a waiter needs nothing but a token.
    #[inline]
    pub fn has_ready_waiter(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Looks at one changed lock or, if grants may be made, at one ready waiter. It counts its looks at locks.
    pub fn step(&mut self, may_grant: bool, looks: &mut usize) -> Option<Task> {
        self.ready_goes_next = !self.ready_goes_next;
        if may_grant
            && (self.ready_goes_next || self.changed.is_empty())
            && let Some(&id) = self.ready.first()
        {
            return self.advance(id, may_grant, looks);
        }
        let name = self.changed.take()?;
        let lock = self.locks.get_mut(&name)?;
        let task = match lock.need()? {
            Need::Refuse(id) => Some(Task::Refuse(id, None)),
            Need::RefuseMiscount(id) => {
                Some(Task::Refuse(id, self.check_slot_counts(self.waiter(id)?, false).err()))
            }
            Need::Unblock(id) => self.advance(id, may_grant, looks),
            Need::Recall(token) => Some(Task::Recall(lock.mark_recalled(token)?, name.clone(), token)),
        };
        // A waiter that leaves marks its locks as changed by itself.
        if matches!(task, None | Some(Task::Recall(..))) {
            note_change(&mut self.changed, &name, &self.locks[&name]);
        }
        task
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    /// The first lock after the bound that has a waiter or, unless only those count, a holder.
    pub fn next_name(&self, after: Bound<&Name>, only_contended: bool) -> Option<&Name> {
        if only_contended {
            self.contended.range((after, Unbounded)).next()
        } else {
            self.locks.range((after, Unbounded)).next().map(|(name, _)| name)
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.locks.len() + self.contended.len() + self.waiters.len() + self.upgraders.len() == 0
            && self.ready.len() + self.fallible.len() == 0
            && self.totals == Totals::default()
    }

    /// Finds that a waiter may have its locks, or the next one that blocks it.
    fn advance(&mut self, id: WaiterId, may_grant: bool, looks: &mut usize) -> Option<Task> {
        let Positioned { position, waiter, .. } = &*self.waiters[id.index];
        // Going on from where it stopped, a waiter whose locks come free one by one looks at each once.
        let start = if let Position::Blocked(index) = *position { index } else { 0 };
        let obstacle = (start..waiter.locks.len()).chain(0..start).find(|&index| {
            *looks += 1;
            !self.lock(&waiter.locks[index].0).admits(id, waiter.kind(index))
        });
        if obstacle.is_none() && may_grant {
            return Some(Task::Grant(id));
        }
        self.move_to(id, obstacle.map_or(Position::Ready, Position::Blocked));
        None
    }

    /// Returns where it was.
    fn move_to(&mut self, id: WaiterId, to: Position) -> Position {
        let Positioned { position, waiter, .. } = &mut *self.waiters[id.index];
        let from = std::mem::replace(position, to);
        for (position, is_there) in [(from, false), (to, true)] {
            match position {
                Position::Suspended => {}
                Position::Blocked(index) => {
                    let lock = self.locks.get_mut(&waiter.locks[index].0);
                    lock.expect("a queued waiter has its locks").set_blocked(id, is_there);
                }
                Position::Ready if is_there => _ = self.ready.insert(id),
                Position::Ready => _ = self.ready.remove(&id),
            }
        }
        from
    }
}

#[inline]
fn note_change(changed: &mut RoundRobin<Name>, name: &Name, lock: &Lock) {
    if lock.need().is_some() {
        changed.add(name.clone());
    }
}

fn bytes_of_hold(name: &Name, hold: &Hold) -> usize {
    let attached =
        hold.attachment.as_ref().map_or(0, |it| ATTACHMENT_BYTES + it.value.len() + 2 * it.slots.len());
    HOLD_BYTES + name.as_bytes().len() + attached
}

fn bytes_of_waiter(waiter: &Waiter) -> usize {
    let value = waiter.terms.as_ref().map_or(0, |terms| terms.value.len());
    let slots = |kind: Kind| kind.slots().map_or(0, |slots| 2 * usize::from(slots.take));
    let place = |(name, kind): (&Name, Kind)| QUEUED_BYTES + name.as_bytes().len() + value + slots(kind);
    WAITER_BYTES + waiter.wants().map(place).sum::<usize>()
}

#[cfg(test)]
mod tests;
