//! Acquires that wait when their server goes silent for longer than the lease.

use super::*;

fn impatient(cache: bool) -> Script {
    Script::with_patience(Duration::from_secs(1), Duration::from_secs(2), cache)
}

/// Lock 8 is waited for until the lease has run out, and for a while after the client's patience has too.
fn wait_through(mut script: Script, timeout: Duration, trouble: ErrorKind) -> Script {
    script.acquire_within(8, timeout).unwrap();
    if script.session.id().is_none() {
        script.answer(is_open, 1u64);
    }
    script.session.set_trouble(Some(trouble.into()));
    for millis in [200, 800, 5_000] {
        script.tick_at(millis);
    }
    script
}

#[test]
fn a_waiter_that_holds_nothing_asks_again_in_a_new_session() {
    let mut idle_in_cache = impatient(true).hold();
    idle_in_cache.release(7);
    for (script, told) in [(impatient(false), &[][..]), (idle_in_cache, &["lost 7"])] {
        let mut script = wait_through(script, Duration::MAX, ErrorKind::Unreachable);
        script.answer(is_acquire, Granted { token: Token(11), cached: false });
        assert_eq!(script.told(), told);
        script.reconnect();
        script.answer(is_open, 2u64);
        script.answer(is_acquire, Granted { token: Token(12), cached: false });
        assert_eq!(script.told(), ["Token(12)"]);
    }
}

#[test]
fn a_search_that_keeps_finding_no_folder_does_not_renew_a_requests_patience() {
    let mut script = impatient(false);
    script.run(|session, now| session.query(now, Message::GrantCount, CALLER)).unwrap();
    for millis in [1_000, 2_000] {
        script.run(|session, now| session.end(now, EndCause::FolderGone(None)));
        script.tick_at(millis);
    }
    assert_eq!(script.told(), ["Unreachable"]);
}

#[test]
fn a_waiter_fails_if_it_holds_a_lock_or_has_a_timeout_or_is_refused() {
    let told = |script, timeout, trouble| wait_through(script, timeout, trouble).told();
    assert_eq!(told(impatient(false).hold(), Duration::MAX, ErrorKind::Unreachable), ["lost 7", "Lost"]);
    assert_eq!(told(impatient(false), Duration::from_secs(60), ErrorKind::Unreachable), ["Lost"]);
    assert_eq!(told(impatient(false), Duration::MAX, ErrorKind::Denied), ["Lost"]);
}

#[test]
fn a_ping_does_not_keep_an_idle_client_searching() {
    let mut script = impatient(false);
    let long_query = Message::Break { name: 7.into(), below: None };
    script.run(|session, now| session.query(now, long_query, CALLER)).unwrap();
    script.tick_at(200);
    assert_eq!(script.calls.last().unwrap().1, Message::Condition);
    script.run(|session, now| session.end(now, EndCause::FolderGone(None)));
    script.tick_at(2_200);
    assert_eq!(script.told(), ["Unreachable"]);
    assert!(!script.session.wants_server(script.now));
}
