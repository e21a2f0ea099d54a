//! What the supervisor waits for: signals, the wrapper, and its client's threads.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use crossbeam::channel::{Receiver, Sender, unbounded};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use yfs::lock::{Name, Token};

use super::acquire::Obtained;
use super::signals::{Received, Signals};
use super::subprocess::ProcessLink;
use crate::failure::Failure;

pub enum Event {
    Signal(Received),
    WrapperDied,
    /// `None` means that the lock stayed busy.
    Answer(Result<Option<Obtained>, Failure>),
    /// The library holds the lock back for as long as it can, until the sender is dropped.
    Lost(Name, Token, Sender<()>),
}

/// For other threads.
#[derive(Clone)]
pub struct Messenger {
    events: Sender<Event>,
    bell: Arc<OwnedFd>,
}

impl Messenger {
    pub fn send(&self, event: Event) {
        let _ = self.events.send(event);
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

pub struct Events {
    signals: Signals,
    /// Until it has died.
    wrapper: Option<Arc<ProcessLink>>,
    sent: Receiver<Event>,
    bell: Arc<OwnedFd>,
}

impl Events {
    pub fn new(signals: Signals, wrapper: Arc<ProcessLink>) -> io::Result<(Self, Messenger)> {
        let (bell, (events, sent)) = (Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?), unbounded());
        Ok((Self { signals, wrapper: Some(wrapper), sent, bell: bell.clone() }, Messenger { events, bell }))
    }

    /// `None` once the deadline has passed.
    pub fn next(&mut self, deadline: Option<Instant>) -> Option<Event> {
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            if let Ok(event) = self.sent.try_recv() {
                return Some(event);
            }
            let mut sources =
                vec![PollFd::new(&self.bell, PollFlags::IN), PollFd::new(&self.signals, PollFlags::IN)];
            sources.extend(self.wrapper.as_ref().map(|wrapper| PollFd::new(wrapper, PollFlags::IN)));
            let left = deadline.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
            let _ = poll(&mut sources, left.as_ref());
            match (sources.iter().position(|source| !source.revents().is_empty()), &self.wrapper) {
                (Some(0), _) => _ = rustix::io::read(&self.bell, &mut [0; 8]),
                (Some(1), _) => return Some(Event::Signal(self.signals.wait())),
                (Some(_), Some(wrapper)) => {
                    let mut bytes = [0; 2];
                    let received = wrapper.receive(&mut bytes).ok().and_then(|_| Received::from_bytes(bytes));
                    if received.is_none() {
                        self.wrapper = None;
                    }
                    return Some(received.map_or(Event::WrapperDied, Event::Signal));
                }
                _ => {}
            }
        }
        None
    }
}
