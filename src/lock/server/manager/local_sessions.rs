//! What is particular to a session that has a file in a `local:` folder.
//!
//! The file is brought up to date within the step that changes the table, so it lists every hold that
//! its client may believe in, and none that has passed on. Such a session has no record in the store
//! and pins no name. A new term takes its holds from the file, and does not wait for its reclaim.

use std::sync::Arc;

use super::breaks::Breaks;
use super::core::{ClientFile, Core, Job, Session, cannot_write_file};
use super::timed_holds::TimedHolds;
use super::{conversions, restarts, sessions};
use crate::lock::protocol::messages::{Profile, SessionId};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::session_file::{FileId, Found, Ledger, Listed, ServerFolder};
use crate::lock::protocol::terms::Attachment;
use crate::lock::server::table::{Hold, Kind, OwnerKey, Usage, Waiter};
use crate::lock::server::work::Budget;
use crate::rpc::server::reply_cache::Caller;
use crate::sys::{Time, log_later};
use crate::{ErrorKind, Result};

/// The date reaches it in 2112, so a higher one in a file was scribbled there. Following that one would take
/// every client's tokens past 2^53, for good.
const HIGHEST_TRUE_TOKEN: Token = Token(1 << 52);

/// What a server of a `local:` folder starts from.
pub struct LocalFolder {
    pub folder: Box<dyn ServerFolder>,
    pub sessions: Vec<Found>,
}

impl LocalFolder {
    /// Above every token and session id in the files, even if the stored ceiling was lost.
    pub fn token_ceiling(&self) -> Token {
        let ids = self.sessions.iter().map(|found| Token(found.session.0));
        let tokens = self.sessions.iter().flat_map(|found| &found.holds).map(|hold| hold.token);
        let highest = ids.chain(tokens).filter(|&token| token <= HIGHEST_TRUE_TOKEN).max();
        highest.map_or(Token::NONE, |token| token + 1)
    }
}

pub fn begin(
    folder: &dyn ServerFolder,
    file: FileId,
    id: SessionId,
    profile: &Profile,
) -> Result<ClientFile> {
    Ledger::begin(folder.open(file)?, id, profile).map(ClientFile::new).map_err(cannot_write_file)
}

/// For a term that has yet to grant anything.
pub fn inherit(core: &mut Core, timed: &TimedHolds, now: Time, found: Found) {
    let Found { session: id, profile, holds, ledger } = found;
    // A link or a copy of another file.
    if core.owners.find(id).is_some() {
        return;
    }
    let mut file = ClientFile::new(ledger);
    file.set_connected(false);
    let mut session = Session::from_file(id, profile, file);
    session.start_lease(now, &mut core.agenda);
    let owner = core.owners.add_session(session);
    for Listed { name, mode, token, attachment } in holds {
        if !restarts::restore(core, timed, &name, Hold::new(now, owner, token, mode).with(attachment)) {
            log_later!(Warn, "two files list lock {name}; the grant with token {token} is void");
            file_of(core, owner).ledger().mark_taken(&name, token);
        }
    }
}

/// For a reclaim. The file may be a message ahead of its client, or behind, and what the client believes stands.
pub fn confirm(
    core: &mut Core,
    breaks: &mut Breaks,
    now: Time,
    owner: OwnerKey,
    claims: impl Iterator<Item = (Name, Hold)>,
    is_last: bool,
) {
    file_of(core, owner).set_connected(true);
    for (name, claim) in claims {
        confirm_claim(core, breaks, &name, claim);
    }
    if is_last {
        // These are the grants and releases that were on their way when the last server ended.
        while let Some((token, name)) = file_of(core, owner).take_unclaimed() {
            core.release(now, owner, &name, token);
        }
    }
}

fn confirm_claim(core: &mut Core, breaks: &mut Breaks, name: &Name, claim: Hold) {
    let Hold { owner, token, .. } = claim;
    file_of(core, owner).claim(token, name);
    // An upgrade that the client never heard of is undone. Its hold is alone.
    if let Some(upgraded) = core.table().lock(name).holders.oldest()
        && upgraded.owner == owner
        && (upgraded.first_token()..upgraded.token).contains(&token)
    {
        let unheard = upgraded.token;
        conversions::convert(core, owner, name, unheard, Mode::Shared, token);
        core.owners.expect_session(owner).remove_broken(name, unheard, &mut core.agenda);
        breaks.start_again(&mut core.agenda);
    }
    let Some(hold) = core.table().hold(name, token).filter(|hold| hold.owner == owner) else {
        return core.recall(owner, name.clone(), token, Some(Arc::default()));
    };
    let usage = hold.usage;
    if (hold.kind(), claim.mode) == (Kind::Exclusive, Mode::Shared) {
        conversions::convert(core, owner, name, token, Mode::Shared, token);
    }
    if let Some(Attachment { edition, value, .. }) = claim.attachment.map(|attachment| *attachment) {
        // The client sends a value that could not be listed here again.
        let _ = conversions::set_value(core, name, token, edition, value);
    }
    // A server leaves when its folder moves, and only an acquire that is sent looks at the path.
    if usage == Usage::Cached {
        core.recall(owner, name.clone(), token, None);
    }
}

/// For a waiter that has just been granted this token.
pub fn note_tentative(core: &mut Core, now: Time, waiter: Waiter, token: Token) {
    if let Some(file) = core.owners.session_mut(waiter.owner).and_then(Session::file)
        && waiter.upgrades().is_none()
    {
        file.add_tentative(now, token, waiter.locks);
    }
}

/// A closed socket is not a dead holder, but it is a reason to look at a session's file.
pub fn note_connected(core: &mut Core, caller: Caller, is_connected: bool) {
    if let Some(id) = core.owners.session_with_file(caller)
        && let Some(file) = core.owners.find_mut(id).and_then(|(_, session)| session.file())
    {
        file.set_connected(is_connected);
        core.agenda.add(Job::CheckSession(id));
    }
}

/// Looks at the session's file, if it has one.
pub fn check(core: &mut Core, timed: &mut TimedHolds, now: Time, owner: OwnerKey, budget: &mut Budget) {
    let session = core.owners.expect_session(owner);
    let id = session.id();
    let Some(file) = session.file() else { return };
    // Its words no longer say what it holds. So it keeps everything, until it lets go of the file.
    if file.ledger().end_if_wiped() {
        log_later!(Warn, "the file of {session} was shortened or overwritten, so it must give up its locks");
        let cause = "its file in the local folder was shortened or overwritten";
        sessions::fail_watch(core, owner, ErrorKind::Lost.because(cause));
    }
    while let Some((token, locks)) =
        file_of(core, owner).withdraw_tentative(now, &|token| timed.is_unanswered(id, token))
    {
        budget.spend(locks.len());
        for (name, _) in &locks {
            timed.decline(core, now, owner, name, token);
        }
    }
    if !file_of(core, owner).ledger().is_locked() {
        sessions::note_death(core, owner);
    }
}

/// Before a try is judged, so that no dead holder fails it.
pub fn free_from_the_dead(core: &mut Core, now: Time, waiter: &Waiter) {
    for (name, _) in &waiter.locks {
        let mut last = None;
        while let Some((owner, token, has_slots)) = next_holder(core, name, last) {
            last = Some(token);
            if core.owners.ledger(owner).is_some_and(|ledger| !ledger.is_locked()) {
                sessions::note_death(core, owner);
            }
            if core.owners.session(owner).is_some_and(Session::may_free_locks) {
                core.release(now, owner, name, token);
            } else if !has_slots {
                // Whatever the others are, this one decides.
                break;
            }
        }
    }
}

fn next_holder(core: &Core, name: &Name, after: Option<Token>) -> Option<(OwnerKey, Token, bool)> {
    let hold = core.table().lock(name).holders.after(after).next()?;
    Some((hold.owner, hold.token, !hold.slots().is_empty()))
}

fn file_of(core: &mut Core, owner: OwnerKey) -> &mut ClientFile {
    core.owners.expect_session(owner).file().expect("the session has a file")
}
