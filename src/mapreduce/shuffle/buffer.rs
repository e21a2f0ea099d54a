//! A map task's records in memory. Each partition fills chunks of its own, so that it can be sorted
//! alone: within the processor's cache, and with entries for that partition only.

use std::ops::Range;

use super::radix::{SortEntry, sort};
use super::record::{field_at, put_record, short};
use super::segment::SegmentWriter;
use crate::Result;
use crate::mapreduce::limits::BLOCK_BYTES;
use crate::sys::{prefer_huge_pages, prefetch};

/// Two lengths, and a key and a value that are each written as 16 bytes.
const SHORT_RECORD_BYTES: usize = 34;

#[derive(Clone, Default)]
struct Partition {
    /// Where the chunk that is being filled starts, and the part of it that is free.
    start: u32,
    free: Range<u32>,
    /// The records in its earlier chunks.
    full: Vec<Range<u32>>,
    records: u32,
}

pub struct SortBuffer {
    chunks: Vec<u8>,
    chunk_bytes: usize,
    full_chunks: usize,
    partitions: Vec<Partition>,
    /// In any one partition.
    most_records: u32,
    /// Those of the partition that is being sorted, and as many again.
    entries: Vec<SortEntry>,
    encoded: Vec<u8>,
}

impl SortBuffer {
    pub fn new(partitions: u32, memory: usize) -> Self {
        Self {
            chunks: Vec::new(),
            // So that the unused ends of chunks take little of the memory.
            chunk_bytes: (memory / 32 / partitions as usize).min(BLOCK_BYTES),
            full_chunks: 0,
            partitions: vec![Partition::default(); partitions as usize],
            most_records: 0,
            entries: Vec::new(),
            encoded: Vec::new(),
        }
    }

    /// With what the sort will need.
    #[inline]
    pub fn bytes(&self) -> usize {
        let entries = 2 * size_of::<SortEntry>() * self.most_records as usize;
        self.chunks.len() + 2 * size_of::<Range<u32>>() * self.full_chunks + entries
    }

    /// Huge pages are far quicker to get and to read in no order. Only what is used takes memory.
    pub fn reserve(&mut self, memory: usize) {
        // Without the room, the buffer grows as it is filled.
        let _ = self.chunks.try_reserve_exact(memory);
        prefer_huge_pages(&self.chunks);
    }

    #[inline(always)]
    pub fn push(&mut self, partition: u32, key: &[u8], value: &[u8]) {
        let Partition { free, records, .. } = &mut self.partitions[partition as usize];
        *records += 1;
        self.most_records = self.most_records.max(*records);
        let room =
            self.chunks[free.start as usize..free.end as usize].first_chunk_mut::<SHORT_RECORD_BYTES>();
        let (Some(room), Some(short_key), Some(short_value)) = (room, short(key), short(value)) else {
            return self.push_any(partition, key, value);
        };
        room[0] = key.len() as u8;
        room[1..17].copy_from_slice(&short_key.to_le_bytes());
        room[key.len() + 1] = value.len() as u8;
        room[key.len() + 2..][..16].copy_from_slice(&short_value.to_le_bytes());
        free.start += (key.len() + value.len() + 2) as u32;
    }

    #[inline(never)]
    fn push_any(&mut self, partition: u32, key: &[u8], value: &[u8]) {
        let Partition { start, free, full, .. } = &mut self.partitions[partition as usize];
        if key.len() + value.len() < free.len() {
            self.encoded.clear();
            put_record(&mut self.encoded, key, value);
            if self.encoded.len() <= free.len() {
                self.chunks[free.start as usize..][..self.encoded.len()].copy_from_slice(&self.encoded);
                free.start += self.encoded.len() as u32;
                return;
            }
        }
        if *start < free.start {
            full.push(*start..free.start);
            self.full_chunks += 1;
        }
        *start = self.chunks.len() as u32;
        put_record(&mut self.chunks, key, value);
        let filled = self.chunks.len();
        // Several such records must fit, or the room would only be wasted.
        if 4 * (filled - *start as usize) <= self.chunk_bytes {
            self.chunks.resize(*start as usize + self.chunk_bytes, 0);
        }
        *free = filled as u32..self.chunks.len() as u32;
    }

    /// Sorts one partition's records, and writes them.
    pub fn write(&mut self, partition: u32, writer: &mut SegmentWriter) -> Result<()> {
        let Partition { start, ref free, ref full, records } = self.partitions[partition as usize];
        let (chunks, entries) = (self.chunks.as_slice(), &mut self.entries);
        let end_of = |place| field_at(chunks, field_at(chunks, place).end).end;
        entries.clear();
        entries.reserve_exact(2 * self.most_records as usize);
        for chunk in full.iter().chain([&(start..free.start)]) {
            let mut place = chunk.start as usize;
            while place < chunk.end as usize {
                entries.push(SortEntry::at(place));
                place = end_of(place);
            }
        }
        assert_eq!(entries.len(), records as usize, "a partition's records are miscounted");
        entries.resize(2 * records as usize, SortEntry::default());
        let (entries, spare) = entries.split_at_mut(records as usize);
        sort(entries, spare, chunks);
        for (index, entry) in entries.iter().enumerate() {
            if let Some(later) = entries.get(index + 24) {
                // A record may lie across two lines of the cache.
                prefetch(&chunks[later.place as usize]);
                prefetch(&chunks[(later.place as usize + 31).min(chunks.len() - 1)]);
            }
            let place = entry.place as usize;
            writer.push_encoded(&chunks[place..], end_of(place) - place)?;
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        self.chunks.clear();
        self.partitions.fill(Partition::default());
        (self.full_chunks, self.most_records, self.entries) = (0, 0, Vec::new());
    }
}
