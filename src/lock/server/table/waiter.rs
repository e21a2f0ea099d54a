//! An acquire, and the ways in which it can want a lock.

use super::holders::OwnerKey;
use crate::lock::protocol::messages::RequestNumber;
use crate::lock::protocol::name::{Locks, Mode, Name, Token};
use crate::lock::protocol::terms::{Slots, Terms};
use crate::rpc::server::reply_cache::{CallId, ServiceTicket};
use crate::sys::Time;

/// Names a waiter, and orders it by arrival, which is its place in every queue. It is never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaiterId {
    pub(super) arrival: ServiceTicket,
    /// Where the table keeps it.
    pub(super) index: usize,
}

impl WaiterId {
    /// Behind all that wait, as an acquire is when it arrives.
    pub const LAST: Self = Self { arrival: ServiceTicket(u64::MAX), index: 0 };
}

/// A way to hold or want a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Exclusive,
    Shared,
    Slots(Slots),
    /// Only wanted, by one of the holders. It is granted as exclusive.
    Upgrade,
}

impl Kind {
    /// Whether two such holds can exist together, if there are slots enough.
    pub fn mixes_with(self, other: Self) -> bool {
        match (self, other) {
            (Self::Shared, Self::Shared) => true,
            (Self::Slots(these), Self::Slots(those)) => these.count == those.count,
            _ => false,
        }
    }

    pub fn slots(self) -> Option<Slots> {
        if let Self::Slots(slots) = self { Some(slots) } else { None }
    }
}

impl From<Mode> for Kind {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Exclusive => Self::Exclusive,
            Mode::Shared => Self::Shared,
        }
    }
}

/// An acquire, with all that its grant and its reply need.
#[derive(Debug)]
pub struct Waiter {
    pub owner: OwnerKey,
    pub call: CallId,
    pub ticket: ServiceTicket,
    /// The client's number for it. For one of the lab's, that is its ticket.
    pub request: RequestNumber,
    pub locks: Locks,
    pub terms: Option<Box<Terms>>,
    /// Waits only for cached locks to come back.
    pub is_try: bool,
    /// Its names are not yet pinned in the store.
    pub awaits_pins: bool,
    pub since: Time,
}

impl Waiter {
    pub fn classic(since: Time, owner: OwnerKey, call: CallId, ticket: ServiceTicket, lid: u64) -> Self {
        let (request, locks) = (RequestNumber(ticket.0), Locks::from_buf([(lid.into(), Mode::Exclusive)]));
        Self { owner, call, ticket, request, locks, terms: None, is_try: false, awaits_pins: false, since }
    }

    /// How it wants the lock with this index.
    #[inline]
    pub fn kind(&self, index: usize) -> Kind {
        let mode = self.locks[index].1;
        match self.terms.as_deref() {
            None => mode.into(),
            Some(Terms { upgrades: Some(_), .. }) => Kind::Upgrade,
            Some(terms) => terms.slots_of(index).map_or(mode.into(), Kind::Slots),
        }
    }

    pub fn wants(&self) -> impl Iterator<Item = (&Name, Kind)> {
        self.locks.iter().enumerate().map(|(index, (name, _))| (name, self.kind(index)))
    }

    /// The hold of its one lock that it replaces. It must be withdrawn before that hold ends.
    pub fn upgrades(&self) -> Option<Token> {
        self.terms.as_ref()?.upgrades
    }

    pub fn is_plain(&self) -> bool {
        self.terms.as_deref().is_none_or(Terms::is_plain)
    }

    pub fn has_maximum(&self) -> bool {
        self.terms.as_ref().is_some_and(|terms| terms.at_most.is_some())
    }

    pub fn fails_on_deadlock(&self) -> bool {
        !self.is_try && self.terms.as_ref().is_some_and(|terms| terms.fails_on_deadlock)
    }
}
