//! The lock client.

mod driver;
mod exit;
mod guard;
mod keeper;
mod operator;
mod search;
mod settings;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use self::driver::{Driver, KEEPER, Shared};
pub use self::guard::Guard;
use self::settings::Settings;
use super::name::{Mode, Name, Token};
use super::session::{Acquired, Done, Release, Session, holds};
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::rpc::client::switchboard::{Locked, State, Switchboard};
use crate::sys::{self, Event, Origin, ThreadId, Time};
use crate::{Error, ErrorKind, Result};

/// How long closing waits for the server to confirm; past it, the lease frees the locks.
const CLOSE_TIME: Duration = Duration::from_secs(2);

/// Names an acquire begun with [`Client::start`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u64);

/// How an acquire begun with [`Client::start`] ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// What `start` returned.
    pub request: RequestId,
    /// With a token, the locks are held until [`Client::release`].
    pub result: Result<Token>,
}

/// A holder of locks. Any number of threads may share it, and any of them may release.
pub struct Client {
    shared: Arc<Shared>,
    keeper: Mutex<Option<JoinHandle<Result<()>>>>,
    margin: Duration,
}

impl Client {
    /// Connects to a server, or to the active one of several: `a:7749,b:7749?lease=2s&cache=on`.
    ///
    /// The options are `lease`, `cache`, `label`, `pid`, `timeout`, `poll` and `stat_procedure`.
    /// `pid` is for a client that holds locks for another process: status shows that one, and the
    /// locks outlast this one's death until the lease ends, also over a Unix socket.
    pub fn connect(address: &str) -> Result<Self> {
        let settings = Settings::parse(address)?;
        let found = search::find_first(&settings)?;
        let now = Time::now();
        let mut session = Session::new(now, settings.profile.clone(), settings.patience());
        session.connect(now, found.link);
        let margin = session.margin();
        let board = Switchboard::new(found.channel, Driver::new(session, found.term))?;
        let shared = Arc::new(Shared { board, settings, ready: Default::default() });
        shared.board.lock()?.user.shared = Arc::downgrade(&shared);
        if shared.settings.profile.cache {
            exit::register(&shared);
        }
        let keepers = shared.clone();
        let keeper = sys::spawn("yfs-keeper", move || keeper::run(&keepers))
            .map_err(|cause| Error::system("start a thread", cause))?;
        Ok(Self { shared, keeper: Mutex::new(Some(keeper)), margin })
    }

    /// Takes one lock exclusively, waiting as long as it takes.
    pub fn lock(&self, name: impl Into<Name>) -> Result<Guard<'_>> {
        self.acquire(&[(name.into(), Mode::Exclusive)], Duration::MAX)
    }

    /// Takes all these locks or none. A zero timeout tries, and `Duration::MAX` waits for ever.
    ///
    /// [`ErrorKind::Retry`] means that they were not obtained in time.
    pub fn acquire(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<Guard<'_>> {
        let token = self.acquire_token(locks, timeout)?;
        Ok(Guard { client: self, names: locks.iter().map(|(name, _)| name.clone()).collect(), token })
    }

    pub(crate) fn acquire_token(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<Token> {
        let mut state = self.state()?;
        crate::fault::Site::Acquire.pass();
        match state.user.session.acquire(Time::now(), locks, timeout, Some(ThreadId::current())) {
            Ok(Acquired::Later(id)) => state.await_op(id).map(Done::token),
            Ok(Acquired::Now(token)) => Ok(token),
            Err(error) => state.drive(|_| Err(error)),
        }
    }

    /// Releases locks that no [`Guard`] stands for. Without a token it means the calling thread's
    /// own grant, if it has one.
    ///
    /// [`ErrorKind::NotHeld`] changes nothing. [`ErrorKind::Lost`] means that they were lost first.
    pub fn release(&self, names: &[Name], token: Option<Token>) -> Result<()> {
        let mut state = self.state()?;
        let now = Time::now();
        let release = state.user.session.release(now, names, token, ThreadId::current());
        if !state.user.session.outputs.is_empty() {
            state.pump();
        }
        let Release { leaving, lost } = release?;
        if let Some((name, _)) = leaving.first().cloned() {
            let mut now = now;
            if let Some(callback) =
                state.user.on_return.clone().filter(|_| self.shared.settings.profile.cache)
            {
                drop(state);
                let flushed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    leaving.iter().for_each(|(name, _)| callback(name))
                }));
                flushed.unwrap_or_else(|_| log::error!("the callback for returning lock {name} panicked"));
                drop(callback);
                (state, now) = (self.state()?, Time::now());
            }
            match state.user.session.give_back(now, leaving) {
                Some(id) => _ = state.await_op(id)?,
                None => return state.drive(|_| Err(holds::lost(&name))),
            }
        }
        lost.map_or(Ok(()), |name| Err(holds::lost(&name)))
    }

    /// The fencing token of a lock, only while it is held. It sends no message.
    pub fn token(&self, name: &Name) -> Result<Token> {
        let token = self.find_token(name, None)?;
        if token == 0 { self.state()?.user.session.check_extended().map(|()| token) } else { Ok(token) }
    }

    fn find_token(&self, name: &Name, token: Option<Token>) -> Result<Token> {
        let mut state = self.state()?;
        let found = state.user.session.token(Time::now(), name, token, ThreadId::current());
        if !state.user.session.outputs.is_empty() {
            state.pump();
        }
        found
    }

    /// Begins an acquire and returns at once. Its result comes from [`next_finished`](Self::next_finished).
    pub fn start(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<RequestId> {
        let mut state = self.state()?;
        let State { line, user: driver } = &mut *state;
        if driver.started.len() + driver.finished.len() >= MAX_WAITERS_PER_CLIENT {
            return Err(ErrorKind::Limit.because(format!(
                "{MAX_WAITERS_PER_CLIENT} requests are waiting or uncollected, the limit"
            )));
        }
        let (id, result) = match driver.session.acquire(Time::now(), locks, timeout, None) {
            Ok(Acquired::Later(id)) => (id, None),
            Ok(Acquired::Now(token)) => (driver.session.next_id(), Some(Ok(Done::Token(token)))),
            Err(error) if error.kind() == ErrorKind::Retry => (driver.session.next_id(), Some(Err(error))),
            Err(error) => return state.drive(|_| Err(error)),
        };
        if driver.started.is_empty() {
            line.wake(KEEPER);
        }
        driver.started.insert(id);
        result.into_iter().for_each(|result| driver.deliver(line, id, result));
        state.pump();
        Ok(RequestId(id))
    }

    /// A descriptor to poll: it is readable while [`next_finished`](Self::next_finished) has a
    /// result. Do not read it.
    pub fn ready_fd(&self) -> Result<BorrowedFd<'_>> {
        let state = self.state()?;
        let event = self.shared.ready.get_or_try_init(|| Event::new().map(Box::new));
        let event = event.map_err(|cause| Error::system("make a descriptor", cause))?;
        if !state.user.finished.is_empty() {
            event.set();
        }
        Ok(event.as_fd())
    }

    /// The oldest result of [`start`](Self::start) that is not yet collected. It never blocks.
    pub fn next_finished(&self) -> Result<Option<Finished>> {
        let mut state = self.state()?;
        let finished = state.user.finished.pop_front();
        if state.user.finished.is_empty() {
            self.shared.ready.get().into_iter().for_each(Event::clear);
        }
        Ok(finished)
    }

    /// Cancels every acquire of this client that waits for the lock; [`ErrorKind::NotFound`] if
    /// there is none. Each ends with [`ErrorKind::Cancelled`], or with its grant if that came first.
    pub fn cancel(&self, name: &Name) -> Result<()> {
        let now = Time::now();
        self.state()?.drive(|session| {
            session.check_extended()?;
            match session.waiting_for(name).into_iter().filter(|&id| session.cancel(now, id).is_ok()).count()
            {
                0 => {
                    Err(ErrorKind::NotFound
                        .because(format!("no acquire of this client waits for lock {name}")))
                }
                _ => Ok(()),
            }
        })
    }

    /// Cancels one acquire, in the way of [`cancel`](Self::cancel).
    pub fn cancel_request(&self, request: RequestId) -> Result<()> {
        self.state()?.drive(|session| session.cancel(Time::now(), request.0))
    }

    /// Sets the function that is told of each lost lock, cached ones too. It runs on a library
    /// thread, perhaps several at once, and has [`loss_margin`](Self::loss_margin) to act before
    /// another client can be granted the lock. A broken lock passes on as soon as it returns.
    pub fn on_loss(&self, callback: impl Fn(&Name, Token) + Send + Sync + 'static) -> Result<()> {
        let _replaced = self.state()?.user.on_loss.replace(Arc::new(callback));
        Ok(())
    }

    /// With `cache=on`, sets the function that runs before a lock goes back to the server: on the
    /// releasing thread if the lock was in use, or else on a library thread. It may block and use
    /// this client, but must not acquire the same lock.
    pub fn on_return(&self, callback: impl Fn(&Name) + Send + Sync + 'static) -> Result<()> {
        let _replaced = self.state()?.user.on_return.replace(Arc::new(callback));
        Ok(())
    }

    /// A fifth of the lease.
    pub fn loss_margin(&self) -> Duration {
        self.margin
    }

    /// Frees every lock, fails every wait, and waits for running callbacks. Dropping the client
    /// does the same. A callback may call it.
    pub fn close(&self) {
        if !self.origin().is_here() {
            return;
        }
        let keeper = self.keeper.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(keeper) = keeper {
            // An error means that the client has failed, and then its keeper has ended too.
            let _ = self.shut_down();
            let _ = keeper.join();
        }
    }

    fn shut_down(&self) -> Result<()> {
        let mut state = self.state()?;
        if let Some(callback) = state.user.on_return.clone().filter(|_| self.shared.settings.profile.cache) {
            let in_use = state.drive(|session| {
                session.stop_caching(Time::now());
                session.grants_in_use()
            });
            drop(state);
            in_use.iter().for_each(|name| callback(name));
            state = self.state()?;
        }
        // Flushes end before their locks go. They may still acquire and release meanwhile.
        let (flushes, losses) = (state.user.flushes.clone(), state.user.losses.clone());
        drop(state);
        flushes.stop(Duration::MAX);

        let mut state = self.state()?;
        let now = Time::now();
        state.drive(|session| session.close(now));
        state.await_session(now + CLOSE_TIME, Session::is_quiet)?;
        let State { line, user: driver } = &mut *state;
        driver.stopped = true;
        driver.awaited.keys().chain([&KEEPER]).for_each(|&key| line.wake(key));
        let _callbacks = (driver.on_loss.take(), driver.on_return.take());
        drop(state);
        losses.stop(Duration::MAX);
        Ok(())
    }

    pub(crate) fn origin(&self) -> Origin {
        self.shared.board.origin
    }

    fn state(&self) -> Result<Locked<'_, Driver>> {
        self.shared.board.lock()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.origin().is_here() {
            return self.close();
        }
        // The sockets, and the thread, are the parent's.
        std::mem::forget((self.shared.clone(), self.keeper.get_mut().map(Option::take)));
    }
}
