//! The requests that are under way: sending them, timing them out, and handing on their results.
//!
//! ```text
//!     InLine  ---->  Unsent  ------------------------>  Sent  ----->  ended, by its reply
//!                       ^     there is a session          |
//!                       +------ its call is forgotten ----+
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

use super::calls::{Binding, CallPurpose, Outlet, SessionCalls};
use super::lease::Lease;
use super::op::{Done, Op, OpKind, OpStage, Recipient, RequestId};
use super::postponed::Postponed;
use super::requests::{send_cancel, send_op};
use super::{classic, errors};
use crate::limits::{MAX_LOCKS_PER_CALL, MAX_UNCONFIRMED_RELEASES};
use crate::lock::protocol::messages::Recall;
use crate::lock::protocol::name::{Grants, Name, Token};
use crate::lock::protocol::terms::Amendment;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// How long a try waits for a session to open, or for a cached lock to come back.
pub const TRY_TIME: Duration = Duration::from_millis(1500);
/// How long the caller waits for the server's word on a cancel.
const CANCEL_TIME: Duration = Duration::from_millis(500);
/// An id is a count of all ops, and below that the op's place. There is room to release every lock at once.
const PLACE_BITS: u32 = 22;

pub type OpResult = (RequestId, Recipient, Result<Done>);

pub struct Ops {
    ops: Slab<Op>,
    count: u64,
    /// Those that have a message to send, which for one that was sent is its cancel. Some have ended since.
    outgoing: Vec<RequestId>,
    /// Those that wait for a server or a session.
    deferred: Vec<RequestId>,
    /// No timer runs out before this. Ops that end do not put it off.
    next_timer: Time,
    results: VecDeque<OpResult>,
    /// Acquires that have ended, and still have a place in the line for this lock.
    left_lines: Vec<(Name, RequestId)>,
    postponed: Postponed,
    /// How many releases have nobody to tell.
    unconfirmed: usize,
    /// Waits with a lower id are not sent.
    put_off_below: RequestId,
}

impl Ops {
    pub fn new(postponed: Postponed) -> Self {
        Self {
            ops: Slab::new(),
            count: 0,
            outgoing: Vec::new(),
            deferred: Vec::new(),
            next_timer: Time::NEVER,
            results: VecDeque::new(),
            left_lines: Vec::new(),
            postponed,
            unconfirmed: 0,
            put_off_below: RequestId(0),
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
        let op = Op { id, kind, recipient, stage: OpStage::Unsent, started: now, timer, cancelled: None };
        self.unconfirmed += usize::from(is_unconfirmed(&op));
        self.ops.insert(op);
        id
    }

    /// For a request that has ended before it needed a record.
    pub fn add_finished(&mut self, recipient: Recipient, result: Result<Done>) -> RequestId {
        let id = self.new_id();
        self.report(id, recipient, result);
        id
    }

    #[inline]
    pub fn get(&self, id: RequestId) -> Option<&Op> {
        self.ops.get(place(id)).filter(|op| op.id == id)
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

    /// The acquire that was just added is not sent until [`ask`](Self::ask).
    pub fn keep_in_line(&mut self, id: RequestId) {
        assert_eq!(self.outgoing.pop(), Some(id), "an acquire joined its line late");
        let op = self.existing(id);
        if let OpKind::Acquire(acquire) = &mut op.kind {
            (op.stage, acquire.is_in_line) = (OpStage::InLine, true);
        }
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
        calls: &mut SessionCalls,
        out: &mut impl Outlet,
    ) -> bool {
        let (session, mut needs_session) = (lease.attached_id(), false);
        for index in 0..self.outgoing.len() {
            let id = self.outgoing[index];
            let Some(op) = self.ops.get_mut(place(id)).filter(|op| op.id == id) else { continue };
            if op.was_sent() {
                send_cancel(now, op, session, calls, out);
                continue;
            }
            match calls.binding() {
                Some(Binding::Classic { clt, .. }) => match classic::message(op, clt) {
                    Ok(message) => {
                        op.stage = OpStage::Sent;
                        calls.send(now, CallPurpose::Classic(id), &message, out);
                    }
                    Err(error) => self.finish(id, Err(error)),
                },
                // The end of a session has freed its locks already.
                _ if !lease.is_open() && op.is_release() => self.finish(id, Ok(Done::Released)),
                None => self.deferred.push(id),
                Some(_) if id < self.put_off_below && op.is_waiting() => self.deferred.push(id),
                Some(_) if session.is_none() && op.needs_session() => {
                    self.deferred.push(id);
                    needs_session = true;
                }
                Some(_) => {
                    lease.mark_used(now);
                    send_op(now, op, session.unwrap_or_default(), &mut self.postponed, calls, out);
                }
            }
        }
        self.outgoing.clear();
        needs_session
    }

    /// For when the server, the session or the exit has moved on.
    pub fn retry_deferred(&mut self) {
        self.deferred.sort_unstable();
        self.deferred.append(&mut self.outgoing);
        mem::swap(&mut self.deferred, &mut self.outgoing);
    }

    /// Their calls were forgotten. Those that still want an answer will ask again.
    pub fn unsend(&mut self) {
        // What is postponed, or was carried, is free: its session has ended, or will not reclaim it.
        self.postponed.take_all();
        for id in self.select(&Op::was_sent) {
            let op = self.existing(id);
            op.stage = OpStage::Unsent;
            let Some(why) = op.cancelled else {
                self.deferred.push(id);
                continue;
            };
            let mut error = op.gave_up(why);
            if why == ErrorKind::Retry && op.needs_session() {
                error = errors::in_outage(&error, "the server restarted or stood down meanwhile");
            }
            self.finish(id, Err(error));
        }
        self.retry_deferred();
    }

    /// Does nothing if the op has ended.
    #[inline]
    pub fn finish(&mut self, id: RequestId, result: Result<Done>) {
        if self.get(id).is_none() {
            return;
        }
        let op = self.ops.remove(place(id));
        self.unconfirmed -= usize::from(is_unconfirmed(&op));
        if let OpKind::Acquire(acquire) = &op.kind
            && acquire.is_in_line
        {
            self.left_lines.push((acquire.locks[0].0.clone(), id));
        }
        self.report(id, op.recipient, result);
    }

    pub fn fail(&mut self, error: &Error, matches: &dyn Fn(&Op) -> bool) {
        for id in self.select(matches) {
            self.finish(id, Err(error.clone()));
        }
    }

    #[inline(always)]
    fn report(&mut self, id: RequestId, recipient: Recipient, result: Result<Done>) {
        if !recipient.is_nobody() {
            self.results.push_back((id, recipient, result));
        }
    }

    #[inline]
    pub fn next_result(&mut self) -> Option<OpResult> {
        self.results.pop_front()
    }

    pub fn next_to_leave_its_line(&mut self) -> Option<(Name, RequestId)> {
        self.left_lines.pop()
    }

    /// Ends the wait of an acquire or a watch, at once if the server does not know of it.
    pub fn cancel(&mut self, now: Time, id: RequestId, why: ErrorKind) {
        let op = self.existing(id);
        if !op.was_sent() {
            let error = op.gave_up(why);
            self.finish(id, Err(error));
        } else if op.cancelled.is_none() {
            op.cancelled = Some(why);
            self.set_timer(id, now + CANCEL_TIME);
            self.outgoing.push(id);
        }
    }

    /// A cancel was answered, and its op was not: the one overtook the other, or that reply is on its way.
    pub fn cancel_again(&mut self, id: RequestId) {
        if self.get(id).is_some() {
            self.outgoing.push(id);
        }
    }

    /// Nobody will have the result: a wait is cancelled, and a grant that comes all the same goes back.
    /// Returns who was to have it.
    pub fn disown(&mut self, now: Time, id: RequestId) -> Recipient {
        let Some(op) = self.ops.get_mut(place(id)).filter(|op| op.id == id) else { return Recipient::Nobody };
        let can_be_cancelled = op.can_be_cancelled();
        let recipient = mem::replace(&mut op.recipient, Recipient::Nobody);
        self.unconfirmed += usize::from(op.is_release() && !recipient.is_nobody());
        if let OpKind::Observe(observe) = &mut op.kind {
            observe.forget_inbox();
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
            (OpKind::Observe(_), Some(why)) => op.gave_up(why),
            _ => kind.because("the lock server does not answer"),
        };
        if matches!(op.kind, OpKind::Query(_)) {
            return self.finish(id, Err(error));
        }
        // A late grant could not be given back without the shared hold, so it waits for the server's word.
        if !(op.was_sent() && op.upgrades().is_some()) {
            let recipient = self.disown(now, id);
            self.report(id, recipient, Err(error));
        }
    }

    /// The ops whose timers have run out. Those timers are cleared.
    pub fn take_timed_out(&mut self, now: Time) -> Vec<RequestId> {
        if self.next_timer > now {
            return Vec::new();
        }
        let timed_out = self.select(&|op| op.timer <= now);
        for &id in &timed_out {
            self.existing(id).timer = Time::NEVER;
        }
        self.next_timer = self.iter().map(|op| op.timer).min().unwrap_or(Time::NEVER);
        timed_out
    }

    pub fn time_out(&mut self, now: Time, id: RequestId, has_server: bool) {
        let op = self.existing(id);
        if op.cancelled.is_some() {
            self.give_up(now, id);
        } else if op.stage != OpStage::Unsent || !op.needs_session() {
            self.cancel(now, id, ErrorKind::Retry);
        } else if op.is_waiting() && has_server {
            // The time went on reaching the server, so the lock has yet to be asked for.
            self.make_last_try(now, id);
        } else {
            self.give_up(now, id);
        }
    }

    pub fn make_last_try(&mut self, now: Time, id: RequestId) {
        if let OpKind::Acquire(acquire) = &mut self.existing(id).kind {
            acquire.is_try = true;
        }
        self.set_timer(id, now + CANCEL_TIME);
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

    /// Gives back what an acquire was just granted. It ends with the error, or else asks again.
    #[cold]
    pub fn decline_grant(&mut self, now: Time, id: RequestId, token: Token, error: Option<Error>) {
        let acquire = self.get(id).and_then(Op::as_acquire).expect("an acquire was just granted");
        let has_time_limit = acquire.has_time_limit();
        for (name, _) in acquire.locks.clone() {
            self.decline(now, name, token, has_time_limit);
        }
        match error {
            Some(error) => self.finish(id, Err(error)),
            None => self.ask(id),
        }
    }

    /// For a recall of a grant that the client does not have, and whose reply may be on its way.
    pub fn note_early_recall(&mut self, recall: &Recall) {
        for (_, op) in self.ops.iter_mut().filter(|(_, op)| op.was_sent() && op.wants(&recall.name)) {
            if let OpKind::Acquire(acquire) = &mut op.kind {
                acquire.in_flight.get_or_insert_default().recalls.push(recall.clone());
            }
        }
    }

    /// Gives back a grant under which nothing was done.
    #[inline(never)]
    pub fn decline(&mut self, now: Time, name: Name, token: Token, has_time_limit: bool) {
        if has_time_limit {
            let kind = OpKind::Amend(name, token, Box::new(Amendment::Decline));
            self.add(now, kind, Recipient::Nobody, Time::NEVER);
        } else {
            self.release(now, [(name, token)].into());
        }
    }

    pub fn has_room_for_async_release(&self) -> bool {
        self.unconfirmed < MAX_UNCONFIRMED_RELEASES
    }

    /// Like [`release`](Self::release), but it may ride with the next acquire.
    pub fn release_async(&mut self, now: Time, grants: Grants, may_postpone: bool) {
        if self.postponed.note_release(now, grants.len()) && may_postpone {
            self.postponed.add(now, grants);
        } else {
            self.send_postponed(now, Time::NEVER);
            self.release(now, grants);
        }
    }

    /// If they are due by this time.
    pub fn send_postponed(&mut self, now: Time, due_by: Time) {
        if self.postponed.due() <= due_by {
            let grants = self.postponed.take_all();
            self.release(now, grants);
        }
    }

    /// An acquire that waits, or that was refused, confirms nothing. A second copy of a release frees nothing.
    pub fn send_carried_again(&mut self, now: Time, id: RequestId) {
        if let OpKind::Acquire(acquire) = &mut self.existing(id).kind
            && let Some(in_flight) = &mut acquire.in_flight
        {
            let carried = mem::take(&mut in_flight.carried);
            self.release(now, carried);
        }
    }

    /// Whether the server may still count a lock that the program has released.
    pub fn has_unconfirmed_release(&self) -> bool {
        !self.postponed.is_empty() || self.unconfirmed > 0
    }

    /// For an exit. The present waits must not keep the session, and they must not fail, since their threads
    /// still run and might go on without the lock. So they ask again only if the process lives on.
    pub fn put_off_waits(&mut self, put_off: bool) {
        self.put_off_below = if put_off { self.new_id() } else { RequestId(0) };
    }

    pub fn need_session(&self) -> bool {
        self.iter().any(|op| op.needs_session() && !(op.id < self.put_off_below && op.is_waiting()))
    }

    fn set_timer(&mut self, id: RequestId, at: Time) {
        self.existing(id).timer = at;
        self.next_timer = self.next_timer.min(at);
    }

    fn existing(&mut self, id: RequestId) -> &mut Op {
        self.ops.get_mut(place(id)).filter(|op| op.id == id).expect("the op has not ended")
    }
}

fn place(id: RequestId) -> usize {
    (id.0 & ((1 << PLACE_BITS) - 1)) as usize
}

fn is_unconfirmed(op: &Op) -> bool {
    op.recipient.is_nobody() && op.is_release()
}
