//! The plain path: acquire, grant and release. Leases are in `sessions`.
//!
//! ```text
//!            admit                                   grant                 release
//! acquire ---------> its locks admit it ---------------------------> hold ---------> free
//!            |                                    |                    |
//!            +-> enqueue -> waits -> next_grant --+                    +-> recall: its holder is asked for it
//!                             |
//!                             +-> turn_away or withdraw: cancelled, timed out, or its caller has gone
//! ```
//!
//! What always holds:
//! - The table and an owner's record list the same holds, since only `put_hold` and `take_hold` change them.
//! - Nothing is granted during recovery, to a session that has ended, or with a token that a crash
//!   could bring back.
//! - A pin counts one use for each hold and each wait that needs it.
//! - A lock's loan ends before anyone waits for it or is granted it.
//! - A session's file lists a hold before its client hears of it.
//!
//! Who holds, who waits, what is lent and which tokens are spent change only through the steps in this file.
//! The modules outside build on those steps, and the core tells them of a change by way of the agenda.

mod agenda;
mod callers;
mod candidates;
mod client_file;
mod effects;
mod journal;
mod loans;
mod owners;
mod pins;
mod recalls;
mod recovery;
mod room;
mod session;
mod tokens;

use std::collections::BTreeSet;

pub use self::agenda::{Agenda, Job};
use self::callers::Callers;
pub use self::callers::Standing;
use self::candidates::DeadlockCandidates;
pub use self::client_file::{ClientFile, cannot_write_file};
use self::effects::Effects;
pub use self::effects::{Effect, Outcome};
pub use self::journal::{Journal, Pending};
pub use self::loans::PoolMaker;
use self::loans::{EndedLoan, Loans};
use self::owners::Owners;
pub use self::owners::{ClassicName, Role};
use self::pins::Pins;
use self::recalls::{Breaker, Untold};
use self::recovery::RecoveryPeriod;
use self::room::Allowance;
pub use self::room::{Share, check_limit};
pub use self::session::{Ending, Session, Stage};
pub use self::tokens::Tokens;
use crate::lock::protocol::condition::{Condition, Recovery};
use crate::lock::protocol::messages::{Granted, RETRY, SessionId};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::protocol::report::Metrics;
use crate::lock::protocol::terms::Terms;
use crate::lock::protocol::word::{LentWord, Offer};
use crate::lock::server::access::Rules;
use crate::lock::server::table::{Hold, OwnerKey, Table, Task, TimeLimit, Usage, Waiter, WaiterId};
use crate::lock::server::work::Budget;
use crate::rpc::server::reply_cache::{CallId, Caller, Ticket};
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

pub struct Core {
    table: Table,
    callers: Callers,
    tokens: Tokens,
    loans: Loans,

    // The modules call these parts directly.
    pub owners: Owners,
    pub pins: Pins,
    pub untold: Untold,
    pub candidates: DeadlockCandidates,
    pub recovery: Option<RecoveryPeriod>,
    pub journal: Journal,
    pub agenda: Agenda,
    pub effects: Effects,
    pub allowance: Allowance,
    pub metrics: Metrics,
    /// The service has checked each message by them. Here they decide what an answer may show.
    pub rules: Rules,
}

impl Core {
    /// It starts in recovery.
    pub fn new(
        now: Time,
        journal: Journal,
        tokens: Tokens,
        pinned: BTreeSet<Name>,
        pool_maker: Option<PoolMaker>,
        metrics: Metrics,
        memory_limit: usize,
    ) -> Self {
        Self {
            table: Table::default(),
            callers: Callers::default(),
            tokens,
            loans: Loans::new(pool_maker),
            owners: Owners::new(),
            pins: Pins::new(&pinned),
            untold: Untold::default(),
            candidates: DeadlockCandidates::default(),
            recovery: Some(RecoveryPeriod::new(now, pinned)),
            journal,
            agenda: Agenda::new(),
            effects: Effects::default(),
            allowance: Allowance::new(memory_limit),
            metrics,
            rules: Rules::default(),
        }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn tokens(&self) -> &Tokens {
        &self.tokens
    }

    pub fn loans(&self) -> &Loans {
        &self.loans
    }

    #[cfg(test)]
    pub fn callers(&self) -> &Callers {
        &self.callers
    }

    /// Takes in an acquire. If this says yes the caller grants it, and otherwise enqueues it.
    #[inline]
    pub fn admit(&mut self, now: Time, waiter: &mut Waiter) -> Result<bool> {
        let owner = &self.owners[waiter.owner];
        owner.check_room(self.table.totals(), waiter.locks.len())?;
        self.check_memory(owner.share())?;
        if owner.waiter_count() > 0
            && let (Role::Session(session), Some(request)) = (owner.role(), waiter.request)
            && session.wait(request).is_some()
        {
            return Err(request_number_in_use());
        }
        if self.needs_pins(waiter) {
            waiter.awaits_pins = !self.pins.start_using(&waiter.locks, &mut self.journal)?;
        }
        // Those that wait for the clock have the first of its new tokens, in the next tick.
        if !self.tokens.are_left() && !self.table.has_ready_waiter() {
            self.tokens.follow_clock(now);
        }
        let is_eligible = !waiter.awaits_pins && self.callers.is_settled(waiter.call.caller);
        Ok(is_eligible && self.may_grant() && self.table.admits(waiter))
    }

    /// For an acquire that its locks admit, and that is not an upgrade. Returns its token and its answer.
    #[inline(always)]
    pub fn grant(&mut self, now: Time, waiter: &Waiter, limit: TimeLimit) -> Result<(Token, Outcome)> {
        let token = self.take_token(now, waiter);
        // A lock that others wait for would only have to be recalled.
        let cached = self.owners.session(waiter.owner).is_some_and(|session| session.profile().cache)
            && waiter.terms.as_deref().is_none_or(Terms::is_plain)
            && waiter.locks.iter().all(|(name, _)| self.table.lock(name).queue.is_none());
        let pins_name = self.needs_pins(waiter);
        let (usage, mut slots) = (if cached { Usage::Cached } else { Usage::InUse }, Vec::new());
        for (index, (name, mode)) in waiter.locks.iter().enumerate() {
            let mut hold = Hold { usage, limit, pins_name, ..Hold::new(now, waiter.owner, token, *mode) };
            if let Some(terms) = &waiter.terms {
                hold = hold.with(self.table.lock(name).attachment_for(waiter.kind(index), terms));
                if !terms.slots.is_empty() {
                    slots.push(hold.slots().to_vec());
                }
            }
            if let Err(error) = self.list_in_file(name, &hold) {
                for (name, _) in &waiter.locks[..index] {
                    self.change_hold(waiter.owner, name, token, &|hold| hold.limit = TimeLimit::None);
                    self.release(now, waiter.owner, name, token);
                }
                return Err(error);
            }
            self.put_hold(name, hold);
        }
        let granted = Granted { token, cached };
        let outcome = match waiter.request {
            None => Outcome::Int(0),
            Some(_) if slots.is_empty() => Outcome::Granted(granted),
            Some(_) => Outcome::Slots(granted, slots),
        };
        Ok((token, outcome))
    }

    #[inline]
    pub fn take_token(&mut self, now: Time, waiter: &Waiter) -> Token {
        assert!(self.may_grant(), "a grant during recovery, or with a token that is not reserved");
        self.metrics.grants += 1;
        self.note_possible_deadlock(now, waiter.owner);
        self.tokens.take(&mut self.journal)
    }

    /// It is under a stored ceiling once every change so far is stored.
    pub fn take_session_id(&mut self) -> SessionId {
        SessionId(self.tokens.take(&mut self.journal).0)
    }

    /// The next `count` changes are in the store.
    pub fn note_stored(&mut self, count: usize) {
        self.journal.confirm(count);
        self.tokens.follow_store(&self.journal);
    }

    /// False if the owner has no such hold, as when the release is a late copy.
    pub fn release(&mut self, now: Time, owner: OwnerKey, name: &Name, token: Token) -> bool {
        if self.loans.is_lent_to(owner, name) {
            self.end_loan(now, name);
        }
        if let Some(session) = self.owners.session_mut(owner) {
            session.forget_grant(name, token, &mut self.agenda);
            self.untold.remove(owner, name, token);
        }
        self.end_hold(now, owner, name, token)
    }

    /// The half of a release that frees the lock, for when its client has yet to let go.
    pub fn end_hold(&mut self, now: Time, owner: OwnerKey, name: &Name, token: Token) -> bool {
        if let Some((upgrade, hold)) = self.table.upgrader(name)
            && (hold.owner, hold.token) == (owner, token)
        {
            self.fail_upgrade(now, upgrade, name);
        }
        let Some(hold) = self.take_hold(owner, name, token) else { return false };
        if hold.pins_name {
            self.pins.stop_using(now, name, &mut self.agenda);
        }
        match hold.limit {
            TimeLimit::None => {}
            TimeLimit::Minimum => {
                self.put_hold(name, Hold { owner: OwnerKey::MINIMUM_HOLD, pins_name: false, ..hold })
            }
            TimeLimit::Maximum => self.agenda.add(Job::CheckTimeLimit(token, name.clone())),
        }
        self.owners.forget_if_idle_classic(owner);
        true
    }

    /// Offers a word for the latest grant, with up to so many tokens, unless somebody waits for its lock.
    pub fn lend(
        &mut self,
        now: Time,
        owner: OwnerKey,
        name: &Name,
        token: Token,
        tokens: u16,
    ) -> Option<Offer> {
        let lock = self.table.lock(name);
        if lock.queue.is_some() {
            return None;
        }
        let has_company = lock.holders.count() > 1;
        if let Some(other) = self.loans.in_the_way_of(owner) {
            self.end_loan(now, &other);
        }
        let (memory, place) = match self.owners.ledger(owner) {
            Some(ledger) => ledger.place_of(name, token)?,
            None => self.loans.place_in_pool(owner, self.owners[owner].peer())?,
        };
        assert_eq!(self.tokens.next(), token + 1, "another grant came between a grant and its loan");
        let offer = Offer { place, tokens: 1 + self.tokens.take_spare(now, tokens - 1, &mut self.journal) };
        self.loans.begin(owner, name, LentWord::begin(memory, offer, token), has_company);
        Some(offer)
    }

    /// Brings the table up to date with a lock that is lent: the hold goes, or gets its take's token.
    pub fn end_loan(&mut self, now: Time, name: &Name) -> Option<EndedLoan> {
        let ended @ EndedLoan { owner, grant, reading, .. } = self.loans.end(name)?;
        if !reading.is_held {
            self.release(now, owner, name, grant);
        } else if reading.takes > 0 || reading.token != grant {
            self.change_hold(owner, name, grant, &|hold| {
                (hold.token, hold.since) = (reading.token, reading.taken_at.min(now).max(hold.since));
            });
            if let Some(ledger) = self.owners.ledger(owner) {
                ledger.note_take(name, grant, reading.token);
            }
        }
        Some(ended)
    }

    /// Counts the takes so far of the first loan after that name, and returns its own.
    pub fn count_next_loan(&mut self, after: Option<&Name>) -> Option<Name> {
        self.loans.count_next(after)
    }

    /// For one that has no hold, wait or loan left.
    pub fn remove_session(&mut self, key: OwnerKey) -> Box<Session> {
        self.loans.forget(key);
        self.owners.remove_session(key)
    }

    /// For an acquire that cannot be granted at once.
    pub fn enqueue(&mut self, now: Time, waiter: Waiter) {
        let is_doomed = |(name, kind)| self.table.lock(name).dooms_try(WaiterId::LAST, kind);
        if waiter.is_try && (self.recovery.is_some() || waiter.wants().any(is_doomed)) {
            self.stop_wanting(now, &waiter);
            return self.answer_retry(now, waiter.call);
        }
        self.metrics.waits += u64::from(!waiter.is_try);
        let id = self.table.add_waiter(waiter);
        let waiter = self.table.waiter(id).expect("it was just added");
        self.owners[waiter.owner].add_waiter(id, waiter);
        self.callers.insert(id, waiter);
        self.candidates.insert(now, id, waiter, &mut self.agenda);
        if waiter.awaits_pins {
            self.journal.hold_back(Pending::Acquire(id));
        } else if self.callers.is_settled(waiter.call.caller) {
            self.table.resume(id);
        }
    }

    /// One step of passing locks on. A waiter that it returns has left its queues, for the caller to grant.
    pub fn next_grant(&mut self, now: Time, budget: &mut Budget) -> Option<Waiter> {
        match self.table.step(self.may_grant(), budget)? {
            Task::Grant(id) => {
                let waiter = self.table.waiter(id).expect("it is in the table");
                let has_ended = self.owners.session(waiter.owner).is_some_and(|session| session.is_ending());
                if self.callers.standing(waiter) == Standing::Eligible && !has_ended {
                    self.metrics.record_wait(now - waiter.since);
                    return Some(self.remove_waiter(id));
                }
                self.table.suspend(id);
            }
            Task::Refuse(id) => budget.spend(self.turn_away(now, id)),
            Task::RefuseMiscount(id) => {
                let waiter = self.withdraw(now, id);
                budget.spend(waiter.locks.len());
                let error =
                    self.table.check_slot_counts(&waiter, false).expect_err("one of its locks is miscounted");
                self.effects.fail(waiter.call, error);
            }
            Task::Recall(owner, name, token) => self.recall(owner, name, token, None),
        }
        None
    }

    /// For a caller that has left, come back, or gone for good.
    pub fn set_standing(&mut self, caller: Caller, standing: Standing) {
        self.callers.set_standing(caller, standing, &mut self.agenda);
    }

    /// One step of [`Job::FollowCaller`]. False once it is done.
    pub fn follow_caller(&mut self, now: Time, caller: Caller, budget: &mut Budget) -> bool {
        let Some(id) = self.callers.visit(caller) else { return false };
        budget.spend(self.reconsider(now, id));
        true
    }

    /// For a call whose answer nobody will read.
    pub fn give_up(&mut self, now: Time, caller: Caller, ticket: Ticket) {
        if let Some(id) = self.callers.waiter(caller, ticket) {
            self.withdraw(now, id);
        }
    }

    /// Unless others pass it for now.
    pub fn eligible_waiter(&self, id: WaiterId) -> Option<&Waiter> {
        self.table.waiter(id).filter(|waiter| self.callers.standing(waiter) == Standing::Eligible)
    }

    /// Brings the table in line with a waiter's standing. Returns how many locks it wants.
    fn reconsider(&mut self, now: Time, id: WaiterId) -> usize {
        let waiter = self.table.waiter(id).expect("the waiter is in the table");
        let (owner, count) = (waiter.owner, waiter.locks.len());
        match self.callers.standing(waiter) {
            Standing::Eligible => {
                // Its locks may have been lent while it was in no queue.
                for (name, _) in &waiter.locks.clone() {
                    self.end_loan(now, name);
                }
                self.table.resume(id);
                self.note_possible_deadlock(now, owner);
            }
            Standing::PassedOver => self.table.suspend(id),
            Standing::Abandoned => _ = self.withdraw(now, id),
        }
        count
    }

    /// For a waiter whose names are now pinned in the store. Returns how many they are.
    pub fn note_pinned(&mut self, now: Time, id: WaiterId) -> usize {
        self.table.note_pinned(id);
        self.reconsider(now, id)
    }

    /// Ends a wait with RETRY. Returns how many locks it wanted.
    pub fn turn_away(&mut self, now: Time, id: WaiterId) -> usize {
        let waiter = self.withdraw(now, id);
        self.answer_retry(now, waiter.call);
        waiter.locks.len()
    }

    /// Ends a wait without its locks. The caller answers its call.
    pub fn withdraw(&mut self, now: Time, id: WaiterId) -> Waiter {
        let waiter = self.remove_waiter(id);
        self.stop_wanting(now, &waiter);
        waiter
    }

    pub fn fail_upgrade(&mut self, now: Time, id: WaiterId, name: &Name) {
        let call = self.withdraw(now, id).call;
        let cause = format!("lock {name} was released or broken before it could be upgraded");
        self.effects.fail(call, ErrorKind::Lost.because(cause));
    }

    /// The owner has begun to wait, or to use a lock. Only that can close a cycle.
    #[inline]
    pub fn note_possible_deadlock(&mut self, now: Time, owner: OwnerKey) {
        if self.owners[owner].may_deadlock() {
            self.candidates.search_later(now, &mut self.agenda);
        }
    }

    /// Asks a session for a grant: at once if it is broken, and otherwise when it is not in use.
    pub fn recall(&mut self, owner: OwnerKey, name: Name, token: Token, breaker: Breaker) {
        if let Some(session) = self.owners.session(owner).filter(|session| !session.is_ending()) {
            self.agenda.add(Job::AnswerWatch(session.id()));
            self.untold.add(owner, name, token, breaker);
        }
    }

    #[inline]
    pub fn put_hold(&mut self, name: &Name, hold: Hold) {
        self.owners[hold.owner].add_hold(hold.token, name);
        self.table.insert(name, hold);
        self.agenda.note_change(name);
    }

    /// False if the owner has no such hold. It never leaves its lock, so no waiter gets in between.
    pub fn change_hold(
        &mut self,
        owner: OwnerKey,
        name: &Name,
        token: Token,
        change: &dyn Fn(&mut Hold),
    ) -> bool {
        let Some(mut hold) = self.take_hold(owner, name, token) else { return false };
        change(&mut hold);
        self.put_hold(name, hold);
        true
    }

    /// In place of any entry that the hold has. Does nothing for an owner without a file.
    #[inline]
    pub fn list_in_file(&mut self, name: &Name, hold: &Hold) -> Result<()> {
        let Some(ledger) = self.owners.ledger(hold.owner) else { return Ok(()) };
        ledger.list(name, hold.mode, hold.token, hold.attachment.as_deref()).map_err(cannot_write_file)
    }

    /// With the reason, if the server grants nothing at all.
    pub fn answer_retry(&mut self, now: Time, call: CallId) {
        let mut condition =
            self.condition(self.recovery.as_ref().map(|recovery| recovery.summary(now, &self.owners)));
        if self.rules.are_in_force() {
            condition.hide_clients();
        }
        let outage = (condition != Condition::default()).then(|| condition.to_string());
        self.effects.reply(call, RETRY, Outcome::Outage(outage));
    }

    pub fn condition(&self, recovery: Option<Recovery>) -> Condition {
        Condition { recovery, store_failure: self.journal.failure().map(Error::to_string) }
    }

    /// About what clients have made it keep.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.table.totals().bytes
            + self.owners.bytes()
            + self.pins.bytes()
            + self.loans.bytes()
            + self.untold.bytes()
            + self.allowance.charged()
    }

    /// For a message that adds to what it keeps.
    #[inline]
    pub fn check_memory(&self, share: Share) -> Result<()> {
        self.allowance.check(self.bytes(), share)
    }

    pub fn has_locks_to_pass_on(&self) -> bool {
        self.table.has_changed_lock() || (self.table.has_ready_waiter() && self.may_grant())
    }

    /// It is in the past while a job is due.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        if self.journal.has_news() || self.table.has_changed_lock() {
            Time::ZERO
        } else if self.table.has_ready_waiter() && self.recovery.is_none() {
            self.agenda.next_deadline().min(self.tokens.available_at())
        } else {
            self.agenda.next_deadline()
        }
    }

    pub fn next_job(&mut self, now: Time, settled: Time) -> Option<Job> {
        if !self.tokens.are_left() {
            self.tokens.follow_clock(now);
        }
        if self.journal.take_news() {
            self.agenda.add(Job::FollowStore);
        }
        if self.has_locks_to_pass_on() {
            self.agenda.add(Job::PassLocksOn);
        }
        self.agenda.take(settled)
    }

    /// A grant with a maximum is stored anyway, and a pin would keep its lock for ever after a restart.
    fn needs_pins(&self, waiter: &Waiter) -> bool {
        self.owners[waiter.owner].pins_names() && !waiter.has_maximum()
    }

    fn may_grant(&self) -> bool {
        self.recovery.is_none() && self.tokens.are_left()
    }

    #[inline(always)]
    fn take_hold(&mut self, owner: OwnerKey, name: &Name, token: Token) -> Option<Hold> {
        let hold = self.table.remove(owner, name, token)?;
        self.owners[owner].remove_hold(token, name);
        self.agenda.note_change(name);
        Some(hold)
    }

    fn remove_waiter(&mut self, id: WaiterId) -> Waiter {
        let waiter = self.table.withdraw(id);
        self.owners[waiter.owner].remove_waiter(&waiter);
        self.callers.remove(&waiter);
        self.candidates.remove(id, &waiter);
        waiter
    }

    /// For an acquire that ends without a new hold.
    pub fn stop_wanting(&mut self, now: Time, waiter: &Waiter) {
        if self.needs_pins(waiter) {
            for (name, _) in &waiter.locks {
                self.pins.stop_using(now, name, &mut self.agenda);
            }
        }
        self.owners.forget_if_idle_classic(waiter.owner);
    }
}

pub fn request_number_in_use() -> Error {
    ErrorKind::Invalid.because("this request number is in use")
}
