//! Where the result of each of the program's calls goes, and the thread that reads for calls that were only started.
//!
//! That thread begins with a client's first started call. It sends, reads, redials and times calls out, so
//! the program need only wait for the descriptor or for its waker. While the program is collecting results it
//! does all that itself, which saves waking two threads for each batch, and the thread stands back.

use std::collections::VecDeque;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Duration;

use slab::Slab;

use super::calls::Ticket;
use super::ready::ReadyFlag;
use super::reply::Reply;
use super::shared_connection::{Connection, Guarded, Locked, Receiver, SharedConnection, WaitRole, WakeKey};
use crate::limits::{MAX_CALLS_PER_CLIENT, MAX_STARTED_BYTES};
use crate::rpc::protocol::marshal::{Encode, Raw};
use crate::rpc::protocol::wire::Answer;
use crate::sys::{self, ThreadId, Time};
use crate::{Error, ErrorKind, Result};

/// Above every slot's index, so a caller that waits is asked to read first.
const THREAD: WakeKey = WakeKey(u64::MAX);
const COLLECTOR: WakeKey = WakeKey(u64::MAX - 1);
/// How often the thread looks whether the program is still collecting, and so the longest that a call stays queued.
const STAND_BACK: Duration = Duration::from_millis(1);
/// With no call pending nothing wakes the thread, so it looks this often whether it has written all.
const LAST_FRAMES_LOOK: Duration = Duration::from_millis(100);
/// A program collects until there is nothing, and its other descriptors wait meanwhile. So polling must soon end.
const MAX_POLLS_IN_BATCH: u64 = 16;

pub type SharedResults = SharedConnection<Results>;
type CallResult = Result<Reply<Vec<u8>>>;

/// How a call begun with [`Client::start`](super::Client::start) ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// What `start` returned.
    pub call: Ticket,
    /// What [`Client::call_bytes`](super::Client::call_bytes) would have given.
    pub result: Result<Reply<Vec<u8>>>,
}

/// Who gets a call's result.
#[derive(Clone, Copy)]
pub enum ReplyTo {
    /// A thread waits for this slot.
    Caller(usize),
    /// A future has this slot.
    Future(usize),
    Queue,
}

#[derive(Default)]
pub struct ReplySlot {
    outcome: Option<CallResult>,
    waker: Option<Waker>,
}

#[derive(Default)]
pub struct Results {
    slots: Slab<ReplySlot>,
    queue: VecDeque<Finished>,
    queued_bytes: usize,
    /// Pending calls for which no caller waits.
    started: usize,
    /// Wakers are the program's code, so the thread runs them, without the mutex.
    due_wakers: Vec<Waker>,
    /// From the first result in the queue until the program has found that there are no more.
    ready: ReadyFlag,
    /// The program has collected, or been told to, since the thread last looked.
    is_collecting: bool,
    /// How often it has found the queue empty since `ready` changed.
    reads_in_batch: u64,
    thread_stands_back: bool,
    thread: Option<JoinHandle<()>>,
    thread_id: Option<ThreadId>,
    is_closed: bool,
}

impl Receiver for Results {
    type Purpose = ReplyTo;

    #[inline]
    fn receive(
        &mut self,
        connection: &mut Connection<ReplyTo>,
        call: Ticket,
        to: ReplyTo,
        answer: Result<Answer<'_>>,
    ) {
        let result = answer.map(Reply::copied);
        match to {
            ReplyTo::Caller(slot) => {
                self.slots[slot].outcome = Some(result);
                return connection.wake(WakeKey(slot as u64));
            }
            ReplyTo::Future(slot) => {
                // One that has just been dropped has none.
                if let Some(slot) = self.slots.get_mut(slot) {
                    slot.outcome = Some(result);
                    self.due_wakers.extend(slot.waker.take());
                }
            }
            ReplyTo::Queue => {
                self.queued_bytes += size_of_result(&result);
                self.queue.push_back(Finished { call, result });
            }
        }
        self.started -= 1;
        if !self.due_wakers.is_empty() || !self.is_left_to_program() {
            connection.wake(THREAD);
        }
    }
}

impl Results {
    /// The program will come for more, and the thread will soon look whether it has.
    fn is_left_to_program(&self) -> bool {
        self.ready.is_set() && self.thread_stands_back
    }

    pub fn ready(&mut self) -> &mut ReadyFlag {
        &mut self.ready
    }

    fn set_ready(&mut self, is_ready: bool) {
        if is_ready != self.ready.is_set() {
            (self.is_collecting, self.reads_in_batch) = (is_ready, 0);
            self.ready.set(is_ready);
        }
    }

    /// The oldest result, where there is nothing else to do.
    pub fn next_in_batch(&mut self) -> Option<Finished> {
        let finished = self.queue.pop_front()?;
        self.queued_bytes -= size_of_result(&finished.result);
        self.is_collecting = true;
        self.set_ready(!self.queue.is_empty() || self.started > 0);
        Some(finished)
    }

    /// Takes a future's result, which frees its slot. Until there is one, `waker` is swapped for the last.
    pub fn poll_future(&mut self, slot: usize, waker: &mut Option<Waker>) -> Option<CallResult> {
        let outcome = self.slots[slot].outcome.take();
        if outcome.is_some() {
            self.slots.remove(slot);
        } else {
            mem::swap(&mut self.slots[slot].waker, waker);
        }
        outcome
    }
}

impl Locked<'_, Results> {
    #[inline]
    pub fn call(&mut self, procedure: u32, arguments: &impl Encode, timeout: Duration) -> CallResult {
        let Guarded { connection: Connection { channel, .. }, user } = &mut **self;
        let slot = user.slots.vacant_key();
        channel.begin(ReplyTo::Caller(slot), procedure, arguments, channel.now() + timeout)?;
        user.slots.insert(ReplySlot::default());
        loop {
            self.wait(WakeKey(slot as u64), WaitRole::Caller, Time::NEVER)?;
            if let Some(outcome) = self.user.slots[slot].outcome.take() {
                self.user.slots.remove(slot);
                return outcome;
            }
        }
    }

    /// Starts a call whose result goes to a future or else to the queue. Returns the future's slot too.
    pub fn start(
        mut self,
        shared: &Arc<SharedResults>,
        is_future: bool,
        procedure: u32,
        arguments: &[u8],
        timeout: Duration,
    ) -> Result<(Ticket, usize)> {
        let Guarded { connection, user } = &mut *self;
        let others = user.started + user.queue.len();
        if others >= MAX_CALLS_PER_CLIENT {
            let cause = format!("{MAX_CALLS_PER_CLIENT} calls are in flight or uncollected, the limit");
            return Err(ErrorKind::Limit.because(cause));
        }
        if connection.channel.calls().pending_bytes() + user.queued_bytes >= MAX_STARTED_BYTES {
            let limit = MAX_STARTED_BYTES >> 20;
            let cause = format!("this client has {limit} MiB in flight or uncollected, the limit");
            return Err(ErrorKind::Limit.because(cause));
        }
        if user.thread.is_none() {
            let shared = shared.clone();
            let thread = sys::spawn("yfs-calls", move || serve(&shared));
            user.thread = Some(thread.map_err(|cause| Error::system("start a thread", cause))?);
        }
        let (slot, deadline) = (user.slots.vacant_key(), connection.channel.now() + timeout);
        let to = if is_future { ReplyTo::Future(slot) } else { ReplyTo::Queue };
        let ticket = connection.channel.begin(to, procedure, &Raw(arguments), deadline)?;
        if is_future {
            user.slots.insert(ReplySlot::default());
        }
        user.started += 1;
        if !user.is_left_to_program() {
            connection.wake(THREAD);
        }
        // A lone call is written at once. One of many shares the next write, which is the thread's or the collector's.
        if others > 0 {
            self.unlock_without_writing();
        }
        Ok((ticket, slot))
    }

    /// For an empty queue: writes, reads, and leaves the rest to the thread if that brings nothing.
    pub fn collect(&mut self) -> Result<Option<Finished>> {
        if self.user.queue.is_empty() && self.user.started > 0 {
            // The next replies are usually microseconds away, and going by way of the thread takes longer.
            self.user.reads_in_batch += 1;
            let polls = self.user.is_left_to_program() && self.user.reads_in_batch <= MAX_POLLS_IN_BATCH;
            self.read_now(COLLECTOR, if polls { WaitRole::Caller } else { WaitRole::Listener })?;
        }
        let finished = self.user.next_in_batch();
        if finished.is_none() {
            if self.user.is_left_to_program() && self.user.started > 0 {
                self.connection.wake(THREAD);
            }
            self.user.set_ready(false);
        }
        Ok(finished)
    }

    pub fn set_reachable(&mut self, reachable: bool) {
        self.connection.channel.set_reachable(reachable);
        self.connection.wake(THREAD);
    }

    /// For a future that is dropped. Its slot has the program's waker, which must outlive the lock.
    pub fn abandon_future(mut self, ticket: Ticket, slot: usize) -> ReplySlot {
        self.connection.channel.cancel(ticket);
        self.user.slots.remove(slot)
    }
}

/// Gives up the calls that were started, and ends the thread.
pub fn close(shared: &SharedResults) {
    let (thread, thread_id) = shared.salvage(|results| {
        results.is_closed = true;
        (results.thread.take(), results.thread_id)
    });
    // A client that has failed has woken its thread already.
    if let Ok(mut state) = shared.lock() {
        state.connection.channel.fail_all(&ErrorKind::Cancelled.into());
        state.connection.wake(THREAD);
    }
    // A waker may drop the client.
    if let Some(thread) = thread
        && thread_id != Some(ThreadId::current())
    {
        let _ = thread.join();
    }
}

fn size_of_result(result: &CallResult) -> usize {
    result.as_ref().map_or(0, |reply| reply.value.len())
}

fn serve(shared: &SharedResults) {
    // An error is a panic on another thread. Whoever waits is sent to find that the client has failed.
    if !matches!(catch_unwind(AssertUnwindSafe(|| run(shared))), Ok(Ok(()))) {
        wake_all(shared.salvage(|results| {
            results.set_ready(true);
            let waiting = results.slots.iter_mut().filter_map(|(_, slot)| slot.waker.take());
            waiting.chain(results.due_wakers.drain(..)).collect()
        }));
    }
}

fn run(shared: &SharedResults) -> Result<()> {
    let mut state = shared.lock()?;
    state.user.thread_id = Some(ThreadId::current());
    while !state.user.is_closed {
        let Guarded { connection: Connection { channel, .. }, user: results } = &mut *state;
        if !results.queue.is_empty() {
            results.set_ready(true);
        }
        if !results.due_wakers.is_empty() {
            results.thread_stands_back = false;
            let wakers = mem::take(&mut results.due_wakers);
            state.unlocked(|| wake_all(wakers))?;
            continue;
        }
        results.thread_stands_back = mem::take(&mut results.is_collecting) && results.ready.is_set();
        let (role, until) = match results.started {
            _ if results.thread_stands_back => (WaitRole::Bystander, channel.now() + STAND_BACK),
            // A cancel has yet to be sent.
            0 if channel.needs_reader() => (WaitRole::Listener, channel.now() + LAST_FRAMES_LOOK),
            0 => (WaitRole::Bystander, Time::NEVER),
            _ => (WaitRole::Caller, Time::NEVER),
        };
        state.wait(THREAD, role, until)?;
    }
    Ok(())
}

fn wake_all(wakers: Vec<Waker>) {
    for waker in wakers {
        // One executor's panic must not strand the other calls.
        let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
    }
}
