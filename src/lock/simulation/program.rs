//! The program in a client process: threads that take and release locks, and their callbacks.

use std::time::Duration;

use super::client::{ClientKind, ClientProcess};
use super::coverage::Path;
use super::env::Env;
use super::event::{Event, Job, MS, Micros};
use super::oracle::Claim;
use super::program_state::{LockProgram, ProgramThread, Use};
use super::promises::Share;
use super::sockets;
use crate::lock::client::session::{Asker, Done, EndCause, Recipient, Releasing, RequestId, Waiting};
use crate::lock::protocol::messages::{Message, RequestNumber, SessionId, decode_result};
use crate::lock::protocol::name::{Grants, Locks, Mode, Name, Token};
use crate::lock::protocol::terms::Attachment;
use crate::sys::{ThreadId, Time};
use crate::{ErrorKind, Result};

/// For a try to reach the server, and then a cancel, on a slow clock.
const OVERTIME: Duration = Duration::from_millis(2200);
const CLOSE_TIME: Micros = 2000 * MS;

/// How often a step that could go the short way does.
fn short_rate(env: &Env) -> u32 {
    if env.plan.favours_words { 930 } else { 700 }
}

impl ClientProcess {
    pub fn start_threads(&mut self, env: &mut Env) {
        let most = if env.plan.favours_words { 2 } else { 3 };
        for thread in 0..if self.kind == ClientKind::Operator { 0 } else { env.rng.usize(1..=most) } {
            self.program.threads.push(ProgramThread::Resting);
            self.after_a_while(env, Job::Resume(thread));
        }
        if self.kind == ClientKind::Operator && env.plan.terms_rate > 0 {
            self.watch(env);
        }
    }

    pub fn is_finished(&self) -> bool {
        let LockProgram { threads, callbacks, closing, .. } = &self.program;
        self.channel.is_some()
            && (*callbacks, *closing) == (0, false)
            && threads.iter().all(|thread| matches!(thread, ProgramThread::Finished))
    }

    pub fn run_job(&mut self, env: &mut Env, job: Job) {
        let now = env.clock(self.pid);
        match job {
            Job::Resume(thread) => {
                let backs_off = self.is_backing_off();
                self.program.threads[thread] =
                    match std::mem::replace(&mut self.program.threads[thread], ProgramThread::Resting) {
                        ProgramThread::Resting if self.program.closing => ProgramThread::Finished,
                        ProgramThread::Resting if backs_off => self.rest(env, thread),
                        ProgramThread::Resting => self.acquire(env, thread),
                        ProgramThread::Holding(held) if self.must_keep_holding(env) => {
                            self.after_a_while(env, Job::Resume(thread));
                            ProgramThread::Holding(held)
                        }
                        ProgramThread::Holding(held) => match self.amend(env, thread, held) {
                            Ok(amending) => amending,
                            Err(held) => self.release(env, thread, &held),
                        },
                        ProgramThread::Flushing(grants) => self.give_back(env, thread, grants),
                        other => unreachable!("{other:?} waits for no job"),
                    }
            }
            Job::Cancel(id) => {
                let accepted = self.session.cancel(now, id).is_ok();
                if let Some(ProgramThread::Acquiring { cancelled, .. }) =
                    self.thread_of(id).map(|it| &mut self.program.threads[it])
                {
                    *cancelled = accepted;
                }
            }
            Job::GiveUp(tag) => self.give_up(env, tag),
            Job::CallbackReturns { name, token, gives_back } => {
                self.program.callbacks -= 1;
                env.oracle.drop_claim(self.pid, &name, token);
                if gives_back {
                    let _ = self.session.give_back(now, &[(name, token)], Recipient::Nobody);
                }
            }
            Job::StopClosing => sockets::end_process(env, self.pid),
            Job::BeginExit => {
                let had_session = self.session.id().is_some();
                self.session.wind_down(now, Time::NEVER);
                self.pump(env);
                env.coverage.reach_if(had_session && self.session.id().is_none(), Path::ExitEndedSession);
                self.after_a_while(env, Job::FinishExit);
            }
            Job::FinishExit if env.rng.bool() => sockets::end_process(env, self.pid),
            // A later exit handler may wait for the threads, which must then still get their locks.
            Job::FinishExit => {
                env.coverage.reach(Path::LivedOnAfterExit);
                self.session.wind_down(now, now);
            }
        }
    }

    /// The token check, which is all that a program has to go by.
    pub fn believes(&mut self, env: &Env, thread: usize, name: &Name, token: Token) -> bool {
        let now = env.clock(self.pid);
        let asker = Asker { token: Some(token), thread: ThreadId(thread as u64), is_unread: false };
        self.session.holds().records().check(name.into(), asker, |_: &mut _| now).is_some()
            || self.session.check(now, name, asker).is_ok()
    }

    /// `None` if the client has no such grant.
    pub fn find_grant(&self, name: &Name, token: Token) -> Option<Attachment> {
        self.session.holds().attachment(name, token)
    }

    pub fn attachment(&self, name: &Name, token: Token) -> Attachment {
        self.find_grant(name, token).unwrap_or_default()
    }

    pub fn break_lock(&mut self, env: &mut Env, name: Name) {
        let asked = self.session.query(
            env.clock(self.pid),
            Message::Break { name: name.clone(), below: None },
            Recipient::Queue,
        );
        self.program.threads.retain(|thread| !matches!(thread, ProgramThread::Finished));
        self.program.threads.extend(asked.map(|op| ProgramThread::Breaking(op, Some(name))));
        self.finish_turn(env);
    }

    pub fn evict(&mut self, env: &mut Env, session: SessionId) {
        let asked = self.session.query(env.clock(self.pid), Message::Evict { session }, Recipient::Queue);
        self.program.threads.extend(asked.map(|op| ProgramThread::Breaking(op, None)));
        self.finish_turn(env);
    }

    pub fn on_finished(&mut self, env: &mut Env, id: RequestId, result: Result<Done>) {
        if self.program.watch == Some(id) {
            return self.on_watched(env, result);
        }
        let Some(thread) = self.thread_of(id) else { return };
        self.program.threads[thread] =
            match (std::mem::replace(&mut self.program.threads[thread], ProgramThread::Resting), result) {
                (ProgramThread::Acquiring { locks, cancelled, .. }, Ok(Done::Token(token))) => {
                    env.coverage.reach_if(cancelled, Path::GrantBeatCancel);
                    if cancelled && !self.caches && env.rng.bool() {
                        let names = Vec::from_iter(locks.into_iter().map(|(name, _)| name));
                        let _ = self.session.decline(env.clock(self.pid), &names, token);
                        self.rest(env, thread)
                    } else {
                        self.hold(env, thread, locks, token)
                    }
                }
                (ProgramThread::Amending(_, held), result) => self.on_amended(env, thread, held, result),
                (ProgramThread::Acquiring { timeout, started, cancelled, .. }, Err(error)) => {
                    let waited = Duration::from_micros(env.now - started);
                    let was_paused = env.hosts[self.pid].paused_until >= started;
                    assert!(
                        was_paused || waited <= timeout.saturating_add(OVERTIME),
                        "an acquire outstayed its timeout"
                    );
                    match error.kind() {
                        ErrorKind::Retry if timeout.is_zero() => env.coverage.reach(Path::TryRefused),
                        ErrorKind::Retry => {
                            assert!(waited + waited / 10 >= timeout, "an acquire gave up before its time");
                            env.coverage.reach(Path::TimedOut);
                        }
                        ErrorKind::Cancelled => {
                            assert!(cancelled || self.program.closed, "an acquire was cancelled by nobody");
                            env.coverage.reach(Path::Cancelled);
                        }
                        ErrorKind::Timeout | ErrorKind::Unreachable => {
                            env.coverage.reach(Path::ServerDidNotAnswer)
                        }
                        ErrorKind::Conflict => env.coverage.reach(Path::SlotCountRefused),
                        ErrorKind::Deadlock => self.on_deadlock(env),
                        ErrorKind::Lost | ErrorKind::Store => {}
                        ErrorKind::ServerRestarted | ErrorKind::Forgotten
                            if self.kind == ClientKind::Classic => {}
                        _ => panic!("an acquire failed with {error:?}"),
                    }
                    self.after_a_while(env, Job::Resume(thread));
                    ProgramThread::Resting
                }
                (ProgramThread::Breaking(_, Some(name)), Ok(Done::Answer(body))) => {
                    let below = Some(decode_result(&body).expect("it is a token"));
                    let asked = self.session.query(
                        env.clock(self.pid),
                        Message::Break { name, below },
                        Recipient::Queue,
                    );
                    asked.map_or(ProgramThread::Finished, |op| ProgramThread::Breaking(op, None))
                }
                (ProgramThread::Breaking(..), _) => ProgramThread::Finished,
                _ => self.rest(env, thread),
            };
    }

    pub fn on_loss(&mut self, env: &mut Env, name: Name, token: Token, broken: bool) {
        env.coverage.reach(if broken { Path::LockBroken } else { Path::LockLost });
        let flushing = |thread: &ProgramThread| matches!(thread, ProgramThread::Flushing(grants) if grants.contains(&(name.clone(), token)));
        env.coverage.reach_if(self.program.threads.iter().any(flushing), Path::LossDuringFlush);
        // Drift may eat half of the margin, and a pause all of it.
        let margin = self.session.lease().margin().as_micros() as Micros;
        let in_time = self.kind == ClientKind::Leased && env.hosts[self.pid].paused_until + margin < env.now;
        let until = if in_time { env.now + margin / 2 } else { 0 };
        for claim in &mut env.oracle.claims {
            if claim.pid == self.pid && claim.name == name && (claim.token == token || token == Token(0)) {
                claim.until = claim.until.min(until);
            }
        }
        self.call_back(env, name, token, broken);
    }

    pub fn on_return(&mut self, env: &mut Env, name: Name, token: Token) {
        env.coverage.reach(Path::FlushOnRecall);
        self.call_back(env, name, token, true);
    }

    /// In the order of `Client::close`, whatever the threads are doing.
    pub fn advance_close(&mut self, env: &mut Env) {
        if self.program.closing && !self.program.closed {
            let now = env.clock(self.pid);
            self.session.wind_down(now, Time::NEVER);
            self.pump(env);
            if self.program.callbacks > 0
                || self.program.threads.iter().any(|it| matches!(it, ProgramThread::Flushing(_)))
            {
                return;
            }
            let in_use: Vec<_> = self.session.take_over().into_iter().map(|(name, _)| name).collect();
            env.oracle.claims.retain(|claim| claim.pid != self.pid || !in_use.contains(&claim.name));
            let unflushed =
                env.oracle.claims.iter().find(|claim| claim.pid == self.pid && claim.until == Micros::MAX);
            assert!(unflushed.is_none(), "a client closed without flushing {unflushed:?}");
            env.oracle.forget_process(self.pid);
            env.coverage.reach_if(!in_use.is_empty(), Path::ClosedWhileBusy);
            trace!(env, "p{} closes", self.pid);
            self.program.closed = true;
            self.session.end(now, EndCause::Closed);
            self.pump(env);
            env.schedule(CLOSE_TIME, self.pid, Event::Job(Job::StopClosing));
        }
        if self.program.closed
            && !self.session.is_winding_down(env.clock(self.pid))
            && env.hosts[self.pid].alive
        {
            let waiting = self.program.threads.iter().filter_map(ProgramThread::op).next();
            assert!(
                waiting.is_none() || self.kind == ClientKind::Classic,
                "closing left op {waiting:?} waiting"
            );
            if let Some(channel) = self.channel.take() {
                channel.close(env);
            }
            sockets::end_process(env, self.pid);
        }
    }

    fn acquire(&mut self, env: &mut Env, thread: usize) -> ProgramThread {
        let classic = self.kind == ClientKind::Classic;
        let mut ids: Vec<_> = (0..env.plan.lock_count).collect();
        env.rng.shuffle(&mut ids);
        let several_rate = if env.plan.favours_words { 50 } else { 250 };
        ids.truncate(if !classic && env.chance(several_rate) { env.rng.usize(2..=3) } else { 1 });
        let mode = |env: &mut Env| if !classic && env.chance(350) { Mode::Shared } else { Mode::Exclusive };
        let mut locks: Locks = ids.into_iter().map(|id| (id.into(), mode(env))).collect();
        let mut terms = self.draw_terms(env, &mut locks);
        // A word pays only in a loop over one lock.
        if let Some(same) = self.program.put_back.take().filter(|_| env.chance(900)) {
            (locks, terms) = (same, None);
        }
        let timeout = match env.rng.u8(..6) {
            _ if classic || env.calm => Duration::MAX,
            0 => Duration::ZERO,
            1 | 2 => Duration::from_micros(env.span(2 * env.plan.pace)),
            _ => Duration::MAX,
        };
        // Without a user it is a non-blocking acquire.
        let user = (classic || env.chance(750)).then_some(waiting(thread));
        trace!(env, "p{} thread {thread} wants {locks:?} on {terms:?} within {timeout:?}", self.pid);
        let now = env.clock(self.pid);
        if let ([(name, mode)], None, true) = (&locks[..], &terms, env.chance(short_rate(env)))
            && let Some(token) =
                self.session.holds().records().take(name.into(), *mode, user, |_: &mut _| now)
        {
            env.coverage.reach(if self.caches { Path::ShortAcquire } else { Path::WordTaken });
            return self.hold(env, thread, locks, token);
        }
        let to = user.map_or(Recipient::Queue, Recipient::Thread);
        let op = self.session.acquire(now, &locks, terms, timeout, to).expect("an acquire can begin");
        env.coverage.reach_if(self.session.ops().get(op).is_none(), Path::CacheHit);
        if !classic && env.mishap(150) {
            self.after_a_while(env, Job::Cancel(op));
        }
        ProgramThread::Acquiring { op, locks, timeout, started: env.now, cancelled: false }
    }

    pub fn hold(&mut self, env: &mut Env, thread: usize, locks: Locks, token: Token) -> ProgramThread {
        let true_token = match &self.channel {
            Some(channel) if self.kind == ClientKind::Classic => {
                env.oracle.classic_token(channel.nonce, channel.xid)
            }
            _ => token,
        };
        trace!(env, "p{} thread {thread} holds {locks:?} under {true_token}", self.pid);
        let mut shares = Vec::new();
        for (name, mode) in locks.iter().cloned() {
            let share = Share::new(mode, &self.attachment(&name, token).slots);
            shares.push(share);
            let leased = self.kind == ClientKind::Leased;
            env.claim(Claim { pid: self.pid, name, share, token: true_token, leased, until: Micros::MAX });
        }
        self.program.granted.push(thread);
        self.program.proven |= u8::from(env.calm) << thread;
        // Some holds are long, so that restarts find locks to reclaim.
        let wait = if env.plan.favours_words && env.chance(850) {
            env.span(2 * MS)
        } else if env.mishap(200) {
            env.rng.u64(..1000 * MS)
        } else {
            env.a_while()
        };
        env.schedule(wait, self.pid, Event::Job(Job::Resume(thread)));
        ProgramThread::Holding(Use { locks, token, true_token, shares })
    }

    fn release(&mut self, env: &mut Env, thread: usize, held: &Use) -> ProgramThread {
        trace!(env, "p{} thread {thread} releases {held:?}", self.pid);
        let names: Vec<_> = held.locks.iter().map(|(name, _)| name.clone()).collect();
        let (now, is_unread) = (env.clock(self.pid), env.rng.bool());
        let asker = Asker { token: Some(held.token), thread: ThreadId(thread as u64), is_unread };
        if let ([name], true) = (&names[..], env.chance(short_rate(env)))
            && self.session.holds().records().put_back(name.into(), asker, |_: &mut _| now)
        {
            env.coverage.reach(if self.caches { Path::ShortRelease } else { Path::WordPutBack });
            if !self.caches {
                env.oracle.drop_claim(self.pid, name, held.true_token);
                self.program.put_back = Some(held.locks.clone());
                if !env.calm && env.chance(short_rate(env)) {
                    // On `local:`, a word serves only for a few milliseconds after a look at the path.
                    let wait = env.span(if env.plan.favours_words { 4 * MS } else { env.plan.pace / 4 });
                    env.schedule(wait, self.pid, Event::Job(Job::Resume(thread)));
                    return ProgramThread::Resting;
                }
            }
            return self.rest(env, thread);
        }
        if !self.caches {
            for name in &names {
                env.oracle.drop_claim(self.pid, name, held.true_token);
            }
        }
        let all_held = names.iter().all(|name| self.believes(env, thread, name, held.token));
        let grants = self.still_held(names.iter().map(|name| (name.clone(), held.token)).collect());
        let released = self.session.release(now, &names, asker, Recipient::Thread(waiting(thread)));
        let Releasing { request, to_flush, loss } = released.expect("what was acquired can be released");
        assert_eq!(loss.is_none(), all_held, "a release and the token check disagree about a loss");
        if !to_flush.is_empty() {
            env.coverage.reach(Path::FlushOnRelease);
            self.after_a_while(env, Job::Resume(thread));
            return ProgramThread::Flushing(to_flush);
        }
        self.released(env, thread, grants, request)
    }

    fn give_back(&mut self, env: &mut Env, thread: usize, grants: Grants) -> ProgramThread {
        for (name, token) in &grants {
            env.oracle.drop_claim(self.pid, name, *token);
        }
        let held = self.still_held(grants.clone());
        match self.session.give_back(env.clock(self.pid), &grants, Recipient::Queue) {
            Ok(request) => self.released(env, thread, held, request),
            Err(_) => self.rest(env, thread),
        }
    }

    fn still_held(&self, mut grants: Grants) -> Grants {
        grants.retain(|(name, token)| self.find_grant(name, *token).is_some());
        grants
    }

    /// Those of the grants that the client has no more are on their way to the server.
    fn released(
        &mut self,
        env: &mut Env,
        thread: usize,
        mut grants: Grants,
        request: Option<RequestId>,
    ) -> ProgramThread {
        if let Some(op) = request {
            return ProgramThread::Releasing(op);
        }
        grants.retain(|(name, token)| self.find_grant(name, *token).is_none());
        grants.retain(|(name, _)| !self.session.holds().has_idle_word(name));
        env.coverage.reach_if(!grants.is_empty(), Path::AsyncRelease);
        if let Some((session, _)) = self.session.id().filter(|_| !env.plan.reorders) {
            let later = self.session.new_id();
            env.oracle.expect_release(session, RequestNumber(later.0), grants);
        }
        self.rest(env, thread)
    }

    fn rest(&mut self, env: &mut Env, thread: usize) -> ProgramThread {
        if self.program.proven & (1 << thread) != 0 {
            return ProgramThread::Finished;
        }
        self.after_a_while(env, Job::Resume(thread));
        ProgramThread::Resting
    }

    fn call_back(&mut self, env: &mut Env, name: Name, token: Token, gives_back: bool) {
        self.program.callbacks += 1;
        self.after_a_while(env, Job::CallbackReturns { name, token, gives_back });
    }

    pub fn after_a_while(&self, env: &mut Env, job: Job) {
        let wait = env.a_while();
        env.schedule(wait, self.pid, Event::Job(job));
    }

    fn thread_of(&self, id: RequestId) -> Option<usize> {
        self.program.threads.iter().position(|thread| thread.op() == Some(id))
    }
}

fn waiting(thread: usize) -> Waiting {
    Waiting { thread: ThreadId(thread as u64), gets_token: true }
}
