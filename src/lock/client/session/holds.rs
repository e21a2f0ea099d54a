//! The locks that a client has: in use, cached, on their way back, or lost.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::OpId;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::sys::ThreadId;
use crate::{ErrorKind, Map, Result};

/// One acquire that is not yet released, by the thread that made it, if that one waited.
pub type User = Option<ThreadId>;

pub struct Grant {
    pub token: Token,
    pub mode: Mode,
    /// A cached exclusive grant can serve shared users.
    pub used_as: Mode,
    pub users: SmallVec<[User; 1]>,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Cached,
    /// Goes back when its last user is done.
    Due,
    /// Has no user, and goes back after a callback. Until then it is still reclaimed.
    Leaving,
    /// Likewise, and the program has been told that it is lost.
    Broken,
}

impl Grant {
    pub fn is_on_its_way_back(&self) -> bool {
        matches!(self.fate, Fate::Leaving | Fate::Broken)
    }

    fn is_cached_for(&self, mode: Mode) -> bool {
        self.fate == Fate::Cached && (self.mode == Mode::Exclusive || mode == Mode::Shared)
    }
}

#[derive(Default)]
pub struct Entry {
    pub grants: SmallVec<[Grant; 1]>,
    /// Users who are owed the news at their release.
    pub lost: Vec<(Token, User)>,
    /// With caching, acquires that wait here and not at the server.
    pub queue: VecDeque<OpId>,
    /// Acquires that wait at the server, and how many of them want this lock alone.
    pub asking: u32,
    pub asking_alone: u32,
    /// A recall can overtake its grant, so the highest ones are kept while anyone is asking.
    pub recalled_up_to: Token,
    pub broken_up_to: Token,
}

/// What a release found.
pub enum Released {
    /// Cached, or still in use by others.
    Stays,
    Leaves(Token),
    Lost,
}

impl Entry {
    #[inline]
    pub fn take_cached(&mut self, mode: Mode, user: User) -> Option<Token> {
        let admits = |grant: &&mut Grant| {
            grant.is_cached_for(mode) && (grant.users.is_empty() || !grant.used_as.conflicts_with(mode))
        };
        let grant = self.grants.iter_mut().find(admits)?;
        grant.used_as = mode;
        grant.users.push(user);
        Some(grant.token)
    }

    pub fn is_cached_for(&self, mode: Mode) -> bool {
        self.grants.iter().any(|grant| grant.is_cached_for(mode))
    }

    /// Finds the use that a caller means: its token, and whether it was lost.
    ///
    /// Without a token that is the calling thread's own. For any other thread a lost one comes
    /// first, so that a stale holder never frees, or vouches for, its successor's grant.
    pub fn find_use(&self, token: Option<Token>, thread: ThreadId) -> Option<(Token, User, bool)> {
        let live = self
            .grants
            .iter()
            .rev()
            .flat_map(|grant| grant.users.iter().map(|&user| (grant.token, user, false)));
        let lost = self.lost.iter().map(|&(token, user)| (token, user, true));
        let mut uses = lost.chain(live).filter(|(held, ..)| token.is_none_or(|token| token == *held));
        uses.clone().find(|&(_, user, _)| user == Some(thread)).or_else(|| uses.next())
    }

    /// Ends the only use of a grant that stays cached. `None`, with no change, in any other case.
    #[inline]
    pub fn put_back(&mut self, token: Option<Token>) -> Option<()> {
        let ([grant], []) = (&mut self.grants[..], &self.lost[..]) else { return None };
        let is_meant = grant.users.len() == 1 && token.is_none_or(|token| token == grant.token);
        (is_meant && grant.fate == Fate::Cached).then(|| grant.users.clear())
    }

    pub fn release(&mut self, token: Option<Token>, thread: ThreadId) -> Option<Released> {
        let (token, user, lost) = self.find_use(token, thread)?;
        if lost {
            self.lost.remove(self.lost.iter().position(|&other| other == (token, user))?);
            return Some(Released::Lost);
        }
        let grant =
            self.grants.iter_mut().find(|grant| grant.token == token && grant.users.contains(&user))?;
        grant.users.swap_remove(grant.users.iter().position(|&other| other == user)?);
        if grant.fate == Fate::Cached || !grant.users.is_empty() {
            return Some(Released::Stays);
        }
        grant.fate = Fate::Leaving;
        Some(Released::Leaves(token))
    }

    /// A thread that asks again has moved on from the grant that it lost.
    pub fn forget_loss_of(&mut self, user: User) {
        self.lost.retain(|&(_, loser)| user.is_none() || loser != user);
    }

    pub fn is_unused(&self) -> bool {
        self.grants.is_empty() && self.lost.is_empty() && self.queue.is_empty() && self.asking == 0
    }
}

#[derive(Default)]
pub struct Holds {
    pub entries: Map<Name, Entry>,
    pub grant_count: usize,
}

impl Holds {
    pub fn add(&mut self, name: &Name, grant: Grant) {
        self.grant_count += 1;
        self.entry(name).grants.push(grant);
    }

    pub fn remove(&mut self, name: &Name, token: Token) -> bool {
        let Some(entry) = self.entries.get_mut(name) else { return false };
        let index = entry.grants.iter().position(|grant| grant.token == token && grant.is_on_its_way_back());
        self.grant_count -= usize::from(index.is_some());
        index.map(|index| entry.grants.remove(index)).is_some()
    }

    pub fn entry(&mut self, name: &Name) -> &mut Entry {
        self.entries.entry(name.clone()).or_default()
    }

    pub fn tidy(&mut self, name: &Name) {
        if self.entries.get(name).is_some_and(Entry::is_unused) {
            self.entries.remove(name);
            if self.entries.capacity() > 8 * self.entries.len().max(1024) {
                self.entries.shrink_to_fit();
            }
        }
    }

    pub fn grants(&self) -> impl Iterator<Item = (&Name, &Grant)> {
        self.entries.iter().flat_map(|(name, entry)| entry.grants.iter().map(move |grant| (name, grant)))
    }

    /// Returns the grants that the program has yet to hear of. One that is being flushed is among
    /// them, since the flush counts on it.
    pub fn lose_all(&mut self) -> Vec<(Name, Token)> {
        let mut lost = Vec::new();
        self.grant_count = 0;
        self.entries.retain(|name, entry| {
            for grant in entry.grants.drain(..) {
                entry.lost.extend(grant.users.iter().map(|&user| (grant.token, user)));
                lost.extend((grant.fate != Fate::Broken).then(|| (name.clone(), grant.token)));
            }
            (entry.recalled_up_to, entry.broken_up_to) = (0, 0);
            !entry.is_unused()
        });
        lost
    }

    pub fn token(&self, name: &Name, token: Option<Token>, thread: ThreadId) -> Result<Token> {
        let entry = self.entries.get(name).ok_or_else(|| not_held(name))?;
        // A grant that is being flushed has no user, so only its token finds it.
        let unused = || {
            entry
                .grants
                .iter()
                .find(|grant| Some(grant.token) == token)
                .map(|grant| (grant.token, grant.fate))
        };
        match entry.find_use(token, thread) {
            Some((token, _, false)) => Ok(token),
            Some(_) => Err(lost(name)),
            None => match unused() {
                Some((token, Fate::Leaving)) => Ok(token),
                Some((_, Fate::Broken)) => Err(lost(name)),
                _ => Err(not_held(name)),
            },
        }
    }
}

#[cold]
pub fn not_held(name: &Name) -> crate::Error {
    ErrorKind::NotHeld.because(format!("this client does not hold lock {name}"))
}

#[cold]
pub fn lost(name: &Name) -> crate::Error {
    ErrorKind::Lost.because(format!(
        "lock {name} was lost: its lease ran out, it was broken, or the server restarted without its state"
    ))
}
