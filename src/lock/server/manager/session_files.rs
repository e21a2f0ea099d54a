//! What is particular to a session that has a file in a `local:` folder.
//!
//! The file is brought up to date within the step that changes the table, so it lists every hold that
//! its client may believe in, and none that has passed on. Such a session has no record in the store
//! and pins no name. A new term takes its holds from the file, and does not wait for its reclaim.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::breaks::Breaks;
use super::core::{Core, cannot_write_file};
use super::owners::{Session, SessionFile, Stage};
use super::timed_holds::TimedHolds;
use super::{conversions, reclaims, sessions};
use crate::Result;
use crate::lock::protocol::messages::{Profile, SessionId};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::session_file::{FileId, Found, Ledger, Listed, ServerFolder};
use crate::lock::protocol::terms::Attachment;
use crate::lock::server::table::{Hold, Kind, OwnerKey, TimeLimit, Usage, Waiter};
use crate::lock::server::work::Budget;
use crate::sys::{Time, log_later};

/// A waiter that takes longer to accept its grant counts as stopped, and loses its turn.
const OFFER_TIME: Duration = Duration::from_millis(500);

/// What a server of a `local:` folder starts from.
pub struct LocalFolder {
    pub folder: Box<dyn ServerFolder>,
    pub sessions: Vec<Found>,
}

impl LocalFolder {
    /// Above every token and session id in the files, even if the stored ceiling was lost.
    pub fn token_ceiling(&self) -> Token {
        let tokens = |found: &Found| {
            found.holds.iter().map(|hold| hold.token).fold(Token(found.session.0), Token::max)
        };
        self.sessions.iter().map(|found| tokens(found) + 1).max().unwrap_or_default()
    }
}

pub fn begin(
    folder: &dyn ServerFolder,
    file: FileId,
    id: SessionId,
    profile: &Profile,
) -> Result<SessionFile> {
    let ledger = Ledger::begin(folder.open(file)?, id, profile).map_err(cannot_write_file)?;
    Ok(SessionFile { ledger, unclaimed: BTreeSet::new(), offers: VecDeque::new(), pause: None })
}

/// For a term that has yet to grant anything.
pub fn inherit(core: &mut Core, timed: &TimedHolds, now: Time, found: Found) {
    let Found { session: id, profile, holds, ledger } = found;
    // A link or a copy of another file.
    if core.owners.find(id).is_some() {
        return;
    }
    let mut session = Session::new(id, profile, None, Stage::Awaited);
    let (unclaimed, pause) = (ledger.grants().collect(), Some(sessions::FIRST_PAUSE));
    session.file = Some(Box::new(SessionFile { ledger, unclaimed, offers: VecDeque::new(), pause }));
    let owner = core.owners.add_session(session);
    sessions::start_lease(core, now, owner);
    for Listed { name, mode, token, attachment } in holds {
        if !reclaims::restore(core, timed, &name, Hold::new(now, owner, token, mode).with(attachment)) {
            log_later!(Warn, "two files list lock {name}; the grant with token {token} is void");
            file_of(core, owner).ledger.mark_taken(&name, token);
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
    file_of(core, owner).pause = None;
    for (name, claim) in claims {
        confirm_claim(core, breaks, &name, claim);
    }
    if is_last {
        // These are the grants and releases that were on their way when the last server ended.
        for (token, name) in std::mem::take(&mut file_of(core, owner).unclaimed) {
            core.release(now, owner, &name, token);
        }
    }
}

fn confirm_claim(core: &mut Core, breaks: &mut Breaks, name: &Name, claim: Hold) {
    let Hold { owner, token, .. } = claim;
    file_of(core, owner).unclaimed.remove(&(token, name.clone()));
    // An upgrade that the client never heard of is undone. Its hold is alone.
    if let Some(upgraded) = core.table.lock(name).holders.oldest()
        && upgraded.owner == owner
        && (upgraded.first_token()..upgraded.token).contains(&token)
    {
        let unheard = (upgraded.token, name.clone());
        conversions::convert(core, owner, name, unheard.0, Mode::Shared, token);
        core.owners.session_mut(owner).expect("it is a session").broken.remove(&unheard);
        breaks.start_again(&mut core.agenda);
    }
    let Some(hold) = core.table.hold(name, token).filter(|hold| hold.owner == owner) else {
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
#[inline]
pub fn note_offer(core: &mut Core, now: Time, waiter: Waiter, token: Token) {
    let Some(Session { file: Some(file), .. }) = core.owners.session_mut(waiter.owner) else { return };
    if waiter.terms.as_ref().is_some_and(|terms| terms.upgrades.is_some()) {
        return;
    }
    while file.offers.front().is_some_and(|&(_, token, _)| file.ledger.has_accepted(token)) {
        file.offers.pop_front();
    }
    for (name, _) in &waiter.locks {
        file.ledger.mark_offered(name, token);
    }
    file.offers.push_back((now, token, waiter.locks));
}

/// Takes back the grants that a stopped waiter has not accepted in time, or a dead one at all. They
/// leave no minimum hold, since nothing was done under them.
pub fn withdraw_offers(
    core: &mut Core,
    timed: &mut TimedHolds,
    now: Time,
    id: SessionId,
    budget: &mut Budget,
) {
    while let Some((owner, Session { file: Some(file), .. })) = core.owners.find_mut(id)
        && let Some((since, token, _)) = file.offers.front_mut()
    {
        if timed.is_unanswered(id, *token) {
            return *since = now;
        }
        if now - *since < OFFER_TIME && file.ledger.is_locked() {
            return;
        }
        let (_, token, locks) = file.offers.pop_front().expect("it was just looked at");
        if file.ledger.withdraw(token) {
            budget.spend(locks.len());
            for (name, _) in &locks {
                if timed.limit_of(id, name, token) != TimeLimit::None {
                    timed.remove(core, now, name, token);
                }
                core.release(now, owner, name, token);
            }
        }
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
            if core.owners.session_mut(owner).and_then(Session::ending).is_some_and(|it| it.may_free_locks())
            {
                core.release(now, owner, name, token);
            } else if !has_slots {
                // Whatever the others are, this one decides.
                break;
            }
        }
    }
}

fn next_holder(core: &Core, name: &Name, after: Option<Token>) -> Option<(OwnerKey, Token, bool)> {
    let hold = core.table.lock(name).holders.after(after).next()?;
    Some((hold.owner, hold.token, !hold.slots().is_empty()))
}

fn file_of(core: &mut Core, owner: OwnerKey) -> &mut SessionFile {
    core.owners.session_mut(owner).and_then(|session| session.file.as_mut()).expect("the session has a file")
}
