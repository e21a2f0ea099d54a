//! Many threads on one channel, with no thread of its own: of those that wait, one reads for
//! all and the others sleep. A lone caller thus reads its own reply, and nobody is woken.
//!
//! They share writes too. While callers that have been woken are yet to run, a new call is only
//! queued, and the last of those callers sends them all.

use std::collections::BTreeMap;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};

use smallvec::SmallVec;

use super::calls::Tag;
use super::channel::Channel;
use crate::rpc::protocol::wire::Answer;
use crate::rpc::transport::spin::{FirstPoll, Spinner};
use crate::sys::{self, Event, Origin, Time};
use crate::{Error, ErrorKind, Result};

/// Names a waiting thread, so that it can be woken. Lower keys are asked to read first.
pub type Key = u64;

/// The state above the channel. It gets each call's end once, on whichever thread reads it.
pub trait Receiver {
    fn receive(&mut self, connection: &mut Connection, tag: Tag, answer: Result<Answer<'_>>);

    /// The connection is down, and calls wait for it.
    fn connection_down(&mut self, _connection: &mut Connection) {}
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Expects a reply soon, so it polls before it sleeps.
    Caller,
    /// Reads when nobody else does, without polling.
    Listener,
    /// Never reads.
    Bystander,
}

struct Sleeper {
    alarm: Arc<Alarm>,
    role: Role,
    /// It has stopped polling the alarm, and needs the condvar.
    is_asleep: bool,
}

#[derive(Default)]
struct Alarm {
    /// Written with the state locked.
    woken: AtomicBool,
    condvar: Condvar,
}

impl Alarm {
    fn has_rung(&self) -> bool {
        self.woken.load(Ordering::Relaxed)
    }
}

/// The channel, and the threads that wait on it.
pub struct Connection {
    pub channel: Channel,
    /// The reading thread, and whether it has been woken.
    reader: Option<(Key, bool)>,
    /// The reader has let go of the state, so it must be interrupted to learn of a change.
    reader_is_away: bool,
    sleepers: BTreeMap<Key, Sleeper>,
    /// Each will take the state soon, and so can send what is queued.
    woken_callers: usize,
    /// Notified once the state is unlocked, since a thread that woke before would only wait for that.
    to_notify: SmallVec<[Arc<Alarm>; 2]>,
    spare_alarms: Vec<Arc<Alarm>>,
    /// For callers that wait while another reads.
    spinner: Spinner,
    broken: bool,
}

impl Connection {
    /// Ends the thread's `wait`. If it is not waiting, nothing happens.
    pub fn wake(&mut self, key: Key) {
        match (&mut self.reader, self.sleepers.get_mut(&key)) {
            (Some((reader, woken)), _) if *reader == key => {
                *woken = true;
                if self.reader_is_away {
                    self.channel.disturb();
                }
            }
            (_, Some(sleeper)) if !sleeper.alarm.has_rung() => {
                sleeper.alarm.woken.store(true, Ordering::Relaxed);
                if sleeper.is_asleep {
                    self.to_notify.push(sleeper.alarm.clone());
                }
                self.woken_callers += usize::from(sleeper.role == Role::Caller);
                self.channel.defer_sends(self.woken_callers > 0);
            }
            _ => {}
        }
    }

    /// Puts another channel in place. The old one's calls are never answered.
    pub fn replace_channel(&mut self, channel: Channel) {
        self.channel = channel;
        self.channel.disturb();
    }
}

pub struct State<T> {
    pub connection: Connection,
    pub user: T,
}

pub struct SharedConnection<T> {
    state: Mutex<State<T>>,
    /// Two ways to interrupt the reader: the flag while it polls, the event while it sleeps.
    interrupted: AtomicBool,
    /// Absent if only one thread uses the connection.
    interrupt: Option<Event>,
    pub origin: Origin,
}

impl<T: Receiver> SharedConnection<T> {
    pub fn new(channel: Channel, user: T) -> Result<Self> {
        let interrupt = Event::new().map_err(|cause| Error::system("make a client", cause))?;
        Ok(Self { interrupt: Some(interrupt), ..Self::for_one_thread(channel, user) })
    }

    /// It needs no descriptor of its own, since no other thread will interrupt the reader.
    pub fn for_one_thread(channel: Channel, user: T) -> Self {
        let connection = Connection {
            spinner: Spinner::new(channel.polls()),
            channel,
            reader: None,
            reader_is_away: false,
            sleepers: BTreeMap::new(),
            woken_callers: 0,
            to_notify: SmallVec::new(),
            spare_alarms: Vec::new(),
            broken: false,
        };
        Self {
            state: Mutex::new(State { connection, user }),
            interrupted: AtomicBool::new(false),
            interrupt: None,
            origin: Origin::here(),
        }
    }

    pub fn lock(&self) -> Result<Locked<'_, T>> {
        self.origin.check()?;
        let locked =
            Locked { shared: self, guard: Some(self.lock_state()), unwinding: std::thread::panicking() };
        locked.check()?;
        Ok(locked)
    }

    /// A quicker way in, for a change that leaves the connection nothing to do. `None` where `lock` fails.
    #[inline]
    pub fn touch<R>(&self, change: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        if !self.origin.is_here() {
            return None;
        }
        let mut state = self.lock_state();
        if state.connection.broken { None } else { change(&mut state.user) }
    }

    /// The state, even after a panic has broken it: to tell the program, and to clear up.
    pub fn salvage<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        change(&mut self.lock_state().user)
    }

    /// If so, the calling thread was not interrupted while it had the lock, and may wait for it.
    pub fn is_unlocked(&self) -> bool {
        !matches!(self.state.try_lock(), Err(TryLockError::WouldBlock))
    }

    pub fn into_channel(self) -> Channel {
        self.state.into_inner().unwrap_or_else(PoisonError::into_inner).connection.channel
    }

    fn interrupt_reader(&self) {
        self.interrupted.store(true, Ordering::Relaxed);
        if let Some(interrupt) = &self.interrupt {
            interrupt.set();
        }
    }

    /// `Connection::broken` does the work of poisoning, and also covers a panic while reading.
    fn lock_state(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Access to the state. Letting go of it passes on the duty of reading.
pub struct Locked<'a, T: Receiver> {
    shared: &'a SharedConnection<T>,
    /// Absent only inside `wait`.
    guard: Option<MutexGuard<'a, State<T>>>,
    /// The thread was already unwinding, from a panic that is not ours.
    unwinding: bool,
}

impl<T: Receiver> Locked<'_, T> {
    /// Lets go of the state until `key` is woken or the time comes. It may return early.
    pub fn wait(&mut self, key: Key, role: Role, until: Time) -> Result<()> {
        // A renewal waits for no other thread.
        let leaves_it_to_others = role == Role::Caller && self.connection.woken_callers > 0;
        if !leaves_it_to_others {
            self.connection.channel.send_deferred();
        }
        if self.deliver_failures() {
            return Ok(());
        }
        if self.connection.reader.is_none() && role != Role::Bystander && !leaves_it_to_others {
            self.connection.reader = Some((key, false));
            self.read(role, until);
            while self.connection.reader == Some((key, false))
                && !self.connection.broken
                && Time::now() < until
            {
                self.read(role, until);
            }
            self.connection.reader = None;
        } else {
            self.sleep(key, role, until);
        }
        self.deliver_failures();
        self.check()
    }

    /// Lets go of the state for a call that may block, or run the program's code.
    pub fn unlocked<R>(&mut self, call: impl FnOnce() -> R) -> Result<R> {
        if self.connection.woken_callers == 0 {
            self.connection.channel.send_deferred();
        }
        self.deliver_failures();
        self.hand_over();
        self.unlock();
        let result = call();
        self.guard = Some(self.shared.lock_state());
        self.check().map(|()| result)
    }

    fn check(&self) -> Result<()> {
        match self.connection.broken {
            true => Err(ErrorKind::Internal.because("this client failed on an internal error; free it")),
            false => Ok(()),
        }
    }

    fn sleep(&mut self, key: Key, role: Role, until: Time) {
        self.hand_over();
        let alarm = self.connection.spare_alarms.pop().unwrap_or_default();
        alarm.woken.store(false, Ordering::Relaxed);
        self.connection.sleepers.insert(key, Sleeper { alarm: alarm.clone(), role, is_asleep: false });
        let mut spinner = self.connection.spinner;
        self.unlock();
        if role == Role::Caller {
            spinner.spin(FirstPoll::AfterYield, || alarm.has_rung().then_some(()));
        }
        let mut guard = self.shared.lock_state();
        if role == Role::Caller {
            guard.connection.spinner = spinner;
        }
        if !alarm.has_rung() && !guard.connection.broken {
            guard.connection.sleepers.get_mut(&key).expect("only its thread removes a sleeper").is_asleep =
                true;
            guard = match until.timeout() {
                Some(timeout) => {
                    alarm.condvar.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0
                }
                None => alarm.condvar.wait(guard).unwrap_or_else(PoisonError::into_inner),
            };
        }
        let connection = &mut self.guard.insert(guard).connection;
        connection.sleepers.remove(&key);
        if alarm.has_rung() && role == Role::Caller {
            connection.woken_callers -= 1;
            connection.channel.defer_sends(connection.woken_callers > 0);
        }
        connection.spare_alarms.push(alarm);
    }

    fn unlock(&mut self) {
        if self.connection.to_notify.is_empty() {
            self.guard = None;
            return;
        }
        let to_notify = mem::take(&mut self.connection.to_notify);
        self.guard = None;
        for alarm in to_notify {
            alarm.condvar.notify_one();
        }
    }

    /// Comes back from reading.
    #[inline]
    fn relock(&mut self) -> &mut State<T> {
        let state = &mut **self.guard.insert(self.shared.lock_state());
        state.connection.reader_is_away = false;
        state
    }

    /// One round as the reader: send what is due, wait without the lock, deliver what came.
    fn read(&mut self, role: Role, until: Time) {
        let shared = self.shared;
        self.connection.channel.advance();
        if self.connection.channel.trouble().is_some() {
            let State { connection, user } = &mut **self;
            user.connection_down(connection);
        }
        if self.deliver_failures() || self.connection.reader.is_some_and(|(_, woken)| woken) {
            return;
        }
        let reading = self.connection.channel.start_reading();
        let dial_time = self.connection.channel.dial_time();
        shared.interrupted.store(false, Ordering::Relaxed);
        self.connection.reader_is_away = true;
        self.unlock();

        let Some(mut reading) = reading else {
            sys::wait_for_socket(None, shared.interrupt.as_ref(), until.min(dial_time));
            self.relock();
            return;
        };
        let polled = if role == Role::Caller { reading.poll(&shared.interrupted) } else { None };
        let filled = match polled {
            Some(filled) => filled,
            None => reading.wait(shared.interrupt.as_ref(), until),
        };

        let State { connection, user } = self.relock();
        if let Err(cause) = filled
            && connection.channel.is_read_by(&reading)
        {
            return connection.channel.stream_failed(cause);
        }
        while connection.channel.is_read_by(&reading) {
            match reading.next_frame() {
                Ok(Some(frame)) => {
                    if let Some((tag, answer)) = connection.channel.receive(frame) {
                        user.receive(connection, tag, answer);
                    }
                }
                Ok(None) => return connection.channel.finish_reading(reading),
                Err(cause) => connection.channel.refused(&ErrorKind::BadReply.because(cause.to_string())),
            }
        }
    }

    /// True if there were any.
    fn deliver_failures(&mut self) -> bool {
        let State { connection, user } = &mut **self;
        let mut any = false;
        while let Some((tag, error)) = connection.channel.next_failure() {
            user.receive(connection, tag, Err(error));
            any = true;
        }
        any
    }

    /// Before this thread turns away: sees to it that somebody reads, and reads the right thing.
    fn hand_over(&mut self) {
        let shared = self.shared;
        let connection = &mut self.connection;
        if connection.reader.is_some() {
            if connection.channel.take_disturbed() {
                shared.interrupt_reader();
            }
        } else if connection.woken_callers == 0
            && let Some((&key, _)) =
                connection.sleepers.iter().find(|(_, sleeper)| sleeper.role != Role::Bystander)
        {
            connection.wake(key);
        }
    }
}

impl<T: Receiver> Drop for Locked<'_, T> {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.unwinding {
            // Fail closed: the state cannot be trusted, so every waiter gets an error.
            let shared = self.shared;
            let connection = &mut self.guard.get_or_insert_with(|| shared.lock_state()).connection;
            connection.broken = true;
            for sleeper in connection.sleepers.values() {
                sleeper.alarm.condvar.notify_one();
            }
            return shared.interrupt_reader();
        }
        if self.connection.woken_callers == 0 {
            self.connection.channel.send_deferred();
        }
        self.deliver_failures();
        self.hand_over();
        self.unlock();
    }
}

impl<T: Receiver> Deref for Locked<'_, T> {
    type Target = State<T>;

    fn deref(&self) -> &State<T> {
        self.guard.as_ref().expect("locked")
    }
}

impl<T: Receiver> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut State<T> {
        self.guard.as_mut().expect("locked")
    }
}
