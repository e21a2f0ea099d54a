//! Results that have yet to be taken: by the thread that waits for one, or from the program's queue.

use std::collections::VecDeque;

use super::session::{Done, Recipient, RequestId};
use crate::Result;
use crate::rpc::client::ready::ReadyFlag;
use crate::sys::ThreadId;

/// How an acquire begun with [`Client::start`](crate::lock::Client::start) ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// What `start` returned.
    pub request: RequestId,
    /// With a token, the locks are held until [`Client::release`](crate::lock::Client::release).
    pub result: Result<u64>,
}

#[derive(Default)]
pub struct ResultQueue {
    /// For threads that have been woken, and have yet to run.
    awaited: Vec<(RequestId, ThreadId, Result<Done>)>,
    queue: VecDeque<Finished>,
    /// Set while the queue is not empty.
    ready: ReadyFlag,
}

impl ResultQueue {
    #[inline(always)]
    pub fn deliver(&mut self, request: RequestId, to: Recipient, result: Result<Done>) {
        match to {
            Recipient::Thread(waiting) => self.awaited.push((request, waiting.thread, result)),
            Recipient::Queue => self.queue(request, result),
            Recipient::Listener(listener) => listener(result.map(Done::token)),
            Recipient::Nobody => {}
        }
    }

    #[inline]
    pub fn take_awaited(&mut self, id: RequestId) -> Option<Result<Done>> {
        let index = self.awaited.iter().position(|&(other, ..)| other == id)?;
        Some(self.awaited.swap_remove(index).2)
    }

    pub fn has_one_for(&self, thread: ThreadId) -> bool {
        self.awaited.iter().any(|&(_, other, _)| other == thread)
    }

    #[inline(never)]
    fn queue(&mut self, request: RequestId, result: Result<Done>) {
        self.queue.push_back(Finished { request, result: result.map(|done| done.token().0) });
        self.ready.set(true);
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// That of this request, or else the oldest.
    pub fn take_queued(&mut self, request: Option<RequestId>) -> Option<Finished> {
        let index = self.queue.iter().position(|finished| request.is_none_or(|it| it == finished.request))?;
        let finished = self.queue.remove(index);
        self.ready.set(!self.queue.is_empty());
        finished
    }

    pub fn ready(&mut self) -> &mut ReadyFlag {
        &mut self.ready
    }
}
