//! The clients that a server remembers, and the orders in which it would forget them.
//!
//! Peers choose some of the keys, so the indexes are trees: no seed to guess, and no pause to grow.
//! A client's usual request touches none of them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use slab::Slab;

use super::calls::Calls;
use super::ids::{Caller, ConnectionId};
use super::nonces::Nonces;
use crate::limits::UNCOUNTED_LANES;
use crate::rpc::protocol::wire::Nonce;
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;

/// In the order in which clients are forgotten: those without a connection are mostly dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// Absent for so long that its calls have been dropped.
    Departed,
    Absent,
    Connected,
}

/// Its presence, when it was seen and its number of lanes change only through [`Clients::change`].
pub struct Client {
    pub caller: Caller,
    /// The server nonce that it was told.
    pub srv_nonce: Nonce,
    /// Who bound. Nonces are easy to guess, so another may not use the record.
    pub bound_by: Arc<Peer>,
    /// Its newest, on which its replies go.
    pub connection: Option<ConnectionId>,
    pub has_departed: bool,
    pub last_seen: Time,
    pub calls: Calls,
}

impl Client {
    pub fn is_extended(&self) -> bool {
        matches!(self.calls, Calls::Lanes(_))
    }

    fn presence(&self) -> Presence {
        match self.connection {
            Some(_) => Presence::Connected,
            None if self.has_departed => Presence::Departed,
            None => Presence::Absent,
        }
    }
}

pub struct Clients {
    pub nonces: Nonces,
    slots: Slab<Client>,
    added: u32,
    /// Anonymous clients are in no index: the limit on connections is theirs.
    by_nonce: BTreeMap<Nonce, Caller>,
    by_idleness: BTreeSet<(Presence, Time, Caller)>,
    /// Those whose lanes count: the absent first, then by their number of lanes.
    by_width: BTreeSet<(bool, Reverse<usize>, Caller)>,
    counted_lanes: usize,
    departed: usize,
}

impl Clients {
    pub fn new(random: u64) -> Self {
        Self {
            nonces: Nonces::new(random),
            slots: Slab::new(),
            added: 0,
            by_nonce: BTreeMap::new(),
            by_idleness: BTreeSet::new(),
            by_width: BTreeSet::new(),
            counted_lanes: 0,
            departed: 0,
        }
    }

    /// For a new extended client.
    pub fn issue_nonce(&mut self) -> Option<Nonce> {
        std::iter::from_fn(|| self.nonces.issue_to_client()).find(|nonce| !self.by_nonce.contains_key(nonce))
    }

    pub fn count(&self) -> usize {
        self.by_nonce.len()
    }

    pub fn departed_count(&self) -> usize {
        self.departed
    }

    pub fn counted_lanes(&self) -> usize {
        self.counted_lanes
    }

    #[inline]
    pub fn get(&self, caller: Caller) -> Option<&Client> {
        self.slots.get(caller.index()).filter(|client| client.caller == caller)
    }

    #[inline]
    pub fn get_mut(&mut self, caller: Caller) -> Option<&mut Client> {
        self.slots.get_mut(caller.index()).filter(|client| client.caller == caller)
    }

    pub fn slot_count(&self) -> usize {
        self.slots.capacity()
    }

    pub fn in_slot(&self, slot: usize) -> Option<&Client> {
        self.slots.get(slot)
    }

    pub fn with_nonce(&self, nonce: Nonce) -> Option<&Client> {
        self.get(*self.by_nonce.get(&nonce)?)
    }

    pub fn most_idle(&self) -> Option<Caller> {
        Some(self.by_idleness.first()?.2)
    }

    /// With when it lost its connection.
    pub fn longest_absent(&self) -> Option<(Time, Caller)> {
        let start = (Presence::Absent, Time::ZERO, Caller::new(0, 0, Nonce::NONE));
        let &(presence, since, caller) = self.by_idleness.range(start..).next()?;
        (presence == Presence::Absent).then_some((since, caller))
    }

    pub fn widest(&self) -> Option<Caller> {
        Some(self.by_width.first()?.2)
    }

    pub fn insert(
        &mut self,
        now: Time,
        nonce: Nonce,
        srv_nonce: Nonce,
        bound_by: Arc<Peer>,
        calls: Calls,
    ) -> Caller {
        self.added = self.added.wrapping_add(1);
        let caller = Caller::new(self.added, self.slots.vacant_key(), nonce);
        let (connection, has_departed) = (None, false);
        self.slots.insert(Client {
            caller,
            srv_nonce,
            bound_by,
            connection,
            has_departed,
            last_seen: now,
            calls,
        });
        if nonce != Nonce::NONE {
            let replaced = self.by_nonce.insert(nonce, caller);
            assert!(replaced.is_none(), "a new record would forget the old one's calls");
        }
        self.list(caller);
        caller
    }

    pub fn remove(&mut self, caller: Caller) -> Client {
        self.unlist(caller);
        self.by_nonce.remove(&caller.nonce());
        let client = self.slots.remove(caller.index());
        if matches!(client.calls, Calls::Window(_)) {
            self.nonces.retire(client.srv_nonce);
        }
        client
    }

    pub fn change(&mut self, caller: Caller, change: impl FnOnce(&mut Client)) {
        self.unlist(caller);
        change(&mut self.slots[caller.index()]);
        self.list(caller);
    }

    fn list(&mut self, caller: Caller) {
        let client = &self.slots[caller.index()];
        let (presence, lanes) = (client.presence(), client.calls.lanes().len());
        if caller.nonce() != Nonce::NONE {
            self.by_idleness.insert((presence, client.last_seen, caller));
        }
        self.departed += usize::from(presence == Presence::Departed);
        if lanes > UNCOUNTED_LANES {
            self.by_width.insert((presence == Presence::Connected, Reverse(lanes), caller));
            self.counted_lanes += lanes;
        }
    }

    fn unlist(&mut self, caller: Caller) {
        let client = self.get(caller).expect("only a known client is changed");
        let (presence, last_seen, lanes) = (client.presence(), client.last_seen, client.calls.lanes().len());
        let was_listed = self.by_idleness.remove(&(presence, last_seen, caller));
        assert_eq!(was_listed, caller.nonce() != Nonce::NONE, "a client changed behind its indexes");
        self.departed -= usize::from(presence == Presence::Departed);
        if self.by_width.remove(&(presence == Presence::Connected, Reverse(lanes), caller)) {
            self.counted_lanes -= lanes;
        }
    }

    #[cfg(test)]
    pub fn iter(&self) -> impl Iterator<Item = &Client> {
        self.slots.iter().map(|(_, client)| client)
    }
}
