//! Timeouts and cancels.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use yfs::ErrorKind;

use crate::proxy::Proxy;
use crate::support::*;

#[test]
fn a_timeout_that_crosses_the_grant_ends_held_or_free() {
    let server = server();
    let (holder, waiter) = (client(&server.address(), ""), client(&server.address(), ""));
    let (barrier, mut random) = (Barrier::new(2), fastrand::Rng::with_seed(600));
    let (mut obtained, mut refused) = (0, 0);
    for _ in 0..2000 {
        let guard = try_lock(&holder, "race").expect("the last round left it free");
        let [hold, timeout] = [0, 1].map(|least| Duration::from_micros(random.u64(least..600)));
        let result = thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                thread::sleep(hold);
                guard.release().unwrap();
            });
            barrier.wait();
            waiter.acquire(&exclusive("race"), timeout)
        });
        match result {
            Ok(guard) => {
                assert_eq!(kind(try_lock(&holder, "race")), ErrorKind::Retry);
                guard.release().unwrap();
                obtained += 1;
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Retry);
                refused += 1;
            }
        }
    }
    assert!(obtained > 0 && refused > 0, "only one side of the race was seen: {obtained} and {refused}");
}

#[test]
fn guarded_code_does_not_run_after_a_timeout() {
    let server = server();
    let (holder, waiter) = (client(&server.address(), ""), client(&server.address(), ""));
    let _guard = holder.lock("busy").unwrap();
    let guarded = waiter.acquire(&exclusive("busy"), Duration::from_millis(30)).map(|_guard| "ran");
    assert_eq!(kind(guarded), ErrorKind::Retry);
    assert_eq!(status(&holder, "busy").unwrap().waiter_count, 0);
}

#[test]
fn a_short_timeout_gets_a_free_lock_on_a_clients_first_call() {
    let daemon = Daemon::with_state();
    client(&daemon.address, "")
        .acquire(&exclusive("free"), Duration::from_nanos(1))
        .unwrap()
        .release()
        .unwrap();
}

#[test]
fn another_thread_cancels_a_wait() {
    let server = server();
    let (holder, waiter) = (client(&server.address(), ""), client(&server.address(), ""));
    let _guard = holder.lock("busy").unwrap();
    assert_eq!(kind(waiter.cancel(&"busy".into())), ErrorKind::NotFound);
    thread::scope(|scope| {
        let waiting = scope.spawn(|| kind(waiter.lock("busy")));
        await_waiters(&holder, "busy", 1);
        waiter.cancel(&"busy".into()).unwrap();
        assert_eq!(waiting.join().unwrap(), ErrorKind::Cancelled);
    });
    let request = waiter.start(&exclusive("busy"), FOR_EVER).unwrap();
    waiter.cancel_request(request).unwrap();
    assert_eq!(kind(finished(&waiter).result), ErrorKind::Cancelled);
    assert_eq!(status(&holder, "busy").unwrap().waiter_count, 0);
}

#[test]
fn closing_a_client_wakes_its_waiters_and_frees_its_locks() {
    let server = server();
    let (holder, leaver) = (client(&server.address(), ""), client(&server.address(), "lease=1h"));
    let _guard = holder.lock("busy").unwrap();
    leaver.lock("its own").unwrap().keep();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| kind(leaver.lock("busy")));
        await_waiters(&holder, "busy", 1);
        leaver.close();
        assert_eq!(waiting.join().unwrap(), ErrorKind::Cancelled);
    });
    try_lock(&holder, "its own").unwrap().release().unwrap();
    assert_eq!(kind(leaver.lock("more")), ErrorKind::Cancelled);
}

#[test]
fn a_grant_that_the_caller_never_heard_of_is_given_back() {
    let server = server();
    let proxy = Proxy::to(&server.address());
    let (cut_off, other) = (client(&proxy.address, "lease=1h"), client(&server.address(), ""));
    cut_off.lock("warm up").unwrap().release().unwrap();
    proxy.faults.drop_replies.store(true, std::sync::atomic::Ordering::SeqCst);
    assert_eq!(kind(cut_off.acquire(&exclusive("a"), Duration::from_millis(10))), ErrorKind::Timeout);
    eventually("the server grants it", || status(&other, "a").is_some());
    proxy.heal();
    lock_soon(&other, "a").release().unwrap();
}

#[test]
fn a_release_whose_link_breaks_completes_and_never_frees_the_next_holder() {
    let server = server();
    let proxy = Proxy::to(&server.address());
    let (first, next) = (client(&proxy.address, "lease=1h"), client(&server.address(), ""));
    let guard = first.lock("a").unwrap();
    proxy.faults.drop_replies.store(true, std::sync::atomic::Ordering::SeqCst);
    thread::scope(|scope| {
        let releasing = scope.spawn(|| guard.release());
        let successor = lock_soon(&next, "a");
        proxy.heal();
        releasing.join().unwrap().unwrap();
        assert_eq!(status(&next, "a").unwrap().holders[0].token, successor.token());
    });
    assert!(server.metrics().unwrap().duplicates > 0);
}
