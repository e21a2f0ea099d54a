//! The plain path from an acquire to its grant. The release is in `register`, and the lease in `session`.
//!
//! ```text
//!            admit                                      grant                 release
//! acquire ---------> its locks admit it ------------------------------> hold ---------> free
//!            |                                       |                    |
//!            +-> enqueue -> waits -> next_admitted --+                    +-> recall: its holder is asked for it
//!                             |
//!                             +-> withdraw: cancelled, refused, or its caller has gone
//! ```
//!
//! Nothing is granted until the register has the last term's holds, or with a token that a crash could bring back.

use super::agenda::Agenda;
use super::effects::Outcome;
use super::register::Register;
use super::tokens::Tokens;
use crate::Result;
use crate::lock::protocol::messages::Granted;
use crate::lock::protocol::name::Token;
use crate::lock::server::table::{Hold, TimeLimit, Usage, Waiter, WaiterId};
use crate::rpc::server::reply_cache::Caller;
use crate::sys::Time;

/// Takes in an acquire. If this says yes the caller grants it, and otherwise enqueues it.
#[inline]
pub fn admit(
    register: &mut Register,
    agenda: &mut Agenda,
    tokens: &mut Tokens,
    waiter: &mut Waiter,
) -> Result<bool> {
    register.start_wanting(agenda, waiter)?;
    // Those that wait for the clock have the first of its new tokens, in the next tick.
    if !register.table().has_ready_waiter() {
        tokens.replenish(agenda.now());
    }
    Ok(may_grant(register, tokens) && register.may_queue(waiter) && register.table().admits(waiter))
}

/// A try waits only for cached locks to come back, or for a token.
pub fn enqueue(register: &mut Register, agenda: &mut Agenda, waiter: Waiter) {
    let is_doomed = |(name, kind)| register.table().lock(name).dooms_try(WaiterId::LAST, kind);
    if waiter.is_try && (!register.is_complete() || waiter.wants().any(is_doomed)) {
        register.stop_wanting(agenda, &waiter);
        agenda.turn_away(waiter.call);
    } else {
        agenda.count().waits += u64::from(!waiter.is_try);
        register.add_waiter(agenda, waiter);
    }
}

/// One step of passing locks on. A waiter that it returns has left its queues, for the caller to grant.
pub fn next_admitted(register: &mut Register, agenda: &mut Agenda, tokens: &Tokens) -> Option<Waiter> {
    let (waiter, now) = (register.advance_queues(agenda, may_grant(register, tokens))?, agenda.now());
    agenda.count().record_wait(now - waiter.since);
    Some(waiter)
}

/// For a grant that is about to be made.
#[inline]
pub fn take_token(register: &Register, agenda: &mut Agenda, tokens: &mut Tokens, waiter: &Waiter) -> Token {
    assert!(may_grant(register, tokens), "a grant during recovery, or with a token that is not reserved");
    register.note_possible_deadlock(agenda, waiter.owner);
    tokens.take(agenda)
}

/// For an acquire that its locks admit, and that is not an upgrade. Returns its answer.
#[inline(always)]
pub fn grant(
    register: &mut Register,
    agenda: &mut Agenda,
    waiter: &Waiter,
    token: Token,
    limit: TimeLimit,
) -> Result<Outcome> {
    let owner = register.owner(waiter.owner);
    let (is_classic, pins_name) = (owner.session().is_none(), owner.pins_names_of(waiter));
    // A lock that others wait for would only have to be recalled.
    let cached = owner.caches()
        && waiter.is_plain()
        && waiter.locks.iter().all(|(name, _)| register.table().lock(name).waiter_count() == 0);
    let (usage, mut slots) = (if cached { Usage::Cached } else { Usage::InUse }, Vec::new());
    for (index, (name, mode)) in waiter.locks.iter().enumerate() {
        let mut hold =
            Hold { usage, limit, pins_name, ..Hold::new(agenda.now(), waiter.owner, token, *mode) };
        if let Some(terms) = &waiter.terms {
            hold = hold.with(register.table().lock(name).attachment_for(waiter.kind(index), terms));
            if !terms.slots.is_empty() {
                slots.push(hold.slots().to_vec());
            }
        }
        if let Err(error) = register.add_hold(agenda, name, hold) {
            for (name, _) in &waiter.locks[..index] {
                register.set_limit(agenda, name, token, TimeLimit::None);
                register.release(agenda, waiter.owner, name, token);
            }
            return Err(error);
        }
    }
    agenda.count().grants += 1;
    Ok(match (is_classic, slots.is_empty()) {
        (true, _) => Outcome::Int(0),
        (false, true) => Outcome::Granted(Granted { token, cached }),
        (false, false) => Outcome::Slots(Granted { token, cached }, slots),
    })
}

/// The lab's release names no token, and its locks have one holder. False if that is another.
pub fn release_classic(register: &mut Register, agenda: &mut Agenda, by: Caller, clt: u32, lid: u64) -> bool {
    let name = lid.into();
    let Some(hold) = register.table().lock(&name).holders().oldest() else { return false };
    register.owner(hold.owner).is_classic(by, clt) && register.release(agenda, hold.owner, &name, hold.token)
}

pub fn can_pass_on(register: &Register, tokens: &Tokens) -> bool {
    register.table().has_changed_lock()
        || (register.table().has_ready_waiter() && may_grant(register, tokens))
}

/// When it can pass locks on, if time alone will bring that about.
#[inline]
pub fn next_deadline(register: &Register, tokens: &Tokens) -> Time {
    if register.table().has_changed_lock() {
        Time::ZERO
    } else if register.table().has_ready_waiter() && register.is_complete() {
        tokens.available_at()
    } else {
        Time::NEVER
    }
}

fn may_grant(register: &Register, tokens: &Tokens) -> bool {
    register.is_complete() && tokens.are_left()
}
