//! The end of a client: flushes first, then the locks go, then the threads.

use std::sync::PoisonError;
use std::time::Duration;

use super::Client;
use super::driver::LEASE_THREAD;
use crate::Result;
use crate::rpc::client::shared_connection::State;
use crate::sys::{ThreadId, Time};

/// How long closing waits for the server to confirm; past it, the lease frees the locks.
pub const CLOSE_TIME: Duration = Duration::from_secs(2);
/// Outlasts a takeover, since a successor that is not told grants nothing for a whole lease.
const CLOSE_TIME_WITH_STANDBYS: Duration = Duration::from_secs(5);

impl Client {
    /// Frees every lock, fails every wait, and waits for running callbacks. Dropping the client
    /// does the same. A callback may call it.
    pub fn close(&self) {
        if !self.origin().is_here() {
            return;
        }
        let lease_thread = self.lease_thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(lease_thread) = lease_thread {
            // An error means that the client has failed, and then its lease thread has ended too.
            let _ = self.empty_cache().and_then(|()| self.shut_down());
            let _ = lease_thread.join();
        }
    }

    /// Flushes end before their locks go. They may still acquire meanwhile, but not wait long.
    fn empty_cache(&self) -> Result<()> {
        if !self.shared.settings.profile.cache {
            return Ok(());
        }
        let (mut state, now) = (self.state()?, Time::now());
        let waiting: Vec<_> = state.user.awaited.keys().copied().collect();
        let in_use = state.drive(|session| {
            waiting.into_iter().for_each(|id| _ = session.cancel(now, id));
            session.stop_caching(now);
            session.grants_in_use()
        });
        state.user.closing = Some(in_use.iter().cloned().collect());
        let flushes = self.flush(state, &in_use)?.user.flushes.clone();
        flushes.stop(Duration::MAX);
        Ok(())
    }

    fn shut_down(&self) -> Result<()> {
        let (mut state, closer) = (self.state()?, ThreadId::current());
        state.await_until(Time::NEVER, |driver| driver.flushing.iter().all(|&thread| thread == closer))?;
        let now = Time::now();
        state.drive(|session| session.close(now));
        let patience =
            if self.shared.settings.endpoints.len() > 1 { CLOSE_TIME_WITH_STANDBYS } else { CLOSE_TIME };
        state.await_until(now + patience, |driver| driver.session.is_quiet())?;

        let State { connection, user: driver } = &mut *state;
        driver.stopped = true;
        driver.awaited.keys().chain([&LEASE_THREAD]).for_each(|&key| connection.wake(key));
        let (losses, _callbacks) = (driver.losses.clone(), (driver.on_loss.take(), driver.on_return.take()));
        drop(state);
        losses.stop(Duration::MAX);
        Ok(())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.origin().is_here() {
            return self.close();
        }
        // The sockets, and the thread, are the parent's.
        std::mem::forget((self.shared.clone(), self.lease_thread.get_mut().map(Option::take)));
    }
}
