//! Telling that a server is not heard from, and which requests go on waiting for it.

use std::time::Duration;

use super::calls::{CallPurpose, SessionCalls};
use super::grant::Grant;
use super::holds::Holds;
use super::lease::Lease;
use super::op::{Op, OpKind};
use super::ops::Ops;
use crate::lock::protocol::messages::Message;
use crate::sys::Time;
use crate::{Error, ErrorKind};

const SILENT_TOO_LONG: Duration = Duration::from_secs(1);
/// A connection that stays down this long is more than one lost frame.
const DOWN_TOO_LONG: Duration = Duration::from_millis(50);
/// How often to look for requests to give up on, while the server is overdue.
const STALLED_TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default)]
pub struct Patience {
    /// How long a request waits for a server, when no lease decides that.
    pub time: Duration,
    /// An acquire with no timeout outlasts that, while the client holds nothing.
    pub waits_out_outages: bool,
    /// The server leaves when it has no session, so finding it gone is no fault to wait out.
    pub server_leaves: bool,
}

pub struct Outage {
    patience: Patience,
    /// Why the server is not heard from, while it is not.
    cause: Option<Error>,
    /// An overdue server is not looked into again before this.
    next_look: Time,
    /// When to see whether the server lives, for a request that may wait long and has no renewals to show it.
    ping_at: Time,
}

impl Outage {
    pub fn new(now: Time, patience: Patience) -> Self {
        Self { patience, cause: None, next_look: now + STALLED_TICK, ping_at: Time::NEVER }
    }

    pub fn cause(&self) -> Option<&Error> {
        self.cause.as_ref()
    }

    pub fn set_cause(&mut self, cause: Option<Error>) {
        self.cause = cause;
    }

    pub fn ping_by(&mut self, at: Time) {
        self.ping_at = self.ping_at.min(at);
    }

    /// When the server's silence stops being normal; `NEVER` if nothing is expected of it.
    #[inline]
    pub fn overdue_at(&self, ops: &Ops, lease: &Lease, calls: &SessionCalls) -> Time {
        let mut at = Time::NEVER;
        if !calls.is_quiet() {
            at = calls.silent_since() + SILENT_TOO_LONG.min(lease.margin());
        }
        let down_since = down_since(ops, lease, calls);
        if down_since != Time::NEVER {
            let is_gone = calls.binding().is_none() || (self.patience.server_leaves && !lease.is_open());
            at = at.min(if is_gone { down_since } else { down_since + DOWN_TOO_LONG });
        }
        at
    }

    #[inline]
    pub fn next_deadline(&self, ops: &Ops, lease: &Lease, calls: &SessionCalls) -> Time {
        self.overdue_at(ops, lease, calls).max(self.next_look).min(self.ping_at)
    }

    pub fn tick(&mut self, now: Time, ops: &mut Ops, holds: &Holds, lease: &Lease, calls: &mut SessionCalls) {
        self.next_look = now + STALLED_TICK;
        if self.ping_at <= now {
            let is_needed = ops.iter().any(|op| !op.needs_session());
            self.ping_at = if is_needed { now + lease.margin() } else { Time::NEVER };
            if is_needed && calls.term().is_some() && calls.is_quiet() {
                // It costs a server little, and a standby refuses it.
                calls.queue(now, CallPurpose::Ignore, Message::Condition);
            }
        }
        let since = calls.silent_since().min(down_since(ops, lease, calls));
        if since + self.patience.time > now {
            return;
        }
        // While a lease lasts an acquire has hope, and the lease's end decides its fate.
        let (has_lease, waits_go_on) = (lease.valid_until() != Time::NEVER, self.is_waited_out(holds, calls));
        let has_hope = |op: &Op| match &op.kind {
            OpKind::Acquire(_) => has_lease || (waits_go_on && op.waits_for_ever()),
            OpKind::Observe(observe) => observe.outlasts_outages(),
            _ => false,
        };
        let is_overdue = |op: &Op| op.started + self.patience.time <= now;
        for id in ops.select(&|op| !op.recipient.is_nobody() && !has_hope(op) && is_overdue(op)) {
            ops.give_up(now, id);
        }
    }

    /// Whether acquires with no timeout go on. One that holds nothing has nothing to lose, but no wait cures a refusal.
    pub fn is_waited_out(&self, holds: &Holds, calls: &SessionCalls) -> bool {
        use ErrorKind::{Limit, ServerRestarted, Standby, Timeout, Unreachable};
        let may_pass =
            |error: &Error| matches!(error.kind(), Unreachable | Timeout | Standby | ServerRestarted | Limit);
        self.patience.waits_out_outages
            && !calls.is_classic()
            && self.cause.as_ref().is_none_or(may_pass)
            && !holds.any(Grant::is_in_use)
    }
}

/// A connection that is down counts only while the server is needed.
#[inline]
fn down_since(ops: &Ops, lease: &Lease, calls: &SessionCalls) -> Time {
    let is_needed = || !ops.is_empty() || lease.is_open() || lease.has_any_to_close();
    if calls.down_since() != Time::NEVER && is_needed() { calls.down_since() } else { Time::NEVER }
}
