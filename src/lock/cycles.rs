//! Who waits for whom, and which of them can never go on. The server's search for deadlocks and
//! `yfs status` both use it. Every method takes one small step.
//!
//! A node is *stuck* while enough of those that it waits for are stuck. Mostly one is enough, but a
//! waiter for slots is stuck only if so many are in stuck hands that the rest are too few. All start
//! as stuck. Those that are left when no more can be freed are in a cycle or behind one, so following
//! their edges leads round it.

use std::collections::BTreeMap;
use std::ops::Range;

/// Names a node of one graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeId(usize);

struct Node<N, E> {
    what: N,
    /// The weight of stuck nodes that it waits for, and how much of it keeps it stuck.
    weight: usize,
    enough: usize,
    is_free: bool,
    waits_for: Vec<(NodeId, E)>,
    hinders: Vec<(NodeId, usize)>,
    /// Where it was last put on the path; it may have left since.
    place: usize,
}

/// What a step of the search has come to.
pub enum GraphStep {
    /// There is more to do.
    Going,
    /// [`WaitGraph::link`] shows a cycle, until one of its nodes is freed.
    Cycle,
    /// No cycle is left.
    Done,
}

/// Its nodes are `N`, and its edges have a label `E`. Draw it whole, and then search it.
pub struct WaitGraph<N, E> {
    nodes: Vec<Node<N, E>>,
    ids: BTreeMap<N, NodeId>,
    /// The nodes before this have been looked at for a reason to free them.
    judged: usize,
    /// Freed, and those that they hinder have yet to hear of it.
    freed: Vec<NodeId>,
    /// The nodes before this lead to no cycle.
    start: usize,
    /// Each is left by the last of its edges.
    path: Vec<NodeId>,
    cycle_start: usize,
}

impl<N, E> Default for WaitGraph<N, E> {
    fn default() -> Self {
        let (nodes, ids, freed, path) = Default::default();
        Self { nodes, ids, judged: 0, freed, start: 0, path, cycle_start: 0 }
    }
}

impl<N: Ord + Clone, E: Copy> WaitGraph<N, E> {
    /// A node that has been added.
    pub fn find(&self, what: &N) -> Option<NodeId> {
        self.ids.get(what).copied()
    }

    /// The highest of the nodes that have been added in this range.
    pub fn last_in(&self, range: Range<N>) -> Option<NodeId> {
        self.ids.range(range).next_back().map(|(_, &id)| id)
    }

    /// Adds a node, unless it is there.
    pub fn node(&mut self, what: N) -> NodeId {
        self.node_needing(what, 1)
    }

    /// Likewise, for one that is stuck only behind this much weight.
    pub fn node_needing(&mut self, what: N, enough: usize) -> NodeId {
        if let Some(id) = self.find(&what) {
            return id;
        }
        let (id, waits_for, hinders) = (NodeId(self.nodes.len()), Vec::new(), Vec::new());
        self.ids.insert(what.clone(), id);
        self.nodes.push(Node { what, weight: 0, enough, is_free: false, waits_for, hinders, place: 0 });
        id
    }

    /// The nodes in the order in which they were added.
    pub fn nth(&self, index: usize) -> Option<(NodeId, &N)> {
        self.nodes.get(index).map(|node| (NodeId(index), &node.what))
    }

    /// A later edge of a node is followed before an earlier one.
    pub fn add_edge(&mut self, from: NodeId, to: NodeId, weight: usize, label: E) {
        self.nodes[from.0].weight += weight;
        self.nodes[from.0].waits_for.push((to, label));
        self.nodes[to.0].hinders.push((from, weight));
    }

    /// Whether the search has found that it is behind no cycle, or behind none any more.
    pub fn is_free(&self, id: NodeId) -> bool {
        self.nodes[id.0].is_free
    }

    /// It looks from the first node until that is free, then from the second, and so on.
    pub fn search(&mut self) -> GraphStep {
        if self.reduce() {
            return GraphStep::Going;
        }
        let Some(&from) = self.path.last() else {
            match self.nodes.get(self.start) {
                None => return GraphStep::Done,
                Some(node) if node.is_free => self.start += 1,
                Some(_) => self.extend_path(NodeId(self.start)),
            }
            return GraphStep::Going;
        };
        let &(to, _) = self.nodes[from.0].waits_for.last().expect("a stuck node waits for a stuck node");
        let Node { is_free, place, .. } = self.nodes[to.0];
        if is_free {
            self.nodes[from.0].waits_for.pop();
        } else if self.path.get(place) == Some(&to) {
            self.cycle_start = place;
            return GraphStep::Cycle;
        } else {
            self.extend_path(to);
        }
        GraphStep::Going
    }

    /// How many nodes the cycle has.
    pub fn cycle_length(&self) -> usize {
        self.path.len() - self.cycle_start
    }

    /// A node of the cycle, and the label of the edge that leaves it. The index goes round and round.
    pub fn link(&self, index: usize) -> (NodeId, &N, E) {
        let id = self.path[self.cycle_start + index % self.cycle_length()];
        let node = &self.nodes[id.0];
        (id, &node.what, node.waits_for.last().expect("a node of a cycle has an edge").1)
    }

    /// Takes a node of the cycle out, so that the search can go on.
    pub fn take_out(&mut self, id: NodeId) {
        self.free(id);
        self.path.clear();
    }

    /// False once nothing is left.
    pub fn free_some_memory(&mut self) -> bool {
        self.ids.pop_last();
        self.nodes.pop().is_some()
    }

    fn free(&mut self, id: NodeId) {
        if !std::mem::replace(&mut self.nodes[id.0].is_free, true) {
            self.freed.push(id);
        }
    }

    /// False once every node that can be freed is.
    fn reduce(&mut self) -> bool {
        let id = if let Some(&freed) = self.freed.last() {
            let Some((hindered, weight)) = self.nodes[freed.0].hinders.pop() else {
                self.freed.pop();
                return true;
            };
            self.nodes[hindered.0].weight -= weight;
            hindered
        } else if self.judged < self.nodes.len() {
            self.judged += 1;
            NodeId(self.judged - 1)
        } else {
            return false;
        };
        if self.nodes[id.0].weight < self.nodes[id.0].enough {
            self.free(id);
        }
        true
    }

    fn extend_path(&mut self, id: NodeId) {
        self.nodes[id.0].place = self.path.len();
        self.path.push(id);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    type Edge = (usize, usize);

    /// Cycles that share no node.
    fn cycles_in(edges: &[Edge]) -> Vec<Vec<Edge>> {
        let (mut graph, mut cycles) = (WaitGraph::default(), Vec::new());
        for &edge in edges {
            let (from, to) = (graph.node(edge.0), graph.node(edge.1));
            graph.add_edge(from, to, 1, edge);
        }
        loop {
            match graph.search() {
                GraphStep::Going => {}
                GraphStep::Done => return cycles,
                GraphStep::Cycle => {
                    let links = (0..graph.cycle_length()).map(|index| graph.link(index));
                    let (nodes, edges): (Vec<_>, _) = links.map(|(node, _, edge)| (node, edge)).unzip();
                    cycles.push(edges);
                    for node in nodes {
                        graph.take_out(node);
                    }
                }
            }
        }
    }

    #[test]
    fn a_very_long_cycle_does_not_overflow_the_stack() {
        let cycles = cycles_in(&Vec::from_iter((0..100_000).map(|node| (node, (node + 1) % 100_000))));
        assert_eq!(cycles.iter().map(Vec::len).collect::<Vec<_>>(), [100_000]);
    }

    proptest! {
        #![proptest_config(crate::rpc::seeded())]

        #[test]
        fn the_cycles_found_are_real_and_none_is_left_without_them(mut edges in vec((0..8usize, 0..8usize), 0..16)) {
            for cycle in &cycles_in(&edges) {
                for (edge, next) in cycle.iter().zip(cycle.iter().cycle().skip(1)) {
                    prop_assert!(edges.contains(edge) && edge.1 == next.0);
                }
                edges.retain(|edge| cycle.iter().all(|used| used.0 != edge.0));
            }
            // Without a cycle, removing dead ends again and again leaves nothing.
            for _ in 0..8 {
                let before = edges.clone();
                edges.retain(|edge| before.iter().any(|onward| onward.0 == edge.1));
            }
            prop_assert_eq!(edges, []);
        }
    }
}
