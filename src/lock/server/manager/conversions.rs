//! What a holder may change of its own hold: its mode, its value, and whether it is in use.

use super::breaks::Breaks;
use super::core::{Core, Outcome};
use crate::lock::protocol::messages::Granted;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::{Attachment, check_value};
use crate::lock::server::table::{Hold, OwnerKey, TimeLimit, Usage, Waiter};
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// Before an upgrade joins its queue.
pub fn prepare_upgrade(core: &mut Core, breaks: &Breaks, waiter: &Waiter, token: Token) -> Result<()> {
    let name = &waiter.locks[0].0;
    check_convertible(core, breaks, waiter.owner, name, token)?;
    if core.table().upgrader(name).is_some() {
        return Err(ErrorKind::Conflict.because(format!(
            "another holder of lock {name} is upgrading, and waits for this one to release it"
        )));
    }
    mark_in_use(core, waiter.owner, name, token);
    Ok(())
}

/// For an upgrade whose hold is the only one left.
pub fn upgrade(core: &mut Core, now: Time, waiter: &Waiter, old: Token) -> Outcome {
    let (name, token) = (&waiter.locks[0].0, core.take_token(now, waiter));
    let is_there = convert(core, waiter.owner, name, old, Mode::Exclusive, token);
    assert!(is_there, "an upgrade outlived its hold");
    core.metrics.upgrades += 1;
    core.stop_wanting(now, waiter);
    Outcome::Granted(Granted { token, cached: false })
}

pub fn downgrade(core: &mut Core, breaks: &Breaks, owner: OwnerKey, name: &Name, token: Token) -> Result<()> {
    if check_convertible(core, breaks, owner, name, token)?.mode == Mode::Exclusive {
        core.metrics.downgrades += 1;
        convert(core, owner, name, token, Mode::Shared, token);
    }
    Ok(())
}

/// False if the owner has no such hold.
pub fn convert(core: &mut Core, owner: OwnerKey, name: &Name, old: Token, mode: Mode, new: Token) -> bool {
    if let Some(ledger) = core.owners.ledger(owner) {
        ledger.convert(name, old, mode, new);
    }
    core.change_hold(owner, name, old, &|hold| {
        (hold.token, hold.mode) = (new, mode);
        if new > old {
            hold.attachment.get_or_insert_default().note_upgrade_from(old);
        }
    })
}

/// For a hold that exists. An edition that is not the newest changes nothing.
pub fn set_value(core: &mut Core, name: &Name, token: Token, edition: u64, value: Vec<u8>) -> Result<()> {
    check_value(&value)?;
    let Some(hold) = core.table().hold(name, token).filter(|hold| edition > hold.edition()) else {
        return Ok(());
    };
    if hold.value().is_empty() || value.len() > hold.value().len() {
        core.check_memory(core.owners[hold.owner].share())?;
    }
    let attachment = Attachment { edition, value, ..hold.attachment.as_deref().cloned().unwrap_or_default() };
    let changed = Hold { attachment: Some(Box::new(attachment)), ..*hold };
    core.list_in_file(name, &changed)?;
    core.change_hold(changed.owner, name, token, &|hold| hold.attachment.clone_from(&changed.attachment));
    Ok(())
}

/// The holder of a cached lock is using it, so the tries that wait for it fail.
pub fn mark_in_use(core: &mut Core, owner: OwnerKey, name: &Name, token: Token) {
    core.change_hold(owner, name, token, &|hold| hold.usage = Usage::InUse);
}

fn check_convertible<'a>(
    core: &'a Core,
    breaks: &Breaks,
    owner: OwnerKey,
    name: &Name,
    token: Token,
) -> Result<&'a Hold> {
    let Some(hold) = core.table().hold(name, token).filter(|hold| hold.owner == owner) else {
        return Err(ErrorKind::Lost.because(format!("lock {name} is no longer held")));
    };
    let is_broken = core.owners.session(owner).is_some_and(|it| it.broken().contains(&(token, name.clone())));
    if is_broken || breaks.will_reach(name, hold) {
        return Err(ErrorKind::Lost.because(format!("lock {name} is being broken")));
    }
    if !hold.slots().is_empty() || hold.limit != TimeLimit::None {
        return Err(
            ErrorKind::Invalid.because(format!("lock {name} has slots or a minimum hold, or a maximum one"))
        );
    }
    Ok(hold)
}
