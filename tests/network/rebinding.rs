//! A plain client whose server restarts.

use std::thread;
use std::time::Duration;

use yfs::ErrorKind;

use crate::counter::{COUNT, Counter, HOLD, connect, count};
use crate::relay::Relay;
use crate::support::*;

#[test]
fn only_a_client_that_asks_goes_on_with_a_restarted_server() {
    let mut counter = Counter::apart();
    let address = counter.server.address();
    let plain = connect(&address);
    let following = ["rebind=on", "rebind=on&retransmit=off"].map(|it| connect(&format!("{address}?{it}")));
    for _ in 0..3 {
        drop(counter);
        counter = Counter::at(&address);
        thread::scope(|scope| {
            for client in following.iter().cycle().take(16) {
                scope.spawn(|| count(client).unwrap());
            }
        });
        assert_eq!(kind(count(&plain)), ErrorKind::ServerRestarted);
        assert_eq!(counter.runs(), 16);
    }
    assert_eq!(kind(following[0].bind(PATIENCE)), ErrorKind::Bind);
}

#[test]
fn a_call_that_the_old_server_may_have_run_never_goes_to_the_new_one() {
    let old = Counter::apart();
    let address = old.server.address();
    let caller = connect(&format!("{address}?rebind=on"));
    thread::scope(|scope| {
        let in_flight = scope.spawn(|| caller.call::<u32>(HOLD, &(), PATIENCE));
        let _unanswered = old.next_held();
        drop(old);
        let new = Counter::at(&address);
        assert_eq!(kind(in_flight.join().unwrap()), ErrorKind::ServerRestarted);
        assert_eq!((count(&caller), new.runs()), (Ok(1), 1));
    });
}

#[test]
fn a_call_made_while_the_server_is_down_waits_for_the_next_one_or_has_not_run() {
    let old = Counter::apart();
    let address = old.server.address();
    let caller = connect(&format!("{address}?rebind=on"));
    drop(old);
    assert_eq!(kind(caller.call::<u32>(COUNT, &(), Duration::from_millis(100))), ErrorKind::Unreachable);
    thread::scope(|scope| {
        let cancelled = scope.spawn(|| count(&caller));
        eventually("the call is cancelled", || caller.cancel().is_ok() && cancelled.is_finished());
        assert_eq!(kind(cancelled.join().unwrap()), ErrorKind::Cancelled);

        let waiting = scope.spawn(|| count(&caller));
        let _new = Counter::at(&address);
        assert_eq!(waiting.join().unwrap(), Ok(1));
    });
}

#[test]
fn a_broken_connection_to_the_same_server_fails_no_call() {
    let counter = Counter::at("0");
    let relay = Relay::to(&counter.server.address());
    let caller = connect(&format!("{}?rebind=on", relay.address));
    relay.swallow(false);
    assert_eq!([count(&caller), count(&caller)], [Ok(1), Ok(2)]);
}
