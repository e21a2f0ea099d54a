//! The executor's side of a job on Spark.

use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::mapreduce::errors::cannot;
use crate::mapreduce::limits::MAX_HEARTBEAT;
use crate::mapreduce::program::Program;
use crate::mapreduce::worker::attempt::RunningAttempt;
use crate::mapreduce::worker::messages::{Assignment, AttemptId, WorkerReport};
use crate::mapreduce::worker::task::TaskSpec;
use crate::rpc::Reader;
use crate::sys::children::die_with_parent;
use crate::{Error, ErrorKind, Result};

/// For `yfs mr spark-task`: runs the task given on standard input. `scratch` holds a reduce task's
/// map outputs, and gets the file `records`, or `failure`, or `fatal` if no retry would help.
pub fn run_spark_task(
    program: &Program,
    scratch: PathBuf,
    result: PathBuf,
    attempt_file: PathBuf,
) -> Result<()> {
    die_with_parent();
    let (name, text, outcome) = match run_task(program, scratch.clone(), result, attempt_file) {
        Ok(records) => ("records", records.to_string(), Ok(())),
        Err(error) if error.kind() == ErrorKind::Handler => ("failure", error.to_string(), Err(error)),
        Err(error) => ("fatal", error.to_string(), Err(error)),
    };
    let path = scratch.join(name);
    outcome.and(fs::write(&path, text).map_err(cannot("write", &path)))
}

fn run_task(program: &Program, scratch: PathBuf, result: PathBuf, attempt_file: PathBuf) -> Result<u64> {
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes).map_err(|e| Error::system("read the task", e))?;
    let (task, timeout): (TaskSpec, Duration) = Reader::new(&bytes).read_last()?;
    let task = TaskSpec { map_outputs: scratch.clone(), scratch, result, attempt_file, ..task };
    let heartbeat = timeout.min(MAX_HEARTBEAT);
    let assignment = Assignment { attempt: AttemptId::default(), task, heartbeat, stop_timeout: timeout };
    let running = RunningAttempt::start(&Arc::new(program.load()?), assignment)?;
    let (mut last_progress, mut progressed_at) = (0, Instant::now());
    while progressed_at.elapsed() < timeout {
        match running.next_report()? {
            WorkerReport::Finished { records, .. } => return Ok(records),
            WorkerReport::Failed { reason, fatal: true, .. } => {
                return Err(ErrorKind::JobFailed.because(reason));
            }
            WorkerReport::Failed { reason, .. } => return Err(ErrorKind::Handler.because(reason)),
            WorkerReport::Running { progress, .. } if progress != last_progress => {
                (last_progress, progressed_at) = (progress, Instant::now());
            }
            _ => {}
        }
    }
    let timeout = humantime::format_duration(timeout);
    Err(ErrorKind::Handler.because(format!("it made no progress for {timeout} (--task-timeout)")))
}
