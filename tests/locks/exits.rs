//! Programs that end normally without freeing their client.

use crate::actor::Actor;
use crate::proxy::Proxy;
use crate::support::*;

fn exit(mut actor: Actor, by_returning: bool) {
    if by_returning {
        actor.process.0.stdin = None;
    } else {
        actor.order("exit");
    }
    eventually("the program ends", || actor.process.0.try_wait().unwrap().is_some());
    assert!(actor.process.0.wait().unwrap().success());
}

#[test]
fn no_restart_waits_for_a_program_that_held_nothing_at_its_exit() {
    let mut daemon = Daemon::with_state();
    for (cache, by_returning) in [("off", false), ("off", true), ("on", false), ("on", true)] {
        let mut actor = Actor::start(&format!("{}?lease=1h&cache={cache}", daemon.address));
        actor.lock("a");
        actor.tell("release a");
        exit(actor, by_returning);
        // The store is written in order, so once a later session is stored, that one's end is too.
        lock_soon(&client(&daemon.address, SHORT_LEASE), "b").release().unwrap();
        daemon.restart();
        lock_soon(&client(&daemon.address, SHORT_LEASE), "a").release().unwrap();
    }
}

#[test]
fn a_lock_in_use_keeps_its_lease_through_an_exit() {
    let server = server();
    let other = client(&server.address(), "");
    for cache in ["off", "on"] {
        let mut actor = Actor::start(&format!("{}?lease=1h&cache={cache}", server.address()));
        let token = actor.lock(cache);
        exit(actor, false);
        assert_eq!(status(&other, cache).unwrap().holders[0].token, token);
    }
}

#[test]
fn a_thread_that_waits_for_a_lock_keeps_no_session_past_the_exit() {
    let server = server();
    let holder = client(&server.address(), "");
    let _guard = holder.lock("a").unwrap();
    let mut actor = Actor::start(&format!("{}?lease=1h", server.address()));
    actor.tell("lock_on_a_thread a");
    await_waiters(&holder, "a", 1);
    exit(actor, false);
    eventually("its session ends", || server.metrics().unwrap().sessions == 1);
}

#[test]
fn an_exit_ends_even_if_the_server_is_silent_or_gone() {
    let server = server();
    for is_gone in [false, true] {
        let proxy = Proxy::to(&server.address());
        let mut actor = Actor::start(&format!("{}?lease=1h&timeout=1h", proxy.address));
        actor.lock("a");
        actor.tell("release a");
        proxy.go_silent();
        if is_gone {
            drop(proxy);
        }
        exit(actor, false);
    }
}
