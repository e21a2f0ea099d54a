//! What the manager writes to the state store, and what waits for those writes.

use std::collections::VecDeque;

use super::agenda::{Agenda, Job};
use super::room::check_limit;
use crate::limits::{MAX_CALLS_AWAITING_STORE, MAX_STORE_WRITE_TIME};
use crate::lock::protocol::messages::{RequestNumber, SessionId};
use crate::lock::protocol::name::Token;
use crate::lock::server::store::Change;
use crate::lock::server::table::WaiterId;
use crate::rpc::server::reply_cache::CallId;
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind, Result};

/// Counts the changes of a term.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChangeNumber(u64);

/// A call that waits for the store, and is refused if a write fails.
pub enum Pending {
    Open(SessionId, CallId),
    Close(SessionId, CallId),
    Evict(SessionId, CallId),
    Break(CallId),
    /// For the pins of its names.
    Acquire(WaiterId),
    /// For its time limits.
    Grant(SessionId, RequestNumber, Token),
}

pub struct Journal {
    durable: bool,
    unsent: VecDeque<Change>,
    issued: ChangeNumber,
    stored: ChangeNumber,
    failure: Option<Error>,
    /// When the write that is under way counts as hung, and how much was stored when it began.
    overdue_at: Time,
    timed_from: Option<ChangeNumber>,
    hung: bool,
    /// The sessions whose locks may pass on only once a change is stored, however long that takes.
    ends: VecDeque<(ChangeNumber, SessionId)>,
    calls: VecDeque<(ChangeNumber, Pending)>,
    has_news: bool,
}

impl Journal {
    /// If it is not durable, every change counts as stored at once.
    pub fn new(durable: bool) -> Self {
        let (unsent, issued, stored, failure, timed_from, ends, calls) = Default::default();
        let (overdue_at, hung, has_news) = (Time::NEVER, false, false);
        Self { durable, unsent, issued, stored, failure, overdue_at, timed_from, hung, ends, calls, has_news }
    }

    pub fn is_durable(&self) -> bool {
        self.durable
    }

    pub fn record(&mut self, change: Change) -> ChangeNumber {
        if self.durable {
            self.issued.0 += 1;
            self.unsent.push_back(change);
            self.has_news = true;
        }
        self.issued
    }

    /// It comes back from [`Journal::next_end`] once every change so far is in the store.
    pub fn await_end(&mut self, session: SessionId) {
        self.ends.push_back((self.issued, session));
        self.has_news = true;
    }

    /// It comes back from [`Journal::next_call`] once every change so far is stored, or one fails.
    pub fn hold_back(&mut self, call: Pending) {
        self.calls.push_back((self.issued, call));
        self.has_news = true;
    }

    #[inline]
    pub fn next_change(&mut self) -> Option<Change> {
        self.unsent.pop_front()
    }

    pub(super) fn confirm(&mut self, count: usize) {
        self.stored.0 += count as u64;
        assert!(self.stored <= self.issued, "the store confirmed a change that it was not given");
        if self.hung {
            log_later!(Warn, "the state store has finished its write, and can be written again");
        }
        (self.failure, self.hung, self.has_news) = (None, false, true);
    }

    pub fn fail(&mut self, error: Error) {
        (self.failure, self.hung, self.has_news) = (Some(error), false, true);
    }

    /// Whether [`Job::FollowStore`] is due.
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.has_news
    }

    pub(super) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Times the write that is under way, since a disk that hangs reports nothing.
    pub fn check_progress(&mut self, now: Time, agenda: &mut Agenda) {
        let writing_from = (self.stored < self.issued && self.failure.is_none()).then_some(self.stored);
        if writing_from != self.timed_from {
            self.timed_from = writing_from;
            let at = writing_from.map_or(Time::NEVER, |_| now + MAX_STORE_WRITE_TIME);
            agenda.move_timer(&mut self.overdue_at, at, Job::FollowStore);
        } else if self.overdue_at <= now {
            let cause = format!("a write to the state store has not finished in {MAX_STORE_WRITE_TIME:?}");
            log_later!(Error, "{cause}");
            self.fail(ErrorKind::Store.because(cause));
            self.hung = true;
        }
    }

    pub fn next_end(&mut self) -> Option<SessionId> {
        self.ends.front().filter(|(change, _)| self.is_stored(*change))?;
        self.ends.pop_front().map(|(_, session)| session)
    }

    pub fn next_call(&mut self) -> Option<(Pending, Result<()>)> {
        let &(change, _) = self.calls.front()?;
        let result = if self.is_stored(change) { Ok(()) } else { Err(self.failure.clone()?) };
        self.calls.pop_front().map(|(_, call)| (call, result))
    }

    pub fn is_stored(&self, change: ChangeNumber) -> bool {
        change <= self.stored
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// For a call that needs a write.
    pub fn check_writable(&self) -> Result<()> {
        match &self.failure {
            Some(error) => Err(error.clone()),
            None => self.check_room(),
        }
    }

    /// Calls would pile up behind a slow store.
    pub fn check_room(&self) -> Result<()> {
        check_limit(self.calls.len() + 1, MAX_CALLS_AWAITING_STORE, "calls waiting for the state store")
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty() && self.calls.is_empty()
    }
}
