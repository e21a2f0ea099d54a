//! The calls that wait for a lock's leader to change.
//!
//! Nothing is queued for a watcher. It says what it has seen, and is told the present state when that
//! differs, so a slow one costs nothing and misses only what is over. One that is dismissed asks again,
//! if its client still wants to know.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use super::agenda::Agenda;
use super::chores::Chore;
use super::effects::Outcome;
use super::register::Register;
use super::room::check_limit;
use crate::Result;
use crate::limits::MAX_WATCHES;
use crate::lock::protocol::leader::{Seen, Sighting, Stamp};
use crate::lock::protocol::messages::{OK, RETRY, RequestNumber};
use crate::lock::protocol::name::Name;
use crate::lock::server::table::{Hold, Kind, OwnerKey};
use crate::rpc::server::reply_cache::{CallId, Caller, ServiceTicket};

/// About the most memory that one takes, besides its name.
const WATCHER_BYTES: usize = 1_200;

type WatcherKey = (Caller, RequestNumber);
/// A lock's watchers are in the order of what they have seen: nothing, then each leader, then each vacancy.
type Place = (Name, Option<(bool, Stamp)>, ServiceTicket);

pub struct Watcher {
    pub call: CallId,
    pub ticket: ServiceTicket,
    pub name: Name,
    pub seen: Option<Seen>,
}

#[derive(Default)]
pub struct Leaders {
    watchers: BTreeMap<WatcherKey, Watcher>,
    places: BTreeMap<Place, WatcherKey>,
    bytes: usize,
    newest: ServiceTicket,
    /// The watchers up to this one are being dismissed.
    stale_up_to: ServiceTicket,
    dismissed_up_to: Option<WatcherKey>,
}

impl Leaders {
    pub fn watch(
        &mut self,
        register: &Register,
        agenda: &mut Agenda,
        request: RequestNumber,
        watcher: Watcher,
    ) -> Result<()> {
        watcher.name.check()?;
        let key = (watcher.call.caller, request);
        self.dismiss(agenda, key);
        if let Some(news) = watcher.news(register) {
            agenda.reply(watcher.call, OK, news);
            return Ok(());
        }
        check_limit(self.count() + 1, MAX_WATCHES, "watchers on one server")?;
        agenda.await_change(Chore::ShowLeader(watcher.name.clone()));
        (self.bytes, self.newest) = (self.bytes + watcher.bytes(), watcher.ticket);
        self.places.insert(watcher.place(), key);
        self.watchers.insert(key, watcher);
        Ok(())
    }

    /// One step. False when all wait for the next change.
    pub fn show(&mut self, register: &Register, agenda: &mut Agenda, name: &Name) -> bool {
        // If any has news, then so has the first, the last that saw a leader, or the first that saw none.
        let vacancies = (name.clone(), Some((true, Stamp::default())), ServiceTicket(0));
        let (last_leader, first_vacancy) =
            (self.places.range(..&vacancies).next_back(), self.places.range(&vacancies..).next());
        let ends = [self.first_watcher_of(name), last_leader, first_vacancy];
        for key in ends
            .map(|end| end.filter(|(place, _)| place.0 == *name).map(|(_, &key)| key))
            .into_iter()
            .flatten()
        {
            let watcher = &self.watchers[&key];
            if let Some(news) = watcher.news(register) {
                let is_stale = watcher.ticket <= self.stale_up_to;
                self.answer(agenda, key, if is_stale { (RETRY, Outcome::Nothing) } else { (OK, news) });
                return true;
            }
        }
        if self.is_watched(name) {
            agenda.await_change(Chore::ShowLeader(name.clone()));
        }
        false
    }

    pub fn dismiss(&mut self, agenda: &mut Agenda, key: WatcherKey) {
        self.answer(agenda, key, (RETRY, Outcome::Nothing));
    }

    /// A watcher has no lease that would clear it away.
    pub fn note_absent(&self, agenda: &mut Agenda, caller: Caller) {
        if self.first_of(caller).is_some() {
            agenda.add(Chore::DismissWatchers(Some(caller)));
        }
    }

    /// For when the access rules have changed, or recovery has ended.
    pub fn dismiss_all(&mut self, agenda: &mut Agenda) {
        (self.stale_up_to, self.dismissed_up_to) = (self.newest, None);
        agenda.add(Chore::DismissWatchers(None));
    }

    /// One step of [`Chore::DismissWatchers`]. False once it is done.
    pub fn dismiss_next(&mut self, agenda: &mut Agenda, caller: Option<Caller>) -> bool {
        if let Some(caller) = caller {
            let Some(key) = self.first_of(caller) else { return false };
            self.dismiss(agenda, key);
            return true;
        }
        let after = self.dismissed_up_to.map_or(Unbounded, Excluded);
        let Some((&key, watcher)) = self.watchers.range((after, Unbounded)).next() else { return false };
        self.dismissed_up_to = Some(key);
        if watcher.ticket <= self.stale_up_to {
            self.dismiss(agenda, key);
        }
        true
    }

    pub fn is_watched(&self, name: &Name) -> bool {
        !self.places.is_empty() && self.first_watcher_of(name).is_some()
    }

    pub fn count(&self) -> usize {
        self.watchers.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn answer(&mut self, agenda: &mut Agenda, key: WatcherKey, (status, result): (i32, Outcome)) {
        let Some(watcher) = self.watchers.remove(&key) else { return };
        agenda.reply(watcher.call, status, result);
        self.bytes -= watcher.bytes();
        self.places.remove(&watcher.place());
        if !self.is_watched(&watcher.name) {
            agenda.stop_awaiting(&Chore::ShowLeader(watcher.name));
        }
    }

    fn first_watcher_of(&self, name: &Name) -> Option<(&Place, &WatcherKey)> {
        self.places
            .range((name.clone(), None, ServiceTicket(0))..)
            .next()
            .filter(|(place, _)| place.0 == *name)
    }

    fn first_of(&self, caller: Caller) -> Option<WatcherKey> {
        let all = (caller, RequestNumber(0))..=(caller, RequestNumber(u64::MAX));
        self.watchers.range(all).next().map(|(&key, _)| key)
    }
}

impl Watcher {
    /// The leader is the oldest holder, if that is a client: so a later one always has a higher token.
    fn news(&self, register: &Register) -> Option<Outcome> {
        let oldest = register.table().lock(&self.name).holders().oldest_unreleased();
        let hold = oldest.filter(|hold| hold.owner != OwnerKey::BEFORE_RESTART);
        // An older holder may yet reclaim, unless this one rules that out.
        let is_known = register.is_complete() || hold.is_some_and(|hold| hold.kind() == Kind::Exclusive);
        // A restart takes back an upgrade whose reply was lost, and the older token must not show again.
        let shown = hold.filter(|hold| self.seen.is_none_or(|seen| stamp(hold) >= seen.newest));
        let is_news =
            self.seen.is_none_or(|seen| shown.map(stamp) != (!seen.is_vacant).then_some(seen.newest));
        let sighting = |hold: &Hold| Sighting { stamp: stamp(hold), value: hold.value().into() };
        (is_known && is_news).then(|| Outcome::Leader(shown.map(sighting)))
    }

    fn place(&self) -> Place {
        (self.name.clone(), self.seen.map(|seen| (seen.is_vacant, seen.newest)), self.ticket)
    }

    fn bytes(&self) -> usize {
        WATCHER_BYTES + self.name.as_bytes().len()
    }
}

fn stamp(hold: &Hold) -> Stamp {
    (hold.token, hold.edition())
}
