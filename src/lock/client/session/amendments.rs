//! What a program can do to a grant that it is using: read its slots, set its value, convert it, or
//! decline it. A grant that is amended is kept no longer.
//!
//! A client's belief never exceeds its hold, and is what it would reclaim. So a downgrade changes the
//! belief first, and an upgrade changes it last.

use std::time::Duration;

use super::grant::{Grant, Released};
use super::holds::{Callback, Holds};
use super::leased::Leased;
use super::op::{Done, OpKind, Recipient, RequestId};
use super::ops::Ops;
use super::uses::Asker;
use super::{ClientSession, errors};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::{Amendment, Slot, Terms, check_value};
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// One grant of one lock.
pub type Held<'a> = (&'a Name, Token);

pub fn slots(session: &mut ClientSession, now: Time, held: Held<'_>) -> Result<Vec<Slot>> {
    let holds = &mut session.leased.check(now).holds;
    in_use(holds, held, |grant| Ok(grant.attachment().map(|it| it.slots.clone()).unwrap_or_default()))
}

pub fn set_value(
    session: &mut ClientSession,
    now: Time,
    held: Held<'_>,
    value: &[u8],
    to: Recipient,
) -> Result<RequestId> {
    check_value(value)?;
    let (holds, ops) = prepare(session, now, held, None)?;
    holds.recall(held.0, held.1);
    let edition = in_use(holds, held, |grant| {
        let attachment = &mut grant.extras().attachment;
        (attachment.edition, attachment.value) = (attachment.edition + 1, value.into());
        Ok(attachment.edition)
    })?;
    Ok(amend(ops, now, held, Amendment::Value { edition, value: value.into() }, to))
}

/// After this the program flushes, and then calls [`downgrade`].
pub fn check_downgrade(session: &mut ClientSession, now: Time, held: Held<'_>) -> Result<()> {
    prepare(session, now, held, Some(Mode::Exclusive)).map(drop)
}

pub fn downgrade(session: &mut ClientSession, now: Time, held: Held<'_>, to: Recipient) -> Result<RequestId> {
    let (holds, ops) = prepare(session, now, held, Some(Mode::Exclusive))?;
    holds.recall(held.0, held.1);
    in_use(holds, held, |grant| {
        grant.check_convertible(held.0, Mode::Exclusive)?;
        grant.convert(Mode::Shared, held.1);
        Ok(())
    })?;
    Ok(amend(ops, now, held, Amendment::Downgrade, to))
}

pub fn upgrade(
    session: &mut ClientSession,
    now: Time,
    held: Held<'_>,
    timeout: Duration,
    to: Recipient,
) -> Result<RequestId> {
    let (name, token) = held;
    let (holds, _) = prepare(session, now, held, Some(Mode::Shared))?;
    // No other thread may join it from the cache. One may have done so just now, the short way.
    holds.recall(name, token);
    in_use(holds, held, |grant| grant.check_convertible(name, Mode::Shared))?;
    let terms = Terms { upgrades: Some(token), ..Terms::default() };
    session.acquire(now, &[(name.clone(), Mode::Exclusive)], Some(Box::new(terms)), timeout, to)
}

/// The server has granted an upgrade.
#[cold]
pub(super) fn upgraded(Leased { holds, ops, lease, .. }: &mut Leased, now: Time, id: RequestId, new: Token) {
    let op = ops.get(id).expect("the op was just answered");
    let (old, is_wanted) = (op.upgrades().expect("it is an upgrade"), !op.recipient.is_nobody());
    let acquire = op.as_acquire().expect("an upgrade is an acquire");
    let name = acquire.locks[0].0.clone();
    if acquire.recalls_of(new).any(|recall| recall.broken) {
        holds.break_before_upgrade(&name, old, new, now + lease.margin());
    }
    let was_in_use = holds.change_grant(&name, old, |grant| {
        if grant.is_in_use() {
            grant.convert(Mode::Exclusive, new);
        } else {
            // Its flush counts on the hold, which now has the new token.
            grant.extras().successor = Some(new);
        }
        grant.is_in_use()
    });
    if was_in_use.is_none() {
        ops.release(now, [(name.clone(), new)].into());
    }
    if was_in_use != Some(true) {
        return ops.finish(id, Err(holds.losses().error(&name, Some(old))));
    }
    ops.finish(id, Ok(Done::Token(new)));
    if !is_wanted {
        // Nobody has the new token, so nobody else could release it.
        let _ = decline_one(holds, ops, now, (&name, new));
    }
}

/// The whole of a release that waits for nothing, and ends any minimum hold.
pub fn decline(session: &mut ClientSession, now: Time, names: &[Name], token: Token) -> Result<()> {
    let Leased { holds, ops, .. } = session.leased.check(now);
    holds.check_all_held(names, Asker::here(Some(token)))?;
    let mut result = Ok(());
    for name in names {
        result = result.and(decline_one(holds, ops, now, (name, token)));
    }
    result
}

fn decline_one(holds: &mut Holds, ops: &mut Ops, now: Time, (name, token): Held<'_>) -> Result<()> {
    let has_time_limit = holds.change_grant(name, token, |grant| grant.has_time_limit()) == Some(true);
    // An earlier use of the same grant may have left something to flush.
    match holds.release(name, Asker::here(Some(token)), holds.flushes() && !has_time_limit) {
        Some(Released::Stays) => {}
        Some(Released::NeedsFlush(_)) => holds.notify(Callback::Return, name.clone(), token, true),
        Some(Released::Free(_)) => ops.decline(now, name.clone(), token, has_time_limit),
        Some(Released::Lost(_)) | None => return Err(holds.losses().error(name, Some(token))),
    }
    Ok(())
}

/// Checks that the grant can be amended, and converted from this mode.
fn prepare<'a>(
    session: &'a mut ClientSession,
    now: Time,
    held @ (name, token): Held<'_>,
    from: Option<Mode>,
) -> Result<(&'a mut Holds, &'a mut Ops)> {
    session.check_room()?;
    session.leased.check_extended()?;
    let Leased { holds, ops, .. } = session.leased.check(now);
    if ops.iter().any(|op| op.upgrades() == Some(token) && op.wants(name)) {
        return Err(ErrorKind::Conflict.because(format!("this grant of lock {name} is being upgraded")));
    }
    in_use(holds, held, |grant| from.map_or(Ok(()), |from| grant.check_convertible(name, from)))?;
    Ok((holds, ops))
}

fn in_use<R>(
    holds: &mut Holds,
    (name, token): Held<'_>,
    step: impl FnOnce(&mut Grant) -> Result<R>,
) -> Result<R> {
    holds.check(name, Asker::here(Some(token)))?;
    holds.change(name, |record, _| {
        step(record.grant(token).filter(|grant| grant.is_in_use()).ok_or_else(|| errors::not_held(name))?)
    })
}

fn amend(
    ops: &mut Ops,
    now: Time,
    (name, token): Held<'_>,
    amendment: Amendment,
    to: Recipient,
) -> RequestId {
    ops.add(now, OpKind::Amend(name.clone(), token, Box::new(amendment)), to, Time::NEVER)
}
