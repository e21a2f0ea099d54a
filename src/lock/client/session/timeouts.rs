//! What the passing of time does: renewals, timeouts, and giving up on a silent server.

use std::time::Duration;

use super::calls::Purpose;
use super::exit::Exit;
use super::ops::{Op, Stage, Task};
use super::output::{OpId, Output};
use super::{CANCEL_TIME, Session};
use crate::ErrorKind;
use crate::lock::protocol::messages::Message;
use crate::sys::Time;

const STALLED_TICK: Duration = Duration::from_millis(100);

impl Session {
    pub fn tick(&mut self, now: Time) {
        self.last_tick = now;
        self.check_lease(now);
        if self.postponed.due() <= now {
            self.send_postponed(now);
        }
        // Which makes room for the locks that are in demand now.
        self.holds.end_loans();
        self.renew_if_due(now);
        while let Some(grant) = self.holds.next_overdue_break(now) {
            self.give_back(now, [grant].into());
        }
        while let Some(id) = self.ops.next_timed_out(now) {
            self.time_out(now, id);
        }
        self.abandon_if_stalled(now);
        if let Some(exit) = &mut self.exit {
            exit.tick(now);
        }
        self.send_what_is_due(now);
    }

    pub fn next_deadline(&self) -> Time {
        let stall = self.stall().map(|stall| stall.overdue_at.max(self.last_tick + STALLED_TICK));
        let close = self.lease.next_close().filter(|_| self.is_bound());
        let resume = self.exit.as_ref().map(Exit::resume_at);
        let usual =
            self.lease.next_deadline().min(self.ops.next_timer()).min(self.holds.next_break_deadline());
        [stall, close, resume].into_iter().flatten().fold(usual.min(self.postponed.due()), Time::min)
    }

    fn time_out(&mut self, now: Time, id: OpId) {
        let op = self.ops.get(id).expect("a timer ends with its op");
        let deadline = match op.as_observe() {
            Some(observe) if observe.deadline <= now || observe.cancelled.is_some() => {
                return self.stop_observing(now, id, ErrorKind::Retry);
            }
            observe => observe.map_or(Time::NEVER, |observe| observe.deadline),
        };
        let Some(acquire) = op.as_acquire() else {
            // A break or a watch may wait long, so something prompt has to show that the server lives.
            if self.calls.term().is_some() && self.calls.is_quiet() {
                self.calls.make(now, Purpose::Notify, Message::GrantCount);
            }
            return self.ops.set_timer(id, deadline.min(now + self.margin()));
        };
        match op.stage() {
            _ if acquire.cancelled.is_some() => self.abandon(now, id),
            // The time went on reaching the server, so the lock has yet to be asked for.
            Stage::Unsent if !acquire.is_try && self.is_bound() => self.make_last_try(now, id),
            Stage::Unsent => self.abandon(now, id),
            Stage::Local => {
                let entry = self.holds.entry(&acquire.locks[0].0);
                if !entry.grants().is_empty() {
                    return self.stop_waiting(now, id, ErrorKind::Retry);
                }
                // It waited behind another acquire, so only the server knows what kept the lock away.
                entry.leave_queue(id);
                self.make_last_try(now, id);
                self.ask_server(now, id);
            }
            Stage::Sent => self.stop_waiting(now, id, ErrorKind::Retry),
        }
    }

    fn make_last_try(&mut self, now: Time, id: OpId) {
        self.ops.make_try(id);
        self.ops.set_timer(id, now + CANCEL_TIME);
    }

    fn abandon_if_stalled(&mut self, now: Time) {
        let Some(stall) = self.stall().filter(|stall| now - stall.since >= self.patience) else { return };
        // While a lease lasts an acquire has hope, and the lease's end fails it anyway.
        let has_hope = |op: &Op| match op.task() {
            Task::Acquire(_) => self.lease.can_run_out(),
            Task::Observe(observe) => observe.seen.is_some(),
            _ => false,
        };
        let is_overdue = |op: &Op| now - stall.since.max(op.started()) >= self.patience;
        for id in self.ops.select(|op| !op.is_reported() && !has_hope(op) && is_overdue(op)) {
            self.abandon(now, id);
        }
    }

    /// The server does not answer. The caller gets an error now; a release or an amendment still completes, and
    /// a grant that arrives later is given back.
    fn abandon(&mut self, now: Time, id: OpId) {
        let Some(op) = self.ops.get(id) else { return };
        // A late grant could not be given back without the shared hold, so it waits for the server's word.
        if op.was_sent() && op.upgrades().is_some() {
            return;
        }
        let kind = if op.was_sent() { ErrorKind::Timeout } else { ErrorKind::Unreachable };
        let error = kind.because("the lock server does not answer");
        if !op.needs_session() || (op.as_acquire().is_some() && !op.was_sent()) {
            return self.finish(now, id, Err(error));
        }
        self.ops.mark_reported(id);
        self.news.push_back(Output::Finished(id, Err(error)));
        self.stop_waiting(now, id, ErrorKind::Retry);
        self.ops.set_timer(id, Time::NEVER);
    }
}
