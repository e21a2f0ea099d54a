//! What the program's threads do to a client. Each method is the short way, if there is one, and else one
//! input to the session, whose result it waits for or leaves to be collected.

use std::sync::Arc;
use std::time::Duration;

use super::close::{self, CLOSE_TIME};
use super::driver::{Driver, LEASE_THREAD, SharedDriver};
use super::exit::EXIT_TIME;
use super::results::Finished;
use super::session::{
    Asker, ClientSession, Done, LockRecords, Lookup, Recipient, Release, RequestId, Waiting, amendments,
};
use crate::lock::protocol::messages::{Message, NOENT, OK, decode_result};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::Terms;
use crate::rpc::Decode;
use crate::rpc::client::shared_connection::Locked;
use crate::sys::{CycleClock, Origin, Time};
use crate::{ErrorKind, Result};

pub struct Engine {
    shared: Arc<SharedDriver>,
    /// If it keeps locks.
    records: Option<Arc<LockRecords>>,
    origin: Origin,
}

// The short way to a kept lock and back. It makes no system call and wakes nobody; where more is needed it
// changes nothing, and the caller goes the long way.
impl Engine {
    pub fn new(shared: Arc<SharedDriver>, records: Arc<LockRecords>) -> Self {
        Self { origin: shared.origin, shared, records: Some(records).filter(|records| records.keeps_locks()) }
    }

    /// If the caller `gets_token`, no other take will show the same one.
    #[inline(always)]
    pub fn take<'a>(&self, lock: impl Into<Lookup<'a>>, mode: Mode, gets_token: bool) -> Option<Token> {
        self.records()?.take(
            lock.into(),
            mode,
            Some(Waiting::here(gets_token)),
            CycleClock::now_at_the_latest,
        )
    }

    #[inline(always)]
    pub fn put_back<'a>(&self, lock: impl Into<Lookup<'a>>, token: Option<Token>, is_unread: bool) -> bool {
        let Some(records) = self.records() else { return false };
        records.put_back(
            lock.into(),
            Asker { is_unread, ..Asker::here(token) },
            CycleClock::now_at_the_latest,
        )
    }

    /// For a task, which belongs to no thread.
    pub fn take_for_task(&self, name: &Name, mode: Mode) -> Option<Token> {
        self.records()?.take(name.into(), mode, None, CycleClock::now_at_the_latest)
    }

    #[inline]
    fn records(&self) -> Option<&LockRecords> {
        self.records.as_deref().filter(|_| self.origin.is_here())
    }
}

// Requests that the calling thread waits for.
impl Engine {
    pub fn acquire(
        &self,
        locks: &[(Name, Mode)],
        terms: Option<Box<Terms>>,
        timeout: Duration,
    ) -> Result<Token> {
        if let ([(name, mode)], None) = (locks, &terms)
            && let Some(token) = self.take(name, *mode, true)
        {
            return Ok(token);
        }
        self.acquire_the_long_way(locks, terms, timeout, true)
    }

    #[inline(never)]
    pub fn acquire_the_long_way(
        &self,
        locks: &[(Name, Mode)],
        terms: Option<Box<Terms>>,
        timeout: Duration,
        gets_token: bool,
    ) -> Result<Token> {
        let (mut state, to) = (self.shared.lock()?, Recipient::Thread(Waiting::here(gets_token)));
        let timeout = admit_acquire(&state.user, timeout)?;
        let id = state.drive(|session, now| session.acquire(now, locks, terms, timeout, to))?;
        state.await_result(id).map(Done::token)
    }

    /// See [`Asker::is_unread`].
    pub fn release(&self, names: &[Name], token: Option<Token>, is_unread: bool) -> Result<()> {
        match names {
            [name] if self.put_back(name, token, is_unread) => Ok(()),
            _ => self.release_the_long_way(names, token),
        }
    }

    #[inline(never)]
    pub fn release_the_long_way(&self, names: &[Name], token: Option<Token>) -> Result<()> {
        let (mut state, asker) = (self.shared.lock()?, Asker::here(token));
        let to = Recipient::Thread(Waiting { thread: asker.thread, gets_token: false });
        let Release { mut request, mut to_flush, loss } =
            state.drive(|session, now| session.release(now, names, asker, to))?;
        if !to_flush.is_empty() {
            close::flush(&mut state, &to_flush)?;
            state.user.callbacks.remove_taken_over(&mut to_flush);
            if !to_flush.is_empty() {
                request = state.drive(|session, now| session.give_back(now, &to_flush, this_thread()))?;
            }
        }
        if let Some(id) = request {
            state.await_result(id)?;
            // A static destructor may release the last lock after the exit hook has run.
            if state.user.session.leased.awaits_last_answer() {
                state.await_until(Time::now() + EXIT_TIME, &|driver| {
                    !driver.session.leased.awaits_last_answer()
                })?;
            }
        }
        loss.map_or(Ok(()), Err)
    }

    /// The token check, of this grant or else of the calling thread's.
    pub fn check(&self, name: &Name, token: Option<Token>) -> Result<Token> {
        let asker = Asker::here(token);
        if let Some(records) = self.records()
            && let Some(token) = records.check(name.into(), asker, CycleClock::now_at_the_latest)
        {
            return Ok(token);
        }
        self.state()?.drive(|session, now| {
            let token = session.check(now, name, asker)?;
            session.leased.check_extended().map(|()| token)
        })
    }

    pub fn slots(&self, name: &Name, token: Token) -> Result<Vec<u32>> {
        let slots = self.state()?.drive(|session, now| amendments::slots(session, now, (name, token)))?;
        Ok(slots.into_iter().map(u32::from).collect())
    }

    pub fn set_value(&self, name: &Name, token: Token, value: &[u8]) -> Result<()> {
        self.call(|session, now, to| amendments::set_value(session, now, (name, token), value, to)).map(drop)
    }

    pub fn downgrade(&self, name: &Name, token: Token) -> Result<()> {
        let mut state = self.state()?;
        state.drive(|session, now| amendments::check_downgrade(session, now, (name, token)))?;
        if state.user.session.holds().flushes() {
            close::flush(&mut state, &[(name.clone(), token)])?;
        }
        let to = this_thread();
        let id = state.drive(|session, now| amendments::downgrade(session, now, (name, token), to))?;
        state.await_result(id).map(drop)
    }

    pub fn upgrade(&self, name: &Name, token: Token, timeout: Duration) -> Result<Token> {
        let mut state = self.state()?;
        let (timeout, to) = (admit_acquire(&state.user, timeout)?, this_thread());
        let id = state.drive(|session, now| amendments::upgrade(session, now, (name, token), timeout, to))?;
        state.await_result(id).map(Done::token)
    }

    pub fn decline(&self, names: &[Name], token: Token) -> Result<()> {
        self.state()?.drive(|session, now| amendments::decline(session, now, names, token))
    }

    pub fn waiter_count(&self, name: &Name) -> Result<u64> {
        name.check()?;
        self.query(Message::WaiterCount { name: name.clone() })
    }

    pub fn query<T: Decode>(&self, message: Message) -> Result<T> {
        decode_result(&self.answer_to(message)?)
    }

    fn answer_to(&self, message: Message) -> Result<Box<[u8]>> {
        match self.call(|session, now, to| session.query(now, message, to))? {
            Done::Answer { status: OK, body } => Ok(body),
            Done::Answer { status: NOENT, .. } => Err(ErrorKind::NotFound.into()),
            Done::Answer { status, .. } => {
                Err(ErrorKind::Rpc.because(format!("the server answered with status {status}")))
            }
            _ => unreachable!("a query ends with an answer"),
        }
    }

    /// Makes a request, and waits for its result.
    pub fn call(
        &self,
        ask: impl FnOnce(&mut ClientSession, Time, Recipient) -> Result<RequestId>,
    ) -> Result<Done> {
        let mut state = self.state()?;
        let id = state.drive(|session, now| ask(session, now, this_thread()))?;
        state.await_result(id)
    }
}

// Requests that return at once.
impl Engine {
    pub fn start(
        &self,
        ask: impl FnOnce(&mut ClientSession, Time) -> Result<RequestId>,
    ) -> Result<RequestId> {
        let mut state = self.state()?;
        state.user.check_room_to_start()?;
        let id = state.drive(ask)?;
        read_for(&mut state, id);
        Ok(id)
    }

    pub fn start_acquire(
        &self,
        locks: &[(Name, Mode)],
        terms: Option<Box<Terms>>,
        timeout: Duration,
        to: Recipient,
    ) -> Result<RequestId> {
        self.start(|session, now| session.acquire(now, locks, terms, timeout, to))
    }

    pub fn start_release(&self, names: &[Name], token: Token, to: Recipient) -> Result<Option<RequestId>> {
        let mut state = self.state()?;
        let Release { request, mut to_flush, loss } =
            state.drive(|session, now| session.release(now, names, Asker::here(Some(token)), to))?;
        state.user.callbacks.remove_taken_over(&mut to_flush);
        for (name, token) in to_flush {
            state.drive(|session, _| session.flush_and_give_back(name, token));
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

    /// `names` are those that the request acquires.
    pub fn abandon(&self, request: RequestId, names: &[Name]) {
        // A client that has failed, or is the parent's, holds nothing for this process.
        let Ok(mut state) = self.state() else { return };
        state.drive(|session, now| session.disown(now, request));
        if let Some(Finished { result: Ok(token), .. }) = state.user.results.take_queued(Some(request))
            && !names.is_empty()
        {
            let _ = state.drive(|session, now| amendments::decline(session, now, names, Token(token)));
        }
    }

    #[inline(never)]
    pub fn state(&self) -> Result<Locked<'_, Driver>> {
        self.shared.lock()
    }

    pub fn shared(&self) -> &Arc<SharedDriver> {
        &self.shared
    }

    pub fn origin(&self) -> Origin {
        self.origin
    }
}

fn this_thread() -> Recipient {
    Recipient::Thread(Waiting::here(true))
}

/// Returns how long it may wait.
#[inline]
fn admit_acquire(driver: &Driver, timeout: Duration) -> Result<Duration> {
    crate::fault::Site::Acquire.pass();
    driver.callbacks.check_room()?;
    // A flush may want a lock that only the close will free.
    Ok(if driver.callbacks.is_taken_over() { timeout.min(CLOSE_TIME) } else { timeout })
}

/// The lease thread reads for a request that no caller waits for, and may be standing back.
fn read_for(state: &mut Locked<'_, Driver>, id: RequestId) {
    let is_awaited = state.user.session.ops().get(id).is_some_and(|op| !op.recipient.is_nobody());
    if is_awaited && state.user.schedule.start_reading() {
        state.connection.wake(LEASE_THREAD);
    }
}
