//! Tokens and the date, with a client that is faster than the clock.

use std::sync::Arc;
use std::time::Duration;

use crate::lock::protocol::messages::{Message, Profile, RequestNumber, SessionId, Term};
use crate::lock::protocol::name::{Grants, Mode, Token};
use crate::lock::server::manager::{Beginning, Effect, LockManager, Outcome};
use crate::lock::server::store::Snapshot;
use crate::rpc::protocol::wire::{Lane, Xid};
use crate::rpc::server::reply_cache::{CallId, Caller};
use crate::sys::Time;

const DATE: u64 = 1_800_000_000_000_000;

/// Time passes only while the manager waits for it.
struct Race {
    manager: LockManager,
    now: Time,
    calls: u32,
}

impl Race {
    fn new(date: u64, stored: Option<Snapshot>) -> Self {
        let manager = LockManager::new(
            Time::ZERO,
            Beginning { term: Term(1), token_floor: Token(date), stored, ..Beginning::default() },
        );
        Self { manager, now: Time::ZERO, calls: 0 }
    }

    fn micros(&self) -> u64 {
        (self.now - Time::ZERO).as_micros() as u64
    }

    fn ask(&mut self, message: Message) -> Outcome {
        self.calls += 1;
        let call = CallId { caller: Caller::for_test(1), lane: Lane(0), xid: Xid(self.calls) };
        self.manager.hear(self.now, call, &Arc::default(), message);
        for _ in 0..10 {
            while let Some(effect) = self.manager.next_effect() {
                match effect {
                    Effect::Reply { result, .. } => return result,
                    Effect::Store(_) => self.manager.end_write(Ok(1)),
                    _ => {}
                }
            }
            self.now = self.now.max(self.manager.next_deadline());
            assert!(self.now < Time::ZERO + Duration::from_secs(1), "grants have stopped");
            self.manager.tick(self.now, self.now);
        }
        panic!("the manager wakes too early, again and again");
    }

    /// Each grant's token, and the microsecond in which it was made.
    fn pairs(&mut self, count: u64) -> Vec<(u64, u64)> {
        let profile = Box::new(Profile { lease: Some(Duration::from_secs(10)), ..Profile::default() });
        let Outcome::Number(session) = self.ask(Message::Open { file: None, term: Term(1), profile }) else {
            panic!("no session")
        };
        let (mut grants, mut releases) = (Vec::new(), Grants::new());
        for request in 0..count {
            let (locks, is_try) = ([(7.into(), Mode::Exclusive)].into(), request % 2 == 0);
            let acquire = Message::Acquire {
                session: SessionId(session),
                request: RequestNumber(request),
                is_try,
                locks,
                releases,
                terms: None,
            };
            let Outcome::Granted(granted) = self.ask(acquire) else { panic!("no grant") };
            releases = [(7.into(), granted.token)].into();
            grants.push((granted.token.0, self.micros()));
        }
        grants
    }
}

#[test]
fn no_token_runs_ahead_of_the_date_so_they_rise_through_a_restart_with_nothing_stored() {
    for stored in [None, Some(Snapshot::default())] {
        let mut race = Race::new(DATE, stored);
        let grants = race.pairs(1000);
        assert!(grants.iter().all(|&(token, micros)| token == DATE + micros));
        let after_restart = Race::new(DATE + race.micros() + 1, None).pairs(1);
        assert!(after_restart[0].0 > grants[999].0);
    }
}

#[test]
fn with_the_date_set_back_grants_go_on_and_let_it_catch_up() {
    let ceiling = DATE + 86_400_000_000;
    let mut race = Race::new(DATE, Some(Snapshot { token_ceiling: Token(ceiling), ..Snapshot::default() }));
    let grants = race.pairs(70_000);
    assert_eq!(grants[0], (ceiling + 1, 0));
    let [(earlier, then), (later, now)] = [grants[69_000], grants[69_990]];
    assert_eq!(15 * (now - then), 16 * (later - earlier));
}
