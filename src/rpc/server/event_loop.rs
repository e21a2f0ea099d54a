//! The server's one network thread: it accepts, reads, dispatches and writes.
//!
//! It works in turns. Each kind of work gets one slice of a turn, and what is left waits for the next.
//! A turn with one request reads the clock once. Only work that others wait behind is timed.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::commands::{self, NetworkCommand, WAKER};
use super::connection::ConnectionInput;
use super::connections::Connections;
use super::dispatch::Dispatcher;
use super::handlers::Handlers;
use super::listener::Listener;
use super::read_queue::CLASSES;
use super::service::SERVICE_TOKEN_BIT;
use super::settings::ListenSettings;
use crate::limits::{MAX_STALL, STOP_GRACE};
use crate::rpc::pool::ThreadPool;
use crate::rpc::transport::spin::{FirstPoll, Spinner};
use crate::sys::Time;

/// The share of a turn that one kind of work may take. A request may wait for two turns.
///
/// Work is measured in time, since one request can cost a thousand times another. Each kind does one
/// piece of work before it looks at the clock, so all make progress.
pub const SLICE: Duration = Duration::from_millis(1);
pub const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

const LISTENER: Token = Token(WAKER.0 - 1);
const EVENTS_PER_POLL: usize = 1024;
/// An event costs little to note, and a renewal may be behind those of a crowd that has died.
const POLLS_PER_TURN: usize = 16;
/// Under load that never lets up, this many turns have seen every connection.
const TURNS_TO_SETTLE: u32 = 256;
/// Asking the kernel for events takes as long as serving a ring, so it is done only this often between rings.
const EVENT_INTERVAL: Duration = Duration::from_micros(20);

pub struct EventLoop {
    poll: Poll,
    events: Events,
    listener: Listener,
    connections: Connections,
    dispatcher: Dispatcher,
    spinner: Spinner,
    accept_at: Time,
    sweep_at: Time,
    events_due_at: Time,
    /// A server that was paused must read its sockets before it times anyone out. It began to at this time, and
    /// has asked for events in so many turns since.
    settling: (Time, u32),
    /// A call has gone to the pool in this turn.
    handed_over: bool,
}

impl EventLoop {
    /// Boxed, since each move would take more of the caller's stack, which may be only 32 KiB.
    pub fn new(
        listener: Listener,
        settings: &ListenSettings,
        pool: ThreadPool,
    ) -> io::Result<(Box<Self>, Arc<Handlers>)> {
        let poll = Poll::new()?;
        poll.registry().register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)?;
        let (sender, receiver) = commands::channel(poll.registry())?;
        let handlers = Arc::new(Handlers::new(sender, pool));
        let connections = Connections::new(poll.registry().try_clone()?, &settings.transport);
        let event_loop = Box::new(Self {
            poll,
            events: Events::with_capacity(EVENTS_PER_POLL),
            listener,
            connections,
            dispatcher: Dispatcher::new(receiver, handlers.clone(), settings),
            spinner: Spinner::new(settings.transport.poll),
            accept_at: Time::NEVER,
            sweep_at: Time::NEVER,
            events_due_at: Time::ZERO,
            settling: (Time::ZERO, 0),
            handed_over: false,
        });
        Ok((event_loop, handlers))
    }

    pub fn run(&mut self) {
        let mut due = Time::NEVER;
        while !self.dispatcher.is_stopped() {
            due = self.turn(due);
        }
        // An inline handler that has stopped its server replies after that.
        self.dispatcher.obey_commands(&mut self.connections, Time::NEVER);
        // A bulky reply does not fit the socket at once, and closing would cut it short.
        let until = Time::now() + MAX_STALL;
        while self.connections.flush_remaining() && Time::now() < until {
            let polled = self.poll.poll(&mut self.events, until.min(Time::now() + STOP_GRACE).timeout());
            if polled.is_ok() && self.events.is_empty() {
                return;
            }
        }
    }

    /// Waits for work, at most until `due`, and does it. Returns when the next turn is due.
    #[inline(always)]
    pub fn turn(&mut self, due: Time) -> Time {
        let started = self.connections.now();
        let has_events = self.wait(due);
        crate::fault::Site::ServerThread.pass();
        self.connections.poll_rings(started);
        let seen_every_event = has_events && self.note_events();
        let has_only_one_read = self.connections.read_queue().total() == 1
            && started < self.chores_at()
            && !self.dispatcher.commands().have_come();
        if !has_only_one_read {
            self.do_chores();
        }
        self.read_connections();
        if has_events {
            self.events_due_at = self.connections.now() + EVENT_INTERVAL;
            self.settle(started, seen_every_event && self.accept_at > self.connections.now());
        }
        let due = self.dispatcher.tick_service(&mut self.connections);
        self.connections.flush(None);
        due.min(self.chores_at())
    }

    /// Polls, then sleeps, until there is work. False if it has only looked at memory, or was interrupted.
    #[inline(always)]
    fn wait(&mut self, due: Time) -> bool {
        self.events.clear();
        if due <= self.connections.now() || self.connections.have_work() {
            return self.look_at_once(due);
        }
        if self.spinner.is_enabled()
            && let Some(has_events) = self.spin(due)
        {
            return has_events;
        }
        let (connections, commands) = (&mut self.connections, self.dispatcher.commands());
        connections.poll_rings(Time::NEVER);
        let timeout = if connections.have_work() || !commands.fall_asleep() {
            Some(Duration::ZERO)
        } else {
            (due != Time::NEVER).then(|| due - connections.now())
        };
        let polled = self.poll.poll(&mut self.events, timeout);
        commands.get_up();
        polled.is_ok()
    }

    fn look_at_once(&mut self, due: Time) -> bool {
        if self.connections.rings().are_polled() && self.connections.now() < due.min(self.events_due_at) {
            return false;
        }
        self.poll.poll(&mut self.events, Some(Duration::ZERO)).is_ok()
    }

    /// `None` if it is time to sleep.
    fn spin(&mut self, due: Time) -> Option<bool> {
        let (commands, rings) = (self.dispatcher.commands(), self.connections.rings());
        let has_news = || rings.have_unread() || commands.have_come();
        // Else clients on other cores would keep this thread busy, and one that shares its core would starve.
        let first = if rings.have_client_here() { FirstPoll::AfterYield } else { FirstPoll::AtOnce };
        // A handler may need this very core too.
        let is_eager = rings.are_polled() && first == FirstPoll::AtOnce && !self.handed_over;
        if is_eager && self.spinner.spin_eagerly(has_news) {
            return Some(self.look_at_once(due));
        }
        let mut events_due_at = self.events_due_at;
        self.spinner.spin(first, || {
            if rings.are_polled() {
                let now = Time::now();
                if now < events_due_at {
                    return has_news().then_some(false);
                }
                events_due_at = now + EVENT_INTERVAL;
            }
            let polled = self.poll.poll(&mut self.events, Some(Duration::ZERO)).is_ok();
            (polled && (!self.events.is_empty() || has_news())).then_some(true)
        })
    }

    /// Queues the work that events call for. False if more events may be waiting.
    #[inline(always)]
    fn note_events(&mut self) -> bool {
        let (connections, mut polls) = (&mut self.connections, 1);
        loop {
            let mut count = 0;
            for event in &self.events {
                count += 1;
                match event.token() {
                    Token(slot) if slot < SERVICE_TOKEN_BIT => {
                        let hung_up = event.is_read_closed() || event.is_error();
                        if hung_up || event.is_readable() {
                            connections.became_readable(slot, hung_up);
                        }
                        if event.is_writable() {
                            connections.became_writable(slot);
                        }
                    }
                    WAKER => {}
                    LISTENER => self.accept_at = Time::ZERO,
                    Token(key) => self.dispatcher.queue(NetworkCommand::Ready(key ^ SERVICE_TOKEN_BIT)),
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

    /// For a turn that has asked for events.
    #[inline]
    fn settle(&mut self, started: Time, has_seen_everyone: bool) {
        let (since, turns) = &mut self.settling;
        if *turns == 0 {
            *since = started;
        }
        *turns += 1;
        if has_seen_everyone || *turns == TURNS_TO_SETTLE {
            self.connections.all_were_polled(*since);
            *turns = 0;
        }
    }

    fn chores_at(&self) -> Time {
        self.accept_at.min(self.sweep_at).min(self.dispatcher.retry_at())
    }

    /// A slice of each that is due, and of the commands. They come before the requests, so that
    /// a lock is not handed to a waiter that has died.
    #[inline(never)]
    fn do_chores(&mut self) {
        let (connections, dispatcher) = (&mut self.connections, &mut self.dispatcher);
        connections.read_clock();
        if connections.have_work() || dispatcher.commands().have_come() {
            plan_sweep(&mut self.sweep_at, connections.now());
        }
        dispatcher.report_closed_connections(connections);
        if self.accept_at <= connections.now() {
            self.accept_at = self.listener.accept_some(connections);
            connections.read_clock();
        }
        let settled = connections.read_queue().settled();
        if self.sweep_at <= settled {
            let next =
                connections.sweep(settled, connections.now() + SLICE).min(dispatcher.sweep(connections));
            if next > connections.now() {
                self.sweep_at = next.max(connections.now() + SWEEP_INTERVAL);
            }
            connections.read_clock();
        }
        dispatcher.retry(connections.now());
        dispatcher.obey_commands(connections, connections.now() + SLICE);
    }

    /// One read for each connection in a turn keeps a busy one from starving the rest of its class.
    #[inline]
    fn read_connections(&mut self) {
        self.handed_over = false;
        self.dispatcher.report_closed_connections(&mut self.connections);
        let is_crowded = self.connections.read_queue().total() > 1;
        for &class in &CLASSES {
            let began = self.connections.now();
            for _ in 0..self.connections.read_queue().len(class) {
                match self.connections.start_reading(class) {
                    Some(input) => self.serve(input, is_crowded),
                    None => self.connections.read_clock(),
                }
                plan_sweep(&mut self.sweep_at, self.connections.now());
                self.dispatcher.report_closed_connections(&mut self.connections);
                if is_crowded && self.connections.now() >= began + SLICE {
                    break;
                }
            }
        }
    }

    /// Serves one connection's frames for at most a slice.
    #[inline]
    fn serve(&mut self, mut input: Box<ConnectionInput>, is_crowded: bool) {
        let connections = &mut self.connections;
        let (id, read_at, mut took) = (input.link.id, connections.now(), None);
        loop {
            match input.inbox.next_frame() {
                Ok(Some(frame)) => {
                    self.handed_over |= self.dispatcher.frame(connections, &mut input.link, frame)
                }
                Ok(None) => break,
                Err(error) => break connections.refuse(id, &error),
            }
            if input.inbox.is_empty() && !is_crowded {
                took = Some(connections.now() - read_at);
                break;
            }
            connections.read_clock();
            took = Some(connections.now() - read_at);
            // Closing can happen in the middle, and then the client sends the rest again.
            if took >= Some(SLICE) || !connections.takes_requests(id) {
                break;
            }
        }
        connections.finish_reading(input, took, self.handed_over);
    }

    #[cfg(test)]
    pub fn has_work(&self) -> bool {
        self.connections.have_work() || self.dispatcher.commands().have_come()
    }

    #[cfg(test)]
    pub fn parts(&mut self) -> (&mut Connections, &Dispatcher) {
        (&mut self.connections, &self.dispatcher)
    }
}

/// Whatever happens may leave something to clear up. An idle server plans nothing, and so sleeps on.
#[inline]
fn plan_sweep(sweep_at: &mut Time, now: Time) {
    *sweep_at = (now + SWEEP_INTERVAL).min(*sweep_at);
}

#[cfg(test)]
mod tests;
