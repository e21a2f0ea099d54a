//! The lock server for one term, as a state machine: messages, notices, store results and the
//! time go in; effects come out, to be carried out in order.
//!
//! This file only hands each message and each job to the module that it is for. Read `core` for the
//! way from an acquire to its release, and `sessions` for the lease; the other features build on those.
//!
//! A lock that is lent may be free although the table has it. So its loan ends before a message about it
//! is handed on, and before an acquire, a waiter's return or a status page looks at it.
//!
//! An input costs no more than its own size times a logarithm. Whatever else it sets off goes on the
//! `agenda`, and [`LockManager::tick`] does one slice of that. So that this is safe, an input first notes
//! what every later step must respect: that a session has ended, or that a caller has left.

// The plain path.
mod acquires;
mod core;
mod sessions;

// What builds on it.
mod breaks;
mod broken_holds;
mod conversions;
mod deadlocks;
mod leaders;
mod local_sessions;
mod reports;
mod restarts;
mod store_results;
mod timed_holds;

use std::sync::Arc;

use self::acquires::Acquires;
use self::breaks::Breaks;
use self::core::{ClassicName, Core, Job, Journal, Stage, Standing, Tokens};
pub use self::core::{Effect, Outcome, PoolMaker};
use self::deadlocks::Deadlocks;
use self::leaders::Leaders;
pub use self::local_sessions::LocalFolder;
use self::reports::{Report, Reports};
use self::sessions::SESSION_COST;
use self::timed_holds::TimedHolds;
use super::access::{Right, Rules};
use super::store::Snapshot;
use super::table::Waiter;
use super::work::Budget;
use crate::limits::MAX_LOCK_SERVER_BYTES;
use crate::lock::protocol::messages::{IOERR, Message, NOENT, OK, Profile, RETRY, SessionId, Term};
use crate::lock::protocol::name::{Token, check_names};
use crate::lock::protocol::report::Metrics;
use crate::lock::protocol::session_file::{FileId, ServerFolder};
use crate::lock::protocol::terms::Amendment;
use crate::rpc::server::reply_cache::{CallId, Notice, Ticket};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// The units of work in one tick: a millisecond or two.
const SLICE: usize = 2_048;
/// The most that one job spends before the next has its turn.
const TURN: usize = 32;

/// What a term begins with.
#[derive(Default)]
pub struct Beginning {
    pub term: Term,
    /// The date in microseconds. Tokens start there or above.
    pub token_floor: Token,
    /// `None` without a state store.
    pub stored: Option<Snapshot>,
    /// With this it also serves sessions that have a file.
    pub local: Option<LocalFolder>,
    /// With this it also lends words to sessions that have a lifeline.
    pub pool_maker: Option<PoolMaker>,
    /// What the terms before have counted.
    pub counters: Metrics,
    pub policy: Policy,
}

#[derive(Clone, Copy)]
pub struct Policy {
    /// Otherwise their locks are free after a restart, as in the lab.
    pub pins_for_classic_clients: bool,
    /// For all that clients can make it keep.
    pub memory_limit: usize,
}

impl Default for Policy {
    fn default() -> Self {
        Self { pins_for_classic_clients: true, memory_limit: MAX_LOCK_SERVER_BYTES }
    }
}

pub struct LockManager {
    term: Term,
    policy: Policy,
    core: Core,
    breaks: Breaks,
    timed: TimedHolds,
    leaders: Leaders,
    deadlocks: Deadlocks,
    reports: Reports,
    folder: Option<Box<dyn ServerFolder>>,
    slice: usize,
}

impl LockManager {
    pub fn new(
        now: Time,
        Beginning { term, token_floor, stored, local, pool_maker, counters, policy }: Beginning,
    ) -> Self {
        let mut journal = Journal::new(stored.is_some());
        let Snapshot { token_ceiling, sessions, pinned, timed } = stored.unwrap_or_default();
        let token_ceiling = token_ceiling.max(local.as_ref().map_or(Token::NONE, LocalFolder::token_ceiling));
        let tokens = Tokens::new(now, token_floor, token_ceiling, &mut journal);
        let mut core = Core::new(now, journal, tokens, pinned, pool_maker, counters, policy.memory_limit);
        let timed = TimedHolds::inherit(&mut core, now, timed);
        restarts::await_sessions(&mut core, now, sessions);
        let (folder, files) = local.map(|local| (local.folder, local.sessions)).unzip();
        for found in files.unwrap_or_default() {
            local_sessions::inherit(&mut core, &timed, now, found);
        }
        core.agenda.add(Job::Recover);
        let (breaks, leaders, deadlocks, reports) = Default::default();
        let mut manager =
            Self { term, policy, core, breaks, timed, leaders, deadlocks, reports, folder, slice: SLICE };
        // With nothing to recover, the first request finds it ready.
        manager.tick(now, now);
        manager
    }

    pub fn term(&self) -> Term {
        self.term
    }

    /// `Hello` is the driver's to answer.
    #[inline]
    pub fn handle(&mut self, now: Time, call: CallId, ticket: Ticket, peer: &Arc<Peer>, message: Message) {
        match self.dispatch(now, call, ticket, peer, message) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.core.effects.reply(call, NOENT, Outcome::Nothing)
            }
            Err(error) => self.core.effects.fail(call, error),
        }
    }

    /// A closed socket is not a dead holder: only calls that wait are affected.
    pub fn notice(&mut self, now: Time, notice: Notice) {
        let core = &mut self.core;
        match notice {
            Notice::Absent(caller) => {
                core.set_standing(caller, Standing::PassedOver);
                local_sessions::note_connected(core, caller, false);
                self.leaders.note_absent(core, caller);
            }
            Notice::Present(caller) => {
                core.set_standing(caller, Standing::Eligible);
                local_sessions::note_connected(core, caller, true);
            }
            Notice::Gone(caller) => {
                core.set_standing(caller, Standing::Abandoned);
                self.leaders.note_absent(core, caller);
                self.breaks.forget(&mut core.agenda, |call| call.caller == caller);
            }
            Notice::GaveUp(_, None) => {}
            Notice::GaveUp(call, Some(ticket)) => {
                self.breaks.forget(&mut core.agenda, |other| other == call);
                core.give_up(now, call.caller, ticket);
            }
        }
    }

    /// The kernel says that the session's process has ended.
    pub fn process_died(&mut self, id: SessionId) {
        if let Some((key, _)) = self.core.owners.find(id) {
            sessions::note_death(&mut self.core, key);
        }
    }

    /// The next `count` changes are in the store.
    pub fn stored(&mut self, count: usize) {
        self.core.note_stored(count);
    }

    /// A write failed, and the driver keeps trying it. Sessions that are recorded carry on;
    /// callers that would have to wait for the store are refused.
    pub fn store_failed(&mut self, error: Error) {
        self.core.journal.fail(error);
    }

    pub fn set_rules(&mut self, rules: Rules) {
        self.core.rules = rules;
        // The next take must pass the new rules.
        self.core.loans().stop_all();
        self.leaders.dismiss_all(&mut self.core);
    }

    /// Does one slice of the jobs that are due, and of those whose time had come by `settled`.
    pub fn tick(&mut self, now: Time, settled: Time) {
        let mut slice = Budget::new(self.slice);
        while slice.is_left()
            && let Some(job) = self.core.next_job(now, settled)
        {
            let (mut turn, mut goes_on) = (Budget::new(TURN.min(self.slice)), true);
            while goes_on && turn.is_left() {
                turn.spend(1);
                goes_on = self.step(now, settled, &job, &mut turn);
            }
            if goes_on {
                self.core.agenda.add(job);
            }
            slice.spend(turn.spent());
        }
    }

    /// When to tick. It is in the past while work is left.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.core.next_deadline()
    }

    #[inline]
    pub fn next_effect(&mut self) -> Option<Effect> {
        match self.core.journal.next_change() {
            Some(change) => Some(Effect::Store(change)),
            None => self.core.effects.pop(),
        }
    }

    /// For a clean stop, after which only names really held should stay locked.
    pub fn unpin_unused_names(&mut self) {
        self.core.pins.unpin_all_unused(&mut self.core.journal);
    }

    /// Ends the term. The driver refuses the calls that still wait, and the manager is only to be dropped.
    pub fn resign(&mut self) {
        assert!(self.next_effect().is_none(), "a term ended with effects not carried out");
        self.core.loans().stop_all();
    }

    pub fn metrics(&self) -> Metrics {
        let (table, totals) = (self.core.table(), self.core.table().totals());
        let (takes, put_back) = self.core.loans().figures(|name| table.lock(name).holders.count() == 1);
        Metrics {
            active: true,
            recovering: self.core.recovery.is_some(),
            store_failing: self.core.journal.failure().is_some(),
            sessions: self.core.owners.session_count() as u64,
            grants: self.core.metrics.grants + takes,
            held_locks: (totals.held_locks - put_back) as u64,
            held_slots: totals.held_slots as u64,
            minimum_holds: self.timed.minimum_count() as u64,
            watchers: self.leaders.count() as u64,
            waiters: totals.waiters as u64,
            ..self.core.metrics.clone()
        }
    }

    /// What has been counted, which the next term goes on from.
    pub fn counters(&self) -> Metrics {
        Metrics { grants: self.metrics().grants, ..self.core.metrics.clone() }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.core.bytes()
    }

    /// Without an error, the call has been answered or will be.
    fn dispatch(
        &mut self,
        now: Time,
        call: CallId,
        ticket: Ticket,
        peer: &Arc<Peer>,
        message: Message,
    ) -> Result<()> {
        let core = &mut self.core;
        if let Some(name) = message.lock_in_question() {
            core.end_loan(now, name);
        }
        let (mut status, mut result) = (OK, Outcome::Nothing);
        match message {
            Message::Acquire { session, request, is_try, locks, releases, terms } => {
                check_names(locks.iter().map(|(name, _)| name))?;
                let (owner, request) = (core.owners.active(session, call.caller)?, Some(request));
                for (name, token) in releases.iter() {
                    core.release(now, owner, name, *token);
                }
                let waiter = Waiter {
                    owner,
                    call,
                    ticket,
                    request,
                    locks,
                    terms,
                    is_try,
                    awaits_pins: false,
                    since: now,
                };
                return self.acquires(now).begin(waiter);
            }
            Message::Release { session, grants } => {
                let owner = core.owners.active(session, call.caller)?;
                for (name, token) in grants.iter() {
                    core.release(now, owner, name, *token);
                }
            }
            Message::Cancel { session, request } => {
                let owner = core.owners.active(session, call.caller)?;
                if let Some(id) = core.owners.expect_session(owner).wait(request) {
                    core.turn_away(now, id);
                } else if let Some(acquire) = self.timed.take_back(core, now, (session, request)) {
                    core.answer_retry(now, acquire);
                }
            }
            Message::ClassicAcquire { clt, lid } => {
                let pins_names = self.policy.pins_for_classic_clients;
                return self.acquires(now).begin_classic(call, ticket, peer, clt, lid, pins_names);
            }
            Message::ClassicRelease { clt, lid } => {
                let (name, owner) =
                    (lid.into(), core.owners.find_classic(ClassicName::new(call.caller, clt)));
                let hold = owner.zip(core.table().lock(&name).holders.oldest().map(|hold| hold.token));
                let is_released = hold.is_some_and(|(owner, token)| core.release(now, owner, &name, token));
                (status, result) = (if is_released { OK } else { IOERR }, Outcome::Int(0));
            }
            // Sent in an earlier term of this process. Such a reclaim may lack locks granted since.
            Message::Open { term, .. } | Message::Reclaim { term, .. } if term != self.term => {
                return Err(ErrorKind::ServerRestarted.into());
            }
            Message::Open { profile, file, .. } => return self.open(call, peer, *profile, file),
            Message::Reclaim { session, claims, attachments, last, .. } => {
                let (owner, session) = core.owners.find(session).ok_or(ErrorKind::NotFound)?;
                session.check_own(call.caller, peer)?;
                if session.stage() != Stage::Awaited {
                    return Err(ErrorKind::NotFound.into());
                }
                let (has_file, claims) =
                    (session.has_file(), restarts::holds(now, owner, claims, attachments));
                core.owners.tie(owner, call.caller, peer);
                if has_file {
                    local_sessions::confirm(core, &mut self.breaks, now, owner, claims, last);
                } else {
                    restarts::reclaim(core, &self.timed, claims)?;
                }
                if last {
                    restarts::finish_session(core, owner);
                }
                if restarts::renew(core, now, owner) {
                    result = Outcome::Renewed;
                }
            }
            Message::Renew { session } => {
                let owner = core.owners.active(session, call.caller)?;
                status = if core.owners.expect_session(owner).renew(now) { OK } else { RETRY };
            }
            Message::Watch { session } => {
                let owner = core.owners.active(session, call.caller)?;
                sessions::watch(core, owner, call);
                return Ok(());
            }
            Message::Close { session } => return sessions::close(core, call, peer, session),
            Message::Evict { session } => return sessions::evict(core, call, peer, session),
            Message::Break { name, below } => {
                return self.breaks.begin(core, now, call, name, below, sessions::operator(peer));
            }
            Message::Busy { session, name, token } => {
                let owner = core.owners.active(session, call.caller)?;
                conversions::mark_in_use(core, owner, &name, token);
                core.note_possible_deadlock(now, owner);
            }
            Message::Amend { session, name, token, amendment } => {
                let owner = core.owners.active(session, call.caller)?;
                match amendment {
                    Amendment::Decline => self.timed.decline(core, now, owner, &name, token),
                    _ if core.table().hold(&name, token).is_none_or(|hold| hold.owner != owner) => {
                        status = IOERR
                    }
                    Amendment::Value { edition, value } => {
                        conversions::set_value(core, &name, token, edition, value)?
                    }
                    Amendment::Downgrade => conversions::downgrade(core, &self.breaks, owner, &name, token)?,
                }
            }
            Message::Observe { request, name, seen } => {
                return self.leaders.watch(core, call, request, name, seen);
            }
            Message::Unobserve { request } => self.leaders.dismiss(core, (call.caller, request)),
            Message::WaiterCount { name } => {
                result = Outcome::Number(core.table().lock(&name).waiter_count() as u64)
            }
            Message::Status(query) => {
                let report = Report::Status(query, core.rules.visible_to(peer));
                return self.reports.ask(core, call, report);
            }
            Message::Condition => {
                // An awaited client may hold any lock.
                let shows_clients = core.rules.allows_all(peer, Right::See);
                return self.reports.ask(core, call, Report::Condition { shows_clients });
            }
            Message::ClassicStat { .. } => {
                return self.reports.ask(core, call, Report::grant_count(true));
            }
            Message::GrantCount => {
                return self.reports.ask(core, call, Report::grant_count(false));
            }
            Message::Hello { .. } => return Err(ErrorKind::NoProcedure.into()),
        }
        self.core.effects.reply(call, status, result);
        Ok(())
    }

    fn acquires(&mut self, now: Time) -> Acquires<'_> {
        let Self { core, timed, breaks, leaders, reports, folder, .. } = self;
        Acquires { now, core, timed, breaks, leaders, reports, is_local: folder.is_some() }
    }

    fn open(&mut self, call: CallId, peer: &Arc<Peer>, profile: Profile, file: Option<FileId>) -> Result<()> {
        let id = sessions::take_id(&mut self.core, &profile)?;
        let file = match (file, &self.folder) {
            (None, _) => None,
            (Some(file), Some(folder)) => Some(local_sessions::begin(&**folder, file, id, &profile)?),
            (Some(_), None) => return Err(ErrorKind::NoProcedure.into()),
        };
        sessions::open(&mut self.core, call, peer, id, profile, file);
        Ok(())
    }

    /// One step of a job. True if it has more to do.
    fn step(&mut self, now: Time, settled: Time, job: &Job, budget: &mut Budget) -> bool {
        let core = &mut self.core;
        match job {
            Job::PassLocksOn => return self.acquires(now).pass_on(budget),
            Job::FollowStore => return store_results::follow(core, &mut self.timed, now, budget),
            Job::FollowCaller(caller) => return core.follow_caller(now, *caller, budget),
            Job::CheckSession(id) => {
                budget.spend(SESSION_COST);
                let Some((key, _)) = core.owners.find(*id) else { return false };
                local_sessions::check(core, &mut self.timed, now, key, budget);
                sessions::check(core, now, settled, key);
            }
            Job::ClearSession(id) => return sessions::clear(core, now, *id, budget),
            Job::RecordSession(id) => budget.spend(sessions::record(core, *id)),
            Job::AnswerWatch(id) => sessions::answer_watch(core, *id, budget),
            Job::Recover if core.recovery.is_some() => {
                let goes_on = restarts::recover(core, &mut self.timed, now);
                if core.recovery.is_none() {
                    self.breaks.start_again(&mut core.agenda);
                    self.leaders.dismiss_all(core);
                }
                return goes_on;
            }
            Job::Recover => {}
            Job::Break(name) => return self.breaks.step(core, &mut self.timed, now, name),
            Job::TakeBroken(token, name) => broken_holds::take(core, now, name, *token),
            Job::CheckTimeLimit(token, name) => self.timed.check(core, now, name, *token),
            Job::ShowLeader(name) => return self.leaders.show(core, name),
            Job::DismissWatchers(caller) => return self.leaders.dismiss_next(core, *caller),
            Job::SearchForDeadlocks => return self.deadlocks.search(core, now, budget),
            Job::Unpin(name) => core.pins.unpin_if_idle(now, name, &mut core.journal, &mut core.agenda),
            Job::Report => return self.reports.answer_next(core, &self.timed, now, budget),
        }
        false
    }
}

#[cfg(test)]
mod tests;
