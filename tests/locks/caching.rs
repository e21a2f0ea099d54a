//! `cache=on`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{bounded, unbounded};
use yfs::ErrorKind;
use yfs::lock::{Mode, Name};

use crate::actor::Actor;
use crate::support::*;

#[test]
fn taking_a_lock_again_sends_nothing_even_among_threads() {
    let server = server();
    let client = client(&server.address(), "cache=on");
    thread::scope(|scope| {
        for locks in [exclusive("a"), exclusive("a"), exclusive("a"), shared("a")] {
            client.lock("a").unwrap().release().unwrap();
            let client = &client;
            scope.spawn(move || {
                for _ in 0..2000 {
                    client.acquire(&locks, FOR_EVER).unwrap().release().unwrap();
                }
            });
        }
    });
    assert_eq!(client.stat(0), Ok(1));
    assert_eq!(kind(client.token(&"a".into())), ErrorKind::NotHeld);
}

#[test]
fn a_try_gets_a_lock_that_is_only_cached() {
    let server = server();
    let (cacher, other) = (client(&server.address(), "cache=on"), client(&server.address(), ""));
    for _ in 0..20 {
        cacher.lock("a").unwrap().release().unwrap();
        try_lock(&other, "a").unwrap().release().unwrap();

        let in_use = cacher.lock("a").unwrap();
        assert_eq!(kind(try_lock(&cacher, "a")), ErrorKind::Retry);
        assert_eq!(kind(try_lock(&other, "a")), ErrorKind::Retry);
        in_use.release().unwrap();
        try_lock(&other, "a").unwrap().release().unwrap();
    }
}

#[test]
fn the_flush_ends_before_the_lock_goes_back() {
    let server = server();
    let (cacher, other) = (client(&server.address(), "cache=on"), client(&server.address(), ""));
    let ((entered, flushing), (finish, may_finish)) = (unbounded(), bounded::<()>(0));
    cacher.on_return(move |name, _| _ = (entered.send(name.clone()), may_finish.recv())).unwrap();
    cacher.lock("file").unwrap().release().unwrap();
    assert!(flushing.is_empty());

    other.start(&exclusive("file"), FOR_EVER).unwrap();
    assert_eq!(flushing.recv_timeout(PATIENCE), Ok("file".into()));
    assert_eq!(status(&other, "file").unwrap().waiter_count, 1);
    drop(finish);
    finished(&other).result.unwrap();
}

#[test]
fn closing_flushes_what_is_cached_or_in_use() {
    let server = server();
    let cacher = client(&server.address(), "cache=on");
    let (sender, flushed) = unbounded();
    cacher.on_return(move |name, _| sender.send(name.to_string()).unwrap()).unwrap();
    cacher.lock("idle").unwrap().release().unwrap();
    cacher.lock("in use").unwrap().keep();
    drop(cacher);
    let mut flushed: Vec<_> = flushed.try_iter().collect();
    flushed.sort();
    assert_eq!(flushed, ["idle", "in use"]);
    assert_eq!(server.metrics().unwrap().held_locks, 0);
}

#[test]
fn local_threads_do_not_starve_another_client() {
    let server = server();
    let (cacher, other) = (client(&server.address(), "cache=on"), client(&server.address(), ""));
    let done = Arc::new(AtomicBool::new(false));
    thread::scope(|scope| {
        for locks in [exclusive("a"), exclusive("a"), shared("a"), shared("a")] {
            let (cacher, done) = (&cacher, &done);
            scope.spawn(move || {
                while !done.load(SeqCst) {
                    cacher.acquire(&locks, FOR_EVER).unwrap().release().unwrap();
                }
            });
        }
        let turns = (0..20).try_for_each(|_| other.acquire(&exclusive("a"), PATIENCE)?.release());
        done.store(true, SeqCst);
        turns.unwrap();
    });
}

#[test]
fn a_cached_reader_can_become_a_writer() {
    let server = server();
    let client = client(&server.address(), "cache=on");
    let reader = client.acquire(&shared("a"), Duration::ZERO).unwrap().token();
    assert!(lock_soon(&client, "a").token() > reader);
}

#[test]
fn the_cache_is_bounded() {
    let server = server();
    let client = client(&server.address(), "cache=on");
    for first in (0..17_000).step_by(100) {
        let locks: Vec<_> = (first..first + 100).map(|id| (Name::from(id), Mode::Exclusive)).collect();
        client.acquire(&locks, PATIENCE).unwrap().release().unwrap();
    }
    eventually("the oldest go back", || server.metrics().unwrap().held_locks == 16_384);
    assert_eq!(status(&client, "0"), None);
}

#[test]
fn idle_cached_locks_go_back_at_a_normal_exit() {
    let server = server();
    let mut program = Actor::start(&format!("{}?cache=on&lease=1h", server.address()));
    program.lock("idle");
    program.lock("in use");
    assert_eq!(program.ask("release idle"), "0");
    let observer = client(&server.address(), "");
    assert!(status(&observer, "idle").unwrap().holders[0].cached);
    program.order("exit");
    assert!(program.process.0.wait().unwrap().success());
    assert_eq!(status(&observer, "idle"), None);
    assert!(status(&observer, "in use").is_some());
}

#[test]
fn a_flush_can_check_its_token_and_hears_of_a_break() {
    let server = server();
    let (cacher, other) =
        (Arc::new(client(&server.address(), "cache=on&lease=1h")), client(&server.address(), ""));
    let (losses, (report, checks), weak) = (losses(&cacher), unbounded(), Arc::downgrade(&cacher));
    let flush = move |name: &Name, token| {
        let check = || report.send(weak.upgrade().unwrap().check(name, token).map_err(|error| error.kind()));
        check().unwrap();
        losses.recv_timeout(PATIENCE).unwrap();
        check().unwrap();
    };
    cacher.on_return(flush).unwrap();
    cacher.lock("a").unwrap().release().unwrap();
    other.start(&exclusive("a"), FOR_EVER).unwrap();
    assert_eq!(checks.recv_timeout(PATIENCE), Ok(Ok(())));
    other.break_lock(&"a".into()).unwrap();
    assert_eq!(checks.try_recv(), Ok(Err(ErrorKind::Lost)));
}

#[test]
fn closing_waits_for_a_flush_inside_another_threads_release() {
    let server = server();
    let (cacher, other) = (client(&server.address(), "cache=on"), client(&server.address(), ""));
    let ((entered, flushing), (finish, may_finish)) = (unbounded(), bounded::<()>(0));
    cacher.on_return(move |_, _| _ = (entered.send(()), may_finish.recv())).unwrap();
    let guard = cacher.lock("a").unwrap();
    assert_eq!(kind(try_lock(&other, "a")), ErrorKind::Retry);
    thread::scope(|scope| {
        let _finish = finish;
        scope.spawn(|| guard.release());
        flushing.recv_timeout(PATIENCE).unwrap();
        scope.spawn(|| cacher.close());
        assert_eq!(kind(other.acquire(&exclusive("a"), Duration::from_millis(300))), ErrorKind::Retry);
    });
    lock_soon(&other, "a").release().unwrap();
}

#[test]
fn closing_ends_a_flush_that_waits_for_the_clients_own_lock() {
    let server = server();
    let cacher = Arc::new(client(&server.address(), "cache=on"));
    let ((report, outcomes), weak) = (unbounded(), Arc::downgrade(&cacher));
    let flush = move |name: &Name, _| {
        if *name == "idle".into() {
            report.send(kind(weak.upgrade().unwrap().lock("in use"))).unwrap();
        }
    };
    cacher.on_return(flush).unwrap();
    cacher.lock("idle").unwrap().release().unwrap();
    cacher.lock("in use").unwrap().keep();
    cacher.close();
    assert_eq!(outcomes.try_recv(), Ok(ErrorKind::Retry));
}

#[test]
fn closing_does_not_flush_a_lock_that_was_broken_during_an_earlier_flush() {
    let server = server();
    let (cacher, operator) = (client(&server.address(), "cache=on"), client(&server.address(), ""));
    let (report, flushed) = unbounded();
    let flush = move |name: &Name, _| {
        report.send(name.clone()).unwrap();
        let _ = operator.break_lock(&if *name == "a".into() { "b" } else { "a" }.into());
    };
    cacher.on_return(flush).unwrap();
    for name in ["a", "b"] {
        cacher.lock(name).unwrap().keep();
    }
    cacher.close();
    assert_eq!(flushed.try_iter().count(), 1);
}
