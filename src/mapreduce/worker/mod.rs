//! A worker: one thread runs an attempt, while another reports on it and shares no lock with it.

pub(super) mod command;
pub(super) mod messages;
mod output;
pub(super) mod task;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, bounded};

use self::messages::{Assignment, Order, POLL, Poll, WORKER_ID_VARIABLE};
use self::task::Task;
use crate::mapreduce::Program;
use crate::mapreduce::activity::Pulse;
use crate::mapreduce::coordinator::scheduler::{AttemptId, Report, WorkerId};
use crate::mapreduce::limits::{CALL_TIMEOUT, MAX_HEARTBEAT};
use crate::mapreduce::program::App;
use crate::rpc::Client;
use crate::{Error, ErrorKind, Result, sys};

/// Runs tasks for the coordinator at `address` until its job ends.
///
/// A plugin runs in this process, so its crash is this process's. One that hangs makes this
/// return an error and leaves its thread behind; the process should then exit.
pub fn work(program: &Program, address: &str) -> Result<()> {
    let app = Arc::new(program.load()?);
    let given_id = std::env::var(WORKER_ID_VARIABLE).ok().and_then(|id| id.parse().ok());
    let link = Link {
        program_digest: program.digest()?,
        worker: given_id.unwrap_or_else(sys::random_u64),
        client: Client::connect(address, 2 * CALL_TIMEOUT)?,
    };
    let outcome = obey(&link, &app);
    let _ = link.call(Report::Leaving, MAX_HEARTBEAT);
    match outcome? {
        // The coordinator that started us reports the failure itself.
        Some(failure) if given_id.is_none() => Err(ErrorKind::JobFailed.because(failure)),
        _ => Ok(()),
    }
}

/// Gives the job's failure, if it ended in one.
fn obey(link: &Link, app: &Arc<App>) -> Result<Option<String>> {
    let mut running: Option<Running> = None;
    loop {
        let report = running.as_ref().map_or(Ok(Report::Idle), Running::next_report)?;
        if !matches!(report, Report::Running { .. }) {
            running = None;
        }
        match link.report(report)? {
            Order::Run(assignment) => running = Some(Running::start(app, *assignment)?),
            Order::Continue => {}
            Order::Abandon => running.iter_mut().for_each(Running::abandon),
            Order::Exit { failure } => return Ok(failure),
        }
    }
}

struct Link {
    client: Client,
    worker: WorkerId,
    program_digest: Vec<u8>,
}

impl Link {
    fn call(&self, report: Report, timeout: Duration) -> Result<Order> {
        let poll = Poll { worker: self.worker, program_digest: self.program_digest.clone(), report };
        Ok(self.client.call(POLL, &poll, timeout)?.value)
    }

    /// Tries twice, because a call also times out if this process is stopped during it.
    fn report(&self, report: Report) -> Result<Order> {
        self.call(report.clone(), CALL_TIMEOUT).or_else(|_| self.call(report, CALL_TIMEOUT))
    }
}

/// A task running on a thread of its own. Dropping this cancels it.
pub struct Background {
    pub pulse: Arc<Pulse>,
    outcome: Receiver<Result<u64>>,
}

impl Background {
    pub fn start(app: &Arc<App>, task: Task) -> Result<Self> {
        let (sender, outcome) = bounded(1);
        let pulse = Arc::<Pulse>::default();
        let (app, task_pulse) = (app.clone(), pulse.clone());
        sys::spawn("yfs-mr-task", move || drop(sender.send(task.run(&app, &task_pulse))))
            .map_err(|error| Error::system("start a thread", error))?;
        Ok(Self { pulse, outcome })
    }

    pub fn wait(&self, timeout: Duration) -> Option<Result<u64>> {
        match self.outcome.recv_timeout(timeout) {
            Ok(outcome) => Some(outcome),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(ErrorKind::Internal.into())),
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.pulse.cancel();
    }
}

struct Running {
    attempt: AttemptId,
    task: Background,
    heartbeat: Duration,
    patience: Duration,
    abandoned_at: Option<Instant>,
}

impl Running {
    fn start(app: &Arc<App>, assignment: Assignment) -> Result<Self> {
        let Assignment { attempt, task, heartbeat, patience } = assignment;
        let task = Background::start(app, task)?;
        Ok(Self { attempt, task, heartbeat, patience, abandoned_at: None })
    }

    fn abandon(&mut self) {
        self.task.pulse.cancel();
        self.abandoned_at.get_or_insert_with(Instant::now);
    }

    /// Waits for the attempt to end, or for a heartbeat to be due.
    fn next_report(&self) -> Result<Report> {
        let attempt = self.attempt;
        Ok(match self.task.wait(self.heartbeat) {
            Some(Ok(records)) => Report::Finished { attempt, records },
            // Bad input or a full disk would only fail again.
            Some(Err(error)) => Report::Failed {
                attempt,
                fatal: error.kind() != ErrorKind::Handler,
                reason: error.to_string(),
            },
            None if self.abandoned_at.is_some_and(|at| at.elapsed() > self.patience) => {
                return Err(ErrorKind::Handler.because("an abandoned attempt does not stop"));
            }
            None => Report::Running { attempt, progress: self.task.pulse.progress() },
        })
    }
}
