//! Many threads on one channel, with no thread of its own: of those that wait, one reads for
//! all and the others sleep. A lone caller thus reads its own reply, and nobody is woken.
//!
//! They share writes too. A thread writes what is queued as it lets go of the mutex, unless callers that
//! have been woken are yet to run: then the last of those does.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use once_cell::race::OnceBox;
use smallvec::SmallVec;

use super::calls::Ticket;
use super::channel::Channel;
use super::ready::ReadyFlag;
use crate::rpc::protocol::wire::Answer;
use crate::rpc::transport::spin::{FirstPoll, Spinner};
use crate::sys::{Alarm, Event, Origin, Time, locked};
use crate::{Error, ErrorKind, Result};

/// Names a waiting thread, so that it can be woken. Lower keys are asked to read first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WakeKey(pub u64);

/// The state above the channel. It gets each call's end once, on whichever thread reads it.
pub trait Receiver {
    /// What a call's record says to do with its reply.
    type Purpose;

    fn receive(
        &mut self,
        connection: &mut Connection<Self::Purpose>,
        ticket: Ticket,
        purpose: Self::Purpose,
        answer: Result<Answer<'_>>,
    );

    /// The connection is down, and calls wait for it.
    fn connection_down(&mut self, _connection: &mut Connection<Self::Purpose>) {}
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitRole {
    /// Expects a reply soon, so it polls before it sleeps.
    Caller,
    /// Reads when nobody else does, without polling.
    Listener,
    /// Never reads.
    Bystander,
}

struct Sleeper {
    key: WakeKey,
    role: WaitRole,
    alarm: Arc<Alarm>,
}

/// The two parts that a [`Receiver`] works with. Each keeps its own state.
pub struct Connection<P> {
    pub channel: Channel<P>,
    pub threads: WaitingThreads,
}

impl<P> Connection<P> {
    /// Ends the thread's `wait`. If it is not waiting, nothing happens.
    #[inline]
    pub fn wake(&mut self, key: WakeKey) {
        self.threads.wake(key);
    }
}

/// The threads that wait on a channel.
pub struct WaitingThreads {
    /// The reading thread, and whether it has been woken.
    reader: Option<(WakeKey, bool)>,
    /// In the order of their keys.
    sleepers: Vec<Sleeper>,
    /// How many of them are not bystanders.
    willing_readers: usize,
    /// Each will take the state soon, and so can send what is queued.
    woken_callers: usize,
    /// Woken once the state is unlocked, since a thread that woke before would only wait for that.
    to_wake: SmallVec<[Arc<Alarm>; 2]>,
    reader_spinner: Spinner,
    sleeper_spinner: Spinner,
    /// This does the work of poisoning, and also covers a panic while reading.
    broken: bool,
}

impl WaitingThreads {
    #[inline]
    fn wake(&mut self, key: WakeKey) {
        if let Some((reader, woken)) = &mut self.reader
            && *reader == key
        {
            *woken = true;
        } else if let Ok(index) = self.place_of(key) {
            self.wake_sleeper(index);
        }
    }

    /// Where a sleeper is, or else belongs.
    fn place_of(&self, key: WakeKey) -> Result<usize, usize> {
        self.sleepers.binary_search_by_key(&key, |sleeper| sleeper.key)
    }

    #[inline(never)]
    fn wake_sleeper(&mut self, index: usize) {
        let Sleeper { role, alarm, .. } = &self.sleepers[index];
        self.woken_callers += usize::from(*role == WaitRole::Caller && !alarm.has_rung());
        if alarm.ring() {
            self.to_wake.push(alarm.clone());
        }
    }
}

/// What the mutex guards.
pub struct Guarded<T: Receiver> {
    pub connection: Connection<T::Purpose>,
    pub user: T,
}

pub struct SharedConnection<T: Receiver> {
    state: Mutex<Guarded<T>>,
    /// The reading thread's. It sleeps on the connection, so it is woken through a descriptor.
    alarm: Alarm,
    event: Event,
    ready: OnceBox<Arc<Event>>,
    pub origin: Origin,
}

impl<T: Receiver> SharedConnection<T> {
    pub fn new(channel: Channel<T::Purpose>, user: T) -> Result<Self> {
        let threads = WaitingThreads {
            reader_spinner: Spinner::new(channel.polls()),
            sleeper_spinner: Spinner::new(channel.polls()),
            reader: None,
            sleepers: Vec::new(),
            willing_readers: 0,
            woken_callers: 0,
            to_wake: SmallVec::new(),
            broken: false,
        };
        let event = Event::new().map_err(|cause| Error::system("make a client", cause))?;
        let state = Mutex::new(Guarded { connection: Connection { channel, threads }, user });
        Ok(Self { state, alarm: Alarm::default(), event, ready: OnceBox::new(), origin: Origin::here() })
    }

    /// It reads the clock, for [`Channel::now`].
    #[inline(always)]
    pub fn lock(&self) -> Result<Locked<'_, T>> {
        self.origin.check()?;
        let mut locked = Locked { shared: self, guard: None, unwinding: std::thread::panicking() };
        locked.relock();
        locked.check()?;
        Ok(locked)
    }

    /// A quicker way in, for a change that leaves the connection nothing to do. `None` where `lock` fails.
    #[inline]
    pub fn touch<R>(&self, change: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        if !self.origin.is_here() {
            return None;
        }
        let mut state = locked(&self.state);
        if state.connection.threads.broken { None } else { change(&mut state.user) }
    }

    /// The descriptor that shows the user's flag.
    pub fn ready_fd(&self, flag: fn(&mut T) -> &mut ReadyFlag) -> Result<BorrowedFd<'_>> {
        let mut state = self.lock()?;
        let ready = self.ready.get_or_try_init(|| Event::new().map(|event| Box::new(Arc::new(event))));
        let ready = ready.map_err(|cause| Error::system("make a descriptor", cause))?;
        flag(&mut state.user).show_on(ready.clone());
        Ok(ready.as_fd())
    }

    /// The state, even after a panic has broken it: to tell the program, and to clear up.
    pub fn salvage<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        change(&mut locked(&self.state).user)
    }

    /// If so, the calling thread was not interrupted while it had the lock, and may wait for it.
    pub fn is_unlocked(&self) -> bool {
        !matches!(self.state.try_lock(), Err(TryLockError::WouldBlock))
    }

    fn interrupt_reader(&self) {
        if self.alarm.ring() {
            self.event.set();
        }
    }
}

/// Access to the state. Letting go of it passes on the duty of reading.
pub struct Locked<'a, T: Receiver> {
    shared: &'a SharedConnection<T>,
    /// Absent while the thread has let go.
    guard: Option<MutexGuard<'a, Guarded<T>>>,
    /// The thread was already unwinding, from a panic that is not ours.
    unwinding: bool,
}

impl<T: Receiver> Locked<'_, T> {
    /// Lets go of the state until `key` is woken or the time comes. It may return early.
    pub fn wait(&mut self, key: WakeKey, role: WaitRole, until: Time) -> Result<()> {
        // A renewal waits for no other thread.
        let leaves_it_to_others = role == WaitRole::Caller && self.connection.threads.woken_callers > 0;
        if !leaves_it_to_others {
            self.connection.channel.flush();
        }
        if self.deliver_failures() {
            return Ok(());
        }
        if self.connection.threads.reader.is_some() || role == WaitRole::Bystander || leaves_it_to_others {
            self.sleep(key, role, until);
        } else {
            self.connection.threads.reader = Some((key, false));
            loop {
                self.read(role, until);
                let Connection { channel, threads } = &self.connection;
                if threads.reader != Some((key, false)) || threads.broken || channel.now() >= until {
                    break;
                }
            }
            self.connection.threads.reader = None;
        }
        self.deliver_failures();
        self.check()
    }

    /// Delivers what has arrived, without sleeping, unless another thread is the reader.
    /// It never joins the sleepers, so any number of threads may use one key.
    pub fn read_now(&mut self, key: WakeKey, role: WaitRole) -> Result<()> {
        if self.connection.threads.reader.is_some() {
            return Ok(());
        }
        // A caller would leave the reading to those that have been woken.
        let role = if self.connection.threads.woken_callers > 0 { WaitRole::Listener } else { role };
        self.wait(key, role, Time::ZERO)
    }

    /// Lets go of the state for a call that may block, or run the program's code.
    pub fn unlocked<R>(&mut self, call: impl FnOnce() -> R) -> Result<R> {
        self.leave(true);
        let result = call();
        self.relock();
        self.check().map(|()| result)
    }

    /// Leaves new calls queued, for a thread that has seen to it that they are written soon.
    pub fn unlock_without_writing(mut self) {
        self.leave(false);
    }

    #[inline(always)]
    fn leave(&mut self, writes: bool) {
        loop {
            if writes && self.connection.threads.woken_callers == 0 {
                self.connection.channel.flush();
            }
            if !self.deliver_failures() {
                break;
            }
        }
        self.hand_over();
        self.unlock();
    }

    #[inline(always)]
    fn check(&self) -> Result<()> {
        if self.connection.threads.broken { Err(broken()) } else { Ok(()) }
    }

    #[inline(never)]
    fn sleep(&mut self, key: WakeKey, role: WaitRole, until: Time) {
        self.hand_over();
        let (alarm, threads) = (Arc::new(Alarm::default()), &mut self.connection.threads);
        let place = threads.place_of(key).expect_err("a key is one thread's");
        threads.sleepers.insert(place, Sleeper { key, role, alarm: alarm.clone() });
        threads.willing_readers += usize::from(role != WaitRole::Bystander);
        let mut spinner = threads.sleeper_spinner;
        self.unlock();
        if role == WaitRole::Caller {
            spinner.spin(FirstPoll::AfterYield, || alarm.has_rung().then_some(()));
        }
        alarm.sleep(until);
        let threads = &mut self.relock().connection.threads;
        threads.sleepers.remove(threads.place_of(key).expect("only its thread removes a sleeper"));
        threads.willing_readers -= usize::from(role != WaitRole::Bystander);
        if role == WaitRole::Caller {
            threads.sleeper_spinner = spinner;
            threads.woken_callers -= usize::from(alarm.has_rung());
        }
    }

    #[inline(always)]
    fn unlock(&mut self) {
        if self.connection.threads.to_wake.is_empty() {
            self.guard = None;
        } else {
            self.unlock_and_wake();
        }
    }

    #[inline(never)]
    fn unlock_and_wake(&mut self) {
        let to_wake = mem::take(&mut self.connection.threads.to_wake);
        self.guard = None;
        for alarm in to_wake {
            alarm.wake();
        }
    }

    #[inline(always)]
    fn relock(&mut self) -> &mut Guarded<T> {
        let state = &mut **self.guard.insert(locked(&self.shared.state));
        state.connection.channel.read_clock();
        state
    }

    /// One round as the reader: send what is due, wait without the lock, deliver what came.
    fn read(&mut self, role: WaitRole, until: Time) {
        let SharedConnection { alarm, event, .. } = self.shared;
        let Guarded { connection, user } = &mut **self;
        connection.channel.advance();
        if connection.channel.trouble().is_some() {
            user.connection_down(connection);
        }
        if self.deliver_failures() || self.connection.threads.reader.is_some_and(|(_, woken)| woken) {
            return;
        }
        let connection = &mut self.connection;
        let mut turn = connection.channel.start_reading(until);
        let polls = role == WaitRole::Caller && connection.threads.reader_spinner.is_enabled();
        let mut spinner = polls.then_some(connection.threads.reader_spinner);
        alarm.reset();
        self.unlock();

        let filled = match spinner.as_mut().and_then(|spinner| turn.poll(spinner, alarm)) {
            Some(filled) => filled,
            None => turn.wait(Some((alarm, event))),
        };

        let Guarded { connection, user } = self.relock();
        if let Some(spinner) = spinner {
            connection.threads.reader_spinner = spinner;
        }
        while let Some(frame) = connection.channel.next_frame(&mut turn) {
            if let Some((ticket, purpose, answer)) = connection.channel.receive(frame) {
                user.receive(connection, ticket, purpose, answer);
            }
        }
        connection.channel.finish_reading(turn, filled);
    }

    /// True if there were any.
    #[inline(always)]
    fn deliver_failures(&mut self) -> bool {
        let has_failures = self.connection.channel.calls().has_failures();
        if has_failures {
            self.deliver_each_failure();
        }
        has_failures
    }

    #[cold]
    fn deliver_each_failure(&mut self) {
        let Guarded { connection, user } = &mut **self;
        while let Some((ticket, purpose, error)) = connection.channel.next_failure() {
            user.receive(connection, ticket, purpose, Err(error));
        }
    }

    /// Before this thread turns away: sees to it that somebody reads, and reads the right thing.
    #[inline(always)]
    fn hand_over(&mut self) {
        let shared = self.shared;
        let Connection { channel, threads } = &mut self.connection;
        if let Some((_, woken)) = threads.reader {
            if woken || channel.is_disturbed() {
                shared.interrupt_reader();
            }
        } else if threads.willing_readers > 0
            && threads.woken_callers == 0
            && let Some(index) = threads.sleepers.iter().position(|it| it.role != WaitRole::Bystander)
        {
            threads.wake_sleeper(index);
        }
    }
}

impl<T: Receiver> Drop for Locked<'_, T> {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.unwinding {
            // Fail closed: the state cannot be trusted, so every waiter gets an error.
            let shared = self.shared;
            let threads = &mut self.guard.get_or_insert_with(|| locked(&shared.state)).connection.threads;
            threads.broken = true;
            for index in 0..threads.sleepers.len() {
                threads.wake_sleeper(index);
            }
            shared.interrupt_reader();
            return self.unlock();
        }
        if self.guard.is_some() {
            self.leave(true);
        }
    }
}

impl<T: Receiver> Deref for Locked<'_, T> {
    type Target = Guarded<T>;

    fn deref(&self) -> &Guarded<T> {
        self.guard.as_ref().expect("locked")
    }
}

impl<T: Receiver> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut Guarded<T> {
        self.guard.as_mut().expect("locked")
    }
}

#[cold]
fn broken() -> Error {
    ErrorKind::Internal.because("this client failed on an internal error; free it")
}
