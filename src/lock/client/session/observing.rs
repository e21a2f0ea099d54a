//! Waiting for a lock's leader to change. It needs no session, and is asked again of each new server.

use std::time::Duration;

use super::calls::Purpose;
use super::ops::{Observe, Op, Task};
use super::output::{Done, OpId};
use super::requests::TRY_TIME;
use super::{CANCEL_TIME, Session};
use crate::ErrorKind;
use crate::Result;
use crate::lock::protocol::leader::Seen;
use crate::lock::protocol::messages::{Message, OK, RETRY, decode_result};
use crate::lock::protocol::name::Name;
use crate::sys::Time;

impl Session {
    /// With nothing seen, the server answers as soon as it knows.
    pub fn observe(&mut self, now: Time, name: &Name, seen: Option<Seen>, timeout: Duration) -> Result<OpId> {
        name.check()?;
        self.check_room()?;
        self.check_extended()?;
        self.send_postponed(now);
        let deadline = now + if seen.is_some() { timeout } else { timeout.max(TRY_TIME) };
        let id =
            self.ops.add(now, Task::Observe(Observe { name: name.clone(), seen, deadline, cancelled: None }));
        self.ops.set_timer(id, deadline.min(now + self.margin()));
        self.ask_server(now, id);
        Ok(id)
    }

    pub(super) fn observe_answered(&mut self, now: Time, id: OpId, status: i32, body: &[u8]) {
        match (status, self.ops.get(id).and_then(Op::as_observe).and_then(|observe| observe.cancelled)) {
            (OK, _) => self.finish(now, id, decode_result(body).map(Done::Leader)),
            (RETRY, Some(why)) => self.stop_observing(now, id, why),
            (RETRY, None) => self.ask_server(now, id),
            _ => self.finish(now, id, Err(super::errors::unknown_status(status))),
        }
    }

    /// The server's answer may yet bring a change, so the first call only asks for it. The second ends the wait.
    pub(super) fn stop_observing(&mut self, now: Time, id: OpId, why: ErrorKind) {
        let Some((op, observe)) = self.ops.get(id).and_then(|op| Some((op, op.as_observe()?))) else {
            return;
        };
        if op.was_sent() && observe.cancelled.is_none() {
            self.ops.mark_cancelled(id, why);
            self.ops.set_timer(id, now + CANCEL_TIME);
            return self.send_unobserve(now, id);
        }
        let error = match (observe.cancelled.unwrap_or(why), &observe.name) {
            (ErrorKind::Retry, name) => {
                ErrorKind::Retry.because(format!("no news of lock {name}'s leader in time"))
            }
            (why, name) => why.because(format!("cancelled the watch of lock {name}")),
        };
        self.finish(now, id, Err(error));
    }

    pub(super) fn send_unobserve(&mut self, now: Time, id: OpId) {
        if self.ops.get(id).is_some_and(Op::was_sent) {
            self.calls.make(now, Purpose::Unobserve(id), Message::Unobserve { request: id });
        }
    }
}
