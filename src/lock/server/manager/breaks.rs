//! An operator's break. A holder with a lease is told, and is not renewed until it lets go.

use super::journal::Then;
use super::{LockManager, Outcome};
use crate::limits::MAX_PENDING_BREAKS;
use crate::lock::protocol::messages::{NOENT, OK, Recall};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::table::{Hold, OwnerId};
use crate::rpc::server::reply_cache::CallId;
use crate::sys::Time;
use crate::{ErrorKind, Result};

pub struct PendingBreak {
    pub call: CallId,
    name: Name,
    below: Option<Token>,
    holders_told: bool,
}

impl LockManager {
    pub(super) fn begin_break(&mut self, call: CallId, name: Name, below: Option<Token>) -> Result<()> {
        name.check()?;
        if self.breaks.len() >= MAX_PENDING_BREAKS {
            return Err(ErrorKind::Limit.because(format!("{MAX_PENDING_BREAKS} breaks are waiting already")));
        }
        let below = below.map(|below| below.min(self.table.token_bound()));
        self.breaks.push(PendingBreak { call, name, below, holders_told: false });
        Ok(())
    }

    /// Takes one step, if there is one to take. During grace nobody knows who the holders are.
    pub(super) fn advance_breaks(&mut self, now: Time) -> bool {
        let is_due =
            |pending: &PendingBreak| !pending.holders_told || self.doomed_holds(pending).next().is_none();
        let Some(index) = self.breaks.iter().position(is_due).filter(|_| !self.table.is_frozen()) else {
            return false;
        };
        let pending = self.breaks.swap_remove(index);
        let doomed: Vec<_> = self.doomed_holds(&pending).collect();
        match pending.below {
            None if doomed.is_empty() => self.reply(pending.call, NOENT, Outcome::Nothing),
            None => self.reply(pending.call, OK, Outcome::Number(self.table.token_bound())),
            Some(_) if doomed.is_empty() => {
                self.unpin_if_unused(&pending.name);
                self.journal.once_stored(Then::Reply(pending.call));
            }
            Some(_) => {
                doomed.into_iter().for_each(|hold| self.break_hold(now, &pending.name, hold));
                self.breaks.push(PendingBreak { holders_told: true, ..pending });
            }
        }
        true
    }

    /// After a reclaim: breaks that were under way go on.
    pub(super) fn resume_breaks(&mut self, owner: OwnerId) {
        for (name, token) in self.session_mut(owner).record.broken.clone() {
            if self.table.holders(&name).iter().any(|hold| (hold.owner, hold.token) == (owner, token)) {
                self.tell(owner, Recall { name, token, broken: true });
            } else {
                self.forget_break(owner, &name, token);
            }
        }
    }

    pub(super) fn forget_break(&mut self, owner: OwnerId, name: &Name, token: Token) {
        if let Some(index) = self.position_of_break(owner, name, token) {
            self.session_mut(owner).record.broken.swap_remove(index);
            self.record_session(owner);
        }
    }

    pub(super) fn position_of_break(&self, owner: OwnerId, name: &Name, token: Token) -> Option<usize> {
        let broken = &self.owners[owner as usize].session()?.record.broken;
        broken.iter().position(|(broken, broken_token)| (broken, *broken_token) == (name, token))
    }

    fn doomed_holds(&self, pending: &PendingBreak) -> impl Iterator<Item = Hold> {
        let below = pending.below.unwrap_or(Token::MAX);
        self.table.holders(&pending.name).iter().copied().filter(move |hold| hold.token < below)
    }

    fn break_hold(&mut self, now: Time, name: &Name, Hold { owner, token, .. }: Hold) {
        if self.position_of_break(owner, name, token).is_some() {
            return;
        }
        log::warn!("breaking lock {name}, token {token}");
        self.metrics.breaks += 1;
        let client = &self.owners[owner as usize];
        let has_lease = client.has_lease();
        if client.session().is_some_and(|session| session.is_active()) {
            self.tell(owner, Recall { name: name.clone(), token, broken: true });
        }
        if has_lease {
            self.session_mut(owner).record.broken.push((name.clone(), token));
            self.record_session(owner);
        } else {
            self.release(now, name, |hold| (hold.owner, hold.token) == (owner, token));
        }
    }
}
