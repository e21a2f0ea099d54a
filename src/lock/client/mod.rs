//! The lock client.

mod cached;
mod closing;
mod driver;
mod exit;
mod guard;
mod lease_thread;
mod operator;
mod search;
pub(super) mod session;
pub(super) mod settings;

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use self::closing::CLOSE_TIME;
use self::driver::{Driver, LEASE_THREAD, Shared};
pub use self::guard::Guard;
use self::session::{Acquired, Done, Release, Session, holds};
use self::settings::Settings;
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::protocol::name::{Grants, Mode, Name, Token};
use crate::rpc::client::shared_connection::{Locked, SharedConnection, State};
use crate::sys::{self, Event, Origin, ThreadId, Time};
use crate::{Error, ErrorKind, Result};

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
    lease_thread: Mutex<Option<JoinHandle<Result<()>>>>,
    margin: Duration,
}

impl Client {
    /// Connects to a server, or to the active one of several: `a:7749,b:7749?lease=2s&cache=on`.
    ///
    /// The options are `lease`, `cache`, `label`, `pid`, `timeout`, `poll`, `stat_procedure` and `tls_*`.
    /// `pid` is for a client that holds locks for another process: status shows that one, and the
    /// locks outlast this one's death until the lease ends, also over a Unix socket.
    pub fn connect(address: &str) -> Result<Self> {
        let settings = Settings::parse(address)?;
        let found = search::find_first(&settings)?;
        let now = Time::now();
        let mut session = Session::new(now, settings.profile.clone(), settings.patience());
        session.connect(now, found.link);
        let margin = session.margin();
        let board = SharedConnection::new(found.channel, Driver::new(session, found.term))?;
        let shared = Arc::new(Shared { board, settings, ready: Default::default() });
        shared.board.lock()?.user.shared = Arc::downgrade(&shared);
        if shared.settings.profile.cache {
            exit::register(&shared);
        }
        let its_shared = shared.clone();
        let lease_thread = sys::spawn("yfs-lease", move || lease_thread::run(&its_shared))
            .map_err(|cause| Error::system("start a thread", cause))?;
        Ok(Self { shared, lease_thread: Mutex::new(Some(lease_thread)), margin })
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
        if let [(name, mode)] = locks
            && let Some(token) = self.reuse(name, *mode)
        {
            return Ok(token);
        }
        let mut state = self.state()?;
        crate::fault::Site::Acquire.pass();
        // A flush may want a lock that only the close will free.
        let timeout = if state.user.closing.is_some() { timeout.min(CLOSE_TIME) } else { timeout };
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
        if matches!(names, [name] if self.put_back(name, token).is_some()) {
            return Ok(());
        }
        let mut state = self.state()?;
        let release = state.user.session.release(Time::now(), names, token, ThreadId::current());
        if !state.user.session.outputs.is_empty() {
            state.pump();
        }
        let Release { leaving, lost } = release?;
        if !leaving.is_empty() {
            self.give_back(state, leaving)?;
        }
        lost.map_or(Ok(()), |name| Err(holds::lost(&name)))
    }

    fn give_back(&self, state: Locked<'_, Driver>, mut leaving: Grants) -> Result<()> {
        let name = leaving[0].0.clone();
        let mut state = self.flush(state, &leaving)?;
        if let Some(closing) = &state.user.closing {
            leaving.retain(|grant| !closing.contains(grant));
            if leaving.is_empty() {
                return Ok(());
            }
        }
        match state.user.session.give_back(Time::now(), leaving) {
            Some(id) => state.await_op(id).map(drop),
            None => state.drive(|_| Err(holds::lost(&name))),
        }
    }

    /// Runs the return callback on this thread, without the client's lock.
    fn flush<'a>(
        &'a self,
        mut state: Locked<'a, Driver>,
        grants: &[(Name, Token)],
    ) -> Result<Locked<'a, Driver>> {
        let Some(callback) = state.user.on_return.clone().filter(|_| self.shared.settings.profile.cache)
        else {
            return Ok(state);
        };
        let thread = ThreadId::current();
        state.user.flushing.push(thread);
        drop(state);
        let held = grants.iter().filter(|(name, token)| self.shared.holds(name, *token));
        let flush_all = move || held.for_each(|(name, token)| callback(name, *token));
        catch_unwind(AssertUnwindSafe(flush_all))
            .unwrap_or_else(|_| log::error!("a return callback panicked"));
        let mut state = self.state()?;
        let flushing = &mut state.user.flushing;
        flushing.iter().position(|&other| other == thread).map(|index| flushing.swap_remove(index));
        Ok(state)
    }

    /// The fencing token of a lock, only while it is held. It sends no message.
    pub fn token(&self, name: &Name) -> Result<Token> {
        self.find_token(name, None)
    }

    /// Whether one particular grant is still held, in use or being flushed. It sends no message.
    pub fn check(&self, name: &Name, token: Token) -> Result<()> {
        self.find_token(name, Some(token)).map(drop)
    }

    fn find_token(&self, name: &Name, token: Option<Token>) -> Result<Token> {
        let mut state = self.state()?;
        let found = state.user.session.token(Time::now(), name, token, ThreadId::current());
        if !state.user.session.outputs.is_empty() {
            state.pump();
        }
        found.and_then(|token| state.user.session.check_extended().map(|()| token))
    }

    /// Begins an acquire and returns at once. Its result comes from [`next`](Self::next).
    pub fn start(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<RequestId> {
        let mut state = self.state()?;
        let State { connection, user: driver } = &mut *state;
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
            connection.wake(LEASE_THREAD);
        }
        driver.started.insert(id);
        result.into_iter().for_each(|result| driver.deliver(connection, id, result));
        state.pump();
        Ok(RequestId(id))
    }

    /// A descriptor to poll: it is readable while [`next`](Self::next) has a
    /// result. Do not read it.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        let state = self.state()?;
        let event = self.shared.ready.get_or_try_init(|| Event::new().map(Box::new));
        let event = event.map_err(|cause| Error::system("make a descriptor", cause))?;
        if !state.user.finished.is_empty() {
            event.set();
        }
        Ok(event.as_fd())
    }

    /// The oldest result of [`start`](Self::start) that is not yet collected. It never blocks.
    pub fn next(&self) -> Result<Option<Finished>> {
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
    pub fn on_return(&self, callback: impl Fn(&Name, Token) + Send + Sync + 'static) -> Result<()> {
        let _replaced = self.state()?.user.on_return.replace(Arc::new(callback));
        Ok(())
    }

    /// A fifth of the lease.
    pub fn loss_margin(&self) -> Duration {
        self.margin
    }

    /// The option `timeout`: how long it waits for a server that is not heard from.
    pub fn timeout(&self) -> Duration {
        self.shared.settings.patience()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.shared.board.origin
    }

    fn state(&self) -> Result<Locked<'_, Driver>> {
        self.shared.board.lock()
    }
}
