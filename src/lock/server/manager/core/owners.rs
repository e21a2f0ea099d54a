//! One record for each owner of locks. A message finds its own once, and then goes by its key.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use slab::Slab;

use super::room::{Share, check_limit};
use super::session::{Session, Stage};
use crate::limits::{FEW_LOCKS, MAX_LOCKS, MAX_LOCKS_PER_CLIENT, MAX_WAITERS, MAX_WAITERS_PER_CLIENT};
use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::name::{Name, Token};
use crate::lock::protocol::session_file::Ledger;
use crate::lock::server::table::{OwnerKey, Totals, Waiter, WaiterId};
use crate::rpc::protocol::wire::Nonce;
use crate::rpc::server::reply_cache::Caller;
use crate::rpc::transport::stream::Peer;
use crate::{ErrorKind, Map, Result};

/// About the most memory that each takes, besides its holds and waiters.
const SESSION_BYTES: usize = 4_000;
const CLASSIC_BYTES: usize = 550;

pub struct Owner {
    role: Role,
    /// Where it connected from.
    peer: Arc<Peer>,
    /// Its holds are the same as the table has under its key. Most owners have one at a time, which
    /// is spared the tree.
    first_hold: Option<(Token, Name)>,
    more_holds: BTreeSet<(Token, Name)>,
    waiter_count: usize,
    /// Those of its waiters that asked to fail in a deadlock.
    candidate_count: usize,
    pins_names: bool,
}

impl Owner {
    pub fn role(&self) -> &Role {
        &self.role
    }

    pub fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }

    /// The next term could not learn what it holds, so the names that it uses are pinned in the store.
    pub fn pins_names(&self) -> bool {
        self.pins_names
    }

    pub fn hold_count(&self) -> usize {
        usize::from(self.first_hold.is_some()) + self.more_holds.len()
    }

    pub fn waiter_count(&self) -> usize {
        self.waiter_count
    }

    pub fn may_deadlock(&self) -> bool {
        self.candidate_count > 0
    }

    pub fn is_idle(&self) -> bool {
        self.hold_count() + self.waiter_count == 0
    }

    /// For an acquire of so many locks.
    #[inline]
    pub(super) fn check_room(&self, totals: &Totals, count: usize) -> Result<()> {
        check_limit(self.hold_count() + count, MAX_LOCKS_PER_CLIENT, "locks held by one client")?;
        check_limit(self.waiter_count + 1, MAX_WAITERS_PER_CLIENT, "waiting acquires of one client")?;
        check_limit(totals.holds + count, MAX_LOCKS, "locks held on one server")?;
        check_limit(totals.waiters + 1, MAX_WAITERS, "waiting acquires on one server")
    }

    /// What it may have of the server's memory.
    pub fn share(&self) -> Share {
        if self.hold_count() + self.waiter_count < FEW_LOCKS { Share::Modest } else { Share::Greedy }
    }

    pub fn any_hold(&self) -> Option<(Token, Name)> {
        self.first_hold.as_ref().or(self.more_holds.first()).cloned()
    }

    #[inline]
    pub(super) fn add_hold(&mut self, token: Token, name: &Name) {
        if self.first_hold.is_none() {
            self.first_hold = Some((token, name.clone()));
        } else {
            self.more_holds.insert((token, name.clone()));
        }
    }

    #[inline]
    pub(super) fn remove_hold(&mut self, token: Token, name: &Name) {
        if self.first_hold.as_ref().is_some_and(|first| first.0 == token && first.1 == *name) {
            self.first_hold = None;
        } else {
            assert!(
                self.more_holds.remove(&(token, name.clone())),
                "a hold was missing from its owner's record"
            );
        }
    }

    pub(super) fn add_waiter(&mut self, id: WaiterId, waiter: &Waiter) {
        self.waiter_count += 1;
        self.candidate_count += usize::from(waiter.fails_on_deadlock());
        if let (Role::Session(session), Some(request)) = (&mut self.role, waiter.request) {
            session.add_wait(request, id);
        }
    }

    pub(super) fn remove_waiter(&mut self, waiter: &Waiter) {
        self.waiter_count -= 1;
        self.candidate_count -= usize::from(waiter.fails_on_deadlock());
        if let (Role::Session(session), Some(request)) = (&mut self.role, waiter.request) {
            session.remove_wait(request);
        }
    }

    /// Acquiring so many would take many seconds.
    #[cfg(test)]
    pub fn pretend_to_hold(&mut self, count: u64) {
        let name = Name::from("unknown to the table");
        self.more_holds = (0..count).map(|token| (Token(token), name.clone())).collect();
    }
}

pub enum Role {
    Session(Box<Session>),
    /// A client of the lab's protocol. It lasts only while it holds or waits.
    Classic(ClassicName),
    /// [`OwnerKey::BEFORE_RESTART`] or [`OwnerKey::MINIMUM_HOLD`].
    StandIn,
}

/// The lab names a holder by `clt`. The nonce is part of the name so that nobody releases
/// another's lock by passing its `clt`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClassicName {
    nonce: Nonce,
    pub clt: u32,
}

impl ClassicName {
    pub fn new(caller: Caller, clt: u32) -> Self {
        Self { nonce: caller.nonce(), clt }
    }
}

pub struct Owners {
    records: Slab<Owner>,
    sessions: Map<SessionId, OwnerKey>,
    /// Each caller's newest session that has a file. A client uses one at a time.
    with_file: Map<Caller, SessionId>,
    classic: BTreeMap<ClassicName, OwnerKey>,
}

impl Owners {
    pub fn new() -> Self {
        let (records, sessions, with_file, classic) = Default::default();
        let mut owners = Self { records, sessions, with_file, classic };
        assert_eq!(owners.add(Role::StandIn, Arc::default(), false), OwnerKey::BEFORE_RESTART);
        assert_eq!(owners.add(Role::StandIn, Arc::default(), false), OwnerKey::MINIMUM_HOLD);
        owners
    }

    pub fn add_session(&mut self, session: Session) -> OwnerKey {
        let (id, pins_names) = (session.id(), !session.has_lease() && !session.has_file());
        let key = self.add(Role::Session(Box::new(session)), Arc::default(), pins_names);
        assert!(self.sessions.insert(id, key).is_none(), "a session id was used twice");
        key
    }

    /// The session is this caller's from now on.
    pub fn tie(&mut self, key: OwnerKey, caller: Caller, peer: &Arc<Peer>) {
        self[key].peer = peer.clone();
        let session = self.expect_session(key);
        session.tie(caller);
        if session.has_file() {
            let id = session.id();
            self.with_file.insert(caller, id);
        }
    }

    pub(super) fn remove_session(&mut self, key: OwnerKey) -> Box<Session> {
        assert!(self[key].is_idle(), "a session was removed before its locks");
        let Role::Session(session) = self.records.remove(key.0 as usize).role else {
            panic!("it is no session")
        };
        self.sessions.remove(&session.id());
        if let Some(caller) = session.caller()
            && self.session_with_file(caller) == Some(session.id())
        {
            self.with_file.remove(&caller);
        }
        session
    }

    /// The session, if the caller may use it now.
    #[inline]
    pub fn active(&self, id: SessionId, caller: Caller) -> Result<OwnerKey> {
        let (key, session) = self.find(id).ok_or(ErrorKind::NotFound)?;
        match session.stage() {
            Stage::Active if session.caller() == Some(caller) => Ok(key),
            Stage::Awaited => Err(ErrorKind::ServerRestarted.into()),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    #[inline]
    pub fn find(&self, id: SessionId) -> Option<(OwnerKey, &Session)> {
        let &key = self.sessions.get(&id)?;
        Some((key, self.session(key)?))
    }

    pub fn find_mut(&mut self, id: SessionId) -> Option<(OwnerKey, &mut Session)> {
        let &key = self.sessions.get(&id)?;
        Some((key, self.session_mut(key)?))
    }

    #[inline]
    pub fn session(&self, key: OwnerKey) -> Option<&Session> {
        if let Role::Session(session) = &self.records.get(key.0 as usize)?.role {
            Some(session)
        } else {
            None
        }
    }

    #[inline]
    pub fn session_mut(&mut self, key: OwnerKey) -> Option<&mut Session> {
        if let Role::Session(session) = &mut self.records.get_mut(key.0 as usize)?.role {
            Some(session)
        } else {
            None
        }
    }

    /// For a key that is known to be a session's.
    pub fn expect_session(&mut self, key: OwnerKey) -> &mut Session {
        self.session_mut(key).expect("the owner is a session")
    }

    #[inline]
    pub fn ledger(&mut self, key: OwnerKey) -> Option<&mut Ledger> {
        Some(self.session_mut(key)?.file()?.ledger())
    }

    pub fn session_with_file(&self, caller: Caller) -> Option<SessionId> {
        self.with_file.get(&caller).copied()
    }

    pub fn find_classic(&self, name: ClassicName) -> Option<OwnerKey> {
        self.classic.get(&name).copied()
    }

    pub fn find_or_add_classic(&mut self, name: ClassicName, peer: &Arc<Peer>, pins_names: bool) -> OwnerKey {
        if let Some(key) = self.find_classic(name) {
            return key;
        }
        let key = self.add(Role::Classic(name), peer.clone(), pins_names);
        self.classic.insert(name, key);
        key
    }

    #[inline]
    pub fn forget_if_idle_classic(&mut self, key: OwnerKey) {
        if let Role::Classic(name) = self[key].role
            && self[key].is_idle()
        {
            self.classic.remove(&name);
            self.records.remove(key.0 as usize);
        }
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    pub fn bytes(&self) -> usize {
        self.sessions.len() * SESSION_BYTES + self.classic.len() * CLASSIC_BYTES
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.records.iter().all(|(_, owner)| matches!(owner.role, Role::StandIn) && owner.is_idle())
            && self.sessions.len() + self.with_file.len() + self.classic.len() == 0
    }

    fn add(&mut self, role: Role, peer: Arc<Peer>, pins_names: bool) -> OwnerKey {
        let (first_hold, more_holds) = (None, BTreeSet::new());
        let owner =
            Owner { role, peer, first_hold, more_holds, waiter_count: 0, candidate_count: 0, pins_names };
        OwnerKey(self.records.insert(owner) as u32)
    }
}

impl Index<OwnerKey> for Owners {
    type Output = Owner;

    fn index(&self, key: OwnerKey) -> &Owner {
        &self.records[key.0 as usize]
    }
}

impl IndexMut<OwnerKey> for Owners {
    fn index_mut(&mut self, key: OwnerKey) -> &mut Owner {
        &mut self.records[key.0 as usize]
    }
}
