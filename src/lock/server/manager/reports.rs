//! Status pages. A request of forty bytes can ask for a megabyte, so they too wait for a slice.

use std::collections::VecDeque;
use std::ops::Bound::{Excluded, Included, Unbounded};

use super::core::{Core, Job, Outcome, Role, check_limit};
use super::timed_holds::TimedHolds;
use crate::Result;
use crate::limits::{
    MAX_AWAITED_LISTED, MAX_NAME_BYTES, MAX_PARTIES_PER_LOCK, MAX_PARTIES_PER_PAGE, MAX_PENDING_REPORTS,
};
use crate::lock::protocol::messages::{OK, Profile};
use crate::lock::protocol::name::{Mode, Name};
use crate::lock::protocol::report::{LockStatus, Page, Party, PartyKind, Query};
use crate::lock::server::access::Prefixes;
use crate::lock::server::table::{Hold, Kind, OwnerKey, Usage};
use crate::lock::server::work::Budget;
use crate::rpc::server::reply_cache::CallId;
use crate::sys::Time;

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
    pub fn grant_count(is_classic: bool) -> Self {
        Self::GrantCount { is_classic, counted_up_to: None }
    }

    /// False if its answer needs no more of them. No new loan is made meanwhile, so that time comes.
    fn look_at_a_loan(&mut self, core: &mut Core, now: Time) -> bool {
        match self {
            Self::Status(query, _) => {
                let lent = core.loans().first().filter(|_| !query.contended);
                let Some(name) = query.name.clone().or(lent) else { return false };
                core.end_loan(now, &name).is_some()
            }
            Self::GrantCount { counted_up_to, .. } => {
                *counted_up_to = core.count_next_loan(counted_up_to.as_ref());
                counted_up_to.is_some()
            }
            Self::Condition { .. } => false,
        }
    }
}

/// The reports that have been asked for.
#[derive(Default)]
pub struct Reports(VecDeque<(CallId, Report)>);

impl Reports {
    pub fn ask(&mut self, core: &mut Core, call: CallId, mut report: Report) -> Result<()> {
        if let Report::GrantCount { is_classic, .. } = report
            && core.loans().is_empty()
        {
            core.effects.reply(call, OK, grant_count(core, is_classic));
            return Ok(());
        }
        check_limit(self.0.len() + 1, MAX_PENDING_REPORTS, "waiting requests for the status")?;
        if let Report::Status(query, _) = &mut report {
            // More bytes than these change no answer, and could fill a frame.
            for name in query.name.iter_mut().chain(&mut query.after) {
                if let Some(enough) = name.as_bytes().get(..=MAX_NAME_BYTES) {
                    *name = enough.into();
                }
            }
        }
        self.0.push_back((call, report));
        core.agenda.add(Job::Report);
        Ok(())
    }

    /// False if none was left.
    pub fn answer_next(
        &mut self,
        core: &mut Core,
        timed: &TimedHolds,
        now: Time,
        budget: &mut Budget,
    ) -> bool {
        if self.0.front_mut().is_some_and(|(_, report)| report.look_at_a_loan(core, now)) {
            return true;
        }
        let Some((call, report)) = self.0.pop_front() else { return false };
        let result = match report {
            Report::Status(query, visible) => {
                let page = View { now, core, timed }.page(&query, &visible);
                budget.spend(visible.count());
                budget.spend(page.iter().map(|lock| lock.holders.len() + lock.waiters.len()).sum());
                Outcome::Page(Page(page))
            }
            Report::GrantCount { is_classic, .. } => grant_count(core, is_classic),
            Report::Condition { shows_clients } => {
                let recovery = core
                    .recovery
                    .as_ref()
                    .map(|recovery| recovery.report(now, &core.owners, MAX_AWAITED_LISTED));
                budget.spend(recovery.as_ref().map_or(0, |recovery| recovery.awaited.len()));
                let mut condition = core.condition(recovery);
                if !shows_clients {
                    condition.hide_clients();
                }
                Outcome::Condition(Box::new(condition))
            }
        };
        core.effects.reply(call, OK, result);
        true
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn grant_count(core: &Core, is_classic: bool) -> Outcome {
    let grants = core.metrics.grants + core.loans().takes();
    if is_classic { Outcome::Int(grants.min(i32::MAX as u64) as u32) } else { Outcome::Number(grants) }
}

/// What a status page is made from.
pub struct View<'a> {
    pub now: Time,
    pub core: &'a Core,
    pub timed: &'a TimedHolds,
}

impl View<'_> {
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
            && let Some(name) = self.core.table().next_name(after, query.contended)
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
        let (table, mut waiters) = (self.core.table(), Vec::new());
        let lock = table.lock(name);
        for (id, kind) in lock.queue.iter().flat_map(|queue| queue.first(MAX_PARTIES_PER_LOCK)) {
            let waiter = table.waiter(id).expect("a queued waiter is in the table");
            waiters.push(self.party(waiter.owner, kind, waiter.since));
        }
        let holders = lock.holders.after(None).take(MAX_PARTIES_PER_LOCK).map(|hold| self.holder(name, hold));
        let (holder_count, waiter_count) = (lock.holders.count() as u64, lock.waiter_count() as u64);
        LockStatus { name: name.clone(), holders: holders.collect(), waiters, holder_count, waiter_count }
    }

    fn holder(&self, name: &Name, hold: &Hold) -> Party {
        let (first_owner, minimum_left) =
            self.timed.minimum_of(self.now, name, hold.token).unwrap_or_default();
        let session = self.core.owners.session(hold.owner);
        let party = Party {
            token: hold.token.0,
            cached: hold.usage != Usage::InUse,
            breaking: session.is_some_and(|session| session.broken().contains(&(hold.token, name.clone()))),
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
        let owner = &self.core.owners[owner];
        let (client, kind, Profile { host, pid, label, .. }) = match owner.role() {
            Role::Session(session) => {
                let kind = if session.has_lease() { PartyKind::Leased } else { PartyKind::Unleased };
                (session.id().0, kind, session.profile().clone())
            }
            Role::Classic(name) => (name.clt.into(), PartyKind::Classic, Profile::default()),
            Role::StandIn => (0, PartyKind::BeforeRestart, Profile::default()),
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
            ..Party::new(client, kind, mode, self.now - since)
        }
    }
}
