//! Refused acquires, and answers that the protocol does not have.

use super::*;

const OUTAGE: &str = "did not obtain lock 7: it is recovering";
const WAIT: Duration = Duration::from_millis(100);

fn asking(timeout: Duration, cache: bool) -> Script {
    let mut script = Script::new(cache);
    script.acquire_within(7, timeout).unwrap();
    script.answer(is_open, 1u64);
    script
}

fn recovering() -> Option<String> {
    Some("it is recovering".into())
}

#[test]
fn a_try_and_a_timed_wait_tell_an_outage_from_a_conflict() {
    for timeout in [Duration::ZERO, WAIT] {
        for (outage, told) in [(recovering(), OUTAGE), (None, "Retry")] {
            let mut script = asking(timeout, false);
            script.tick_at(100);
            script.answer_with(is_acquire, RETRY, outage);
            assert_eq!(script.told(), [told]);
        }
    }
}

#[test]
fn a_wait_behind_another_thread_hears_of_the_outage_too() {
    let mut script = asking(Duration::MAX, true);
    script.acquire_within(7, WAIT).unwrap();
    script.tick_at(100);
    script.answer_with(|call| matches!(call, Message::Acquire { is_try: true, .. }), RETRY, recovering());
    assert_eq!(script.told(), [OUTAGE]);
    script.answer(is_acquire, Granted { token: Token(10), cached: true });
    assert_eq!(script.told(), ["Token(10)"]);
}

#[test]
fn a_wait_that_times_out_as_the_server_restarts_is_no_conflict() {
    let mut script = asking(WAIT, false);
    script.tick_at(100);
    script.reconnect();
    assert_eq!(script.told(), ["did not obtain lock 7: the server restarted or stood down meanwhile"]);
}

#[test]
fn an_unknown_status_or_flag_grants_nothing_and_ends_the_session() {
    for (status, cached) in [(9, 0u8), (OK, 2)] {
        let mut script = asking(Duration::MAX, false);
        script.answer_with(is_acquire, status, (10u64, cached));
        assert_eq!(script.told(), ["Lost"]);
        script.tick_at(200);
        script.answer(is_close, ());
    }
}

#[test]
fn an_unknown_status_renews_reclaims_and_recalls_nothing() {
    let calls: [fn(&Message) -> bool; 3] = [
        |call| matches!(call, Message::Renew { .. }),
        |call| matches!(call, Message::Watch { .. }),
        is_reclaim,
    ];
    for (index, which) in calls.into_iter().enumerate() {
        let mut script = Script::holding(false);
        script.tick_at(200);
        if index == 2 {
            script.reconnect();
        }
        script.answer_with(which, 9, ());
        assert_eq!(script.told(), ["lost 7"]);
    }
}
