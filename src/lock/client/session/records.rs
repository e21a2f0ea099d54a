//! The records of a client's locks, by name.
//!
//! They are kept in shards, each behind a mutex of its own. So a thread takes a kept lock and puts it back
//! without the client's mutex, and threads on different locks write to no common memory. That *short way*
//! sends nothing and wakes nobody: whatever it cannot serve, it leaves unchanged for the session.

use std::hash::{BuildHasher, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crossbeam::utils::CachePadded;
use foldhash::fast::FixedState;
use hashbrown::HashTable;

use super::grant::{Grant, GrantState};
use super::lease::Lease;
use super::record::LockRecord;
use super::uses::{Asker, HandsOver, Waiting};
use crate::lock::protocol::name::{Mode, Name, Token, id_named};
use crate::lock::protocol::session_file::{MarksWatch, OwnFile};
use crate::sys::{CycleClock, SpinGuard, SpinMutex, Time};

/// For a client that keeps locks. Any other has one.
const SHARDS: usize = 256;
/// A shard with less room than this is never shrunk.
const SMALL_SHARD: usize = 64;

/// What a record is found by. A lock that has an id is found without writing out its name.
#[derive(Clone, Copy)]
pub enum Lookup<'a> {
    Id(u64),
    /// Never a name that has an id.
    Name(&'a [u8]),
}

impl From<u64> for Lookup<'_> {
    #[inline]
    fn from(id: u64) -> Self {
        Self::Id(id)
    }
}

impl<'a> From<&'a [u8]> for Lookup<'a> {
    #[inline]
    fn from(name: &'a [u8]) -> Self {
        id_named(name).map_or(Self::Name(name), Self::Id)
    }
}

impl<'a> From<&'a Name> for Lookup<'a> {
    #[inline]
    fn from(name: &'a Name) -> Self {
        name.as_bytes().into()
    }
}

impl Lookup<'_> {
    /// Its high bits choose the shard. The names are the program's own, so it needs no secret.
    #[inline]
    fn hash(self) -> u64 {
        match self {
            // The golden ratio puts neighbouring ids in different shards.
            Self::Id(id) => id.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            Self::Name(name) => {
                let mut hasher = FixedState::default().build_hasher();
                hasher.write(name);
                hasher.finish()
            }
        }
    }

    fn hash_in_shard(self) -> u64 {
        FixedState::default().hash_one(self.hash())
    }

    #[inline]
    fn finds(self, row: &NamedRecord) -> bool {
        match self {
            Self::Id(id) => row.id == Some(id),
            Self::Name(name) => row.name.as_bytes() == name,
        }
    }
}

struct NamedRecord {
    name: Name,
    id: Option<u64>,
    record: LockRecord,
}

impl NamedRecord {
    fn hash(&self) -> u64 {
        Lookup::from(&self.name).hash_in_shard()
    }
}

#[derive(Default)]
struct Shard {
    rows: HashTable<NamedRecord>,
    /// The bucket that was used last. Most shards have one lock in use, so that spares the search.
    /// Its record alone may be empty, since a lock that was just released is often taken again.
    last: usize,
    /// For a caching session with a file, whose grants have no word to show a break.
    marks: Option<MarksWatch>,
    /// It runs a little ahead, so near the lease's end a call goes to the session, which has the exact time.
    clock: CycleClock,
}

impl Shard {
    /// `None` if the short way is closed to this lock.
    #[inline(always)]
    fn open(&mut self, lock: Lookup<'_>) -> Option<(&mut LockRecord, &mut CycleClock)> {
        if !self.select(lock) {
            return None;
        }
        let record = &mut self.rows.get_bucket_mut(self.last)?.record;
        if record.first_in_line().is_some() || self.marks.as_ref().is_some_and(MarksWatch::has_new_marks) {
            return None;
        }
        Some((record, &mut self.clock))
    }

    /// Makes the lock's bucket the last. False if it has none.
    #[inline(always)]
    fn select(&mut self, lock: Lookup<'_>) -> bool {
        // Looking again after a search lets the compiler drop the caller's own look at the bucket.
        while !self.rows.get_bucket(self.last).is_some_and(|row| lock.finds(row)) {
            if !self.search(lock) {
                return false;
            }
        }
        true
    }

    #[inline(never)]
    fn search(&mut self, lock: Lookup<'_>) -> bool {
        if let Ok(row) = self.rows.get_bucket_entry(self.last)
            && row.get().record.is_empty()
        {
            row.remove();
            if self.rows.capacity() > SMALL_SHARD.max(8 * self.rows.len()) {
                self.rows.shrink_to(2 * self.rows.len(), NamedRecord::hash);
            }
        }
        let found = self.rows.find_bucket_index(lock.hash_in_shard(), |row| lock.finds(row));
        self.last = found.unwrap_or(self.last);
        found.is_some()
    }

    /// Makes the lock's record the last. If it has none, it gets an empty one.
    #[inline(never)]
    fn select_or_add(&mut self, name: &Name) {
        let lock = Lookup::from(name);
        if self.search(lock) {
            return;
        }
        let id = if let Lookup::Id(id) = lock { Some(id) } else { None };
        let row = NamedRecord { name: name.clone(), id, record: LockRecord::default() };
        self.last = self.rows.insert_unique(lock.hash_in_shard(), row, NamedRecord::hash).bucket_index();
    }
}

/// Reads the time for the short way. The simulation has its own.
pub trait Clock: FnOnce(&mut CycleClock) -> Time {}

impl<F: FnOnce(&mut CycleClock) -> Time> Clock for F {}

pub struct LockRecords {
    shards: Box<[CachePadded<SpinMutex<Shard>>]>,
    /// The lease's end, in nanoseconds.
    valid_until: AtomicU64,
    /// Likewise for a take. On `local:` it is sooner, when the next look at the folder's path is due.
    takes_until: AtomicU64,
    /// A lock has been taken since the session last asked.
    was_used: AtomicBool,
    hands_over: HandsOver,
}

// The short way.
impl LockRecords {
    pub fn new(keeps_locks: bool) -> Self {
        Self {
            shards: (0..if keeps_locks { SHARDS } else { 1 }).map(|_| CachePadded::default()).collect(),
            valid_until: 0.into(),
            takes_until: 0.into(),
            was_used: false.into(),
            hands_over: HandsOver::default(),
        }
    }

    pub fn keeps_locks(&self) -> bool {
        self.shards.len() > 1
    }

    /// The whole of an acquire.
    #[inline(always)]
    pub fn take(
        &self,
        lock: Lookup<'_>,
        mode: Mode,
        taker: Option<Waiting>,
        now: impl Clock,
    ) -> Option<Token> {
        let mut shard = self.shard(lock);
        let (record, clock) = shard.open(lock)?;
        let now = now(clock);
        if now >= self.takes_until() {
            return None;
        }
        let token = record.take(now, mode, taker)?;
        self.note_use();
        Some(token)
    }

    /// The whole of a release.
    #[inline(always)]
    pub fn put_back(&self, lock: Lookup<'_>, asker: Asker, now: impl Clock) -> bool {
        let mut shard = self.shard(lock);
        let Some((record, clock)) = shard.open(lock) else { return false };
        self.is_valid(clock, now) && record.put_back(asker, &self.hands_over)
    }

    /// The whole of a token check that succeeds, for a kept grant of which the server has taken no notice.
    pub fn check(&self, lock: Lookup<'_>, asker: Asker, now: impl Clock) -> Option<Token> {
        let mut shard = self.shard(lock);
        let (record, clock) = shard.open(lock)?;
        let [grant] = record.grants() else { return None };
        let is_undisturbed =
            grant.state() == GrantState::Held && grant.word().is_none_or(|word| word.is_untouched());
        if !is_undisturbed || !self.is_valid(clock, now) {
            return None;
        }
        record.check(asker, &self.hands_over).ok()
    }

    /// False if `pause` gives up on a shard that stays locked: a signal handler may have interrupted this very
    /// thread in one.
    pub fn is_each_unlocked(&self, pause: &dyn Fn() -> bool) -> bool {
        for shard in &self.shards {
            while shard.is_busy() {
                if !pause() {
                    return false;
                }
            }
        }
        true
    }

    #[inline]
    fn is_valid(&self, clock: &mut CycleClock, now: impl Clock) -> bool {
        let valid_until = self.valid_until();
        valid_until == Time::NEVER || now(clock) < valid_until
    }

    #[inline]
    fn valid_until(&self) -> Time {
        Time::from_nanos(self.valid_until.load(Relaxed))
    }

    #[inline(always)]
    fn shard(&self, lookup: Lookup<'_>) -> SpinGuard<'_, Shard> {
        let index = (lookup.hash() >> (u64::BITS - SHARDS.ilog2())) as usize & (self.shards.len() - 1);
        self.shards[index].lock()
    }
}

// For the session.
impl LockRecords {
    /// A lock that has no record gets an empty one. No other record may be used meanwhile.
    #[inline(always)]
    pub(super) fn change<R>(&self, name: &Name, change: impl FnOnce(&mut LockRecord) -> R) -> R {
        let shard = &mut *self.select(name);
        change(&mut shard.rows.get_bucket_mut(shard.last).expect("the row was selected").record)
    }

    #[inline(never)]
    fn select(&self, name: &Name) -> SpinGuard<'_, Shard> {
        let mut shard = if let [only] = &*self.shards { only.lock() } else { self.shard(name.into()) };
        if shard.rows.get_bucket(shard.last).is_none_or(|row| row.name != *name) {
            shard.select_or_add(name);
        }
        shard
    }

    pub(super) fn change_all(&self, change: &mut dyn FnMut(&Name, &mut LockRecord)) {
        for shard in &self.shards {
            shard.lock().rows.retain(|row| {
                change(&row.name, &mut row.record);
                !row.record.is_empty()
            });
        }
    }

    pub fn any(&self, matches: fn(&Grant) -> bool) -> bool {
        self.shards
            .iter()
            .any(|shard| shard.lock().rows.iter().any(|row| row.record.grants().iter().any(matches)))
    }

    /// Tells the short way how long it may go on.
    pub(super) fn follow(&self, lease: &Lease) {
        self.valid_until.store(lease.valid_until().as_nanos(), Relaxed);
        self.set_takes_until(if lease.folder().is_some() { Time::ZERO } else { Time::NEVER });
        // It locks every shard, which a renewal over a network has no need to wait for.
        if lease.caches() && lease.folder().is_some() {
            for shard in &self.shards {
                shard.lock().marks = lease.file().map(OwnFile::watch_marks);
            }
        }
    }

    #[inline]
    pub(super) fn takes_until(&self) -> Time {
        Time::from_nanos(self.takes_until.load(Relaxed))
    }

    pub(super) fn set_takes_until(&self, time: Time) {
        self.takes_until.store(time.min(self.valid_until()).as_nanos(), Relaxed);
    }

    pub(super) fn hands_over(&self) -> &HandsOver {
        &self.hands_over
    }

    #[inline]
    pub(super) fn note_use(&self) {
        // Threads write to no common memory while it is set.
        if !self.was_used.load(Relaxed) {
            self.was_used.store(true, Relaxed);
        }
    }

    pub(super) fn take_was_used(&self) -> bool {
        self.was_used.swap(false, Relaxed)
    }
}
