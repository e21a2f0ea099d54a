//! The network thread's queue of work that is not a request: how other threads reach it, and what it puts off.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::{io, mem};

use mio::{Registry, Token, Waker};

use super::procedure::Arrival;
use super::reply_cache::CallId;
use super::service::Service;
use crate::Result;
use crate::sys::{Alarm, Origin, locked};

pub const WAKER: Token = Token(usize::MAX);

pub enum NetworkCommand {
    Reply {
        call: CallId,
        procedure: u32,
        outcome: Result<(i32, Vec<u8>)>,
    },
    /// A service is being made. `Attach` follows, with none if that fails.
    AwaitService,
    Attach(Option<Box<dyn Service>>),
    /// A handler has been registered, or the service wants to run.
    Tick,
    /// A call that came before its procedure.
    Retry(Box<Arrival>),
    /// A descriptor of the service is readable.
    Ready(usize),
    Stop,
}

pub struct CommandSender {
    /// Absent once the network thread has ended.
    queue: Mutex<Option<VecDeque<NetworkCommand>>>,
    waker: Waker,
    alarm: Alarm,
    origin: Origin,
}

pub struct CommandReceiver {
    /// Taken from the queue all at once, and older than what is there now.
    taken: VecDeque<NetworkCommand>,
    sender: Arc<CommandSender>,
}

pub fn channel(registry: &Registry) -> io::Result<(Arc<CommandSender>, CommandReceiver)> {
    let (queue, waker) = (Mutex::new(Some(VecDeque::new())), Waker::new(registry, WAKER)?);
    let sender = Arc::new(CommandSender { queue, waker, alarm: Alarm::default(), origin: Origin::here() });
    Ok((sender.clone(), CommandReceiver { taken: VecDeque::new(), sender }))
}

impl CommandSender {
    /// False in a forked child.
    pub fn is_here(&self) -> bool {
        self.origin.is_here()
    }

    /// Does nothing once the server has stopped, or in a forked child.
    pub fn send(&self, command: NetworkCommand) {
        if !self.is_here() {
            return;
        }
        let mut queue = locked(&self.queue);
        let Some(commands) = &mut *queue else { return };
        commands.push_back(command);
        let was_asleep = self.alarm.ring();
        drop(queue);
        if was_asleep {
            let _ = self.waker.wake();
        }
    }
}

impl CommandReceiver {
    #[inline]
    pub fn have_come(&self) -> bool {
        !self.taken.is_empty() || self.sender.alarm.has_rung()
    }

    pub fn next(&mut self) -> Option<NetworkCommand> {
        if self.taken.is_empty()
            && self.have_come()
            && let Some(commands) = &mut *locked(&self.sender.queue)
        {
            mem::swap(&mut self.taken, commands);
            self.sender.alarm.reset();
        }
        self.taken.pop_front()
    }

    /// False if commands have come. Otherwise the next one ends the poll that follows.
    #[inline]
    pub fn fall_asleep(&self) -> bool {
        self.taken.is_empty() && self.sender.alarm.fall_asleep()
    }

    #[inline]
    pub fn get_up(&self) {
        self.sender.alarm.get_up();
    }

    /// For the network thread's own.
    pub fn extend(&mut self, commands: impl IntoIterator<Item = NetworkCommand>) {
        self.taken.extend(commands);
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
pub struct Ticker(pub(super) Arc<CommandSender>);

impl Ticker {
    pub fn tick(&self) {
        self.0.send(NetworkCommand::Tick);
    }
}
