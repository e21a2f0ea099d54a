//! The fuzz targets, which the tests run briefly and `make fuzz` at length. No ordinary build has them.

use crate::lock::fuzzing as lock;
#[cfg(feature = "mapreduce")]
use crate::mapreduce::fuzzing as mapreduce;
use crate::rpc::fuzzing as rpc;
use crate::rpc::transport::shm::fuzzing as shm;

/// A parser, and what must hold of it for any input.
pub struct Target {
    /// As `make fuzz` takes it.
    pub name: &'static str,
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Says whether the parser accepted the input, and panics if it misbehaved.
    pub check: fn(&[u8]) -> bool,
}

/// Every target.
pub const TARGETS: &[Target] = &[
    Target { name: "frames", seeds: rpc::frame_seeds, check: rpc::check_frames },
    Target { name: "rings", seeds: shm::ring_seeds, check: shm::check_rings },
    Target { name: "messages", seeds: lock::message_seeds, check: lock::check_message },
    Target { name: "addresses", seeds: lock::address_seeds, check: lock::check_address },
    Target { name: "state", seeds: lock::state_seeds, check: lock::check_state },
    #[cfg(feature = "mapreduce")]
    Target { name: "segments", seeds: mapreduce::segment_seeds, check: mapreduce::check_segment },
];

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::{Config, TestRunner};

    use super::*;

    #[derive(Clone, Copy, Debug)]
    enum Edit {
        Replace(u8),
        Insert(u8),
        Remove,
        Cut,
    }

    fn edit() -> impl Strategy<Value = Edit> {
        let byte = || prop_oneof![any::<u8>(), select(&[0, 1, 2, 0x7f, 0x80, 0xff][..])];
        prop_oneof![
            6 => byte().prop_map(Edit::Replace),
            1 => byte().prop_map(Edit::Insert),
            1 => Just(Edit::Remove),
            1 => Just(Edit::Cut),
        ]
    }

    fn edited(mut bytes: Vec<u8>, edits: Vec<(Index, Edit)>) -> Vec<u8> {
        for (place, edit) in edits {
            if bytes.is_empty() {
                break;
            }
            let at = place.index(bytes.len());
            match edit {
                Edit::Replace(byte) => bytes[at] = byte,
                Edit::Insert(byte) => bytes.insert(at, byte),
                Edit::Remove => _ = bytes.remove(at),
                Edit::Cut => bytes.truncate(at),
            }
        }
        bytes
    }

    #[test]
    fn every_parser_accepts_its_seeds() {
        for target in TARGETS {
            for seed in (target.seeds)() {
                assert!((target.check)(&seed), "{}: {}", target.name, seed.escape_ascii());
            }
        }
    }

    #[test]
    fn every_parser_withstands_damage_to_its_seeds() {
        const CASES: u32 = 2_000;
        for target in TARGETS {
            let inputs = (select((target.seeds)()), vec((any::<Index>(), edit()), 1..4))
                .prop_map(|(seed, edits)| edited(seed, edits));
            let accepted = Cell::new(0);
            let outcome =
                TestRunner::new(Config { cases: CASES, ..crate::rpc::seeded() }).run(&inputs, |input| {
                    accepted.set(accepted.get() + u32::from((target.check)(&input)));
                    Ok(())
                });
            assert_eq!(outcome, Ok(()), "{}", target.name);
            // A target that refuses everything, as at a checksum, or nothing, tests little.
            let accepted = accepted.get();
            assert!((CASES / 20..CASES - CASES / 20).contains(&accepted), "{}: {accepted}", target.name);
        }
    }
}
