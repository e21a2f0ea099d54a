//! What goes on once a write has been stored, or has failed.

use super::agenda::Agenda;
use super::chores::{Chore, Pending};
use super::effects::Outcome;
use super::register::Register;
use super::session::{SESSION_COST, session_ended};
use super::sessions::Sessions;
use super::timed_holds::TimedHolds;
use crate::lock::protocol::messages::OK;

/// Goes on with one thing that waited for the store. False if there is none.
pub fn follow(
    register: &mut Register,
    agenda: &mut Agenda,
    sessions: &mut Sessions,
    timed: &mut TimedHolds,
) -> bool {
    let Some((pending, stored)) = agenda.next_pending() else { return false };
    agenda.spend(SESSION_COST);
    match (pending, stored) {
        (Pending::End(id), _) => agenda.add(Chore::ClearSession(id)),
        (Pending::Open(id, call), stored) => match sessions.live(id) {
            Some(session) => session.answer_open(register, agenda, call, stored),
            // Its file was unlocked while it waited.
            None => agenda.fail(call, session_ended()),
        },
        (Pending::Close(id, call) | Pending::Evict(id, call), Ok(())) => match sessions.find(id) {
            Ok(session) => session.await_end(agenda, call),
            Err(_) => agenda.reply(call, OK, Outcome::Nothing),
        },
        (Pending::Evict(_, call), Err(cause)) => {
            let rest = "the client's session has ended, but its locks stay until that is stored";
            agenda.fail(call, cause.kind().because(format!("{cause}; {rest}")));
        }
        (Pending::Close(_, call) | Pending::Break(call), stored) => {
            agenda.answer(call, stored.map(|()| Outcome::Nothing))
        }
        (Pending::Acquire(id), stored) => register.follow_pins(agenda, id, stored),
        (Pending::Grant(acquire, token), stored) => {
            let owner = sessions.live(acquire.0).map(|session| session.owner());
            timed.answer(register, agenda, owner, (acquire, token), stored);
        }
    }
    true
}
