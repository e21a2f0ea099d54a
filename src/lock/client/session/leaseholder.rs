//! Keeps a session with the bound server, and decides what time, silence and a change of server do to the
//! requests and the grants that depend on it.
//!
//! - The lease is checked before every input that could rely on it, so nothing is granted or vouched for after
//!   it has run out.
//! - When an answer leaves it unknown what the server did, the session ends, which frees every lock.
//!
//! Every session goes through [`Leaseholder::end`]. If it holds nothing, its requests start again in the next.
//! Otherwise it is *lost*: they fail, the program is told of each lock, and the server only after the margin.

use std::time::Duration;

use super::calls::{Binding, BoundServer, CallPurpose, CallTag, Outlet};
use super::grant::Grant;
use super::holds::Holds;
use super::lease::{EndCause, Lease, LeaseCall};
use super::losses::Loss;
use super::op::{OpKind, Recipient, RequestId};
use super::ops::{Op, Ops};
use super::{classic, errors};
use crate::lock::protocol::messages::{Message, OK, Term};
use crate::lock::protocol::name::Token;
use crate::lock::protocol::session_file::Marks;
use crate::lock::protocol::word::{Offer, SharedWord};
use crate::rpc::protocol::wire::Answer;
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind, Result};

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

/// Past `Running`, the session ends whenever it holds nothing and no request needs it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientStage {
    Running,
    WindingDown,
    Closed,
}

pub struct Leaseholder {
    lease: Lease,
    server: BoundServer,
    stage: ClientStage,
    patience: Patience,
    /// Since when there has been no server, or its connection has been down; else `NEVER`.
    down_since: Time,
    /// Why the server is not heard from, while it is not.
    trouble: Option<Error>,
    /// An overdue server is not looked into again before this.
    next_look: Time,
    /// When to see whether the server lives, for a request that may wait long and has no renewals to show it.
    ping_at: Time,
}

impl Leaseholder {
    pub fn new(now: Time, lease: Lease, patience: Patience) -> Self {
        let (server, stage, next_look) = (BoundServer::default(), ClientStage::Running, now + STALLED_TICK);
        Self {
            lease,
            server,
            stage,
            patience,
            down_since: now,
            trouble: None,
            next_look,
            ping_at: Time::NEVER,
        }
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    pub fn server(&self) -> &BoundServer {
        &self.server
    }

    pub fn stage(&self) -> ClientStage {
        self.stage
    }

    /// The first step of any input.
    #[inline]
    pub fn check(&mut self, now: Time, ops: &mut Ops, holds: &mut Holds) {
        if self.lease.valid_until() <= now {
            self.end(now, EndCause::RunOut, ops, holds);
        }
        if self.lease.file().is_some_and(|file| file.has_new_marks()) {
            self.follow_marks(now, ops, holds);
        }
    }

    /// With no lease, only its file tells a client that was stopped of what it has lost meanwhile.
    #[cold]
    fn follow_marks(&mut self, now: Time, ops: &mut Ops, holds: &mut Holds) {
        match self.lease.read_marks() {
            Marks::Taken(taken) => {
                holds.follow_recalls(holds.breaks_in(taken), now + self.lease.margin(), ops)
            }
            Marks::SessionEnded => self.end(now, EndCause::Unknown(errors::unknown_session()), ops, holds),
        }
        holds.records().follow(&self.lease);
    }

    /// Makes the calls that are due. False after a step that may have ended ops, and so may leave more to do.
    #[inline]
    pub fn send(&mut self, now: Time, ops: &mut Ops, holds: &mut Holds, out: &mut impl Outlet) -> bool {
        if self.stage != ClientStage::Running
            && self.lease.is_open()
            && holds.is_empty()
            && !ops.need_session()
        {
            self.end(now, EndCause::Unused, ops, holds);
            return false;
        }
        if ops.has_outgoing() {
            if ops.send(now, &mut self.lease, &mut self.server, out)
                && let Some(term) = self.server.term()
            {
                self.open(now, term, ops, holds, out);
            }
            return false;
        }
        while let Some((name, token)) = holds.next_busy() {
            if let Some(session) = self.lease.attached_id() {
                self.server.send(now, CallPurpose::Ignore, &Message::Busy { session, name, token }, out);
            }
        }
        self.send_lease_calls(now, out);
        true
    }

    /// Asks for a session, unless there is one.
    #[cold]
    fn open(&mut self, now: Time, term: Term, ops: &mut Ops, holds: &mut Holds, out: &mut impl Outlet) {
        if !self.lease.is_open() && self.lease.has_moved() {
            // A session that has no file keeps what it was granted until the old server has its close.
            self.send_lease_calls(now, out);
            self.end(now, EndCause::FolderGone(None), ops, holds);
        } else if let Err(error) = self.lease.open(term, self.stage == ClientStage::Running) {
            self.not_opened(now, &error, ops, holds);
        }
    }

    #[inline]
    fn send_lease_calls(&mut self, now: Time, out: &mut impl Outlet) {
        while self.lease.has_call(now) && self.server.term().is_some() {
            let (call, message) = self.lease.next_call(now);
            self.server.send(now, CallPurpose::Lease(call), &message, out);
        }
    }

    /// Takes the end of any call. It returns only what a server of ours has answered to an op.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        now: Time,
        tag: CallTag,
        answer: Result<Answer<'a>>,
        ops: &mut Ops,
        holds: &mut Holds,
    ) -> Option<(RequestId, Answer<'a>)> {
        if !self.server.end_call(tag) {
            return None;
        }
        match (tag.purpose, answer) {
            (CallPurpose::Op(id), Ok(answer)) => return Some((id, answer)),
            (_, Err(error)) if matches!(error.kind(), ErrorKind::ServerRestarted | ErrorKind::Standby) => {
                self.set_server(now, None, ops, holds);
            }
            (CallPurpose::Classic(id), answer) => classic::answered(holds, ops, now, id, answer),
            // The server has forgotten this RPC client, idle for so long; a new binding mends that.
            (_, Err(error)) if error.kind() == ErrorKind::Forgotten && !self.lease.is_open() => {
                self.set_server(now, None, ops, holds);
            }
            (CallPurpose::Op(id), Err(error)) => {
                let Op { kind, recipient, .. } = ops.get(id)?;
                // What the server did is unknown, or nobody would hear that a lock is stranded.
                if (error.kind() == ErrorKind::Forgotten && kind.needs_session())
                    || (kind.is_release() && recipient.is_nobody())
                {
                    self.end(now, EndCause::InDoubt(error), ops, holds);
                } else {
                    ops.send_carried_again(now, id);
                    ops.finish(id, Err(error));
                }
            }
            (CallPurpose::Lease(call), answer) => {
                self.lease_answered(now, (call, tag.made_at), answer, ops, holds)
            }
            (CallPurpose::Cancel(id), answer) => match (ops.get(id)?, answer) {
                (_, Ok(Answer { status: OK, .. })) => ops.send_cancel(id),
                (op, answer) if op.kind.needs_session() => self.end(now, EndCause::of(answer), ops, holds),
                _ => {}
            },
            (CallPurpose::Ignore, _) => {}
        }
        None
    }

    #[inline(never)]
    fn lease_answered(
        &mut self,
        now: Time,
        (call, sent_at): (LeaseCall, Time),
        answer: Result<Answer<'_>>,
        ops: &mut Ops,
        holds: &mut Holds,
    ) {
        if call != LeaseCall::Open {
            match self.lease.answered(now, call, sent_at, answer) {
                Ok(Some(recalls)) => return holds.follow_recalls(recalls, now + self.lease.margin(), ops),
                Ok(None) => {}
                Err(cause) => self.end(now, cause, ops, holds),
            }
        } else if let Err(error) = self.lease.opened(now, sent_at, answer) {
            self.not_opened(now, &error, ops, holds);
        }
        holds.records().follow(&self.lease);
        ops.retry();
    }

    fn not_opened(&mut self, now: Time, error: &Error, ops: &mut Ops, holds: &mut Holds) {
        if self.lease.has_moved() {
            self.end(now, EndCause::FolderGone(None), ops, holds);
        } else {
            ops.fail(error, &|op| op.kind.needs_session());
        }
    }

    /// For a new grant, which stays an ordinary one if its word cannot be had.
    pub fn word(&mut self, offer: Offer, token: Token) -> Option<SharedWord> {
        if self.stage == ClientStage::Running { self.lease.word(offer, token) } else { None }
    }

    /// Renews. A session that has been idle for a while is closed instead, so an idle client costs no traffic and
    /// delays no restart.
    pub fn tick(&mut self, now: Time, ops: &mut Ops, holds: &mut Holds) {
        if holds.records().take_was_used() {
            self.lease.mark_used(now);
        }
        if ops.is_empty() && self.lease.is_idle(now) {
            holds.call_in_words();
            if holds.is_empty() {
                self.end(now, EndCause::Unused, ops, holds);
            }
        }
        self.lease.renew_if_due(now);
        self.review_waits(now, ops, holds);
    }

    #[inline(always)]
    pub fn next_deadline(&self, ops: &Ops) -> Time {
        let mut due = self.lease.next_deadline().min(self.ping_at);
        if self.lease.next_close() < due && self.server.binding().is_some() {
            due = self.lease.next_close();
        }
        due.min(self.overdue_at(ops).max(self.next_look))
    }
}

// The end of a session, and a change of server.
impl Leaseholder {
    #[cold]
    pub fn end(&mut self, now: Time, cause: EndCause, ops: &mut Ops, holds: &mut Holds) {
        let (mut close_at, mut lost, mut waits_go_on) = (now, None, false);
        if let EndCause::Unknown(_) = cause {
            holds.call_in_words();
        }
        match cause {
            EndCause::Unused => {}
            EndCause::Closed => {
                self.stage = ClientStage::Closed;
                self.lease.waive_margins();
                ops.fail(&errors::closed(), &|op| !op.kind.is_release());
                for grant in holds.end_all(None, &[]) {
                    // The lab's server has no session whose end would free them.
                    if !self.lease.is_open() {
                        ops.release(now, [grant].into());
                    }
                }
            }
            EndCause::Panicked => {
                let error = Error::from(ErrorKind::Internal);
                return lose(Loss::not_renewed(&error), &error, &|_| true, ops, holds);
            }
            // There is nothing to reclaim and nobody to tell. Others who come by the client's path could be granted
            // the same locks, so its requests go there too.
            EndCause::FolderGone(error) => {
                self.end(now, error.map_or(EndCause::Unused, EndCause::Unknown), ops, holds);
                self.set_server(now, None, ops, holds);
                return self.lease.forget_ended();
            }
            EndCause::Unknown(error) if holds.is_empty() => ops.fail(&error, &|op| op.kind.is_release()),
            EndCause::Unknown(error) | EndCause::InDoubt(error) => {
                lost = Some((Loss::answered(&error), error))
            }
            EndCause::RunOut => {
                // A client that was running would have seen the server's silence first.
                let silence = self.trouble.as_ref().map(Error::to_string);
                waits_go_on = silence.is_some() && self.waits_go_on(holds);
                let loss = Loss::not_renewed(silence.as_deref().unwrap_or("this process was paused"));
                lost = Some((loss.clone(), ErrorKind::Lost.because(loss.to_string())));
            }
        }
        let Some(id) = self.lease.id() else { return };
        if let Some((loss, mut error)) = lost {
            log_later!(Warn, "session {id} is lost: {error}");
            if error.kind() != ErrorKind::Denied {
                error = ErrorKind::Lost.because(error.to_string());
            }
            let fails = |op: &Op| op.kind.needs_session() && !(waits_go_on && op.waits_for_ever());
            lose(loss, &error, &fails, ops, holds);
            close_at = now + self.lease.margin();
        }
        self.lease.end(close_at);
        self.start_over(self.server.binding(), ops);
    }

    /// For a new session or a new server: every call is forgotten, and what is still wanted is asked again.
    fn start_over(&mut self, binding: Option<Binding>, ops: &mut Ops) {
        self.server.set_binding(binding);
        self.lease.detach();
        ops.unsend();
    }

    /// Whatever the old server granted and we did not hear of is not reclaimed, and so is free.
    ///
    /// A binding that follows another must be to another term: within a term, only the old RPC client can tell how
    /// its calls ended. The search never follows a server of ours with a classic one.
    #[cold]
    pub fn set_server(&mut self, now: Time, binding: Option<Binding>, ops: &mut Ops, holds: &mut Holds) {
        if binding.is_none() && self.server.binding().is_none() {
            return;
        }
        let term = binding.and_then(Binding::term);
        assert!(term.is_none() || term != self.server.term(), "bound twice in a term");
        if self.server.is_classic() {
            let error = errors::classic_restart();
            lose(Loss::answered(&error), &error, &Op::was_sent, ops, holds);
        }
        holds.call_in_words();
        self.down_since = if binding.is_some() { Time::NEVER } else { now };
        self.start_over(binding, ops);
        if let Some(term) = term
            && self.lease.is_open()
        {
            self.lease.reclaim(now, term, holds.claims());
        }
    }

    /// Locks in use keep their lease, since other threads may still be working, and requests are still served.
    pub fn wind_down(&mut self) {
        if self.stage == ClientStage::Running {
            self.stage = ClientStage::WindingDown;
        }
    }

    /// Past `Running`: the session has ended, and the server has yet to confirm that.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.stage != ClientStage::Running && !self.lease.is_open() && !self.server.is_quiet()
    }
}

/// Every grant is lost, and these ops fail.
fn lose(loss: Loss, error: &Error, fails: &dyn Fn(&Op) -> bool, ops: &mut Ops, holds: &mut Holds) {
    let failing = ops.iter().filter(|op| fails(op) && op.kind.as_acquire().is_some());
    holds.end_all(Some(loss), &Vec::from_iter(failing.filter_map(|op| op.recipient.thread())));
    ops.fail(error, fails);
}

// A server that is not heard from.
impl Leaseholder {
    /// The driver's word on the bound server's connection.
    #[inline]
    pub fn set_down_since(&mut self, since: Option<Time>, holds: &mut Holds) {
        if since.is_some() {
            // A server that has lost its state may come back and grant them to others.
            holds.call_in_words();
        }
        if self.server.binding().is_some() {
            self.down_since = since.unwrap_or(Time::NEVER);
        }
    }

    /// The driver's word on why the server is not heard from.
    pub fn set_trouble(&mut self, trouble: Option<Error>) {
        self.trouble = trouble;
    }

    /// For a request that has no renewals to show that the server lives.
    pub fn expect_server(&mut self, now: Time) {
        self.ping_at = self.ping_at.min(now + self.lease.margin());
    }

    /// When the server's silence stops being normal; `NEVER` if nothing is expected of it.
    #[inline]
    pub fn overdue_at(&self, ops: &Ops) -> Time {
        let mut at = Time::NEVER;
        if !self.server.is_quiet() {
            at = self.server.silent_since() + SILENT_TOO_LONG.min(self.lease.margin());
        }
        let down_since = self.down_since(ops);
        if down_since != Time::NEVER {
            let is_gone =
                self.server.binding().is_none() || (self.patience.server_leaves && !self.lease.is_open());
            at = at.min(if is_gone { down_since } else { down_since + DOWN_TOO_LONG });
        }
        at
    }

    /// A connection that is down counts only while the server is needed.
    #[inline]
    fn down_since(&self, ops: &Ops) -> Time {
        let is_needed = || !ops.is_empty() || self.lease.needs_server();
        if self.down_since != Time::NEVER && is_needed() { self.down_since } else { Time::NEVER }
    }

    /// Gives up on the requests that a silent server has kept waiting for too long.
    fn review_waits(&mut self, now: Time, ops: &mut Ops, holds: &Holds) {
        self.next_look = now + STALLED_TICK;
        if self.ping_at <= now {
            let is_needed = ops.iter().any(|op| !op.kind.needs_session());
            self.ping_at = if is_needed { now + self.lease.margin() } else { Time::NEVER };
            if is_needed && self.server.term().is_some() && self.server.is_quiet() {
                // It costs a server little, and a standby refuses it.
                ops.add(now, OpKind::Query(Box::new(Message::Condition)), Recipient::Nobody, Time::NEVER);
            }
        }
        if self.server.silent_since().min(self.down_since(ops)) + self.patience.time > now {
            return;
        }
        // While a lease lasts an acquire has hope, and the lease's end decides its fate.
        let (has_lease, waits_go_on) = (self.lease.valid_until() != Time::NEVER, self.waits_go_on(holds));
        let has_hope = |op: &Op| match &op.kind {
            OpKind::Acquire(_) => has_lease || (waits_go_on && op.waits_for_ever()),
            OpKind::Observe(wait) => wait.outlasts_outages(),
            _ => false,
        };
        let is_overdue = |op: &Op| op.started + self.patience.time <= now;
        // What nobody waits for must still release or undo a grant, unless it is a query, such as a ping.
        let can_end = |op: &Op| !op.recipient.is_nobody() || matches!(op.kind, OpKind::Query(_));
        for id in ops.select(&|op| can_end(op) && !has_hope(op) && is_overdue(op)) {
            ops.give_up(now, id);
        }
    }

    /// For acquires with no timeout. A client that holds nothing has nothing to lose, but no wait cures a refusal.
    fn waits_go_on(&self, holds: &Holds) -> bool {
        use ErrorKind::{Limit, ServerRestarted, Standby, Timeout, Unreachable};
        let may_pass =
            |error: &Error| matches!(error.kind(), Unreachable | Timeout | Standby | ServerRestarted | Limit);
        self.patience.waits_out_outages
            && !self.server.is_classic()
            && self.trouble.as_ref().is_none_or(may_pass)
            && !holds.records().any(Grant::is_in_use)
    }
}
