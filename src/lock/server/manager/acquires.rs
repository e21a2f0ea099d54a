//! An acquire's way through the features that have a say in it, before and after the core's steps.

use std::sync::Arc;

use super::breaks::Breaks;
use super::core::{ClassicName, Core, Outcome, Session};
use super::leaders::Leaders;
use super::reports::Reports;
use super::timed_holds::TimedHolds;
use super::{conversions, local_sessions};
use crate::lock::protocol::name::{Locks, Mode};
use crate::lock::protocol::terms::Terms;
use crate::lock::server::table::{TimeLimit, Waiter};
use crate::lock::server::work::Budget;
use crate::rpc::server::reply_cache::{CallId, Ticket};
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{ErrorKind, Result};

/// What an acquire needs of the manager, for one input.
pub struct Acquires<'a> {
    pub now: Time,
    pub core: &'a mut Core,
    pub timed: &'a mut TimedHolds,
    pub breaks: &'a Breaks,
    pub leaders: &'a Leaders,
    pub reports: &'a Reports,
    /// Whether sessions can have files.
    pub is_local: bool,
}

impl Acquires<'_> {
    /// Without an error, its call has been answered or will be.
    pub fn begin(&mut self, mut waiter: Waiter) -> Result<()> {
        let (now, mut tokens) = (self.now, 1);
        for (name, _) in &waiter.locks {
            if !self.core.loans().is_empty()
                && let Some(loan) = self.core.end_loan(now, name)
                && loan.owner == waiter.owner
            {
                tokens = loan.next_tokens;
            }
        }
        if waiter.is_try && self.is_local {
            local_sessions::free_from_the_dead(self.core, now, &waiter);
            if self.core.owners.session(waiter.owner).is_some_and(Session::is_ending) {
                return Err(ErrorKind::NotFound.into());
            }
        }
        if let Some(terms) = &waiter.terms {
            self.check_terms(&waiter, terms)?;
        }
        if self.core.admit(now, &mut waiter)? {
            self.grant(&waiter, tokens);
        } else {
            self.core.enqueue(now, waiter);
        }
        Ok(())
    }

    /// One of the lab's, whose owner lasts only while it holds or waits.
    pub fn begin_classic(
        &mut self,
        call: CallId,
        ticket: Ticket,
        peer: &Arc<Peer>,
        clt: u32,
        lid: u64,
        pins_names: bool,
    ) -> Result<()> {
        let owner =
            self.core.owners.find_or_add_classic(ClassicName::new(call.caller, clt), peer, pins_names);
        let (locks, request, terms) = (Locks::from_buf([(lid.into(), Mode::Exclusive)]), None, None);
        let outcome = self.begin(Waiter {
            owner,
            call,
            ticket,
            request,
            locks,
            terms,
            is_try: false,
            awaits_pins: false,
            since: self.now,
        });
        self.core.owners.forget_if_idle_classic(owner);
        outcome
    }

    /// One step of passing locks on. True if there is more to do.
    pub fn pass_on(&mut self, budget: &mut Budget) -> bool {
        if let Some(waiter) = self.core.next_grant(self.now, budget) {
            let token = self.core.tokens().next();
            self.grant(&waiter, 1);
            if self.is_local && self.core.tokens().next() > token {
                local_sessions::note_tentative(self.core, self.now, waiter, token);
            }
        }
        self.core.has_locks_to_pass_on()
    }

    /// What must be so before an acquire with terms may join its queues.
    fn check_terms(&mut self, waiter: &Waiter, terms: &Terms) -> Result<()> {
        terms.check(&waiter.locks)?;
        if terms.has_time_limit() {
            self.timed.prepare(self.core, self.now, waiter)?;
        }
        // Until every holder has reclaimed, only a holder's word on a lock's slots counts.
        self.core.table().check_slot_counts(waiter, self.core.recovery.is_none())?;
        if terms.fails_on_deadlock {
            self.core.candidates.check_room(waiter.locks.len())?;
        }
        if let Some(token) = terms.upgrades {
            conversions::prepare_upgrade(self.core, self.breaks, waiter, token)?;
        }
        Ok(())
    }

    /// For an acquire that its locks admit. If its lock is lent, that is with up to so many tokens.
    fn grant(&mut self, waiter: &Waiter, tokens: u16) {
        let (now, core) = (self.now, &mut *self.core);
        let mut result = match waiter.terms.as_deref() {
            Some(Terms { upgrades: Some(old), .. }) => Ok(conversions::upgrade(core, now, waiter, *old)),
            Some(terms) if terms.has_time_limit() => match self.timed.grant(core, now, waiter, terms) {
                Ok(()) => return,
                Err(error) => Err(error),
            },
            _ => core.grant(now, waiter, TimeLimit::None).map(|(_, outcome)| outcome),
        };
        if let Ok(Outcome::Granted(granted)) = result
            && self.may_lend(waiter)
            && let Some(offer) = self.core.lend(now, waiter.owner, &waiter.locks[0].0, granted.token, tokens)
        {
            result = Ok(Outcome::Lent(granted, offer));
        }
        self.core.effects.answer(waiter.call, result);
    }

    /// Whether the client could use a word for what it has just been granted, and nobody is looking on.
    fn may_lend(&self, waiter: &Waiter) -> bool {
        let Some(session) = self.core.owners.session(waiter.owner) else { return false };
        let has_lifeline = self.core.owners[waiter.owner].peer().lifeline.is_some();
        // Without a lease or a file, a lock that was put back would stay pinned through a restart.
        (session.has_file() || (has_lifeline && session.has_lease()))
            && !session.profile().cache
            && waiter.locks.len() == 1
            && waiter.terms.as_deref().is_none_or(Terms::is_plain)
            && self.reports.is_empty()
            && !self.leaders.is_watched(&waiter.locks[0].0)
    }
}
