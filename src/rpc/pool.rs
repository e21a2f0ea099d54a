//! Threads for users' code, which may block. A job never waits while the pool can still grow.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, unbounded};

use crate::limits::MAX_POOL_QUEUE_BYTES;
use crate::sys::{self, ThreadId};
use crate::{Error, ErrorKind, Result};

const IDLE_THREAD_LIFE: Duration = Duration::from_secs(10);

struct Job {
    bytes: usize,
    work: Box<dyn FnOnce() + Send>,
}

#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    name: &'static str,
    max_threads: usize,
    max_queued: usize,
    queue: Receiver<Job>,
    census: Mutex<Census>,
    thread_ended: Condvar,
}

#[derive(Default)]
struct Census {
    /// Dropped to stop the pool.
    intake: Option<Sender<Job>>,
    threads: usize,
    /// Jobs queued or running.
    jobs: usize,
    queued_bytes: usize,
    /// Jobs that are inside `stop`.
    stoppers: usize,
    members: Vec<ThreadId>,
    handles: Vec<JoinHandle<()>>,
}

impl Pool {
    /// Has no thread until it has a job.
    pub fn new(name: &'static str, max_threads: usize, max_queued: usize) -> Self {
        let (intake, queue) = unbounded();
        let census = Mutex::new(Census { intake: Some(intake), ..Census::default() });
        Self(Arc::new(Shared { name, max_threads, max_queued, queue, census, thread_ended: Condvar::new() }))
    }

    /// Queues a job that holds `bytes` of memory. On an error the job does not run.
    pub fn run(&self, bytes: usize, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut census = self.0.census();
        let Some(intake) = census.intake.clone() else {
            return Err(ErrorKind::Unreachable.because("the server is stopping; the call did not run"));
        };
        if census.jobs >= census.threads + self.0.max_queued
            || census.queued_bytes + bytes > MAX_POOL_QUEUE_BYTES
        {
            return Err(ErrorKind::Limit.because("the server's queue of calls is full; the call did not run"));
        }
        if census.jobs >= census.threads && census.threads < self.0.max_threads {
            let shared = self.0.clone();
            let handle = sys::spawn(self.0.name, move || shared.work());
            census.handles.retain(|handle| !handle.is_finished());
            census.handles.push(handle.map_err(|cause| Error::system("start a thread", cause))?);
            census.threads += 1;
        }
        census.jobs += 1;
        census.queued_bytes += bytes;
        drop(census);
        intake.send(Job { bytes, work: Box::new(work) }).map_err(|_| ErrorKind::Internal.into())
    }

    /// Refuses new jobs and waits for the others, but not for one that is calling this.
    /// False if some still run when the time is up.
    pub fn stop(&self, patience: Duration) -> bool {
        let mut census = self.0.census();
        census.intake = None;
        // Jobs that stop the pool must not wait for each other.
        let is_member = census.members.contains(&ThreadId::current());
        census.stoppers += usize::from(is_member);
        self.0.thread_ended.notify_all();
        let spared = |census: &Census| if is_member { census.stoppers } else { 0 };
        let waited = self
            .0
            .thread_ended
            .wait_timeout_while(census, patience, |census| census.threads > spared(census));
        let (mut census, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let ended = census.threads <= spared(&census);
        census.stoppers -= usize::from(is_member);
        let (remaining, handles) = (census.threads, std::mem::take(&mut census.handles));
        drop(census);
        if remaining == 0 {
            handles.into_iter().for_each(|handle| drop(handle.join()));
        }
        ended
    }
}

impl Shared {
    /// No user code runs under this lock, and the counts are whole between statements.
    fn census(&self) -> MutexGuard<'_, Census> {
        self.census.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let id = ThreadId::current();
        self.census().members.push(id);
        loop {
            let outcome = self.queue.recv_timeout(IDLE_THREAD_LIFE);
            let mut census = self.census();
            match outcome {
                Ok(Job { bytes, work }) => {
                    census.queued_bytes -= bytes;
                    drop(census);
                    if catch_unwind(AssertUnwindSafe(work)).is_err() {
                        log::error!("a job on thread {} panicked", self.name);
                    }
                    self.census().jobs -= 1;
                }
                // A job was counted on this thread just as its wait ran out.
                Err(RecvTimeoutError::Timeout) if census.jobs >= census.threads => {}
                Err(_) => {
                    census.threads -= 1;
                    census.members.retain(|&member| member != id);
                    return self.thread_ended.notify_all();
                }
            }
        }
    }
}
