//! Finding clients that wait for each other.

use std::collections::HashMap;

use yfs::lock::{LockStatus, Name, Party, PartyKind};

use crate::nesting::enclosing_pids;

/// Holders and waiters that are searched: about 100 MB.
const MAX_PARTIES: usize = 400_000;

pub struct Step {
    pub waiter: Party,
    pub lock: Name,
    pub holder: Party,
}

/// Each step's holder waits in the next step, and the last one's in the first.
pub type Cycle = Vec<Step>;

#[derive(Default)]
pub struct WaitGraph {
    locks: Vec<LockStatus>,
    parties: usize,
}

/// Says that one lock cannot be freed before another is: a holder of the first waits for the second.
struct Edge<'a> {
    holder: &'a Party,
    /// The holder again, or a `yfs lock` that runs under it.
    waiter: &'a Party,
    wanted: usize,
}

impl WaitGraph {
    /// Returns whether there is room for more.
    pub fn add(&mut self, locks: Vec<LockStatus>) -> bool {
        self.parties += locks.iter().map(|lock| lock.holders.len() + lock.waiters.len()).sum::<usize>();
        self.locks.extend(locks);
        self.parties < MAX_PARTIES
    }

    /// Cycles that share no lock; with `from`, only those that hold that lock up.
    pub fn cycles(&self, from: Option<&Name>) -> Vec<Cycle> {
        let waits = Waits::new(&self.locks);
        let roots =
            (0..self.locks.len()).filter(|&lock| from.is_none_or(|name| *name == self.locks[lock].name));
        let found =
            disjoint_cycles(self.locks.len(), roots, |lock| waits.edges_from(lock), |edge| edge.wanted);
        found.iter().map(|edges| self.steps(edges)).collect()
    }

    fn steps(&self, edges: &[Edge<'_>]) -> Cycle {
        let pairs = edges.iter().zip(edges.iter().cycle().skip(1));
        let step = |(edge, next): (&Edge<'_>, &Edge<'_>)| Step {
            waiter: edge.waiter.clone(),
            lock: self.locks[edge.wanted].name.clone(),
            holder: next.holder.clone(),
        };
        pairs.map(step).collect()
    }
}

/// A process on a host.
type Process<'a> = (&'a [u8], u32);

/// What each client waits for.
struct Waits<'a> {
    locks: &'a [LockStatus],
    by_client: HashMap<u64, Vec<(&'a Party, usize)>>,
    by_enclosing_process: HashMap<Process<'a>, Vec<(&'a Party, usize)>>,
}

impl<'a> Waits<'a> {
    fn new(locks: &'a [LockStatus]) -> Self {
        let mut waits = Self { locks, by_client: HashMap::new(), by_enclosing_process: HashMap::new() };
        for (index, lock) in locks.iter().enumerate() {
            for waiter in &lock.waiters {
                // Waiting for a lock that it holds is how a client's threads take turns.
                if lock.holders.iter().all(|holder| holder.client != waiter.client) {
                    waits.by_client.entry(waiter.client).or_default().push((waiter, index));
                }
                for pid in enclosing_pids(&waiter.label) {
                    waits.by_enclosing_process.entry((&waiter.host, pid)).or_default().push((waiter, index));
                }
            }
        }
        waits
    }

    fn edges_from(&self, lock: usize) -> impl Iterator<Item = Edge<'a>> {
        let is_in_use = |holder: &&Party| !holder.cached && holder.kind != PartyKind::MinimumHold;
        self.locks[lock].holders.iter().filter(is_in_use).flat_map(|holder| {
            let own = self.by_client.get(&holder.client);
            let nested = self.by_enclosing_process.get(&(&holder.host[..], holder.pid));
            own.into_iter().chain(nested).flatten().map(move |&(waiter, wanted)| Edge {
                holder,
                waiter,
                wanted,
            })
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Never,
    OnPathAt(usize),
    Done,
}

/// A depth-first search that takes each cycle it meets out of the graph. It keeps its own
/// stack, since a chain of waiters may be very long.
fn disjoint_cycles<E, I: Iterator<Item = E>>(
    node_count: usize,
    roots: impl Iterator<Item = usize>,
    edges_from: impl Fn(usize) -> I,
    target: impl Fn(&E) -> usize,
) -> Vec<Vec<E>> {
    let mut visits = vec![Visit::Never; node_count];
    let mut cycles = Vec::new();
    for root in roots {
        if visits[root] != Visit::Never {
            continue;
        }
        visits[root] = Visit::OnPathAt(0);
        let mut path = vec![(root, edges_from(root))];
        let mut taken = Vec::new();
        while let Some((_, edges)) = path.last_mut() {
            let keep = match edges.next().map(|edge| (target(&edge), edge)) {
                None => path.len() - 1,
                Some((next, edge)) => match visits[next] {
                    Visit::Done => continue,
                    Visit::Never => {
                        visits[next] = Visit::OnPathAt(path.len());
                        path.push((next, edges_from(next)));
                        taken.push(edge);
                        continue;
                    }
                    Visit::OnPathAt(start) => {
                        cycles.push(taken.drain(start..).chain([edge]).collect());
                        start
                    }
                },
            };
            for (node, _) in path.drain(keep..) {
                visits[node] = Visit::Done;
            }
            taken.truncate(keep.saturating_sub(1));
        }
    }
    cycles
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn search(node_count: usize, edges: impl Fn(usize) -> Vec<(usize, usize)>) -> Vec<Vec<(usize, usize)>> {
        disjoint_cycles(node_count, 0..node_count, |node| edges(node).into_iter(), |edge| edge.1)
    }

    #[test]
    fn a_very_long_cycle_does_not_overflow_the_stack() {
        let cycles = search(100_000, |node| vec![(node, (node + 1) % 100_000)]);
        assert_eq!(cycles.iter().map(Vec::len).collect::<Vec<_>>(), [100_000]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_cycles_found_are_real_and_none_is_left_without_them(mut edges in vec((0..8usize, 0..8usize), 0..16)) {
            let cycles = search(8, |node| edges.iter().copied().filter(|edge| edge.0 == node).collect());
            for cycle in &cycles {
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
