//! Files as people really have them.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use flate2::{Compression, write::GzEncoder};

use crate::support::*;

pub fn gzip(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_form_of_a_text_gives_the_same_result() {
    let windows = "\u{feff}one\r\ntwo\r\n\r\none";
    let mac = "one\rtwo\r\rone";
    let members = [gzip("one\ntw"), gzip(""), gzip("o\n\none\n"), vec![0; 512]].concat();
    for content in [b"one\ntwo\n\none\n".to_vec(), windows.into(), gzip(windows), members, mac.into()] {
        let sandbox = Sandbox::with_inputs([content]);
        sandbox.mr("sequential --output out in").app("hooked").succeeds();
        assert_eq!(sandbox.output(), [" 1", "one 2", "two 1"]);
        // Splits of one byte put a boundary between every CR and its LF.
        let job = sandbox.mr("run --split-size 1 --reduces 1 --overwrite --output out in");
        job.commands("cat", "cat").succeeds();
        assert_eq!(sandbox.output(), ["", "one", "one", "two"]);
    }
}

#[test]
fn empty_input_and_a_silent_mapper_succeed() {
    let sandbox = Sandbox::with_inputs(["", "123\n"]);
    for input in ["in/1", "in/2"] {
        sandbox.mr(&format!("run --overwrite --output out {input}")).app("wc").succeeds();
        assert_eq!((sandbox.files("out").len(), sandbox.output().len()), (10, 0));
    }
}

#[test]
fn a_job_that_finds_no_file_fails_and_keeps_the_old_output() {
    let sandbox = Sandbox::with_inputs(["a\n"]);
    sandbox.sh("mkdir empty hidden spark; touch hidden/.a spark/_SUCCESS").succeeds();
    let job = |words| sandbox.mr(&format!("run --overwrite --output out {words}")).app("wc");
    job("in").succeeds();
    for (words, cause) in [
        ("--include *.text in", "*.text"),
        ("empty", "empty"),
        ("hidden", "hidden"),
        ("spark empty", "spark"),
        ("spark/_SUCCESS", "spark"),
    ] {
        assert_mentions(&job(words).fails(), &["no input", cause]);
        assert_eq!(sandbox.output(), ["a 1"]);
    }
}

#[test]
fn folders_are_read_in_depth_without_hidden_files_or_the_output() {
    let sandbox = Sandbox::with_inputs(["top"]);
    sandbox.write(OsStr::from_bytes(b"in/deep/caf\xe9 x"), "deep");
    sandbox.write("in/.git/config", "hidden");
    sandbox.write("elsewhere", "linked");
    symlink("../elsewhere", sandbox.path("in/link")).unwrap();
    symlink("nowhere", sandbox.path("in/.#1")).unwrap();
    for _ in 0..2 {
        sandbox.mr("run --reduces 1 --overwrite --output in/out ./in ./in/1 in/1").app("indexer").succeeds();
        let expected = "deep 1 ./in/deep/caf\\xe9 x\nlinked 1 ./in/link\ntop 1 ./in/1\n";
        assert_eq!(sandbox.read("in/out/mr-out-0"), expected);
    }
}

#[test]
fn a_bad_input_is_named_before_any_work() {
    let sandbox = Sandbox::with_inputs(["good\n"]);
    sandbox.write("wide", b"\xff\xfe\0\0a\0\0\0");
    sandbox.write("packed", b"\x28\xb5\x2f\xfdrest");
    sandbox.sh("mkdir pipes; mkfifo pipes/1").succeeds();
    sandbox.write("twice.gz", gzip(gzip("a\n")));
    sandbox.write("cut.gz", &gzip("a\n")[..2]);
    sandbox.command("sh").args(["-c", "tar czf gnu.tgz in && tar cf posix.tar --format ustar in"]).succeeds();
    for (name, cause) in [
        ("absent", "No such file"),
        ("wide", "UTF-32"),
        ("packed", "cannot read"),
        ("pipes", "not a regular file"),
        ("twice.gz", "another gzip"),
        ("cut.gz", "cannot read"),
        ("gnu.tgz", "holds a tar archive"),
        ("posix.tar", "is a tar archive"),
    ] {
        let job = sandbox.mr(&format!("run --output out in {name}")).commands("touch ran", "cat");
        assert_mentions(&job.fails(), &[name, cause]);
    }
    assert!(!sandbox.has("ran") && !sandbox.has("out") && !sandbox.has(".out.yfs-mr"));
}

#[test]
fn a_damaged_gzip_file_fails_the_job_without_retries() {
    let whole = gzip(prose(1, 30_000));
    let mut altered = whole.clone();
    altered[whole.len() - 6] ^= 1;
    for content in [&whole[..whole.len() / 2], &altered] {
        let sandbox = Sandbox::with_inputs([content]);
        let error = sandbox.mr("run --output out in").commands("cat", "cat").fails();
        assert_mentions(&error, &["failed: cannot read \"in/1\""]);
        assert!(!sandbox.has("out"));
    }
}

#[test]
fn an_input_that_changes_during_the_job_fails_it() {
    let sandbox = Sandbox::with_inputs(["a\n", "b\n"]);
    let job = sandbox.mr("run --workers 1 --output out in").commands("cat; echo more >> in/2", "cat");
    assert_mentions(&job.fails(), &["\"in/2\" changed"]);
}

/// The inputs' names in the order in which the job reads them, and its report.
fn names_read(sandbox: &Sandbox, arguments: &str) -> (String, String) {
    let job = r#"yfs mr sequential --reduces 1 --overwrite --output out --reduce "cut -f2 | xargs" "#;
    let report =
        sandbox.sh(&format!(r#"{job} --map 'printf "\t%s" $map_input_file' {arguments}"#)).succeeds();
    (sandbox.read("out/mr-out-0").trim().to_owned(), report)
}

#[test]
fn only_a_jobs_output_files_sort_by_number() {
    let sandbox = Sandbox::new();
    for name in ["a10", "a2", "mr-out-0", "mr-out-10", "mr-out-2", "mr-out-x10", "mr-out-x2"] {
        sandbox.write(format!("d/{name}"), "");
    }
    for input in ["d", "d/*"] {
        let expected = "d/a10 d/a2 d/mr-out-0 d/mr-out-2 d/mr-out-10 d/mr-out-x10 d/mr-out-x2";
        assert_eq!(names_read(&sandbox, input).0, expected);
    }
    assert_eq!(names_read(&sandbox, "d/mr-out-10 d/mr-out-2").0, "d/mr-out-10 d/mr-out-2");
}

#[test]
fn hadoops_own_files_are_left_out_unless_asked_for() {
    let sandbox = Sandbox::new();
    let own = "_SUCCESS _temporary/0/part-0 _spark_metadata/0 _started_17 _committed_17 part-1._COPYING_";
    for name in own.split(' ').chain(["_day=1/a", "part-0"]) {
        sandbox.write(format!("d/{name}"), "");
    }
    for input in ["d", "d/*"] {
        let (names, report) = names_read(&sandbox, input);
        assert_eq!((names.as_str(), report.lines().count()), ("d/_day=1/a d/part-0", 1));
    }
    assert_eq!(names_read(&sandbox, "d/_temporary").0, "d/_temporary/0/part-0");
    for name in ["_SUCCESS", "_temporary/0/part-0", "year=2020/part-0"] {
        sandbox.write(format!("e/{name}"), "");
    }
    assert_eq!(names_read(&sandbox, "e/*").0, "e/year=2020/part-0");
    sandbox.write("f/_temporary/0/part-0", "");
    assert_eq!(names_read(&sandbox, "[ef]/*").0, "e/year=2020/part-0");
    assert_mentions(&names_read(&sandbox, "e/*/*").1, &["e/_temporary/0", "unfinished"]);
}

#[test]
fn other_names_with_an_underscore_are_left_out_only_in_hadoops_folders_and_never_silently() {
    let sandbox = Sandbox::new();
    for name in
        "d/_logs/a d/_notes d/part-r-00000 mine/_logs/a mine/_notes mine/_started_it mine/part-1".split(' ')
    {
        sandbox.write(name, "");
    }
    for input in ["d", "d/*"] {
        let (names, report) = names_read(&sandbox, input);
        assert_eq!(names, "d/part-r-00000");
        assert_mentions(&report, &["\"d/_logs\" is left out", "2 such files"]);
    }
    assert_eq!(names_read(&sandbox, "d/_notes d/part-r-00000").0, "d/_notes d/part-r-00000");
    sandbox.sh("mkdir -p own/_temporary table/day=1; touch own/a table/_metadata table/day=1/a").succeeds();
    let (names, report) = names_read(&sandbox, "own table");
    assert_eq!(names, "own/a table/day=1/a");
    assert_mentions(&report, &["\"own/_temporary\" is left out", "2 such files"]);
    for input in ["mine", "mine/*"] {
        assert_eq!(names_read(&sandbox, input).0, "mine/_logs/a mine/_notes mine/_started_it mine/part-1");
    }
}

#[test]
fn text_with_hives_separators_is_not_taken_for_another_format() {
    let sandbox = Sandbox::with_inputs(["BMW\u{1}3\nAudi\u{1}4\n"]);
    assert_eq!(names_read(&sandbox, "in").0, "in/1");
}

#[test]
fn include_chooses_among_the_files_of_folders() {
    let sandbox = Sandbox::new();
    for name in ["d/a.log", "d/b.parquet", "d/e/c.log", "d/e/f.txt", "d/g.txt", "named"] {
        sandbox.write(name, "a\n");
    }
    symlink("nowhere", sandbox.path("d/broken")).unwrap();
    let chosen = names_read(&sandbox, "--include '*.log' --include 'e/*.txt' d named").0;
    assert_eq!(chosen, "d/a.log d/e/c.log d/e/f.txt named");
    assert_mentions(&sandbox.mr("run --include [ --output new d").app("wc").fails(), &["include cannot be"]);
}

#[test]
fn a_file_that_several_paths_reach_counts_once_under_its_own_name() {
    let sandbox = Sandbox::with_inputs(["a\n"]);
    sandbox.write("in/old/2", "b\n");
    sandbox.sh("ln -s 1 in/0; ln -s 1 in/latest; ln -s old in/current").succeeds();
    for input in ["in", "in/*", "in ./in/1 in/../in"] {
        let (names, report) = names_read(&sandbox, input);
        assert_eq!((names.as_str(), report.lines().count()), ("in/1 in/old/2", 1));
    }
    sandbox.sh("ln in/1 in/2; ln in/1 in/3").succeeds();
    let (names, report) = names_read(&sandbox, "in");
    assert_eq!(names, "in/1 in/old/2");
    assert_mentions(&report, &["\"in/2\" is the same file as \"in/1\"", "2 such files"]);
}

#[test]
fn standard_input_and_pipes_are_read_again_by_a_retry() {
    let sandbox = Sandbox::new();
    let map = "cat; if mkdir once 2>/dev/null; then exit 1; fi";
    let job = format!("yfs mr run --split-size 4 --map '{map}' --reduce cat --output out - pipe -");
    let report =
        sandbox.sh(&format!("mkfifo pipe; echo d | gzip > pipe & printf 'a\nb\nc' | {job}")).succeeds();
    assert_eq!(sandbox.output(), ["a", "b", "c", "d"]);
    assert_mentions(&report, &["3 map", "1 retried"]);
    assert!(!sandbox.has(".out.yfs-mr"));
}

#[test]
fn a_job_on_standard_input_resumes_only_with_the_same_content() {
    for (again, reused) in [("a", "1 reused"), ("b", "0 reused")] {
        let sandbox = Sandbox::new();
        let job = "yfs mr sequential --resume --reduces 1 --map cat --reduce 'cat go -' --output out -";
        sandbox.sh(&format!("echo a | {job}")).fails();
        assert!(!sandbox.has(".out.yfs-mr/pipes"));
        assert_mentions(&sandbox.sh(&format!("touch go; echo {again} | {job}")).succeeds(), &[reused]);
        assert_eq!(sandbox.output(), [again]);
    }
}

#[test]
fn a_file_that_is_no_plugin_is_refused() {
    let sandbox = Sandbox::with_inputs(["a\n"]);
    for (app, cause) in [
        ("absent.so".to_owned(), "No such file"),
        ("in/1".to_owned(), "in/1: "),
        (plugin("full_disk"), "does not define yfs_mr_app"),
        (plugin("hooked -DVERSION=99"), "version 99"),
    ] {
        assert_mentions(&sandbox.mr("run --output out in").args(["--app", &app]).fails(), &[&app, cause]);
    }
}

#[test]
fn a_pattern_need_not_be_utf8() {
    let sandbox = Sandbox::with_inputs(["other\n"]);
    sandbox.write(OsStr::from_bytes(b"in/caf\xe9.txt"), "chosen\n");
    let job = sandbox.mr("sequential --map cat --reduces 0 --output out in --include");
    job.args([OsStr::from_bytes(b"caf\xe9*")]).succeeds();
    assert_eq!(sandbox.output(), ["chosen"]);
}
