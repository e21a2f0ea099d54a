//! What stands or falls with the lease, and what time, the lease's answers and a change of server do to it.
//!
//! It joins four parts, each with its states at the top of its file: the [`Ops`] that are under way, the
//! [`Holds`] that they bring, the [`Lease`] on which those depend, and the [`SessionCalls`] to the server.
//!
//! - The lease is checked before every input, so nothing is granted or vouched for after it has run out.
//! - What the client believes it holds is never more than the server has for it.
//! - When an answer leaves it unknown what the server did, the session ends, which frees every lock.
//!
//! Every session goes through [`Leased::end`]. If it holds nothing, its requests start again in the next. Otherwise
//! it is *lost*: they fail, the program is told of each lock, and the server is told only after the margin.

use super::calls::{Binding, CallPurpose, LeaseCall, Outlet, SessionCalls};
use super::grant::Grant;
use super::holds::Holds;
use super::lease::{EndCause, Heard, Lease};
use super::losses::Loss;
use super::op::{Op, RequestId};
use super::ops::Ops;
use super::outage::Outage;
use super::{classic, errors};
use crate::lock::protocol::messages::Message;
use crate::lock::protocol::session_file::Marks;
use crate::rpc::protocol::wire::Answer;
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind, Result};

/// The parts are changed here, by the plain path and by amendments. Outside the session they can only be read.
pub struct Leased {
    pub(super) ops: Ops,
    pub(super) holds: Holds,
    pub(super) lease: Lease,
    pub(super) calls: SessionCalls,
    outage: Outage,
    stage: ClientStage,
}

/// Past `Running`, the session ends whenever it holds nothing and no request needs it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientStage {
    Running,
    /// The waits that were put off go on at this time.
    Exiting(Time),
    Closed,
}

impl Leased {
    pub fn new(now: Time, ops: Ops, holds: Holds, lease: Lease, outage: Outage) -> Self {
        Self { ops, holds, lease, calls: SessionCalls::new(now), outage, stage: ClientStage::Running }
    }

    /// The first step of any input.
    #[inline]
    pub fn check(&mut self, now: Time) -> &mut Self {
        if self.lease.valid_until() <= now {
            self.end(now, EndCause::RunOut);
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
            && let Err(error) = self.lease.open(now, self.stage != ClientStage::Running, &mut self.calls)
        {
            self.not_opened(now, &error);
        }
    }

    /// Sends every other call that is due.
    #[inline]
    pub fn send_the_rest(&mut self, now: Time, out: &mut impl Outlet) {
        if self.holds.has_busy() {
            self.report_busy(now);
        }
        if self.lease.next_close() != Time::NEVER {
            // A program that has closed its client is done with its lost locks, so they need no margin.
            let up_to = if self.stage == ClientStage::Closed { Time::NEVER } else { now };
            self.lease.close_ended(now, up_to, &mut self.calls);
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
            self.end(now, EndCause::Unused);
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
            Heard::Ended(cause) => self.end(now, cause),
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
        if let ClientStage::Exiting(resume_at) = self.stage {
            due = due.min(resume_at);
        }
        due.min(self.outage.next_deadline(&self.ops, &self.lease, &self.calls))
    }

    /// With no lease, only its file tells a client that was stopped of what it has lost meanwhile.
    #[cold]
    fn follow_marks(&mut self, now: Time) {
        match self.lease.file().expect("marks are in a file").read_marks() {
            Marks::Taken(taken) => self.holds.follow_marks(taken, now + self.lease.margin(), &mut self.ops),
            Marks::SessionEnded => self.end(now, EndCause::Unknown(errors::unknown_session())),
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
    #[cold]
    pub fn end(&mut self, now: Time, cause: EndCause) {
        if let EndCause::Unknown(_) = cause {
            self.holds.call_in_words();
        }
        let mut waits_go_on = false;
        let lost = match cause {
            EndCause::Unused => None,
            EndCause::Closed => {
                self.stage = ClientStage::Closed;
                self.ops.fail(&errors::closed(), &|op| !op.is_release());
                for grant in self.holds.drop_all(&[]) {
                    if self.calls.is_classic() {
                        self.ops.release(now, [grant].into());
                    }
                }
                None
            }
            EndCause::Unknown(error) if self.holds.is_empty() => {
                self.ops.fail(&error, &Op::is_release);
                None
            }
            EndCause::Unknown(error) | EndCause::InDoubt(error) => Some((Loss::answered(&error), error)),
            EndCause::RunOut => {
                // A client that was running would have seen the server's silence first.
                let silence = self.outage.cause().map(Error::to_string);
                waits_go_on = silence.is_some() && self.outage.is_waited_out(&self.holds, &self.calls);
                let loss = Loss::not_renewed(silence.as_deref().unwrap_or("this process was paused"));
                Some((loss.clone(), ErrorKind::Lost.because(loss.to_string())))
            }
        };
        let close_at = if lost.is_some() { now + self.lease.margin() } else { now };
        let Some(id) = self.lease.end(close_at, &mut self.calls) else { return };
        if let Some((loss, mut error)) = lost {
            log_later!(Warn, "session {id} is lost: {error}");
            if error.kind() != ErrorKind::Denied {
                error = ErrorKind::Lost.because(error.to_string());
            }
            self.lose_holds(loss, &error, &|op| op.needs_session() && !(waits_go_on && op.waits_for_ever()));
        }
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
            self.leave_server(now, EndCause::Unused);
        } else {
            self.ops.fail(error, &Op::needs_session);
        }
    }

    #[cold]
    pub fn op_failed(&mut self, now: Time, id: RequestId, error: Error) {
        let Some(op) = self.ops.get(id) else { return };
        let is_forgotten = error.kind() == ErrorKind::Forgotten;
        if is_forgotten && !self.lease.is_open() {
            return self.disconnect(now);
        }
        // What the server did is unknown, or nobody would hear that a lock is stranded.
        if (is_forgotten && op.needs_session()) || (op.is_release() && op.recipient.is_nobody()) {
            return self.end(now, EndCause::InDoubt(error));
        }
        self.ops.send_carried_again(now, id);
        self.ops.finish(id, Err(error));
    }
}

// The program is done with its client: it has closed it, or its process exits.
impl Leased {
    pub fn stage(&self) -> ClientStage {
        self.stage
    }

    /// Locks in use keep their lease, since other threads may still be working, and requests are still served.
    pub(super) fn begin_exit(&mut self, now: Time) {
        self.stage = ClientStage::Exiting(Time::NEVER);
        self.check(now).holds.call_in_words();
        self.ops.put_off_waits(true);
        for id in self.ops.select(&Op::was_sent) {
            self.ops.send_carried_again(now, id);
        }
        self.ops.send_postponed(now, Time::NEVER);
    }

    /// If the process still lives then, the acquires that the exit put off ask again.
    pub fn resume_waits_at(&mut self, at: Time) {
        if let ClientStage::Exiting(resume_at) = &mut self.stage {
            *resume_at = at;
        }
    }

    /// After any input.
    #[inline]
    pub fn end_if_done(&mut self, now: Time) {
        if !matches!(self.stage, ClientStage::Running) && self.holds.is_empty() && !self.ops.need_session() {
            self.end(now, EndCause::Unused);
        }
    }

    /// Whether the server has yet to confirm something that was given up.
    pub fn is_winding_up(&self, now: Time) -> bool {
        let Self { ops, holds, lease, calls, .. } = self;
        match self.stage {
            ClientStage::Running => false,
            ClientStage::Closed => !calls.is_quiet() || lease.next_close() != Time::NEVER,
            _ if ops.has_unconfirmed_release() || holds.any(Grant::is_being_flushed) => true,
            // A lost session is not closed early: the program's margin holds through an exit too.
            _ => holds.is_empty() && (lease.is_open() || !calls.is_quiet() || lease.next_close() <= now),
        }
    }

    /// The process is exiting, and the server has yet to confirm the session's end.
    #[inline]
    pub fn awaits_last_answer(&self) -> bool {
        matches!(self.stage, ClientStage::Exiting(_)) && !self.lease.is_open() && !self.calls.is_quiet()
    }
}

// A change of server.
impl Leased {
    /// Moves to a new binding. While there is one, it must be to another term: within a term, only the old RPC
    /// client can tell how its calls ended. The search never follows a server of ours with a classic one.
    pub fn connect(&mut self, now: Time, binding: Binding) {
        assert!(self.calls.term().is_none_or(|term| Some(term) != binding.term()), "bound twice in a term");
        self.check(now).disconnect(now);
        self.calls.bind(binding);
        if self.lease.is_open() {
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
    pub fn leave_server(&mut self, now: Time, cause: EndCause) {
        self.end(now, cause);
        self.disconnect(now);
        self.lease.forget_ended();
    }

    pub fn binding(&self) -> Option<Binding> {
        self.calls.binding()
    }

    pub fn check_extended(&self) -> Result<()> {
        if self.calls.is_classic() { Err(classic::unsupported()) } else { Ok(()) }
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

    /// Gives up on the requests that a silent server has kept waiting for too long, and has the rest try again.
    pub fn review_waits(&mut self, now: Time) {
        self.outage.tick(now, &mut self.ops, &self.holds, &self.lease, &mut self.calls);
        if matches!(self.stage, ClientStage::Exiting(resume_at) if resume_at <= now) {
            self.stage = ClientStage::Exiting(Time::NEVER);
            self.ops.put_off_waits(false);
        }
        self.ops.retry_deferred();
    }

    #[cfg(test)]
    pub fn set_outage(&mut self, outage: Outage) {
        self.outage = outage;
    }
}
