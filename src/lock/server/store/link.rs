//! What passes between the network thread and the store's: changes one way, and events the other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};

use super::batch::Batch;
use super::state::{Change, Snapshot};
use crate::Result;
use crate::sys::{Time, locked};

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
    /// With nothing, for a server that has no store.
    TermBegan(Option<(Snapshot, ChangeQueue)>),
    /// So many more of the queue's changes are durable, or the write will be tried again.
    Wrote(Result<usize>),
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
        let (batch, (wake, woken)) = (Arc::<Mutex<Batch>>::default(), bounded(1));
        self.report(StoreEvent::TermBegan(Some((snapshot, ChangeQueue { batch: batch.clone(), wake }))));
        ChangeReceiver { batch, woken }
    }

    pub fn report(&self, event: StoreEvent) {
        if self.events.send(event).is_err() {
            // The RPC server was stopped first, so there is nobody to serve for.
            self.stop();
        }
        (self.wake_server)();
    }
}

/// The server's end of one term's changes. Dropping it ends the term.
pub struct ChangeQueue {
    batch: Arc<Mutex<Batch>>,
    wake: Sender<()>,
}

impl ChangeQueue {
    /// Never waits for the store.
    pub fn push(&self, change: Change) {
        locked(&self.batch).push(change);
        // If there is no room, a wake-up is on its way already.
        let _ = self.wake.try_send(());
    }
}

/// The store's end.
pub struct ChangeReceiver {
    batch: Arc<Mutex<Batch>>,
    woken: Receiver<()>,
}

impl ChangeReceiver {
    /// Waits for changes. False if the term has ended, though some may still be left to take.
    pub fn wait(&self, deadline: Time) -> bool {
        self.woken.recv_timeout(deadline - Time::now()) != Err(RecvTimeoutError::Disconnected)
    }

    pub fn take(&self) -> Batch {
        std::mem::take(&mut locked(&self.batch))
    }
}
