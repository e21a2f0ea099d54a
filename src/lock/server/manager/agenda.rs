//! All that a step leaves to be done: effects, which the driver carries out at once, and chores, which are
//! due now, at a time, when a lock next changes, or when the store has caught up.

use std::collections::{BTreeSet, VecDeque};

use super::chores::{Chore, Pending};
use super::effects::{Effect, Outcome};
use super::room::check_limit;
use crate::limits::{MAX_CALLS_AWAITING_STORE, MAX_STORE_WRITE_TIME};
use crate::lock::protocol::messages::{OK, RETRY};
use crate::lock::protocol::name::Name;
use crate::lock::protocol::report::Metrics;
use crate::lock::server::round_robin::RoundRobin;
use crate::lock::server::store::Change;
use crate::rpc::server::reply_cache::CallId;
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind, Result};

/// Counts the changes of a term.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChangeNumber(u64);

#[derive(Default)]
pub struct Agenda {
    now: Time,
    spent: usize,
    effects: VecDeque<Effect>,
    counters: Metrics,

    due: [RoundRobin<Chore>; Chore::KINDS],
    /// A bit for each kind that has a chore.
    due_kinds: u32,
    next_kind: usize,
    timers: BTreeSet<(Time, Chore)>,
    first_timer: Time,
    awaiting_change: BTreeSet<Chore>,

    has_store: bool,
    written: ChangeNumber,
    stored: ChangeNumber,
    store_failure: Option<Error>,
    /// When the write that is under way counts as hung. It stays in the past while that does hang.
    write_overdue_at: Option<Time>,
    /// Apart, since a failure refuses the calls and leaves these waiting.
    ends_awaiting_store: VecDeque<(ChangeNumber, Pending)>,
    calls_awaiting_store: VecDeque<(ChangeNumber, Pending)>,
}

impl Agenda {
    /// Without a store, every change counts as stored at once.
    pub fn new(now: Time, has_store: bool, counters: Metrics) -> Self {
        Self { now, has_store, counters, first_timer: Time::NEVER, ..Self::default() }
    }

    /// That of the input that is being handled.
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn begin_input(&mut self, now: Time) {
        (self.now, self.spent) = (now, 0);
    }

    /// The work that this input has done. A unit is about the cost of granting or releasing one lock.
    pub fn spent(&self) -> usize {
        self.spent
    }

    pub fn spend(&mut self, units: usize) {
        self.spent += units;
    }

    pub fn counters(&self) -> &Metrics {
        &self.counters
    }

    /// They are only figures: no step depends on them.
    pub fn count(&mut self) -> &mut Metrics {
        &mut self.counters
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let waiting = self.ends_awaiting_store.len() + self.calls_awaiting_store.len();
        self.next_deadline() == Time::NEVER && waiting + self.awaiting_change.len() == 0
    }
}

// Effects.
impl Agenda {
    pub fn push(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    pub fn reply(&mut self, call: CallId, status: i32, result: Outcome) {
        self.push(Effect::Reply { call, status, result });
    }

    #[inline]
    pub fn answer(&mut self, call: CallId, result: Result<Outcome>) {
        match result {
            Ok(result) => self.reply(call, OK, result),
            Err(error) => self.fail(call, error),
        }
    }

    pub fn fail(&mut self, call: CallId, error: Error) {
        self.push(Effect::Fail { call, error });
    }

    /// For an acquire that is not granted. The manager adds the reason, if it grants nothing at all.
    pub fn turn_away(&mut self, call: CallId) {
        self.reply(call, RETRY, Outcome::Outage(None));
    }

    #[inline]
    pub fn next_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }
}

// Chores.
impl Agenda {
    pub fn add(&mut self, chore: Chore) {
        self.due_kinds |= 1 << chore.kind();
        self.due[chore.kind()].add(chore);
    }

    pub fn add_at(&mut self, at: Time, chore: Chore) {
        self.first_timer = self.first_timer.min(at);
        self.timers.insert((at, chore));
    }

    /// For a chore whose record keeps its time in `timer`. `None` cancels it.
    pub fn move_timer(&mut self, timer: &mut Option<Time>, at: Option<Time>, chore: Chore) {
        if let Some(old) = std::mem::replace(timer, at) {
            self.timers.remove(&(old, chore.clone()));
            self.find_first_timer();
        }
        if let Some(at) = at {
            self.add_at(at, chore);
        }
    }

    /// For [`Chore::Break`] and [`Chore::ShowLeader`]. It becomes due once, when its lock's holders change.
    pub fn await_change(&mut self, chore: Chore) {
        self.awaiting_change.insert(chore);
    }

    pub fn stop_awaiting(&mut self, chore: &Chore) {
        self.awaiting_change.remove(chore);
    }

    #[inline]
    pub fn note_change(&mut self, name: &Name) {
        if !self.awaiting_change.is_empty() {
            self.wake_chores_of(name);
        }
    }

    /// It is in the past while a chore is due.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        if self.due_kinds == 0 { self.first_timer } else { Time::ZERO }
    }

    /// A timer counts once `settled` has reached it, so that no message that came in time is overlooked.
    pub fn next_chore(&mut self, settled: Time) -> Option<Chore> {
        if self.first_timer <= settled
            && let Some((_, chore)) = self.timers.pop_first()
        {
            self.find_first_timer();
            self.add(chore);
        }
        if self.due_kinds == 0 {
            self.next_kind = 0;
            return None;
        }
        let later_kinds = self.due_kinds >> self.next_kind << self.next_kind;
        let kind = if later_kinds == 0 { self.due_kinds } else { later_kinds }.trailing_zeros() as usize;
        let chore = self.due[kind].take();
        if self.due[kind].is_empty() {
            self.due_kinds &= !(1 << kind);
        }
        self.next_kind = kind + 1;
        chore
    }

    fn wake_chores_of(&mut self, name: &Name) {
        for chore in [Chore::Break(name.clone()), Chore::ShowLeader(name.clone())] {
            if self.awaiting_change.remove(&chore) {
                self.add(chore);
            }
        }
    }

    fn find_first_timer(&mut self) {
        self.first_timer = self.timers.first().map_or(Time::NEVER, |&(at, _)| at);
    }
}

// The store.
impl Agenda {
    pub fn has_store(&self) -> bool {
        self.has_store
    }

    pub fn write(&mut self, change: Change) -> ChangeNumber {
        if self.has_store {
            self.written.0 += 1;
            self.push(Effect::Store(change));
            self.add(Chore::FollowStore);
        }
        self.written
    }

    /// It comes back from [`Agenda::next_pending`] when the change that this returns is stored.
    pub fn await_store(&mut self, pending: Pending) -> ChangeNumber {
        match pending {
            Pending::End(_) => self.ends_awaiting_store.push_back((self.written, pending)),
            _ => self.calls_awaiting_store.push_back((self.written, pending)),
        }
        self.add(Chore::FollowStore);
        self.written
    }

    pub fn is_stored(&self, change: ChangeNumber) -> bool {
        change <= self.stored
    }

    pub fn store_failure(&self) -> Option<&Error> {
        self.store_failure.as_ref()
    }

    /// For a call that needs a write.
    pub fn check_writable(&self) -> Result<()> {
        match &self.store_failure {
            Some(error) => Err(error.clone()),
            None => self.check_room(),
        }
    }

    /// Calls would pile up behind a slow store.
    pub fn check_room(&self) -> Result<()> {
        let wanted = self.calls_awaiting_store.len() + 1;
        check_limit(wanted, MAX_CALLS_AWAITING_STORE, "calls waiting for the state store")
    }

    /// A write has stored so many more changes, or has failed.
    pub fn end_write(&mut self, outcome: Result<usize>) {
        if let Ok(count) = outcome {
            self.stored.0 += count as u64;
            assert!(self.stored <= self.written, "the store confirmed a change that it was not given");
            if self.store_failure.is_some() && self.write_overdue_at.is_some() {
                log_later!(Warn, "the state store has finished its write, and can be written again");
            }
        }
        let mut timer = self.write_overdue_at.take();
        self.move_timer(&mut timer, None, Chore::FollowStore);
        self.store_failure = outcome.err();
        self.add(Chore::FollowStore);
    }

    /// One step of [`Chore::FollowStore`].
    pub fn next_pending(&mut self) -> Option<(Pending, Result<()>)> {
        self.time_write();
        if self.ends_awaiting_store.front().is_some_and(|&(change, _)| self.is_stored(change)) {
            return self.ends_awaiting_store.pop_front().map(|(_, end)| (end, Ok(())));
        }
        let &(change, _) = self.calls_awaiting_store.front()?;
        let stored = if self.is_stored(change) { Ok(()) } else { Err(self.store_failure.clone()?) };
        self.calls_awaiting_store.pop_front().map(|(_, call)| (call, stored))
    }

    /// A disk that hangs reports nothing.
    fn time_write(&mut self) {
        if self.stored == self.written || self.store_failure.is_some() {
            return;
        }
        let overdue_at = *self.write_overdue_at.get_or_insert(self.now + MAX_STORE_WRITE_TIME);
        if self.now < overdue_at {
            return self.add_at(overdue_at, Chore::FollowStore);
        }
        let cause = format!("a write to the state store has not finished in {MAX_STORE_WRITE_TIME:?}");
        log_later!(Error, "{cause}");
        self.store_failure = Some(ErrorKind::Store.because(cause));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lock::protocol::messages::SessionId;

    #[test]
    fn a_crowd_of_one_kind_holds_up_no_other() {
        let mut agenda = Agenda::new(Time::ZERO, false, Metrics::default());
        for id in 0..100 {
            agenda.add(Chore::ClearSession(SessionId(id)));
        }
        agenda.add(Chore::Report);
        let taken = [(); 3].map(|()| agenda.next_chore(Time::ZERO).unwrap());
        assert_eq!(
            taken,
            [Chore::ClearSession(SessionId(0)), Chore::Report, Chore::ClearSession(SessionId(1))]
        );
    }
}
