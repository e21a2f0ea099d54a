//! Running MapReduce jobs from C, and writing plugins in C and C++.

use std::fs;
use std::path::Path;

use crate::harness::{Build, succeed};

/// Runs `program` beside the file `in`, and gives its standard output and the job's output.
fn run_job(program: &str, arguments: &[&Path]) -> (String, String) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("in"), "b\na\nb\n").unwrap();
    let yfs_dir = Path::new(env!("CARGO_BIN_EXE_yfs")).parent().unwrap();
    let path = format!("{}:{}", yfs_dir.display(), std::env::var("PATH").unwrap());
    let mut command = Build::new(program).link().command();
    let printed = succeed(command.args(arguments).env("PATH", path).current_dir(&dir));
    let files = (0..10).filter_map(|n| fs::read_to_string(dir.path().join(format!("out/mr-out-{n}"))).ok());
    (printed, files.collect())
}

#[test]
fn a_job_runs_fails_and_is_cancelled_through_the_library() {
    assert_eq!(run_job("c_tests/mapreduce.c", &[]), (String::new(), "a\nb\n".into()));
}

#[test]
fn the_example_runs_a_plugin() {
    let wc = Build::new("mrapps/wc.c").args(["-shared", "-fPIC"]).without_library().link();
    let result = run_job("examples/mapreduce_job.c", &[&wc.path, "out".as_ref(), "in".as_ref()]);
    assert_eq!(result, ("2 lines\n".into(), "a 1\nb 2\n".into()));
}

#[test]
fn the_plugin_header_is_valid_beside_the_main_one_from_c99_and_cpp98() {
    let dir = tempfile::tempdir().unwrap();
    for (file, standard) in [("app.c", "c99"), ("app.cc", "gnu++98")] {
        fs::write(dir.path().join(file), "#include <yfs.h>\n#include <yfs_mr_plugin.h>\n").unwrap();
        Build::new(dir.path().join(file)).std(standard).check();
    }
}
