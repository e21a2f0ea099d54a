//! The worker processes that a coordinator starts itself, and replaces when they end.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::scheduler::WorkerId;
use crate::mapreduce::limits::MAX_FALSE_STARTS;
use crate::mapreduce::worker::command::describe_exit;
use crate::mapreduce::worker::messages::WORKER_ID_VARIABLE;
use crate::mapreduce::{Program, cannot};
use crate::{ErrorKind, Result, sys};

struct Member {
    process: Child,
    has_called: bool,
}

impl Drop for Member {
    fn drop(&mut self) {
        // If the host has reaped it, its pid may be another process's by now.
        if let Ok(None) = self.process.try_wait() {
            let _ = self.process.kill();
            let _ = self.process.wait();
        }
    }
}

pub struct Crew {
    command: Command,
    size: usize,
    members: BTreeMap<WorkerId, Member>,
    false_starts: u32,
    last_ending: String,
}

impl Crew {
    pub fn new(yfs: &Path, program: &Program, coordinator: &str, size: usize) -> Self {
        let mut command = Command::new(yfs);
        command.args(["mr", "worker"]).args(program.flags()).arg(coordinator).stdin(Stdio::null());
        sys::children::make_dependent(&mut command);
        Self { command, size, members: BTreeMap::new(), false_starts: 0, last_ending: String::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Starts a worker, if one is missing.
    pub fn recruit(&mut self) -> Result<Option<WorkerId>> {
        if self.members.len() == self.size {
            return Ok(None);
        }
        if self.false_starts >= MAX_FALSE_STARTS {
            let reason = format!("no worker can start: the last one {}", self.last_ending);
            return Err(ErrorKind::JobFailed.because(reason));
        }
        let id = sys::random_u64();
        let process = self.command.env(WORKER_ID_VARIABLE, id.to_string()).spawn();
        let process = process.map_err(cannot("run", self.command.get_program().as_ref()))?;
        self.members.insert(id, Member { process, has_called: false });
        Ok(Some(id))
    }

    /// Whether the caller is one of ours.
    pub fn admit(&mut self, id: WorkerId) -> bool {
        let Some(member) = self.members.get_mut(&id) else {
            return false;
        };
        if !std::mem::replace(&mut member.has_called, true) {
            self.false_starts = 0;
        }
        true
    }

    /// Forgets the workers that have ended, and says how each did.
    pub fn reap(&mut self) -> Vec<(WorkerId, String)> {
        let ending = |(&id, member): (&WorkerId, &mut Member)| match member.process.try_wait() {
            Ok(status) => status.map(|status| (id, describe_exit(status))),
            // The host ignores SIGCHLD, or has reaped it.
            Err(_) => Some((id, "ended".to_owned())),
        };
        let ended = Vec::from_iter(self.members.iter_mut().filter_map(ending));
        for (id, ending) in &ended {
            self.remove(*id, ending);
        }
        ended
    }

    /// Kills the worker if it still runs.
    pub fn remove(&mut self, id: WorkerId, ending: &str) {
        if self.members.remove(&id).is_some_and(|member| !member.has_called) {
            self.false_starts += 1;
            ending.clone_into(&mut self.last_ending);
        }
    }
}
