//! Sessions: their leases, their end, and their return after a restart.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::journal::Then;
use super::{Effect, LockManager, Outcome, Owner, OwnerKind};
use crate::limits::{
    MAX_LABEL_BYTES, MAX_LEASE, MAX_LOCKS_PER_CLIENT, MAX_NAMES_PER_MESSAGE, MAX_SESSIONS, MIN_LEASE,
};
use crate::lock::protocol::condition::{AwaitedClient, Condition, Recovery};
use crate::lock::protocol::messages::{OK, Profile, RETRY, Recall, SessionId};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::server::store::{Change, SessionRecord, StoredProfile};
use crate::lock::server::table::{Hold, Keeping, OwnerId};
use crate::rpc::server::reply_cache::{CallId, Caller};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// A silent session without a lease ends after this, but only if it has nothing to lose.
const UNLEASED_IDLE_LIFE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Not yet in the store, so the client has not been told its id.
    Opening,
    /// From the last term, and yet to finish reclaiming.
    Expected,
    Active,
    /// Its end is not yet in the store, so its locks stay: a restart could let it reclaim them.
    Ending {
        was_expected: bool,
    },
}

pub struct Session {
    pub id: SessionId,
    pub record: SessionRecord,
    stage: Stage,
    /// Only this RPC client may use it, which shuts out late messages from an earlier term.
    caller: Option<Caller>,
    expires: Time,
    /// Its entry in `expiries`, which a renewal leaves alone.
    checked_at: Time,
    pub watch: Option<CallId>,
    recalls: VecDeque<Recall>,
}

impl Session {
    fn life(&self) -> Duration {
        self.record.profile.lease.unwrap_or(UNLEASED_IDLE_LIFE)
    }

    pub fn is_active(&self) -> bool {
        self.stage == Stage::Active
    }
}

impl LockManager {
    pub(super) fn open(&mut self, call: CallId, peer: &Arc<Peer>, profile: Profile) -> Result<()> {
        if profile.lease.is_some_and(|lease| !(MIN_LEASE..=MAX_LEASE).contains(&lease)) {
            return Err(
                ErrorKind::Limit.because(format!("a lease must be from {MIN_LEASE:?} to {MAX_LEASE:?}"))
            );
        }
        if profile.label.len().max(profile.host.len()) > MAX_LABEL_BYTES {
            return Err(ErrorKind::Limit.because(format!("a label is at most {MAX_LABEL_BYTES} bytes")));
        }
        if self.sessions.len() >= MAX_SESSIONS {
            return Err(ErrorKind::Limit
                .because(format!("the server has reached its limit of {MAX_SESSIONS} client sessions")));
        }
        self.journal.check_writable()?;
        let id = self.table.take_token();
        let record =
            SessionRecord { profile: profile.into(), identity: peer.identity.clone(), broken: Vec::new() };
        let owner = self.add_session(id, record, Stage::Opening, peer.clone());
        self.session_mut(owner).caller = Some(call.caller);
        self.record_session(owner);
        self.journal.once_stored(Then::Open(id, call));
        Ok(())
    }

    pub(super) fn opened(&mut self, now: Time, id: SessionId, call: CallId) {
        let Some(&owner) = self.sessions.get(&id) else { return };
        if self.session_mut(owner).stage == Stage::Opening {
            self.activate(owner);
            self.start_lease(now, owner);
            self.reply(call, OK, Outcome::Number(id));
        }
    }

    pub(super) fn expect_session(&mut self, now: Time, id: SessionId, record: SessionRecord) {
        let owner = self.add_session(id, record, Stage::Expected, Arc::default());
        self.unreported += 1;
        self.start_lease(now, owner);
    }

    pub(super) fn reclaim(
        &mut self,
        now: Time,
        call: CallId,
        peer: &Arc<Peer>,
        id: SessionId,
        claims: Vec<(Name, Mode, Token)>,
        last: bool,
    ) -> Result<i32> {
        let owner = self.resumable_session(id, call, peer)?;
        let session = self.session_mut(owner);
        if session.stage != Stage::Expected {
            return Err(ErrorKind::NotFound.into());
        }
        session.caller = Some(call.caller);
        let keeping = if session.record.profile.cache { Keeping::Cached } else { Keeping::InUse };
        let client = &mut self.owners[owner as usize];
        client.peer = peer.clone();
        for (name, mode, token) in claims {
            let plausible = name.check().is_ok()
                && token < self.table.next_token()
                && client.holds < MAX_LOCKS_PER_CLIENT;
            if !(plausible
                && self.table.restore(name.clone(), Hold { owner, token, since: now, mode, keeping }))
            {
                // The session is left to run out, so that its client has its margin.
                log::warn!("session {id} claimed lock {name}, which cannot have been its own");
                return Err(ErrorKind::NotFound.into());
            }
            client.holds += 1;
        }
        if last {
            self.unreported -= 1;
            self.activate(owner);
            self.resume_breaks(owner);
        }
        Ok(OK)
    }

    pub(super) fn renew(&mut self, now: Time, call: CallId, id: SessionId) -> Result<i32> {
        let owner = self.active_session(id, call)?;
        let session = self.session_mut(owner);
        // So a broken lock comes free either by its holder's release or with its lease.
        if !session.record.broken.is_empty() {
            return Ok(RETRY);
        }
        session.expires = now + session.life();
        Ok(OK)
    }

    pub(super) fn watch(&mut self, call: CallId, id: SessionId) -> Result<()> {
        let owner = self.active_session(id, call)?;
        if let Some(earlier) = self.session_mut(owner).watch.replace(call) {
            self.reply(earlier, OK, Outcome::Recalls(Vec::new()));
        }
        self.answer_watch(owner);
        Ok(())
    }

    pub(super) fn tell(&mut self, owner: OwnerId, recall: Recall) {
        let session = self.session_mut(owner);
        // A client that never watches must not make the list grow for ever.
        if session.recalls.len() < MAX_LOCKS_PER_CLIENT {
            session.recalls.push_back(recall);
        }
        self.answer_watch(owner);
    }

    /// The client has stopped believing in its locks, so they need not wait for the store.
    pub(super) fn close(&mut self, now: Time, call: CallId, peer: &Arc<Peer>, id: SessionId) -> Result<i32> {
        let owner = self.resumable_session(id, call, peer)?;
        self.end_sessions(now, &[owner]);
        self.free_locks_of(now, &BTreeSet::from([owner]));
        Ok(OK)
    }

    pub(super) fn evict(&mut self, now: Time, call: CallId, peer: &Peer, id: SessionId) -> Result<()> {
        let &owner = self.sessions.get(&id).ok_or(ErrorKind::NotFound)?;
        if self.session_mut(owner).stage == Stage::Opening {
            return Err(ErrorKind::NotFound.into());
        }
        self.journal.check_writable()?;
        log::warn!("evicting client {id:016x}, as {} asks", peer.host);
        self.end_sessions(now, &[owner]);
        self.journal.once_stored(Then::Reply(call));
        Ok(())
    }

    pub(super) fn condition(&self, now: Time, listed: usize) -> Condition {
        let store_failure = self.journal.failure().map(ToString::to_string);
        if !self.table.is_frozen() {
            return Condition { recovery: None, store_failure };
        }
        let sessions = self.owners.iter().filter_map(|(_, owner)| owner.session());
        let mut awaited: Vec<_> = sessions
            .filter(|session| matches!(session.stage, Stage::Expected | Stage::Ending { was_expected: true }))
            .map(|Session { id, record, expires, .. }| AwaitedClient {
                client: *id,
                host: record.profile.host.clone(),
                pid: record.profile.pid,
                label: record.profile.label.clone(),
                remaining: *expires - now,
            })
            .collect();
        let remaining = awaited.iter().map(|client| client.remaining).max().unwrap_or_default();
        awaited.truncate(listed);
        let recovery = Recovery { remaining, awaited, awaited_count: self.unreported as u64 };
        Condition { recovery: Some(recovery), store_failure }
    }

    /// The kernel says that the session's process has ended.
    pub fn process_died(&mut self, now: Time, id: SessionId) {
        if let Some(&owner) = self.sessions.get(&id) {
            log::info!("the process of session {id} ended without closing it");
            self.metrics.expiries += 1;
            self.end_sessions(now, &[owner]);
            self.settle(now);
        }
    }

    pub(super) fn expire_sessions(&mut self, now: Time, settled: Time) {
        let mut expired = Vec::new();
        while let Some(&(_, owner)) = self.expiries.first().filter(|(at, _)| *at <= settled) {
            self.expiries.pop_first();
            let client = &self.owners[owner as usize];
            let kept = !client.has_lease() && client.holds + client.waits > 0;
            let session = self.session_mut(owner);
            if session.expires > settled {
                self.check_at_expiry(owner);
            } else if kept {
                self.start_lease(now, owner);
            } else {
                let (id, pid, host) =
                    (session.id, session.record.profile.pid, Name::from(&*session.record.profile.host));
                log::info!("the lease of session {id} (pid {pid} on {host}) ran out");
                expired.push(owner);
            }
        }
        self.metrics.expiries += expired.len() as u64;
        self.end_sessions(now, &expired);
    }

    pub(super) fn end_sessions(&mut self, now: Time, owners: &[OwnerId]) {
        let (mut ending, mut waiters) = (BTreeSet::new(), Vec::new());
        for &owner in owners {
            let has_lease = self.owners[owner as usize].has_lease();
            let session = self.session_mut(owner);
            if matches!(session.stage, Stage::Ending { .. }) {
                continue;
            }
            session.stage = Stage::Ending { was_expected: session.stage == Stage::Expected };
            let (id, checked_at, watch) = (session.id, session.checked_at, session.watch.take());
            self.expiries.remove(&(checked_at, owner));
            self.effects.extend(watch.map(lost));
            self.effects.push_back(Effect::SessionEnded(id));
            if has_lease {
                self.record(Change::EndSession(id));
            }
            waiters.extend(self.waiters_by_request.range((owner, 0)..=(owner, u64::MAX)).map(|(_, &id)| id));
            ending.insert(owner);
        }
        for waiter in self.table.withdraw(now, waiters) {
            self.dismiss(now, &waiter);
            self.effects.push_back(lost(waiter.call));
        }
        if !ending.is_empty() {
            self.journal.once_stored(Then::Remove(ending));
        }
    }

    /// Their end is in the store.
    pub(super) fn remove_sessions(&mut self, now: Time, owners: &BTreeSet<OwnerId>) {
        self.free_locks_of(now, owners);
        for &owner in owners {
            let Session { id, stage, .. } = *self.session_mut(owner);
            self.unreported -= usize::from(stage == Stage::Ending { was_expected: true });
            self.sessions.remove(&id);
            self.owners.remove(owner as usize);
        }
    }

    /// The session as the caller may use it now.
    pub(super) fn active_session(&mut self, id: SessionId, call: CallId) -> Result<OwnerId> {
        let &owner = self.sessions.get(&id).ok_or(ErrorKind::NotFound)?;
        let session = self.session_mut(owner);
        match session.stage {
            Stage::Active if session.caller == Some(call.caller) => Ok(owner),
            Stage::Expected => Err(ErrorKind::ServerRestarted.into()),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    pub(super) fn record_session(&mut self, owner: OwnerId) {
        let session = self.session_mut(owner);
        if session.record.profile.lease.is_some() && !matches!(session.stage, Stage::Ending { .. }) {
            let change = Change::PutSession(session.id, Box::new(session.record.clone()));
            self.record(change);
        }
    }

    pub(super) fn session_mut(&mut self, owner: OwnerId) -> &mut Session {
        match &mut self.owners[owner as usize].kind {
            OwnerKind::Session(session) => session,
            _ => unreachable!("the owner is not a session"),
        }
    }

    fn resumable_session(&mut self, id: SessionId, call: CallId, peer: &Peer) -> Result<OwnerId> {
        let &owner = self.sessions.get(&id).ok_or(ErrorKind::NotFound)?;
        let session = self.session_mut(owner);
        if session.record.identity != peer.identity {
            return Err(ErrorKind::Denied.because("the session belongs to another identity"));
        }
        let mine =
            session.stage != Stage::Opening && session.caller.is_none_or(|caller| caller == call.caller);
        mine.then_some(owner).ok_or(ErrorKind::NotFound.into())
    }

    fn add_session(
        &mut self,
        id: SessionId,
        record: SessionRecord,
        stage: Stage,
        peer: Arc<Peer>,
    ) -> OwnerId {
        let session = Session {
            id,
            record,
            stage,
            caller: None,
            expires: Time::NEVER,
            checked_at: Time::NEVER,
            watch: None,
            recalls: VecDeque::new(),
        };
        let owner = self.owners.insert(Owner {
            kind: OwnerKind::Session(Box::new(session)),
            peer,
            holds: 0,
            waits: 0,
        });
        self.sessions.insert(id, owner as OwnerId);
        owner as OwnerId
    }

    fn activate(&mut self, owner: OwnerId) {
        let peer_pid = self.owners[owner as usize].peer.pid;
        let session = self.session_mut(owner);
        session.stage = Stage::Active;
        let StoredProfile { lease, pid, .. } = session.record.profile;
        // Through a proxy the kernel vouches for the proxy, whose death says nothing of the client.
        if lease.is_some() && peer_pid == Some(pid) {
            let session = session.id;
            self.effects.push_back(Effect::WatchProcess { session, pid });
        }
    }

    fn start_lease(&mut self, now: Time, owner: OwnerId) {
        let session = self.session_mut(owner);
        session.expires = now + session.life();
        self.check_at_expiry(owner);
    }

    fn check_at_expiry(&mut self, owner: OwnerId) {
        let session = self.session_mut(owner);
        session.checked_at = session.expires;
        let at = session.checked_at;
        self.expiries.insert((at, owner));
    }

    fn free_locks_of(&mut self, now: Time, owners: &BTreeSet<OwnerId>) {
        if owners.iter().any(|&owner| self.owners[owner as usize].holds > 0) {
            for (name, token) in self.table.holds_of(|owner| owners.contains(&owner)) {
                self.release(now, &name, |hold| hold.token == token && owners.contains(&hold.owner));
            }
        }
    }

    fn answer_watch(&mut self, owner: OwnerId) {
        let session = self.session_mut(owner);
        if let Some(call) = session.watch.take_if(|_| !session.recalls.is_empty()) {
            let count = session.recalls.len().min(MAX_NAMES_PER_MESSAGE);
            let recalls = session.recalls.drain(..count).collect();
            self.reply(call, OK, Outcome::Recalls(recalls));
        }
    }
}

fn lost(call: CallId) -> Effect {
    Effect::Fail { call, error: ErrorKind::Lost.because("the server ended this client's session") }
}
