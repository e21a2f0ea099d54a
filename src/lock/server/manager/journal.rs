//! What the manager writes to the state store, and what waits for those writes.
//!
//! Sessions with a lease reclaim their own locks. Other owners cannot, so a name is *pinned* in
//! the store before they get it, and a name that is pinned at a restart stays locked.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::{Effect, LockManager, Outcome, Owner, OwnerKind};
use crate::limits::MAX_PINNED_NAMES;
use crate::lock::protocol::messages::{OK, SessionId};
use crate::lock::protocol::name::{Locks, Mode, Name, Token};
use crate::lock::server::store::Change;
use crate::lock::server::table::{Hold, Keeping, OwnerId, WaiterId};
use crate::rpc::server::reply_cache::CallId;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// Tokens reserved by one write. Each term skips what the last one reserved, so this is only two
/// seconds of the clock that seeds tokens: they must not run ahead of it, in case the store is lost.
const TOKEN_BLOCK: Token = 1 << 21;
/// A name in steady use is thus written once, and one left alone soon stops being at risk.
const PIN_LINGER: Duration = Duration::from_millis(250);

pub enum Then {
    RaiseTokenLimit(Token),
    Open(SessionId, CallId),
    Remove(BTreeSet<OwnerId>),
    Admit(WaiterId),
    Reply(CallId),
}

#[derive(Default)]
struct Pin {
    /// Holds and waits by owners without a lease.
    users: usize,
    /// The write that records it.
    change: u64,
    idle_since: Time,
    lingering: bool,
}

pub struct Journal {
    durable: bool,
    issued: u64,
    stored: u64,
    waiting: VecDeque<(u64, Then)>,
    failure: Option<Error>,
    reserved_tokens: Token,
    pins: BTreeMap<Name, Pin>,
    /// When to look at an unused pin again.
    lingering: VecDeque<(Time, Name)>,
    /// Pinned in the last term.
    inherited: BTreeSet<Name>,
}

impl Journal {
    pub fn new(durable: bool, inherited: BTreeSet<Name>) -> Self {
        // Each counts as in use until the grace period has decided on it.
        let pins = inherited.iter().map(|name| (name.clone(), Pin { users: 1, ..Pin::default() })).collect();
        Self {
            durable,
            issued: 0,
            stored: 0,
            waiting: VecDeque::new(),
            failure: None,
            reserved_tokens: 0,
            pins,
            lingering: VecDeque::new(),
            inherited,
        }
    }

    /// Runs once every change so far is in the store.
    pub fn once_stored(&mut self, then: Then) {
        self.waiting.push_back((self.issued, then));
    }

    pub fn check_writable(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    pub fn stop_using(&mut self, now: Time, name: &Name) {
        let Some(pin) = self.pins.get_mut(name) else { return };
        pin.users -= 1;
        pin.idle_since = now;
        if pin.users == 0 && !std::mem::replace(&mut pin.lingering, true) {
            self.lingering.push_back((now + PIN_LINGER, name.clone()));
        }
    }

    pub fn next_deadline(&self) -> Time {
        self.lingering.front().map_or(Time::NEVER, |&(at, _)| at)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.pins.is_empty() && self.lingering.is_empty()
    }

    pub fn waiting_calls(&self) -> impl Iterator<Item = CallId> {
        self.waiting.iter().filter_map(|(_, then)| match then {
            Then::Open(_, call) | Then::Reply(call) => Some(*call),
            _ => None,
        })
    }
}

impl LockManager {
    /// The next `count` changes are in the store.
    pub fn stored(&mut self, now: Time, count: usize) {
        self.journal.stored += count as u64;
        self.journal.failure = None;
        self.settle(now);
    }

    /// A write failed, and the driver keeps trying it. Sessions that are recorded carry on;
    /// callers that would have to wait for the store are refused.
    pub fn store_failed(&mut self, now: Time, error: &Error) {
        self.journal.failure = Some(error.clone());
        let (mut calls, mut owners, mut waiters) = (Vec::new(), Vec::new(), Vec::new());
        self.journal.waiting.retain(|(_, then)| {
            match *then {
                Then::Open(id, call) => {
                    calls.push(call);
                    owners.extend(self.sessions.get(&id));
                }
                Then::Reply(call) => calls.push(call),
                Then::Admit(id) => waiters.push(id),
                Then::RaiseTokenLimit(_) | Then::Remove(_) => return true,
            }
            false
        });
        for waiter in self.table.withdraw(now, waiters) {
            self.dismiss(now, &waiter);
            calls.push(waiter.call);
        }
        self.effects.extend(calls.into_iter().map(|call| Effect::Fail { call, error: error.clone() }));
        self.end_sessions(now, &owners);
        self.settle(now);
    }

    /// For a clean stop, after which only names really held should stay locked.
    pub fn unpin_unused_names(&mut self) {
        for (_, name) in std::mem::take(&mut self.journal.lingering) {
            self.unpin_if_unused(&name);
        }
    }

    pub(super) fn record(&mut self, change: Change) {
        if self.journal.durable {
            self.journal.issued += 1;
            self.effects.push_back(Effect::Store(change));
        }
    }

    /// Counts a use of each name, and says whether they are all in the store already.
    pub(super) fn pin(&mut self, locks: &Locks) -> Result<bool> {
        let journal = &self.journal;
        if !journal.durable {
            return Ok(true);
        }
        let recorded = locks
            .iter()
            .all(|(name, _)| journal.pins.get(name).is_some_and(|pin| pin.change <= journal.stored));
        if !recorded {
            journal.check_writable()?;
            if journal.pins.len() + locks.len() > MAX_PINNED_NAMES {
                return Err(ErrorKind::Limit.because(format!(
                    "clients without a lease are using {MAX_PINNED_NAMES} locks, the limit with a state store"
                )));
            }
        }
        for (name, _) in locks {
            if !self.journal.pins.contains_key(name) {
                self.record(Change::Pin(name.clone()));
            }
            let change = self.journal.issued;
            self.journal.pins.entry(name.clone()).or_insert(Pin { change, ..Pin::default() }).users += 1;
        }
        Ok(recorded)
    }

    pub(super) fn unpin_idle_names(&mut self, now: Time) {
        while self.journal.next_deadline() <= now {
            let Some((_, name)) = self.journal.lingering.pop_front() else { return };
            match self.journal.pins.get_mut(&name) {
                Some(pin) if pin.users > 0 => pin.lingering = false,
                Some(pin) if now - pin.idle_since < PIN_LINGER => {
                    self.journal.lingering.push_back((now + PIN_LINGER, name))
                }
                _ => self.unpin_if_unused(&name),
            }
        }
    }

    pub(super) fn unpin_if_unused(&mut self, name: &Name) {
        if self.journal.pins.get(name).is_some_and(|pin| pin.users == 0) {
            self.journal.pins.remove(name);
            self.record(Change::Unpin(name.clone()));
        }
    }

    /// Every session has reclaimed or ended. Pinned names are locked, as far as those reclaims
    /// leave room for an unknown holder, and grants begin.
    pub(super) fn end_grace(&mut self, now: Time) {
        let owner = self.owners.insert(Owner {
            kind: OwnerKind::BeforeRestart,
            peer: Arc::default(),
            holds: 0,
            waits: 0,
        });
        for name in std::mem::take(&mut self.journal.inherited) {
            let mode = self.table.holders(&name).first().map_or(Mode::Exclusive, |hold| hold.mode);
            let hold = Hold { owner: owner as OwnerId, token: 0, since: now, mode, keeping: Keeping::InUse };
            if self.table.restore(name.clone(), hold) {
                log::warn!(
                    "lock {name} may be held by a client without a lease; it stays locked until `yfs break` frees it"
                );
                self.owners[owner].holds += 1;
            } else {
                self.journal.stop_using(now, &name);
            }
        }
        self.table.thaw(now);
    }

    /// Takes one step, if there is one to take.
    pub(super) fn advance_journal(&mut self, now: Time) -> bool {
        if self.table.next_token() + TOKEN_BLOCK / 2 > self.journal.reserved_tokens {
            let ceiling = self.table.next_token() + TOKEN_BLOCK;
            self.journal.reserved_tokens = ceiling;
            self.record(Change::TokenCeiling(ceiling));
            self.journal.once_stored(Then::RaiseTokenLimit(ceiling));
        }
        let Journal { waiting, stored, .. } = &mut self.journal;
        if waiting.front().is_none_or(|(change, _)| change > stored) {
            return false;
        }
        match waiting.pop_front().expect("there is a first").1 {
            Then::RaiseTokenLimit(limit) => self.table.raise_token_limit(now, limit),
            Then::Open(id, call) => self.opened(now, id, call),
            Then::Remove(owners) => self.remove_sessions(now, &owners),
            Then::Admit(id) => self.table.change_holdup(now, id, |holdup| holdup.unrecorded = false),
            Then::Reply(call) => self.reply(call, OK, Outcome::Nothing),
        }
        true
    }
}
