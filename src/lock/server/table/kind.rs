//! The ways to hold or want a lock.

use smallvec::SmallVec;

use crate::lock::protocol::name::{Locks, Mode, Name};
use crate::lock::protocol::terms::{Attachment, Slots, Terms};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Exclusive,
    Shared,
    Slots(Slots),
    /// Only wanted, by one of the holders. It is granted as exclusive.
    Upgrade,
}

/// The locks of one request.
pub type Wants = SmallVec<[(Name, Kind); 1]>;

impl Kind {
    pub fn of_hold(mode: Mode, attachment: &Attachment) -> Self {
        match attachment.slot_count {
            0 => mode.into(),
            count => Self::Slots(Slots { count, take: attachment.slots.len() as u16 }),
        }
    }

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

pub fn wants(locks: Locks, terms: Option<&Terms>) -> Wants {
    let mut wants = Wants::with_capacity(locks.len());
    for (index, (name, mode)) in locks.into_iter().enumerate() {
        let kind = match terms {
            None => mode.into(),
            Some(Terms { upgrades: Some(_), .. }) => Kind::Upgrade,
            Some(terms) => terms.slots_of(index).map_or(mode.into(), Kind::Slots),
        };
        wants.push((name, kind));
    }
    wants
}
