//! `local:DIR`, through `yfs` and through the library.

mod beside_flock;
mod folders;
mod holders;
mod processes;
mod words;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use nix::unistd::Pid;
use rustix::net::sockopt::socket_peercred;
use tempfile::TempDir;
use yfs::lock::{Client, Token};

use crate::support::{LOCK_SERVER, Process, YFS, assert_contains, wait_until};

/// What follows it runs as pid 1 of a namespace, where all end with it.
pub const CONTAINER: &str = "unshare --map-root-user --pid --fork --mount-proc --kill-child";
const PATIENCE: Duration = Duration::from_secs(90);

/// A scratch directory with no server. Those that start in it leave when it is removed.
struct Place(TempDir);

impl Place {
    fn new() -> Self {
        yfs::lock::local::set_program(LOCK_SERVER.into());
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn shell(&self, script: &str) -> Process {
        let programs = Path::new(YFS).parent().unwrap().display();
        let mut command = Command::new("bash");
        command.args(["-ec", script]).current_dir(&self.0).stdin(Stdio::null());
        command.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap()));
        command.env("YFS_SERVER", "local:d").env("SHELL", "/bin/sh");
        Process::start(command.env_remove("YFS_LOCK_PIDS").env_remove("YFS_LOCK_SERVER"))
    }

    fn client(&self, folder_and_options: &str) -> Client {
        Client::connect(&format!("local:{}", self.path(folder_and_options).display())).unwrap()
    }

    /// The process that listens in the folder.
    fn server(&self, folder: &str) -> Option<Pid> {
        let open = File::open(self.path(folder)).ok()?;
        let socket = UnixStream::connect(format!("/proc/self/fd/{}/yfs.sock", open.as_raw_fd())).ok()?;
        Some(Pid::from_raw(socket_peercred(socket).ok()?.pid.as_raw_pid()))
    }

    /// Each as it sees itself, in its own pid namespace.
    fn servers_started(&self, folder: &str) -> Vec<Pid> {
        let log = std::fs::read_to_string(self.path(folder).join("yfs.log")).unwrap();
        let pids = log.lines().filter_map(|line| line.split_once(" serves ")?.0.rsplit(' ').next());
        pids.map(|pid| Pid::from_raw(pid.parse().unwrap())).collect()
    }
}

fn wait_for_end(server: Pid) {
    wait_until("the server to end", || has_ended(server));
}

/// Init may be slow to reap it. A zombie with no other thread has closed its files.
fn has_ended(pid: Pid) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
    status.ok().is_none_or(|status| status.contains("State:\tZ") && status.contains("Threads:\t1\n"))
}

fn losses(client: &Client) -> Receiver<Token> {
    let (sender, losses) = channel();
    client.on_loss(move |_, token| _ = sender.send(token)).unwrap();
    losses
}

#[test]
fn the_first_examples_of_the_readme_and_the_manual_run() {
    let readme = include_str!("../../../README.md").split_once("## Take a lock").unwrap().1;
    for page in [readme, include_str!("../../../docs/local.md")] {
        let example = page.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
        let script =
            "unset YFS_SERVER; echo 'yfs status --server local:locks' > report.sh; chmod +x report.sh";
        let place = Place::new();
        assert_contains(&place.shell(&format!("{script}\n{example}")).exits_with(0).stdout(), "report  held");
    }
}
