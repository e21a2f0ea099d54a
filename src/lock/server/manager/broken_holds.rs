//! A hold that an operator, or its `at_most` limit, has broken.

use std::sync::Arc;
use std::time::Duration;

use super::core::{Core, Job};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::table::OwnerKey;
use crate::sys::{Time, log_later};

/// What a broken holder without a lease has to let go: the default lease's margin, and time to hear.
pub const BREAK_TIME: Duration = Duration::from_secs(3);

/// A session is told, and keeps the lock until it lets go or its time is up. No other owner can be
/// told, so it loses the lock at once.
pub fn begin(core: &mut Core, now: Time, owner: OwnerKey, name: &Name, token: Token, by: Arc<str>) {
    match core.owners.session_mut(owner) {
        Some(session) => {
            if !session.add_broken((token, name.clone()), &mut core.agenda) {
                return;
            }
            if !session.has_lease() {
                core.agenda.add_at(now + BREAK_TIME, Job::TakeBroken(token, name.clone()));
            }
        }
        None => _ = core.release(now, owner, name, token),
    }
    log_later!(Warn, "breaking lock {name}, token {token}, as {by} asks");
    core.metrics.breaks += 1;
    core.recall(owner, name.clone(), token, Some(by));
}

/// For one whose time is up, if it is still there. A client that has yet to hear of the break is still told.
pub fn take(core: &mut Core, now: Time, name: &Name, token: Token) {
    let Some(owner) = core.table().hold(name, token).map(|hold| hold.owner) else { return };
    if let Some(session) = core.owners.session_mut(owner) {
        session.remove_broken(name, token, &mut core.agenda);
        // First, so that a holder that was stopped knows at once.
        if let Some(file) = session.file() {
            file.ledger().mark_taken(name, token);
        }
    }
    core.end_hold(now, owner, name, token);
}
