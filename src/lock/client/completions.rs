//! Where each request's result goes: to the thread that waits for it, or into a queue to collect.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use super::session::{Done, OpId};
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::protocol::leader::Sighting;
use crate::lock::protocol::name::{Name, Token};
use crate::sys::{Event, ThreadId};
use crate::{Error, ErrorKind, Map, Result};

/// Names an acquire begun with [`Client::start`](crate::lock::Client::start).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u64);

/// How an acquire begun with [`Client::start`](crate::lock::Client::start) ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// What `start` returned.
    pub request: RequestId,
    /// With a token, the locks are held until [`Client::release`](crate::lock::Client::release).
    pub result: Result<Token>,
}

/// Where the news for a watch is left: a leader, or that there is none.
pub type Inbox = Arc<Mutex<Option<Option<Sighting>>>>;

/// Takes a result under the client's mutex, so it must not block or run the program's code.
pub type Listener = Box<dyn FnOnce(Result<Token>) + Send>;

/// Where a started request's result goes, if not into the queue.
enum Route {
    Listener(Listener),
    /// With the names of a grant that nobody wants.
    Abandoned(Vec<Name>),
}

#[derive(Default)]
pub struct Completions {
    /// Requests that a thread waits for, and their results.
    awaited: Map<OpId, (ThreadId, Option<Result<Done>>)>,
    /// Non-blocking acquires: those under way, and those whose result is not yet collected.
    started: BTreeSet<OpId>,
    inboxes: Map<OpId, Inbox>,
    routes: Map<OpId, Route>,
    finished: VecDeque<Finished>,
    /// Set while `finished` is not empty, once the program has asked for it.
    ready: Option<Arc<Event>>,
}

impl Completions {
    /// The calling thread will wait for this request.
    pub fn begin_wait(&mut self, id: OpId) {
        let earlier = self.awaited.insert(id, (ThreadId::current(), None));
        assert!(earlier.is_none(), "two threads wait for one request");
    }

    /// Ends the wait, if there is a result.
    pub fn take_result(&mut self, id: OpId) -> Option<Result<Done>> {
        let result = self.awaited.get_mut(&id)?.1.take()?;
        self.awaited.remove(&id);
        Some(result)
    }

    /// The calling thread gives up. False if it has a result to take instead.
    pub fn give_up_wait(&mut self, id: OpId) -> bool {
        self.awaited.get(&id).is_some_and(|(_, result)| result.is_none())
            && self.awaited.remove(&id).is_some()
    }

    pub fn awaited(&self) -> Vec<OpId> {
        self.awaited.keys().copied().collect()
    }

    pub fn is_waiting(&self, thread: ThreadId) -> bool {
        self.awaited.values().any(|(waiter, _)| *waiter == thread)
    }

    pub fn check_room_to_start(&self) -> Result<()> {
        if self.started.len() + self.finished.len() >= MAX_WAITERS_PER_CLIENT {
            return Err(ErrorKind::Limit.because(format!(
                "{MAX_WAITERS_PER_CLIENT} requests are waiting or uncollected, the limit"
            )));
        }
        Ok(())
    }

    pub fn start(&mut self, id: OpId, listener: Option<Listener>) {
        self.started.insert(id);
        if let Some(listener) = listener {
            self.routes.insert(id, Route::Listener(listener));
        }
    }

    /// Nobody will have the result. Returns its token, if that was in the queue already.
    pub fn abandon(&mut self, id: OpId, names: &[Name]) -> Option<Token> {
        if self.started.contains(&id) {
            self.inboxes.remove(&id);
            self.routes.insert(id, Route::Abandoned(names.into()));
            return None;
        }
        let index = self.finished.iter().position(|finished| finished.request.0 == id)?;
        self.take_finished(index)?.result.ok()
    }

    /// Ends a request that was abandoned, and returns the names that it acquires.
    pub fn end_abandoned(&mut self, id: OpId) -> Option<Vec<Name>> {
        let Some(Route::Abandoned(names)) = self.routes.get_mut(&id) else { return None };
        let names = std::mem::take(names);
        self.routes.remove(&id);
        self.started.remove(&id);
        Some(names)
    }

    /// For a client that has failed.
    pub fn fail_listeners(&mut self, error: &Error) {
        for (_, route) in self.routes.drain() {
            if let Route::Listener(listener) = route {
                listener(Err(error.clone()));
            }
        }
    }

    pub fn deliver_to(&mut self, id: OpId, inbox: Inbox) {
        self.inboxes.insert(id, inbox);
    }

    pub fn has_started(&self) -> bool {
        !self.started.is_empty()
    }

    /// True if a thread waits for it, and must be woken. A result that nobody wants is dropped.
    pub fn complete(&mut self, id: OpId, result: Result<Done>) -> bool {
        if let Some((_, slot)) = self.awaited.get_mut(&id) {
            assert!(slot.is_none(), "a request has one result");
            *slot = Some(result);
            return true;
        }
        if self.started.remove(&id) {
            if let (Some(inbox), Ok(Done::Leader(leader))) = (self.inboxes.remove(&id), &result) {
                *inbox.lock().unwrap_or_else(PoisonError::into_inner) = Some(leader.clone());
            }
            let result = result.map(Done::token);
            if let Some(Route::Listener(listener)) = self.routes.remove(&id) {
                listener(result);
            } else {
                self.finished.push_back(Finished { request: RequestId(id), result });
                self.wake_event_loop();
            }
        }
        false
    }

    pub fn next_finished(&mut self) -> Option<Finished> {
        self.take_finished(0)
    }

    fn take_finished(&mut self, index: usize) -> Option<Finished> {
        let finished = self.finished.remove(index);
        if let Some(ready) = &self.ready
            && self.finished.is_empty()
        {
            ready.clear();
        }
        finished
    }

    pub fn set_ready_event(&mut self, ready: Arc<Event>) {
        if !self.finished.is_empty() {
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
