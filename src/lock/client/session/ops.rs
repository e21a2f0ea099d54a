//! The requests that are under way: sending them, timing them out, and handing on their results.
//!
//! ```text
//!     InLine  <--->  Unsent  ------------------------>  Sent  ----->  ended, by its reply
//!                       ^     there is a session         |  ^
//!                       +------ its call is forgotten ---+  +--->  Cancelling, until the cancel is sent
//! ```
//!
//! - An op has one result, and is in flight once at the most.
//! - Ops are sent in the order in which they were asked for, and reach the server in that order. So an
//!   acquire cannot overtake an earlier release, or one that it carries.
//! - A timeout is a cancel: the acquire's own reply then says "held" or "not held".

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use slab::Slab;

use super::calls::{Binding, BoundServer, CallPurpose, Outlet};
use super::errors;
use super::lease::Lease;
use super::op::{Acquiring, Done, OpKind, Recipient, RequestId};
use super::postponed::Postponed;
use crate::limits::{MAX_LOCKS_PER_CALL, MAX_UNCONFIRMED_RELEASES};
use crate::lock::protocol::messages::{Message, Recall, RequestNumber};
use crate::lock::protocol::name::{Grants, Name, Token};
use crate::lock::protocol::terms::{Amendment, Terms};
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// How long the caller waits for the server's word on a cancel.
const CANCEL_TIME: Duration = Duration::from_millis(500);
/// An id is a count of all ops, and below that the op's place. There is room to release every lock at once.
const PLACE_BITS: u32 = 22;

pub type OpResult = (RequestId, Recipient, Result<Done>);

/// Only [`Ops`] changes one.
pub struct Op {
    pub id: RequestId,
    pub kind: OpKind,
    pub recipient: Recipient,
    pub started: Time,
    /// Why the server was asked to end it: `Retry` after a timeout, or `Cancelled`.
    pub cancelled: Option<ErrorKind>,
    stage: OpStage,
    timer: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OpStage {
    /// It waits here, for a lock that this client has or has asked for.
    InLine,
    Unsent,
    Sent,
    Cancelling,
}

impl Op {
    pub fn is_in_line(&self) -> bool {
        self.stage == OpStage::InLine
    }

    pub fn was_sent(&self) -> bool {
        matches!(self.stage, OpStage::Sent | OpStage::Cancelling)
    }

    pub fn can_be_cancelled(&self) -> bool {
        matches!(self.kind, OpKind::Acquire(_) | OpKind::Observe(_)) && !self.recipient.is_nobody()
    }

    pub fn waits_for_ever(&self) -> bool {
        self.is_waiting() && self.timer == Time::NEVER
    }

    /// An acquire that only a grant or its timeout will end.
    fn is_waiting(&self) -> bool {
        self.cancelled.is_none() && self.kind.as_acquire().is_some_and(|acquire| !acquire.is_try())
    }
}

pub struct Ops {
    ops: Slab<Op>,
    count: u64,
    /// Those that may have a message to send. One that cannot go is left out until [`retry`](Self::retry).
    outgoing: Vec<RequestId>,
    /// No timer runs out before this, nor does `resume_at`. Ops that end do not put it off.
    next_timer: Time,
    results: VecDeque<OpResult>,
    postponed: Postponed,
    /// How many are releases.
    releases: usize,
    /// Waits with a lower id are not sent before `resume_at`.
    put_off_below: RequestId,
    resume_at: Time,
}

impl Ops {
    pub fn new(postponed: Postponed) -> Self {
        Self {
            ops: Slab::new(),
            count: 0,
            outgoing: Vec::new(),
            next_timer: Time::NEVER,
            results: VecDeque::new(),
            postponed,
            releases: 0,
            put_off_below: RequestId(0),
            resume_at: Time::NEVER,
        }
    }

    /// One that no op has, above those of all so far.
    pub fn new_id(&mut self) -> RequestId {
        self.count += 1;
        RequestId(self.count << PLACE_BITS)
    }

    #[inline(always)]
    pub fn add(&mut self, now: Time, kind: OpKind, recipient: Recipient, timer: Time) -> RequestId {
        let id = RequestId(self.new_id().0 | self.ops.vacant_key() as u64);
        assert!(place(id) == self.ops.vacant_key(), "there are more ops than a client can hold locks");
        self.outgoing.push(id);
        self.next_timer = self.next_timer.min(timer);
        self.releases += usize::from(matches!(kind, OpKind::Release(_)));
        self.ops.insert(Op {
            id,
            kind,
            recipient,
            stage: OpStage::Unsent,
            started: now,
            timer,
            cancelled: None,
        });
        id
    }

    #[inline]
    pub fn get(&self, id: RequestId) -> Option<&Op> {
        self.ops.get(place(id)).filter(|op| op.id == id)
    }

    /// For an op that is known to be an acquire.
    #[inline]
    pub fn acquire(&self, id: RequestId) -> (&Op, &Acquiring) {
        let op = self.get(id).expect("the acquire has not ended");
        (op, op.kind.as_acquire().expect("the op is an acquire"))
    }

    pub fn len(&self) -> usize {
        self.ops.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Op> {
        self.ops.iter().map(|(_, op)| op)
    }

    /// Oldest first.
    pub fn select(&self, matches: &dyn Fn(&Op) -> bool) -> Vec<RequestId> {
        let mut ids: Vec<_> = self.iter().filter(|op| matches(op)).map(|op| op.id).collect();
        ids.sort_unstable();
        ids
    }

    /// It is not sent until [`ask`](Self::ask).
    pub fn keep_in_line(&mut self, id: RequestId) {
        self.existing(id).stage = OpStage::InLine;
    }

    /// Has an op sent that waited here, or that the server wants asked again.
    pub fn ask(&mut self, id: RequestId) {
        self.existing(id).stage = OpStage::Unsent;
        self.outgoing.push(id);
    }

    pub fn has_outgoing(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Makes the calls that can be made. True if there are others, which need a session.
    #[inline(always)]
    pub fn send(
        &mut self,
        now: Time,
        lease: &mut Lease,
        server: &mut BoundServer,
        out: &mut impl Outlet,
    ) -> bool {
        let (session, mut needs_session) = (lease.attached_id(), false);
        for index in 0..self.outgoing.len() {
            let id = self.outgoing[index];
            let Some(op) = self.ops.get_mut(place(id)).filter(|op| op.id == id) else { continue };
            match (op.stage, server.binding()) {
                (OpStage::InLine | OpStage::Sent, _) => {}
                (OpStage::Cancelling, _) => {
                    op.stage = OpStage::Sent;
                    let (purpose, request) = (CallPurpose::Cancel(id), RequestNumber(id.0));
                    if !op.kind.needs_session() {
                        server.send(now, purpose, &Message::Unobserve { request }, out);
                    } else if let Some(session) = session {
                        server.send(now, purpose, &Message::Cancel { session, request }, out);
                    }
                }
                (_, Some(Binding::Classic { clt, .. })) => {
                    match op.kind.classic_message(clt, op.waits_for_ever()) {
                        Some(message) => {
                            op.stage = OpStage::Sent;
                            server.send(now, CallPurpose::Classic(id), &message, out);
                        }
                        None => self.finish(id, Err(errors::unsupported())),
                    }
                }
                // The end of a session has freed its locks already.
                _ if !lease.is_open() && op.kind.is_release() => self.finish(id, Ok(Done::Released)),
                (_, None) => {}
                _ if id < self.put_off_below && op.is_waiting() => {}
                _ if session.is_none() && op.kind.needs_session() => needs_session = true,
                _ => {
                    op.stage = OpStage::Sent;
                    lease.mark_used(now);
                    if let OpKind::Acquire(acquire) = &mut op.kind {
                        acquire.carry(self.postponed.take_for_acquire(now));
                    }
                    op.kind.write(session.unwrap_or_default(), id, |procedure, arguments, is_prompt| {
                        out(server.begin_call(now, CallPurpose::Op(id), is_prompt), procedure, arguments);
                    });
                }
            }
        }
        self.outgoing.clear();
        needs_session
    }

    /// For when the server, the session or the exit has moved on.
    pub fn retry(&mut self) {
        self.outgoing = self.select(&|op| matches!(op.stage, OpStage::Unsent | OpStage::Cancelling));
    }

    /// Their calls were forgotten. Those that still want an answer will ask again.
    pub fn unsend(&mut self) {
        // What is postponed, or was carried, is free: its session has ended, or will not reclaim it.
        self.postponed.take_all();
        for id in self.select(&Op::was_sent) {
            let op = self.existing(id);
            op.stage = OpStage::Unsent;
            let Some(why) = op.cancelled else { continue };
            let mut error = op.kind.gave_up(why);
            if why == ErrorKind::Retry && op.kind.needs_session() {
                error = errors::in_outage(&error, "the server restarted or stood down meanwhile");
            }
            self.finish(id, Err(error));
        }
        self.retry();
    }

    #[inline]
    pub fn finish(&mut self, id: RequestId, result: Result<Done>) {
        let op = self.ops.remove(place(id));
        assert!(op.id == id, "an op ended twice");
        self.releases -= usize::from(matches!(op.kind, OpKind::Release(_)));
        self.results.push_back((id, op.recipient, result));
    }

    pub fn fail(&mut self, error: &Error, matches: &dyn Fn(&Op) -> bool) {
        for id in self.select(matches) {
            self.finish(id, Err(error.clone()));
        }
    }

    /// Those that have yet to be taken, oldest first. Every op leaves one as it ends, if only for nobody.
    pub fn results(&self) -> &VecDeque<OpResult> {
        &self.results
    }

    #[inline]
    pub fn next_result(&mut self) -> Option<OpResult> {
        self.results.pop_front()
    }

    /// Ends the wait of an acquire or a watch, at once if the server does not know of it.
    pub fn cancel(&mut self, now: Time, id: RequestId, why: ErrorKind) {
        let op = self.existing(id);
        if !op.was_sent() {
            let error = op.kind.gave_up(why);
            self.finish(id, Err(error));
        } else if op.cancelled.is_none() {
            (op.cancelled, op.timer) = (Some(why), now + CANCEL_TIME);
            self.next_timer = self.next_timer.min(now + CANCEL_TIME);
            self.send_cancel(id);
        }
    }

    /// Also when a cancel was answered, and its op was not: the one overtook the other, or that reply is on its way.
    pub fn send_cancel(&mut self, id: RequestId) {
        self.existing(id).stage = OpStage::Cancelling;
        self.outgoing.push(id);
    }

    /// Nobody will have the result: a wait is cancelled, and a grant that comes all the same goes back.
    /// Returns who was to have it.
    pub fn disown(&mut self, now: Time, id: RequestId) -> Recipient {
        let Some(can_be_cancelled) = self.get(id).map(Op::can_be_cancelled) else { return Recipient::Nobody };
        let op = self.existing(id);
        let recipient = mem::replace(&mut op.recipient, Recipient::Nobody);
        if let OpKind::Observe(wait) = &mut op.kind {
            wait.forget_inbox();
        }
        if can_be_cancelled {
            self.cancel(now, id, ErrorKind::Cancelled);
        }
        recipient
    }

    /// The server does not answer. The program gets an error now, and a release or an amendment still completes.
    pub fn give_up(&mut self, now: Time, id: RequestId) {
        let op = self.existing(id);
        let kind = if op.was_sent() { ErrorKind::Timeout } else { ErrorKind::Unreachable };
        let error = match (&op.kind, op.cancelled) {
            (OpKind::Observe(wait), Some(why)) => wait.gave_up(why),
            _ => kind.because("the lock server does not answer"),
        };
        if matches!(op.kind, OpKind::Query(_)) {
            return self.finish(id, Err(error));
        }
        // A late grant could not be given back without the shared hold, so it waits for the server's word.
        if !(op.was_sent() && op.kind.upgrades().is_some()) {
            let recipient = self.disown(now, id);
            self.results.push_back((id, recipient, Err(error)));
        }
    }

    /// Runs the timers. `may_try` says whether an acquire that was never sent can still ask the server.
    pub fn tick(&mut self, now: Time, may_try: &dyn Fn(&Op) -> bool) {
        if self.postponed.due() <= now {
            self.send_postponed(now);
        }
        if self.next_timer > now {
            return;
        }
        if self.resume_at <= now {
            (self.put_off_below, self.resume_at) = (RequestId(0), Time::NEVER);
            self.retry();
        }
        for id in self.select(&|op| op.timer <= now) {
            let op = self.existing(id);
            op.timer = Time::NEVER;
            if !op.was_sent()
                && op.is_waiting()
                && may_try(op)
                && let OpKind::Acquire(acquire) = &mut op.kind
            {
                // The time went on reaching the server, or behind another acquire. Only the server knows whether
                // the lock is free.
                acquire.become_try();
                op.timer = now + CANCEL_TIME;
                self.ask(id);
            } else if op.cancelled.is_some() || (op.stage == OpStage::Unsent && op.kind.needs_session()) {
                self.give_up(now, id);
            } else {
                self.cancel(now, id, ErrorKind::Retry);
            }
        }
        self.next_timer = self.iter().map(|op| op.timer).fold(self.resume_at, Time::min);
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.next_timer.min(self.postponed.due())
    }

    /// A release that nobody waits for.
    pub fn release(&mut self, now: Time, grants: Grants) {
        assert!(grants.len() <= MAX_LOCKS_PER_CALL, "a release grew past what a server takes");
        if !grants.is_empty() {
            self.add(now, OpKind::Release(grants), Recipient::Nobody, Time::NEVER);
        }
    }

    /// Gives back a grant under which nothing was done.
    pub fn decline(&mut self, now: Time, name: Name, token: Token, has_time_limit: bool) {
        if has_time_limit {
            self.add(
                now,
                OpKind::Amend(name, token, Box::new(Amendment::Decline)),
                Recipient::Nobody,
                Time::NEVER,
            );
        } else {
            self.release(now, [(name, token)].into());
        }
    }

    /// Gives back what an acquire was just granted. It ends with the error, or else asks again.
    #[cold]
    pub fn decline_grant(&mut self, now: Time, id: RequestId, token: Token, error: Option<Error>) {
        let (_, acquire) = self.acquire(id);
        let (locks, has_time_limit) =
            (acquire.locks().to_vec(), acquire.terms().is_some_and(Terms::has_time_limit));
        for (name, _) in locks {
            self.decline(now, name, token, has_time_limit);
        }
        match error {
            Some(error) => self.finish(id, Err(error)),
            None => self.ask(id),
        }
    }

    /// For a recall of a grant that the client does not have, and whose reply may be on its way.
    pub fn note_early_recall(&mut self, recall: &Recall) {
        for (_, op) in self.ops.iter_mut().filter(|(_, op)| op.was_sent() && op.kind.wants(&recall.name)) {
            if let OpKind::Acquire(acquire) = &mut op.kind {
                acquire.note_recall(recall);
            }
        }
    }

    pub fn has_room_for_async_release(&self) -> bool {
        self.releases < MAX_UNCONFIRMED_RELEASES
    }

    /// Like [`release`](Self::release), but it may ride with the next acquire.
    pub fn release_async(&mut self, now: Time, grants: Grants, may_postpone: bool) {
        if self.postponed.note_release(now, grants.len()) && may_postpone {
            self.postponed.add(now, grants);
        } else {
            self.send_postponed(now);
            self.release(now, grants);
        }
    }

    pub fn send_postponed(&mut self, now: Time) {
        let grants = self.postponed.take_all();
        self.release(now, grants);
    }

    /// An acquire that waits, or that was refused, confirms nothing. A second copy of a release frees nothing.
    pub fn send_carried_again(&mut self, now: Time, id: RequestId) {
        if let OpKind::Acquire(acquire) = &mut self.existing(id).kind {
            let carried = acquire.take_carried();
            self.release(now, carried);
        }
    }

    /// Whether the server may still count a lock whose release has returned.
    pub fn has_unconfirmed_release(&self) -> bool {
        !self.postponed.is_empty() || self.iter().any(|op| op.kind.is_release() && op.recipient.is_nobody())
    }

    /// Sends every release by itself, and puts off the present waits. Those must not keep the session, and they must
    /// not fail, since their threads still run and might go on without the lock.
    pub fn wind_down(&mut self, now: Time, resume_at: Time) {
        (self.put_off_below, self.resume_at) = (self.new_id(), resume_at);
        self.next_timer = self.next_timer.min(resume_at);
        for id in self.select(&Op::was_sent) {
            self.send_carried_again(now, id);
        }
        self.send_postponed(now);
    }

    pub fn need_session(&self) -> bool {
        self.iter().any(|op| op.kind.needs_session() && !(op.id < self.put_off_below && op.is_waiting()))
    }

    fn existing(&mut self, id: RequestId) -> &mut Op {
        self.ops.get_mut(place(id)).filter(|op| op.id == id).expect("the op has not ended")
    }
}

fn place(id: RequestId) -> usize {
    (id.0 & ((1 << PLACE_BITS) - 1)) as usize
}
