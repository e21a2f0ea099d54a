//! What the programs say in a build with `cli` alone. `make test-features` runs it.

use std::process::Command;

const LOCK_SERVER: &str = env!("CARGO_BIN_EXE_lock_server");
const YFS: &str = env!("CARGO_BIN_EXE_yfs");

fn assert_refused(program: &str, arguments: &str, words: &str) {
    let output = Command::new(program).args(arguments.split(' ')).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && complaint.contains(words), "{arguments}: {output:?}");
}

#[test]
fn mapreduce_is_refused_by_its_features_name() {
    assert_refused(YFS, "mr run --map cat --output out in", "feature `mapreduce`");
}

#[test]
fn tls_is_refused_by_its_features_name() {
    assert_refused(LOCK_SERVER, "0 --tls-cert a --tls-key b --tls-ca c", "feature `tls`");
    assert_refused(YFS, "status --server 1?tls_cert=a&tls_key=b&tls_ca=c", "feature `tls`");
}

#[test]
fn locks_need_no_feature() {
    let server = yfs::lock::Server::listen("0").unwrap();
    let arguments = ["lock", "--server", &server.address(), "a", "echo", "held"];
    let output = Command::new(YFS).args(arguments).output().unwrap();
    assert!(output.status.success() && output.stdout == b"held\n", "{output:?}");
}
