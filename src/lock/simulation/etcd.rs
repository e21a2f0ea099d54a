//! An etcd that is slow, loses requests and answers, and runs late copies; and a server's use of
//! it, which drives the [`Election`] as `store::etcd::store` does.

use std::time::Duration;

use super::coverage::Path;
use super::env::{ETCD, Env};
use super::event::{Address, EtcdRequest, Event, Pid, StoreReport, StoreStep, endpoint};
use crate::lock::protocol::messages::Term;
use crate::lock::server::store::etcd::election::{
    Election, GuardedWrite, LeaderValue, StandbyStep, WriteAnswer,
};
use crate::lock::server::store::{Batch, Change};
use crate::sys::Time;

/// A fifth of the real one, as leases here are short too.
const TENURE: Duration = Duration::from_millis(600);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// After this much silence, another copy of a request is sent.
const PATIENCE: Duration = Duration::from_millis(70);

pub fn run_request(env: &mut Env, request: &EtcdRequest) {
    if !env.store.holds_elections() || !env.reaches_store(ETCD) {
        return;
    }
    let EtcdRequest { from, id, write, term, changes } = request;
    let applied = write.as_ref().is_some_and(|write| env.store.write_guarded(write, *term, changes));
    if let Some(write) = write {
        env.oracle.note_evictions(env.store.snapshot());
        trace!(env, "etcd gets {:?} with {changes:?} from p{from}; applied: {applied}", write.next);
        let is_late = !applied && env.store.leader() != Some(&write.next);
        env.coverage.reach_if(is_late && !changes.is_empty(), Path::LateWriteRefused);
    }
    if env.reaches_store(*from) && !env.mishap(env.plan.write_failure_rate) {
        let answer = StoreStep::Answered { id: *id, applied, leader: env.store.leader().cloned() };
        let wait = env.store_delay();
        env.schedule(wait, *from, Event::Store(answer));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Standby {
        poll_at: Time,
    },
    Leader,
    /// The server has ended the term. What it queued is written, and then it resigns.
    Resigning,
    /// A write failed, and the server has yet to end the term.
    Deposed,
}

struct Call {
    request: EtcdRequest,
    send_at: Time,
    deadline: Time,
}

pub struct EtcdUser {
    pid: Pid,
    election: Election,
    role: Role,
    call: Option<Call>,
    /// The rest of the batch that is being written, and how many changes the whole stands for.
    unwritten: Vec<Change>,
    unconfirmed: usize,
}

impl EtcdUser {
    pub fn new(pid: Pid, address: Address) -> Self {
        Self {
            pid,
            election: Election::new(pid as u64, endpoint(address).to_string(), TENURE),
            role: Role::Standby { poll_at: Time::ZERO },
            call: None,
            unwritten: Vec::new(),
            unconfirmed: 0,
        }
    }

    pub fn end_term(&mut self) {
        self.role = match self.role {
            Role::Leader => Role::Resigning,
            Role::Deposed => Role::Standby { poll_at: Time::ZERO },
            _ => panic!("a term ended that had not begun"),
        };
    }

    /// It leads, and has no change under way.
    pub fn is_settled(&self, env: &Env) -> bool {
        let has_key = env.store.leader().is_some_and(|leader| self.election.is_own(leader));
        has_key && self.role == Role::Leader && self.unconfirmed == 0
    }

    /// Returns when to call it again.
    pub fn advance(
        &mut self,
        env: &mut Env,
        term: Term,
        queue: &mut Batch,
        reports: &mut Vec<StoreReport>,
    ) -> Time {
        let now = env.clock(self.pid);
        if self.call.as_ref().is_some_and(|call| call.deadline <= now) {
            self.give_up(now);
        }
        if let Role::Standby { .. } = self.role {
            // Each term has a queue of its own.
            *queue = Batch::default();
        }
        if self.call.is_none() {
            match self.role {
                Role::Standby { poll_at } if poll_at <= now => self.ask(env, None, term, Vec::new()),
                Role::Leader | Role::Resigning => self.lead(env, term, queue, reports),
                Role::Standby { .. } | Role::Deposed => {}
            }
        }
        let Some(call) = &mut self.call else {
            return match self.role {
                Role::Standby { poll_at } => poll_at,
                _ => self.election.renewal_due(),
            };
        };
        if call.send_at <= now {
            call.send_at = now + PATIENCE;
            if env.reaches_store(self.pid) && !env.mishap(env.plan.write_failure_rate) {
                let wait = env.store_delay();
                env.schedule(wait, ETCD, Event::Etcd(Box::new(call.request.clone())));
            }
            if !call.request.changes.is_empty() && env.mishap(env.plan.write_crash_rate) {
                reports.push(StoreReport::Crash);
            }
        }
        call.send_at.min(call.deadline)
    }

    pub fn on_answer(
        &mut self,
        env: &mut Env,
        id: u64,
        applied: bool,
        leader: Option<LeaderValue>,
        reports: &mut Vec<StoreReport>,
    ) {
        let now = env.clock(self.pid);
        let Some(Call { request, .. }) = self.call.take_if(|call| call.request.id == id) else { return };
        let Some(write) = request.write else {
            reports.push(StoreReport::Leader(leader.as_ref().map(|leader| leader.address.clone())));
            match self.election.observe(now, leader.as_ref(), env.rng.u64(..)) {
                StandbyStep::Wait => self.role = Role::Standby { poll_at: now + POLL_INTERVAL },
                StandbyStep::TakeOver(write) => self.ask(env, Some(write), request.term, Vec::new()),
                StandbyStep::WentBack => panic!("an etcd that loses nothing was taken for a restored one"),
            }
            return;
        };
        let (resigned, last) = (write.next.resigned, write.expected.clone());
        let answer = if applied { WriteAnswer::Applied } else { WriteAnswer::GuardFailed(leader) };
        if !self.election.conclude(write, answer) {
            env.coverage.reach(Path::GuardFailed);
            reports.push(StoreReport::ServeUntil(Time::ZERO));
            return self.give_up(now);
        }
        env.coverage.reach_if(!applied, Path::EarlierCopyLanded);
        if resigned {
            self.role = Role::Standby { poll_at: now };
            return;
        }
        reports.push(StoreReport::ServeUntil(self.election.serve_until()));
        if let Role::Standby { .. } = self.role {
            self.take_over(env, last, reports);
        } else if self.unconfirmed > 0 && self.unwritten.is_empty() {
            reports.push(StoreReport::Stored(std::mem::take(&mut self.unconfirmed)));
        }
    }

    fn take_over(&mut self, env: &mut Env, last: Option<LeaderValue>, reports: &mut Vec<StoreReport>) {
        // With the tenure over, there is no time to read the state.
        if env.clock(self.pid) >= self.election.serve_until() {
            self.role = Role::Resigning;
            return;
        }
        match last.filter(|_| env.store.latest_term().0 > 0) {
            Some(last) if self.election.is_own(&last) => env.coverage.reach(Path::SecondTermOfOneProcess),
            Some(last) if last.resigned => env.coverage.reach(Path::HandOver),
            Some(_) => env.coverage.reach(Path::Failover),
            None => {}
        }
        self.role = Role::Leader;
        reports.extend([StoreReport::Leader(None), StoreReport::TermBegan]);
    }

    fn lead(&mut self, env: &mut Env, term: Term, queue: &mut Batch, reports: &mut Vec<StoreReport>) {
        let now = env.clock(self.pid);
        if self.unconfirmed == 0 && queue.pushed() > 0 {
            let batch = std::mem::take(queue);
            self.unwritten = batch.changes().cloned().collect();
            if self.unwritten.is_empty() {
                reports.push(StoreReport::Stored(batch.pushed()));
            } else {
                self.unconfirmed = batch.pushed();
            }
        }
        // A large batch takes several transactions.
        let count = if env.chance(300) { env.rng.usize(1..=3) } else { usize::MAX };
        let changes = Vec::from_iter(self.unwritten.drain(..count.min(self.unwritten.len())));
        let write = if changes.is_empty() && self.role == Role::Resigning {
            self.election.resign(now, env.rng.u64(..))
        } else if !changes.is_empty() || self.election.renewal_due() <= now {
            self.election.renew(now, env.rng.u64(..))
        } else {
            return;
        };
        match write {
            Some(write) => self.ask(env, Some(write), term, changes),
            None => self.give_up(now),
        }
    }

    fn ask(&mut self, env: &mut Env, write: Option<GuardedWrite>, term: Term, changes: Vec<Change>) {
        let now = env.clock(self.pid);
        let deadline = write.as_ref().map_or(now + TENURE, |write| write.deadline);
        let request = EtcdRequest { from: self.pid, id: env.rng.u64(..), write, term, changes };
        self.call = Some(Call { request, send_at: now, deadline });
    }

    fn give_up(&mut self, now: Time) {
        (self.call, self.unconfirmed) = (None, 0);
        self.unwritten.clear();
        self.role = if self.role == Role::Leader {
            Role::Deposed
        } else {
            Role::Standby { poll_at: now + POLL_INTERVAL }
        };
    }
}
