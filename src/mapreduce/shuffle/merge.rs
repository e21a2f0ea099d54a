//! Merges sorted segments. Equal keys come out in the order of their segments.

use std::hint::select_unpredictable;
use std::path::Path;

use super::order::ValueOrder;
use super::record::{WidePrefix, put_bytes};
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

pub struct Merge<'a> {
    cursors: Vec<Cursor>,
    /// Of each cursor's current key. Most comparisons end here.
    prefixes: Vec<WidePrefix>,
    /// A tournament, whose nodes hold the cursor that lost there. Node N plays the winners of nodes
    /// 2N and 2N + 1, and the cursors stand for the nodes after the last.
    losers: Vec<usize>,
    winner: usize,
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
            Self::open(segments.by_ref().take(width), scratch.activity)?.copy_to(&mut spill)?;
            merged.push(spill.end_segment());
        }
        drop((segments, spill));
        Self::new(merged.into_iter(), scratch)
    }

    fn open(segments: impl Iterator<Item = Result<Segment>>, activity: &'a Activity) -> Result<Self> {
        let (mut cursors, mut prefixes) = (Vec::new(), Vec::new());
        for segment in segments {
            activity.record_step()?;
            let mut cursor = Cursor::new(segment?);
            if let Some(prefix) = cursor.advance()? {
                prefixes.push(prefix);
                cursors.push(cursor);
            }
        }
        let count = cursors.len();
        let mut merge = Self { cursors, prefixes, losers: vec![0; count], winner: 0, activity };
        if count == 0 {
            merge.prefixes.push(WidePrefix::END);
        } else {
            merge.winner = merge.play(1);
        }
        Ok(merge)
    }

    /// Fills in the losers from `node` down, and gives its winner.
    fn play(&mut self, node: usize) -> usize {
        if node >= self.cursors.len() {
            return node - self.cursors.len();
        }
        let (a, b) = (self.play(2 * node), self.play(2 * node + 1));
        let (winner, loser) = if precedes(&self.cursors, (self.prefixes[a], a), (self.prefixes[b], b)) {
            (a, b)
        } else {
            (b, a)
        };
        self.losers[node] = loser;
        winner
    }

    #[inline(always)]
    fn prefix(&self) -> WidePrefix {
        self.prefixes[self.winner]
    }

    #[inline(always)]
    fn current(&self) -> Option<&Cursor> {
        (!self.prefix().is_end()).then(|| &self.cursors[self.winner])
    }

    #[inline(always)]
    fn advance(&mut self) -> Result<()> {
        let mut winner = self.winner;
        let (cursors, prefixes, losers) =
            (&mut self.cursors[..], &mut self.prefixes[..], &mut self.losers[..]);
        let mut prefix = cursors[winner].advance()?.unwrap_or(WidePrefix::END);
        prefixes[winner] = prefix;
        let mut node = (losers.len() + winner) / 2;
        while node > 0 {
            // Each match is a toss of a coin, which a branch would guess wrong half the time.
            let (other, other_prefix) = (losers[node], prefixes[losers[node]]);
            let other_wins = precedes(cursors, (other_prefix, other), (prefix, winner));
            prefix = select_unpredictable(other_wins, other_prefix, prefix);
            losers[node] = select_unpredictable(other_wins, winner, other);
            winner = select_unpredictable(other_wins, other, winner);
            node /= 2;
        }
        self.winner = winner;
        self.activity.record_step()
    }

    pub fn copy_to(mut self, writer: &mut SegmentWriter) -> Result<()> {
        while let Some(cursor) = self.current() {
            cursor.copy_to(writer)?;
            self.advance()?;
        }
        Ok(())
    }

    /// Passes every record to `take`, as it was before it was stored for `order`. Where keys seldom
    /// repeat, this takes half the instructions of `drain_groups`.
    pub fn drain_records(
        mut self,
        order: Option<ValueOrder>,
        mut take: impl FnMut(&[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut restored = Vec::new();
        while let Some(cursor) = self.current() {
            let (mut key, mut value) = (cursor.key(), cursor.value());
            if let Some(order) = order {
                let shared = ValueOrder::restore_key(key, &mut restored);
                if order == ValueOrder::Bytes {
                    value = &key[shared..];
                }
                key = &restored;
            }
            take(key, value)?;
            self.advance()?;
        }
        Ok(())
    }

    /// Passes every key to `take`, once, with a stream of its values.
    pub fn drain_groups(
        mut self,
        order: Option<ValueOrder>,
        mut take: impl FnMut(&[u8], &mut KeyValues<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        let (mut shared, mut restored) = (Vec::new(), Vec::new());
        while let Some(cursor) = self.current() {
            shared.clear();
            put_bytes(&mut shared, cursor.key());
            if order.is_some() {
                shared.truncate(ValueOrder::restore_key(cursor.key(), &mut restored));
            }
            let prefix = self.prefix();
            let mut group = KeyValues {
                merge: &mut self,
                prefix,
                shared: &shared,
                order,
                place: ValuePlace::BeforeFirst,
            };
            take(if order.is_some() { &restored } else { &shared }, &mut group)?;
            while group.place != ValuePlace::PastLast {
                (&mut group).next()?;
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn precedes(cursors: &[Cursor], (first, a): (WidePrefix, usize), (second, b): (WidePrefix, usize)) -> bool {
    if second.is_long() && first == second {
        return (cursors[a].key(), a) < (cursors[b].key(), b);
    }
    first.precedes(second, a < b)
}

#[derive(PartialEq)]
enum ValuePlace {
    BeforeFirst,
    AtValue,
    PastLast,
}

/// The values of one key in a merge.
pub struct KeyValues<'m, 'a> {
    merge: &'m mut Merge<'a>,
    prefix: WidePrefix,
    /// The stored key, or under an order the part of it that all these values share.
    shared: &'m [u8],
    order: Option<ValueOrder>,
    place: ValuePlace,
}

impl Values for &mut KeyValues<'_, '_> {
    #[inline(always)]
    fn next(&mut self) -> Result<Option<&[u8]>> {
        match self.place {
            ValuePlace::BeforeFirst => self.place = ValuePlace::AtValue,
            ValuePlace::AtValue => {
                self.merge.advance()?;
                if !self.goes_on() {
                    self.place = ValuePlace::PastLast;
                    return Ok(None);
                }
            }
            ValuePlace::PastLast => return Ok(None),
        }
        let cursor = &self.merge.cursors[self.merge.winner];
        Ok(Some(match self.order {
            Some(ValueOrder::Bytes) => &cursor.key()[self.shared.len()..],
            _ => cursor.value(),
        }))
    }
}

impl KeyValues<'_, '_> {
    #[inline(always)]
    fn goes_on(&self) -> bool {
        let key = || self.merge.current().map(Cursor::key);
        if self.order.is_some() {
            return key().is_some_and(|key| key.starts_with(self.shared));
        }
        self.merge.prefix() <= self.prefix && (!self.prefix.is_long() || key() == Some(self.shared))
    }
}
