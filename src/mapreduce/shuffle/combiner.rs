//! Groups a map task's records by key in a hash table, so that only what the plugin's combiner
//! leaves of each group is sorted.
//!
//! The table is far larger than the processor's cache, so the time goes to waiting for memory.
//! Hence a short key lies inside its slot, a repeated value is only counted, and slots are
//! fetched a batch at a time, so that the waits overlap.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::RandomState;

use super::record::{check_size, field_at, put_field, short};
use super::sorter::Sorter;
use crate::Result;
use crate::sys::plugin::{Fold, Values};
use crate::sys::{prefetch, return_free_memory};

/// Enough for the first slot to have arrived when the last is asked for.
const BATCH: usize = 128;

const FIRST_SLOTS: usize = 4096;

/// With few keys and varied values, combining this early keeps the runs in the cache.
const MAX_RUNS_PER_SLOT: usize = 16;

/// A key of up to 15 bytes, little-endian, with its length in the top byte. Or a longer key's hash,
/// then its place in the arena, with `LONG` in the top byte.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct PackedKey(u128);

impl PackedKey {
    const LONG: u128 = 0xff << 120;

    #[inline]
    fn short(key: &[u8]) -> Option<Self> {
        Some(Self(short(key).filter(|_| key.len() < 16)? | (key.len() as u128) << 120))
    }

    fn long(hash: u64, place: u32) -> Self {
        Self(u128::from(hash) | u128::from(place) << 64 | Self::LONG)
    }

    /// The hash and place of a long key.
    fn as_long(self) -> Option<(u64, usize)> {
        (self.0 >= Self::LONG).then_some((self.0 as u64, (self.0 >> 64) as u32 as usize))
    }
}

/// One value of a key, emitted several times in a row.
#[derive(Clone, Copy, Default)]
struct Run {
    /// Its place in the arena.
    value: u32,
    repeats: u32,
    /// How many runs had been set aside when this key's previous one was; 0 if it has none.
    previous: u32,
}

/// Vacant while its run has no repeats.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct TableSlot {
    key: PackedKey,
    latest: Run,
}

impl TableSlot {
    fn is_vacant(&self) -> bool {
        self.latest.repeats == 0
    }
}

struct BatchEntry {
    key: PackedKey,
    hash: u64,
    value: u32,
}

pub struct Combiner<'a, 's> {
    combine: Fold<'a>,
    sorter: &'a mut Sorter<'s>,
    memory: usize,
    hasher: RandomState,
    /// Linear probing over a power of two. The standard table cannot be asked to prefetch.
    slots: Vec<TableSlot>,
    keys: usize,
    earlier_runs: Vec<Run>,
    /// Values, and long keys.
    arena: Vec<u8>,
    /// The field of the last value emitted, which the next one often equals, and its bytes.
    last_value: Option<(u32, Range<usize>)>,
    batch: Vec<BatchEntry>,
    /// Set for good once a full table has held few repeats. Records then go straight to the sorter.
    gave_up: bool,
}

impl<'a, 's> Combiner<'a, 's> {
    pub fn new(combine: Fold<'a>, memory: usize, sorter: &'a mut Sorter<'s>) -> Self {
        Self {
            combine,
            sorter,
            memory,
            hasher: RandomState::default(),
            slots: vec![TableSlot::default(); FIRST_SLOTS],
            keys: 0,
            earlier_runs: Vec::new(),
            arena: Vec::new(),
            last_value: None,
            batch: Vec::with_capacity(BATCH),
            gave_up: false,
        }
    }

    #[inline]
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        if self.gave_up {
            return self.sorter.push(key, value);
        }
        let (value, stored) = match &self.last_value {
            Some((place, bytes)) if equal(&self.arena[bytes.clone()], value) => (*place, false),
            _ => (self.store_value(value), true),
        };
        let Some(key) = PackedKey::short(key) else {
            self.insert_long(key, value);
            return self.make_room();
        };
        let hash = self.hasher.hash_one(key);
        self.batch.push(BatchEntry { key, hash, value });
        if self.batch.len() == BATCH {
            self.insert_batch();
        } else if !stored {
            return Ok(());
        }
        self.make_room()
    }

    fn store(&mut self, bytes: &[u8]) -> u32 {
        let place = self.arena.len() as u32;
        put_field(&mut self.arena, bytes);
        place
    }

    fn store_value(&mut self, value: &[u8]) -> u32 {
        let place = self.store(value);
        self.last_value = Some((place, self.arena.len() - value.len()..self.arena.len()));
        place
    }

    /// The slot that `is_match` accepts, or else a vacant one.
    #[inline]
    fn find(&self, hash: u64, is_match: impl Fn(PackedKey) -> bool) -> usize {
        let mask = self.slots.len() - 1;
        let mut at = hash as usize & mask;
        while !is_match(self.slots[at].key) && !self.slots[at].is_vacant() {
            at = (at + 1) & mask;
        }
        at
    }

    fn insert_batch(&mut self) {
        for pending in &self.batch {
            prefetch(&self.slots[pending.hash as usize & (self.slots.len() - 1)]);
        }
        for index in 0..self.batch.len() {
            let BatchEntry { key, hash, value } = self.batch[index];
            self.add(self.find(hash, |other| other == key), key, value);
        }
        self.batch.clear();
    }

    /// It may overtake the batch, because order matters only among one key's values.
    fn insert_long(&mut self, bytes: &[u8], value: u32) {
        let hash = self.hasher.hash_one(bytes);
        let is_same = |(other, place)| other == hash && self.arena[field_at(&self.arena, place)] == *bytes;
        let at = self.find(hash, |other| other.as_long().is_some_and(is_same));
        let slot = self.slots[at];
        let key = if slot.is_vacant() { PackedKey::long(hash, self.store(bytes)) } else { slot.key };
        self.add(at, key, value);
    }

    #[inline]
    fn add(&mut self, at: usize, key: PackedKey, value: u32) {
        let slot = &mut self.slots[at];
        if slot.is_vacant() {
            *slot = TableSlot { key, latest: Run { value, repeats: 1, previous: 0 } };
            self.keys += 1;
        } else if slot.latest.value == value && slot.latest.repeats < u32::MAX {
            slot.latest.repeats += 1;
        } else {
            self.earlier_runs.push(slot.latest);
            slot.latest = Run { value, repeats: 1, previous: self.earlier_runs.len() as u32 };
        }
    }

    fn make_room(&mut self) -> Result<()> {
        let crowded = self.keys > self.slots.len() / 2;
        // Growing needs the old slots and twice as many new ones; flushing copies a key's runs.
        let slots = size_of_val(self.slots.as_slice()) * if crowded { 3 } else { 1 };
        let used = slots + 2 * size_of_val(self.earlier_runs.as_slice()) + self.arena.len();
        if used > self.memory || self.earlier_runs.len() > MAX_RUNS_PER_SLOT * self.slots.len() {
            return self.flush_full_table();
        }
        // Filling a large table only to give it up would take a good part of the task's time.
        if crowded && slots > self.memory / 4 && self.has_few_repeats(32) {
            return self.flush_full_table();
        }
        if crowded {
            self.grow();
        }
        Ok(())
    }

    /// Whether fewer than one in `share` of the records had a key that was there already.
    #[cold]
    fn has_few_repeats(&self, share: u64) -> bool {
        let latest_runs = self.slots.iter().map(|slot| &slot.latest);
        let records: u64 = latest_runs.chain(&self.earlier_runs).map(|run| u64::from(run.repeats)).sum();
        self.keys > FIRST_SLOTS && records - (self.keys as u64) < records / share
    }

    #[cold]
    fn flush_full_table(&mut self) -> Result<()> {
        // A table that spares the sorter under a quarter of the records costs more than it saves.
        self.gave_up = self.has_few_repeats(4);
        self.flush()?;
        if self.gave_up {
            (self.slots, self.earlier_runs, self.arena) = Default::default();
            // The allocator would keep the table's pages, beside those that the sorter now takes.
            return_free_memory();
            self.sorter.give_memory(self.memory);
        }
        Ok(())
    }

    #[cold]
    fn grow(&mut self) {
        let larger = vec![TableSlot::default(); 2 * self.slots.len()];
        for slot in std::mem::replace(&mut self.slots, larger).into_iter().filter(|slot| !slot.is_vacant()) {
            let hash = slot.key.as_long().map_or_else(|| self.hasher.hash_one(slot.key), |(hash, _)| hash);
            let at = self.find(hash, |_| false);
            self.slots[at] = slot;
        }
    }

    /// Combines every group and moves it to the sorter.
    #[cold]
    pub fn flush(&mut self) -> Result<()> {
        self.insert_batch();
        let mut runs = Vec::new();
        for slot in self.slots.iter_mut().filter(|slot| !slot.is_vacant()) {
            let TableSlot { key, latest } = std::mem::take(slot);
            let inline = key.0.to_le_bytes();
            let key = match key.as_long() {
                Some((_, place)) => &self.arena[field_at(&self.arena, place)],
                None => &inline[..usize::from(inline[15])],
            };
            if (latest.repeats, latest.previous) == (1, 0) {
                self.sorter.push(key, &self.arena[field_at(&self.arena, latest.value as usize)])?;
                continue;
            }
            let previous = |run: &Run| Some(self.earlier_runs[run.previous.checked_sub(1)? as usize]);
            runs.clear();
            runs.extend(std::iter::successors(Some(latest), previous));
            let values = RunValues { arena: &self.arena, runs: &runs, value: &[], repeats: 0 };
            self.combine.call(key, values, |result| {
                check_size(key.len() + result.len())?;
                self.sorter.push(key, result)
            })?;
        }
        self.earlier_runs.clear();
        self.arena.clear();
        (self.keys, self.last_value) = (0, None);
        Ok(())
    }
}

/// Spares the tiniest values a call to `memcmp`.
#[inline]
fn equal(a: &[u8], b: &[u8]) -> bool {
    match (a, b) {
        ([a], [b]) => a == b,
        _ => a == b,
    }
}

/// A key's values, from its runs, which are listed latest first.
struct RunValues<'a> {
    arena: &'a [u8],
    runs: &'a [Run],
    value: &'a [u8],
    repeats: u32,
}

impl Values for RunValues<'_> {
    #[inline]
    fn next(&mut self) -> Result<Option<&[u8]>> {
        if self.repeats == 0 {
            let Some(run) = self.runs.split_off_last() else {
                return Ok(None);
            };
            (self.value, self.repeats) = (&self.arena[field_at(self.arena, run.value as usize)], run.repeats);
        }
        self.repeats -= 1;
        Ok(Some(self.value))
    }
}
