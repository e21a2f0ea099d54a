//! The programs in `examples/` do what the manual says. `packaging` runs the Python one.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use yfs::lock::Server;

use crate::harness::Build;

#[test]
fn the_rpc_service_answers_its_client() {
    assert_eq!(Build::new("examples/rpc_service.c").link().run(&[]), "hello, world\n");
}

#[test]
fn the_c_client_takes_a_lock_from_the_embedded_server() {
    let mut command = Build::new("examples/embedded_server.c").link().command();
    let mut server = command.arg("0").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let greeting = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let output = Build::new("examples/lock.c").link().run(&[greeting.strip_prefix("listening on ").unwrap()]);
    assert!(output.starts_with("holding lock 42 with token "), "{output}");
    // Waiting closes its standard input.
    assert!(server.wait().unwrap().success());
}

#[test]
fn the_cpp_client_takes_its_locks() {
    let server = Server::listen("0").unwrap();
    let output = Build::new("examples/transfer.cc").link().run(&[&server.address()]);
    assert!(output.starts_with("writing the journal") && output.contains("moving money"), "{output}");
}
