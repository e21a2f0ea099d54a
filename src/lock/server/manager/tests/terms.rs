//! Minimum holds, watchers and deadlocks, in virtual time and at their limits.

use std::sync::Arc;
use std::time::Duration;

use crate::ErrorKind;
use crate::limits::{MAX_LEASE, MAX_LOCKS_PER_CALL, MAX_SEARCHED_WAITS, MAX_TIMED_HOLDS, MAX_WATCHES};
use crate::lock::protocol::leader::Seen;
use crate::lock::protocol::messages::{Message, Profile, RequestNumber, SessionId, Term};
use crate::lock::protocol::name::{Mode, Token};
use crate::lock::protocol::terms::Terms;
use crate::lock::server::manager::{Beginning, Effect, LockManager, Outcome, SLICE};
use crate::lock::server::store::{Date, Snapshot};
use crate::rpc::protocol::wire::{Lane, Xid};
use crate::rpc::server::reply_cache::{CallId, Caller, Notice};
use crate::sys::Time;

const CALLER: Caller = Caller::for_test(1);
const TODAY: Date = Date { micros: 1_800_000_000_000_000 };
const MINUTE: Duration = Duration::from_secs(60);

type Answer = Result<Outcome, ErrorKind>;

/// A manager with one caller, and a store that writes at once unless it is failing.
struct Bench {
    manager: LockManager,
    store: Snapshot,
    store_fails: bool,
    today: Date,
    now: Time,
    calls: u32,
    ticks: usize,
}

impl Bench {
    fn new(store: Snapshot) -> Self {
        let manager = LockManager::new(
            Time::ZERO,
            Beginning { term: Term(1), stored: Some(store.clone()), ..Beginning::default() },
        );
        Self {
            manager,
            store,
            store_fails: false,
            today: TODAY,
            now: Time::ZERO + Duration::from_secs(1),
            calls: 0,
            ticks: 0,
        }
    }

    fn ask(&mut self, message: Message) -> Vec<Answer> {
        self.calls += 1;
        let call = CallId { caller: CALLER, lane: Lane(0), xid: Xid(self.calls) };
        self.manager.hear(self.now, call, &Arc::default(), message);
        self.wait(Duration::ZERO)
    }

    fn wait(&mut self, span: Duration) -> Vec<Answer> {
        self.now = self.now + span;
        let mut answers = Vec::new();
        loop {
            self.manager.tick(self.now, self.now);
            self.ticks += 1;
            let before = answers.len();
            while let Some(effect) = self.manager.next_effect() {
                match effect {
                    Effect::Reply { result, .. } => answers.push(Ok(result)),
                    Effect::Fail { error, .. } => answers.push(Err(error.kind())),
                    Effect::Store(_) if self.store_fails => {
                        self.manager.end_write(Err(ErrorKind::Store.into()))
                    }
                    Effect::Store(mut change) => {
                        change.set_date(self.today);
                        self.store.apply(&change);
                        self.manager.end_write(Ok(1));
                    }
                    _ => {}
                }
            }
            assert!(answers.len() - before <= 2 * SLICE, "one tick did the work of many");
            if self.manager.next_deadline() > self.now {
                return answers;
            }
        }
    }

    fn open(&mut self) -> SessionId {
        self.open_with(false)
    }

    fn open_with(&mut self, cache: bool) -> SessionId {
        let profile = Box::new(Profile { lease: Some(MAX_LEASE), cache, ..Profile::default() });
        let [Ok(Outcome::Number(id))] = self.ask(Message::Open { file: None, term: Term(1), profile })[..]
        else {
            panic!("no session")
        };
        SessionId(id)
    }

    fn acquire(
        &mut self,
        session: SessionId,
        ids: impl IntoIterator<Item = u64>,
        terms: Terms,
    ) -> Vec<Answer> {
        let locks = ids.into_iter().map(|id| (id.into(), Mode::Exclusive)).collect();
        let (request, releases, terms) =
            (RequestNumber(self.calls.into()), Default::default(), Some(Box::new(terms)));
        self.ask(Message::Acquire { session, request, is_try: false, locks, releases, terms })
    }
}

fn at_least(at_least: Duration) -> Terms {
    Terms { at_least, ..Terms::default() }
}

fn fallible() -> Terms {
    Terms { fails_on_deadlock: true, ..Terms::default() }
}

fn batches(total: usize) -> impl Iterator<Item = std::ops::Range<u64>> {
    (0..total as u64).step_by(MAX_LOCKS_PER_CALL).map(|first| first..first + MAX_LOCKS_PER_CALL as u64)
}

#[test]
fn a_minimum_hold_that_cannot_be_stored_is_not_granted() {
    let mut bench = Bench::new(Snapshot::default());
    let session = bench.open();
    bench.store_fails = true;
    assert!(matches!(bench.acquire(session, [7], at_least(MINUTE))[..], [Err(ErrorKind::Store)]));
    assert!(matches!(bench.acquire(session, [7], Terms::default())[..], [Ok(Outcome::Granted(_))]));
}

#[test]
fn a_minimum_hold_ends_by_the_date_and_a_date_that_was_set_back_adds_no_more_than_its_length() {
    for (outage, left) in [(30, 10), (-500, 40)] {
        let mut bench = Bench::new(Snapshot::default());
        let session = bench.open();
        bench.acquire(session, [7], at_least(40 * MINUTE));
        bench.ask(Message::Close { session });

        let mut today = Date { micros: TODAY.micros.saturating_add_signed(outage * 60_000_000) };
        bench.store.advance_to(today);
        let mut bench = Bench::new(bench.store);
        bench.today = today;
        bench.wait(Duration::ZERO);

        // A second restart takes off only the time that has passed since.
        today.micros += 60_000_000;
        bench.store.advance_to(today);
        let mut bench = Bench::new(bench.store);
        let session = bench.open();
        assert!(bench.acquire(session, [7], Terms::default()).is_empty());
        assert!(bench.wait((left - 1) * MINUTE - Duration::from_secs(2)).is_empty());
        assert!(matches!(bench.wait(Duration::from_secs(1))[..], [Ok(Outcome::Granted(_))]));
        assert!(bench.store.timed.is_empty());
    }
}

#[test]
fn minimum_holds_and_searched_waits_have_limits() {
    let mut bench = Bench::new(Snapshot::default());
    let (holder, waiter) = (bench.open(), bench.open());
    bench.wait(MINUTE);
    for ids in batches(MAX_TIMED_HOLDS) {
        assert!(matches!(bench.acquire(holder, ids, at_least(MINUTE))[..], [Ok(_)]));
    }
    assert!(matches!(bench.acquire(holder, [u64::MAX], at_least(MINUTE))[..], [Err(ErrorKind::Limit)]));
    for ids in batches(MAX_SEARCHED_WAITS) {
        assert!(bench.acquire(waiter, ids, fallible()).is_empty());
    }
    assert!(matches!(bench.acquire(waiter, [0], fallible())[..], [Err(ErrorKind::Limit)]));
}

#[test]
fn watchers_have_a_limit_and_are_answered_and_cleared_in_slices() {
    let mut bench = Bench::new(Snapshot::default());
    let session = bench.open();
    let seen = Some(Seen::after(None, None));
    let observe = |request: usize| Message::Observe {
        request: RequestNumber(request as u64),
        name: (request as u64 % 2).into(),
        seen,
    };
    for request in 0..MAX_WATCHES {
        let call = CallId { caller: CALLER, lane: Lane(1), xid: Xid(request as u32) };
        bench.manager.hear(bench.now, call, &Arc::default(), observe(request));
    }
    assert!(matches!(bench.ask(observe(MAX_WATCHES))[..], [Err(ErrorKind::Limit)]));
    assert_eq!(bench.acquire(session, [0], Terms::default()).len(), 1 + MAX_WATCHES / 2);
    bench.manager.notice(bench.now, Notice::Absent(CALLER));
    assert_eq!(bench.wait(Duration::ZERO).len(), MAX_WATCHES / 2);
    assert_eq!(bench.manager.metrics().watchers, 0);
}

#[test]
fn among_watchers_that_have_seen_different_things_each_is_told_only_its_own_news() {
    let mut bench = Bench::new(Snapshot::default());
    let session = bench.open();
    let [Ok(Outcome::Granted(first))] = bench.acquire(session, [7], Terms::default())[..] else {
        panic!("no grant")
    };
    let (token, mut requests) = (first.token, 0..);
    let mut observe = |bench: &mut Bench, token, is_vacant| {
        let (request, seen) =
            (RequestNumber(requests.next().unwrap()), Some(Seen { newest: (token, 0), is_vacant }));
        assert!(bench.ask(Message::Observe { request, name: 7.into(), seen }).is_empty());
    };
    // The later two saw an upgrade that a restart took back, so a leader below that is no news to them.
    for (token, is_vacant) in [(token, false), (token, false), (token + 1, true), (token + 1_000, true)] {
        observe(&mut bench, token, is_vacant);
    }
    let told =
        |answers: Vec<Answer>| answers.iter().filter(|it| matches!(it, Ok(Outcome::Leader(_)))).count();
    assert_eq!(told(bench.ask(Message::Release { session, grants: [(7.into(), token)].into() })), 2);
    assert_eq!(told(bench.acquire(session, [7], Terms::default())), 1);
    assert_eq!(bench.manager.metrics().watchers, 1);
}

#[test]
fn a_watcher_that_saw_an_upgrade_is_not_shown_the_token_before_it() {
    let mut bench = Bench::new(Snapshot::default());
    let session = bench.open();
    let [Ok(Outcome::Granted(granted))] = bench.acquire(session, [7], Terms::default())[..] else {
        panic!("no grant")
    };
    // As after a restart that took back an upgrade whose reply was lost.
    let seen = Some(Seen { newest: (granted.token + 1, 0), is_vacant: false });
    let answers = bench.ask(Message::Observe { request: RequestNumber(0), name: 7.into(), seen });
    assert!(matches!(answers[..], [Ok(Outcome::Leader(None))]));
}

#[test]
fn a_cycle_that_closes_when_a_cached_lock_turns_out_to_be_in_use_is_found() {
    let mut bench = Bench::new(Snapshot::default());
    let (cacher, other) = (bench.open_with(true), bench.open());
    let [Ok(Outcome::Granted(granted))] = bench.acquire(cacher, [1], Terms::default())[..] else {
        panic!("no grant")
    };
    bench.acquire(other, [2], fallible());
    bench.acquire(cacher, [2], fallible());
    bench.acquire(other, [1], fallible());
    assert!(bench.wait(MINUTE).is_empty(), "an idle cached lock comes back by itself");
    bench.ask(Message::Busy { session: cacher, name: 1.into(), token: granted.token });
    assert!(matches!(bench.wait(Duration::from_secs(1))[..], [Err(ErrorKind::Deadlock)]));
}

#[test]
fn a_long_cycle_is_searched_in_slices_and_costs_one_waiter() {
    const CLIENTS: u64 = 2_000;
    let mut bench = Bench::new(Snapshot::default());
    let sessions = Vec::from_iter((0..CLIENTS).map(|_| bench.open()));
    for step in 0..2 {
        for (id, &session) in (0..).zip(&sessions) {
            bench.acquire(session, [(id + step) % CLIENTS], fallible());
        }
    }
    let before = bench.ticks;
    assert!(matches!(bench.wait(Duration::from_millis(100))[..], [Err(ErrorKind::Deadlock)]));
    assert!(bench.ticks - before > 10, "the search took only {} ticks", bench.ticks - before);
    assert!(bench.wait(MINUTE).is_empty());
}

#[test]
fn a_client_of_a_cycle_may_close_at_any_step_of_the_search() {
    const CLIENTS: u64 = 8;
    for (steps, closing) in (0..200).flat_map(|steps| [(steps, 1), (steps, 5)]) {
        let mut bench = Bench::new(Snapshot::default());
        let sessions = Vec::from_iter((0..CLIENTS).map(|_| bench.open()));
        for step in 0..2 {
            for (id, &session) in (0..).zip(&sessions) {
                bench.acquire(session, [(id + step) % CLIENTS], fallible());
            }
        }
        bench.manager.set_slice(1);
        bench.now = bench.now + Duration::from_millis(100);
        for _ in 0..steps {
            bench.manager.tick(bench.now, bench.now);
        }
        let answers = bench.ask(Message::Close { session: sessions[closing] });
        assert_eq!(answers.iter().filter(|it| matches!(it, Ok(Outcome::Granted(_)))).count(), 1, "{steps}");
    }
}

#[test]
fn the_breaks_that_a_client_never_hears_of_count_as_memory() {
    let mut bench = Bench::new(Snapshot::default());
    let open = Message::Open { file: None, term: Term(1), profile: Box::default() };
    let [Ok(Outcome::Number(session))] = bench.ask(open)[..] else { panic!("no session") };
    let before = bench.manager.bytes();
    let limited = Terms { at_most: Some(Duration::from_millis(1)), ..Terms::default() };
    bench.acquire(SessionId(session), 0..100, limited);
    for _ in 0..2 {
        bench.wait(Duration::from_secs(5));
    }
    assert!(bench.manager.metrics().held_locks == 0 && bench.manager.bytes() > before + 100 * 100);
    bench.ask(Message::Watch { session: SessionId(session) });
    assert_eq!(bench.manager.bytes(), before);
}

#[test]
fn the_break_of_a_minimum_hold_that_was_released_is_counted() {
    for at_most in [None, Some(2 * MINUTE)] {
        let mut bench = Bench::new(Snapshot::default());
        let session = bench.open();
        bench.acquire(session, [7], Terms { at_most, ..at_least(MINUTE) });
        bench.ask(Message::Close { session });
        assert_eq!(bench.manager.metrics().held_locks, 1);
        bench.ask(Message::Break { name: 7.into(), below: Some(Token(u64::MAX)) });
        let metrics = bench.manager.metrics();
        assert_eq!((metrics.held_locks, metrics.breaks), (0, 1));
    }
}

#[test]
fn a_wait_that_cannot_fail_starts_no_search_for_deadlocks() {
    let mut bench = Bench::new(Snapshot::default());
    let [holder, fallible_waiter, other] = [(); 3].map(|()| bench.open());
    bench.acquire(holder, [7], Terms::default());
    bench.acquire(fallible_waiter, [7], fallible());
    bench.wait(Duration::from_secs(1));
    let end_of_a_lease = bench.manager.next_deadline();
    assert!(bench.acquire(other, [7], Terms::default()).is_empty());
    assert_eq!(bench.manager.next_deadline(), end_of_a_lease);
}

#[test]
fn the_releases_that_an_acquire_carries_make_room_for_it() {
    let mut bench = Bench::new(Snapshot::default());
    let session = bench.open();
    let [Ok(Outcome::Granted(first))] = bench.acquire(session, [7], Terms::default())[..] else {
        panic!("no grant")
    };
    bench.manager.policy.memory_limit = bench.manager.bytes();
    assert!(matches!(bench.acquire(session, [8], Terms::default())[..], [Err(ErrorKind::Limit)]));
    let answers = bench.ask(Message::Acquire {
        session,
        request: RequestNumber(100),
        is_try: false,
        locks: [(8.into(), Mode::Exclusive)].into(),
        releases: [(7.into(), first.token)].into(),
        terms: None,
    });
    assert!(matches!(answers[..], [Ok(Outcome::Granted(_))]));
}
