//! The grants that a client has, and what the server's recalls, breaks and silence do to them.
//!
//! The program hears of each loss once, and before the server is told that it may grant the lock again.

use std::collections::VecDeque;
use std::sync::Arc;

use super::errors;
use super::grant::{Grant, GrantState, Released};
use super::lease::Unreclaimed;
use super::losses::{Loss, Losses};
use super::ops::Ops;
use super::record::LockRecord;
use super::records::LockRecords;
use super::uses::{Asker, HandsOver};
use crate::lock::protocol::messages::{Recall, Recalls};
use crate::lock::protocol::name::{Name, Token, check_names};
use crate::lock::protocol::session_file::Listed;
use crate::rpc::protocol::wire::printable;
use crate::sys::{ThreadId, Time};
use crate::{ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callback {
    Loss,
    Return,
}

/// A callback that is due.
#[derive(Clone, Debug)]
pub struct DueCallback {
    pub callback: Callback,
    pub name: Name,
    pub token: Token,
    /// When it has returned, call `ClientSession::give_back`.
    pub gives_back: bool,
}

pub struct Holds {
    records: Arc<LockRecords>,
    /// Of the grants that are not lost.
    count: usize,
    has_words: bool,
    has_loss_callback: bool,
    /// A return callback must run before a grant goes back.
    flushes: bool,
    /// Broken grants, and when they go back whatever the program is doing.
    breaking: VecDeque<(Time, Name, Token)>,
    losses: Losses,
    due: VecDeque<DueCallback>,
    /// Recalled grants that are in use. The server is to be told, so that a try need not wait.
    busy: Vec<(Name, Token)>,
    /// Locks that have a line, and have changed.
    stirred: Vec<Name>,
}

impl Holds {
    pub fn new(keeps_locks: bool) -> Self {
        Self {
            records: Arc::new(LockRecords::new(keeps_locks)),
            count: 0,
            has_words: false,
            has_loss_callback: false,
            flushes: false,
            breaking: VecDeque::new(),
            losses: Losses::default(),
            due: VecDeque::new(),
            busy: Vec::new(),
            stirred: Vec::new(),
        }
    }

    pub fn records(&self) -> &Arc<LockRecords> {
        &self.records
    }

    pub fn losses(&self) -> &Losses {
        &self.losses
    }

    pub fn expect(&mut self, callback: Callback) {
        match callback {
            Callback::Loss => self.has_loss_callback = true,
            Callback::Return => self.flushes = true,
        }
    }

    pub fn flushes(&self) -> bool {
        self.flushes
    }

    pub fn len(&self) -> usize {
        self.count
    }

    /// An idle word counts, until the words are called in.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn any(&self, matches: fn(&Grant) -> bool) -> bool {
        !self.is_empty() && self.records.any(&|record| record.grants().any(matches))
    }

    pub fn in_use(&self) -> Vec<(Name, Token)> {
        let mut in_use = Vec::new();
        self.records.change_all(&mut |name, record| {
            for grant in record.grants().filter(|grant| grant.is_in_use()) {
                in_use.push((name.clone(), grant.token()));
            }
        });
        in_use
    }

    pub fn claims(&self) -> Unreclaimed {
        let mut claims = Unreclaimed::default();
        self.records.change_all(&mut |name, record| {
            for grant in record.grants() {
                claims.push((name.clone(), grant.mode(), grant.token()), grant.attachment());
            }
        });
        claims
    }

    #[inline(always)]
    pub fn change<R>(&mut self, name: &Name, change: impl FnOnce(&mut LockRecord, &HandsOver) -> R) -> R {
        let record = &mut *self.records.record(name);
        let result = change(record, self.records.hands_over());
        if !record.line.is_empty() {
            self.stirred.push(name.clone());
        }
        result
    }

    /// `None` if the server has no such grant.
    pub fn change_grant<R>(
        &mut self,
        name: &Name,
        token: Token,
        change: impl FnOnce(&mut Grant) -> R,
    ) -> Option<R> {
        self.change(name, |record, _| record.grant(token).map(change))
    }

    #[inline]
    pub fn add(&mut self, name: &Name, grant: Grant) {
        self.has_words |= grant.word().is_some();
        self.count = self.count + 1 - self.change(name, |record, _| record.add(grant));
    }

    pub fn has_words(&self) -> bool {
        self.has_words
    }

    /// From here on no lock is taken or released by its word, so what the client holds stays as it is.
    pub fn call_in_words(&mut self) {
        if std::mem::take(&mut self.has_words) {
            self.records.change_all(&mut |_, record| self.count -= record.call_in_words());
        }
    }

    pub fn drop_ended_words(&mut self) {
        self.records
            .change_all(&mut |_, record| self.count -= record.drop_idle_words(|word| !word.is_untouched()));
    }

    /// `None` if the asker has no use of the lock.
    #[inline(always)]
    pub fn release(&mut self, name: &Name, asker: Asker, flushes: bool) -> Option<Released> {
        let released = self.change(name, |record, hands_over| record.release(asker, flushes, hands_over))?;
        match released {
            Released::Free(_) => self.count -= 1,
            Released::Lost(token) if !self.has_loss_callback => self.end_margin_if_unused(name, token),
            _ => {}
        }
        Some(released)
    }

    #[cold]
    fn end_margin_if_unused(&mut self, name: &Name, token: Token) {
        if self
            .change_grant(name, token, |grant| grant.state() == GrantState::Broken && grant.uses().is_empty())
            == Some(true)
        {
            self.breaking.push_front((Time::ZERO, name.clone(), token));
        }
    }

    /// Before a release of several locks, which changes nothing if it fails.
    pub fn check_all_held(&self, names: &[Name], asker: Asker) -> Result<()> {
        check_names(names.iter())?;
        let is_held = |name: &Name| self.records.record(name).has_use(asker);
        // A token that fits one of them names a grant, whose other locks must not be stranded.
        if asker.token.is_some() && names.iter().any(is_held) {
            return Ok(());
        }
        names.iter().find(|name| !is_held(name)).map_or(Ok(()), |name| Err(errors::not_held(name)))
    }

    /// The token check.
    pub fn check(&self, name: &Name, asker: Asker) -> Result<Token> {
        let found = self.records.record(name).check(asker, self.records.hands_over());
        found.map_err(|kind| match kind {
            ErrorKind::Lost => self.losses.error(name, asker.token),
            _ => errors::not_held(name),
        })
    }

    /// See [`LockRecord::give_back`].
    pub fn give_back(&mut self, name: &Name, token: Token) -> Option<Option<Token>> {
        let successor = self.change(name, |record, _| record.give_back(token))?;
        self.count -= 1;
        Some(successor)
    }

    /// The grant goes back as soon as it is not in use. False if there is no such grant.
    pub fn recall(&mut self, name: &Name, token: Token) -> bool {
        match self.change_grant(name, token, |grant| (grant.recall(), grant.is_in_use())) {
            Some((true, true)) => self.busy.push((name.clone(), token)),
            Some((true, false)) => self.notify(Callback::Return, name.clone(), token, true),
            Some((false, _)) => {}
            None => return false,
        }
        true
    }

    /// The server renews nothing until a broken grant is back, so it goes back by `margin_ends` even if the
    /// program hangs. False if there is no such grant.
    pub fn break_grant(&mut self, name: &Name, token: Token, margin_ends: Time) -> bool {
        let has_callback = self.has_loss_callback;
        let Some((before, has_uses)) = self.change_grant(name, token, |grant| {
            let before = grant.state();
            grant.lose(GrantState::Broken, &|_| has_callback);
            (before, !grant.uses().is_empty())
        }) else {
            return false;
        };
        if before != GrantState::Broken {
            self.breaking.push_back((margin_ends, name.clone(), token));
            // A flush that is under way keeps the margin. With no callback, so do the users, until they release.
            let gives_back = before != GrantState::Leaving && (has_callback || !has_uses);
            self.notify(Callback::Loss, name.clone(), token, gives_back);
        }
        true
    }

    /// For a break that overtook the grant of an upgrade. The program knows only the old token, so it loses that.
    pub fn break_before_upgrade(&mut self, name: &Name, old: Token, new: Token, margin_ends: Time) {
        if let Some(loss) = self.losses.find(name, Some(new)).cloned() {
            self.losses.add(Some(name.clone()), old..=old, loss);
        }
        self.break_grant(name, old, margin_ends);
    }

    pub fn follow_recalls(
        &mut self,
        Recalls { grants, breakers }: Recalls,
        margin_ends: Time,
        ops: &mut Ops,
    ) {
        let mut breakers = breakers.into_iter();
        for Recall { name, token, broken } in grants {
            let is_known = if broken {
                let loss = Loss::broken(&printable(breakers.next().unwrap_or_default().as_bytes()));
                self.losses.add(Some(name.clone()), token..=token, loss);
                self.break_grant(&name, token, margin_ends)
            } else {
                self.recall(&name, token)
            };
            if !is_known {
                ops.note_early_recall(&Recall { name, token, broken });
            }
        }
    }

    /// For the grants that a session's file marks as taken.
    pub fn follow_marks(&mut self, taken: Vec<Listed>, margin_ends: Time, ops: &mut Ops) {
        let mut grants = Vec::new();
        for listed in taken {
            // The reply to its upgrade may still be on its way.
            let mut tokens: Vec<_> = self.records.record(&listed.name).grants().map(Grant::token).collect();
            tokens.retain(|&token| token < listed.token && listed.began_as(token));
            tokens.push(listed.token);
            grants.extend(tokens.into_iter().map(|token| Recall {
                name: listed.name.clone(),
                token,
                broken: true,
            }));
        }
        self.follow_recalls(Recalls { grants, breakers: Vec::new() }, margin_ends, ops);
    }

    /// The session is gone. `told` are the threads that will hear of it as their waits fail.
    pub fn lose_all(&mut self, loss: Loss, told: &[ThreadId]) {
        let lost = self.drop_all(told);
        let tokens = lost.iter().map(|&(_, token)| token);
        if let (Some(lowest), Some(highest)) = (tokens.clone().min(), tokens.max()) {
            self.losses.add(None, lowest..=highest, loss);
        }
        for (name, token) in lost {
            self.notify(Callback::Loss, name, token, false);
        }
    }

    /// Like `lose_all`, with no callbacks. Returns the grants that would have had one.
    pub fn drop_all(&mut self, told: &[ThreadId]) -> Vec<(Name, Token)> {
        let is_told =
            |thread: Option<_>| self.has_loss_callback || thread.is_some_and(|it| told.contains(&it));
        let mut lost = Vec::new();
        self.records.change_all(&mut |name, record| {
            record.lose_all(&is_told, |token| lost.push((name.clone(), token)));
            if !record.line.is_empty() {
                self.stirred.push(name.clone());
            }
        });
        (self.count, self.has_words) = (0, false);
        self.breaking.clear();
        lost
    }

    pub fn notify(&mut self, callback: Callback, name: Name, token: Token, gives_back: bool) {
        self.due.push_back(DueCallback { callback, name, token, gives_back });
    }

    #[inline]
    pub fn next_callback(&mut self) -> Option<DueCallback> {
        self.due.pop_front()
    }

    pub fn has_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    pub fn next_busy(&mut self) -> Option<(Name, Token)> {
        self.busy.pop()
    }

    pub fn next_stirred(&mut self) -> Option<Name> {
        self.stirred.pop()
    }

    /// When the margin of a broken grant ends.
    pub fn next_deadline(&self) -> Time {
        self.breaking.front().map_or(Time::NEVER, |(at, ..)| *at)
    }

    pub fn next_overdue_break(&mut self, now: Time) -> Option<(Name, Token)> {
        if self.next_deadline() > now {
            return None;
        }
        self.breaking.pop_front().map(|(_, name, token)| (name, token))
    }

    /// `None` if the server has no such grant.
    #[cfg(test)]
    pub fn attachment(&self, name: &Name, token: Token) -> Option<crate::lock::protocol::terms::Attachment> {
        Some(self.records.record(name).grant(token)?.attachment().cloned().unwrap_or_default())
    }

    #[cfg(test)]
    pub fn has_idle_word(&self, name: &Name) -> bool {
        self.records.record(name).every_grant().iter().any(Grant::is_idle_word)
    }

    #[cfg(test)]
    pub fn has_loss_to_report(&self) -> bool {
        self.due.iter().any(|notice| notice.callback == Callback::Loss)
    }

    /// It remembers nothing but idle cached locks.
    #[cfg(test)]
    pub fn is_at_rest(&self) -> bool {
        let (mut count, mut is_idle) = (0, true);
        self.records.change_all(&mut |_, record| {
            count += record.every_grant().len();
            is_idle &= record.line.is_empty();
            is_idle &= record.every_grant().iter().all(|grant| grant.state() == GrantState::Idle);
        });
        count == self.count && is_idle
    }
}
