//! What is particular to the sessions that have a file in a `local:` folder.
//!
//! The file stands in for a stored record and for pins. A new term takes a session's holds from it, and
//! does not wait for the reclaim. The session lives for as long as its client keeps the file locked.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::agenda::Agenda;
use super::chores::Chore;
use super::register::{Register, cannot_write_file};
use super::room::Allowance;
use super::session::Session;
use super::sessions::Sessions;
use super::timed_holds::TimedHolds;
use super::{conversions, recovery};
use crate::lock::protocol::messages::{Profile, SessionId};
use crate::lock::protocol::name::{Locks, Mode, Name, Token};
use crate::lock::protocol::session_file::{FileId, Found, Ledger, Listed, ServerFolder};
use crate::lock::protocol::terms::Amendment;
use crate::lock::server::store::SessionRecord;
use crate::lock::server::table::{Hold, Kind, OwnerKey, Usage, Waiter};
use crate::rpc::server::reply_cache::Caller;
use crate::sys::{Time, log_later};
use crate::{ErrorKind, Map, Result};

/// No event tells that a file's lock is gone. A closed socket is only a hint: it comes a moment before
/// the death, or long before it if a command has inherited the file, or never if a child has the socket.
/// So every file is looked at, and one without a connection more often: its pause doubles up to the last.
const PAUSE_BETWEEN_LOOKS: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LAST_PAUSE: Duration = Duration::from_millis(20);

/// A waiter that takes longer to accept its grant counts as stopped, and loses its turn.
const ACCEPT_TIME: Duration = Duration::from_millis(500);

/// The date reaches it in 2112, so a higher one in a file was scribbled there. Following that one would take
/// every client's tokens past 2^53, for good.
const HIGHEST_TRUE_TOKEN: Token = Token(1 << 52);

/// What a server of a `local:` folder starts from.
pub struct LocalFolder {
    pub folder: Box<dyn ServerFolder>,
    pub sessions: Vec<Found>,
}

/// Above every token and session id in the files, even if the stored ceiling was lost.
pub fn token_ceiling(sessions: &[Found]) -> Token {
    let ids = sessions.iter().map(|found| Token(found.session.0));
    let tokens = sessions.iter().flat_map(|found| &found.holds).map(|hold| hold.token);
    let highest = ids.chain(tokens).filter(|&token| token <= HIGHEST_TRUE_TOKEN).max();
    highest.map_or(Token::NONE, |token| token + 1)
}

/// It outlasts its session until the next chore for that.
#[derive(Default)]
struct ClientFile {
    caller: Option<Caller>,
    /// Of the grants that an earlier server listed, those that the client has yet to name.
    unclaimed: BTreeSet<(Token, Name)>,
    /// The grants from the queue that the client may not have accepted yet, oldest first.
    tentative: VecDeque<(Time, Token, Locks)>,
    /// Until the next look at its lock, while its client has no connection.
    pause: Option<Duration>,
    look_at: Option<Time>,
}

#[derive(Default)]
pub struct ClientFiles {
    folder: Option<Box<dyn ServerFolder>>,
    files: Map<SessionId, Box<ClientFile>>,
    /// Each caller's newest. A client uses one session at a time.
    by_caller: Map<Caller, SessionId>,
}

impl ClientFiles {
    pub fn new(folder: Option<Box<dyn ServerFolder>>) -> Self {
        Self { folder, ..Self::default() }
    }

    /// For a session that is about to be opened.
    pub fn begin(
        &mut self,
        agenda: &mut Agenda,
        caller: Caller,
        file: FileId,
        id: SessionId,
        profile: &Profile,
    ) -> Result<Ledger> {
        let file = self.folder.as_ref().ok_or(ErrorKind::NoProcedure)?.open(file)?;
        let ledger = Ledger::begin(file, id, profile).map_err(cannot_write_file)?;
        self.tie(agenda, id, caller);
        Ok(ledger)
    }

    /// The session, which has a file, is this caller's from now on.
    pub fn tie(&mut self, agenda: &mut Agenda, id: SessionId, caller: Caller) {
        let file = self.files.entry(id).or_default();
        (file.caller, file.pause) = (Some(caller), None);
        file.look_later(agenda, id);
        self.by_caller.insert(caller, id);
    }

    /// For a term that has yet to grant anything.
    pub fn inherit(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        sessions: &mut Sessions,
        timed: &TimedHolds,
        found: Found,
    ) {
        let Found { session: id, profile, holds, ledger } = found;
        // A link or a copy of another file.
        if sessions.get(id).is_some() {
            return;
        }
        let file = self.files.entry(id).or_default();
        file.unclaimed.extend(ledger.grants());
        file.pause = Some(FIRST_PAUSE);
        file.look_later(agenda, id);
        let record = SessionRecord { profile, ..SessionRecord::default() };
        let session = sessions.insert(Session::new(register, id, record, Some(ledger)));
        session.inherit(agenda);
        for hold in holds {
            let (name, token) = (hold.name.clone(), hold.token);
            if !recovery::restore(register, agenda, timed, session, hold) {
                log_later!(Warn, "two files list lock {name}; the grant with token {token} is void");
                ledger_of(register, session).mark_taken(&name, token);
            }
        }
    }

    /// For a reclaim. The file may be a message ahead of its client, or behind, and what the client believes stands.
    pub fn confirm(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        session: &Session,
        claims: Vec<Listed>,
        is_last: bool,
        memory: Allowance,
    ) {
        let unclaimed = &mut self.files.entry(session.id()).or_default().unclaimed;
        for claim in claims {
            unclaimed.remove(&(claim.token, claim.name.clone()));
            confirm_claim(register, agenda, session.owner(), claim, memory);
        }
        // These are the grants and releases that were on their way when the last server ended.
        while is_last && let Some((token, name)) = unclaimed.pop_first() {
            register.release(agenda, session.owner(), &name, token);
        }
    }

    /// For a waiter that has just been granted this token.
    pub fn note_tentative(&mut self, register: &Register, now: Time, waiter: Waiter, token: Token) {
        let owner = register.owner(waiter.owner);
        let Some(ledger) = owner.ledger().filter(|_| waiter.upgrades().is_none()) else { return };
        let Some(file) = owner.session().and_then(|id| self.files.get_mut(&id)) else { return };
        while file.tentative.front().is_some_and(|&(_, token, _)| ledger.has_accepted(token)) {
            file.tentative.pop_front();
        }
        file.tentative.push_back((now, token, waiter.locks));
    }

    /// A closed socket is not a dead holder, but it is a reason to look at a session's file.
    pub fn note_connected(&mut self, agenda: &mut Agenda, caller: Caller, is_connected: bool) {
        if let Some(&id) = self.by_caller.get(&caller)
            && let Some(file) = self.files.get_mut(&id)
        {
            file.pause = if is_connected { None } else { Some(FIRST_PAUSE) };
            agenda.add(Chore::LookAtFile(id));
        }
    }

    pub fn look(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        timed: &mut TimedHolds,
        session: &mut Session,
    ) {
        let file = self.files.entry(session.id()).or_default();
        // Its words no longer say what it holds. So it keeps everything, until it lets go of the file.
        if register.end_file_if_wiped(session.owner()) {
            log_later!(
                Warn,
                "the file of {session} was shortened or overwritten, so it must give up its locks"
            );
            let cause = "its file in the local folder was shortened or overwritten";
            session.fail_watch(agenda, ErrorKind::Lost.because(cause));
        }
        while let Some((token, locks)) =
            file.withdraw_tentative(agenda.now(), ledger_of(register, session), timed)
        {
            agenda.spend(locks.len());
            for (name, _) in &locks {
                timed.decline(register, agenda, session.owner(), name, token);
            }
        }
        if !ledger_of(register, session).is_locked() {
            session.note_death(register, agenda);
        }
        file.look_later(agenda, session.id());
    }

    /// For a session that has ended.
    pub fn forget(&mut self, agenda: &mut Agenda, id: SessionId) {
        let Some(mut file) = self.files.remove(&id) else { return };
        agenda.move_timer(&mut file.look_at, None, Chore::LookAtFile(id));
        if let Some(caller) = file.caller.filter(|caller| self.by_caller.get(caller) == Some(&id)) {
            self.by_caller.remove(&caller);
        }
    }

    pub fn has_folder(&self) -> bool {
        self.folder.is_some()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.files.len() + self.by_caller.len() == 0
    }
}

impl ClientFile {
    /// The next grant that a stopped client has not accepted in time, or a dead one at all. The caller frees
    /// its locks. The time of one that waits for the store has yet to begin.
    fn withdraw_tentative(
        &mut self,
        now: Time,
        ledger: &Ledger,
        timed: &TimedHolds,
    ) -> Option<(Token, Locks)> {
        loop {
            let (since, token, _) = self.tentative.front_mut()?;
            if timed.is_unanswered(*token) {
                *since = now;
                return None;
            }
            if now - *since < ACCEPT_TIME && ledger.is_locked() {
                return None;
            }
            let (_, token, locks) = self.tentative.pop_front()?;
            if ledger.withdraw(token) {
                return Some((token, locks));
            }
        }
    }

    fn look_later(&mut self, agenda: &mut Agenda, id: SessionId) {
        // Those with a connection all at the same moments, so that an idle server wakes rarely.
        let since_last =
            Duration::from_nanos(agenda.now().as_nanos() % PAUSE_BETWEEN_LOOKS.as_nanos() as u64);
        let at = agenda.now() + self.pause.unwrap_or(PAUSE_BETWEEN_LOOKS - since_last);
        self.pause = self.pause.map(|pause| LAST_PAUSE.min(pause * 2));
        agenda.move_timer(&mut self.look_at, Some(at), Chore::LookAtFile(id));
    }
}

/// Before a try is judged, so that no dead holder fails it. Its own session may be among the dead.
pub fn free_from_the_dead(
    register: &mut Register,
    agenda: &mut Agenda,
    sessions: &mut Sessions,
    waiter: &Waiter,
) -> Result<()> {
    for (name, _) in &waiter.locks {
        let mut last = None;
        while let Some(hold @ &Hold { owner, token, .. }) =
            register.table().lock(name).holders().next_after(last)
        {
            last = Some(token);
            let (has_slots, id) = (!hold.slots().is_empty(), register.owner(owner).session());
            let mut session = id.and_then(|id| sessions.find(id).ok());
            if let Some(session) = &mut session
                && register.owner(owner).ledger().is_some_and(|ledger| !ledger.is_locked())
            {
                session.note_death(register, agenda);
            }
            if session.is_some_and(|session| session.may_free_locks(agenda)) {
                register.release(agenda, owner, name, token);
            } else if !has_slots {
                // Whatever the others are, this one decides.
                break;
            }
        }
    }
    if register.owner(waiter.owner).has_ended() { Err(ErrorKind::NotFound.into()) } else { Ok(()) }
}

fn confirm_claim(
    register: &mut Register,
    agenda: &mut Agenda,
    owner: OwnerKey,
    claim: Listed,
    memory: Allowance,
) {
    let Listed { name, mode, token, attachment } = claim;
    // An upgrade that the client never heard of is undone. Its hold is alone.
    if let Some(upgraded) = register.table().lock(&name).holders().oldest()
        && upgraded.owner == owner
        && (upgraded.first_token()..upgraded.token).contains(&token)
    {
        register.convert(agenda, &name, upgraded.token, Mode::Shared, token);
    }
    let Some(hold) = register.table().hold_of(owner, &name, token) else {
        return register.recall(agenda, owner, name, token, Some(Arc::default()));
    };
    let (usage, kind) = (hold.usage, hold.kind());
    // The client sends a value that could not be listed here again.
    let value = Amendment::Value { edition: attachment.edition, value: attachment.value };
    let _ = conversions::amend(register, agenda, (&name, token), value, memory);
    if (kind, mode) == (Kind::Exclusive, Mode::Shared) {
        register.convert(agenda, &name, token, Mode::Shared, token);
    }
    // A server leaves when its folder moves, and only an acquire that is sent looks at the path.
    if usage == Usage::Cached {
        register.recall(agenda, owner, name, token, None);
    }
}

fn ledger_of<'a>(register: &'a Register, session: &Session) -> &'a Ledger {
    register.owner(session.owner()).ledger().expect("the session has a file")
}
