//! What a server tells its operator.

use std::time::{Duration, SystemTime};

use super::name::{Mode, Name};
use crate::Result;
use crate::rpc::protocol::marshal::{malformed, wire_struct};
use crate::rpc::{Decode, Encode, Reader};

/// Which locks [`Client::status`](crate::lock::Client::status) lists; by default all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Query {
    /// Only this lock.
    pub name: Option<Name>,
    /// Only names after this one: the last of the page before.
    pub after: Option<Name>,
    /// Only locks that have waiters.
    pub contended: bool,
    /// Only names that start with this.
    pub prefix: Option<Name>,
}

/// The prefix is not sent: the client turns it into `after`.
impl Encode for Query {
    fn encode(&self, out: &mut Vec<u8>) {
        (&self.name, &self.after, self.contended).encode(out);
    }
}

impl Decode for Query {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { name: input.read()?, after: input.read()?, contended: input.read()?, prefix: None })
    }
}

impl Query {
    /// Asks for one lock.
    pub fn named(name: impl Into<Name>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }
}

wire_struct! {
    /// A lock that is held or waited for.
    #[derive(Clone, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub struct LockStatus {
        /// Its name.
        pub name: Name,
        /// Its first 1,000 holders.
        pub holders: Vec<Party>,
        /// Its first 1,000 connected waiters, in order.
        pub waiters: Vec<Party>,
        /// All its holders.
        pub holder_count: u64,
        /// All its connected waiters.
        pub waiter_count: u64,
    }
}

/// A holder or a waiter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Party {
    /// The same for all of one client's holds and waits.
    pub client: u64,
    /// What happens to its locks when it fails.
    pub kind: PartyKind,
    /// The IP address that it connected from, or `unix`.
    pub address: String,
    /// The host name that it reported.
    pub host: Vec<u8>,
    /// The process id that it reported; 0 if none.
    pub pid: u32,
    /// Its `label` option.
    pub label: Vec<u8>,
    /// How it holds or wants the lock. With slots it is shared.
    pub mode: Mode,
    /// How long it has held or waited, counted from a restart at the most.
    pub age: Duration,
    /// 0 for a waiter.
    pub token: u64,
    /// It may be keeping the lock without using it.
    pub cached: bool,
    /// An operator has broken its hold.
    pub breaking: bool,
    /// How many slots the lock has; 0 if it holds or wants none.
    pub slot_count: u32,
    /// How many of them it holds or wants.
    pub take: u32,
    /// Which of them it holds.
    pub slots: Vec<u32>,
    /// What a holder has attached.
    pub value: Vec<u8>,
    /// How much is left of its minimum hold.
    pub minimum_left: Duration,
    /// It waits to turn its shared hold into an exclusive one.
    pub upgrading: bool,
}

/// The first fields. The rest travel at the end of a page.
impl Encode for Party {
    fn encode(&self, out: &mut Vec<u8>) {
        (self.client, self.kind, &self.address, &self.host, self.pid, &self.label).encode(out);
        (self.mode, self.age, self.token, self.cached, self.breaking).encode(out);
    }
}

impl Decode for Party {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        let (client, kind, address, host, pid, label) = input.read()?;
        let (mode, age, token, cached, breaking) = input.read()?;
        Ok(Self {
            client,
            kind,
            address,
            host,
            pid,
            label,
            mode,
            age,
            token,
            cached,
            breaking,
            ..Self::default()
        })
    }
}

/// The list, and then the later fields of each party in it.
#[derive(Debug)]
pub struct StatusPage(pub Vec<LockStatus>);

impl Encode for StatusPage {
    fn encode(&self, out: &mut Vec<u8>) {
        self.0.encode(out);
        for it in self.0.iter().flat_map(|lock| lock.holders.iter().chain(&lock.waiters)) {
            (it.slot_count, it.take, &it.slots, &it.value, it.minimum_left, it.upgrading).encode(out);
            (it.kind == PartyKind::MinimumHold).encode(out);
        }
    }
}

impl Decode for StatusPage {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        let mut locks: Vec<LockStatus> = input.read()?;
        for it in locks.iter_mut().flat_map(|lock| lock.holders.iter_mut().chain(&mut lock.waiters)) {
            (it.slot_count, it.take, it.slots, it.value, it.minimum_left, it.upgrading) = input.read()?;
            if input.read()? {
                it.kind = PartyKind::MinimumHold;
            }
        }
        Ok(Self(locks))
    }
}

/// The kinds of client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PartyKind {
    /// Loses its locks when its lease runs out.
    #[default]
    Leased,
    /// Has `lease=off`, and keeps its locks until it releases them or they are broken.
    Unleased,
    /// Speaks the lab's protocol, and likewise keeps its locks.
    Classic,
    /// Stands for a client without a lease that may have held the lock at a restart.
    BeforeRestart,
    /// Stands for a client that has let go of the lock before the end of its minimum hold.
    MinimumHold,
}

impl Encode for PartyKind {
    fn encode(&self, out: &mut Vec<u8>) {
        // A flag at the end of the page tells these two apart.
        (if *self == Self::MinimumHold { Self::BeforeRestart } else { *self } as u8).encode(out);
    }
}

impl Decode for PartyKind {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        let kinds = [Self::Leased, Self::Unleased, Self::Classic, Self::BeforeRestart];
        kinds
            .get(usize::from(input.read::<u8>()?))
            .copied()
            .ok_or_else(|| malformed("an unknown kind of client"))
    }
}

/// A server's counters since it started, and its present state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metrics {
    /// It serves locks, and is not a standby.
    pub active: bool,
    /// It waits for clients to reclaim their locks, and grants none meanwhile.
    pub recovering: bool,
    /// Its last write to the state store failed, or it is a standby that cannot use etcd.
    pub store_failing: bool,
    /// Acquires granted.
    pub grants: u64,
    /// Acquires that had to queue.
    pub waits: u64,
    /// Sessions whose lease ran out, or whose process died.
    pub expiries: u64,
    /// Holds broken by an operator.
    pub breaks: u64,
    /// Shared holds that became exclusive.
    pub upgrades: u64,
    /// Exclusive holds that became shared.
    pub downgrades: u64,
    /// Acquires that were failed to end a deadlock.
    pub deadlocks: u64,
    /// Retried requests that were not run again.
    pub duplicates: u64,
    /// Open connections.
    pub connections: u64,
    /// Open sessions.
    pub sessions: u64,
    /// Locks that have a holder.
    pub held_locks: u64,
    /// Slots that have a holder.
    pub held_slots: u64,
    /// Minimum holds that have yet to run out.
    pub minimum_holds: u64,
    /// Watchers that wait for a change of leader.
    pub watchers: u64,
    /// Acquires that wait now.
    pub waiters: u64,
    /// Acquires that queued and were then granted.
    pub wait_time_count: u64,
    /// How long those waited, in all.
    pub wait_time_total: Duration,
    /// How many of those waited no longer than each bound.
    pub wait_time_buckets: Vec<(Duration, u64)>,
    /// Under TLS, when the first certificate of its chain expires.
    pub certificate_expires: Option<SystemTime>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            active: false,
            recovering: false,
            store_failing: false,
            grants: 0,
            waits: 0,
            expiries: 0,
            breaks: 0,
            upgrades: 0,
            downgrades: 0,
            deadlocks: 0,
            duplicates: 0,
            connections: 0,
            sessions: 0,
            held_locks: 0,
            held_slots: 0,
            minimum_holds: 0,
            watchers: 0,
            waiters: 0,
            wait_time_count: 0,
            wait_time_total: Duration::ZERO,
            wait_time_buckets: (2..=8).map(|power| (Duration::from_micros(10u64.pow(power)), 0)).collect(),
            certificate_expires: None,
        }
    }
}

impl Metrics {
    pub(crate) fn record_wait(&mut self, waited: Duration) {
        self.wait_time_count += 1;
        self.wait_time_total += waited;
        for (bound, count) in &mut self.wait_time_buckets {
            *count += u64::from(waited <= *bound);
        }
    }
}
