//! Signals sent to `yfs lock`.

use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

use crate::support::{Process, Scene, wait_until};

/// A test runner started in the background ignores some signals, and would hand that down.
fn lock(scene: &Scene, arguments: &[&str]) -> Process {
    Process::start(scene.command("env").args(["--default-signal", "yfs", "lock"]).args(arguments))
}

#[test]
fn each_signal_reaches_the_command_once_and_the_lock_stays_held() {
    let scene = Scene::new();
    let signals = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
    let traps = signals.map(|signal| format!("trap 'echo {signal}' {};", signal as i32)).concat();
    let job = lock(&scene, &["a", "-c", &format!("{traps} echo ready; while :; do sleep 0.02; done")]);
    let mut expected = String::from("ready\n");
    for signal in signals {
        wait_until("the trap", || job.stdout() == expected);
        job.signal(signal);
        expected += &format!("{signal}\n");
    }
    wait_until("the trap", || job.stdout() == expected);
    scene.yfs(&["lock", "-n", "a", "true"]).exits_with(1);
}

#[test]
fn terminating_the_job_ends_the_commands_children_and_frees_the_lock() {
    let scene = Scene::new();
    let mut job = lock(&scene, &["a", "-c", "exec 9> witness; flock 9; sleep 200 & echo > ready; wait"]);
    scene.wait_for_line("ready");
    job.signal(SIGTERM);
    assert_eq!(job.wait().signal(), Some(SIGTERM as i32));
    scene.yfs(&["lock", "-n", "a", "flock", "-n", "witness", "true"]).exits_with(0);
}

#[test]
fn a_signal_ends_a_wait_and_runs_nothing() {
    let scene = Scene::new();
    let _holder = scene.hold(&["a"]);
    let mut waiter = lock(&scene, &["a", "echo", "ran"]);
    scene.wait_for_waiters("a", 1);
    waiter.signal(SIGINT);
    assert_eq!(waiter.wait().signal(), Some(SIGINT as i32));
    assert_eq!(scene.lock_status("a").unwrap().waiter_count, 0);
    assert_eq!(waiter.stdout() + &waiter.stderr(), "");
}

#[test]
fn a_signal_ends_a_wait_for_a_silent_server() {
    let scene = Scene::new();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("{}?timeout=1000s", silent.local_addr().unwrap());
    let mut job = lock(&scene, &["--server", &address, "a", "true"]);
    let _connection = silent.accept().unwrap();
    job.signal(SIGTERM);
    assert_eq!(job.wait().signal(), Some(SIGTERM as i32));
}
