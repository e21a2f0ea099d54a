//! What a server's handle shares with its network thread.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::call::Call;
use super::commands::CommandSender;
use crate::Map;
use crate::limits::{MAX_POOL_QUEUE, MAX_POOL_THREADS};
use crate::rpc::pool::Pool;

type Handlers = Map<u32, Arc<dyn Fn(Call) + Send + Sync>>;

pub struct Shared {
    pub commands: Arc<CommandSender>,
    pub pool: Pool,
    pub reachable: AtomicBool,
    /// Set from the moment that a service is being made.
    pub has_service: AtomicBool,
    handlers: Mutex<Handlers>,
}

impl Shared {
    pub fn new(commands: Arc<CommandSender>) -> Self {
        Self {
            commands,
            pool: Pool::new("yfs-handler", MAX_POOL_THREADS, MAX_POOL_QUEUE),
            reachable: AtomicBool::new(true),
            has_service: AtomicBool::new(false),
            handlers: Mutex::default(),
        }
    }

    pub fn handlers(&self) -> MutexGuard<'_, Handlers> {
        self.handlers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
