//! `yfs lock`.

use std::fs;
use std::process::Command;

use nix::sys::signal::{Signal, kill};

use crate::job::{Job, SCRIPT, is_running, yfs_lock};
use crate::output::{Broken, Pipe, STDERR};
use crate::support::{Scene, assert_contains, wait_until};
use crate::{assert_blames_descriptors, shim, sweep};

fn ordinary(scene: &Scene) -> Command {
    yfs_lock(scene, &["--verbose"], SCRIPT)
}

#[test]
fn with_any_number_of_threads_it_refuses_or_can_stop_its_command() {
    let scene = Scene::new();
    let operator = scene.client();
    sweep(|threads| match Job::start(shim::allow_threads(&mut ordinary(&scene), threads)) {
        Ok(job) => {
            job.assert_stopped_by_break(&operator);
            assert_contains(&job.wrapper.exits_with(75).stderr(), "lost a");
            true
        }
        Err(refused) => {
            assert_contains(&refused.exits_with(71).stderr(), "cannot start a thread");
            assert_eq!(operator.stat(0).unwrap(), 0, "nothing was granted");
            false
        }
    });
}

#[test]
fn with_any_number_of_descriptors_it_refuses_or_can_stop_its_command() {
    let scene = Scene::new();
    let operator = scene.client();
    sweep(|count| match Job::start(shim::allow_descriptors(&mut ordinary(&scene), count)) {
        Ok(job) => {
            job.assert_stopped_by_break(&operator);
            assert_contains(&job.wrapper.exits_with(75).stderr(), "lost a");
            true
        }
        Err(mut refused) => {
            // 127 is the loader's.
            assert!(matches!(refused.wait().code(), Some(71 | 127)), "{}", refused.stderr());
            assert_blames_descriptors(&refused.stderr());
            assert_eq!(operator.stat(0).unwrap(), 0, "nothing was granted");
            false
        }
    });
}

/// Once the command runs, it takes every thread and descriptor, and fills standard error.
fn starved(scene: &Scene, mut command: Command) -> (Job, Pipe) {
    let mut errors = Pipe::attach(&mut command, STDERR);
    let job = Job::running(shim::no_threads_while(&mut command, &scene.path("starved")));
    fs::write(scene.path("starved"), "").unwrap();
    for process in [job.wrapper.pid(), job.supervisor] {
        shim::take_spare_descriptors(process.as_raw().cast_unsigned());
    }
    errors.fill();
    (job, errors)
}

#[test]
fn a_break_stops_a_command_that_left_nothing_to_spare() {
    let scene = Scene::new();
    let (job, mut errors) = starved(&scene, ordinary(&scene));
    job.assert_stopped_by_break(&scene.client());
    wait_until("the message", || errors.drain().contains("lost a"));
    job.wrapper.exits_with(75);
}

#[test]
fn a_lost_server_stops_a_command_that_left_nothing_to_spare() {
    let scene = Scene::new();
    let mut command = ordinary(&scene);
    command.env("YFS_SERVER", format!("{}?lease=6s", scene.address));
    let (job, mut errors) = starved(&scene, command);
    scene.server.signal(Signal::SIGKILL);
    wait_until("the command's end", || !is_running(job.command) && !is_running(job.child));
    wait_until("the message", || errors.drain().contains("lost a"));
    job.wrapper.exits_with(75);
}

#[test]
fn a_killed_wrapper_frees_the_lock_only_after_a_command_that_left_nothing_to_spare() {
    let scene = Scene::new();
    let (job, _errors) = starved(&scene, ordinary(&scene));
    job.wrapper.signal(Signal::SIGKILL);
    wait_until("the release", || scene.lock_status("a").is_none());
    assert!(!is_running(job.command) && !is_running(job.child));
}

#[test]
fn a_killed_supervisor_ends_a_command_that_left_nothing_to_spare() {
    let scene = Scene::new();
    let (job, mut errors) = starved(&scene, ordinary(&scene));
    kill(job.supervisor, Signal::SIGKILL).unwrap();
    wait_until("the command's end", || !is_running(job.command) && !is_running(job.child));
    wait_until("the message", || errors.drain().contains("has died"));
    job.wrapper.exits_with(75);
}

#[test]
fn a_blocked_message_about_background_processes_does_not_keep_them_from_being_stopped() {
    let scene = Scene::new();
    let (job, mut errors) = starved(&scene, {
        let script = "trap exit USR1; sleep 200 & echo $PPID $$ $!; wait";
        yfs_lock(&scene, &["--verbose"], script)
    });
    kill(job.command, Signal::SIGUSR1).unwrap();
    wait_until("the command's end", || !is_running(job.command));
    job.assert_stopped_by_break(&scene.client());
    wait_until("the message", || errors.drain().contains("background processes keep a"));
}

#[test]
fn a_break_stops_a_command_whose_standard_error_takes_nothing() {
    let scene = Scene::new();
    for broken in Broken::ALL {
        let mut command = ordinary(&scene);
        broken.attach(&mut command, STDERR);
        let job = Job::running(&mut command);
        job.assert_stopped_by_break(&scene.client());
        assert_eq!(job.wrapper.exits_with(75).stderr(), "", "{broken:?}");
    }
}

#[test]
fn processes_that_cannot_be_listed_count_as_running() {
    let scene = Scene::new();
    let job = Job::running(shim::no_listing_while(&mut ordinary(&scene), &scene.path("unreadable")));
    fs::write(scene.path("unreadable"), "").unwrap();
    job.wrapper.signal(Signal::SIGKILL);
    wait_until("the message", || job.wrapper.stderr().contains("cannot be stopped: cannot read /proc"));
    wait_until("the command's end", || !is_running(job.command));
    assert!(is_running(job.child) && scene.lock_status("a").is_some());

    fs::remove_file(scene.path("unreadable")).unwrap();
    wait_until("the release", || scene.lock_status("a").is_none());
    assert!(!is_running(job.child));
}
