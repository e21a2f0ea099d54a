//! What outlives the servers: the stored state, and etcd's leader key.

use crate::lock::protocol::messages::Term;
use crate::lock::server::store::etcd::election::{GuardedWrite, LeaderValue};
use crate::lock::server::store::{Change, Snapshot};

pub struct Store {
    snapshot: Snapshot,
    leader: Option<LeaderValue>,
    holds_elections: bool,
    latest_term: Term,
}

impl Store {
    /// With no elections it is a directory.
    pub fn new(holds_elections: bool, used_before: bool) -> Self {
        let last = LeaderValue {
            epoch: 1,
            sequence: 1,
            stamp: 0,
            server: u64::MAX,
            resigned: true,
            address: "".into(),
        };
        Self {
            snapshot: Snapshot::default(),
            leader: used_before.then_some(last),
            holds_elections,
            latest_term: Term(0),
        }
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    pub fn leader(&self) -> Option<&LeaderValue> {
        self.leader.as_ref()
    }

    pub fn latest_term(&self) -> Term {
        self.latest_term
    }

    pub fn begin_term(&mut self) -> Term {
        self.latest_term.0 += 1;
        self.latest_term
    }

    pub fn holds_elections(&self) -> bool {
        self.holds_elections
    }

    /// Whoever leads does so for good, which spares simulating ten idle minutes of renewals.
    pub fn stop_elections(&mut self) {
        self.holds_elections = false;
    }

    pub fn write(&mut self, term: Term, changes: &[Change]) {
        for change in changes {
            assert_eq!(term, self.latest_term, "a deposed server wrote {change:?}");
            self.snapshot.apply(change);
        }
    }

    /// An etcd transaction. False if its guard fails.
    pub fn write_guarded(&mut self, write: &GuardedWrite, term: Term, changes: &[Change]) -> bool {
        if self.leader != write.expected {
            return false;
        }
        self.leader = Some(write.next.clone());
        self.write(term, changes);
        true
    }
}
