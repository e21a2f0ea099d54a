//! The lock client as a state machine. The program's requests, the server's replies and the time go in.
//! After each input the driver calls [`ClientSession::advance`], which sends, and takes the callbacks and results.
//!
//! ```text
//!     acquire  --->  an op  --- advance --->  its call  --- receive --->  granted: a grant in the lock's record
//!     release  --->  the use ends; if the grant is not kept, an op  --- advance --->  its call
//! ```
//!
//! This file is that plain path. It joins the [`Ops`] that are under way, the [`Holds`] that they bring, and the
//! [`Leaseholder`] on whose session both depend. What the client believes it holds is never more than the server
//! has for it.

// The parts, each above those that use it.
pub mod errors;
mod leaders;
mod losses;
mod postponed;
mod uses;

mod grant;
mod lease;
mod op;

mod calls;
mod record;
mod records;

mod ops;

mod holds;

mod amendments;
mod classic;
mod kept;
mod leaseholder;

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use self::amendments::GrantRef;
use self::calls::Outlet;
pub use self::calls::{Binding, BoundServer, CallTag};
pub use self::grant::Grant;
use self::grant::Released;
use self::holds::Holds;
pub use self::holds::{Callback, DueCallback};
use self::kept::KeptGrants;
pub use self::leaders::Watch;
pub use self::lease::EndCause;
use self::lease::Lease;
pub use self::leaseholder::Patience;
use self::leaseholder::{ClientStage, Leaseholder};
pub use self::losses::{Loss, LossCause};
use self::op::{Acquiring, OpKind};
pub use self::op::{Done, Recipient, RequestId};
pub use self::ops::Op;
use self::ops::{OpResult, Ops};
pub use self::postponed::Postponed;
pub use self::records::{LockRecords, Lookup};
pub use self::uses::{Asker, Waiting};
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::protocol::messages::{Granted, IOERR, Message, OK, Profile, RETRY};
use crate::lock::protocol::name::{Grants, Mode, Name, Token, check_names, copy_of};
use crate::lock::protocol::session_file::ClientFolder;
use crate::lock::protocol::terms::{Amendment, Terms};
use crate::lock::protocol::word::WordInbox;
use crate::rpc::protocol::wire::Answer;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// How long a try waits for a session to open, or for a cached lock to come back.
const TRY_TIME: Duration = Duration::from_millis(1500);

#[derive(Clone, Default)]
pub struct SessionOptions {
    pub profile: Profile,
    pub folder: Option<Arc<dyn ClientFolder>>,
    /// Each session has a file in that folder.
    pub has_files: bool,
    pub patience: Patience,
    pub releases_async: bool,
    /// The program acts as one owner: it releases nothing while any of its acquires waits.
    pub fails_on_deadlock: bool,
}

pub struct ClientSession {
    ops: Ops,
    holds: Holds,
    holder: Leaseholder,
    kept: KeptGrants,
    releases_async: bool,
    fails_on_deadlock: bool,
}

/// What is left of a release once the program's use has ended.
#[derive(Default)]
pub struct Releasing {
    /// To wait for.
    pub request: Option<RequestId>,
    /// For the waiting thread to pass to the return callback, and then to [`ClientSession::give_back`].
    pub to_flush: Grants,
    pub loss: Option<Error>,
}

impl ClientSession {
    pub fn new(now: Time, options: SessionOptions, inbox: Option<WordInbox>, postponed: Postponed) -> Self {
        let SessionOptions { profile, folder, has_files, patience, releases_async, fails_on_deadlock } =
            options;
        let holds = Holds::new(profile.cache || has_files || inbox.is_some());
        let kept = KeptGrants::new(profile.cache);
        let holder = Leaseholder::new(now, Lease::new(profile, folder, has_files, inbox), patience);
        Self { ops: Ops::new(postponed), holds, holder, kept, releases_async, fails_on_deadlock }
    }

    /// A timeout of zero tries, and `Duration::MAX` waits for ever.
    #[inline]
    pub fn acquire(
        &mut self,
        now: Time,
        locks: &[(Name, Mode)],
        mut terms: Option<Box<Terms>>,
        timeout: Duration,
        to: Recipient,
    ) -> Result<RequestId> {
        check_names(locks.iter().map(|(name, _)| name))?;
        self.admit(now)?;
        if self.fails_on_deadlock {
            terms.get_or_insert_default().fails_on_deadlock = true;
        }
        if let Some(terms) = &terms {
            terms.check(locks)?;
        }
        let patience = if timeout.is_zero() { TRY_TIME } else { timeout };
        let timer = if patience == Duration::MAX { Time::NEVER } else { now + patience };
        let acquire = Acquiring::new(copy_of(locks), terms, timeout.is_zero());
        let id = self.ops.add(now, OpKind::Acquire(acquire), to, timer);
        if self.holds.records().keeps_locks() {
            self.kept.look_at_path(now, self.holder.lease(), &mut self.holds);
            self.kept.serve(now, id, &mut self.ops, &self.holds);
        }
        Ok(id)
    }

    /// The last step after any input: sends whatever now can go. Each call's end goes to [`Self::receive`].
    #[inline]
    pub fn advance(&mut self, now: Time, out: &mut impl Outlet) {
        loop {
            if self.kept.has_lines() {
                self.kept.serve_lines(now, self.holder.lease(), &mut self.ops, &mut self.holds);
            }
            if self.holder.send(now, &mut self.ops, &mut self.holds, out) {
                return;
            }
        }
    }

    pub fn receive(&mut self, now: Time, tag: CallTag, answer: Result<Answer<'_>>) {
        self.check_lease(now);
        let Some((id, answer)) = self.holder.receive(now, tag, answer, &mut self.ops, &mut self.holds) else {
            return;
        };
        let Some(op) = self.ops.get(id) else { return };
        let has_moved = op.kind.as_acquire().is_some()
            && self.kept.look_at_path(now, self.holder.lease(), &mut self.holds);
        let result = match (&op.kind, answer.status) {
            // The next session is opened where the path leads now.
            _ if has_moved && self.holds.is_empty() => return self.end(now, EndCause::Unused),
            (OpKind::Acquire(_), OK) => return self.granted(now, id, answer.body, has_moved),
            (OpKind::Release(_) | OpKind::Amend(..), OK) => Ok(Done::Released),
            (OpKind::Query(_), _) => errors::check_status(answer).map(|body| Done::Answer(body.into())),
            (OpKind::Acquire(acquire), RETRY) => {
                Err(errors::refusal(acquire.locks(), op.cancelled, answer.body))
            }
            (OpKind::Amend(name, token, _), IOERR) => Err(self.holds.losses().error(name, Some(*token))),
            (OpKind::Observe(wait), RETRY) => match op.cancelled {
                Some(why) => Err(wait.gave_up(why)),
                None => return self.ops.ask(id),
            },
            (OpKind::Observe(wait), _) => wait.answered(answer).map(Done::Token),
            _ => return self.end(now, EndCause::of(Ok(answer))),
        };
        self.ops.finish(id, result);
    }

    #[inline]
    fn granted(&mut self, now: Time, id: RequestId, body: &[u8], has_moved: bool) {
        let Self { ops, holds, holder, kept, .. } = self;
        let (op, acquire) = ops.acquire(id);
        let (Granted { token, cached }, offer, slots) = match acquire.decode_grant(body) {
            Ok(grant) => grant,
            Err(error) => return self.end(now, EndCause::InDoubt(error)),
        };
        if op.kind.upgrades().is_some() {
            return amendments::upgraded(holds, ops, now, id, token, now + holder.lease().margin());
        }
        // This process was stopped when its turn came, so others may have gone first.
        if holder.lease().file().is_some_and(|file| !file.accept(token)) {
            return ops.decline_grant(now, id, token, op.cancelled.map(|why| op.kind.gave_up(why)));
        }
        let broken = acquire.recalls_of(token).find(|recall| recall.broken);
        if broken.is_some() || has_moved || op.recipient.is_nobody() {
            let error = broken.map_or_else(errors::moved, |it| holds.losses().error(&it.name, Some(token)));
            return ops.decline_grant(now, id, token, Some(error));
        }
        for (index, (name, _)) in acquire.locks().iter().enumerate() {
            let grant = acquire.grant(index, token, op.recipient.waiting(), &slots);
            match offer.and_then(|offer| holder.word(offer, token)) {
                None if !cached => holds.add(name, grant),
                word => kept.add(holds, name, grant, word),
            }
        }
        for recall in acquire.recalls_of(token) {
            holds.recall(&recall.name, token);
        }
        ops.finish(id, Ok(Done::Token(token)));
    }

    /// Ends the program's use of these locks. If any is not held, nothing changes.
    #[inline]
    pub fn release(
        &mut self,
        now: Time,
        names: &[Name],
        asker: Asker,
        mut to: Recipient,
    ) -> Result<Releasing> {
        self.check_lease(now);
        let holds = &mut self.holds;
        if names.len() != 1 {
            holds.check_all_held(names, asker)?;
        }
        let (mut rest, mut free) = (Releasing::default(), Grants::new());
        for name in names {
            match holds.release(name, asker, holds.flushes()) {
                Some(Released::Free(token)) => free.push((name.clone(), token)),
                Some(Released::Stays) => {}
                Some(Released::NeedsFlush(token)) if to.thread().is_some() => {
                    rest.to_flush.push((name.clone(), token))
                }
                Some(Released::NeedsFlush(token)) => {
                    holds.notify(Callback::Return, name.clone(), token, true)
                }
                Some(Released::Lost(token)) => rest.loss = Some(holds.losses().error(name, Some(token))),
                None if names.len() == 1 => return Err(errors::not_held(name)),
                None => rest.loss = Some(holds.losses().error(name, asker.token)),
            }
        }
        if rest.loss.is_some() && to.thread().is_none() {
            // The loss is its result.
            to = Recipient::Nobody;
        }
        rest.request = self.send_release(now, free, to);
        Ok(rest)
    }

    /// For grants whose callback has run; there is at least one. An error if all were lost meanwhile.
    pub fn give_back(
        &mut self,
        now: Time,
        grants: &[(Name, Token)],
        to: Recipient,
    ) -> Result<Option<RequestId>> {
        self.check_lease(now);
        let free = self.holds.give_back(now, grants, &mut self.ops)?;
        Ok(self.send_release(now, free, to))
    }

    #[inline(always)]
    fn send_release(&mut self, now: Time, grants: Grants, to: Recipient) -> Option<RequestId> {
        if grants.is_empty() {
            return None;
        }
        if self.releases_async() && !to.is_nobody() {
            self.ops.release_async(now, grants, self.holder.lease().attached_id().is_some());
            return None;
        }
        Some(self.ops.add(now, OpKind::Release(grants), to, Time::NEVER))
    }

    /// Nothing would see a release through once the process is exiting. With no session, only the answer shows
    /// that the server has not restarted.
    fn releases_async(&self) -> bool {
        self.releases_async
            && self.holder.stage() == ClientStage::Running
            && self.lease().is_open()
            && self.ops.has_room_for_async_release()
    }

    /// The token check.
    pub fn check(&mut self, now: Time, name: &Name, asker: Asker) -> Result<Token> {
        self.check_lease(now);
        self.holds.check(name, asker)
    }

    pub fn tick(&mut self, now: Time) {
        self.check_lease(now);
        let Self { ops, holds, holder, .. } = self;
        holds.tick(now, ops);
        let has_server = holder.server().binding().is_some();
        ops.tick(now, &|op| if op.is_in_line() { !kept::is_granted_here(op, holds) } else { has_server });
        holder.tick(now, ops, holds);
    }

    /// Before a new request.
    #[inline]
    fn admit(&mut self, now: Time) -> Result<()> {
        self.check_lease(now);
        match self.ops.len() {
            _ if self.holder.stage() == ClientStage::Closed => Err(errors::closed()),
            MAX_WAITERS_PER_CLIENT.. => Err(errors::too_many_requests()),
            _ => Ok(()),
        }
    }

    #[inline]
    fn check_lease(&mut self, now: Time) {
        self.holder.check(now, &mut self.ops, &mut self.holds);
    }
}

// The program's other requests.
impl ClientSession {
    pub fn cancel(&mut self, now: Time, id: RequestId) -> Result<()> {
        if !self.ops.get(id).is_some_and(Op::can_be_cancelled) {
            return Err(ErrorKind::NotFound.because("that request is not waiting"));
        }
        self.server().check_extended()?;
        self.ops.cancel(now, id, ErrorKind::Cancelled);
        Ok(())
    }

    /// See [`Ops::disown`].
    pub fn disown(&mut self, now: Time, id: RequestId) -> Recipient {
        self.ops.disown(now, id)
    }

    pub fn query(&mut self, now: Time, message: Message, to: Recipient) -> Result<RequestId> {
        self.ask(now, OpKind::Query(Box::new(message)), Duration::MAX, to)
    }

    pub fn observe(
        &mut self,
        now: Time,
        watch: &Watch,
        timeout: Duration,
        to: Recipient,
    ) -> Result<RequestId> {
        let wait = watch.next_wait()?;
        let timeout = if wait.outlasts_outages() { timeout } else { timeout.max(TRY_TIME) };
        self.ask(now, OpKind::Observe(Box::new(wait)), timeout, to)
    }

    /// For what needs no session.
    fn ask(&mut self, now: Time, kind: OpKind, timeout: Duration, to: Recipient) -> Result<RequestId> {
        self.admit(now)?;
        self.ops.send_postponed(now);
        self.holder.expect_server(now);
        Ok(self.ops.add(now, kind, to, now + timeout))
    }

    pub fn slots(&mut self, now: Time, (name, token): GrantRef<'_>) -> Result<Vec<u16>> {
        self.check_lease(now);
        self.holds.in_use(name, token, |grant| Ok(grant.slots().to_vec()))
    }

    /// Changes a grant that is in use. See [`amendments`] for the order in which a conversion does.
    pub fn change_grant<R>(
        &mut self,
        now: Time,
        grant: GrantRef<'_>,
        change: impl Fn(&mut Grant) -> Result<R>,
    ) -> Result<R> {
        self.admit(now)?;
        self.server().check_extended()?;
        amendments::change(&mut self.holds, &self.ops, grant, change)
    }

    /// Likewise, and tells the server.
    pub fn amend(
        &mut self,
        now: Time,
        (name, token): GrantRef<'_>,
        change: &dyn Fn(&mut Grant) -> Result<Amendment>,
        to: Recipient,
    ) -> Result<RequestId> {
        let amendment = Box::new(self.change_grant(now, (name, token), change)?);
        Ok(self.ops.add(now, OpKind::Amend(name.clone(), token, amendment), to, Time::NEVER))
    }

    pub fn upgrade(
        &mut self,
        now: Time,
        (name, token): GrantRef<'_>,
        timeout: Duration,
        to: Recipient,
    ) -> Result<RequestId> {
        self.change_grant(now, (name, token), |grant| grant.begin_conversion(name, Mode::Shared))?;
        let terms = Terms { upgrades: Some(token), ..Terms::default() };
        self.acquire(now, &[(name.clone(), Mode::Exclusive)], Some(Box::new(terms)), timeout, to)
    }

    pub fn decline(&mut self, now: Time, names: &[Name], token: Token) -> Result<()> {
        self.check_lease(now);
        amendments::decline(&mut self.holds, &mut self.ops, now, names, token)
    }
}

// The way down.
impl ClientSession {
    /// For an exit, and before the flushes of a close. Nothing is kept or postponed from here on, and the session ends
    /// whenever it holds nothing. The present waits ask again at `resume_at`, if the client lives until then.
    pub fn wind_down(&mut self, now: Time, resume_at: Time) {
        self.check_lease(now);
        self.holder.wind_down();
        self.kept.stop(&mut self.holds);
        self.ops.wind_down(now, resume_at);
    }

    /// See [`Holds::take_over`].
    pub fn take_over(&mut self) -> Vec<(Name, Token)> {
        self.holds.take_over()
    }

    pub fn end(&mut self, now: Time, cause: EndCause) {
        self.holder.end(now, cause, &mut self.ops, &mut self.holds);
    }

    /// Whether the server has yet to confirm something that was given up.
    pub fn is_winding_down(&self, now: Time) -> bool {
        self.ops.has_unconfirmed_release()
            || self.holds.records().any(Grant::is_being_flushed)
            || (self.lease().is_open() && self.holds.is_empty())
            || self.is_closing()
            // A lost session is not closed early: the program's margin holds through an exit too.
            || self.lease().next_close() <= now
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        self.holder.is_closing()
    }
}

// What the driver puts in and takes out, and what it may look at.
impl ClientSession {
    pub fn connect(&mut self, now: Time, binding: Binding) {
        self.check_lease(now);
        self.holder.set_server(now, Some(binding), &mut self.ops, &mut self.holds);
    }

    #[inline]
    pub fn set_down_since(&mut self, since: Option<Time>) {
        self.holder.set_down_since(since, &mut self.holds);
    }

    pub fn set_trouble(&mut self, trouble: Option<Error>) {
        self.holder.set_trouble(trouble);
    }

    /// Whether to look for another server. A classic one has no successor, and can take only so many connections.
    pub fn wants_server(&self, now: Time) -> bool {
        !self.server().is_classic() && self.holder.overdue_at(&self.ops) <= now
    }

    /// When to call [`Self::tick`].
    #[inline(always)]
    pub fn next_deadline(&self) -> Time {
        self.holder.next_deadline(&self.ops).min(self.ops.next_deadline()).min(self.holds.next_deadline())
    }

    pub fn expect(&mut self, callback: Callback) {
        self.holds.expect(callback);
    }

    #[inline]
    pub fn next_callback(&mut self) -> Option<DueCallback> {
        self.holds.next_callback()
    }

    #[inline]
    pub fn next_result(&mut self) -> Option<OpResult> {
        self.ops.next_result()
    }

    pub fn ops(&self) -> &Ops {
        &self.ops
    }

    pub fn holds(&self) -> &Holds {
        &self.holds
    }

    pub fn lease(&self) -> &Lease {
        self.holder.lease()
    }

    pub fn server(&self) -> &BoundServer {
        self.holder.server()
    }
}
