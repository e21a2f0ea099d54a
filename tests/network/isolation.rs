//! Tests that run again in a process of their own, perhaps with its own network and name service.

use std::io::{BufRead, BufReader};
use std::net::UdpSocket;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use tempfile::TempDir;

use crate::support::Process;

const INSIDE: &str = "YFS_TEST_INSIDE";

/// For a test that changes what the whole process shares.
pub fn in_a_process(test: impl FnOnce()) {
    run_again(&mut Command::new("env"), std::any::type_name_of_val(&test), test);
}

pub fn in_a_network(test: impl FnOnce(&Network)) {
    let mut unshare = Command::new("unshare");
    if fs::metadata("/proc/self").unwrap().uid() != 0 {
        unshare.arg("--map-root-user");
    }
    // Without it a name has only its first line of /etc/hosts.
    unshare.args(["--net", "--mount"]).env("RESOLV_MULTI", "on");
    run_again(&mut unshare, std::any::type_name_of_val(&test), || test(&Network::new()));
}

fn run_again(launcher: &mut Command, closure: &str, test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return test();
    }
    let name = closure.trim_start_matches("network::").trim_end_matches("::{{closure}}");
    launcher.arg(env::current_exe().unwrap()).args(["--exact", name, "--include-ignored"]).env(INSIDE, "1");
    let printed = run(launcher);
    assert!(printed.contains(" 1 passed"), "{printed}");
}

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {printed}");
    printed
}

/// Loopback alone. Packets for 10.0.0.0/24 vanish, but for the addresses that have been added.
pub struct Network(TempDir);

impl Network {
    fn new() -> Self {
        let network = Self(tempfile::tempdir().unwrap());
        ip("link set lo up");
        ip("route add 10.0.0.0/24 dev lo src 127.0.0.1");
        for (file, text) in [
            ("hosts", "127.0.0.1 localhost\n"),
            ("nsswitch.conf", "hosts: files dns\n"),
            // Nothing listens there, so a lookup fails at once.
            ("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n"),
        ] {
            let ours = network.0.path().join(file);
            fs::write(&ours, text).unwrap();
            run(Command::new("mount").arg("--bind").arg(ours).arg(Path::new("/etc").join(file)));
        }
        // Its socket leads to the machine's own name service.
        if Path::new("/run/nscd").exists() {
            run(Command::new("mount").args(["-t", "tmpfs", "none", "/run/nscd"]));
        }
        network
    }

    /// The addresses of the name `locks.test`.
    pub fn name(&self, addresses: &[&str]) {
        let lines: String = addresses.iter().map(|address| format!("{address} locks.test\n")).collect();
        fs::write(self.0.path().join("hosts"), lines).unwrap();
    }

    /// While the socket lives, a name that is not in /etc/hosts takes 150 s to fail.
    pub fn silence_resolver(&self) -> UdpSocket {
        UdpSocket::bind("127.0.0.1:53").unwrap()
    }

    pub fn add(&self, address: &str) {
        ip(&format!("address add {address}/32 dev lo"));
    }

    pub fn remove(&self, address: &str) {
        ip(&format!("address del {address}/32 dev lo"));
    }

    /// The real server, at port 7749 of every address. Each start finds the state of the last.
    pub fn lock_server(&self) -> Process {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lock_server"));
        command.args(["0.0.0.0:7749", "--state"]).arg(self.0.path().join("state"));
        let mut server = Process(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
        let mut line = String::new();
        BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.contains("listening"), "the server did not start");
        server
    }
}

fn ip(words: &str) {
    run(Command::new("ip").args(words.split(' ')));
}
