//! Joins a client's parts under one mutex, and carries out the session's outputs on whichever
//! thread produced them. Nothing blocks, runs the program's code, or writes to the log while it has that mutex.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::callbacks::{CallbackFn, Callbacks};
use super::results::ResultQueue;
use super::schedule::LeaseSchedule;
use super::search::ServerSearch;
use super::session::{
    Asker, CallTag, Callback, ClientSession, Done, DueCallback, EndCause, Op, Recipient, RequestId, errors,
};
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::Encode;
use crate::rpc::client::Ticket;
use crate::rpc::client::shared_connection::{
    Connection, Guarded, Locked, Receiver, SharedConnection, WaitRole, WakeKey,
};
use crate::rpc::protocol::wire::Answer;
use crate::sys::{ThreadId, Time, log_later};
use crate::{Error, ErrorKind, Result};

/// How long closing waits for the server to confirm; past it, the lease frees the locks.
pub const CLOSE_TIME: Duration = Duration::from_secs(2);

/// Above every request's id, so a caller that waits is asked to read before the lease thread is.
pub const LEASE_THREAD: WakeKey = WakeKey(u64::MAX);
pub const SEARCH_THREAD: WakeKey = WakeKey(u64::MAX - 1);

/// What a client's threads share.
pub type SharedDriver = SharedConnection<Driver>;

/// See [`Client::set_wait_hook`](super::Client::set_wait_hook).
type WaitHook = fn() -> Option<Duration>;

type LockFn = dyn Fn(&Name, u64) + Send + Sync;

pub struct Driver {
    pub session: ClientSession,
    pub search: ServerSearch,
    pub results: ResultQueue,
    pub callbacks: Callbacks,
    pub schedule: LeaseSchedule,
    /// With how long a wait lasts before its first call.
    wait_hook: Option<(Duration, WaitHook)>,
    /// Threads in `await_until`, which look again after every change. Each has a lower key than the last.
    watchers: Vec<WakeKey>,
    /// The program's threads that are inside the return callback, once for each call.
    flushing: Vec<ThreadId>,
    /// Of any blocking acquire.
    longest_wait: Duration,
    /// Calls that the channel would not begin, until the session has finished advancing.
    refused: Vec<(CallTag, Error)>,
    is_following_up: bool,
    /// The client's threads are to end, and no answer will be read.
    is_stopped: bool,
}

impl Receiver for Driver {
    type Purpose = CallTag;

    #[inline]
    fn receive(
        &mut self,
        connection: &mut Connection<CallTag>,
        _: Ticket,
        tag: CallTag,
        answer: Result<Answer<'_>>,
    ) {
        self.session.receive(connection.channel.now(), tag, answer);
        self.pump(connection);
    }

    #[cold]
    fn connection_down(&mut self, connection: &mut Connection<CallTag>) {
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
            flushing: Vec::new(),
            longest_wait: Duration::MAX,
            refused: Vec::new(),
            is_following_up: false,
            is_stopped: false,
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn set_wait_hook(&mut self, first: Duration, hook: WaitHook) {
        self.wait_hook = Some((first, hook));
    }

    /// For one that its thread waits for. Returns how long it may.
    #[inline]
    pub fn admit_acquire(&self, timeout: Duration) -> Result<Duration> {
        crate::fault::Site::Acquire.pass();
        self.callbacks.check_room()?;
        Ok(timeout.min(self.longest_wait))
    }

    /// For a request that no thread waits for.
    pub fn check_room_to_start(&self) -> Result<()> {
        self.session.server().check_extended()?;
        if self.session.ops().len() + self.results.queued() >= MAX_WAITERS_PER_CLIENT {
            let cause = format!("{MAX_WAITERS_PER_CLIENT} requests are waiting or uncollected, the limit");
            return Err(ErrorKind::Limit.because(cause));
        }
        self.callbacks.check_room()
    }

    /// What the search has found, or else the connection.
    #[cold]
    pub fn cause_of_silence(&self, connection: &Connection<CallTag>) -> Error {
        let channel = &connection.channel;
        self.search.failure().cloned().unwrap_or_else(|| {
            ErrorKind::Timeout.because(format!("{}: {}", channel.endpoint(), channel.cause_of_silence()))
        })
    }

    /// After a panic nothing renews the lease, so every lock is lost.
    pub fn fail_closed(&mut self) {
        self.session.end(Time::now(), EndCause::Panicked);
        while let Some(due) = self.session.next_callback() {
            if due.callback == Callback::Loss {
                self.callbacks.run(&DueCallback { gives_back: false, ..due });
            }
        }
        while let Some((id, recipient, result)) = self.session.next_result() {
            self.results.deliver(id, recipient, result);
        }
        self.results.ready().set(true);
    }

    /// Carries out what follows from an input.
    #[inline(never)]
    fn pump(&mut self, connection: &mut Connection<CallTag>) {
        self.session.advance(connection.channel.now(), &mut |tag, procedure, arguments: &dyn Encode| {
            if let Err(error) = connection.channel.begin(tag, procedure, arguments, Time::NEVER) {
                self.refused.push((tag, error));
            }
        });
        while let Some((id, recipient, mut result)) = self.session.next_result() {
            if let Err(error) = &mut result {
                self.add_cause_of_silence(connection, error);
            }
            self.results.deliver(id, recipient, result);
            connection.wake(WakeKey(id.0));
        }
        if self.must_follow_up() {
            return self.follow_up(connection);
        }
        self.follow_connection(connection);
        for &watcher in &self.watchers {
            connection.wake(watcher);
        }
    }

    /// Fails the calls that were refused, and queues the callbacks. Both may be inputs in their turn.
    #[cold]
    fn follow_up(&mut self, connection: &mut Connection<CallTag>) {
        // A whole line of acquires can be refused one after another, so the outermost call takes every round.
        // A loop around `pump` would cost each pair some twenty instructions.
        if std::mem::replace(&mut self.is_following_up, true) {
            return;
        }
        let now = connection.channel.now();
        while self.must_follow_up() {
            for (tag, error) in std::mem::take(&mut self.refused) {
                self.session.receive(now, tag, Err(error));
            }
            while let Some(due) = self.session.next_callback() {
                if !self.callbacks.run(&due) && due.gives_back {
                    let _ = self.session.give_back(now, &[(due.name, due.token)], Recipient::Nobody);
                }
                if self.callbacks.pool(due.callback).is_short_of_threads() {
                    connection.wake(LEASE_THREAD);
                }
            }
            self.pump(connection);
        }
        self.is_following_up = false;
    }

    #[inline]
    fn must_follow_up(&self) -> bool {
        !self.refused.is_empty() || self.session.holds().has_callbacks()
    }

    /// Sees to it that the lease thread is there when it is needed.
    #[inline(always)]
    fn follow_connection(&mut self, connection: &mut Connection<CallTag>) {
        self.session.set_down_since(connection.channel.trouble().map(|trouble| trouble.since));
        if connection.channel.needs_reader() && self.schedule.stop_standing_back() {
            connection.wake(LEASE_THREAD);
        }
        if self.schedule.bring_forward(self.session.next_deadline()) {
            connection.wake(LEASE_THREAD);
        }
    }

    #[cold]
    fn add_cause_of_silence(&self, connection: &Connection<CallTag>, error: &mut Error) {
        if matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Unreachable) {
            *error = error.kind().because(format!("{error}: {}", self.cause_of_silence(connection)));
        }
    }
}

pub fn set_callback(shared: &Arc<SharedDriver>, kind: Callback, run: Box<LockFn>) -> Result<()> {
    let client = Arc::downgrade(shared);
    let function: CallbackFn = Arc::new(move |DueCallback { callback, name, token, gives_back }| {
        // A flush that waited its turn must not start once its lock is lost.
        let is_due = *callback == Callback::Loss
            || drive_if_alive(&client, &|session, now| {
                session.check(now, name, Asker::here(Some(*token))).is_ok()
            });
        if is_due && catch_unwind(AssertUnwindSafe(|| run(name, token.0))).is_err() {
            log_later!(Error, "a callback for lock {name} panicked");
        }
        if *gives_back {
            let grant = [(name.clone(), *token)];
            drive_if_alive(&client, &|session, now| {
                session.give_back(now, &grant, Recipient::Nobody).is_ok()
            });
        }
    });
    let mut state = shared.lock()?;
    if kind == Callback::Loss || state.user.session.lease().caches() {
        state.user.callbacks.pool(kind).reserve_thread()?;
        state.user.session.expect(kind);
    }
    let _replaced = state.user.callbacks.set(kind, function);
    drop(state);
    Ok(())
}

fn drive_if_alive(client: &Weak<SharedDriver>, input: &dyn Fn(&mut ClientSession, Time) -> bool) -> bool {
    client.upgrade().is_some_and(|shared| shared.lock().is_ok_and(|mut state| state.drive(input)))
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
                self.wait(WakeKey(id.0), WaitRole::Caller, hook_at)?;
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

    /// The lease thread reads for a request that no caller waits for, and may be standing back.
    pub fn read_for(&mut self, id: RequestId) {
        let is_awaited = self.user.session.ops().get(id).is_some_and(|op| !op.recipient.is_nobody());
        if is_awaited && self.user.schedule.start_reading() {
            self.connection.wake(LEASE_THREAD);
        }
    }

    /// False if none of them was waiting.
    pub fn cancel_each(&mut self, matches: &dyn Fn(&Op) -> bool) -> bool {
        self.drive(|session, now| {
            let mut was_waiting = false;
            for id in session.ops().select(matches) {
                was_waiting |= session.cancel(now, id).is_ok();
            }
            was_waiting
        })
    }

    /// Runs the return callback on this thread, without the client's mutex.
    pub fn flush(&mut self, grants: &[(Name, Token)]) -> Result<()> {
        let Some(function) = self.user.callbacks.function(Callback::Return) else { return Ok(()) };
        let thread = ThreadId::current();
        self.user.flushing.push(thread);
        self.unlocked(move || {
            for (name, token) in grants.iter().cloned() {
                function(&DueCallback { callback: Callback::Return, name, token, gives_back: false });
            }
        })?;
        let index = self.user.flushing.iter().position(|&other| other == thread);
        self.user.flushing.swap_remove(index.expect("a flush ends on the thread that began it"));
        // A close may be waiting for this.
        self.drive(|_, _| ());
        Ok(())
    }

    /// Gives up everything in the right order: flushes first, then the locks go, then the threads.
    pub fn close(&mut self, patience: Duration) -> Result<()> {
        if self.user.session.holds().flushes() {
            // A flush may still acquire, but it may want a lock that only the close will free.
            self.user.longest_wait = CLOSE_TIME;
            self.cancel_each(&|op| op.recipient.thread().is_some());
            let in_use = self.drive(|session, now| {
                session.wind_down(now, now);
                session.take_over()
            });
            self.flush(&in_use)?;
            let (pool, closer) = (self.user.callbacks.pool(Callback::Return).clone(), ThreadId::current());
            self.unlocked(|| pool.stop(Duration::MAX))?;
            self.await_until(Time::NEVER, &|driver| driver.flushing.iter().all(|&thread| thread == closer))?;
        }
        self.drive(|session, now| session.end(now, EndCause::Closed));
        self.await_until(Time::now() + patience, &|driver| !driver.session.is_winding_down(Time::now()))?;
        let Guarded { connection, user } = &mut **self;
        user.is_stopped = true;
        for key in user.session.ops().iter().map(|op| WakeKey(op.id.0)).chain([LEASE_THREAD, SEARCH_THREAD]) {
            connection.wake(key);
        }
        Ok(())
    }

    /// Waits until `done`, or until the time runs out.
    pub fn await_until(&mut self, until: Time, done: &dyn Fn(&Driver) -> bool) -> Result<()> {
        let key = WakeKey(self.user.watchers.last().unwrap_or(&SEARCH_THREAD).0 - 1);
        self.user.watchers.push(key);
        while !done(&self.user) && self.connection.channel.now() < until {
            self.wait(key, WaitRole::Listener, until)?;
        }
        self.user.watchers.retain(|&other| other != key);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lock::client::session::{Binding, Postponed};
    use crate::lock::client::settings::ClientSettings;
    use crate::lock::protocol::messages::{OK, Term};
    use crate::lock::protocol::name::Mode;
    use crate::rpc::client::channel::Channel;

    #[test]
    fn a_full_line_of_acquires_that_are_refused_in_turn_needs_no_deep_stack() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut settings =
            ClientSettings::parse(&format!("{}?cache=on&lease=1h", silent.local_addr().unwrap())).unwrap();
        let host = settings.host(&settings.endpoints[0].clone(), Duration::MAX).unwrap();
        let mut channel = Channel::probe(host, &settings.transport).unwrap();
        while channel.begin(CallTag::default(), 0, &(), Time::NEVER).is_ok() {}

        let now = Time::now();
        let mut session = ClientSession::new(now, settings.session, None, Postponed::new());
        session.connect(now, Binding::Extended { term: Term(1) });
        for _ in 0..MAX_WAITERS_PER_CLIENT {
            session
                .acquire(now, &[(7.into(), Mode::Exclusive)], None, Duration::MAX, Recipient::Queue)
                .unwrap();
        }
        let (open, ..) = session.take_calls(now)[0];
        session.receive(now, open, Ok(Answer { status: OK, body: &1u64.to_be_bytes() }));
        let (first_in_line, ..) = session.take_calls(now)[0];

        let driver = Driver::new(session, ServerSearch::new(settings.endpoints, None));
        let shared = SharedDriver::new(channel, driver).unwrap();
        let mut state = shared.lock().unwrap();
        state.drive(|session, now| session.receive(now, first_in_line, Err(ErrorKind::Limit.into())));
        assert_eq!(state.user.results.queued(), MAX_WAITERS_PER_CLIENT);
        assert!(state.user.session.lease().is_open());
    }
}
