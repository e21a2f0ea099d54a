//! How other threads reach the network thread.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::{io, mem};

use mio::{Registry, Token, Waker};

use super::reply_cache::CallId;
use super::service::Service;
use crate::Result;
use crate::sys::{Origin, locked};

pub const WAKER: Token = Token(usize::MAX);

/// What the network thread is doing, unless commands wait for it. One word, so that it never sleeps through one.
const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const CALLED: u8 = 2;

pub enum Command {
    Reply { call: CallId, procedure: u32, outcome: Result<(i32, Vec<u8>)> },
    Attach(Box<dyn Service>),
    Tick,
    Stop,
}

pub struct CommandSender {
    /// Absent once the network thread has ended.
    queue: Mutex<Option<VecDeque<Command>>>,
    waker: Waker,
    state: AtomicU8,
    origin: Origin,
}

pub struct CommandReceiver {
    /// Taken from the queue all at once, and older than what is there now.
    taken: VecDeque<Command>,
    sender: Arc<CommandSender>,
}

pub fn channel(registry: &Registry) -> io::Result<(Arc<CommandSender>, CommandReceiver)> {
    let (queue, waker) = (Mutex::new(Some(VecDeque::new())), Waker::new(registry, WAKER)?);
    let sender = Arc::new(CommandSender { queue, waker, state: AWAKE.into(), origin: Origin::here() });
    Ok((sender.clone(), CommandReceiver { taken: VecDeque::new(), sender }))
}

impl CommandSender {
    /// False in a forked child.
    pub fn is_here(&self) -> bool {
        self.origin.is_here()
    }

    /// Does nothing once the server has stopped, or in a forked child.
    pub fn send(&self, command: Command) {
        if !self.is_here() {
            return;
        }
        let mut queue = locked(&self.queue);
        let Some(commands) = &mut *queue else { return };
        commands.push_back(command);
        let was_asleep = self.state.swap(CALLED, Ordering::Relaxed) == ASLEEP;
        drop(queue);
        if was_asleep {
            let _ = self.waker.wake();
        }
    }
}

impl CommandReceiver {
    #[inline]
    pub fn have_come(&self) -> bool {
        !self.taken.is_empty() || self.sender.state.load(Ordering::Relaxed) == CALLED
    }

    pub fn next(&mut self) -> Option<Command> {
        if self.taken.is_empty()
            && self.have_come()
            && let Some(commands) = &mut *locked(&self.sender.queue)
        {
            mem::swap(&mut self.taken, commands);
            self.sender.state.store(AWAKE, Ordering::Relaxed);
        }
        self.taken.pop_front()
    }

    /// False if commands have come. Otherwise the next one ends the poll that follows.
    #[inline]
    pub fn fall_asleep(&self) -> bool {
        self.taken.is_empty() && self.change(AWAKE, ASLEEP)
    }

    #[inline]
    pub fn wake_up(&self) {
        self.change(ASLEEP, AWAKE);
    }

    fn change(&self, from: u8, to: u8) -> bool {
        self.sender.state.compare_exchange(from, to, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }
}

impl Drop for CommandReceiver {
    fn drop(&mut self) {
        // Dropped without the mutex, since a service may send as it ends.
        let _unread = locked(&self.sender.queue).take();
    }
}

/// Lets another thread ask for a [`Service::tick`].
#[derive(Clone)]
pub struct Ticker(Arc<CommandSender>);

impl Ticker {
    pub(super) fn new(commands: Arc<CommandSender>) -> Self {
        Self(commands)
    }

    pub fn tick(&self) {
        self.0.send(Command::Tick);
    }
}
