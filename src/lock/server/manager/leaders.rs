//! The calls that wait for a lock's leader to change.
//!
//! Nothing is queued for a watcher. It says what it has seen, and is told the present state when that
//! differs, so a slow one costs nothing and misses only what is over. One that is dismissed asks again,
//! if its client still wants to know.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use super::core::{Core, Job, Outcome, Share, check_limit};
use crate::Result;
use crate::limits::MAX_WATCHES;
use crate::lock::protocol::leader::{Seen, Sighting, Stamp};
use crate::lock::protocol::messages::{OK, RETRY, RequestNumber};
use crate::lock::protocol::name::Name;
use crate::lock::server::table::{Hold, Kind, OwnerKey};
use crate::rpc::server::reply_cache::{CallId, Caller};

/// About the most memory that one takes, besides its name.
const WATCHER_BYTES: usize = 1_200;

type WatcherKey = (Caller, RequestNumber);

struct Watcher {
    call: CallId,
    name: Name,
    seen: Option<Seen>,
    /// The one in which it came.
    round: u64,
}

/// Those that wait for one lock.
struct Group {
    waiting: BTreeSet<WatcherKey>,
    /// To be looked at again.
    due: BTreeSet<WatcherKey>,
    /// The leader that all of `waiting` were last compared with, if that was the same one.
    compared_with: Option<Option<Stamp>>,
}

#[derive(Default)]
pub struct Leaders {
    watchers: BTreeMap<WatcherKey, Watcher>,
    groups: BTreeMap<Name, Group>,
    /// The watchers of earlier rounds are being dismissed.
    round: u64,
    dismissed_up_to: Option<WatcherKey>,
}

impl Leaders {
    pub fn watch(
        &mut self,
        core: &mut Core,
        call: CallId,
        request: RequestNumber,
        name: Name,
        seen: Option<Seen>,
    ) -> Result<()> {
        name.check()?;
        core.check_memory(Share::Modest)?;
        let key = (call.caller, request);
        self.dismiss(core, key);
        // A read waits only during recovery.
        if seen.is_some() || core.recovery.is_some() {
            check_limit(self.count() + 1, MAX_WATCHES, "watchers on one server")?;
        }
        core.allowance.charge(bytes_of(&name));
        self.watchers.insert(key, Watcher { call, name, seen, round: self.round });
        self.look_at(core, key);
        Ok(())
    }

    /// One step. False when all wait for the next change.
    pub fn show(&mut self, core: &mut Core, name: &Name) -> bool {
        let Some(group) = self.groups.get_mut(name) else { return false };
        if let Some(key) = group.due.pop_first() {
            self.look_at(core, key);
            return true;
        }
        let present = Some(leader(core, name).map(stamp));
        if std::mem::replace(&mut group.compared_with, present) == present {
            core.agenda.await_change(Job::ShowLeader(name.clone()));
            return false;
        }
        std::mem::swap(&mut group.waiting, &mut group.due);
        true
    }

    pub fn dismiss(&mut self, core: &mut Core, key: WatcherKey) {
        if let Some(call) = self.remove(core, key) {
            core.effects.reply(call, RETRY, Outcome::Nothing);
        }
    }

    /// A watcher has no lease that would clear it away.
    pub fn note_absent(&mut self, core: &mut Core, caller: Caller) {
        if self.first_of(caller).is_some() {
            core.agenda.add(Job::DismissWatchers(Some(caller)));
        }
    }

    /// For when the access rules have changed, or recovery has ended.
    pub fn dismiss_all(&mut self, core: &mut Core) {
        (self.round, self.dismissed_up_to) = (self.round + 1, None);
        core.agenda.add(Job::DismissWatchers(None));
    }

    /// One step of [`Job::DismissWatchers`]. False once it is done.
    pub fn dismiss_next(&mut self, core: &mut Core, caller: Option<Caller>) -> bool {
        if let Some(caller) = caller {
            let Some(key) = self.first_of(caller) else { return false };
            self.dismiss(core, key);
            return true;
        }
        let after = self.dismissed_up_to.map_or(Unbounded, Excluded);
        let Some((&key, watcher)) = self.watchers.range((after, Unbounded)).next() else { return false };
        self.dismissed_up_to = Some(key);
        if watcher.round != self.round {
            self.dismiss(core, key);
        }
        true
    }

    pub fn is_watched(&self, name: &Name) -> bool {
        self.groups.contains_key(name)
    }

    pub fn count(&self) -> usize {
        self.watchers.len()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.watchers.len() + self.groups.len() == 0
    }

    /// Answers it, or has it wait for the next change.
    fn look_at(&mut self, core: &mut Core, key: WatcherKey) {
        let Watcher { call, name, seen, round } = &self.watchers[&key];
        if *round != self.round {
            return self.dismiss(core, key);
        }
        let hold = leader(core, name);
        // An older holder may yet reclaim, unless this one rules that out.
        let is_known = core.recovery.is_none() || hold.is_some_and(|hold| hold.kind() == Kind::Exclusive);
        // A restart takes back an upgrade whose reply was lost, and the older token must not show again.
        let shown = hold.filter(|hold| seen.is_none_or(|seen| stamp(hold) >= seen.newest));
        let is_news = seen.is_none_or(|seen| shown.map(stamp) != (!seen.is_vacant).then_some(seen.newest));
        if is_known && is_news {
            let sighting = shown.map(|hold| Sighting { stamp: stamp(hold), value: hold.value().into() });
            core.effects.reply(*call, OK, Outcome::Leader(sighting));
            self.remove(core, key);
            return;
        }
        let compared_with = Some(hold.map(stamp));
        let new_group = Group { waiting: BTreeSet::new(), due: BTreeSet::new(), compared_with };
        let group = self.groups.entry(name.clone()).or_insert(new_group);
        if group.compared_with != compared_with {
            group.compared_with = None;
        }
        group.waiting.insert(key);
        core.agenda.await_change(Job::ShowLeader(name.clone()));
    }

    fn remove(&mut self, core: &mut Core, key: WatcherKey) -> Option<CallId> {
        let Watcher { call, name, .. } = self.watchers.remove(&key)?;
        core.allowance.refund(bytes_of(&name));
        if let Some(group) = self.groups.get_mut(&name) {
            group.waiting.remove(&key);
            group.due.remove(&key);
            if group.waiting.is_empty() && group.due.is_empty() {
                self.groups.remove(&name);
                core.agenda.stop_awaiting(&Job::ShowLeader(name));
            }
        }
        Some(call)
    }

    fn first_of(&self, caller: Caller) -> Option<WatcherKey> {
        let all = (caller, RequestNumber(0))..=(caller, RequestNumber(u64::MAX));
        self.watchers.range(all).next().map(|(&key, _)| key)
    }
}

/// The oldest holder, if that is a client: so a later leader always has a higher token.
fn leader<'a>(core: &'a Core, name: &Name) -> Option<&'a Hold> {
    core.table().lock(name).holders.oldest_unreleased().filter(|hold| hold.owner != OwnerKey::BEFORE_RESTART)
}

fn stamp(hold: &Hold) -> Stamp {
    (hold.token, hold.edition())
}

fn bytes_of(name: &Name) -> usize {
    WATCHER_BYTES + name.as_bytes().len()
}
