//! What one run is made of. Each seed turns on its own few faults, since all at once would leave
//! little time in which anything works.

use fastrand::Rng;

use super::event::{MS, Micros};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    PauseClient,
    CutOffClient,
    KillClient,
    CloseClient,
    /// Calls `exit` with its client open and its threads running.
    ExitClient,
    PauseServer,
    CutOffServer,
    KillServer,
    /// The leader gives up its place, and may be the next to take it.
    StandDown,
    StoreOutage,
    BreakLock,
    /// Of any session, also one whose client lives.
    Evict,
}

impl Fault {
    pub const ALL: [Self; 12] = [
        Self::PauseClient,
        Self::CutOffClient,
        Self::KillClient,
        Self::CloseClient,
        Self::ExitClient,
        Self::PauseServer,
        Self::CutOffServer,
        Self::KillServer,
        Self::StandDown,
        Self::StoreOutage,
        Self::BreakLock,
        Self::Evict,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreKind {
    None,
    Directory,
    /// Two servers, and an election on etcd.
    Replicated,
}

/// Rates are in parts per thousand.
#[derive(Debug)]
pub struct Plan {
    pub store: StoreKind,
    pub lock_count: u64,
    pub client_count: usize,
    /// The share of clients that are classic or have `lease=off`.
    pub unleased_rate: u32,
    /// The share of those that are not classic and have a file, as on `local:`.
    pub file_rate: u32,
    pub cache_rate: u32,
    /// The share of acquires that have terms, and of holds that are amended.
    pub terms_rate: u32,
    /// Every client is on the server's host, and mostly takes one lock again and again, by its word.
    pub favours_words: bool,
    /// Every client has `deadlock=fail`, and releases nothing while it waits.
    pub single_owners: bool,
    /// How long the faults go on.
    pub storm: Micros,
    /// How long a thread may rest, or hold a lock, in the usual case.
    pub pace: Micros,
    pub faults: Vec<Fault>,
    pub fault_interval: Micros,
    pub drop_rate: u32,
    pub duplicate_rate: u32,
    pub delay_rate: u32,
    /// Frames overtake each other even within a connection.
    pub reorders: bool,
    pub write_failure_rate: u32,
    pub write_crash_rate: u32,
    /// The servers have room for so few RPC clients that they forget live ones.
    pub forgetful: bool,
}

impl Plan {
    pub fn server_count(&self) -> usize {
        if self.store == StoreKind::Replicated { 2 } else { 1 }
    }

    pub fn draw(rng: &mut Rng) -> Self {
        let mut one_of = |rates: &[u32]| rates[rng.usize(..rates.len())];
        let (unleased_rate, cache_rate) = (one_of(&[0, 300, 600]), one_of(&[0, 500, 1000]));
        let (drop_rate, duplicate_rate) = (one_of(&[0, 10, 80]), one_of(&[0, 20, 100]));
        let (write_failure_rate, write_crash_rate) = (one_of(&[0, 0, 200]), one_of(&[0, 0, 150]));
        let delay_rate = one_of(&[0, 5, 30]);
        let terms_rate = one_of(&[0, 300, 700]);
        let stores = [StoreKind::None, StoreKind::Directory, StoreKind::Replicated, StoreKind::Replicated];
        let store = stores[rng.usize(..stores.len())];
        let plan = Self {
            store,
            file_rate: if store == StoreKind::Directory { [0, 500, 1000][rng.usize(..3)] } else { 0 },
            lock_count: rng.u64(1..=3),
            client_count: rng.usize(2..=4),
            unleased_rate,
            cache_rate,
            terms_rate,
            favours_words: false,
            single_owners: rng.u8(..5) == 0,
            storm: rng.u64(1000..4000) * MS,
            pace: rng.u64(40..300) * MS,
            faults: Fault::ALL.into_iter().filter(|_| rng.bool()).collect(),
            fault_interval: rng.u64(200..1200) * MS,
            drop_rate,
            duplicate_rate,
            delay_rate,
            reorders: rng.bool(),
            write_failure_rate,
            write_crash_rate,
            forgetful: rng.u8(..8) == 0,
        };
        if rng.u8(..4) > 0 {
            return plan;
        }
        Self {
            favours_words: true,
            store: StoreKind::Directory,
            file_rate: [0, 500, 1000][rng.usize(..3)],
            lock_count: rng.u64(2..=4),
            unleased_rate: plan.unleased_rate / 2,
            cache_rate: 0,
            terms_rate: plan.terms_rate / 4,
            single_owners: false,
            ..plan
        }
    }
}
