//! What a holder may change of its own hold: its mode and its value.

use super::agenda::Agenda;
use super::effects::Outcome;
use super::register::Register;
use super::room::Allowance;
use crate::lock::protocol::messages::Granted;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::{Amendment, Attachment, check_value};
use crate::lock::server::table::{Hold, TimeLimit, Waiter};
use crate::{ErrorKind, Result};

/// Before an acquire joins its queue, if it is an upgrade.
pub fn prepare_upgrade(register: &mut Register, agenda: &mut Agenda, waiter: &Waiter) -> Result<()> {
    let (Some(token), name) = (waiter.upgrades(), &waiter.locks[0].0) else { return Ok(()) };
    let Some(hold) = register.table().hold_of(waiter.owner, name, token) else {
        return Err(ErrorKind::Lost.because(format!("lock {name} is no longer held")));
    };
    check_convertible(register, name, hold)?;
    if register.table().upgrader(name).is_some() {
        return Err(ErrorKind::Conflict.because(format!(
            "another holder of lock {name} is upgrading, and waits for this one to release it"
        )));
    }
    register.mark_in_use(agenda, waiter.owner, name, token);
    Ok(())
}

/// For an upgrade whose hold is the only one left.
pub fn upgrade(register: &mut Register, agenda: &mut Agenda, waiter: &Waiter, token: Token) -> Outcome {
    let old = waiter.upgrades().expect("it is an upgrade");
    register.convert(agenda, &waiter.locks[0].0, old, Mode::Exclusive, token);
    register.stop_wanting(agenda, waiter);
    agenda.count().grants += 1;
    agenda.count().upgrades += 1;
    Outcome::Granted(Granted { token, cached: false })
}

/// A downgrade or a new value, for a hold that exists. An edition that is not the newest changes nothing,
/// and only a longer value needs room.
pub fn amend(
    register: &mut Register,
    agenda: &mut Agenda,
    (name, token): (&Name, Token),
    amendment: Amendment,
    memory: Allowance,
) -> Result<()> {
    let hold = register.table().hold(name, token).expect("it exists");
    let Amendment::Value { edition, value } = amendment else {
        check_convertible(register, name, hold)?;
        if hold.mode == Mode::Exclusive {
            register.convert(agenda, name, token, Mode::Shared, token);
            agenda.count().downgrades += 1;
        }
        return Ok(());
    };
    check_value(&value)?;
    if edition <= hold.edition() {
        return Ok(());
    }
    if hold.value().is_empty() || value.len() > hold.value().len() {
        memory.check(register.owner(hold.owner).share())?;
    }
    let attachment = Attachment { edition, value, ..hold.attachment.as_deref().cloned().unwrap_or_default() };
    register.reattach(agenda, name, Hold { attachment: Some(Box::new(attachment)), ..*hold })
}

fn check_convertible(register: &Register, name: &Name, hold: &Hold) -> Result<()> {
    if register.owner(hold.owner).is_broken(name, hold.token) {
        return Err(ErrorKind::Lost.because(format!("lock {name} is being broken")));
    }
    if !hold.slots().is_empty() || hold.limit != TimeLimit::None {
        let cause = format!("lock {name} has slots or a minimum hold, or a maximum one");
        return Err(ErrorKind::Invalid.because(cause));
    }
    Ok(())
}
