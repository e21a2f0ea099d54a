//! Locks that are taken by a word in the session's file, when something happens to that file or its folder.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use yfs::ErrorKind;
use yfs::lock::{Client, Mode, Server};

use super::holders::{stop, stopped_holder};
use super::{Place, wait_for_end};
use crate::support::{assert_contains, wait_until};

fn only_session_file(place: &Place) -> PathBuf {
    let files = fs::read_dir(place.path("d")).unwrap().map(|entry| entry.unwrap().path());
    let files = Vec::from_iter(files.filter(|path| path.to_str().unwrap().contains("yfs.client.")));
    let [file] = &files[..] else { panic!("{files:?}") };
    file.clone()
}

/// Enough takes for a word with tokens to spare.
fn warm_up(client: &Client, name: &str) {
    for _ in 0..8 {
        client.lock(name).unwrap().token();
    }
}

#[test]
fn a_holder_whose_file_is_shortened_keeps_its_lock_until_it_has_heard_and_the_server_lives_on() {
    for length in [0, 20, 1_024] {
        let place = Place::new();
        let (job, supervisor) = stopped_holder(&place, "a");
        let (server, file) = (place.server("d").unwrap(), only_session_file(&place));
        let client = place.client("d");
        let _other = client.lock("b").unwrap();

        // The server meets the missing page first when it ends the loan.
        stop(server);
        File::options().write(true).open(&file).unwrap().set_len(length).unwrap();
        client.start(&[("a".into(), Mode::Exclusive)], Duration::MAX).unwrap();
        kill(server, Signal::SIGCONT).unwrap();
        wait_until("the file to be mended", || fs::metadata(&file).unwrap().len() > length);
        place.shell("yfs lock -n a true").exits_with(1);
        place.shell("yfs lock -n b true").exits_with(1);
        assert!(client.next().unwrap().is_none());

        kill(supervisor, Signal::SIGCONT).unwrap();
        job.signal(Signal::SIGCONT);
        assert_contains(&job.exits_with(75).stderr(), "lost a");
        wait_until("the waiter's turn", || client.next().unwrap().is_some_and(|it| it.result.is_ok()));
        assert_eq!(place.servers_started("d"), [server]);
    }
}

#[test]
fn a_new_server_grants_nothing_over_a_holder_whose_file_was_shortened() {
    for (length, is_mended) in [(0, true), (1_024, true), (20, false), (1_024, false)] {
        let place = Place::new();
        let (mut job, supervisor) = stopped_holder(&place, "a");
        let (server, file) = (place.server("d").unwrap(), only_session_file(&place));
        if !is_mended {
            stop(server);
        }
        File::options().write(true).open(&file).unwrap().set_len(length).unwrap();
        if is_mended {
            let log = || fs::read_to_string(place.path("d/yfs.log")).unwrap();
            wait_until("the server to notice", || log().contains("shortened"));
        }
        kill(server, Signal::SIGKILL).unwrap();
        wait_for_end(server);
        let mut rival = place.shell("yfs lock -n a true");
        rival.wait();

        kill(supervisor, Signal::SIGCONT).unwrap();
        job.signal(Signal::SIGTERM);
        job.signal(Signal::SIGCONT);
        job.wait();
        assert_contains(&rival.exits_with(71).stderr(), "it was shortened");
        place.shell("yfs lock -n a true").exits_with(0);
    }
}

#[test]
fn a_holder_whose_file_is_removed_keeps_its_lock_as_long_as_the_server_lives() {
    let place = Place::new();
    let holder = place.client("d");
    warm_up(&holder, "a");
    let guard = holder.lock("a").unwrap();
    fs::remove_file(only_session_file(&place)).unwrap();
    place.shell("yfs lock -n a true").exits_with(1);
    guard.release().unwrap();
    place.shell("yfs lock -n a true").exits_with(0);
}

#[test]
fn in_a_folder_that_has_moved_a_taken_word_stays_held_and_an_idle_one_is_taken_no_more() {
    let place = Place::new();
    let holder = place.client("d");
    warm_up(&holder, "idle");
    warm_up(&holder, "held");
    let (guard, server) = (holder.lock("held").unwrap(), place.server("d").unwrap());
    // Stopped, it ends no loan, so only the client's own look at its path keeps the two folders apart.
    stop(server);
    place.shell("mv d e").exits_with(0);
    let newcomer = place.client("d");
    let _theirs = newcomer.lock("idle").unwrap();
    let refusal = holder.acquire(&[("idle".into(), Mode::Exclusive)], Duration::ZERO).map(drop);
    kill(server, Signal::SIGCONT).unwrap();
    assert!(refusal.is_err());

    wait_for_end(server);
    place.shell("yfs lock --server local:e -n held true").exits_with(1);
    place.shell("yfs lock --server local:e -w 60 idle true").exits_with(0);
    guard.release().unwrap();
    let refusal = holder.acquire(&[("idle".into(), Mode::Exclusive)], Duration::from_secs(1)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Retry);
}

#[test]
#[expect(unsafe_code)]
fn a_forked_child_can_neither_take_nor_put_back_a_word_of_its_parent() {
    let place = Place::new();
    let server = Server::listen(&format!("unix:{}", place.path("socket").display())).unwrap();
    for address in [server.address(), format!("local:{}", place.path("d").display())] {
        let (parent, other) = (Client::connect(&address).unwrap(), Client::connect(&address).unwrap());
        warm_up(&parent, "idle");
        warm_up(&parent, "held");
        let guard = parent.lock("held").unwrap();
        let before = other.stat(0).unwrap();
        // SAFETY: the child makes two calls that are meant for a child, and leaves without unwinding.
        let ForkResult::Parent { child } = (unsafe { fork() }).unwrap() else {
            let is_refused = parent.lock("idle").is_err() && guard.release().is_err();
            // SAFETY: no pointers are passed.
            unsafe { libc::_exit(if is_refused { 7 } else { 1 }) }
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 7)));
        assert_eq!(other.stat(0), Ok(before));
        let try_lock =
            |name: &str| other.acquire(&[(name.into(), Mode::Exclusive)], Duration::ZERO).map(drop);
        assert_eq!(try_lock("held").unwrap_err().kind(), ErrorKind::Retry);
        try_lock("idle").unwrap();
        guard.release().unwrap();
        try_lock("held").unwrap();
    }
}
