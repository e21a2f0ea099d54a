//! Cached locks: passing them among local threads, and giving them back when asked.

use super::holds::{Entry, Fate, Grant, User};
use super::{Done, Output, Purpose, Session};
use crate::limits::MAX_CACHED_LOCKS;
use crate::lock::protocol::messages::{Granted, Message, Recall};
use crate::lock::protocol::name::{Grants, Locks, Mode, Name, Token};
use crate::sys::Time;

impl Session {
    /// The whole of an acquire that the cache can serve. `None` changes nothing.
    #[inline]
    pub fn reuse(&mut self, now: Time, name: &Name, mode: Mode, user: User) -> Option<Token> {
        let entry = self.unqueued_entry(now, name)?;
        let token = entry.take_cached(mode, user)?;
        entry.forget_loss_of(user);
        Some(token)
    }

    /// The whole of a release that leaves the lock idle in the cache. `None` changes nothing.
    #[inline]
    pub fn put_back(&mut self, now: Time, name: &Name, token: Option<Token>) -> Option<()> {
        self.unqueued_entry(now, name)?.put_back(token)
    }

    #[inline]
    fn unqueued_entry(&mut self, now: Time, name: &Name) -> Option<&mut Entry> {
        if !self.caching || self.lease_has_run_out(now) {
            return None;
        }
        self.holds.entries.get_mut(name).filter(|entry| entry.queue.is_empty())
    }

    /// Sends back every cached lock that is idle, and caches no more.
    pub fn stop_caching(&mut self, now: Time) {
        self.caching = false;
        for (name, token) in std::mem::take(&mut self.cache_order) {
            self.recall(now, &name, token);
        }
    }

    /// Grants that are in use and that the program may want to flush before a close.
    pub fn grants_in_use(&self) -> Vec<(Name, Token)> {
        self.holds
            .grants()
            .filter(|(_, grant)| !grant.users.is_empty())
            .map(|(name, grant)| (name.clone(), grant.token))
            .collect()
    }

    /// Whether any grant waits for its callback.
    pub fn is_returning(&self) -> bool {
        self.holds.grants().any(|(_, grant)| grant.is_on_its_way_back())
    }

    pub(super) fn take_grant(
        &mut self,
        now: Time,
        locks: &Locks,
        Granted { token, cached }: Granted,
        user: User,
    ) {
        for (name, mode) in locks {
            let fate = if cached { Fate::Cached } else { Fate::Due };
            self.holds.add(name, Grant { token, mode: *mode, used_as: *mode, users: [user].into(), fate });
            if cached && self.caching && token > self.holds.entry(name).recalled_up_to {
                self.cache_order.push_back((name.clone(), token));
            } else if cached {
                self.recall(now, name, token);
            }
        }
        while self.cache_order.len() > MAX_CACHED_LOCKS {
            let Some((name, token)) = self.cache_order.pop_front() else { return };
            self.recall(now, &name, token);
        }
    }

    /// Serves the acquires that wait here for this lock, or sends the first of them to the
    /// server. Once a lock is recalled nobody here takes it again, so no other client starves.
    pub(super) fn serve_local_queue(&mut self, now: Time, name: &Name) {
        while let Some(entry) = self.holds.entries.get_mut(name) {
            let Some(&id) = entry.queue.front() else { return self.holds.tidy(name) };
            let (mode, user) = self.ops[&id].single_lock();
            let token = entry.take_cached(mode, user);
            if token.is_none() && (entry.is_cached_for(mode) || entry.asking_alone > 0) {
                return;
            }
            entry.queue.pop_front();
            match token {
                Some(token) => _ = self.end_op(id, Ok(Done::Token(token))),
                None => self.ask_server(now, id),
            }
        }
    }

    pub(super) fn recalled(&mut self, now: Time, recalls: Vec<Recall>) {
        self.watch(now);
        for Recall { name, token, broken } in recalls {
            if let Some(entry) = self.holds.entries.get_mut(&name) {
                let highest = if broken { &mut entry.broken_up_to } else { &mut entry.recalled_up_to };
                *highest = token.max(*highest);
            }
            if broken { self.surrender(now, &name, token) } else { self.recall(now, &name, token) }
        }
    }

    pub(super) fn return_overdue_breaks(&mut self, now: Time) {
        while self.breaking.front().is_some_and(|(at, ..)| *at <= now) {
            let grants: Grants =
                self.breaking.pop_front().map(|(_, name, token)| (name, token)).into_iter().collect();
            self.give_back(now, grants);
        }
    }

    fn grant_mut(&mut self, name: &Name, token: Token) -> Option<&mut Grant> {
        self.holds.entries.get_mut(name)?.grants.iter_mut().find(|grant| grant.token == token)
    }

    fn recall(&mut self, now: Time, name: &Name, token: Token) {
        let Some(grant) = self.grant_mut(name, token).filter(|grant| !grant.is_on_its_way_back()) else {
            return;
        };
        if grant.users.is_empty() {
            grant.fate = Fate::Leaving;
            self.outputs.push_back(Output::Returning { name: name.clone(), token });
        } else {
            grant.fate = Fate::Due;
            if let Some(session) = self.attached_id() {
                self.call(now, Purpose::Notify, Message::Busy { session, name: name.clone(), token });
            }
        }
        self.serve_local_queue(now, name);
    }

    /// An operator broke the lock. The server does not renew until it is back, so it goes back
    /// after a margin even if a callback hangs.
    fn surrender(&mut self, now: Time, name: &Name, token: Token) {
        let Some(grant) = self.grant_mut(name, token) else { return };
        let (users, fate) =
            (std::mem::take(&mut grant.users), std::mem::replace(&mut grant.fate, Fate::Broken));
        self.holds.entry(name).lost.extend(users.into_iter().map(|user| (token, user)));
        if fate != Fate::Broken {
            // A flush that is under way keeps the margin, and gives the grant back itself.
            self.outputs.push_back(Output::Lost { name: name.clone(), token, broken: fate != Fate::Leaving });
        }
        self.breaking.push_back((now + self.margin(), name.clone(), token));
        self.serve_local_queue(now, name);
    }
}
