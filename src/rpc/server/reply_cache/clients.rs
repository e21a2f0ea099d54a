//! The clients that a server remembers, kept in the orders in which it would forget them.
//!
//! Peers choose some of the keys, so every table is a tree: no seed to guess, and no pause to grow.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::window::Window;
use crate::limits::UNCOUNTED_LANES;
use crate::rpc::protocol::bind::{self, Version};
use crate::rpc::protocol::wire::{Lane, Nonce};
use crate::sys::Time;

/// Rises with each accepted connection, and is never reused.
pub type ConnectionId = u64;

/// A busy client is put in its new place in the order no more often than this.
const IDLENESS_PRECISION: Duration = Duration::from_secs(1);

/// What bind settled.
pub struct Binding {
    pub version: Version,
    /// Under TLS, who bound. Nobody else may use the record: nonces are easy to guess.
    pub identity: Option<Arc<str>>,
    /// The server nonce that this client was told.
    pub srv_nonce: Nonce,
}

pub struct Record {
    binding: Binding,
    /// A classic client has lane 0 alone.
    lanes: Vec<Window>,
    connection: Option<ConnectionId>,
    last_seen: Time,
}

impl Record {
    pub fn binding(&self) -> &Binding {
        &self.binding
    }

    pub fn is_extended(&self) -> bool {
        self.binding.version != bind::CLASSIC
    }

    pub fn connection(&self) -> Option<ConnectionId> {
        self.connection
    }

    pub fn lanes(&self) -> &[Window] {
        &self.lanes
    }

    /// Whether a request would leave the record as it is, as most do.
    pub fn is_current(&self, now: Time, connection: ConnectionId, lane: Lane) -> bool {
        self.connection >= Some(connection)
            && (lane as usize) < self.lanes.len()
            && now - self.last_seen < IDLENESS_PRECISION
    }
}

#[derive(Default)]
pub struct Clients {
    records: BTreeMap<Nonce, Record>,
    orders: Orders,
    /// In the order in which they came.
    by_connection: BTreeMap<ConnectionId, SmallVec<[Nonce; 4]>>,
}

#[derive(Default)]
struct Orders {
    absent: BTreeSet<(Time, Nonce)>,
    connected: BTreeSet<(Time, Nonce)>,
    /// Clients whose lanes count: the absent first, then by their number of lanes.
    wide: BTreeSet<(bool, Reverse<usize>, Nonce)>,
    counted_lanes: usize,
}

impl Orders {
    fn insert(&mut self, nonce: Nonce, record: &Record) {
        let (connected, lanes) = (record.connection.is_some(), record.lanes.len());
        let by_idleness = if connected { &mut self.connected } else { &mut self.absent };
        assert!(by_idleness.insert((record.last_seen, nonce)), "a client is listed once");
        if lanes > UNCOUNTED_LANES {
            self.wide.insert((connected, Reverse(lanes), nonce));
            self.counted_lanes += lanes;
        }
    }

    fn remove(&mut self, nonce: Nonce, record: &Record) {
        let (connected, lanes) = (record.connection.is_some(), record.lanes.len());
        let by_idleness = if connected { &mut self.connected } else { &mut self.absent };
        assert!(by_idleness.remove(&(record.last_seen, nonce)), "every client is listed");
        if self.wide.remove(&(connected, Reverse(lanes), nonce)) {
            self.counted_lanes -= lanes;
        }
    }
}

impl Clients {
    pub fn count(&self) -> usize {
        self.records.len()
    }

    pub fn absent_count(&self) -> usize {
        self.orders.absent.len()
    }

    pub fn counted_lanes(&self) -> usize {
        self.orders.counted_lanes
    }

    pub fn get(&self, nonce: Nonce) -> Option<&Record> {
        self.records.get(&nonce)
    }

    /// With the connection on which the client's replies go.
    pub fn window(&mut self, nonce: Nonce, lane: Lane) -> Option<(&mut Window, Option<ConnectionId>)> {
        let record = self.records.get_mut(&nonce)?;
        Some((record.lanes.get_mut(lane as usize)?, record.connection))
    }

    pub fn on(&self, connection: ConnectionId) -> &[Nonce] {
        self.by_connection.get(&connection).map_or(&[], |nonces| nonces)
    }

    /// Those without a connection are mostly dead, so they come before any that has one.
    pub fn most_idle(&self) -> Option<Nonce> {
        Some(self.orders.absent.first().or(self.orders.connected.first())?.1)
    }

    pub fn widest(&self) -> Option<Nonce> {
        Some(self.orders.wide.first()?.2)
    }

    /// Clients without a connection are ordered by when they lost it. The first from `start` on.
    pub fn absent_from(&self, start: (Time, Nonce)) -> Option<(Time, Nonce)> {
        self.orders.absent.range(start..).next().copied()
    }

    pub fn insert(&mut self, now: Time, nonce: Nonce, binding: Binding) {
        let record = Record { binding, lanes: Vec::new(), connection: None, last_seen: now };
        self.orders.insert(nonce, &record);
        assert!(
            self.records.insert(nonce, record).is_none(),
            "a new record would forget the old one's calls"
        );
    }

    pub fn remove(&mut self, nonce: Nonce) -> Record {
        let record = self.records.remove(&nonce).expect("only a known client is removed");
        self.orders.remove(nonce, &record);
        self.leave(record.connection, nonce);
        record
    }

    /// Notes that the client was heard on this connection. True if it had none.
    pub fn attach(&mut self, now: Time, nonce: Nonce, connection: ConnectionId) -> bool {
        let old = self.records[&nonce].connection;
        // A late frame on an old connection must not draw replies away from the new one.
        self.change(nonce, |record| (record.connection, record.last_seen) = (old.max(Some(connection)), now));
        if old < Some(connection) {
            self.leave(old, nonce);
            self.by_connection.entry(connection).or_default().push(nonce);
        }
        old.is_none()
    }

    /// Returns the clients that are left without a connection.
    pub fn detach_all(&mut self, now: Time, connection: ConnectionId) -> SmallVec<[Nonce; 4]> {
        let nonces = self.by_connection.remove(&connection).unwrap_or_default();
        for &nonce in &nonces {
            self.change(nonce, |record| {
                assert_eq!(record.connection, Some(connection), "a client is listed under its connection");
                (record.connection, record.last_seen) = (None, now);
                record.lanes.shrink_to_fit();
            });
        }
        nonces
    }

    /// Gives the client every lane up to this one.
    pub fn add_lanes(&mut self, nonce: Nonce, lane: Lane) {
        let count = lane as usize + 1;
        if self.records[&nonce].lanes.len() < count {
            self.change(nonce, |record| record.lanes.resize_with(count, Window::default));
        }
    }

    fn change(&mut self, nonce: Nonce, change: impl FnOnce(&mut Record)) {
        let record = self.records.get_mut(&nonce).expect("only a known client is changed");
        self.orders.remove(nonce, record);
        change(record);
        self.orders.insert(nonce, record);
    }

    fn leave(&mut self, connection: Option<ConnectionId>, nonce: Nonce) {
        if let Some(nonces) = connection.and_then(|connection| self.by_connection.get_mut(&connection)) {
            nonces.retain(|other| *other != nonce);
        }
    }

    #[cfg(test)]
    pub fn iter(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }
}
