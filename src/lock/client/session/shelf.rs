//! Cached locks that threads take and put back without the client's mutex.
//!
//! The session lends a grant that is idle, and takes it back before it decides anything about that
//! lock. A loan is a whole record behind a mutex of its own, so threads on different locks write to
//! no common memory. Whatever a loan cannot serve changes nothing, and goes to the session.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use crossbeam::utils::CachePadded;
use foldhash::fast::FixedState;

use super::user::User;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::sys::{CycleClock, RoughClock, Time};

const PLACES: usize = 256;
/// The places in which any one name may be.
const WAYS: usize = 8;
const EMPTY: u32 = 0;

/// What a lock is looked up by. One with an id is found without writing out its name.
#[derive(Clone, Copy)]
pub struct Key<'a>(Named<'a>);

#[derive(Clone, Copy)]
enum Named<'a> {
    ById(u64),
    /// Never a name that has an id.
    Otherwise(&'a Name),
}

impl From<u64> for Key<'_> {
    #[inline]
    fn from(id: u64) -> Self {
        Self(Named::ById(id))
    }
}

impl<'a> From<&'a Name> for Key<'a> {
    #[inline]
    fn from(name: &'a Name) -> Self {
        Self(name.id().map_or(Named::Otherwise(name), Named::ById))
    }
}

pub struct Loan {
    name: Name,
    id: Option<u64>,
    token: Token,
    mode: Mode,
    /// A loan has one user at a time.
    user: Option<(User, Mode)>,
    /// The lease's end when it was lent.
    valid_until: Time,
    clocks: Clocks,
}

/// They need state, which here shares a cache line with the loan. Both run a little ahead, so near
/// the lease's end a call goes to the session, which reads the exact time.
#[derive(Default)]
pub struct Clocks {
    rough: RoughClock,
    by_cycles: CycleClock,
}

impl Clocks {
    /// A pause can follow any acquire, so one that has only just ended need not show.
    #[inline]
    pub fn for_acquire(&mut self) -> Time {
        self.rough.now_at_the_latest()
    }

    #[inline]
    pub fn for_release(&mut self) -> Time {
        self.by_cycles.now_at_the_latest()
    }
}

pub struct Shelf {
    /// Part of the hash of each place's name: a hint, which only the session writes.
    tags: [AtomicU32; PLACES],
    places: Box<[CachePadded<Mutex<Option<Loan>>>]>,
}

impl Shelf {
    pub fn new() -> Self {
        Self {
            tags: [const { AtomicU32::new(EMPTY) }; PLACES],
            places: (0..PLACES).map(|_| CachePadded::default()).collect(),
        }
    }

    /// The whole of an acquire.
    #[inline(always)]
    pub fn reuse(
        &self,
        key: Key<'_>,
        mode: Mode,
        user: User,
        now: impl FnOnce(&mut Clocks) -> Time,
    ) -> Option<Token> {
        let mut place = self.find(key)?;
        let loan = place.as_mut().filter(|loan| loan.is_of(key) && loan.user.is_none())?;
        if (loan.mode, mode) == (Mode::Shared, Mode::Exclusive) || now(&mut loan.clocks) >= loan.valid_until {
            return None;
        }
        loan.user = Some((user, mode));
        Some(loan.token)
    }

    /// The whole of a release.
    #[inline(always)]
    pub fn put_back(
        &self,
        key: Key<'_>,
        token: Option<Token>,
        now: impl FnOnce(&mut Clocks) -> Time,
    ) -> Option<()> {
        let mut place = self.find(key)?;
        let loan = place.as_mut().filter(|loan| loan.is_in_use(key, token))?;
        if now(&mut loan.clocks) >= loan.valid_until {
            return None;
        }
        loan.user = None;
        Some(())
    }

    /// The whole of a token check.
    pub fn token(&self, key: Key<'_>, token: Option<Token>, now: impl FnOnce() -> Time) -> Option<Token> {
        let place = self.find(key)?;
        place
            .as_ref()
            .filter(|loan| loan.is_in_use(key, token) && now() < loan.valid_until)
            .map(|loan| loan.token)
    }

    /// False if a place stays locked: a signal handler may have interrupted this very thread in one.
    pub fn is_unlocked_by(&self, until: Time) -> bool {
        for place in &self.places {
            while matches!(place.try_lock(), Err(TryLockError::WouldBlock)) {
                if Time::now() >= until {
                    return false;
                }
                std::thread::yield_now();
            }
        }
        true
    }

    /// Returns its place, or `None` if there is no room. Nothing makes way, so that more locks than
    /// places cost little more than having no shelf.
    pub(super) fn lend(&self, name: &Name, token: Token, mode: Mode, valid_until: Time) -> Option<usize> {
        let (mut ways, tag) = place_of(name.into());
        let index = ways.find(|&index| self.tags[index].load(Relaxed) == EMPTY)?;
        let (id, clocks) = (name.id(), Clocks::default());
        *self.lock(index) =
            Some(Loan { name: name.clone(), id, token, mode, user: None, valid_until, clocks });
        self.tags[index].store(tag, Relaxed);
        Some(index)
    }

    pub(super) fn take_back(&self, index: usize) -> Option<Loan> {
        self.tags[index].store(EMPTY, Relaxed);
        self.lock(index).take()
    }

    pub(super) fn take_all_back(&self) -> impl Iterator<Item = Loan> {
        let lent = (0..PLACES).filter(|&index| self.tags[index].load(Relaxed) != EMPTY);
        lent.filter_map(|index| self.take_back(index))
    }

    #[inline(always)]
    fn find(&self, key: Key<'_>) -> Option<MutexGuard<'_, Option<Loan>>> {
        let (mut ways, tag) = place_of(key);
        ways.find(|&index| self.tags[index].load(Relaxed) == tag).map(|index| self.lock(index))
    }

    #[inline(always)]
    fn lock(&self, index: usize) -> MutexGuard<'_, Option<Loan>> {
        self.places[index].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Loan {
    pub(super) fn name(&self) -> &Name {
        &self.name
    }

    pub(super) fn user(&self) -> Option<(User, Mode)> {
        self.user
    }

    #[inline]
    fn is_of(&self, key: Key<'_>) -> bool {
        match key.0 {
            Named::ById(id) => self.id == Some(id),
            Named::Otherwise(name) => self.name == *name,
        }
    }

    #[inline]
    fn is_in_use(&self, key: Key<'_>, token: Option<Token>) -> bool {
        self.is_of(key) && self.user.is_some() && token.is_none_or(|token| token == self.token)
    }
}

/// Names that collide only go the longer way, so the hash needs no secret.
#[inline]
fn place_of(key: Key<'_>) -> (Range<usize>, u32) {
    let hash = match key.0 {
        // The golden ratio spreads neighbouring ids evenly.
        Named::ById(id) => id.wrapping_mul(0x9e37_79b9_7f4a_7c15),
        Named::Otherwise(name) => FixedState::default().hash_one(name),
    };
    let first = (hash >> (u64::BITS - (PLACES / WAYS).ilog2())) as usize * WAYS;
    (first..first + WAYS, (hash >> 27) as u32 | 1)
}
