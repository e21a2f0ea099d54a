//! The grants that a client has, and what the server's recalls, breaks and silence do to them.
//!
//! The program hears of each loss once, and before the server is told that it may grant the lock again.

use std::collections::VecDeque;
use std::sync::Arc;

use super::errors;
use super::grant::{Grant, GrantState, Released};
use super::lease::Unreclaimed;
use super::losses::{Loss, Losses};
use super::op::RequestId;
use super::ops::Ops;
use super::record::LockRecord;
use super::records::LockRecords;
use super::uses::{Asker, HandsOver};
use crate::lock::protocol::messages::{Recall, Recalls};
use crate::lock::protocol::name::{Grants, Name, Token, check_names};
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
    /// Acquires that are first in the line for a lock that has changed.
    stirred: Vec<RequestId>,
}

impl Holds {
    pub fn new(keeps_locks: bool) -> Self {
        Self {
            records: Arc::new(LockRecords::new(keeps_locks)),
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

    /// An idle word counts, until the words are called in. It looks at every shard, so it is for rare decisions.
    pub fn is_empty(&self) -> bool {
        !self.records.any(|grant| grant.state() != GrantState::Lost)
    }

    /// Every change that could move a line goes through this or `change_all`.
    #[inline(always)]
    pub fn change<R>(&mut self, name: &Name, change: impl FnOnce(&mut LockRecord, &HandsOver) -> R) -> R {
        self.records.change(name, |record| {
            let result = change(record, self.records.hands_over());
            if let Some(first) = record.first_in_line() {
                self.stirred.push(first);
            }
            result
        })
    }

    fn change_all(&mut self, change: &mut dyn FnMut(&Name, &mut Grant)) {
        self.records.change_all(&mut |name, record| {
            record.change_grants(&mut |grant| change(name, grant));
            self.stirred.extend(record.first_in_line());
        });
    }

    /// `None` if the server has no such grant.
    pub fn change_grant<R>(
        &mut self,
        name: &Name,
        token: Token,
        change: impl Fn(&mut Grant) -> R,
    ) -> Option<R> {
        let mut result = None;
        self.change(name, |record, _| {
            record.change_grants(&mut |grant| {
                if grant.token() == token && grant.is_the_servers() {
                    result = Some(change(grant));
                }
            });
        });
        result
    }

    /// Likewise, for a grant that the program must be using.
    pub fn in_use<R>(
        &mut self,
        name: &Name,
        token: Token,
        step: impl Fn(&mut Grant) -> Result<R>,
    ) -> Result<R> {
        self.check(name, Asker::here(Some(token)))?;
        let step =
            |grant: &mut Grant| if grant.is_in_use() { step(grant) } else { Err(errors::not_held(name)) };
        self.change_grant(name, token, step).unwrap_or_else(|| Err(errors::not_held(name)))
    }

    #[inline]
    pub fn add(&mut self, name: &Name, grant: Grant) {
        self.has_words |= grant.word().is_some();
        self.change(name, |record, _| record.add(grant));
    }

    /// `None` if the asker has no use of the lock.
    #[inline(always)]
    pub fn release(&mut self, name: &Name, asker: Asker, flushes: bool) -> Option<Released> {
        let released = self.change(name, |record, hands_over| record.release(asker, flushes, hands_over))?;
        if let Released::Lost(token) = released
            && !self.has_loss_callback
        {
            self.end_margin_if_unused(name, token);
        }
        Some(released)
    }

    #[cold]
    fn end_margin_if_unused(&mut self, name: &Name, token: Token) {
        let is_unused = |grant: &mut Grant| grant.state() == GrantState::Broken && grant.uses().is_empty();
        if self.change_grant(name, token, is_unused) == Some(true) {
            self.breaking.push_front((Time::ZERO, name.clone(), token));
        }
    }

    /// Before a release of several locks, which changes nothing if it fails.
    pub fn check_all_held(&self, names: &[Name], asker: Asker) -> Result<()> {
        check_names(names.iter())?;
        let is_held = |name: &Name| self.records.change(name, |record| record.has_use(asker));
        // A token that fits one of them names a grant, whose other locks must not be stranded.
        if asker.token.is_some() && names.iter().any(is_held) {
            return Ok(());
        }
        names.iter().find(|name| !is_held(name)).map_or(Ok(()), |name| Err(errors::not_held(name)))
    }

    /// The token check.
    pub fn check(&self, name: &Name, asker: Asker) -> Result<Token> {
        let found = self.records.change(name, |record| record.check(asker, self.records.hands_over()));
        found.map_err(|kind| match kind {
            ErrorKind::Lost => self.losses.error(name, asker.token),
            _ => errors::not_held(name),
        })
    }

    /// For grants whose callback has run. Returns those that are now free; an error if all were lost meanwhile.
    pub fn give_back(&mut self, now: Time, grants: &[(Name, Token)], ops: &mut Ops) -> Result<Grants> {
        let (mut free, mut are_all_lost) = (Grants::new(), true);
        for (name, token) in grants {
            let Some(Some(tokens)) = self.change_grant(name, *token, Grant::give_back) else { continue };
            let [own, successor] = tokens.map(|token| Some((name.clone(), token?)));
            free.extend(own);
            ops.release(now, successor.into_iter().collect());
            are_all_lost = false;
        }
        if are_all_lost { Err(self.losses.error(&grants[0].0, Some(grants[0].1))) } else { Ok(free) }
    }

    /// For a close, which flushes the grants that are in use. Returns them; only the session's end frees them now.
    pub fn take_over(&mut self) -> Vec<(Name, Token)> {
        let mut in_use = Vec::new();
        self.change_all(&mut |name, grant| {
            if grant.is_in_use() {
                grant.take_over();
                in_use.push((name.clone(), grant.token()));
            }
        });
        in_use
    }

    pub fn claims(&mut self) -> Unreclaimed {
        let mut claims = Unreclaimed::default();
        self.change_all(&mut |name, grant| {
            let claim = (name.clone(), grant.mode(), grant.token());
            match grant.attachment() {
                _ if !grant.is_the_servers() => {}
                Some(attachment) => claims.attached.push((claim, attachment.clone())),
                None => claims.plain.push(claim),
            }
        });
        claims
    }

    /// Drops the idle ones, and those that are held become ordinary grants. So what the client holds stays as it is.
    pub fn call_in_words(&mut self) {
        if std::mem::take(&mut self.has_words) {
            self.change_all(&mut |_, grant| {
                grant.drop_idle_word();
                if grant.word().is_some() {
                    grant.recall();
                }
            });
        }
    }

    /// Returns how many grants it had to look at.
    pub fn drop_ended_words(&mut self) -> usize {
        let mut count = 0;
        self.change_all(&mut |_, grant| {
            count += 1;
            if grant.word().is_some_and(|word| !word.is_untouched()) {
                grant.drop_idle_word();
            }
        });
        count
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
    fn break_grant(&mut self, name: &Name, token: Token, margin_ends: Time) -> bool {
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
        for recall @ Recall { name, token, broken } in &grants {
            let is_known = if *broken {
                let loss = Loss::broken(&printable(breakers.next().unwrap_or_default().as_bytes()));
                self.losses.add(Some(name.clone()), *token..=*token, loss);
                self.break_grant(name, *token, margin_ends)
            } else {
                self.recall(name, *token)
            };
            if !is_known {
                ops.note_early_recall(recall);
            }
        }
    }

    /// The breaks that a session's file shows by marking these grants as taken.
    pub fn breaks_in(&self, taken: Vec<Listed>) -> Recalls {
        let mut breaks = Recalls::default();
        for listed in taken {
            // The reply to its upgrade may still be on its way.
            let mut tokens = vec![listed.token];
            self.records.change(&listed.name, |record| {
                let sound = record.grants().iter().filter(|grant| grant.is_the_servers()).map(Grant::token);
                tokens.extend(sound.filter(|&token| token < listed.token && listed.began_as(token)));
            });
            for token in tokens {
                breaks.grants.push(Recall { name: listed.name.clone(), token, broken: true });
            }
        }
        breaks
    }

    /// The session is gone. Returns the grants that the program has yet to hear of, and tells it if that is a loss.
    /// `told` are the threads that will hear of it as their waits fail.
    pub fn end_all(&mut self, loss: Option<Loss>, told: &[ThreadId]) -> Vec<(Name, Token)> {
        let (has_callback, mut ended) = (self.has_loss_callback, Vec::new());
        let is_told = |thread: Option<_>| has_callback || thread.is_some_and(|it| told.contains(&it));
        self.change_all(&mut |name, grant| {
            // One that is being flushed is among them, since the flush counts on it.
            if !grant.is_lost() && !grant.is_idle_word() {
                ended.push((name.clone(), grant.token()));
            }
            grant.lose(GrantState::Lost, &is_told);
        });
        self.breaking.clear();
        let tokens = ended.iter().map(|&(_, token)| token);
        if let (Some(loss), Some(lowest), Some(highest)) = (loss, tokens.clone().min(), tokens.max()) {
            self.losses.add(None, lowest..=highest, loss);
            for (name, token) in &ended {
                self.notify(Callback::Loss, name.clone(), *token, false);
            }
        }
        ended
    }

    pub fn notify(&mut self, callback: Callback, name: Name, token: Token, gives_back: bool) {
        self.due.push_back(DueCallback { callback, name, token, gives_back });
    }

    pub fn has_callbacks(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn next_callback(&mut self) -> Option<DueCallback> {
        self.due.pop_front()
    }

    #[inline]
    pub fn next_busy(&mut self) -> Option<(Name, Token)> {
        self.busy.pop()
    }

    pub fn next_stirred(&mut self) -> Option<RequestId> {
        self.stirred.pop()
    }

    /// When the margin of a broken grant ends.
    pub fn next_deadline(&self) -> Time {
        self.breaking.front().map_or(Time::NEVER, |(at, ..)| *at)
    }

    /// Gives back the broken grants whose margin is over.
    pub fn tick(&mut self, now: Time, ops: &mut Ops) {
        while self.next_deadline() <= now
            && let Some((_, name, token)) = self.breaking.pop_front()
        {
            let free = self.give_back(now, &[(name, token)], ops);
            ops.release(now, free.unwrap_or_default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lock::protocol::terms::Attachment;

    // What the simulation looks at.
    impl Holds {
        /// `None` if the server has no such grant.
        pub fn attachment(&self, name: &Name, token: Token) -> Option<Attachment> {
            self.records.change(name, |record| {
                let grant =
                    record.grants().iter().find(|grant| grant.token() == token && grant.is_the_servers())?;
                Some(grant.attachment().cloned().unwrap_or_default())
            })
        }

        pub fn has_idle_word(&self, name: &Name) -> bool {
            self.records.change(name, |record| record.grants().iter().any(Grant::is_idle_word))
        }

        pub fn has_loss_to_report(&self) -> bool {
            self.due.iter().any(|notice| notice.callback == Callback::Loss)
        }

        /// It remembers nothing but idle cached locks.
        pub fn is_at_rest(&self) -> bool {
            let mut is_idle = true;
            self.records.change_all(&mut |_, record| {
                is_idle &= record.first_in_line().is_none();
                is_idle &= record.grants().iter().all(|grant| grant.state() == GrantState::Idle);
            });
            is_idle
        }
    }
}
