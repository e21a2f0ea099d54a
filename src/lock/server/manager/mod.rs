//! The lock server for one term, as a state machine: messages, notices, store results and the
//! time go in; effects come out, to be carried out in order.

mod breaks;
mod journal;
mod sessions;
mod status;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use slab::Slab;

use self::breaks::PendingBreak;
use self::journal::{Journal, Then};
use self::sessions::Session;
use super::store::{Change, Snapshot};
use super::table::{Event, Hold, Holdup, OwnerId, Table, Waiter, WaiterId};
use crate::limits::{MAX_LOCKS, MAX_LOCKS_PER_CLIENT, MAX_WAITERS, MAX_WAITERS_PER_CLIENT};
use crate::lock::protocol::condition::Condition;
use crate::lock::protocol::messages::{
    self, Granted, IOERR, Message, NOENT, OK, RETRY, Recall, SessionId, Term,
};
use crate::lock::protocol::name::{Locks, Mode, Name, Token, check_names};
use crate::lock::protocol::report::{LockStatus, Metrics};
use crate::rpc::Encode;
use crate::rpc::protocol::wire::Nonce;
use crate::rpc::server::reply_cache::{CallId, Caller, Notice};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{Error, ErrorKind, Map, Result};

#[derive(Debug)]
pub enum Effect {
    Reply {
        call: CallId,
        status: i32,
        result: Outcome,
    },
    Fail {
        call: CallId,
        error: Error,
    },
    /// Write these in order, and report the count with [`LockManager::stored`].
    Store(Change),
    /// Call [`LockManager::process_died`] if this process ends before the session does.
    WatchProcess {
        session: SessionId,
        pid: u32,
    },
    SessionEnded(SessionId),
}

#[derive(Debug)]
pub enum Outcome {
    Nothing,
    /// The lab's `int`.
    Int(u32),
    Number(u64),
    Granted(Granted),
    Recalls(Vec<Recall>),
    Page(Vec<LockStatus>),
    Condition(Box<Condition>),
    /// With the RETRY that ends an acquire: why the server grants nothing, if it does not.
    Outage(Option<String>),
}

impl Encode for Outcome {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Nothing => {}
            Self::Int(int) => int.encode(out),
            Self::Number(number) => number.encode(out),
            Self::Granted(granted) => granted.encode(out),
            Self::Recalls(recalls) => recalls.encode(out),
            Self::Page(page) => page.encode(out),
            Self::Condition(condition) => condition.encode(out),
            Self::Outage(outage) => outage.encode(out),
        }
    }
}

/// Whoever can hold a lock.
struct Owner {
    kind: OwnerKind,
    peer: Arc<Peer>,
    holds: usize,
    waits: usize,
}

enum OwnerKind {
    Session(Box<Session>),
    /// Lasts only while it holds or waits. The lab names a holder by `clt`; the nonce is part
    /// of the name so that nobody releases another's lock by passing its `clt`.
    Classic(Nonce, u32),
    /// Holds what owners without a lease may have held at the restart.
    BeforeRestart,
}

impl Owner {
    fn session(&self) -> Option<&Session> {
        match &self.kind {
            OwnerKind::Session(session) => Some(session),
            _ => None,
        }
    }

    fn has_lease(&self) -> bool {
        self.session().is_some_and(|session| session.record.profile.lease.is_some())
    }
}

pub struct LockManager {
    term: Term,
    table: Table,
    owners: Slab<Owner>,
    sessions: Map<SessionId, OwnerId>,
    classic: Map<(Nonce, u32), OwnerId>,
    waiters_by_call: BTreeMap<CallId, WaiterId>,
    waiters_by_request: BTreeMap<(OwnerId, u64), WaiterId>,
    expiries: BTreeSet<(Time, OwnerId)>,
    /// Sessions of the last term that have neither reclaimed nor been recorded as ended.
    unreported: usize,
    breaks: Vec<PendingBreak>,
    journal: Journal,
    pub metrics: Metrics,
    effects: VecDeque<Effect>,
}

impl LockManager {
    /// `stored` is `None` without a state store. Tokens start at `token_floor` or above.
    pub fn new(
        now: Time,
        term: Term,
        token_floor: Token,
        stored: Option<Snapshot>,
        metrics: Metrics,
    ) -> Self {
        let durable = stored.is_some();
        let Snapshot { token_ceiling, sessions, pinned } = stored.unwrap_or_default();
        let mut manager = Self {
            term,
            table: Table::new(token_ceiling.max(token_floor).max(1)),
            owners: Slab::new(),
            sessions: Map::default(),
            classic: Map::default(),
            waiters_by_call: BTreeMap::new(),
            waiters_by_request: BTreeMap::new(),
            expiries: BTreeSet::new(),
            unreported: 0,
            breaks: Vec::new(),
            journal: Journal::new(durable, pinned),
            metrics,
            effects: VecDeque::new(),
        };
        sessions.into_iter().for_each(|(id, record)| manager.expect_session(now, id, record));
        manager.settle(now);
        manager
    }

    /// `Hello` is the driver's to answer.
    pub fn handle(&mut self, now: Time, call: CallId, peer: &Arc<Peer>, message: Message) {
        if let Err(error) = self.dispatch(now, call, peer, message) {
            match error.kind() {
                ErrorKind::NotFound => self.reply(call, NOENT, Outcome::Nothing),
                _ => self.effects.push_back(Effect::Fail { call, error }),
            }
        }
        self.settle(now);
    }

    /// A closed socket is not a dead holder: only waiters are affected.
    pub fn notice(&mut self, now: Time, notice: Notice) {
        let calls = match notice {
            Notice::GaveUp(call) => call..=call,
            Notice::Absent(caller) | Notice::Present(caller) | Notice::Gone(caller) => {
                CallId { caller, lane: 0, xid: 0 }..=CallId { caller, lane: u32::MAX, xid: u32::MAX }
            }
        };
        let mut waiters: Vec<_> = self.waiters_by_call.range(calls.clone()).map(|(_, &id)| id).collect();
        waiters.sort_unstable();
        match notice {
            // Newest first: stepping out must not let the same client's next waiter be granted.
            Notice::Absent(_) => waiters
                .into_iter()
                .rev()
                .for_each(|id| self.table.change_holdup(now, id, |holdup| holdup.absent = true)),
            Notice::Present(_) => waiters
                .into_iter()
                .for_each(|id| self.table.change_holdup(now, id, |holdup| holdup.absent = false)),
            Notice::GaveUp(_) | Notice::Gone(_) => {
                self.breaks.retain(|pending| !calls.contains(&pending.call));
                for waiter in self.table.withdraw(now, waiters) {
                    self.dismiss(now, &waiter);
                }
            }
        }
        self.settle(now);
    }

    /// Ends what had run out by `settled`.
    pub fn tick(&mut self, now: Time, settled: Time) {
        self.expire_sessions(now, settled);
        self.unpin_idle_names(now);
        self.settle(now);
    }

    pub fn next_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    pub fn next_deadline(&self) -> Time {
        self.expiries.first().map_or(Time::NEVER, |&(at, _)| at).min(self.journal.next_deadline())
    }

    /// Ends the term. Every call that waits is told to look for another server.
    pub fn resign(&mut self, error: &Error) {
        let mut calls: Vec<_> = self.waiters_by_call.keys().copied().collect();
        calls.extend(self.owners.iter().filter_map(|(_, owner)| owner.session()?.watch));
        calls.extend(self.breaks.iter().map(|pending| pending.call));
        calls.extend(self.journal.waiting_calls());
        self.effects.extend(calls.into_iter().map(|call| Effect::Fail { call, error: error.clone() }));
    }

    fn dispatch(&mut self, now: Time, call: CallId, peer: &Arc<Peer>, message: Message) -> Result<()> {
        let (status, result) = match message {
            Message::ClassicAcquire { clt, lid } => {
                let owner = self.classic_owner(call, clt, peer);
                let locks = Locks::from_buf([(lid.into(), Mode::Exclusive)]);
                return self
                    .acquire(now, owner, call, None, locks, false)
                    .inspect_err(|_| self.drop_if_idle(owner));
            }
            Message::Acquire { session, request, is_try, locks } => {
                check_names(locks.iter().map(|(name, _)| name))?;
                let owner = self.active_session(session, call)?;
                return self.acquire(now, owner, call, Some(request), locks, is_try);
            }
            Message::ClassicRelease { clt, lid } => {
                let owner = self.classic.get(&(nonce_of(call), clt)).copied();
                let released = self.release(now, &lid.into(), |hold| Some(hold.owner) == owner);
                (if released { OK } else { IOERR }, Outcome::Int(0))
            }
            Message::Release { session, grants } => {
                let owner = self.active_session(session, call)?;
                // A grant that this very message brings about is not yet on the owner's books.
                let unissued = self.table.next_token();
                for (name, token) in grants.iter().filter(|(_, token)| *token < unissued) {
                    self.release(now, name, |hold| (hold.owner, hold.token) == (owner, *token));
                }
                (OK, Outcome::Nothing)
            }
            Message::Cancel { session, request } => {
                let owner = self.active_session(session, call)?;
                for waiter in
                    self.table.withdraw(now, self.waiters_by_request.get(&(owner, request)).copied())
                {
                    self.refuse(now, &waiter);
                }
                (OK, Outcome::Nothing)
            }
            Message::Busy { session, name, token } => {
                let owner = self.active_session(session, call)?;
                self.table.mark_in_use(now, &name, owner, token);
                (OK, Outcome::Nothing)
            }
            // Sent in an earlier term of this process. Such a reclaim may lack locks granted since.
            Message::Open { term, .. } | Message::Reclaim { term, .. } if term != self.term => {
                return Err(ErrorKind::ServerRestarted.into());
            }
            Message::Open { profile, .. } => return self.open(call, peer, *profile),
            Message::Reclaim { session, claims, last, .. } => {
                (self.reclaim(now, call, peer, session, claims, last)?, Outcome::Nothing)
            }
            Message::Renew { session } => (self.renew(now, call, session)?, Outcome::Nothing),
            Message::Watch { session } => return self.watch(call, session),
            Message::Close { session } => (self.close(now, call, peer, session)?, Outcome::Nothing),
            Message::Break { name, below } => return self.begin_break(call, name, below),
            Message::Status(query) => (OK, Outcome::Page(self.status(now, &query))),
            Message::ClassicStat { .. } => {
                (OK, Outcome::Int(self.metrics.grants.min(i32::MAX as u64) as u32))
            }
            Message::GrantCount => (OK, Outcome::Number(self.metrics.grants)),
            Message::Condition => (OK, Outcome::Condition(Box::new(self.condition(now, 1000)))),
            Message::Evict { session } => return self.evict(now, call, peer, session),
            Message::Hello { .. } => {
                return Err(ErrorKind::NoProcedure.into());
            }
        };
        self.reply(call, status, result);
        Ok(())
    }

    fn acquire(
        &mut self,
        now: Time,
        owner: OwnerId,
        call: CallId,
        request: Option<u64>,
        locks: Locks,
        is_try: bool,
    ) -> Result<()> {
        let client = &self.owners[owner as usize];
        let limits = [
            (client.holds + locks.len(), MAX_LOCKS_PER_CLIENT, "locks held by one client"),
            (client.waits + 1, MAX_WAITERS_PER_CLIENT, "waiting acquires of one client"),
            (self.table.held_count() + locks.len(), MAX_LOCKS, "locks held on one server"),
            (self.table.waiter_count() + 1, MAX_WAITERS, "waiting acquires on one server"),
        ];
        if let Some((_, limit, what)) = limits.into_iter().find(|(wanted, limit, _)| wanted > limit) {
            return Err(ErrorKind::Limit.because(format!("the limit of {limit} {what} is reached")));
        }
        if request.is_some_and(|request| self.waiters_by_request.contains_key(&(owner, request))) {
            return Err(ErrorKind::Invalid.because("this request number is in use"));
        }
        let may_cache = client.session().is_some_and(|session| session.record.profile.cache);
        let unrecorded = !client.has_lease() && !self.pin(&locks)?;
        self.owners[owner as usize].waits += 1;
        let holdup = Holdup { absent: false, unrecorded };
        let waiter = Waiter { owner, call, request, locks, is_try, may_cache, since: now, holdup };
        if let Some(id) = self.table.submit(now, waiter) {
            self.metrics.waits += u64::from(!is_try);
            self.waiters_by_call.insert(call, id);
            self.waiters_by_request.extend(request.map(|request| ((owner, request), id)));
            if unrecorded {
                self.journal.once_stored(Then::Admit(id));
            }
        }
        Ok(())
    }

    fn release(&mut self, now: Time, name: &Name, matches: impl Fn(&Hold) -> bool) -> bool {
        let Some(hold) = self.table.release(now, name, matches) else { return false };
        let owner = &mut self.owners[hold.owner as usize];
        owner.holds -= 1;
        if !owner.has_lease() {
            self.journal.stop_using(now, name);
        }
        self.forget_break(hold.owner, name, hold.token);
        self.drop_if_idle(hold.owner);
        true
    }

    /// Runs everything that the last input made possible.
    fn settle(&mut self, now: Time) {
        loop {
            if let Some(event) = self.table.events.pop_front() {
                self.on_table_event(now, event);
            } else if self.unreported == 0 && self.table.is_frozen() {
                self.end_grace(now);
            } else if !self.advance_breaks(now) && !self.advance_journal(now) {
                return;
            }
        }
    }

    fn on_table_event(&mut self, now: Time, event: Event) {
        match event {
            Event::Granted { waiter, granted, queued } => {
                let owner = &mut self.owners[waiter.owner as usize];
                owner.waits -= 1;
                owner.holds += waiter.locks.len();
                self.metrics.grants += 1;
                if queued {
                    self.unindex(&waiter);
                    self.metrics.record_wait(now - waiter.since);
                }
                let result =
                    if waiter.request.is_some() { Outcome::Granted(granted) } else { Outcome::Int(0) };
                self.reply(waiter.call, messages::OK, result);
            }
            Event::Refused(waiter) => self.refuse(now, &waiter),
            Event::Recall { owner, name, token } => self.tell(owner, Recall { name, token, broken: false }),
        }
    }

    fn refuse(&mut self, now: Time, waiter: &Waiter) {
        self.dismiss(now, waiter);
        let condition = self.condition(now, 3);
        let outage = (condition != Condition::default()).then(|| condition.to_string());
        self.reply(waiter.call, RETRY, Outcome::Outage(outage));
    }

    /// Closes the books on a waiter that left the table without its locks.
    fn dismiss(&mut self, now: Time, waiter: &Waiter) {
        self.unindex(waiter);
        let owner = &mut self.owners[waiter.owner as usize];
        owner.waits -= 1;
        if !owner.has_lease() {
            waiter.locks.iter().for_each(|(name, _)| self.journal.stop_using(now, name));
        }
        self.drop_if_idle(waiter.owner);
    }

    fn unindex(&mut self, waiter: &Waiter) {
        self.waiters_by_call.remove(&waiter.call);
        waiter.request.map(|request| self.waiters_by_request.remove(&(waiter.owner, request)));
    }

    fn classic_owner(&mut self, call: CallId, clt: u32, peer: &Arc<Peer>) -> OwnerId {
        let nonce = nonce_of(call);
        let owner = || Owner { kind: OwnerKind::Classic(nonce, clt), peer: peer.clone(), holds: 0, waits: 0 };
        *self.classic.entry((nonce, clt)).or_insert_with(|| self.owners.insert(owner()) as OwnerId)
    }

    fn drop_if_idle(&mut self, owner: OwnerId) {
        if let Owner { kind: OwnerKind::Classic(nonce, clt), holds: 0, waits: 0, .. } =
            self.owners[owner as usize]
        {
            self.classic.remove(&(nonce, clt));
            self.owners.remove(owner as usize);
        }
    }

    fn reply(&mut self, call: CallId, status: i32, result: Outcome) {
        self.effects.push_back(Effect::Reply { call, status, result });
    }
}

fn nonce_of(call: CallId) -> Nonce {
    match call.caller {
        Caller::Client(nonce) => nonce,
        Caller::Anonymous(_) => 0,
    }
}

#[cfg(test)]
mod tests;
