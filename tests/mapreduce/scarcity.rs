//! Jobs in processes that cannot start the threads they want.

use crate::support::*;

#[test]
fn a_job_short_of_threads_names_the_cause_or_gives_the_right_output() {
    for command in ["run --workers 2", "sequential"] {
        let succeeds_with = |threads| {
            let sandbox = Sandbox::with_inputs(["b\na\nb\n"]);
            let job = sandbox.mr(&format!("{command} --attempts 2 --reduces 1 --output out in"));
            let mut job = job.commands("cat", "uniq").allow_threads(threads).start();
            let (code, errors) = (job.exit_code(), job.errors());
            assert!(!errors.contains("panicked"), "{command} with {threads} threads: {errors}");
            if code == Some(0) {
                assert_eq!(sandbox.output(), ["a", "b"]);
                return true;
            }
            assert_eq!(code, Some(1), "{command} with {threads} threads: {errors}");
            assert!(errors.contains("thread") || errors.contains("cannot start a server"), "{errors}");
            assert!(!sandbox.has("out"));
            false
        };
        let mut threads = 0;
        while !succeeds_with(threads) {
            threads += 1;
            assert!(threads < 20, "{command} never succeeds");
        }
        assert!(threads > 0, "{command} was never short of threads");
    }
}

#[test]
fn a_command_that_cannot_be_fed_is_ended_and_not_waited_for() {
    let sandbox = Sandbox::with_inputs(["a\n"]);
    let job = sandbox.mr("sequential --output out in").commands(&until("false"), "cat");
    assert_mentions(&job.allow_threads(0).fails(), &["map 0", "cannot start a thread"]);
}

#[test]
fn a_worker_without_threads_leaves_its_task_to_another() {
    let sandbox = Sandbox::with_inputs(["a\n"]);
    let mut coordinator =
        sandbox.mr("coordinator --reduces 1 --output out in").commands("cat", "cat").start();
    let address = coordinator.first_line();
    let worker = || sandbox.mr(&format!("worker {address}")).commands("cat", "cat");
    assert_mentions(&worker().allow_threads(0).fails(), &["thread"]);
    worker().succeeds();
    coordinator.succeeds();
    assert_eq!(sandbox.output(), ["a"]);
}
