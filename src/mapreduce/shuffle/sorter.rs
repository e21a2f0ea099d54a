//! Sorts a map task's records by partition and key, spilling to disk when memory is full.
//! Records with equal keys keep their order.

use std::path::Path;

use super::merge::{Merge, Scratch};
use super::order::ValueOrder;
use super::record::{field_at, partition, prefix, put_record};
use super::segment::{Segment, SegmentWriter, write_map_output};
use crate::Result;
use crate::sys::{prefer_huge_pages, prefetch};

/// A record as a number, so that sorting rarely touches the record itself. From the top:
/// partition (16 bits), 8 bytes of the key (64), how many bytes were left, up to 9 (16), and the
/// record's place (32).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry(u128);

impl Entry {
    #[inline]
    fn new(partition: u32, key: &[u8], place: usize) -> Self {
        let (prefix, left) = (u128::from(prefix(key)), key.len().min(9) as u128);
        Self(u128::from(partition) << 112 | prefix << 48 | left << 32 | place as u128)
    }

    fn partition(self) -> u32 {
        (self.0 >> 112) as u32
    }

    fn place(self) -> usize {
        self.0 as u32 as usize
    }

    fn ties_with(&self, other: &Self) -> bool {
        self.0 >> 32 == other.0 >> 32
    }

    fn key_goes_on(self) -> bool {
        (self.0 >> 32) as u16 > 8
    }
}

/// Sorts entries whose keys agree in their first `depth` bytes, 8 more bytes at a time.
fn sort(entries: &mut [Entry], records: &[u8], depth: usize) {
    // Bounds the recursion: past it, keys are compared whole.
    const MAX_DEPTH: usize = 64;
    entries.sort_unstable();
    let depth = depth + 8;
    let rest = |entry: &Entry| &records[field_at(records, entry.place())][depth..];
    for ties in entries.chunk_by_mut(Entry::ties_with) {
        if ties.len() == 1 || !ties[0].key_goes_on() {
            continue;
        }
        if depth >= MAX_DEPTH {
            ties.sort_unstable_by_key(|entry| (rest(entry), entry.place()));
            continue;
        }
        for entry in ties.iter_mut() {
            *entry = Entry::new(entry.partition(), rest(entry), entry.place());
        }
        sort(ties, records, depth);
    }
}

/// A task that stays below this is spared the cost of clearing huge pages.
const SMALL_BUFFER_BYTES: usize = 2 << 20;

#[derive(Default)]
struct Buffer {
    records: Vec<u8>,
    entries: Vec<Entry>,
}

impl Buffer {
    fn bytes(&self) -> usize {
        self.records.len() + size_of_val(self.entries.as_slice())
    }

    /// Records are fetched in no order, which is far quicker from huge pages. Only what is used takes memory.
    fn reserve(&mut self, memory: usize) {
        // Without the room, the buffers grow as they are filled.
        let _ = self.records.try_reserve_exact(memory);
        let _ = self.entries.try_reserve_exact(memory / size_of::<Entry>());
        prefer_huge_pages(&self.records);
        prefer_huge_pages(&self.entries);
    }

    /// Writes one partition of the sorted entries.
    fn write(&self, partition: u32, writer: &mut SegmentWriter) -> Result<()> {
        let first = self.entries.partition_point(|entry| entry.partition() < partition);
        let end = self.entries.partition_point(|entry| entry.partition() <= partition);
        for index in first..end {
            if let Some(later) = self.entries.get(index + 24) {
                // A record may lie across two lines of the cache.
                prefetch(&self.records[later.place()]);
                prefetch(&self.records[(later.place() + 31).min(self.records.len() - 1)]);
            }
            let record = &self.records[self.entries[index].place()..];
            writer.push_encoded(record, field_at(record, field_at(record, 0).end).end)?;
        }
        Ok(())
    }
}

pub struct Sorter<'a> {
    scratch: Scratch<'a>,
    reduces: u32,
    order: Option<ValueOrder>,
    stored_key: Vec<u8>,
    buffer: Buffer,
    /// At this size the buffer is enlarged, or spilled if that is its budget.
    full_at: usize,
    spill_file: Option<SegmentWriter>,
    /// For each spill, a segment for each partition.
    spills: Vec<Vec<Segment>>,
}

impl<'a> Sorter<'a> {
    pub fn new(reduces: u32, order: Option<ValueOrder>, scratch: Scratch<'a>) -> Self {
        Self {
            scratch,
            reduces,
            order,
            stored_key: Vec::new(),
            buffer: Buffer::default(),
            full_at: scratch.memory.min(SMALL_BUFFER_BYTES),
            spill_file: None,
            spills: Vec::new(),
        }
    }

    #[inline]
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let partition = partition(key, self.reduces);
        let (key, value) = match self.order {
            None => (key, value),
            Some(order) => {
                let value = order.store(key, value, &mut self.stored_key)?;
                (self.stored_key.as_slice(), value)
            }
        };
        let Buffer { records, entries } = &mut self.buffer;
        entries.push(Entry::new(partition, key, records.len()));
        put_record(records, key, value);
        if self.buffer.bytes() >= self.full_at { self.make_room() } else { Ok(()) }
    }

    /// Adds to the budget.
    pub fn give_memory(&mut self, bytes: usize) {
        self.scratch.memory += bytes;
    }

    #[cold]
    fn make_room(&mut self) -> Result<()> {
        if self.buffer.bytes() >= self.scratch.memory {
            return self.spill();
        }
        self.full_at = self.scratch.memory;
        self.buffer.reserve(self.full_at);
        Ok(())
    }

    #[cold]
    fn spill(&mut self) -> Result<()> {
        let writer = match &mut self.spill_file {
            Some(writer) => writer,
            none => none.insert(SegmentWriter::spill(self.scratch.folder)?),
        };
        sort(&mut self.buffer.entries, &self.buffer.records, 0);
        let mut segments = Vec::with_capacity(self.reduces as usize);
        for partition in 0..self.reduces {
            self.scratch.activity.record_step()?;
            self.buffer.write(partition, writer)?;
            segments.push(writer.end_segment()?);
        }
        self.spills.push(segments);
        self.buffer.records.clear();
        self.buffer.entries.clear();
        Ok(())
    }

    /// Writes the map output at `path`.
    pub fn finish(mut self, path: &Path) -> Result<()> {
        if self.spills.is_empty() {
            sort(&mut self.buffer.entries, &self.buffer.records, 0);
            return write_map_output(path, self.reduces, |partition, writer| {
                self.scratch.activity.record_step()?;
                self.buffer.write(partition, writer)
            });
        }
        self.spill()?;
        drop(self.buffer);
        write_map_output(path, self.reduces, |partition, writer| {
            let segments = self.spills.iter().map(|spill| Ok(spill[partition as usize].clone()));
            Merge::new(segments, self.scratch)?.copy_to(writer)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::mapreduce::activity::Activity;
    use crate::mapreduce::testing::seeded;

    type Records = Vec<(Vec<u8>, Vec<u8>)>;

    /// Keys that agree for long, and end in the bytes that padding could be mistaken for.
    fn records() -> impl Strategy<Value = Records> {
        let shared = prop_oneof![Just(0), Just(6), Just(13), Just(15), Just(62), Just(130)];
        let key = (shared, vec(prop_oneof![Just(0u8), Just(1), Just(255)], 0..4))
            .prop_map(|(shared, tail)| [vec![0; shared], tail].concat());
        vec((key, vec(any::<u8>(), 0..3)), 0..100)
    }

    fn write(records: &Records, reduces: u32, scratch: Scratch) -> std::path::PathBuf {
        let mut sorter = Sorter::new(reduces, None, scratch);
        for (key, value) in records {
            sorter.push(key, value).unwrap();
        }
        let path = scratch.folder.join("map");
        sorter.finish(&path).unwrap();
        path
    }

    fn read(path: &Path, reduces: u32, scratch: Scratch) -> Result<Records> {
        let mut records = Vec::new();
        for partition in 0..reduces {
            let segment = Segment::of_map_output(path.into(), partition);
            Merge::new([segment].into_iter(), scratch)?.drain(|key, value| {
                records.push((key.to_vec(), value.to_vec()));
                Ok(())
            })?;
        }
        Ok(records)
    }

    proptest! {
        #![proptest_config(seeded(150))]
        #[test]
        fn any_budget_gives_a_stable_sort(mut records in records(), reduces in 1u32..4, memory in 1usize..9000) {
            let folder = tempfile::tempdir().unwrap();
            let scratch = Scratch { folder: folder.path(), memory, activity: &Activity::default() };
            let path = write(&records, reduces, scratch);
            records.sort_by_key(|(key, _)| (partition(key, reduces), key.clone()));
            prop_assert_eq!(read(&path, reduces, scratch).unwrap(), records);
        }

        #[test]
        fn any_damage_to_a_map_output_is_noticed(records in records(), place: prop::sample::Index, damage in 0..3) {
            let folder = tempfile::tempdir().unwrap();
            let scratch = Scratch { folder: folder.path(), memory: 1 << 20, activity: &Activity::default() };
            let path = write(&records, 2, scratch);
            let intact = std::fs::read(&path).unwrap();
            let (mut bytes, place) = (intact.clone(), place.index(intact.len()));
            match damage {
                0 => bytes[place] ^= 1,
                1 => bytes.truncate(place),
                _ => bytes[place..].fill(0),
            }
            prop_assume!(bytes != intact);
            std::fs::write(&path, bytes).unwrap();
            prop_assert!(read(&path, 2, scratch).unwrap_err().to_string().contains("damaged"));
        }
    }
}
