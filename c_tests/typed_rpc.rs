//! `yfs/rpc.hpp`, and the key-value service that is built on it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use crate::cases::run_cases;
use crate::harness::{Build, succeed};

fn build(file: &str) -> Build {
    Build::new(file).std("c++17")
}

#[test]
fn cases() {
    run_cases(build("c_tests/typed_rpc.cc"));
}

#[test]
#[ignore = "needs clang++: make test-tools"]
fn it_compiles_with_another_compiler_and_standard() {
    build("c_tests/typed_rpc.cc").compiler("clang++").std("c++20").check();
}

#[test]
fn a_wrong_type_fails_to_compile() {
    for (case, words) in [
        ("TEXT_FOR_A_NUMBER", "const char"),
        ("TEXT_FOR_A_BOOL", "deleted"),
        ("FRACTION_FOR_AN_INTEGER", "deleted"),
        ("WIDER_INTEGER", "deleted"),
        ("FRACTION_FROM_A_HANDLER", "result does not fit"),
        ("VIEW_IN_A_RESULT", "string_view"),
        ("WRONG_RESULT", "string"),
        ("WRONG_HANDLER", "the handler must take the procedure's arguments"),
        ("STRUCT_WITHOUT_FIELDS", "yfs cannot marshal this type"),
    ] {
        let said = build("c_tests/wrong_types.cc").args([format!("-D{case}")]).refusal();
        assert!(said.contains(words), "{case}: {said}");
    }
    build("c_tests/wrong_types.cc").check();
}

struct KilledAtTheEnd(Child);

impl Drop for KilledAtTheEnd {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Each client counts a thousand times, so a call that ran twice, or never, would show.
#[test]
fn the_key_value_service_runs_each_call_once_under_loss() {
    let mut command = build("examples/kv_server.cc").link().command();
    command.arg("0").env("RPC_LOSSY", "5").stdin(Stdio::null()).stdout(Stdio::piped());
    let mut server = KilledAtTheEnd(command.spawn().unwrap());
    let greeting = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (client, address) = (build("examples/kv_client.cc").link(), greeting.strip_prefix("listening on "));
    for visits in [1000, 2000] {
        let output = succeed(client.command().arg(address.unwrap()).env("RPC_LOSSY", "5"));
        assert_eq!(output, format!("hello\n{visits} visits\n"));
    }
    assert_eq!(server.0.try_wait().unwrap(), None);
}

#[test]
#[ignore = "needs pkg-config: make test-tools"]
fn the_manuals_command_builds_the_service() {
    let command =
        include_str!("../docs/rpc.md").split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let output = crate::packaging::as_user(&format!(
        r#"ln -s "$SOURCE/examples" .
           {command}
           (LD_LIBRARY_PATH="$PREFIX/lib" ./kv_server 0 & echo $! >pid) | head -n 1
           kill "$(cat pid)""#
    ));
    assert!(output.starts_with("listening on 127.0.0.1:"), "{output}");
}
