//! An attempt that runs on a thread of its own, so that another can report on it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, bounded};

use super::messages::{Assignment, AttemptId, WorkerReport};
use crate::mapreduce::activity::Activity;
use crate::mapreduce::errors::no_thread;
use crate::mapreduce::program::App;
use crate::{ErrorKind, Result, sys};

/// Dropping this cancels it.
pub struct RunningAttempt {
    id: AttemptId,
    activity: Arc<Activity>,
    outcome: Receiver<Result<u64>>,
    heartbeat: Duration,
    stop_timeout: Duration,
    abandoned_at: Option<Instant>,
}

impl RunningAttempt {
    pub fn start(app: &Arc<App>, assignment: Assignment) -> Result<Self> {
        let Assignment { attempt: id, task, heartbeat, stop_timeout } = assignment;
        let (sender, outcome) = bounded(1);
        let activity = Arc::<Activity>::default();
        let (app, task_activity) = (app.clone(), activity.clone());
        // Nobody waits for an attempt that was dropped.
        sys::spawn("yfs-mr-task", move || _ = sender.send(task.run(&app, &task_activity)))
            .map_err(no_thread)?;
        Ok(Self { id, activity, outcome, heartbeat, stop_timeout, abandoned_at: None })
    }

    pub fn abandon(&mut self) {
        self.activity.cancel();
        self.abandoned_at.get_or_insert_with(Instant::now);
    }

    /// Waits for the attempt to end, or for a heartbeat to be due.
    pub fn next_report(&self) -> Result<WorkerReport> {
        let attempt = self.id;
        let error = match self.outcome.recv_timeout(self.heartbeat) {
            Ok(Ok(records)) => return Ok(WorkerReport::Finished { attempt, records }),
            Ok(Err(error)) => error,
            Err(RecvTimeoutError::Disconnected) => ErrorKind::Internal.into(),
            Err(_) if self.abandoned_at.is_some_and(|at| at.elapsed() > self.stop_timeout) => {
                return Err(ErrorKind::Handler.because("an abandoned attempt does not stop"));
            }
            Err(_) => return Ok(WorkerReport::Running { attempt, progress: self.activity.progress() }),
        };
        // Bad input or a full disk would only fail again.
        let fatal = error.kind() != ErrorKind::Handler;
        Ok(WorkerReport::Failed { attempt, fatal, reason: error.to_string() })
    }
}

impl Drop for RunningAttempt {
    fn drop(&mut self) {
        self.activity.cancel();
    }
}
