//! Runs a job on Spark, which schedules the tasks and carries the shuffle. The tasks themselves
//! are run by this same code, so the output is the same. `driver.py` is the other half.

pub(super) mod executor;

use std::fs;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use serde_json::json;

use crate::mapreduce::coordinator::plan::Plan;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::job::{Job, Progress};
use crate::mapreduce::limits::{MAX_SPARK_EXIT_WAIT, TICK};
use crate::mapreduce::program::Program;
use crate::mapreduce::shuffle::segment::INDEX_ENTRY_BYTES;
use crate::mapreduce::worker::command::describe_exit;
use crate::mapreduce::worker::messages::AttemptId;
use crate::rpc::Encode;
use crate::sys::children::ProcessGroup;
use crate::{Error, ErrorKind, Result};

const DRIVER: &str = include_str!("driver.py");

/// What the driver writes: for each task the attempt to accept, its records and its retries; and
/// any failure, with the task, its last attempt and their number if they are known.
type SparkOutcome = (Vec<(u64, u64, u64)>, Option<(Option<(usize, u64, u32)>, String)>);

impl Job {
    /// Runs the job on the Spark cluster at `master`, through `spark-submit` on the `PATH`.
    ///
    /// The executable `yfs` and the plugin are sent to the executors, which must see the inputs,
    /// the output's parent folder and the current folder under the same paths.
    /// `observe` is as for [`Job::run`], but tasks are counted only once Spark has ended.
    pub fn run_on_spark(
        &self,
        yfs: &Path,
        master: &str,
        mut observe: impl FnMut(&Progress) -> ControlFlow<()>,
    ) -> Result<Progress> {
        if self.resume {
            return Err(ErrorKind::Invalid.because("a job on Spark cannot be resumed"));
        }
        let plan = Plan::new(self)?;
        let (_, mut progress) = plan.starting_point();
        progress.show(&mut observe)?;
        let reports = match submit(&plan, yfs, master, || progress.show(&mut observe))? {
            (reports, None) if reports.len() == plan.tasks() => reports,
            (_, None) => return Err(spark_failed("it did not report every task")),
            (_, Some((None, reason))) => return Err(spark_failed(&reason)),
            (_, Some((Some((task, number, attempts)), reason))) => {
                return Err(plan.failure(task, AttemptId { number }, attempts, &reason));
            }
        };
        for (task, (number, records, retries)) in reports.into_iter().enumerate() {
            let attempt = AttemptId { number };
            if task >= plan.maps() || self.reduces == 0 {
                plan.accept(task, attempt)?;
            } else {
                plan.accept_counters(task, attempt)?;
            }
            progress.count_finished(task, records);
            progress.retries += retries;
        }
        plan.publish()?;
        Ok(progress)
    }
}

fn spark_failed(reason: &str) -> Error {
    ErrorKind::JobFailed.because(format!("Spark failed: {reason}"))
}

/// A local master ignores `spark.task.maxFailures`, and takes that number in its own name.
fn with_attempts(master: &str, attempts: u32) -> String {
    let threads = master.strip_prefix("local[").and_then(|rest| rest.strip_suffix(']'));
    match if master == "local" { Some("1") } else { threads } {
        Some(threads) if !threads.contains(',') => format!("local[{threads},{attempts}]"),
        _ => master.to_owned(),
    }
}

/// Spark removes its scratch files as it exits, so it gets time for that.
fn stop(group: &ProcessGroup, spark: &mut Child) {
    group.terminate();
    let start = Instant::now();
    while matches!(spark.try_wait(), Ok(None)) && start.elapsed() < MAX_SPARK_EXIT_WAIT {
        std::thread::sleep(TICK);
    }
    group.kill();
    let _ = spark.wait();
}

/// Stops `spark-submit` if `go_on` fails.
fn submit(
    plan: &Plan,
    yfs: &Path,
    master: &str,
    mut go_on: impl FnMut() -> Result<()>,
) -> Result<SparkOutcome> {
    // Not in the work folder: Spark reads the script's path as a URI, which few names survive.
    // It is private, since the job holds the values of variables.
    let folder = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir();
    let folder = folder.map_err(cannot("write in", &std::env::temp_dir()))?;
    let [driver, job, outcome] = ["yfs_mr.py", "job", "outcome"].map(|name| folder.path().join(name));
    fs::write(&driver, DRIVER).map_err(cannot("write", &driver))?;
    fs::write(&job, describe(plan, yfs)?.to_string()).map_err(cannot("write", &job))?;

    let mut command = Command::new("spark-submit");
    command.args(["--master", &with_attempts(master, plan.job().attempts)]);
    // The driver reads and writes files on this machine.
    command.args(["--deploy-mode", "client"]).args([&driver, &job, &outcome]).stdin(Stdio::null());
    let cannot_run = |error| Error::system("run spark-submit (pip install pyspark)", error);
    let group = ProcessGroup::new().map_err(cannot_run)?;
    let mut child = group.spawn(&mut command).map_err(cannot_run)?;
    let status = loop {
        if let Some(status) = child.try_wait().map_err(cannot_run)? {
            break status;
        }
        if let Err(cancelled) = go_on() {
            stop(&group, &mut child);
            return Err(cancelled);
        }
        std::thread::sleep(TICK);
    };
    let reported = fs::read(&outcome).ok().and_then(|json| serde_json::from_slice(&json).ok());
    reported.ok_or_else(|| spark_failed(&format!("spark-submit {}", describe_exit(status))))
}

/// The job for the driver. Whatever may be any bytes is in hex.
fn describe(plan: &Plan, yfs: &Path) -> Result<serde_json::Value> {
    let path = |path: &Path| hex::encode(path.as_os_str().as_bytes());
    let task = |task| {
        let mut bytes = Vec::new();
        (plan.task(task, AttemptId::default()), plan.job().task_timeout).encode(&mut bytes);
        hex::encode(bytes)
    };
    let (plugin, flags) = match &plan.job().program {
        Program::Plugin(plugin) => (Some(path(plugin)), Vec::new()),
        commands => (None, commands.flags()),
    };
    let current_folder = std::env::current_dir().map_err(cannot("find", ".".as_ref()))?;
    Ok(json!({
        "yfs": path(yfs),
        "plugin": plugin,
        "flags": Vec::from_iter(flags.iter().map(|flag| hex::encode(flag.as_bytes()))),
        "current_folder": path(&current_folder),
        "attempts_folder": path(&plan.attempts_folder()),
        "maps": Vec::from_iter((0..plan.maps()).map(task)),
        "reduces": Vec::from_iter((plan.maps()..plan.tasks()).map(task)),
        "attempts": plan.job().attempts,
        "index_entry_bytes": INDEX_ENTRY_BYTES,
    }))
}
