//! Sorts a map task's records by partition and key, spilling to disk when memory is full.
//! Records with equal keys keep their order.

use std::path::Path;

use super::buffer::SortBuffer;
use super::merge::{Merge, Scratch};
use super::order::ValueOrder;
use super::record::partition;
use super::segment::{Segment, SegmentWriter, write_map_output};
use crate::Result;

/// A task that stays below this is spared the cost of clearing huge pages.
const SMALL_BUFFER_BYTES: usize = 2 << 20;

pub struct Sorter<'a> {
    scratch: Scratch<'a>,
    reduces: u32,
    order: Option<ValueOrder>,
    stored_key: Vec<u8>,
    buffer: SortBuffer,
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
            buffer: SortBuffer::new(reduces, scratch.memory),
            full_at: scratch.memory.min(SMALL_BUFFER_BYTES),
            spill_file: None,
            spills: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let partition = partition(key, self.reduces);
        match self.order {
            None => self.buffer.push(partition, key, value),
            Some(order) => self.push_ordered(order, partition, key, value)?,
        }
        if self.buffer.bytes() >= self.full_at { self.make_room() } else { Ok(()) }
    }

    #[inline(never)]
    fn push_ordered(&mut self, order: ValueOrder, partition: u32, key: &[u8], value: &[u8]) -> Result<()> {
        let value = order.store(key, value, &mut self.stored_key)?;
        self.buffer.push(partition, &self.stored_key, value);
        Ok(())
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
        let mut segments = Vec::with_capacity(self.reduces as usize);
        for partition in 0..self.reduces {
            self.scratch.activity.record_step()?;
            self.buffer.write(partition, writer)?;
            segments.push(writer.end_segment()?);
        }
        self.spills.push(segments);
        self.buffer.clear();
        Ok(())
    }

    /// Writes the map output at `path`.
    pub fn finish(mut self, path: &Path) -> Result<()> {
        if self.spills.is_empty() {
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
            Merge::new([segment].into_iter(), scratch)?.drain_records(None, |key, value| {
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
