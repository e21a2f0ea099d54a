//! The program's loss and return callbacks, and the threads that run them.
//!
//! Each kind has a pool of its own, so no flush can hold up the news of a loss. Setting a callback
//! reserves a thread, so it runs even if no other can ever start.

use std::sync::Arc;

use super::session::{Callback, DueCallback};
use crate::limits::{MAX_CALLBACK_THREADS, MAX_WAITING_CALLBACKS};
use crate::rpc::pool::ThreadPool;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// Dropping one may run the program's code, so the last reference must not go under the client's mutex.
pub type CallbackFn = Arc<dyn Fn(&DueCallback) + Send + Sync>;

pub struct Callbacks {
    /// By [`Callback`].
    functions: [Option<CallbackFn>; 2],
    /// Likewise, and then the one that calls the wakers of futures.
    pools: [ThreadPool; 3],
}

impl Callbacks {
    pub fn new() -> Self {
        let pools =
            [("yfs-loss", MAX_CALLBACK_THREADS), ("yfs-return", MAX_CALLBACK_THREADS), ("yfs-wake", 1)];
        let pools = pools.map(|(name, threads)| ThreadPool::new(name, threads, MAX_WAITING_CALLBACKS));
        Self { functions: [None, None], pools }
    }

    /// Returns the one that it replaces.
    pub fn set(&mut self, kind: Callback, function: CallbackFn) -> Option<CallbackFn> {
        self.functions[kind as usize].replace(function)
    }

    pub fn function(&self, kind: Callback) -> Option<CallbackFn> {
        self.functions[kind as usize].clone()
    }

    pub fn pool(&self, kind: Callback) -> &ThreadPool {
        &self.pools[kind as usize]
    }

    /// Reserves it, so that a future is woken even if no thread can start later.
    pub fn waking_thread(&self) -> Result<ThreadPool> {
        let [.., wakes] = &self.pools;
        wakes.reserve_thread()?;
        Ok(wakes.clone())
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
        self.pool(due.callback).run_reserved(move || function(&due))
    }

    /// Starts the threads that could not start earlier, and returns when to try again.
    pub fn catch_up(&self, now: Time) -> Time {
        self.pools.iter().map(|pool| pool.catch_up(now)).fold(Time::NEVER, Time::min)
    }

    /// To drop, and to stop and wait for, without the client's mutex.
    pub fn take_all(&mut self) -> ([Option<CallbackFn>; 2], [ThreadPool; 3]) {
        (std::mem::take(&mut self.functions), self.pools.clone())
    }
}

#[cold]
fn too_many() -> Error {
    ErrorKind::Limit
        .because(format!("{MAX_WAITING_CALLBACKS} callbacks of this client have yet to run, the limit"))
}
