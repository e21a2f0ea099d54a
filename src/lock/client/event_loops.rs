//! What an event loop needs besides [`Client::start`]: a release that does not block, and a way to
//! walk away from a request. The futures and the Python package are built on these.

use std::time::Duration;

use super::callbacks::Kind;
use super::completions::{Listener, RequestId};
use super::driver::{Driver, LEASE_THREAD};
use super::handle::Client;
use super::session::{OpId, Release, errors};
use crate::Result;
use crate::lock::protocol::name::{Grants, Name, Token};
use crate::sys::{ThreadId, Time};

impl Client {
    /// Begins a [`release`](Self::release), whose result comes from [`next`](Self::next) with the token 0.
    /// `None` means that there is nothing to wait for. A return callback runs on a library thread.
    pub fn start_release(&self, names: &[Name], token: Token) -> Result<Option<RequestId>> {
        self.start_release_for(None, names, token)
    }

    pub(super) fn start_release_for(
        &self,
        listener: Option<Listener>,
        names: &[Name],
        token: Token,
    ) -> Result<Option<RequestId>> {
        let mut state = self.state()?;
        let Release { leaving, lost } =
            state.drive(|session| session.release(Time::now(), names, Some(token), ThreadId::current()))?;
        let mut sent = self.send_back(&mut state.user, leaving);
        if let Some(name) = lost {
            sent = Err(errors::lost(&name));
        }
        if let Ok(Some(id)) = sent {
            // The lease thread reads for it, and may be standing back.
            if !state.user.completions.has_started() {
                state.connection.wake(LEASE_THREAD);
            }
            state.user.completions.start(id, listener);
        }
        state.pump();
        Ok(sent?.map(RequestId))
    }

    fn send_back(&self, driver: &mut Driver, mut leaving: Grants) -> Result<Option<OpId>> {
        driver.closing.remove_taken_over(&mut leaving);
        if driver.callbacks.on_return().is_some() {
            leaving.retain(|(name, token)| !driver.callbacks.run(Kind::Return, name, *token, true));
        }
        let Some((first, _)) = leaving.first().cloned() else { return Ok(None) };
        if self.releases_async() && driver.session.may_release_async() {
            return driver.session.give_back_async(Time::now(), leaving).map(|()| None);
        }
        driver.session.give_back(Time::now(), leaving).map(Some).ok_or_else(|| errors::lost(&first))
    }

    /// Cancels a request whose result has not been collected, and sees to it that [`next`](Self::next)
    /// never returns one. For an acquire give its `names`: a grant that comes all the same is then
    /// [declined](Self::decline). A release carries on. It never blocks.
    pub fn abandon(&self, request: RequestId, names: &[Name]) {
        // A client that has failed, or is the parent's, holds nothing for this process.
        let Ok(mut state) = self.state() else { return };
        let granted = state.user.completions.abandon(request.0, names);
        state.drive(|session| match granted {
            Some(token) if !names.is_empty() => {
                _ = session.decline(Time::now(), names, token, ThreadId::current())
            }
            _ => _ = session.cancel(Time::now(), request.0),
        });
    }

    /// For a language whose signal handlers run only when it is asked. A thread that has waited for the
    /// server for `first` calls the hook, which says when to call it again, or `None` to cancel the call.
    #[doc(hidden)]
    pub fn set_wait_hook(&self, first: Duration, hook: fn() -> Option<Duration>) -> Result<()> {
        self.state()?.user.wait_hook = Some((first, hook));
        Ok(())
    }
}
