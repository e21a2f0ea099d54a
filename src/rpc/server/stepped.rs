//! For the simulation: a whole server but for its threads. It works only when it is told to.

use std::sync::Arc;

use super::event_loop::EventLoop;
use super::handlers::Handlers;
use super::listener::Listener;
use super::settings::ListenSettings;
use crate::rpc::pool::ThreadPool;
use crate::rpc::transport::address::{self, Endpoint};
use crate::rpc::transport::stream::{Peer, Stream};
use crate::sys::Time;

pub struct SteppedServer {
    event_loop: Box<EventLoop>,
    pub handlers: Arc<Handlers>,
}

impl SteppedServer {
    /// Nobody dials its port.
    pub fn new(pool: ThreadPool, max_clients: usize) -> Self {
        let (endpoint, options) = address::split("0?poll=off&shm=off&count=0").unwrap();
        let mut settings = ListenSettings::from_options(options).unwrap();
        (settings.transport.loss_percent, settings.max_clients) = (0, max_clients);
        let listener = Listener::open(&Endpoint::parse(endpoint).unwrap(), None, None).unwrap();
        let (event_loop, handlers) = EventLoop::new(listener, &settings, pool).unwrap();
        Self { event_loop, handlers }
    }

    pub fn duplicates(&mut self) -> u64 {
        self.event_loop.parts().1.duplicates()
    }

    pub fn accept(&mut self, stream: Stream, peer: Peer) {
        let connections = self.event_loop.parts().0;
        connections.read_clock();
        connections.add(stream, peer).unwrap();
    }

    /// Returns when the next is due.
    pub fn turn(&mut self) -> Time {
        self.event_loop.turn(Time::ZERO)
    }

    /// Does all that the network thread could do by now.
    pub fn step(&mut self) {
        while self.turn() <= Time::now() || self.event_loop.has_work() {}
    }
}
