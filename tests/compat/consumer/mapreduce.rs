use std::ffi::OsString;
use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;
use yfs::ErrorKind;
use yfs::mapreduce::{Coordinator, Job, Program, Progress, work};

use super::{PATIENCE, is_copy, is_data, is_handle, is_value};

const YFS: &str = env!("CARGO_BIN_EXE_yfs");

fn job(folder: &TempDir) -> Job {
    let input = folder.path().join("in");
    fs::write(&input, "b\na\nb\n").unwrap();
    let program = Program::Commands { map: "cat".into(), reduce: Some("uniq".into()) };
    let mut job = Job::new(program, vec![input], folder.path().join("out"));
    (job.reduces, job.attempts) = (1u32, 3u32);
    (job.memory, job.split_size) = (1u64 << 20, 1u64 << 20);
    (job.overwrite, job.resume) = (true, false);
    (job.worker_timeout, job.task_timeout, job.backup_after) = (PATIENCE, PATIENCE, Duration::from_secs(60));
    job
}

fn go_on(_: &Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn assert_done(job: &Job, progress: Progress) {
    let Progress { maps, reduces, finished, reused, retries, map_records, output_records, .. } = progress;
    assert_eq!(
        [maps, reduces, finished, reused, retries, map_records, output_records],
        [1u64, 1, 2, 0, 0, 3, 2]
    );
    assert_ne!(progress, Progress::default());
    assert_eq!(fs::read_to_string(job.output.join("mr-out-0")).unwrap(), "a\nb\n");
}

#[test]
fn a_job_is_plain_data() {
    is_data::<Job>();
    is_value::<(Program, Progress)>();
    is_copy::<Progress>();
    let Job { program, inputs, output, .. } = Job::new(Program::Plugin("wc.so".into()), vec![], "out".into());
    let _: (Vec<PathBuf>, PathBuf) = (inputs, output);
    match program {
        Program::Plugin(path) => assert_eq!(path, PathBuf::from("wc.so")),
        Program::Commands { map, reduce } => {
            let commands: (OsString, Option<OsString>) = (map, reduce);
            panic!("{commands:?}");
        }
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_job_runs_in_this_process_and_on_worker_processes() -> yfs::Result<()> {
    let folder = TempDir::new().unwrap();
    let mut job = job(&folder);
    assert_done(&job, job.run_sequential(go_on)?);
    assert_done(&job, job.run(Path::new(YFS), Some(1u32), go_on)?);
    // Refused before it needs Spark.
    job.resume = true;
    let refusal: yfs::Result<Progress> = job.run_on_spark(Path::new(YFS), "local", go_on);
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Invalid);
    Ok(())
}

#[test]
fn a_coordinator_serves_a_worker() -> yfs::Result<()> {
    is_handle::<Coordinator>();
    let folder = TempDir::new().unwrap();
    let job = job(&folder);
    let coordinator: Coordinator = Coordinator::listen(&job, "127.0.0.1:0")?;
    let (program, address): (Program, String) = (job.program.clone(), coordinator.address());
    let worker = std::thread::spawn(move || work(&program, &address));
    assert_done(&job, coordinator.run(go_on)?);
    worker.join().unwrap()
}
