//! What goes on once a write has been stored, or has failed.

use super::core::{Core, Ending, Outcome, Pending};
use super::sessions::{self, SESSION_COST};
use super::timed_holds::TimedHolds;
use crate::lock::server::work::Budget;
use crate::sys::Time;

/// Goes on with one thing that waited for the store. False if there is none.
pub fn follow(core: &mut Core, timed: &mut TimedHolds, now: Time, budget: &mut Budget) -> bool {
    core.journal.check_progress(now, &mut core.agenda);
    if let Some(id) = core.journal.next_end() {
        let (_, session) = core.owners.find_mut(id).expect("a session lasts until its end is stored");
        session.end(Ending::Stored, &mut core.agenda);
        return true;
    }
    let Some((pending, stored)) = core.journal.next_call() else { return false };
    budget.spend(SESSION_COST);
    match (pending, stored) {
        (Pending::Open(id, call), stored) => sessions::answer_open(core, now, id, call, stored),
        (Pending::Close(id, call) | Pending::Evict(id, call), Ok(())) => {
            sessions::answer_when_free(core, id, call)
        }
        (Pending::Evict(_, call), Err(cause)) => {
            let text =
                format!("{cause}; the client's session has ended, but its locks stay until that is stored");
            core.effects.fail(call, cause.kind().because(text));
        }
        (Pending::Close(_, call) | Pending::Break(call), stored) => {
            core.effects.answer(call, stored.map(|()| Outcome::Nothing));
        }
        (Pending::Acquire(id), _) if core.table().waiter(id).is_none() => {}
        (Pending::Acquire(id), Ok(())) => budget.spend(core.note_pinned(now, id)),
        (Pending::Acquire(id), Err(error)) => {
            let waiter = core.withdraw(now, id);
            budget.spend(waiter.locks.len());
            core.effects.fail(waiter.call, error);
        }
        (Pending::Grant(session, request, token), stored) => {
            budget.spend(timed.answer(core, now, (session, request), token, stored));
        }
    }
    true
}
