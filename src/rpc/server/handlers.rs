//! The user's handlers and the threads that run them: what a server's handle shares with its network thread.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::call::Call;
use super::commands::{CommandSender, NetworkCommand};
use super::metrics::ProcedureMetrics;
use super::overload::Load;
use super::procedure::{Arrival, Procedure};
use crate::rpc::pool::{self, ThreadPool};
use crate::rpc::protocol::wire;
use crate::sys::{Time, locked};

/// On which thread a handler runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Thread {
    Network,
    Pool,
}

pub struct Handler {
    number: u32,
    code: Box<dyn Fn(Call) + Send + Sync>,
    thread: Thread,
    procedure: Arc<Procedure>,
}

pub struct Handlers {
    commands: Arc<CommandSender>,
    pool: ThreadPool,
    reachable: AtomicBool,
    /// Calls to procedures that are not registered. Peers choose the numbers, so one count is for all.
    unknown_calls: AtomicU64,
    is_stopping: AtomicBool,
    /// In the order of their numbers.
    registered: Mutex<Vec<Arc<Handler>>>,
    load: Arc<Mutex<Load>>,
}

/// Where a procedure's handler is, or else belongs.
fn position(registered: &[Arc<Handler>], number: u32) -> Result<usize, usize> {
    registered.binary_search_by_key(&number, |handler| handler.number)
}

impl Handlers {
    pub fn new(commands: Arc<CommandSender>, pool: ThreadPool) -> Self {
        Self {
            commands,
            load: Arc::new(Load::new(pool.max_threads() as u32).into()),
            pool,
            reachable: AtomicBool::new(true),
            unknown_calls: AtomicU64::new(0),
            is_stopping: AtomicBool::new(false),
            registered: Mutex::default(),
        }
    }

    pub fn commands(&self) -> &Arc<CommandSender> {
        &self.commands
    }

    pub fn pool(&self) -> &ThreadPool {
        &self.pool
    }

    pub fn is_reachable(&self) -> bool {
        self.reachable.load(Ordering::Relaxed)
    }

    pub fn set_reachable(&self, reachable: bool) {
        self.reachable.store(reachable, Ordering::Relaxed);
    }

    pub fn unknown_calls(&self) -> u64 {
        self.unknown_calls.load(Ordering::Relaxed)
    }

    pub fn count_unknown_call(&self, procedure: u32) {
        self.unknown_calls.fetch_add(u64::from(!wire::is_probe(procedure)), Ordering::Relaxed);
    }

    /// This and the next two return what they remove, since dropping it runs user code.
    pub fn register(
        &self,
        number: u32,
        thread: Thread,
        code: Box<dyn Fn(Call) + Send + Sync>,
    ) -> Option<Arc<Handler>> {
        let mut registered = locked(&self.registered);
        let (index, replaced) = match position(&registered, number) {
            Ok(index) => (index, Some(registered.remove(index))),
            Err(index) => (index, None),
        };
        let procedure = match &replaced {
            Some(replaced) => replaced.procedure.clone(),
            None => Arc::new(Procedure::new(number, self.commands.clone(), self.load.clone())),
        };
        registered.insert(index, Arc::new(Handler { number, code, thread, procedure }));
        self.commands.send(NetworkCommand::Tick);
        replaced
    }

    pub fn unregister(&self, number: u32) -> Option<Arc<Handler>> {
        let mut registered = locked(&self.registered);
        let index = position(&registered, number).ok()?;
        Some(registered.remove(index))
    }

    pub fn unregister_all(&self) -> impl Sized {
        std::mem::take(&mut *locked(&self.registered))
    }

    pub fn get(&self, number: u32) -> Option<Arc<Handler>> {
        let registered = locked(&self.registered);
        Some(registered[position(&registered, number).ok()?].clone())
    }

    pub fn metrics(&self) -> Vec<ProcedureMetrics> {
        locked(&self.registered).iter().map(|handler| handler.procedure.metrics()).collect()
    }

    /// Refuses new calls, and waits for the others. False if some still run when the time is up.
    pub fn stop(&self, patience: Duration) -> bool {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.pool.stop(patience)
    }

    /// Runs, queues or refuses a call that arrives now. True if it has gone to the pool.
    pub fn run(&self, now: Time, handler: Arc<Handler>, arrival: Arrival) -> bool {
        let mut admitted = handler.procedure.admit(now, arrival.deadline, handler.thread == Thread::Pool);
        if let Ok(turn @ Some(_)) = admitted {
            return self.pool.run(arrival.arguments.len(), arrival.wanted.clone(), move |start| {
                handler.procedure.serve(Time::now(), arrival, turn, start, &handler.code);
            });
        }
        if self.is_stopping.load(Ordering::Relaxed) {
            admitted = Err(pool::stopping());
        }
        handler.procedure.serve(now, arrival, None, admitted.map(drop), &handler.code);
        false
    }
}
