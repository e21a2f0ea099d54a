//! Carries one term's changes from the network thread to the store's.

use std::sync::{Arc, Mutex};

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};

use super::batch::Batch;
use super::state::Change;
use crate::sys::{Time, locked};

/// The server's end. Dropping it ends the term.
pub struct ChangeQueue {
    batch: Arc<Mutex<Batch>>,
    wake: Sender<()>,
}

/// The store's end.
pub struct ChangeReceiver {
    batch: Arc<Mutex<Batch>>,
    wake: Receiver<()>,
}

#[derive(PartialEq, Eq)]
pub enum Wakeup {
    Changes,
    Deadline,
    /// Changes may still be left to take.
    TermEnded,
}

pub fn new() -> (ChangeQueue, ChangeReceiver) {
    let (batch, (sender, receiver)) = (Arc::<Mutex<Batch>>::default(), bounded(1));
    (ChangeQueue { batch: batch.clone(), wake: sender }, ChangeReceiver { batch, wake: receiver })
}

impl ChangeQueue {
    /// Never waits for the store.
    pub fn push(&self, change: Change) {
        locked(&self.batch).push(change);
        // If there is no room, a wake-up is on its way already.
        let _ = self.wake.try_send(());
    }
}

impl ChangeReceiver {
    pub fn wait(&self, deadline: Time) -> Wakeup {
        match self.wake.recv_timeout(deadline - Time::now()) {
            Ok(()) => Wakeup::Changes,
            Err(RecvTimeoutError::Timeout) => Wakeup::Deadline,
            Err(RecvTimeoutError::Disconnected) => Wakeup::TermEnded,
        }
    }

    pub fn take(&self) -> Batch {
        std::mem::take(&mut locked(&self.batch))
    }
}
