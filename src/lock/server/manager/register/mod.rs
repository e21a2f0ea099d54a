//! The record of who holds and who waits. Its parts each index that in one way, and only the steps in
//! this file change them. It tells the modules above of a change by way of the agenda.
//!
//! What always holds:
//! - The table, the owners and the callers list the same holds and waiters.
//! - An owner's file lists a hold before its client hears of it, and none that has passed on.
//! - A pin counts one use for each hold and each wait that needs it.
//! - A lock's loan ends before anyone waits for it, and before its hold does.
//! - No waiter of an owner that has ended is admitted.

mod callers;
mod loans;
mod owners;
mod pins;
mod recalls;

use std::collections::BTreeSet;
use std::sync::Arc;

use self::callers::Callers;
pub use self::callers::Standing;
pub use self::loans::PoolMaker;
use self::loans::{EndedLoan, Loans};
use self::owners::Owners;
pub use self::owners::{BREAK_TIME, Owner, OwnerKind, cannot_write_file, request_number_in_use};
use self::pins::Pins;
use self::recalls::{Breaker, Untold};
use super::agenda::Agenda;
use super::chores::{Chore, Pending};
use super::tokens::Tokens;
use crate::lock::protocol::messages::Recalls;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::word::{LentWord, Offer};
use crate::lock::server::table::{Hold, OwnerKey, Table, Task, TimeLimit, Usage, Waiter, WaiterId};
use crate::rpc::server::reply_cache::{Caller, ServiceTicket};
use crate::rpc::transport::stream::Peer;
use crate::sys::log_later;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct Register {
    table: Table,
    owners: Owners,
    callers: Callers,
    pins: Pins,
    loans: Loans,
    untold: Untold,
    is_complete: bool,
}

impl Register {
    pub fn new(pinned: &BTreeSet<Name>, pool_maker: Option<PoolMaker>) -> Self {
        Self { pins: Pins::new(pinned), loans: Loans::new(pool_maker), ..Self::default() }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn owner(&self, key: OwnerKey) -> &Owner {
        &self.owners[key]
    }

    pub fn loans(&self) -> &Loans {
        &self.loans
    }

    /// Whether it has every hold of the last term, as it does once recovery has ended.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    pub fn note_complete(&mut self) {
        self.is_complete = true;
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        let parts = self.owners.bytes() + self.pins.bytes() + self.loans.bytes() + self.untold.bytes();
        self.table.totals().bytes + parts
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let parts = self.owners.is_empty() && self.callers.is_empty() && self.loans.has_forgotten_all();
        parts && self.table.is_empty()
    }

    #[cfg(test)]
    pub fn pretend_to_hold(&mut self, owner: OwnerKey, count: u64) {
        self.owners[owner].pretend_to_hold(count);
    }
}

// Waiters.
impl Register {
    /// For an acquire that has just come. It must end in a grant, a wait, or [`Register::stop_wanting`].
    #[inline]
    pub fn start_wanting(&mut self, agenda: &mut Agenda, waiter: &mut Waiter) -> Result<()> {
        let owner = &self.owners[waiter.owner];
        owner.check_room(self.table.totals(), waiter)?;
        if owner.pins_names_of(waiter) {
            waiter.awaits_pins = !self.pins.start_using(agenda, &waiter.locks)?;
        }
        Ok(())
    }

    /// For an acquire that ends without a new hold.
    pub fn stop_wanting(&mut self, agenda: &mut Agenda, waiter: &Waiter) {
        if self.owners[waiter.owner].pins_names_of(waiter) {
            for (name, _) in &waiter.locks {
                self.pins.stop_using(agenda, name);
            }
        }
        self.owners.forget_if_idle_classic(waiter.owner);
    }

    /// Whether an acquire that has just come may take its place at once.
    #[inline]
    pub fn may_queue(&self, waiter: &Waiter) -> bool {
        !waiter.awaits_pins && self.callers.is_settled(waiter.call.caller)
    }

    pub fn add_waiter(&mut self, agenda: &mut Agenda, waiter: Waiter) {
        let (owner, may_queue) = (waiter.owner, self.may_queue(&waiter));
        let (id, waiter) = self.table.add_waiter(waiter);
        self.owners[owner].add_wait(id, waiter);
        self.callers.insert(id, waiter);
        if waiter.awaits_pins {
            agenda.await_store(Pending::Acquire(id));
        } else if may_queue {
            self.table.resume(id);
        }
        self.note_possible_deadlock(agenda, owner);
    }

    /// One step. A waiter that it returns is admitted, and has left its queues.
    pub fn advance_queues(&mut self, agenda: &mut Agenda, may_grant: bool) -> Option<Waiter> {
        let mut looks = 0;
        let task = self.table.step(may_grant, &mut looks);
        agenda.spend(looks);
        match task? {
            Task::Grant(id) if self.eligible_waiter(id).is_none() => self.table.suspend(id),
            Task::Grant(id) => return Some(self.remove_waiter(id)),
            Task::Refuse(id, error) => self.withdraw(agenda, id, error),
            Task::Recall(owner, name, token) => self.recall(agenda, owner, name, token, None),
        }
        None
    }

    /// Ends a wait with an error, or else with RETRY.
    pub fn withdraw(&mut self, agenda: &mut Agenda, id: WaiterId, error: Option<Error>) {
        let waiter = self.remove_waiter(id);
        self.stop_wanting(agenda, &waiter);
        match error {
            Some(error) => agenda.fail(waiter.call, error),
            None => agenda.turn_away(waiter.call),
        }
        agenda.spend(waiter.locks.len());
    }

    /// For a call whose answer nobody will read.
    pub fn give_up(&mut self, agenda: &mut Agenda, caller: Caller, ticket: ServiceTicket) {
        if let Some(id) = self.callers.waiter(caller, ticket) {
            self.withdraw(agenda, id, None);
        }
    }

    /// For a caller that has left, come back, or gone for good.
    pub fn set_standing(&mut self, agenda: &mut Agenda, caller: Caller, standing: Standing) {
        self.callers.set_standing(agenda, caller, standing);
    }

    /// One step of [`Chore::FollowCaller`]. False once it is done.
    pub fn follow_caller(&mut self, agenda: &mut Agenda, caller: Caller) -> bool {
        let Some(id) = self.callers.visit(caller) else { return false };
        self.reconsider(agenda, id);
        true
    }

    /// The pins of a waiter's names are in the store, or cannot be.
    pub fn follow_pins(&mut self, agenda: &mut Agenda, id: WaiterId, stored: Result<()>) {
        match stored {
            _ if self.table.waiter(id).is_none() => {}
            Ok(()) => {
                self.table.note_pinned(id);
                self.reconsider(agenda, id);
            }
            Err(error) => self.withdraw(agenda, id, Some(error)),
        }
    }

    /// Unless others pass it for now.
    pub fn eligible_waiter(&self, id: WaiterId) -> Option<&Waiter> {
        let waiter = self.table.waiter(id).filter(|waiter| !self.owners[waiter.owner].has_ended())?;
        (self.callers.standing(waiter) == Standing::Eligible).then_some(waiter)
    }

    /// The owner has begun to wait, or to use a lock. Only that can close a cycle.
    #[inline]
    pub fn note_possible_deadlock(&self, agenda: &mut Agenda, owner: OwnerKey) {
        if self.owners[owner].may_deadlock() {
            agenda.add(Chore::SuspectDeadlock);
        }
    }

    /// Brings the table in line with a waiter's standing.
    fn reconsider(&mut self, agenda: &mut Agenda, id: WaiterId) {
        let waiter = self.table.waiter(id).expect("the waiter is in the table");
        let (owner, locks) = (waiter.owner, waiter.locks.clone());
        match self.callers.standing(waiter) {
            Standing::Eligible => {
                // Its locks may have been lent while it was in no queue.
                for (name, _) in &locks {
                    self.end_loan(agenda, name);
                }
                self.table.resume(id);
                self.note_possible_deadlock(agenda, owner);
            }
            Standing::PassedOver => self.table.suspend(id),
            Standing::Abandoned => self.withdraw(agenda, id, None),
        }
        agenda.spend(locks.len());
    }

    fn remove_waiter(&mut self, id: WaiterId) -> Waiter {
        let waiter = self.table.withdraw(id);
        self.owners[waiter.owner].remove_wait(&waiter);
        self.callers.remove(&waiter);
        waiter
    }
}

// Holds.
impl Register {
    #[inline(always)]
    pub fn add_hold(&mut self, agenda: &mut Agenda, name: &Name, hold: Hold) -> Result<()> {
        self.owners[hold.owner].list_in_file(name, &hold)?;
        self.put_hold(agenda, name, hold);
        Ok(())
    }

    /// Puts back a hold of the last term, unless it conflicts with another.
    pub fn restore(&mut self, agenda: &mut Agenda, name: &Name, hold: Hold) -> bool {
        assert!(!self.is_complete, "a hold was restored after grants began");
        let is_valid = hold.attachment.as_ref().is_none_or(|attachment| attachment.is_valid());
        if is_valid && self.table.lock(name).can_restore(&hold) {
            self.put_hold(agenda, name, hold);
            return true;
        }
        if hold.pins_name {
            self.pins.stop_using(agenda, name);
        }
        false
    }

    /// False if the owner has no such hold, as when the release is a late copy.
    pub fn release(&mut self, agenda: &mut Agenda, owner: OwnerKey, name: &Name, token: Token) -> bool {
        if self.loans.is_lent_to(owner, name) {
            self.end_loan(agenda, name);
        }
        self.owners[owner].forget_grant(agenda, name, token);
        self.untold.remove(owner, name, token);
        self.end_hold(agenda, owner, name, token)
    }

    /// An upgrade, its undoing, or a downgrade, of a hold that exists.
    pub fn convert(&mut self, agenda: &mut Agenda, name: &Name, old: Token, mode: Mode, new: Token) {
        let owner = self.table.hold(name, old).expect("a conversion outlived its hold").owner;
        self.owners[owner].note_conversion(agenda, name, old, mode, new);
        self.change_hold(agenda, name, old, &|hold| hold.convert(mode, new));
    }

    /// For a hold that exists, with another attachment.
    pub fn reattach(&mut self, agenda: &mut Agenda, name: &Name, changed: Hold) -> Result<()> {
        self.owners[changed.owner].list_in_file(name, &changed)?;
        self.change_hold(agenda, name, changed.token, &|hold| {
            hold.attachment.clone_from(&changed.attachment)
        });
        Ok(())
    }

    /// The holder of a cached lock is using it, so the tries that wait for it fail.
    pub fn mark_in_use(&mut self, agenda: &mut Agenda, owner: OwnerKey, name: &Name, token: Token) {
        if self.table.hold_of(owner, name, token).is_some() {
            self.change_hold(agenda, name, token, &|hold| hold.usage = Usage::InUse);
            self.note_possible_deadlock(agenda, owner);
        }
    }

    pub fn set_limit(&mut self, agenda: &mut Agenda, name: &Name, token: Token, limit: TimeLimit) {
        self.change_hold(agenda, name, token, &|hold| hold.limit = limit);
    }

    pub fn unpin_if_unused(&mut self, agenda: &mut Agenda, name: &Name) {
        self.pins.unpin_if_unused(agenda, name);
    }

    pub fn unpin_all_unused(&mut self, agenda: &mut Agenda) {
        self.pins.unpin_all_unused(agenda);
    }

    /// The half of a release that frees the lock.
    fn end_hold(&mut self, agenda: &mut Agenda, owner: OwnerKey, name: &Name, token: Token) -> bool {
        self.fail_upgrade(agenda, owner, name, token);
        let Some(hold) = self.take_hold(agenda, owner, name, token) else { return false };
        if hold.pins_name {
            self.pins.stop_using(agenda, name);
        }
        match hold.limit {
            TimeLimit::None => {}
            TimeLimit::Minimum => {
                self.put_hold(agenda, name, Hold { owner: OwnerKey::MINIMUM_HOLD, pins_name: false, ..hold })
            }
            TimeLimit::Maximum => agenda.add(Chore::CheckTimeLimit(token, name.clone())),
        }
        self.owners.forget_if_idle_classic(owner);
        true
    }

    #[inline]
    fn fail_upgrade(&mut self, agenda: &mut Agenda, owner: OwnerKey, name: &Name, token: Token) {
        if let Some((upgrade, hold)) = self.table.upgrader(name)
            && (hold.owner, hold.token) == (owner, token)
        {
            let cause = format!("lock {name} was released or broken before it could be upgraded");
            self.withdraw(agenda, upgrade, Some(ErrorKind::Lost.because(cause)));
        }
    }

    /// No waiter gets in between, since locks pass on only in a step of their own.
    fn change_hold(&mut self, agenda: &mut Agenda, name: &Name, token: Token, change: &dyn Fn(&mut Hold)) {
        if let Some(&Hold { owner, .. }) = self.table.hold(name, token)
            && let Some(mut hold) = self.take_hold(agenda, owner, name, token)
        {
            change(&mut hold);
            self.put_hold(agenda, name, hold);
        }
    }

    #[inline]
    fn put_hold(&mut self, agenda: &mut Agenda, name: &Name, hold: Hold) {
        self.owners[hold.owner].add_hold(hold.token, name);
        self.table.insert(name, hold);
        agenda.note_change(name);
    }

    #[inline(always)]
    fn take_hold(&mut self, agenda: &mut Agenda, owner: OwnerKey, name: &Name, token: Token) -> Option<Hold> {
        let hold = self.table.remove(owner, name, token)?;
        self.owners[owner].remove_hold(token, name);
        agenda.note_change(name);
        Some(hold)
    }
}

// Recalls and breaks.
impl Register {
    /// Asks a session for a grant: at once if it is broken, and otherwise when it is not in use.
    pub fn recall(&mut self, agenda: &mut Agenda, owner: OwnerKey, name: Name, token: Token, by: Breaker) {
        if let Some(id) = self.owners[owner].session().filter(|_| !self.owners[owner].has_ended()) {
            agenda.add(Chore::AnswerWatch(id));
            self.untold.add(owner, name, token, by);
        }
    }

    pub fn take_recalls(&mut self, agenda: &mut Agenda, owner: OwnerKey) -> Option<Recalls> {
        let recalls = self.untold.take(owner)?;
        agenda.spend(recalls.grants.len());
        Some(recalls)
    }

    /// A session is told, and keeps the lock until it lets go or its time is up. No other owner can be
    /// told, so it loses the lock at once.
    pub fn break_hold(
        &mut self,
        agenda: &mut Agenda,
        owner: OwnerKey,
        name: &Name,
        token: Token,
        by: Arc<str>,
    ) {
        if self.owners[owner].is_broken(name, token) {
            return;
        }
        self.fail_upgrade(agenda, owner, name, token);
        log_later!(Warn, "breaking lock {name}, token {token}, as {by} asks");
        agenda.count().breaks += 1;
        if self.owners[owner].add_broken(agenda, name, token) {
            self.recall(agenda, owner, name.clone(), token, Some(by));
        } else {
            self.release(agenda, owner, name, token);
        }
    }

    /// For a broken hold whose time is up. A client that has yet to hear of the break is still told.
    pub fn take_broken(&mut self, agenda: &mut Agenda, name: &Name, token: Token) {
        if let Some(&Hold { owner, .. }) = self.table.hold(name, token) {
            self.owners[owner].note_taken(agenda, name, token);
            self.end_hold(agenda, owner, name, token);
        }
    }
}

// Loans.
impl Register {
    /// Offers a word for the latest grant, with up to so many tokens, unless somebody waits for its lock.
    pub fn lend(
        &mut self,
        agenda: &mut Agenda,
        tokens: &mut Tokens,
        name: &Name,
        wanted: u16,
    ) -> Option<Offer> {
        let (lock, token) = (self.table.lock(name), tokens.last());
        if lock.waiter_count() > 0 {
            return None;
        }
        let (owner, has_company) = (lock.holders().get(token)?.owner, lock.holders().count() > 1);
        if let Some(other) = self.loans.in_the_way_of(owner) {
            self.end_loan(agenda, &other);
        }
        let (memory, place) = match self.owners[owner].ledger() {
            Some(ledger) => ledger.place_of(name, token)?,
            None => self.loans.place_in_pool(owner, self.owners[owner].peer())?,
        };
        let offer = Offer { place, tokens: tokens.extend(agenda, wanted) };
        self.loans.begin(owner, name, LentWord::begin(memory, offer, token), has_company);
        Some(offer)
    }

    /// Before an acquire is judged. Returns how many tokens a loan of its grant should come with.
    #[inline]
    pub fn end_loans_for(&mut self, agenda: &mut Agenda, waiter: &Waiter) -> u16 {
        let mut tokens = 1;
        for (name, _) in &waiter.locks {
            if !self.loans.is_empty()
                && let Some(loan) = self.end_loan(agenda, name).filter(|loan| loan.owner == waiter.owner)
            {
                tokens = loan.next_tokens;
            }
        }
        tokens
    }

    /// Brings the table up to date with a lock, if that is lent: the hold goes, or gets its take's token.
    pub fn end_loan(&mut self, agenda: &mut Agenda, name: &Name) -> Option<EndedLoan> {
        let ended @ EndedLoan { owner, grant, reading, .. } = self.loans.end(name)?;
        if !reading.is_held {
            self.release(agenda, owner, name, grant);
        } else if reading.takes > 0 || reading.token != grant {
            let taken_at = reading.taken_at.min(agenda.now());
            self.change_hold(agenda, name, grant, &|hold| {
                (hold.token, hold.since) = (reading.token, taken_at.max(hold.since))
            });
            self.owners[owner].note_take(name, grant, reading.token);
        }
        Some(ended)
    }

    pub fn count_next_loan(&mut self, after: Option<&Name>) -> Option<Name> {
        self.loans.count_next(after)
    }
}

// Owners.
impl Register {
    pub fn add_owner(&mut self, owner: Owner) -> OwnerKey {
        self.owners.add(owner)
    }

    pub fn classic_owner(&mut self, caller: Caller, clt: u32, peer: &Arc<Peer>, pins: bool) -> OwnerKey {
        self.owners.find_or_add_classic(caller.nonce(), clt, peer, pins)
    }

    pub fn remove_owner_if_idle(&mut self, owner: OwnerKey) -> bool {
        let is_idle = self.owners[owner].is_idle();
        if is_idle {
            self.loans.forget(owner);
            self.owners.remove(owner);
        }
        is_idle
    }

    pub fn note_peer(&mut self, owner: OwnerKey, peer: &Arc<Peer>) {
        self.owners[owner].note_peer(peer);
    }

    /// Whether its file has been shortened or overwritten since the last call.
    pub fn end_file_if_wiped(&mut self, owner: OwnerKey) -> bool {
        self.owners[owner].end_file_if_wiped()
    }

    /// From here on it is granted nothing.
    pub fn end_owner(&mut self, owner: OwnerKey) {
        // First, since a client that finds its word untouched does not look at its file.
        self.loans.stop_all_of(owner);
        self.owners[owner].end();
    }
}
