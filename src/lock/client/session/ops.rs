//! The record of each request, from its start to its one result.

use super::holds::User;
use super::{OpId, Output, Session};
use crate::lock::protocol::messages::Message;
use crate::lock::protocol::name::{Grants, Locks, Mode, Name, Token};
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub enum Done {
    Token(Token),
    Released,
    Answer { status: i32, body: Vec<u8> },
}

pub struct Op {
    pub task: Task,
    pub stage: Stage,
    pub started: Time,
    pub timer: Time,
    /// The program has had its result; the op lives on to undo a grant.
    pub reported: bool,
}

pub enum Task {
    Acquire {
        locks: Locks,
        user: User,
        is_try: bool,
        cancelled: Option<ErrorKind>,
    },
    Release(Grants),
    /// Safe to repeat on another server.
    Query(Message),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Local,
    Unsent,
    Sent,
}

impl Op {
    pub fn is_release(&self) -> bool {
        matches!(self.task, Task::Release(_))
    }

    pub fn needs_session(&self) -> bool {
        !matches!(self.task, Task::Query(_))
    }

    pub fn was_sent(&self) -> bool {
        self.stage == Stage::Sent
    }

    pub fn single_lock(&self) -> (Mode, User) {
        match &self.task {
            Task::Acquire { locks, user, .. } => (locks[0].1, *user),
            _ => unreachable!("only an acquire waits for a lock"),
        }
    }

    pub fn locks(&self) -> &[(Name, Mode)] {
        if let Task::Acquire { locks, .. } = &self.task { locks } else { &[] }
    }
}

impl Session {
    pub(super) fn fail_ops(&mut self, now: Time, error: &Error, matches: impl Fn(&Op) -> bool) {
        // All are ended before any queue moves, or one of them could be sent in between.
        let names: Vec<_> =
            self.select_ops(matches).into_iter().flat_map(|id| self.end_op(id, Err(error.clone()))).collect();
        names.iter().for_each(|(name, _)| self.serve_local_queue(now, name));
    }

    pub(super) fn finish(&mut self, now: Time, id: OpId, result: Result<Done>) {
        self.end_op(id, result).iter().for_each(|(name, _)| self.serve_local_queue(now, name));
    }

    /// Returns the locks whose local queues may now move.
    pub(super) fn end_op(&mut self, id: OpId, result: Result<Done>) -> Locks {
        self.set_timer(id, Time::NEVER);
        self.unsent.remove(&id);
        let Some(op) = self.ops.remove(&id) else { return Locks::new() };
        let granted = result.is_ok();
        if !op.reported {
            self.outputs.push_back(Output::Finished(id, result));
        }
        let Task::Acquire { locks, user, .. } = op.task else { return Locks::new() };
        for (name, _) in &locks {
            let entry = self.holds.entry(name);
            entry.forget_loss_of(user.filter(|_| granted));
            if op.stage != Stage::Local {
                entry.asking -= 1;
                entry.asking_alone -= u32::from(locks.len() == 1);
            } else if !granted {
                entry.queue.retain(|&queued| queued != id);
            }
        }
        locks
    }

    pub(super) fn add_op(&mut self, now: Time, task: Task) -> OpId {
        let id = self.next_id();
        self.ops
            .insert(id, Op { task, stage: Stage::Local, started: now, timer: Time::NEVER, reported: false });
        id
    }

    pub(super) fn set_timer(&mut self, id: OpId, at: Time) {
        let Some(op) = self.ops.get_mut(&id).filter(|op| op.timer != at) else { return };
        self.timers.remove(&(op.timer, id));
        op.timer = at;
        self.timers.extend((at != Time::NEVER).then_some((at, id)));
    }

    /// Oldest first.
    pub(super) fn select_ops(&self, matches: impl Fn(&Op) -> bool) -> Vec<OpId> {
        let mut ids: Vec<_> = self.ops.iter().filter(|(_, op)| matches(op)).map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids
    }
}

pub fn gave_up(locks: &[(Name, Mode)], why: ErrorKind) -> Error {
    let others = if locks.len() > 1 { " and the others" } else { "" };
    let verb = if why == ErrorKind::Cancelled { "cancelled the wait for" } else { "did not obtain" };
    why.because(format!("{verb} lock {}{others}", locks[0].0))
}

pub fn gave_up_in_outage(locks: &[(Name, Mode)], outage: &str) -> Error {
    Error::outage(format!("{}: {outage}", gave_up(locks, ErrorKind::Retry)))
}
