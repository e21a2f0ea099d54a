//! The release's programs at work beside ours. `make test-compat` builds them and runs these tests.

#[allow(dead_code)]
#[path = "../cli/support.rs"]
mod support;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Process, YFS, assert_contains, wait_for, wait_until};

const LOST: i32 = 75;

#[derive(Clone, Copy)]
enum Version {
    Old,
    New,
}

use Version::{New, Old};

/// Each is the version of some clients, and that of the server and of their rivals.
const MIXES: [(Version, Version); 2] = [(Old, New), (New, Old)];

impl Version {
    fn program(self, name: &str) -> PathBuf {
        match self {
            Old => Path::new(&std::env::var_os("YFS_OLD").expect("run `make test-compat`")).join(name),
            New => Path::new(YFS).with_file_name(name),
        }
    }
}

/// A server with a state directory, and the folder in which its clients run.
struct Site {
    server: Process,
    address: String,
    folder: TempDir,
}

impl Site {
    fn new(version: Version) -> Self {
        let folder = TempDir::new().unwrap();
        let (server, address) = start_server(version, folder.path(), "0");
        Self { server, address, folder }
    }

    fn replace_server(&mut self, signal: Signal, version: Version) {
        self.server.signal(signal);
        self.server.wait();
        self.server = start_server(version, self.folder.path(), &self.address).0;
    }

    fn yfs(&self, version: Version, options: &str, arguments: &[&str]) -> Process {
        let mut command = Command::new(version.program("yfs"));
        command.args(arguments).current_dir(&self.folder).stdin(Stdio::null()).env_remove("YFS_LOCK_PIDS");
        Process::start(command.env("YFS_SERVER", format!("{}?timeout=90s&{options}", self.address)))
    }

    /// Runs `yfs lock ARGUMENTS...` on a command that prints its token, and ends when told to.
    fn lock(&self, version: Version, options: &str, arguments: &[&str]) -> Process {
        let script = "echo $YFS_LOCK_TOKEN; \
                      for _ in $(seq 2000); do [ -e end-$YFS_LOCK_TOKEN ] && exit; sleep 0.1; done; exit 1";
        self.yfs(version, options, &[&["lock"], arguments, &["sh", "-c", script]].concat())
    }

    /// Waits for a `lock` to be granted, ends it, and demands that it was never lost.
    fn finish(&self, holder: Process) -> u64 {
        let token = token_of(&holder);
        fs::write(self.folder.path().join(format!("end-{token}")), "").unwrap();
        holder.exits_with(0);
        token
    }

    fn status(&self, version: Version, name: &str) -> Value {
        let json = self.yfs(version, "", &["status", "--json", name]).exits_with(0).stdout();
        serde_json::from_str::<Value>(&json).unwrap()["locks"][0].take()
    }

    fn wait_for_queue(&self, version: Version, name: &str, holders: u64, waiters: u64) {
        wait_until("the queue", || {
            let lock = self.status(version, name);
            lock["holder_count"] == holders && lock["waiter_count"] == waiters
        });
    }
}

fn start_server(version: Version, folder: &Path, address: &str) -> (Process, String) {
    let mut command = Command::new(version.program("lock_server"));
    let server = Process::start(command.args([address, "--state", "state"]).current_dir(folder));
    let line = wait_for("the server", || server.stdout().strip_suffix('\n').map(String::from));
    (server, line.strip_prefix("lock_server: listening on ").unwrap().into())
}

fn token_of(holder: &Process) -> u64 {
    wait_for("a grant", || holder.stdout().strip_suffix('\n').map(|token| token.parse().unwrap()))
}

#[test]
fn holders_keep_out_rivals_of_the_other_version() {
    for (ours, theirs) in MIXES {
        let site = Site::new(theirs);
        for options in ["lease=100s", "lease=100s&cache=on", "lease=off"] {
            let reader = site.lock(ours, options, &["--shared", "--label", "reader", "a"]);
            let first = token_of(&reader);
            site.finish(site.lock(theirs, "lease=100s", &["--shared", "a"]));
            for version in [ours, theirs] {
                site.yfs(version, "", &["lock", "-n", "-E", "9", "a", "true"]).exits_with(9);
                site.yfs(version, "", &["lock", "-w", "0.5", "-E", "9", "a", "true"]).exits_with(9);
            }
            let writer = site.lock(ours, options, &["a"]);
            site.wait_for_queue(ours, "a", 1, 1);
            let holder = site.status(ours, "a")["holders"][0].take();
            assert_eq!(
                [&holder["label"], &holder["mode"], &holder["token"]],
                ["reader", "shared", &first.to_string()]
            );
            assert_contains(&site.yfs(ours, "", &["status"]).exits_with(0).stdout(), "waiting");
            site.finish(reader);
            assert!(site.finish(writer) > first);
        }
    }
}

#[test]
fn a_holder_hears_of_a_break_by_either_version() {
    for (ours, theirs) in MIXES {
        let site = Site::new(theirs);
        for breaker in [ours, theirs] {
            let holder = site.lock(ours, "lease=100s", &["a"]);
            token_of(&holder);
            site.yfs(breaker, "", &["break", "a"]).exits_with(0);
            holder.exits_with(LOST);
            site.yfs(breaker, "", &["break", "a"]).exits_with(1);
        }
    }
}

/// A client that took the other version for a classic server would have no lease.
#[test]
fn a_lease_is_renewed_and_ends_after_its_holder() {
    for (ours, theirs) in MIXES {
        let site = Site::new(theirs);
        let holder = site.lock(ours, "", &["a"]);
        let token = token_of(&holder);
        assert_eq!(site.status(theirs, "a")["holders"][0]["kind"], "leased");

        // Its command kills the process that holds the lock, so only the lease can free that.
        let victim = site.yfs(ours, "lease=12s", &["lock", "b", "sh", "-c", "kill -9 $PPID; sleep 100"]);
        victim.exits_with(LOST);
        site.finish(site.lock(theirs, "lease=100s", &["b"]));
        // That took longer than the first holder's lease.
        assert_eq!(site.finish(holder), token);
    }
}

fn holders_ride_through_an_upgrade(signal: Signal) {
    let (from, to) = (Old, New);
    let mut site = Site::new(from);
    let holders = [(Old, "a"), (New, "b")].map(|(version, name)| site.lock(version, "lease=100s", &[name]));
    let tokens = holders.each_ref().map(token_of);
    let waiters = [(New, "a"), (Old, "b")].map(|(version, name)| site.lock(version, "lease=100s", &[name]));
    for name in ["a", "b"] {
        site.wait_for_queue(from, name, 1, 1);
    }

    site.replace_server(signal, to);
    for version in [Old, New] {
        // Grants have begun again, so each holder has reclaimed.
        assert!(site.finish(site.lock(version, "lease=100s", &["free"])) > tokens[0].max(tokens[1]));
    }
    for (name, token) in ["a", "b"].into_iter().zip(tokens) {
        site.wait_for_queue(to, name, 1, 1);
        assert_eq!(site.status(to, name)["holders"][0]["token"], token.to_string());
    }
    for (holder, waiter) in holders.into_iter().zip(waiters) {
        assert_eq!(waiter.stdout(), "");
        assert!(site.finish(holder) < site.finish(waiter));
    }
}

#[test]
fn holders_and_waiters_ride_through_an_upgrade() {
    holders_ride_through_an_upgrade(Signal::SIGTERM);
    holders_ride_through_an_upgrade(Signal::SIGKILL);
}

#[test]
fn the_release_refuses_a_folder_that_this_version_has_written() {
    let mut site = Site::new(Old);
    site.replace_server(Signal::SIGTERM, New);
    site.server.signal(Signal::SIGTERM);
    site.server.wait();
    let mut command = Command::new(Old.program("lock_server"));
    let refused = Process::start(command.args(["0", "--state", "state"]).current_dir(&site.folder));
    assert_contains(&refused.exits_with(1).stderr(), "upgrade the server");
}

#[test]
fn the_c_tester_passes_against_the_other_server_under_loss() {
    let folder = TempDir::new().unwrap();
    let (tester, source) = (folder.path().join("tester"), Old.program("../../source"));
    let mut cc = Command::new("cc");
    cc.current_dir(source).args(["-pthread", "-Iinclude", "c_tests/lock_tester.c", "-o"]).arg(&tester);
    Process::start(cc.arg(Old.program("deps/libyfs.so"))).exits_with(0);

    for (ours, theirs) in MIXES {
        let site = Site::new(theirs);
        std::os::unix::fs::symlink(ours.program("deps/libyfs.so"), site.folder.path().join("libyfs.so.0"))
            .unwrap();
        let mut command = Command::new(&tester);
        command.arg(&site.address).env("LD_LIBRARY_PATH", site.folder.path()).env("RPC_LOSSY", "5");
        assert_contains(&Process::start(&mut command).exits_with(0).stdout(), "passed all tests");
    }
}

#[test]
fn async_releases_reach_an_old_server_and_are_never_overtaken() {
    let site = Site::new(Old);
    let client = yfs::lock::Client::connect(&format!("{}?lease=100s&release=async", site.address)).unwrap();
    client.lock("a").unwrap().release().unwrap();
    for _ in 0..500 {
        let locks = [("a".into(), yfs::lock::Mode::Exclusive)];
        client.acquire(&locks, std::time::Duration::ZERO).unwrap().release().unwrap();
    }
    site.finish(site.lock(Old, "lease=100s", &["a"]));
}

#[test]
fn neither_version_grants_over_the_others_holder_in_a_local_folder() {
    for (first, second) in MIXES {
        let folder = TempDir::new().unwrap();
        let yfs = |version: Version, arguments: &[&str]| {
            let mut command = Command::new(version.program("yfs"));
            command.args(arguments).current_dir(&folder).stdin(Stdio::null());
            Process::start(command.env("YFS_SERVER", "local:d?lease=3s").env_remove("YFS_LOCK_SERVER"))
        };
        let mut holder = yfs(first, &["lock", "a", "sh", "-c", "echo $PPID; exec sleep 200"]);
        let supervisor = Pid::from_raw(holder.first_line().unwrap().parse().unwrap());
        for (name, status) in [("a", 9), ("b", 0)] {
            let rival = yfs(second, &["lock", "-n", "-E9", name, "true"]);
            match second {
                Old => _ = rival.exits_with(status),
                New => assert!(rival.exits_with(76).stderr().contains("release 0.1; upgrade lock_server")),
            }
        }

        // The holder is stopped, so that the other version is the one to start the next server.
        let log = fs::read_to_string(folder.path().join("d/yfs.log")).unwrap();
        let server = log.split_once(" serves ").unwrap().0.rsplit(' ').next().unwrap();
        holder.signal(Signal::SIGSTOP);
        wait_until("the stop", || {
            fs::read_to_string(format!("/proc/{}/stat", holder.pid())).unwrap().contains(") T ")
        });
        kill(supervisor, Signal::SIGSTOP).unwrap();
        kill(Pid::from_raw(server.parse().unwrap()), Signal::SIGKILL).unwrap();
        let mut rival = yfs(second, &["lock", "-w", "0.5", "a", "true"]);
        let status = rival.wait().code();
        kill(supervisor, Signal::SIGCONT).unwrap();
        match second {
            Old => assert!(status == Some(76) && rival.stderr().contains("upgrade"), "{}", rival.stderr()),
            New => assert!(status == Some(68) && rival.stderr().contains("recovering"), "{}", rival.stderr()),
        }
    }
}
