//! A worker: one thread runs an attempt, while another reports on it and shares no lock with it.

pub(super) mod attempt;
pub(super) mod command;
mod coordinator_client;
pub(super) mod messages;
pub(super) mod notes;
mod output;
pub(super) mod task;
mod with_commands;
mod with_plugin;

use std::sync::Arc;

use self::attempt::RunningAttempt;
use self::coordinator_client::CoordinatorClient;
use self::messages::{WORKER_ID_VARIABLE, WorkerId, WorkerOrder, WorkerReport};
use crate::mapreduce::program::{App, Program};
use crate::{ErrorKind, Result, sys};

/// Runs tasks for the coordinator at `address` until its job ends.
///
/// A plugin runs in this process, so its crash is this process's. One that hangs makes this
/// return an error and leaves its thread behind; the process should then exit.
pub fn work(program: &Program, address: &str) -> Result<()> {
    let app = Arc::new(program.load()?);
    let given_id = std::env::var(WORKER_ID_VARIABLE).ok().and_then(|id| id.parse().ok());
    let id = WorkerId { number: given_id.unwrap_or_else(sys::random_u64) };
    let coordinator = CoordinatorClient::join(address, id, program)?;
    let outcome = follow_orders(&coordinator, &app);
    coordinator.leave();
    match outcome? {
        // The coordinator that started us reports the failure itself.
        Some(failure) if given_id.is_none() => Err(ErrorKind::JobFailed.because(failure)),
        _ => Ok(()),
    }
}

/// Gives the job's failure, if it ended in one.
fn follow_orders(coordinator: &CoordinatorClient, app: &Arc<App>) -> Result<Option<String>> {
    let mut running: Option<RunningAttempt> = None;
    loop {
        let report = match &running {
            Some(running) => running.next_report()?,
            None => WorkerReport::Idle,
        };
        if !matches!(report, WorkerReport::Running { .. }) {
            running = None;
        }
        match coordinator.report(report)? {
            WorkerOrder::Run(assignment) => running = Some(RunningAttempt::start(app, *assignment)?),
            WorkerOrder::Continue => {}
            WorkerOrder::Abandon => {
                if let Some(running) = &mut running {
                    running.abandon();
                }
            }
            WorkerOrder::Exit { failure } => return Ok(failure),
        }
    }
}
