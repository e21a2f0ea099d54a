//! The server's side of a session's file. Where each entry lies is kept here, and not read back, so
//! a client that writes to its file can harm only itself.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};

use super::{Listed, MAGIC, SharedFile, VERSION, entries, entry, header, read_bytes, read_entry};
use crate::lock::protocol::messages::{Profile, SessionId};
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::Attachment;
use crate::lock::protocol::word::{self, Memory};
use crate::rpc::{Encode, Reader};

/// One page, with room for 24 plain grants.
const FIRST_WORDS: usize = 512;
/// The file doubles, by no more than this, since the server waits for the write.
const MOST_NEW_WORDS: usize = 128 << 10;
/// No date in microseconds comes near it.
const HIGHEST_TOKEN: u64 = 1 << 60;

/// In the count of marks, once the file's contents were lost. No client can have seen such a count.
const WIPED: u64 = 1 << 63;

#[derive(Clone, Copy)]
struct Extent {
    start: usize,
    size: usize,
}

pub struct Ledger {
    file: Box<dyn SharedFile>,
    /// Those that are held, or marked as taken.
    entries: BTreeMap<(Token, Name), Extent>,
    /// The starts of the free entries, by the logarithm of their size.
    free: Vec<Vec<usize>>,
    /// Where the next new entry goes.
    end: usize,
    body: Vec<u8>,
    /// Its contents were lost, so it no longer shows what the client has accepted.
    was_wiped: bool,
}

/// A session of an earlier server, whose client lives.
pub struct Found {
    pub session: SessionId,
    pub profile: Profile,
    pub holds: Vec<Listed>,
    pub ledger: Ledger,
}

impl Ledger {
    fn new(file: Box<dyn SharedFile>) -> Self {
        let (entries, free, body) = Default::default();
        Self { file, entries, free, end: header::WORDS, body, was_wiped: false }
    }

    /// For a new session.
    pub fn begin(mut file: Box<dyn SharedFile>, session: SessionId, profile: &Profile) -> io::Result<Self> {
        file.map(FIRST_WORDS)?;
        let words = &file.words()[..header::WORDS];
        if words[header::MAGIC].load(Acquire) != 0 {
            return Err(io::Error::other("it is another session's"));
        }
        let mut bytes = Vec::new();
        profile.encode(&mut bytes);
        write_bytes(&words[header::PROFILE..], &bytes);
        words[header::SESSION].store(session.0, Release);
        words[header::VERSION].store(VERSION, Release);
        words[header::MAGIC].store(MAGIC, Release);
        Ok(Self::new(file))
    }

    /// `None` if its session has ended, or never began.
    pub fn find(mut file: Box<dyn SharedFile>) -> io::Result<Option<Found>> {
        file.map(0)?;
        let words = file.words();
        let [magic, marks] =
            [header::MAGIC, header::MARKS].map(|index| words.get(index).map_or(0, |word| word.load(Acquire)));
        // Its client may hold what it no longer lists.
        if marks & WIPED != 0 || (magic == MAGIC && words.len() < FIRST_WORDS) {
            return Err(io::Error::other("it was shortened or overwritten"));
        }
        match magic {
            0 => return Ok(None),
            MAGIC => {}
            _ => return Err(io::Error::other("it is damaged")),
        }
        let version = words[header::VERSION].load(Acquire);
        if version != VERSION {
            return Err(io::Error::other(format!(
                "it has format version {version}, and this server reads {VERSION}; upgrade the server"
            )));
        }
        if words[header::ENDED].load(Acquire) != 0 {
            return Ok(None);
        }
        let session = SessionId(words[header::SESSION].load(Acquire));
        let profile = read_bytes(&words[header::PROFILE..header::WORDS])
            .filter(|_| (1..HIGHEST_TOKEN).contains(&session.0));
        let Some(Ok(profile)) = profile.map(|it| Reader::strict(&it).read_last()) else {
            return Err(io::Error::other("it is damaged"));
        };
        let mut ledger = Self::new(file);
        let holds = ledger.read_entries();
        Ok(Some(Found { session, profile, holds, ledger }))
    }

    fn read_entries(&mut self) -> Vec<Listed> {
        let (mut holds, mut unused, mut has_marks) = (Vec::new(), Vec::new(), false);
        for (start, words) in entries(self.file.words()) {
            let extent = Extent { start, size: words.len() };
            self.end = start + extent.size;
            // No loan outlasts its server. The client may be taking the lock at this moment.
            let state = words[entry::STATE].fetch_and(!word::LENT, AcqRel) & !word::LENT;
            // Only an entry that is as it was listed can have a grant that was never accepted.
            let token = Token(words[entry::TOKEN].load(Acquire));
            let is_withdrawn = state == word::word_of(token)
                && words[entry::FLAGS].load(Acquire) & entry::TENTATIVE != 0
                && self.withdraw(token);
            let listed = read_entry(words).filter(|listed| listed.token.0 < HIGHEST_TOKEN && !is_withdrawn);
            match (state & entry::STATE_BITS, listed) {
                (entry::HELD, Some(listed)) => {
                    // A crash in the change of a value leaves two.
                    match self.entries.insert((listed.token, listed.name.clone()), extent) {
                        Some(twin) => unused.push(twin),
                        None => holds.push(listed),
                    }
                }
                (entry::TAKEN, Some(listed)) => {
                    has_marks = true;
                    self.entries.insert((listed.token, listed.name), extent);
                }
                _ => unused.push(extent),
            }
        }
        for extent in unused {
            self.free(extent);
        }
        if has_marks {
            // The last server may have died before it counted a mark.
            self.count_mark();
        }
        holds
    }

    pub fn is_locked(&self) -> bool {
        self.file.is_locked()
    }

    /// Whether the file has been shortened or overwritten since the last call. It is then marked as ended,
    /// so that its client gives up its locks.
    pub fn end_if_wiped(&mut self) -> bool {
        if self.was_wiped || self.is_whole() {
            return false;
        }
        self.was_wiped = true;
        // After a failure the client dies of its next look at the file, which ends the session too.
        if self.file.lengthen().is_ok() {
            let words = self.file.words();
            // In this order, so that neither a crash nor a check in between hides the cause or the end.
            words[header::MARKS].store(WIPED, Release);
            words[header::ENDED].store(1, Release);
            self.count_mark();
        }
        true
    }

    fn is_whole(&self) -> bool {
        !self.was_wiped
            && self.file.has_its_length()
            && self.file.words()[header::MAGIC].load(Acquire) == MAGIC
    }

    /// Every grant that has an entry.
    pub fn grants(&self) -> impl Iterator<Item = (Token, Name)> {
        self.entries.keys().cloned()
    }

    /// Lists a grant, in place of any entry that it has. After an error nothing has changed.
    pub fn list(
        &mut self,
        name: &Name,
        mode: Mode,
        token: Token,
        attachment: Option<&Attachment>,
    ) -> io::Result<()> {
        self.body.clear();
        (name, attachment.map(|it| (it.slot_count, &it.slots, it.edition, &it.value))).encode(&mut self.body);
        let size = (entry::BODY + 1 + self.body.len().div_ceil(8)).next_power_of_two();
        let extent = self.allocate(size.max(entry::LEAST_WORDS))?;
        let old = self.entries.insert((token, name.clone()), extent);
        let words = self.words(extent);
        write_bytes(&words[entry::BODY..], &self.body);
        words[entry::TOKEN].store(token.0, Release);
        words[entry::FIRST_TOKEN].store(attachment.map_or(0, |it| it.first_token.0), Release);
        // In the same write as the grant, so that the next server can withdraw it whenever this one dies.
        words[entry::FLAGS].store(flags_of(mode) | if old.is_none() { entry::TENTATIVE } else { 0 }, Release);
        words[entry::STATE].store(word::word_of(token), Release);
        if let Some(old) = old {
            self.free(old);
        }
        Ok(())
    }

    /// An upgrade, its undoing, or a downgrade. It needs no space, and so cannot fail.
    pub fn convert(&mut self, name: &Name, old: Token, mode: Mode, new: Token) {
        let Some(extent) = self.entries.remove(&(old, name.clone())) else { return };
        let words = self.words(extent);
        // In this order, the client's own token finds the grant after a crash at any point.
        words[entry::FLAGS].fetch_and(!entry::TENTATIVE, Release);
        if new > old && words[entry::FIRST_TOKEN].load(Acquire) == 0 {
            words[entry::FIRST_TOKEN].store(old.0, Release);
        }
        words[entry::TOKEN]
            .store(new.0.wrapping_sub(word::steps_in(words[entry::STATE].load(Acquire))), Release);
        words[entry::FLAGS].store(flags_of(mode), Release);
        self.entries.insert((new, name.clone()), extent);
    }

    pub fn has_accepted(&self, token: Token) -> bool {
        self.file.words()[header::ACCEPTED].load(SeqCst) >= token.0
    }

    /// True if the client has not accepted that grant, and now never will. The caller frees its locks.
    pub fn withdraw(&self, token: Token) -> bool {
        if self.has_accepted(token) {
            return false;
        }
        self.file.words()[header::WITHDRAWN].fetch_max(token.0, SeqCst);
        !self.has_accepted(token) && self.is_whole()
    }

    /// Where the word for a loan of that grant is.
    pub fn place_of(&self, name: &Name, token: Token) -> Option<(Memory, u32)> {
        let extent = self.entries.get(&(token, name.clone()))?;
        Some((self.file.memory(), extent.start.try_into().ok()?))
    }

    /// For a loan that has ended. Its entry shows the take's token already.
    pub fn note_take(&mut self, name: &Name, grant: Token, take: Token) {
        if let Some(extent) = self.entries.remove(&(grant, name.clone())) {
            self.entries.insert((take, name.clone()), extent);
        }
    }

    /// For a grant that has been released, whether or not it was taken before.
    pub fn unlist(&mut self, name: &Name, token: Token) {
        if let Some(extent) = self.entries.remove(&(token, name.clone())) {
            self.free(extent);
        }
    }

    /// For a hold that is about to leave the table. The mark stays until the client has let go.
    pub fn mark_taken(&self, name: &Name, token: Token) {
        if let Some(&extent) = self.entries.get(&(token, name.clone())) {
            self.set_state(extent, entry::TAKEN);
            self.count_mark();
        }
    }

    pub fn end(self) {
        // Counted on both sides, so that neither a crash nor a check in between hides the end.
        self.count_mark();
        self.file.words()[header::ENDED].store(1, Release);
        self.count_mark();
        self.file.remove();
    }

    fn count_mark(&self) {
        self.file.words()[header::MARKS].fetch_add(1, Release);
    }

    fn allocate(&mut self, size: usize) -> io::Result<Extent> {
        if let Some(start) = self.free.get_mut(size.ilog2() as usize).and_then(Vec::pop) {
            return Ok(Extent { start, size });
        }
        let mapped = self.file.words().len();
        if self.end + size > mapped {
            self.file.map((self.end + size).max(mapped + mapped.min(MOST_NEW_WORDS)))?;
        }
        let extent = Extent { start: self.end, size };
        self.end += size;
        self.words(extent)[entry::SIZE].store(size as u64, Release);
        Ok(extent)
    }

    fn free(&mut self, extent: Extent) {
        self.set_state(extent, entry::FREE);
        let class = extent.size.ilog2() as usize;
        if self.free.len() <= class {
            self.free.resize(class + 1, Vec::new());
        }
        self.free[class].push(extent.start);
    }

    fn set_state(&self, extent: Extent, state: u64) {
        let word = &self.words(extent)[entry::STATE];
        word.store(word.load(Acquire) & !entry::STATE_BITS | state, Release);
    }

    fn words(&self, Extent { start, size }: Extent) -> &[AtomicU64] {
        &self.file.words()[start..start + size]
    }
}

fn flags_of(mode: Mode) -> u64 {
    if mode == Mode::Shared { entry::SHARED } else { 0 }
}

fn write_bytes(words: &[AtomicU64], bytes: &[u8]) {
    words[0].store(bytes.len() as u64, Release);
    for (index, chunk) in bytes.chunks(8).enumerate() {
        let mut word = [0; 8];
        word[..chunk.len()].copy_from_slice(chunk);
        words[1 + index].store(u64::from_ne_bytes(word), Release);
    }
}
