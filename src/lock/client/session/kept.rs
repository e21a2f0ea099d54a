//! Grants that stay with the client after their release, and serve its next acquire with no message.
//!
//! With `cache=on`, a grant stays until the server recalls it. The acquires of one lock form a line, and only its
//! first asks the server. Once a grant is recalled nobody here takes it again, so no other client starves.
//!
//! On one host, a grant comes with a [shared word](crate::lock::protocol::word).
//!
//! - An idle one is not held. It is never reclaimed, reported lost or given back, but only dropped.
//! - Before anything is decided about the session as a whole, its words are [called in](Holds::call_in_words).
//!
//! On `local:`, a kept grant is taken, and a new one is believed, only just after a look at the folder's path.

use std::collections::VecDeque;

use super::grant::Grant;
use super::holds::Holds;
use super::lease::Lease;
use super::op::{Done, RequestId};
use super::ops::{Op, Ops};
use crate::ErrorKind;
use crate::limits::{MAX_CACHED_LOCKS, MAX_WORDS_PER_SESSION, PATH_CHECK_TIME};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::protocol::terms::Terms;
use crate::lock::protocol::word::SharedWord;
use crate::sys::Time;

pub struct KeptGrants {
    /// How many grants may be cached.
    capacity: usize,
    /// Oldest first; some have gone since.
    cached: VecDeque<(Name, Token)>,
    /// The acquires that have a place in a line, by id.
    in_lines: VecDeque<(RequestId, Name)>,
    /// How many more words may come before those that have ended are dropped.
    until_sweep: usize,
}

impl KeptGrants {
    pub fn new(caches: bool) -> Self {
        let capacity = if caches { MAX_CACHED_LOCKS } else { 0 };
        Self {
            capacity,
            cached: VecDeque::new(),
            in_lines: VecDeque::new(),
            until_sweep: MAX_WORDS_PER_SESSION,
        }
    }

    /// For an acquire that is new, or first in its line: takes a kept grant for it, has it wait here for one, or
    /// leaves it to the server.
    #[inline(never)]
    pub fn serve(&mut self, now: Time, id: RequestId, ops: &mut Ops, holds: &Holds) {
        let (op, acquire) = ops.acquire(id);
        let ([(name, mode)], true) = (acquire.locks(), acquire.terms().is_none_or(Terms::is_plain)) else {
            return;
        };
        // The server cannot see a wait in a line, and so would miss a cycle that terms ask it to find.
        let joins_line =
            self.capacity > 0 && !op.is_in_line() && !acquire.is_try() && acquire.terms().is_none();
        let (token, is_next, is_cached) = holds.records().change(name, |record| {
            if joins_line {
                record.join_line(id);
            }
            let is_next = record.first_in_line().is_none_or(|first| first == id);
            let token = if is_next { record.take(now, *mode, op.recipient.waiting()) } else { None };
            (token, is_next, record.grants().iter().any(|grant| grant.is_cached_for(*mode)))
        });
        if joins_line {
            self.in_lines.push_back((id, name.clone()));
        }
        match token {
            Some(token) => {
                holds.records().note_use();
                ops.finish(id, Ok(Done::Token(token)));
            }
            None if acquire.is_try() && is_cached => ops.finish(id, Err(op.kind.gave_up(ErrorKind::Retry))),
            None if (joins_line || op.is_in_line()) && (is_cached || !is_next) => ops.keep_in_line(id),
            None => ops.ask(id),
        }
    }

    pub fn has_lines(&self) -> bool {
        !self.in_lines.is_empty()
    }

    /// Moves the lines that can move. It comes after an input, so no acquire is sent that the same input fails.
    #[inline(never)]
    pub fn serve_lines(&mut self, now: Time, lease: &Lease, ops: &mut Ops, holds: &mut Holds) {
        self.look_at_path(now, lease, holds);
        let mut seen = 0;
        loop {
            for (id, ..) in ops.results().range(seen..).filter(|(id, ..)| ops.get(*id).is_none()) {
                let place = self.in_lines.binary_search_by_key(id, |(id, _)| *id);
                if let Some((id, name)) = place.ok().and_then(|place| self.in_lines.remove(place)) {
                    holds.change(&name, |record, _| record.leave_line(id));
                }
            }
            seen = ops.results().len();
            let Some(id) = holds.next_stirred() else { return };
            if ops.get(id).is_some_and(|op| op.is_in_line()) {
                self.serve(now, id, ops, holds);
            }
        }
    }

    /// For a new grant that the client may keep: by this word, or else in its cache.
    #[inline(never)]
    pub fn add(&mut self, holds: &mut Holds, name: &Name, mut grant: Grant, word: Option<SharedWord>) {
        if word.is_none() {
            self.cached.push_back((name.clone(), grant.token()));
        } else if self.until_sweep > 0 {
            self.until_sweep -= 1;
        } else {
            // The server ends the oldest loans without telling, so this bounds the records that they leave.
            self.until_sweep = MAX_WORDS_PER_SESSION.max(holds.drop_ended_words() / 2);
        }
        grant.keep(word);
        holds.add(name, grant);
        self.trim(holds, self.capacity);
    }

    /// Whether the client's path has stopped leading to its folder, if it has one. One look serves for a moment.
    #[inline]
    pub fn look_at_path(&mut self, now: Time, lease: &Lease, holds: &mut Holds) -> bool {
        let Some(folder) = lease.folder().filter(|_| now >= holds.records().takes_until()) else {
            return false;
        };
        let has_moved = folder.has_moved();
        if has_moved {
            // Others who come by that path can be granted the same locks.
            self.recall_all(holds);
        } else {
            holds.records().set_takes_until(now + PATH_CHECK_TIME);
        }
        has_moved
    }

    /// Every kept grant goes back as soon as it is not in use, and so does every later one.
    pub fn stop(&mut self, holds: &mut Holds) {
        self.capacity = 0;
        self.recall_all(holds);
    }

    #[cold]
    fn recall_all(&mut self, holds: &mut Holds) {
        self.trim(holds, 0);
        holds.call_in_words();
    }

    fn trim(&mut self, holds: &mut Holds, limit: usize) {
        for (name, token) in self.cached.drain(..self.cached.len().saturating_sub(limit)) {
            holds.recall(&name, token);
        }
    }
}

/// For an acquire in a line: whether it waits for a grant that this client has, and not for another acquire.
pub fn is_granted_here(op: &Op, holds: &Holds) -> bool {
    let (name, _) = &op.kind.as_acquire().expect("only acquires wait in a line").locks()[0];
    holds.records().change(name, |record| record.grants().iter().any(Grant::is_the_servers))
}
