//! MapReduce jobs whose coordinator and workers are of different versions.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Process, assert_contains};
use crate::{MIXES, New, Old, Version};

/// The reducer makes up a line when it gets none, as the usual word count in Python does.
const PROGRAM: [&str; 4] = ["--map", "tr ' ' '\\n'", "--reduce", "sort -u | grep . || echo none"];

struct Job(TempDir);

impl Job {
    /// `script` writes the inputs.
    fn new(script: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::create_dir(folder.path().join("in")).unwrap();
        let mut shell = Command::new("sh");
        Process::start(shell.args(["-ec", script]).current_dir(folder.path().join("in"))).exits_with(0);
        Self(folder)
    }

    fn mr(&self, version: Version, verb: &str, arguments: &[&str]) -> Process {
        let mut command = Command::new(version.program("yfs"));
        Process::start(command.args(["mr", verb]).args(PROGRAM).args(arguments).current_dir(&self.0))
    }

    /// Also gives its address.
    fn coordinator(&self, version: Version, flags: &[&str]) -> (Process, String) {
        let mut coordinator = self.mr(version, "coordinator", &[flags, &["--output", "out", "in"]].concat());
        let address = coordinator.first_line().unwrap();
        (coordinator, address)
    }

    fn output(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for file in fs::read_dir(self.0.path().join("out")).unwrap() {
            lines.extend(fs::read_to_string(file.unwrap().path()).unwrap().lines().map(String::from));
        }
        lines.sort();
        lines
    }
}

#[test]
fn a_worker_does_the_job_of_a_coordinator_of_the_other_version() {
    for (ours, theirs) in MIXES {
        let job = Job::new("printf 'to be\\nor not\\nto be\\n' > a; echo let it be | gzip > b.gz");
        let (coordinator, address) = job.coordinator(theirs, &["--split-size", "8"]);
        job.mr(ours, "worker", &[&address]).exits_with(0);
        coordinator.exits_with(0);
        assert_eq!(job.output(), ["be", "it", "let", "not", "or", "to"]);
    }
}

#[test]
fn a_released_worker_is_refused_a_job_that_it_would_get_wrong() {
    for (script, flags) in [
        ("echo a | xz > a.xz", &[][..]),
        ("printf '\\377\\376a\\0' > a", &[]),
        ("echo a > a; echo a > b", &["--pack"]),
        ("echo a > a", &["--sort-values", "bytes"]),
    ] {
        let job = Job::new(script);
        let (coordinator, address) = job.coordinator(New, flags);
        let mut refused = job.mr(Old, "worker", &[&address]);
        assert!(!refused.wait().success());
        assert_contains(&refused.stderr(), "too old");
        job.mr(New, "worker", &[&address]).exits_with(0);
        assert_contains(&coordinator.exits_with(0).stderr(), "too old");
        assert_eq!(job.output(), ["a"]);
    }
}
