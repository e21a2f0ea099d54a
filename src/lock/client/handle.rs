//! The program's handle on a client. Each method is a few lines: the short way if there is one, and else
//! one input to the session, whose result it waits for or leaves to be collected.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use once_cell::race::OnceBox;

use super::callbacks::{Function, Run};
use super::close::{self, CLOSE_TIME, CLOSE_TIME_WITH_STANDBYS};
use super::driver::{Driver, LEASE_THREAD, Shared};
use super::exit::{self, EXIT_TIME};
use super::futures::{self, AsyncGuard};
use super::guard::Guard;
use super::request::Request;
use super::results::Finished;
use super::search::Search;
use super::session::{
    Asker, Binding, Callback, Done, Lookup, Loss, Postponed, Recipient, Release, RequestId, Session, Table,
    Watch, amendments,
};
use super::settings::Settings;
use super::threads::Threads;
use super::{operator, probe};
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::protocol::condition::Condition;
use crate::lock::protocol::leader::Leader;
use crate::lock::protocol::messages::{Message, NOENT, OK, SessionId, decode_result};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::report::{LockStatus, Query};
use crate::lock::protocol::terms::Terms;
use crate::lock::protocol::word::WordInbox;
use crate::rpc::Decode;
use crate::rpc::client::shared_connection::Locked;
use crate::rpc::transport::lifeline::Lifeline;
use crate::sys::{CycleClock, Event, LogThread, Origin, ThreadId, Time};
use crate::{Error, ErrorKind, Result};

/// A holder of locks. Any number of threads may share it, and any of them may release.
///
/// If the process exits normally without dropping it, idle cached locks go back, and its session
/// ends unless a lock is in use.
pub struct Client {
    shared: Arc<Shared>,
    /// If it keeps locks.
    table: Option<Arc<Table>>,
    origin: Origin,
    /// Taken by the close.
    threads: Mutex<Option<Threads>>,
    ready: OnceBox<Arc<Event>>,
    caches: bool,
    margin: Duration,
    timeout: Duration,
    close_time: Duration,
    lifeline: Option<Arc<Lifeline>>,
    _log: LogThread,
}

/// Connecting, taking locks and releasing them.
impl Client {
    /// Connects to a server, or to the active one of several: `a:7749,b:7749?lease=2s&cache=on`.
    ///
    /// The options are `lease`, `cache`, `release`, `deadlock`, `label`, `pid`, `timeout`, `poll`,
    /// `shm`, `stat_procedure` and `tls_*`.
    /// `pid` is for a client that holds locks for another process: status shows that one, and the
    /// locks outlast this one's death until the lease ends, also over a Unix socket.
    pub fn connect(address: &str) -> Result<Self> {
        let settings = Settings::parse(address)?;
        let (caches, timeout) = (settings.profile.cache, settings.options.patience.time);
        let close_time = if settings.endpoints.len() > 1 { CLOSE_TIME_WITH_STANDBYS } else { CLOSE_TIME };
        let mut session = Session::new(
            Time::now(),
            settings.profile.clone(),
            settings.folder(),
            settings.transport.lifeline.clone().map(WordInbox::of),
            settings.options,
            Postponed::new(),
        );
        let mut search = Search::new(settings.endpoints.clone(), settings.timeout);
        let channel = probe::find_first(&settings, &mut search, &mut session)?;
        let (margin, table) =
            (session.margin(), Some(session.holds().table().clone()).filter(|table| table.keeps_locks()));
        let shared = Arc::new(Shared::new(channel, Driver::new(session, search))?);
        let lifeline = settings.transport.lifeline.clone();
        let threads = Mutex::new(Some(Threads::start(&shared, settings)?));
        exit::register(&shared, table.clone());
        let (origin, ready, _log) = (shared.origin, OnceBox::new(), LogThread::keep());
        Ok(Self {
            shared,
            table,
            origin,
            threads,
            ready,
            caches,
            margin,
            timeout,
            close_time,
            lifeline,
            _log,
        })
    }

    /// Takes one lock exclusively, waiting as long as it takes.
    pub fn lock(&self, name: impl Into<Name>) -> Result<Guard<'_>> {
        self.acquire(&[(name.into(), Mode::Exclusive)], Duration::MAX)
    }

    /// Takes all these locks or none. A zero timeout tries, and `Duration::MAX` waits for ever.
    ///
    /// [`ErrorKind::Retry`] means that they were not obtained in time.
    pub fn acquire(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<Guard<'_>> {
        Ok(Guard::new(self, locks, self.acquire_token(locks, None, timeout)?))
    }

    /// Like [`acquire`](Self::acquire). A grant with slots, a value or a minimum hold is never cached.
    pub fn request(&self, request: &Request) -> Result<Guard<'_>> {
        let (locks, terms, timeout) = request.parts()?;
        Ok(Guard::new(self, locks, self.acquire_token(locks, terms, timeout)?))
    }

    #[inline(always)]
    pub(crate) fn acquire_token(
        &self,
        locks: &[(Name, Mode)],
        terms: Option<Box<Terms>>,
        timeout: Duration,
    ) -> Result<u64> {
        if let ([(name, mode)], None, Some(_)) = (locks, &terms, &self.table)
            && let Some(token) = self.take(name.into(), *mode)
        {
            return Ok(token);
        }
        self.await_grant(timeout, |session, now, timeout, to| session.acquire(now, locks, terms, timeout, to))
    }

    /// The short way to a kept lock. It makes no system call and wakes nobody; where more is
    /// needed it changes nothing, and the caller goes the long way.
    #[inline(always)]
    pub(crate) fn take(&self, lock: Lookup<'_>, mode: Mode) -> Option<u64> {
        Some(self.table()?.take(lock, mode, Some(ThreadId::current()), CycleClock::now_at_the_latest)?.0)
    }

    /// For a token that `acquire_token` has returned, before the program sees it. One that nobody has seen
    /// may serve the next take too.
    pub(crate) fn show_token(&self, name: &Name, token: u64) -> u64 {
        if let Some(table) = self.table().filter(|_| !self.caches) {
            table.show_token(name.into(), Token(token));
        }
        token
    }

    /// The short way back, likewise.
    #[inline(always)]
    pub(crate) fn put_back(&self, lock: Lookup<'_>, token: Option<u64>) -> Option<()> {
        self.table()?.put_back(lock, Asker::here(token.map(Token)), CycleClock::now_at_the_latest)
    }

    #[inline(always)]
    fn table(&self) -> Option<&Table> {
        self.table.as_deref().filter(|_| self.origin.is_here())
    }

    #[inline(never)]
    fn await_grant(
        &self,
        mut timeout: Duration,
        ask: impl FnOnce(&mut Session, Time, Duration, Recipient) -> Result<RequestId>,
    ) -> Result<u64> {
        let mut state = self.shared.lock()?;
        crate::fault::Site::Acquire.pass();
        state.user.callbacks.check_room()?;
        // A flush may want a lock that only the close will free.
        if state.user.closing.is_emptying_cache() {
            timeout = timeout.min(CLOSE_TIME);
        }
        let id = state.drive(|session, now| ask(session, now, timeout, this_thread()))?;
        state.await_result(id).map(|done| done.token().0)
    }

    /// Releases locks that no [`Guard`] stands for. Without a token it means the calling thread's own grant,
    /// if it has one, but a loss that the program has not heard of may come first.
    ///
    /// [`ErrorKind::NotHeld`] changes nothing. [`ErrorKind::Lost`] means that they were lost first.
    /// With `release=async` it does not wait for the server, and reports only a loss that is known.
    pub fn release(&self, names: &[Name], token: Option<u64>) -> Result<()> {
        if token.is_none() && !self.caches && self.table.is_some() {
            // A guard may stand for one all the same, and must not take the next holder's token for its own.
            for name in names {
                let _ = self.token(name);
            }
        }
        self.release_unguarded(names, token)
    }

    #[inline]
    pub(crate) fn release_unguarded(&self, names: &[Name], token: Option<u64>) -> Result<()> {
        if let ([name], Some(_)) = (names, &self.table)
            && self.put_back(name.into(), token).is_some()
        {
            return Ok(());
        }
        let (mut state, asker) = (self.shared.lock()?, Asker::here(token.map(Token)));
        let Release { mut request, mut to_flush, loss } = state
            .drive(|session, now| session.release(now, names, asker, Recipient::Thread(asker.thread)))?;
        if !to_flush.is_empty() {
            close::flush(&mut state, &to_flush)?;
            state.user.closing.remove_taken_over(&mut to_flush);
            if !to_flush.is_empty() {
                request = state.drive(|session, now| session.give_back(now, &to_flush, this_thread()))?;
            }
        }
        if let Some(id) = request {
            state.await_result(id)?;
            // A static destructor may release the last lock after the exit hook has run.
            if state.user.session.is_ending() {
                state.await_until(Time::now() + EXIT_TIME, |driver| !driver.session.is_ending())?;
            }
        }
        loss.map_or(Ok(()), Err)
    }

    /// The fencing token of a lock, only while it is held. It sends no message.
    pub fn token(&self, name: &Name) -> Result<u64> {
        self.find_token(name, Asker::here(None))
    }

    /// Whether one particular grant is still held, in use or being flushed. It sends no message.
    pub fn check(&self, name: &Name, token: u64) -> Result<()> {
        self.find_token(name, Asker::here(Some(Token(token)))).map(drop)
    }

    fn find_token(&self, name: &Name, asker: Asker) -> Result<u64> {
        if let Some(token) =
            self.table().and_then(|it| it.check(name.into(), asker, CycleClock::now_at_the_latest))
        {
            return Ok(token.0);
        }
        self.state()?.drive(|session, now| {
            let token = session.check(now, name, asker)?;
            session.check_extended().map(|()| token.0)
        })
    }

    /// Cancels every acquire of this client that waits for the lock; [`ErrorKind::NotFound`] if
    /// there is none. Each ends with [`ErrorKind::Cancelled`], or with its grant if that came first.
    pub fn cancel(&self, name: &Name) -> Result<()> {
        self.state()?.drive(|session, now| {
            session.check_extended()?;
            let mut result =
                Err(ErrorKind::NotFound.because(format!("no acquire of this client waits for lock {name}")));
            for id in session.ops().select(&|op| op.wants(name)) {
                result = session.cancel(now, id).or(result);
            }
            result
        })
    }

    /// Sets the function that is told of each lost lock, cached ones too. It runs on a library
    /// thread, perhaps several at once, and has [`loss_margin`](Self::loss_margin) to act before
    /// another client can be granted the lock. A broken lock passes on as soon as it returns.
    ///
    /// This reserves a thread for it; [`ErrorKind::System`] means that none could start.
    pub fn on_loss(&self, callback: impl Fn(&Name, u64) + Send + Sync + 'static) -> Result<()> {
        self.set_callback(Callback::Loss, Box::new(callback))
    }

    /// With `cache=on`, sets the function that runs before a lock goes back to the server: on the
    /// releasing thread if the lock was in use, or else on a library thread. It may block and use
    /// this client, but must not acquire the same lock.
    ///
    /// This reserves a thread for it, as [`on_loss`](Self::on_loss) does.
    pub fn on_return(&self, callback: impl Fn(&Name, u64) + Send + Sync + 'static) -> Result<()> {
        self.set_callback(Callback::Return, Box::new(callback))
    }

    fn set_callback(&self, kind: Callback, run: Box<Run>) -> Result<()> {
        let holder: Weak<Shared> = Arc::downgrade(&self.shared);
        // Declared first, so that whichever function is left here is dropped without the mutex.
        let mut function = Some(Function::new(run, holder));
        let mut state = self.state()?;
        let is_used = kind == Callback::Loss || self.caches;
        state.user.callbacks.swap(kind, &mut function, is_used)?;
        if is_used {
            state.drive(|session, now| session.parts(now).0.expect(kind));
        }
        Ok(())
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
        let (mut state, kept) = (self.state()?, self.lifeline.as_deref().map(Lifeline::kept));
        let file = state.user.session.file().or(kept).map(|file| file.try_clone_to_owned());
        file.transpose().map_err(|cause| Error::system("make a descriptor", cause))
    }

    /// Frees every lock, fails every wait, and waits for running callbacks. Dropping the client
    /// does the same. A callback may call it.
    pub fn close(&self) {
        if !self.origin.is_here() {
            return;
        }
        let threads = self.threads.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(threads) = threads {
            close::close(&self.shared, threads, self.close_time);
        }
    }

    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }

    #[inline(never)]
    pub(super) fn state(&self) -> Result<Locked<'_, Driver>> {
        self.shared.lock()
    }

    /// Makes a request, and waits for its result.
    fn call(&self, ask: impl FnOnce(&mut Session, Time, Recipient) -> Result<RequestId>) -> Result<Done> {
        let mut state = self.state()?;
        let id = state.drive(|session, now| ask(session, now, this_thread()))?;
        state.await_result(id)
    }
}

/// What a holder can do with its grant, and finding a lock's leader.
impl Client {
    /// Which of a lock's slots a grant has, in rising order from 0; none for a plain lock. It sends no message.
    pub fn slots(&self, name: &Name, token: u64) -> Result<Vec<u32>> {
        let slots =
            self.state()?.drive(|session, now| amendments::slots(session, now, (name, Token(token))))?;
        Ok(slots.into_iter().map(u32::from).collect())
    }

    /// Changes the value that [`leader`](Self::leader) and its watchers see.
    pub fn set_value(&self, name: &Name, token: u64, value: &[u8]) -> Result<()> {
        self.call(|session, now, to| amendments::set_value(session, now, (name, Token(token)), value, to))
            .map(drop)
    }

    /// How many acquires are in the lock's queue.
    pub fn waiter_count(&self, name: &Name) -> Result<u64> {
        name.check()?;
        self.ask(Message::WaiterCount { name: name.clone() })
    }

    /// Turns an exclusive hold into a shared one, with the same token and no writer in between. With
    /// `cache=on` it first runs the return callback. Stop writing before you call it: if the server
    /// does not answer, the hold is shared all the same.
    pub fn downgrade(&self, name: &Name, token: u64) -> Result<()> {
        let mut state = self.state()?;
        state.drive(|session, now| amendments::check_downgrade(session, now, (name, Token(token))))?;
        if state.user.session.holds().flushes() {
            close::flush(&mut state, &[(name.clone(), Token(token))])?;
        }
        let id = state
            .drive(|session, now| amendments::downgrade(session, now, (name, Token(token)), this_thread()))?;
        state.await_result(id).map(drop)
    }

    /// Turns a shared hold into an exclusive one, ahead of all waiters, once the other holders have left.
    /// The token that it returns replaces the old one. A failure leaves the hold as it was.
    ///
    /// [`ErrorKind::Conflict`] means that another holder is upgrading, and waits for this one to release.
    /// Past its timeout it still waits for a silent server, while the lease lasts.
    pub fn upgrade(&self, name: &Name, token: u64, timeout: Duration) -> Result<u64> {
        self.await_grant(timeout, |session, now, timeout, to| {
            amendments::upgrade(session, now, (name, Token(token)), timeout, to)
        })
    }

    /// Releases a grant under which nothing was done, such as one that crossed a cancel. That ends its
    /// minimum hold too. It never blocks.
    pub fn decline(&self, names: &[Name], token: u64) -> Result<()> {
        self.state()?.drive(|session, now| amendments::decline(session, now, names, Token(token)))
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

/// For an event loop: requests that return at once.
impl Client {
    /// Begins an acquire and returns at once. Its result comes from [`next`](Self::next).
    pub fn start(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<RequestId> {
        self.begin(|session, now| session.acquire(now, locks, None, timeout, Recipient::Queue))
    }

    /// Begins a [`request`](Self::request), in the way of [`start`](Self::start).
    pub fn start_request(&self, request: &Request) -> Result<RequestId> {
        self.start_request_for(Recipient::Queue, request)
    }

    fn start_request_for(&self, to: Recipient, request: &Request) -> Result<RequestId> {
        let (locks, terms, timeout) = request.parts()?;
        self.begin(|session, now| session.acquire(now, locks, terms, timeout, to))
    }

    /// Begins an [`upgrade`](Self::upgrade), in the way of [`start`](Self::start).
    pub fn start_upgrade(&self, name: &Name, token: u64, timeout: Duration) -> Result<RequestId> {
        self.begin(|session, now| {
            amendments::upgrade(session, now, (name, Token(token)), timeout, Recipient::Queue)
        })
    }

    /// Begins a [`next_leader`](Self::next_leader), in the way of [`start`](Self::start). Its result is the
    /// leader's token, or 0 for none, and [`Watch::leader`] has the rest.
    pub fn start_watch(&self, watch: &mut Watch, timeout: Duration) -> Result<RequestId> {
        self.begin(|session, now| session.observe(now, watch, timeout, Recipient::Queue))
    }

    fn begin(&self, ask: impl FnOnce(&mut Session, Time) -> Result<RequestId>) -> Result<RequestId> {
        let mut state = self.state()?;
        if state.user.session.ops().len() + state.user.results.queued() >= MAX_WAITERS_PER_CLIENT {
            let cause = format!("{MAX_WAITERS_PER_CLIENT} requests are waiting or uncollected, the limit");
            return Err(ErrorKind::Limit.because(cause));
        }
        state.user.callbacks.check_room()?;
        let id = state.drive(ask)?;
        read_for(&mut state, id);
        Ok(id)
    }

    /// Begins a [`release`](Self::release), whose result comes from [`next`](Self::next) with the token 0.
    /// `None` means that there is nothing to wait for. A return callback runs on a library thread.
    pub fn start_release(&self, names: &[Name], token: u64) -> Result<Option<RequestId>> {
        self.start_release_for(Recipient::Queue, names, token)
    }

    pub(super) fn start_release_for(
        &self,
        to: Recipient,
        names: &[Name],
        token: u64,
    ) -> Result<Option<RequestId>> {
        let mut state = self.state()?;
        let Release { request, mut to_flush, loss } =
            state.drive(|session, now| session.release(now, names, Asker::here(Some(Token(token))), to))?;
        state.user.closing.remove_taken_over(&mut to_flush);
        for (name, token) in to_flush {
            state.drive(|session, now| session.parts(now).0.notify(Callback::Return, name, token, true));
        }
        if let Some(id) = request {
            read_for(&mut state, id);
        }
        drop(state);
        let Some(loss) = loss else { return Ok(request) };
        if let Some(id) = request {
            self.abandon(id, &[]);
        }
        Err(loss)
    }

    /// A descriptor to poll: it is readable while [`next`](Self::next) has a result. Do not read it.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        let mut state = self.state()?;
        let ready = self.ready.get_or_try_init(|| Event::new().map(|event| Box::new(Arc::new(event))));
        let ready = ready.map_err(|cause| Error::system("make a descriptor", cause))?;
        state.user.results.set_ready_event(ready.clone());
        Ok(ready.as_fd())
    }

    /// The oldest result of [`start`](Self::start) that is not yet collected. It never blocks.
    pub fn next(&self) -> Result<Option<Finished>> {
        Ok(self.state()?.user.results.take_queued(None))
    }

    /// Cancels one request, in the way of [`cancel`](Self::cancel).
    pub fn cancel_request(&self, request: RequestId) -> Result<()> {
        self.state()?.drive(|session, now| session.cancel(now, request))
    }

    /// Cancels a request whose result has not been collected, and sees to it that [`next`](Self::next)
    /// never returns one. For an acquire give its `names`: a grant that comes all the same is then
    /// [declined](Self::decline). A release carries on. It never blocks.
    pub fn abandon(&self, request: RequestId, names: &[Name]) {
        // A client that has failed, or is the parent's, holds nothing for this process.
        let Ok(mut state) = self.state() else { return };
        state.drive(|session, now| session.parts(now).1.disown(now, request));
        if let Some(Finished { result: Ok(token), .. }) = state.user.results.take_queued(Some(request))
            && !names.is_empty()
        {
            let _ = state.drive(|session, now| amendments::decline(session, now, names, Token(token)));
        }
    }

    /// For a language whose signal handlers run only when it is asked. A thread that has waited for the
    /// server for `first` calls the hook, which says when to call it again, or `None` to cancel the call.
    #[doc(hidden)]
    pub fn set_wait_hook(&self, first: Duration, hook: fn() -> Option<Duration>) -> Result<()> {
        self.state()?.user.wait_hook = Some((first, hook));
        Ok(())
    }

    /// [`lock`](Self::lock), as a future for any runtime. Dropping it at any point leaves nothing held.
    ///
    /// ```
    /// # async fn example(client: &yfs::lock::Client) -> yfs::Result<()> {
    /// let guard = client.lock_async("nightly-report").await?;
    /// println!("working under fencing token {}", guard.token());
    /// guard.release().await
    /// # }
    /// ```
    pub async fn lock_async(&self, name: impl Into<Name>) -> Result<AsyncGuard<'_>> {
        self.request_async(&Request::new().lock(name, Mode::Exclusive)).await
    }

    /// [`request`](Self::request), in the way of [`lock_async`](Self::lock_async). Its timeout needs no
    /// timer of the runtime's.
    pub async fn request_async(&self, request: &Request) -> Result<AsyncGuard<'_>> {
        let names: Vec<Name> = request.names().cloned().collect();
        let token =
            futures::outcome(self, &names, |to| self.start_request_for(to, request).map(Some)).await?;
        Ok(AsyncGuard::new(self, names, token))
    }

    /// [`release`](Self::release), as a future. Once polled, it completes even if it is dropped.
    pub async fn release_async(&self, names: &[Name], token: u64) -> Result<()> {
        futures::outcome(self, &[], |to| self.start_release_for(to, names, token)).await.map(drop)
    }

    /// [`next_leader`](Self::next_leader), as a future. Dropping it loses no change.
    pub async fn next_leader_async(&self, watch: &mut Watch, timeout: Duration) -> Result<Option<Leader>> {
        let start = |to| self.begin(|session, now| session.observe(now, watch, timeout, to)).map(Some);
        futures::outcome(self, &[], start).await?;
        Ok(watch.leader())
    }
}

/// An operator's calls.
impl Client {
    /// The lab's stat. Our server gives its count of grants, whatever the lock; a classic one
    /// gives what its author chose.
    pub fn stat(&self, lid: u64) -> Result<u64> {
        let binding = self.state()?.user.session.binding();
        match binding {
            Some(Binding::Classic { clt, stat_procedure: procedure }) => {
                self.ask::<u32>(Message::ClassicStat { procedure, clt, lid }).map(u64::from)
            }
            _ => self.ask(Message::GrantCount),
        }
    }

    /// One page of the locks that are held or waited for, in name order; empty at the end.
    /// Under an access file it has only those that the caller may see.
    pub fn status(&self, query: &Query) -> Result<Vec<LockStatus>> {
        operator::status(self, query)
    }

    /// Whether the server is recovering, and for whom it waits, and whether its store is failing.
    pub fn condition(&self) -> Result<Condition> {
        self.ask(Message::Condition)
    }

    /// Takes a lock from its present holders, and returns once they are gone. One with a lease is
    /// told first, or its lease is waited out. [`ErrorKind::NotFound`] if the lock is free.
    pub fn break_lock(&self, name: &Name) -> Result<()> {
        operator::break_lock(self, name)
    }

    /// Ends the session of the client that has this number in [`Client::status`] or
    /// [`Client::condition`]. Its locks pass on as soon as that is stored, and it can never reclaim
    /// them. [`ErrorKind::NotFound`] if there is no such session.
    ///
    /// This is for a client that is known to be dead. One that lives gets no margin, and may
    /// believe in its locks until its lease runs out; only tokens then protect the resource.
    pub fn evict(&self, client: u64) -> Result<()> {
        let session = SessionId(client);
        self.ask(Message::Evict { session }).map_err(|error| match error.kind() {
            ErrorKind::NotFound => ErrorKind::NotFound.because(format!("client {session} has no session")),
            _ => error,
        })
    }

    /// Takes a lock from holders that are known to be dead, without waiting out their leases:
    /// it [evicts](Client::evict) them, with the same risk, so they lose their other locks too.
    ///
    /// A recovering server does not know what the clients that it awaits held. If it awaits one
    /// and the lock may be that one's, it is evicted, and its number is returned. If it awaits
    /// several, the error names them.
    pub fn force_break(&self, name: &Name) -> Result<Option<u64>> {
        operator::force_break(self, name)
    }

    pub(super) fn ask<T: Decode>(&self, message: Message) -> Result<T> {
        match self.call(|session, now, to| session.query(now, message, to))? {
            Done::Answer { status: OK, body } => decode_result(&body),
            Done::Answer { status: NOENT, .. } => Err(ErrorKind::NotFound.into()),
            Done::Answer { status, .. } => {
                Err(ErrorKind::Rpc.because(format!("the server answered with status {status}")))
            }
            _ => unreachable!("a query ends with an answer"),
        }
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

fn this_thread() -> Recipient {
    Recipient::Thread(ThreadId::current())
}

/// The lease thread reads for a request that no caller waits for, and may be standing back.
fn read_for(state: &mut Locked<'_, Driver>, id: RequestId) {
    let is_awaited = state.user.session.ops().get(id).is_some_and(|op| !op.recipient.is_nobody());
    if is_awaited && state.user.schedule.start_reading() {
        state.connection.wake(LEASE_THREAD);
    }
}
