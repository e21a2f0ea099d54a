//! The process exits, or the client fails.

use super::*;
use crate::limits::DEFAULT_LEASE;

fn is_ready(script: &Script) -> bool {
    !script.session.is_winding_down(script.now)
}

#[test]
fn a_lock_in_use_keeps_the_session_until_it_is_released() {
    let mut script = Script::holding(false);
    script.begin_exit();
    assert!(is_ready(&script) && script.session.id().is_some());
    script.release(7);
    script.answer(is_release, ());
    assert!(script.session.is_closing());
    script.answer(is_close, ());
    assert!(is_ready(&script) && script.session.id().is_none());
}

#[test]
fn an_idle_cached_lock_is_flushed_and_given_back_before_the_session_ends() {
    let mut script = Script::holding(true);
    script.release(7);
    script.begin_exit();
    assert_eq!(script.told(), ["flush 7"]);
    assert!(!is_ready(&script));
    script.run(|session, now| session.give_back(now, &[(7.into(), Token(10))], Recipient::Nobody)).unwrap();
    script.answer(is_release, ());
    assert!(!is_ready(&script));
    script.answer(is_close, ());
    assert!(is_ready(&script));
}

#[test]
fn a_wait_neither_keeps_the_session_nor_fails_and_resumes_if_the_process_lives_on() {
    let mut script = Script::new(false);
    script.acquire(7).unwrap();
    script.answer(is_open, 1u64);
    script.begin_exit();
    script.answer(is_acquire, Granted { token: Token(10), cached: false });
    script.answer(is_close, ());
    assert!(is_ready(&script) && script.told().is_empty() && !script.calls.iter().any(|it| is_open(&it.1)));

    let resume_at = script.now + Duration::from_millis(500);
    script.session.wind_down(script.now, resume_at);
    assert_eq!(script.session.next_deadline(), resume_at);
    script.tick_at(500);
    script.answer(is_open, 2u64);
    script.answer(is_acquire, Granted { token: Token(11), cached: false });
    assert_eq!(script.told(), ["Token(11)"]);
}

#[test]
fn an_exit_does_not_cut_short_the_margin_of_a_lost_lock() {
    let mut script = Script::holding(false);
    script.tick_at(800);
    script.begin_exit();
    assert!(is_ready(&script) && !script.calls.iter().any(|it| is_close(&it.1)));
}

#[test]
fn a_failure_reports_a_loss_that_was_still_on_its_way_out() {
    let mut script = Script::holding(false);
    script.session.tick(Time::ZERO + Duration::from_secs(1));
    script.run(|session, _| session.end(Time::ZERO, EndCause::Panicked));
    assert_eq!(script.told(), ["lost 7"]);
}

#[test]
fn a_session_that_opens_after_the_exit_hook_has_a_short_lease() {
    let mut script = Script::with_lease(Duration::from_secs(3600), false);
    script.begin_exit();
    script.acquire(7).unwrap();
    let Message::Open { profile, .. } = script.answer(is_open, 1u64) else { unreachable!() };
    assert_eq!((profile.lease, script.session.lease().margin()), (Some(DEFAULT_LEASE), DEFAULT_LEASE / 5));
}

#[test]
fn an_idle_session_with_a_long_lease_is_soon_closed() {
    let mut script = Script::with_lease(Duration::from_secs(3600), false);
    script.acquire(7).unwrap();
    script.answer(is_open, 1u64);
    script.answer(is_acquire, Granted { token: Token(10), cached: false });
    script.release(7);
    script.answer(is_release, ());
    script.tick_at(10_000);
    script.answer(is_close, ());
    assert_eq!(script.session.id(), None);
}

#[test]
fn an_exit_does_not_wait_for_the_release_of_a_thread_that_still_works() {
    let mut script = Script::holding(false);
    script.acquire(8).unwrap();
    script.answer(is_acquire, Granted { token: Token(11), cached: false });
    script.release(8);
    script.begin_exit();
    assert!(is_ready(&script));
}

#[test]
fn no_release_frees_a_lock_that_a_close_may_be_flushing() {
    let releases: [fn(&mut Script); 2] = [
        |script| script.release(7),
        |script| {
            script.run(|session, now| session.decline(now, &[7.into()], Token(10))).unwrap();
            assert_eq!(script.told(), ["flush 7"]);
            script.run(|session, now| session.give_back(now, &[(7.into(), Token(10))], CALLER)).unwrap();
        },
    ];
    for release in releases {
        let mut script = Script::holding(true);
        script.begin_exit();
        assert_eq!(script.session.take_over(), [(7.into(), Token(10))]);
        release(&mut script);
        assert!(!script.calls.iter().any(|(_, call)| is_release(call) || is_close(call)));
        script.run(|session, now| session.end(now, EndCause::Closed));
        script.answer(is_close, ());
    }
}
