//! Joins a client's parts under one mutex, and carries out the session's outputs on whichever
//! thread produced them. Nothing here blocks, runs the program's code, or writes to the log.

use std::time::Duration;

use super::callbacks::{Callbacks, Holder};
use super::results::ResultQueue;
use super::schedule::LeaseSchedule;
use super::search::ServerSearch;
use super::session::{Asker, Callback, ClientSession, Done, DueCallback, Recipient, RequestId, Tag, errors};
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::Encode;
use crate::rpc::client::Ticket;
use crate::rpc::client::shared_connection::{
    Connection, Guarded, Locked, Receiver, Role, SharedConnection, WakeKey,
};
use crate::rpc::protocol::wire::Answer;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// Above every request's id, so a caller that waits is asked to read before the lease thread is.
pub const LEASE_THREAD: WakeKey = WakeKey(u64::MAX);
pub const SEARCH_THREAD: WakeKey = WakeKey(u64::MAX - 1);

/// What a client's threads share.
pub type SharedDriver = SharedConnection<Driver>;

/// See [`Client::set_wait_hook`](super::Client::set_wait_hook).
pub type WaitHook = fn() -> Option<Duration>;

pub struct Driver {
    pub session: ClientSession,
    pub search: ServerSearch,
    pub results: ResultQueue,
    pub callbacks: Callbacks,
    pub schedule: LeaseSchedule,
    /// With how long a wait lasts before its first call.
    pub wait_hook: Option<(Duration, WaitHook)>,
    /// Threads in `await_until`, which look again after every change.
    watchers: Vec<WakeKey>,
    /// Calls that the channel would not begin, until the session has finished advancing.
    refused: Vec<(Tag, Error)>,
    /// The client's threads are to end, and no answer will be read.
    is_stopped: bool,
}

impl Receiver for Driver {
    type Purpose = Tag;

    #[inline]
    fn receive(&mut self, connection: &mut Connection<Tag>, _: Ticket, tag: Tag, answer: Result<Answer<'_>>) {
        self.session.receive(connection.channel.now(), tag, answer);
        self.pump(connection);
    }

    #[cold]
    fn connection_down(&mut self, connection: &mut Connection<Tag>) {
        self.follow_connection(connection);
    }
}

impl Driver {
    pub fn new(session: ClientSession, search: ServerSearch) -> Self {
        Self {
            session,
            search,
            results: ResultQueue::default(),
            callbacks: Callbacks::new(),
            schedule: LeaseSchedule::default(),
            wait_hook: None,
            watchers: Vec::new(),
            refused: Vec::new(),
            is_stopped: false,
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// For a request that no thread waits for.
    pub fn check_room_to_start(&self) -> Result<()> {
        if self.session.ops().len() + self.results.queued() >= MAX_WAITERS_PER_CLIENT {
            let cause = format!("{MAX_WAITERS_PER_CLIENT} requests are waiting or uncollected, the limit");
            return Err(ErrorKind::Limit.because(cause));
        }
        self.callbacks.check_room()
    }

    /// What the search has found, or else the connection.
    #[cold]
    pub fn cause_of_silence(&self, connection: &Connection<Tag>) -> Error {
        let channel = &connection.channel;
        self.search.failure().cloned().unwrap_or_else(|| {
            ErrorKind::Timeout.because(format!("{}: {}", channel.endpoint(), channel.cause_of_silence()))
        })
    }

    /// After a panic nothing renews the lease, so every lock is lost.
    pub fn fail_closed(&mut self) {
        self.session.leased.fail_closed();
        while let Some(due) = self.session.next_callback() {
            if due.callback == Callback::Loss {
                self.callbacks.run(&DueCallback { gives_back: false, ..due });
            }
        }
        while let Some((_, recipient, result)) = self.session.next_result() {
            if let Recipient::Listener(listener) = recipient {
                listener(result.map(Done::token));
            }
        }
        self.results.wake_event_loop();
    }

    #[inline]
    fn pump(&mut self, connection: &mut Connection<Tag>) {
        while !self.carry_out(connection) {}
    }

    /// False if that gave the session another input. Inside its loop, it would set up every rare case first.
    #[inline(never)]
    fn carry_out(&mut self, connection: &mut Connection<Tag>) -> bool {
        let (now, mut has_had_input) = (connection.channel.now(), false);
        self.session.advance(now, &mut |tag, procedure, arguments: &dyn Encode| {
            if let Err(error) = connection.channel.begin(tag, procedure, arguments, Time::NEVER) {
                self.refused.push((tag, error));
            }
        });
        if !self.refused.is_empty() {
            self.fail_refused(now);
            return false;
        }
        while let Some(due) = self.session.next_callback() {
            self.call_back(connection, due);
            has_had_input = true;
        }
        while let Some((id, recipient, result)) = self.session.next_result() {
            self.deliver(connection, id, recipient, result);
        }
        if has_had_input {
            return false;
        }
        self.follow_connection(connection);
        for &watcher in &self.watchers {
            connection.wake(watcher);
        }
        true
    }

    #[cold]
    fn fail_refused(&mut self, now: Time) {
        for (tag, error) in std::mem::take(&mut self.refused) {
            self.session.receive(now, tag, Err(error));
        }
    }

    /// Sees to it that the lease thread is there when it is needed.
    #[inline(always)]
    fn follow_connection(&mut self, connection: &mut Connection<Tag>) {
        self.session.leased.set_down_since(connection.channel.trouble().map(|trouble| trouble.since));
        if connection.channel.needs_reader() && self.schedule.stop_standing_back() {
            connection.wake(LEASE_THREAD);
        }
        if self.schedule.bring_forward(self.session.leased.next_deadline()) {
            connection.wake(LEASE_THREAD);
        }
    }

    #[inline]
    fn deliver(
        &mut self,
        connection: &mut Connection<Tag>,
        id: RequestId,
        to: Recipient,
        mut result: Result<Done>,
    ) {
        if let Err(error) = &mut result {
            self.add_cause_of_silence(connection, error);
        }
        match to {
            Recipient::Thread(waiting) => {
                self.results.leave_for(waiting.thread, id, result);
                connection.wake(WakeKey(id.0));
            }
            Recipient::Queue => self.results.queue(id, result.map(Done::token)),
            Recipient::Listener(listener) => listener(result.map(Done::token)),
            Recipient::Nobody => {}
        }
    }

    #[cold]
    fn add_cause_of_silence(&self, connection: &Connection<Tag>, error: &mut Error) {
        if matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Unreachable) {
            *error = error.kind().because(format!("{error}: {}", self.cause_of_silence(connection)));
        }
    }

    #[inline(never)]
    fn call_back(&mut self, connection: &mut Connection<Tag>, due: DueCallback) {
        if !self.callbacks.run(&due) && due.gives_back {
            let _ =
                self.session.give_back(connection.channel.now(), &[(due.name, due.token)], Recipient::Nobody);
        }
        if self.callbacks.is_short_of_threads() {
            connection.wake(LEASE_THREAD);
        }
    }
}

impl Holder for SharedDriver {
    fn holds(&self, name: &Name, token: Token) -> bool {
        let asker = Asker::here(Some(token));
        self.lock().is_ok_and(|mut state| state.drive(|session, now| session.check(now, name, asker)).is_ok())
    }

    fn give_back(&self, name: Name, token: Token) {
        if let Ok(mut state) = self.lock() {
            let _ = state.drive(|session, now| session.give_back(now, &[(name, token)], Recipient::Nobody));
        }
    }
}

impl Locked<'_, Driver> {
    /// Gives the session an input, and carries out what follows.
    #[inline]
    pub fn drive<T>(&mut self, input: impl FnOnce(&mut ClientSession, Time) -> T) -> T {
        let Guarded { connection, user } = &mut **self;
        let result = input(&mut user.session, connection.channel.now());
        user.pump(connection);
        result
    }

    /// Waits for the result of a request whose recipient is this thread.
    #[inline(always)]
    pub fn await_result(&mut self, id: RequestId) -> Result<Done> {
        let Guarded { connection, user } = &mut **self;
        if let Some(result) = user.results.take_awaited(id) {
            return result;
        }
        if user.schedule.caller_waits() {
            connection.wake(LEASE_THREAD);
        }
        let mut hook_at = user.wait_hook.map_or(Time::NEVER, |(first, _)| connection.channel.now() + first);
        while !self.user.is_stopped {
            if hook_at <= self.connection.channel.now() {
                hook_at = self.call_hook(id)?;
            } else {
                self.wait(WakeKey(id.0), Role::Caller, hook_at)?;
            }
            if let Some(result) = self.user.results.take_awaited(id) {
                return result;
            }
        }
        Err(errors::closed())
    }

    /// Returns when to call it again.
    #[cold]
    fn call_hook(&mut self, id: RequestId) -> Result<Time> {
        let (_, hook) = self.user.wait_hook.expect("a hook is never taken away");
        if let Some(pause) = self.unlocked(hook)? {
            return Ok(self.connection.channel.now() + pause);
        }
        // What can be cancelled is still waited for, since its result may be a grant. The rest carries on alone.
        let carries_on = self.drive(|session, now| match session.cancel(now, id) {
            Err(error) if error.kind() == ErrorKind::NotFound => !session.disown(now, id).is_nobody(),
            _ => false,
        });
        if carries_on {
            Err(ErrorKind::Cancelled.because("the wait was interrupted"))
        } else {
            Ok(Time::NEVER)
        }
    }

    /// Waits until `done`, or until the time runs out.
    pub fn await_until(&mut self, until: Time, done: &dyn Fn(&Driver) -> bool) -> Result<()> {
        let key = WakeKey(self.drive(|session, now| session.new_id(now)).0);
        self.user.watchers.push(key);
        while !done(&self.user) && self.connection.channel.now() < until {
            self.wait(key, Role::Listener, until)?;
        }
        self.user.watchers.retain(|&other| other != key);
        Ok(())
    }

    /// Ends the client's threads, and every wait.
    pub fn stop(&mut self) {
        let Guarded { connection, user } = &mut **self;
        user.is_stopped = true;
        for key in user.session.ops().iter().map(|op| WakeKey(op.id.0)).chain([LEASE_THREAD, SEARCH_THREAD]) {
            connection.wake(key);
        }
    }
}
