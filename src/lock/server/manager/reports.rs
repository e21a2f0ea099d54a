//! Status pages. A request of forty bytes can ask for a megabyte, so they too wait for a slice.

use std::collections::VecDeque;
use std::ops::Bound::{Excluded, Included, Unbounded};

use super::agenda::Agenda;
use super::chores::Chore;
use super::effects::Outcome;
use super::recovery::RecoveryPeriod;
use super::register::{OwnerKind, Register};
use super::room::check_limit;
use super::sessions::Sessions;
use super::timed_holds::TimedHolds;
use crate::limits::{
    MAX_AWAITED_LISTED, MAX_NAME_BYTES, MAX_PARTIES_PER_LOCK, MAX_PARTIES_PER_PAGE, MAX_PENDING_REPORTS,
};
use crate::lock::protocol::condition::{CLIENTS_IN_A_SENTENCE, Condition};
use crate::lock::protocol::messages::{Message, OK, Profile};
use crate::lock::protocol::name::{Mode, Name};
use crate::lock::protocol::report::{LockStatus, Metrics, Party, PartyKind, Query, StatusPage};
use crate::lock::server::access::{Prefixes, Right, Rules};
use crate::lock::server::table::{Hold, Kind, OwnerKey, Usage};
use crate::rpc::server::reply_cache::CallId;
use crate::rpc::transport::stream::Peer;
use crate::sys::Time;
use crate::{Error, Result};

pub enum Report {
    /// With the names that the caller may see.
    Status(Query, Prefixes),
    /// It waits for a look at every word that is lent.
    GrantCount {
        is_classic: bool,
        counted_up_to: Option<Name>,
    },
    Condition {
        shows_clients: bool,
    },
}

impl Report {
    /// For one of the messages that ask for a report.
    pub fn asked_by(message: Message, peer: &Peer, rules: &Rules) -> Self {
        match message {
            Message::Status(mut query) => {
                // More bytes than these change no answer, and could fill a frame.
                for name in query.name.iter_mut().chain(&mut query.after) {
                    if let Some(enough) = name.as_bytes().get(..=MAX_NAME_BYTES) {
                        *name = enough.into();
                    }
                }
                Self::Status(query, rules.visible_to(peer))
            }
            // An awaited client may hold any lock.
            Message::Condition => Self::Condition { shows_clients: rules.allows_all(peer, Right::See) },
            _ => Self::GrantCount { is_classic: message != Message::GrantCount, counted_up_to: None },
        }
    }
}

/// The reports that have been asked for.
#[derive(Default)]
pub struct Reports(VecDeque<(CallId, Report)>);

impl Reports {
    pub fn ask(
        &mut self,
        register: &Register,
        agenda: &mut Agenda,
        call: CallId,
        report: Report,
    ) -> Result<()> {
        if let Report::GrantCount { is_classic, .. } = report
            && register.loans().is_empty()
        {
            agenda.reply(call, OK, grant_count(register, agenda, is_classic));
            return Ok(());
        }
        check_limit(self.0.len() + 1, MAX_PENDING_REPORTS, "waiting requests for the status")?;
        self.0.push_back((call, report));
        agenda.add(Chore::Report);
        Ok(())
    }

    /// False if the next answer needs no more of them. No new loan is made meanwhile, so that time comes.
    pub fn look_at_a_loan(&mut self, register: &mut Register, agenda: &mut Agenda) -> bool {
        match self.0.front_mut() {
            Some((_, Report::Status(query, _))) => {
                let lent = register.loans().first().filter(|_| !query.contended);
                query.name.clone().or(lent).is_some_and(|name| register.end_loan(agenda, &name).is_some())
            }
            Some((_, Report::GrantCount { counted_up_to, .. })) => {
                *counted_up_to = register.count_next_loan(counted_up_to.as_ref());
                counted_up_to.is_some()
            }
            _ => false,
        }
    }

    pub fn pop(&mut self) -> Option<(CallId, Report)> {
        self.0.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn grant_count(register: &Register, agenda: &Agenda, is_classic: bool) -> Outcome {
    let grants = agenda.counters().grants + register.loans().takes();
    if is_classic { Outcome::Int(grants.min(i32::MAX as u64) as u32) } else { Outcome::Number(grants) }
}

/// What reports are made from.
pub struct View<'a> {
    pub agenda: &'a Agenda,
    pub register: &'a Register,
    pub sessions: &'a Sessions,
    pub recovery: &'a RecoveryPeriod,
    pub timed: &'a TimedHolds,
}

impl View<'_> {
    /// With the units of work that it took.
    pub fn answer(&self, report: Report) -> (Outcome, usize) {
        match report {
            Report::Status(query, visible) => {
                let page = self.page(&query, &visible);
                let parties: usize = page.iter().map(|lock| lock.holders.len() + lock.waiters.len()).sum();
                (Outcome::Page(StatusPage(page)), visible.count() + parties)
            }
            Report::GrantCount { is_classic, .. } => (grant_count(self.register, self.agenda, is_classic), 0),
            Report::Condition { shows_clients } => {
                let condition = Box::new(self.condition(MAX_AWAITED_LISTED, shows_clients));
                (
                    Outcome::Condition(condition),
                    if self.register.is_complete() { 0 } else { MAX_AWAITED_LISTED },
                )
            }
        }
    }

    /// Why the server grants nothing, if it does not. It costs the same however many clients are awaited.
    #[cold]
    pub fn outage(&self, shows_clients: bool) -> Option<String> {
        let condition = self.condition(CLIENTS_IN_A_SENTENCE, shows_clients);
        (condition != Condition::default()).then(|| condition.to_string())
    }

    pub fn metrics(&self) -> Metrics {
        let (table, totals) = (self.register.table(), self.register.table().totals());
        let (takes, put_back) = self.register.loans().figures(|name| table.lock(name).holders().count() == 1);
        Metrics {
            active: true,
            recovering: !self.register.is_complete(),
            store_failing: self.agenda.store_failure().is_some(),
            sessions: self.sessions.count() as u64,
            grants: self.agenda.counters().grants + takes,
            held_locks: (totals.held_locks - put_back) as u64,
            held_slots: totals.held_slots as u64,
            minimum_holds: self.timed.minimum_count() as u64,
            waiters: totals.waiters as u64,
            ..self.agenda.counters().clone()
        }
    }

    fn condition(&self, listed: usize, shows_clients: bool) -> Condition {
        let mut condition =
            Condition { recovery: None, store_failure: self.agenda.store_failure().map(Error::to_string) };
        if !self.register.is_complete() {
            let recovery =
                condition.recovery.insert(self.recovery.report(self.agenda.now(), self.sessions, listed));
            if !shows_clients {
                recovery.awaited.clear();
            }
        }
        condition
    }

    pub fn page(&self, query: &Query, visible: &Prefixes) -> Vec<LockStatus> {
        let mut page = Vec::new();
        if let Some(name) = &query.name {
            let lock = self.lock_status(name);
            let listed = lock.waiter_count > 0 || (lock.holder_count > 0 && !query.contended);
            if listed && visible.cover(name) && query.after.as_ref().is_none_or(|after| name > after) {
                page.push(lock);
            }
            return page;
        }
        let (mut parties, mut after) = (0, query.after.as_ref().map_or(Unbounded, Excluded));
        while parties < MAX_PARTIES_PER_PAGE
            && let Some(name) = self.register.table().next_name(after, query.contended)
        {
            // One jump, however many locks are hidden: their number must not set a page's cost.
            if !visible.cover(name) {
                let Some(next) = visible.next_after(name) else { break };
                after = Included(next);
                continue;
            }
            let lock = self.lock_status(name);
            parties += lock.holders.len() + lock.waiters.len();
            page.push(lock);
            after = Excluded(name);
        }
        page
    }

    fn lock_status(&self, name: &Name) -> LockStatus {
        let (table, mut waiters) = (self.register.table(), Vec::new());
        let lock = table.lock(name);
        for (id, kind) in lock.waiters(MAX_PARTIES_PER_LOCK) {
            let waiter = table.waiter(id).expect("a queued waiter is in the table");
            waiters.push(self.party(waiter.owner, kind, waiter.since));
        }
        let holders =
            lock.holders().after(None).take(MAX_PARTIES_PER_LOCK).map(|hold| self.holder(name, hold));
        let (holder_count, waiter_count) = (lock.holders().count() as u64, lock.waiter_count() as u64);
        LockStatus { name: name.clone(), holders: holders.collect(), waiters, holder_count, waiter_count }
    }

    fn holder(&self, name: &Name, hold: &Hold) -> Party {
        let (first_owner, minimum_left) =
            self.timed.minimum_of(self.agenda.now(), name, hold.token).unwrap_or_default();
        let party = Party {
            token: hold.token.0,
            cached: hold.usage != Usage::InUse,
            breaking: self.register.owner(hold.owner).is_broken(name, hold.token),
            minimum_left,
            slots: hold.slots().iter().map(|&slot| slot.into()).collect(),
            ..self.party(hold.owner, hold.kind(), hold.since)
        };
        if hold.owner == OwnerKey::MINIMUM_HOLD {
            Party { client: first_owner.0, kind: PartyKind::MinimumHold, ..party }
        } else {
            Party { value: hold.value().into(), ..party }
        }
    }

    fn party(&self, owner: OwnerKey, how: Kind, since: Time) -> Party {
        let owner = self.register.owner(owner);
        let (client, kind, Profile { host, pid, label, .. }) = match owner.kind() {
            OwnerKind::Session(id, profile) => {
                let kind = if profile.lease.is_some() { PartyKind::Leased } else { PartyKind::Unleased };
                (id.0, kind, Profile::clone(profile))
            }
            &OwnerKind::Classic { clt, .. } => (clt.into(), PartyKind::Classic, Profile::default()),
            OwnerKind::StandIn => (0, PartyKind::BeforeRestart, Profile::default()),
        };
        let mode = if matches!(how, Kind::Shared | Kind::Slots(_)) { Mode::Shared } else { Mode::Exclusive };
        let (slot_count, take) = how.slots().map_or((0, 0), |slots| (slots.count.into(), slots.take.into()));
        Party {
            address: owner.peer().host.clone(),
            host,
            pid,
            label,
            slot_count,
            take,
            upgrading: how == Kind::Upgrade,
            client,
            kind,
            mode,
            age: self.agenda.now() - since,
            ..Party::default()
        }
    }
}
