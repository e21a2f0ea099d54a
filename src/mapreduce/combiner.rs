//! Groups a map task's records by key in a hash table and combines each group as it grows, so
//! that only what is left of them is sorted.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use smallvec::SmallVec;

use super::record::{check_size, field_at, put_length};
use super::sorter::Sorter;
use crate::Result;
use crate::sys::plugin::{Fold, Values};

/// A group is combined when it would grow past this, which spreads the cost of the call.
const COMBINE_BYTES: usize = 128;

/// What the allocator spends on each allocation.
const ALLOCATION_BYTES: usize = 16;

/// A short key and its first few values share one cache line.
#[repr(align(64))]
struct Group {
    key: SmallVec<[u8; 16]>,
    values: ValueList,
}

type ValueList = SmallVec<[u8; 32]>;

#[inline]
fn append(values: &mut ValueList, value: &[u8]) {
    put_length(value.len(), |byte| values.push(byte));
    match value {
        [byte] => values.push(*byte),
        _ => values.extend_from_slice(value),
    }
}

fn heap_bytes<A: smallvec::Array>(bytes: &SmallVec<A>) -> usize {
    if bytes.spilled() { bytes.capacity() + ALLOCATION_BYTES } else { 0 }
}

struct Listed<'a>(&'a [u8]);

impl Values for Listed<'_> {
    #[inline]
    fn next(&mut self) -> Result<Option<&[u8]>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let field = field_at(self.0, 0);
        let (value, rest) = self.0[field.start..].split_at(field.len());
        self.0 = rest;
        Ok(Some(value))
    }
}

pub(super) struct Combiner<'a, 's> {
    combine: Fold<'a>,
    sorter: &'a mut Sorter<'s>,
    memory: usize,
    hasher: RandomState,
    /// Places in `groups`. Common keys come early, so the busy groups lie close together.
    index: HashTable<u32>,
    groups: Vec<Group>,
    used: usize,
    combined: ValueList,
}

impl<'a, 's> Combiner<'a, 's> {
    pub fn new(combine: Fold<'a>, memory: usize, sorter: &'a mut Sorter<'s>) -> Self {
        Self {
            combine,
            sorter,
            memory,
            hasher: RandomState::default(),
            index: HashTable::new(),
            groups: Vec::new(),
            used: 0,
            combined: ValueList::new(),
        }
    }

    #[inline]
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let hash = self.hasher.hash_one(key);
        let Some(&place) = self.index.find(hash, |&at| *self.groups[at as usize].key == *key) else {
            return self.add_group(hash, key, value);
        };
        let values = &mut self.groups[place as usize].values;
        if values.len() + value.len() + size_of::<u32>() + 1 > values.capacity() {
            return self.push_to_full_group(place as usize, value);
        }
        append(values, value);
        Ok(())
    }

    #[inline(never)]
    fn add_group(&mut self, hash: u64, key: &[u8], value: &[u8]) -> Result<()> {
        // An index slot is 5 bytes, and the index is at least a third full even while it grows.
        const INDEX_BYTES: usize = 16;
        let mut group = Group { key: SmallVec::from_slice(key), values: ValueList::new() };
        append(&mut group.values, value);
        self.used += size_of::<Group>() + INDEX_BYTES;
        self.used += heap_bytes(&group.key) + heap_bytes(&group.values);
        let rehash = |&at: &u32| self.hasher.hash_one(self.groups[at as usize].key.as_slice());
        self.index.insert_unique(hash, self.groups.len() as u32, rehash);
        self.groups.push(group);
        self.flush_if_full()
    }

    #[inline(never)]
    fn push_to_full_group(&mut self, place: usize, value: &[u8]) -> Result<()> {
        let Group { key, values } = &mut self.groups[place];
        self.used -= heap_bytes(values);
        if values.capacity() >= COMBINE_BYTES {
            self.combined.clear();
            self.combine.call(key, Listed(values), |result| {
                check_size(key.len() + result.len())?;
                append(&mut self.combined, result);
                Ok(())
            })?;
            values.clear();
            values.extend_from_slice(&self.combined);
        }
        append(values, value);
        // At least half stays free, so a combiner that saves nothing still takes linear time.
        values.reserve(values.len());
        self.used += heap_bytes(values);
        self.flush_if_full()
    }

    fn flush_if_full(&mut self) -> Result<()> {
        if self.used >= self.memory { self.flush() } else { Ok(()) }
    }

    /// Combines every group and moves it to the sorter.
    pub fn flush(&mut self) -> Result<()> {
        self.index.clear();
        self.used = 0;
        for Group { key, values } in self.groups.drain(..) {
            let first = field_at(&values, 0);
            if first.end == values.len() {
                self.sorter.push(&key, &values[first])?;
                continue;
            }
            self.combine.call(&key, Listed(&values), |result| {
                check_size(key.len() + result.len())?;
                self.sorter.push(&key, result)
            })?;
        }
        Ok(())
    }
}
