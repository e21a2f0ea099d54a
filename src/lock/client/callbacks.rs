//! The program's loss and return callbacks, and the threads that run them.
//!
//! Each kind has a pool of its own, so no flush can hold up the news of a loss. Setting a callback
//! reserves a thread, so it runs even if no other can ever start.

use std::sync::{Arc, Weak};

use crate::limits::{MAX_CALLBACK_THREADS, MAX_WAITING_CALLBACKS};
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::pool::Pool;
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// The client, as a callback's thread needs it.
pub trait Holder: Send + Sync {
    fn holds(&self, name: &Name, token: Token) -> bool;
    fn give_back(&self, name: Name, token: Token);
}

type Function = dyn Fn(&Name, Token) + Send + Sync;

/// Dropping one may run the program's code, so the last reference must not go under the client's mutex.
pub struct Callback {
    function: Box<Function>,
    holder: Weak<dyn Holder>,
}

impl Callback {
    pub fn new(
        function: impl Fn(&Name, Token) + Send + Sync + 'static,
        holder: Weak<dyn Holder>,
    ) -> Arc<Self> {
        Arc::new(Self { function: Box::new(function), holder })
    }

    /// A flush that waited its turn must not start once its lock is lost.
    pub fn flush(&self, name: &Name, token: Token) {
        if self.holder.upgrade().is_some_and(|holder| holder.holds(name, token)) {
            (self.function)(name, token);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Loss,
    Return,
}

/// A callback of one kind, and its threads.
struct Runner {
    callback: Option<Arc<Callback>>,
    threads: Pool,
}

pub struct Callbacks {
    loss: Runner,
    returns: Runner,
    /// Calls the wakers of futures.
    wakes: Pool,
    /// Without it no lock is ever flushed.
    caches: bool,
}

impl Callbacks {
    pub fn new(caches: bool) -> Self {
        let runner = |name| Runner {
            callback: None,
            threads: Pool::new(name, MAX_CALLBACK_THREADS, MAX_WAITING_CALLBACKS),
        };
        let wakes = Pool::new("yfs-wake", 1, MAX_WAITING_CALLBACKS);
        Self { loss: runner("yfs-loss"), returns: runner("yfs-return"), wakes, caches }
    }

    /// Returns the one that it replaces. Nothing changes if no thread can be reserved.
    pub fn set(&mut self, kind: Kind, callback: &Arc<Callback>) -> Result<Option<Arc<Callback>>> {
        let runner = if kind == Kind::Loss { &mut self.loss } else { &mut self.returns };
        if kind == Kind::Loss || self.caches {
            runner.threads.reserve_thread()?;
        }
        Ok(runner.callback.replace(callback.clone()))
    }

    /// Reserves it, so that a future is woken even if no thread can start later.
    pub fn waking_thread(&self) -> Result<Pool> {
        self.wakes.reserve_thread()?;
        Ok(self.wakes.clone())
    }

    /// For a releasing thread to run.
    pub fn on_return(&self) -> Option<Arc<Callback>> {
        if self.caches { self.returns.callback.clone() } else { None }
    }

    /// No callback is ever dropped, so their queues are bounded by refusing new grants.
    pub fn check_room(&self) -> Result<()> {
        if [&self.loss, &self.returns].iter().any(|it| it.callback.is_some() && it.threads.is_full()) {
            return Err(ErrorKind::Limit.because(format!(
                "{MAX_WAITING_CALLBACKS} callbacks of this client have yet to run, the limit"
            )));
        }
        Ok(())
    }

    /// Queues the callback for a grant, which may then be given back. False if there is none to run.
    pub fn run(&self, kind: Kind, name: &Name, token: Token, then_give_back: bool) -> bool {
        let runner = self.runner(kind);
        let Some(callback) = runner.callback.clone() else { return false };
        let name = name.clone();
        runner.threads.run_reserved(move || {
            let job = Job { callback, name, token, then_give_back };
            match kind {
                Kind::Loss => (job.callback.function)(&job.name, token),
                Kind::Return => job.callback.flush(&job.name, token),
            }
        })
    }

    /// Starts the threads that could not start earlier, and returns when to try again.
    pub fn catch_up(&self, now: Time) -> Time {
        self.loss.threads.catch_up(now).min(self.returns.threads.catch_up(now))
    }

    pub fn is_short_of_threads(&self) -> bool {
        self.loss.threads.is_short_of_threads() || self.returns.threads.is_short_of_threads()
    }

    /// To stop and wait for, without the client's mutex.
    pub fn threads(&self, kind: Kind) -> Pool {
        self.runner(kind).threads.clone()
    }

    pub fn all_threads(&self) -> [Pool; 3] {
        [self.threads(Kind::Loss), self.threads(Kind::Return), self.wakes.clone()]
    }

    /// To drop, without the client's mutex.
    pub fn take_all(&mut self) -> [Option<Arc<Callback>>; 2] {
        [self.loss.callback.take(), self.returns.callback.take()]
    }

    fn runner(&self, kind: Kind) -> &Runner {
        if kind == Kind::Loss { &self.loss } else { &self.returns }
    }
}

struct Job {
    callback: Arc<Callback>,
    name: Name,
    token: Token,
    then_give_back: bool,
}

impl Drop for Job {
    /// Also after a panic in the callback, which would otherwise strand the lock.
    fn drop(&mut self) {
        if self.then_give_back
            && let Some(holder) = self.callback.holder.upgrade()
        {
            holder.give_back(self.name.clone(), self.token);
        }
    }
}
