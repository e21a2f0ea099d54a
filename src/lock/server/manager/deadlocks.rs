//! The search for deadlocks, in steps between which the table may change.
//!
//! It draws the graph and looks for a cycle there. Then it checks each part of that cycle against the
//! table. No waiter or hold ever comes back, so if each is still there, they were all there together.

use std::fmt::Write;
use std::ops::Bound::{Excluded, Included};
use std::time::Duration;

use super::agenda::Agenda;
use super::chores::Chore;
use super::register::{OwnerKind, Register};
use crate::ErrorKind;
use crate::lock::cycles::{GraphStep, NodeId, WaitGraph};
use crate::lock::protocol::condition::client_in_words;
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::access::{Right, Rules};
use crate::lock::server::table::{Kind, OwnerKey, Usage, Waiter, WaiterId};
use crate::sys::Time;

/// Most waits end sooner, and then cost no search.
const DELAY: Duration = Duration::from_millis(100);
/// An error describes this much of its cycle.
const LINKS_DESCRIBED: usize = 8;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    /// It releases nothing while any of its acquires waits.
    Owner(OwnerKey),
    Waiter(WaiterId),
    /// The holders of a lock, as they hinder one kind of waiter.
    Holders(Name, Kind),
    /// A stretch of a lock's queue, with or without the readers, up to this waiter. One node for
    /// each place spares an edge from every waiter to every earlier one.
    Queue(Name, bool, WaiterId),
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

#[derive(Default)]
pub struct Deadlocks {
    search_at: Option<Time>,
    search: Option<Search>,
}

impl Deadlocks {
    pub fn suspect(&mut self, agenda: &mut Agenda) {
        if self.search_at.is_none() {
            agenda.add_at(*self.search_at.insert(agenda.now() + DELAY), Chore::SearchForDeadlocks);
        }
    }

    /// One step. False when no search is due.
    pub fn search(&mut self, register: &mut Register, agenda: &mut Agenda, rules: &Rules) -> bool {
        let Some(search) = &mut self.search else {
            let is_due = self.search_at.take_if(|at| *at <= agenda.now()).is_some();
            self.search =
                register.table().fallible_waiters().last().filter(|_| is_due).map(|&id| Search::new(id));
            return self.search.is_some();
        };
        if !search.step(register, agenda, rules) {
            self.search = None;
        }
        // The next may have become due meanwhile.
        true
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.search.is_none()
    }
}

struct Search {
    /// Later waiters are left out: their owners may have released a hold that was drawn already.
    last: WaiterId,
    phase: Phase,
    /// An edge to an owner has the token of its hold.
    graph: WaitGraph<Part, Option<Token>>,
}

impl Search {
    fn new(last: WaiterId) -> Self {
        let phase = Phase::DrawWaiters { after: WaiterId::default() };
        Self { last, phase, graph: WaitGraph::default() }
    }

    /// False once it is done.
    fn step(&mut self, register: &mut Register, agenda: &mut Agenda, rules: &Rules) -> bool {
        match self.phase {
            Phase::DrawWaiters { after } => {
                self.phase = Phase::DrawHolders { node: 0, after: None };
                if let Some(&id) =
                    register.table().fallible_waiters().range((Excluded(after), Included(self.last))).next()
                {
                    self.phase = Phase::DrawWaiters { after: id };
                    if let Some(waiter) = register.eligible_waiter(id) {
                        agenda.spend(2 * waiter.locks.len());
                        self.draw_waiter(register, id, waiter);
                    }
                }
            }
            Phase::DrawHolders { node, after } => self.draw_holder(register, node, after),
            Phase::Look => match self.graph.search() {
                GraphStep::Going => {}
                GraphStep::Cycle => self.phase = Phase::Check { next: 0, victim: (WaiterId::default(), 0) },
                GraphStep::Done => self.phase = Phase::Clear,
            },
            Phase::Check { next, mut victim } => {
                // The victim is checked again at the end, in the step that fails it.
                let is_last = next == self.graph.cycle_length();
                let at = if is_last { victim.1 } else { next };
                let (node, what, _) = self.graph.link(at);
                if let &Part::Waiter(id) = what {
                    victim = victim.max((id, at));
                }
                if !self.is_there(register, at) {
                    // The table has changed under this search, so it may miss something.
                    agenda.add(Chore::SuspectDeadlock);
                } else if is_last {
                    let error = ErrorKind::Deadlock.because(self.describe(register, rules, victim));
                    register.withdraw(agenda, victim.0, Some(error));
                    agenda.spend(LINKS_DESCRIBED);
                    agenda.count().deadlocks += 1;
                } else {
                    self.phase = Phase::Check { next: next + 1, victim };
                    return true;
                }
                self.graph.take_out(node);
                self.phase = Phase::Look;
            }
            Phase::Clear => return self.graph.free_some_memory(),
        }
        true
    }

    fn draw_waiter(&mut self, register: &Register, id: WaiterId, waiter: &Waiter) {
        let (owner, node) = (self.graph.node(Part::Owner(waiter.owner)), self.graph.node(Part::Waiter(id)));
        self.graph.add_edge(owner, node, 1, None);
        for (name, kind) in waiter.wants().filter(|&(_, kind)| kind != Kind::Upgrade) {
            let is_reader = kind == Kind::Shared;
            if let Some(ahead) = self.tail(register, name, !is_reader) {
                self.graph.add_edge(node, ahead, 1, None);
            }
            self.join_queue(register, name, id, true);
            if !is_reader {
                self.join_queue(register, name, id, false);
            }
        }
        // Last, so that they are followed first: a way round through a queue would take in bystanders.
        for (name, kind) in waiter.wants() {
            if !register.table().lock(name).has_room_for(kind) {
                let holders =
                    self.graph.node_needing(Part::Holders(name.clone(), kind), enough_to_block(kind));
                self.graph.add_edge(node, holders, 1, None);
            }
        }
    }

    /// The end of a queue so far. An upgrader is ahead of all, whenever it came.
    fn tail(&mut self, register: &Register, name: &Name, with_readers: bool) -> Option<NodeId> {
        let place = |id| Part::Queue(name.clone(), with_readers, id);
        if let Some(known) = self.graph.last_in(place(WaiterId::default())..place(WaiterId::LAST)) {
            return Some(known);
        }
        let (upgrader, _) = register.table().upgrader(name)?;
        Some(self.draw_place(place(WaiterId::default()), upgrader, None))
    }

    fn join_queue(&mut self, register: &Register, name: &Name, id: WaiterId, with_readers: bool) {
        let ahead = self.tail(register, name, with_readers);
        self.draw_place(Part::Queue(name.clone(), with_readers, id), id, ahead);
    }

    fn draw_place(&mut self, place: Part, id: WaiterId, ahead: Option<NodeId>) -> NodeId {
        let place = self.graph.node(place);
        for to in ahead.into_iter().chain([self.graph.node(Part::Waiter(id))]) {
            self.graph.add_edge(place, to, 1, None);
        }
        place
    }

    fn draw_holder(&mut self, register: &Register, node: usize, after: Option<Token>) {
        self.phase = Phase::DrawHolders { node: node + 1, after: None };
        let (from, name, wanted) = match self.graph.nth(node) {
            Some((from, Part::Holders(name, wanted))) => (from, name, *wanted),
            Some(_) => return,
            None => return self.phase = Phase::Look,
        };
        let Some(hold) = register.table().lock(name).holders().next_after(after) else { return };
        self.phase = Phase::DrawHolders { node, after: Some(hold.token) };
        // An upgrade does not wait for the hold that it replaces.
        let is_own = wanted == Kind::Upgrade
            && register.table().upgrader(name).is_some_and(|(_, own)| own.token == hold.token);
        let weight = weight(hold.kind(), wanted);
        // A cached lock comes back even from an owner that waits, unless it says that it is using it.
        if weight > 0
            && !is_own
            && hold.usage == Usage::InUse
            && let Some(owner) = self.graph.find(&Part::Owner(hold.owner))
        {
            self.graph.add_edge(from, owner, weight, Some(hold.token));
        }
    }

    /// Whether this part of the cycle is still in the table.
    fn is_there(&self, register: &Register, at: usize) -> bool {
        match (self.graph.link(at), self.graph.link(at + 1).1) {
            ((_, &Part::Waiter(id), _), _) => register.eligible_waiter(id).is_some(),
            ((_, Part::Holders(name, wanted), Some(token)), &Part::Owner(owner)) => register
                .table()
                .hold_of(owner, name, token)
                .is_some_and(|hold| weight(hold.kind(), *wanted) > 0),
            _ => true,
        }
    }

    /// It tells the victim nothing that status would not, beyond the victim's own part.
    fn describe(&self, register: &Register, rules: &Rules, (victim, at): (WaiterId, usize)) -> String {
        let victim = register.table().waiter(victim).expect("it was just checked").owner;
        let (mut text, mut described, mut waited_for) = (String::from("deadlock: this client"), 0, None);
        for index in at + 1..=at + self.graph.cycle_length() {
            let waiter = match self.graph.link(index).1 {
                Part::Holders(name, _) => {
                    waited_for = Some((name, "held by"));
                    continue;
                }
                Part::Queue(name, ..) => {
                    waited_for = Some((name, "behind"));
                    continue;
                }
                // It may have gone since it was checked, so it is found through its waiter, which comes next.
                Part::Owner(_) => continue,
                &Part::Waiter(id) => register.table().waiter(id),
            };
            let (Some((name, how)), Some(&Waiter { owner, .. })) = (waited_for.take(), waiter) else {
                continue;
            };
            if described == LINKS_DESCRIBED {
                return text + ", and so on back to this client";
            }
            let may_see = rules.allows(register.owner(victim).peer(), Right::See, name);
            let who = match register.owner(owner).kind() {
                _ if owner == victim => "this client".into(),
                OwnerKind::Session(id, profile) if may_see => {
                    client_in_words(id.0, profile.pid, &profile.host, &profile.label)
                }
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
