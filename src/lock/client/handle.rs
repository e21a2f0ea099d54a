//! The program's handle on a client: what each call promises. The [`Engine`] does the work.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use once_cell::race::OnceBox;

use super::callbacks::{Function, LockFn};
use super::close::{self, CLOSE_TIME, CLOSE_TIME_WITH_STANDBYS};
use super::driver::{Driver, SharedDriver};
use super::engine::Engine;
use super::guard::{AsyncGuard, Guard};
use super::request::Request;
use super::results::Finished;
use super::search::ServerSearch;
use super::session::{Callback, ClientSession, Loss, Postponed, Recipient, RequestId, Watch, amendments};
use super::settings::ClientSettings;
use super::threads::Threads;
use super::{exit, futures, operator, probe};
use crate::lock::protocol::condition::Condition;
use crate::lock::protocol::leader::Leader;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::report::{LockStatus, Query};
use crate::lock::protocol::word::WordInbox;
use crate::rpc::transport::lifeline::Lifeline;
use crate::sys::{Event, LogThread, Time, locked};
use crate::{Error, ErrorKind, Result};

/// A holder of locks. Any number of threads may share it, and any of them may release.
///
/// If the process exits normally without dropping it, idle cached locks go back, and its session
/// ends unless a lock is in use.
pub struct Client {
    engine: Engine,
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
        let settings = ClientSettings::parse(address)?;
        let (caches, timeout) = (settings.profile.cache, settings.options.patience.time);
        let close_time = if settings.endpoints.len() > 1 { CLOSE_TIME_WITH_STANDBYS } else { CLOSE_TIME };
        let mut session = ClientSession::new(
            Time::now(),
            settings.profile.clone(),
            settings.folder.clone(),
            settings.transport.lifeline.clone().map(WordInbox::of),
            settings.options,
            Postponed::new(),
        );
        let mut search = ServerSearch::new(settings.endpoints.clone(), settings.timeout);
        let channel = probe::find_first(&settings, &mut search, &mut session)?;
        let margin = session.lease().margin();
        let records = session.holds().records().clone();
        let shared = Arc::new(SharedDriver::new(channel, Driver::new(session, search))?);
        let lifeline = settings.transport.lifeline.clone();
        let threads = Mutex::new(Some(Threads::start(&shared, settings)?));
        exit::register(&shared, records.clone());
        let (engine, ready, _log) = (Engine::new(shared, records), OnceBox::new(), LogThread::keep());
        Ok(Self { engine, threads, ready, caches, margin, timeout, close_time, lifeline, _log })
    }

    /// Takes one lock exclusively, waiting as long as it takes.
    pub fn lock(&self, name: impl Into<Name>) -> Result<Guard<'_>> {
        self.acquire(&[(name.into(), Mode::Exclusive)], Duration::MAX)
    }

    /// Takes all these locks or none. A zero timeout tries, and `Duration::MAX` waits for ever.
    ///
    /// [`ErrorKind::Retry`] means that they were not obtained in time.
    pub fn acquire(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<Guard<'_>> {
        Ok(Guard::new(&self.engine, locks, self.engine.acquire(locks, None, timeout)?))
    }

    /// Like [`acquire`](Self::acquire). A grant with slots, a value or a minimum hold is never cached.
    pub fn request(&self, request: &Request) -> Result<Guard<'_>> {
        let (locks, terms, timeout) = request.parts()?;
        Ok(Guard::new(&self.engine, locks, self.engine.acquire(locks, terms, timeout)?))
    }

    /// Releases locks that no [`Guard`] stands for. Without a token it means the calling thread's own grant,
    /// if it has one, but a loss that the program has not heard of may come first.
    ///
    /// [`ErrorKind::NotHeld`] changes nothing. [`ErrorKind::Lost`] means that they were lost first.
    /// With `release=async` it does not wait for the server, and reports only a loss that is known.
    pub fn release(&self, names: &[Name], token: Option<u64>) -> Result<()> {
        self.engine.release(names, token.map(Token), false)
    }

    /// For a language that must prepare for a call that may block: the token, if a kept grant serves the request.
    #[doc(hidden)]
    pub fn take_kept(&self, request: &Request) -> Option<u64> {
        let Ok(([(name, mode)], None, _)) = request.parts() else { return None };
        Some(self.engine.take(name, *mode, true)?.0)
    }

    /// Likewise: true if the grant is kept, and so is now released. If its token `is_unread`, and never will
    /// be read, the lock's next take may have the same one.
    #[doc(hidden)]
    pub fn put_back(&self, names: &[Name], token: u64, is_unread: bool) -> bool {
        matches!(names, [name] if self.engine.put_back(name, Some(Token(token)), is_unread))
    }

    /// The fencing token of a lock, only while it is held. It sends no message.
    pub fn token(&self, name: &Name) -> Result<u64> {
        Ok(self.engine.check(name, None)?.0)
    }

    /// Whether one particular grant is still held, in use or being flushed. It sends no message.
    pub fn check(&self, name: &Name, token: u64) -> Result<()> {
        self.engine.check(name, Some(Token(token))).map(drop)
    }

    /// Cancels every acquire of this client that waits for the lock; [`ErrorKind::NotFound`] if
    /// there is none. Each ends with [`ErrorKind::Cancelled`], or with its grant if that came first.
    pub fn cancel(&self, name: &Name) -> Result<()> {
        self.engine.state()?.drive(|session, now| {
            session.leased.check_extended()?;
            if session.cancel_each(now, &|op| op.wants(name)) {
                return Ok(());
            }
            Err(ErrorKind::NotFound.because(format!("no acquire of this client waits for lock {name}")))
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

    fn set_callback(&self, kind: Callback, run: Box<LockFn>) -> Result<()> {
        let holder: Weak<SharedDriver> = Arc::downgrade(self.engine.shared());
        // Declared first, so that whichever function is left here is dropped without the mutex.
        let mut function = Some(Function::new(run, holder));
        let mut state = self.engine.state()?;
        let is_used = kind == Callback::Loss || self.caches;
        state.user.callbacks.swap(kind, &mut function, is_used)?;
        if is_used {
            state.user.session.expect(kind);
        }
        Ok(())
    }

    /// Why a grant was lost, given the name and token that the loss callback got. It sends no message.
    /// `None` if that is not known, as after a thousand later losses.
    pub fn loss_reason(&self, name: &Name, token: u64) -> Option<Loss> {
        self.engine.state().ok()?.user.session.holds().losses().find(name, Some(Token(token))).cloned()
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
        let (state, kept) = (self.engine.state()?, self.lifeline.as_deref().map(Lifeline::kept));
        let file = state.user.session.lease().descriptor().or(kept).map(|file| file.try_clone_to_owned());
        file.transpose().map_err(|cause| Error::system("make a descriptor", cause))
    }

    #[cfg(feature = "capi")]
    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Frees every lock, fails every wait, and waits for running callbacks. Dropping the client
    /// does the same. A callback may call it.
    pub fn close(&self) {
        if !self.engine.origin().is_here() {
            return;
        }
        let threads = locked(&self.threads).take();
        if let Some(threads) = threads {
            close::close(self.engine.shared(), threads, self.close_time);
        }
    }
}

/// What a holder can do with its grant, and finding a lock's leader.
impl Client {
    /// Which of a lock's slots a grant has, in rising order from 0; none for a plain lock. It sends no message.
    pub fn slots(&self, name: &Name, token: u64) -> Result<Vec<u32>> {
        self.engine.slots(name, Token(token))
    }

    /// Changes the value that [`leader`](Self::leader) and its watchers see.
    pub fn set_value(&self, name: &Name, token: u64, value: &[u8]) -> Result<()> {
        self.engine.set_value(name, Token(token), value)
    }

    /// How many acquires are in the lock's queue.
    pub fn waiter_count(&self, name: &Name) -> Result<u64> {
        self.engine.waiter_count(name)
    }

    /// Turns an exclusive hold into a shared one, with the same token and no writer in between. With
    /// `cache=on` it first runs the return callback. Stop writing before you call it: if the server
    /// does not answer, the hold is shared all the same.
    pub fn downgrade(&self, name: &Name, token: u64) -> Result<()> {
        self.engine.downgrade(name, Token(token))
    }

    /// Turns a shared hold into an exclusive one, ahead of all waiters, once the other holders have left.
    /// The token that it returns replaces the old one. A failure leaves the hold as it was.
    ///
    /// [`ErrorKind::Conflict`] means that another holder is upgrading, and waits for this one to release.
    /// Past its timeout it still waits for a silent server, while the lease lasts.
    pub fn upgrade(&self, name: &Name, token: u64, timeout: Duration) -> Result<u64> {
        Ok(self.engine.upgrade(name, Token(token), timeout)?.0)
    }

    /// Releases a grant under which nothing was done, such as one that crossed a cancel. That ends its
    /// minimum hold too. It never blocks.
    pub fn decline(&self, names: &[Name], token: u64) -> Result<()> {
        self.engine.decline(names, Token(token))
    }

    /// The lock's oldest holder, with its value; `None` if no client holds it. It waits for a recovering
    /// server to know.
    pub fn leader(&self, name: &Name) -> Result<Option<Leader>> {
        self.next_leader(&mut Watch::new(name.clone()), Duration::MAX)
    }

    /// Waits until the leader, or its value, is not what the watch has seen, and returns the present one.
    /// Once it has seen anything, it waits through any outage. [`ErrorKind::Retry`] after the timeout.
    pub fn next_leader(&self, watch: &mut Watch, timeout: Duration) -> Result<Option<Leader>> {
        self.engine.call(|session, now, to| session.observe(now, watch, timeout, to))?;
        Ok(watch.leader())
    }
}

/// For an event loop: requests that return at once.
impl Client {
    /// Begins an acquire and returns at once. Its result comes from [`next`](Self::next).
    pub fn start(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<RequestId> {
        self.engine.start_acquire(locks, None, timeout, Recipient::Queue)
    }

    /// Begins a [`request`](Self::request), in the way of [`start`](Self::start).
    pub fn start_request(&self, request: &Request) -> Result<RequestId> {
        let (locks, terms, timeout) = request.parts()?;
        self.engine.start_acquire(locks, terms, timeout, Recipient::Queue)
    }

    /// Begins an [`upgrade`](Self::upgrade), in the way of [`start`](Self::start).
    pub fn start_upgrade(&self, name: &Name, token: u64, timeout: Duration) -> Result<RequestId> {
        self.engine.start(|session, now| {
            amendments::upgrade(session, now, (name, Token(token)), timeout, Recipient::Queue)
        })
    }

    /// Begins a [`next_leader`](Self::next_leader), in the way of [`start`](Self::start). Its result is the
    /// leader's token, or 0 for none, and [`Watch::leader`] has the rest.
    pub fn start_watch(&self, watch: &mut Watch, timeout: Duration) -> Result<RequestId> {
        self.engine.start(|session, now| session.observe(now, watch, timeout, Recipient::Queue))
    }

    /// Begins a [`release`](Self::release), whose result comes from [`next`](Self::next) with the token 0.
    /// `None` means that there is nothing to wait for. A return callback runs on a library thread.
    pub fn start_release(&self, names: &[Name], token: u64) -> Result<Option<RequestId>> {
        self.engine.start_release(names, Token(token), Recipient::Queue)
    }

    /// A descriptor to poll: it is readable while [`next`](Self::next) has a result. Do not read it.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        let mut state = self.engine.state()?;
        let ready = self.ready.get_or_try_init(|| Event::new().map(|event| Box::new(Arc::new(event))));
        let ready = ready.map_err(|cause| Error::system("make a descriptor", cause))?;
        state.user.results.set_ready_event(ready.clone());
        Ok(ready.as_fd())
    }

    /// The oldest result of [`start`](Self::start) that is not yet collected. It never blocks.
    pub fn next(&self) -> Result<Option<Finished>> {
        Ok(self.engine.state()?.user.results.take_queued(None))
    }

    /// Cancels one request, in the way of [`cancel`](Self::cancel).
    pub fn cancel_request(&self, request: RequestId) -> Result<()> {
        self.engine.state()?.drive(|session, now| session.cancel(now, request))
    }

    /// Cancels a request whose result has not been collected, and sees to it that [`next`](Self::next)
    /// never returns one. For an acquire give its `names`: a grant that comes all the same is then
    /// [declined](Self::decline). A release carries on. It never blocks.
    pub fn abandon(&self, request: RequestId, names: &[Name]) {
        self.engine.abandon(request, names);
    }

    /// For a language whose signal handlers run only when it is asked. A thread that has waited for the
    /// server for `first` calls the hook, which says when to call it again, or `None` to cancel the call.
    #[doc(hidden)]
    pub fn set_wait_hook(&self, first: Duration, hook: fn() -> Option<Duration>) -> Result<()> {
        self.engine.state()?.user.wait_hook = Some((first, hook));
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
        let locks = [(name.into(), Mode::Exclusive)];
        let token = futures::acquire(&self.engine, &locks, None, Duration::MAX).await?;
        Ok(AsyncGuard(Guard::new(&self.engine, &locks, token)))
    }

    /// [`request`](Self::request), in the way of [`lock_async`](Self::lock_async). Its timeout needs no
    /// timer of the runtime's.
    pub async fn request_async(&self, request: &Request) -> Result<AsyncGuard<'_>> {
        let (locks, terms, timeout) = request.parts()?;
        let token = futures::acquire(&self.engine, locks, terms, timeout).await?;
        Ok(AsyncGuard(Guard::new(&self.engine, locks, token)))
    }

    /// [`release`](Self::release), as a future. Once polled, it completes even if it is dropped.
    pub async fn release_async(&self, names: &[Name], token: u64) -> Result<()> {
        futures::release(&self.engine, names, Token(token)).await
    }

    /// [`next_leader`](Self::next_leader), as a future. Dropping it loses no change.
    pub async fn next_leader_async(&self, watch: &mut Watch, timeout: Duration) -> Result<Option<Leader>> {
        futures::observe(&self.engine, watch, timeout).await?;
        Ok(watch.leader())
    }
}

/// An operator's calls.
impl Client {
    /// The lab's stat. Our server gives its count of grants, whatever the lock; a classic one
    /// gives what its author chose.
    pub fn stat(&self, lid: u64) -> Result<u64> {
        operator::stat(&self.engine, lid)
    }

    /// One page of the locks that are held or waited for, in name order; empty at the end.
    /// Under an access file it has only those that the caller may see.
    pub fn status(&self, query: &Query) -> Result<Vec<LockStatus>> {
        operator::status(&self.engine, query)
    }

    /// Whether the server is recovering, and for whom it waits, and whether its store is failing.
    pub fn condition(&self) -> Result<Condition> {
        operator::condition(&self.engine)
    }

    /// Takes a lock from its present holders, and returns once they are gone. One with a lease is
    /// told first, or its lease is waited out. [`ErrorKind::NotFound`] if the lock is free.
    pub fn break_lock(&self, name: &Name) -> Result<()> {
        operator::break_lock(&self.engine, name)
    }

    /// Ends the session of the client that has this number in [`Client::status`] or
    /// [`Client::condition`]. Its locks pass on as soon as that is stored, and it can never reclaim
    /// them. [`ErrorKind::NotFound`] if there is no such session.
    ///
    /// This is for a client that is known to be dead. One that lives gets no margin, and may
    /// believe in its locks until its lease runs out; only tokens then protect the resource.
    pub fn evict(&self, client: u64) -> Result<()> {
        operator::evict(&self.engine, client)
    }

    /// Takes a lock from holders that are known to be dead, without waiting out their leases:
    /// it [evicts](Client::evict) them, with the same risk, so they lose their other locks too.
    ///
    /// A recovering server does not know what the clients that it awaits held. If it awaits one
    /// and the lock may be that one's, it is evicted, and its number is returned. If it awaits
    /// several, the error names them.
    pub fn force_break(&self, name: &Name) -> Result<Option<u64>> {
        operator::force_break(&self.engine, name)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.engine.origin().is_here() {
            return self.close();
        }
        // The sockets, and the threads, are the parent's.
        std::mem::forget((self.engine.shared().clone(), self.threads.get_mut().map(Option::take)));
    }
}
