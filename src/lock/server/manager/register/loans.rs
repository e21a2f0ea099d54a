//! The grants that are lent as a [shared word](crate::lock::protocol::word).
//!
//! A lock has one loan at the most, which is of its newest grant, so each take has a higher token than all
//! before it. It then has no queue and no watcher, though older readers may still hold it. The table shows
//! the loan as held under the token of its grant, whatever the client has done since, until the loan ends.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use slab::Slab;

use crate::Map;
use crate::limits::{MAX_WORDS, MAX_WORDS_PER_SESSION};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::protocol::word::{LINE, LentWord, MOST_TOKENS, Memory, Offer, POOL_BYTES, Reading};
use crate::lock::server::table::OwnerKey;
use crate::rpc::transport::stream::Peer;

/// A loan comes with one token, which is enough for a program that never reads it. One that asks again
/// with its last token in use gets this many times more, so few are wasted.
const GROWTH: u16 = 4;

/// Makes the memory for a session's words, and sends it to that peer.
pub type PoolMaker = Box<dyn Fn(&Peer) -> Option<Memory> + Send>;

struct Loan {
    owner: OwnerKey,
    word: LentWord,
    /// Among its borrower's names.
    index: usize,
    /// So many of its takes are in the count already.
    counted: u64,
    /// Other readers held the lock when it was lent.
    had_company: bool,
}

/// A loan that has ended, and that the table has yet to catch up with.
pub struct EndedLoan {
    pub owner: OwnerKey,
    pub grant: Token,
    pub reading: Reading,
    /// How many the next loan of that lock to that owner should come with.
    pub next_tokens: u16,
}

#[derive(Default)]
struct Borrower {
    /// In a pool, a name's index is that of its line.
    names: Slab<Name>,
    /// Goes round them, to the one that makes way next.
    hand: usize,
    pool: PoolState,
}

/// The words of a session that has no file.
#[derive(Default)]
enum PoolState {
    /// Many sessions take one lock and end, so the first grant does without.
    #[default]
    NotYet,
    Due,
    Made(Memory),
    Failed,
}

#[derive(Default)]
pub struct Loans {
    by_name: BTreeMap<Name, Loan>,
    borrowers: Map<OwnerKey, Borrower>,
    pool_maker: Option<PoolMaker>,
    pool_count: usize,
    takes: u64,
}

impl Loans {
    pub fn new(pool_maker: Option<PoolMaker>) -> Self {
        Self { pool_maker, ..Self::default() }
    }

    #[inline]
    pub fn is_lent_to(&self, owner: OwnerKey, name: &Name) -> bool {
        !self.is_empty() && self.by_name.get(name).is_some_and(|loan| loan.owner == owner)
    }

    /// The loan that must end before this owner gets another. A full server takes it from whoever comes first.
    pub fn in_the_way_of(&mut self, owner: OwnerKey) -> Option<Name> {
        let Borrower { names, hand, .. } = self.borrowers.entry(owner).or_default();
        if names.len() == MAX_WORDS_PER_SESSION {
            return Some(names[std::mem::replace(hand, (*hand + 1) % MAX_WORDS_PER_SESSION)].clone());
        }
        if self.by_name.len() < MAX_WORDS { None } else { self.first() }
    }

    /// For the owner's next loan, which it has room for.
    pub fn place_in_pool(&mut self, owner: OwnerKey, peer: &Peer) -> Option<(Memory, u32)> {
        let Borrower { names, pool, .. } = self.borrowers.get_mut(&owner)?;
        match pool {
            PoolState::NotYet => *pool = PoolState::Due,
            PoolState::Due => {
                let memory = self.pool_maker.as_ref().and_then(|make| make(peer));
                self.pool_count += usize::from(memory.is_some());
                *pool = memory.map_or(PoolState::Failed, PoolState::Made);
            }
            PoolState::Made(_) | PoolState::Failed => {}
        }
        let PoolState::Made(memory) = pool else { return None };
        Some((memory.clone(), (names.vacant_key() * LINE) as u32))
    }

    pub fn begin(&mut self, owner: OwnerKey, name: &Name, word: LentWord, had_company: bool) {
        let index = self.borrowers.entry(owner).or_default().names.insert(name.clone());
        let earlier = self.by_name.insert(name.clone(), Loan { owner, word, index, counted: 0, had_company });
        assert!(earlier.is_none(), "a lock was lent twice");
    }

    /// The caller brings the table up to date.
    pub fn end(&mut self, name: &Name) -> Option<EndedLoan> {
        let Loan { owner, word, index, counted, .. } = self.by_name.remove(name)?;
        self.borrowers.get_mut(&owner).expect("a loan has its borrower").names.remove(index);
        let (reading, Offer { tokens, .. }) = (word.end(), word.offer());
        self.takes += reading.takes.saturating_sub(counted);
        let next_tokens = if reading.has_no_token_left { MOST_TOKENS.min(tokens * GROWTH) } else { 1 };
        Some(EndedLoan { owner, grant: word.grant(), reading, next_tokens })
    }

    pub fn bytes(&self) -> usize {
        self.pool_count * POOL_BYTES
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn first(&self) -> Option<Name> {
        self.by_name.keys().next().cloned()
    }

    /// Sends every client's next step to the server. The table catches up with each lock when it is next named.
    pub fn stop_all(&self) {
        for loan in self.by_name.values() {
            loan.word.end();
        }
    }

    /// Likewise, for one owner.
    pub fn stop_all_of(&self, owner: OwnerKey) {
        let Some(borrower) = self.borrowers.get(&owner) else { return };
        for (_, name) in &borrower.names {
            self.by_name[name].word.end();
        }
    }

    pub fn any_of(&self, owner: OwnerKey) -> Option<Name> {
        // Even an empty slab would be scanned, at each step of clearing its session.
        let borrower = self.borrowers.get(&owner).filter(|borrower| !borrower.names.is_empty())?;
        borrower.names.iter().next().map(|(_, name)| name.clone())
    }

    /// For an owner that has no loan left.
    pub fn forget(&mut self, owner: OwnerKey) {
        if let Some(Borrower { pool: PoolState::Made(_), .. }) = self.borrowers.remove(&owner) {
            self.pool_count -= 1;
        }
    }

    /// Those that have been counted. It never falls.
    pub fn takes(&self) -> u64 {
        self.takes
    }

    /// Counts the takes so far of the first loan after that name, and returns its own.
    pub fn count_next(&mut self, after: Option<&Name>) -> Option<Name> {
        let (name, loan) = self.by_name.range_mut((after.map_or(Unbounded, Excluded), Unbounded)).next()?;
        let more = loan.word.look().takes.saturating_sub(loan.counted);
        (loan.counted, self.takes) = (loan.counted + more, self.takes + more);
        Some(name.clone())
    }

    /// All takes, and how many locks are free although the table has them. It reads every word.
    pub fn figures(&self, is_alone: impl Fn(&Name) -> bool) -> (u64, usize) {
        let (mut takes, mut free) = (self.takes, 0);
        for (name, loan) in &self.by_name {
            let reading = loan.word.look();
            takes += reading.takes.saturating_sub(loan.counted);
            free += usize::from(!reading.is_held && (!loan.had_company || is_alone(name)));
        }
        (takes, free)
    }

    #[cfg(test)]
    pub fn look_at(&self, name: &Name) -> Option<Reading> {
        self.by_name.get(name).map(|loan| loan.word.look())
    }

    #[cfg(test)]
    pub fn grants(&self) -> impl Iterator<Item = (&Name, Token)> {
        self.by_name.iter().map(|(name, loan)| (name, loan.word.grant()))
    }

    #[cfg(test)]
    pub fn has_forgotten_all(&self) -> bool {
        self.by_name.len() + self.borrowers.len() + self.pool_count == 0
    }
}
