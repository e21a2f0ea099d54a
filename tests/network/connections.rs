//! Connections that go silent, or that a proxy accepts and closes.

use std::thread;
use std::time::Duration;

use yfs::{ErrorKind, lock, rpc};

use crate::counter::{COUNT, Counter, HOLD, connect, count};
use crate::relay::Relay;
use crate::support::*;

const SHORT: Duration = Duration::from_millis(200);

#[test]
fn a_call_whose_request_or_reply_is_swallowed_runs_once_on_a_new_connection() {
    let counter = Counter::at("0");
    let relay = Relay::to(&counter.server.address());
    let caller = connect(&relay.address);
    for (runs, requests) in [(1, true), (2, false)] {
        relay.swallow(requests);
        assert_eq!((count(&caller), counter.runs()), (Ok(runs), runs));
    }
}

#[test]
fn calls_too_short_to_see_a_silence_out_add_up_to_a_redial() {
    // Without retransmission the client speaks the lab's protocol, which has no ping.
    for options in ["", "retransmit=off"] {
        let counter = Counter::at("0");
        let relay = Relay::to(&counter.server.address());
        let caller = connect(&format!("{}?{options}", relay.address));
        relay.swallow(true);
        let mut calls = 0;
        eventually("a call gets through", || {
            calls += 1;
            caller.call::<u32>(COUNT, &(), SHORT).is_ok()
        });
        assert!((1..calls).contains(&counter.runs()));
    }
}

#[test]
fn a_call_that_blocks_keeps_its_connection() {
    for options in ["", "retransmit=off"] {
        let counter = Counter::at("0");
        let relay = Relay::to(&counter.server.address());
        let caller = connect(&format!("{}?{options}", relay.address));
        let connections = relay.accepted().len();
        thread::scope(|scope| {
            let blocked = scope.spawn(|| caller.call::<u32>(HOLD, &(), PATIENCE));
            let held = counter.next_held();
            // Twice as long as a silence may last.
            assert_eq!(kind(caller.call::<u32>(HOLD, &(), Duration::from_secs(3))), ErrorKind::Timeout);
            held.reply(0, &7u32);
            assert_eq!(blocked.join().unwrap().unwrap().value, 7);
        });
        assert_eq!((relay.accepted().len(), counter.runs()), (connections, 2));
    }
}

/// Closes the relay while `dial` runs, which must go on dialling for 3 s.
fn assert_backs_off(relay: &Relay, dial: impl FnOnce()) {
    let before = relay.accepted().len();
    relay.close_all();
    dial();
    let accepted = relay.accepted().split_off(before);
    let count = accepted.iter().filter(|&&at| at - accepted[0] <= Duration::from_secs(3)).count();
    assert!((4..=40).contains(&count), "{count} connections in 3 s");
}

#[test]
fn a_proxy_that_accepts_and_closes_gets_few_connections_from_a_plain_client() {
    let counter = Counter::at("0");
    let relay = Relay::to(&counter.server.address());
    let caller = connect(&relay.address);
    assert_backs_off(&relay, || {
        for _ in 0..15 {
            caller.call::<u32>(COUNT, &(), SHORT).unwrap_err();
        }
    });
    assert_backs_off(&relay, || assert!(rpc::Client::connect(&relay.address, 15 * SHORT).is_err()));
}

#[test]
fn a_proxy_that_accepts_and_closes_gets_few_connections_from_a_lock_client() {
    let server = server();
    let relay = Relay::to(&server.address());
    let holder = client(&relay.address, "lease=5s");
    let (losses, _guard) = (losses(&holder), lock_soon(&holder, "a"));
    assert_backs_off(&relay, || drop(losses.recv_timeout(PATIENCE).unwrap()));

    let relay = Relay::to(&server.address());
    let first_search = || lock::Client::connect(&format!("{}?timeout=3s", relay.address));
    assert_backs_off(&relay, || assert!(first_search().is_err()));
}

#[test]
fn a_probe_does_not_wait_out_its_timeout_for_a_server_that_left_after_bind() {
    let leaving = Counter::apart();
    let (address, (hold, hello)) = (leaving.server.address(), crossbeam::channel::unbounded());
    leaving.server.register(0x7100, move |call| drop(hold.send(call))).unwrap();
    let connecting = thread::spawn(move || lock::Client::connect(&address).map(drop));
    let _unanswered = hello.recv_timeout(PATIENCE).unwrap();
    drop(leaving);
    // Only a later round finds the port closed.
    assert_eq!(kind(connecting.join().unwrap()), ErrorKind::Unreachable);
}
