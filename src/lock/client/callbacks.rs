//! The program's loss and return callbacks, and the threads that run them.
//!
//! Each kind has a pool of its own, so no flush can hold up the news of a loss. Setting a callback
//! reserves a thread, so it runs even if no other can ever start.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use foldhash::fast::FixedState;

use super::session::{Callback, DueCallback};
use crate::limits::{MAX_CALLBACK_THREADS, MAX_WAITING_CALLBACKS};
use crate::lock::protocol::name::{Grants, Name, Token};
use crate::rpc::pool::Pool;
use crate::sys::{ThreadId, Time};
use crate::{Error, ErrorKind, Result};

/// The client, as a callback's thread needs it.
pub trait Holder: Send + Sync {
    fn holds(&self, name: &Name, token: Token) -> bool;
    fn give_back(&self, name: Name, token: Token);
}

/// Dropping one may run the program's code, so the last reference must not go under the client's mutex.
pub struct Function {
    run: Box<LockFn>,
    holder: Weak<dyn Holder>,
}

pub type LockFn = dyn Fn(&Name, u64) + Send + Sync;

impl Function {
    pub fn new(run: Box<LockFn>, holder: Weak<dyn Holder>) -> Arc<Self> {
        Arc::new(Self { run, holder })
    }

    /// A flush that waited its turn must not start once its lock is lost.
    pub fn flush(&self, name: &Name, token: Token) {
        if self.holder.upgrade().is_some_and(|holder| holder.holds(name, token)) {
            (self.run)(name, token.0);
        }
    }
}

pub struct Callbacks {
    /// By [`Callback`].
    functions: [Option<Arc<Function>>; 2],
    pools: [Pool; 2],
    /// Calls the wakers of futures.
    wakes: Pool,
    /// The program's threads that are inside the return callback, once for each call.
    flushing: Vec<ThreadId>,
    /// Once a caching client's close has begun: the grants that were in use, which it flushes and frees.
    taken_over: Option<HashSet<(Name, Token), FixedState>>,
}

#[cold]
fn too_many() -> Error {
    ErrorKind::Limit
        .because(format!("{MAX_WAITING_CALLBACKS} callbacks of this client have yet to run, the limit"))
}

impl Callbacks {
    pub fn new() -> Self {
        let pools = ["yfs-loss", "yfs-return"]
            .map(|name| Pool::new(name, MAX_CALLBACK_THREADS, MAX_WAITING_CALLBACKS));
        let wakes = Pool::new("yfs-wake", 1, MAX_WAITING_CALLBACKS);
        Self { functions: [None, None], pools, wakes, flushing: Vec::new(), taken_over: None }
    }

    /// Nothing changes if it `is_used`, and no thread can be reserved for it.
    pub fn swap(
        &mut self,
        kind: Callback,
        function: &mut Option<Arc<Function>>,
        is_used: bool,
    ) -> Result<()> {
        if is_used {
            self.pool(kind).reserve_thread()?;
        }
        std::mem::swap(&mut self.functions[kind as usize], function);
        Ok(())
    }

    fn function(&self, kind: Callback) -> Option<Arc<Function>> {
        self.functions[kind as usize].clone()
    }

    pub fn pool(&self, kind: Callback) -> &Pool {
        &self.pools[kind as usize]
    }

    /// Reserves it, so that a future is woken even if no thread can start later.
    pub fn waking_thread(&self) -> Result<Pool> {
        self.wakes.reserve_thread()?;
        Ok(self.wakes.clone())
    }

    /// No callback is ever dropped, so their queues are bounded by refusing new grants.
    #[inline]
    pub fn check_room(&self) -> Result<()> {
        if self.functions.iter().zip(&self.pools).any(|(function, pool)| function.is_some() && pool.is_full())
        {
            return Err(too_many());
        }
        Ok(())
    }

    /// Queues the callback. False if there is none to run.
    pub fn run(&self, due: &DueCallback) -> bool {
        let (Some(function), due) = (self.function(due.callback), due.clone()) else { return false };
        self.pool(due.callback).run_reserved(move || {
            let CallbackJob { function, due } = &CallbackJob { function, due };
            match due.callback {
                Callback::Loss => (function.run)(&due.name, due.token.0),
                Callback::Return => function.flush(&due.name, due.token),
            }
        })
    }

    /// Starts the threads that could not start earlier, and returns when to try again.
    pub fn catch_up(&self, now: Time) -> Time {
        self.pools.iter().map(|pool| pool.catch_up(now)).fold(Time::NEVER, Time::min)
    }

    pub fn is_short_of_threads(&self) -> bool {
        self.pools.iter().any(Pool::is_short_of_threads)
    }

    /// The return callback, if there is one, for this thread to run and then call `end_flush`.
    pub fn begin_flush(&mut self, thread: ThreadId) -> Option<Arc<Function>> {
        let function = self.function(Callback::Return)?;
        self.flushing.push(thread);
        Some(function)
    }

    pub fn end_flush(&mut self, thread: ThreadId) {
        let index = self.flushing.iter().position(|&other| other == thread);
        self.flushing.swap_remove(index.expect("a flush ends on the thread that began it"));
    }

    pub fn others_are_flushing(&self, thread: ThreadId) -> bool {
        self.flushing.iter().any(|&other| other != thread)
    }

    pub fn take_over(&mut self, in_use: &[(Name, Token)]) {
        assert!(self.taken_over.is_none(), "a client is closed once");
        self.taken_over = Some(in_use.iter().cloned().collect());
    }

    pub fn is_taken_over(&self) -> bool {
        self.taken_over.is_some()
    }

    /// A release leaves to the close the grants that it may still be flushing.
    #[inline(never)]
    pub fn remove_taken_over(&self, grants: &mut Grants) {
        if let Some(taken_over) = &self.taken_over {
            grants.retain(|grant| !taken_over.contains(grant));
        }
    }

    /// To drop, and to stop and wait for, without the client's mutex.
    pub fn take_all(&mut self) -> ([Option<Arc<Function>>; 2], [Pool; 3]) {
        let [losses, returns] = self.pools.clone();
        (std::mem::take(&mut self.functions), [losses, returns, self.wakes.clone()])
    }
}

struct CallbackJob {
    function: Arc<Function>,
    due: DueCallback,
}

impl Drop for CallbackJob {
    /// Also after a panic in the callback, which would otherwise strand the lock.
    fn drop(&mut self) {
        if self.due.gives_back
            && let Some(holder) = self.function.holder.upgrade()
        {
            holder.give_back(self.due.name.clone(), self.due.token);
        }
    }
}
