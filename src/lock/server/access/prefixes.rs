//! A set of lock names, given by how they start.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use crate::lock::protocol::name::Name;

/// No member starts with another, so only the nearest one below a name can cover it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prefixes(Arc<BTreeSet<Name>>);

impl Prefixes {
    pub fn everything() -> Self {
        let mut all = Self::default();
        all.add(Name::from(""));
        all
    }

    pub fn add(&mut self, prefix: Name) {
        if self.cover(&prefix) {
            return;
        }
        while let Some(longer) = self.next_after(&prefix).filter(|next| starts_with(next, &prefix)).cloned() {
            Arc::make_mut(&mut self.0).remove(&longer);
        }
        Arc::make_mut(&mut self.0).insert(prefix);
    }

    pub fn cover(&self, name: &Name) -> bool {
        self.0.range(..=name).next_back().is_some_and(|prefix| starts_with(name, prefix))
    }

    pub fn cover_everything(&self) -> bool {
        self.cover(&Name::from(""))
    }

    /// For a name that is not covered, the first name after it that is.
    pub fn next_after(&self, name: &Name) -> Option<&Name> {
        self.0.range((Excluded(name), Unbounded)).next()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

fn starts_with(name: &Name, prefix: &Name) -> bool {
    name.as_bytes().starts_with(prefix.as_bytes())
}
