//! One record for each owner of locks. A message finds its own once, and then goes by its key.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use crate::limits::{
    FEW_LOCKS, MAX_LOCKS, MAX_LOCKS_PER_CLIENT, MAX_SEARCHED_WAITS, MAX_WAITERS, MAX_WAITERS_PER_CLIENT,
};
use crate::lock::protocol::messages::{Profile, RequestNumber, SessionId};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::session_file::Ledger;
use crate::lock::server::manager::agenda::Agenda;
use crate::lock::server::manager::chores::Chore;
use crate::lock::server::manager::room::{Share, check_limit};
use crate::lock::server::table::{Hold, OwnerKey, Totals, Waiter, WaiterId};
use crate::rpc::protocol::wire::Nonce;
use crate::rpc::server::reply_cache::Caller;
use crate::rpc::transport::stream::Peer;
use crate::{Error, ErrorKind, Result};

/// What a broken holder without a lease has to let go: the default lease's margin, and time to hear.
pub const BREAK_TIME: Duration = Duration::from_secs(3);
/// About the most memory that one of the lab's clients takes, besides its holds and waiters.
const CLASSIC_BYTES: usize = 850;

#[derive(Default)]
pub enum OwnerKind {
    Session(SessionId, Arc<Profile>),
    /// A client of the lab's protocol, which lasts only while it holds or waits. The lab names it by `clt`.
    /// The nonce is there so that nobody releases another's lock by passing its `clt`.
    Classic {
        nonce: Nonce,
        clt: u32,
    },
    /// [`OwnerKey::BEFORE_RESTART`] or [`OwnerKey::MINIMUM_HOLD`].
    #[default]
    StandIn,
}

#[derive(Default)]
pub struct Owner {
    kind: OwnerKind,
    /// Where it connected from.
    peer: Arc<Peer>,
    /// The next term could not learn what it holds, so the names that it uses are pinned in the store.
    pins_names: bool,
    /// Its file in a `local:` folder.
    ledger: Option<Box<Ledger>>,
    has_ended: bool,
    /// Most owners have one hold at a time, which is spared the tree.
    first_hold: Option<(Token, Name)>,
    more_holds: BTreeSet<(Token, Name)>,
    waits: BTreeMap<RequestNumber, WaiterId>,
    /// So many of them asked to fail in a deadlock.
    fallible_count: usize,
    /// A session's lease is not renewed until it has given these up.
    broken: BTreeSet<(Token, Name)>,
}

impl Owner {
    pub fn of_session(
        id: SessionId,
        profile: Arc<Profile>,
        ledger: Option<Ledger>,
        broken: Vec<(Name, Token)>,
    ) -> Self {
        let pins_names = profile.lease.is_none() && ledger.is_none();
        let mut owner = Self {
            kind: OwnerKind::Session(id, profile),
            pins_names,
            ledger: ledger.map(Box::new),
            ..Self::default()
        };
        owner.broken.extend(broken.into_iter().map(|(name, token)| (token, name)));
        owner
    }

    pub fn kind(&self) -> &OwnerKind {
        &self.kind
    }

    pub fn session(&self) -> Option<SessionId> {
        if let OwnerKind::Session(id, _) = self.kind { Some(id) } else { None }
    }

    pub fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }

    pub fn ledger(&self) -> Option<&Ledger> {
        self.ledger.as_deref()
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    fn lease(&self) -> Option<Duration> {
        if let OwnerKind::Session(_, profile) = &self.kind { profile.lease } else { None }
    }

    pub fn is_classic(&self, caller: Caller, clt: u32) -> bool {
        matches!(self.kind, OwnerKind::Classic { nonce, clt: own } if (nonce, own) == (caller.nonce(), clt))
    }

    pub fn caches(&self) -> bool {
        matches!(&self.kind, OwnerKind::Session(_, profile) if profile.cache)
    }

    /// Whether it could use a word. Without a lease or a file, a lock that was put back would stay pinned
    /// through a restart.
    pub fn can_borrow(&self) -> bool {
        (self.ledger.is_some() || (self.peer.lifeline.is_some() && self.lease().is_some())) && !self.caches()
    }

    pub fn pins_names(&self) -> bool {
        self.pins_names
    }

    /// A grant with a maximum is stored anyway, and a pin would keep its lock for ever after a restart.
    pub fn pins_names_of(&self, waiter: &Waiter) -> bool {
        self.pins_names && !waiter.has_maximum()
    }

    pub fn hold_count(&self) -> usize {
        usize::from(self.first_hold.is_some()) + self.more_holds.len()
    }

    pub fn any_hold(&self) -> Option<(Token, Name)> {
        self.first_hold.as_ref().or(self.more_holds.first()).cloned()
    }

    pub fn waits(&self) -> &BTreeMap<RequestNumber, WaiterId> {
        &self.waits
    }

    pub fn may_deadlock(&self) -> bool {
        self.fallible_count > 0
    }

    pub fn broken(&self) -> &BTreeSet<(Token, Name)> {
        &self.broken
    }

    pub fn is_broken(&self, name: &Name, token: Token) -> bool {
        self.broken.contains(&(token, name.clone()))
    }

    pub fn is_idle(&self) -> bool {
        self.hold_count() + self.waits.len() == 0
    }

    /// What it may have of the server's memory.
    pub fn share(&self) -> Share {
        if self.hold_count() + self.waits.len() < FEW_LOCKS { Share::Modest } else { Share::Greedy }
    }

    #[inline]
    pub(super) fn check_room(&self, totals: &Totals, waiter: &Waiter) -> Result<()> {
        let count = waiter.locks.len();
        check_limit(self.hold_count() + count, MAX_LOCKS_PER_CLIENT, "locks held by one client")?;
        check_limit(self.waits.len() + 1, MAX_WAITERS_PER_CLIENT, "waiting acquires of one client")?;
        check_limit(totals.holds + count, MAX_LOCKS, "locks held on one server")?;
        check_limit(totals.waiters + 1, MAX_WAITERS, "waiting acquires on one server")?;
        if waiter.fails_on_deadlock() {
            check_limit(
                totals.fallible_waits + count,
                MAX_SEARCHED_WAITS,
                "locks waited for with deadlock=fail",
            )?;
        }
        if self.waits.contains_key(&waiter.request) { Err(request_number_in_use()) } else { Ok(()) }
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
            assert!(self.more_holds.remove(&(token, name.clone())), "a hold was missing from its owner");
        }
    }

    pub(super) fn add_wait(&mut self, id: WaiterId, waiter: &Waiter) {
        self.waits.insert(waiter.request, id);
        self.fallible_count += usize::from(waiter.fails_on_deadlock());
    }

    pub(super) fn remove_wait(&mut self, waiter: &Waiter) {
        self.waits.remove(&waiter.request);
        self.fallible_count -= usize::from(waiter.fails_on_deadlock());
    }

    /// In place of any entry that the hold has.
    #[inline]
    pub(super) fn list_in_file(&mut self, name: &Name, hold: &Hold) -> Result<()> {
        let Some(ledger) = &mut self.ledger else { return Ok(()) };
        ledger.list(name, hold.mode, hold.token, hold.attachment.as_deref()).map_err(cannot_write_file)
    }

    /// For a grant that has been released.
    #[inline]
    pub(super) fn forget_grant(&mut self, agenda: &mut Agenda, name: &Name, token: Token) {
        if !self.broken.is_empty() {
            self.remove_broken(agenda, name, token);
        }
        if let Some(ledger) = &mut self.ledger {
            ledger.unlist(name, token);
        }
    }

    /// Only an upgrade that is undone can have been broken.
    pub(super) fn note_conversion(
        &mut self,
        agenda: &mut Agenda,
        name: &Name,
        old: Token,
        mode: Mode,
        new: Token,
    ) {
        if new < old {
            self.remove_broken(agenda, name, old);
        }
        if let Some(ledger) = &mut self.ledger {
            ledger.convert(name, old, mode, new);
        }
    }

    pub(super) fn note_take(&mut self, name: &Name, grant: Token, take: Token) {
        if let Some(ledger) = &mut self.ledger {
            ledger.note_take(name, grant, take);
        }
    }

    /// False if it has no session, and so cannot be told.
    pub(super) fn add_broken(&mut self, agenda: &mut Agenda, name: &Name, token: Token) -> bool {
        let Some(id) = self.session() else { return false };
        self.broken.insert((token, name.clone()));
        agenda.add(Chore::RecordSession(id));
        if self.lease().is_none() {
            agenda.add_at(agenda.now() + BREAK_TIME, Chore::TakeBroken(token, name.clone()));
        }
        true
    }

    /// Before the hold ends, so that a holder that was stopped knows at once.
    pub(super) fn note_taken(&mut self, agenda: &mut Agenda, name: &Name, token: Token) {
        self.remove_broken(agenda, name, token);
        if let Some(ledger) = &self.ledger {
            ledger.mark_taken(name, token);
        }
    }

    fn remove_broken(&mut self, agenda: &mut Agenda, name: &Name, token: Token) {
        if self.broken.remove(&(token, name.clone()))
            && let Some(id) = self.session()
        {
            agenda.add(Chore::RecordSession(id));
        }
    }

    pub(super) fn note_peer(&mut self, peer: &Arc<Peer>) {
        self.peer = peer.clone();
    }

    pub(super) fn end_file_if_wiped(&mut self) -> bool {
        self.ledger.as_mut().is_some_and(|ledger| ledger.end_if_wiped())
    }

    pub(super) fn end(&mut self) {
        self.has_ended = true;
        if let Some(ledger) = self.ledger.take() {
            ledger.end();
        }
    }

    /// Acquiring so many would take many seconds.
    #[cfg(test)]
    pub fn pretend_to_hold(&mut self, count: u64) {
        let name = Name::from("unknown to the table");
        self.more_holds = (0..count).map(|token| (Token(token), name.clone())).collect();
    }
}

pub struct Owners {
    records: Slab<Owner>,
    classic: BTreeMap<(Nonce, u32), OwnerKey>,
}

impl Default for Owners {
    fn default() -> Self {
        let mut owners = Self { records: Slab::new(), classic: BTreeMap::new() };
        for stand_in in [OwnerKey::BEFORE_RESTART, OwnerKey::MINIMUM_HOLD] {
            assert_eq!(owners.add(Owner::default()), stand_in);
        }
        owners
    }
}

impl Owners {
    pub(super) fn add(&mut self, owner: Owner) -> OwnerKey {
        OwnerKey(self.records.insert(owner) as u32)
    }

    pub(super) fn find_or_add_classic(
        &mut self,
        nonce: Nonce,
        clt: u32,
        peer: &Arc<Peer>,
        pins_names: bool,
    ) -> OwnerKey {
        if let Some(&key) = self.classic.get(&(nonce, clt)) {
            return key;
        }
        let key = self.add(Owner {
            kind: OwnerKind::Classic { nonce, clt },
            peer: peer.clone(),
            pins_names,
            ..Owner::default()
        });
        self.classic.insert((nonce, clt), key);
        key
    }

    pub(super) fn remove(&mut self, key: OwnerKey) {
        if let OwnerKind::Classic { nonce, clt } = self.records.remove(key.0 as usize).kind {
            self.classic.remove(&(nonce, clt));
        }
    }

    #[inline]
    pub(super) fn forget_if_idle_classic(&mut self, key: OwnerKey) {
        if matches!(self[key].kind, OwnerKind::Classic { .. }) && self[key].is_idle() {
            self.remove(key);
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.classic.len() * CLASSIC_BYTES
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.records.iter().all(|(_, owner)| matches!(owner.kind, OwnerKind::StandIn) && owner.is_idle())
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

pub fn request_number_in_use() -> Error {
    ErrorKind::Invalid.because("this request number is in use")
}

pub fn cannot_write_file(cause: std::io::Error) -> Error {
    ErrorKind::Store.because(format!("cannot write this client's file in the local folder: {cause}"))
}
