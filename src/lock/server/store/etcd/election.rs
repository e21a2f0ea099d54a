//! Which server may serve, as a state machine over reads and guarded writes of the leader key.
//!
//! Every write replaces the leader key, and only if that still holds the value last seen. A write
//! that timed out thus lands before the next one or never, and a deposed server writes nothing.
//! Each success lets its writer serve for a tenure from when it was sent. A standby takes over
//! once it has seen one value stand for longer than that.
//!
//! etcd's leases are not used: they end up to 500 ms late, start again at each etcd election, and
//! in some versions are revoked while live or renewed when revoked.

use std::time::Duration;

use crate::rpc::protocol::marshal::wire_struct;
use crate::sys::Time;

/// How long one write lets a server serve. Servers must agree on it, so it is part of the format.
pub const TENURE: Duration = Duration::from_secs(3);
/// Leaves most of a tenure for etcd to elect a leader of its own, which takes a second or two.
const RENEWALS_PER_TENURE: u32 = 6;

wire_struct! {
    /// The value of the leader key.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct LeaderValue {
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

#[derive(Debug, PartialEq, Eq)]
pub enum StandbyStep {
    Wait,
    /// No server can be serving under the value that was read.
    TakeOver(GuardedWrite),
    /// The store has lost writes, so it may lack the sessions of clients that hold locks.
    WentBack,
}

/// Sets the leader key to `next`, together with any changes to the state, if it holds `expected`.
/// It may be sent many times.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuardedWrite {
    pub expected: Option<LeaderValue>,
    pub next: LeaderValue,
    /// When to stop waiting for the answer. The term is then over.
    pub deadline: Time,
    sent: Time,
}

pub enum WriteAnswer {
    Applied,
    /// With what the key held instead.
    GuardFailed(Option<LeaderValue>),
}

pub struct Election {
    server: u64,
    address: String,
    tenure: Duration,
    highest_sequence: u64,
    /// The last value read, and when it was first read.
    seen: Option<(Option<LeaderValue>, Time)>,
    /// This term's last write, and when it was sent. It is gone while the next awaits its answer.
    landed: Option<(LeaderValue, Time)>,
}

impl Election {
    pub fn new(server: u64, address: String, tenure: Duration) -> Self {
        Self { server, address, tenure, highest_sequence: 0, seen: None, landed: None }
    }

    /// `now` is after the read returned, and so after the value's writer began to count.
    /// Each `stamp` is a new random number.
    pub fn observe(&mut self, now: Time, leader: Option<&LeaderValue>, stamp: u64) -> StandbyStep {
        assert!(self.landed.is_none(), "a server must resign before it stands by");
        let (epoch, sequence) = leader.map_or((0, 0), |leader| (leader.epoch, leader.sequence));
        if sequence < self.highest_sequence {
            return StandbyStep::WentBack;
        }
        self.highest_sequence = sequence;
        let since = match &self.seen {
            Some((seen, since)) if seen.as_ref() == leader => *since,
            _ => now,
        };
        self.seen = Some((leader.cloned(), since));
        // A missing key is waited out too: it may have been deleted under a server that still serves.
        let vacant = leader.is_some_and(|leader| leader.resigned || self.is_own(leader));
        // This clock may run a tenth faster than the leader's.
        if !vacant && now - since < self.tenure * 11 / 10 {
            return StandbyStep::Wait;
        }
        let (server, address) = (self.server, self.address.clone());
        let next =
            LeaderValue { epoch: epoch + 1, sequence: sequence + 1, stamp, server, resigned: false, address };
        StandbyStep::TakeOver(GuardedWrite {
            expected: leader.cloned(),
            next,
            deadline: now + self.tenure,
            sent: now,
        })
    }

    /// `None` if the term is over.
    pub fn renew(&mut self, now: Time, stamp: u64) -> Option<GuardedWrite> {
        let (last, sent) = self.landed.take()?;
        let deadline = sent + self.tenure;
        if now >= deadline {
            return None;
        }
        let next = LeaderValue { sequence: last.sequence + 1, stamp, ..last.clone() };
        Some(GuardedWrite { expected: Some(last), next, deadline, sent: now })
    }

    /// The server has stopped serving. The write, if there is one, spares a standby its wait.
    pub fn resign(&mut self, now: Time, stamp: u64) -> Option<GuardedWrite> {
        let mut write = self.renew(now, stamp)?;
        write.next.resigned = true;
        Some(write)
    }

    /// Whether the write has landed. If not, the server must stop serving at once.
    pub fn conclude(&mut self, write: GuardedWrite, answer: WriteAnswer) -> bool {
        assert!(self.landed.is_none(), "writes must not overlap");
        // The guard also fails when an earlier copy of this very write has landed.
        if matches!(answer, WriteAnswer::GuardFailed(found) if found.as_ref() != Some(&write.next)) {
            return false;
        }
        assert!(write.next.sequence > self.highest_sequence, "the leader key's sequence went backwards");
        self.highest_sequence = write.next.sequence;
        if !write.next.resigned {
            self.landed = Some((write.next, write.sent));
        }
        true
    }

    pub fn serve_until(&self) -> Time {
        self.landed.as_ref().map_or(Time::ZERO, |(_, sent)| *sent + self.tenure)
    }

    pub fn renewal_due(&self) -> Time {
        self.landed.as_ref().map_or(Time::NEVER, |(_, sent)| *sent + self.tenure / RENEWALS_PER_TENURE)
    }

    pub fn is_own(&self, leader: &LeaderValue) -> bool {
        leader.server == self.server
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(millis: u64) -> Time {
        Time::ZERO + Duration::from_millis(millis)
    }

    fn election(server: u64) -> Election {
        Election::new(server, format!("host{server}:7749"), TENURE)
    }

    fn land(election: &mut Election, write: GuardedWrite) -> LeaderValue {
        let leader = write.next.clone();
        assert!(election.conclude(write, WriteAnswer::Applied));
        leader
    }

    /// The first to serve, from 3,300 ms.
    fn elected() -> (Election, LeaderValue) {
        let mut server = election(1);
        assert_eq!(server.observe(at(0), None, 0), StandbyStep::Wait);
        let StandbyStep::TakeOver(write) = server.observe(at(3_300), None, 0) else {
            panic!("it still waits")
        };
        let leader = land(&mut server, write);
        (server, leader)
    }

    #[test]
    fn each_renewal_starts_the_wait_again() {
        let ((mut server, first), mut standby) = (elected(), election(2));
        let second = server.renew(at(4_000), 1).unwrap().next;
        assert_eq!(standby.observe(at(0), Some(&first), 0), StandbyStep::Wait);
        assert_eq!(standby.observe(at(9_000), Some(&second), 0), StandbyStep::Wait);
        assert_eq!(standby.observe(at(12_299), Some(&second), 0), StandbyStep::Wait);
        assert!(matches!(standby.observe(at(12_300), Some(&second), 0), StandbyStep::TakeOver(_)));
    }

    #[test]
    fn only_a_resigned_leader_or_oneself_is_not_waited_out() {
        let (mut server, leader) = elected();
        assert!(matches!(election(1).observe(at(0), Some(&leader), 0), StandbyStep::TakeOver(_)));
        let resigned = server.resign(at(4_000), 1).unwrap().next;
        assert!(matches!(election(2).observe(at(0), Some(&resigned), 0), StandbyStep::TakeOver(_)));
        assert_eq!(election(2).observe(at(9_000), None, 0), StandbyStep::Wait);
    }

    #[test]
    fn an_older_or_missing_value_is_never_taken_over() {
        let (mut server, first) = elected();
        let write = server.resign(at(4_000), 1).unwrap();
        land(&mut server, write);
        for millis in [5_000, 60_000] {
            assert_eq!(server.observe(at(millis), Some(&first), 0), StandbyStep::WentBack);
            assert_eq!(server.observe(at(millis), None, 0), StandbyStep::WentBack);
        }
    }

    #[test]
    fn a_failed_guard_ends_the_term_unless_a_copy_of_the_write_caused_it() {
        let (mut server, first) = elected();
        let write = server.renew(at(4_000), 1).unwrap();
        assert!(server.conclude(write.clone(), WriteAnswer::GuardFailed(Some(write.next))));
        assert_eq!((server.renewal_due(), server.serve_until()), (at(4_500), at(7_000)));
        let write = server.renew(at(5_000), 2).unwrap();
        assert!(!server.conclude(write, WriteAnswer::GuardFailed(Some(first))));
        assert_eq!((server.serve_until(), server.renew(at(5_001), 3)), (Time::ZERO, None));
    }

    proptest! {
        #![proptest_config(crate::rpc::seeded())]

        /// Server `n` has a clock that runs `5n` percent fast.
        #[test]
        fn tenures_never_overlap(steps in prop::collection::vec((0..3usize, 0..1_200u64), 200)) {
            let mut servers = [0, 1, 2].map(election);
            let (mut key, mut millis) = (None, 0);
            for (index, pause) in steps {
                millis += pause;
                let clock = |index: usize| at(millis * (100 + 5 * index as u64) / 100);
                let server = &mut servers[index];
                let write = match server.renew(clock(index), millis) {
                    Some(write) => write,
                    None => match server.observe(clock(index), key.as_ref(), millis) {
                        StandbyStep::TakeOver(write) => write,
                        _ => continue,
                    },
                };
                prop_assert_eq!(&write.expected, &key);
                key = Some(land(server, write));
                prop_assert_eq!((0..3).filter(|&index| clock(index) < servers[index].serve_until()).count(), 1);
            }
        }
    }
}
