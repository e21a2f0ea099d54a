//! A session's life: opening, the lease, and the end.
//!
//! ```text
//! open --> Opening --stored--> Active ---+
//!                                ^       +--> Ending --its end is stored, and its locks are free--> gone
//! a new term --> Awaited --reclaimed-----+
//! ```
//!
//! It ends when its lease runs out, its process or its file's lock is gone, its client closes it, or an
//! operator evicts it. What always holds:
//! - A session with a lease is in the store before its client hears of it.
//! - Its locks pass on only once no restart could let it reclaim them.
//! - Its lease is not renewed while it has a broken lock, so that comes free by a release or with the lease.

use std::sync::Arc;
use std::time::Duration;

use super::agenda::Job;
use super::core::Core;
use super::effects::{Effect, Outcome};
use super::journal::{Pending, Stored};
use super::owners::{Ending, Session, SessionFile, Stage};
use crate::limits::{
    MAX_BREAKER_CHARS, MAX_CALLS_AWAITING_END, MAX_LABEL_BYTES, MAX_LEASE, MAX_SESSIONS, MAX_STORED_BREAKS,
    MIN_LEASE,
};
use crate::lock::protocol::messages::{OK, Profile, Recalls, SessionId};
use crate::lock::server::store::{Change, SessionRecord};
use crate::lock::server::table::OwnerKey;
use crate::lock::server::work::Budget;
use crate::rpc::server::reply_cache::{CallId, Caller};
use crate::rpc::transport::stream::Peer;
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind, Result};

/// A silent session without a lease ends after this, but only if it has nothing to lose.
const UNLEASED_IDLE_LIFE: Duration = Duration::from_secs(60);
/// What the driver spends on a session's start or end: a record, and perhaps a descriptor.
pub const SESSION_COST: usize = 4;

/// No event tells that a file's lock is gone. A closed socket is only a hint: it comes a moment before
/// the death, or long before it if a command has inherited the file, or never if a child has the socket.
/// So every file is looked at, and one without a connection more often: its pause doubles up to the last.
const PAUSE_BETWEEN_LOOKS: Duration = Duration::from_millis(250);
pub const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LAST_PAUSE: Duration = Duration::from_millis(20);

/// Takes the id for a new session.
pub fn take_id(core: &mut Core, profile: &Profile) -> Result<SessionId> {
    let refusal = if profile.lease.is_some_and(|lease| !(MIN_LEASE..=MAX_LEASE).contains(&lease)) {
        format!("a lease must be from {MIN_LEASE:?} to {MAX_LEASE:?}")
    } else if profile.label.len().max(profile.host.len()) > MAX_LABEL_BYTES {
        format!("a label is at most {MAX_LABEL_BYTES} bytes")
    } else if core.owners.session_count() >= MAX_SESSIONS {
        format!("the server has reached its limit of {MAX_SESSIONS} client sessions")
    } else {
        core.check_memory(core.memory_limit)?;
        core.journal.check_writable()?;
        return Ok(SessionId(core.tokens.take(&mut core.journal).0));
    };
    Err(ErrorKind::Limit.because(refusal))
}

pub fn open(
    core: &mut Core,
    call: CallId,
    peer: &Arc<Peer>,
    id: SessionId,
    profile: Profile,
    file: Option<SessionFile>,
) {
    let mut session = Session::new(id, profile, peer.identity.clone(), Stage::Opening);
    session.file = file.map(Box::new);
    let key = core.owners.add_session(session);
    core.owners.tie(key, call.caller, peer);
    record(core, id);
    core.journal.hold_back(Pending::Open(id, call));
}

pub fn answer_open(core: &mut Core, now: Time, id: SessionId, call: CallId, stored: Result<()>) {
    // Its file may have been unlocked while it waited.
    let Some((key, _)) = core.owners.find(id).filter(|(_, session)| !session.is_ending()) else {
        return core.effects.fail(call, session_ended());
    };
    match &stored {
        Ok(()) => {
            start_lease(core, now, key);
            activate(core, key);
        }
        Err(_) => end(core, key),
    }
    core.effects.answer(call, stored.map(|()| Outcome::Number(id.0)));
}

pub fn activate(core: &mut Core, key: OwnerKey) {
    let peer = core.owners[key].peer.clone();
    let session = session_of(core, key);
    session.stage = Stage::Active;
    if peer.lifeline.is_some() && session.file.is_none() {
        let watch = Effect::WatchProcess { session: session.id, peer };
        core.effects.push(watch);
    }
}

/// Returns how many broken grants it has written.
pub fn record(core: &mut Core, id: SessionId) -> usize {
    // Writing the record of a session that is ending would revive it.
    let is_stored = |session: &Session| session.has_lease() && session.file.is_none() && !session.is_ending();
    let Some((_, session)) = core.owners.find(id).filter(|(_, session)| is_stored(session)) else { return 0 };
    let broken = session.broken.iter().take(MAX_STORED_BREAKS);
    let broken = Vec::from_iter(broken.map(|(token, name)| (name.clone(), *token)));
    let (profile, identity, count) = (session.profile.clone().into(), session.identity.clone(), broken.len());
    core.journal.record(Change::PutSession(id, Box::new(SessionRecord { profile, identity, broken })));
    count
}

/// Says whether it did.
pub fn renew(core: &mut Core, now: Time, key: OwnerKey) -> bool {
    let session = session_of(core, key);
    if session.broken.is_empty() {
        session.expires = now + life_of(session);
    }
    session.broken.is_empty()
}

pub fn start_lease(core: &mut Core, now: Time, key: OwnerKey) {
    let session = session_of(core, key);
    session.expires = now + life_of(session);
    check_later(core, now, key);
}

/// One that is renewed before its turn here lives on, which is safe: its locks have not moved.
pub fn check(core: &mut Core, now: Time, settled: Time, id: SessionId) {
    let Some((key, session)) = core.owners.find(id).filter(|(_, session)| !session.is_ending()) else {
        return;
    };
    if session.file.as_ref().is_some_and(|file| !file.ledger.is_locked()) {
        note_death(core, key);
    } else if settled < session.expires {
        check_later(core, now, key);
    } else if !session.has_lease() && !core.owners[key].is_idle() {
        start_lease(core, now, key);
    } else {
        log_later!(Info, "the lease of {session} ran out");
        core.metrics.expiries += 1;
        end(core, key);
    }
}

fn check_later(core: &mut Core, now: Time, key: OwnerKey) {
    let session = core.owners.session_mut(key).expect("it is a session");
    let look = match session.file.as_mut().map(|file| &mut file.pause) {
        None => Time::NEVER,
        Some(Some(pause)) => now + std::mem::replace(pause, LAST_PAUSE.min(*pause * 2)),
        Some(None) => {
            // All at the same moments, so that an idle server wakes rarely.
            let since_last = (now - Time::ZERO).as_nanos() % PAUSE_BETWEEN_LOOKS.as_nanos();
            now + (PAUSE_BETWEEN_LOOKS - Duration::from_nanos(since_last as u64))
        }
    };
    core.agenda.move_timer(&mut session.check_at, session.expires.min(look), Job::CheckSession(session.id));
}

/// A closed socket is not a dead holder, but it is a reason to look at a session's file.
pub fn note_absent(core: &mut Core, caller: Caller, absent: bool) {
    for id in core.owners.sessions_of(caller) {
        if let Some((_, Session { file: Some(file), .. })) = core.owners.find_mut(id) {
            file.pause = absent.then_some(FIRST_PAUSE);
            core.agenda.add(Job::CheckSession(id));
        }
    }
}

/// The kernel says that the session's process has ended.
pub fn note_death(core: &mut Core, key: OwnerKey) {
    let session = session_of(core, key);
    if !session.is_ending() {
        log_later!(Info, "the process of {session} ended without closing its session");
        core.metrics.expiries += 1;
        end(core, key);
    }
}

pub fn watch(core: &mut Core, key: OwnerKey, call: CallId) {
    let session = session_of(core, key);
    let (id, earlier) = (session.id, session.recalls.watch.replace(call));
    if let Some(earlier) = earlier {
        core.effects.reply(earlier, OK, Outcome::Recalls(Recalls::default()));
    }
    core.agenda.add(Job::AnswerWatch(id));
}

pub fn answer_watch(core: &mut Core, id: SessionId, budget: &mut Budget) {
    if let Some((call, recalls)) =
        core.owners.find_mut(id).and_then(|(_, session)| session.recalls.take_answer(&mut core.other_bytes))
    {
        budget.spend(recalls.grants.len());
        core.effects.reply(call, OK, Outcome::Recalls(recalls));
    }
}

/// The client has stopped believing in its locks, so they need not wait for the store. The answer
/// does, or a restart could wait out the lease of a client that was told it could leave.
pub fn close(core: &mut Core, call: CallId, peer: &Peer, id: SessionId) -> Result<()> {
    let (key, session) = core.owners.own(id, call.caller, peer)?;
    // Only its identity shows that it is the session's own client.
    if matches!(session.stage, Stage::Awaited) {
        log_later!(Info, "a client at {} closed {session}, which was awaited", peer.host);
    }
    end(core, key);
    change_ending(core, id, |ending| ending.is_closed |= !ending.is_evicted);
    core.journal.check_room()?;
    core.journal.hold_back(Pending::Close(id, call));
    Ok(())
}

/// An operator says that the client is dead. Its locks wait for the store, as at an expiry.
pub fn evict(core: &mut Core, call: CallId, peer: &Peer, id: SessionId) -> Result<()> {
    let known = core.owners.find_mut(id).filter(|(_, session)| !matches!(session.stage, Stage::Opening));
    let (key, session) = known.ok_or(ErrorKind::NotFound)?;
    core.journal.check_writable()?;
    match &peer.identity {
        Some(operator) => log_later!(Warn, "evicting {session}, as {operator:?} at {} asks", peer.host),
        None => log_later!(Warn, "evicting {session}, as a client at {} asks", peer.host),
    }
    if let Some(watch) = session.recalls.watch.take() {
        core.effects
            .fail(watch, ErrorKind::Lost.because(format!("its session was evicted by {}", operator(peer))));
    }
    end(core, key);
    change_ending(core, id, |ending| ending.is_evicted = true);
    core.journal.hold_back(Pending::Evict(id, call));
    Ok(())
}

/// From here on it is granted nothing, renews nothing and reclaims nothing. [`clear`] does the rest.
fn end(core: &mut Core, key: OwnerKey) {
    let Some(session) = core.owners.session_mut(key).filter(|session| !session.is_ending()) else { return };
    let (id, mut ending) = (session.id, Ending::default());
    core.loans.end_all_of(key);
    if let Some(file) = session.file.take() {
        file.ledger.end();
        ending.is_stored = true;
    } else {
        if session.has_lease() {
            core.journal.record(Change::EndSession(id));
        }
        core.journal.once_stored(Stored::SessionEnd(id));
    }
    session.stage = Stage::Ending(ending);
    core.agenda.move_timer(&mut session.check_at, Time::NEVER, Job::CheckSession(id));
    core.agenda.add(Job::ClearSession(id));
    if let Some(watch) = session.recalls.watch.take() {
        core.effects.fail(watch, session_ended());
    }
    core.effects.push(Effect::SessionEnded(id));
}

pub fn note_end_stored(core: &mut Core, id: SessionId) {
    change_ending(core, id, |ending| ending.is_stored = true);
}

/// For a close or an eviction that is stored.
pub fn answer_when_free(core: &mut Core, id: SessionId, call: CallId) {
    match core.owners.find_mut(id).and_then(|(_, session)| session.ending()) {
        None => core.effects.reply(call, OK, Outcome::Nothing),
        Some(ending) if ending.calls.len() < MAX_CALLS_AWAITING_END => ending.calls.push(call),
        Some(_) => {
            let cause = format!("{MAX_CALLS_AWAITING_END} calls are waiting for this session's end already");
            core.effects.fail(call, ErrorKind::Limit.because(cause));
        }
    }
}

/// One step. False once the session is gone, or must wait for the store.
pub fn clear(core: &mut Core, now: Time, id: SessionId, budget: &mut Budget) -> bool {
    let Some((key, session)) = core.owners.find_mut(id) else { return false };
    // What was put back can never be reclaimed, and so need not wait for the store.
    if let Some(name) = core.loans.next_to_clear(key) {
        core.end_loan(now, &name);
        return true;
    }
    if let Some((_, &waiter)) = session.waits.last_key_value() {
        let waiter = core.withdraw(now, waiter);
        budget.spend(waiter.locks.len());
        core.effects.fail(waiter.call, session_ended());
        return true;
    }
    if session.recalls.take_oldest(&mut core.other_bytes).is_some() {
        return true;
    }
    let ending = session.ending().expect("only a session that has ended is cleared");
    let (may_free_locks, is_stored) = (ending.may_free_locks(), ending.is_stored);
    if may_free_locks && let Some((token, name)) = core.owners[key].holds.first().cloned() {
        return core.release(now, key, &name, token);
    }
    if is_stored {
        let mut session = core.owners.remove_session(key);
        for call in session.ending().into_iter().flat_map(|ending| &ending.calls) {
            budget.spend(1);
            core.effects.reply(*call, OK, Outcome::Nothing);
        }
        // Only now is it certain that it will reclaim nothing, even after another restart.
        if let Some(recovery) = &mut core.recovery {
            recovery.stop_awaiting(&session);
            core.agenda.add(Job::Recover);
        }
    }
    false
}

/// Who breaks or evicts, as the holder is told.
pub fn operator(peer: &Peer) -> String {
    let who = peer.name().map_or("a client".into(), |name| format!("\"{name:.MAX_BREAKER_CHARS$}\""));
    match peer.pid {
        Some(pid) => format!("{who} in process {pid}"),
        None => format!("{who} at {}", peer.host),
    }
}

fn change_ending(core: &mut Core, id: SessionId, change: impl FnOnce(&mut Ending)) {
    change(
        core.owners.find_mut(id).and_then(|(_, session)| session.ending()).expect("the session is ending"),
    );
    core.agenda.add(Job::ClearSession(id));
}

fn session_of(core: &mut Core, key: OwnerKey) -> &mut Session {
    core.owners.session_mut(key).expect("it is a session")
}

fn life_of(session: &Session) -> Duration {
    session.profile.lease.unwrap_or(UNLEASED_IDLE_LIFE)
}

fn session_ended() -> Error {
    ErrorKind::Lost.because("the server ended this client's session")
}
