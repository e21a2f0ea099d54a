//! An operator's breaks. Each is answered once the holds below its bound are gone, and that is stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::agenda::Agenda;
use super::effects::Outcome;
use super::jobs::{Job, Pending};
use super::register::Register;
use super::room::check_limit;
use super::timed_holds::TimedHolds;
use crate::Result;
use crate::limits::MAX_PENDING_BREAKS;
use crate::lock::protocol::messages::{NOENT, OK};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::table::Hold;
use crate::rpc::server::reply_cache::CallId;

/// The breaks of one lock, which share one pass over its holders.
#[derive(Default)]
struct Break {
    /// By their bound. Those that ask for a bound come first.
    calls: Vec<(Option<Token>, CallId)>,
    broken_up_to: Option<Token>,
    /// Who made the last call with a bound.
    by: Arc<str>,
}

/// They are few, so all of them may be scanned.
#[derive(Default)]
pub struct Breaks(BTreeMap<Name, Break>);

impl Breaks {
    pub fn begin(
        &mut self,
        agenda: &mut Agenda,
        call: CallId,
        name: Name,
        below: Option<Token>,
        by: String,
    ) -> Result<()> {
        name.check()?;
        agenda.check_room()?;
        check_limit(self.count() + 1, MAX_PENDING_BREAKS, "waiting breaks")?;
        let pending = self.0.entry(name.clone()).or_default();
        pending.calls.insert(pending.calls.partition_point(|&(other, _)| other <= below), (below, call));
        if below.is_some() {
            pending.by = by.into();
        }
        agenda.add(Job::Break(name));
        Ok(())
    }

    /// One step. False when there is nothing to do but wait for the holders.
    pub fn step(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        timed: &mut TimedHolds,
        name: &Name,
        bound: Token,
    ) -> bool {
        // During recovery nobody knows who the holders are.
        let Some(pending) = self.0.get_mut(name).filter(|_| register.is_complete()) else { return false };
        let (Some(&(lowest, call)), Some(&(highest, _))) = (pending.calls.first(), pending.calls.last())
        else {
            unreachable!("a lock is listed only while it has a break")
        };
        let holders = register.table().lock(name).holders();
        match (lowest, holders.oldest()) {
            (None, None) => agenda.reply(call, NOENT, Outcome::Nothing),
            (None, Some(_)) => agenda.reply(call, OK, Outcome::Number(bound.0)),
            (Some(lowest), Some(oldest)) if oldest.first_token() < lowest => {
                let next = holders.next_after(pending.broken_up_to);
                let Some(&Hold { token, .. }) = next.filter(|hold| Some(hold.first_token()) < highest) else {
                    agenda.await_change(Job::Break(name.clone()));
                    return false;
                };
                pending.broken_up_to = Some(token);
                timed.end_minimum(register, agenda, name, token);
                register.break_hold(agenda, name, token, pending.by.clone());
                return true;
            }
            (Some(_), _) => {
                register.unpin_if_unused(agenda, name);
                agenda.await_store(Pending::Break(call));
            }
        }
        self.forget(agenda, |other| other == call);
        true
    }

    /// What they have broken stays broken.
    pub fn forget(&mut self, agenda: &mut Agenda, is_meant: impl Fn(CallId) -> bool) {
        self.0.retain(|name, pending| {
            pending.calls.retain(|&(_, call)| !is_meant(call));
            if pending.calls.is_empty() {
                agenda.stop_awaiting(&Job::Break(name.clone()));
            }
            !pending.calls.is_empty()
        });
    }

    /// For when recovery has ended, or a hold has gone back to a token that the pass may have left behind.
    pub fn start_again(&mut self, agenda: &mut Agenda) {
        for (name, pending) in &mut self.0 {
            pending.broken_up_to = None;
            agenda.add(Job::Break(name.clone()));
        }
    }

    pub fn count(&self) -> usize {
        self.0.values().map(|pending| pending.calls.len()).sum()
    }
}
