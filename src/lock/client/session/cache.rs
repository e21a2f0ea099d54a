//! `cache=on`: which grants are kept, and the lines in which threads wait for them.
//!
//! The acquires of one lock form a line, and only its first asks the server. Once a grant is recalled nobody
//! here takes it again, so no other client starves.

use std::collections::VecDeque;

use super::errors;
use super::grant::Grant;
use super::holds::Holds;
use super::op::{Acquiring, Done, Op, OpStage, RequestId};
use super::ops::Ops;
use super::record::LockRecord;
use super::uses::Waiting;
use crate::limits::MAX_CACHED_LOCKS;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::sys::Time;
use crate::{ErrorKind, Result};

pub struct Cache {
    is_on: bool,
    /// The grants that were kept, oldest first; some have gone since.
    kept: VecDeque<(Name, Token)>,
    /// How many acquires have a place in a line.
    in_line: usize,
}

impl Cache {
    pub fn new(is_on: bool) -> Self {
        Self { is_on, kept: VecDeque::new(), in_line: 0 }
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    /// For a grant that the server lets the client keep. Its recall may have overtaken it.
    #[inline(never)]
    pub fn add(&mut self, holds: &mut Holds, name: &Name, mut grant: Grant, is_recalled: bool) {
        let token = grant.token();
        grant.keep(None);
        holds.add(name, grant);
        if is_recalled {
            holds.recall(name, token);
        } else {
            self.kept.push_back((name.clone(), token));
            self.trim(holds);
        }
    }

    /// For a new acquire. One with terms stays out: the server cannot see a wait in a line, and so would miss a cycle.
    #[inline(never)]
    pub fn join_line(&mut self, holds: &mut Holds, ops: &mut Ops, id: RequestId) {
        if let Some(Acquiring { locks, terms: None, is_try: false, .. }) =
            ops.get(id).and_then(Op::as_acquire)
            && let [(name, _)] = &locks[..]
        {
            holds.change(name, |record, _| record.line.push_back(id));
            ops.keep_in_line(id);
            self.in_line += 1;
        }
    }

    pub fn has_lines(&self) -> bool {
        self.in_line > 0
    }

    /// Moves the lines that can move. It comes after an input, so no acquire is sent that the same input fails.
    #[inline(never)]
    pub fn serve_lines(&mut self, holds: &mut Holds, ops: &mut Ops) {
        loop {
            while let Some((name, id)) = ops.next_to_leave_its_line() {
                holds.change(&name, |record, _| {
                    let place = record.line.iter().position(|&other| other == id);
                    record.line.remove(place.expect("an acquire leaves its line once"));
                });
                self.in_line -= 1;
            }
            let Some(name) = holds.next_stirred() else { return };
            serve_first(&mut holds.records().record(&name), ops);
        }
    }

    /// Sends back every lock that is idle, and keeps no more.
    pub fn stop(&mut self, holds: &mut Holds) {
        self.is_on = false;
        self.trim(holds);
    }

    fn trim(&mut self, holds: &mut Holds) {
        let limit = if self.is_on { MAX_CACHED_LOCKS } else { 0 };
        for (name, token) in self.kept.drain(..self.kept.len().saturating_sub(limit)) {
            holds.recall(&name, token);
        }
    }
}

/// The result of an acquire, if the cache alone decides it.
#[inline(never)]
pub fn take(
    holds: &Holds,
    lock: &(Name, Mode),
    taker: Option<Waiting>,
    is_try: bool,
) -> Option<Result<Token>> {
    let (name, mode) = lock;
    let mut record = holds.records().record(name);
    if record.line.is_empty()
        && let Some(token) = record.take(*mode, taker, &|| None)
    {
        return Some(Ok(token));
    }
    let is_refused = is_try && record.is_cached_for(*mode);
    is_refused.then(|| Err(errors::gave_up(std::slice::from_ref(lock), ErrorKind::Retry)))
}

fn serve_first(record: &mut LockRecord, ops: &mut Ops) {
    let first = record.line.front().and_then(|&id| ops.get(id));
    let Some(op) = first.filter(|op| op.stage == OpStage::InLine) else { return };
    let (id, mode) = (op.id, lock_of(op).1);
    if let Some(token) = record.take(mode, op.recipient.waiting(), &|| None) {
        ops.finish(id, Ok(Done::Token(token)));
    } else if !record.is_cached_for(mode) {
        ops.ask(id);
    }
}

/// For an acquire that is still in its line.
pub fn time_out(holds: &Holds, ops: &mut Ops, now: Time, id: RequestId) {
    let (name, _) = lock_of(ops.get(id).expect("a timer ends with its op"));
    if holds.records().record(name).grants().next().is_some() {
        return ops.cancel(now, id, ErrorKind::Retry);
    }
    // It waited behind another acquire, so only the server knows what kept the lock away.
    ops.make_last_try(now, id);
    ops.ask(id);
}

fn lock_of(op: &Op) -> &(Name, Mode) {
    &op.as_acquire().expect("only acquires wait in a line").locks[0]
}
