//! The lab's lock protocol, on our server and from our client.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use yfs::lock::{Client, Query};
use yfs::{ErrorKind, rpc};

use crate::support::*;

#[test]
fn classic_and_new_clients_share_the_same_locks() {
    let server = server();
    let (classic, stranger, new) = (
        Classic::connect(&server.address()),
        Classic::connect(&server.address()),
        client(&server.address(), ""),
    );
    classic.acquire(42);
    assert_eq!(stranger.release(42), ErrorKind::NotHeld.code());
    let as_the_holder = stranger.0.call::<i32>(0x7002, &(classic.0.id(), 42u64), PATIENCE).unwrap();
    assert_eq!(as_the_holder.status, ErrorKind::NotHeld.code());
    assert_eq!(kind(try_lock(&new, "42")), ErrorKind::Retry);
    assert_eq!(classic.release(42), 0);
    let _guard = try_lock(&new, "42").unwrap();
    assert_eq!(classic.release(42), ErrorKind::NotHeld.code());
    for stat in [0x7003, 0x7004, 0x7005] {
        assert_eq!(classic.call(stat, 1, PATIENCE), Ok((0, 2)));
    }
}

#[test]
fn a_second_acquire_by_the_holder_waits() {
    let server = server();
    let (classic, observer) = (Classic::connect(&server.address()), client(&server.address(), ""));
    classic.acquire(1);
    thread::scope(|scope| {
        for _ in 0..50 {
            scope.spawn(|| {
                classic.acquire(1);
                assert_eq!(classic.release(1), 0);
            });
        }
        await_waiters(&observer, "1", 50);
        assert_eq!(classic.release(1), 0);
    });
    assert_eq!(status(&observer, "1"), None);
}

#[test]
fn a_waiter_that_timed_out_is_not_granted_the_lock_later() {
    let server = server();
    let (classic, holder) = (Classic::connect(&server.address()), client(&server.address(), ""));
    let guard = holder.lock(1).unwrap();
    assert_eq!(kind(classic.call(0x7001, 1, Duration::from_millis(20))), ErrorKind::Timeout);
    classic.call(0x7003, 1, PATIENCE).unwrap();
    guard.release().unwrap();
    assert_eq!(status(&holder, "1"), None);
}

#[test]
fn a_disconnected_waiter_is_passed_over_and_keeps_its_place() {
    let server = server();
    let (absent, holder) = (Classic::connect(&server.address()), client(&server.address(), ""));
    let guard = holder.lock(1).unwrap();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| absent.acquire(1));
        await_waiters(&holder, "1", 1);
        absent.0.set_reachable(false).unwrap();
        await_waiters(&holder, "1", 0);
        guard.release().unwrap();
        let guard = try_lock(&holder, "1").unwrap();

        holder.start(&exclusive("1"), FOR_EVER).unwrap();
        await_waiters(&holder, "1", 1);
        absent.0.set_reachable(true).unwrap();
        await_waiters(&holder, "1", 2);
        guard.release().unwrap();
        waiting.join().unwrap();
    });
    assert_eq!(absent.release(1), 0);
    finished(&holder).result.unwrap();
}

#[test]
fn against_a_students_server_our_client_makes_the_three_calls_and_refuses_the_rest() {
    let server = rpc::Server::listen("127.0.0.1:0").unwrap();
    let calls = Arc::new(Mutex::new(Vec::new()));
    for procedure in [0x7001, 0x7002, 0x7004] {
        let calls = calls.clone();
        let handler = move |call: rpc::Call| {
            calls.lock().unwrap().push((procedure, call.decode::<(u32, u64)>().unwrap().1));
            call.reply(0, &9);
        };
        server.register(procedure, handler).unwrap();
    }
    let ours = client(&server.address(), "stat_procedure=0x7004");
    ours.lock(5).unwrap().release().unwrap();
    assert_eq!(ours.stat(6), Ok(9));
    ours.lock(7).unwrap().keep();
    for refused in [
        kind(ours.lock("named")),
        kind(ours.lock("07")),
        kind(try_lock(&ours, "8")),
        kind(ours.acquire(&shared("8"), FOR_EVER)),
        kind(ours.start(&exclusive("8"), FOR_EVER)),
        kind(ours.token(&7.into())),
        kind(ours.status(&Query::default())),
        kind(ours.break_lock(&7.into())),
        kind(Client::connect(&format!("{}?cache=on", server.address())).map(drop)),
    ] {
        assert_eq!(refused, ErrorKind::Unsupported);
    }
    drop(ours);
    assert_eq!(*calls.lock().unwrap(), [(0x7001, 5), (0x7002, 5), (0x7004, 6), (0x7001, 7), (0x7002, 7)]);
}
