//! Releases that the program does not wait for.

use super::*;
use crate::limits::{MAX_LOCKS_PER_CALL, MAX_UNCONFIRMED_RELEASES};

impl Script {
    fn release_async(&mut self, id: u64) {
        self.session.releases_async = true;
        let release = self.run(|session, now| session.release(now, &[id.into()], OWN, CALLER)).unwrap();
        assert_eq!(release.request, None);
    }

    fn take(&mut self, id: u64, token: Token) {
        self.acquire(id).unwrap();
        self.answer(is_acquire, Granted { token, cached: false });
        self.told();
    }

    /// Pairs of lock 7 with no pause, each release with a message of its own. It ends holding token 14.
    fn begin_run(&mut self) {
        for token in 11..=14 {
            self.release_async(7);
            self.answer(is_release, ());
            self.take(7, Token(token));
        }
    }

    fn in_a_run() -> Self {
        let mut script = Self::holding(false);
        script.begin_run();
        script
    }

    /// The tokens that each unanswered call releases.
    fn releases(&self) -> Vec<(&str, Vec<Token>)> {
        let tokens = |grants: &Grants| grants.iter().map(|&(_, token)| token).collect();
        let calls = self.calls.iter().filter_map(|(_, call)| match call {
            Message::Acquire { releases, .. } => Some(("acquire", tokens(releases))),
            Message::Release { grants, .. } => Some(("release", tokens(grants))),
            _ => None,
        });
        calls.collect()
    }

    fn refuse(&mut self, which: fn(&Message) -> bool) {
        let index = self.calls.iter().position(|(_, message)| which(message)).unwrap();
        let (tag, _) = self.calls.remove(index);
        self.run(|session, now| session.receive(now, tag, Err(ErrorKind::Limit.into())));
    }
}

#[test]
fn a_lone_release_leaves_at_once_and_ahead_of_the_next_acquire() {
    let mut script = Script::holding(false);
    script.release_async(7);
    script.acquire(7).unwrap();
    assert_eq!(script.releases(), [("release", vec![Token(10)]), ("acquire", vec![])]);
    script.answer(is_release, ());
    assert!(script.told().is_empty());
}

#[test]
fn in_a_run_a_pair_is_one_message() {
    let mut script = Script::in_a_run();
    script.release_async(7);
    script.acquire(8).unwrap();
    script.tick_at(1);
    assert_eq!(script.releases(), [("acquire", vec![Token(14)])]);
}

#[test]
fn the_last_release_of_a_run_leaves_within_a_millisecond_and_ends_the_run() {
    let mut script = Script::in_a_run();
    script.release_async(7);
    assert_eq!(script.session.next_deadline(), script.now + Duration::from_millis(1));
    script.tick_at(1);
    script.answer(is_release, ());
    assert_eq!(script.session.next_deadline(), Time::ZERO + Duration::from_millis(200));
    script.take(7, Token(15));
    script.release_async(7);
    script.answer(is_release, ());
    script.take(7, Token(16));
    script.release_async(7);
    assert_eq!(script.releases(), [("release", vec![Token(16)])]);
}

#[test]
fn a_lock_that_was_held_for_long_leaves_at_once() {
    let mut script = Script::in_a_run();
    script.tick_at(1);
    script.release_async(7);
    assert_eq!(script.releases(), [("release", vec![Token(14)])]);
}

#[test]
fn a_query_does_not_overtake_a_release() {
    let mut script = Script::in_a_run();
    script.release_async(7);
    script.run(|session, now| session.query(now, Message::GrantCount, CALLER)).unwrap();
    assert!(matches!(&script.calls[1..], [(_, Message::Release { .. }), (_, Message::GrantCount)]));
}

#[test]
fn a_refused_acquire_sends_what_it_carried_again_and_a_refused_release_ends_the_session() {
    let mut script = Script::in_a_run();
    script.take(8, Token(15));
    script.release_async(7);
    script.acquire(9).unwrap();
    script.refuse(is_acquire);
    assert_eq!(script.told(), ["Limit"]);
    assert_eq!(script.releases(), [("release", vec![Token(14)])]);
    script.refuse(is_release);
    assert_eq!(script.told(), ["lost 8"]);
}

#[test]
fn an_exit_waits_for_what_is_postponed_and_for_what_a_waiting_acquire_carried() {
    let mut script = Script::in_a_run();
    script.take(8, Token(15));
    script.take(9, Token(16));
    script.release_async(7);
    script.acquire(1).unwrap();
    script.release_async(8);
    script.begin_exit();
    assert!(!script.session.releases_async());
    assert_eq!(
        script.releases(),
        [("acquire", vec![Token(14)]), ("release", vec![Token(14)]), ("release", vec![Token(15)])]
    );
    for _ in 0..2 {
        assert!(script.session.ops().has_unconfirmed_release() && script.session.is_winding_down(script.now));
        script.answer(is_release, ());
    }
    assert!(!script.session.is_winding_down(script.now));
}

#[test]
fn postponed_and_unconfirmed_releases_have_limits() {
    let mut script = Script::in_a_run();
    let ids = 100..100 + (MAX_LOCKS_PER_CALL + 1) as u64;
    for id in ids.clone() {
        script.take(id, Token(id));
    }
    for id in ids {
        script.release_async(id);
    }
    let sizes = Vec::from_iter(script.releases().iter().map(|(_, tokens)| tokens.len()));
    assert_eq!(sizes, [MAX_LOCKS_PER_CALL, 1]);

    for id in 2..MAX_UNCONFIRMED_RELEASES as u64 {
        script.take(1000 + id, Token(1000 + id));
        script.release_async(1000 + id);
        script.run(|session, now| session.ops.send_postponed(now));
    }
    assert!(!script.session.releases_async());
    script.answer(is_release, ());
    assert!(script.session.releases_async());
}
