//! What commands get beyond their lines: variables, counters, a combiner and sorted values.

use crate::support::*;

const SUM: &str =
    r#"awk -F'\t' 'NR > 1 && $1 != k { print k "\t" n; n = 0 } { k = $1; n += $2 } END { print k "\t" n }'"#;

#[test]
fn a_reducer_without_input_writes_nothing_unless_it_is_the_only_one() {
    let sandbox = Sandbox::with_inputs(["a\t1\na\t2\n"]);
    sandbox.mr("run --output out in").commands("cat", SUM).succeeds();
    assert_eq!((sandbox.output(), sandbox.files("out").len()), (vec!["a\t3".into()], 10));
    sandbox.mr("run --reduces 1 --overwrite --output out in").commands("true", "wc -l").succeeds();
    assert_eq!(sandbox.output(), ["0"]);
}

#[test]
fn named_variables_travel_to_a_worker_that_lacks_them_and_given_ones_always_win() {
    let sandbox = Sandbox::with_inputs([""]);
    sandbox.write("scripts/map.sh", "echo ${UNNAMED-absent}");
    let map = r#"echo $LEVEL ${OWN} $GIVEN $(awk 'BEGIN { print ENVIRON["AWK"] }') $(sh $FOLDER/map.sh)"#;
    let mut job =
        sandbox.mr("coordinator --env GIVEN=a=b --env X= --reduces 0 --output out in").args(["--map", map]);
    for name in ["LEVEL", "OWN", "GIVEN", "AWK", "UNNAMED"] {
        job = job.env(name, "caller");
    }
    let mut coordinator = job.env("FOLDER", "scripts").start();
    let worker = sandbox.mr("worker").args(["--map", map, &coordinator.first_line()]);
    worker.env("OWN", "worker").env("GIVEN", "worker").succeeds();
    coordinator.succeeds();
    assert_eq!(sandbox.output(), ["caller worker a=b caller absent"]);
}

#[test]
fn a_given_locale_wins_under_any_of_its_names() {
    let sandbox = Sandbox::with_inputs(["é\n"]);
    for (variable, characters) in [("LC_ALL", "3"), ("LC_CTYPE", "3"), ("LANG", "3"), ("LC_TIME", "2")] {
        let job = sandbox.mr(&format!("run --env {variable}=C --reduces 0 --overwrite --output out in"));
        job.args(["--map", "wc -m"]).env("LC_ALL", "C.UTF-8").env("LANG", "POSIX").succeeds();
        assert_eq!(sandbox.output(), [characters], "{variable}");
    }
}

#[test]
fn nothing_is_reused_once_a_variable_has_changed() {
    let sandbox = Sandbox::with_inputs([""]);
    let job = |level| {
        let job = sandbox.mr("sequential --resume --reduces 1 --output out in");
        job.commands("echo $LEVEL", "grep new").env("LEVEL", level)
    };
    job("old").fails();
    job("new").succeeds();
}

#[test]
fn counters_are_summed_over_the_accepted_attempts_also_across_a_resume() {
    let sandbox = Sandbox::with_inputs(["a\n", "b\n"]);
    let map = r"printf 'reporter:counter:my group,lines,2\r\nreporter:counter:bad\nplain\n' >&2; cat
        printf 'reporter:counter:\033,last,-1' >&2; ! mkdir once 2>/dev/null";
    let reduce = "echo reporter:counter:g,reducers,1 > /dev/stderr; cat go -";
    let job = || sandbox.mr("run --resume --attempts 2 --output out in").commands(map, reduce);
    let mut first = job().start();
    assert_eq!(first.exit_code(), Some(1));
    assert_mentions(&first.errors(), &["plain\n", "reporter:counter:bad\n", "retrying map"]);
    assert!(!first.errors().contains("my group"));
    sandbox.write("go", "");
    let counters =
        ["counter my group,lines = 4\n", "counter g,reducers = 2\n", "counter \\u{1b},last = -2\n"];
    assert_mentions(&job().succeeds(), &counters);
}

#[test]
fn status_lines_count_as_progress() {
    let sandbox = Sandbox::with_inputs([""]);
    let job = sandbox.mr("run --task-timeout 3s --attempts 1 --reduces 0 --output out in");
    let map = "for i in $(seq 20); do echo reporter:status:$i >&2; sleep 0.2; done";
    assert!(!job.args(["--map", map]).succeeds().contains("reporter"));
}

#[test]
fn a_process_that_keeps_standard_error_open_does_not_hold_up_its_task() {
    let sandbox = Sandbox::with_inputs([""]);
    let map = format!("setsid sh -c 'touch left; {}' > /dev/null & {}", until("false"), until("[ -e left ]"));
    sandbox.mr("run --reduces 0 --output out in").args(["--map", &map]).succeeds();
}

#[test]
fn a_long_unfinished_line_on_standard_error_is_passed_on_as_it_is() {
    let sandbox = Sandbox::with_inputs([""]);
    // Standard error is read in parts of 64 KiB, and the mark of its end may straddle two.
    for length in [65_500, 65_520, 65_535, 65_536, 131_060] {
        let map = format!(r"head -c {length} /dev/zero | tr '\0' x >&2");
        let job = sandbox.mr("sequential --quiet --reduces 0 --overwrite --output out in");
        assert!(job.args(["--map", &map]).succeeds() == "x".repeat(length), "{length}");
    }
}

#[test]
fn a_combiner_shrinks_each_map_tasks_lines_and_changes_no_output() {
    let sandbox = Sandbox::with_inputs(["b\t1\na\t1\nb\t1\n".repeat(100), String::new(), "a\t5\n".into()]);
    sandbox.mr("run --output expected in").commands("cat", SUM).succeeds();
    let reduce = format!("tee -a seen | {SUM}");
    let flags = ["--map", "cat", "--combine", SUM, "--reduce", &reduce];
    let mut coordinator = sandbox.mr("coordinator --output out in").args(flags).start();
    let address = coordinator.first_line();
    assert_mentions(&sandbox.mr("worker").commands("cat", &reduce).args([&address]).fails(), &["differ"]);
    sandbox.mr("worker").args(flags).args([&address]).succeeds();
    assert_mentions(&coordinator.succeeds(), &["301 records mapped"]);
    assert_eq!(sandbox.files("out"), sandbox.files("expected"));
    assert_eq!(sandbox.read("seen").lines().count(), 3);
}

#[test]
fn values_are_sorted_by_bytes_or_by_number() {
    let inputs =
        ["k\t10\nk\t9 z\nk\0\t1\nk\t1700000000000000002\n", "k\t-2.5\nk\t9 a\nk\t1700000000000000001\n"];
    let sandbox = Sandbox::with_inputs(inputs);
    for (order, expected) in [
        ("", "-2.5,10,1700000000000000001,1700000000000000002,9 a,9 z,1\n"),
        ("number", "-2.5,9 z,9 a,10,1700000000000000001,1700000000000000002,1\n"),
    ] {
        let job = sandbox.mr(&format!(
            "run --sort-values {order} --encoding bytes --reduces 1 --overwrite --output out in"
        ));
        job.commands("cat", "cut -f2 | paste -sd,").succeeds();
        assert_eq!(sandbox.read("out/mr-out-0"), expected);
    }
    let job =
        sandbox.mr("run --sort-values number --encoding bytes --output new in").commands("tr 9 x", "cat");
    assert_mentions(&job.fails(), &["in/", "the value \"x ", "starts with no number"]);
}

#[test]
fn a_plugins_values_are_sorted_through_spills_and_crashes() {
    let mut numbers = Vec::from_iter(0..60_000);
    fastrand::Rng::with_seed(1).shuffle(&mut numbers);
    let texts = Vec::from_iter(numbers.iter().map(u32::to_string));
    let file = |texts: &[String]| records(texts.iter().map(|text| (&b"k\0"[..], text.as_bytes())));
    let sandbox = Sandbox::with_inputs(texts.chunks(40_000).map(file));
    let mut sorted = Vec::from_iter((0..60_000).map(|number: u32| number.to_string()));
    for order in ["number", "bytes"] {
        let job = sandbox.mr(&format!("run --sort-values {order} --memory 1MiB --overwrite --output out in"));
        job.app("join -DCOMBINE -DCRASH").succeeds();
        assert!(sandbox.output() == [format!(r"k\x00 {}", sorted.join(","))], "{order}");
        sorted.sort();
    }
}

#[test]
fn a_plugins_output_can_feed_a_command() {
    let sandbox = Sandbox::with_inputs(["a b\na b\nc\td\n"]);
    sandbox.mr("run --tab-output --output counts in").app("hooked").succeeds();
    sandbox.sh("cp -R counts again").succeeds();
    sandbox.mr("run --output out counts again").commands("cat", SUM).succeeds();
    assert_eq!(sandbox.output(), ["a b\t4", "c\\td\t2"]);
}
