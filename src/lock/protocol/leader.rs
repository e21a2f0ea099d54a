//! A lock's leader, and what a watcher has seen of it.

use super::name::Token;
use crate::rpc::protocol::marshal::wire_struct;

/// A lock's oldest holder.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leader {
    /// Its fencing token.
    pub token: u64,
    /// What it attached, such as its address; empty if nothing.
    pub value: Vec<u8>,
}

/// A token, and how often its holder has changed its value. A later state of a lock has a higher one.
pub type Stamp = (Token, u64);

wire_struct! {
    /// A leader on the wire.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Sighting {
        pub stamp: Stamp,
        pub value: Vec<u8>,
    }
}

impl From<Sighting> for Leader {
    fn from(Sighting { stamp: (token, _), value }: Sighting) -> Self {
        Self { token: token.0, value }
    }
}

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Seen {
        /// That of the last leader, even if there has been none since.
        pub newest: Stamp,
        pub is_vacant: bool,
    }
}

impl Seen {
    pub fn after(earlier: Option<Self>, leader: Option<&Sighting>) -> Self {
        let newest = leader.map(|leader| leader.stamp).or(earlier.map(|seen| seen.newest));
        Self { newest: newest.unwrap_or_default(), is_vacant: leader.is_none() }
    }
}
