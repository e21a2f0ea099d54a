//! The lock client as a state machine. The program's requests, the server's replies and the time go in.
//! After each input the driver calls [`ClientSession::advance`], which sends, and takes the callbacks and results.
//!
//! ```text
//!     acquire  --->  an op  --- advance --->  its call  --- receive --->  granted: a grant in the lock's record
//!     release  --->  the use ends; if the grant is not kept, an op  --- advance --->  its call
//! ```
//!
//! This file is that plain path, and [`leased`] is the lease's. The invariants of both are at the top of that one.

// The parts, each above those that use it.
mod classic;
pub mod errors;
mod losses;
mod op;
mod postponed;
mod uses;

mod grant;
mod record;
mod records;

mod calls;
mod lease;
mod requests;

mod ops;

mod holds;
mod outage;

mod leased;

// What the plain path calls.
pub mod amendments;
mod cache;
mod leaders;
mod words;

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use self::cache::Cache;
pub use self::calls::{Binding, Tag};
use self::calls::{CallPurpose, Outlet};
pub use self::grant::Grant;
use self::grant::Released;
use self::holds::Holds;
pub use self::holds::{Callback, DueCallback};
pub use self::leaders::Watch;
pub use self::lease::EndCause;
use self::lease::Lease;
use self::leased::ClientStage;
pub use self::leased::Leased;
pub use self::losses::{Loss, LossCause};
use self::op::{Acquiring, Op, OpKind, OpStage};
pub use self::op::{Done, Recipient, RequestId};
use self::ops::{OpResult, Ops, TRY_TIME};
use self::outage::Outage;
pub use self::outage::Patience;
pub use self::postponed::Postponed;
pub use self::records::{LockRecords, Lookup};
pub use self::uses::{Asker, Waiting};
use self::words::WordSource;
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::protocol::messages::{Granted, IOERR, Message, OK, Profile, RETRY};
use crate::lock::protocol::name::{Grants, Mode, Name, Token, check_names, copy_of};
use crate::lock::protocol::session_file::ClientFolder;
use crate::lock::protocol::terms::Terms;
use crate::lock::protocol::word::WordInbox;
use crate::rpc::protocol::wire::Answer;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Default)]
pub struct SessionOptions {
    pub patience: Patience,
    pub releases_async: bool,
    /// The program acts as one owner: it releases nothing while any of its acquires waits.
    pub fails_on_deadlock: bool,
}

pub struct ClientSession {
    pub leased: Leased,
    cache: Cache,
    words: WordSource,
    options: SessionOptions,
}

/// What is left of a release once the program's use has ended.
#[derive(Default)]
pub struct Release {
    /// To wait for.
    pub request: Option<RequestId>,
    /// To pass to the return callback, and then to [`ClientSession::give_back`].
    pub to_flush: Grants,
    pub loss: Option<Error>,
}

impl ClientSession {
    pub fn new(
        now: Time,
        profile: Profile,
        folder: Option<Arc<dyn ClientFolder>>,
        inbox: Option<WordInbox>,
        options: SessionOptions,
        postponed: Postponed,
    ) -> Self {
        let holds = Holds::new(profile.cache || folder.is_some() || inbox.is_some());
        let (cache, outage) = (Cache::new(profile.cache), Outage::new(now, options.patience));
        let leased = Leased::new(now, Ops::new(postponed), holds, Lease::new(profile, folder), outage);
        Self { leased, cache, words: WordSource::new(inbox), options }
    }

    /// A timeout of zero tries, and `Duration::MAX` waits for ever. With terms it always goes to the server.
    #[inline]
    pub fn acquire(
        &mut self,
        now: Time,
        locks: &[(Name, Mode)],
        mut terms: Option<Box<Terms>>,
        timeout: Duration,
        to: Recipient,
    ) -> Result<RequestId> {
        let Leased { holds, lease, .. } = self.leased.check(now);
        check_names(locks.iter().map(|(name, _)| name))?;
        let is_try = timeout.is_zero();
        if let ([lock], None) = (locks, &terms) {
            let kept = match self.cache.is_on() {
                true => cache::take(holds, lock, to.waiting(), is_try),
                false => words::take(holds, lease, now, lock, to.waiting()).map(Ok),
            };
            if let Some(result) = kept {
                return Ok(self.leased.ops.add_finished(to, result.map(Done::Token)));
            }
        }
        self.check_room()?;
        if self.options.fails_on_deadlock {
            terms.get_or_insert_default().fails_on_deadlock = true;
        }
        if let Some(terms) = &terms {
            terms.check(locks)?;
        }
        let acquire = Acquiring { locks: copy_of(locks), terms, is_try, is_in_line: false, in_flight: None };
        if self.leased.calls.is_classic() {
            classic::lock_id(&acquire, timeout != Duration::MAX || to.thread().is_none())?;
        }
        let patience = if is_try { TRY_TIME } else { timeout };
        let timer = if patience == Duration::MAX { Time::NEVER } else { now + patience };
        let id = self.leased.ops.add(now, OpKind::Acquire(acquire), to, timer);
        if self.cache.is_on() {
            self.cache.join_line(&mut self.leased.holds, &mut self.leased.ops, id);
        }
        Ok(id)
    }

    /// The last step after any input: sends whatever now can go. Each call's end goes to [`Self::receive`].
    #[inline]
    pub fn advance(&mut self, now: Time, out: &mut impl Outlet) {
        loop {
            if self.cache.has_lines() {
                self.cache.serve_lines(&mut self.leased.holds, &mut self.leased.ops);
            }
            self.leased.end_if_done(now);
            if !self.leased.ops.has_outgoing() {
                return self.leased.send_the_rest(now, out);
            }
            self.leased.send_ops(now, out);
        }
    }

    pub fn receive(&mut self, now: Time, tag: Tag, answer: Result<Answer<'_>>) {
        let leased = self.leased.check(now);
        let Some((purpose, sent_at)) = leased.calls.finish(tag) else { return };
        match (purpose, answer) {
            (_, Err(error)) if matches!(error.kind(), ErrorKind::ServerRestarted | ErrorKind::Standby) => {
                leased.disconnect(now);
            }
            (CallPurpose::Op(id), Ok(answer)) => self.op_answered(now, id, answer),
            (CallPurpose::Op(id), Err(error)) => leased.op_failed(now, id, error),
            (CallPurpose::Classic(id), answer) => {
                classic::answered(&mut leased.holds, &mut leased.ops, now, id, answer);
            }
            (CallPurpose::Lease(call), answer) => leased.lease_answered(now, (call, sent_at), answer),
            (CallPurpose::Cancel(id), Ok(Answer { status: OK, .. })) => leased.ops.cancel_again(id),
            (CallPurpose::Cancel(id), _) if leased.ops.get(id).is_none_or(|op| !op.needs_session()) => {}
            (CallPurpose::Cancel(_), Ok(answer)) => leased.end(now, EndCause::of_status(answer.status)),
            (CallPurpose::Cancel(_), Err(error)) => leased.end(now, EndCause::InDoubt(error)),
            (CallPurpose::Ignore, _) => {}
        }
    }

    fn op_answered(&mut self, now: Time, id: RequestId, Answer { status, body }: Answer<'_>) {
        let Leased { ops, holds, lease, .. } = &mut self.leased;
        let Some(op) = ops.get(id) else { return };
        let has_moved = op.as_acquire().is_some() && words::has_moved(holds, lease, now);
        let result = match (&op.kind, status) {
            _ if has_moved && holds.is_empty() => return self.leased.leave_server(now, EndCause::Unused),
            (OpKind::Acquire(_), OK) => return self.granted(now, id, body, has_moved),
            (OpKind::Release(_) | OpKind::Amend(..), OK) => Ok(Done::Released),
            (OpKind::Query(_), _) => Ok(Done::Answer { status, body: body.into() }),
            (OpKind::Acquire(_), RETRY) => Err(op.refusal(body)),
            (OpKind::Amend(name, token, _), IOERR) => Err(holds.losses().error(name, Some(*token))),
            (OpKind::Observe(_), RETRY) => match op.cancelled {
                Some(why) => Err(op.gave_up(why)),
                None => return ops.ask(id),
            },
            (OpKind::Observe(observe), _) => observe.answered(status, body),
            _ => return self.leased.end(now, EndCause::of_status(status)),
        };
        ops.finish(id, result);
    }

    #[inline]
    fn granted(&mut self, now: Time, id: RequestId, body: &[u8], has_moved: bool) {
        let stage = self.leased.stage();
        let Leased { ops, holds, lease, .. } = &mut self.leased;
        let op = ops.get(id).expect("the op was just answered");
        let acquire = op.as_acquire().expect("only an acquire is granted");
        let (Granted { token, cached }, offer, slots) = match acquire.decode_grant(body) {
            Ok(grant) => grant,
            Err(error) => return self.leased.end(now, EndCause::InDoubt(error)),
        };
        if op.upgrades().is_some() {
            return amendments::upgraded(&mut self.leased, now, id, token);
        }
        // This process was stopped when its turn came, so others may have gone first.
        if lease.file().is_some_and(|file| !file.accept(token)) {
            let gave_up = op.cancelled.map(|why| op.gave_up(why));
            return ops.decline_grant(now, id, token, gave_up);
        }
        let broken = acquire.recalls_of(token).find(|recall| recall.broken);
        if broken.is_some() || has_moved || op.recipient.is_nobody() {
            let error = broken.map_or_else(errors::moved, |it| holds.losses().error(&it.name, Some(token)));
            return ops.decline_grant(now, id, token, Some(error));
        }
        for (index, (name, mode)) in acquire.locks.iter().enumerate() {
            let mut grant = Grant::new(token, *mode, op.recipient.waiting(), acquire.extras(index, &slots));
            if let (Some(offer), ClientStage::Running) = (offer, stage) {
                self.words.accept(holds, lease, offer, &mut grant);
            }
            if cached {
                let is_recalled = acquire.recalls_of(token).any(|recall| recall.name == *name);
                self.cache.add(holds, name, grant, is_recalled);
            } else {
                holds.add(name, grant);
            }
        }
        ops.finish(id, Ok(Done::Token(token)));
    }

    /// Ends the program's use of these locks. If any is not held, nothing changes.
    #[inline]
    pub fn release(&mut self, now: Time, names: &[Name], asker: Asker, to: Recipient) -> Result<Release> {
        let holds = &mut self.leased.check(now).holds;
        if names.len() != 1 {
            holds.check_all_held(names, asker)?;
        }
        let (mut release, mut free) = (Release::default(), Grants::new());
        for name in names {
            match holds.release(name, asker, holds.flushes()) {
                Some(Released::Free(token)) => free.push((name.clone(), token)),
                Some(Released::NeedsFlush(token)) => release.to_flush.push((name.clone(), token)),
                Some(Released::Stays) => {}
                Some(Released::Lost(token)) => release.loss = Some(holds.losses().error(name, Some(token))),
                None if names.len() == 1 => return Err(errors::not_held(name)),
                None => release.loss = Some(holds.losses().error(name, asker.token)),
            }
        }
        if !free.is_empty() {
            release.request = self.send_release(now, free, to);
        }
        Ok(release)
    }

    /// For grants whose callback has run; there is at least one. An error if all were lost meanwhile.
    pub fn give_back(
        &mut self,
        now: Time,
        grants: &[(Name, Token)],
        to: Recipient,
    ) -> Result<Option<RequestId>> {
        let Leased { ops, holds, .. } = self.leased.check(now);
        let mut free = Grants::new();
        for (name, token) in grants {
            let Some(successor) = holds.give_back(name, *token) else { continue };
            free.push((name.clone(), *token));
            if let Some(successor) = successor {
                ops.release(now, [(name.clone(), successor)].into());
            }
        }
        if free.is_empty() {
            return Err(holds.losses().error(&grants[0].0, Some(grants[0].1)));
        }
        Ok(self.send_release(now, free, to))
    }

    /// For a grant whose callback the releasing thread does not run.
    pub fn flush_and_give_back(&mut self, name: Name, token: Token) {
        self.leased.holds.notify(Callback::Return, name, token, true);
    }

    #[inline(always)]
    fn send_release(&mut self, now: Time, grants: Grants, to: Recipient) -> Option<RequestId> {
        if self.releases_async() && !to.is_nobody() {
            self.leased.ops.release_async(now, grants, self.leased.lease.attached_id().is_some());
            return None;
        }
        Some(self.leased.ops.add(now, OpKind::Release(grants), to, Time::NEVER))
    }

    /// Nothing would see a release through once the process is exiting, and only a classic server's answer
    /// shows that it has not restarted.
    fn releases_async(&self) -> bool {
        self.options.releases_async
            && self.leased.stage() == ClientStage::Running
            && !self.leased.calls.is_classic()
            && self.leased.ops.has_room_for_async_release()
    }

    /// The token check.
    pub fn check(&mut self, now: Time, name: &Name, asker: Asker) -> Result<Token> {
        self.leased.check(now).holds.check(name, asker)
    }

    pub fn cancel(&mut self, now: Time, id: RequestId) -> Result<()> {
        if !self.leased.check(now).ops.get(id).is_some_and(Op::can_be_cancelled) {
            return Err(ErrorKind::NotFound.because("that request is not waiting"));
        }
        self.leased.check_extended()?;
        self.leased.ops.cancel(now, id, ErrorKind::Cancelled);
        Ok(())
    }

    /// False if none of them was waiting.
    pub fn cancel_each(&mut self, now: Time, matches: &dyn Fn(&Op) -> bool) -> bool {
        let mut was_waiting = false;
        for id in self.leased.ops.select(matches) {
            was_waiting |= self.cancel(now, id).is_ok();
        }
        was_waiting
    }

    /// See [`Ops::disown`].
    pub fn disown(&mut self, now: Time, id: RequestId) -> Recipient {
        self.leased.check(now).ops.disown(now, id)
    }

    pub fn query(&mut self, now: Time, message: Message, to: Recipient) -> Result<RequestId> {
        self.ask(now, (OpKind::Query(Box::new(message)), Duration::MAX), to)
    }

    pub fn observe(
        &mut self,
        now: Time,
        watch: &Watch,
        timeout: Duration,
        to: Recipient,
    ) -> Result<RequestId> {
        self.leased.check_extended()?;
        self.ask(now, watch.next_wait(timeout)?, to)
    }

    /// For what needs no session.
    fn ask(&mut self, now: Time, (kind, timeout): (OpKind, Duration), to: Recipient) -> Result<RequestId> {
        self.check_room()?;
        self.leased.ops.send_postponed(now, Time::NEVER);
        self.leased.expect_server(now);
        Ok(self.leased.ops.add(now, kind, to, now + timeout))
    }

    #[inline]
    fn check_room(&self) -> Result<()> {
        match self.leased.ops.len() {
            _ if self.leased.stage() == ClientStage::Closed => Err(errors::closed()),
            MAX_WAITERS_PER_CLIENT.. => Err(errors::too_many_requests()),
            _ => Ok(()),
        }
    }

    pub fn tick(&mut self, now: Time) {
        self.leased.check(now).ops.send_postponed(now, now);
        self.leased.renew_if_due(now);
        while let Some(grant) = self.leased.holds.next_overdue_break(now) {
            let _ = self.give_back(now, &[grant], Recipient::Nobody);
        }
        let Leased { ops, holds, calls, .. } = &mut self.leased;
        for id in ops.take_timed_out(now) {
            match ops.get(id).expect("a timer ends with its op").stage {
                OpStage::InLine => cache::time_out(holds, ops, now, id),
                _ => ops.time_out(now, id, calls.binding().is_some()),
            }
        }
        self.leased.review_waits(now);
    }

    /// Sends back every cached lock that is idle, and caches no more. Returns the grants that are in use.
    pub fn stop_caching(&mut self) -> Vec<(Name, Token)> {
        self.cache.stop(&mut self.leased.holds);
        self.leased.holds.in_use()
    }

    pub fn begin_exit(&mut self, now: Time) {
        self.leased.begin_exit(now);
        self.cache.stop(&mut self.leased.holds);
    }
}

// What the driver takes out, and what it may look at.
impl ClientSession {
    pub fn expect(&mut self, callback: Callback) {
        self.leased.holds.expect(callback);
    }

    #[inline]
    pub fn next_callback(&mut self) -> Option<DueCallback> {
        self.leased.holds.next_callback()
    }

    #[inline]
    pub fn next_result(&mut self) -> Option<OpResult> {
        self.leased.ops.next_result()
    }

    pub fn new_id(&mut self, now: Time) -> RequestId {
        self.leased.check(now).ops.new_id()
    }

    pub fn ops(&self) -> &Ops {
        &self.leased.ops
    }

    pub fn holds(&self) -> &Holds {
        &self.leased.holds
    }

    pub fn lease(&self) -> &Lease {
        &self.leased.lease
    }
}

#[cfg(test)]
impl ClientSession {
    /// It remembers nothing but idle cached locks.
    pub fn is_at_rest(&self) -> bool {
        let Leased { ops, holds, .. } = &self.leased;
        ops.is_empty() && !ops.has_unconfirmed_release() && holds.is_at_rest()
    }

    /// That of the open session, and until when it is valid.
    pub fn id(&self) -> Option<(crate::lock::protocol::messages::SessionId, Time)> {
        Some((self.leased.lease.id()?, self.leased.lease.valid_until()))
    }

    /// Advances, and returns each call with its procedure and arguments.
    pub fn take_calls(&mut self, now: Time) -> Vec<(Tag, u32, Vec<u8>)> {
        let mut calls = Vec::new();
        self.advance(now, &mut |tag, procedure, arguments: &dyn crate::rpc::Encode| {
            let mut bytes = Vec::new();
            arguments.encode(&mut bytes);
            calls.push((tag, procedure, bytes));
        });
        calls
    }
}
