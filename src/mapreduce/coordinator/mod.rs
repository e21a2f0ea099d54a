//! Drives the scheduler: one thread takes workers' calls, keeps the time and accepts files.

mod manifest;
pub(super) mod plan;
mod pool;
pub(super) mod scheduler;
mod sequential;
mod workspace;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, bounded};

use self::plan::Plan;
use self::pool::WorkerPool;
use self::scheduler::{Decision, Scheduler, SchedulerEffect};
use crate::mapreduce::job::{Job, Progress, check_range};
use crate::mapreduce::limits::{EXIT_TICK, MAX_EXIT_WAIT, MAX_HEARTBEAT, MAX_WORKERS, TICK};
use crate::mapreduce::worker::messages::{
    Assignment, AttemptId, VERSION, WorkerId, WorkerOrder, WorkerPoll, WorkerReport, other_version, procedure,
};
use crate::rpc::{Call, Server};
use crate::{Error, ErrorKind, Result, sys};

impl Job {
    /// Runs the job on `workers` processes of the executable `yfs`, by default one per core, and
    /// replaces any that die.
    ///
    /// `observe` is called many times a second, and cancels the job by breaking. Failed attempts
    /// are logged as warnings.
    pub fn run(
        &self,
        yfs: &Path,
        workers: Option<u32>,
        observe: impl FnMut(&Progress) -> ControlFlow<()>,
    ) -> Result<Progress> {
        let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let workers = workers.unwrap_or_else(|| cores().min(MAX_WORKERS));
        check_range("workers", workers, 1..=MAX_WORKERS)?;
        let mut coordinator = Coordinator::listen(self, "127.0.0.1:0")?;
        let size = coordinator.plan.tasks().min(workers as usize);
        coordinator.pool = Some(WorkerPool::new(yfs, &self.program, &coordinator.address(), size));
        coordinator.run(observe)
    }
}

/// Hands a job's tasks to workers that are started separately, by [`work`](super::work).
/// They must see the inputs and the output's parent folder under the same paths.
pub struct Coordinator {
    // Dropped in this order: no worker outlives the server, or writes while the plan cleans up.
    pool: Option<WorkerPool>,
    /// The calls of idle workers, held until there is work or a heartbeat has passed.
    waiting: BTreeMap<WorkerId, (Duration, Call)>,
    /// With the version of each.
    calls: Receiver<(u32, Call)>,
    server: Server,
    scheduler: Scheduler,
    plan: Plan,
    /// A worker that is refused may be started again and again.
    last_refusal: Option<Error>,
    heartbeat: Duration,
    now: Duration,
    last_tick: Instant,
}

impl Coordinator {
    /// Checks the job, and listens at `address`, which is as for [`Server::listen`].
    pub fn listen(job: &Job, address: &str) -> Result<Self> {
        let plan = Plan::new(job)?;
        let (finished, progress) = plan.starting_point();
        let (sender, calls) = bounded(2 * MAX_WORKERS as usize);
        let server = Server::listen(address)?;
        // Calls of earlier versions are taken only to be refused with both numbers.
        for version in 1..=VERSION {
            let sender = sender.clone();
            server.register(procedure(version), move |call| {
                if let Err(refused) = sender.try_send((version, call)) {
                    refused.into_inner().1.fail(ErrorKind::Limit.because("the coordinator is overloaded"));
                }
            })?;
        }
        let shortest_timeout = job.worker_timeout.min(job.task_timeout).min(job.backup_after);
        Ok(Self {
            pool: None,
            waiting: BTreeMap::new(),
            calls,
            server,
            // Random, so that workers left from an earlier run write to other files.
            scheduler: Scheduler::new(job, &finished, progress, AttemptId { number: sys::random_u64() }),
            last_refusal: None,
            plan,
            heartbeat: (shortest_timeout / 5).min(MAX_HEARTBEAT),
            now: Duration::ZERO,
            last_tick: Instant::now(),
        })
    }

    /// Where it listens, in the form that a worker takes.
    pub fn address(&self) -> String {
        self.server.address()
    }

    /// Runs the job to its end, and tells the workers to exit. `observe` is as for [`Job::run`].
    pub fn run(mut self, observe: impl FnMut(&Progress) -> ControlFlow<()>) -> Result<Progress> {
        let outcome = self.complete(observe);
        self.stop_workers(&WorkerOrder::Exit { failure: outcome.as_ref().err().map(ToString::to_string) });
        outcome
    }

    /// Schedules every task, and publishes the output.
    fn complete(&mut self, mut observe: impl FnMut(&Progress) -> ControlFlow<()>) -> Result<Progress> {
        self.scheduler.progress().show(&mut observe)?;
        while !self.scheduler.is_done() {
            if let Some(pool) = &mut self.pool {
                // A plugin's small job ends within the first tick, sooner than more workers would pay.
                let is_early = self.now.is_zero() && self.plan.job().program.is_plugin();
                let wanted = if is_early { self.plan.maps() } else { self.plan.tasks() };
                while let Some(worker) = pool.start_missing(wanted)? {
                    self.scheduler.hear(self.now, worker);
                }
            }
            if let Some((call, WorkerPoll { worker, report, .. })) = self.next_call() {
                let leaving = report == WorkerReport::Leaving;
                let decision = self.scheduler.handle_report(self.now, worker, report);
                let applied = self.apply_effects();
                if leaving || (decision != Decision::Wait && applied.is_ok()) {
                    call.reply(0, &self.order(decision));
                } else {
                    self.waiting.insert(worker, (self.now, call));
                }
                applied?;
            }
            if self.tick() {
                // Ctrl-C also kills the workers, which is then no failure to report.
                self.scheduler.progress().show(&mut observe)?;
                self.apply_effects()?;
            }
            self.answer_waiting();
        }
        self.plan.publish()?;
        Ok(self.scheduler.progress())
    }

    /// Waits, until the next tick, for a call from a worker that may take part.
    fn next_call(&mut self) -> Option<(Call, WorkerPoll)> {
        let (version, call) = self.calls.recv_deadline(self.last_tick + TICK).ok()?;
        match self.admit(version, &call) {
            Ok(poll) if poll.joining => {
                self.scheduler.hear(self.now, poll.worker);
                call.reply(0, self.plan.shell());
            }
            Ok(poll) => return Some((call, poll)),
            Err(refusal) => {
                if self.last_refusal.replace(refusal.clone()).as_ref() != Some(&refusal) {
                    log::warn!("a worker was refused: {refusal}");
                }
                call.fail(refusal);
            }
        }
        None
    }

    fn admit(&mut self, version: u32, call: &Call) -> Result<WorkerPoll> {
        if version != VERSION {
            return Err(other_version(version, VERSION));
        }
        let poll: WorkerPoll = call.decode()?;
        let is_full = self.scheduler.workers().len() >= MAX_WORKERS as usize;
        let refusal = if poll.program_digest != self.plan.program_digest(poll.joining) {
            "this worker's plugin or commands differ from the coordinator's"
        } else if let Some(pool) = &mut self.pool
            && !pool.admit(poll.worker)
        {
            "this coordinator takes only the workers that it started"
        } else if is_full && !self.scheduler.workers().any(|known| known == poll.worker) {
            "this coordinator has as many workers as it can take"
        } else {
            return Ok(poll);
        };
        Err(ErrorKind::Denied.because(refusal))
    }

    /// If a tick is due, advances the clock and looks for dead workers.
    fn tick(&mut self) -> bool {
        let elapsed = self.last_tick.elapsed();
        if elapsed < TICK {
            return false;
        }
        self.last_tick += elapsed;
        // Time in which we were stopped or starved ourselves is not held against the workers.
        self.now += elapsed.min(self.heartbeat);
        self.reap_workers();
        self.scheduler.expire(self.now);
        true
    }

    fn reap_workers(&mut self) {
        if let Some(pool) = &mut self.pool {
            for (worker, ending) in pool.reap() {
                self.scheduler.remove_worker(worker, format!("its worker {ending}"));
            }
        }
    }

    fn apply_effects(&mut self) -> Result<()> {
        while let Some(effect) = self.scheduler.poll_effect() {
            match effect {
                SchedulerEffect::Accept { task, attempt } => self.plan.accept(task, attempt)?,
                SchedulerEffect::Discard(attempt) => self.plan.discard(attempt),
                SchedulerEffect::Replace(worker) => {
                    if let Some(pool) = &mut self.pool {
                        pool.remove(worker, "never called");
                    }
                }
                SchedulerEffect::Retry { task, attempt, reason } => {
                    log::warn!("retrying {}: {reason}", self.plan.describe(task, attempt));
                }
                SchedulerEffect::Fail { task, attempt, failures, reason } => {
                    return Err(self.plan.failure(task, attempt, failures, &reason));
                }
            }
        }
        Ok(())
    }

    fn order(&self, decision: Decision) -> WorkerOrder {
        match decision {
            Decision::Run { task, attempt } => WorkerOrder::Run(Box::new(Assignment {
                attempt,
                task: self.plan.task(task, attempt),
                heartbeat: self.heartbeat,
                stop_timeout: self.plan.job().worker_timeout,
            })),
            Decision::Continue | Decision::Wait => WorkerOrder::Continue,
            Decision::Abandon => WorkerOrder::Abandon,
        }
    }

    fn answer_waiting(&mut self) {
        for (worker, (since, call)) in std::mem::take(&mut self.waiting) {
            let decision = self.scheduler.assign(self.now, worker);
            if decision == Decision::Wait && self.now - since < self.heartbeat {
                self.waiting.insert(worker, (since, call));
            } else {
                call.reply(0, &self.order(decision));
            }
        }
    }

    /// Stays until each worker has acknowledged the end, since the order to exit can be lost.
    fn stop_workers(&mut self, exit: &WorkerOrder) {
        for (_, call) in std::mem::take(&mut self.waiting).into_values() {
            call.reply(0, exit);
        }
        // Our own workers get less time, because any that remain are killed.
        let longest_wait = if self.pool.is_some() { MAX_HEARTBEAT } else { MAX_EXIT_WAIT };
        let start = self.now;
        while self.now - start < longest_wait && self.has_workers() {
            // All have taken leave, and their processes end far sooner than the next tick.
            if self.scheduler.workers().len() == 0 {
                std::thread::sleep(EXIT_TICK);
                self.reap_workers();
                self.tick();
                continue;
            }
            if let Some((call, WorkerPoll { worker, report, .. })) = self.next_call() {
                match report {
                    WorkerReport::Leaving => self.scheduler.remove_worker(worker, String::new()),
                    _ => self.scheduler.hear(self.now, worker),
                }
                call.reply(0, exit);
            }
            self.tick();
        }
    }

    fn has_workers(&self) -> bool {
        self.pool.as_ref().map_or(self.scheduler.workers().len() > 0, |pool| !pool.is_empty())
    }
}
