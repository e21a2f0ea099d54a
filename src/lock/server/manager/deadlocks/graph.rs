//! Who waits for whom, and which of them can never go on. Every method takes one small step.
//!
//! A node is *stuck* while enough of those that it waits for are stuck. Mostly one is enough, but a
//! waiter for slots is stuck only if so many are in stuck hands that the rest are too few. All start
//! as stuck, and those that are left when no more can be freed are in a deadlock or behind one.

use std::collections::BTreeMap;

use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::table::{Kind, OwnerId, WaiterId};

pub type NodeId = usize;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum What {
    /// It releases nothing while any of its acquires waits.
    Owner(OwnerId),
    Waiter(WaiterId),
    /// The holders of a lock, as they hinder one kind of waiter.
    Holders(Name, Kind),
    /// A stretch of a lock's queue, up to this waiter; with or without the readers. One node for
    /// each place spares an edge from every waiter to every earlier one.
    Queue(Name, WaiterId, bool),
}

struct Node {
    what: What,
    /// The weight of stuck nodes that it waits for, and how much of it keeps it stuck.
    weight: usize,
    enough: usize,
    is_free: bool,
    /// With the hold's token, if it leads to a holder.
    waits_for: Vec<(NodeId, Token)>,
    hinders: Vec<(NodeId, usize)>,
}

#[derive(Default)]
pub struct Graph {
    nodes: Vec<Node>,
    ids: BTreeMap<What, NodeId>,
    /// The nodes before this have been looked at for a reason to free them.
    judged: NodeId,
    /// Freed, and those that they hinder have yet to hear of it.
    freed: Vec<NodeId>,
}

impl Graph {
    pub fn find(&self, what: &What) -> Option<NodeId> {
        self.ids.get(what).copied()
    }

    pub fn node(&mut self, what: What) -> NodeId {
        if let Some(id) = self.find(&what) {
            return id;
        }
        let enough = if let What::Holders(_, kind) = what { enough_to_block(kind) } else { 1 };
        let (waits_for, hinders) = (Vec::new(), Vec::new());
        self.ids.insert(what.clone(), self.nodes.len());
        self.nodes.push(Node { what, weight: 0, enough, is_free: false, waits_for, hinders });
        self.nodes.len() - 1
    }

    pub fn what(&self, id: NodeId) -> Option<&What> {
        self.nodes.get(id).map(|node| &node.what)
    }

    /// A later edge of a node is followed before an earlier one.
    pub fn add_edge(&mut self, from: NodeId, to: NodeId, weight: usize, token: Token) {
        self.nodes[from].weight += weight;
        self.nodes[from].waits_for.push((to, token));
        self.nodes[to].hinders.push((from, weight));
    }

    pub fn is_free(&self, id: NodeId) -> bool {
        self.nodes[id].is_free
    }

    pub fn free(&mut self, id: NodeId) {
        if !std::mem::replace(&mut self.nodes[id].is_free, true) {
            self.freed.push(id);
        }
    }

    /// For a graph that is complete. False once every node that can be freed is.
    pub fn reduce(&mut self) -> bool {
        let id = if let Some(&freed) = self.freed.last() {
            let Some((hindered, weight)) = self.nodes[freed].hinders.pop() else {
                self.freed.pop();
                return true;
            };
            self.nodes[hindered].weight -= weight;
            hindered
        } else if self.judged < self.nodes.len() {
            self.judged += 1;
            self.judged - 1
        } else {
            return false;
        };
        if self.nodes[id].weight < self.nodes[id].enough {
            self.free(id);
        }
        true
    }

    /// An edge from a stuck node to another; `None` if this step only dropped one to a free node.
    pub fn stuck_edge(&mut self, from: NodeId) -> Option<(NodeId, Token)> {
        let &(to, token) = self.nodes[from].waits_for.last().expect("a stuck node waits for a stuck node");
        if self.is_free(to) {
            self.nodes[from].waits_for.pop();
            return None;
        }
        Some((to, token))
    }

    /// False once nothing is left.
    pub fn free_some_memory(&mut self) -> bool {
        self.ids.pop_last();
        self.nodes.pop().is_some()
    }
}

/// How much a hold weighs against a waiter.
pub fn weight(held: Kind, wanted: Kind) -> usize {
    match held.slots() {
        _ if !held.mixes_with(wanted) => enough_to_block(wanted),
        Some(slots) => slots.take.into(),
        None => 0,
    }
}

fn enough_to_block(wanted: Kind) -> usize {
    wanted.slots().map_or(1, |slots| usize::from(slots.count - slots.take) + 1)
}
