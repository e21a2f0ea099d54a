//! An operator's breaks. Each is answered once the holds below its bound are gone, and that is stored.

use std::sync::Arc;

use super::agenda::Agenda;
use super::chores::{Chore, Pending};
use super::effects::Outcome;
use super::register::Register;
use super::room::check_limit;
use super::timed_holds::TimedHolds;
use crate::Result;
use crate::limits::MAX_PENDING_BREAKS;
use crate::lock::protocol::messages::{NOENT, OK};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::table::Hold;
use crate::rpc::server::reply_cache::CallId;

struct Break {
    call: CallId,
    name: Name,
    /// Without a bound, it asks for one.
    below: Option<Token>,
    by: Arc<str>,
    /// Of a lock's breaks, the one with the highest bound goes through the holders for all.
    broken_up_to: Option<Token>,
}

/// In the order of their bounds. They are few, so all of them may be scanned.
#[derive(Default)]
pub struct Breaks(Vec<Break>);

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
        check_limit(self.0.len() + 1, MAX_PENDING_BREAKS, "waiting breaks")?;
        agenda.add(Chore::Break(name.clone()));
        let place = self.0.partition_point(|other| other.below <= below);
        self.0.insert(place, Break { call, name, below, by: by.into(), broken_up_to: None });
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
        let Some(index) = self.0.iter().position(|it| it.name == *name).filter(|_| register.is_complete())
        else {
            agenda.stop_awaiting(&Chore::Break(name.clone()));
            return false;
        };
        let (Break { call, below, .. }, holders) = (&self.0[index], register.table().lock(name).holders());
        match (*below, holders.oldest()) {
            (None, None) => agenda.reply(*call, NOENT, Outcome::Nothing),
            (None, Some(_)) => agenda.reply(*call, OK, Outcome::Number(bound.0)),
            (Some(lowest), Some(oldest)) if oldest.first_token() < lowest => {
                let highest = self.0.iter_mut().rfind(|it| it.name == *name).expect("there is a lowest");
                let next = holders.next_after(highest.broken_up_to);
                let Some(&Hold { owner, token, .. }) =
                    next.filter(|hold| Some(hold.first_token()) < highest.below)
                else {
                    agenda.await_change(Chore::Break(name.clone()));
                    return false;
                };
                highest.broken_up_to = Some(token);
                timed.end_minimum(register, agenda, name, token);
                register.break_hold(agenda, owner, name, token, highest.by.clone());
                return true;
            }
            (Some(_), _) => {
                register.unpin_if_unused(agenda, name);
                agenda.await_store(Pending::Break(*call));
            }
        }
        self.0.remove(index);
        true
    }

    /// What they have broken stays broken.
    pub fn forget(&mut self, agenda: &mut Agenda, is_meant: impl Fn(CallId) -> bool) {
        for forgotten in self.0.extract_if(.., |it| is_meant(it.call)) {
            agenda.add(Chore::Break(forgotten.name));
        }
    }

    /// For when recovery has ended, or a hold has gone back to a token that the pass may have left behind.
    pub fn start_again(&mut self, agenda: &mut Agenda) {
        for pending in &mut self.0 {
            pending.broken_up_to = None;
            agenda.add(Chore::Break(pending.name.clone()));
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
