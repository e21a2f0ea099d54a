//! A session's life: opening, the lease, and the end. Its locks are those of an owner in the register.
//!
//! ```text
//! open --> Opening --stored--> Active ---+--> Lapsed, Closed or Evicted --> gone, once that is stored
//!                                ^       |                                  and its locks are free
//! a new term --> Awaited --reclaimed-----+
//! ```
//!
//! It ends when its lease runs out, its process or its file's lock is gone, its client closes it, or an
//! operator evicts it. What always holds:
//! - A session with a lease is in the store, or has a file, before its client hears of it.
//! - Its locks pass on only once no restart could let it reclaim them.
//! - Its lease is not renewed while it has a broken lock, so that comes free by a release or with the lease.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::agenda::{Agenda, ChangeNumber};
use super::chores::{Chore, Pending};
use super::effects::{Effect, Outcome};
use super::register::{Owner, Register};
use super::room::check_limit;
use crate::limits::{MAX_BREAKER_CHARS, MAX_CALLS_AWAITING_END, MAX_STORED_BREAKS};
use crate::lock::protocol::condition::{AwaitedClient, client_in_words};
use crate::lock::protocol::messages::{OK, Profile, Recalls, SessionId};
use crate::lock::protocol::session_file::Ledger;
use crate::lock::server::store::{Change, SessionRecord};
use crate::lock::server::table::OwnerKey;
use crate::rpc::server::reply_cache::{CallId, Caller};
use crate::rpc::transport::stream::Peer;
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind, Result};

/// What the driver spends on a session's start or end: a record, and perhaps a descriptor.
pub const SESSION_COST: usize = 4;
/// A silent session without a lease ends after this, but only if it has nothing to lose.
const UNLEASED_IDLE_LIFE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Not yet in the store, so the client has not been told its id.
    Opening,
    /// From the last term, and yet to finish reclaiming.
    Awaited,
    Active,
    /// A restart could still let it reclaim its locks, so they wait for the store.
    Lapsed,
    /// Its client has said that it will reclaim nothing.
    Closed,
    /// Its locks wait for the store, even if a close follows.
    Evicted,
}

pub struct Session {
    id: SessionId,
    owner: OwnerKey,
    profile: Arc<Profile>,
    /// The identity that opened it.
    identity: Option<String>,
    /// Only this RPC client may use it, which shuts out late messages from an earlier term.
    caller: Option<Caller>,
    stage: Stage,
    expires: Time,
    /// Its timer, which a renewal leaves alone.
    check_at: Option<Time>,
    /// The call that carries its recalls.
    watch: Option<CallId>,
    /// The write that has its end.
    ended_by: ChangeNumber,
    /// Closes and evictions, answered when its locks are free.
    awaiting_end: Vec<CallId>,
}

impl Session {
    /// It is then to be opened or inherited.
    pub fn new(register: &mut Register, id: SessionId, record: SessionRecord, file: Option<Ledger>) -> Self {
        let profile = Arc::new(record.profile);
        Self {
            id,
            owner: register.add_owner(Owner::of_session(id, profile.clone(), file, record.broken)),
            profile,
            identity: record.identity,
            caller: None,
            stage: Stage::Opening,
            expires: Time::NEVER,
            check_at: None,
            watch: None,
            ended_by: ChangeNumber::default(),
            awaiting_end: Vec::new(),
        }
    }

    pub fn id(&self) -> SessionId {
        self.id
    }

    pub fn owner(&self) -> OwnerKey {
        self.owner
    }

    pub fn lease(&self) -> Option<Duration> {
        self.profile.lease
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Lapsed | Stage::Closed | Stage::Evicted)
    }

    pub fn report(&self, now: Time) -> AwaitedClient {
        let Profile { host, pid, label, .. } = Profile::clone(&self.profile);
        AwaitedClient { client: self.id.0, host, pid, label, remaining: self.expires - now }
    }

    /// Whether the caller may use it now.
    #[inline]
    pub fn check_active(&self, caller: Caller) -> Result<()> {
        match self.stage {
            Stage::Active if self.caller == Some(caller) => Ok(()),
            Stage::Awaited => Err(ErrorKind::ServerRestarted.into()),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    /// Whether it is the caller's, or from the last term and nobody's yet.
    fn check_own(&self, caller: Caller, peer: &Peer) -> Result<()> {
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

// Opening, and coming into a new term.
impl Session {
    pub fn open(&mut self, register: &mut Register, agenda: &mut Agenda, call: CallId, peer: &Arc<Peer>) {
        self.caller = Some(call.caller);
        register.note_peer(self.owner, peer);
        self.record(register, agenda);
        agenda.await_store(Pending::Open(self.id, call));
    }

    pub fn answer_open(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        call: CallId,
        stored: Result<()>,
    ) {
        if stored.is_ok() {
            self.start_lease(agenda);
            self.activate(register, agenda);
        } else {
            self.end(register, agenda, Stage::Lapsed);
        }
        agenda.answer(call, stored.map(|()| Outcome::Number(self.id.0)));
    }

    pub fn inherit(&mut self, agenda: &mut Agenda) {
        self.stage = Stage::Awaited;
        self.start_lease(agenda);
    }

    pub fn begin_reclaim(&mut self, register: &mut Register, caller: Caller, peer: &Arc<Peer>) -> Result<()> {
        self.check_own(caller, peer)?;
        if self.stage != Stage::Awaited {
            return Err(ErrorKind::NotFound.into());
        }
        self.caller = Some(caller);
        register.note_peer(self.owner, peer);
        Ok(())
    }

    pub fn activate(&mut self, register: &Register, agenda: &mut Agenda) {
        self.stage = Stage::Active;
        let owner = register.owner(self.owner);
        if owner.peer().lifeline.is_some() && owner.ledger().is_none() {
            agenda.push(Effect::WatchProcess { session: self.id, peer: owner.peer().clone() });
        }
    }

    /// For one that has not ended, since a record would revive it.
    pub fn record(&self, register: &Register, agenda: &mut Agenda) {
        let owner = register.owner(self.owner);
        if self.lease().is_none() || owner.ledger().is_some() {
            return;
        }
        let broken = owner.broken().iter().take(MAX_STORED_BREAKS);
        let broken = Vec::from_iter(broken.map(|(token, name)| (name.clone(), *token)));
        agenda.spend(broken.len());
        let (profile, identity) = (Profile::clone(&self.profile), self.identity.clone());
        agenda.write(Change::PutSession(self.id, Box::new(SessionRecord { profile, identity, broken })));
    }
}

// The lease, and the watch.
impl Session {
    /// Says whether it did.
    pub fn renew(&mut self, register: &Register, now: Time) -> bool {
        let may_renew = register.owner(self.owner).broken().is_empty();
        if may_renew {
            self.expires = now + self.life();
        }
        may_renew
    }

    /// One that is renewed before its turn here lives on, which is safe: its locks have not moved.
    pub fn check_lease(&mut self, register: &mut Register, agenda: &mut Agenda, settled: Time) {
        if settled < self.expires {
            agenda.move_timer(&mut self.check_at, Some(self.expires), Chore::CheckLease(self.id));
        } else if self.lease().is_none() && !register.owner(self.owner).is_idle() {
            self.start_lease(agenda);
        } else {
            log_later!(Info, "the lease of {self} ran out");
            agenda.count().expiries += 1;
            self.end(register, agenda, Stage::Lapsed);
        }
    }

    pub fn watch(&mut self, agenda: &mut Agenda, call: CallId) {
        if let Some(earlier) = self.watch.replace(call) {
            agenda.reply(earlier, OK, Outcome::Recalls(Recalls::default()));
        }
        agenda.add(Chore::AnswerWatch(self.id));
    }

    pub fn answer_watch(&mut self, register: &mut Register, agenda: &mut Agenda) {
        if let Some(call) = self.watch
            && let Some(recalls) = register.take_recalls(agenda, self.owner)
        {
            self.watch = None;
            agenda.reply(call, OK, Outcome::Recalls(recalls));
        }
    }

    /// Its client takes that for the end of the session, and gives the error as the reason.
    pub fn fail_watch(&mut self, agenda: &mut Agenda, error: Error) {
        if let Some(watch) = self.watch.take() {
            agenda.fail(watch, error);
        }
    }

    fn start_lease(&mut self, agenda: &mut Agenda) {
        self.expires = agenda.now() + self.life();
        agenda.move_timer(&mut self.check_at, Some(self.expires), Chore::CheckLease(self.id));
    }

    fn life(&self) -> Duration {
        self.lease().unwrap_or(UNLEASED_IDLE_LIFE)
    }
}

// The end.
impl Session {
    /// The kernel says that its process has ended.
    pub fn note_death(&mut self, register: &mut Register, agenda: &mut Agenda) {
        log_later!(Info, "the process of {self} ended without closing its session");
        agenda.count().expiries += 1;
        self.end(register, agenda, Stage::Lapsed);
    }

    /// The client has stopped believing in its locks, so they need not wait for the store. The answer
    /// does, or a restart could wait out the lease of a client that was told it could leave.
    pub fn close(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        call: CallId,
        peer: &Peer,
    ) -> Result<()> {
        self.check_own(call.caller, peer)?;
        // Only its identity shows that it is the session's own client.
        if self.stage == Stage::Awaited {
            log_later!(Info, "a client at {} closed {self}, which was awaited", peer.host);
        }
        self.end(register, agenda, Stage::Closed);
        agenda.check_room()?;
        agenda.await_store(Pending::Close(self.id, call));
        Ok(())
    }

    /// An operator says that the client is dead.
    pub fn evict(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        call: CallId,
        peer: &Peer,
    ) -> Result<()> {
        if self.stage == Stage::Opening {
            return Err(ErrorKind::NotFound.into());
        }
        agenda.check_writable()?;
        let who = peer.identity.as_ref().map_or("a client".into(), |operator| format!("{operator:?}"));
        log_later!(Warn, "evicting {self}, as {who} at {} asks", peer.host);
        let cause = format!("its session was evicted by {}", operator(peer));
        self.fail_watch(agenda, ErrorKind::Lost.because(cause));
        self.end(register, agenda, Stage::Evicted);
        agenda.await_store(Pending::Evict(self.id, call));
        Ok(())
    }

    /// For a close or an eviction that is stored.
    pub fn await_end(&mut self, agenda: &mut Agenda, call: CallId) {
        let what = "calls waiting for one session's end";
        match check_limit(self.awaiting_end.len() + 1, MAX_CALLS_AWAITING_END, what) {
            Ok(()) => self.awaiting_end.push(call),
            Err(error) => agenda.fail(call, error),
        }
    }

    pub fn may_free_locks(&self, agenda: &Agenda) -> bool {
        self.stage == Stage::Closed || self.is_end_stored(agenda)
    }

    pub fn is_end_stored(&self, agenda: &Agenda) -> bool {
        self.has_ended() && agenda.is_stored(self.ended_by)
    }

    /// One step for a session that has ended. False if nothing is left, or the rest must wait for the store.
    pub fn clear(&mut self, register: &mut Register, agenda: &mut Agenda) -> bool {
        let owner = register.owner(self.owner);
        // What was put back can never be reclaimed, and so need not wait for the store.
        if let Some(name) = register.loans().any_of(self.owner) {
            register.end_loan(agenda, &name);
        } else if let Some((_, &waiter)) = owner.waits().last_key_value() {
            register.withdraw(agenda, waiter, Some(session_ended()));
        } else if let Some((token, name)) = owner.any_hold().filter(|_| self.may_free_locks(agenda)) {
            register.release(agenda, self.owner, &name, token);
        } else {
            return register.take_recalls(agenda, self.owner).is_some();
        }
        true
    }

    /// For one that is cleared, and whose end is stored.
    pub fn finish(self, register: &mut Register, agenda: &mut Agenda) {
        assert!(register.remove_owner_if_idle(self.owner), "a session was removed before its locks");
        agenda.spend(self.awaiting_end.len());
        for call in self.awaiting_end {
            agenda.reply(call, OK, Outcome::Nothing);
        }
    }

    /// From here on it is granted nothing, renews nothing and reclaims nothing. [`Session::clear`] does the rest.
    fn end(&mut self, register: &mut Register, agenda: &mut Agenda, how: Stage) {
        if !self.has_ended() {
            // An end that is marked in a file is as good as stored.
            if register.owner(self.owner).ledger().is_none() {
                if self.lease().is_some() {
                    agenda.write(Change::EndSession(self.id));
                }
                self.ended_by = agenda.await_store(Pending::End(self.id));
            }
            register.end_owner(self.owner);
            self.fail_watch(agenda, session_ended());
            agenda.push(Effect::SessionEnded(self.id));
            agenda.move_timer(&mut self.check_at, None, Chore::CheckLease(self.id));
        }
        // Of a close and an eviction, the first counts.
        if !matches!(self.stage, Stage::Closed | Stage::Evicted) {
            self.stage = how;
        }
        agenda.add(Chore::ClearSession(self.id));
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Profile { pid, host, label, .. } = &*self.profile;
        f.write_str(&client_in_words(self.id.0, *pid, host, label))
    }
}

/// Who breaks or evicts, as the holder is told.
pub fn operator(peer: &Peer) -> String {
    let who = peer.name().map_or("a client".into(), |name| format!("\"{name:.MAX_BREAKER_CHARS$}\""));
    match peer.pid {
        Some(pid) => format!("{who} in process {pid}"),
        None => format!("{who} at {}", peer.host),
    }
}

pub fn session_ended() -> Error {
    ErrorKind::Lost.because("the server ended this client's session")
}
