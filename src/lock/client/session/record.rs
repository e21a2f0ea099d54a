//! What a client knows of one lock: its grants, and who waits here for it.
//!
//! A lock has several grants if they are shared ones or slots, or if lost ones have yet to be released.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::grant::{Grant, GrantState, Released};
use super::op::RequestId;
use super::uses::{Asker, HandsOver, Waiting};
use crate::limits::MAX_UNRELEASED_LOSSES;
use crate::lock::protocol::name::{Mode, Token};
use crate::sys::{ThreadId, Time};
use crate::{ErrorKind, Result};

#[derive(Default)]
pub struct LockRecord {
    /// Oldest first. A lost one stays only while it has a use.
    grants: SmallVec<[Grant; 1]>,
    /// With caching, the acquires that wait for this lock alone. Only the first asks the server.
    line: VecDeque<RequestId>,
}

impl LockRecord {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty() && self.line.is_empty()
    }

    pub fn grants(&self) -> &[Grant] {
        &self.grants
    }

    #[inline(never)]
    pub fn change_grants(&mut self, change: &mut dyn FnMut(&mut Grant)) {
        self.grants.retain(|grant| {
            change(grant);
            grant.state() != GrantState::Lost || !grant.uses().is_empty()
        });
    }

    #[inline]
    pub fn first_in_line(&self) -> Option<RequestId> {
        self.line.front().copied()
    }

    pub fn join_line(&mut self, id: RequestId) {
        self.line.push_back(id);
    }

    pub fn leave_line(&mut self, id: RequestId) {
        let place = self.line.iter().position(|&other| other == id);
        self.line.remove(place.expect("an acquire leaves its line once"));
    }

    /// It replaces any idle words.
    #[inline]
    pub fn add(&mut self, grant: Grant) {
        if self.grants.is_empty() {
            self.grants = SmallVec::from_buf([grant]);
            return;
        }
        self.move_on(grant.uses()[0].thread());
        self.change_grants(&mut Grant::drop_idle_word);
        self.grants.push(grant);
    }

    /// See [`Grant::take`].
    #[inline(always)]
    pub fn take(&mut self, now: Time, mode: Mode, taker: Option<Waiting>) -> Option<Token> {
        match &mut self.grants[..] {
            [grant] => grant.take(now, mode, taker),
            _ => self.take_among_several(now, mode, taker),
        }
    }

    #[cold]
    fn take_among_several(&mut self, now: Time, mode: Mode, taker: Option<Waiting>) -> Option<Token> {
        let token = self.grants.iter_mut().find_map(|grant| grant.take(now, mode, taker))?;
        self.move_on(taker.map(|taker| taker.thread));
        Some(token)
    }

    /// That thread has acquired the lock again.
    #[cold]
    fn move_on(&mut self, thread: Option<ThreadId>) {
        let Some(thread) = thread else { return };
        self.change_grants(&mut |grant| grant.move_on(thread));
        if self.grants.iter().filter(|grant| grant.is_left_behind()).count() > MAX_UNRELEASED_LOSSES
            && let Some(oldest) = self.grants.iter().position(Grant::is_left_behind)
        {
            self.grants.remove(oldest);
        }
    }

    /// See [`Grant::put_back`].
    #[inline(always)]
    pub fn put_back(&mut self, asker: Asker, hands_over: &HandsOver) -> bool {
        match &mut self.grants[..] {
            [grant] => grant.put_back(asker, hands_over),
            _ => self.put_back_among_several(asker, hands_over),
        }
    }

    #[cold]
    fn put_back_among_several(&mut self, asker: Asker, hands_over: &HandsOver) -> bool {
        self.choose_use(asker, hands_over)
            .is_some_and(|(index, _)| self.grants[index].put_back(asker, hands_over))
    }

    /// Ends the use that the asker means. A grant that is free leaves the record.
    #[inline]
    pub fn release(&mut self, asker: Asker, flushes: bool, hands_over: &HandsOver) -> Option<Released> {
        let (index, place) = self.find_use(asker, hands_over)?;
        let released = self.grants[index].release(place, asker, flushes, hands_over);
        match released {
            // The last is dropped where it lies, which is far quicker than taking it out.
            Released::Free(_) if index + 1 == self.grants.len() => self.grants.truncate(index),
            Released::Free(_) => drop(self.grants.remove(index)),
            Released::Lost(_) => self.change_grants(&mut |_| {}),
            Released::Stays | Released::NeedsFlush(_) => {}
        }
        Some(released)
    }

    /// Whether a release would find something to end.
    pub fn has_use(&self, asker: Asker) -> bool {
        self.grants.iter().any(|grant| asker.may_mean(grant.token()) && !grant.uses().is_empty())
    }

    /// The token check. A failure is `Lost` or `NotHeld`.
    pub fn check(&mut self, asker: Asker, hands_over: &HandsOver) -> Result<Token, ErrorKind> {
        if let Some((index, place)) = self.find_use(asker, hands_over) {
            let grant = &mut self.grants[index];
            return if grant.check(place, asker) { Ok(grant.token()) } else { Err(ErrorKind::Lost) };
        }
        // A grant that is being flushed has no use, so only its token finds it.
        match self
            .grants
            .iter()
            .find(|grant| Some(grant.token()) == asker.token && grant.is_on_its_way_back())
        {
            Some(grant) if grant.is_lost() => Err(ErrorKind::Lost),
            Some(grant) => Ok(grant.token()),
            None => Err(ErrorKind::NotHeld),
        }
    }

    /// The places of a grant and of its use.
    #[inline]
    fn find_use(&self, asker: Asker, hands_over: &HandsOver) -> Option<(usize, usize)> {
        match &self.grants[..] {
            [grant] if grant.uses().len() == 1 => asker.may_mean(grant.token()).then_some((0, 0)),
            _ => self.choose_use(asker, hands_over),
        }
    }

    #[inline(never)]
    fn choose_use(&self, asker: Asker, hands_over: &HandsOver) -> Option<(usize, usize)> {
        let mut best = None;
        for (index, grant) in self.grants.iter().enumerate().filter(|(_, it)| asker.may_mean(it.token())) {
            // Among equals: the oldest loss, and the newest grant.
            let age = if grant.is_lost() { index } else { usize::MAX - index };
            for (place, it) in grant.uses().iter().enumerate() {
                let rank = (it.rank(grant.is_lost(), asker, hands_over), age);
                if best.is_none_or(|(best_rank, _)| rank < best_rank) {
                    best = Some((rank, (index, place)));
                }
            }
        }
        best.map(|(_, found)| found)
    }
}
