//! Holds with a time limit. A minimum keeps the lock taken, whatever becomes of its holder, and at a
//! maximum the hold is broken.
//!
//! Such a grant is made in the table first, since its record needs the token and the slots. It is answered
//! once that is stored, and its time counts from then. A release before the minimum hands the hold to a
//! stand-in owner, so the table knows nothing of time.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use super::acquires;
use super::agenda::Agenda;
use super::chores::{Chore, Pending};
use super::effects::Outcome;
use super::register::{BREAK_TIME, Register, request_number_in_use};
use super::room::check_limit;
use crate::limits::{MAX_TIMED_HOLD_BYTES, MAX_TIMED_HOLDS};
use crate::lock::protocol::messages::{OK, RequestNumber, SessionId};
use crate::lock::protocol::name::{Locks, Mode, Name, Token};
use crate::lock::protocol::terms::Attachment;
use crate::lock::server::store::{Change, Date, TimedRecord};
use crate::lock::server::table::{Hold, OwnerKey, TimeLimit, Waiter};
use crate::rpc::server::reply_cache::CallId;
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// About what one takes, here and in the store's copy, besides its name and slots.
const TIMED_HOLD_BYTES: usize = 800;
/// The stored date is that of the grant. After a write that took longer than this, it is put right.
const SLOW_WRITE: Duration = Duration::from_millis(100);

type TimedGrant = (Token, Name);
type Acquire = (SessionId, RequestNumber);

struct TimedHold {
    /// Its `at_least` becomes zero when that has run out.
    record: TimedRecord,
    /// `NEVER` until its client is told of the grant.
    started: Time,
    timer: Option<Time>,
}

impl TimedHold {
    fn limit(&self) -> TimeLimit {
        next_limit(self.record.at_least)
    }
}

/// A grant that is in the table, and whose client hears of it once it is stored.
struct Unanswered {
    call: CallId,
    token: Token,
    made: Time,
    locks: Locks,
    result: Outcome,
}

#[derive(Default)]
pub struct TimedHolds {
    by_grant: BTreeMap<TimedGrant, TimedHold>,
    /// Of their names and slots.
    bytes: usize,
    unanswered: BTreeMap<Acquire, Unanswered>,
    /// Those of the last term, whose clients may never have heard of them.
    inherited: BTreeMap<Acquire, Token>,
    placed_up_to: Option<TimedGrant>,
}

impl TimedHolds {
    pub fn inherit(agenda: &mut Agenda, records: BTreeMap<TimedGrant, TimedRecord>) -> Self {
        let mut timed = Self::default();
        for ((token, name), mut record) in records {
            timed.inherited.insert((record.session, record.request), token);
            if record.written == Date::UNKNOWN {
                // Or every restart would start its time again.
                store(agenda, &name, token, &record);
            }
            if record.is_unleased {
                // Nobody can tell its holder of the break, so the margin comes first.
                record.at_most = record.at_most.map(|left| left + BREAK_TIME);
            }
            timed.insert((token, name), record, agenda.now());
        }
        timed
    }

    /// Takes up one of the last term's, after all other holds are back. False if none is left.
    pub fn place_next(&mut self, register: &mut Register, agenda: &mut Agenda) -> bool {
        let after = self.placed_up_to.as_ref().map_or(Unbounded, Excluded);
        let Some((grant, timed)) = self.by_grant.range((after, Unbounded)).next() else { return false };
        let ((token, name), record) = (grant.clone(), &timed.record);
        let attachment =
            Attachment { slot_count: record.slot_count, slots: record.slots.clone(), ..Default::default() };
        let mode = if record.shared { Mode::Shared } else { Mode::Exclusive };
        let owner = if record.is_unleased { OwnerKey::BEFORE_RESTART } else { OwnerKey::MINIMUM_HOLD };
        let stand_in =
            Hold { limit: timed.limit(), ..Hold::new(agenda.now(), owner, token, mode).with(attachment) };
        // If it has no room, its holder has reclaimed it; or it had run out, and the lock had passed on.
        register.restore(agenda, &name, stand_in);
        self.check(register, agenda, &name, token);
        self.placed_up_to = Some((token, name));
        true
    }

    /// Before an acquire with a time limit joins its queues.
    pub fn prepare(&mut self, register: &mut Register, agenda: &mut Agenda, waiter: &Waiter) -> Result<()> {
        let acquire = acquire_of(register, waiter);
        if self.unanswered.contains_key(&acquire) {
            return Err(request_number_in_use());
        }
        // It asks again, so it never heard of that grant, and would wait for itself.
        while let Some(&token) = self.inherited.get(&acquire)
            && let Some(name) = self.first_of(token).map(|(name, _)| name.clone())
        {
            self.remove(register, agenda, &name, token);
        }
        self.check_room(agenda, waiter)
    }

    /// For an acquire that its locks admit. Without an error, it will be answered.
    pub fn grant(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        waiter: &Waiter,
        token: Token,
    ) -> Result<()> {
        let terms = waiter.terms.as_deref().expect("it has a time limit");
        if let Err(error) = self.check_room(agenda, waiter) {
            register.stop_wanting(agenda, waiter);
            return Err(error);
        }
        let result = acquires::grant(register, agenda, waiter, token, next_limit(terms.at_least))?;
        let (session, request) = acquire_of(register, waiter);
        for (name, mode) in &waiter.locks {
            let hold = register.table().hold(name, token).expect("it was just granted");
            let record = TimedRecord {
                session,
                request,
                shared: *mode == Mode::Shared,
                slot_count: hold.kind().slots().map_or(0, |slots| slots.count),
                slots: hold.slots().to_vec(),
                at_least: terms.at_least,
                at_most: terms.at_most,
                is_unleased: register.owner(waiter.owner).pins_names() && waiter.has_maximum(),
                written: Date::UNKNOWN,
            };
            store(agenda, name, token, &record);
            self.insert((token, name.clone()), record, Time::NEVER);
        }
        let grant =
            Unanswered { call: waiter.call, token, made: agenda.now(), locks: waiter.locks.clone(), result };
        self.unanswered.insert((session, request), grant);
        agenda.await_store(Pending::Grant((session, request), token));
        Ok(())
    }

    /// The grant is stored, or cannot be. A session that has ended has no `owner`.
    pub fn answer(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        owner: Option<OwnerKey>,
        (acquire, token): (Acquire, Token),
        stored: Result<()>,
    ) {
        // It may have been cancelled, and its number used again.
        let Some(grant) = self.unanswered.get(&acquire).filter(|grant| grant.token == token) else {
            return;
        };
        agenda.spend(grant.locks.len());
        let is_whole = owner.is_some()
            && grant.locks.iter().all(|(name, _)| self.by_grant.contains_key(&(token, name.clone())));
        let lost = || ErrorKind::Lost.because("the lock was broken, or its session ended, as it was granted");
        if let Some(error) = stored.err().or((!is_whole).then(lost)) {
            let call = self.take_back(register, agenda, owner, acquire).expect("it is unanswered");
            agenda.fail(call, error);
        } else if let Some(grant) = self.unanswered.remove(&acquire) {
            for (name, _) in &grant.locks {
                let timed = self.by_grant.get_mut(&(token, name.clone())).expect("the grant is whole");
                timed.started = agenda.now();
                if agenda.now() - grant.made > SLOW_WRITE {
                    store(agenda, name, token, &timed.record);
                }
                self.check(register, agenda, name, token);
            }
            agenda.reply(grant.call, OK, grant.result);
        }
    }

    /// Undoes a grant that its client has not been told of, if there is one, and returns its call.
    pub fn take_back(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        owner: Option<OwnerKey>,
        acquire: Acquire,
    ) -> Option<CallId> {
        let Unanswered { call, token, locks, .. } = self.unanswered.remove(&acquire)?;
        for (name, _) in &locks {
            self.remove(register, agenda, name, token);
            if let Some(owner) = owner {
                register.release(agenda, owner, name, token);
            }
        }
        Some(call)
    }

    /// Does what the time, or a release, calls for.
    pub fn check(&mut self, register: &mut Register, agenda: &mut Agenda, name: &Name, token: Token) {
        let Some(timed) = self.by_grant.get_mut(&(token, name.clone())) else { return };
        let Some(owner) = register.table().hold(name, token).map(|hold| hold.owner) else {
            return self.remove(register, agenda, name, token);
        };
        let chore = Chore::CheckTimeLimit(token, name.clone());
        if timed.limit() == TimeLimit::Minimum {
            let ends = timed.started + timed.record.at_least;
            if agenda.now() < ends {
                return agenda.move_timer(&mut timed.timer, Some(ends), chore);
            }
            timed.record.at_least = Duration::ZERO;
            register.set_limit(agenda, name, token, TimeLimit::Maximum);
        }
        match timed.record.at_most.filter(|_| owner != OwnerKey::MINIMUM_HOLD) {
            None => self.remove(register, agenda, name, token),
            Some(at_most) if agenda.now() < timed.started + at_most => {
                agenda.move_timer(&mut timed.timer, Some(timed.started + at_most), chore);
            }
            // The record stays as long as the hold, so a restart breaks it again.
            Some(_) => register.break_hold(agenda, owner, name, token, "its at_most limit".into()),
        }
    }

    /// Takes the time limits off a hold, if it has any. What was left of its minimum goes with them.
    pub fn remove(&mut self, register: &mut Register, agenda: &mut Agenda, name: &Name, token: Token) {
        let Some(mut timed) = self.by_grant.remove(&(token, name.clone())) else { return };
        self.bytes -= bytes_of(name, timed.record.slots.len());
        if self.first_of(token).is_none() {
            self.inherited.remove(&(timed.record.session, timed.record.request));
        }
        agenda.move_timer(&mut timed.timer, None, Chore::CheckTimeLimit(token, name.clone()));
        agenda.write(Change::EndTimed(token, name.clone()));
        register.set_limit(agenda, name, token, TimeLimit::None);
        register.release(agenda, OwnerKey::MINIMUM_HOLD, name, token);
    }

    /// For a break. A maximum stays, since a restart may forget the break.
    pub fn end_minimum(&mut self, register: &mut Register, agenda: &mut Agenda, name: &Name, token: Token) {
        let Some(timed) = self.by_grant.get_mut(&(token, name.clone())) else { return };
        let Some(at_most) = timed.record.at_most.filter(|_| timed.started != Time::NEVER) else {
            return self.remove(register, agenda, name, token);
        };
        if timed.limit() == TimeLimit::Minimum {
            timed.record.at_least = Duration::ZERO;
            let at_most = Some(timed.started + at_most - agenda.now());
            store(agenda, name, token, &TimedRecord { at_most, ..timed.record.clone() });
            register.set_limit(agenda, name, token, TimeLimit::Maximum);
            self.check(register, agenda, name, token);
        }
    }

    /// A release of a grant that was never used, which so ends its minimum hold too.
    pub fn decline(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        owner: OwnerKey,
        name: &Name,
        token: Token,
    ) {
        if register.owner(owner).session().is_some_and(|id| self.limit_of(id, name, token) != TimeLimit::None)
        {
            self.remove(register, agenda, name, token);
        }
        register.release(agenda, owner, name, token);
    }

    /// Whether its client has yet to be told of it.
    pub fn is_unanswered(&self, token: Token) -> bool {
        self.first_of(token).is_some_and(|(_, timed)| timed.started == Time::NEVER)
    }

    pub fn limit_of(&self, session: SessionId, name: &Name, token: Token) -> TimeLimit {
        let timed = self.by_grant.get(&(token, name.clone()));
        timed.filter(|timed| timed.record.session == session).map_or(TimeLimit::None, TimedHold::limit)
    }

    /// Whose the hold was, and what is left of its minimum.
    pub fn minimum_of(&self, now: Time, name: &Name, token: Token) -> Option<(SessionId, Duration)> {
        let TimedHold { record, started, .. } = self.by_grant.get(&(token, name.clone()))?;
        Some((record.session, record.at_least.saturating_sub(now - *started)))
    }

    pub fn minimum_count(&self) -> usize {
        self.by_grant.values().filter(|timed| timed.limit() == TimeLimit::Minimum).count()
    }

    pub fn bytes(&self) -> usize {
        self.by_grant.len() * TIMED_HOLD_BYTES + 2 * self.bytes
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.unanswered.len() + self.inherited.len() == 0
    }

    fn check_room(&self, agenda: &Agenda, waiter: &Waiter) -> Result<()> {
        let mut bytes = self.bytes;
        for (name, kind) in waiter.wants() {
            bytes += bytes_of(name, kind.slots().map_or(0, |slots| slots.take.into()));
        }
        let count = self.by_grant.len() + waiter.locks.len();
        check_limit(count, MAX_TIMED_HOLDS, "minimum holds and maximum holds on one server")?;
        check_limit(bytes, MAX_TIMED_HOLD_BYTES, "bytes for the names and slots of such holds")?;
        agenda.check_writable()
    }

    fn insert(&mut self, grant: TimedGrant, record: TimedRecord, started: Time) {
        self.bytes += bytes_of(&grant.1, record.slots.len());
        self.by_grant.insert(grant, TimedHold { record, started, timer: None });
    }

    fn first_of(&self, token: Token) -> Option<(&Name, &TimedHold)> {
        let ((found, name), timed) = self.by_grant.range((token, Name::from(""))..).next()?;
        (*found == token).then_some((name, timed))
    }
}

fn store(agenda: &mut Agenda, name: &Name, token: Token, record: &TimedRecord) {
    agenda.write(Change::PutTimed(token, name.clone(), Box::new(record.clone())));
}

fn next_limit(at_least: Duration) -> TimeLimit {
    if at_least.is_zero() { TimeLimit::Maximum } else { TimeLimit::Minimum }
}

fn acquire_of(register: &Register, waiter: &Waiter) -> Acquire {
    (register.owner(waiter.owner).session().expect("an acquire with terms is a session's"), waiter.request)
}

fn bytes_of(name: &Name, slots: usize) -> usize {
    name.as_bytes().len() + slots * size_of::<u16>()
}
