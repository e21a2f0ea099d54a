mod exits;
mod outages;
mod refusals;
mod releases;
mod short_way;

use super::*;
use crate::limits::{MAX_CACHED_LOCKS, MAX_NAMES_PER_MESSAGE, MAX_WAITERS_PER_CLIENT};
use crate::lock::protocol::messages::{Granted, OK, RETRY, Recall, Recalls, SessionId, Term};
use crate::lock::protocol::name::Mode;
use crate::rpc::Encode;
use crate::rpc::protocol::wire::Answer;
use crate::sys::ThreadId;

const THREAD: ThreadId = ThreadId(1);
const OWN: Asker = Asker { token: None, thread: THREAD, is_unread: false };
const WAITING: Waiting = Waiting { thread: THREAD, gets_token: true };
const CALLER: Recipient = Recipient::Thread(WAITING);

// What the tests and the simulation look at.
impl ClientSession {
    /// It remembers nothing but idle cached locks.
    pub fn is_at_rest(&self) -> bool {
        self.ops.is_empty() && !self.ops.has_unconfirmed_release() && self.holds.is_at_rest()
    }

    /// That of the open session, and until when it is valid.
    pub fn id(&self) -> Option<(SessionId, Time)> {
        Some((self.lease().id()?, self.lease().valid_until()))
    }

    /// Above that of every request so far.
    pub fn new_id(&mut self) -> RequestId {
        self.ops.new_id()
    }

    /// Advances, and returns each call with its procedure and arguments.
    pub fn take_calls(&mut self, now: Time) -> Vec<(CallTag, u32, Vec<u8>)> {
        let mut calls = Vec::new();
        self.advance(now, &mut |tag, procedure, arguments: &dyn Encode| {
            let mut bytes = Vec::new();
            arguments.encode(&mut bytes);
            calls.push((tag, procedure, bytes));
        });
        calls
    }
}

/// A session with a lease of a second, whose server is played by the test.
struct Script {
    session: ClientSession,
    now: Time,
    /// Calls that are not yet answered.
    calls: Vec<(CallTag, Message)>,
    /// What the program was told.
    told: Vec<String>,
}

impl Script {
    fn new(cache: bool) -> Self {
        Self::with_lease(Duration::from_secs(1), cache)
    }

    fn with_lease(lease: Duration, cache: bool) -> Self {
        Self::with_patience(lease, Duration::MAX, cache)
    }

    fn with_patience(lease: Duration, patience: Duration, cache: bool) -> Self {
        let profile = Profile { lease: Some(lease), cache, ..Profile::default() };
        let patience = Patience { time: patience, waits_out_outages: true, server_leaves: false };
        let options = SessionOptions { profile, patience, ..SessionOptions::default() };
        let mut session = ClientSession::new(Time::ZERO, options, None, Postponed::new());
        session.expect(Callback::Loss);
        if cache {
            session.expect(Callback::Return);
        }
        session.connect(Time::ZERO, Binding::Extended { term: Term(1) });
        Self { session, now: Time::ZERO, calls: Vec::new(), told: Vec::new() }
    }

    fn holding(cache: bool) -> Self {
        Self::new(cache).hold()
    }

    /// Session 1 has lock 7 in use, under token 10.
    fn hold(self) -> Self {
        let (cache, mut script) = (self.session.lease().caches(), self);
        script.acquire(7).unwrap();
        script.answer(is_open, 1u64);
        script.answer(is_acquire, Granted { token: Token(10), cached: cache });
        assert_eq!(script.told(), ["Token(10)"]);
        script
    }

    fn run<T>(&mut self, input: impl FnOnce(&mut ClientSession, Time) -> T) -> T {
        let result = input(&mut self.session, self.now);
        for (tag, procedure, arguments) in self.session.take_calls(self.now) {
            self.calls.push((tag, Message::parse(procedure, &arguments).unwrap()));
        }
        while let Some(DueCallback { callback, name, .. }) = self.session.next_callback() {
            self.told.push(format!("{} {name}", if callback == Callback::Loss { "lost" } else { "flush" }));
        }
        while let Some((_, recipient, result)) = self.session.next_result() {
            self.told.push(match result {
                _ if recipient.is_nobody() => continue,
                Ok(Done::Token(token)) => format!("Token({token})"),
                Ok(done) => format!("{done:?}"),
                Err(error) if error.is_outage() => error.to_string(),
                Err(error) => format!("{:?}", error.kind()),
            });
        }
        result
    }

    fn acquire(&mut self, id: u64) -> Result<RequestId> {
        self.acquire_within(id, Duration::MAX)
    }

    fn acquire_within(&mut self, id: u64, timeout: Duration) -> Result<RequestId> {
        self.run(|session, now| session.acquire(now, &[(id.into(), Mode::Exclusive)], None, timeout, CALLER))
    }

    fn release(&mut self, id: u64) {
        let release = self.run(|session, now| session.release(now, &[id.into()], OWN, CALLER)).unwrap();
        if !release.to_flush.is_empty() {
            self.run(|session, now| session.give_back(now, &release.to_flush, CALLER)).unwrap();
        }
    }

    fn tick_at(&mut self, millis: u64) {
        self.now = Time::ZERO + Duration::from_millis(millis);
        self.run(ClientSession::tick);
    }

    /// Answers the oldest such call with OK, and returns it.
    #[track_caller]
    fn answer(&mut self, which: fn(&Message) -> bool, result: impl Encode) -> Message {
        self.answer_with(which, OK, result)
    }

    #[track_caller]
    fn answer_with(&mut self, which: fn(&Message) -> bool, status: i32, result: impl Encode) -> Message {
        let index = self.calls.iter().position(|(_, message)| which(message)).expect("no such call");
        let ((tag, message), mut body) = (self.calls.remove(index), Vec::new());
        result.encode(&mut body);
        self.run(|session, now| session.receive(now, tag, Ok(Answer { status, body: &body })));
        message
    }

    fn recall(&mut self, token: Token, broken: bool) {
        let (grants, breakers) = (vec![Recall { name: 7.into(), token, broken }], vec![String::new()]);
        self.answer(|call| matches!(call, Message::Watch { .. }), Recalls { grants, breakers });
    }

    fn begin_exit(&mut self) {
        self.run(|session, now| session.wind_down(now, Time::NEVER));
    }

    fn reconnect(&mut self) {
        self.calls.clear();
        self.run(|session, now| session.connect(now, Binding::Extended { term: Term(2) }));
    }

    fn told(&mut self) -> Vec<String> {
        std::mem::take(&mut self.told)
    }
}

fn is_open(call: &Message) -> bool {
    matches!(call, Message::Open { .. })
}

fn is_acquire(call: &Message) -> bool {
    matches!(call, Message::Acquire { .. })
}

fn is_release(call: &Message) -> bool {
    matches!(call, Message::Release { .. })
}

fn is_close(call: &Message) -> bool {
    matches!(call, Message::Close { .. })
}

fn is_reclaim(call: &Message) -> bool {
    matches!(call, Message::Reclaim { .. })
}

#[test]
fn a_release_whose_server_restarts_completes_and_its_lock_is_not_reclaimed() {
    let mut script = Script::holding(false);
    script.release(7);
    script.reconnect();
    assert_eq!(
        script.answer(is_reclaim, ()),
        Message::Reclaim {
            term: Term(2),
            session: SessionId(1),
            claims: vec![],
            attachments: vec![],
            last: true
        }
    );
    assert_eq!(
        script.answer(is_release, ()),
        Message::Release { session: SessionId(1), grants: [(7.into(), Token(10))].into() }
    );
    assert_eq!(script.told(), ["Released"]);
}

#[test]
fn a_grant_to_an_earlier_session_is_ignored() {
    let mut script = Script::new(false);
    script.acquire(7).unwrap();
    script.answer(is_open, 1u64);
    script.tick_at(800);
    assert_eq!(script.told(), ["Lost"]);

    script.acquire(7).unwrap();
    script.answer(is_open, 2u64);
    let first = script.answer(is_acquire, Granted { token: Token(10), cached: false });
    assert!(matches!(first, Message::Acquire { session: SessionId(1), .. }) && script.told().is_empty());
    script.answer(is_acquire, Granted { token: Token(11), cached: false });
    assert_eq!(script.told(), ["Token(11)"]);
}

#[test]
fn a_lease_counts_from_when_its_renewal_was_sent() {
    let mut script = Script::holding(false);
    script.tick_at(200);
    script.tick_at(700);
    script.answer(|call| matches!(call, Message::Renew { .. }), ());
    script.tick_at(999);
    assert!(script.told().is_empty());
    script.tick_at(1000);
    assert_eq!(script.told(), ["lost 7"]);
}

#[test]
fn a_recall_that_overtakes_its_grant_keeps_the_lock_out_of_the_cache() {
    let mut script = Script::new(true);
    script.acquire(7).unwrap();
    script.answer(is_open, 1u64);
    script.recall(Token(10), false);
    script.answer(is_acquire, Granted { token: Token(10), cached: true });
    script.release(7);
    script.answer(is_release, ());
    assert_eq!(script.told(), ["Token(10)", "Released"]);
}

#[test]
fn a_break_that_overtakes_an_upgrade_fails_it_and_frees_the_lock_after_the_callback() {
    let (mut script, name) = (Script::new(false), Name::from(7));
    let shared = [(name.clone(), Mode::Shared)];
    script.run(|session, now| session.acquire(now, &shared, None, Duration::MAX, CALLER)).unwrap();
    script.answer(is_open, 1u64);
    script.answer(is_acquire, Granted { token: Token(10), cached: false });
    script.run(|session, now| session.upgrade(now, (&name, Token(10)), Duration::MAX, CALLER)).unwrap();
    script.recall(Token(11), true);
    script.answer(is_acquire, Granted { token: Token(11), cached: false });
    assert_eq!(script.told(), ["Token(10)", "lost 7", "Lost"]);
    assert_eq!(
        script.session.holds().losses().find(&name, Some(Token(10))).map(Loss::cause),
        Some(LossCause::Broken)
    );
    assert!(!script.calls.iter().any(|(_, call)| is_release(call)));

    script.run(|session, now| session.give_back(now, &[(name.clone(), Token(10))], CALLER)).unwrap();
    let frees_the_upgrade = |call: &Message| matches!(call, Message::Release { grants, .. } if grants.contains(&(7.into(), Token(11))));
    script.answer(frees_the_upgrade, ());
}

#[test]
fn a_lock_that_is_lost_or_broken_during_its_flush_is_reported_once() {
    for broken in [false, true] {
        let mut script = Script::holding(true);
        script.release(7);
        script.recall(Token(10), false);
        if broken {
            script.recall(Token(10), true);
            assert_eq!(script.told, ["flush 7", "lost 7"]);
        }
        script.tick_at(800);
        assert_eq!(script.told(), ["flush 7", "lost 7"]);
    }
}

#[test]
fn closing_completes_a_release_in_flight_and_opens_no_session_for_it() {
    let mut script = Script::holding(false);
    script.release(7);
    script.reconnect();
    script.run(|session, now| session.end(now, EndCause::Closed));
    script.answer(|call| matches!(call, Message::Close { session: SessionId(1) }), ());
    assert_eq!(script.told(), ["Released"]);
    assert!(!script.session.lease().needs_server());
}

#[test]
fn an_unanswered_close_is_sent_again_to_the_next_server() {
    let mut script = Script::holding(false);
    script.release(7);
    script.answer(is_release, ());
    script.tick_at(600);
    script.answer(|call| matches!(call, Message::Renew { .. }), ());
    script.tick_at(1000);
    assert_eq!(script.calls.last().unwrap().1, Message::Close { session: SessionId(1) });
    script.reconnect();
    script.answer(|call| matches!(call, Message::Close { session: SessionId(1) }), ());
    assert!(!script.session.lease().needs_server());
}

#[test]
fn a_long_lease_is_renewed_as_often_as_the_default_one() {
    let mut script = Script::with_lease(Duration::from_secs(3600), false);
    script.acquire(7).unwrap();
    script.answer(is_open, 1u64);
    script.tick_at(2000);
    assert_eq!(script.calls.last().unwrap().1, Message::Renew { session: SessionId(1) });
}

#[test]
fn the_oldest_cached_lock_goes_back_at_the_limit_and_the_rest_are_reclaimed_in_parts() {
    let mut script = Script::holding(true);
    script.release(7);
    for id in (100..).take(MAX_CACHED_LOCKS) {
        script.acquire(id).unwrap();
        script.answer(is_acquire, Granted { token: Token(id), cached: true });
        script.release(id);
    }
    let flushes: Vec<_> = script.told().into_iter().filter(|told| told.starts_with("flush")).collect();
    assert_eq!(flushes, ["flush 7"]);

    script.reconnect();
    let mut unclaimed = MAX_CACHED_LOCKS + 1;
    while unclaimed > 0 {
        let Message::Reclaim { claims, last, .. } = script.answer(is_reclaim, ()) else { unreachable!() };
        unclaimed -= claims.len();
        assert!(claims.len() <= MAX_NAMES_PER_MESSAGE && last == (unclaimed == 0));
    }
}

#[test]
fn a_request_past_the_limit_is_refused_and_a_release_still_goes_out() {
    let mut script = Script::holding(false);
    for _ in 0..MAX_WAITERS_PER_CLIENT {
        script.acquire(7).unwrap();
    }
    assert_eq!(script.acquire(7).err().map(|error| error.kind()), Some(ErrorKind::Limit));
    script.release(7);
    script.answer(is_release, ());
    assert_eq!(script.told(), ["Released"]);
}
