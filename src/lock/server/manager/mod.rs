//! The lock server for one term, as a state machine: messages, notices, store results and the
//! time go in; effects come out, to be carried out in order.
//!
//! This file hands each message and each chore to the part that it is for. Read `acquires` for the way to a
//! grant, `register` for the release, and `session` for the lease. The other features build on those.
//!
//! A lock that is lent may be free although the table has it. So its loan ends before a message about it
//! is handed on, and before a status page looks at it.
//!
//! An input costs no more than its own size times a logarithm. Whatever else it sets off goes on the
//! `agenda`, and [`LockManager::tick`] does one slice of that. So that this is safe, an input first notes
//! what every later step must respect: that a session has ended, or that a caller has left.

// The plain path, and what it stands on.
mod acquires;
mod agenda;
mod beginning;
mod chores;
mod effects;
mod register;
mod room;
mod session;
mod sessions;
mod tokens;

// What builds on it.
mod breaks;
mod client_files;
mod conversions;
mod deadlocks;
mod leaders;
mod recovery;
mod reports;
mod store_results;
mod timed_holds;

use self::agenda::Agenda;
pub use self::beginning::{Beginning, Policy};
use self::breaks::Breaks;
use self::chores::Chore;
use self::client_files::ClientFiles;
pub use self::client_files::LocalFolder;
use self::deadlocks::Deadlocks;
pub use self::effects::{Effect, Outcome};
use self::leaders::{Leaders, Watcher};
use self::recovery::RecoveryPeriod;
#[cfg(test)]
pub use self::register::PoolMaker;
use self::register::{Register, Standing};
use self::reports::{Report, Reports, View};
use self::room::{Allowance, Share};
use self::session::{SESSION_COST, Session};
use self::sessions::Sessions;
use self::timed_holds::TimedHolds;
use self::tokens::Tokens;
use super::access::Rules;
use super::store::{SessionRecord, Snapshot};
use super::table::{TimeLimit, Waiter};
use crate::lock::protocol::messages::{IOERR, Message, NOENT, OK, RETRY, SessionId, Term};
use crate::lock::protocol::name::{Token, check_names};
use crate::lock::protocol::report::Metrics;
use crate::lock::protocol::terms::{Amendment, Terms};
use crate::rpc::server::reply_cache::Notice;
use crate::rpc::server::service::ServiceRequest;
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// The units of work in one tick: a millisecond or two.
const SLICE: usize = 2_048;
/// The most that one chore spends before the next has its turn.
const TURN: usize = 32;

pub struct LockManager {
    term: Term,
    policy: Policy,
    /// The service has checked each message by them. Here they decide what an answer may show.
    rules: Rules,
    agenda: Agenda,
    register: Register,
    tokens: Tokens,
    sessions: Sessions,
    recovery: RecoveryPeriod,
    files: ClientFiles,
    breaks: Breaks,
    timed: TimedHolds,
    leaders: Leaders,
    deadlocks: Deadlocks,
    reports: Reports,
    slice: usize,
}

impl LockManager {
    pub fn new(now: Time, beginning: Beginning) -> Self {
        let Beginning { term, token_floor, stored, local, pool_maker, counters, policy } = beginning;
        let mut agenda = Agenda::new(now, stored.is_some(), counters);
        let Snapshot { token_ceiling, sessions: records, pinned, timed } = stored.unwrap_or_default();
        let (folder, found) = local.map_or((None, Vec::new()), |it| (Some(it.folder), it.sessions));
        let tokens =
            Tokens::new(&mut agenda, token_floor, token_ceiling.max(client_files::token_ceiling(&found)));
        let timed = TimedHolds::inherit(&mut agenda, timed);
        let (mut register, mut sessions) = (Register::new(&pinned, pool_maker), Sessions::default());
        let recovery = RecoveryPeriod::begin(&mut register, &mut agenda, &mut sessions, records, pinned);
        let mut files = ClientFiles::new(folder);
        for found in found {
            files.inherit(&mut register, &mut agenda, &mut sessions, &timed, found);
        }
        let mut manager = Self {
            term,
            policy,
            rules: Rules::default(),
            agenda,
            register,
            tokens,
            sessions,
            recovery,
            files,
            breaks: Breaks::default(),
            timed,
            leaders: Leaders::default(),
            deadlocks: Deadlocks::default(),
            reports: Reports::default(),
            slice: SLICE,
        };
        // With nothing to recover, the first request finds it ready.
        manager.tick(now, now);
        manager
    }

    pub fn term(&self) -> Term {
        self.term
    }

    /// `Hello` is the driver's to answer.
    #[inline]
    pub fn handle(&mut self, now: Time, request: &ServiceRequest<'_>, message: Message) {
        self.agenda.begin_input(now);
        match self.dispatch(request, message) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.agenda.reply(request.call, NOENT, Outcome::Nothing)
            }
            Err(error) => self.agenda.fail(request.call, error),
        }
    }

    /// A closed socket is not a dead holder: only calls that wait are affected.
    pub fn notice(&mut self, now: Time, notice: Notice) {
        let Self { agenda, register, .. } = self;
        agenda.begin_input(now);
        match notice {
            Notice::Absent(caller) => {
                register.set_standing(agenda, caller, Standing::PassedOver);
                self.files.note_connected(agenda, caller, false);
                self.leaders.note_absent(agenda, caller);
            }
            Notice::Present(caller) => {
                register.set_standing(agenda, caller, Standing::Eligible);
                self.files.note_connected(agenda, caller, true);
            }
            Notice::Gone(caller) => {
                register.set_standing(agenda, caller, Standing::Abandoned);
                self.leaders.note_absent(agenda, caller);
                self.breaks.forget(agenda, |call| call.caller == caller);
            }
            Notice::GaveUp(_, None) => {}
            Notice::GaveUp(call, Some(ticket)) => {
                self.breaks.forget(agenda, |other| other == call);
                register.give_up(agenda, call.caller, ticket);
            }
        }
    }

    /// The kernel says that the session's process has ended.
    pub fn process_died(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.live(id) {
            session.note_death(&mut self.register, &mut self.agenda);
        }
    }

    /// A write has stored so many more changes. Or it has failed, and the driver keeps trying it: sessions
    /// that are recorded then carry on, and callers that would have to wait for the store are refused.
    pub fn end_write(&mut self, outcome: Result<usize>) {
        self.agenda.end_write(outcome);
        self.tokens.follow_store(&self.agenda);
    }

    pub fn set_rules(&mut self, rules: Rules) {
        self.rules = rules;
        // The next take must pass the new rules.
        self.register.loans().stop_all();
        self.leaders.dismiss_all(&mut self.agenda);
    }

    /// Does one slice of the chores that are due, and of those whose time had come by `settled`.
    pub fn tick(&mut self, now: Time, settled: Time) {
        self.agenda.begin_input(now);
        while self.agenda.spent() < self.slice {
            self.tokens.replenish(now);
            if acquires::can_pass_on(&self.register, &self.tokens) {
                self.agenda.add(Chore::PassLocksOn);
            }
            let Some(chore) = self.agenda.next_chore(settled) else { return };
            let (turn_ends, mut goes_on) = (self.agenda.spent() + TURN.min(self.slice), true);
            while goes_on && self.agenda.spent() < turn_ends {
                self.agenda.spend(1);
                goes_on = self.step(settled, &chore);
            }
            if goes_on {
                self.agenda.add(chore);
            }
        }
    }

    /// When to tick. It is in the past while work is left.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.agenda.next_deadline().min(acquires::next_deadline(&self.register, &self.tokens))
    }

    #[inline]
    pub fn next_effect(&mut self) -> Option<Effect> {
        let mut effect = self.agenda.next_effect();
        if let Some(Effect::Reply { result: Outcome::Outage(outage), .. }) = &mut effect {
            *outage = self.view().outage(!self.rules.are_in_force());
        }
        effect
    }

    /// Ends the term. After a clean stop, only the names that are really held stay locked. The driver carries
    /// out the last effects, and refuses the calls that still wait.
    pub fn resign(&mut self, is_clean_stop: bool) {
        self.register.loans().stop_all();
        if is_clean_stop {
            self.register.unpin_all_unused(&mut self.agenda);
        }
    }

    pub fn metrics(&self) -> Metrics {
        Metrics { watchers: self.leaders.count() as u64, ..self.view().metrics() }
    }

    /// What has been counted, which the next term goes on from.
    pub fn counters(&self) -> Metrics {
        Metrics { grants: self.metrics().grants, ..self.agenda.counters().clone() }
    }

    /// About what clients have made it keep.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.register.bytes() + self.sessions.bytes() + self.timed.bytes() + self.leaders.bytes()
    }

    /// Without an error, the call has been answered or will be.
    fn dispatch(&mut self, request: &ServiceRequest<'_>, message: Message) -> Result<()> {
        let &ServiceRequest { call, ticket, peer, .. } = request;
        let memory = self.memory();
        let Self { agenda, register, sessions, timed, .. } = self;
        let (mut status, mut result, since) = (OK, Outcome::Nothing, agenda.now());
        match message {
            Message::Acquire { session, request, is_try, locks, releases, terms } => {
                check_names(locks.iter().map(|(name, _)| name))?;
                let owner = sessions.active(session, call.caller)?.owner();
                for (name, token) in releases.iter() {
                    register.release(agenda, owner, name, *token);
                }
                let waiter =
                    Waiter { owner, call, ticket, request, locks, terms, is_try, awaits_pins: false, since };
                return self.acquire(waiter);
            }
            Message::Release { session, grants } => {
                let owner = sessions.active(session, call.caller)?.owner();
                for (name, token) in grants.iter() {
                    register.release(agenda, owner, name, *token);
                }
            }
            Message::Cancel { session, request } => {
                let owner = sessions.active(session, call.caller)?.owner();
                if let Some(&id) = register.owner(owner).waits().get(&request) {
                    register.withdraw(agenda, id, None);
                } else if let Some(call) = timed.take_back(register, agenda, Some(owner), (session, request))
                {
                    agenda.turn_away(call);
                }
            }
            Message::ClassicAcquire { clt, lid } => {
                let owner =
                    register.classic_owner(call.caller, clt, peer, self.policy.pins_for_classic_clients);
                let outcome = self.acquire(Waiter::classic(since, owner, call, ticket, lid));
                self.register.remove_owner_if_idle(owner);
                return outcome;
            }
            Message::ClassicRelease { clt, lid } => {
                let is_released = acquires::release_classic(register, agenda, call.caller, clt, lid);
                (status, result) = (if is_released { OK } else { IOERR }, Outcome::Int(0));
            }
            // Sent in an earlier term of this process. Such a reclaim may lack locks granted since.
            Message::Open { term, .. } | Message::Reclaim { term, .. } if term != self.term => {
                return Err(ErrorKind::ServerRestarted.into());
            }
            Message::Open { profile, file, .. } => {
                sessions.check_room(&profile)?;
                memory.check(Share::Modest)?;
                agenda.check_writable()?;
                let id = SessionId(self.tokens.take(agenda).0);
                let ledger =
                    file.map(|file| self.files.begin(agenda, call.caller, file, id, &profile)).transpose()?;
                let record =
                    SessionRecord { profile: *profile, identity: peer.identity.clone(), broken: Vec::new() };
                sessions
                    .insert(Session::new(register, id, record, ledger))
                    .open(register, agenda, call, peer);
                return Ok(());
            }
            Message::Reclaim { session, claims, attachments, last, .. } => {
                let (session, claims) = (sessions.find(session)?, recovery::claims(claims, attachments));
                session.begin_reclaim(register, call.caller, peer)?;
                if register.owner(session.owner()).ledger().is_some() {
                    self.files.tie(agenda, session.id(), call.caller);
                    self.files.confirm(register, agenda, session, claims, last, memory);
                    self.breaks.start_again(agenda);
                } else {
                    memory.check(Share::Reclaim)?;
                    recovery::reclaim(register, agenda, timed, session, claims, self.tokens.next())?;
                }
                result = self.recovery.answer_reclaim(register, agenda, session, last);
            }
            Message::Renew { session } => {
                status =
                    if sessions.active(session, call.caller)?.renew(register, since) { OK } else { RETRY };
            }
            Message::Watch { session } => {
                sessions.active(session, call.caller)?.watch(agenda, call);
                return Ok(());
            }
            Message::Close { session } => return sessions.find(session)?.close(register, agenda, call, peer),
            Message::Evict { session } => return sessions.find(session)?.evict(register, agenda, call, peer),
            Message::Break { name, below } => {
                let below = below.map(|below| below.min(self.tokens.bound()));
                register.end_loan(agenda, &name);
                return self.breaks.begin(agenda, call, name, below, session::operator(peer));
            }
            Message::Busy { session, name, token } => {
                let owner = sessions.active(session, call.caller)?.owner();
                register.end_loan(agenda, &name);
                register.mark_in_use(agenda, owner, &name, token);
            }
            Message::Amend { session, name, token, amendment } => {
                let owner = sessions.active(session, call.caller)?.owner();
                register.end_loan(agenda, &name);
                if amendment == Amendment::Decline {
                    timed.decline(register, agenda, owner, &name, token);
                } else if register.table().hold_of(owner, &name, token).is_none() {
                    status = IOERR;
                } else {
                    conversions::amend(register, agenda, (&name, token), amendment, memory)?;
                }
            }
            Message::Observe { request, name, seen } => {
                register.end_loan(agenda, &name);
                memory.check(Share::Modest)?;
                return self.leaders.watch(register, agenda, request, Watcher { call, ticket, name, seen });
            }
            Message::Unobserve { request } => self.leaders.dismiss(agenda, (call.caller, request)),
            Message::WaiterCount { name } => {
                result = Outcome::Number(register.table().lock(&name).waiter_count() as u64)
            }
            Message::Status(_) | Message::Condition | Message::ClassicStat { .. } | Message::GrantCount => {
                let report = Report::asked_by(message, peer, &self.rules);
                return self.reports.ask(register, agenda, call, report);
            }
            Message::Hello { .. } => return Err(ErrorKind::NoProcedure.into()),
        }
        self.agenda.reply(call, status, result);
        Ok(())
    }

    /// Leads an acquire past the features that have a say in it, and then along the plain path.
    fn acquire(&mut self, mut waiter: Waiter) -> Result<()> {
        let Self { agenda, register, .. } = self;
        let tokens_to_lend = register.end_loans_for(agenda, &waiter);
        if waiter.is_try && self.files.has_folder() {
            client_files::free_from_the_dead(register, agenda, &mut self.sessions, &waiter)?;
        }
        if let Some(terms) = &waiter.terms {
            terms.check(&waiter.locks)?;
            if terms.has_time_limit() {
                self.timed.prepare(register, agenda, &waiter)?;
            }
            // Until every holder has reclaimed, only a holder's word on a lock's slots counts.
            register.table().check_slot_counts(&waiter, register.is_complete())?;
            conversions::prepare_upgrade(register, agenda, &waiter)?;
        }
        // Only now, since its releases and the loans that it ended may have made room.
        self.memory().check(self.register.owner(waiter.owner).share())?;
        let Self { agenda, register, .. } = self;
        if acquires::admit(register, agenda, &mut self.tokens, &mut waiter)? {
            self.grant(&waiter, tokens_to_lend);
        } else {
            acquires::enqueue(register, agenda, waiter);
        }
        Ok(())
    }

    /// For an acquire that its locks admit.
    fn grant(&mut self, waiter: &Waiter, tokens_to_lend: u16) -> Token {
        let Self { agenda, register, tokens, .. } = self;
        let token = acquires::take_token(register, agenda, tokens, waiter);
        let mut result = match waiter.terms.as_deref() {
            Some(Terms { upgrades: Some(_), .. }) => {
                Ok(conversions::upgrade(register, agenda, waiter, token))
            }
            Some(terms) if terms.has_time_limit() => {
                match self.timed.grant(register, agenda, waiter, token) {
                    Ok(()) => return token,
                    Err(error) => Err(error),
                }
            }
            _ => acquires::grant(register, agenda, waiter, token, TimeLimit::None),
        };
        // A word is lent only while nobody is looking on.
        if let (Ok(Outcome::Granted(granted)), [(name, _)]) = (&result, &waiter.locks[..])
            && register.owner(waiter.owner).can_borrow()
            && waiter.is_plain()
            && self.reports.is_empty()
            && !self.leaders.is_watched(name)
            && let Some(offer) = register.lend(agenda, tokens, name, tokens_to_lend)
        {
            result = Ok(Outcome::Lent(*granted, offer));
        }
        agenda.answer(waiter.call, result);
        token
    }

    /// One step of a chore. True if it has more to do.
    fn step(&mut self, settled: Time, chore: &Chore) -> bool {
        let Self { agenda, register, sessions, timed, .. } = self;
        match chore {
            Chore::PassLocksOn => {
                if let Some(waiter) = acquires::next_admitted(register, agenda, &self.tokens) {
                    let token = self.grant(&waiter, 1);
                    self.files.note_tentative(&self.register, self.agenda.now(), waiter, token);
                }
                return acquires::can_pass_on(&self.register, &self.tokens);
            }
            Chore::FollowStore => return store_results::follow(register, agenda, sessions, timed),
            Chore::FollowCaller(caller) => return register.follow_caller(agenda, *caller),
            Chore::CheckLease(id)
            | Chore::LookAtFile(id)
            | Chore::RecordSession(id)
            | Chore::AnswerWatch(id) => {
                agenda.spend(SESSION_COST);
                match (chore, sessions.live(*id)) {
                    (_, None) => self.files.forget(agenda, *id),
                    (Chore::CheckLease(_), Some(session)) => session.check_lease(register, agenda, settled),
                    (Chore::LookAtFile(_), Some(session)) => {
                        self.files.look(register, agenda, timed, session)
                    }
                    (Chore::RecordSession(_), Some(session)) => session.record(register, agenda),
                    (_, Some(session)) => session.answer_watch(register, agenda),
                }
            }
            Chore::ClearSession(id) => {
                let Ok(session) = sessions.find(*id) else { return false };
                if session.clear(register, agenda) {
                    return true;
                }
                // Only then is it certain that it will reclaim nothing, even after another restart.
                if session.is_end_stored(agenda) {
                    self.recovery.stop_awaiting(agenda, session);
                    sessions.remove(*id).finish(register, agenda);
                }
            }
            Chore::Recover if register.is_complete() => {
                self.breaks.start_again(agenda);
                self.leaders.dismiss_all(agenda);
            }
            Chore::Recover => return self.recovery.step(register, agenda, timed),
            Chore::Break(name) => {
                return self.breaks.step(register, agenda, timed, name, self.tokens.bound());
            }
            Chore::TakeBroken(token, name) => register.take_broken(agenda, name, *token),
            Chore::CheckTimeLimit(token, name) => timed.check(register, agenda, name, *token),
            Chore::ShowLeader(name) => return self.leaders.show(register, agenda, name),
            Chore::DismissWatchers(caller) => return self.leaders.dismiss_next(agenda, *caller),
            Chore::SuspectDeadlock => self.deadlocks.suspect(agenda),
            Chore::SearchForDeadlocks => return self.deadlocks.search(register, agenda, &self.rules),
            Chore::Unpin(name) => register.unpin_if_unused(agenda, name),
            Chore::Report if self.reports.look_at_a_loan(register, agenda) => return true,
            Chore::Report => {
                let Some((call, report)) = self.reports.pop() else { return false };
                let (result, cost) = self.view().answer(report);
                self.agenda.spend(cost);
                self.agenda.reply(call, OK, result);
                return true;
            }
        }
        false
    }

    fn memory(&self) -> Allowance {
        Allowance { used: self.bytes(), limit: self.policy.memory_limit }
    }

    fn view(&self) -> View<'_> {
        let Self { agenda, register, sessions, recovery, timed, .. } = self;
        View { agenda, register, sessions, recovery, timed }
    }
}

#[cfg(test)]
mod tests;
