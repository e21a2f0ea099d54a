//! What to run, and what is reported about it.

use std::fmt::Display;
use std::ops::Bound::Included;
use std::ops::{ControlFlow, RangeBounds};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use humantime::format_duration;

use super::limits::{MAX_REDUCES, MEMORY, MIN_TIMEOUT};
use super::program::Program;
use crate::{Error, ErrorKind, Result};

/// A MapReduce job. [`Job::new`] fills in the defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The plugin or commands.
    pub program: Program,
    /// Files, plain or gzip, and folders of them.
    pub inputs: Vec<PathBuf>,
    /// The folder of `mr-out-N` files, which appears when the whole job has succeeded.
    pub output: PathBuf,
    /// The number of reduce tasks and output files. 0 makes the job map-only.
    pub reduces: u32,
    /// The bytes that each worker may use to combine, sort and merge.
    pub memory: u64,
    /// The most bytes of a plain file that one map task takes, rounded to whole lines.
    pub split_size: u64,
    /// Whether to replace the output of an earlier job.
    pub overwrite: bool,
    /// Whether to reuse the finished tasks of an interrupted run of the same job.
    pub resume: bool,
    /// The number of failed attempts at one task that fails the job.
    pub attempts: u32,
    /// A worker that is silent for this long is taken for dead.
    pub worker_timeout: Duration,
    /// An attempt that reads and writes nothing for this long has failed.
    pub task_timeout: Duration,
    /// An attempt that reads and writes nothing for this long is raced by an idle worker.
    pub backup_after: Duration,
}

impl Job {
    /// A job with the default settings.
    pub fn new(program: Program, inputs: Vec<PathBuf>, output: PathBuf) -> Self {
        Self {
            program,
            inputs,
            output,
            reduces: 10,
            memory: 64 << 20,
            split_size: 32 << 20,
            overwrite: false,
            resume: false,
            // Where a third of all attempts die, a task is lost once in three billion.
            attempts: 20,
            worker_timeout: Duration::from_secs(10),
            task_timeout: Duration::from_secs(600),
            backup_after: Duration::from_secs(30),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.inputs.is_empty() {
            return Err(ErrorKind::Invalid.because("the job has no input"));
        }
        check_range("reduces", self.reduces, 0..=MAX_REDUCES)?;
        check_range("memory", ByteSize(self.memory), MEMORY)?;
        check_range("split-size", self.split_size, 1..)?;
        check_range("attempts", self.attempts, 1..)?;
        let check_timeout = |name, timeout: Duration| {
            if timeout >= MIN_TIMEOUT {
                return Ok(());
            }
            Err(refusal(name, format_duration(timeout), "least", format_duration(MIN_TIMEOUT)))
        };
        check_timeout("worker-timeout", self.worker_timeout)?;
        check_timeout("task-timeout", self.task_timeout)?;
        check_timeout("backup-after", self.backup_after)
    }
}

pub(super) fn check_range<T: Ord + Display>(name: &str, value: T, range: impl RangeBounds<T>) -> Result<()> {
    match (range.start_bound(), range.end_bound()) {
        (Included(least), _) if value < *least => Err(refusal(name, value, "least", least)),
        (_, Included(most)) if value > *most => Err(refusal(name, value, "most", most)),
        _ => Ok(()),
    }
}

fn refusal(name: &str, value: impl Display, side: &str, limit: impl Display) -> Error {
    ErrorKind::Invalid.because(format!("{name} is {value}, and must be at {side} {limit}"))
}

/// How far a job has come. The last one is its summary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The number of map tasks.
    pub maps: u64,
    /// The number of reduce tasks.
    pub reduces: u64,
    /// The tasks that are finished, reused ones included.
    pub finished: u64,
    /// The tasks taken over from an interrupted run. Their records are not counted.
    pub reused: u64,
    /// The attempts started beyond each task's first.
    pub retries: u64,
    /// The records that map tasks emitted, before any combiner.
    pub map_records: u64,
    /// The lines of output.
    pub output_records: u64,
}

impl Progress {
    pub(super) fn show(&self, observe: &mut impl FnMut(&Self) -> ControlFlow<()>) -> Result<()> {
        match observe(self) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(ErrorKind::Cancelled.because("the job was cancelled")),
        }
    }

    pub(super) fn count_finished(&mut self, task: usize, records: u64) {
        let is_map = (task as u64) < self.maps;
        self.finished += 1;
        if is_map {
            self.map_records += records;
        }
        if !is_map || self.reduces == 0 {
            self.output_records += records;
        }
    }
}
