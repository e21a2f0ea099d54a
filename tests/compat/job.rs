//! A MapReduce job that the release left after its three maps and the first of three reduces.
//!
//! A manifest hashes the inputs' paths and change times, which no copy can keep. So each test
//! works out the manifest that the release would have written for its own copy.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};
use yfs::rpc::Encode;

use crate::fixtures;
use crate::support::{Process, YFS};

const INPUTS: [&str; 3] = ["books/a", "books/b", "books/c"];
const REDUCES: u32 = 3;

struct Input {
    name: String,
    path: PathBuf,
    size: u64,
    /// Seconds and nanoseconds.
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Input {
    /// From a line of `stat.txt`.
    fn as_recorded(line: &str) -> Self {
        let (name, numbers) = line.split_once(' ').unwrap();
        let numbers = Vec::from_iter(numbers.split([' ', '.']).map(|number| number.parse::<i64>().unwrap()));
        Self {
            name: name.into(),
            path: Path::new("/srv/job").join(name),
            size: numbers[0].cast_unsigned(),
            modified: (numbers[1], numbers[2]),
            changed: (numbers[3], numbers[4]),
        }
    }

    fn as_found(folder: &Path, name: &str) -> Self {
        let path = folder.join(name).canonicalize().unwrap();
        let file = path.metadata().unwrap();
        Self {
            name: name.into(),
            path,
            size: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

fn command_flags() -> [String; 2] {
    ["reduce", "map"].map(|name| format!("--{name}={}", fixtures::text(&format!("job/{name}"))))
}

/// Version 1 of the manifest, for plain files that are one split each.
fn released_manifest(inputs: impl IntoIterator<Item = Input>) -> String {
    manifest_of(&command_flags(), inputs)
}

/// `program` is the flags of the commands, or the bytes of the plugin.
fn manifest_of(program: &[impl AsRef<[u8]>], inputs: impl IntoIterator<Item = Input>) -> String {
    let mut hashed = Sha256::digest(Vec::from_iter(program.iter().map(Sha256::digest)).concat()).to_vec();
    hashed.extend(REDUCES.to_le_bytes());
    for Input { name, path, size, modified, changed } in inputs {
        let (gzip, start, end) = (false, 0u64, size);
        let modified = modified.0 * 1_000_000_000 + modified.1;
        (name, path.as_os_str().as_bytes(), gzip, start, end, size, modified).encode(&mut hashed);
        changed.encode(&mut hashed);
    }
    format!("yfs-mr 1 {}\n", hex::encode(Sha256::digest(hashed)))
}

/// Resumes a copy that lacks these work files, checks its output, and gives the tasks that ran.
fn tasks_run_without(removed: &[&str]) -> Vec<String> {
    let job = fixtures::copy("job");
    let work = job.path().join(".counts.yfs-mr");
    let manifest = released_manifest(INPUTS.map(|name| Input::as_found(job.path(), name)));
    fs::write(work.join("manifest"), manifest).unwrap();
    for file in removed {
        fs::remove_file(work.join(file)).unwrap();
    }

    let mut yfs = Command::new(YFS);
    yfs.current_dir(&job).args(["mr", "run", "--resume", "--workers=1", "--output=counts", "books"]);
    Process::start(yfs.args(command_flags()).arg(format!("--reduces={REDUCES}"))).exits_with(0);

    for number in 0..REDUCES {
        let output = fs::read_to_string(job.path().join(format!("counts/mr-out-{number}"))).unwrap();
        assert_eq!(output, fixtures::text(&format!("job/expected/mr-out-{number}")));
    }
    let mut tasks =
        Vec::from_iter(fs::read_to_string(job.path().join("log")).unwrap().lines().map(String::from));
    tasks.sort();
    tasks.dedup();
    tasks
}

#[test]
fn the_manifest_is_worked_out_as_the_release_did() {
    let manifest = released_manifest(fixtures::text("job/stat.txt").lines().map(Input::as_recorded));
    assert_eq!(manifest, fixtures::text("job/.counts.yfs-mr/manifest"));
}

#[test]
fn the_job_resumes_and_runs_no_finished_task_again() {
    assert_eq!(tasks_run_without(&[]), ["reduce 1", "reduce 2"]);
}

/// Leaves in `folder` what the release would have, had it been stopped before the last reduce of a
/// job over `files`. Then resumes that job, and gives its report.
fn resume_as_released(
    folder: &Path,
    flags: &[&str],
    program: &[&[u8]],
    files: &[String],
    first_output: &str,
) -> String {
    let job = |more: &[&str]| {
        let mut yfs = Command::new(YFS);
        yfs.current_dir(folder).args(["mr", "sequential", "--reduces=3", "--output=out", "in"]);
        yfs.env("REDUCE_HOOK", "[ ! -e stop ]").args(flags).args(more).output().unwrap()
    };
    // Map outputs have kept their form, so a run that fails in its last reduce can make them.
    fs::write(folder.join("stop"), "").unwrap();
    assert!(!job(&["--no-pack"]).status.success());
    fs::remove_file(folder.join("stop")).unwrap();
    let manifest = manifest_of(program, files.iter().map(|name| Input::as_found(folder, name)));
    fs::write(folder.join(".out.yfs-mr/manifest"), manifest).unwrap();
    fs::write(folder.join(".out.yfs-mr/output/mr-out-0"), first_output).unwrap();
    let resumed = job(&["--resume"]);
    assert!(resumed.status.success());
    String::from_utf8(resumed.stderr).unwrap()
}

fn folder_of(names: &[String]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("in")).unwrap();
    for name in names {
        // Its key falls to the last of three reduces.
        fs::write(folder.path().join(name), "a\n").unwrap();
    }
    folder
}

#[test]
fn a_released_job_keeps_its_splits_unless_they_were_wrong_and_loses_what_an_empty_reducer_wrote() {
    let flags = ["--reduce=cat; [ $mapreduce_task_partition != 2 -o ! -e stop ]", "--map=cat"];
    for (names, reused) in
        [(["in/a10", "in/a2"], " 4 reused"), (["in/mr-out-10", "in/mr-out-2"], " 0 reused")]
    {
        let names = names.map(String::from);
        let folder = folder_of(&names);
        let report = resume_as_released(folder.path(), &flags, &flags.map(str::as_bytes), &names, "None 0\n");
        assert!(report.contains(reused), "{report}");
        assert_eq!(fs::read_to_string(folder.path().join("out/mr-out-0")).unwrap(), "");
    }
}

#[test]
fn a_released_job_of_small_files_is_not_packed() {
    let names = Vec::from_iter((10..74).map(|number| format!("in/{number}")));
    let folder = folder_of(&names);
    let mut cc = Command::new("cc");
    cc.current_dir(env!("CARGO_MANIFEST_DIR")).args([
        "-shared",
        "-fPIC",
        "-Iinclude",
        "tests/mapreduce/apps/hooked.c",
    ]);
    assert!(cc.arg("-o").arg(folder.path().join("app.so")).status().unwrap().success());
    let plugin = fs::read(folder.path().join("app.so")).unwrap();
    let report = resume_as_released(folder.path(), &["--app=app.so"], &[&plugin], &names, "");
    assert!(report.contains("64 map and 3 reduce tasks, 66 reused"), "{report}");
    assert_eq!(fs::read_to_string(folder.path().join("out/mr-out-2")).unwrap(), "a 64\n");
}

#[test]
fn the_released_map_outputs_merge_with_new_ones() {
    assert_eq!(
        tasks_run_without(&["maps/0", "output/mr-out-0"]),
        ["map 0", "reduce 0", "reduce 1", "reduce 2"]
    );
}
