//! A call as a future, for any executor.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::calls::Ticket;
use super::reply::Reply;
use super::results::SharedResults;
use crate::rpc::Decode;
use crate::{Error, Result};

/// The result of [`Client::call_async`](super::Client::call_async). Dropping it cancels the call,
/// which may have run, once.
#[must_use = "dropping the future cancels the call"]
pub struct ReplyFuture<'a, R> {
    shared: &'a SharedResults,
    /// The call and its slot, or why it could not start. Absent once the future has ended.
    call: Option<Result<(Ticket, usize), Error>>,
    result: PhantomData<fn() -> R>,
}

impl<'a, R> ReplyFuture<'a, R> {
    pub(super) fn new(shared: &'a SharedResults, call: Result<(Ticket, usize)>) -> Self {
        Self { shared, call: Some(call), result: PhantomData }
    }
}

impl<R: Decode> Future for ReplyFuture<'_, R> {
    type Output = Result<Reply<R>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (ticket, slot) = self.call.take().expect("a future is not polled after its end")?;
        // A waker is the program's code, so it is cloned and dropped outside the client's mutex.
        let mut waker = Some(context.waker().clone());
        let outcome = match self.shared.touch(|results| Some(results.poll_future(slot, &mut waker))) {
            Some(outcome) => outcome,
            None => self.shared.lock()?.user.poll_future(slot, &mut waker),
        };
        let Some(outcome) = outcome else {
            self.call = Some(Ok((ticket, slot)));
            return Poll::Pending;
        };
        Poll::Ready(outcome?.decode())
    }
}

impl<R> Drop for ReplyFuture<'_, R> {
    fn drop(&mut self) {
        if let Some(Ok((ticket, slot))) = self.call {
            let _slot = self.shared.lock().map(|state| state.abandon_future(ticket, slot));
        }
    }
}
