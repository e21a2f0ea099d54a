//! Merges sorted segments. Equal keys come out in the order of their segments.

use std::path::Path;

use super::order::ValueOrder;
use super::segment::{Cursor, Segment, SegmentWriter};
use crate::Result;
use crate::mapreduce::activity::Activity;
use crate::mapreduce::limits::{BLOCK_BYTES, MAX_MERGE_WIDTH};
use crate::sys::plugin::Values;

/// What a task may use to sort and merge.
#[derive(Clone, Copy)]
pub struct Scratch<'a> {
    pub folder: &'a Path,
    pub memory: usize,
    pub activity: &'a Activity,
}

/// The current record of one cursor. Most comparisons end at the prefix.
#[derive(Clone, Copy)]
struct Head {
    prefix: u64,
    cursor: usize,
}

pub struct Merge<'a> {
    cursors: Vec<Cursor>,
    /// A binary heap, least first. The standard one cannot compare through `cursors`.
    heap: Vec<Head>,
    activity: &'a Activity,
}

impl<'a> Merge<'a> {
    /// Merges any number of segments, in several passes if they are too many for one.
    pub fn new(
        segments: impl ExactSizeIterator<Item = Result<Segment>>,
        scratch: Scratch<'a>,
    ) -> Result<Self> {
        let width = (scratch.memory / (2 * BLOCK_BYTES)).clamp(2, MAX_MERGE_WIDTH);
        let mut segments = segments;
        if segments.len() <= width {
            return Self::open(segments, scratch.activity);
        }
        let mut spill = SegmentWriter::spill(scratch.folder)?;
        let mut merged = Vec::new();
        while segments.len() > 0 {
            Self::open(segments.by_ref().take(width), scratch.activity)?
                .drain(|key, value| spill.push(key, value))?;
            merged.push(spill.end_segment());
        }
        drop((segments, spill));
        Self::new(merged.into_iter(), scratch)
    }

    fn open(segments: impl Iterator<Item = Result<Segment>>, activity: &'a Activity) -> Result<Self> {
        let mut merge = Self { cursors: Vec::new(), heap: Vec::new(), activity };
        for segment in segments {
            activity.record_step()?;
            let mut cursor = Cursor::new(segment?);
            if let Some(prefix) = cursor.advance()? {
                merge.heap.push(Head { prefix, cursor: merge.cursors.len() });
                merge.cursors.push(cursor);
            }
        }
        for place in (0..merge.heap.len() / 2).rev() {
            merge.sink(place);
        }
        Ok(merge)
    }

    #[inline]
    fn precedes(&self, a: Head, b: Head) -> bool {
        if a.prefix != b.prefix {
            return a.prefix < b.prefix;
        }
        (self.cursors[a.cursor].key(), a.cursor) < (self.cursors[b.cursor].key(), b.cursor)
    }

    #[inline]
    fn sink(&mut self, mut place: usize) {
        loop {
            let mut child = 2 * place + 1;
            if child + 1 < self.heap.len() {
                child += usize::from(self.precedes(self.heap[child + 1], self.heap[child]));
            }
            if child >= self.heap.len() || self.precedes(self.heap[place], self.heap[child]) {
                return;
            }
            self.heap.swap(place, child);
            place = child;
        }
    }

    #[inline]
    fn current(&self) -> Option<&Cursor> {
        self.heap.first().map(|head| &self.cursors[head.cursor])
    }

    #[inline]
    fn advance(&mut self) -> Result<()> {
        match self.cursors[self.heap[0].cursor].advance()? {
            Some(prefix) => self.heap[0].prefix = prefix,
            None => drop(self.heap.swap_remove(0)),
        }
        self.sink(0);
        self.activity.record_step()
    }

    /// Passes every record to `take`.
    pub fn drain(mut self, mut take: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        while let Some(cursor) = self.current() {
            take(cursor.key(), cursor.value())?;
            self.advance()?;
        }
        Ok(())
    }

    /// Passes every record to `take` as it was before it was stored for `order`.
    pub fn drain_restored(
        self,
        order: Option<ValueOrder>,
        mut take: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let Some(order) = order else { return self.drain(take) };
        let mut key = Vec::new();
        self.drain(|stored, value| {
            let shared = ValueOrder::restore_key(stored, &mut key);
            take(&key, if order == ValueOrder::Bytes { &stored[shared..] } else { value })
        })
    }

    /// Passes every key to `take`, once, with a stream of its values.
    pub fn drain_groups(
        mut self,
        order: Option<ValueOrder>,
        mut take: impl FnMut(&[u8], &mut Group<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        let (mut shared, mut restored) = (Vec::new(), Vec::new());
        while let Some(cursor) = self.current() {
            cursor.key().clone_into(&mut shared);
            if order.is_some() {
                shared.truncate(ValueOrder::restore_key(cursor.key(), &mut restored));
            }
            let mut group = Group { merge: &mut self, shared: &shared, order, place: Place::BeforeFirst };
            take(if order.is_some() { &restored } else { &shared }, &mut group)?;
            while (&mut group).next()?.is_some() {}
        }
        Ok(())
    }
}

#[derive(PartialEq)]
enum Place {
    BeforeFirst,
    AtValue,
    PastLast,
}

/// The values of one key in a merge.
pub struct Group<'m, 'a> {
    merge: &'m mut Merge<'a>,
    /// The stored key, or under an order the part of it that all these values share.
    shared: &'m [u8],
    order: Option<ValueOrder>,
    place: Place,
}

impl Values for &mut Group<'_, '_> {
    #[inline]
    fn next(&mut self) -> Result<Option<&[u8]>> {
        match self.place {
            Place::BeforeFirst => self.place = Place::AtValue,
            Place::AtValue => {
                self.merge.advance()?;
                let belongs = |key: &[u8]| match self.order {
                    None => key == self.shared,
                    Some(_) => key.starts_with(self.shared),
                };
                if !self.merge.current().map(Cursor::key).is_some_and(belongs) {
                    self.place = Place::PastLast;
                }
            }
            Place::PastLast => {}
        }
        let cursor = self.merge.current().filter(|_| self.place == Place::AtValue);
        Ok(cursor.map(|cursor| match self.order {
            Some(ValueOrder::Bytes) => &cursor.key()[self.shared.len()..],
            _ => cursor.value(),
        }))
    }
}
