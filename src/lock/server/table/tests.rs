use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::{Index, subsequence};

use super::*;
use crate::rpc::server::reply_cache::Caller;

const NOW: Time = Time::ZERO;

#[derive(Clone, Debug)]
enum Step {
    Ask(Vec<(u64, bool)>),
    Release(Index),
    Withdraw(Index),
    LeaveOrReturn(Index),
}

/// The table, and beside it what its events say. Each request has its own owner, in arrival order.
struct Model {
    table: Table,
    waiting: BTreeMap<OwnerId, (Option<WaiterId>, Locks)>,
    absent: BTreeSet<OwnerId>,
    holding: Vec<(OwnerId, Locks)>,
    arrivals: OwnerId,
    last_token: Token,
}

fn conflict(these: &Locks, those: &Locks) -> bool {
    let exclusive = |modes: [&Mode; 2]| modes.contains(&&Mode::Exclusive);
    these
        .iter()
        .any(|(name, mode)| those.iter().any(|(other, theirs)| name == other && exclusive([mode, theirs])))
}

impl Model {
    fn new(token_limit: Token) -> Self {
        let mut table = Table::new(1);
        table.raise_token_limit(NOW, token_limit);
        table.thaw(NOW);
        let (waiting, absent, holding) = Default::default();
        Self { table, waiting, absent, holding, arrivals: 0, last_token: 0 }
    }

    fn ask(&mut self, wanted: &[(u64, bool)]) {
        let mode = |shared| if shared { Mode::Shared } else { Mode::Exclusive };
        let locks: Locks = wanted.iter().map(|&(id, shared)| (id.into(), mode(shared))).collect();
        self.arrivals += 1;
        let waiter = Waiter {
            owner: self.arrivals,
            call: CallId { caller: Caller::Client(1), lane: 0, xid: self.arrivals },
            request: None,
            locks: locks.clone(),
            is_try: false,
            may_cache: false,
            since: NOW,
            holdup: Holdup::default(),
        };
        self.waiting.insert(self.arrivals, (self.table.submit(NOW, waiter), locks));
        self.take_grants();
    }

    fn release(&mut self, index: usize) {
        let (owner, locks) = self.holding.remove(index);
        for (name, _) in &locks {
            assert!(self.table.release(NOW, name, |hold| hold.owner == owner).is_some());
        }
        self.take_grants();
    }

    fn set_absent(&mut self, owner: OwnerId, absent: bool) {
        _ = if absent { self.absent.insert(owner) } else { self.absent.remove(&owner) };
        self.table.change_holdup(NOW, self.waiting[&owner].0.unwrap(), |holdup| holdup.absent = absent);
        self.take_grants();
    }

    fn take(&mut self, step: Step) {
        let waiters: Vec<_> = self.waiting.keys().copied().collect();
        match step {
            Step::Ask(wanted) => self.ask(&wanted),
            Step::Release(which) if !self.holding.is_empty() => self.release(which.index(self.holding.len())),
            Step::Withdraw(which) if !waiters.is_empty() => {
                let (id, _) = self.waiting.remove(which.get(&waiters)).unwrap();
                assert_eq!(self.table.withdraw(NOW, id).len(), 1);
                self.take_grants();
            }
            Step::LeaveOrReturn(which) if !waiters.is_empty() => {
                let owner = *which.get(&waiters);
                self.set_absent(owner, !self.absent.contains(&owner));
            }
            _ => {}
        }
    }

    /// First come, first served: nothing held, and nobody present who came earlier, is in the way.
    fn is_due(&self, owner: OwnerId) -> bool {
        let earlier = self.waiting.range(..owner).filter(|(owner, _)| !self.absent.contains(owner));
        let mut others =
            earlier.map(|(_, (_, locks))| locks).chain(self.holding.iter().map(|(_, locks)| locks));
        !self.absent.contains(&owner) && !others.any(|locks| conflict(locks, &self.waiting[&owner].1))
    }

    fn take_grants(&mut self) {
        while let Some(event) = self.table.events.pop_front() {
            let Event::Granted { waiter, granted, .. } = event else { panic!("unexpected {event:?}") };
            assert!(self.is_due(waiter.owner), "{waiter:?} was served out of turn");
            assert!(granted.token > std::mem::replace(&mut self.last_token, granted.token));
            self.holding.push((waiter.owner, self.waiting.remove(&waiter.owner).unwrap().1));
        }
    }

    fn holders(&self) -> Vec<OwnerId> {
        self.holding.iter().map(|(owner, _)| *owner).collect()
    }
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let names = subsequence(vec![1, 2, 3, 4], 1..=3).prop_shuffle();
    let ask = (names, any::<[bool; 3]>())
        .prop_map(|(ids, shared)| Step::Ask(ids.into_iter().zip(shared).collect()));
    let step = prop_oneof![
        4 => ask,
        3 => any::<Index>().prop_map(Step::Release),
        1 => any::<Index>().prop_map(Step::Withdraw),
        2 => any::<Index>().prop_map(Step::LeaveOrReturn),
    ];
    prop::collection::vec(step, 0..40)
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn a_request_gets_all_its_locks_as_soon_as_it_is_due_and_none_before(steps in steps()) {
        let mut model = Model::new(Token::MAX);
        for step in steps {
            model.take(step);
            prop_assert!(model.waiting.keys().all(|&owner| !model.is_due(owner)));
            let granted: usize = model.holding.iter().map(|(_, locks)| locks.len()).sum();
            prop_assert_eq!(model.table.holds_of(|_| true).len(), granted);
        }
    }

    #[test]
    fn requests_that_name_their_locks_in_any_order_never_deadlock(steps in steps()) {
        let mut model = Model::new(Token::MAX);
        steps.into_iter().for_each(|step| model.take(step));
        while let Some(owner) = model.waiting.keys().copied().find(|owner| model.absent.contains(owner)) {
            model.set_absent(owner, false);
        }
        while !model.holding.is_empty() {
            model.release(0);
        }
        prop_assert!(model.waiting.is_empty() && model.table.is_empty());
    }
}

#[test]
fn a_writer_is_not_starved_by_readers_that_come_after_it() {
    let mut model = Model::new(Token::MAX);
    [true, false, true, true].into_iter().for_each(|shared| model.ask(&[(7, shared)]));
    assert_eq!(model.holders(), [1]);
    model.release(0);
    assert_eq!(model.holders(), [2]);
    model.release(0);
    assert_eq!(model.holders(), [3, 4]);
}

#[test]
fn an_absent_waiter_is_passed_over_and_keeps_its_place() {
    let mut model = Model::new(Token::MAX);
    (0..4).for_each(|_| model.ask(&[(7, false)]));
    model.set_absent(2, true);
    model.release(0);
    assert_eq!(model.holders(), [3]);
    model.set_absent(2, false);
    model.release(0);
    assert_eq!(model.holders(), [2]);
}

#[test]
fn grants_wait_for_tokens_that_a_crash_could_not_issue_again() {
    let mut model = Model::new(3);
    (1..=4).for_each(|id| model.ask(&[(id, false)]));
    assert_eq!(model.holders(), [1, 2]);
    model.table.raise_token_limit(NOW, 4);
    model.take_grants();
    assert_eq!(model.holders(), [1, 2, 3]);
}

#[test]
fn the_bound_for_a_break_stays_within_the_tokens_that_are_stored() {
    let mut table = Model::new(3).table;
    let bounds = [(); 3].map(|()| {
        table.take_token();
        table.token_bound()
    });
    assert_eq!(bounds, [2, 3, 3]);
}
