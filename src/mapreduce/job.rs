//! What to run, and what is reported about it.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::ops::Bound::Included;
use std::ops::{ControlFlow, RangeBounds};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use humantime::Duration as Timeout;

use super::encoding::Encoding;
use super::limits::{MAX_REDUCES, MEMORY, MIN_TIMEOUT};
use super::program::Program;
use super::shuffle::order::ValueOrder;
use crate::{ErrorKind, Result};

pub(super) const DEFAULT_SPLIT_SIZE: u64 = 32 << 20;

pub(super) const OUTPUT_PREFIX: &str = "mr-out-";

/// The N of `mr-out-N`.
pub(super) fn output_number(name: &OsStr) -> Option<u64> {
    let digits = name.as_bytes().strip_prefix(OUTPUT_PREFIX.as_bytes())?;
    let number: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
    // No job writes `+1` or `01`.
    (itoa::Buffer::new().format(number).as_bytes() == digits).then_some(number)
}

/// A MapReduce job. [`Job::new`] fills in the defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The plugin or commands.
    pub program: Program,
    /// Files, plain or compressed, folders of them, pipes, and `-` for standard input.
    pub inputs: Vec<PathBuf>,
    /// The folder of `mr-out-N` files, which appears when the whole job has succeeded.
    pub output: PathBuf,
    /// The number of reduce tasks and output files. 0 makes the job map-only.
    pub reduces: u32,
    /// The bytes that each worker may use to combine, sort and merge.
    pub memory: u64,
    /// The most bytes of a plain file that one map task takes, rounded to whole lines.
    pub split_size: u64,
    /// Whether a command may get a piece of a file. A `split_size` other than the default says so too.
    pub split: bool,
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
    /// Unless this is empty, only the files that match one of these globs are read from a folder.
    pub include: Vec<String>,
    /// The encoding of text that has no byte order mark, as the web names it. None is UTF-8,
    /// and `bytes` is input that is not checked as text.
    pub encoding: Option<String>,
    /// Whether the inputs are CSV, and so are split only between records.
    pub csv: bool,
    /// Whether CSV may have a header, which each piece gets. Where that is in doubt, the file is not cut.
    pub header: bool,
    /// Whether the first record of CSV is the header, whatever it looks like.
    pub trust_header: bool,
    /// Whether small files share map tasks. By default they do for a plugin, unless the job is map-only.
    pub pack: Option<bool>,
    /// The order of a key's values. None is the order of the input.
    pub sort_values: Option<ValueOrder>,
    /// Whether a plugin's results are `key<TAB>value` lines, as a command reads them.
    pub tab_output: bool,
    /// Variables for the commands, which replace any others of their names.
    pub env: Vec<(OsString, OsString)>,
    /// Whether a pipeline fails if any of its commands does, unless that was only cut off.
    pub pipefail: bool,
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
            split_size: DEFAULT_SPLIT_SIZE,
            split: false,
            overwrite: false,
            resume: false,
            // Where a third of all attempts die, a task is lost once in three billion.
            attempts: 20,
            worker_timeout: Duration::from_secs(10),
            task_timeout: Duration::from_secs(600),
            backup_after: Duration::from_secs(30),
            include: Vec::new(),
            encoding: None,
            csv: false,
            header: true,
            trust_header: false,
            pack: None,
            sort_values: None,
            tab_output: false,
            env: Vec::new(),
            pipefail: true,
        }
    }

    pub(super) fn commands_take_pieces(&self) -> bool {
        self.split || self.split_size != DEFAULT_SPLIT_SIZE
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.inputs.is_empty() {
            return Err(ErrorKind::Invalid.because("the job has no input"));
        }
        check_range("reduces", self.reduces, 0..=MAX_REDUCES)?;
        check_range("memory", ByteSize(self.memory), MEMORY)?;
        check_range("split-size", self.split_size, 1..)?;
        check_range("attempts", self.attempts, 1..)?;
        let least = Timeout::from(MIN_TIMEOUT);
        check_range("worker-timeout", Timeout::from(self.worker_timeout), least..)?;
        check_range("task-timeout", Timeout::from(self.task_timeout), least..)?;
        check_range("backup-after", Timeout::from(self.backup_after), least..)?;
        Encoding::named(self.encoding.as_deref())?;
        match self.conflict() {
            Some(reason) => Err(ErrorKind::Invalid.because(reason)),
            None => Ok(()),
        }
    }

    /// A setting that would be ignored is refused, since its user counts on it.
    fn conflict(&self) -> Option<&'static str> {
        let is_plugin = self.program.is_plugin();
        let is_malformed = |(name, value): &(OsString, OsString)| {
            let (name, value) = (name.as_bytes(), value.as_bytes());
            name.is_empty() || name.contains(&b'=') || name.contains(&0) || value.contains(&0)
        };
        let conflicts = [
            (!self.header && !self.csv, "--no-header needs --csv"),
            (self.trust_header && !(self.csv && self.header), "--header needs --csv, without --no-header"),
            (self.sort_values.is_some() && self.reduces == 0, "with --reduces 0 no values are sorted"),
            (self.tab_output && !is_plugin, "--tab-output is for a plugin; a command writes its own tabs"),
            (!self.env.is_empty() && is_plugin, "--env is for commands; a plugin has its worker's variables"),
            (self.env.iter().any(is_malformed), "--env takes NAME=VALUE, with a name and without NULs"),
        ];
        conflicts.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }
}

pub(super) fn check_range<T: Ord + Display>(name: &str, value: T, range: impl RangeBounds<T>) -> Result<()> {
    let (side, limit) = match (range.start_bound(), range.end_bound()) {
        (Included(least), _) if value < *least => ("least", least),
        (_, Included(most)) if value > *most => ("most", most),
        _ => return Ok(()),
    };
    Err(ErrorKind::Invalid.because(format!("{name} is {value}, and must be at {side} {limit}")))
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
