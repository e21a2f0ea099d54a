//! How a new term comes by the holds of the last.
//!
//! The sessions in the store have one lease in which to reclaim theirs. When none is awaited any more,
//! the pinned names are locked for their unknown holders, the minimum holds are put back, and grants begin.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::core::{Core, Job, Session, Share};
use super::sessions;
use super::timed_holds::TimedHolds;
use crate::limits::{
    MAX_LOCKS_PER_CALL, MAX_LOCKS_PER_CLIENT, MAX_WAITERS_PER_CLIENT, RECLAIM_TIME_PER_LOCK,
};
use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::Attachment;
use crate::lock::server::store::SessionRecord;
use crate::lock::server::table::{Hold, Kind, OwnerKey, TimeLimit, Usage};
use crate::sys::{Time, log_later};
use crate::{ErrorKind, Result};

/// The limits are checked when an acquire arrives, so those that waited can take a client past them.
const MOST_HELD_BY_CLIENT: usize = MAX_LOCKS_PER_CLIENT + MAX_WAITERS_PER_CLIENT * MAX_LOCKS_PER_CALL;

pub fn await_sessions(core: &mut Core, now: Time, records: BTreeMap<SessionId, SessionRecord>) {
    let mut recovery = core.recovery.take().expect("a term begins in recovery");
    for (id, record) in records {
        let mut session = Session::from_store(id, record);
        recovery.await_session(&session);
        session.start_lease(now, &mut core.agenda);
        core.owners.add_session(session);
    }
    recovery.announce(now, &core.owners);
    core.recovery = Some(recovery);
}

/// What a reclaim says that its session holds.
pub fn holds(
    now: Time,
    owner: OwnerKey,
    claims: Vec<(Name, Mode, Token)>,
    attachments: Vec<Attachment>,
) -> impl Iterator<Item = (Name, Hold)> {
    let attachments = attachments.into_iter().chain(std::iter::repeat_with(Attachment::default));
    let hold =
        move |((name, mode, token), attachment)| (name, Hold::new(now, owner, token, mode).with(attachment));
    claims.into_iter().zip(attachments).map(hold)
}

/// After an error the session is left to run out, so that its client has its margin.
pub fn reclaim(
    core: &mut Core,
    timed: &TimedHolds,
    claims: impl Iterator<Item = (Name, Hold)>,
) -> Result<()> {
    core.check_memory(Share::Reclaim)?;
    for (name, hold) in claims {
        let owner = hold.owner;
        let plausible = name.check().is_ok()
            && hold.attachment.as_ref().is_none_or(|attachment| attachment.is_valid())
            && (Token(1)..core.tokens().next()).contains(&hold.token)
            && core.owners[owner].hold_count() < MOST_HELD_BY_CLIENT;
        if !(plausible && restore(core, timed, &name, hold)) {
            let session = core.owners.expect_session(owner);
            let shown = if name.check().is_ok() { name } else { Name::from("with an invalid name") };
            log_later!(Warn, "{session} claimed lock {shown}, which cannot have been its own");
            return Err(ErrorKind::NotFound.into());
        }
    }
    Ok(())
}

/// Reclaiming a million locks takes longer than a lease, so a reclaim renews it. But everyone waits for
/// this session, which so must keep up a pace. Says whether it was renewed.
pub fn renew(core: &mut Core, now: Time, key: OwnerKey) -> bool {
    let held = core.owners[key].hold_count();
    let session = core.owners.expect_session(key);
    if let Some(recovery) = core.recovery.as_ref().filter(|recovery| recovery.awaits(session)) {
        let allowed = session.profile().lease.unwrap_or_default() + RECLAIM_TIME_PER_LOCK * held as u32;
        if held == 0 || now > recovery.began() + allowed {
            return false;
        }
    }
    session.renew(now)
}

/// Puts back a session's hold, unless it conflicts with another.
pub fn restore(core: &mut Core, timed: &TimedHolds, name: &Name, mut hold: Hold) -> bool {
    assert!(core.recovery.is_some(), "a hold was restored after grants began");
    if !core.table().lock(name).can_restore(&hold) {
        return false;
    }
    let session = core.owners.expect_session(hold.owner);
    hold.limit = timed.limit_of(session.id(), name, hold.token);
    if session.profile().cache && hold.attachment.is_none() && hold.limit == TimeLimit::None {
        hold.usage = Usage::Cached;
    }
    core.put_hold(name, hold);
    true
}

/// For a session that has named all its holds.
pub fn finish_session(core: &mut Core, key: OwnerKey) {
    sessions::activate(core, key);
    let session = core.owners.expect_session(key);
    if let Some(recovery) = &mut core.recovery {
        recovery.stop_awaiting(session);
        core.agenda.add(Job::Recover);
    }
    // Breaks that were under way go on.
    for (token, name) in Vec::from_iter(session.broken().iter().cloned()) {
        if core.table().hold(&name, token).is_some_and(|hold| hold.owner == key) {
            core.recall(key, name, token, Some(Arc::default()));
        } else {
            core.owners.expect_session(key).remove_broken(&name, token, &mut core.agenda);
        }
    }
}

/// One step towards the first grant. False while a session is awaited, and after the last.
pub fn recover(core: &mut Core, timed: &mut TimedHolds, now: Time) -> bool {
    let Some(recovery) = core.recovery.as_mut().filter(|recovery| !recovery.awaits_anyone()) else {
        return false;
    };
    if let Some(name) = recovery.take_pinned_name() {
        lock_for_unknown_holder(core, now, &name);
    } else if !timed.place_next(core, now)
        && let Some(recovery) = core.recovery.take()
    {
        recovery.end(now);
    }
    core.recovery.is_some()
}

/// It gets the most that a holder without a lease can have had, beside those that have reclaimed.
fn lock_for_unknown_holder(core: &mut Core, now: Time, name: &Name) {
    let lock = core.table().lock(name);
    let (mut mode, mut attachment) = (Mode::Exclusive, Attachment::default());
    match lock.holders.oldest().map(Hold::kind) {
        Some(Kind::Shared) => mode = Mode::Shared,
        Some(Kind::Slots(slots)) => {
            (attachment.slot_count, attachment.slots) = (slots.count, lock.holders.free_slots(slots.count));
        }
        _ => {}
    }
    let has_room = attachment.is_valid();
    let hold = Hold::new(now, OwnerKey::BEFORE_RESTART, Token::NONE, mode).with(attachment);
    let hold = Hold { pins_name: true, ..hold };
    if has_room && lock.can_restore(&hold) {
        core.put_hold(name, hold);
        log_later!(
            Warn,
            "lock {name} may be held by a client without a lease; it stays locked until `yfs break` frees it"
        );
    } else {
        core.pins.stop_using(now, name, &mut core.agenda);
    }
}
