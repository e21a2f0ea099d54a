//! The state store with its leader lease, and a server's dealings with it, as `store::writer` has them.

use std::time::Duration;

use super::coverage::Path;
use super::env::{Env, Event, MS, Micros, Pid};
use super::plan::StoreKind;
use super::server::Server;
use crate::ErrorKind;
use crate::lock::protocol::messages::Term;
use crate::lock::server::store::Snapshot;
use crate::sys::Time;

const LEADER_LEASE: Micros = 500 * MS;
/// The leader's own count is shorter, by more than any two clocks disagree.
const LEADER_TIME: Duration = Duration::from_millis(400);
const CAMPAIGN_PAUSE: Micros = 150 * MS;
const WRITE_RETRY_PAUSE: Micros = 200 * MS;

#[derive(Default)]
pub struct Store {
    pub snapshot: Snapshot,
    pub down_until: Micros,
    /// Only this term's writes are taken.
    pub term: Term,
    pub leader: Option<Pid>,
    pub leader_until: Micros,
}

pub enum StoreStep {
    Campaign,
    ServeUntil(Term, Time),
    Write(Term),
    Stored(Term, usize),
}

impl Server {
    pub fn on_store_step(&mut self, env: &mut Env, step: StoreStep) {
        let current = self.serving.as_ref().map(|serving| serving.term);
        match step {
            StoreStep::Campaign => self.campaign(env, current),
            StoreStep::ServeUntil(term, deadline) if current == Some(term) => {
                self.serve_until = self.serve_until.max(deadline)
            }
            StoreStep::Write(term) if current == Some(term) => self.write(env, term),
            StoreStep::Stored(term, count) => {
                if let Some(serving) = self.serving.as_mut().filter(|serving| serving.term == term) {
                    serving.writing = false;
                    serving.unwritten.drain(..count);
                    serving.manager.stored(env.clock(self.pid), count);
                }
            }
            _ => {}
        }
    }

    /// Changes that arrive during one write share the next.
    pub fn start_writing(&mut self, env: &mut Env) {
        if let Some(serving) = self.serving.as_mut().filter(|it| !it.writing && !it.unwritten.is_empty()) {
            serving.writing = true;
            let step = StoreStep::Write(serving.term);
            self.after_store_delay(env, step);
        }
    }

    /// Takes the leader's place if it is free, or extends its own stay there.
    fn campaign(&mut self, env: &mut Env, current: Option<Term>) {
        let replicated = env.plan.store == StoreKind::Replicated;
        // Once all is calm nobody is deposed, which spares simulating the renewals.
        let (leader_until, serve_until) = match replicated && !env.calm {
            true => (env.now + LEADER_LEASE, env.clock(self.pid) + LEADER_TIME),
            false => (Micros::MAX, Time::NEVER),
        };
        // Unless the leader's own count ran out before it heard so.
        if current.is_none() && env.store.leader == Some(self.pid) {
            env.store.leader_until = env.store.leader_until.min(env.now + LEADER_LEASE);
        }
        let vacant = !replicated || env.store.leader_until <= env.now;
        match current {
            _ if replicated && !self.reaches_store(env) => {}
            Some(term) if term == env.store.term && !vacant => {
                env.store.leader_until = leader_until;
                self.after_store_delay(env, StoreStep::ServeUntil(term, serve_until));
            }
            None if vacant => {
                let before = env.store.leader.replace(self.pid);
                env.coverage.reach_if(before == Some(self.pid), Path::SecondTermOfOneProcess);
                env.coverage.reach_if(before.is_some_and(|it| it != self.pid) && replicated, Path::Failover);
                (env.store.term, env.store.leader_until) = (env.store.term + 1, leader_until);
                self.serve_until = serve_until;
                self.begin_term(env);
            }
            _ => {}
        }
        let settled = env.store.leader_until == Micros::MAX && env.store.leader.is_some();
        if replicated && !(settled && self.is_settled()) {
            env.schedule(CAMPAIGN_PAUSE, self.pid, Event::Store(StoreStep::Campaign));
        }
    }

    fn is_settled(&self) -> bool {
        self.serving.is_none() || self.serve_until == Time::NEVER
    }

    /// A write that fails, or that the server does not live to see end, may have happened in part.
    fn write(&mut self, env: &mut Env, term: Term) {
        let allowed = self.reaches_store(env) && term == env.store.term;
        let Some(serving) = &mut self.serving else { return };
        let (crashes, fails) =
            (env.mishap(env.plan.write_crash_rate), env.mishap(env.plan.write_failure_rate));
        let count = serving.unwritten.len();
        let written = match allowed {
            true if crashes || fails => env.rng.usize(..=count),
            true => count,
            false => 0,
        };
        trace!(env, "p{} writes {written} of {:?}", self.pid, serving.unwritten);
        for change in &serving.unwritten[..written] {
            env.store.snapshot.apply(change);
        }
        if crashes {
            env.coverage.reach(match written {
                0 => Path::CrashBeforeWrite,
                _ if written < count => Path::CrashDuringWrite,
                _ => Path::CrashAfterWrite,
            });
            self.crash(env);
        } else if fails || !allowed {
            env.coverage.reach(Path::WriteFailed);
            serving.manager.store_failed(env.clock(self.pid), &ErrorKind::Store.into());
            env.schedule(WRITE_RETRY_PAUSE, self.pid, Event::Store(StoreStep::Write(term)));
        } else {
            self.after_store_delay(env, StoreStep::Stored(term, count));
        }
    }

    fn reaches_store(&self, env: &Env) -> bool {
        env.store.down_until.max(env.hosts[self.pid].cut_off_until) <= env.now
    }

    fn after_store_delay(&self, env: &mut Env, step: StoreStep) {
        let longest = if env.mishap(env.plan.delay_rate * 4) { 1000 * MS } else { 30 * MS };
        let wait = env.span(longest);
        env.schedule(wait, self.pid, Event::Store(step));
    }
}
