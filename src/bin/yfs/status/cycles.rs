//! Draws who waits for whom, for the search that the server uses too.

use yfs::lock::cycles::{self, GraphStep};
use yfs::lock::{LockStatus, Name, Party, PartyKind};

use crate::nesting::enclosing_pids;

pub struct Step {
    pub waiter: Party,
    pub lock: Name,
    pub holder: Party,
}

/// Each step's holder waits in the next step, and the last one's in the first.
pub type Cycle = Vec<Step>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum WaitNode<'a> {
    /// It waits for its holders.
    Lock(&'a Name),
    Client(u64),
    /// A process on a host. It waits for what a `yfs lock` that runs under it waits for.
    Process(&'a [u8], u32),
}

/// An edge from a lock has the holder, and one to a lock the waiter.
type Graph<'a> = cycles::WaitGraph<WaitNode<'a>, &'a Party>;

/// Cycles that share no lock; with `from`, only those that hold that lock up.
pub fn cycles_among(locks: &[LockStatus], from: Option<&Name>) -> Vec<Cycle> {
    let (mut graph, mut cycles) = (Graph::default(), Vec::new());
    // The search starts at the first node.
    let root = from.map(|name| graph.node(WaitNode::Lock(name)));
    draw(locks, &mut graph);
    loop {
        match graph.search() {
            GraphStep::Going => {}
            GraphStep::Cycle if root.is_none_or(|root| !graph.is_free(root)) => {
                cycles.push(take_cycle(&mut graph))
            }
            GraphStep::Cycle | GraphStep::Done => return cycles,
        }
    }
}

fn draw<'a>(locks: &'a [LockStatus], graph: &mut Graph<'a>) {
    let locks = Vec::from_iter(locks.iter().map(|lock| (graph.node(WaitNode::Lock(&lock.name)), lock)));
    // Backwards, since the last edge is followed first.
    for &(node, lock) in locks.iter().rev() {
        for waiter in lock.waiters.iter().rev() {
            let mut waiting = Vec::from_iter(
                enclosing_pids(&waiter.label).into_iter().map(|pid| WaitNode::Process(&waiter.host, pid)),
            );
            // Waiting for a lock that it holds is how a client's threads take turns.
            if lock.holders.iter().all(|holder| holder.client != waiter.client) {
                waiting.push(WaitNode::Client(waiter.client));
            }
            for from in waiting {
                let from = graph.node(from);
                graph.add_edge(from, node, 1, waiter);
            }
        }
    }
    for (node, lock) in locks {
        let is_in_use = |holder: &&Party| !holder.cached && holder.kind != PartyKind::MinimumHold;
        for holder in lock.holders.iter().rev().filter(is_in_use) {
            for to in [WaitNode::Process(&holder.host, holder.pid), WaitNode::Client(holder.client)] {
                if let Some(to) = graph.find(&to) {
                    graph.add_edge(node, to, 1, holder);
                }
            }
        }
    }
}

/// Its locks leave the graph.
fn take_cycle(graph: &mut Graph<'_>) -> Cycle {
    let (mut steps, mut locks) = (Vec::new(), Vec::new());
    for index in 1..=graph.cycle_length() {
        if let (node, WaitNode::Lock(name), holder) = graph.link(index) {
            let (_, _, waiter) = graph.link(index - 1);
            steps.push(Step { waiter: waiter.clone(), lock: (*name).clone(), holder: holder.clone() });
            locks.push(node);
        }
    }
    for node in locks {
        graph.take_out(node);
    }
    steps
}
