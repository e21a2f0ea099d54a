//! Giving locks up in the right order: flushes first, then the locks go, then the threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Driver, SharedDriver};
use super::exit;
use super::session::{Callback, EndCause};
use super::threads::Threads;
use crate::Result;
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::client::shared_connection::Locked;
use crate::sys::{ThreadId, Time, log_later};

/// How long closing waits for the server to confirm; past it, the lease frees the locks.
pub const CLOSE_TIME: Duration = Duration::from_secs(2);
/// Outlasts a takeover, since a successor that is not told grants nothing for a whole lease.
pub const CLOSE_TIME_WITH_STANDBYS: Duration = Duration::from_secs(5);

/// Runs the return callback on this thread, without the client's mutex.
pub fn flush(state: &mut Locked<'_, Driver>, grants: &[(Name, Token)]) -> Result<()> {
    let Some(function) = state.user.callbacks.begin_flush(ThreadId::current()) else { return Ok(()) };
    state.unlocked(move || {
        for (name, token) in grants {
            if catch_unwind(AssertUnwindSafe(|| function.flush(name, *token))).is_err() {
                log_later!(Error, "the return callback for lock {name} panicked");
            }
        }
    })?;
    state.user.callbacks.end_flush(ThreadId::current());
    // A close may be waiting for this.
    state.drive(|_, _| ());
    Ok(())
}

/// It works on a client that has failed, too.
pub fn close(shared: &Arc<SharedDriver>, threads: Threads, patience: Duration) {
    // An error means that the client has failed, which ends its threads too.
    let _ = give_up_locks(shared, patience);
    exit::unregister(shared);
    threads.finish(shared);
    let (_functions, pools) = shared.salvage(|driver| driver.callbacks.take_all());
    for pool in pools {
        pool.stop(Duration::MAX);
    }
}

fn give_up_locks(shared: &SharedDriver, patience: Duration) -> Result<()> {
    let (mut state, closer) = (shared.lock()?, ThreadId::current());
    // Flushes end before their locks go. They may still acquire meanwhile, but not wait long.
    if state.user.session.holds().flushes() {
        let in_use = state.drive(|session, now| {
            session.cancel_each(now, &|op| op.recipient.thread().is_some());
            session.stop_caching()
        });
        state.user.callbacks.take_over(&in_use);
        flush(&mut state, &in_use)?;
        let pool = state.user.callbacks.pool(Callback::Return).clone();
        state.unlocked(|| pool.stop(Duration::MAX))?;
        state.await_until(Time::NEVER, &|driver| !driver.callbacks.others_are_flushing(closer))?;
    }
    state.drive(|session, now| session.leased.end(now, EndCause::Closed));
    let now = state.connection.channel.now();
    state.await_until(now + patience, &|driver| !driver.session.leased.is_winding_up(now))?;
    state.stop();
    Ok(())
}
