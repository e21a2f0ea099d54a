//! Output appears whole or not at all, and an interrupted job can be resumed.

use crate::support::*;

#[test]
fn an_existing_output_is_refused_before_any_work() {
    let sandbox = Sandbox::with_inputs(["a\n"]);
    sandbox.write("out/notes.txt", "mine");
    let run = |flags| sandbox.mr("run --output out in").args(flags).commands("touch ran", "cat").fails();
    assert_mentions(&run(None), &["out\" exists already"]);
    assert_mentions(&run(Some("--overwrite")), &["notes.txt", "not replaced"]);
    assert_mentions(&sandbox.mr("run --output new/.. in").app("wc").fails(), &["needs a name"]);
    assert!(!sandbox.has("ran") && !sandbox.has("new"));
    assert_eq!(sandbox.read("out/notes.txt"), "mine");
}

#[test]
fn overwriting_keeps_the_old_output_until_the_new_is_complete() {
    let sandbox = Sandbox::with_inputs(["a\nb\n"]);
    sandbox.mr("run --output out in").commands("cat", "cat").succeeds();
    let old = sandbox.files("out");
    let again = || sandbox.mr("run --overwrite --attempts 1 --reduces 2 --output out/ in");
    again().commands("cat", "echo new; [ $mapreduce_task_partition = 0 ]").fails();
    assert_eq!(sandbox.files("out"), old);
    again().commands("cat", "echo new").succeeds();
    assert_eq!((sandbox.output(), sandbox.files("out").len()), (vec!["new".into(); 2], 2));
    assert!(!sandbox.has(".out.yfs-mr"));
}

#[test]
fn overwriting_spares_a_file_whose_name_only_resembles_an_outputs() {
    for name in ["out/mr-out-01", "out/mr-out-"] {
        let sandbox = Sandbox::with_inputs(["a\n"]);
        sandbox.write(name, "mine");
        let job = sandbox.mr("sequential --overwrite --output out in").commands("cat", "cat");
        assert_mentions(&job.fails(), &["which no job wrote"]);
        assert_eq!(sandbox.read(name), "mine");
    }
}

#[test]
fn two_jobs_cannot_write_one_output() {
    let sandbox = Sandbox::with_inputs(["a\n"]);
    let map = format!("touch started; {}; cat", until("[ -e go ]"));
    let first = sandbox.mr("run --output out in").commands(&map, "cat").start();
    wait_until("the first job starts", || sandbox.has("started"));
    assert_mentions(&sandbox.mr("run --output out in").app("wc").fails(), &["another job"]);
    sandbox.write("go", "");
    first.succeeds();
    assert_eq!(sandbox.output(), ["a"]);
}

#[test]
fn a_full_disk_fails_the_job_names_the_path_and_publishes_nothing() {
    let sandbox = Sandbox::with_inputs(["300\n"]);
    for (call, reduces, task) in [
        ("spill", 1, "map 0"),
        ("pwrite", 1, "map 0"),
        ("close", 1, "map 0"),
        ("write", 1, "reduce 0"),
        ("fdatasync", 1, "reduce 0"),
        ("close", 0, "map 0"),
    ] {
        let job = sandbox.mr(&format!("run --memory 1MiB --reduces {reduces} --output out in")).app("flood");
        let error = job.env("LD_PRELOAD", &plugin("full_disk")).env("FULL_AT", call).fails();
        assert_mentions(&error, &[task, "failed: cannot write", ".out.yfs-mr/attempts/", "No space left"]);
        assert!(!sandbox.has("out") && !sandbox.has(".out.yfs-mr/attempts"), "{call}");
    }
}

const JOB: &str = "run --workers 1 --reduces 2 --output out in";

/// A job that is ended by `signal` in its second reduce, which waits unless `go` exists.
fn interrupted(signal: &str) -> Sandbox {
    let sandbox = Sandbox::with_inputs(["a\n", "b\n"]);
    sandbox.write("map.sh", "echo map >> runs; cat");
    let hang = "sleep 300 & echo $PPID $$ $! > pids; wait";
    let reduce =
        format!("echo reduce >> runs; [ $mapreduce_task_partition = 0 -o -e go ] || {{ {hang}; }}; cat");
    sandbox.write("reduce.sh", reduce);
    let mut job = sandbox.interruptible_mr(JOB).commands("sh map.sh", ". ./reduce.sh").start();
    wait_until("the last task starts", || sandbox.read("pids").ends_with('\n'));
    job.signal(signal);
    assert_eq!(job.exit_code(), None);
    if signal != "KILL" {
        assert_mentions(&job.errors(), &[".out.yfs-mr", "--resume"]);
        assert!(!sandbox.has(".out.yfs-mr/attempts"));
    }
    sandbox.write("go", "");
    sandbox.write("runs", "");
    sandbox
}

fn run_again(sandbox: &Sandbox, flags: &str) -> Invocation {
    sandbox.mr(&format!("{JOB} {flags}")).commands("sh map.sh", ". ./reduce.sh")
}

#[test]
fn a_killed_job_leaves_no_process_and_no_output_and_resumes() {
    for signal in ["KILL", "INT", "TERM"] {
        let sandbox = interrupted(signal);
        wait_until("all are gone", || !sandbox.read("pids").split_whitespace().any(is_running));
        assert!(!sandbox.has("out"));
        assert_mentions(&run_again(&sandbox, "--resume").succeeds(), &["3 reused"]);
        assert_eq!(sandbox.read("runs"), "reduce\n");
        assert_eq!(sandbox.output(), ["a", "b"]);
        assert!(!sandbox.has(".out.yfs-mr"));
    }
}

#[test]
fn nothing_is_reused_after_a_change_or_unasked() {
    for (change, flags, expected) in [
        ("true", "", ["a", "b"]),
        ("cp -p in/1 old; echo c > in/1; touch -r old in/1", "--resume", ["b", "c"]),
        ("echo 'tr a z' > map.sh", "--resume", ["b", "z"]),
    ] {
        let sandbox = interrupted("KILL");
        sandbox.command("sh").args(["-c", change]).succeeds();
        assert_mentions(&run_again(&sandbox, flags).succeeds(), &["0 reused"]);
        assert_eq!(sandbox.output(), expected);
    }
}

#[test]
fn a_change_is_seen_in_a_script_named_through_a_variable() {
    for map in ["sh ~/map.sh", "sh $HOME/map.sh", "sh \"${HOME}/map.sh\"", "sh $SCRIPT"] {
        let sandbox = Sandbox::with_inputs(["a\n"]);
        let job = || {
            let job = sandbox.mr("sequential --resume --reduces 1 --output out in");
            let job = job.env("HOME", sandbox.path("home").to_str().unwrap());
            job.env("SCRIPT", "home/map.sh").commands(map, "grep z")
        };
        sandbox.write("home/map.sh", "cat");
        job().fails();
        sandbox.write("home/map.sh", "tr a z");
        job().succeeds();
        assert_eq!(sandbox.output(), ["z"]);
    }
}

#[test]
fn a_job_that_was_started_with_sigint_ignored_goes_on_ignoring_it() {
    let sandbox = Sandbox::with_inputs(["a\n"]);
    let map = format!("touch started; {}; sleep 0.2; cat", until("[ -e go ]"));
    let job = sandbox.command("env").args(["--ignore-signal=INT", YFS, "mr"]).args(JOB.split(' '));
    let job = job.commands(&map, "cat").start();
    wait_until("the map starts", || sandbox.has("started"));
    job.signal("INT");
    sandbox.write("go", "");
    job.succeeds();
}

#[test]
fn a_cancelled_job_ends_spark_submit_and_leaves_nothing() {
    let sandbox = Sandbox::with_inputs(["a\n"]);
    let script = format!(
        "#!/bin/sh\ntrap 'sleep 0.2; touch tidied; exit' TERM; echo \"$@\" > words; echo $$ > pid; {}",
        until("false")
    );
    // Not written by this process, where another test's fork could keep it open and so busy.
    sandbox.write("script", script);
    sandbox.command("install").args(["-D", "script", "bin/spark-submit"]).succeeds();
    let path = format!("{}:{}", sandbox.path("bin").display(), std::env::var("PATH").unwrap());
    let job = sandbox.interruptible_mr("run --spark local --output out in").env("PATH", &path);
    let mut job = job.app("wc").start();
    wait_until("it is submitted", || sandbox.read("pid").ends_with('\n'));
    job.signal("INT");
    assert_eq!(job.exit_code(), None);
    assert!(!is_running(sandbox.read("pid").trim()));
    assert!(sandbox.has("tidied") && !sandbox.has("out") && !sandbox.has(".out.yfs-mr"));
    assert_mentions(&sandbox.read("words"), &["--master local[1,20] --deploy-mode client"]);
}

#[test]
fn a_damaged_map_output_is_not_resumed_from() {
    let sandbox = interrupted("KILL");
    sandbox.write(".out.yfs-mr/maps/1", [0; 100]);
    assert_mentions(&run_again(&sandbox, "--resume").fails(), &["maps/1", "damaged"]);
    assert!(!sandbox.has("out"));
}
