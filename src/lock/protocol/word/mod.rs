//! A word of shared memory, by which a client on the server's host releases a lock and takes it again
//! with no message. On `local:` it is the grant's entry in the session's file; on `unix:` it is in
//! memory that the server sends down the client's lifeline.
//!
//! ```text
//!                 client: put_back
//!     HELD + LENT  ------------->  LENT
//!          |       <-------------   |
//!          |        client: take    |
//!          v                        v       server: end, before anything else looks at the lock
//!        HELD                     (free)
//! ```
//!
//! - The server ends a loan in one step, which clears `LENT`, and only then decides. So to everyone
//!   else a released lock is free, also if its last holder is stopped.
//! - The client's steps compare the whole word, which has the grant's token in it. So they fail once
//!   the loan has ended, even if the word serves another grant by then.
//! - A loan comes with some tokens that no other grant gets. A take moves on to the next of them if the
//!   last was read. A hold that outlasts its loan is known to both ends by the token of its take.
//! - The word says only what one client does with its own grant, so no value in it harms another. One
//!   that has lost the grant's token, as in a file that was shortened, counts as held.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::messages::{Granted, decode_result};
use super::name::Token;
use crate::Result;
use crate::limits::MAX_WORDS_PER_SESSION;
use crate::rpc::protocol::marshal::wire_struct;
use crate::rpc::{Decode, Reader};
use crate::sys::{Mapping, Time, log_later};

/// The bits of the word, from the lowest. The next is a session file's own.
pub const HELD: u64 = 1;
pub const LENT: u64 = 2;
/// Changes with each take, and so shows one that has yet to be counted.
const ODD_TAKE: u64 = 8;
/// How many tokens the take's is above the grant's.
const STEP_SHIFT: u32 = 4;
const GRANT_SHIFT: u32 = 14;
/// The most that come with one loan.
pub const MOST_TOKENS: u16 = 1 << (GRANT_SHIFT - STEP_SHIFT);

/// The count of takes has these bits. The others are from the grant's token, so a stray value counts for nothing.
const TAKE_BITS: u32 = 24;
const MOST_TAKES: u64 = (1 << TAKE_BITS) - 1;

/// A loan has a cache line. After the word, these are the client's count of its takes, and the time of the last.
pub const LINE: usize = 8;
const TAKES: usize = 5;
const TAKEN_AT: usize = 6;
/// What a session on `unix:` gets.
pub const POOL_BYTES: usize = MAX_WORDS_PER_SESSION * LINE * size_of::<u64>();

/// That of a grant which is held, and not lent.
pub fn word_of(token: Token) -> u64 {
    token.0 << GRANT_SHIFT | HELD
}

/// What the word adds to the token of its grant.
pub fn steps_in(word: u64) -> u64 {
    word >> STEP_SHIFT & u64::from(MOST_TOKENS - 1)
}

wire_struct! {
    /// It may follow the grant of one lock. A client that ignores it has an ordinary grant.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Offer {
        /// The index of the word in the session's memory.
        pub place: u32,
        /// How many, from the grant's on, are for its takes.
        pub tokens: u16,
    }
}

/// The result of an acquire without slots.
#[inline(always)]
pub fn decode_grant(body: &[u8]) -> Result<(Granted, Option<Offer>)> {
    struct GrantReply(Granted, Option<Offer>);

    impl Decode for GrantReply {
        #[inline(always)]
        fn decode(input: &mut Reader<'_>) -> Result<Self> {
            Ok(Self(input.read()?, if input.rest().is_empty() { None } else { Some(input.read()?) }))
        }
    }

    decode_result(body).map(|GrantReply(granted, offer)| (granted, offer))
}

/// What both ends have mapped.
pub type Memory = Arc<dyn AsRef<[AtomicU64]> + Send + Sync>;

impl AsRef<[AtomicU64]> for Mapping {
    fn as_ref(&self) -> &[AtomicU64] {
        self.words()
    }
}

/// So that loom can stand in for the memory.
pub trait Words {
    type Word: Atomic;
    fn words(&self) -> &[Self::Word];
}

pub trait Atomic {
    fn get(&self) -> u64;
    fn set(&self, value: u64);
    fn swap_if(&self, old: u64, new: u64) -> bool;
    /// Returns what it was.
    fn clear(&self, bits: u64) -> u64;
}

/// A holder's writes are seen by the next, in whichever process.
macro_rules! impl_atomic {
    ($type:ty) => {
        impl Atomic for $type {
            #[inline]
            fn get(&self) -> u64 {
                self.load(Ordering::Acquire)
            }

            #[inline]
            fn set(&self, value: u64) {
                self.store(value, Ordering::Release);
            }

            #[inline]
            fn swap_if(&self, old: u64, new: u64) -> bool {
                self.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_ok()
            }

            fn clear(&self, bits: u64) -> u64 {
                self.fetch_and(!bits, Ordering::AcqRel)
            }
        }
    };
}

impl_atomic!(AtomicU64);
#[cfg(test)]
impl_atomic!(loom::sync::atomic::AtomicU64);

impl Words for Memory {
    type Word = AtomicU64;

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        (**self).as_ref()
    }
}

/// The client's side of a loan. It starts held. Dropping it while it is not held gives the lock up.
pub struct SharedWord<M = Memory> {
    memory: M,
    grant: Token,
    /// What this client last wrote.
    word: u64,
    takes: u64,
    offer: Offer,
    is_token_read: bool,
}

impl<M: Words + Clone> SharedWord<M> {
    /// `None` if this memory does not have the loan, or no longer.
    pub fn new(memory: &M, offer: Offer, grant: Token) -> Option<Self> {
        let (line, word) = (memory.words().get(offer.place as usize..)?.get(..LINE)?, word_of(grant) | LENT);
        if line[0].get() != word || offer.tokens > MOST_TOKENS {
            return None;
        }
        Some(Self { memory: memory.clone(), grant, word, takes: 0, offer, is_token_read: false })
    }

    /// False if the loan has ended, or has no token left. It is then of no more use.
    #[inline]
    #[must_use]
    pub fn take(&mut self, now: Time) -> bool {
        debug_assert!(self.word & HELD == 0, "a word was taken twice");
        let step = u64::from(self.is_token_read);
        if steps_in(self.word) + step >= self.offer.tokens.into() || self.takes == MOST_TAKES {
            return false;
        }
        let line = &self.memory.words()[self.offer.place as usize..][..LINE];
        let taken = ((self.word | HELD) ^ ODD_TAKE) + (step << STEP_SHIFT);
        if !line[0].swap_if(self.word, taken) {
            return false;
        }
        // These may come late, when the line is another loan's. That costs only figures.
        (self.word, self.takes, self.is_token_read) = (taken, self.takes + 1, false);
        line[TAKES].set(self.grant.0 << TAKE_BITS | self.takes);
        line[TAKEN_AT].set(now.as_nanos());
        true
    }

    /// False if the loan has ended. The lock is then still held, and needs a release by message.
    #[inline]
    #[must_use]
    pub fn put_back(&mut self) -> bool {
        debug_assert!(self.word & HELD != 0, "a word was put back twice");
        if !self.memory.words()[self.offer.place as usize].swap_if(self.word, self.word & !HELD) {
            return false;
        }
        self.word &= !HELD;
        true
    }

    /// Whether the loan goes on, and so nobody has broken the lock or ended the session.
    #[inline]
    pub fn is_untouched(&self) -> bool {
        self.memory.words()[self.offer.place as usize].get() == self.word
    }

    /// That of the last take, for the program. No later take will show it.
    #[inline]
    pub fn token(&mut self) -> Token {
        self.is_token_read = true;
        self.peek_token()
    }

    /// Likewise, for the client's own use.
    #[inline]
    pub fn peek_token(&self) -> Token {
        self.grant + steps_in(self.word)
    }
}

/// Where a client on `unix:` finds its words.
pub struct WordInbox {
    receive: Box<dyn Fn() -> Option<Memory> + Send>,
    memory: Option<Memory>,
}

impl WordInbox {
    /// `receive` gives the memory that a server has sent last, if that is new.
    pub fn new(receive: impl Fn() -> Option<Memory> + Send + 'static) -> Self {
        Self { receive: Box::new(receive), memory: None }
    }

    pub fn of(lifeline: Arc<crate::rpc::transport::lifeline::Lifeline>) -> Self {
        Self::new(move || {
            match lifeline.receive_last()?.and_then(|pool| Mapping::of(&pool.into(), POOL_BYTES)) {
                Ok(mapping) => Some(Arc::new(mapping)),
                Err(cause) => {
                    warn_unmapped(&cause);
                    None
                }
            }
        })
    }

    pub fn word(&mut self, offer: Offer, grant: Token) -> Option<SharedWord> {
        let known = self.memory.as_ref().and_then(|memory| SharedWord::new(memory, offer, grant));
        known.or_else(|| SharedWord::new(self.memory.insert((self.receive)()?), offer, grant))
    }
}

/// The client's locks still work, and so nothing else would show why they are slow.
pub fn warn_unmapped(cause: &std::io::Error) {
    log_later!(Warn, "cannot map the server's shared words, so this session's locks cost messages: {cause}");
}

/// The server's side of a loan.
pub struct LentWord<M = Memory> {
    memory: M,
    grant: Token,
    offer: Offer,
}

/// What the client says of a loan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    pub is_held: bool,
    /// That of the last take, which is one of the loan's.
    pub token: Token,
    pub has_no_token_left: bool,
    /// Not counting the grant. This and the time need not be true.
    pub takes: u64,
    pub taken_at: Time,
}

impl<M: Words> LentWord<M> {
    /// For a grant that is about to be answered.
    pub fn begin(memory: M, offer: Offer, grant: Token) -> Self {
        assert!((1..=MOST_TOKENS).contains(&offer.tokens), "a loan has too few tokens, or too many");
        let line = &memory.words()[offer.place as usize..][..LINE];
        line[TAKES].set(grant.0 << TAKE_BITS);
        line[TAKEN_AT].set(0);
        line[0].set(word_of(grant) | LENT);
        Self { memory, grant, offer }
    }

    pub fn offer(&self) -> Offer {
        self.offer
    }

    pub fn grant(&self) -> Token {
        self.grant
    }

    /// It may be out of date at once, and so is only for figures.
    pub fn look(&self) -> Reading {
        self.read(Atomic::get)
    }

    /// From here on the client can neither take the lock nor release it without a message.
    pub fn end(&self) -> Reading {
        self.read(|word| word.clear(LENT))
    }

    fn read(&self, read_word: impl FnOnce(&M::Word) -> u64) -> Reading {
        let line = &self.memory.words()[self.offer.place as usize..][..LINE];
        let (mut word, last_step) = (read_word(&line[0]), u64::from(self.offer.tokens - 1));
        if word >> GRANT_SHIFT != word_of(self.grant) >> GRANT_SHIFT {
            word = word_of(self.grant);
        }
        let counted = line[TAKES].get() ^ self.grant.0 << TAKE_BITS;
        let is_one_behind = (word & ODD_TAKE != 0) != (counted % 2 == 1);
        Reading {
            is_held: word & HELD != 0,
            token: self.grant + steps_in(word).min(last_step),
            has_no_token_left: steps_in(word) >= last_step,
            takes: if counted <= MOST_TAKES { counted + u64::from(is_one_behind) } else { 0 },
            taken_at: Time::from_nanos(line[TAKEN_AT].get()),
        }
    }
}
