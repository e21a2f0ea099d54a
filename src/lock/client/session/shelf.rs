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

use super::entry::User;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::sys::{RoughClock, Time};

const SLOTS: usize = 256;
/// The slots in which any one name may be.
const WAYS: usize = 8;
const EMPTY: u32 = 0;

pub struct Loan {
    pub name: Name,
    pub token: Token,
    pub mode: Mode,
    /// A loan has one user at a time.
    pub user: Option<(User, Mode)>,
    /// The lease's end when it was lent.
    pub valid_until: Time,
    pub clock: RoughClock,
}

pub struct Shelf {
    /// Part of the hash of each slot's name: a hint, which only the session writes.
    tags: [AtomicU32; SLOTS],
    slots: Box<[CachePadded<Mutex<Option<Loan>>>]>,
}

impl Shelf {
    pub fn new() -> Self {
        Self {
            tags: [const { AtomicU32::new(EMPTY) }; SLOTS],
            slots: (0..SLOTS).map(|_| CachePadded::default()).collect(),
        }
    }

    /// The whole of an acquire.
    #[inline]
    pub fn reuse(
        &self,
        name: &Name,
        mode: Mode,
        user: User,
        now: impl FnOnce(&mut RoughClock) -> Time,
    ) -> Option<Token> {
        let mut slot = self.find(name)?;
        let loan = slot.as_mut().filter(|loan| loan.name == *name && loan.user.is_none())?;
        if (loan.mode, mode) == (Mode::Shared, Mode::Exclusive) || now(&mut loan.clock) >= loan.valid_until {
            return None;
        }
        loan.user = Some((user, mode));
        Some(loan.token)
    }

    /// The whole of a release.
    #[inline]
    pub fn put_back(&self, name: &Name, token: Option<Token>, now: impl FnOnce() -> Time) -> Option<()> {
        let mut slot = self.find(name)?;
        slot.as_mut().filter(|loan| loan.is_held(name, token, now()))?.user = None;
        Some(())
    }

    /// The whole of a token check.
    pub fn token(&self, name: &Name, token: Option<Token>, now: impl FnOnce() -> Time) -> Option<Token> {
        self.find(name)?.as_ref().filter(|loan| loan.is_held(name, token, now())).map(|loan| loan.token)
    }

    /// False if a slot stays locked: a signal handler may have interrupted this very thread in one.
    pub fn is_unlocked_by(&self, until: Time) -> bool {
        for slot in &self.slots {
            while matches!(slot.try_lock(), Err(TryLockError::WouldBlock)) {
                if Time::now() >= until {
                    return false;
                }
                std::thread::yield_now();
            }
        }
        true
    }

    /// Returns its slot, or `None` if there is no room. Nothing makes way, so that more locks than
    /// slots cost little more than having no shelf.
    pub(super) fn lend(&self, name: &Name, loan: impl FnOnce() -> Loan) -> Option<usize> {
        let (mut ways, tag) = place_of(name);
        let index = ways.find(|&index| self.tags[index].load(Relaxed) == EMPTY)?;
        *self.lock(index) = Some(loan());
        self.tags[index].store(tag, Relaxed);
        Some(index)
    }

    pub(super) fn take_back(&self, index: usize) -> Option<Loan> {
        self.tags[index].store(EMPTY, Relaxed);
        self.lock(index).take()
    }

    pub(super) fn take_all_back(&self) -> impl Iterator<Item = Loan> {
        let lent = (0..SLOTS).filter(|&index| self.tags[index].load(Relaxed) != EMPTY);
        lent.filter_map(|index| self.take_back(index))
    }

    #[inline]
    fn find(&self, name: &Name) -> Option<MutexGuard<'_, Option<Loan>>> {
        let (mut ways, tag) = place_of(name);
        ways.find(|&index| self.tags[index].load(Relaxed) == tag).map(|index| self.lock(index))
    }

    #[inline]
    fn lock(&self, index: usize) -> MutexGuard<'_, Option<Loan>> {
        self.slots[index].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Loan {
    #[inline]
    fn is_held(&self, name: &Name, token: Option<Token>, now: Time) -> bool {
        self.name == *name
            && self.user.is_some()
            && token.is_none_or(|token| token == self.token)
            && now < self.valid_until
    }
}

/// Names that collide only go the longer way, so the hash needs no secret.
#[inline]
fn place_of(name: &Name) -> (Range<usize>, u32) {
    let hash = FixedState::default().hash_one(name);
    let first = (hash >> 32) as usize % (SLOTS / WAYS) * WAYS;
    (first..first + WAYS, hash as u32 | 1)
}
