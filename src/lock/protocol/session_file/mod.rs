//! A session's file in a `local:` folder. `docs/protocol.md` has the layout.
//!
//! The client makes it, empty, and keeps it locked with flock(2): the session lives exactly as long
//! as that lock. The server lists each grant there before it answers, so the next server knows who
//! holds what without asking anyone. Nothing is synced, since a crash of the machine ends every holder too.
//!
//! ```text
//!             grant             a break whose time is up
//!     FREE  --------->  HELD  ---------------------------->  TAKEN
//!       ^                |                                     |
//!       +----------------+------- the client's release --------+
//! ```
//!
//! A waiter that is stopped must not keep what it is granted meanwhile. So a new grant is
//! *tentative*: the server withdraws it unless the client accepts it soon. Each end writes the token to
//! a word of its own and then reads the other's, so at most one of them thinks that it came first.
//!
//! Both ends map the file, and the server may be killed between any two stores. So an entry's state
//! is written last, and an entry keeps its place and size for the life of the file.

mod ledger;
#[cfg(test)]
pub mod memory;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::{io, iter};

pub use self::ledger::{Found, Ledger};
pub use super::ids::FileId;
use super::name::{Mode, Name, Token};
use super::terms::Attachment;
use super::word::{self, Memory, Offer, SharedWord};
use crate::Result;
use crate::rpc::Reader;

const MAGIC: u64 = u64::from_le_bytes(*b"yfs-sess");
const VERSION: u64 = 1;

/// The words at the start of the file.
mod header {
    pub const MAGIC: usize = 0;
    pub const VERSION: usize = 1;
    pub const SESSION: usize = 2;
    /// Counts the marks, so that a client's check is one load.
    pub const MARKS: usize = 3;
    pub const ENDED: usize = 4;
    /// The highest tokens that the client has accepted, and that the server has tried to withdraw.
    pub const ACCEPTED: usize = 5;
    pub const WITHDRAWN: usize = 6;
    /// Its length in bytes, and then the bytes.
    pub const PROFILE: usize = 7;
    pub const WORDS: usize = 128;
}

/// The words of an entry, which starts on a cache line. Words 5 and 6 are a loan's.
mod entry {
    /// It has the form of a [`word`](super::word), and is that of the grant's loan.
    pub const STATE: usize = 0;
    /// In words: a power of two.
    pub const SIZE: usize = 1;
    pub const TOKEN: usize = 2;
    pub const FIRST_TOKEN: usize = 3;
    pub const FLAGS: usize = 4;
    /// Its length in bytes, and then the name, slots and value.
    pub const BODY: usize = 7;
    pub const LEAST_WORDS: usize = 16;

    pub const SHARED: u64 = 1;
    pub const TENTATIVE: u64 = 2;

    pub const STATE_BITS: u64 = 7;
    pub const FREE: u64 = 0;
    pub const HELD: u64 = super::word::HELD;
    pub const TAKEN: u64 = 4;
}

/// One end's hold on a session's file. Dropping the client's unlocks it.
pub trait SharedFile: Send {
    /// As far as it is mapped.
    fn words(&self) -> &[AtomicU64];

    /// The same words, in a mapping that lasts for as long as they are used.
    fn memory(&self) -> Memory;

    /// Maps the whole file, after allocating what it lacks of so many words. It fails for one that was shortened.
    fn map(&mut self, at_least: usize) -> io::Result<()>;

    /// Whether it is still as long as its mapping.
    fn has_its_length(&self) -> bool;

    /// Gives a file that was shortened its length back, in zeros, and maps it afresh.
    fn lengthen(&mut self) -> io::Result<()>;

    /// For the server. Where that cannot be told, it is.
    fn is_locked(&self) -> bool;

    fn remove(&self);

    /// The session lives for as long as a copy of the client's is open.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}

/// The folder, as its server sees it.
pub trait ServerFolder: Send {
    fn open(&self, file: FileId) -> Result<Box<dyn SharedFile>>;
}

/// The folder, as a client sees it.
pub trait ClientFolder: Send + Sync {
    /// An empty file, locked.
    fn create(&self) -> Result<(FileId, Box<dyn SharedFile>)>;

    /// Whether the client's path has stopped leading to the folder that it uses.
    fn has_moved(&self) -> bool;
}

/// A grant, as its entry has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub name: Name,
    pub mode: Mode,
    pub token: Token,
    pub attachment: Attachment,
}

impl Listed {
    /// Whether it is that grant, or became this one by upgrades.
    pub fn began_as(&self, token: Token) -> bool {
        let first = self.attachment.first_token;
        token == self.token || (first != Token::NONE && (first..self.token).contains(&token))
    }
}

/// What the server has taken from a client, which may have been stopped meanwhile.
#[derive(Debug, PartialEq, Eq)]
pub enum Marks {
    SessionEnded,
    Taken(Vec<Listed>),
}

/// The client's side.
pub struct OwnFile {
    file: Box<dyn SharedFile>,
    marks_read: u64,
    has_warned: bool,
}

impl OwnFile {
    pub fn new(file: Box<dyn SharedFile>) -> Self {
        Self { file, marks_read: 0, has_warned: false }
    }

    /// For when the server has opened the session, and so has written the header.
    pub fn map(&mut self) -> io::Result<()> {
        self.file.map(0)?;
        match self.file.words().get(..header::WORDS) {
            Some(words) if words[header::VERSION].load(Acquire) == VERSION => Ok(()),
            _ => Err(io::Error::other("the server wrote another version of its format")),
        }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.file.descriptor()
    }

    pub fn word(&mut self, offer: Offer, grant: Token) -> Option<SharedWord> {
        if offer.place as usize + word::LINE > self.file.words().len()
            && let Err(cause) = self.file.map(0)
        {
            if !std::mem::replace(&mut self.has_warned, true) {
                word::warn_unmapped(&cause);
            }
            return None;
        }
        SharedWord::new(&self.file.memory(), offer, grant)
    }

    /// For each grant but an upgrade, before it is believed. If this says no, the server may have passed
    /// the lock on: the client gives the grant back, and asks again.
    #[must_use]
    pub fn accept(&self, token: Token) -> bool {
        let words = self.file.words();
        words[header::ACCEPTED].fetch_max(token.0, SeqCst);
        words[header::WITHDRAWN].load(SeqCst) < token.0
    }

    #[inline]
    pub fn has_new_marks(&self) -> bool {
        self.file.words()[header::MARKS].load(Acquire) != self.marks_read
    }

    pub fn watch_marks(&self) -> MarksWatch {
        MarksWatch { memory: self.file.memory(), marks_read: self.marks_read }
    }

    pub fn read_marks(&mut self) -> Marks {
        self.marks_read = self.file.words()[header::MARKS].load(Acquire);
        // Without the rest of the file, no grant can be trusted.
        if self.file.words()[header::ENDED].load(Acquire) != 0 || self.file.map(0).is_err() {
            return Marks::SessionEnded;
        }
        let mut taken = Vec::new();
        for (_, words) in entries(self.file.words()) {
            let state = words[entry::STATE].load(Acquire);
            // The server uses an entry again as soon as it has our release.
            if state & entry::STATE_BITS == entry::TAKEN
                && let Some(listed) = read_entry(words)
                && words[entry::STATE].load(Acquire) == state
            {
                taken.push(listed);
            }
        }
        Marks::Taken(taken)
    }
}

/// [`OwnFile::has_new_marks`] for another thread, until the marks are next read.
#[derive(Clone)]
pub struct MarksWatch {
    memory: Memory,
    marks_read: u64,
}

impl MarksWatch {
    #[inline]
    pub fn has_new_marks(&self) -> bool {
        (*self.memory).as_ref()[header::MARKS].load(Acquire) != self.marks_read
    }
}

/// Each with the index of its first word.
fn entries(file: &[AtomicU64]) -> impl Iterator<Item = (usize, &[AtomicU64])> {
    let mut next = header::WORDS;
    iter::from_fn(move || {
        let size = usize::try_from(file.get(next + entry::SIZE)?.load(Acquire)).ok()?;
        if size < entry::LEAST_WORDS || !size.is_power_of_two() {
            return None;
        }
        let words = file[next..].get(..size)?;
        next += size;
        Some((next - size, words))
    })
}

/// `None` if it is no grant that a server could have written.
fn read_entry(words: &[AtomicU64]) -> Option<Listed> {
    let body = read_bytes(&words[entry::BODY..])?;
    let (name, more): (Name, Option<_>) = Reader::strict(&body).read_last().ok()?;
    let (slot_count, slots, edition, value) = more.unwrap_or_default();
    let first_token = Token(words[entry::FIRST_TOKEN].load(Acquire));
    let attachment = Attachment { slot_count, slots, edition, value, first_token };
    let mode =
        if words[entry::FLAGS].load(Acquire) & entry::SHARED == 0 { Mode::Exclusive } else { Mode::Shared };
    if name.check().is_err() || !attachment.is_valid() {
        return None;
    }
    let token =
        words[entry::TOKEN].load(Acquire).wrapping_add(word::steps_in(words[entry::STATE].load(Acquire)));
    Some(Listed { name, mode, token: Token(token), attachment })
}

/// Reads a length, and then so many bytes.
fn read_bytes(words: &[AtomicU64]) -> Option<Vec<u8>> {
    let length = usize::try_from(words[0].load(Acquire)).ok()?;
    let words = words[1..].get(..length.div_ceil(8))?;
    Some(words.iter().flat_map(|word| word.load(Acquire).to_ne_bytes()).take(length).collect())
}
