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
    let members = [gzip("one\ntw"), gzip(""), gzip("o\n\none\n"), vec![0; 512]].concat();
    for content in [b"one\ntwo\n\none\n".to_vec(), windows.into(), gzip(windows), members] {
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
    std::fs::create_dir(sandbox.path("nothing")).unwrap();
    for input in ["in/1", "in/2", "nothing"] {
        sandbox.mr(&format!("run --overwrite --output out {input}")).app("wc").succeeds();
        assert_eq!((sandbox.files("out").len(), sandbox.output().len()), (10, 0));
    }
    sandbox.mr("run --overwrite --reduces 0 --map cat --output out nothing").succeeds();
    assert!(sandbox.files("out").is_empty());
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
    sandbox.write("wide", b"\xff\xfea\0\n\0");
    sandbox.write("packed", b"\x28\xb5\x2f\xfdrest");
    sandbox.command("mkfifo").args(["pipe"]).succeeds();
    sandbox.write("chinese", b"\xff\xfe\x9e\x8a");
    sandbox.write("wide.gz", gzip(b"\xff\xfea\0\n\0"));
    sandbox.write("twice.gz", gzip(gzip("a\n")));
    sandbox.write("cut.gz", &gzip("a\n")[..2]);
    sandbox.command("sh").args(["-c", "tar czf gnu.tgz in && tar cf posix.tar --format ustar in"]).succeeds();
    for (name, cause) in [
        ("absent", "No such file"),
        ("wide", "UTF-16"),
        ("chinese", "UTF-16"),
        ("packed", "zstd"),
        ("pipe", "not a regular file"),
        ("wide.gz", "holds UTF-16"),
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
