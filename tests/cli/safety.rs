//! No process of a command outlives its lock.
//!
//! The witness is the kernel's own lock on a file, which all of the command's processes share.
//! The next holder's first act is to try it, which works only if every one of them is dead.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::support::{Process, Scene, assert_contains, wait_until};

/// Ignores every polite signal, and has children that leave its session and lose their parents.
const STUBBORN: &str = "
    trap '' HUP INT TERM; exec 9> witness; flock 9
    setsid sleep 200 &
    (setsid sh -c 'sleep 200 &' &)
    echo $PPID > supervisor; sleep 200";

struct Contest {
    holder: Process,
    supervisor: Pid,
    successor: Process,
}

impl Contest {
    fn new(scene: &Scene, address: &str) -> Self {
        let holder = scene.yfs(&["lock", "--server", address, "a", "-c", STUBBORN]);
        let supervisor = Pid::from_raw(scene.wait_for_line("supervisor").trim().parse().unwrap());
        try_witness(scene).exits_with(9);
        let successor = scene.yfs(&["lock", "a", "flock", "-n", "-E9", "witness", "true"]);
        scene.wait_for_waiters("a", 1);
        Self { holder, supervisor, successor }
    }
}

fn try_witness(scene: &Scene) -> Process {
    scene.shell("flock -n -E9 witness true")
}

/// Relays to the server until the flag is set, and from then on drops everything silently.
fn unreliable_relay(scene: &Scene) -> (String, Arc<AtomicBool>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let relay = (listener.local_addr().unwrap().to_string(), Arc::new(AtomicBool::new(false)));
    let (server, cut) = (scene.address.clone(), relay.1.clone());
    thread::spawn(move || {
        for near in listener.incoming().flatten().take(100) {
            let Ok(far) = TcpStream::connect(&server) else { return };
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                let cut = cut.clone();
                thread::spawn(move || {
                    let mut bytes = [0; 4096];
                    while let Ok(count @ 1..) = from.read(&mut bytes) {
                        if !cut.load(Ordering::SeqCst) {
                            let _ = to.write_all(&bytes[..count]);
                        }
                    }
                });
            }
        }
    });
    relay
}

#[test]
fn a_lost_lease_stops_everything_before_the_next_grant() {
    let scene = Scene::new();
    let (address, cut) = unreliable_relay(&scene);
    let contest = Contest::new(&scene, &format!("{address}?lease=6s"));
    cut.store(true, Ordering::SeqCst);
    contest.successor.exits_with(0);
    assert_contains(&contest.holder.exits_with(75).stderr(), "lost a");
}

#[test]
fn a_break_stops_everything_before_the_next_grant() {
    let scene = Scene::new();
    let contest = Contest::new(&scene, &scene.address);
    let report = scene.yfs(&["break", "a"]).exits_with(0).stdout();
    assert_contains(&report, &format!("broke a, held by pid {}", contest.holder.pid()));
    contest.successor.exits_with(0);
    contest.holder.exits_with(75);
}

#[test]
fn killing_the_wrapper_stops_everything_before_the_next_grant() {
    for address in ["0", "unix:socket"] {
        let scene = Scene::with(&[address]);
        let contest = Contest::new(&scene, &scene.address);
        contest.holder.signal(Signal::SIGKILL);
        contest.successor.exits_with(0);
    }
}

#[test]
fn killing_the_whole_job_stops_those_that_left_it_before_the_next_grant() {
    let scene = Scene::with(&["unix:socket"]);
    let contest = Contest::new(&scene, &scene.address);
    killpg(contest.holder.pid(), Signal::SIGKILL).unwrap();
    contest.successor.exits_with(0);
}

#[test]
fn killing_the_supervisor_does_not_free_the_lock_ahead_of_the_wrapper() {
    let scene = Scene::with(&["unix:socket"]);
    let contest = Contest::new(&scene, &format!("{}?lease=6s", scene.address));
    // Holds the wrapper back, so that a server which frees the lock at once is sure to show.
    contest.holder.signal(Signal::SIGSTOP);
    kill(contest.supervisor, Signal::SIGKILL).unwrap();
    scene.yfs(&["lock", "-w", "0.2", "a", "true"]).exits_with(1);
    contest.holder.signal(Signal::SIGCONT);
    contest.successor.exits_with(0);
    assert_contains(&contest.holder.exits_with(75).stderr(), "has died");
}

#[test]
fn killing_both_the_wrapper_and_the_supervisor_still_kills_the_command() {
    let scene = Scene::new();
    let script = "exec 9> witness; flock 9; echo $PPID > supervisor; exec sleep 200";
    let holder = scene.yfs(&["lock", "a", "-c", script]);
    let supervisor = Pid::from_raw(scene.wait_for_line("supervisor").trim().parse().unwrap());
    holder.signal(Signal::SIGSTOP);
    kill(supervisor, Signal::SIGKILL).unwrap();
    holder.signal(Signal::SIGKILL);
    scene.shell("flock witness true").exits_with(0);
}

#[test]
fn a_suspended_job_keeps_its_lock_past_the_lease_and_a_break_still_ends_it() {
    let scene = Scene::new();
    let contest = Contest::new(&scene, &format!("{}?lease=3s", scene.address));
    killpg(contest.holder.pid(), Signal::SIGSTOP).unwrap();
    scene.yfs(&["lock", "-w", "4", "a", "true"]).exits_with(1);
    assert_eq!(scene.lock_status("a").unwrap().holders[0].pid, contest.holder.pid().as_raw() as u32);
    scene.yfs(&["break", "a"]).exits_with(0);
    contest.successor.exits_with(0);
    contest.holder.signal(Signal::SIGCONT);
    contest.holder.exits_with(75);
}

#[test]
fn a_stopped_supervisor_is_resumed() {
    let scene = Scene::new();
    let contest = Contest::new(&scene, &scene.address);
    kill(contest.supervisor, Signal::SIGSTOP).unwrap();
    scene.yfs(&["break", "a"]).exits_with(0);
    contest.successor.exits_with(0);
}

#[test]
fn a_break_stops_a_command_that_never_stops_forking() {
    let scene = Scene::new();
    let script = "trap '' TERM; exec 9> witness; flock 9; echo > ready
                  for _ in $(seq 2000); do (setsid sleep 200 &); done; sleep 200";
    let holder = scene.yfs(&["lock", "--server", &format!("{}?lease=6s", scene.address), "a", "-c", script]);
    scene.wait_for_line("ready");
    scene.yfs(&["break", "a"]).exits_with(0);
    try_witness(&scene).exits_with(0);
    holder.exits_with(75);
}

#[test]
fn a_break_stops_what_a_finished_command_left_in_the_background() {
    let scene = Scene::new();
    scene.yfs(&["lock", "a", "-c", "exec 9> witness; flock 9; setsid sleep 200 &"]).exits_with(0);
    try_witness(&scene).exits_with(9);
    scene.yfs(&["break", "a"]).exits_with(0);
    try_witness(&scene).exits_with(0);
}

#[test]
fn a_command_may_clean_up_after_a_loss_but_cannot_report_success() {
    let scene = Scene::new();
    let script = "trap 'echo tidied; exit 0' TERM; echo > ready; while :; do sleep 1; done";
    let holder =
        scene.yfs(&["lock", "--server", &format!("{}?lease=300s", scene.address), "a", "-c", script]);
    scene.wait_for_line("ready");
    scene.yfs(&["break", "a"]).exits_with(0);
    assert_eq!(holder.exits_with(75).stdout(), "tidied\n");
}

#[test]
fn a_restart_without_state_is_a_loss() {
    let mut scene = Scene::new();
    let holder = scene.hold(&["a"]);
    scene.restart(&[]);
    holder.exits_with(75);
}

#[test]
fn a_restart_with_state_goes_unnoticed_by_holder_and_waiter() {
    let mut scene = Scene::with(&["0", "--state", "state"]);
    let holder = scene.yfs(&["lock", "a", "-c", "echo > ready; until test -e go; do sleep 0.05; done"]);
    scene.wait_for_line("ready");
    let waiter = scene.yfs(&["lock", "a", "test", "-e", "go"]);
    scene.wait_for_waiters("a", 1);
    scene.restart(&["--state", "state"]);
    scene.wait_for_waiters("a", 1);
    std::fs::write(scene.path("go"), "").unwrap();
    holder.exits_with(0);
    waiter.exits_with(0);
}

#[test]
fn the_wrapper_spares_children_that_are_not_the_commands() {
    let scene = Scene::new();
    let job = scene.shell("exec yfs lock a sh -c 'kill -KILL $PPID; exec sleep 200' 2> >(cat > errors)");
    job.exits_with(75);
    assert_contains(&scene.wait_for_line("errors"), "has died");
}

#[test]
fn a_killed_waiter_leaves_the_queue_and_runs_nothing() {
    let scene = Scene::new();
    let holder = scene.hold(&["a"]);
    let waiter =
        scene.yfs(&["lock", "--server", &format!("{}?lease=300s", scene.address), "a", "echo", "ran"]);
    scene.wait_for_waiters("a", 1);
    waiter.signal(Signal::SIGKILL);
    scene.wait_for_waiters("a", 0);
    drop(holder);
    wait_until("the lock to be free", || scene.lock_status("a").is_none());
    assert_eq!(waiter.stdout(), "");
}
