//! The program's handle on a client, and the calls that block. Each is the short way, if there is one, and else one
//! input to the session, whose result it waits for.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::driver::{self, CLOSE_TIME, Driver, SharedDriver};
use super::exit::{self, EXIT_TIME};
use super::probe;
use super::request::Request;
use super::search::ServerSearch;
use super::session::{
    Asker, Callback, ClientSession, Done, LockRecords, Lookup, Loss, Postponed, Recipient, Releasing,
    RequestId, Waiting, Watch,
};
use super::settings::ClientSettings;
use super::threads::ClientThreads;
use crate::lock::protocol::leader::Leader;
use crate::lock::protocol::messages::{Message, decode_result};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::Terms;
use crate::lock::protocol::word::WordInbox;
use crate::rpc::Decode;
use crate::rpc::client::shared_connection::Locked;
use crate::rpc::transport::lifeline::Lifeline;
use crate::sys::{CycleClock, LogThread, Origin, Time, locked};
use crate::{Error, ErrorKind, Result};

/// Outlasts a takeover, since a successor that is not told grants nothing for a whole lease.
const CLOSE_TIME_WITH_STANDBYS: Duration = Duration::from_secs(5);

/// A holder of locks. Any number of threads may share it, and any of them may release.
///
/// If the process exits normally without dropping it, idle cached locks go back, and its session
/// ends unless a lock is in use.
pub struct Client {
    shared: Arc<SharedDriver>,
    /// If it keeps locks.
    records: Option<Arc<LockRecords>>,
    origin: Origin,
    /// Taken by the close.
    threads: Mutex<Option<ClientThreads>>,
    margin: Duration,
    timeout: Duration,
    close_time: Duration,
    lifeline: Option<Arc<Lifeline>>,
    _log: LogThread,
}

/// Connecting, releasing locks and checking them.
impl Client {
    /// Connects to a server, or to the active one of several: `a:7749,b:7749?lease=2s&cache=on`.
    ///
    /// The options are `lease`, `cache`, `release`, `deadlock`, `label`, `pid`, `timeout`, `poll`,
    /// `shm`, `stat_procedure` and `tls_*`.
    /// `pid` is for a client that holds locks for another process: status shows that one, and the
    /// locks outlast this one's death until the lease ends, also over a Unix socket.
    pub fn connect(address: &str) -> Result<Self> {
        let mut settings = ClientSettings::parse(address)?;
        let (timeout, lifeline) = (settings.session.patience.time, settings.transport.lifeline.clone());
        let close_time = if settings.endpoints.len() > 1 { CLOSE_TIME_WITH_STANDBYS } else { CLOSE_TIME };
        let inbox = lifeline.clone().map(WordInbox::of);
        let mut session = ClientSession::new(Time::now(), settings.session.clone(), inbox, Postponed::new());
        let mut search = ServerSearch::new(settings.endpoints.clone(), settings.timeout);
        let channel = probe::find_first(&mut settings, &mut search, &mut session)?;
        let (margin, records) = (session.lease().margin(), session.holds().records().clone());
        let shared = Arc::new(SharedDriver::new(channel, Driver::new(session, search))?);
        let threads = Mutex::new(Some(ClientThreads::start(&shared, settings)?));
        exit::register(&shared, records.clone());
        let (records, origin) = (Some(records).filter(|records| records.keeps_locks()), shared.origin);
        let _log = LogThread::keep();
        Ok(Self { shared, records, origin, threads, margin, timeout, close_time, lifeline, _log })
    }

    /// Releases locks that no [`Guard`](super::Guard) stands for. Without a token it means the calling
    /// thread's own grant, if it has one, but a loss that the program has not heard of may come first.
    ///
    /// [`ErrorKind::NotHeld`] changes nothing. [`ErrorKind::Lost`] means that they were lost first.
    /// With `release=async` it does not wait for the server, and reports only a loss that is known.
    pub fn release(&self, names: &[Name], token: Option<u64>) -> Result<()> {
        self.release_as(names, token.map(Token), false)
    }

    /// For a language that must prepare for a call that may block: the token, if a kept grant serves the request.
    #[doc(hidden)]
    pub fn take_kept(&self, request: &Request) -> Option<u64> {
        let Ok(([(name, mode)], None, _)) = request.parts() else { return None };
        Some(self.take(name, *mode, true)?.0)
    }

    /// Likewise: true if the grant is kept, and so is now released. If its token `is_unread`, and never will
    /// be read, the lock's next take may have the same one.
    #[doc(hidden)]
    pub fn put_back(&self, names: &[Name], token: u64, is_unread: bool) -> bool {
        matches!(names, [name] if self.put_one_back(name, Some(Token(token)), is_unread))
    }

    /// The fencing token of a lock, only while it is held. It sends no message.
    pub fn token(&self, name: &Name) -> Result<u64> {
        Ok(self.check_as(name, None)?.0)
    }

    /// Whether one particular grant is still held, in use or being flushed. It sends no message.
    pub fn check(&self, name: &Name, token: u64) -> Result<()> {
        self.check_as(name, Some(Token(token))).map(drop)
    }

    /// Cancels every acquire of this client that waits for the lock; [`ErrorKind::NotFound`] if
    /// there is none. Each ends with [`ErrorKind::Cancelled`], or with its grant if that came first.
    pub fn cancel(&self, name: &Name) -> Result<()> {
        let mut state = self.state()?;
        state.user.session.server().check_extended()?;
        if state.cancel_each(&|op| op.kind.wants(name)) {
            return Ok(());
        }
        Err(ErrorKind::NotFound.because(format!("no acquire of this client waits for lock {name}")))
    }

    /// Sets the function that is told of each lost lock, cached ones too. It runs on a library
    /// thread, perhaps several at once, and has [`loss_margin`](Self::loss_margin) to act before
    /// another client can be granted the lock. A broken lock passes on as soon as it returns.
    ///
    /// This reserves a thread for it; [`ErrorKind::System`] means that none could start.
    pub fn on_loss(&self, callback: impl Fn(&Name, u64) + Send + Sync + 'static) -> Result<()> {
        driver::set_callback(&self.shared, Callback::Loss, Box::new(callback))
    }

    /// With `cache=on`, sets the function that runs before a lock goes back to the server: on the
    /// releasing thread if the lock was in use, or else on a library thread. It may block and use
    /// this client, but must not acquire the same lock.
    ///
    /// This reserves a thread for it, as [`on_loss`](Self::on_loss) does.
    pub fn on_return(&self, callback: impl Fn(&Name, u64) + Send + Sync + 'static) -> Result<()> {
        driver::set_callback(&self.shared, Callback::Return, Box::new(callback))
    }

    /// Why a grant was lost, given the name and token that the loss callback got. It sends no message.
    /// `None` if that is not known, as after a thousand later losses.
    pub fn loss_reason(&self, name: &Name, token: u64) -> Option<Loss> {
        self.state().ok()?.user.session.holds().losses().find(name, Some(Token(token))).cloned()
    }

    /// A fifth of the lease.
    pub fn loss_margin(&self) -> Duration {
        self.margin
    }

    /// The option `timeout`: how long it waits for a server that is not heard from.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// For `yfs lock` on one host: the session lives for as long as any process has this open.
    #[doc(hidden)]
    pub fn lifeline(&self) -> Result<Option<OwnedFd>> {
        let (state, kept) = (self.state()?, self.lifeline.as_deref().map(Lifeline::kept));
        let file = state.user.session.lease().file().and_then(|file| file.descriptor()).or(kept);
        file.map(|file| file.try_clone_to_owned())
            .transpose()
            .map_err(|cause| Error::system("make a descriptor", cause))
    }

    /// A descriptor to poll: it is readable while [`next`](Self::next) has a result. Do not read it.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.shared.ready_fd(|driver| driver.results.ready())
    }

    /// For a language whose signal handlers run only when it is asked. A thread that has waited for the
    /// server for `first` calls the hook, which says when to call it again, or `None` to cancel the call.
    #[doc(hidden)]
    pub fn set_wait_hook(&self, first: Duration, hook: fn() -> Option<Duration>) -> Result<()> {
        self.state()?.user.set_wait_hook(first, hook);
        Ok(())
    }

    /// Frees every lock, fails every wait, and waits for running callbacks. Dropping the client
    /// does the same. A callback may call it.
    pub fn close(&self) {
        if !self.origin.is_here() {
            return;
        }
        let Some(threads) = locked(&self.threads).take() else { return };
        // An error means that the client has failed, which ends its threads too.
        let _ = self.state().and_then(|mut state| state.close(self.close_time));
        exit::unregister(&self.shared);
        threads.join(&self.shared);
    }
}

/// What a holder can do with its grant, and finding a lock's leader.
impl Client {
    /// Which of a lock's slots a grant has, in rising order from 0; none for a plain lock. It sends no message.
    pub fn slots(&self, name: &Name, token: u64) -> Result<Vec<u32>> {
        let slots = self.state()?.drive(|session, now| session.slots(now, (name, Token(token))))?;
        Ok(slots.into_iter().map(u32::from).collect())
    }

    /// Changes the value that [`leader`](Self::leader) and its watchers see.
    pub fn set_value(&self, name: &Name, token: u64, value: &[u8]) -> Result<()> {
        self.call(|session, now, to| session.amend(now, (name, Token(token)), &|it| it.set_value(value), to))
            .map(drop)
    }

    /// How many acquires are in the lock's queue.
    pub fn waiter_count(&self, name: &Name) -> Result<u64> {
        name.check()?;
        self.query(Message::WaiterCount { name: name.clone() })
    }

    /// Turns an exclusive hold into a shared one, with the same token and no writer in between. With
    /// `cache=on` it first runs the return callback. Stop writing before you call it: if the server
    /// does not answer, the hold is shared all the same.
    pub fn downgrade(&self, name: &Name, token: u64) -> Result<()> {
        let (mut state, grant) = (self.state()?, (name, Token(token)));
        if state.user.session.holds().flushes() {
            state.drive(|session, now| {
                session.change_grant(now, grant, |grant| grant.check_convertible(name, Mode::Exclusive))
            })?;
            state.flush(&[(name.clone(), Token(token))])?;
        }
        drop(state);
        self.call(|session, now, to| session.amend(now, grant, &|grant| grant.downgrade(name), to)).map(drop)
    }

    /// Turns a shared hold into an exclusive one, ahead of all waiters, once the other holders have left.
    /// The token that it returns replaces the old one. A failure leaves the hold as it was.
    ///
    /// [`ErrorKind::Conflict`] means that another holder is upgrading, and waits for this one to release.
    /// Past its timeout it still waits for a silent server, while the lease lasts.
    pub fn upgrade(&self, name: &Name, token: u64, timeout: Duration) -> Result<u64> {
        let timeout = self.state()?.user.admit_acquire(timeout)?;
        Ok(self.call(|session, now, to| session.upgrade(now, (name, Token(token)), timeout, to))?.token().0)
    }

    /// Releases a grant under which nothing was done, such as one that crossed a cancel. That ends its
    /// minimum hold too. It never blocks.
    pub fn decline(&self, names: &[Name], token: u64) -> Result<()> {
        self.state()?.drive(|session, now| session.decline(now, names, Token(token)))
    }

    /// The lock's oldest holder, with its value; `None` if no client holds it. It waits for a recovering
    /// server to know.
    pub fn leader(&self, name: &Name) -> Result<Option<Leader>> {
        self.next_leader(&mut Watch::new(name.clone()), Duration::MAX)
    }

    /// Waits until the leader, or its value, is not what the watch has seen, and returns the present one.
    /// Once it has seen anything, it waits through any outage. [`ErrorKind::Retry`] after the timeout.
    pub fn next_leader(&self, watch: &mut Watch, timeout: Duration) -> Result<Option<Leader>> {
        self.call(|session, now, to| session.observe(now, watch, timeout, to))?;
        Ok(watch.leader())
    }
}

// The short way to a kept lock and back makes no system call and wakes nobody. Where more is needed it changes
// nothing, and the caller goes the long way.
impl Client {
    /// If the caller `gets_token`, no other take will show the same one.
    #[inline(always)]
    pub(crate) fn take<'a>(
        &self,
        lock: impl Into<Lookup<'a>>,
        mode: Mode,
        gets_token: bool,
    ) -> Option<Token> {
        self.records()?.take(
            lock.into(),
            mode,
            Some(Waiting::here(gets_token)),
            CycleClock::now_at_the_latest,
        )
    }

    /// For a task, which belongs to no thread.
    pub(super) fn take_for_task(&self, name: &Name, mode: Mode) -> Option<Token> {
        self.records()?.take(name.into(), mode, None, CycleClock::now_at_the_latest)
    }

    /// See [`Asker::is_unread`].
    #[inline(always)]
    pub(crate) fn put_one_back<'a>(
        &self,
        lock: impl Into<Lookup<'a>>,
        token: Option<Token>,
        is_unread: bool,
    ) -> bool {
        let Some(records) = self.records() else { return false };
        records.put_back(
            lock.into(),
            Asker { is_unread, ..Asker::here(token) },
            CycleClock::now_at_the_latest,
        )
    }

    #[inline]
    fn records(&self) -> Option<&LockRecords> {
        self.records.as_deref().filter(|_| self.origin.is_here())
    }

    #[inline(never)]
    pub(crate) fn acquire_the_long_way(
        &self,
        locks: &[(Name, Mode)],
        terms: Option<Box<Terms>>,
        timeout: Duration,
        gets_token: bool,
    ) -> Result<Token> {
        let (mut state, to) = (self.shared.lock()?, Recipient::Thread(Waiting::here(gets_token)));
        let timeout = state.user.admit_acquire(timeout)?;
        let id = state.drive(|session, now| session.acquire(now, locks, terms, timeout, to))?;
        state.await_result(id).map(Done::token)
    }

    pub(super) fn release_as(&self, names: &[Name], token: Option<Token>, is_unread: bool) -> Result<()> {
        match names {
            [name] if self.put_one_back(name, token, is_unread) => Ok(()),
            _ => self.release_the_long_way(names, token),
        }
    }

    #[inline(never)]
    pub(crate) fn release_the_long_way(&self, names: &[Name], token: Option<Token>) -> Result<()> {
        let (mut state, asker) = (self.shared.lock()?, Asker::here(token));
        let to = || Recipient::Thread(Waiting { thread: asker.thread, gets_token: false });
        let Releasing { mut request, to_flush, loss } =
            state.drive(|session, now| session.release(now, names, asker, to()))?;
        if !to_flush.is_empty() {
            state.flush(&to_flush)?;
            request = state.drive(|session, now| session.give_back(now, &to_flush, to()))?;
        }
        if let Some(id) = request {
            state.await_result(id)?;
            // A static destructor may release the last lock after the exit hook has run.
            if state.user.session.is_closing() {
                state.await_until(Time::now() + EXIT_TIME, &|driver| !driver.session.is_closing())?;
            }
        }
        loss.map_or(Ok(()), Err)
    }

    /// The token check, of this grant or else of the calling thread's.
    fn check_as(&self, name: &Name, token: Option<Token>) -> Result<Token> {
        let asker = Asker::here(token);
        if let Some(records) = self.records()
            && let Some(token) = records.check(name.into(), asker, CycleClock::now_at_the_latest)
        {
            return Ok(token);
        }
        self.state()?.drive(|session, now| {
            let token = session.check(now, name, asker)?;
            session.server().check_extended().map(|()| token)
        })
    }

    pub(super) fn query<T: Decode>(&self, message: Message) -> Result<T> {
        decode_result(&self.answer_to(message)?)
    }

    fn answer_to(&self, message: Message) -> Result<Box<[u8]>> {
        match self.call(|session, now, to| session.query(now, message, to))? {
            Done::Answer(body) => Ok(body),
            _ => unreachable!("a query ends with an answer"),
        }
    }

    /// Makes a request, and waits for its result.
    fn call(
        &self,
        ask: impl FnOnce(&mut ClientSession, Time, Recipient) -> Result<RequestId>,
    ) -> Result<Done> {
        let mut state = self.state()?;
        let id = state.drive(|session, now| ask(session, now, Recipient::Thread(Waiting::here(true))))?;
        state.await_result(id)
    }

    #[inline(never)]
    pub(super) fn state(&self) -> Result<Locked<'_, Driver>> {
        self.shared.lock()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.origin.is_here() {
            return self.close();
        }
        // The sockets, and the threads, are the parent's.
        std::mem::forget((self.shared.clone(), self.threads.get_mut().map(Option::take)));
    }
}
