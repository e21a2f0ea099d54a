//! The C tester against a real server, and against ones that it must not pass.

use yfs::{lock, rpc};

use crate::harness::{Build, Program, finish, succeed};

fn tester() -> Program {
    Build::new("c_tests/lock_tester.c").link()
}

fn passes_with_loss(percent: &str) {
    let (server, tester) = (lock::Server::listen("0").unwrap(), tester());
    let output = succeed(tester.command().arg(server.address()).env("RPC_LOSSY", percent));
    assert!(output.starts_with("simple lock client\n"), "{output}");
    assert!(output.ends_with(&format!("{}: passed all tests successfully\n", tester.path.display())));
}

#[test]
fn it_passes() {
    passes_with_loss("0");
}

#[test]
fn it_passes_under_loss() {
    passes_with_loss("5");
}

/// What the tester says of a server that knows only acquire and release, and answers at once.
fn complaint_about(acquire_status: i32, release_status: i32, test: &str) -> String {
    let server = rpc::Server::listen("0").unwrap();
    server.register(0x7001, move |call| call.reply(acquire_status, &0)).unwrap();
    server.register(0x7002, move |call| call.reply(release_status, &0)).unwrap();
    let output = finish(tester().command().args([&server.address(), test]));
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn it_catches_a_server_that_grants_twice() {
    let complaint = complaint_about(0, 0, "2");
    assert!(complaint.contains("error: server granted 0000000000000001 twice"), "{complaint}");
}

#[test]
fn it_catches_a_failed_release() {
    let complaint = complaint_about(0, 4, "1");
    assert!(complaint.contains("error: release 0000000000000001 gave 4"), "{complaint}");
}
