//! One search for deadlocks, in steps between which the table may change.
//!
//! It draws the graph, reduces it, and follows stuck nodes until it meets one again. Then it checks
//! each part of that cycle against the table. No waiter or hold ever comes back, so if each is still
//! there, they were all there together.

use std::collections::{BTreeMap, BTreeSet};

use super::graph::{Graph, NodeId, What, weight};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::manager::waiters::{Standing, Waiters};
use crate::lock::server::table::{HoldKey, Kind, OwnerId, Table, Usage, Waiter, WaiterId};
use crate::lock::server::work::Budget;

/// An error describes this much of its cycle.
const LINKS_DESCRIBED: usize = 8;

pub struct Scene<'a> {
    pub table: &'a Table,
    pub waiters: &'a Waiters,
    /// Nobody else is in the graph, and so nobody else is part of a cycle.
    pub candidates: &'a BTreeSet<WaiterId>,
}

impl Scene<'_> {
    fn queued(&self, id: WaiterId) -> Option<&Waiter> {
        let is_queued =
            |waiter: &&Waiter| self.waiters.standing(id, waiter.call.caller) == Standing::Eligible;
        self.table.waiter(id).filter(is_queued)
    }
}

pub struct Cycle {
    /// The newest waiter in it.
    pub victim: WaiterId,
    /// From the victim on.
    pub links: Vec<Link>,
    pub is_cut_short: bool,
}

/// A wait for a lock that an owner holds, or else is ahead in the queue for.
pub struct Link {
    pub name: Name,
    pub owner: OwnerId,
    pub is_held: bool,
}

pub enum Progress {
    Going,
    Found(Cycle),
    /// The table has changed under it, so it may miss something.
    Outdated,
    Done,
}

enum Stage {
    Waiters {
        next: WaiterId,
    },
    Holders {
        node: NodeId,
        after: Option<HoldKey>,
    },
    /// For a cycle that this node leads to.
    Walk {
        start: NodeId,
    },
    /// The cycle is the path from `first` on. The victim is given with its place there.
    Check {
        start: NodeId,
        first: usize,
        next: usize,
        victim: (WaiterId, usize),
    },
    Clear,
}

pub struct Search {
    /// Later waiters are left out: their owners may have released a hold that was drawn already.
    last: WaiterId,
    stage: Stage,
    graph: Graph,
    /// The end of each queue so far, with or without its readers.
    tails: BTreeMap<(Name, bool), NodeId>,
    /// Each node with the token on the edge that leaves it.
    path: Vec<(NodeId, Token)>,
    /// Where a node was last put on the path; it may have left since.
    places: BTreeMap<NodeId, usize>,
}

impl Search {
    pub fn new(last: WaiterId) -> Self {
        let (graph, tails, path, places) = Default::default();
        Self { last, stage: Stage::Waiters { next: 0 }, graph, tails, path, places }
    }

    pub fn step(&mut self, scene: &Scene<'_>, budget: &mut Budget) -> Progress {
        budget.spend(1);
        match self.stage {
            Stage::Waiters { next } => match scene.candidates.range(next..).next() {
                Some(&id) if id <= self.last => {
                    self.stage = Stage::Waiters { next: id + 1 };
                    if let Some(waiter) = scene.queued(id) {
                        budget.spend(2 * waiter.locks.len());
                        self.draw_waiter(scene, id, waiter);
                    }
                }
                _ => self.stage = Stage::Holders { node: 0, after: None },
            },
            Stage::Holders { node, after } => self.draw_holder(scene, node, after),
            Stage::Walk { start } => {
                if !self.graph.reduce() {
                    self.walk(start);
                }
            }
            Stage::Check { start, first, next, victim } => {
                return self.check(scene, start, first, next, victim);
            }
            Stage::Clear => return if self.free_some() { Progress::Going } else { Progress::Done },
        }
        Progress::Going
    }

    /// False once nothing is left.
    pub fn free_some(&mut self) -> bool {
        self.tails.pop_last();
        self.places.pop_last();
        self.graph.free_some_memory()
    }

    fn draw_waiter(&mut self, scene: &Scene<'_>, id: WaiterId, waiter: &Waiter) {
        let (owner, node) = (self.graph.node(What::Owner(waiter.owner)), self.graph.node(What::Waiter(id)));
        self.graph.add_edge(owner, node, 1, 0);
        for (name, kind) in waiter.locks.iter().filter(|(_, kind)| *kind != Kind::Upgrade) {
            let is_reader = *kind == Kind::Shared;
            if let Some(ahead) = self.tail(scene, name, !is_reader) {
                self.graph.add_edge(node, ahead, 1, 0);
            }
            self.join_queue(scene, name, id, true);
            if !is_reader {
                self.join_queue(scene, name, id, false);
            }
        }
        // Last, so that they are followed first: a way round through a queue would take in bystanders.
        for (name, kind) in &waiter.locks {
            if !scene.table.lock(name).has_room_for(*kind) {
                let holders = self.graph.node(What::Holders(name.clone(), *kind));
                self.graph.add_edge(node, holders, 1, 0);
            }
        }
    }

    /// An upgrader is ahead of all, whenever it came.
    fn tail(&mut self, scene: &Scene<'_>, name: &Name, with_readers: bool) -> Option<NodeId> {
        let known = self.tails.get(&(name.clone(), with_readers)).copied();
        known.or_else(|| Some(self.draw_place(name, scene.waiters.upgrader(name)?, with_readers, None)))
    }

    fn join_queue(&mut self, scene: &Scene<'_>, name: &Name, id: WaiterId, with_readers: bool) {
        let ahead = self.tail(scene, name, with_readers);
        self.draw_place(name, id, with_readers, ahead);
    }

    fn draw_place(&mut self, name: &Name, id: WaiterId, with_readers: bool, ahead: Option<NodeId>) -> NodeId {
        let place = self.graph.node(What::Queue(name.clone(), id, with_readers));
        for to in ahead.into_iter().chain([self.graph.node(What::Waiter(id))]) {
            self.graph.add_edge(place, to, 1, 0);
        }
        self.tails.insert((name.clone(), with_readers), place);
        place
    }

    fn draw_holder(&mut self, scene: &Scene<'_>, node: NodeId, after: Option<HoldKey>) {
        self.stage = Stage::Holders { node: node + 1, after: None };
        let (name, wanted) = match self.graph.what(node) {
            Some(What::Holders(name, wanted)) => (name, *wanted),
            Some(_) => return,
            None => return self.stage = Stage::Walk { start: 0 },
        };
        let Some(hold) = scene.table.lock(name).holders.and_then(|holders| holders.after(after).next())
        else {
            return;
        };
        self.stage = Stage::Holders { node, after: Some(hold.key()) };
        let upgrader = scene.waiters.upgrader(name).and_then(|id| scene.table.waiter(id));
        // An upgrade does not wait for the hold that it replaces.
        let is_own = wanted == Kind::Upgrade && upgrader.and_then(Waiter::upgrades) == Some(hold.key());
        let weight = weight(hold.kind, wanted);
        // A cached lock comes back even from an owner that waits, unless it says that it is using it.
        if weight > 0
            && !is_own
            && hold.usage == Usage::InUse
            && let Some(owner) = self.graph.find(&What::Owner(hold.owner))
        {
            self.graph.add_edge(node, owner, weight, hold.token);
        }
    }

    fn walk(&mut self, start: NodeId) {
        let Some(&(from, _)) = self.path.last() else {
            match self.graph.what(start) {
                None => self.stage = Stage::Clear,
                Some(_) if self.graph.is_free(start) => self.stage = Stage::Walk { start: start + 1 },
                Some(_) => self.extend_path(start),
            }
            return;
        };
        let Some((to, token)) = self.graph.stuck_edge(from) else { return };
        self.path.pop();
        self.path.push((from, token));
        match self.places.get(&to) {
            Some(&first) if self.path.get(first).is_some_and(|&(node, _)| node == to) => {
                self.stage = Stage::Check { start, first, next: first, victim: (0, first) };
            }
            _ => self.extend_path(to),
        }
    }

    fn extend_path(&mut self, node: NodeId) {
        self.places.insert(node, self.path.len());
        self.path.push((node, 0));
    }

    fn check(
        &mut self,
        scene: &Scene<'_>,
        start: NodeId,
        first: usize,
        next: usize,
        mut victim: (WaiterId, usize),
    ) -> Progress {
        // The victim is checked again at the end, in the step that fails it.
        let is_last = next == self.path.len();
        let at = if is_last { victim.1 } else { next };
        let (node, token) = self.path[at];
        let following = self.path.get(at + 1).unwrap_or(&self.path[first]).0;
        let is_there = match (self.graph.what(node), self.graph.what(following)) {
            (Some(&What::Waiter(id)), _) => {
                victim = victim.max((id, at));
                scene.queued(id).is_some()
            }
            (Some(What::Holders(name, wanted)), Some(&What::Owner(owner))) => {
                scene.table.hold(name, (token, owner)).is_some_and(|hold| weight(hold.kind, *wanted) > 0)
            }
            _ => true,
        };
        if is_there && !is_last {
            self.stage = Stage::Check { start, first, next: next + 1, victim };
            return Progress::Going;
        }
        let progress =
            if is_there { Progress::Found(self.describe(scene, first, victim)) } else { Progress::Outdated };
        self.graph.free(node);
        self.path.clear();
        self.stage = Stage::Walk { start };
        progress
    }

    fn describe(&self, scene: &Scene<'_>, first: usize, (victim, at): (WaiterId, usize)) -> Cycle {
        let (mut links, mut lock) = (Vec::new(), None);
        for &(node, _) in self.path[at + 1..].iter().chain(&self.path[first..=at]) {
            let (owner, is_held) = match self.graph.what(node) {
                Some(What::Holders(name, _) | What::Queue(name, ..)) => {
                    lock = Some(name);
                    continue;
                }
                Some(&What::Owner(owner)) => (Some(owner), true),
                Some(&What::Waiter(id)) => (scene.table.waiter(id).map(|waiter| waiter.owner), false),
                None => continue,
            };
            if let (Some(name), Some(owner)) = (lock.take(), owner) {
                if links.len() == LINKS_DESCRIBED {
                    return Cycle { victim, links, is_cut_short: true };
                }
                links.push(Link { name: name.clone(), owner, is_held });
            }
        }
        Cycle { victim, links, is_cut_short: false }
    }
}
