//! When a standby may take over: a state machine over what it reads in the leader key.

use std::time::Duration;

use crate::rpc::protocol::marshal::wire_struct;
use crate::sys::Time;

/// How long one write lets a server serve. Servers must agree on it, so it is part of the format.
pub const TENURE: Duration = Duration::from_secs(3);
/// A tenure, by a clock that runs up to a tenth faster than the leader's.
const TAKEOVER_DELAY: Duration = Duration::from_millis(TENURE.as_millis() as u64 * 11 / 10);

wire_struct! {
    /// The value of the leader key.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Leader {
        /// Counts terms.
        pub epoch: u64,
        /// Counts the writes of all terms.
        pub sequence: u64,
        /// Random, so that no write is taken for another attempt at the same step.
        pub stamp: u64,
        /// Random for each run of a server.
        pub server: u64,
        /// It has stopped serving.
        pub resigned: bool,
        pub address: String,
    }
}

impl Leader {
    pub fn renewed(&self, stamp: u64) -> Self {
        Self { sequence: self.sequence + 1, stamp, ..self.clone() }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    TakeOver,
    /// The store has lost writes, so its roster may lack clients that hold locks.
    WentBack,
}

pub struct Candidate {
    server: u64,
    address: String,
    highest_sequence: u64,
    /// The last value read, and when it was first read.
    seen: Option<(Option<Leader>, Time)>,
}

impl Candidate {
    pub fn new(server: u64, address: String) -> Self {
        Self { server, address, highest_sequence: 0, seen: None }
    }

    /// `now` is after the read returned, and so after the value's writer began to count.
    /// This server must not be serving.
    pub fn observe(&mut self, now: Time, leader: Option<&Leader>) -> Verdict {
        let sequence = leader.map_or(0, |leader| leader.sequence);
        if sequence < self.highest_sequence {
            return Verdict::WentBack;
        }
        self.highest_sequence = sequence;
        self.seen.take_if(|(seen, _)| seen.as_ref() != leader);
        let since = self.seen.get_or_insert_with(|| (leader.cloned(), now)).1;
        // A missing key is waited out too: it may have been deleted under a server that still serves.
        let vacant = leader.is_some_and(|leader| leader.resigned || self.is_own(leader));
        if vacant || now - since >= TAKEOVER_DELAY { Verdict::TakeOver } else { Verdict::Wait }
    }

    /// The value with which this server succeeds `last`.
    pub fn claim(&self, last: Option<&Leader>, stamp: u64) -> Leader {
        let (epoch, sequence) = last.map_or((1, 1), |last| (last.epoch + 1, last.sequence + 1));
        Leader { epoch, sequence, stamp, server: self.server, resigned: false, address: self.address.clone() }
    }

    pub fn is_own(&self, leader: &Leader) -> bool {
        leader.server == self.server
    }

    pub fn wrote(&mut self, leader: &Leader) {
        self.highest_sequence = leader.sequence;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(millis: u64) -> Time {
        Time::ZERO + Duration::from_millis(millis)
    }

    fn candidate(server: u64) -> Candidate {
        Candidate::new(server, format!("host{server}:7749"))
    }

    #[test]
    fn each_renewal_starts_the_wait_again() {
        let (first, mut standby) = (candidate(1).claim(None, 0), candidate(2));
        let second = first.renewed(1);
        assert_eq!(standby.observe(at(0), Some(&first)), Verdict::Wait);
        assert_eq!(standby.observe(at(9_000), Some(&second)), Verdict::Wait);
        assert_eq!(standby.observe(at(12_299), Some(&second)), Verdict::Wait);
        assert_eq!(standby.observe(at(12_300), Some(&second)), Verdict::TakeOver);
    }

    #[test]
    fn only_a_resigned_leader_or_oneself_is_not_waited_out() {
        let leader = candidate(1).claim(None, 0);
        assert_eq!(candidate(1).observe(at(0), Some(&leader)), Verdict::TakeOver);
        assert_eq!(
            candidate(2).observe(at(0), Some(&Leader { resigned: true, ..leader })),
            Verdict::TakeOver
        );
        assert_eq!(candidate(2).observe(at(9_000), None), Verdict::Wait);
    }

    #[test]
    fn an_older_or_missing_value_is_never_taken_over() {
        let (first, mut server) = (candidate(1).claim(None, 0), candidate(1));
        server.wrote(&first.renewed(1));
        for millis in [0, 60_000] {
            assert_eq!(server.observe(at(millis), Some(&first)), Verdict::WentBack);
            assert_eq!(server.observe(at(millis), None), Verdict::WentBack);
        }
    }

    proptest! {
        #![proptest_config(crate::rpc::seeded())]

        /// Server `n` has a clock that runs `5n` percent fast.
        #[test]
        fn tenures_never_overlap(steps in prop::collection::vec((0..3usize, 0..1_200u64), 200)) {
            let mut servers = [0, 1, 2].map(|server| (candidate(server), Time::ZERO));
            let (mut key, mut millis): (Option<Leader>, u64) = (None, 0);
            for (index, pause) in steps {
                millis += pause;
                let clock = |index: usize| at(millis * (100 + 5 * index as u64) / 100);
                let (server, serves_until) = &mut servers[index];
                if clock(index) < *serves_until {
                    key = key.map(|leader| leader.renewed(millis));
                } else if server.observe(clock(index), key.as_ref()) == Verdict::TakeOver {
                    key = Some(server.claim(key.as_ref(), millis));
                } else {
                    continue;
                }
                *serves_until = clock(index) + TENURE;
                prop_assert_eq!((0..3).filter(|&index| clock(index) < servers[index].1).count(), 1);
            }
        }
    }
}
