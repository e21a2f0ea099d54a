//! The lock client as a state machine. The program's requests, the server's replies and the time go in.
//! After each input the driver calls [`Session::advance`], and takes the notices, outcomes and calls.
//!
//! A session joins four parts, each with its states at the top of its file: the [`Ops`] that are under way, the
//! [`Holds`] that they bring, the [`Lease`] on which those depend, and the [`Calls`] to the server.
//!
//! - The lease is checked before every input, so nothing is granted or vouched for after it has run out.
//! - What the client believes it holds is never more than the server has for it.
//! - When an answer leaves it unknown what the server did, the session ends, which frees every lock.

mod calls;
pub mod errors;
mod lease;
mod losses;
mod op;
mod ops;
mod postponed;
mod record;
mod table;

mod holds;

pub mod amendments;
mod cache;
mod leaders;
mod outage;
mod words;

#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use self::cache::Cache;
pub use self::calls::{Binding, Tag};
use self::calls::{Calls, Purpose};
pub use self::holds::{Callback, Holds, Notice};
pub use self::leaders::Watch;
pub use self::lease::Folder;
use self::lease::{Heard, Lease};
pub use self::losses::{Loss, LossCause};
use self::op::{Acquire, Op, Stage, Task, classic_id};
pub use self::op::{Done, Recipient, RequestId};
use self::ops::{Ops, Outcome, TRY_TIME};
use self::outage::Outage;
pub use self::outage::Patience;
pub use self::postponed::Postponed;
use self::record::Released;
pub use self::record::{Asker, Grant};
pub use self::table::{Lookup, Table};
use self::words::Words;
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::protocol::messages::{Granted, IOERR, Message, NOENT, OK, Profile, RETRY};
use crate::lock::protocol::name::{Grants, Mode, Name, Token, check_names, copy_of};
use crate::lock::protocol::session_file::Marks;
use crate::lock::protocol::terms::Terms;
use crate::lock::protocol::word::WordInbox;
use crate::rpc::protocol::wire::Answer;
use crate::sys::{Time, log_later};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub patience: Patience,
    pub releases_async: bool,
    /// The program acts as one owner: it releases nothing while any of its acquires waits.
    pub fails_on_deadlock: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    /// The session ends whenever it holds nothing. The waits that were put off go on at this time.
    Exiting(Time),
    Closed,
}

pub struct Session {
    ops: Ops,
    holds: Holds,
    lease: Lease,
    calls: Calls,
    cache: Cache,
    words: Words,
    outage: Outage,
    options: Options,
    phase: Phase,
}

/// What is left of a release once the program's use has ended.
#[derive(Default)]
pub struct Release {
    /// To wait for.
    pub request: Option<RequestId>,
    /// To pass to the return callback, and then to [`Session::give_back`].
    pub to_flush: Grants,
    pub loss: Option<Error>,
}

// The plain path: acquire, grant, release.
impl Session {
    pub fn new(
        now: Time,
        profile: Profile,
        folder: Option<Folder>,
        inbox: Option<WordInbox>,
        options: Options,
        postponed: Postponed,
    ) -> Self {
        Self {
            ops: Ops::new(postponed),
            holds: Holds::new(profile.cache || folder.is_some() || inbox.is_some()),
            words: Words::new(inbox),
            cache: Cache::new(profile.cache),
            lease: Lease::new(profile, folder),
            calls: Calls::new(now),
            outage: Outage::new(now, options.patience),
            options,
            phase: Phase::Running,
        }
    }

    /// A timeout of zero tries, and `Duration::MAX` waits for ever. With terms it always goes to the server.
    #[inline(always)]
    pub fn acquire(
        &mut self,
        now: Time,
        locks: &[(Name, Mode)],
        mut terms: Option<Box<Terms>>,
        timeout: Duration,
        to: Recipient,
    ) -> Result<RequestId> {
        self.check_lease(now);
        check_names(locks.iter().map(|(name, _)| name))?;
        let is_try = timeout.is_zero();
        let uses_cache = self.cache.is_on() && locks.len() == 1 && terms.is_none();
        if uses_cache && let Some(result) = cache::take(&self.holds, &locks[0], to.thread(), is_try) {
            return Ok(self.ops.add_finished(to, result.map(Done::Token)));
        }
        if let ([lock], None, true) = (locks, &terms, self.holds.has_words())
            && let Some(token) = words::take(&mut self.holds, &self.lease, now, lock, to.thread())
        {
            return Ok(self.ops.add_finished(to, Ok(Done::Token(token))));
        }
        self.check_room()?;
        if self.options.fails_on_deadlock {
            terms.get_or_insert_default().fails_on_deadlock = true;
        }
        if let Some(terms) = &terms {
            terms.check(locks)?;
            self.check_extended()?;
        }
        if self.calls.is_classic() {
            classic_id(locks, timeout != Duration::MAX || to.thread().is_none())?;
        }
        // The server cannot see a wait in a line, and so would miss a cycle through it.
        let is_in_line = uses_cache && !is_try && terms.is_none();
        let acquire = Acquire { locks: copy_of(locks), terms, is_try, is_in_line, carried: None };
        let id = self.ops.add(now, Task::Acquire(acquire), to, now + if is_try { TRY_TIME } else { timeout });
        if is_in_line {
            self.holds.change(&locks[0].0, |record| record.line.push_back(id));
        }
        Ok(id)
    }

    /// The last step after any input: sends whatever now can go.
    #[inline(always)]
    pub fn advance(&mut self, now: Time) {
        self.settle(now);
        while self.ops.has_outgoing() {
            self.send(now);
            self.settle(now);
        }
        while let Some((name, token)) = self.holds.next_busy() {
            if let Some(session) = self.lease.attached_id() {
                self.calls.make(now, Purpose::Ignore, &Message::Busy { session, name, token });
            }
        }
        if self.lease.next_close() != Time::NEVER {
            // A program that has closed its client is done with its lost locks, so they need no margin.
            let up_to = if self.phase == Phase::Closed { Time::NEVER } else { now };
            self.lease.close_ended(now, up_to, &mut self.calls);
        }
    }

    /// What may add to the ops that are to be sent, or take from them.
    #[inline(always)]
    fn settle(&mut self, now: Time) {
        if self.holds.has_stirred() || self.ops.has_left_lines() {
            cache::serve_lines(&mut self.holds, &mut self.ops);
        }
        if self.phase != Phase::Running && self.holds.is_empty() && !self.ops.need_session() {
            self.end_session(now);
        }
    }

    #[inline(never)]
    fn send(&mut self, now: Time) {
        if self.ops.send(now, &mut self.lease, &mut self.calls)
            && let Err(error) = self.lease.open(now, &mut self.calls)
        {
            self.not_opened(now, &error);
        }
    }

    pub fn receive(&mut self, now: Time, tag: Tag, answer: Result<Answer<'_>>) {
        self.check_lease(now);
        let Some((purpose, sent_at)) = self.calls.finish(tag) else { return };
        match (purpose, answer) {
            (_, Err(error)) if matches!(error.kind(), ErrorKind::ServerRestarted | ErrorKind::Standby) => {
                self.disconnect(now);
            }
            (Purpose::Op(id), Ok(answer)) => self.op_answered(now, id, answer),
            (Purpose::Op(id), Err(error)) => self.op_failed(now, id, error),
            (Purpose::Lease(call), answer) => {
                let heard = self.lease.answered(now, (call, sent_at), answer, &mut self.calls);
                self.follow_lease(now, heard);
            }
            (Purpose::Cancel(id), Ok(Answer { status: OK, .. })) => self.ops.cancel_again(id),
            (Purpose::Cancel(id), _) if self.ops.get(id).is_none_or(|op| !op.needs_session()) => {}
            (Purpose::Cancel(_), Ok(answer)) => self.bad_status(now, answer.status),
            (Purpose::Cancel(_), Err(error)) => self.lose_session(now, &error),
            (Purpose::Ignore, _) => {}
        }
    }

    fn op_answered(&mut self, now: Time, id: RequestId, Answer { status, body }: Answer<'_>) {
        let Some(op) = self.ops.get(id) else { return };
        let has_moved = op.as_acquire().is_some() && words::has_moved(&mut self.holds, &self.lease, now);
        let result = match (&op.task, status) {
            _ if has_moved && self.holds.is_empty() => return self.leave_server(now),
            (Task::Acquire(_), OK) => return self.granted(now, id, body, has_moved),
            (Task::Release(_) | Task::Amend(..), OK) => Ok(Done::Released),
            (Task::Query(_), _) => Ok(Done::Answer { status, body: body.into() }),
            _ if self.calls.is_classic() => Err(errors::classic_status(status)),
            (Task::Acquire(_), RETRY) => Err(op.refusal(body)),
            (Task::Amend(name, token, _), IOERR) => Err(self.holds.losses().error(name, Some(*token))),
            (Task::Observe(_), RETRY) => match op.cancelled {
                Some(why) => Err(op.gave_up(why)),
                None => return self.ops.ask(id),
            },
            (Task::Observe(observe), _) => observe.answered(status, body),
            _ => return self.bad_status(now, status),
        };
        self.ops.finish(id, result);
    }

    #[inline(always)]
    fn granted(&mut self, now: Time, id: RequestId, body: &[u8], has_moved: bool) {
        let op = self.ops.get(id).expect("the op was just answered");
        let acquire = op.as_acquire().expect("only an acquire is granted");
        let (Granted { token, cached }, offer, slots) = match self.calls.is_classic() {
            true => (Granted { token: Token::NONE, cached: false }, None, Vec::new()),
            false => match acquire.decode_grant(body) {
                Ok(grant) => grant,
                Err(error) => return self.lose_session(now, &error),
            },
        };
        if op.upgrades().is_some() {
            return amendments::upgraded(
                &mut self.holds,
                &mut self.ops,
                (now, self.lease.margin()),
                id,
                token,
            );
        }
        // This process was stopped when its turn came, so others may have gone first.
        if self.lease.file().is_some_and(|file| !file.accept(token)) {
            let gave_up = op.cancelled.map(|why| op.gave_up(why));
            return self.decline_grant(now, id, token, gave_up);
        }
        let broken = acquire.locks.iter().find(|(name, _)| self.holds.overtaken(name, token) == Some(true));
        if broken.is_some() || has_moved || op.recipient.is_nobody() {
            let error =
                broken.map_or_else(errors::moved, |(name, _)| self.holds.losses().error(name, Some(token)));
            return self.decline_grant(now, id, token, Some(error));
        }
        for (index, (name, mode)) in acquire.locks.iter().enumerate() {
            let mut grant = Grant::new(token, *mode, cached, op.recipient.thread());
            grant.extras = acquire.extras(index, &slots);
            if let (Some(offer), Phase::Running) = (offer, self.phase)
                && let Some(word) = self.words.accept(&mut self.holds, &mut self.lease, offer, token)
            {
                grant = grant.with_word(word);
            }
            self.holds.add(name, grant);
            if cached {
                self.cache.keep(&mut self.holds, name, token);
            }
        }
        self.ops.finish(id, Ok(Done::Token(token)));
    }

    /// The acquire ends with the error, or else asks again.
    #[cold]
    fn decline_grant(&mut self, now: Time, id: RequestId, token: Token, error: Option<Error>) {
        let acquire = self.ops.get(id).and_then(Op::as_acquire).expect("an acquire was just granted");
        let has_time_limit = acquire.has_time_limit();
        for (name, _) in acquire.locks.clone() {
            self.ops.decline(now, name, token, has_time_limit);
        }
        match error {
            Some(error) => self.ops.finish(id, Err(error)),
            None => self.ops.ask(id),
        }
    }

    /// Ends the program's use of these locks. If any is not held, nothing changes.
    #[inline(always)]
    pub fn release(&mut self, now: Time, names: &[Name], asker: Asker, to: Recipient) -> Result<Release> {
        self.check_lease(now);
        if names.len() != 1 {
            self.holds.check_all_held(names, asker)?;
        }
        let (mut release, mut free) = (Release::default(), Grants::new());
        for name in names {
            match self.holds.release(name, asker, self.holds.flushes()) {
                Some(Released::Free(token)) => free.push((name.clone(), token)),
                Some(Released::NeedsFlush(token)) => release.to_flush.push((name.clone(), token)),
                Some(Released::Stays) => {}
                Some(Released::Lost(token)) => {
                    release.loss = Some(self.holds.losses().error(name, Some(token)))
                }
                None if names.len() == 1 => return Err(errors::not_held(name)),
                None => release.loss = Some(self.holds.losses().error(name, asker.token)),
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
        self.check_lease(now);
        let mut free = Grants::new();
        for (name, token) in grants {
            let Some(successor) = self.holds.give_back(name, *token) else { continue };
            free.push((name.clone(), *token));
            if let Some(successor) = successor {
                self.ops.release(now, [(name.clone(), successor)].into());
            }
        }
        if free.is_empty() {
            return Err(self.holds.losses().error(&grants[0].0, Some(grants[0].1)));
        }
        Ok(self.send_release(now, free, to))
    }

    #[inline(always)]
    fn send_release(&mut self, now: Time, grants: Grants, to: Recipient) -> Option<RequestId> {
        if !to.is_nobody() && self.releases_async() {
            self.ops.release_async(now, grants, self.lease.attached_id().is_some());
            return None;
        }
        Some(self.ops.add(now, Task::Release(grants), to, Time::NEVER))
    }

    /// Nothing would see a release through once the process is exiting, and only a classic server's answer
    /// shows that it has not restarted.
    fn releases_async(&self) -> bool {
        self.options.releases_async
            && self.phase == Phase::Running
            && !self.calls.is_classic()
            && self.ops.has_room_for_async_release()
    }

    /// The token check.
    pub fn check(&mut self, now: Time, name: &Name, asker: Asker) -> Result<Token> {
        self.check_lease(now);
        self.holds.check(name, asker)
    }

    pub fn cancel(&mut self, now: Time, id: RequestId) -> Result<()> {
        self.check_lease(now);
        if !self.ops.get(id).is_some_and(Op::can_be_cancelled) {
            return Err(ErrorKind::NotFound.because("that request is not waiting"));
        }
        self.check_extended()?;
        self.ops.cancel(now, id, ErrorKind::Cancelled);
        Ok(())
    }

    pub fn query(&mut self, now: Time, message: Message, to: Recipient) -> Result<RequestId> {
        self.ask(now, (Task::Query(Box::new(message)), Duration::MAX), to)
    }

    pub fn observe(
        &mut self,
        now: Time,
        watch: &Watch,
        timeout: Duration,
        to: Recipient,
    ) -> Result<RequestId> {
        self.check_extended()?;
        self.ask(now, watch.next_wait(timeout)?, to)
    }

    /// For what needs no session.
    fn ask(&mut self, now: Time, (task, timeout): (Task, Duration), to: Recipient) -> Result<RequestId> {
        self.check_room()?;
        self.ops.send_postponed(now, Time::NEVER);
        self.outage.ping_by(now + self.lease.margin());
        Ok(self.ops.add(now, task, to, now + timeout))
    }

    pub fn check_extended(&self) -> Result<()> {
        if self.calls.is_classic() { Err(errors::classic_server()) } else { Ok(()) }
    }

    fn check_room(&self) -> Result<()> {
        match self.ops.len() {
            _ if self.phase == Phase::Closed => Err(errors::closed()),
            MAX_WAITERS_PER_CLIENT.. => Err(ErrorKind::Limit
                .because(format!("this client has {MAX_WAITERS_PER_CLIENT} requests waiting, the limit"))),
            _ => Ok(()),
        }
    }
}

// The lease, and the server's failures.
impl Session {
    pub fn tick(&mut self, now: Time) {
        self.check_lease(now);
        self.ops.send_postponed(now, now);
        self.renew_if_due(now);
        while let Some(grant) = self.holds.next_overdue_break(now) {
            let _ = self.give_back(now, &[grant], Recipient::Nobody);
        }
        while let Some(&Op { id, stage, .. }) = self.ops.next_timed_out(now) {
            match stage {
                Stage::Local => cache::time_out(&self.holds, &mut self.ops, now, id),
                _ => self.ops.time_out(now, id, self.calls.binding().is_some()),
            }
        }
        self.outage.tick(now, &mut self.ops, &self.holds, &self.lease, &mut self.calls);
        if matches!(self.phase, Phase::Exiting(resume_at) if resume_at <= now) {
            self.phase = Phase::Exiting(Time::NEVER);
            self.ops.put_off_waits(false);
        }
        let acquires = self.ops.iter().filter_map(Op::as_acquire);
        self.holds.forget_overtaking(acquires.flat_map(|acquire| &acquire.locks).map(|(name, _)| name));
        self.ops.retry_deferred();
    }

    #[inline(always)]
    pub fn next_deadline(&self) -> Time {
        let mut due =
            self.lease.next_deadline().min(self.ops.next_deadline()).min(self.holds.next_deadline());
        if self.lease.next_close() < due && self.is_bound() {
            due = self.lease.next_close();
        }
        if let Phase::Exiting(resume_at) = self.phase {
            due = due.min(resume_at);
        }
        due.min(self.outage.next_deadline(&self.ops, &self.lease, &self.calls))
    }

    #[inline]
    fn check_lease(&mut self, now: Time) {
        if self.lease.valid_until() <= now {
            self.lease_ran_out(now);
        }
        if self.lease.file().is_some_and(|file| file.has_new_marks()) {
            self.follow_marks(now);
        }
    }

    /// With no lease, only its file tells a client that was stopped of what it has lost meanwhile.
    #[cold]
    fn follow_marks(&mut self, now: Time) {
        match self.lease.file().expect("marks are in a file").read_marks() {
            Marks::Taken(taken) => self.holds.follow_marks(taken, now + self.lease.margin()),
            Marks::SessionEnded => self.session_unknown(now, &errors::unknown_session()),
        }
        self.update_short_way();
    }

    fn update_short_way(&mut self) {
        let table = self.holds.table();
        table.set_valid_until(self.lease.valid_until());
        if self.cache.is_on() {
            table.watch_marks(self.lease.file().map(|file| file.watch_marks()).as_ref());
        }
    }

    #[cold]
    fn lease_ran_out(&mut self, now: Time) {
        // A client that was running would have seen the server's silence first.
        let why = self.outage.cause().map_or_else(|| "this process was paused".into(), Error::to_string);
        let loss = Loss::not_renewed(why);
        let waits_go_on =
            self.outage.cause().is_some() && self.outage.is_waited_out(&self.holds, &self.calls);
        self.lose_session_by(now, &ErrorKind::Lost.because(loss.to_string()), loss, waits_go_on);
    }

    /// A session that has been idle for a while is closed instead, so an idle client costs no traffic and
    /// delays no restart.
    fn renew_if_due(&mut self, now: Time) {
        if self.holds.table().take_was_used() {
            self.lease.mark_used(now);
        }
        let is_idle = self.ops.is_empty() && self.lease.is_idle(now);
        if is_idle {
            self.holds.call_in_words();
        }
        if is_idle && self.holds.is_empty() {
            self.end_session(now);
        } else {
            self.lease.renew_if_due(now, &mut self.calls);
        }
    }

    #[inline(never)]
    fn follow_lease(&mut self, now: Time, heard: Heard) {
        match heard {
            Heard::Nothing => {}
            Heard::Recalls(recalls) => return self.holds.follow_recalls(recalls, now + self.lease.margin()),
            // The server has forgotten this RPC client, idle for so long; a new binding mends that.
            Heard::NotOpened(error) if error.kind() == ErrorKind::Forgotten => self.disconnect(now),
            Heard::NotOpened(error) => self.not_opened(now, &error),
            Heard::Unknown => self.session_unknown(now, &errors::unknown_session()),
            Heard::Failed(error) => self.lose_session(now, &error),
        }
        self.update_short_way();
        self.renew_if_due(now);
        self.ops.retry_deferred();
    }

    fn not_opened(&mut self, now: Time, error: &Error) {
        if self.lease.folder_has_moved() {
            self.leave_server(now);
        } else {
            self.ops.fail(error, &Op::needs_session);
        }
    }

    #[cold]
    fn op_failed(&mut self, now: Time, id: RequestId, error: Error) {
        let Some(op) = self.ops.get(id) else { return };
        if !self.calls.is_classic() {
            let is_forgotten = error.kind() == ErrorKind::Forgotten;
            if is_forgotten && !self.lease.is_open() {
                return self.disconnect(now);
            }
            // What the server did is unknown, or nobody would hear that a lock is stranded.
            if (is_forgotten && op.needs_session()) || (op.is_release() && op.recipient.is_nobody()) {
                return self.lose_session(now, &error);
            }
        }
        self.ops.send_carried_again(now, id);
        self.ops.finish(id, Err(error));
    }

    /// An unknown one may mean a grant.
    fn bad_status(&mut self, now: Time, status: i32) {
        match status {
            NOENT => self.session_unknown(now, &errors::unknown_session()),
            _ => self.lose_session(now, &errors::unknown_status(status)),
        }
    }

    /// If nothing was held, nothing was lost, and the acquires that the server never queued start again.
    fn session_unknown(&mut self, now: Time, cause: &Error) {
        self.holds.call_in_words();
        if !self.holds.is_empty() {
            return self.lose_session(now, cause);
        }
        self.ops.fail(cause, &Op::is_release);
        self.end_session(now);
    }

    /// For a session that holds nothing that the program believes in.
    #[cold]
    fn end_session(&mut self, now: Time) {
        if self.lease.end(now, &mut self.calls).is_some() {
            self.ops.unsend();
        }
    }

    fn lose_session(&mut self, now: Time, cause: &Error) {
        self.lose_session_by(now, cause, Loss::answered(cause), false);
    }

    /// The server is told only once the program has had its margin.
    fn lose_session_by(&mut self, now: Time, cause: &Error, loss: Loss, waits_go_on: bool) {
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

    /// Moves to a new binding. While [`is_bound`](Self::is_bound), it must be to another term:
    /// within a term, only the old RPC client can tell how its calls ended.
    pub fn connect(&mut self, now: Time, binding: Binding) {
        assert!(self.calls.term().is_none_or(|term| Some(term) != binding.term()), "bound twice in a term");
        self.check_lease(now);
        self.disconnect(now);
        self.calls.bind(binding);
        if self.lease.is_open() && self.calls.is_classic() {
            self.session_unknown(now, &errors::unknown_session());
        } else if self.lease.is_open() {
            self.lease.reclaim(now, self.holds.claims(), &mut self.calls);
        }
        self.ops.retry_deferred();
    }

    /// The bound server is gone or has stood down. Whatever it granted and we did not hear of
    /// is not reclaimed, and so is free.
    fn disconnect(&mut self, now: Time) {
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

    /// For a client that holds nothing, whose path now leads to another folder. Others who come by that path
    /// could be granted the same locks, so it goes there too, and its requests with it.
    fn leave_server(&mut self, now: Time) {
        self.end_session(now);
        self.disconnect(now);
        self.lease.forget_ended();
    }

    /// The server's state is gone for good, so there is nothing to reclaim and nobody to tell.
    pub fn lose_server(&mut self, now: Time, cause: &Error) {
        self.session_unknown(now, cause);
        self.leave_server(now);
    }
}

// The ends of a client: it is closed, its process exits, or it fails.
impl Session {
    /// Sends back every cached lock that is idle, and caches no more. Returns the grants that are in use.
    pub fn stop_caching(&mut self) -> Vec<(Name, Token)> {
        self.cache.stop(&mut self.holds);
        let mut in_use = Vec::new();
        self.holds.for_each(|name, grant| {
            if grant.is_in_use() {
                in_use.push((name.clone(), grant.token()));
            }
        });
        in_use
    }

    /// Gives up every lock and fails every wait.
    pub fn close(&mut self, now: Time) {
        self.phase = Phase::Closed;
        self.ops.fail(&errors::closed(), &|op| !op.is_release());
        for grant in self.holds.drop_all(&[]) {
            if self.calls.is_classic() {
                self.ops.release(now, [grant].into());
            }
        }
        self.end_session(now);
    }

    /// Locks in use keep their lease, since other threads may still be working, and requests are still served.
    pub fn begin_exit(&mut self, now: Time) {
        self.check_lease(now);
        self.phase = Phase::Exiting(Time::NEVER);
        self.holds.call_in_words();
        self.ops.put_off_waits(true);
        self.lease.keep_later_sessions_short();
        for id in self.ops.select(&Op::was_sent) {
            self.ops.send_carried_again(now, id);
        }
        self.ops.send_postponed(now, Time::NEVER);
        self.cache.stop(&mut self.holds);
    }

    /// If the process still lives then, the acquires that the exit put off ask again.
    pub fn resume_waits_at(&mut self, at: Time) {
        if let Phase::Exiting(resume_at) = &mut self.phase {
            *resume_at = at;
        }
    }

    /// Whether the server has yet to confirm something that a close or an exit has given up.
    pub fn is_winding_up(&self, now: Time) -> bool {
        match self.phase {
            Phase::Running => false,
            Phase::Closed => !self.calls.is_quiet() || self.lease.next_close() != Time::NEVER,
            Phase::Exiting(_)
                if self.ops.has_unconfirmed_release() || self.holds.any(Grant::is_being_flushed) =>
            {
                true
            }
            // A lost session is not closed early: the program's margin holds through an exit too.
            Phase::Exiting(_) => {
                self.holds.is_empty()
                    && (self.lease.is_open() || !self.calls.is_quiet() || self.lease.next_close() <= now)
            }
        }
    }

    /// The process is exiting, and the server has yet to confirm the session's end.
    pub fn is_ending(&self) -> bool {
        matches!(self.phase, Phase::Exiting(_)) && !self.lease.is_open() && !self.calls.is_quiet()
    }

    /// After a panic: fails every op, and leaves a notice for every grant.
    pub fn fail_closed(&mut self) {
        let error = Error::from(ErrorKind::Internal);
        self.lose_holds(Loss::not_renewed(&error), &error, &|_| true);
    }
}

// For the driver.
impl Session {
    #[inline]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.holds.next_notice()
    }

    #[inline]
    pub fn next_outcome(&mut self) -> Option<Outcome> {
        self.ops.next_outcome()
    }

    /// A call to make to the bound server, whose end goes to [`receive`](Self::receive).
    #[inline]
    pub fn next_call(&mut self) -> Option<(Tag, u32, &[u8])> {
        self.calls.next_outgoing()
    }

    /// For an input that concerns only these.
    pub fn parts(&mut self, now: Time) -> (&mut Holds, &mut Ops) {
        self.check_lease(now);
        (&mut self.holds, &mut self.ops)
    }

    pub fn holds(&self) -> &Holds {
        &self.holds
    }

    pub fn ops(&self) -> &Ops {
        &self.ops
    }

    /// How long before the server's deadline the client gives up.
    pub fn margin(&self) -> Duration {
        self.lease.margin()
    }

    /// A process that has a copy of it keeps the session alive.
    pub fn file(&mut self) -> Option<BorrowedFd<'_>> {
        self.lease.file()?.descriptor()
    }

    pub fn binding(&self) -> Option<Binding> {
        self.calls.binding()
    }

    pub fn is_bound(&self) -> bool {
        self.calls.binding().is_some()
    }

    /// Whether to look for another server. A classic one has no successor, and can take only so many connections.
    pub fn wants_server(&self, now: Time) -> bool {
        !self.calls.is_classic() && self.outage.overdue_at(&self.ops, &self.lease, &self.calls) <= now
    }

    /// The driver's word on the bound server's connection.
    pub fn set_down_since(&mut self, since: Option<Time>) {
        if since.is_some() {
            // A server that keeps no state may come back and grant them to others.
            self.holds.call_in_words();
        }
        self.calls.set_down_since(since);
    }

    /// The driver's word on why the server is not heard from.
    pub fn set_trouble(&mut self, trouble: Option<Error>) {
        self.outage.set_cause(trouble);
    }

    /// It remembers nothing but idle cached locks.
    #[cfg(test)]
    pub fn is_at_rest(&self) -> bool {
        self.ops.is_empty() && !self.ops.has_unconfirmed_release() && self.holds.is_at_rest()
    }

    /// That of the open session, and until when it is valid.
    #[cfg(test)]
    pub fn id(&self) -> Option<(crate::lock::protocol::messages::SessionId, Time)> {
        Some((self.lease.id()?, self.lease.valid_until()))
    }
}
