//! The search for deadlocks, in steps between which the table may change.
//!
//! It draws the graph and looks for a cycle there. Then it checks each part of that cycle against the
//! table. No waiter or hold ever comes back, so if each is still there, they were all there together.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Bound::{Excluded, Included};

use super::core::Core;
use crate::ErrorKind;
use crate::lock::cycles::{NodeId, Progress, WaitGraph};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::access::Right;
use crate::lock::server::table::{Kind, OwnerKey, Usage, Waiter, WaiterId};
use crate::lock::server::work::Budget;
use crate::sys::Time;

/// An error describes this much of its cycle.
const LINKS_DESCRIBED: usize = 8;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Node {
    /// It releases nothing while any of its acquires waits.
    Owner(OwnerKey),
    Waiter(WaiterId),
    /// The holders of a lock, as they hinder one kind of waiter.
    Holders(Name, Kind),
    /// A stretch of a lock's queue, up to this waiter; with or without the readers. One node for
    /// each place spares an edge from every waiter to every earlier one.
    Queue(Name, WaiterId, bool),
}

enum Phase {
    DrawWaiters {
        after: WaiterId,
    },
    DrawHolders {
        node: usize,
        after: Option<Token>,
    },
    Look,
    /// The victim is the newest waiter of the cycle so far, with its place there.
    Check {
        next: usize,
        victim: (WaiterId, usize),
    },
    Clear,
}

/// The search that is under way, if any.
#[derive(Default)]
pub struct Deadlocks(Option<Search>);

impl Deadlocks {
    /// One step. False when no search is due.
    pub fn search(&mut self, core: &mut Core, now: Time, budget: &mut Budget) -> bool {
        let Some(search) = &mut self.0 else {
            self.0 = core.candidates.begin_search(now).map(Search::new);
            return self.0.is_some();
        };
        if !search.step(core, now, budget) {
            self.0 = None;
        }
        // The next may have become due meanwhile.
        true
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.0.is_none()
    }
}

struct Search {
    /// Later waiters are left out: their owners may have released a hold that was drawn already.
    last: WaiterId,
    phase: Phase,
    /// An edge to an owner has the token of its hold.
    graph: WaitGraph<Node, Option<Token>>,
    /// The end of each queue so far, with or without its readers.
    tails: BTreeMap<(Name, bool), NodeId>,
}

impl Search {
    fn new(last: WaiterId) -> Self {
        let phase = Phase::DrawWaiters { after: WaiterId::default() };
        Self { last, phase, graph: WaitGraph::default(), tails: BTreeMap::new() }
    }

    /// False once it is done.
    fn step(&mut self, core: &mut Core, now: Time, budget: &mut Budget) -> bool {
        match self.phase {
            Phase::DrawWaiters { after } => {
                self.phase = Phase::DrawHolders { node: 0, after: None };
                if let Some(&id) =
                    core.candidates.waiters().range((Excluded(after), Included(self.last))).next()
                {
                    self.phase = Phase::DrawWaiters { after: id };
                    if let Some(waiter) = core.eligible_waiter(id) {
                        budget.spend(2 * waiter.locks.len());
                        self.draw_waiter(core, id, waiter);
                    }
                }
            }
            Phase::DrawHolders { node, after } => self.draw_holder(core, node, after),
            Phase::Look => match self.graph.search() {
                Progress::Going => {}
                Progress::Cycle => self.phase = Phase::Check { next: 0, victim: (WaiterId::default(), 0) },
                Progress::Done => self.phase = Phase::Clear,
            },
            Phase::Check { next, victim } => self.check(core, now, next, victim, budget),
            Phase::Clear => {
                self.tails.pop_last();
                return self.graph.free_some_memory();
            }
        }
        true
    }

    fn draw_waiter(&mut self, core: &Core, id: WaiterId, waiter: &Waiter) {
        let (owner, node) = (self.graph.node(Node::Owner(waiter.owner)), self.graph.node(Node::Waiter(id)));
        self.graph.add_edge(owner, node, 1, None);
        for (name, kind) in waiter.wants().filter(|&(_, kind)| kind != Kind::Upgrade) {
            let is_reader = kind == Kind::Shared;
            if let Some(ahead) = self.tail(core, name, !is_reader) {
                self.graph.add_edge(node, ahead, 1, None);
            }
            self.join_queue(core, name, id, true);
            if !is_reader {
                self.join_queue(core, name, id, false);
            }
        }
        // Last, so that they are followed first: a way round through a queue would take in bystanders.
        for (name, kind) in waiter.wants() {
            if !core.table().lock(name).has_room_for(kind) {
                let holders =
                    self.graph.node_needing(Node::Holders(name.clone(), kind), enough_to_block(kind));
                self.graph.add_edge(node, holders, 1, None);
            }
        }
    }

    /// An upgrader is ahead of all, whenever it came.
    fn tail(&mut self, core: &Core, name: &Name, with_readers: bool) -> Option<NodeId> {
        if let Some(&known) = self.tails.get(&(name.clone(), with_readers)) {
            return Some(known);
        }
        let (upgrader, _) = core.table().upgrader(name)?;
        Some(self.draw_place(name, upgrader, with_readers, None))
    }

    fn join_queue(&mut self, core: &Core, name: &Name, id: WaiterId, with_readers: bool) {
        let ahead = self.tail(core, name, with_readers);
        self.draw_place(name, id, with_readers, ahead);
    }

    fn draw_place(&mut self, name: &Name, id: WaiterId, with_readers: bool, ahead: Option<NodeId>) -> NodeId {
        let place = self.graph.node(Node::Queue(name.clone(), id, with_readers));
        for to in ahead.into_iter().chain([self.graph.node(Node::Waiter(id))]) {
            self.graph.add_edge(place, to, 1, None);
        }
        self.tails.insert((name.clone(), with_readers), place);
        place
    }

    fn draw_holder(&mut self, core: &Core, node: usize, after: Option<Token>) {
        self.phase = Phase::DrawHolders { node: node + 1, after: None };
        let (from, name, wanted) = match self.graph.nth(node) {
            Some((from, Node::Holders(name, wanted))) => (from, name, *wanted),
            Some(_) => return,
            None => return self.phase = Phase::Look,
        };
        let Some(hold) = core.table().lock(name).holders.after(after).next() else { return };
        self.phase = Phase::DrawHolders { node, after: Some(hold.token) };
        // An upgrade does not wait for the hold that it replaces.
        let is_own = wanted == Kind::Upgrade
            && core.table().upgrader(name).is_some_and(|(_, own)| own.token == hold.token);
        let weight = weight(hold.kind(), wanted);
        // A cached lock comes back even from an owner that waits, unless it says that it is using it.
        if weight > 0
            && !is_own
            && hold.usage == Usage::InUse
            && let Some(owner) = self.graph.find(&Node::Owner(hold.owner))
        {
            self.graph.add_edge(from, owner, weight, Some(hold.token));
        }
    }

    fn check(
        &mut self,
        core: &mut Core,
        now: Time,
        next: usize,
        mut victim: (WaiterId, usize),
        budget: &mut Budget,
    ) {
        // The victim is checked again at the end, in the step that fails it.
        let is_last = next == self.graph.cycle_length();
        let at = if is_last { victim.1 } else { next };
        let (node, what, token) = self.graph.link(at);
        let is_there = match (what, token, self.graph.link(at + 1).1) {
            (&Node::Waiter(id), ..) => {
                victim = victim.max((id, at));
                core.eligible_waiter(id).is_some()
            }
            (Node::Holders(name, wanted), Some(token), &Node::Owner(owner)) => core
                .table()
                .hold(name, token)
                .is_some_and(|hold| hold.owner == owner && weight(hold.kind(), *wanted) > 0),
            _ => true,
        };
        if is_there && !is_last {
            self.phase = Phase::Check { next: next + 1, victim };
            return;
        }
        if is_there {
            let error = ErrorKind::Deadlock.because(self.describe(core, victim));
            let waiter = core.withdraw(now, victim.0);
            budget.spend(waiter.locks.len() + LINKS_DESCRIBED);
            core.metrics.deadlocks += 1;
            core.effects.fail(waiter.call, error);
        } else {
            // The table has changed under this search, so it may miss something.
            core.candidates.search_later(now, &mut core.agenda);
        }
        self.graph.take_out(node);
        self.phase = Phase::Look;
    }

    /// It tells the victim nothing that status would not, beyond the victim's own part.
    fn describe(&self, core: &Core, (victim, at): (WaiterId, usize)) -> String {
        let victim = core.table().waiter(victim).expect("it was just checked").owner;
        let (mut text, mut described, mut waited_for) = (String::from("deadlock: this client"), 0, None);
        for index in at + 1..=at + self.graph.cycle_length() {
            let (owner, how) = match self.graph.link(index).1 {
                Node::Holders(name, _) | Node::Queue(name, ..) => {
                    waited_for = Some(name);
                    continue;
                }
                &Node::Owner(owner) => (Some(owner), "held by"),
                &Node::Waiter(id) => (core.table().waiter(id).map(|waiter| waiter.owner), "behind"),
            };
            let (Some(name), Some(owner)) = (waited_for.take(), owner) else { continue };
            if described == LINKS_DESCRIBED {
                return text + ", and so on back to this client";
            }
            let may_see = core.rules.allows(core.owners[victim].peer(), Right::See, name);
            let who = match core.owners.session(owner) {
                _ if owner == victim => "this client".into(),
                Some(session) if may_see => session.to_string(),
                _ => "another client".into(),
            };
            let is_own = described == 0 || owner == victim;
            let lock = if may_see || is_own { format!("lock {name}") } else { "another lock".into() };
            let _ =
                write!(text, "{} waits for {lock}, {how} {who}", if described == 0 { "" } else { ", which" });
            described += 1;
        }
        text
    }
}

/// How much a hold weighs against a waiter.
fn weight(held: Kind, wanted: Kind) -> usize {
    match held.slots() {
        _ if !held.mixes_with(wanted) => enough_to_block(wanted),
        Some(slots) => slots.take.into(),
        None => 0,
    }
}

fn enough_to_block(wanted: Kind) -> usize {
    wanted.slots().map_or(1, |slots| usize::from(slots.count - slots.take) + 1)
}
