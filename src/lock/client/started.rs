//! Requests that return at once, for an event loop or as futures.
//!
//! They need no runtime: the lease thread reads for them, and one more thread calls the futures' wakers, which are
//! the program's code.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::handle::Client;
use super::request::Request;
use super::results::Finished;
use super::session::{Asker, ClientSession, Recipient, Releasing, RequestId, Watch};
use crate::Result;
use crate::lock::protocol::leader::Leader;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::Terms;
use crate::sys::{Time, locked};

/// For an event loop: requests that return at once.
impl Client {
    /// Begins an acquire and returns at once. Its result comes from [`next`](Self::next).
    pub fn start(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<RequestId> {
        self.begin(|session, now| session.acquire(now, locks, None, timeout, Recipient::Queue))
    }

    /// Begins a [`request`](Self::request), in the way of [`start`](Self::start).
    pub fn start_request(&self, request: &Request) -> Result<RequestId> {
        let (locks, terms, timeout) = request.parts()?;
        self.begin(|session, now| session.acquire(now, locks, terms, timeout, Recipient::Queue))
    }

    /// Begins an [`upgrade`](Self::upgrade), in the way of [`start`](Self::start).
    pub fn start_upgrade(&self, name: &Name, token: u64, timeout: Duration) -> Result<RequestId> {
        self.begin(|session, now| session.upgrade(now, (name, Token(token)), timeout, Recipient::Queue))
    }

    /// Begins a [`next_leader`](Self::next_leader), in the way of [`start`](Self::start). Its result is the
    /// leader's token, or 0 for none, and [`Watch::leader`] has the rest.
    pub fn start_watch(&self, watch: &mut Watch, timeout: Duration) -> Result<RequestId> {
        self.begin(|session, now| session.observe(now, watch, timeout, Recipient::Queue))
    }

    /// Begins a [`release`](Self::release), whose result comes from [`next`](Self::next) with the token 0.
    /// `None` means that there is nothing to wait for. A return callback runs on a library thread.
    pub fn start_release(&self, names: &[Name], token: u64) -> Result<Option<RequestId>> {
        self.begin_release(names, Token(token), Recipient::Queue)
    }

    /// The oldest result of [`start`](Self::start) that is not yet collected. It never blocks.
    pub fn next(&self) -> Result<Option<Finished>> {
        Ok(self.state()?.user.results.take_queued(None))
    }

    /// Cancels one request, in the way of [`cancel`](Self::cancel).
    pub fn cancel_request(&self, request: RequestId) -> Result<()> {
        self.state()?.drive(|session, now| session.cancel(now, request))
    }

    /// Cancels a request whose result has not been collected, and sees to it that [`next`](Self::next)
    /// never returns one. For an acquire give its `names`: a grant that comes all the same is then
    /// [declined](Self::decline). A release carries on. It never blocks.
    pub fn abandon(&self, request: RequestId, names: &[Name]) {
        // A client that has failed, or is the parent's, holds nothing for this process.
        let Ok(mut state) = self.state() else { return };
        state.drive(|session, now| session.disown(now, request));
        if let Some(Finished { result: Ok(token), .. }) = state.user.results.take_queued(Some(request)) {
            // It fails if there are no names, or the locks are gone already.
            let _ = state.drive(|session, now| session.decline(now, names, Token(token)));
        }
    }

    /// [`release`](Self::release), as a future. Once polled, it completes even if it is dropped.
    pub async fn release_async(&self, names: &[Name], token: u64) -> Result<()> {
        self.outcome(&[], |to| self.begin_release(names, Token(token), to)).await.map(drop)
    }

    /// [`next_leader`](Self::next_leader), as a future. Dropping it loses no change.
    pub async fn next_leader_async(&self, watch: &mut Watch, timeout: Duration) -> Result<Option<Leader>> {
        let begin = |to| self.begin(|session, now| session.observe(now, watch, timeout, to)).map(Some);
        self.outcome(&[], begin).await?;
        Ok(watch.leader())
    }

    pub(super) async fn acquire_async(
        &self,
        locks: &[(Name, Mode)],
        terms: Option<Box<Terms>>,
        timeout: Duration,
    ) -> Result<Token> {
        if let ([(name, mode)], None) = (locks, &terms)
            && let Some(token) = self.take_for_task(name, *mode)
        {
            return Ok(token);
        }
        let names: Vec<Name> = locks.iter().map(|(name, _)| name.clone()).collect();
        let begin = |to| self.begin(|session, now| session.acquire(now, locks, terms, timeout, to)).map(Some);
        self.outcome(&names, begin).await
    }

    fn begin(&self, ask: impl FnOnce(&mut ClientSession, Time) -> Result<RequestId>) -> Result<RequestId> {
        let mut state = self.state()?;
        state.user.check_room_to_start()?;
        let id = state.drive(ask)?;
        state.read_for(id);
        Ok(id)
    }

    pub(super) fn begin_release(
        &self,
        names: &[Name],
        token: Token,
        to: Recipient,
    ) -> Result<Option<RequestId>> {
        let (mut state, asker) = (self.state()?, Asker::here(Some(token)));
        let Releasing { request, loss, .. } =
            state.drive(|session, now| session.release(now, names, asker, to))?;
        if let Some(id) = request {
            state.read_for(id);
        }
        loss.map_or(Ok(request), Err)
    }

    /// Begins a request and waits for it. `names` are those that it acquires.
    async fn outcome(
        &self,
        names: &[Name],
        begin: impl FnOnce(Recipient) -> Result<Option<RequestId>>,
    ) -> Result<Token> {
        let (handoff, thread) =
            (Arc::<Mutex<Handoff>>::default(), self.state()?.user.callbacks.waking_thread()?);
        let filled = handoff.clone();
        let listener = Box::new(move |result| {
            locked(&filled).result = Some(result);
            thread.run_reserved(move || {
                let waker = locked(&filled).waker.take();
                if let Some(waker) = waker {
                    waker.wake();
                }
            });
        });
        let Some(request) = begin(Recipient::Listener(listener))? else { return Ok(Token::NONE) };
        let mut wait = PendingRequest { client: self, request: Some(request), names, handoff };
        poll_fn(|context| wait.poll(context.waker().clone())).await
    }
}

/// It is filled under the client's mutex, so no waker is cloned, called or dropped under its own.
#[derive(Default)]
struct Handoff {
    result: Option<Result<Token>>,
    waker: Option<Waker>,
}

struct PendingRequest<'a> {
    client: &'a Client,
    /// Until its result has been taken.
    request: Option<RequestId>,
    names: &'a [Name],
    handoff: Arc<Mutex<Handoff>>,
}

impl PendingRequest<'_> {
    fn poll(&mut self, waker: Waker) -> Poll<Result<Token>> {
        self.client.origin().check()?;
        let _replaced = locked(&self.handoff).waker.replace(waker);
        let Some(result) = locked(&self.handoff).result.take() else { return Poll::Pending };
        self.request = None;
        Poll::Ready(result)
    }
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        let Some(request) = self.request.filter(|_| self.client.origin().is_here()) else { return };
        // From here on the handoff is not filled, so a grant is either the client's to decline or ours.
        self.client.abandon(request, self.names);
        let Handoff { result, waker: _waker } = std::mem::take(&mut *locked(&self.handoff));
        if let Some(Ok(token)) = result {
            let _ = self.client.decline(self.names, token.0);
        }
    }
}
