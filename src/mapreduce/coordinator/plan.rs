//! A job that has been checked and cut into tasks: the maps, numbered from 0, then the reduces.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::workspace::{Destination, OUTPUT_PREFIX, Workspace};
use crate::mapreduce::errors::cannot;
use crate::mapreduce::input::split::{Split, find_splits};
use crate::mapreduce::job::{Job, Progress};
use crate::mapreduce::program::App;
use crate::mapreduce::worker::task::Task;
use crate::rpc::Encode;
use crate::{Error, ErrorKind, Result};

/// Raised whenever the files in a work folder change their form or meaning.
const FORMAT_VERSION: u32 = 1;

pub struct Plan {
    job: Job,
    app: App,
    program_digest: Vec<u8>,
    workspace: Workspace,
    splits: Vec<Split>,
}

impl Plan {
    /// Refuses whatever can be refused before any work.
    pub fn new(job: &Job) -> Result<Self> {
        job.check()?;
        let destination = Destination::new(&job.output, job.overwrite)?;
        let app = job.program.load()?;
        app.check_reduces(job.reduces)?;
        let program_digest = job.program.digest()?;
        let splits = find_splits(&job.inputs, &job.output, job.split_size, app.reading()?)?;

        let mut hash = Sha256::new_with_prefix(&program_digest);
        hash.update(job.reduces.to_le_bytes());
        for split in &splits {
            let mut bytes = Vec::new();
            split.encode(&mut bytes);
            // The change time also tells of a file that was replaced and given its old date.
            let file = fs::metadata(&split.path).map_err(cannot("read", &split.name))?;
            (file.ctime(), file.ctime_nsec()).encode(&mut bytes);
            hash.update(bytes);
        }
        let manifest = format!("yfs-mr {FORMAT_VERSION} {}\n", hex::encode(hash.finalize()));
        let workspace = Workspace::open(destination, &manifest, job.resume)?;
        Ok(Self { job: job.clone(), app, program_digest, workspace, splits })
    }

    pub fn job(&self) -> &Job {
        &self.job
    }

    pub fn app(&self) -> &App {
        &self.app
    }

    pub fn program_digest(&self) -> &[u8] {
        &self.program_digest
    }

    pub fn attempts_folder(&self) -> PathBuf {
        self.workspace.attempts()
    }

    pub fn maps(&self) -> usize {
        self.splits.len()
    }

    pub fn tasks(&self) -> usize {
        self.maps() + self.job.reduces as usize
    }

    /// Which tasks an earlier run has finished, and the progress that this makes.
    pub fn starting_point(&self) -> (Vec<bool>, Progress) {
        let finished = Vec::from_iter((0..self.tasks()).map(|task| self.accepted(task).exists()));
        let reused = finished.iter().filter(|&&finished| finished).count() as u64;
        let (maps, reduces) = (self.maps() as u64, self.job.reduces.into());
        (finished, Progress { maps, reduces, finished: reused, reused, ..Progress::default() })
    }

    fn number(&self, task: usize) -> usize {
        task.checked_sub(self.maps()).unwrap_or(task)
    }

    pub fn task(&self, task: usize, attempt: u64) -> Task {
        Task {
            number: self.number(task) as u32,
            split: self.splits.get(task).cloned(),
            maps: self.maps() as u32,
            reduces: self.job.reduces,
            memory: self.job.memory,
            map_outputs: self.workspace.maps(),
            scratch: self.workspace.attempts(),
            result: self.attempt_file(attempt),
        }
    }

    pub fn describe(&self, task: usize) -> String {
        match self.splits.get(task) {
            Some(split) => format!("map {task} ({split})"),
            None => format!("reduce {}", self.number(task)),
        }
    }

    pub fn failure(&self, task: usize, attempts: u32, reason: &str) -> Error {
        let times = if attempts > 1 { format!(" {attempts} times") } else { String::new() };
        ErrorKind::JobFailed.because(format!("{} failed{times}: {reason}", self.describe(task)))
    }

    fn attempt_file(&self, attempt: u64) -> PathBuf {
        self.workspace.attempts().join(attempt.to_string())
    }

    fn accepted(&self, task: usize) -> PathBuf {
        if task < self.maps() && self.job.reduces > 0 {
            return self.workspace.maps().join(task.to_string());
        }
        self.workspace.output().join(format!("{OUTPUT_PREFIX}{}", self.number(task)))
    }

    pub fn accept(&self, task: usize, attempt: u64) -> Result<()> {
        let file = self.attempt_file(attempt);
        fs::rename(&file, self.accepted(task)).map_err(cannot("accept", &file))
    }

    /// Makes the output appear, once every task has been accepted.
    pub fn publish(&self) -> Result<()> {
        self.workspace.publish()
    }

    /// Frees a dead attempt's space early. What this misses goes with the work folder.
    pub fn discard(&self, attempt: u64) {
        let _ = fs::remove_file(self.attempt_file(attempt));
    }
}
