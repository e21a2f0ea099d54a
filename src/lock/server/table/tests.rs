use proptest::prelude::*;
use proptest::sample::{Index, subsequence};

use super::*;
use crate::lock::protocol::name::{Locks, Mode, Token};
use crate::rpc::protocol::wire::{Lane, Xid};
use crate::rpc::server::reply_cache::{CallId, Caller, ServiceTicket};
use crate::sys::Time;

const NOW: Time = Time::ZERO;

#[derive(Clone, Debug)]
enum Step {
    Ask(Vec<(u64, bool)>),
    Release(Index),
    Withdraw(Index),
    LeaveOrReturn(Index),
    /// One step of the work that is left.
    Work,
    Settle,
}

/// The table, and beside it what its steps say. Each request has its own owner, in arrival order.
struct Model {
    table: Table,
    waiting: BTreeMap<u32, (WaiterId, Locks)>,
    absent: BTreeSet<u32>,
    holding: Vec<(u32, Token, Locks)>,
    arrivals: u32,
    next_token: Token,
    token_limit: Token,
}

fn conflict(these: &Locks, those: &Locks) -> bool {
    let exclusive = |modes: [&Mode; 2]| modes.contains(&&Mode::Exclusive);
    these
        .iter()
        .any(|(name, mode)| those.iter().any(|(other, theirs)| name == other && exclusive([mode, theirs])))
}

impl Model {
    fn new(token_limit: Token) -> Self {
        let (table, waiting, absent, holding) = Default::default();
        Self { table, waiting, absent, holding, arrivals: 0, next_token: Token(1), token_limit }
    }

    fn ask(&mut self, wanted: &[(u64, bool)]) {
        let mode = |shared| if shared { Mode::Shared } else { Mode::Exclusive };
        let locks: Locks = wanted.iter().map(|&(id, shared)| (id.into(), mode(shared))).collect();
        self.arrivals += 1;
        let waiter = Waiter {
            owner: OwnerKey(self.arrivals),
            call: CallId { caller: Caller::for_test(1), lane: Lane(0), xid: Xid(self.arrivals) },
            ticket: ServiceTicket(self.arrivals.into()),
            request: Default::default(),
            locks: locks.clone(),
            terms: None,
            is_try: false,
            awaits_pins: false,
            since: NOW,
        };
        if self.may_grant() && self.table.admits(&waiter) {
            self.waiting.insert(self.arrivals, (WaiterId::LAST, locks));
            self.grant(&waiter);
        } else {
            let (id, _) = self.table.add_waiter(waiter);
            self.table.resume(id);
            self.waiting.insert(self.arrivals, (id, locks));
        }
    }

    fn may_grant(&self) -> bool {
        self.next_token < self.token_limit
    }

    fn release(&mut self, index: usize) {
        let (owner, token, locks) = self.holding.remove(index);
        for (name, _) in &locks {
            assert!(self.table.remove(OwnerKey(owner), name, token).is_some());
        }
    }

    fn set_absent(&mut self, owner: u32, absent: bool) {
        if absent {
            self.absent.insert(owner);
            self.table.suspend(self.waiting[&owner].0);
        } else {
            self.absent.remove(&owner);
            self.table.resume(self.waiting[&owner].0);
        }
    }

    fn take(&mut self, step: Step) {
        let waiters: Vec<_> = self.waiting.keys().copied().collect();
        match step {
            Step::Ask(wanted) => self.ask(&wanted),
            Step::Release(which) if !self.holding.is_empty() => self.release(which.index(self.holding.len())),
            Step::Withdraw(which) if !waiters.is_empty() => {
                let (id, _) = self.waiting.remove(which.get(&waiters)).unwrap();
                assert_eq!(self.table.withdraw(id).owner, OwnerKey(*which.get(&waiters)));
            }
            Step::LeaveOrReturn(which) if !waiters.is_empty() => {
                let owner = *which.get(&waiters);
                self.set_absent(owner, !self.absent.contains(&owner));
            }
            Step::Work => self.work(),
            Step::Settle => self.settle(),
            _ => {}
        }
    }

    /// First come, first served: nothing held, and nobody present who came earlier, is in the way.
    fn is_due(&self, owner: u32) -> bool {
        let earlier = self.waiting.range(..owner).filter(|(owner, _)| !self.absent.contains(owner));
        let mut others =
            earlier.map(|(_, (_, locks))| locks).chain(self.holding.iter().map(|(.., locks)| locks));
        !self.absent.contains(&owner) && !others.any(|locks| conflict(locks, &self.waiting[&owner].1))
    }

    fn work(&mut self) {
        match self.table.step(self.may_grant(), &mut 0) {
            None => {}
            Some(Task::Grant(id)) => {
                let waiter = self.table.withdraw(id);
                self.grant(&waiter);
            }
            Some(task) => panic!("unexpected {task:?}"),
        }
    }

    fn settle(&mut self) {
        while self.table.has_changed_lock() || (self.table.has_ready_waiter() && self.may_grant()) {
            self.work();
        }
    }

    fn grant(&mut self, waiter: &Waiter) {
        let (OwnerKey(owner), token) = (waiter.owner, self.next_token);
        assert!(self.is_due(owner) && self.may_grant(), "{waiter:?} was served out of turn");
        self.next_token.0 += 1;
        for (name, mode) in &waiter.locks {
            self.table.insert(name, Hold::new(NOW, waiter.owner, token, *mode));
        }
        self.holding.push((owner, token, self.waiting.remove(&owner).unwrap().1));
    }

    fn holders(&mut self) -> Vec<u32> {
        self.settle();
        self.holding.iter().map(|(owner, ..)| *owner).collect()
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
        3 => Just(Step::Work),
        3 => Just(Step::Settle),
    ];
    prop::collection::vec(step, 0..60)
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn a_request_gets_all_its_locks_as_soon_as_it_is_due_and_none_before(steps in steps()) {
        let mut model = Model::new(Token(u64::MAX));
        for step in steps {
            let settles = matches!(step, Step::Settle);
            model.take(step);
            prop_assert!(!settles || model.waiting.keys().all(|&owner| !model.is_due(owner)));
            let granted: usize = model.holding.iter().map(|(.., locks)| locks.len()).sum();
            prop_assert_eq!(model.table.totals().holds, granted);
        }
    }

    #[test]
    fn requests_that_name_their_locks_in_any_order_never_deadlock(steps in steps()) {
        let mut model = Model::new(Token(u64::MAX));
        for step in steps {
            model.take(step);
        }
        while let Some(owner) = model.waiting.keys().copied().find(|owner| model.absent.contains(owner)) {
            model.set_absent(owner, false);
        }
        model.settle();
        while !model.holding.is_empty() {
            model.release(0);
            model.settle();
        }
        prop_assert!(model.waiting.is_empty() && model.table.is_empty());
    }
}

#[test]
fn a_writer_is_not_starved_by_readers_that_come_after_it() {
    let mut model = Model::new(Token(u64::MAX));
    for shared in [true, false, true, true] {
        model.ask(&[(7, shared)]);
    }
    assert_eq!(model.holders(), [1]);
    model.release(0);
    assert_eq!(model.holders(), [2]);
    model.release(0);
    assert_eq!(model.holders(), [3, 4]);
}

#[test]
fn an_absent_waiter_is_passed_over_and_keeps_its_place() {
    let mut model = Model::new(Token(u64::MAX));
    for _ in 0..4 {
        model.ask(&[(7, false)]);
    }
    model.set_absent(2, true);
    model.release(0);
    assert_eq!(model.holders(), [3]);
    model.set_absent(2, false);
    model.release(0);
    assert_eq!(model.holders(), [2]);
}

#[test]
fn waiters_that_lack_only_a_token_are_served_in_order() {
    let mut model = Model::new(Token(3));
    for id in 1..=4 {
        model.ask(&[(id, false)]);
    }
    assert_eq!(model.holders(), [1, 2]);
    model.token_limit = Token(4);
    assert_eq!(model.holders(), [1, 2, 3]);
}

#[test]
fn the_holders_of_a_lock_stay_in_order_of_age_however_many_they_are() {
    let mut random = fastrand::Rng::with_seed(1);
    for count in 1..40 {
        let (mut table, name, owner) = (Table::default(), Name::from("a"), OwnerKey(7));
        let mut tokens = Vec::from_iter(0..count);
        random.shuffle(&mut tokens);
        for &token in &tokens {
            let hold = || Hold { usage: Usage::Cached, ..Hold::new(NOW, owner, Token(token), Mode::Shared) };
            assert!(table.lock(&name).can_restore(&hold()));
            table.insert(&name, hold());
            assert!(!table.lock(&name).can_restore(&hold()));
        }
        while let Some(token) = tokens.pop() {
            let holders = table.lock(&name).holders();
            let listed = Vec::from_iter(holders.after(None).map(|hold| hold.token));
            assert!(
                listed.len() > 1 || matches!(holders, holders::Holders::One(_)),
                "it keeps a crowd's memory"
            );
            assert!(listed.is_sorted() && listed.len() == tokens.len() + 1 && holders.in_use_count() == 0);
            assert_eq!(holders.first_cached(), Some(listed[0]));
            let hold = table.remove(owner, &name, Token(token)).unwrap();
            table.insert(&name, Hold { usage: Usage::InUse, ..hold });
            assert_eq!(table.lock(&name).holders().in_use_count(), 1);
            let removed =
                [OwnerKey(8), owner, owner].map(|owner| table.remove(owner, &name, Token(token)).is_some());
            assert_eq!(removed, [false, true, false]);
        }
        assert!(table.is_empty());
    }
}

/// The memory for a held lock rests on this.
#[test]
fn a_lone_holder_takes_no_more_room_than_its_hold() {
    assert_eq!(size_of::<holders::Holders>(), size_of::<Hold>());
    assert_eq!(size_of::<Hold>(), 32);
}
