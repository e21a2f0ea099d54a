//! The program's requests, from their start to their one result.

use std::time::Duration;

use super::holds::{self, Released, User};
use super::{Link, OpId, Output, Purpose, Session, closed};
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::messages::{Granted, Message, NOENT, OK, RETRY};
use crate::lock::name::{Grants, Locks, Mode, Name, Token, check_names};
use crate::rpc::wire::Answer;
use crate::sys::{ThreadId, Time};
use crate::{Error, ErrorKind, Result};

/// How long a try waits for a session to open, or for a cached lock to come back.
const TRY_TIME: Duration = Duration::from_millis(1500);
/// How long the caller waits for the server's word on a cancel.
const CANCEL_TIME: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub enum Done {
    Token(Token),
    Released,
    Answer { status: i32, body: Vec<u8> },
}

pub enum Acquired {
    /// From the cache.
    Now(Token),
    Later(OpId),
}

/// The local half of a release.
#[derive(Default)]
pub struct Release {
    /// To pass to [`Session::give_back`], after the program has flushed.
    pub leaving: Grants,
    pub lost: Option<Name>,
}

pub struct Op {
    task: Task,
    stage: Stage,
    started: Time,
    timer: Time,
    /// The program has had its result; the op lives on to undo a grant.
    reported: bool,
}

enum Task {
    Acquire {
        locks: Locks,
        user: User,
        is_try: bool,
        cancelled: Option<ErrorKind>,
    },
    Release(Grants),
    /// Safe to repeat on another server.
    Query(Message),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Local,
    Unsent,
    Sent,
}

impl Op {
    pub fn is_release(&self) -> bool {
        matches!(self.task, Task::Release(_))
    }

    pub fn needs_session(&self) -> bool {
        !matches!(self.task, Task::Query(_))
    }

    pub fn was_sent(&self) -> bool {
        self.stage == Stage::Sent
    }

    pub fn single_lock(&self) -> (Mode, User) {
        match &self.task {
            Task::Acquire { locks, user, .. } => (locks[0].1, *user),
            _ => unreachable!("only an acquire waits for a lock"),
        }
    }

    fn locks(&self) -> &[(Name, Mode)] {
        if let Task::Acquire { locks, .. } = &self.task { locks } else { &[] }
    }
}

impl Session {
    /// A timeout of zero tries, and `Duration::MAX` waits for ever.
    pub fn acquire(
        &mut self,
        now: Time,
        locks: &[(Name, Mode)],
        timeout: Duration,
        user: User,
    ) -> Result<Acquired> {
        self.check_lease(now);
        let (is_try, mut stage) = (timeout.is_zero(), Stage::Unsent);
        if let ([(name, mode)], true) = (locks, self.caching) {
            stage = if is_try { Stage::Unsent } else { Stage::Local };
            if let Some(entry) = self.holds.entries.get_mut(name) {
                if let Some(token) = entry.queue.is_empty().then(|| entry.take_cached(*mode, user)).flatten()
                {
                    entry.forget_loss_of(user);
                    return Ok(Acquired::Now(token));
                }
                if is_try && entry.is_cached_for(*mode) {
                    return Err(gave_up(locks, ErrorKind::Retry));
                }
            }
        }
        check_names(locks.iter().map(|(name, _)| name))?;
        self.check_room()?;
        if let Some(Link::Classic { .. }) = self.link {
            classic_id(locks, timeout != Duration::MAX || user.is_none())?;
        }
        let id = self.add_op(now, Task::Acquire { locks: locks.into(), user, is_try, cancelled: None });
        self.set_timer(id, now + if is_try { TRY_TIME } else { timeout });
        if stage == Stage::Local {
            self.holds.entry(&locks[0].0).queue.push_back(id);
            self.serve_local_queue(now, &locks[0].0);
        } else {
            self.ask_server(now, id);
        }
        Ok(Acquired::Later(id))
    }

    /// Ends the program's use of these locks. If any is not held, nothing changes.
    pub fn release(
        &mut self,
        now: Time,
        names: &[Name],
        token: Option<Token>,
        thread: ThreadId,
    ) -> Result<Release> {
        if names.len() != 1 {
            check_names(names.iter())?;
            let is_held = |name: &&Name| {
                self.holds.entries.get(name).is_some_and(|entry| entry.find_use(token, thread).is_some())
            };
            names.iter().find(|name| !is_held(name)).map_or(Ok(()), |name| Err(holds::not_held(name)))?;
        }
        self.check_lease(now);
        let mut release = Release::default();
        for name in names {
            let entry = self.holds.entries.get_mut(name).ok_or_else(|| holds::not_held(name))?;
            match entry.release(token, thread).ok_or_else(|| holds::not_held(name))? {
                Released::Stays if entry.queue.is_empty() => continue,
                Released::Stays => {}
                Released::Leaves(token) => release.leaving.push((name.clone(), token)),
                Released::Lost => release.lost = Some(name.clone()),
            }
            self.serve_local_queue(now, name);
        }
        Ok(release)
    }

    /// Tells the server. `None` if the grants were lost, or given back, in the meantime.
    pub fn give_back(&mut self, now: Time, mut grants: Grants) -> Option<OpId> {
        self.check_lease(now);
        grants.retain(|(name, token)| self.holds.remove(name, *token));
        grants.iter().for_each(|(name, _)| self.holds.tidy(name));
        (!grants.is_empty()).then(|| self.start_release(now, grants))
    }

    pub fn token(&mut self, now: Time, name: &Name, token: Option<Token>, thread: ThreadId) -> Result<Token> {
        self.check_lease(now);
        self.holds.token(name, token, thread)
    }

    pub fn query(&mut self, now: Time, message: Message) -> Result<OpId> {
        self.check_room()?;
        let id = self.add_op(now, Task::Query(message));
        self.ask_server(now, id);
        Ok(id)
    }

    /// The lab's stat call, if the server is a classic one.
    pub fn classic_stat(&self, lid: u64) -> Option<Message> {
        let Link::Classic { clt, stat_procedure: procedure } = self.link? else { return None };
        Some(Message::ClassicStat { procedure, clt, lid })
    }

    pub fn waiting_for(&self, name: &Name) -> Vec<OpId> {
        self.select_ops(|op| !op.reported && op.locks().iter().any(|(wanted, _)| name == wanted))
    }

    pub fn cancel(&mut self, now: Time, id: OpId) -> Result<()> {
        self.check_lease(now);
        if self.ops.get(&id).is_none_or(|op| op.reported || op.locks().is_empty()) {
            return Err(ErrorKind::NotFound.because("that request is not waiting"));
        }
        self.check_extended()?;
        self.stop_waiting(now, id, ErrorKind::Cancelled);
        Ok(())
    }

    pub fn check_extended(&self) -> Result<()> {
        if matches!(self.link, Some(Link::Classic { .. })) { Err(unsupported()) } else { Ok(()) }
    }

    pub(super) fn start_release(&mut self, now: Time, grants: Grants) -> OpId {
        let id = self.add_op(now, Task::Release(grants));
        self.ask_server(now, id);
        id
    }

    pub(super) fn ask_server(&mut self, now: Time, id: OpId) {
        let Some(op) = self.ops.get_mut(&id) else { return };
        op.stage = Stage::Unsent;
        for (name, _) in op.locks() {
            let entry = self.holds.entry(name);
            entry.asking += 1;
            entry.asking_alone += u32::from(op.locks().len() == 1);
        }
        self.send(now, id);
    }

    pub(super) fn send_unsent(&mut self, now: Time) {
        self.say_farewells(now);
        if !self.unsent.is_empty() {
            std::mem::take(&mut self.unsent).into_iter().for_each(|id| self.send(now, id));
        }
    }

    fn send(&mut self, now: Time, id: OpId) {
        let session = self.attached_id();
        let Some(op) = self.ops.get_mut(&id) else { return };
        let message = match (&op.task, self.link, session) {
            (task, Some(Link::Classic { clt, .. }), _) => match task {
                Task::Acquire { locks, .. } => {
                    classic_id(locks, op.timer != Time::NEVER).map(|lid| Message::ClassicAcquire { clt, lid })
                }
                Task::Release(grants) => {
                    grants[0].0.id().map(|lid| Message::ClassicRelease { clt, lid }).ok_or_else(unsupported)
                }
                Task::Query(message @ Message::ClassicStat { .. }) => Ok(message.clone()),
                Task::Query(_) => Err(unsupported()),
            },
            (Task::Query(message), Some(_), _) => Ok(message.clone()),
            (Task::Acquire { locks, is_try, .. }, _, Some(session)) => {
                Ok(Message::Acquire { session, request: id, is_try: *is_try, locks: locks.clone() })
            }
            (Task::Release(grants), _, Some(session)) => {
                Ok(Message::Release { session, grants: grants.clone() })
            }
            _ => {
                self.unsent.insert(id);
                if op.needs_session() {
                    self.open(now);
                }
                return;
            }
        };
        match message {
            Ok(message) => {
                op.stage = Stage::Sent;
                self.lease.iter_mut().for_each(|lease| lease.last_used = now);
                self.call(now, Purpose::Op(id), message);
            }
            Err(error) => self.finish(now, id, Err(error)),
        }
    }

    pub(super) fn op_answered(&mut self, now: Time, id: OpId, answer: Result<Answer<'_>>) {
        let Some(op) = self.ops.get(&id) else { return };
        let classic = self.term().is_none();
        let result = match (&op.task, answer) {
            // What the server did is unknown, so only the end of the session puts things right.
            (_, Err(error))
                if error.kind() == ErrorKind::Forgotten && self.lease.is_some() && op.needs_session() =>
            {
                return self.lose_session(now, &error);
            }
            (Task::Query(_), Err(error))
                if error.kind() == ErrorKind::Forgotten && self.lease.is_none() && !classic =>
            {
                return self.disconnect(now);
            }
            (_, Err(error)) => Err(error),
            (Task::Query(_), Ok(Answer { status, body })) => Ok(Done::Answer { status, body: body.into() }),
            (_, Ok(Answer { status: NOENT, .. })) if !classic => return self.session_refused(now),
            (Task::Release(_), Ok(Answer { status: OK, .. })) => Ok(Done::Released),
            (Task::Acquire { .. }, Ok(Answer { status: OK, .. })) if classic => {
                return self.granted(now, id, Granted { token: 0, cached: false });
            }
            (Task::Acquire { .. }, Ok(answer @ Answer { status: OK, .. })) => match answer.decode() {
                Ok(granted) => return self.granted(now, id, granted),
                Err(error) => return self.lose_session(now, &error),
            },
            (Task::Acquire { locks, cancelled, .. }, Ok(Answer { status: RETRY, .. })) => {
                Err(gave_up(locks, cancelled.unwrap_or(ErrorKind::Retry)))
            }
            (_, Ok(Answer { status, .. })) => Err(ErrorKind::from_code(status)
                .unwrap_or(ErrorKind::Rpc)
                .because(format!("the server answered with status {status}"))),
        };
        self.finish(now, id, result);
    }

    fn granted(&mut self, now: Time, id: OpId, granted: Granted) {
        let Some(Op { task: Task::Acquire { locks, user, .. }, reported, .. }) = self.ops.get(&id) else {
            return;
        };
        let (locks, user, token) = (locks.clone(), *user, granted.token);
        let broken =
            locks.iter().find(|(name, _)| token != 0 && self.holds.entries[name].broken_up_to >= token);
        if *reported || broken.is_some() {
            let error = holds::lost(&broken.unwrap_or(&locks[0]).0);
            self.start_release(now, locks.into_iter().map(|(name, _)| (name, token)).collect());
            return self.finish(now, id, Err(error));
        }
        self.take_grant(now, &locks, granted, user);
        self.finish(now, id, Ok(Done::Token(token)));
    }

    pub(super) fn time_out_ops(&mut self, now: Time) {
        while let Some(&(_, id)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.set_timer(id, Time::NEVER);
            match self.ops.get_mut(&id) {
                Some(Op { task: Task::Acquire { cancelled: Some(_), .. }, .. }) => self.abandon(now, id),
                // The time went on reaching the server, so the lock has yet to be asked for.
                Some(Op {
                    task: Task::Acquire { is_try: is_try @ false, .. }, stage: Stage::Unsent, ..
                }) if self.link.is_some() => {
                    *is_try = true;
                    self.set_timer(id, now + CANCEL_TIME);
                }
                Some(Op { stage: Stage::Unsent, .. }) => self.abandon(now, id),
                _ => self.stop_waiting(now, id, ErrorKind::Retry),
            }
        }
        let Some((since, _)) = self.stalled().filter(|(since, _)| now - *since >= self.patience) else {
            return;
        };
        // While a lease lasts there is hope, and its end fails them anyway.
        let leased = self.lease.is_some() && self.profile.lease.is_some();
        let is_overdue = |op: &Op| {
            !(op.reported || leased && op.needs_session()) && now - since.max(op.started) >= self.patience
        };
        self.select_ops(is_overdue).into_iter().for_each(|id| self.abandon(now, id));
    }

    /// A timeout is a cancel: the acquire's own reply then says "held" or "not held".
    fn stop_waiting(&mut self, now: Time, id: OpId, why: ErrorKind) {
        let Some(Op { task: Task::Acquire { locks, cancelled, .. }, stage, .. }) = self.ops.get_mut(&id)
        else {
            return;
        };
        if *stage != Stage::Sent {
            let error = gave_up(locks, why);
            self.finish(now, id, Err(error));
        } else if cancelled.is_none() {
            *cancelled = Some(why);
            self.set_timer(id, now + CANCEL_TIME);
            self.send_cancel(now, id);
        }
    }

    pub(super) fn send_cancel(&mut self, now: Time, id: OpId) {
        if let Some(session) = self.attached_id().filter(|_| self.ops.get(&id).is_some_and(Op::was_sent)) {
            self.call(now, Purpose::Cancel(id), Message::Cancel { session, request: id });
        }
    }

    /// The server does not answer. The caller gets an error now; a release still completes, and
    /// a grant that arrives later is given back.
    fn abandon(&mut self, now: Time, id: OpId) {
        let Some(op) = self.ops.get_mut(&id) else { return };
        let error = if op.was_sent() { ErrorKind::Timeout } else { ErrorKind::Unreachable }
            .because("the lock server does not answer");
        if !(op.is_release() || op.was_sent() && op.needs_session()) {
            return self.finish(now, id, Err(error));
        }
        op.reported = true;
        self.outputs.push_back(Output::Finished(id, Err(error)));
        self.stop_waiting(now, id, ErrorKind::Retry);
        self.set_timer(id, Time::NEVER);
    }

    /// Their calls were forgotten. Those that still want their locks will ask again.
    pub(super) fn unsend_ops(&mut self, now: Time) {
        for id in self.select_ops(Op::was_sent) {
            let Some(op) = self.ops.get_mut(&id) else { continue };
            op.stage = Stage::Unsent;
            match op.task {
                Task::Acquire { cancelled: Some(why), .. } => self.stop_waiting(now, id, why),
                _ => _ = self.unsent.insert(id),
            }
        }
    }

    pub(super) fn fail_ops(&mut self, now: Time, error: &Error, matches: impl Fn(&Op) -> bool) {
        // All are ended before any queue moves, or one of them could be sent in between.
        let names: Vec<_> =
            self.select_ops(matches).into_iter().flat_map(|id| self.end_op(id, Err(error.clone()))).collect();
        names.iter().for_each(|(name, _)| self.serve_local_queue(now, name));
    }

    fn finish(&mut self, now: Time, id: OpId, result: Result<Done>) {
        self.end_op(id, result).iter().for_each(|(name, _)| self.serve_local_queue(now, name));
    }

    /// Returns the locks whose local queues may now move.
    pub(super) fn end_op(&mut self, id: OpId, result: Result<Done>) -> Locks {
        self.set_timer(id, Time::NEVER);
        self.unsent.remove(&id);
        let Some(op) = self.ops.remove(&id) else { return Locks::new() };
        let granted = result.is_ok();
        if !op.reported {
            self.outputs.push_back(Output::Finished(id, result));
        }
        let Task::Acquire { locks, user, .. } = op.task else { return Locks::new() };
        for (name, _) in &locks {
            let entry = self.holds.entry(name);
            entry.forget_loss_of(user.filter(|_| granted));
            if op.stage != Stage::Local {
                entry.asking -= 1;
                entry.asking_alone -= u32::from(locks.len() == 1);
            } else if !granted {
                entry.queue.retain(|&queued| queued != id);
            }
        }
        locks
    }

    fn add_op(&mut self, now: Time, task: Task) -> OpId {
        let id = self.next_id();
        self.ops
            .insert(id, Op { task, stage: Stage::Local, started: now, timer: Time::NEVER, reported: false });
        id
    }

    fn set_timer(&mut self, id: OpId, at: Time) {
        let Some(op) = self.ops.get_mut(&id).filter(|op| op.timer != at) else { return };
        self.timers.remove(&(op.timer, id));
        op.timer = at;
        self.timers.extend((at != Time::NEVER).then_some((at, id)));
    }

    /// Oldest first.
    pub(super) fn select_ops(&self, matches: impl Fn(&Op) -> bool) -> Vec<OpId> {
        let mut ids: Vec<_> = self.ops.iter().filter(|(_, op)| matches(op)).map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids
    }

    fn check_room(&self) -> Result<()> {
        match self.ops.len() {
            _ if self.closed => Err(closed()),
            MAX_WAITERS_PER_CLIENT.. => Err(ErrorKind::Limit
                .because(format!("this client has {MAX_WAITERS_PER_CLIENT} requests waiting, the limit"))),
            _ => Ok(()),
        }
    }
}

fn classic_id(locks: &[(Name, Mode)], may_stop_waiting: bool) -> Result<u64> {
    match locks {
        [(name, Mode::Exclusive)] if !may_stop_waiting => name.id().ok_or_else(unsupported),
        _ => Err(unsupported()),
    }
}

fn unsupported() -> Error {
    ErrorKind::Unsupported.because("this is a classic lab server, which supports only a waiting acquire, release and stat of one numbered lock")
}

fn gave_up(locks: &[(Name, Mode)], why: ErrorKind) -> Error {
    let others = if locks.len() > 1 { " and the others" } else { "" };
    let verb = if why == ErrorKind::Cancelled { "cancelled the wait for" } else { "did not obtain" };
    why.because(format!("{verb} lock {}{others}", locks[0].0))
}
