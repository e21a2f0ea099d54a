//! A normal exit of a program that has not freed its clients: releases are seen through, idle cached
//! locks go back, and a session that holds nothing ends, so that no restarted server waits for it.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use super::driver::{Driver, SharedDriver};
use super::session::{Grant, LockRecords};
use crate::sys::{self, PerProcess, ThreadId, Time, locked};
use crate::{ErrorKind, Result};

/// An exit is never held up for longer; what is not back by then passes on with its lease.
pub const EXIT_TIME: Duration = Duration::from_secs(2);
/// A process that lives this long after the hook may be waiting for a thread that waits for a lock.
const RESUME_TIME: Duration = Duration::from_millis(500);
/// Time for each thread that was preempted inside a shard to run again.
const SHARD_TIME: Duration = Duration::from_millis(500);
const NAP: Duration = Duration::from_micros(50);

/// The clients of this process, and not of its parent.
#[derive(Default)]
struct ExitList {
    clients: Vec<(Weak<SharedDriver>, Arc<LockRecords>)>,
    /// The hook is registered, and has yet to run.
    hooked: bool,
}

fn registry() -> MutexGuard<'static, ExitList> {
    static REGISTRY: PerProcess<Mutex<ExitList>> = PerProcess::new();
    locked(REGISTRY.get_or_init(Mutex::default))
}

pub fn register(shared: &Arc<SharedDriver>, records: Arc<LockRecords>) {
    let mut registry = registry();
    registry.clients.push((Arc::downgrade(shared), records));
    // Again for a client that a later exit handler makes.
    let was_hooked = std::mem::replace(&mut registry.hooked, true);
    drop(registry);
    if !was_hooked {
        sys::at_exit(on_exit);
    }
}

pub fn unregister(shared: &Arc<SharedDriver>) {
    registry().clients.retain(|(client, _)| client.as_ptr() != Arc::as_ptr(shared));
}

extern "C" fn on_exit() {
    let _ = std::panic::catch_unwind(|| {
        let _no_cancel = sys::NoCancel::enter();
        let until = Time::now() + EXIT_TIME;
        let ExitList { clients, .. } = std::mem::take(&mut *registry());
        // All begin before any is waited for, so that a silent server costs the others nothing.
        let (mut begun, mut busy) = (Vec::new(), Vec::new());
        busy.extend(clients.into_iter().filter_map(|(client, records)| Some((client.upgrade()?, records))));
        // An exit from a signal handler may have interrupted this very thread inside a client's mutex.
        while !busy.is_empty() && Time::now() < until {
            for (shared, records) in std::mem::take(&mut busy) {
                let turn_ends = Time::now() + SHARD_TIME;
                let pause = || {
                    // A yield would not let a holder of lower priority run.
                    std::thread::sleep(NAP);
                    Time::now() < turn_ends
                };
                if !(records.is_each_unlocked(&pause) && shared.is_unlocked()) {
                    pause();
                    busy.push((shared, records));
                } else if wind_down(&shared, Time::NEVER).is_ok() {
                    begun.push(shared);
                }
            }
        }
        for shared in &begun {
            let _ = wait(shared, until);
        }
        for shared in &begun {
            let _ = wind_down(shared, Time::now() + RESUME_TIME);
        }
    });
}

fn wind_down(shared: &SharedDriver, resume_at: Time) -> Result<()> {
    shared.lock()?.drive(|session, now| session.wind_down(now, resume_at));
    Ok(())
}

fn wait(shared: &SharedDriver, until: Time) -> Result<()> {
    let mut state = shared.lock()?;
    // Likewise a signal handler's: the wait that it interrupted has the duty of reading the answer.
    let (Driver { session, results, .. }, thread) = (&state.user, ThreadId::current());
    if results.has_one_for(thread) || session.ops().iter().any(|op| op.recipient.thread() == Some(thread)) {
        return Ok(());
    }
    state.await_until(until, &|driver| {
        let is_hopeless =
            has_no_server(driver) && !driver.session.holds().records().any(Grant::is_being_flushed);
        is_hopeless || !driver.session.is_winding_down(Time::now())
    })
}

/// Every server's port is closed.
fn has_no_server(driver: &Driver) -> bool {
    driver.search.failure().is_some_and(|failure| failure.kind() == ErrorKind::Unreachable)
}
