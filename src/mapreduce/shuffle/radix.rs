//! Sorts records by key, and keeps the order of those with equal keys.
//!
//! Real keys use few of the values that a byte can have, so a radix sort by bytes would need many
//! passes. Instead each byte is replaced by its rank among those that occur in its position. The
//! ranks of several bytes then fit in one number, and a start that all keys share takes no room.

use super::record::{field_at, short};

/// Below this, comparing keys is quicker than making the tables.
const FEWEST: usize = 1024;

/// Bounds the recursion: keys that agree for longer are compared whole.
const MAX_DEPTH: usize = 128;

/// The bytes of a key that one round looks at.
const WINDOW: usize = 16;

const DIGIT_BITS: usize = 11;
const DIGITS: usize = 3;

#[derive(Clone, Copy, Default)]
pub struct SortEntry {
    /// Sorts as the keys do, but may be equal where they are not.
    rank: u32,
    /// Where the record starts. A later record has a higher place.
    pub place: u32,
}

impl SortEntry {
    pub fn at(place: usize) -> Self {
        Self { rank: 0, place: place as u32 }
    }

    #[inline(always)]
    fn key(self, records: &[u8]) -> &[u8] {
        &records[field_at(records, self.place as usize)]
    }

    /// Up to `length` bytes of the key, from `depth` on.
    #[inline(always)]
    fn window(self, records: &[u8], depth: usize, length: usize) -> &[u8] {
        let rest = self.key(records).get(depth..).unwrap_or_default();
        &rest[..rest.len().min(length)]
    }

    fn digit(self, number: usize) -> usize {
        self.rank as usize >> (number * DIGIT_BITS) & ((1 << DIGIT_BITS) - 1)
    }
}

/// The entries are in the order of their places. `spare` is as long as they are.
pub fn sort(entries: &mut [SortEntry], spare: &mut [SortEntry], records: &[u8]) {
    Sort { records, spare, few: Vec::new() }.run(entries, 0);
}

struct Sort<'a> {
    records: &'a [u8],
    spare: &'a mut [SortEntry],
    few: Vec<u128>,
}

impl Sort<'_> {
    /// The keys agree in their first `depth` bytes, if those that end sooner are padded with zeros.
    fn run(&mut self, entries: &mut [SortEntry], depth: usize) {
        let records = self.records;
        if depth >= MAX_DEPTH {
            return entries.sort_unstable_by_key(|entry| (entry.key(records), entry.place));
        }
        let ranked = if entries.len() < FEWEST {
            self.sort_few(entries, depth)
        } else {
            let ranked = rank(entries, records, depth);
            if ranked > 0 {
                sort_by_rank(entries, &mut self.spare[..entries.len()]);
            }
            ranked
        };
        if ranked == 0 {
            // The keys have ended, and can differ only in how many zeros they end with.
            return entries.sort_unstable_by_key(|entry| (entry.key(records).len(), entry.place));
        }
        for ties in entries.chunk_by_mut(|a, b| a.rank == b.rank) {
            if ties.len() > 1 {
                self.run(ties, depth + ranked);
            }
        }
    }

    /// Sorts and ranks the entries by 12 bytes, and gives that number, or 0 if all keys have ended.
    fn sort_few(&mut self, entries: &mut [SortEntry], depth: usize) -> usize {
        const BYTES: usize = 12;
        let mut longest = 0;
        self.few.clear();
        self.few.extend(entries.iter().map(|entry| {
            let window = entry.window(self.records, depth, BYTES);
            longest = longest.max(window.len());
            short(window).unwrap_or_default().swap_bytes() | u128::from(entry.place)
        }));
        if longest == 0 {
            return 0;
        }
        self.few.sort_unstable();
        let (mut rank, mut last) = (0, 0);
        for (entry, &sorted) in entries.iter_mut().zip(&self.few) {
            rank += u32::from(sorted >> u32::BITS != last);
            (*entry, last) = (SortEntry { rank, place: sorted as u32 }, sorted >> u32::BITS);
        }
        BYTES
    }
}

/// Ranks the entries by as many bytes as fit, and gives that number. It is 0 if all keys have ended.
fn rank(entries: &mut [SortEntry], records: &[u8], depth: usize) -> usize {
    let (mut occurs, mut shortest, mut longest) = ([[false; 256]; WINDOW], WINDOW, 0);
    for entry in entries.iter() {
        let window = entry.window(records, depth, WINDOW);
        for (occurs, &byte) in occurs.iter_mut().zip(window) {
            occurs[usize::from(byte)] = true;
        }
        (shortest, longest) = (shortest.min(window.len()), longest.max(window.len()));
    }
    // A key that has ended counts as going on with zeros, which add nothing to its rank.
    for occurs in &mut occurs[shortest..] {
        occurs[0] = true;
    }
    let values = occurs.each_ref().map(|occurs| occurs.iter().filter(|&&occurs| occurs).count() as u64);
    let (mut ranked, mut weight) = (0, 1);
    while ranked < longest && weight * values[ranked] <= 1 << u32::BITS {
        weight *= values[ranked];
        ranked += 1;
    }
    // What each byte adds to the rank, which is a number whose digits have different bases.
    let mut worth = [[0u32; 256]; WINDOW];
    for position in 0..ranked {
        weight /= values[position];
        for (lower, byte) in (0..).zip((0..256).filter(|&byte| occurs[position][byte])) {
            worth[position][byte] = (lower * weight) as u32;
        }
    }
    for entry in entries {
        let window = entry.window(records, depth, ranked);
        entry.rank = worth.iter().zip(window).map(|(worth, &byte)| worth[usize::from(byte)]).sum();
    }
    ranked
}

fn sort_by_rank(entries: &mut [SortEntry], spare: &mut [SortEntry]) {
    let mut counts = [[0u32; 1 << DIGIT_BITS]; DIGITS];
    for entry in entries.iter() {
        for (number, counts) in counts.iter_mut().enumerate() {
            counts[entry.digit(number)] += 1;
        }
    }
    let (mut from, mut to) = (entries, spare);
    for (number, counts) in counts.iter_mut().enumerate() {
        let mut start = 0;
        for count in counts.iter_mut() {
            start += std::mem::replace(count, start);
        }
        for entry in from.iter() {
            let next = &mut counts[entry.digit(number)];
            to[*next as usize] = *entry;
            *next += 1;
        }
        (from, to) = (to, from);
    }
    // An odd number of passes ends in `spare`.
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::mapreduce::shuffle::record::put_record;
    use crate::mapreduce::testing::seeded;

    proptest! {
        #![proptest_config(seeded(40))]
        #[test]
        fn keys_of_any_alphabet_and_shared_start_are_sorted_stably(
            seed: u64,
            shared in prop::sample::select(vec![0, 3, 15, 16, 40, 140]),
            values in prop::sample::select(vec![1, 2, 10, 256]),
            longest in 0usize..40,
        ) {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut records, mut entries) = (Vec::new(), Vec::new());
            for _ in 0..4 * FEWEST {
                let mut key = vec![if random.bool() { 0 } else { 7 }; shared];
                key.extend((0..random.usize(..=longest)).map(|_| random.u16(..values) as u8));
                entries.push(SortEntry::at(records.len()));
                put_record(&mut records, &key, b"\xff");
            }
            let mut expected = entries.clone();
            expected.sort_by_key(|entry| entry.key(&records));
            sort(&mut entries, &mut expected.clone(), &records);
            prop_assert!(entries.iter().map(|entry| entry.place).eq(expected.iter().map(|entry| entry.place)));
        }
    }
}
