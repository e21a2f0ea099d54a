//! Acquire, release and watch as futures. They need no runtime: the lease thread reads for them, and
//! one more thread calls their wakers, which are the program's code.

use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use super::guard::as_loss;
use super::handle::Client;
use super::session::{Recipient, RequestId};
use crate::Result;
use crate::lock::protocol::name::{Name, Token};

/// Starts a request and waits for it. `names` are those that it acquires.
pub async fn outcome(
    client: &Client,
    names: &[Name],
    start: impl FnOnce(Recipient) -> Result<Option<RequestId>>,
) -> Result<u64> {
    let (handoff, thread) = (Arc::new(Handoff::default()), client.state()?.user.callbacks.waking_thread()?);
    let filled = handoff.clone();
    let listener = Box::new(move |result: Result<Token>| {
        filled.state().result = Some(result.map(|token| token.0));
        thread.run_reserved(move || filled.wake());
    });
    let Some(request) = start(Recipient::Listener(listener))? else { return Ok(0) };
    let mut wait = Wait { client, request: Some(request), names, handoff };
    poll_fn(|context| wait.poll(context.waker())).await
}

/// It is filled under the client's mutex, so no waker is cloned, called or dropped under its own.
#[derive(Default)]
struct Handoff(Mutex<HandoffState>);

#[derive(Default)]
struct HandoffState {
    result: Option<Result<u64>>,
    waker: Option<Waker>,
}

impl Handoff {
    fn state(&self) -> MutexGuard<'_, HandoffState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake(&self) {
        let waker = self.state().waker.take();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

struct Wait<'a> {
    client: &'a Client,
    /// Until its result has been taken.
    request: Option<RequestId>,
    names: &'a [Name],
    handoff: Arc<Handoff>,
}

impl Wait<'_> {
    fn poll(&mut self, waker: &Waker) -> Poll<Result<u64>> {
        self.client.origin().check()?;
        let waker = waker.clone();
        let _replaced = self.handoff.state().waker.replace(waker);
        let Some(result) = self.handoff.state().result.take() else { return Poll::Pending };
        self.request = None;
        Poll::Ready(result)
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let Some(request) = self.request.filter(|_| self.client.origin().is_here()) else { return };
        // From here on the handoff is not filled, so a grant is either the client's to decline or ours.
        self.client.abandon(request, self.names);
        let HandoffState { result, waker: _waker } = std::mem::take(&mut *self.handoff.state());
        if let Some(Ok(token)) = result
            && !self.names.is_empty()
        {
            let _ = self.client.decline(self.names, token);
        }
    }
}

/// A [`Guard`](super::Guard) for async code: dropping it releases the locks without blocking.
#[must_use = "dropping the guard releases the lock"]
pub struct AsyncGuard<'a> {
    client: &'a Client,
    names: Vec<Name>,
    token: u64,
}

impl<'a> AsyncGuard<'a> {
    pub(super) fn new(client: &'a Client, names: Vec<Name>, token: u64) -> Self {
        Self { client, names, token }
    }

    /// The grant's fencing token.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Whether the locks are still held. It sends no message.
    pub fn check(&self) -> Result<()> {
        for name in &self.names {
            self.client.check(name, self.token).map_err(as_loss)?;
        }
        Ok(())
    }

    /// Releases the locks, and waits for the server to confirm. [`ErrorKind::Lost`](crate::ErrorKind::Lost)
    /// means that they were lost first. They are released even if this is dropped, polled or not.
    pub async fn release(mut self) -> Result<()> {
        let names = std::mem::take(&mut self.names);
        self.client.release_async(&names, self.token).await.map_err(as_loss)
    }

    /// Leaves the locks held, for [`Client::release_async`].
    pub fn keep(mut self) -> u64 {
        self.names.clear();
        self.token
    }
}

impl Drop for AsyncGuard<'_> {
    fn drop(&mut self) {
        if !self.names.is_empty() {
            let _ = self.client.start_release_for(Recipient::Nobody, &self.names, self.token);
        }
    }
}

impl std::fmt::Debug for AsyncGuard<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AsyncGuard").field("names", &self.names).field("token", &self.token).finish()
    }
}
