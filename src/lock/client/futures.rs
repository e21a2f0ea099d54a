//! Acquire, release and watch as futures. They need no runtime: the lease thread reads for them, and
//! one more thread calls their wakers, which are the program's code.

use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::engine::Engine;
use super::session::{Recipient, RequestId, Watch};
use crate::Result;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::Terms;
use crate::sys::locked;

pub async fn acquire(
    engine: &Engine,
    locks: &[(Name, Mode)],
    terms: Option<Box<Terms>>,
    timeout: Duration,
) -> Result<Token> {
    if let ([(name, mode)], None) = (locks, &terms)
        && let Some(token) = engine.take_for_task(name, *mode)
    {
        return Ok(token);
    }
    let names: Vec<Name> = locks.iter().map(|(name, _)| name.clone()).collect();
    outcome(engine, &names, |to| engine.start_acquire(locks, terms, timeout, to).map(Some)).await
}

pub async fn release(engine: &Engine, names: &[Name], token: Token) -> Result<()> {
    outcome(engine, &[], |to| engine.start_release(names, token, to)).await.map(drop)
}

pub async fn observe(engine: &Engine, watch: &mut Watch, timeout: Duration) -> Result<()> {
    let start = |to| engine.start(|session, now| session.observe(now, watch, timeout, to)).map(Some);
    outcome(engine, &[], start).await.map(drop)
}

/// Starts a request and waits for it. `names` are those that it acquires.
async fn outcome(
    engine: &Engine,
    names: &[Name],
    start: impl FnOnce(Recipient) -> Result<Option<RequestId>>,
) -> Result<Token> {
    let (handoff, thread) = (Arc::new(Handoff::default()), engine.state()?.user.callbacks.waking_thread()?);
    let filled = handoff.clone();
    let listener = Box::new(move |result| {
        filled.state().result = Some(result);
        thread.run_reserved(move || filled.wake());
    });
    let Some(request) = start(Recipient::Listener(listener))? else { return Ok(Token::NONE) };
    let mut wait = PendingRequest { engine, request: Some(request), names, handoff };
    poll_fn(|context| wait.poll(context.waker())).await
}

/// It is filled under the client's mutex, so no waker is cloned, called or dropped under its own.
#[derive(Default)]
struct Handoff(Mutex<HandoffState>);

#[derive(Default)]
struct HandoffState {
    result: Option<Result<Token>>,
    waker: Option<Waker>,
}

impl Handoff {
    fn state(&self) -> MutexGuard<'_, HandoffState> {
        locked(&self.0)
    }

    fn wake(&self) {
        let waker = self.state().waker.take();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

struct PendingRequest<'a> {
    engine: &'a Engine,
    /// Until its result has been taken.
    request: Option<RequestId>,
    names: &'a [Name],
    handoff: Arc<Handoff>,
}

impl PendingRequest<'_> {
    fn poll(&mut self, waker: &Waker) -> Poll<Result<Token>> {
        self.engine.origin().check()?;
        let waker = waker.clone();
        let _replaced = self.handoff.state().waker.replace(waker);
        let Some(result) = self.handoff.state().result.take() else { return Poll::Pending };
        self.request = None;
        Poll::Ready(result)
    }
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        let Some(request) = self.request.filter(|_| self.engine.origin().is_here()) else { return };
        // From here on the handoff is not filled, so a grant is either the client's to decline or ours.
        self.engine.abandon(request, self.names);
        let HandoffState { result, waker: _waker } = std::mem::take(&mut *self.handoff.state());
        if let Some(Ok(token)) = result
            && !self.names.is_empty()
        {
            let _ = self.engine.decline(self.names, token);
        }
    }
}
