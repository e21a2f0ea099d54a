//! The server's one network thread: it accepts, reads, dispatches and writes.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;
use std::{io, mem};

use crossbeam::channel::Receiver;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::connections::Connections;
use super::dispatch::Dispatcher;
use super::listener::Listener;
use super::service::{Context, SERVICE_TOKEN_BIT};
use super::{Command, Shared};
use crate::limits::{MAX_STALL, OUTBOX_BACKPRESSURE_BYTES, STOP_GRACE};
use crate::rpc::server::reply_cache::{ConnectionId, ReplyCache};
use crate::rpc::transport::lossy::Lossy;
use crate::rpc::transport::spin::{FirstPoll, Spinner};
use crate::rpc::transport::stream::{Transport, refusal_in};
use crate::sys::{self, Time};

pub const WAKER: Token = Token(usize::MAX);
const LISTENER: Token = Token(usize::MAX - 1);

const EVENTS_PER_TURN: usize = 1024;
/// Under load that never lets up, this many full turns have read every connection.
const TURNS_TO_SETTLE: u32 = 256;
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct EventLoop {
    poll: Poll,
    events: Events,
    listener: Listener,
    dispatcher: Dispatcher,
    shared: Arc<Shared>,
    commands: Receiver<Command>,
    spinner: Spinner,
    reading: Vec<ConnectionId>,
    accept_at: Time,
    sweep_at: Time,
}

impl EventLoop {
    pub fn new(
        poll: Poll,
        listener: Listener,
        transport: &Transport,
        shared: Arc<Shared>,
        commands: Receiver<Command>,
    ) -> io::Result<Self> {
        poll.registry().register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)?;
        let context = Context {
            now: Time::now(),
            reply_cache: ReplyCache::new(sys::random_u64()),
            connections: Connections::new(poll.registry().try_clone()?, Lossy::new(transport.loss_percent)),
            scratch: Vec::new(),
        };
        Ok(Self {
            poll,
            events: Events::with_capacity(EVENTS_PER_TURN),
            listener,
            dispatcher: Dispatcher::new(context, shared.clone()),
            shared,
            commands,
            spinner: Spinner::new(transport.poll),
            reading: Vec::new(),
            accept_at: Time::NEVER,
            sweep_at: Time::NEVER,
        })
    }

    pub fn run(mut self) {
        let mut due = Time::NEVER;
        // A server that was paused must read its sockets before it times anyone out.
        let (mut settled, mut settling, mut full_turns) = (Time::ZERO, Time::ZERO, 0);
        loop {
            if full_turns == 0 {
                settling = self.dispatcher.context.now;
            }
            if !self.wait(due) {
                continue;
            }
            self.dispatcher.context.now = Time::now();
            crate::fault::Site::ServerThread.pass();
            full_turns += 1;
            if self.handle_events() < EVENTS_PER_TURN || full_turns == TURNS_TO_SETTLE {
                (settled, full_turns) = (settling, 0);
            }
            if !self.obey_commands() {
                return self.send_last_replies();
            }
            self.read_connections();
            due = self.finish_turn(settled);
        }
    }

    /// Polls, then sleeps, until there is work. False if the wait was interrupted.
    fn wait(&mut self, due: Time) -> bool {
        let Self { poll, events, commands, .. } = self;
        let context = &self.dispatcher.context;
        if due <= context.now || !context.connections.readable.is_empty() {
            return poll.poll(events, Some(Duration::ZERO)).is_ok();
        }
        let found = self.spinner.spin(FirstPoll::AtOnce, || {
            let polled = poll.poll(events, Some(Duration::ZERO)).is_ok();
            (polled && !(events.is_empty() && commands.is_empty())).then_some(())
        });
        if found.is_some() {
            return true;
        }
        // Pairs with the fence in `Shared::command`: one of us sees the other's write.
        self.shared.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let timeout = if commands.is_empty() { due.timeout() } else { Some(Duration::ZERO) };
        let polled = poll.poll(events, timeout).is_ok();
        self.shared.asleep.store(false, Ordering::Relaxed);
        polled
    }

    fn handle_events(&mut self) -> usize {
        let Dispatcher { context, service, .. } = &mut self.dispatcher;
        let mut count = 0;
        for event in &self.events {
            count += 1;
            match event.token() {
                WAKER => {}
                LISTENER => self.accept_at = context.now,
                Token(key) if key & SERVICE_TOKEN_BIT != 0 => {
                    service.iter_mut().for_each(|service| service.ready(context, key ^ SERVICE_TOKEN_BIT));
                }
                Token(id) => {
                    let (id, connections) = (id as ConnectionId, &mut context.connections);
                    if event.is_writable() {
                        connections.flush(context.now, id);
                    }
                    if event.is_read_closed() || event.is_error() {
                        // First, so that a release in this turn is not handed to a waiter that left.
                        connections.get(id).into_iter().for_each(|connection| connection.hung_up = true);
                        connections.readable.insert(0, id);
                    } else if event.is_readable() {
                        connections.readable.push(id);
                    }
                }
            }
        }
        if count > 0 {
            self.sweep_at = self.sweep_at.min(context.now + SWEEP_INTERVAL);
        }
        if self.accept_at <= context.now {
            self.accept();
        }
        count
    }

    fn accept(&mut self) {
        let context = &mut self.dispatcher.context;
        self.accept_at = Time::NEVER;
        while let Some(accepted) = self.listener.accept().transpose() {
            if let Err(cause) =
                accepted.and_then(|(stream, peer)| context.connections.add(context.now, stream, peer))
            {
                log::warn!("cannot accept a connection: {cause}");
                self.accept_at = context.now + ACCEPT_RETRY;
                return;
            }
        }
    }

    /// False once told to stop.
    fn obey_commands(&mut self) -> bool {
        let Dispatcher { context, service, .. } = &mut self.dispatcher;
        for command in self.commands.try_iter().take(EVENTS_PER_TURN) {
            self.sweep_at = self.sweep_at.min(context.now + SWEEP_INTERVAL);
            match command {
                Command::Reply(call, Ok((status, body))) => context.reply_cache.reply(
                    context.now,
                    call,
                    status,
                    body.into(),
                    &mut context.connections,
                ),
                Command::Reply(call, Err(error)) => context.fail(call, &error),
                Command::Attach(attached) => *service = Some(attached),
                Command::Tick => {}
                Command::Stop => return false,
            }
        }
        true
    }

    /// A bulky reply does not fit the socket at once, and closing would cut it short.
    fn send_last_replies(&mut self) {
        let until = Time::now() + MAX_STALL;
        while self.dispatcher.context.connections.flush_remaining(Time::now()) && Time::now() < until {
            let polled = self.poll.poll(&mut self.events, until.min(Time::now() + STOP_GRACE).timeout());
            if polled.is_ok() && self.events.is_empty() {
                return;
            }
        }
    }

    fn read_connections(&mut self) {
        mem::swap(&mut self.reading, &mut self.dispatcher.context.connections.readable);
        for index in 0..self.reading.len() {
            self.read(self.reading[index]);
            self.dispatcher.report_closed_connections();
        }
        self.reading.clear();
    }

    /// One read for each connection in each turn keeps a busy one from starving the rest.
    fn read(&mut self, id: ConnectionId) {
        let dispatcher = &mut self.dispatcher;
        let Some(connection) = dispatcher.context.connections.get(id) else { return };
        if connection.outbox.unsent() >= OUTBOX_BACKPRESSURE_BYTES && !connection.hung_up {
            connection.throttled = true;
            return;
        }
        let filled = connection.inbox.fill(&connection.stream);
        // A lease must count from a moment after its renewal was sent.
        let now = Time::now();
        match filled {
            Ok(0) => {}
            Ok(_) => connection.last_progress = now,
            Err(cause) => {
                return match refusal_in(&cause) {
                    Some(refusal) => dispatcher.context.connections.refuse(id, refusal),
                    None => dispatcher.context.connections.close(id, cause),
                };
            }
        }
        let mut inbox = mem::take(&mut connection.inbox);
        let more = inbox.is_full() || connection.hung_up;
        // No request can come before the handshake ends, but one may come with its end.
        let identity = if connection.unidentified { connection.identify() } else { None };
        let peer = connection.peer.clone();
        if let Some(identity) = identity {
            dispatcher.admit(id, identity);
        }
        dispatcher.context.now = now;
        // Closing can happen in the middle, and then the client sends the rest again.
        while let Some(connection) = dispatcher.context.connections.get(id) {
            match inbox.next_frame() {
                Ok(Some(frame)) => dispatcher.frame(id, &peer, frame),
                Ok(None) => {
                    connection.inbox = inbox;
                    return dispatcher.context.connections.readable.extend(more.then_some(id));
                }
                Err(error) => dispatcher.context.connections.refuse(id, &error),
            }
        }
    }

    /// Runs what is due, sends the replies, and returns when the next turn is due.
    fn finish_turn(&mut self, settled: Time) -> Time {
        let dispatcher = &mut self.dispatcher;
        let now = dispatcher.context.now;
        if self.sweep_at <= settled {
            let more =
                dispatcher.context.connections.sweep(settled) | dispatcher.context.reply_cache.sweep(now);
            self.sweep_at = if more { now + SWEEP_INTERVAL } else { Time::NEVER };
            dispatcher.pass_on_notices();
        }
        let mut due = dispatcher.retry_early_calls().min(self.sweep_at).min(self.accept_at);
        loop {
            dispatcher.report_closed_connections();
            if let Some(service) = &mut dispatcher.service {
                due = due.min(service.tick(&mut dispatcher.context, settled));
            }
            dispatcher.context.connections.flush_all(now);
            if dispatcher.context.connections.closed.is_empty() {
                return due;
            }
        }
    }
}
