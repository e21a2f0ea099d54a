//! A client's two threads.
//!
//! The *lease thread* keeps the session's time: it renews, sees a lease run out, and reads when no caller does.
//! It waits for nothing but the connection and the clock. The *search thread* looks for another server while the
//! bound one is not heard from, which can block. Both start with the client, since there may be no thread to
//! be had when a server restarts.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use super::driver::{Driver, LEASE_THREAD, SEARCH_THREAD, SharedDriver};
use super::probe::probe;
use super::search::{ProbeResult, ProbeStep, ProbeVerdict};
use super::session::{CallTag, EndCause, Recipient};
use super::settings::ClientSettings;
use crate::rpc::client::channel::Channel;
use crate::rpc::client::shared_connection::{Guarded, Locked, WaitRole};
use crate::sys::{self, Time, log_later};
use crate::{Error, ErrorKind, Result};

pub struct ClientThreads {
    lease: JoinHandle<()>,
    search: JoinHandle<Result<()>>,
}

impl ClientThreads {
    pub fn start(shared: &Arc<SharedDriver>, mut settings: ClientSettings) -> Result<Self> {
        let no_thread = |cause| Error::system("start a thread", cause);
        let (for_lease, for_search) = (shared.clone(), shared.clone());
        let lease = sys::spawn("yfs-lease", move || {
            // An error is a panic on another of the client's threads.
            if !matches!(catch_unwind(AssertUnwindSafe(|| keep_time(&for_lease))), Ok(Ok(()))) {
                for_lease.salvage(Driver::fail_closed);
            }
        });
        let lease = lease.map_err(no_thread)?;
        match sys::spawn("yfs-search", move || search(&for_search, &mut settings)) {
            Ok(search) => Ok(Self { lease, search }),
            Err(cause) => {
                shared.lock()?.close(Duration::ZERO)?;
                let _ = lease.join();
                Err(no_thread(cause))
            }
        }
    }

    /// For a client that has stopped or failed: waits for these, and for its callbacks.
    /// A probe can take long, so it is left to end by itself.
    pub fn join(self, shared: &SharedDriver) {
        let _ = self.lease.join();
        if !shared.salvage(|driver| driver.search.is_probing()) {
            let _ = self.search.join();
        }
        let (_functions, pools) = shared.salvage(|driver| driver.callbacks.take_all());
        for pool in pools {
            pool.stop(Duration::MAX);
        }
    }
}

fn keep_time(shared: &SharedDriver) -> Result<()> {
    let mut state = shared.lock()?;
    while !state.user.is_stopped() {
        crate::fault::Site::LeaseThread.pass();
        state.drive(|session, now| session.tick(now));
        let Guarded { connection, user } = &mut *state;
        let (now, mut trouble) = (connection.channel.now(), None);
        if user.search.is_wanted(now, &user.session) {
            connection.wake(SEARCH_THREAD);
            trouble = Some(user.cause_of_silence(connection));
        }
        let Driver { session, callbacks, schedule, .. } = user;
        session.set_trouble(trouble);
        // Recalls and started requests have no caller to read for them.
        let was_started = |to: &Recipient| matches!(to, Recipient::Queue | Recipient::Listener(_));
        let must_read = session.lease().caches() || session.ops().iter().any(|op| was_started(&op.recipient));
        let (role, until) =
            schedule.next_wait(now, session.next_deadline().min(callbacks.catch_up(now)), must_read);
        state.wait(LEASE_THREAD, role, until)?;
    }
    Ok(())
}

fn search(shared: &SharedDriver, settings: &mut ClientSettings) -> Result<()> {
    let mut state = shared.lock()?;
    let mut is_short = false;
    while !state.user.is_stopped() {
        let Driver { search, session, .. } = &mut state.user;
        match search.poll(Time::now(), session) {
            ProbeStep::Wait(until) => state.wait(SEARCH_THREAD, WaitRole::Bystander, until)?,
            ProbeStep::Probe { server, timeout } => {
                // With no descriptor to spare, the probe can have that of a connection that is of no more use.
                if is_short && session.server().binding().is_none() {
                    state.connection.channel.set_reachable(false);
                }
                drop(state);
                let mut channel = None;
                let found =
                    catch_unwind(AssertUnwindSafe(|| probe(settings, &server, timeout, &mut channel)))
                        .unwrap_or_else(|_| Err(ErrorKind::Internal.into()));
                is_short = found.as_ref().is_err_and(|error| error.kind() == ErrorKind::System);
                state = shared.lock()?;
                if !state.user.is_stopped() {
                    follow_up(&mut state, found, channel);
                }
            }
        }
    }
    Ok(())
}

fn follow_up(state: &mut Locked<'_, Driver>, found: Result<ProbeResult>, channel: Option<Channel<CallTag>>) {
    // The folder of `local:DIR` is gone.
    if let Err(error) = &found
        && error.kind() == ErrorKind::Lost
    {
        state.user.session.end(Time::now(), EndCause::FolderGone(Some(error.clone())));
        state.connection.channel.fail_all(error);
    }
    let Guarded { connection, user: Driver { search, session, .. } } = &mut **state;
    match (search.probed(Time::now(), session, found), channel) {
        (ProbeVerdict::Connect, Some(channel)) => {
            log_later!(Info, "now using the lock server at {}", channel.endpoint());
            connection.channel.replace_with(channel);
        }
        (ProbeVerdict::Redial, Some(channel)) => connection.channel.redial_as(channel),
        _ => {}
    }
    state.drive(|_, _| ());
}
