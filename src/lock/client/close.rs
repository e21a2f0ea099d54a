//! Giving locks up in the right order: flushes first, then the locks go, then the threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::callbacks::Kind;
use super::driver::{Driver, Shared};
use crate::Result;
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::client::shared_connection::Locked;
use crate::sys::{ThreadId, Time, log_later};

/// How long closing waits for the server to confirm; past it, the lease frees the locks.
pub const CLOSE_TIME: Duration = Duration::from_secs(2);
/// Outlasts a takeover, since a successor that is not told grants nothing for a whole lease.
pub const CLOSE_TIME_WITH_STANDBYS: Duration = Duration::from_secs(5);

/// Runs the return callback on this thread, without the client's mutex.
pub fn flush<'a>(
    shared: &'a Shared,
    mut state: Locked<'a, Driver>,
    grants: &[(Name, Token)],
) -> Result<Locked<'a, Driver>> {
    let Some(callback) = state.user.callbacks.on_return() else { return Ok(state) };
    state.user.closing.begin_flush(ThreadId::current());
    drop(state);
    for (name, token) in grants {
        if catch_unwind(AssertUnwindSafe(|| callback.flush(name, *token))).is_err() {
            log_later!(Error, "the return callback for lock {name} panicked");
        }
    }
    drop(callback);
    let mut state = shared.lock()?;
    state.user.closing.end_flush(ThreadId::current());
    Ok(state)
}

/// Flushes end before their locks go. They may still acquire meanwhile, but not wait long.
pub fn empty_cache(shared: &Shared) -> Result<()> {
    let (mut state, now) = (shared.lock()?, Time::now());
    for id in state.user.completions.awaited() {
        // One that is not an acquire, or has just ended, needs no cancel.
        let _ = state.user.session.cancel(now, id);
    }
    state.drive(|session| session.stop_caching(now));
    let in_use = state.user.session.grants_in_use();
    state.user.closing.take_over(&in_use);
    let threads = flush(shared, state, &in_use)?.user.callbacks.threads(Kind::Return);
    threads.stop(Duration::MAX);
    Ok(())
}

/// Frees every lock, waits up to `patience` for the server to confirm, and stops the client.
pub fn end_session(shared: &Shared, patience: Duration) -> Result<()> {
    let (mut state, closer) = (shared.lock()?, ThreadId::current());
    state.await_until(Time::NEVER, |driver| !driver.closing.others_are_flushing(closer))?;
    let now = Time::now();
    state.drive(|session| session.close(now));
    state.await_until(now + patience, |driver| driver.session.is_quiet())?;
    state.stop();
    Ok(())
}

/// Waits for the callbacks that are due, and drops them. It works on a client that has failed, too.
pub fn end_callbacks(shared: &Shared) {
    let _callbacks = shared.salvage(|driver| driver.callbacks.take_all());
    for threads in shared.salvage(|driver| driver.callbacks.all_threads()) {
        threads.stop(Duration::MAX);
    }
}
