use std::sync::Arc;
use std::time::Duration;

use crate::ErrorKind;
use crate::limits::*;
use crate::lock::protocol::messages::{Message, Profile, RequestNumber, SessionId, Term};
use crate::lock::protocol::name::{Mode, Token};
use crate::lock::protocol::terms::{Amendment, Terms};
use crate::lock::server::manager::{Beginning, Effect, LockManager, Outcome, Policy};
use crate::lock::server::store::Snapshot;
use crate::rpc::protocol::wire::{Lane, Xid};
use crate::rpc::server::reply_cache::{CallId, Caller};
use crate::sys::Time;

/// A manager with one caller, and a store that never finishes a write, if it has one.
struct Counter(LockManager, u32);

impl Counter {
    fn new(stored: Option<Snapshot>) -> Self {
        Self(LockManager::new(Time::ZERO, Beginning { term: Term(1), stored, ..Beginning::default() }), 0)
    }

    /// Any answer that comes at once, or the text of a refusal at a limit.
    fn ask(&mut self, message: Message) -> Result<Option<Outcome>, String> {
        self.1 += 1;
        let call = CallId { caller: Caller::for_test(1), lane: Lane(0), xid: Xid(self.1) };
        self.0.hear(Time::ZERO, call, &Arc::default(), message);
        self.0.tick(Time::ZERO, Time::ZERO);
        match std::iter::from_fn(|| self.0.next_effect()).last() {
            Some(Effect::Reply { result, .. }) => Ok(Some(result)),
            Some(Effect::Fail { error, .. }) => {
                assert_eq!(error.kind(), ErrorKind::Limit);
                Err(error.to_string())
            }
            _ => Ok(None),
        }
    }

    #[track_caller]
    fn assert_takes(&mut self, limit: usize, message: impl Fn(u64) -> Message) {
        for number in 0..limit as u64 {
            self.ask(message(number)).unwrap();
        }
        let refusal = self.ask(message(limit as u64)).unwrap_err();
        assert!(refusal.contains(&limit.to_string()), "{refusal}");
    }
}

fn open(lease: Option<Duration>, label_bytes: usize) -> Message {
    let profile = Profile { lease, label: vec![b'x'; label_bytes], ..Profile::default() };
    Message::Open { file: None, term: Term(1), profile: Box::new(profile) }
}

#[test]
fn a_lease_or_a_label_out_of_range_is_refused() {
    let mut counter = Counter::new(None);
    let step = Duration::from_millis(1);
    let leases = [MIN_LEASE - step, MIN_LEASE, MAX_LEASE, MAX_LEASE + step];
    assert_eq!(leases.map(|lease| counter.ask(open(Some(lease), 0)).is_ok()), [false, true, true, false]);
    let labels = [MAX_LABEL_BYTES, MAX_LABEL_BYTES + 1];
    assert_eq!(labels.map(|bytes| counter.ask(open(None, bytes)).is_ok()), [true, false]);
}

#[test]
fn a_session_past_the_limit_is_refused_until_one_closes() {
    let mut counter = Counter::new(None);
    counter.assert_takes(MAX_SESSIONS, |_| open(None, 0));
    counter.ask(Message::Close { session: SessionId(1) }).unwrap();
    counter.ask(open(None, 0)).unwrap();
}

#[test]
fn a_waiter_past_one_clients_limit_is_refused_and_others_still_queue() {
    let mut counter = Counter::new(None);
    counter.ask(Message::ClassicAcquire { clt: 1, lid: 7 }).unwrap();
    counter.assert_takes(MAX_WAITERS_PER_CLIENT, |_| Message::ClassicAcquire { clt: 2, lid: 7 });
    assert!(matches!(counter.ask(Message::ClassicAcquire { clt: 3, lid: 7 }), Ok(None)));
}

#[test]
fn a_lock_past_one_clients_limit_is_refused_until_it_releases_one() {
    let mut counter = Counter::new(None);
    let Ok(Some(Outcome::Number(session))) = counter.ask(open(None, 0)) else { panic!("no session") };
    let owner = counter.0.sessions.get(SessionId(session)).unwrap().owner();
    counter.0.register.pretend_to_hold(owner, MAX_LOCKS_PER_CLIENT as u64 - 1);
    let acquire = |request: RequestNumber| Message::Acquire {
        releases: Default::default(),
        terms: None,
        session: SessionId(session),
        request,
        is_try: false,
        locks: [(request.0.into(), Mode::Shared)].into(),
    };
    let Ok(Some(Outcome::Granted(granted))) = counter.ask(acquire(RequestNumber(1))) else {
        panic!("no grant")
    };
    assert!(counter.ask(acquire(RequestNumber(2))).unwrap_err().contains("locks held by one client"));
    counter
        .ask(Message::Release { session: SessionId(session), grants: [(1.into(), granted.token)].into() })
        .unwrap();
    assert!(matches!(counter.ask(acquire(RequestNumber(2))), Ok(Some(Outcome::Granted(_)))));
}

#[test]
fn a_name_past_the_limit_for_clients_without_a_lease_is_refused() {
    let mut counter = Counter::new(Some(Snapshot::default()));
    counter.assert_takes(MAX_PINNED_NAMES, |lid| Message::ClassicAcquire { clt: lid as u32 % 8, lid });
}

#[test]
fn a_break_past_the_limit_is_refused() {
    let mut counter = Counter::new(None);
    let Ok(Some(Outcome::Number(session))) = counter.ask(open(Some(MAX_LEASE), 0)) else {
        panic!("no session")
    };
    let locks = [(7.into(), Mode::Exclusive)].into();
    counter
        .ask(Message::Acquire {
            session: SessionId(session),
            request: RequestNumber(1),
            is_try: false,
            locks,
            releases: Default::default(),
            terms: None,
        })
        .unwrap();
    counter.assert_takes(MAX_PENDING_BREAKS, |_| Message::Break {
        name: 7.into(),
        below: Some(Token(u64::MAX)),
    });
}

#[test]
fn past_the_limit_on_memory_nothing_more_is_taken_in_until_there_is_room() {
    let policy = Policy { memory_limit: 1 << 20, ..Policy::default() };
    let mut counter =
        Counter(LockManager::new(Time::ZERO, Beginning { term: Term(1), policy, ..Beginning::default() }), 0);
    let Ok(Some(Outcome::Number(session))) = counter.ask(open(None, 0)) else { panic!("no session") };
    let (session, mut tokens) = (SessionId(session), Vec::new());
    let acquire = |id: u64, bytes| Message::Acquire {
        session,
        request: RequestNumber(id),
        is_try: false,
        locks: [(id.into(), Mode::Exclusive)].into(),
        releases: Default::default(),
        terms: Some(Box::new(Terms { value: vec![0; bytes], ..Terms::default() })),
    };
    for id in 0..1_024 {
        if let Ok(Some(Outcome::Granted(granted))) =
            counter.ask(acquire(id, if id == 0 { 0 } else { MAX_VALUE_BYTES }))
        {
            tokens.push(granted.token);
        }
    }
    assert!((500..768).contains(&tokens.len()), "{} values fit", tokens.len());
    // The last quarter is for the others.
    let others =
        (5_000..6_000).filter(|&lid| counter.ask(Message::ClassicAcquire { clt: lid as u32, lid }).is_ok());
    assert!((200..500).contains(&others.count()));
    // It takes more than any room that they left.
    let _ = counter.ask(open(None, 0));
    let amendment = Amendment::Value { edition: 1, value: vec![0] };
    let refused = [
        acquire(2_000, 0),
        open(None, 0),
        Message::ClassicAcquire { clt: 1, lid: 1 },
        Message::Observe { request: RequestNumber(1), name: 1.into(), seen: None },
        Message::Amend { session, name: 0.into(), token: tokens[0], amendment },
    ];
    for message in refused.clone() {
        assert!(counter.ask(message).unwrap_err().contains("1 MiB"));
    }
    for id in 1..300 {
        counter.ask(Message::Release { session, grants: [(id.into(), tokens[id as usize])].into() }).unwrap();
    }
    for message in refused {
        counter.ask(message).unwrap();
    }
}

#[test]
fn metrics_that_have_counted_nothing_have_their_buckets() {
    assert_eq!(crate::lock::Metrics::default().wait_time_buckets.len(), 7);
}
