//! Threads for users' code, which may block. A job never waits while the pool can still grow.
//!
//! When the system refuses a thread, jobs wait for those that there are, and the pool's owner calls
//! [`ThreadPool::catch_up`] until more can start. A job that is accepted always runs, or is told why not.
//!
//! At most one thread at a time is woken for the queue. If it leaves jobs behind it wakes the next, so a burst
//! of short jobs costs few switches between threads. It is the one that worked last, so the others can idle and end.

use std::collections::VecDeque;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::limits::{MAX_POOL_QUEUE_BYTES, MAX_WAIT_FOR_A_THREAD};
use crate::rpc::transport::spin::{FirstPoll, Spinner};
use crate::sys::{self, Alarm, ThreadId, Time, locked, log_later};
use crate::{Error, ErrorKind, Result};

const IDLE_THREAD_LIFE: Duration = Duration::from_secs(10);
const PAUSE_BETWEEN_STARTS: Duration = Duration::from_millis(20);

struct PoolJob {
    bytes: usize,
    /// The job is of use only while this lives.
    wanted: Weak<()>,
    work: Box<dyn FnOnce(Result<()>) + Send>,
}

#[derive(Clone)]
pub struct ThreadPool(Arc<PoolInner>);

struct PoolInner {
    name: &'static str,
    max_threads: usize,
    max_queued: usize,
    stack_bytes: usize,
    polls: bool,
    idle_life: Duration,
    state: Mutex<Workers>,
    thread_ended: Condvar,
}

#[derive(Default)]
struct Workers {
    queue: VecDeque<PoolJob>,
    queued_bytes: usize,
    /// Jobs queued or running.
    jobs: usize,
    threads: usize,
    /// The next to be woken is at the end.
    idle: Vec<Arc<Alarm>>,
    /// A thread has been woken, and so will look at the queue.
    is_watched: bool,
    /// The last thread stays until the pool stops, and no job is ever turned away.
    reserved: bool,
    /// A thread could not start, and the next try is at this time.
    retry_at: Option<Time>,
    /// Since when no job has left the queue, once `catch_up` has seen that.
    stuck_since: Option<Time>,
    is_stopped: bool,
    /// Jobs that are inside `stop`.
    stoppers: usize,
    members: Vec<ThreadId>,
    handles: Vec<JoinHandle<()>>,
}

type LockedWorkers<'a> = MutexGuard<'a, Workers>;

impl ThreadPool {
    /// Has no thread until it has a job.
    pub fn new(name: &'static str, max_threads: usize, max_queued: usize) -> Self {
        Self::with_settings(name, max_threads, max_queued, sys::default_stack_bytes(), false)
    }

    /// `polls` is for jobs that follow each other closely: a thread polls briefly before it sleeps.
    pub fn with_settings(
        name: &'static str,
        max_threads: usize,
        max_queued: usize,
        stack_bytes: usize,
        polls: bool,
    ) -> Self {
        let (idle_life, (state, thread_ended)) = (IDLE_THREAD_LIFE, Default::default());
        Self(Arc::new(PoolInner {
            name,
            max_threads,
            max_queued,
            stack_bytes,
            polls,
            idle_life,
            state,
            thread_ended,
        }))
    }

    pub fn max_threads(&self) -> usize {
        self.0.max_threads
    }

    /// Queues a job that holds `bytes` of memory. One that cannot have a thread is called with an
    /// error: here, and then the result is false, or later.
    pub fn run(
        &self,
        bytes: usize,
        wanted: Weak<()>,
        work: impl FnOnce(Result<()>) + Send + 'static,
    ) -> bool {
        let mut state = self.state();
        let has_room = state.jobs < state.threads + self.0.max_queued
            && state.queued_bytes + bytes <= sys::affordable(MAX_POOL_QUEUE_BYTES, 1);
        let room = if has_room {
            self.make_room(&mut state)
        } else {
            Err(ErrorKind::Limit.because("the server's queue of calls is full; the call did not run"))
        };
        if room.is_err() {
            drop(state);
            work(room);
            return false;
        }
        self.enqueue(state, PoolJob { bytes, wanted, work: Box::new(work) });
        true
    }

    /// Refuses the queued jobs that are no longer wanted, if so many may be that it is worth looking at them all.
    pub fn drop_unwanted(&self, suspected: usize) -> bool {
        let mut state = self.state();
        if suspected <= state.queue.len() / 8 {
            return false;
        }
        let (wanted, unwanted) =
            state.queue.drain(..).partition::<VecDeque<_>, _>(|job| job.wanted.strong_count() > 0);
        state.queue = wanted;
        for job in unwanted {
            state = self.run_job(state, job, Err(ErrorKind::Cancelled.into()));
        }
        true
    }

    /// Keeps one thread until `stop`, for `run_reserved`.
    pub fn reserve_thread(&self) -> Result<()> {
        let mut state = self.state();
        if state.threads == 0 && !state.is_stopped {
            self.start_thread(&mut state)?;
        }
        state.reserved = true;
        Ok(())
    }

    /// Queues a job that is certain to run, unless the pool has stopped. The caller bounds the queue.
    pub fn run_reserved(&self, work: impl FnOnce() + Send + 'static) -> bool {
        let mut state = self.state();
        assert!(state.reserved, "no thread was reserved");
        if self.make_room(&mut state).is_err() {
            drop(state);
            return false;
        }
        self.enqueue(state, PoolJob { bytes: 0, wanted: Weak::new(), work: Box::new(|_| work()) });
        true
    }

    pub fn is_full(&self) -> bool {
        let state = self.state();
        state.jobs >= state.threads + self.0.max_queued
    }

    pub fn is_short_of_threads(&self) -> bool {
        self.state().retry_at.is_some()
    }

    /// Starts the threads that could not start earlier, and returns when to call it again.
    pub fn catch_up(&self, now: Time) -> Time {
        let mut state = self.state();
        if state.retry_at.is_none_or(|retry_at| now < retry_at) {
            return state.retry_at.unwrap_or(Time::NEVER);
        }
        while state.jobs > state.threads && state.threads < self.0.max_threads {
            let Err(cause) = self.start_thread(&mut state) else { continue };
            state.retry_at = Some(now + PAUSE_BETWEEN_STARTS);
            // The jobs that have threads may be waiting for those that have none, which must not hang unseen.
            if now - *state.stuck_since.get_or_insert(now) >= MAX_WAIT_FOR_A_THREAD {
                drop(self.refuse_waiting(state, &not_run(&cause)));
            }
            return now + PAUSE_BETWEEN_STARTS;
        }
        (state.retry_at, state.stuck_since) = (None, None);
        Time::NEVER
    }

    /// Refuses new jobs and, unless a thread is reserved, those that have no thread. It waits for
    /// the others, but not for one that is calling this.
    /// False if some still run when the time is up.
    pub fn stop(&self, patience: Duration) -> bool {
        let mut state = self.state();
        state.is_stopped = true;
        for alarm in state.idle.drain(..) {
            if alarm.ring() {
                alarm.wake();
            }
        }
        state = self.refuse_waiting(state, &stopping());
        let is_member = state.members.contains(&ThreadId::current());
        // There may be no other thread to run the jobs that are queued behind this one.
        while is_member
            && state.retry_at.is_some()
            && let Some(job) = state.queue.pop_front()
        {
            state = self.run_job(state, job, Ok(()));
        }
        // Jobs that stop the pool must not wait for each other.
        state.stoppers += usize::from(is_member);
        self.0.thread_ended.notify_all();
        let others_run = |state: &mut Workers| state.threads > if is_member { state.stoppers } else { 0 };
        let waited = self.0.thread_ended.wait_timeout_while(state, patience, others_run);
        let (mut state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        state.stoppers -= usize::from(is_member);
        if state.threads == 0 {
            let handles = mem::take(&mut state.handles);
            drop(state);
            for handle in handles {
                let _ = handle.join();
            }
        }
        !wait.timed_out()
    }

    fn state(&self) -> LockedWorkers<'_> {
        locked(&self.0.state)
    }

    /// Starts a thread for one more job, if it needs one.
    fn make_room(&self, state: &mut Workers) -> Result<()> {
        if state.is_stopped {
            return Err(stopping());
        }
        let wants_thread = state.jobs >= state.threads && state.threads < self.0.max_threads;
        // In a shortage `catch_up` does the trying: a burst of jobs would make a failing call each.
        if wants_thread
            && (state.retry_at.is_none() || state.threads == 0)
            && let Err(error) = self.start_thread(state)
        {
            if state.threads == 0 {
                return Err(not_run(&error));
            }
            state.retry_at = Some(Time::ZERO);
        }
        Ok(())
    }

    fn enqueue(&self, mut state: LockedWorkers<'_>, job: PoolJob) {
        state.jobs += 1;
        state.queued_bytes += job.bytes;
        state.queue.push_back(job);
        unlock(state);
    }

    fn refuse_waiting<'a>(&'a self, mut state: LockedWorkers<'a>, reason: &Error) -> LockedWorkers<'a> {
        while !state.reserved
            && state.jobs > state.threads
            && let Some(job) = state.queue.pop_front()
        {
            state = self.run_job(state, job, Err(reason.clone()));
        }
        state
    }

    fn start_thread(&self, state: &mut Workers) -> Result<()> {
        state.handles.retain(|handle| !handle.is_finished());
        let pool = self.clone();
        let handle = sys::spawn_with_stack(self.0.name, self.0.stack_bytes, move || pool.work());
        state.handles.push(handle.map_err(|cause| Error::system("start a thread", cause))?);
        state.threads += 1;
        Ok(())
    }

    fn work(&self) {
        let (alarm, mut spinner) = (Arc::new(Alarm::default()), Spinner::new(self.0.polls));
        let (mut state, mut has_idled) = (self.state(), false);
        state.members.push(ThreadId::current());
        loop {
            while let Some(job) = state.queue.pop_front() {
                (state, has_idled) = (self.run_job(state, job, Ok(())), false);
            }
            if state.is_stopped || (has_idled && !(state.reserved && state.threads == 1)) {
                break;
            }
            // One thread that polls is enough, and it stays the next to be woken.
            let polls = state.idle.last().is_none_or(|next| next.is_asleep());
            let place = state.idle.len() - usize::from(!polls);
            state.idle.insert(place, alarm.clone());
            alarm.reset();
            drop(state);
            if polls {
                spinner.spin(FirstPoll::AfterYield, || alarm.has_rung().then_some(()));
            }
            alarm.sleep(Time::now() + self.0.idle_life);
            state = self.state();
            has_idled = !alarm.has_rung();
            if has_idled {
                state.idle.retain(|other| !Arc::ptr_eq(other, &alarm));
            } else {
                state.is_watched = false;
            }
        }
        state.threads -= 1;
        state.members.retain(|&member| member != ThreadId::current());
        self.0.thread_ended.notify_all();
    }

    fn run_job<'a>(
        &'a self,
        mut state: LockedWorkers<'a>,
        job: PoolJob,
        start: Result<()>,
    ) -> LockedWorkers<'a> {
        state.queued_bytes -= job.bytes;
        state.stuck_since = None;
        unlock(state);
        if catch_unwind(AssertUnwindSafe(|| (job.work)(start))).is_err() {
            log_later!(Error, "a job on thread {} panicked", self.0.name);
        }
        let mut state = self.state();
        state.jobs -= 1;
        state
    }
}

/// Lets go of the state, and sees to it that a thread comes for what is queued.
fn unlock(mut state: LockedWorkers<'_>) {
    if !state.queue.is_empty()
        && !state.is_watched
        && let Some(alarm) = state.idle.pop()
    {
        state.is_watched = true;
        let is_asleep = alarm.ring();
        drop(state);
        if is_asleep {
            alarm.wake();
        }
    }
}

pub fn stopping() -> Error {
    ErrorKind::Unreachable.because("the server is stopping; the call did not run")
}

fn not_run(cause: &Error) -> Error {
    cause.kind().because(format!("{cause}; the call did not run"))
}

/// For the simulation, which plays the threads itself.
#[cfg(test)]
impl ThreadPool {
    pub fn without_threads(threads: usize, max_queued: usize) -> Self {
        let pool = Self::new("simulated", threads, max_queued);
        pool.state().threads = threads;
        pool
    }

    pub fn has_job_and_thread(&self) -> bool {
        let state = self.state();
        !state.queue.is_empty() && state.jobs - state.queue.len() < state.threads
    }

    pub fn run_next_here(&self) {
        let mut state = self.state();
        let job = state.queue.pop_front().expect("a job is queued");
        drop(self.run_job(state, job, Ok(())));
    }
}

#[cfg(test)]
mod tests;
