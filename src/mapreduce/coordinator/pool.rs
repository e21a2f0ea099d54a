//! The worker processes that a coordinator starts itself, and replaces when they end.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::mapreduce::errors::cannot;
use crate::mapreduce::limits::MAX_FAILED_STARTS;
use crate::mapreduce::program::Program;
use crate::mapreduce::worker::command::describe_exit;
use crate::mapreduce::worker::messages::{WORKER_ID_VARIABLE, WorkerId};
use crate::{ErrorKind, Result, sys};

struct WorkerProcess {
    process: Child,
    has_called: bool,
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        // If the host has reaped it, its pid may be another process's by now.
        if let Ok(None) = self.process.try_wait() {
            let _ = self.process.kill();
            let _ = self.process.wait();
        }
    }
}

pub struct WorkerPool {
    command: Command,
    size: usize,
    workers: BTreeMap<WorkerId, WorkerProcess>,
    failed_starts: u32,
    last_ending: String,
}

impl WorkerPool {
    pub fn new(yfs: &Path, program: &Program, coordinator: &str, size: usize) -> Self {
        let mut command = Command::new(yfs);
        command.args(["mr", "worker"]).args(program.flags()).arg(coordinator).stdin(Stdio::null());
        sys::children::make_dependent(&mut command);
        Self { command, size, workers: BTreeMap::new(), failed_starts: 0, last_ending: String::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.workers.is_empty()
    }

    /// Starts a worker, if one is missing and fewer than `wanted` run.
    pub fn start_missing(&mut self, wanted: usize) -> Result<Option<WorkerId>> {
        if self.workers.len() >= self.size.min(wanted) {
            return Ok(None);
        }
        if self.failed_starts >= MAX_FAILED_STARTS {
            let reason = format!("no worker can start: the last one {}", self.last_ending);
            return Err(ErrorKind::JobFailed.because(reason));
        }
        let id = WorkerId { number: sys::random_u64() };
        let process = self.command.env(WORKER_ID_VARIABLE, id.number.to_string()).spawn();
        let process = process.map_err(cannot("run", self.command.get_program().as_ref()))?;
        self.workers.insert(id, WorkerProcess { process, has_called: false });
        Ok(Some(id))
    }

    /// Whether the caller is one of ours.
    pub fn admit(&mut self, id: WorkerId) -> bool {
        let Some(worker) = self.workers.get_mut(&id) else {
            return false;
        };
        if !worker.has_called {
            worker.has_called = true;
            self.failed_starts = 0;
        }
        true
    }

    /// Forgets the workers that have ended, and says how each did.
    pub fn reap(&mut self) -> Vec<(WorkerId, String)> {
        let mut ended = Vec::new();
        for (&id, worker) in &mut self.workers {
            match worker.process.try_wait() {
                Ok(None) => {}
                Ok(Some(status)) => ended.push((id, describe_exit(status))),
                // The host ignores SIGCHLD, or has reaped it.
                Err(_) => ended.push((id, "ended".to_owned())),
            }
        }
        for (id, ending) in &ended {
            self.remove(*id, ending);
        }
        ended
    }

    /// Kills the worker if it still runs.
    pub fn remove(&mut self, id: WorkerId, ending: &str) {
        if let Some(worker) = self.workers.remove(&id)
            && !worker.has_called
        {
            self.failed_starts += 1;
            ending.clone_into(&mut self.last_ending);
        }
    }
}
