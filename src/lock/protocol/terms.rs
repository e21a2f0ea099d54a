//! What an acquire and a hold can have besides a mode: slots, a value, a minimum hold and conversions.

use std::time::Duration;

use super::name::{Mode, Name, Token};
use crate::limits::{MAX_LOCKS_PER_CALL, MAX_MINIMUM_HOLD, MAX_SLOTS, MAX_VALUE_BYTES};
use crate::rpc::protocol::marshal::{malformed, wire_struct};
use crate::rpc::{Decode, Encode, Reader};
use crate::{ErrorKind, Result};

wire_struct! {
    /// A request for `take` of a lock's `count` slots.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub struct Slots {
        pub count: u16,
        pub take: u16,
    }
}

impl Slots {
    pub fn new(count: u32, take: u32) -> Result<Self> {
        if count > MAX_SLOTS {
            return Err(ErrorKind::Limit.because(format!("{count} slots is over the limit of {MAX_SLOTS}")));
        }
        if !(1..=count).contains(&take) {
            return Err(ErrorKind::Invalid.because(format!("cannot take {take} of {count} slots")));
        }
        Ok(Self { count: count as u16, take: take as u16 })
    }
}

/// What an acquire asks for besides its locks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// Empty, or one for each lock. A lock with slots has the mode exclusive.
    pub slots: Vec<Option<Slots>>,
    pub value: Vec<u8>,
    pub at_least: Duration,
    pub at_most: Option<Duration>,
    /// The grant of its one lock that it replaces.
    pub upgrades: Option<Token>,
    pub fails_on_deadlock: bool,
}

impl Terms {
    /// Whether its grant could serve any later acquire, and so may be cached.
    pub fn is_plain(&self) -> bool {
        self.slots.is_empty() && self.value.is_empty() && !self.has_time_limit() && self.upgrades.is_none()
    }

    pub fn has_time_limit(&self) -> bool {
        !self.at_least.is_zero() || self.at_most.is_some()
    }

    pub fn slots_of(&self, index: usize) -> Option<Slots> {
        *self.slots.get(index)?
    }

    pub fn check(&self, locks: &[(Name, Mode)]) -> Result<()> {
        check_value(&self.value)?;
        if self.at_least.max(self.at_most.unwrap_or_default()) > MAX_MINIMUM_HOLD {
            let days = MAX_MINIMUM_HOLD.as_secs() / 86_400;
            return Err(ErrorKind::Limit
                .because(format!("a minimum hold is at most {days} days, and so is a maximum one")));
        }
        if self.at_most.is_some_and(|at_most| at_most.is_zero() || at_most < self.at_least) {
            return Err(
                ErrorKind::Invalid.because("at_most must be above zero, and no shorter than at_least")
            );
        }
        let has_slots = !self.slots.is_empty();
        if has_slots && self.slots.len() != locks.len() {
            return Err(ErrorKind::Invalid.because("the slots do not match the locks"));
        }
        let mut taken = 0;
        for ((name, mode), slots) in locks.iter().zip(&self.slots) {
            let Some(slots) = slots else { continue };
            if *mode == Mode::Shared {
                return Err(ErrorKind::Invalid.because(format!("a slot of lock {name} cannot be shared")));
            }
            taken += u32::from(Slots::new(slots.count.into(), slots.take.into())?.take);
        }
        if taken > MAX_SLOTS {
            return Err(ErrorKind::Limit
                .because(format!("taking {taken} slots in one call is over the limit of {MAX_SLOTS}")));
        }
        let asks_more = has_slots || !self.value.is_empty() || self.has_time_limit();
        if self.upgrades.is_some() && (asks_more || !matches!(locks, [(_, Mode::Exclusive)])) {
            return Err(ErrorKind::Invalid.because("an upgrade is of one lock, and asks for nothing else"));
        }
        Ok(())
    }
}

pub fn check_value(value: &[u8]) -> Result<()> {
    match value.len() {
        ..=MAX_VALUE_BYTES => Ok(()),
        length => Err(ErrorKind::Limit
            .because(format!("a value of {length} bytes is over the limit of {MAX_VALUE_BYTES}"))),
    }
}

impl Encode for Terms {
    fn encode(&self, out: &mut Vec<u8>) {
        let Self { slots, value, at_least, at_most, upgrades, fails_on_deadlock } = self;
        (slots, value, at_least, upgrades, fails_on_deadlock).encode(out);
        // Terms end their message, so a server that does not know this part refuses the acquire.
        if let Some(at_most) = at_most {
            at_most.encode(out);
        }
    }
}

impl Decode for Terms {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        let slots = read_at_most(MAX_LOCKS_PER_CALL, "locks", input)?;
        let (value, at_least, upgrades, fails_on_deadlock) = input.read()?;
        let at_most = if input.is_at_end() { None } else { Some(input.read()?) };
        Ok(Self { slots, value, at_least, at_most, upgrades, fails_on_deadlock })
    }
}

/// What a hold has besides its mode and token. Its client keeps a copy, to reclaim it with.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attachment {
    /// 0 if the lock has no slots.
    pub slot_count: u16,
    /// Those that are this hold's, in rising order. They count from 0.
    pub slots: Vec<u16>,
    /// How often the holder has changed the value, so that a late message changes nothing.
    pub edition: u64,
    pub value: Vec<u8>,
    /// The token that it had before any upgrade, if it had one. A break goes by that, so no upgrade escapes one.
    pub first_token: Token,
}

impl Attachment {
    pub fn is_empty(&self) -> bool {
        self.slot_count == 0 && self.edition == 0 && self.value.is_empty() && self.first_token == Token::NONE
    }

    pub fn note_upgrade_from(&mut self, token: Token) {
        if self.first_token == Token::NONE {
            self.first_token = token;
        }
    }

    pub fn is_valid(&self) -> bool {
        let has_slots = self.slots.last().map_or(self.slot_count == 0, |&last| last < self.slot_count);
        has_slots
            && u32::from(self.slot_count) <= MAX_SLOTS
            && self.slots.is_sorted_by(|earlier, later| earlier < later)
            && self.value.len() <= MAX_VALUE_BYTES
    }
}

impl Encode for Attachment {
    fn encode(&self, out: &mut Vec<u8>) {
        (self.slot_count, &self.slots, self.edition, &self.value, self.first_token).encode(out);
    }
}

impl Decode for Attachment {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        let (slot_count, slots) = (input.read()?, read_at_most(MAX_SLOTS as usize, "slots", input)?);
        let (edition, value, first_token) = input.read()?;
        Ok(Self { slot_count, slots, edition, value, first_token })
    }
}

/// A holder's change to its own hold. Each is safe to repeat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Amendment {
    Value {
        edition: u64,
        value: Vec<u8>,
    },
    Downgrade,
    /// A release of a grant that was never used, which so ends its minimum hold too.
    Decline,
}

impl Encode for Amendment {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Value { edition, value } => (0u8, edition, value).encode(out),
            Self::Downgrade => 1u8.encode(out),
            Self::Decline => 2u8.encode(out),
        }
    }
}

impl Decode for Amendment {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        match input.read::<u8>()? {
            0 => Ok(Self::Value { edition: input.read()?, value: input.read()? }),
            1 => Ok(Self::Downgrade),
            2 => Ok(Self::Decline),
            other => Err(malformed(format!("an unknown amendment, {other}"))),
        }
    }
}

/// Refuses a long list before reading it: a frame full of names would stall the server.
pub fn read_at_most<T: Decode>(limit: usize, what: &str, input: &mut Reader<'_>) -> Result<Vec<T>> {
    (0..count_at_most(limit, what, input)?).map(|_| input.read()).collect()
}

#[inline(always)]
pub fn count_at_most(limit: usize, what: &str, input: &mut Reader<'_>) -> Result<usize> {
    let count = input.count()?;
    if count > limit {
        return Err(
            ErrorKind::Limit.because(format!("{count} {what} in one call is over the limit of {limit}"))
        );
    }
    Ok(count)
}
