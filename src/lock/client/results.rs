//! Results that have yet to be taken: by the thread that waits for one, or from the program's queue.

use std::collections::VecDeque;
use std::sync::Arc;

use super::session::{Done, Recipient, RequestId};
use crate::Result;
use crate::sys::{Event, ThreadId};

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
    /// Set while the queue is not empty, once the program has asked for it.
    ready: Option<Arc<Event>>,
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
        if self.queue.len() == 1 {
            self.wake_event_loop();
        }
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// That of this request, or else the oldest.
    pub fn take_queued(&mut self, request: Option<RequestId>) -> Option<Finished> {
        let index = self.queue.iter().position(|finished| request.is_none_or(|it| it == finished.request))?;
        let finished = self.queue.remove(index);
        if let Some(ready) = &self.ready
            && self.queue.is_empty()
        {
            ready.clear();
        }
        finished
    }

    pub fn set_ready_event(&mut self, ready: Arc<Event>) {
        if !self.queue.is_empty() {
            ready.set();
        }
        self.ready = Some(ready);
    }

    pub fn wake_event_loop(&self) {
        if let Some(ready) = &self.ready {
            ready.set();
        }
    }
}
