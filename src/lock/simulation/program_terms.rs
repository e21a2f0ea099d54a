//! The part of a program that uses slots, values, minimum holds and conversions, and that watches a leader.

use std::time::Duration;

use super::client::{ClientKind, ClientProcess};
use super::coverage::Path;
use super::env::Env;
use super::event::{Job, MS};
use super::program_state::{ProgramThread, Use};
use crate::lock::client::session::{Done, Recipient, Watch};
use crate::lock::protocol::name::{Locks, Mode};
use crate::lock::protocol::terms::{Slots, Terms};
use crate::{ErrorKind, Result};

/// The lock whose leader the operator watches.
pub const WATCHED: u64 = 0;

/// It shows a watcher whether value and edition belong together.
fn value_of(edition: u64) -> Vec<u8> {
    vec![edition as u8]
}

impl ClientProcess {
    /// A lock that is given slots becomes exclusive.
    pub fn draw_terms(&self, env: &mut Env, locks: &mut Locks) -> Option<Box<Terms>> {
        if self.kind == ClientKind::Classic || !env.chance(env.plan.terms_rate) {
            return None;
        }
        let mut terms = Terms::default();
        if env.rng.bool() {
            for (index, (_, mode)) in locks.iter_mut().enumerate() {
                let count = if env.mishap(100) { 2 } else { 3 };
                let slots = (index == 0 || env.rng.bool()).then(|| Slots { count, take: env.rng.u16(1..=2) });
                if slots.is_some() {
                    *mode = Mode::Exclusive;
                }
                terms.slots.push(slots);
            }
        }
        if env.mishap(300) {
            terms.at_least = Duration::from_micros(env.span(2000 * MS));
        }
        if env.mishap(200) {
            terms.at_most = Some(terms.at_least + Duration::from_micros(1 + env.span(500 * MS)));
        }
        if terms.is_plain() || env.rng.bool() {
            terms.value = value_of(0);
        }
        Some(Box::new(terms))
    }

    /// Does something with a hold other than releasing it. `Err` gives it back, to be released.
    pub fn amend(&mut self, env: &mut Env, thread: usize, mut held: Use) -> Result<ProgramThread, Use> {
        let [(name, mode)] = &held.locks[..] else { return Err(held) };
        if self.kind == ClientKind::Classic || !env.mishap(env.plan.terms_rate) {
            return Err(held);
        }
        let (now, name, mode, token) = (env.clock(self.pid), name.clone(), *mode, held.token);
        trace!(env, "p{} thread {thread} amends {held:?}", self.pid);
        let asked = if env.chance(300) {
            let value = value_of(self.attachment(&name, token).edition + 1);
            self.session.amend(now, (&name, token), &|grant| grant.set_value(&value), Recipient::Queue)
        } else if mode == Mode::Exclusive {
            let asked =
                self.session.amend(now, (&name, token), &|grant| grant.downgrade(&name), Recipient::Queue);
            if asked.is_ok() {
                env.coverage.reach(Path::Downgraded);
                env.oracle.downgrade_claim(self.pid, &name, token);
                (held.locks[0].1, held.shares[0].mode) = (Mode::Shared, Mode::Shared);
            }
            asked
        } else {
            let timeouts = [Duration::ZERO, Duration::from_micros(env.plan.pace), Duration::MAX];
            let asked =
                self.session.upgrade(now, (&name, token), timeouts[env.rng.usize(..3)], Recipient::Queue);
            if asked.is_ok() && env.chance(200) {
                env.coverage.reach(Path::ReleasedWhileUpgrading);
                return Err(held);
            }
            asked
        };
        match asked {
            Ok(op) => Ok(ProgramThread::Amending(op, held)),
            Err(_) => Err(held),
        }
    }

    pub fn on_amended(
        &mut self,
        env: &mut Env,
        thread: usize,
        mut held: Use,
        result: Result<Done>,
    ) -> ProgramThread {
        match result.map_err(|error| error.kind()) {
            Ok(Done::Token(token)) => {
                env.coverage.reach(Path::Upgraded);
                assert!(token > held.token, "an upgrade kept its token");
                env.oracle.drop_claim(self.pid, &held.locks[0].0, held.token);
                held.locks[0].1 = Mode::Exclusive;
                return self.hold(env, thread, held.locks, token);
            }
            Err(ErrorKind::Conflict) => env.coverage.reach(Path::SecondUpgraderRefused),
            Err(ErrorKind::Deadlock) => self.on_deadlock(env),
            Err(ErrorKind::Retry | ErrorKind::Lost | ErrorKind::Store | ErrorKind::Cancelled) => {}
            Err(ErrorKind::Timeout | ErrorKind::Unreachable) | Ok(_) => {}
            Err(kind) => panic!("an amendment failed with {kind:?}"),
        }
        self.after_a_while(env, Job::Resume(thread));
        ProgramThread::Holding(held)
    }

    pub fn on_deadlock(&mut self, env: &mut Env) {
        assert!(self.fails_on_deadlock, "a client that did not ask was failed in a deadlock");
        env.coverage.reach(Path::DeadlockEnded);
        self.program.backs_off = env.plan.single_owners;
    }

    /// As one owner it releases nothing while it waits, and so only an error ends a cycle.
    pub fn must_keep_holding(&self, env: &Env) -> bool {
        let waits = |thread: &ProgramThread| {
            matches!(thread, ProgramThread::Acquiring { .. } | ProgramThread::Amending(..))
        };
        env.plan.single_owners && self.program.threads.iter().any(waits)
    }

    /// After a deadlock it releases everything before it asks again.
    pub fn is_backing_off(&mut self) -> bool {
        let holds = |thread: &ProgramThread| {
            matches!(thread, ProgramThread::Holding(_) | ProgramThread::Amending(..))
        };
        self.program.backs_off &= self.program.threads.iter().any(holds);
        self.program.backs_off
    }

    pub fn watch(&mut self, env: &mut Env) {
        let timeout = if env.mishap(300) { Duration::from_micros(env.a_while()) } else { Duration::MAX };
        let watch = self.program.watched.get_or_insert_with(|| Watch::new(WATCHED));
        let asked = self.session.observe(env.clock(self.pid), watch, timeout, Recipient::Queue);
        self.program.watch = Some(asked.expect("a watch can begin"));
    }

    pub fn on_watched(&mut self, env: &mut Env, result: Result<Done>) {
        let watch = self.program.watched.as_mut().expect("it has begun to watch");
        let seen = watch.seen();
        self.program.watch = None;
        match result.map_err(|error| error.kind()) {
            Ok(_) => {
                let (leader, now_seen) = (watch.leader(), watch.seen().expect("it has had news"));
                assert_ne!(seen, Some(now_seen), "a watcher was told no news");
                assert!(
                    seen.is_none_or(|seen| now_seen.newest >= seen.newest),
                    "{leader:?} is older than {seen:?}"
                );
                if let (Some(leader), (_, edition @ 1..)) = (leader, now_seen.newest) {
                    env.coverage.reach(Path::NewValueSeen);
                    assert_eq!(leader.value, value_of(edition), "a leader has another edition's value");
                }
            }
            Err(ErrorKind::Retry) => {}
            Err(ErrorKind::Timeout | ErrorKind::Unreachable) if seen.is_none() => {}
            Err(ErrorKind::Forgotten) if env.plan.forgetful => {}
            other => panic!("a watch ended with {other:?}"),
        }
        self.watch(env);
    }
}
