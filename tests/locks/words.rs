//! On one host, a lock that nobody else wants is released and taken again with no message.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use yfs::ErrorKind;
use yfs::lock::{Client, Server};

use crate::actor::Actor;
use crate::futures::block_on;
use crate::support::*;

/// With a server on a Unix socket, and a client that has taken lock `a` often enough to have its word.
fn scene(test: impl FnOnce(&str, &Client, &Client)) {
    let directory = tempfile::tempdir().unwrap();
    let server = Server::listen(&format!("unix:{}/socket", directory.path().display())).unwrap();
    let (holder, other) = (client(&server.address(), SHORT_LEASE), client(&server.address(), ""));
    for _ in 0..3 {
        holder.lock("a").unwrap().release().unwrap();
    }
    test(&server.address(), &holder, &other);
}

#[test]
fn hundreds_of_locks_are_taken_again_while_the_server_is_stopped() {
    let daemon = Daemon::on_a_unix_socket();
    let holder = client(&daemon.address, "lease=1h");
    let go_round = || {
        for id in 0..500 {
            holder.acquire(&exclusive(&id.to_string()), PATIENCE).unwrap().release().unwrap();
        }
    };
    go_round();
    go_round();
    daemon.process.signal(Signal::SIGSTOP);
    go_round();
    daemon.process.signal(Signal::SIGCONT);
    assert_eq!(holder.stat(0), Ok(1500));
}

#[test]
fn every_take_that_is_asked_for_its_token_shows_a_higher_one() {
    scene(|_, holder, other| {
        let mut last = 0;
        for round in 0..3_000 {
            let client = if round % 500 == 499 { other } else { holder };
            let guard = client.lock("a").unwrap();
            let token = match round % 4 {
                0 => continue,
                1 => client.token(&"a".into()).unwrap(),
                _ => guard.token(),
            };
            assert!(token > last && token == guard.token(), "round {round}");
            last = token;
        }
    });
}

#[test]
fn a_guard_spends_a_token_only_if_it_shows_it() {
    scene(|_, holder, _| {
        let next_token = || holder.lock("a").unwrap().token();
        // Enough to have a loan with tokens to spare.
        let before = (0..24).map(|_| next_token()).max().unwrap();
        for _ in 0..100 {
            drop(holder.lock("a").unwrap());
            holder.lock("a").unwrap().release().unwrap();
            drop(block_on(holder.lock_async("a")).unwrap());
            block_on(block_on(holder.lock_async("a")).unwrap().release()).unwrap();
        }
        assert_eq!(next_token(), before + 1);
        assert_eq!(block_on(holder.lock_async("a")).unwrap().token(), before + 2);
        let kept = block_on(holder.lock_async("a")).unwrap().keep();
        block_on(holder.release_async(&["a".into()], kept)).unwrap();
        assert_eq!((kept, next_token()), (before + 3, before + 4));
    });
}

#[test]
fn a_released_lock_is_free_to_others_although_its_last_holder_is_stopped() {
    scene(|address, _, other| {
        let mut actor = Actor::start(&format!("{address}?lease=1h"));
        for _ in 0..4 {
            actor.lock("b");
            actor.tell("release b");
        }
        actor.process.signal(Signal::SIGSTOP);
        assert_eq!(status(other, "b"), None);
        try_lock(other, "b").unwrap().release().unwrap();
    });
}

#[test]
fn a_waiter_is_served_before_the_holder_takes_the_lock_again() {
    scene(|_, holder, other| {
        let guard = holder.lock("a").unwrap();
        assert_eq!(status(other, "a").unwrap().holders[0].token, guard.token());
        other.start(&exclusive("a"), FOR_EVER).unwrap();
        await_waiters(other, "a", 1);
        guard.release().unwrap();
        assert_eq!(kind(try_lock(holder, "a")), ErrorKind::Retry);
        finished(other).result.unwrap();
    });
}

#[test]
fn a_lock_that_was_released_is_not_lost_and_one_that_was_taken_again_is() {
    scene(|_, holder, other| {
        let losses = losses(holder);
        holder.lock("idle").unwrap().release().unwrap();
        let guard = holder.lock("a").unwrap();
        other.evict(status(other, "a").unwrap().holders[0].client).unwrap();
        assert_eq!(losses.recv_timeout(PATIENCE), Ok(("a".into(), guard.token())));
        assert_eq!(kind(guard.release()), ErrorKind::Lost);
        holder.close();
        assert_eq!(losses.try_iter().count(), 0);
    });
}

#[test]
fn threads_of_one_client_exclude_each_other() {
    scene(|_, holder, _| {
        let inside = std::sync::Mutex::new(());
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..500 {
                        let _guard = holder.lock("a").unwrap();
                        let _alone = inside.try_lock().unwrap();
                        thread::yield_now();
                    }
                });
            }
        });
    });
}

#[test]
fn locks_that_are_released_do_not_keep_a_session_open() {
    let directory = tempfile::tempdir().unwrap();
    let server = Server::listen(&format!("unix:{}/socket", directory.path().display())).unwrap();
    let holder = client(&server.address(), SHORT_LEASE);
    for _ in 0..4 {
        holder.lock("a").unwrap().release().unwrap();
    }
    eventually("it is closed", || server.metrics().unwrap().sessions == 0);
    assert_eq!(server.metrics().unwrap().expiries, 0);
    holder.lock("a").unwrap().release().unwrap();
}

#[test]
fn a_client_that_sends_nothing_but_takes_locks_keeps_its_session() {
    scene(|address, _, other| {
        let holder = client(address, "lease=2s");
        let session = || {
            let _guard = holder.lock("b").unwrap();
            status(other, "b").unwrap().holders[0].client
        };
        let (first, began) = (session(), Instant::now());
        while began.elapsed() < Duration::from_secs(3) {
            holder.lock("b").unwrap().release().unwrap();
            thread::sleep(Duration::from_millis(20));
        }
        assert_eq!(session(), first);
    });
}

#[test]
fn a_guard_whose_lock_was_released_for_it_does_not_free_the_next_take() {
    scene(|_, holder, other| {
        // Enough to have a loan with tokens to spare.
        for _ in 0..8 {
            holder.lock("a").unwrap().token();
        }
        let stale = holder.lock("a").unwrap();
        holder.release(&["a".into()], None).unwrap();
        let fresh = holder.lock("a").unwrap();
        assert_eq!(kind(stale.check()), ErrorKind::Lost);
        assert!(stale.token() < fresh.token());
        assert_eq!(kind(stale.release()), ErrorKind::Lost);
        assert_eq!(kind(try_lock(other, "a")), ErrorKind::Retry);
        fresh.release().unwrap();
    });
}

#[test]
fn through_a_restart_a_lock_that_was_taken_again_stays_held_and_one_that_was_released_is_free() {
    let mut daemon = Daemon::on_a_unix_socket();
    let holder = client(&daemon.address, "lease=1h");
    for name in ["held", "free"].repeat(4) {
        holder.lock(name).unwrap().token();
    }
    let guard = holder.lock("held").unwrap();
    daemon.restart();
    let other = client(&daemon.address, "");
    assert!(lock_soon(&other, "free").token() > guard.token());
    assert_eq!(status(&other, "held").unwrap().holders[0].token, guard.token());
    guard.release().unwrap();
    try_lock(&other, "held").unwrap().release().unwrap();
}
