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

use super::core::{
    ClientFile, Core, Effect, Ending, Job, Outcome, Pending, Session, Share, Stage, check_limit,
};
use crate::limits::{MAX_BREAKER_CHARS, MAX_LABEL_BYTES, MAX_LEASE, MAX_SESSIONS, MIN_LEASE};
use crate::lock::protocol::messages::{OK, Profile, Recalls, SessionId};
use crate::lock::server::store::Change;
use crate::lock::server::table::OwnerKey;
use crate::lock::server::work::Budget;
use crate::rpc::server::reply_cache::CallId;
use crate::rpc::transport::stream::Peer;
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind, Result};

/// What the driver spends on a session's start or end: a record, and perhaps a descriptor.
pub const SESSION_COST: usize = 4;

/// Takes the id for a new session.
pub fn take_id(core: &mut Core, profile: &Profile) -> Result<SessionId> {
    if profile.lease.is_some_and(|lease| !(MIN_LEASE..=MAX_LEASE).contains(&lease)) {
        return Err(ErrorKind::Limit.because(format!("a lease must be from {MIN_LEASE:?} to {MAX_LEASE:?}")));
    }
    if profile.label.len().max(profile.host.len()) > MAX_LABEL_BYTES {
        return Err(ErrorKind::Limit.because(format!("a label is at most {MAX_LABEL_BYTES} bytes")));
    }
    check_limit(core.owners.session_count() + 1, MAX_SESSIONS, "client sessions")?;
    core.check_memory(Share::Modest)?;
    core.journal.check_writable()?;
    Ok(core.take_session_id())
}

pub fn open(
    core: &mut Core,
    call: CallId,
    peer: &Arc<Peer>,
    id: SessionId,
    profile: Profile,
    file: Option<ClientFile>,
) {
    let key = core.owners.add_session(Session::opening(id, profile, peer, file));
    core.owners.tie(key, call.caller, peer);
    record(core, id);
    core.journal.hold_back(Pending::Open(id, call));
}

pub fn answer_open(core: &mut Core, now: Time, id: SessionId, call: CallId, stored: Result<()>) {
    // Its file may have been unlocked while it waited.
    let Some((key, session)) = core.owners.find_mut(id).filter(|(_, session)| !session.is_ending()) else {
        return core.effects.fail(call, session_ended());
    };
    if stored.is_ok() {
        session.start_lease(now, &mut core.agenda);
        activate(core, key);
    } else {
        end(core, key, Ending::Begun);
    }
    core.effects.answer(call, stored.map(|()| Outcome::Number(id.0)));
}

pub fn activate(core: &mut Core, key: OwnerKey) {
    let peer = core.owners[key].peer().clone();
    let session = core.owners.expect_session(key);
    session.activate();
    if peer.lifeline.is_some() && !session.has_file() {
        core.effects.push(Effect::WatchProcess { session: session.id(), peer });
    }
}

/// Returns how many broken grants it has written.
pub fn record(core: &mut Core, id: SessionId) -> usize {
    let Some(record) = core.owners.find(id).and_then(|(_, session)| session.record()) else { return 0 };
    let count = record.broken.len();
    core.journal.record(Change::PutSession(id, Box::new(record)));
    count
}

/// One that is renewed before its turn here lives on, which is safe: its locks have not moved.
pub fn check(core: &mut Core, now: Time, settled: Time, key: OwnerKey) {
    let is_idle = core.owners[key].is_idle();
    let session = core.owners.expect_session(key);
    if session.is_ending() {
        return;
    }
    if settled < session.expires() {
        session.check_later(now, &mut core.agenda);
    } else if !session.has_lease() && !is_idle {
        session.start_lease(now, &mut core.agenda);
    } else {
        log_later!(Info, "the lease of {session} ran out");
        core.metrics.expiries += 1;
        end(core, key, Ending::Begun);
    }
}

/// The kernel says that the session's process has ended.
pub fn note_death(core: &mut Core, key: OwnerKey) {
    let session = core.owners.expect_session(key);
    if !session.is_ending() {
        log_later!(Info, "the process of {session} ended without closing its session");
        core.metrics.expiries += 1;
        end(core, key, Ending::Begun);
    }
}

pub fn watch(core: &mut Core, key: OwnerKey, call: CallId) {
    let session = core.owners.expect_session(key);
    if let Some(earlier) = session.replace_watch(Some(call)) {
        core.effects.reply(earlier, OK, Outcome::Recalls(Recalls::default()));
    }
    core.agenda.add(Job::AnswerWatch(session.id()));
}

pub fn answer_watch(core: &mut Core, id: SessionId, budget: &mut Budget) {
    if let Some((key, session)) = core.owners.find_mut(id)
        && core.untold.oldest_of(key).is_some()
        && let Some(call) = session.replace_watch(None)
    {
        let recalls = core.untold.take(key);
        budget.spend(recalls.grants.len());
        core.effects.reply(call, OK, Outcome::Recalls(recalls));
    }
}

/// Its client takes that for the end of the session, and gives the error as the reason.
pub fn fail_watch(core: &mut Core, key: OwnerKey, error: Error) {
    if let Some(watch) = core.owners.expect_session(key).replace_watch(None) {
        core.effects.fail(watch, error);
    }
}

/// The client has stopped believing in its locks, so they need not wait for the store. The answer
/// does, or a restart could wait out the lease of a client that was told it could leave.
pub fn close(core: &mut Core, call: CallId, peer: &Peer, id: SessionId) -> Result<()> {
    let (key, session) = core.owners.find(id).ok_or(ErrorKind::NotFound)?;
    session.check_own(call.caller, peer)?;
    // Only its identity shows that it is the session's own client.
    if session.stage() == Stage::Awaited {
        log_later!(Info, "a client at {} closed {session}, which was awaited", peer.host);
    }
    end(core, key, Ending::Closed);
    core.journal.check_room()?;
    core.journal.hold_back(Pending::Close(id, call));
    Ok(())
}

/// An operator says that the client is dead. Its locks wait for the store, as at an expiry.
pub fn evict(core: &mut Core, call: CallId, peer: &Peer, id: SessionId) -> Result<()> {
    let known = core.owners.find(id).filter(|(_, session)| session.stage() != Stage::Opening);
    let (key, session) = known.ok_or(ErrorKind::NotFound)?;
    core.journal.check_writable()?;
    match &peer.identity {
        Some(operator) => log_later!(Warn, "evicting {session}, as {operator:?} at {} asks", peer.host),
        None => log_later!(Warn, "evicting {session}, as a client at {} asks", peer.host),
    }
    fail_watch(core, key, ErrorKind::Lost.because(format!("its session was evicted by {}", operator(peer))));
    end(core, key, Ending::Evicted);
    core.journal.hold_back(Pending::Evict(id, call));
    Ok(())
}

/// From here on it is granted nothing, renews nothing and reclaims nothing. [`clear`] does the rest.
fn end(core: &mut Core, key: OwnerKey, ending: Ending) {
    let session = core.owners.session(key).expect("the owner is a session");
    let id = session.id();
    if !session.is_ending() {
        core.loans().stop_all_of(key);
        if !session.has_file() {
            if session.has_lease() {
                core.journal.record(Change::EndSession(id));
            }
            core.journal.await_end(id);
        }
        fail_watch(core, key, session_ended());
        core.effects.push(Effect::SessionEnded(id));
    }
    core.owners.expect_session(key).end(ending, &mut core.agenda);
}

/// For a close or an eviction that is stored.
pub fn answer_when_free(core: &mut Core, id: SessionId, call: CallId) {
    match core.owners.find_mut(id).map(|(_, session)| session.await_end(call)) {
        None => core.effects.reply(call, OK, Outcome::Nothing),
        Some(Ok(())) => {}
        Some(Err(error)) => core.effects.fail(call, error),
    }
}

/// One step. False once the session is gone, or must wait for the store.
pub fn clear(core: &mut Core, now: Time, id: SessionId, budget: &mut Budget) -> bool {
    let Some((key, session)) = core.owners.find(id) else { return false };
    // What was put back can never be reclaimed, and so need not wait for the store.
    if let Some(name) = core.loans().any_of(key) {
        core.end_loan(now, &name);
    } else if let Some(waiter) = session.last_wait() {
        let waiter = core.withdraw(now, waiter);
        budget.spend(waiter.locks.len());
        core.effects.fail(waiter.call, session_ended());
    } else if let Some((name, token)) = core.untold.oldest_of(key) {
        core.untold.remove(key, &name, token);
    } else if session.may_free_locks()
        && let Some((token, name)) = core.owners[key].any_hold()
    {
        core.release(now, key, &name, token);
    } else {
        if session.stage() == Stage::Ending(Ending::Stored) {
            remove(core, key, budget);
        }
        return false;
    }
    true
}

fn remove(core: &mut Core, key: OwnerKey, budget: &mut Budget) {
    let session = core.remove_session(key);
    for call in session.calls() {
        budget.spend(1);
        core.effects.reply(call, OK, Outcome::Nothing);
    }
    // Only now is it certain that it will reclaim nothing, even after another restart.
    if let Some(recovery) = &mut core.recovery {
        recovery.stop_awaiting(&session);
        core.agenda.add(Job::Recover);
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

fn session_ended() -> Error {
    ErrorKind::Lost.because("the server ended this client's session")
}
