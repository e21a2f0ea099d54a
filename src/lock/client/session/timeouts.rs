//! Ending a wait early: timeouts, cancels, and a server that does not answer.

use std::time::Duration;

use super::ops::{Op, Stage, Task, gave_up};
use super::{Binding, OpId, Output, Purpose, Session};
use crate::ErrorKind;
use crate::lock::protocol::messages::Message;
use crate::sys::Time;

/// How long the caller waits for the server's word on a cancel.
const CANCEL_TIME: Duration = Duration::from_millis(500);

impl Session {
    pub(super) fn time_out_ops(&mut self, now: Time) {
        while let Some(&(_, id)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.set_timer(id, Time::NEVER);
            match self.ops.get_mut(&id) {
                // A break may wait long, so something prompt has to show that the server lives.
                Some(Op { task: Task::Query(_), .. }) => {
                    if matches!(self.link, Some(Binding::Extended { .. })) && self.prompt_calls.is_empty() {
                        self.call(now, Purpose::Notify, Message::GrantCount);
                    }
                    self.set_timer(id, now + self.margin());
                }
                Some(Op { task: Task::Acquire { cancelled: Some(_), .. }, .. }) => self.abandon(now, id),
                // The time went on reaching the server, so the lock has yet to be asked for.
                Some(Op {
                    task: Task::Acquire { is_try: is_try @ false, .. }, stage: Stage::Unsent, ..
                }) if self.link.is_some() => {
                    *is_try = true;
                    self.set_timer(id, now + CANCEL_TIME);
                }
                Some(Op { stage: Stage::Unsent, .. }) => self.abandon(now, id),
                _ => self.stop_waiting(now, id, ErrorKind::Retry),
            }
        }
        let Some((since, _)) = self.stalled().filter(|(since, _)| now - *since >= self.patience) else {
            return;
        };
        // While a lease lasts an acquire has hope, and the lease's end fails it anyway.
        let leased = self.lease.is_some() && self.profile.lease.is_some();
        let is_overdue = |op: &Op| {
            !(op.reported || leased && !op.locks().is_empty()) && now - since.max(op.started) >= self.patience
        };
        self.select_ops(is_overdue).into_iter().for_each(|id| self.abandon(now, id));
    }

    /// A timeout is a cancel: the acquire's own reply then says "held" or "not held".
    pub(super) fn stop_waiting(&mut self, now: Time, id: OpId, why: ErrorKind) {
        let Some(Op { task: Task::Acquire { locks, cancelled, .. }, stage, .. }) = self.ops.get_mut(&id)
        else {
            return;
        };
        if *stage != Stage::Sent {
            let error = gave_up(locks, why);
            self.finish(now, id, Err(error));
        } else if cancelled.is_none() {
            *cancelled = Some(why);
            self.set_timer(id, now + CANCEL_TIME);
            self.send_cancel(now, id);
        }
    }

    pub(super) fn send_cancel(&mut self, now: Time, id: OpId) {
        if let Some(session) = self.attached_id().filter(|_| self.ops.get(&id).is_some_and(Op::was_sent)) {
            self.call(now, Purpose::Cancel(id), Message::Cancel { session, request: id });
        }
    }

    /// The server does not answer. The caller gets an error now; a release still completes, and
    /// a grant that arrives later is given back.
    fn abandon(&mut self, now: Time, id: OpId) {
        let Some(op) = self.ops.get_mut(&id) else { return };
        let error = if op.was_sent() { ErrorKind::Timeout } else { ErrorKind::Unreachable }
            .because("the lock server does not answer");
        if !(op.is_release() || op.was_sent() && op.needs_session()) {
            return self.finish(now, id, Err(error));
        }
        op.reported = true;
        self.outputs.push_back(Output::Finished(id, Err(error)));
        self.stop_waiting(now, id, ErrorKind::Retry);
        self.set_timer(id, Time::NEVER);
    }
}
