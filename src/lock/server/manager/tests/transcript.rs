//! Plays a race that is written as lines of `t=MILLISECONDS what happens => the answers`.
//!
//! Clients are single letters, and their leases last a second. A client names the grant that it
//! last had of a lock, even one that it has released.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::ErrorKind;
use crate::lock::protocol::messages::{Message, NOENT, OK, Profile, RETRY, RequestNumber, SessionId, Term};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::Terms;
use crate::lock::server::manager::{Beginning, Effect, LockManager, Outcome};
use crate::lock::server::store::{Change, Date, Snapshot};
use crate::rpc::protocol::wire::{Lane, Xid};
use crate::rpc::server::reply_cache::{CallId, Caller};
use crate::sys::Time;

struct Player {
    manager: LockManager,
    term: Term,
    store: Snapshot,
    store_stalled: bool,
    unwritten: Vec<Change>,
    sessions: BTreeMap<char, SessionId>,
    tokens: BTreeMap<(char, Name), Token>,
    /// Indexed by xid.
    calls: Vec<(char, Message)>,
}

#[track_caller]
pub fn play(transcript: &str) {
    let mut player = Player {
        manager: LockManager::new(
            Time::ZERO,
            Beginning { term: Term(1), stored: Some(Snapshot::default()), ..Beginning::default() },
        ),
        term: Term(1),
        store: Snapshot::default(),
        store_stalled: false,
        unwritten: Vec::new(),
        sessions: BTreeMap::new(),
        tokens: BTreeMap::new(),
        calls: Vec::new(),
    };
    for line in transcript.trim().lines() {
        let (happening, expected) = line.split_once("=>").unwrap_or((line, ""));
        let words: Vec<_> = happening.split_whitespace().collect();
        let now = Time::ZERO + Duration::from_millis(words[0].trim_start_matches("t=").parse().unwrap());
        player.act(now, &words[1..]);
        assert_eq!(player.answers(now).join("; "), expected.trim(), "at: {}", line.trim());
    }
}

fn date_at(now: Time) -> Date {
    Date { micros: (now - Time::ZERO).as_micros() as u64 }
}

impl Player {
    fn act(&mut self, now: Time, words: &[&str]) {
        match words {
            ["tick"] => self.manager.tick(now, now),
            ["store", "fails"] => {
                self.store_stalled = true;
                self.manager.end_write(Err(ErrorKind::Store.into()));
            }
            ["store", state] => self.store_stalled = *state == "stalls",
            ["restart"] => {
                self.store.advance_to(date_at(now));
                (self.term, self.store_stalled, self.unwritten) = (Term(self.term.0 + 1), false, Vec::new());
                self.manager = LockManager::new(
                    now,
                    Beginning { term: self.term, stored: Some(self.store.clone()), ..Beginning::default() },
                );
            }
            [client, request @ ..] => {
                let client = client.parse().unwrap();
                let message = self.message(client, request);
                let call = CallId {
                    caller: Caller::for_test(client as u32),
                    lane: Lane(0),
                    xid: Xid(self.calls.len() as u32),
                };
                self.calls.push((client, message.clone()));
                self.manager.hear(now, call, &Arc::default(), message);
            }
            [] => unreachable!("a line says what happens"),
        }
    }

    fn message(&self, client: char, request: &[&str]) -> Message {
        let (term, session) = (self.term, self.sessions.get(&client).copied().unwrap_or(SessionId(0)));
        let token = |name: &str| self.tokens[&(client, name.into())];
        let reclaim = |term, names: &[&str], last| {
            let claims = names.iter().map(|&name| (name.into(), Mode::Exclusive, token(name))).collect();
            Message::Reclaim { term, session, claims, attachments: vec![], last }
        };
        let open = |term| {
            let profile = Profile { lease: Some(Duration::from_secs(1)), ..Profile::default() };
            Message::Open { file: None, term, profile: Box::new(profile) }
        };
        match *request {
            ["open"] => open(term),
            ["open", "unleased"] => Message::Open { file: None, term, profile: Box::default() },
            ["stale", "open"] => open(Term(term.0 - 1)),
            ["reclaim", "some", ref names @ ..] => reclaim(term, names, false),
            ["reclaim", ref names @ ..] => reclaim(term, names, true),
            ["stale", "reclaim", ref names @ ..] => reclaim(Term(term.0 - 1), names, true),
            ["renew"] => Message::Renew { session },
            ["watch"] => Message::Watch { session },
            ["acquire", name] => {
                let locks = [(name.into(), Mode::Exclusive)].into();
                Message::Acquire {
                    session,
                    request: RequestNumber(self.calls.len() as u64),
                    is_try: false,
                    locks,
                    releases: Default::default(),
                    terms: None,
                }
            }
            ["release", name] => Message::Release { session, grants: [(name.into(), token(name))].into() },
            ["release", name, "and", "its", "next", "grant"] => {
                let grants = [token(name), token(name) + 1].map(|token| (name.into(), token));
                Message::Release { session, grants: grants.into_iter().collect() }
            }
            ["classic", "acquire", lid] => Message::ClassicAcquire { clt: 1, lid: lid.parse().unwrap() },
            ["try", name] => {
                let locks = [(name.into(), Mode::Exclusive)].into();
                Message::Acquire {
                    session,
                    request: RequestNumber(self.calls.len() as u64),
                    is_try: true,
                    locks,
                    releases: Default::default(),
                    terms: None,
                }
            }
            ["acquire", name, limit @ ("at_least" | "at_most"), millis] => {
                let time = Duration::from_millis(millis.parse().unwrap());
                let terms = match limit {
                    "at_least" => Terms { at_least: time, fails_on_deadlock: true, ..Terms::default() },
                    _ => Terms { at_most: Some(time), ..Terms::default() },
                };
                let Message::Acquire { request, locks, releases, .. } =
                    self.message(client, &["acquire", name])
                else {
                    unreachable!("it is an acquire")
                };
                Message::Acquire {
                    session,
                    request,
                    is_try: false,
                    locks,
                    releases,
                    terms: Some(Box::new(terms)),
                }
            }
            ["cancel"] => {
                let is_meant = |(who, message): &(char, Message)| {
                    *who == client && matches!(message, Message::Acquire { .. })
                };
                Message::Cancel {
                    session,
                    request: RequestNumber(self.calls.iter().rposition(is_meant).unwrap() as u64),
                }
            }
            ["close"] => Message::Close { session },
            ["evict", other] => Message::Evict { session: self.sessions[&other.parse().unwrap()] },
            ["break", name] => Message::Break { name: name.into(), below: Some(Token(u64::MAX)) },
            _ => unreachable!("no such request: {request:?}"),
        }
    }

    fn answers(&mut self, now: Time) -> Vec<String> {
        let mut answers = Vec::new();
        loop {
            let (call, answer) = match self.manager.next_effect() {
                Some(Effect::Reply { call, status, result }) => (call, self.hear(call, status, result)),
                Some(Effect::Fail { call, error }) => (call, format!("fails with {:?}", error.kind())),
                Some(Effect::Store(mut change)) => {
                    change.set_date(date_at(now));
                    self.unwritten.push(change);
                    continue;
                }
                Some(_) => continue,
                None if self.manager.next_deadline() == Time::ZERO => {
                    // Only a line that says so lets a time run out.
                    self.manager.tick(now, Time::ZERO);
                    continue;
                }
                None if self.store_stalled || self.unwritten.is_empty() => return answers,
                None => {
                    for change in &self.unwritten {
                        self.store.apply(change);
                    }
                    self.manager.end_write(Ok(std::mem::take(&mut self.unwritten).len()));
                    continue;
                }
            };
            answers.push(format!("{} {answer}", self.calls[call.xid.0 as usize].0));
        }
    }

    fn hear(&mut self, call: CallId, status: i32, result: Outcome) -> String {
        let (client, message) = &self.calls[call.xid.0 as usize];
        match (message, status, result) {
            (Message::Acquire { locks, .. }, OK, Outcome::Granted(granted)) => {
                assert!(self.tokens.values().all(|&earlier| earlier < granted.token), "a token did not rise");
                self.tokens.insert((*client, locks[0].0.clone()), granted.token);
                format!("gets {}", locks[0].0)
            }
            (Message::ClassicAcquire { lid, .. }, OK, _) => format!("gets {lid}"),
            (Message::Open { .. }, OK, Outcome::Number(session)) => {
                self.sessions.insert(*client, SessionId(session));
                "ok".into()
            }
            (_, OK, Outcome::Recalls(recalls)) => format!("must give up {}", recalls.grants[0].name),
            (_, OK, Outcome::Renewed) => "renewed".into(),
            (_, OK, _) => "ok".into(),
            (_, RETRY, Outcome::Outage(Some(_))) => "meets an outage".into(),
            (_, RETRY, _) => "not now".into(),
            (_, NOENT, _) => "refused".into(),
            other => unreachable!("unexpected answer: {other:?}"),
        }
    }
}
