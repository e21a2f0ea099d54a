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
use crate::lock::protocol::word::SharedWord;
use crate::sys::{ThreadId, Time};
use crate::{ErrorKind, Result};

#[derive(Default)]
pub struct LockRecord {
    /// Oldest first.
    grants: SmallVec<[Grant; 1]>,
    /// With caching, the acquires that wait for this lock alone. Only the first asks the server.
    line: VecDeque<RequestId>,
}

impl LockRecord {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty() && self.line.is_empty()
    }

    /// How many of its grants are not lost.
    #[inline]
    pub fn count(&self) -> usize {
        match &self.grants[..] {
            [] => 0,
            [grant] => usize::from(grant.state() != GrantState::Lost),
            grants => grants.iter().filter(|grant| grant.state() != GrantState::Lost).count(),
        }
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

    /// Those that the server has too.
    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| grant.is_the_servers())
    }

    pub fn grant(&mut self, token: Token) -> Option<&mut Grant> {
        self.grants.iter_mut().find(|grant| grant.token() == token && grant.is_the_servers())
    }

    /// For the short way, which leaves a lock with several grants to `take` and `release`.
    #[inline]
    pub fn only_grant(&mut self) -> Option<&mut Grant> {
        if let [grant] = &mut self.grants[..] { Some(grant) } else { None }
    }

    pub fn is_cached_for(&self, mode: Mode) -> bool {
        self.grants.iter().any(|grant| grant.is_cached_for(mode))
    }

    /// It replaces any idle words.
    #[inline]
    pub fn add(&mut self, grant: Grant) {
        if self.grants.is_empty() {
            self.grants = SmallVec::from_buf([grant]);
            return;
        }
        self.move_on(grant.uses()[0].thread());
        self.drop_idle_words(|_| true);
        self.grants.push(grant);
    }

    pub fn drop_idle_words(&mut self, matches: fn(&SharedWord) -> bool) {
        self.drop_grants(&|grant| grant.is_idle_word() && grant.word().is_some_and(matches));
    }

    /// Drops the idle ones. Those that are held become ordinary grants.
    pub fn call_in_words(&mut self) {
        self.drop_idle_words(|_| true);
        for grant in self.grants.iter_mut().filter(|grant| grant.word().is_some()) {
            grant.recall();
        }
    }

    /// See [`Grant::take`].
    #[inline(never)]
    pub fn take(
        &mut self,
        mode: Mode,
        taker: Option<Waiting>,
        word_time: &dyn Fn() -> Option<Time>,
    ) -> Option<Token> {
        let token = self.grants.iter_mut().find_map(|grant| grant.take(mode, taker, word_time))?;
        self.move_on(taker.map(|taker| taker.thread));
        Some(token)
    }

    #[cold]
    fn move_on(&mut self, thread: Option<ThreadId>) {
        let Some(thread) = thread else { return };
        for grant in &mut self.grants {
            grant.move_on(thread);
        }
        let is_left_behind = |grant: &Grant| {
            grant.state() == GrantState::Lost && grant.uses().iter().all(|it| it.has_moved_on())
        };
        if self.grants.iter().filter(|grant| is_left_behind(grant)).count() > MAX_UNRELEASED_LOSSES
            && let Some(oldest) = self.grants.iter().position(is_left_behind)
        {
            self.grants.remove(oldest);
        }
    }

    /// See [`Grant::put_back`].
    #[cold]
    pub fn put_back(&mut self, asker: Asker, hands_over: &HandsOver) -> bool {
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
            Released::Lost(_) => self.drop_settled_losses(),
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

    /// See [`Grant::give_back`]. `None` if no such grant is on its way back.
    pub fn give_back(&mut self, token: Token) -> Option<[Option<Token>; 2]> {
        let tokens = self.grant(token).filter(|grant| grant.is_on_its_way_back())?.give_back();
        self.drop_settled_losses();
        Some(tokens)
    }

    /// Calls `report` with each grant that is in use.
    pub fn take_over(&mut self, report: &mut dyn FnMut(Token)) {
        for grant in self.grants.iter_mut().filter(|grant| grant.is_in_use()) {
            grant.take_over();
            report(grant.token());
        }
    }

    /// Calls `report` with each grant that the program has yet to hear of. One that is being flushed is among
    /// them, since the flush counts on it.
    pub fn lose_all(&mut self, is_told: &dyn Fn(Option<ThreadId>) -> bool, mut report: impl FnMut(Token)) {
        for grant in &mut self.grants {
            if !grant.is_lost() && !grant.is_idle_word() {
                report(grant.token());
            }
            grant.lose(GrantState::Lost, is_told);
        }
        self.drop_settled_losses();
    }

    fn drop_settled_losses(&mut self) {
        self.drop_grants(&|grant| grant.state() == GrantState::Lost && grant.uses().is_empty());
    }

    #[cold]
    fn drop_grants(&mut self, matches: &dyn Fn(&Grant) -> bool) {
        self.grants.retain(|grant| !matches(grant));
    }

    #[cfg(test)]
    pub fn every_grant(&self) -> &[Grant] {
        &self.grants
    }
}
