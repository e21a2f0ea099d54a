//! One session's record. `manager::sessions` has the diagram of its stages.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use super::agenda::{Agenda, Job};
use super::client_file::ClientFile;
use super::room::check_limit;
use crate::limits::{MAX_CALLS_AWAITING_END, MAX_STORED_BREAKS};
use crate::lock::protocol::messages::{Profile, RequestNumber, SessionId};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::store::SessionRecord;
use crate::lock::server::table::WaiterId;
use crate::rpc::server::reply_cache::{CallId, Caller};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// A silent session without a lease ends after this, but only if it has nothing to lose.
const UNLEASED_IDLE_LIFE: Duration = Duration::from_secs(60);

pub struct Session {
    id: SessionId,
    profile: Profile,
    /// The identity that opened it.
    identity: Option<String>,
    /// Only this RPC client may use it, which shuts out late messages from an earlier term.
    caller: Option<Caller>,
    stage: Stage,
    expires: Time,
    /// Its timer, which a renewal leaves alone.
    check_at: Time,
    waits: BTreeMap<RequestNumber, WaiterId>,
    /// The call that carries its recalls.
    watch: Option<CallId>,
    /// Its lease is not renewed until it has given these up.
    broken: BTreeSet<(Token, Name)>,
    file: Option<Box<ClientFile>>,
    /// Closes and evictions, answered when its locks are free.
    awaiting_end: Vec<CallId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Not yet in the store, so the client has not been told its id.
    Opening,
    /// From the last term, and yet to finish reclaiming.
    Awaited,
    Active,
    /// It is refused from now on, and what it leaves is being cleared away.
    Ending(Ending),
}

/// How far an end has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// A restart could still let it reclaim its locks, so they stay.
    Begun,
    /// Its client has said that it will reclaim nothing.
    Closed,
    /// Its locks wait for the store, even if a close follows.
    Evicted,
    Stored,
}

impl Session {
    pub fn opening(id: SessionId, profile: Profile, peer: &Peer, file: Option<ClientFile>) -> Self {
        Self::new(id, profile, peer.identity.clone(), Stage::Opening, file)
    }

    pub fn from_store(id: SessionId, record: SessionRecord) -> Self {
        let mut session = Self::new(id, record.profile.into(), record.identity, Stage::Awaited, None);
        session.broken.extend(record.broken.into_iter().map(|(name, token)| (token, name)));
        session
    }

    pub fn from_file(id: SessionId, profile: Profile, file: ClientFile) -> Self {
        Self::new(id, profile, None, Stage::Awaited, Some(file))
    }

    fn new(
        id: SessionId,
        profile: Profile,
        identity: Option<String>,
        stage: Stage,
        file: Option<ClientFile>,
    ) -> Self {
        Self {
            id,
            profile,
            identity,
            caller: None,
            stage,
            expires: Time::NEVER,
            check_at: Time::NEVER,
            waits: BTreeMap::new(),
            watch: None,
            broken: BTreeSet::new(),
            file: file.map(Box::new),
            awaiting_end: Vec::new(),
        }
    }

    pub fn id(&self) -> SessionId {
        self.id
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn is_ending(&self) -> bool {
        matches!(self.stage, Stage::Ending(_))
    }

    pub fn has_lease(&self) -> bool {
        self.profile.lease.is_some()
    }

    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }

    pub fn file(&mut self) -> Option<&mut ClientFile> {
        self.file.as_deref_mut()
    }

    /// What the store should have of it, if anything. The record of one that is ending would revive it.
    pub fn record(&self) -> Option<SessionRecord> {
        if !self.has_lease() || self.has_file() || self.is_ending() {
            return None;
        }
        let broken = self.broken.iter().take(MAX_STORED_BREAKS).map(|(token, name)| (name.clone(), *token));
        let (profile, identity) = (self.profile.clone().into(), self.identity.clone());
        Some(SessionRecord { profile, identity, broken: broken.collect() })
    }
}

// Who may use it.
impl Session {
    pub(super) fn caller(&self) -> Option<Caller> {
        self.caller
    }

    pub(super) fn tie(&mut self, caller: Caller) {
        self.caller = Some(caller);
    }

    pub fn activate(&mut self) {
        self.stage = Stage::Active;
    }

    /// Whether it is the caller's, or from the last term and nobody's yet.
    pub fn check_own(&self, caller: Caller, peer: &Peer) -> Result<()> {
        // A Unix user has an identity only under an access file, which may come or go at a restart.
        let is_unchecked = peer.user.is_some() && (self.identity.is_none() || peer.identity.is_none());
        if self.identity != peer.identity && !is_unchecked {
            return Err(ErrorKind::Denied.because("the session belongs to another identity"));
        }
        if self.stage == Stage::Opening || self.caller.is_some_and(|own| own != caller) {
            return Err(ErrorKind::NotFound.into());
        }
        Ok(())
    }
}

// Its lease, and the broken grants that hold it back.
impl Session {
    pub fn expires(&self) -> Time {
        self.expires
    }

    /// Says whether it did.
    pub fn renew(&mut self, now: Time) -> bool {
        if self.broken.is_empty() {
            self.expires = now + self.life();
        }
        self.broken.is_empty()
    }

    pub fn start_lease(&mut self, now: Time, agenda: &mut Agenda) {
        self.expires = now + self.life();
        self.check_later(now, agenda);
    }

    pub fn check_later(&mut self, now: Time, agenda: &mut Agenda) {
        let look = self.file().map_or(Time::NEVER, |file| file.next_look(now));
        agenda.move_timer(&mut self.check_at, self.expires.min(look), Job::CheckSession(self.id));
    }

    pub fn broken(&self) -> &BTreeSet<(Token, Name)> {
        &self.broken
    }

    /// False if it was broken already.
    pub fn add_broken(&mut self, grant: (Token, Name), agenda: &mut Agenda) -> bool {
        let is_new = self.broken.insert(grant);
        if is_new {
            agenda.add(Job::RecordSession(self.id));
        }
        is_new
    }

    #[inline]
    pub fn remove_broken(&mut self, name: &Name, token: Token, agenda: &mut Agenda) {
        if !self.broken.is_empty() && self.broken.remove(&(token, name.clone())) {
            agenda.add(Job::RecordSession(self.id));
        }
    }

    /// For a grant that has been released.
    #[inline]
    pub(super) fn forget_grant(&mut self, name: &Name, token: Token, agenda: &mut Agenda) {
        self.remove_broken(name, token, agenda);
        if let Some(file) = self.file() {
            file.ledger().unlist(name, token);
        }
    }

    fn life(&self) -> Duration {
        self.profile.lease.unwrap_or(UNLEASED_IDLE_LIFE)
    }
}

// Its calls that wait.
impl Session {
    pub fn wait(&self, request: RequestNumber) -> Option<WaiterId> {
        self.waits.get(&request).copied()
    }

    pub fn last_wait(&self) -> Option<WaiterId> {
        self.waits.values().next_back().copied()
    }

    pub(super) fn add_wait(&mut self, request: RequestNumber, id: WaiterId) {
        self.waits.insert(request, id);
    }

    pub(super) fn remove_wait(&mut self, request: RequestNumber) {
        self.waits.remove(&request);
    }

    /// Returns the one that it had, which the caller answers.
    pub fn replace_watch(&mut self, watch: Option<CallId>) -> Option<CallId> {
        std::mem::replace(&mut self.watch, watch)
    }

    pub fn await_end(&mut self, call: CallId) -> Result<()> {
        check_limit(
            self.awaiting_end.len() + 1,
            MAX_CALLS_AWAITING_END,
            "calls waiting for one session's end",
        )?;
        self.awaiting_end.push(call);
        Ok(())
    }

    /// All but its acquires.
    pub fn calls(&self) -> impl Iterator<Item = CallId> {
        self.watch.iter().chain(&self.awaiting_end).copied()
    }
}

// Its end.
impl Session {
    /// Of a close and an eviction, the first counts. With a file, an end is as good as stored.
    pub fn end(&mut self, mut ending: Ending, agenda: &mut Agenda) {
        if let Some(file) = self.file.take() {
            file.end();
            ending = Ending::Stored;
        }
        if ending == Ending::Stored || !self.is_ending() || self.stage == Stage::Ending(Ending::Begun) {
            self.stage = Stage::Ending(ending);
        }
        agenda.move_timer(&mut self.check_at, Time::NEVER, Job::CheckSession(self.id));
        agenda.add(Job::ClearSession(self.id));
    }

    pub fn may_free_locks(&self) -> bool {
        matches!(self.stage, Stage::Ending(Ending::Closed | Ending::Stored))
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Clients choose these bytes, so they are shown as a name is.
        let Profile { pid, host, label, .. } = &self.profile;
        write!(f, "client {} (pid {pid} on {}", self.id, Name::from(&**host))?;
        if !label.is_empty() {
            write!(f, ", label {}", Name::from(&**label))?;
        }
        f.write_str(")")
    }
}
