//! The holders of one lock, oldest first. A token tells them apart, and orders them by age.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};

use super::waiter::Kind;
use crate::limits::MAX_SLOTS;
use crate::lock::protocol::name::{Mode, Token};
use crate::lock::protocol::terms::{Attachment, Slots};
use crate::sys::Time;

/// Up to this many are kept in a list, which is scanned. A tree for each would triple their memory.
const FEW: usize = 16;

/// Finds the record of whoever holds or waits. It is used again once that owner has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OwnerKey(pub u32);

impl OwnerKey {
    /// Holds what owners without a lease may have held at the restart.
    pub const BEFORE_RESTART: Self = Self(0);
    /// Holds what was released before the end of its minimum hold.
    pub const MINIMUM_HOLD: Self = Self(1);
}

#[derive(Debug)]
pub struct Hold {
    pub owner: OwnerKey,
    pub token: Token,
    pub since: Time,
    pub mode: Mode,
    pub usage: Usage,
    pub limit: TimeLimit,
    /// It counts as a use of its name's pin.
    pub pins_name: bool,
    /// Boxed, so that a plain hold needs no room for one.
    pub attachment: Option<Box<Attachment>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// It comes back when its user is done.
    InUse,
    /// It comes back only if asked for.
    Cached,
    /// Asked for; the holder has yet to say whether it is in use.
    Recalled,
}

/// Which of its time limits a hold reaches next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeLimit {
    None,
    Minimum,
    Maximum,
}

impl Hold {
    pub fn new(now: Time, owner: OwnerKey, token: Token, mode: Mode) -> Self {
        Self {
            owner,
            token,
            since: now,
            mode,
            usage: Usage::InUse,
            limit: TimeLimit::None,
            pins_name: false,
            attachment: None,
        }
    }

    pub fn with(self, attachment: Attachment) -> Self {
        Self { attachment: (!attachment.is_empty()).then(|| Box::new(attachment)), ..self }
    }

    pub fn convert(&mut self, mode: Mode, token: Token) {
        if token > self.token {
            self.attachment.get_or_insert_default().note_upgrade_from(self.token);
        }
        (self.token, self.mode) = (token, mode);
    }

    pub fn kind(&self) -> Kind {
        match self.attachment.as_deref() {
            None | Some(Attachment { slot_count: 0, .. }) => self.mode.into(),
            Some(it) => Kind::Slots(Slots { count: it.slot_count, take: it.slots.len() as u16 }),
        }
    }

    pub fn slots(&self) -> &[u16] {
        self.attachment.as_ref().map_or(&[], |attachment| &attachment.slots)
    }

    pub fn value(&self) -> &[u8] {
        self.attachment.as_ref().map_or(&[], |attachment| &attachment.value)
    }

    pub fn edition(&self) -> u64 {
        self.attachment.as_ref().map_or(0, |attachment| attachment.edition)
    }

    /// The one from before any upgrade. An upgraded hold was alone, so it is the oldest by this too.
    pub fn first_token(&self) -> Token {
        match self.attachment.as_deref() {
            None | Some(Attachment { first_token: Token::NONE, .. }) => self.token,
            Some(attachment) => attachment.first_token.min(self.token),
        }
    }
}

pub enum Holders {
    One(Hold),
    /// None, or more than one.
    Few(Vec<Hold>),
    Many(Box<Crowd>),
}

/// Has the answer ready to each question that would take a scan.
#[derive(Default)]
pub struct Crowd {
    holds: BTreeMap<Token, Hold>,
    /// All but what is left of minimum holds.
    unreleased: BTreeSet<Token>,
    cached: BTreeSet<Token>,
    in_use: usize,
    taken_slots: usize,
}

impl Crowd {
    fn insert(&mut self, hold: Hold) {
        self.in_use += usize::from(hold.usage == Usage::InUse);
        self.taken_slots += hold.slots().len();
        if hold.usage == Usage::Cached {
            self.cached.insert(hold.token);
        }
        if hold.owner != OwnerKey::MINIMUM_HOLD {
            self.unreleased.insert(hold.token);
        }
        self.holds.insert(hold.token, hold);
    }

    fn remove(&mut self, token: Token) -> Option<Hold> {
        let hold = self.holds.remove(&token)?;
        self.in_use -= usize::from(hold.usage == Usage::InUse);
        self.taken_slots -= hold.slots().len();
        self.cached.remove(&token);
        self.unreleased.remove(&token);
        Some(hold)
    }
}

impl Holders {
    pub const NONE: Self = Self::Few(Vec::new());

    pub fn count(&self) -> usize {
        self.crowd().map_or(self.listed().len(), |crowd| crowd.holds.len())
    }

    pub fn oldest(&self) -> Option<&Hold> {
        match self.crowd() {
            Some(crowd) => crowd.holds.values().next(),
            None => self.listed().first(),
        }
    }

    /// What is left of a minimum hold does not count.
    pub fn oldest_unreleased(&self) -> Option<&Hold> {
        match self.crowd() {
            Some(crowd) => crowd.holds.get(crowd.unreleased.first()?),
            None => self.listed().iter().find(|hold| hold.owner != OwnerKey::MINIMUM_HOLD),
        }
    }

    pub fn after(&self, token: Option<Token>) -> impl Iterator<Item = &Hold> {
        let listed = self.listed().iter().filter(move |hold| Some(hold.token) > token);
        let rest = (token.map_or(Unbounded, Excluded), Unbounded);
        let crowded = self.crowd().into_iter().flat_map(move |crowd| crowd.holds.range(rest));
        listed.chain(crowded.map(|(_, hold)| hold))
    }

    pub fn next_after(&self, token: Option<Token>) -> Option<&Hold> {
        self.after(token).next()
    }

    pub fn get(&self, token: Token) -> Option<&Hold> {
        match self.crowd() {
            Some(crowd) => crowd.holds.get(&token),
            None => self.listed().iter().find(|hold| hold.token == token),
        }
    }

    pub fn in_use_count(&self) -> usize {
        match self.crowd() {
            Some(crowd) => crowd.in_use,
            None => self.listed().iter().filter(|hold| hold.usage == Usage::InUse).count(),
        }
    }

    pub fn first_cached(&self) -> Option<Token> {
        match self.crowd() {
            Some(crowd) => crowd.cached.first().copied(),
            None => self.listed().iter().find(|hold| hold.usage == Usage::Cached).map(|hold| hold.token),
        }
    }

    pub fn taken_slot_count(&self) -> usize {
        match self.crowd() {
            Some(crowd) => crowd.taken_slots,
            None => self.listed().iter().map(|hold| hold.slots().len()).sum(),
        }
    }

    /// In rising order. For a lock that is held by slots, and so has no more holders than that.
    pub fn free_slots(&self, count: u16) -> Vec<u16> {
        let mut is_taken = [false; MAX_SLOTS as usize];
        for &slot in self.after(None).flat_map(Hold::slots) {
            is_taken[usize::from(slot)] = true;
        }
        (0..count).filter(|&slot| !is_taken[usize::from(slot)]).collect()
    }

    #[inline]
    pub(super) fn insert(&mut self, hold: Hold) {
        let mut few = match self {
            Self::Many(crowd) => return crowd.insert(hold),
            Self::Few(few) if few.is_empty() => return *self = Self::One(hold),
            Self::Few(few) => std::mem::take(few),
            Self::One(only) => {
                let (token, mut both) = (only.token, Vec::with_capacity(2));
                both.extend(self.remove(token));
                both
            }
        };
        few.insert(few.partition_point(|other| other.token < hold.token), hold);
        if few.len() <= FEW {
            *self = Self::Few(few);
            return;
        }
        let mut crowd = Box::<Crowd>::default();
        for hold in few {
            crowd.insert(hold);
        }
        *self = Self::Many(crowd);
    }

    #[inline]
    pub(super) fn remove(&mut self, token: Token) -> Option<Hold> {
        let hold = match self {
            Self::One(only) if only.token != token => return None,
            Self::One(_) => {
                let Self::One(only) = std::mem::replace(self, Self::NONE) else { unreachable!() };
                return Some(only);
            }
            Self::Few(few) => few.remove(few.iter().position(|hold| hold.token == token)?),
            Self::Many(crowd) => crowd.remove(token)?,
        };
        // A lock that once had a crowd must not go on taking the memory for one.
        match self {
            Self::Many(crowd) if crowd.holds.len() <= FEW / 2 => {
                *self = Self::Few(std::mem::take(&mut crowd.holds).into_values().collect());
            }
            Self::Few(few) if few.len() == 1 => *self = Self::One(few.remove(0)),
            Self::Few(few) => few.shrink_to(2 * few.len()),
            _ => {}
        }
        Some(hold)
    }

    fn listed(&self) -> &[Hold] {
        match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Few(few) => few,
            Self::Many(_) => &[],
        }
    }

    fn crowd(&self) -> Option<&Crowd> {
        if let Self::Many(crowd) = self { Some(crowd) } else { None }
    }
}
