//! The stored types. Their bytes are a format, those of a [`Profile`] too: a change to one needs a new
//! version in `format`, which goes on reading the old.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use crate::lock::protocol::messages::{Profile, RequestNumber, SessionId};
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::protocol::marshal::wire_struct;

wire_struct! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct SessionRecord {
        pub profile: Profile,
        /// The TLS identity that opened it.
        pub identity: Option<String>,
        /// Grants that an operator has broken, and that the client has yet to give up.
        pub broken: Vec<(Name, Token)>,
    }
}

wire_struct! {
    /// A grant of one lock that has a minimum hold, a maximum one, or both.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct TimedRecord {
        pub session: SessionId,
        /// The client's number for the acquire.
        pub request: RequestNumber,
        pub shared: bool,
        /// 0 if the lock has no slots.
        pub slot_count: u16,
        pub slots: Vec<u16>,
        /// What was left of each when this was written.
        pub at_least: Duration,
        pub at_most: Option<Duration>,
        /// Its holder cannot reclaim it, and its name is not pinned.
        pub is_unleased: bool,
        /// Only the date runs on while no server does.
        pub written: Date,
    }
}

wire_struct! {
    /// A reading of the wall clock.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Date {
        pub micros: u64,
    }
}

impl Date {
    /// Later than any other, so no time has passed since.
    pub const UNKNOWN: Self = Self { micros: u64::MAX };

    pub fn now() -> Self {
        Self { micros: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// Above every token and session id that was ever handed out.
    pub token_ceiling: Token,
    /// The sessions that may reclaim locks.
    pub sessions: BTreeMap<SessionId, SessionRecord>,
    /// Locks that a client without a lease may hold.
    pub pinned: BTreeSet<Name>,
    pub timed: BTreeMap<(Token, Name), TimedRecord>,
}

/// Applying one twice does no harm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    TokenCeiling(Token),
    PutSession(SessionId, Box<SessionRecord>),
    EndSession(SessionId),
    /// Only for a name that is not pinned.
    Pin(Name),
    /// Only for a name that is pinned.
    Unpin(Name),
    PutTimed(Token, Name, Box<TimedRecord>),
    EndTimed(Token, Name),
}

impl Change {
    /// The manager knows no date, so its driver adds that on the way to the store.
    pub fn set_date(&mut self, today: Date) {
        if let Self::PutTimed(.., record) = self {
            record.written = today;
        }
    }
}

impl Snapshot {
    /// Takes from each time limit the time since it was written. If the date has been set back, that
    /// is unknown, and all that was left counts again.
    pub fn advance_to(&mut self, today: Date) {
        for record in self.timed.values_mut() {
            match today.micros.checked_sub(record.written.micros) {
                Some(passed) => {
                    let passed = Duration::from_micros(passed);
                    record.at_least = record.at_least.saturating_sub(passed);
                    record.at_most = record.at_most.map(|left| left.saturating_sub(passed));
                    record.written = today;
                }
                None => record.written = Date::UNKNOWN,
            }
        }
    }

    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::TokenCeiling(ceiling) => self.token_ceiling = *ceiling,
            Change::PutSession(id, record) => _ = self.sessions.insert(*id, (**record).clone()),
            Change::EndSession(id) => _ = self.sessions.remove(id),
            Change::Pin(name) => _ = self.pinned.insert(name.clone()),
            Change::Unpin(name) => _ = self.pinned.remove(name),
            Change::PutTimed(token, name, record) => {
                self.timed.insert((*token, name.clone()), (**record).clone());
            }
            Change::EndTimed(token, name) => _ = self.timed.remove(&(*token, name.clone())),
        }
    }
}
