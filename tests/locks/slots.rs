//! Locks that admit several holders, each in a slot of its own.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use yfs::ErrorKind;
use yfs::lock::{MAX_SLOTS, Mode, Request};

use crate::proxy::Proxy;
use crate::support::*;

fn gpus(take: u32) -> Request {
    Request::new().slots("gpu", 4, take).timeout(PATIENCE)
}

#[test]
fn each_holder_has_its_own_slots_and_a_higher_token() {
    let server = server();
    let client = client(&server.address(), "cache=on");
    let [first, second, third] = [1, 2, 1].map(|take| client.request(&gpus(take)).unwrap());
    assert_eq!([&first, &second, &third].map(|guard| guard.slots().unwrap()), [vec![0], vec![1, 2], vec![3]]);
    assert_eq!(kind(client.request(&gpus(1).timeout(Duration::ZERO))), ErrorKind::Retry);
    assert_eq!(server.metrics().unwrap().held_slots, 4);

    drop(first);
    let newest = third.token();
    drop(third);
    let fourth = client.request(&gpus(2)).unwrap();
    assert!(fourth.slots().unwrap() == [0, 3] && fourth.token() > newest);
}

#[test]
fn a_slot_returns_with_the_lease_and_a_second_release_makes_none() {
    let server = server();
    let proxy = Proxy::to(&server.address());
    let (doomed, other) = (client(&proxy.address, SHORT_LEASE), client(&server.address(), ""));
    let _rest = other.request(&gpus(2)).unwrap();
    let released = doomed.request(&gpus(1)).unwrap().keep();
    doomed.release(&["gpu".into()], Some(released)).unwrap();
    assert_eq!(kind(doomed.release(&["gpu".into()], Some(released))), ErrorKind::NotHeld);

    let stranded = doomed.request(&gpus(2)).unwrap();
    assert_eq!(kind(other.request(&gpus(1).timeout(Duration::ZERO))), ErrorKind::Retry);
    proxy.go_silent();
    let heir = other.request(&gpus(2)).unwrap();
    assert_eq!((heir.slots().unwrap(), kind(stranded.check())), (vec![2, 3], ErrorKind::Lost));
}

#[test]
fn another_number_of_slots_is_refused_until_the_name_is_idle() {
    let server = server();
    let client = client(&server.address(), "");
    let three = Request::new().slots("gpu", 3, 1);
    let held = client.request(&gpus(1)).unwrap();
    let error = client.request(&three).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict);
    assert_eq!(error.to_string(), "lock gpu is in use with 4 slots, and this request says 3");
    drop(held);

    // A waiter's word counts too.
    let whole = client.lock("gpu").unwrap();
    client.start_request(&three).unwrap();
    await_waiters(&client, "gpu", 1);
    assert_eq!(kind(client.request(&gpus(1))), ErrorKind::Conflict);
    drop(whole);
    finished(&client).result.unwrap();
}

#[test]
fn nobody_passes_a_wide_request_and_its_cancel_lets_them_in() {
    let server = server();
    let (wide, narrow) = (client(&server.address(), ""), client(&server.address(), ""));
    let _held = narrow.request(&gpus(1)).unwrap();
    let request = wide.start_request(&gpus(4)).unwrap();
    await_waiters(&narrow, "gpu", 1);
    for _ in 0..2 {
        narrow.start_request(&gpus(1)).unwrap();
    }
    await_waiters(&narrow, "gpu", 3);
    assert_eq!(status(&narrow, "gpu").unwrap().holder_count, 1);

    wide.cancel_request(request).unwrap();
    let slots = [(); 2].map(|()| narrow.slots(&"gpu".into(), finished(&narrow).result.unwrap()).unwrap());
    assert_eq!(slots, [[1], [2]]);
}

#[test]
fn a_grant_that_crosses_a_cancel_and_a_reconnect_leaves_nothing_held() {
    let server = server();
    let proxy = Proxy::to(&server.address());
    let (cut_off, other) = (client(&proxy.address, "lease=100s"), client(&server.address(), ""));
    let all = other.request(&gpus(4)).unwrap();
    let request = cut_off.start_request(&gpus(2).at_least(Duration::from_secs(3600))).unwrap();
    await_waiters(&other, "gpu", 1);

    proxy.faults.drop_replies.store(true, SeqCst);
    drop(all);
    await_waiters(&other, "gpu", 0);
    cut_off.cancel_request(request).unwrap();
    assert_eq!(kind(finished(&cut_off).result), ErrorKind::Timeout);
    proxy.heal();
    eventually("the slots come back", || status(&other, "gpu").is_none());
}

#[test]
fn slots_join_a_call_for_several_locks_and_exclude_plain_holders() {
    let server = server();
    let client = client(&server.address(), "");
    let data = client.lock("data").unwrap();
    let request = Request::new().lock("data", Mode::Shared).slots("7", 2, 1).slots("disk", 3, 2);
    client.start_request(&request).unwrap();
    await_waiters(&client, "disk", 1);
    assert_eq!(status(&client, "disk").unwrap().holder_count, 0);
    drop(data);
    let token = finished(&client).result.unwrap();
    let slots = Vec::from_iter(request.names().map(|name| client.slots(name, token).unwrap()));
    assert_eq!(slots, [vec![], vec![0], vec![0, 1]]);

    assert_eq!(kind(client.acquire(&shared("7"), Duration::ZERO)), ErrorKind::Retry);
    let classic = Classic::connect(&server.address());
    assert_eq!(kind(classic.call(0x7001, 7, Duration::from_millis(200))), ErrorKind::Timeout);
}

#[test]
fn a_restart_keeps_each_holder_in_its_slots() {
    let mut daemon = Daemon::with_state();
    let (holder, later) = (client(&daemon.address, "lease=100s"), client(&daemon.address, "lease=100s"));
    let [first, second] = [1, 2].map(|take| holder.request(&gpus(take)).unwrap());
    drop(first);
    daemon.restart();
    assert_eq!(later.request(&gpus(2)).unwrap().slots().unwrap(), [0, 3]);
    assert_eq!(second.slots().unwrap(), [1, 2]);
}

#[test]
fn what_a_holder_without_a_lease_may_have_had_stays_locked() {
    let mut daemon = Daemon::with_state();
    let (leased, unleased) = (client(&daemon.address, "lease=100s"), client(&daemon.address, "lease=off"));
    let _held = [&leased, &unleased].map(|client| client.request(&gpus(1)).unwrap());
    daemon.restart();
    drop(leased.lock("shows that recovery is over").unwrap());
    let holders = status(&leased, "gpu").unwrap().holders;
    assert_eq!(Vec::from_iter(holders.into_iter().map(|holder| holder.slots)), [vec![1, 2, 3], vec![0]]);
}

#[test]
fn impossible_numbers_are_refused() {
    let server = server();
    let client = client(&server.address(), "");
    let refusal = |count, take| kind(client.request(&Request::new().slots("a", count, take)));
    assert_eq!([refusal(0, 0), refusal(4, 0), refusal(4, 5)], [ErrorKind::Invalid; 3]);
    assert_eq!(refusal(MAX_SLOTS + 1, 1), ErrorKind::Limit);
    let all = Request::new().slots("a", MAX_SLOTS, MAX_SLOTS);
    assert_eq!(client.request(&all).unwrap().slots().unwrap(), Vec::from_iter(0..MAX_SLOTS));
    assert_eq!(kind(client.request(&all.slots("b", 1, 1))), ErrorKind::Limit);
}
