//! What the store's thread tells the server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam::channel::{Receiver, Sender, unbounded};

use super::queue::{self, ChangeQueue, ChangeReceiver};
use super::state::Snapshot;
use crate::sys::Time;
use crate::{Error, Result};

/// They arrive in order.
pub enum StoreEvent {
    /// The server grants and renews until this time, by its own clock. Once that has passed the
    /// term is over for good; a time in the past ends it at once.
    ServeUntil(Time),
    /// The address that this server gives to clients while it is a standby.
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    Leader(Option<String>),
    /// Whether a standby can use its store.
    StandingBy(Result<()>),
    TermBegan(Snapshot, ChangeQueue),
    /// Before a term: earlier extensions were for another.
    TermOver,
    /// So many more of the queue's changes are durable.
    Stored(usize),
    /// The write will be tried again.
    WriteFailed(Error),
}

/// Sends the events, and knows whether the server is stopping.
#[derive(Clone)]
pub struct Reporter {
    events: Sender<StoreEvent>,
    wake_server: Arc<dyn Fn() + Send + Sync>,
    stopping: Arc<AtomicBool>,
}

impl Reporter {
    pub fn new(wake_server: impl Fn() + Send + Sync + 'static) -> (Self, Receiver<StoreEvent>) {
        let (events, inbox) = unbounded();
        (Self { events, wake_server: Arc::new(wake_server), stopping: Arc::default() }, inbox)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    pub(super) fn term_began(&self, snapshot: Snapshot) -> ChangeReceiver {
        let (queue, changes) = queue::new();
        self.report(StoreEvent::TermBegan(snapshot, queue));
        changes
    }

    pub(super) fn report(&self, event: StoreEvent) {
        if self.events.send(event).is_err() {
            // The RPC server was stopped first, so there is nobody to serve for.
            self.stop();
        }
        (self.wake_server)();
    }
}
