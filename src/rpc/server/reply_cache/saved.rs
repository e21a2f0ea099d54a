//! Saved replies, and the order in which they are dropped to bound memory.
//!
//! A small reply in a lane takes no memory beyond the lane's own, so it is not listed here.

use slab::Slab;
use smallvec::SmallVec;

use super::ids::CallId;
use crate::sys::Time;

/// A lock reply fits without an allocation.
pub type Body = SmallVec<[u8; 16]>;

/// What a listed reply takes besides its body: its call's record, and its node.
const OVERHEAD_BYTES: usize = 48 + size_of::<SavedNode>();

#[derive(Debug, PartialEq, Eq)]
pub struct SavedReply {
    pub status: i32,
    pub body: Body,
    node: Option<u32>,
}

impl SavedReply {
    pub fn new(status: i32, body: Body) -> Self {
        Self { status, body, node: None }
    }

    /// What it counts for against the limit.
    pub fn cost(&self) -> usize {
        if self.node.is_some() { OVERHEAD_BYTES + self.body.len() } else { 0 }
    }
}

/// The head of each ring. They are kept apart so that bulk data cannot push out the reply that
/// says "you hold the lock".
const SMALL: u32 = 0;
const BULKY: u32 = 1;

struct SavedNode {
    /// A head has none.
    reply: Option<(Time, CallId)>,
    older: u32,
    newer: u32,
}

/// Two rings of linked nodes, oldest first.
pub struct SavedReplies {
    nodes: Slab<SavedNode>,
    bytes: usize,
}

impl SavedReplies {
    pub fn new() -> Self {
        let head = |ring| (ring as usize, SavedNode { reply: None, older: ring, newer: ring });
        Self { nodes: Slab::from_iter([SMALL, BULKY].map(head)), bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn list(&mut self, now: Time, call: CallId, reply: &mut SavedReply) {
        let head = if reply.body.spilled() { BULKY } else { SMALL };
        let older = self.nodes[head as usize].older;
        let node = self.nodes.insert(SavedNode { reply: Some((now, call)), older, newer: head }) as u32;
        self.link(older, node);
        self.link(node, head);
        reply.node = Some(node);
        self.bytes += reply.cost();
    }

    #[inline]
    pub fn unlist(&mut self, reply: &SavedReply) {
        if let Some(node) = reply.node {
            let SavedNode { older, newer, .. } = self.nodes.remove(node as usize);
            self.link(older, newer);
            self.bytes -= reply.cost();
        }
    }

    /// With when it was saved.
    pub fn oldest_bulky(&self) -> Option<(Time, CallId)> {
        self.oldest_of(BULKY)
    }

    pub fn oldest(&self) -> Option<(Time, CallId)> {
        self.oldest_of(SMALL).into_iter().chain(self.oldest_of(BULKY)).min()
    }

    fn oldest_of(&self, head: u32) -> Option<(Time, CallId)> {
        self.nodes[self.nodes[head as usize].newer as usize].reply
    }

    fn link(&mut self, older: u32, newer: u32) {
        self.nodes[older as usize].newer = newer;
        self.nodes[newer as usize].older = older;
    }
}
