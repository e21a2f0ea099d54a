//! What stands or falls with the lease, and what time, the lease's answers and a change of server do to it.
//!
//! It joins four parts, each with its states at the top of its file: the [`Ops`] that are under way, the
//! [`Holds`] that they bring, the [`Lease`] on which those depend, and the [`SessionCalls`] to the server.
//!
//! - The lease is checked before every input, so nothing is granted or vouched for after it has run out.
//! - What the client believes it holds is never more than the server has for it.
//! - When an answer leaves it unknown what the server did, the session ends, which frees every lock.
//!
//! A session *ends* if it holds nothing, and its requests then start again in the next. Otherwise it is *lost*:
//! they fail, the program is told of each lock, and the server is told only after the margin.

use super::calls::{Binding, CallPurpose, LeaseCall, Outlet, SessionCalls};
use super::errors;
use super::holds::Holds;
use super::lease::{Heard, Lease};
use super::losses::Loss;
use super::op::{Op, RequestId};
use super::ops::Ops;
use super::outage::Outage;
use crate::lock::protocol::messages::{Message, NOENT};
use crate::lock::protocol::session_file::Marks;
use crate::rpc::protocol::wire::Answer;
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind, Result};

pub struct Leased {
    pub ops: Ops,
    pub holds: Holds,
    pub lease: Lease,
    pub calls: SessionCalls,
    outage: Outage,
}

impl Leased {
    pub fn new(now: Time, ops: Ops, holds: Holds, lease: Lease, outage: Outage) -> Self {
        Self { ops, holds, lease, calls: SessionCalls::new(now), outage }
    }

    /// The first step of any input.
    #[inline]
    pub fn check(&mut self, now: Time) -> &mut Self {
        if self.lease.valid_until() <= now {
            self.run_out(now);
        }
        if self.lease.file().is_some_and(|file| file.has_new_marks()) {
            self.follow_marks(now);
        }
        self
    }

    /// Sends the ops that can go, and opens a session for those that need one.
    #[inline]
    pub fn send_ops(&mut self, now: Time, out: &mut impl Outlet) {
        self.calls.send_queued(out);
        if self.ops.send(now, &mut self.lease, &mut self.calls, out)
            && let Err(error) = self.lease.open(now, &mut self.calls)
        {
            self.not_opened(now, &error);
        }
    }

    /// Sends every other call that is due. Once the client `is_closed`, its program is done with its lost locks,
    /// so their sessions need no margin.
    #[inline]
    pub fn send_the_rest(&mut self, now: Time, is_closed: bool, out: &mut impl Outlet) {
        if self.holds.has_busy() {
            self.report_busy(now);
        }
        if self.lease.next_close() != Time::NEVER {
            self.lease.close_ended(now, if is_closed { Time::NEVER } else { now }, &mut self.calls);
        }
        self.calls.send_queued(out);
    }

    #[cold]
    fn report_busy(&mut self, now: Time) {
        while let Some((name, token)) = self.holds.next_busy() {
            if let Some(session) = self.lease.attached_id() {
                self.calls.queue(now, CallPurpose::Ignore, Message::Busy { session, name, token });
            }
        }
    }

    /// A session that has been idle for a while is closed instead, so an idle client costs no traffic and
    /// delays no restart.
    pub fn renew_if_due(&mut self, now: Time) {
        if self.holds.records().take_was_used() {
            self.lease.mark_used(now);
        }
        let is_idle = self.ops.is_empty() && self.lease.is_idle(now);
        if is_idle {
            self.holds.call_in_words();
        }
        if is_idle && self.holds.is_empty() {
            self.end(now);
        } else {
            self.lease.renew_if_due(now, &mut self.calls);
        }
    }

    #[inline(never)]
    pub fn lease_answered(&mut self, now: Time, call: (LeaseCall, Time), answer: Result<Answer<'_>>) {
        match self.lease.answered(now, call, answer, &mut self.calls) {
            Heard::Nothing => {}
            Heard::Recalls(recalls) => {
                return self.holds.follow_recalls(recalls, now + self.lease.margin(), &mut self.ops);
            }
            // The server has forgotten this RPC client, idle for so long; a new binding mends that.
            Heard::NotOpened(error) if error.kind() == ErrorKind::Forgotten => self.disconnect(now),
            Heard::NotOpened(error) => self.not_opened(now, &error),
            Heard::Unknown => self.end_or_lose(now, &errors::unknown_session()),
            Heard::Failed(error) => self.lose(now, &error),
        }
        self.update_short_way();
        self.renew_if_due(now);
        self.ops.retry_deferred();
    }

    #[inline(always)]
    pub fn next_deadline(&self) -> Time {
        let mut due =
            self.lease.next_deadline().min(self.ops.next_deadline()).min(self.holds.next_deadline());
        if self.lease.next_close() < due && self.calls.binding().is_some() {
            due = self.lease.next_close();
        }
        due.min(self.outage.next_deadline(&self.ops, &self.lease, &self.calls))
    }

    /// With no lease, only its file tells a client that was stopped of what it has lost meanwhile.
    #[cold]
    fn follow_marks(&mut self, now: Time) {
        match self.lease.file().expect("marks are in a file").read_marks() {
            Marks::Taken(taken) => self.holds.follow_marks(taken, now + self.lease.margin(), &mut self.ops),
            Marks::SessionEnded => self.end_or_lose(now, &errors::unknown_session()),
        }
        self.update_short_way();
    }

    fn update_short_way(&mut self) {
        let records = self.holds.records();
        records.set_valid_until(self.lease.valid_until());
        records.set_takes_until(if self.lease.has_folder() { Time::ZERO } else { Time::NEVER });
        // It locks every shard, which a renewal over a network has no need to wait for.
        if self.lease.caches() && self.lease.has_folder() {
            records.watch_marks(self.lease.file().map(|file| file.watch_marks()).as_ref());
        }
    }
}

// The end of a session.
impl Leased {
    /// For a session that holds nothing that the program believes in.
    #[cold]
    pub fn end(&mut self, now: Time) {
        if self.lease.end(now, &mut self.calls).is_some() {
            self.ops.unsend();
        }
    }

    /// The server does not know the session. If nothing was held, nothing was lost.
    fn end_or_lose(&mut self, now: Time, cause: &Error) {
        self.holds.call_in_words();
        if !self.holds.is_empty() {
            return self.lose(now, cause);
        }
        self.ops.fail(cause, &Op::is_release);
        self.end(now);
    }

    #[cold]
    pub fn lose(&mut self, now: Time, cause: &Error) {
        self.lose_by(now, cause, Loss::answered(cause), false);
    }

    #[cold]
    fn run_out(&mut self, now: Time) {
        // A client that was running would have seen the server's silence first.
        let why = self.outage.cause().map_or_else(|| "this process was paused".into(), Error::to_string);
        let loss = Loss::not_renewed(why);
        let waits_go_on =
            self.outage.cause().is_some() && self.outage.is_waited_out(&self.holds, &self.calls);
        self.lose_by(now, &ErrorKind::Lost.because(loss.to_string()), loss, waits_go_on);
    }

    fn lose_by(&mut self, now: Time, cause: &Error, loss: Loss, waits_go_on: bool) {
        let Some(id) = self.lease.end(now + self.lease.margin(), &mut self.calls) else { return };
        log_later!(Warn, "session {id} is lost: {cause}");
        let error = match cause.kind() {
            ErrorKind::Denied => cause.clone(),
            _ => ErrorKind::Lost.because(cause.to_string()),
        };
        self.lose_holds(loss, &error, &|op| op.needs_session() && !(waits_go_on && op.waits_for_ever()));
        self.ops.unsend();
    }

    fn lose_holds(&mut self, loss: Loss, error: &Error, fails: &dyn Fn(&Op) -> bool) {
        let failing = self.ops.iter().filter(|op| fails(op) && op.as_acquire().is_some());
        self.holds.lose_all(loss, &Vec::from_iter(failing.filter_map(|op| op.recipient.thread())));
        self.ops.fail(error, fails);
    }

    /// After a panic: fails every op, and leaves a callback for every grant.
    pub fn fail_closed(&mut self) {
        let error = Error::from(ErrorKind::Internal);
        self.lose_holds(Loss::not_renewed(&error), &error, &|_| true);
    }

    fn not_opened(&mut self, now: Time, error: &Error) {
        if self.lease.folder_has_moved() {
            self.leave_server(now);
        } else {
            self.ops.fail(error, &Op::needs_session);
        }
    }

    #[cold]
    pub fn op_failed(&mut self, now: Time, id: RequestId, error: Error) {
        let Some(op) = self.ops.get(id) else { return };
        if !self.calls.is_classic() {
            let is_forgotten = error.kind() == ErrorKind::Forgotten;
            if is_forgotten && !self.lease.is_open() {
                return self.disconnect(now);
            }
            // What the server did is unknown, or nobody would hear that a lock is stranded.
            if (is_forgotten && op.needs_session()) || (op.is_release() && op.recipient.is_nobody()) {
                return self.lose(now, &error);
            }
        }
        self.ops.send_carried_again(now, id);
        self.ops.finish(id, Err(error));
    }

    /// An unknown one may mean a grant.
    #[cold]
    pub fn bad_status(&mut self, now: Time, status: i32) {
        match status {
            NOENT => self.end_or_lose(now, &errors::unknown_session()),
            _ => self.lose(now, &errors::unknown_status(status)),
        }
    }
}

// A change of server.
impl Leased {
    /// Moves to a new binding. While there is one, it must be to another term: within a term, only the old RPC
    /// client can tell how its calls ended.
    pub fn connect(&mut self, now: Time, binding: Binding) {
        assert!(self.calls.term().is_none_or(|term| Some(term) != binding.term()), "bound twice in a term");
        self.check(now).disconnect(now);
        self.calls.bind(binding);
        if self.lease.is_open() && self.calls.is_classic() {
            self.end_or_lose(now, &errors::unknown_session());
        } else if self.lease.is_open() {
            self.lease.reclaim(now, self.holds.claims(), &mut self.calls);
        }
        self.ops.retry_deferred();
    }

    /// The bound server is gone or has stood down. Whatever it granted and we did not hear of
    /// is not reclaimed, and so is free.
    #[cold]
    pub fn disconnect(&mut self, now: Time) {
        let Some(binding) = self.calls.unbind(now) else { return };
        self.lease.detach(&mut self.calls);
        self.holds.call_in_words();
        if let Binding::Classic { .. } = binding {
            let error = ErrorKind::ServerRestarted
                .because("the lock server has restarted, and has forgotten its locks");
            self.lose_holds(Loss::answered(&error), &error, &Op::was_sent);
        }
        self.ops.unsend();
    }

    /// The client's path leads to another folder, or to none, so there is nothing to reclaim and nobody to
    /// tell. Others who come by that path could be granted the same locks, so its requests go there too.
    #[cold]
    pub fn leave_server(&mut self, now: Time) {
        self.end(now);
        self.disconnect(now);
        self.lease.forget_ended();
    }

    /// Likewise, for a client that may hold locks.
    pub fn lose_server(&mut self, now: Time, cause: &Error) {
        self.end_or_lose(now, cause);
        self.leave_server(now);
    }

    pub fn is_bound(&self) -> bool {
        self.calls.binding().is_some()
    }

    /// Whether to look for another server. A classic one has no successor, and can take only so many connections.
    pub fn wants_server(&self, now: Time) -> bool {
        !self.calls.is_classic() && self.outage.overdue_at(&self.ops, &self.lease, &self.calls) <= now
    }

    /// The driver's word on the bound server's connection.
    #[inline]
    pub fn set_down_since(&mut self, since: Option<Time>) {
        if since.is_some() {
            // A server that has lost its state may come back and grant them to others.
            self.holds.call_in_words();
        }
        self.calls.set_down_since(since);
    }

    /// The driver's word on why the server is not heard from.
    pub fn set_trouble(&mut self, trouble: Option<Error>) {
        self.outage.set_cause(trouble);
    }

    /// For a request that has no renewals to show that the server lives.
    pub fn expect_server(&mut self, now: Time) {
        self.outage.ping_by(now + self.lease.margin());
    }

    /// Gives up on the requests that a silent server has kept waiting for too long.
    pub fn look_into_outage(&mut self, now: Time) {
        self.outage.tick(now, &mut self.ops, &self.holds, &self.lease, &mut self.calls);
    }

    #[cfg(test)]
    pub fn set_outage(&mut self, outage: Outage) {
        self.outage = outage;
    }
}
