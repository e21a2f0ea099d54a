//! Threads for users' code, which may block. A job never waits while the pool can still grow.
//!
//! When the system refuses a thread, jobs wait for those that there are, and the pool's owner calls
//! [`Pool::catch_up`] until more can start. A job that is accepted always runs, or is told why not.
//!
//! At most one thread at a time is woken for the queue. If it leaves jobs behind it wakes the next, so a burst
//! of short jobs costs few switches between threads.

use std::collections::VecDeque;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::limits::{MAX_POOL_QUEUE_BYTES, MAX_WAIT_FOR_A_THREAD};
use crate::rpc::transport::spin::{FirstPoll, Spinner};
use crate::sys::{self, ThreadId, Time, locked, log_later};
use crate::{Error, ErrorKind, Result};

const IDLE_THREAD_LIFE: Duration = Duration::from_secs(10);
const PAUSE_BETWEEN_STARTS: Duration = Duration::from_millis(20);

struct Job {
    bytes: usize,
    /// The job is of use only while this lives.
    wanted: Weak<()>,
    work: Box<dyn FnOnce(Result<()>) + Send>,
}

#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    name: &'static str,
    max_threads: usize,
    max_queued: usize,
    stack_bytes: usize,
    polls: bool,
    state: Mutex<Workers>,
    job_came: Condvar,
    thread_ended: Condvar,
    /// Whether `Workers::shortage` has one, to read without the mutex.
    is_short: AtomicBool,
    /// That of `Workers::queue`, likewise.
    queue_length: AtomicUsize,
}

#[derive(Default)]
struct Workers {
    queue: VecDeque<Job>,
    is_stopped: bool,
    threads: usize,
    sleepers: usize,
    /// When a thread last ran out of work and found no other asleep.
    all_needed_at: Time,
    /// A thread polls, or has been woken, and so will look at the queue.
    is_watched: bool,
    /// The last thread stays until the pool stops, and no job is ever turned away.
    reserved: bool,
    shortage: Option<Shortage>,
    /// Jobs queued or running.
    jobs: usize,
    queued_bytes: usize,
    /// Jobs that are inside `stop`.
    stoppers: usize,
    members: Vec<ThreadId>,
    handles: Vec<JoinHandle<()>>,
}

impl Workers {
    /// Asked before each sleep. Sleepers are woken in turn, so after a burst a light load lets none stay idle for long.
    fn has_had_a_spare_thread(&mut self) -> bool {
        let now = Time::now();
        if self.sleepers == 0 {
            self.all_needed_at = now;
        }
        now - self.all_needed_at >= IDLE_THREAD_LIFE
    }
}

/// A thread could not start.
#[derive(Default)]
struct Shortage {
    retry_at: Time,
    /// Since when no job has left the queue, once `catch_up` has seen that.
    stuck_since: Option<Time>,
}

impl Pool {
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
        Self(Arc::new(Shared {
            name,
            max_threads,
            max_queued,
            stack_bytes,
            polls,
            state: Mutex::default(),
            job_came: Condvar::new(),
            thread_ended: Condvar::new(),
            is_short: AtomicBool::new(false),
            queue_length: AtomicUsize::new(0),
        }))
    }

    pub fn max_threads(&self) -> usize {
        self.0.max_threads
    }

    /// Queues a job that holds `bytes` of memory. A job that cannot have a thread is called with an
    /// error: here, and then the result is false, or later.
    pub fn run(
        &self,
        bytes: usize,
        wanted: Weak<()>,
        work: impl FnOnce(Result<()>) + Send + 'static,
    ) -> bool {
        let mut state = self.0.state();
        let room = if self.0.is_full(&state)
            || state.queued_bytes + bytes > sys::affordable(MAX_POOL_QUEUE_BYTES, 1)
        {
            Err(ErrorKind::Limit.because("the server's queue of calls is full; the call did not run"))
        } else {
            self.make_room(&mut state)
        };
        if let Err(refusal) = room {
            drop(state);
            work(Err(refusal));
            return false;
        }
        self.enqueue(state, Job { bytes, wanted, work: Box::new(work) });
        true
    }

    pub fn queue_length(&self) -> usize {
        self.0.queue_length.load(Ordering::Relaxed)
    }

    /// Refuses the queued jobs that are no longer wanted.
    pub fn drop_unwanted(&self) {
        let mut state = self.0.state();
        let (wanted, unwanted) =
            state.queue.drain(..).partition::<VecDeque<_>, _>(|job| job.wanted.strong_count() > 0);
        state.queue = wanted;
        for job in unwanted {
            state = self.0.run_job(state, job, Err(ErrorKind::Cancelled.into()));
        }
    }

    /// Keeps one thread until `stop`, for `run_reserved`.
    pub fn reserve_thread(&self) -> Result<()> {
        let mut state = self.0.state();
        if state.threads == 0 && !state.is_stopped {
            self.start_thread(&mut state)?;
        }
        state.reserved = true;
        Ok(())
    }

    /// Queues a job that is certain to run, unless the pool has stopped. The caller bounds the queue.
    pub fn run_reserved(&self, work: impl FnOnce() + Send + 'static) -> bool {
        let mut state = self.0.state();
        assert!(state.reserved, "no thread was reserved");
        if self.make_room(&mut state).is_err() {
            drop(state);
            return false;
        }
        self.enqueue(state, Job { bytes: 0, wanted: Weak::new(), work: Box::new(|_| work()) });
        true
    }

    pub fn is_full(&self) -> bool {
        self.0.is_full(&self.0.state())
    }

    pub fn is_short_of_threads(&self) -> bool {
        self.0.is_short.load(Ordering::Relaxed)
    }

    /// Starts the threads that could not start earlier, and returns when to call it again.
    pub fn catch_up(&self, now: Time) -> Time {
        if !self.is_short_of_threads() {
            return Time::NEVER;
        }
        let mut state = self.0.state();
        if let Some(shortage) = state.shortage.as_ref().filter(|shortage| now < shortage.retry_at) {
            return shortage.retry_at;
        }
        while state.jobs > state.threads && state.threads < self.0.max_threads {
            if let Err(error) = self.start_thread(&mut state) {
                return self.wait_or_refuse(state, now, &error);
            }
        }
        state.shortage = None;
        self.0.is_short.store(false, Ordering::Relaxed);
        Time::NEVER
    }

    /// Refuses new jobs and, unless a thread is reserved, those that have no thread. It waits for
    /// the others, but not for one that is calling this.
    /// False if some still run when the time is up.
    pub fn stop(&self, patience: Duration) -> bool {
        let mut state = self.0.state();
        state.is_stopped = true;
        self.0.job_came.notify_all();
        state = self.refuse_waiting(state, stopping);
        let is_member = state.members.contains(&ThreadId::current());
        // There may be no other thread to run the jobs that are queued behind this one.
        while is_member
            && state.shortage.is_some()
            && let Some(job) = state.queue.pop_front()
        {
            state = self.0.run_job(state, job, Ok(()));
        }
        // Jobs that stop the pool must not wait for each other.
        state.stoppers += usize::from(is_member);
        self.0.thread_ended.notify_all();
        let spared = |state: &Workers| if is_member { state.stoppers } else { 0 };
        let waited =
            self.0.thread_ended.wait_timeout_while(state, patience, |state| state.threads > spared(state));
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let ended = state.threads <= spared(&state);
        state.stoppers -= usize::from(is_member);
        let (remaining, handles) = (state.threads, mem::take(&mut state.handles));
        drop(state);
        if remaining == 0 {
            for handle in handles {
                let _ = handle.join();
            }
        }
        ended
    }

    /// Starts a thread for one more job, if it needs one.
    fn make_room(&self, state: &mut Workers) -> Result<()> {
        if state.is_stopped {
            return Err(stopping());
        }
        let wants_thread = state.jobs >= state.threads && state.threads < self.0.max_threads;
        // In a shortage `catch_up` does the trying: a burst of jobs would make a failing call each.
        if wants_thread
            && (state.shortage.is_none() || state.threads == 0)
            && let Err(error) = self.start_thread(state)
        {
            if state.threads == 0 {
                return Err(not_run(&error));
            }
            state.shortage = Some(Shortage::default());
            self.0.is_short.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    fn enqueue(&self, mut state: MutexGuard<'_, Workers>, job: Job) {
        state.jobs += 1;
        state.queued_bytes += job.bytes;
        state.queue.push_back(job);
        self.0.unlock(state);
    }

    /// The jobs that have threads may be waiting for those that have none, which must not hang unseen.
    fn wait_or_refuse<'a>(&'a self, mut state: MutexGuard<'a, Workers>, now: Time, cause: &Error) -> Time {
        let shortage = state.shortage.get_or_insert_default();
        shortage.retry_at = now + PAUSE_BETWEEN_STARTS;
        let is_stuck = now - *shortage.stuck_since.get_or_insert(now) >= MAX_WAIT_FOR_A_THREAD;
        if is_stuck {
            drop(self.refuse_waiting(state, || not_run(cause)));
        }
        now + PAUSE_BETWEEN_STARTS
    }

    fn refuse_waiting<'a>(
        &'a self,
        mut state: MutexGuard<'a, Workers>,
        reason: impl Fn() -> Error,
    ) -> MutexGuard<'a, Workers> {
        while !state.reserved
            && state.jobs > state.threads
            && let Some(job) = state.queue.pop_front()
        {
            state = self.0.run_job(state, job, Err(reason()));
        }
        state
    }

    fn start_thread(&self, state: &mut Workers) -> Result<()> {
        state.handles.retain(|handle| !handle.is_finished());
        let shared = self.0.clone();
        let handle = sys::spawn_with_stack(self.0.name, self.0.stack_bytes, move || shared.work());
        state.handles.push(handle.map_err(|cause| Error::system("start a thread", cause))?);
        state.threads += 1;
        Ok(())
    }
}

pub fn stopping() -> Error {
    ErrorKind::Unreachable.because("the server is stopping; the call did not run")
}

fn not_run(cause: &Error) -> Error {
    cause.kind().because(format!("{cause}; the call did not run"))
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, Workers> {
        locked(&self.state)
    }

    fn is_full(&self, state: &Workers) -> bool {
        state.jobs >= state.threads + self.max_queued
    }

    /// Lets go of the state, and sees to it that a thread comes for what is queued.
    fn unlock(&self, mut state: MutexGuard<'_, Workers>) {
        self.queue_length.store(state.queue.len(), Ordering::Relaxed);
        if !state.queue.is_empty() && !state.is_watched && state.sleepers > 0 {
            state.is_watched = true;
            drop(state);
            self.job_came.notify_one();
        }
    }

    fn work(&self) {
        let (id, mut spinner, mut state) = (ThreadId::current(), Spinner::new(self.polls), self.state());
        state.members.push(id);
        let (mut has_just_worked, mut has_idled) = (false, false);
        loop {
            if let Some(job) = state.queue.pop_front() {
                state = self.run_job(state, job, Ok(()));
                (has_just_worked, has_idled) = (true, false);
                continue;
            }
            if state.is_stopped || (has_idled && !(state.reserved && state.threads == 1)) {
                break;
            }
            if mem::take(&mut has_just_worked) && self.polls && !state.is_watched {
                state.is_watched = true;
                drop(state);
                spinner.spin(FirstPoll::AfterYield, || {
                    (self.queue_length.load(Ordering::Relaxed) > 0).then_some(())
                });
                state = self.state();
            } else if state.has_had_a_spare_thread() {
                break;
            } else {
                state.sleepers += 1;
                let waited = self.job_came.wait_timeout(state, IDLE_THREAD_LIFE);
                let (woken, wait) = waited.unwrap_or_else(PoisonError::into_inner);
                (state, has_idled) = (woken, wait.timed_out());
                state.sleepers -= 1;
            }
            state.is_watched = false;
        }
        state.threads -= 1;
        state.members.retain(|&member| member != id);
        self.thread_ended.notify_all();
    }

    fn run_job<'a>(
        &'a self,
        mut state: MutexGuard<'a, Workers>,
        job: Job,
        start: Result<()>,
    ) -> MutexGuard<'a, Workers> {
        state.queued_bytes -= job.bytes;
        if let Some(shortage) = &mut state.shortage {
            shortage.stuck_since = None;
        }
        self.unlock(state);
        if catch_unwind(AssertUnwindSafe(|| (job.work)(start))).is_err() {
            log_later!(Error, "a job on thread {} panicked", self.name);
        }
        let mut state = self.state();
        state.jobs -= 1;
        state
    }
}

/// For the simulation, which plays the threads itself.
#[cfg(test)]
impl Pool {
    pub fn without_threads(threads: usize, max_queued: usize) -> Self {
        let pool = Self::new("simulated", threads, max_queued);
        pool.0.state().threads = threads;
        pool
    }

    pub fn has_job_and_thread(&self) -> bool {
        let state = self.0.state();
        !state.queue.is_empty() && state.jobs - state.queue.len() < state.threads
    }

    pub fn run_next_here(&self) {
        let mut state = self.0.state();
        let job = state.queue.pop_front().expect("a job is queued");
        drop(self.0.run_job(state, job, Ok(())));
    }
}

#[cfg(test)]
mod tests;
