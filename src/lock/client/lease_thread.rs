//! The thread that keeps a session's time: it renews, sees a lease run out, and reads when no
//! caller does. It waits for nothing but the connection and the clock.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

use super::driver::{Driver, LEASE_THREAD, SEARCH_THREAD, Shared};
use crate::sys::{self, Time};
use crate::{Error, Result};

pub struct LeaseThread(JoinHandle<()>);

impl LeaseThread {
    pub fn start(shared: Arc<Shared>, caches: bool) -> Result<Self> {
        let thread = sys::spawn("yfs-lease", move || {
            // An error is a panic on another of the client's threads.
            if !matches!(catch_unwind(AssertUnwindSafe(|| run(&shared, caches))), Ok(Ok(()))) {
                shared.salvage(Driver::fail_closed);
            }
        });
        thread.map(Self).map_err(|cause| Error::system("start a thread", cause))
    }

    /// For a client that has stopped or failed.
    pub fn join(self) {
        let _ = self.0.join();
    }
}

fn run(shared: &Shared, caches: bool) -> Result<()> {
    let mut state = shared.lock()?;
    while !state.user.closing.is_stopped() {
        crate::fault::Site::LeaseThread.pass();
        let now = Time::now();
        state.drive(|session| session.tick(now));
        let mut trouble = None;
        if state.user.search.is_wanted(now, &state.user.session) {
            state.connection.wake(SEARCH_THREAD);
            let channel = &state.connection.channel;
            trouble = Some(match state.user.search.failure() {
                Some(failure) => failure.to_string(),
                None => format!("{}: {}", channel.endpoint(), channel.cause_of_silence()),
            });
        }
        state.user.session.set_trouble(trouble);
        let (role, until) = state.user.next_wait(now, caches);
        state.wait(LEASE_THREAD, role, until)?;
    }
    Ok(())
}
