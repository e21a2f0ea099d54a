//! The saved replies of all clients, in the order in which they would be dropped.

use std::collections::BTreeSet;

use super::window::SavedReply;
use crate::rpc::protocol::wire::{Lane, Nonce, Xid};
use crate::sys::Time;

/// Where a reply is saved.
pub type Place = (Nonce, Lane, Xid);

#[derive(Default)]
pub struct SavedReplies {
    small: BTreeSet<(Time, Place)>,
    /// Kept apart, so that bulk data cannot push out the reply that says "you hold the lock".
    bulky: BTreeSet<(Time, Place)>,
    bytes: usize,
}

impl SavedReplies {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn insert(&mut self, place: Place, reply: &SavedReply) {
        assert!(self.set_of(reply).insert((reply.saved_at, place)), "a call has one reply");
        self.bytes += reply.cost();
    }

    pub fn remove(&mut self, place: Place, reply: &SavedReply) {
        assert!(self.set_of(reply).remove(&(reply.saved_at, place)), "every saved reply is listed");
        self.bytes -= reply.cost();
    }

    pub fn oldest_bulky(&self) -> Option<(Time, Place)> {
        self.bulky.first().copied()
    }

    pub fn oldest(&self) -> Option<(Time, Place)> {
        self.small.first().into_iter().chain(self.bulky.first()).min().copied()
    }

    fn set_of(&mut self, reply: &SavedReply) -> &mut BTreeSet<(Time, Place)> {
        if reply.body.spilled() { &mut self.bulky } else { &mut self.small }
    }
}
