//! How a new term comes by the holds of the last.
//!
//! The sessions in the store have one lease in which to reclaim theirs. When none is awaited any more,
//! the pinned names are locked for their unknown holders, the minimum holds are put back, and grants begin.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::agenda::Agenda;
use super::chores::Chore;
use super::effects::Outcome;
use super::register::Register;
use super::session::Session;
use super::sessions::Sessions;
use super::timed_holds::TimedHolds;
use crate::limits::{
    MAX_AWAITED_LISTED, MAX_LOCKS_PER_CALL, MAX_LOCKS_PER_CLIENT, MAX_WAITERS_PER_CLIENT,
    RECLAIM_TIME_PER_LOCK,
};
use crate::lock::protocol::condition::{CLIENTS_IN_A_SENTENCE, Recovery};
use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::session_file::Listed;
use crate::lock::protocol::terms::Attachment;
use crate::lock::server::store::SessionRecord;
use crate::lock::server::table::{Hold, Kind, OwnerKey, TimeLimit, Usage};
use crate::sys::{Time, log_later};
use crate::{ErrorKind, Result};

/// The limits are checked when an acquire arrives, so those that waited can take a client past them.
const MOST_HELD_BY_CLIENT: usize = MAX_LOCKS_PER_CLIENT + MAX_WAITERS_PER_CLIENT * MAX_LOCKS_PER_CALL;

pub struct RecoveryPeriod {
    began: Time,
    /// Sessions of the last term that have neither reclaimed nor been recorded as ended. The
    /// longest leases come first, since those are the ones that an operator may want to evict.
    awaited: BTreeSet<(Reverse<Option<Duration>>, SessionId)>,
    /// Pinned in the last term, so a client without a lease may hold them.
    pinned: BTreeSet<Name>,
    is_announced: bool,
}

impl RecoveryPeriod {
    pub fn begin(
        register: &mut Register,
        agenda: &mut Agenda,
        sessions: &mut Sessions,
        records: BTreeMap<SessionId, SessionRecord>,
        pinned: BTreeSet<Name>,
    ) -> Self {
        let (began, is_announced) = (agenda.now(), !records.is_empty());
        let mut period = Self { began, awaited: BTreeSet::new(), pinned, is_announced };
        for (id, record) in records {
            let session = sessions.insert(Session::new(register, id, record, None));
            session.inherit(agenda);
            period.awaited.insert(key(session));
        }
        if is_announced {
            let recovery = period.report(began, sessions, MAX_AWAITED_LISTED);
            log_later!(Warn, "{recovery}");
            for client in recovery.awaited.iter().skip(CLIENTS_IN_A_SENTENCE) {
                log_later!(Warn, "it also waits for {client}, for up to {}", in_words(client.remaining));
            }
        }
        agenda.add(Chore::Recover);
        period
    }

    /// It lists so many of the awaited.
    pub fn report(&self, now: Time, sessions: &Sessions, listed: usize) -> Recovery {
        let first = self.awaited.iter().take(listed).filter_map(|&(_, id)| sessions.get(id));
        let awaited = Vec::from_iter(first.map(|session| session.report(now)));
        let remaining = awaited.iter().map(|client| client.remaining).max().unwrap_or_default();
        Recovery { remaining, awaited, awaited_count: self.awaited.len() as u64 }
    }

    /// Reclaiming a million locks takes longer than a lease, so each part renews it. But everyone waits for
    /// an awaited session, which so must keep up a pace.
    pub fn answer_reclaim(
        &mut self,
        register: &mut Register,
        agenda: &mut Agenda,
        session: &mut Session,
        is_last: bool,
    ) -> Outcome {
        if is_last {
            session.activate(register, agenda);
            self.stop_awaiting(agenda, session);
            resume_breaks(register, agenda, session.owner());
        }
        let (now, held) = (agenda.now(), register.owner(session.owner()).hold_count());
        let allowed = session.lease().unwrap_or_default() + RECLAIM_TIME_PER_LOCK * held as u32;
        let keeps_pace = !self.awaited.contains(&key(session)) || (held > 0 && now <= self.began + allowed);
        if keeps_pace && session.renew(register, now) { Outcome::Renewed } else { Outcome::Nothing }
    }

    /// Does nothing for a session that is not awaited.
    pub fn stop_awaiting(&mut self, agenda: &mut Agenda, session: &Session) {
        if self.awaited.remove(&key(session)) {
            agenda.add(Chore::Recover);
        }
    }

    /// One step towards the first grant. False while a session is awaited.
    pub fn step(&mut self, register: &mut Register, agenda: &mut Agenda, timed: &mut TimedHolds) -> bool {
        if !self.awaited.is_empty() {
            return false;
        }
        if let Some(name) = self.pinned.pop_first() {
            lock_for_unknown_holder(register, agenda, &name);
        } else if !timed.place_next(register, agenda) {
            if self.is_announced {
                let took = in_words(agenda.now() - self.began);
                log_later!(Warn, "recovery has ended after {took}; the server grants locks again");
            }
            register.note_complete();
        }
        true
    }
}

/// What a reclaim says that its session holds.
pub fn claims(claims: Vec<(Name, Mode, Token)>, attachments: Vec<Attachment>) -> Vec<Listed> {
    let attachments = attachments.into_iter().chain(std::iter::repeat_with(Attachment::default));
    let claim = |((name, mode, token), attachment)| Listed { name, mode, token, attachment };
    claims.into_iter().zip(attachments).map(claim).collect()
}

/// After an error the session is left to run out, so that its client has its margin.
pub fn reclaim(
    register: &mut Register,
    agenda: &mut Agenda,
    timed: &TimedHolds,
    session: &Session,
    claims: Vec<Listed>,
    next_token: Token,
) -> Result<()> {
    for claim in claims {
        let name = claim.name.check().map_or("with an invalid name".into(), |()| claim.name.clone());
        let is_plausible = name == claim.name
            && (Token(1)..next_token).contains(&claim.token)
            && register.owner(session.owner()).hold_count() < MOST_HELD_BY_CLIENT;
        if !(is_plausible && restore(register, agenda, timed, session, claim)) {
            log_later!(Warn, "{session} claimed lock {name}, which cannot have been its own");
            return Err(ErrorKind::NotFound.into());
        }
    }
    Ok(())
}

/// Puts back a session's hold, unless it conflicts with another.
pub fn restore(
    register: &mut Register,
    agenda: &mut Agenda,
    timed: &TimedHolds,
    session: &Session,
    claim: Listed,
) -> bool {
    let Listed { name, mode, token, attachment } = claim;
    let mut hold = Hold::new(agenda.now(), session.owner(), token, mode).with(attachment);
    hold.limit = timed.limit_of(session.id(), &name, token);
    if register.owner(hold.owner).caches() && hold.attachment.is_none() && hold.limit == TimeLimit::None {
        hold.usage = Usage::Cached;
    }
    register.restore(agenda, &name, hold)
}

/// Those that were under way go on, for the grants that the session still holds.
fn resume_breaks(register: &mut Register, agenda: &mut Agenda, owner: OwnerKey) {
    for (token, name) in register.owner(owner).broken().clone() {
        if register.table().hold_of(owner, &name, token).is_some() {
            register.recall(agenda, owner, name, token, Some(Arc::default()));
        } else {
            register.release(agenda, owner, &name, token);
        }
    }
}

/// It gets the most that a holder without a lease can have had, beside those that have reclaimed.
fn lock_for_unknown_holder(register: &mut Register, agenda: &mut Agenda, name: &Name) {
    let holders = register.table().lock(name).holders();
    let (mut mode, mut attachment) = (Mode::Exclusive, Attachment::default());
    match holders.oldest().map(Hold::kind) {
        Some(Kind::Shared) => mode = Mode::Shared,
        Some(Kind::Slots(slots)) => {
            (attachment.slot_count, attachment.slots) = (slots.count, holders.free_slots(slots.count));
        }
        _ => {}
    }
    let hold = Hold::new(agenda.now(), OwnerKey::BEFORE_RESTART, Token::NONE, mode).with(attachment);
    if register.restore(agenda, name, Hold { pins_name: true, ..hold }) {
        log_later!(
            Warn,
            "lock {name} may be held by a client without a lease; it stays locked until `yfs break` frees it"
        );
    }
}

fn key(session: &Session) -> (Reverse<Option<Duration>>, SessionId) {
    (Reverse(session.lease()), session.id())
}

fn in_words(time: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_millis(time.as_millis() as u64))
}
