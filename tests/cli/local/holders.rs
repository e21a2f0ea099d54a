//! Who keeps a lock: the stopped, the broken, the forked and the dead.

use std::fs;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use yfs::ErrorKind;
use yfs::lock::{Mode, PartyKind, Query};

use super::{CONTAINER, Place, wait_for_end};
use crate::support::{Process, assert_contains, wait_for, wait_until};

pub fn stop(process: Pid) {
    kill(process, Signal::SIGSTOP).unwrap();
    let is_stopped =
        |thread: fs::DirEntry| fs::read_to_string(thread.path().join("stat")).unwrap().contains(") T ");
    wait_until("the stop", || {
        fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().all(is_stopped)
    });
}

/// A job that has been stopped, supervisor and all, while it held the lock.
pub fn stopped_holder(place: &Place, arguments: &str) -> (Process, Pid) {
    let mut job = place.shell(&format!("exec yfs lock {arguments} sh -c 'echo $PPID; exec sleep 200'"));
    let supervisor = Pid::from_raw(job.first_line().unwrap().parse().unwrap());
    stop(job.pid());
    stop(supervisor);
    (job, supervisor)
}

#[test]
fn a_stopped_holder_has_no_lease_and_a_new_server_knows_all_that_it_holds() {
    let place = Place::new();
    let client = place.client("d");
    let (job, supervisor) = stopped_holder(&place, "--slots 3 --take 2 --value here --label slow --also b a");
    let before = client.status(&Query::default()).unwrap();
    let server = place.server("d").unwrap();
    kill(server, Signal::SIGKILL).unwrap();
    wait_for_end(server);

    assert_eq!(place.shell("yfs lock -n --slots 3 a -c 'echo $YFS_LOCK_SLOT'").exits_with(0).stdout(), "2\n");
    assert_eq!(place.shell("yfs leader b").exits_with(0).stdout(), "here\n");
    let after = client.status(&Query::default()).unwrap();
    assert_eq!((before.len(), after.len()), (2, 2));
    for (before, after) in before.iter().zip(&after).map(|(a, b)| (&a.holders[0], &b.holders[0])) {
        assert_eq!((after.kind, after.token, after.pid), (PartyKind::Unleased, before.token, before.pid));
        assert_eq!(after.label, b"slow");
    }
    kill(supervisor, Signal::SIGCONT).unwrap();
    job.signal(Signal::SIGCONT);
    job.signal(Signal::SIGTERM);
    place.shell("yfs lock b true").exits_with(0);
}

#[test]
fn a_holder_that_was_stopped_finds_its_loss_with_no_server_to_tell_it() {
    for (options, command) in
        [("", "yfs break a"), ("", "yfs break --force a"), ("?lease=200ms", "yfs lock a true")]
    {
        let place = Place::new();
        let client = place.client("d");
        let (job, supervisor) = stopped_holder(&place, &format!("--server local:d{options} a"));
        place.shell(command).exits_with(0);
        let _guard = client.acquire(&[("a".into(), Mode::Exclusive)], Duration::ZERO).unwrap();
        let server = place.server("d").unwrap();
        kill(server, Signal::SIGKILL).unwrap();
        kill(supervisor, Signal::SIGCONT).unwrap();
        job.signal(Signal::SIGCONT);
        assert_contains(&job.exits_with(75).stderr(), "lost a");
    }
}

#[test]
fn a_stopped_waiter_lets_others_pass_starts_no_minimum_hold_and_runs_once_resumed() {
    for (flags, kills_server) in [("--at-least 1h", false), ("", false), ("", true)] {
        let place = Place::new();
        let client = place.client("d");
        let guard = client.lock("a").unwrap();
        let waiter = place.shell(&format!("exec yfs lock {flags} a echo ran"));
        wait_until("the queue", || client.status(&Query::named("a")).unwrap()[0].waiter_count == 1);
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", waiter.pid())).unwrap();
        let processes = [waiter.pid(), Pid::from_raw(children.trim().parse().unwrap())];
        processes.into_iter().for_each(stop);
        guard.release().unwrap();
        if kills_server {
            kill(place.server("d").unwrap(), Signal::SIGKILL).unwrap();
        }
        let guard = client.lock("a").unwrap();
        for process in processes {
            kill(process, Signal::SIGCONT).unwrap();
        }
        wait_until("the queue", || client.status(&Query::named("a")).unwrap()[0].waiter_count == 1);
        assert_eq!(waiter.stdout(), "");
        guard.release().unwrap();
        assert_eq!(waiter.exits_with(0).stdout(), "ran\n");
    }
}

#[test]
fn while_the_server_is_stopped_holders_keep_their_locks_and_other_calls_fail() {
    let place = Place::new();
    let client = place.client("d");
    let (guard, other) = (client.lock("a").unwrap(), place.client("d?timeout=300ms"));
    let server = place.server("d").unwrap();
    stop(server);
    let refusal = other.lock("b").map(drop);
    let mut newcomer = place.shell("yfs lock --server local:d?timeout=300ms b true");
    newcomer.wait();
    kill(server, Signal::SIGCONT).unwrap();
    assert_contains(&newcomer.exits_with(68).stderr(), "it may be stopped");
    assert!(matches!(refusal.unwrap_err().kind(), ErrorKind::Timeout | ErrorKind::Unreachable));
    guard.release().unwrap();
}

#[test]
fn the_command_inherits_the_sessions_file_unless_told_not_to() {
    let place = Place::new();
    for (flag, count) in [("", 1), ("-o", 0)] {
        let files = place.shell(&format!("yfs lock {flag} a ls -l /proc/self/fd")).exits_with(0).stdout();
        assert_eq!(files.matches("/d/yfs.").count(), count, "{files}");
        assert!(files.lines().all(|line| line.starts_with("lr-x") || !line.contains("/d/yfs.")), "{files}");
    }
    let names = || Vec::from_iter(fs::read_dir(place.path("d")).unwrap().map(|it| it.unwrap().file_name()));
    assert!(!format!("{:?}", names()).contains("client"), "{:?}", names());
}

#[test]
fn a_minimum_hold_runs_out_though_each_server_ends_with_its_job() {
    let (place, mut runs) = (Place::new(), 0);
    let job = |hold| format!("{CONTAINER} yfs lock -n -E 0 --at-least {hold} every-{hold} echo ran");
    // No server lives for the length of the hold, so only the date can end it.
    wait_for("the third run", || {
        runs += place.shell(&job("500ms")).exits_with(0).stdout().lines().count();
        assert_eq!(place.server("d"), None);
        (runs == 3).then_some(())
    });
    assert_eq!(place.shell(&[job("1h"), job("1h")].join(";")).exits_with(0).stdout(), "ran\n");
}

/// `released/` is what release 0.1 left when it was killed with these holders: one with `lease=2s`, one
/// of `pinned` with `lease=off`, and `weekly` under `--at-least 7d`.
#[test]
fn a_folder_of_the_last_release_opens_whole_and_that_release_then_refuses_it() {
    let place = Place::new();
    let released = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/local/released");
    place.shell(&format!("mkdir -m 700 d; cp '{released}'/yfs.* d")).exits_with(0);
    let client = place.client("d");
    let token = client.lock("held").unwrap().token();
    assert!(token > 1_798_860_944_621_172);
    let log = fs::read_to_string(place.path("d/yfs.log")).unwrap();
    assert!(log.contains("label leased") && log.contains("is recovering"), "{log}");

    let holders = client.status(&Query::default()).unwrap();
    let holders = Vec::from_iter(holders.iter().map(|lock| (lock.name.to_string(), lock.holders[0].kind)));
    assert_eq!(
        holders,
        [("pinned".into(), PartyKind::BeforeRestart), ("weekly".into(), PartyKind::MinimumHold)]
    );
    for copy in ["d/yfs.state.0", "d/yfs.state.1"] {
        let version = u32::from_be_bytes(fs::read(place.path(copy)).unwrap()[8..12].try_into().unwrap());
        assert!(version > 2, "that release reads versions 1 and 2");
    }
    assert!(!place.path("d/yfs.sessions.0").exists());
}
