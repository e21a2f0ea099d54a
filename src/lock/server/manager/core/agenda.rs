//! The work that is not a message's own: what is due now, what is due at a time, and what is due when
//! a lock next changes.
//!
//! A job only says where to look. Running one that turns out to have nothing to do is harmless.

use std::collections::BTreeSet;

use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::work::RoundRobin;
use crate::rpc::server::reply_cache::Caller;
use crate::sys::Time;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Job {
    /// Its lease may have run out, or its file be unlocked.
    CheckSession(SessionId),
    FollowStore,
    /// It has come or gone, and has waiters.
    FollowCaller(Caller),
    /// It has ended.
    ClearSession(SessionId),
    Recover,
    Break(Name),
    /// Its holder has no lease to run out, and has had its time to let go.
    TakeBroken(Token, Name),
    /// Its broken grants have changed.
    RecordSession(SessionId),
    AnswerWatch(SessionId),
    CheckTimeLimit(Token, Name),
    PassLocksOn,
    ShowLeader(Name),
    /// Those of a caller that has left, or else all from before the last change of rules.
    DismissWatchers(Option<Caller>),
    SearchForDeadlocks,
    Unpin(Name),
    Report,
}

const KINDS: usize = 12;

impl Job {
    /// Kinds take turns in this order, so a crowd of one kind holds up no other. Who has left or come
    /// back is settled before locks pass on, and a broken holder is told first.
    fn kind(&self) -> usize {
        match self {
            Self::CheckSession(_) => 0,
            Self::FollowStore => 1,
            Self::FollowCaller(_) => 2,
            Self::ClearSession(_) => 3,
            Self::Recover | Self::Break(_) | Self::TakeBroken(..) => 4,
            Self::RecordSession(_) | Self::AnswerWatch(_) => 5,
            Self::CheckTimeLimit(..) => 6,
            Self::PassLocksOn => 7,
            Self::ShowLeader(_) | Self::DismissWatchers(_) => 8,
            Self::SearchForDeadlocks => 9,
            Self::Unpin(_) => 10,
            Self::Report => 11,
        }
    }
}

pub struct Agenda {
    due: [RoundRobin<Job>; KINDS],
    /// A bit for each kind that has a job.
    due_kinds: u32,
    next_kind: usize,
    timers: BTreeSet<(Time, Job)>,
    first_timer: Time,
    awaiting_change: BTreeSet<Job>,
}

impl Agenda {
    pub fn new() -> Self {
        let (due, timers, awaiting_change) = Default::default();
        Self { due, due_kinds: 0, next_kind: 0, timers, first_timer: Time::NEVER, awaiting_change }
    }

    pub fn add(&mut self, job: Job) {
        self.due_kinds |= 1 << job.kind();
        self.due[job.kind()].add(job);
    }

    pub fn add_at(&mut self, at: Time, job: Job) {
        self.first_timer = self.first_timer.min(at);
        self.timers.insert((at, job));
    }

    /// For a job whose record keeps its time in `timer`. `NEVER` cancels it.
    pub fn move_timer(&mut self, timer: &mut Time, at: Time, job: Job) {
        self.timers.remove(&(std::mem::replace(timer, at), job.clone()));
        if at != Time::NEVER {
            self.timers.insert((at, job));
        }
        self.find_first_timer();
    }

    /// For [`Job::Break`] and [`Job::ShowLeader`]. It becomes due once, when its lock's holders change.
    pub fn await_change(&mut self, job: Job) {
        self.awaiting_change.insert(job);
    }

    pub fn stop_awaiting(&mut self, job: &Job) {
        self.awaiting_change.remove(job);
    }

    #[inline]
    pub fn note_change(&mut self, name: &Name) {
        if !self.awaiting_change.is_empty() {
            self.wake_jobs_of(name);
        }
    }

    /// It is in the past while a job is due.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        if self.due_kinds == 0 { self.first_timer } else { Time::ZERO }
    }

    /// A timer counts once `settled` has reached it, so that no message that came in time is overlooked.
    pub fn take(&mut self, settled: Time) -> Option<Job> {
        if self.first_timer <= settled
            && let Some((_, job)) = self.timers.pop_first()
        {
            self.find_first_timer();
            self.add(job);
        }
        if self.due_kinds == 0 {
            self.next_kind = 0;
            return None;
        }
        let later_kinds = self.due_kinds >> self.next_kind << self.next_kind;
        let kind = if later_kinds == 0 { self.due_kinds } else { later_kinds }.trailing_zeros() as usize;
        let job = self.due[kind].take();
        if self.due[kind].is_empty() {
            self.due_kinds &= !(1 << kind);
        }
        self.next_kind = kind + 1;
        job
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.next_deadline() == Time::NEVER && self.awaiting_change.is_empty()
    }

    fn wake_jobs_of(&mut self, name: &Name) {
        for job in [Job::Break(name.clone()), Job::ShowLeader(name.clone())] {
            if self.awaiting_change.remove(&job) {
                self.add(job);
            }
        }
    }

    fn find_first_timer(&mut self) {
        self.first_timer = self.timers.first().map_or(Time::NEVER, |&(at, _)| at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_of_one_kind_holds_up_no_other() {
        let mut agenda = Agenda::new();
        for id in 0..100 {
            agenda.add(Job::ClearSession(SessionId(id)));
        }
        agenda.add(Job::Report);
        let taken = [(); 3].map(|()| agenda.take(Time::ZERO).unwrap());
        assert_eq!(taken, [Job::ClearSession(SessionId(0)), Job::Report, Job::ClearSession(SessionId(1))]);
    }
}
