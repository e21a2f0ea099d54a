//! The server's one network thread: it accepts, reads, dispatches and writes.
//!
//! It works in turns. Each kind of work gets one slice of a turn, and what is left waits for the next.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::commands::{Command, CommandReceiver, WAKER};
use super::connections::{Connections, Swept};
use super::dispatch::Dispatcher;
use super::listener::{Accepted, Listener};
use super::read_queue::CLASSES;
use super::reply_cache::{ConnectionId, ReplyCache};
use super::service::{Context, SERVICE_TOKEN_BIT};
use super::shared::Shared;
use super::slice::Slice;
use crate::limits::{MAX_STALL, STOP_GRACE};
use crate::rpc::transport::spin::{FirstPoll, Spinner};
use crate::rpc::transport::stream::Transport;
use crate::sys::{self, Time, log_later};

const LISTENER: Token = Token(WAKER.0 - 1);

const EVENTS_PER_POLL: usize = 1024;
/// An event costs little to note, and a renewal may be behind those of a crowd that has died.
const POLLS_PER_TURN: usize = 16;
/// Under load that never lets up, this many turns have seen every connection.
const TURNS_TO_SETTLE: u32 = 256;
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// Asking the kernel for events takes as long as serving a ring, so it is done only this often between rings.
const EVENT_INTERVAL: Duration = Duration::from_micros(20);

/// What a wait has looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Looked {
    AtMemory,
    AtEverything,
}

pub struct EventLoop {
    poll: Poll,
    events: Events,
    listener: Listener,
    dispatcher: Dispatcher,
    commands: CommandReceiver,
    spinner: Spinner,
    /// The service's descriptors that are readable.
    ready: VecDeque<usize>,
    events_due_at: Time,
    accept_at: Time,
    /// The last try failed, and the log has been told.
    accept_failing: bool,
    sweep_connections_at: Time,
    sweep_replies_at: Time,
}

impl EventLoop {
    pub fn new(
        poll: Poll,
        listener: Listener,
        transport: &Transport,
        shared: Arc<Shared>,
        commands: CommandReceiver,
        report_every: u32,
    ) -> io::Result<Self> {
        poll.registry().register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)?;
        let context = Context {
            now: Time::now(),
            reply_cache: ReplyCache::new(sys::random_u64()),
            connections: Connections::new(poll.registry().try_clone()?, transport),
            scratch: Vec::new(),
        };
        Ok(Self {
            poll,
            events: Events::with_capacity(EVENTS_PER_POLL),
            listener,
            dispatcher: Dispatcher::new(context, shared, report_every),
            commands,
            spinner: Spinner::new(transport.poll),
            ready: VecDeque::new(),
            events_due_at: Time::ZERO,
            accept_at: Time::NEVER,
            accept_failing: false,
            sweep_connections_at: Time::NEVER,
            sweep_replies_at: Time::NEVER,
        })
    }

    pub fn run(mut self) {
        let mut due = Time::NEVER;
        // A server that was paused must read its sockets before it times anyone out.
        let (mut polling_since, mut full_turns) = (Time::ZERO, 0);
        loop {
            if full_turns == 0 {
                polling_since = self.dispatcher.context.now;
            }
            let Some(looked) = self.wait(due) else { continue };
            let now = Time::now();
            self.dispatcher.context.now = now;
            self.dispatcher.context.connections.poll_rings(now);
            crate::fault::Site::ServerThread.pass();
            if !self.events.is_empty() || self.dispatcher.context.connections.have_work() {
                self.plan_sweeps();
            }
            self.dispatcher.report_closed_connections();
            if looked == Looked::AtEverything {
                self.events_due_at = now + EVENT_INTERVAL;
                let seen_every_event = self.note_events();
                let seen_every_newcomer = self.accept();
                full_turns += 1;
                if (seen_every_event && seen_every_newcomer) || full_turns == TURNS_TO_SETTLE {
                    self.dispatcher.context.connections.polled(polling_since);
                    full_turns = 0;
                }
            }
            self.tell_service();
            if !self.obey_commands() {
                return self.send_last_replies();
            }
            self.read_connections();
            due = self.finish_turn();
        }
    }

    /// Polls, then sleeps, until there is work. `None` if the wait was interrupted.
    fn wait(&mut self, due: Time) -> Option<Looked> {
        let Self { poll, events, commands, spinner, .. } = self;
        let Dispatcher { context, handed_over, .. } = &mut self.dispatcher;
        let rings = context.connections.rings();
        let mut events_due_at = if rings.are_polled() { self.events_due_at } else { Time::ZERO };
        let has_news = || rings.have_unread() || !commands.is_empty();
        // A handler may need this very core.
        let is_eager = !mem::take(handed_over) && rings.are_polled() && rings.peer_is_elsewhere();
        events.clear();
        if due <= context.now
            || context.connections.have_work()
            || !self.ready.is_empty()
            || (is_eager && spinner.spin_eagerly(has_news))
        {
            if context.now < due.min(events_due_at) {
                return Some(Looked::AtMemory);
            }
            return poll.poll(events, Some(Duration::ZERO)).is_ok().then_some(Looked::AtEverything);
        }
        let found = spinner.spin_with(
            || rings.outlook(context.now),
            FirstPoll::AtOnce,
            || {
                if rings.are_polled() {
                    let now = Time::now();
                    if now < events_due_at {
                        return has_news().then_some(Looked::AtMemory);
                    }
                    events_due_at = now + EVENT_INTERVAL;
                }
                let polled = poll.poll(events, Some(Duration::ZERO)).is_ok();
                (polled && (!events.is_empty() || has_news())).then_some(Looked::AtEverything)
            },
        );
        if found.is_some() {
            return found;
        }
        context.connections.stop_polling_rings();
        commands.while_asleep(|| {
            let is_idle = commands.is_empty() && !context.connections.have_work();
            let timeout = if is_idle { due.timeout() } else { Some(Duration::ZERO) };
            poll.poll(events, timeout).is_ok().then_some(Looked::AtEverything)
        })
    }

    /// Queues the work that events call for. False if more events may be waiting.
    fn note_events(&mut self) -> bool {
        let context = &mut self.dispatcher.context;
        let mut polls = 1;
        loop {
            let mut count = 0;
            for event in &self.events {
                count += 1;
                match event.token() {
                    WAKER => {}
                    LISTENER => self.accept_at = context.now,
                    Token(key) if key & SERVICE_TOKEN_BIT != 0 => {
                        self.ready.push_back(key ^ SERVICE_TOKEN_BIT)
                    }
                    Token(id) => {
                        let hung_up = event.is_read_closed() || event.is_error();
                        if hung_up || event.is_readable() {
                            context.connections.became_readable(id as ConnectionId, hung_up);
                        }
                        if event.is_writable() {
                            context.connections.became_writable(id as ConnectionId);
                        }
                    }
                }
            }
            if count < EVENTS_PER_POLL {
                return true;
            }
            if polls == POLLS_PER_TURN || self.poll.poll(&mut self.events, Some(Duration::ZERO)).is_err() {
                return false;
            }
            polls += 1;
        }
    }

    /// False if the slice ended before the backlog did.
    fn accept(&mut self) -> bool {
        let context = &mut self.dispatcher.context;
        let slice = Slice::from(context.now);
        while self.accept_at <= context.now {
            let outcome = match self.listener.accept() {
                Ok(Accepted::Connection(stream, peer)) => context.add_connection(stream, peer),
                Ok(Accepted::Nothing) => Ok(()),
                Ok(Accepted::NoMore) => {
                    self.accept_at = Time::NEVER;
                    Ok(())
                }
                Err(cause) => Err(cause),
            };
            if let Err(cause) = &outcome {
                if !self.accept_failing {
                    log_later!(Warn, "cannot accept a connection: {cause}");
                }
                self.accept_at = context.now + ACCEPT_RETRY;
            }
            self.accept_failing = outcome.is_err();
            let now = Time::now();
            if slice.is_over_at(now) {
                context.now = now;
                break;
            }
        }
        self.accept_at > context.now
    }

    fn tell_service(&mut self) {
        let Dispatcher { context, service: Some(service), .. } = &mut self.dispatcher else { return };
        let slice = Slice::from(context.now);
        while !slice.is_over_at(context.now)
            && let Some(key) = self.ready.pop_front()
        {
            service.ready(context, key);
            context.now = Time::now();
        }
    }

    /// False once told to stop.
    fn obey_commands(&mut self) -> bool {
        let slice = Slice::from(self.dispatcher.context.now);
        while !slice.is_over_at(self.dispatcher.context.now)
            && let Some(command) = self.commands.next()
        {
            let Dispatcher { context, service, .. } = &mut self.dispatcher;
            match command {
                Command::Reply(call, Ok((status, body))) => {
                    context.reply_cache.reply(
                        context.now,
                        call,
                        status,
                        body.into(),
                        &mut context.connections,
                    );
                }
                Command::Reply(call, Err(error)) => context.fail(call, &error),
                Command::Attach(attached) => {
                    if attached.keeps_users_apart() {
                        context.reply_cache.check_identities();
                    }
                    *service = Some(attached);
                    self.dispatcher.procedures_changed();
                }
                Command::Tick => self.dispatcher.procedures_changed(),
                Command::Stop => return false,
            }
            self.dispatcher.context.now = Time::now();
            self.plan_sweeps();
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

    /// One read for each connection in a turn keeps a busy one from starving the rest of its class.
    fn read_connections(&mut self) {
        let dispatcher = &mut self.dispatcher;
        for class in CLASSES {
            let slice = Slice::from(dispatcher.context.now);
            for _ in 0..dispatcher.context.connections.waiting(class) {
                match dispatcher.context.connections.start_reading(class) {
                    Some((id, requests)) => dispatcher.serve(id, requests),
                    None => dispatcher.context.now = Time::now(),
                }
                dispatcher.report_closed_connections();
                if slice.is_over_at(dispatcher.context.now) {
                    break;
                }
            }
        }
    }

    /// Runs what is due, sends the replies, and returns when the next turn is due.
    fn finish_turn(&mut self) -> Time {
        let settled = self.dispatcher.context.connections.settled();
        self.sweep(settled);
        let dispatcher = &mut self.dispatcher;
        let mut due = dispatcher.retry_early_calls().min(dispatcher.retry_threads());
        dispatcher.report_closed_connections();
        if let Some(service) = &mut dispatcher.service {
            due = due.min(service.tick(&mut dispatcher.context, settled));
        }
        let now = Time::now();
        dispatcher.context.connections.flush(now, Slice::from(now));
        due.min(self.sweep_connections_at).min(self.sweep_replies_at).min(self.accept_at)
    }

    /// Whatever happens may leave something to clear up.
    fn plan_sweeps(&mut self) {
        let soon = self.dispatcher.context.now + SWEEP_INTERVAL;
        self.sweep_connections_at = self.sweep_connections_at.min(soon);
        self.sweep_replies_at = self.sweep_replies_at.min(soon);
    }

    fn sweep(&mut self, settled: Time) {
        let context = &mut self.dispatcher.context;
        if self.sweep_connections_at <= settled {
            let now = context.now;
            self.sweep_connections_at = match context.connections.sweep(settled, Slice::from(now)) {
                Swept::Partly => settled,
                Swept::ForNow => now + SWEEP_INTERVAL,
                Swept::Wholly => Time::NEVER,
            };
            // The clients of a connection that it closed have no event to their name.
            self.sweep_replies_at = self.sweep_replies_at.min(now + SWEEP_INTERVAL);
        }
        if self.sweep_replies_at <= settled {
            let next = context.reply_cache.sweep(context.now);
            self.sweep_replies_at =
                if next <= context.now { next } else { next.max(context.now + SWEEP_INTERVAL) };
            self.dispatcher.pass_on_notices();
        }
    }
}

#[cfg(test)]
mod tests;
