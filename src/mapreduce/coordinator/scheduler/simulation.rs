//! The scheduler among simulated workers that crash, stop, hang and lose, repeat and delay their
//! messages. Faults end after a while, and then the job must finish.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::mapreduce::program::Program;

const STEP: Duration = Duration::from_millis(100);
const FAULTY_STEPS: u32 = 600;
const ALL_STEPS: u32 = 3000;

fn scheduler(maps: u64, finished: &[bool], attempts: u32) -> Scheduler {
    let mut job = Job::new(Program::Plugin("".into()), Vec::new(), "".into());
    (job.worker_timeout, job.backup_after, job.task_timeout) = (10 * STEP, 15 * STEP, 40 * STEP);
    job.attempts = attempts;
    let reused = finished.iter().filter(|&&finished| finished).count() as u64;
    let reduces = finished.len() as u64 - maps;
    let progress = Progress { maps, reduces, finished: reused, reused, ..Progress::default() };
    Scheduler::new(&job, finished, progress, AttemptId { number: 1 })
}

/// The invariants that span every task, which are too slow to check at each report of a real job.
fn assert_consistent(scheduler: &Scheduler) {
    let attempts = Vec::from_iter(scheduler.workers.values().filter_map(|worker| worker.attempt));
    let mut maps_left = 0;
    for (task, state) in scheduler.tasks.iter().enumerate() {
        let running = attempts.iter().filter(|attempt| attempt.task == task).count();
        let queued = scheduler.queue.iter().filter(|&&other| other == task).count();
        assert_eq!(usize::from(state.running), running);
        let places = usize::from(state.finished) + usize::from(running > 0) + queued;
        assert_eq!(places, 1, "a task is either finished, running or queued");
        maps_left += usize::from(scheduler.is_map(task) && !state.finished);
    }
    assert_eq!(scheduler.maps_left, maps_left);
    assert!(scheduler.queue.iter().is_sorted_by_key(|&task| !scheduler.is_map(task)), "maps come first");
}

struct SimulatedWorker {
    id: WorkerId,
    report: WorkerReport,
    stopped_for: u32,
    hung_for: u32,
}

struct World {
    random: Rng,
    faulty: bool,
    now: Duration,
    scheduler: Scheduler,
    maps: usize,
    workers: Vec<SimulatedWorker>,
    late_reports: Vec<(WorkerId, WorkerReport)>,
    started: BTreeMap<AttemptId, usize>,
    /// The attempts whose file is complete and still under its private name.
    complete_files: BTreeSet<AttemptId>,
    accepted: Vec<bool>,
    reached: BTreeSet<&'static str>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (maps, reduces) = (random.usize(0..8), random.usize(0..5));
        let accepted = Vec::from_iter((0..maps + reduces).map(|t| t < maps && random.u8(..5) == 0));
        let mut world = Self {
            scheduler: scheduler(maps as u64, &accepted, u32::MAX),
            random,
            faulty: false,
            now: Duration::ZERO,
            maps,
            workers: Vec::new(),
            late_reports: Vec::new(),
            started: BTreeMap::new(),
            complete_files: BTreeSet::new(),
            accepted,
            reached: BTreeSet::new(),
        };
        world.workers = (0..world.random.u8(1..5)).map(|_| world.new_worker()).collect();
        world
    }

    fn new_worker(&mut self) -> SimulatedWorker {
        let id = WorkerId { number: self.random.u64(..) };
        SimulatedWorker { id, report: WorkerReport::Idle, stopped_for: 0, hung_for: 0 }
    }

    fn fault(&mut self, one_in: u32) -> bool {
        self.faulty && self.random.u32(..one_in) == 0
    }

    fn run(&mut self, faulty_steps: u32) {
        for step in 0..ALL_STEPS {
            self.faulty = step < faulty_steps;
            self.now += STEP;
            for index in 0..self.workers.len() {
                self.step_worker(index);
            }
            if !self.late_reports.is_empty() && self.random.u8(..4) == 0 {
                let late = self.random.usize(..self.late_reports.len());
                let (worker, report) = self.late_reports.swap_remove(late);
                self.scheduler.handle_report(self.now, worker, report);
            }
            self.scheduler.expire(self.now);
            self.apply_effects();
            assert_consistent(&self.scheduler);
            assert_eq!(self.scheduler.is_done(), !self.accepted.contains(&false));
            if self.scheduler.is_done() {
                return;
            }
        }
        panic!("the job did not finish after the faults ended");
    }

    fn step_worker(&mut self, index: usize) {
        if self.fault(60) {
            if self.random.bool() {
                self.scheduler.remove_worker(self.workers[index].id, "crashed".into());
            }
            self.workers[index] = self.new_worker();
        }
        if self.fault(60) {
            self.workers[index].stopped_for = self.random.u32(..30);
        }
        if self.fault(30) {
            self.workers[index].hung_for = self.random.u32(..80);
        }
        let fails = self.fault(20);
        let worker = &mut self.workers[index];
        if worker.stopped_for > 0 {
            worker.stopped_for -= 1;
            return;
        }
        if worker.hung_for > 0 {
            worker.hung_for -= 1;
        } else if let WorkerReport::Running { attempt, progress } = worker.report {
            worker.report = if fails {
                WorkerReport::Failed { attempt, reason: "failed".into(), fatal: false }
            } else if self.random.u8(..20) == 0 {
                self.complete_files.insert(attempt);
                WorkerReport::Finished { attempt, records: 1 }
            } else {
                WorkerReport::Running { attempt, progress: progress + 1 }
            };
        }
        self.call(index);
    }

    fn call(&mut self, index: usize) {
        let (id, report) = (self.workers[index].id, self.workers[index].report.clone());
        if self.fault(8) {
            self.late_reports.push((id, report.clone()));
        }
        if self.fault(8) {
            return;
        }
        let decision = self.scheduler.handle_report(self.now, id, report.clone());
        self.apply_effects();
        if self.fault(8) {
            return;
        }
        self.workers[index].report = match decision {
            Decision::Run { task, attempt } => {
                assert!(!matches!(report, WorkerReport::Running { .. }), "a busy worker got a task");
                assert!(!self.accepted[task], "a finished task was handed out");
                let maps_are_done = !self.accepted[..self.maps].contains(&false);
                assert!(task < self.maps || maps_are_done, "a reduce started early");
                assert!(self.started.insert(attempt, task).is_none(), "an attempt ran twice");
                if self.scheduler.tasks[task].running == 2 {
                    self.reached.insert("backup");
                }
                WorkerReport::Running { attempt, progress: 0 }
            }
            Decision::Abandon if self.random.bool() => {
                self.reached.insert("abandon");
                WorkerReport::Idle
            }
            Decision::Continue | Decision::Abandon => report,
            Decision::Wait => WorkerReport::Idle,
        };
    }

    fn apply_effects(&mut self) {
        while let Some(effect) = self.scheduler.poll_effect() {
            match effect {
                SchedulerEffect::Accept { task, attempt } => {
                    assert_eq!(self.started[&attempt], task);
                    assert!(self.complete_files.remove(&attempt), "no complete file to accept");
                    assert!(!std::mem::replace(&mut self.accepted[task], true), "accepted twice");
                }
                SchedulerEffect::Discard(attempt) if self.complete_files.remove(&attempt) => {
                    self.reached.insert("second completion");
                }
                SchedulerEffect::Discard(_) | SchedulerEffect::Replace(_) => {}
                SchedulerEffect::Retry { reason, .. } => {
                    let causes = ["silent", "no progress", "crashed", "failed"];
                    self.reached.extend(causes.into_iter().filter(|cause| reason.contains(cause)));
                }
                SchedulerEffect::Fail { .. } => panic!("the job failed with attempts to spare"),
            }
        }
    }
}

fn simulate(seed: u64, faulty_steps: u32) -> World {
    let run = || {
        let mut world = World::new(seed);
        world.run(faulty_steps);
        world
    };
    std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("the simulation failed at seed {seed}"))
}

#[test]
fn every_task_is_accepted_once_through_any_faults() {
    let reached = BTreeSet::from_iter((0..500).flat_map(|seed| simulate(seed, FAULTY_STEPS).reached));
    let rare_paths = ["abandon", "backup", "crashed", "failed", "no progress", "second completion", "silent"];
    assert_eq!(reached, rare_paths.into());
}

#[test]
fn without_faults_no_task_runs_twice() {
    for seed in 0..100 {
        let world = simulate(seed, 0);
        let progress = world.scheduler.progress();
        assert_eq!(world.started.len() as u64, progress.finished - progress.reused, "seed {seed}");
        assert_eq!(progress.retries, 0, "seed {seed}");
    }
}

#[test]
fn a_task_that_keeps_failing_ends_the_job_before_others_start() {
    let mut scheduler = scheduler(2, &[false, false], 3);
    let mut report = WorkerReport::Idle;
    let worker = WorkerId { number: 7 };
    for attempt in (1..=3).map(|number| AttemptId { number }) {
        assert_eq!(scheduler.handle_report(STEP, worker, report), Decision::Run { task: 0, attempt });
        report = WorkerReport::Failed { attempt, reason: "no".into(), fatal: false };
    }
    scheduler.handle_report(STEP, worker, report);
    let failure =
        SchedulerEffect::Fail { task: 0, attempt: AttemptId { number: 3 }, failures: 3, reason: "no".into() };
    assert_eq!(scheduler.effects.back(), Some(&failure));
}
