//! What a program can do to a grant that it is using: set its value, convert it, or decline it. A grant that is
//! amended is kept no longer.
//!
//! A client's belief never exceeds its hold, and is what it would reclaim. So a downgrade changes the
//! belief first, and an upgrade changes it last.

use super::grant::{Grant, Released};
use super::holds::{Callback, Holds};
use super::op::{Done, RequestId};
use super::ops::Ops;
use super::uses::Asker;
use crate::lock::protocol::name::{Name, Token};
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// One grant of one lock.
pub type GrantRef<'a> = (&'a Name, Token);

pub fn change<R>(
    holds: &mut Holds,
    ops: &Ops,
    (name, token): GrantRef<'_>,
    change: impl Fn(&mut Grant) -> Result<R>,
) -> Result<R> {
    if ops.iter().any(|op| op.kind.upgrades() == Some(token) && op.kind.wants(name)) {
        return Err(ErrorKind::Conflict.because(format!("this grant of lock {name} is being upgraded")));
    }
    holds.in_use(name, token, change)
}

/// The server has granted an upgrade.
#[cold]
pub fn upgraded(holds: &mut Holds, ops: &mut Ops, now: Time, id: RequestId, new: Token, margin_ends: Time) {
    let (op, acquire) = ops.acquire(id);
    let (old, is_wanted) = (op.kind.upgrades().expect("it is an upgrade"), !op.recipient.is_nobody());
    let name = acquire.locks()[0].0.clone();
    if acquire.recalls_of(new).any(|recall| recall.broken) {
        holds.break_before_upgrade(&name, old, new, margin_ends);
    }
    let was_in_use = holds.change_grant(&name, old, |grant| grant.upgrade(new));
    if was_in_use.is_none() {
        ops.release(now, [(name.clone(), new)].into());
    }
    if was_in_use != Some(true) {
        return ops.finish(id, Err(holds.losses().error(&name, Some(old))));
    }
    ops.finish(id, Ok(Done::Token(new)));
    if !is_wanted {
        // Nobody has the new token, so nobody else could release it.
        let _ = decline(holds, ops, now, &[name], new);
    }
}

/// The whole of a release that waits for nothing, and ends any minimum hold.
pub fn decline(holds: &mut Holds, ops: &mut Ops, now: Time, names: &[Name], token: Token) -> Result<()> {
    let (asker, mut result) = (Asker::here(Some(token)), Ok(()));
    holds.check_all_held(names, asker)?;
    for name in names {
        let has_time_limit = holds.change_grant(name, token, |grant| grant.has_time_limit()) == Some(true);
        // An earlier use of the same grant may have left something to flush.
        match holds.release(name, asker, holds.flushes() && !has_time_limit) {
            Some(Released::Stays) => {}
            Some(Released::NeedsFlush(_)) => holds.notify(Callback::Return, name.clone(), token, true),
            Some(Released::Free(_)) => ops.decline(now, name.clone(), token, has_time_limit),
            Some(Released::Lost(_)) | None => {
                result = result.and(Err(holds.losses().error(name, Some(token))))
            }
        }
    }
    result
}
