//! Changes that wait for one write, with only the last kept for each subject.
//!
//! So the limits on what is stored bound a batch, however long the store hangs or fails.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::state::Change;
use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::name::{Name, Token};

/// What a change is about, in the order of writing. A crash may cut a write short, and no session
/// may be left above the ceiling.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    TokenCeiling,
    Session(SessionId),
    Pin(Name),
    Timed(Token, Name),
}

#[derive(Debug, Default)]
pub struct Batch {
    changes: BTreeMap<Subject, Change>,
    pushed: usize,
}

impl Batch {
    /// Only for a batch that the store has not been given.
    pub fn push(&mut self, change: Change) {
        self.pushed += 1;
        let key = match &change {
            Change::TokenCeiling(_) => Subject::TokenCeiling,
            Change::PutSession(id, _) | Change::EndSession(id) => Subject::Session(*id),
            Change::Pin(name) | Change::Unpin(name) => Subject::Pin(name.clone()),
            Change::PutTimed(token, name, _) | Change::EndTimed(token, name) => {
                Subject::Timed(*token, name.clone())
            }
        };
        match self.changes.entry(key) {
            Entry::Vacant(entry) => _ = entry.insert(change),
            // A pin and an unpin undo each other. Keeping the last would leave an entry for every name ever used.
            Entry::Occupied(entry) if matches!(entry.key(), Subject::Pin(_)) => {
                let earlier = entry.remove();
                assert_ne!(earlier, change, "pins and unpins of a name must alternate");
            }
            Entry::Occupied(mut entry) => _ = entry.insert(change),
        }
    }

    /// For a retry. Any part of this batch may be in the store already, so nothing cancels out.
    pub fn merge(&mut self, later: Self) {
        self.changes.extend(later.changes);
        self.pushed += later.pushed;
    }

    pub fn changes(&self) -> impl ExactSizeIterator<Item = &Change> {
        self.changes.values()
    }

    /// How many changes it stands for.
    pub fn pushed(&self) -> usize {
        self.pushed
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::state::{SessionRecord, Snapshot};
    use super::*;

    fn change(state: &Snapshot, kind: u8, key: u64, step: u64) -> Change {
        let record = SessionRecord { broken: vec![(key.into(), Token(step))], ..SessionRecord::default() };
        match kind {
            0 => Change::TokenCeiling(Token(step)),
            1 => Change::PutSession(SessionId(key), Box::new(record)),
            2 => Change::EndSession(SessionId(key)),
            _ if state.pinned.contains(&key.into()) => Change::Unpin(key.into()),
            _ => Change::Pin(key.into()),
        }
    }

    proptest! {
        #![proptest_config(crate::rpc::seeded())]

        /// Each round is some changes, and how many of the batch a failing write stores.
        #[test]
        fn a_batch_that_failed_part_way_still_ends_in_the_right_state(
            rounds in prop::collection::vec((prop::collection::vec((0..5u8, 0..3u64), 0..12), 0..8usize), 1..6)
        ) {
            let (mut expected, mut stored) = (Snapshot::default(), Snapshot::default());
            let (mut batch, mut count) = (Batch::default(), 0);
            for (changes, written) in rounds {
                let mut later = Batch::default();
                for (kind, key) in changes {
                    count += 1;
                    let change = change(&expected, kind, key, count as u64);
                    expected.apply(&change);
                    later.push(change);
                }
                batch.merge(later);
                for change in batch.changes().take(written) {
                    stored.apply(change);
                }
            }
            for change in batch.changes() {
                stored.apply(change);
            }
            prop_assert_eq!((stored, batch.pushed()), (expected, count));
        }
    }

    #[test]
    fn it_grows_with_the_state_and_not_with_the_changes() {
        let mut batch = Batch::default();
        for step in 0..10_000u64 {
            batch.push(Change::PutSession(SessionId(7), Box::default()));
            batch.push(Change::Pin(step.into()));
            batch.push(Change::Unpin(step.into()));
            batch.push(Change::TokenCeiling(Token(step)));
        }
        let expected = [Change::TokenCeiling(Token(9_999)), Change::PutSession(SessionId(7), Box::default())];
        assert!(batch.changes().eq(&expected));
    }
}
