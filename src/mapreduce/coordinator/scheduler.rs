//! Decides who runs what. A plain state machine: time is an argument, and effects are returned.
//!
//! A worker reports its whole state and is told what to do about it, so any message may be lost,
//! repeated or late. Only an attempt that is still assigned can finish its task.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::mapreduce::job::{Job, Progress};
use crate::mapreduce::worker::messages::{AttemptId, WorkerId, WorkerReport};

#[cfg(test)]
mod simulation;

/// What a worker is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Run { task: usize, attempt: AttemptId },
    Continue,
    Abandon,
    Wait,
}

/// What the driver must do, in order, before it passes on any later decision. A worker that is
/// silent or stuck is best replaced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SchedulerEffect {
    Accept { task: usize, attempt: AttemptId },
    Discard(AttemptId),
    Replace(WorkerId),
    Retry { task: usize, attempt: AttemptId, reason: String },
    Fail { task: usize, attempt: AttemptId, failures: u32, reason: String },
}

#[derive(Clone, Copy, Default)]
struct TaskState {
    finished: bool,
    started: bool,
    running: u8,
    failures: u32,
}

#[derive(Clone, Copy)]
struct Attempt {
    id: AttemptId,
    task: usize,
    progress: u64,
    progressed_at: Duration,
}

struct Worker {
    heard_at: Duration,
    attempt: Option<Attempt>,
}

pub struct Scheduler {
    max_failures: u32,
    worker_timeout: Duration,
    task_timeout: Duration,
    backup_after: Duration,
    tasks: Vec<TaskState>,
    /// The unfinished tasks that nobody runs, maps first.
    queue: VecDeque<usize>,
    maps_left: usize,
    workers: BTreeMap<WorkerId, Worker>,
    next_attempt: AttemptId,
    progress: Progress,
    effects: VecDeque<SchedulerEffect>,
}

impl Scheduler {
    /// `finished` has an entry for each task. Attempts are numbered from `first_attempt`.
    pub fn new(job: &Job, finished: &[bool], progress: Progress, first_attempt: AttemptId) -> Self {
        assert_eq!(finished.len() as u64, progress.maps + progress.reduces, "tasks are miscounted");
        let queue = VecDeque::from_iter((0..finished.len()).filter(|&task| !finished[task]));
        assert_eq!((finished.len() - queue.len()) as u64, progress.finished, "finished tasks are miscounted");
        let state = |&finished| TaskState { finished, ..TaskState::default() };
        Self {
            max_failures: job.attempts,
            worker_timeout: job.worker_timeout,
            task_timeout: job.task_timeout,
            backup_after: job.backup_after,
            tasks: finished.iter().map(state).collect(),
            maps_left: queue.partition_point(|&task| (task as u64) < progress.maps),
            queue,
            workers: BTreeMap::new(),
            next_attempt: first_attempt,
            progress,
            effects: VecDeque::new(),
        }
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    pub fn is_done(&self) -> bool {
        self.progress.finished == self.tasks.len() as u64
    }

    pub fn workers(&self) -> impl ExactSizeIterator<Item = WorkerId> {
        self.workers.keys().copied()
    }

    pub fn poll_effect(&mut self) -> Option<SchedulerEffect> {
        self.effects.pop_front()
    }

    /// Notes that `worker` is alive, or has just been started and should soon be heard.
    pub fn hear(&mut self, now: Duration, worker: WorkerId) {
        let joining = Worker { heard_at: now, attempt: None };
        self.workers.entry(worker).or_insert(joining).heard_at = now;
    }

    pub fn handle_report(&mut self, now: Duration, worker: WorkerId, report: WorkerReport) -> Decision {
        self.hear(now, worker);
        let current = self.workers.get_mut(&worker).and_then(|worker| worker.attempt.as_mut());
        match (report, current) {
            (WorkerReport::Running { attempt, progress }, Some(current)) if current.id == attempt => {
                if progress != current.progress {
                    (current.progress, current.progressed_at) = (progress, now);
                }
                return Decision::Continue;
            }
            (WorkerReport::Running { .. }, _) => return Decision::Abandon,
            (WorkerReport::Finished { attempt, records }, Some(current)) if current.id == attempt => {
                let task = current.task;
                self.finish(task, attempt, records);
            }
            (WorkerReport::Failed { attempt, reason, fatal }, Some(current)) if current.id == attempt => {
                self.fail_attempt(worker, reason, fatal);
            }
            (WorkerReport::Leaving, _) => {
                self.remove_worker(worker, "its worker left".into());
                return Decision::Wait;
            }
            // These come again when a reply is lost; an accepted file has left its old name.
            (WorkerReport::Finished { attempt, .. } | WorkerReport::Failed { attempt, .. }, _) => {
                self.effects.push_back(SchedulerEffect::Discard(attempt));
            }
            (WorkerReport::Idle, _) => {}
        }
        self.assign(now, worker)
    }

    /// Finds work for an idle worker, or repeats the order that it has missed.
    pub fn assign(&mut self, now: Duration, id: WorkerId) -> Decision {
        let Some(worker) = self.workers.get(&id) else {
            return Decision::Wait;
        };
        if let Some(Attempt { task, id: attempt, .. }) = worker.attempt {
            return Decision::Run { task, attempt };
        }
        let ready = self.queue.front().is_some_and(|&task| self.is_map(task) || self.maps_left == 0);
        let Some(task) = (if ready { self.queue.pop_front() } else { self.stalled_task(now) }) else {
            return Decision::Wait;
        };
        assert!(self.is_map(task) || self.maps_left == 0, "a reduce task started before the maps ended");
        let state = &mut self.tasks[task];
        assert!(!state.finished, "a finished task was handed out");
        assert_eq!(state.running, u8::from(!ready), "a queued task has no attempt, and a raced one has one");
        if state.started {
            self.progress.retries += 1;
        }
        state.started = true;
        state.running += 1;
        let attempt = self.next_attempt;
        self.next_attempt = AttemptId { number: attempt.number.wrapping_add(1) };
        let worker = self.workers.get_mut(&id).expect("it was found above");
        worker.attempt = Some(Attempt { id: attempt, task, progress: 0, progressed_at: now });
        Decision::Run { task, attempt }
    }

    fn is_map(&self, task: usize) -> bool {
        (task as u64) < self.progress.maps
    }

    /// A stalled attempt may only be slow, so it is raced rather than stopped.
    fn stalled_task(&self, now: Duration) -> Option<usize> {
        let mut attempts = self.workers.values().filter_map(|worker| worker.attempt);
        let stalled = attempts.find(|attempt| {
            let state = self.tasks[attempt.task];
            now - attempt.progressed_at >= self.backup_after
                && state.running == 1
                && state.failures + 1 < self.max_failures
        });
        stalled.map(|attempt| attempt.task)
    }

    fn finish(&mut self, task: usize, attempt: AttemptId, records: u64) {
        assert!(!self.tasks[task].finished, "a task was accepted twice");
        self.tasks[task].finished = true;
        if self.is_map(task) {
            self.maps_left -= 1;
        }
        self.progress.count_finished(task, records);
        self.effects.push_back(SchedulerEffect::Accept { task, attempt });
        for worker in self.workers.values_mut() {
            let Some(ended) = worker.attempt.take_if(|other| other.task == task) else { continue };
            self.tasks[task].running -= 1;
            if ended.id != attempt {
                self.effects.push_back(SchedulerEffect::Discard(ended.id));
            }
        }
        assert_eq!(self.tasks[task].running, 0, "an attempt at a finished task has no worker");
        if self.is_done() {
            assert!(self.queue.is_empty() && self.maps_left == 0, "the job ended with tasks left");
        }
    }

    fn fail_attempt(&mut self, worker: WorkerId, reason: String, fatal: bool) {
        let Some(worker) = self.workers.get_mut(&worker) else { return };
        let Some(Attempt { id: attempt, task, .. }) = worker.attempt.take() else { return };
        self.effects.push_back(SchedulerEffect::Discard(attempt));
        let state = &mut self.tasks[task];
        assert!(!state.finished && state.running > 0, "an attempt outlived its task");
        state.running -= 1;
        state.failures += 1;
        if fatal || state.failures >= self.max_failures {
            self.effects.push_back(SchedulerEffect::Fail { task, attempt, failures: state.failures, reason });
            return;
        }
        if state.running == 0 {
            // At the front, so that a task that can never succeed ends the job soon.
            self.queue.push_front(task);
        }
        self.effects.push_back(SchedulerEffect::Retry { task, attempt, reason });
    }

    /// Forgets a worker. Its attempt, if any, has failed for `reason`.
    pub fn remove_worker(&mut self, worker: WorkerId, reason: String) {
        self.fail_attempt(worker, reason, false);
        self.workers.remove(&worker);
    }

    /// Gives up on silent workers, and on attempts that are reported on but do not advance.
    pub fn expire(&mut self, now: Duration) {
        let overdue = |(&id, worker): (&WorkerId, &Worker)| {
            let stalled_for = worker.attempt.map(|attempt| now - attempt.progressed_at);
            let (what, limit, flag) = if now - worker.heard_at >= self.worker_timeout {
                ("its worker was silent", self.worker_timeout, "--worker-timeout")
            } else if stalled_for >= Some(self.task_timeout) {
                ("it made no progress", self.task_timeout, "--task-timeout")
            } else {
                return None;
            };
            Some((id, format!("{what} for {} ({flag})", humantime::format_duration(limit))))
        };
        for (worker, reason) in Vec::from_iter(self.workers.iter().filter_map(overdue)) {
            self.effects.push_back(SchedulerEffect::Replace(worker));
            self.remove_worker(worker, reason);
        }
    }
}
