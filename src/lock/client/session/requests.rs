//! What the program can ask of a session.

use std::time::Duration;

use super::exchange::{classic_id, unsupported};
use super::holds::{self, Released, User};
use super::ops::{Stage, Task, gave_up};
use super::{Binding, OpId, Session, closed};
use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::protocol::messages::Message;
use crate::lock::protocol::name::{Grants, Mode, Name, Token, check_names};
use crate::sys::{ThreadId, Time};
use crate::{ErrorKind, Result};

/// How long a try waits for a session to open, or for a cached lock to come back.
const TRY_TIME: Duration = Duration::from_millis(1500);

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
            if let Some(token) = self.reuse(now, name, *mode, user) {
                return Ok(Acquired::Now(token));
            }
            if is_try && self.holds.entries.get(name).is_some_and(|entry| entry.is_cached_for(*mode)) {
                return Err(gave_up(locks, ErrorKind::Retry));
            }
        }
        check_names(locks.iter().map(|(name, _)| name))?;
        self.check_room()?;
        if let Some(Binding::Classic { .. }) = self.link {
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
        if let [name] = names {
            if self.put_back(now, name, token).is_some() {
                return Ok(Release::default());
            }
        } else {
            check_names(names.iter())?;
            let is_held = |name: &&Name| {
                self.holds.entries.get(name).is_some_and(|entry| entry.find_use(token, thread).is_some())
            };
            // A token that fits one of them names a grant, whose other locks must not be stranded.
            let is_known = token.is_some() && names.iter().any(|name| is_held(&name));
            let missing = names.iter().find(|name| !is_known && !is_held(name));
            missing.map_or(Ok(()), |name| Err(holds::not_held(name)))?;
        }
        self.check_lease(now);
        let mut release = Release::default();
        for name in names {
            let entry = self.holds.entries.get_mut(name);
            match entry.and_then(|entry| Some((entry.release(token, thread)?, entry.queue.is_empty()))) {
                None if names.len() == 1 => return Err(holds::not_held(name)),
                Some((Released::Stays, true)) => continue,
                Some((Released::Stays, _)) => {}
                Some((Released::Leaves(token), _)) => release.leaving.push((name.clone(), token)),
                Some((Released::Lost, _)) | None => release.lost = Some(name.clone()),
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
        let check_at = if message.is_prompt() { Time::NEVER } else { now + self.margin() };
        let id = self.add_op(now, Task::Query(message));
        self.set_timer(id, check_at);
        self.ask_server(now, id);
        Ok(id)
    }

    /// The lab's stat call, if the server is a classic one.
    pub fn classic_stat(&self, lid: u64) -> Option<Message> {
        let Binding::Classic { clt, stat_procedure: procedure } = self.link? else { return None };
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
        if matches!(self.link, Some(Binding::Classic { .. })) { Err(unsupported()) } else { Ok(()) }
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
