//! A task that runs on a thread of its own, so that another can watch it.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, bounded};

use super::run::run_task;
use super::task::Task;
use crate::mapreduce::activity::Activity;
use crate::mapreduce::program::App;
use crate::{Error, ErrorKind, Result, sys};

/// Dropping this cancels the task.
pub struct BackgroundTask {
    activity: Arc<Activity>,
    outcome: Receiver<Result<u64>>,
}

impl BackgroundTask {
    pub fn start(app: &Arc<App>, task: Task) -> Result<Self> {
        let (sender, outcome) = bounded(1);
        let activity = Arc::<Activity>::default();
        let (app, task_activity) = (app.clone(), activity.clone());
        let run = move || {
            // Nobody waits for a task that was dropped.
            let _ = sender.send(run_task(&task, &app, &task_activity));
        };
        sys::spawn("yfs-mr-task", run).map_err(|error| Error::system("start a thread", error))?;
        Ok(Self { activity, outcome })
    }

    /// The task's outcome, if it ends within `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Result<u64>> {
        match self.outcome.recv_timeout(timeout) {
            Ok(outcome) => Some(outcome),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(ErrorKind::Internal.into())),
        }
    }

    /// A number that changes while the task makes progress.
    pub fn progress(&self) -> u64 {
        self.activity.progress()
    }

    pub fn cancel(&self) {
        self.activity.cancel();
    }
}

impl Drop for BackgroundTask {
    fn drop(&mut self) {
        self.cancel();
    }
}
