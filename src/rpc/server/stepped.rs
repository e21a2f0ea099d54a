//! For the simulation: a whole server but for its listener and its threads. It works only when it is told to.

use std::sync::Arc;
use std::time::Duration;

use mio::{Events, Poll};

use super::call::Call;
use super::commands::{self, WAKER};
use super::complaints::Complaints;
use super::connections::Connections;
use super::dispatch::Dispatcher;
use super::handlers::{Handlers, Thread};
use super::metrics::ProcedureMetrics;
use super::reply_cache::ReplyCache;
use super::service::Context;
use crate::rpc::pool::Pool;
use crate::rpc::transport::stream::{Peer, Stream, Transport};
use crate::sys::{self, Time};

pub struct SteppedServer {
    poll: Poll,
    events: Events,
    dispatcher: Dispatcher,
    handlers: Arc<Handlers>,
}

impl SteppedServer {
    pub fn new(transport: &Transport, pool: Pool, max_clients: usize) -> Self {
        let poll = Poll::new().unwrap();
        let (sender, receiver) = commands::channel(poll.registry()).unwrap();
        let handlers = Arc::new(Handlers::new(sender, pool));
        let connections = Connections::new(poll.registry().try_clone().unwrap(), transport);
        let mut context = Context::new(connections, Complaints::new(false));
        context.reply_cache = ReplyCache::new(sys::random_u64(), max_clients);
        let dispatcher = Dispatcher::new(context, receiver, handlers.clone(), 0);
        Self { poll, events: Events::with_capacity(64), dispatcher, handlers }
    }

    pub fn register(&self, procedure: u32, thread: Thread, code: impl Fn(Call) + Send + Sync + 'static) {
        self.handlers.register(procedure, thread, Box::new(code));
    }

    pub fn accept(&mut self, stream: Stream, peer: Peer) {
        self.dispatcher.context.connections.add(Time::now(), stream, peer).unwrap();
    }

    /// Does all that the network thread could do by now.
    pub fn step(&mut self) {
        let dispatcher = &mut self.dispatcher;
        dispatcher.context.now = Time::now();
        self.poll.poll(&mut self.events, Some(Duration::ZERO)).unwrap();
        for event in self.events.iter().filter(|event| event.token() != WAKER) {
            dispatcher.context.connections.became_readable(event.token().0, event.is_read_closed());
        }
        loop {
            dispatcher.report_closed_connections();
            dispatcher.obey_commands();
            dispatcher.retry_early_calls();
            dispatcher.read_connections();
            dispatcher.finish_turn();
            if !dispatcher.context.connections.have_work() && !dispatcher.commands.have_come() {
                return;
            }
        }
    }

    /// From now on it refuses calls, those in its queue too.
    pub fn begin_to_stop(&self) {
        self.handlers.stop(Duration::ZERO);
    }

    pub fn pool(&self) -> &Pool {
        &self.handlers.pool
    }

    pub fn metrics(&self) -> Vec<ProcedureMetrics> {
        self.handlers.metrics()
    }

    pub fn duplicates(&self) -> u64 {
        self.dispatcher.context.duplicate_count()
    }
}
