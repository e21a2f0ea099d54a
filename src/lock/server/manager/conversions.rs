//! What a holder may change of its own hold: its mode and its value.

use super::acquires;
use super::agenda::Agenda;
use super::breaks::Breaks;
use super::effects::Outcome;
use super::register::Register;
use super::tokens::Tokens;
use crate::lock::protocol::messages::Granted;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::{Attachment, check_value};
use crate::lock::server::table::{Hold, TimeLimit, Waiter};
use crate::{ErrorKind, Result};

/// Before an acquire joins its queue, if it is an upgrade.
pub fn prepare_upgrade(
    register: &mut Register,
    agenda: &mut Agenda,
    breaks: &Breaks,
    waiter: &Waiter,
) -> Result<()> {
    let (Some(token), name) = (waiter.upgrades(), &waiter.locks[0].0) else { return Ok(()) };
    let Some(hold) = register.table().hold_of(waiter.owner, name, token) else {
        return Err(ErrorKind::Lost.because(format!("lock {name} is no longer held")));
    };
    check_convertible(register, breaks, name, hold)?;
    if register.table().upgrader(name).is_some() {
        return Err(ErrorKind::Conflict.because(format!(
            "another holder of lock {name} is upgrading, and waits for this one to release it"
        )));
    }
    register.mark_in_use(agenda, waiter.owner, name, token);
    Ok(())
}

/// For an upgrade whose hold is the only one left.
pub fn upgrade(
    register: &mut Register,
    agenda: &mut Agenda,
    tokens: &mut Tokens,
    waiter: &Waiter,
) -> Outcome {
    let (old, token) = (
        waiter.upgrades().expect("it is an upgrade"),
        acquires::take_token(register, agenda, tokens, waiter),
    );
    register.convert(agenda, &waiter.locks[0].0, old, Mode::Exclusive, token);
    register.stop_wanting(agenda, waiter);
    agenda.count().upgrades += 1;
    Outcome::Granted(Granted { token, cached: false })
}

/// For a hold that exists.
pub fn downgrade(
    register: &mut Register,
    agenda: &mut Agenda,
    breaks: &Breaks,
    name: &Name,
    token: Token,
) -> Result<()> {
    let hold = register.table().hold(name, token).expect("it exists");
    check_convertible(register, breaks, name, hold)?;
    if hold.mode == Mode::Exclusive {
        register.convert(agenda, name, token, Mode::Shared, token);
        agenda.count().downgrades += 1;
    }
    Ok(())
}

/// The hold with a new value, unless that is not of the newest edition. Only a longer one needs `room`.
pub fn with_value(hold: &Hold, edition: u64, value: Vec<u8>, room: Result<()>) -> Result<Option<Hold>> {
    check_value(&value)?;
    if edition <= hold.edition() {
        return Ok(None);
    }
    if hold.value().is_empty() || value.len() > hold.value().len() {
        room?;
    }
    let attachment = Attachment { edition, value, ..hold.attachment.as_deref().cloned().unwrap_or_default() };
    Ok(Some(Hold { attachment: Some(Box::new(attachment)), ..*hold }))
}

fn check_convertible(register: &Register, breaks: &Breaks, name: &Name, hold: &Hold) -> Result<()> {
    if register.owner(hold.owner).is_broken(name, hold.token) || breaks.will_reach(name, hold) {
        return Err(ErrorKind::Lost.because(format!("lock {name} is being broken")));
    }
    if !hold.slots().is_empty() || hold.limit != TimeLimit::None {
        let cause = format!("lock {name} has slots or a minimum hold, or a maximum one");
        return Err(ErrorKind::Invalid.because(cause));
    }
    Ok(())
}
