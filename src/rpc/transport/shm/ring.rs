//! Two rings of bytes in shared memory, one each way, and the flags by which an end asks to be woken.
//!
//! The peer may write anything anywhere. So an end keeps its own positions to itself, checks the
//! peer's each time that it loads them, and copies bytes out before anyone looks at them.
//!
//! No wake-up is lost, because one end sets its flag and then looks at the position, the other
//! sets the position and then looks at the flag, and each has a fence between its two steps.

use std::io;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::sys::Mapping;

/// What the rings need of their memory. The model checker has its own.
pub trait RingMemory {
    fn size(&self) -> usize;
    fn load(&self, word: usize, order: Ordering) -> u64;
    fn store(&self, word: usize, value: u64, order: Ordering);
    fn swap(&self, word: usize, value: u64) -> u64;
    fn fence(&self);
    fn copy_in(&self, offset: usize, bytes: &[u8]);
    fn copy_out(&self, offset: usize, buffer: &mut [u8]);
    fn prefetch(&self, _offset: usize) {}
}

// A ring's words. Those that change with every message are on a cache line apart from the rest.
const WRITTEN: usize = 0;
/// One more than the bytes that the writer sent on the socket; zero until it has switched to the ring.
const SWITCHED: usize = 2;
const READ: usize = 16;
const READER_FLAG: usize = 17;
const WRITER_FLAG: usize = 18;
const CACHE_LINE_BYTES: usize = 64;
const WORDS_PER_RING: usize = 32;
pub const HEADER_BYTES: usize = 2 * WORDS_PER_RING * 8;

/// New memory has this in every flag, so the first bytes of a ring always wake their reader.
const WAKE_ME: u64 = 0;
const AWAKE: u64 = 1;

/// A long message is published in pieces, so that both ends copy at once.
const PIECE_BYTES: usize = 16 << 10;

/// Which ring an end writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingEnd {
    Client = 0,
    Server = 1,
}

/// What an end tells its peer about how best to wait. A false one costs only time.
#[derive(Clone, Copy)]
pub enum Hint {
    /// How far it had read when it last had no reply to give.
    Unanswered = 1,
    /// Where it last wrote.
    Processor = 19,
    /// Not zero while several of its clients are busy.
    Crowded = 20,
}

/// How many bytes were copied, and whether the peer must be woken.
#[must_use]
pub struct Moved {
    pub count: usize,
    pub wake_peer: bool,
}

#[derive(Clone, Copy, Debug)]
struct RingOffsets {
    words: usize,
    bytes: usize,
}

/// One end's view. One thread at a time may write, and one at a time read.
#[derive(Debug)]
pub struct Rings<M> {
    memory: M,
    capacity: usize,
    outgoing: RingOffsets,
    incoming: RingOffsets,
    // Counts of bytes since the start. They are atomic only so that two threads can share `self`.
    written: AtomicU64,
    /// What the peer was last seen to have read.
    freed: AtomicU64,
    read: AtomicU64,
    /// What the peer was last told of `read`.
    reported: AtomicU64,
}

impl<M: RingMemory> Rings<M> {
    pub fn new(memory: M, end: RingEnd) -> Self {
        let capacity = (memory.size() - HEADER_BYTES) / 2;
        let place =
            |ring: usize| RingOffsets { words: ring * WORDS_PER_RING, bytes: HEADER_BYTES + ring * capacity };
        let (outgoing, incoming) = (place(end as usize), place(1 - end as usize));
        let [written, freed, read, reported] = [0; 4].map(AtomicU64::new);
        Self { memory, capacity, outgoing, incoming, written, freed, read, reported }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Writes what fits, up to one ring's worth.
    pub fn write(&self, bytes: &[u8]) -> io::Result<Moved> {
        let (mut written, mut moved) = (self.written.load(Relaxed), Moved { count: 0, wake_peer: false });
        for piece in bytes[..bytes.len().min(self.capacity)].chunks(PIECE_BYTES) {
            let taken = &piece[..piece.len().min(self.room(written, piece.len())?)];
            if taken.is_empty() {
                break;
            }
            let at = (written % self.capacity as u64) as usize;
            let (before_end, after) = taken.split_at(taken.len().min(self.capacity - at));
            self.memory.copy_in(self.outgoing.bytes + at, before_end);
            if !after.is_empty() {
                self.memory.copy_in(self.outgoing.bytes, after);
            }
            written += taken.len() as u64;
            moved.count += taken.len();
            self.memory.store(self.outgoing.words + WRITTEN, written, Release);
            self.written.store(written, Relaxed);
            if taken.len() < piece.len() {
                break;
            }
        }
        moved.wake_peer = moved.count > 0 && self.take_flag(self.outgoing.words + READER_FLAG);
        Ok(moved)
    }

    /// It may leave some, although the buffer has room.
    pub fn read(&self, buffer: &mut [u8]) -> io::Result<Moved> {
        let read = self.read.load(Relaxed);
        let unread = self.distance(read, self.memory.load(self.incoming.words + WRITTEN, Acquire))?;
        let count = unread.min(buffer.len()).min(2 * PIECE_BYTES);
        if count == 0 {
            return Ok(Moved { count, wake_peer: false });
        }
        let at = (read % self.capacity as u64) as usize;
        let (before_end, after) = buffer[..count].split_at_mut(count.min(self.capacity - at));
        self.memory.copy_out(self.incoming.bytes + at, before_end);
        if !after.is_empty() {
            self.memory.copy_out(self.incoming.bytes, after);
        }
        let read = read + count as u64;
        self.read.store(read, Relaxed);
        // A writer that finds the ring full has left far more than this to read, so it will be told.
        if read - self.reported.load(Relaxed) < self.capacity as u64 / 4 {
            return Ok(Moved { count, wake_peer: false });
        }
        self.reported.store(read, Relaxed);
        self.memory.store(self.incoming.words + READ, read, Release);
        Ok(Moved { count, wake_peer: self.take_flag(self.incoming.words + WRITER_FLAG) })
    }

    /// Whether `read` has bytes, or an error, to give.
    #[inline]
    pub fn has_unread(&self) -> bool {
        let read = self.read.load(Relaxed);
        // The bytes then cross from the other core beside the position, and not after it.
        let next = self.incoming.bytes + (read % self.capacity as u64) as usize;
        self.memory.prefetch(next);
        self.memory.prefetch(next + CACHE_LINE_BYTES);
        self.memory.load(self.incoming.words + WRITTEN, Relaxed) != read
    }

    /// Whether `write` would take a byte, or fail.
    pub fn has_room(&self) -> bool {
        let freed = self.memory.load(self.outgoing.words + READ, Relaxed);
        self.written.load(Relaxed).wrapping_sub(freed) != self.capacity as u64
    }

    /// Bytes that `has_unread` does not show after this will wake us.
    pub fn ask_for_bytes(&self) {
        self.set_flag(self.incoming.words + READER_FLAG);
    }

    /// Room that `has_room` or `write` does not find after this will wake us.
    pub fn ask_for_room(&self) {
        self.set_flag(self.outgoing.words + WRITER_FLAG);
    }

    /// Spares the peer from waking a reader that polls.
    pub fn stop_asking_for_bytes(&self) {
        self.memory.store(self.incoming.words + READER_FLAG, AWAKE, Relaxed);
    }

    pub fn announce_switch(&self, sent_on_socket: u64) {
        self.memory.store(self.outgoing.words + SWITCHED, sent_on_socket + 1, Release);
    }

    /// How many bytes the peer sent on the socket, once it has switched to its ring.
    pub fn peers_switch(&self) -> Option<u64> {
        self.memory.load(self.incoming.words + SWITCHED, Acquire).checked_sub(1)
    }

    /// Only a change is stored, since a store takes the cache line from the peer.
    pub fn give_hint(&self, hint: Hint, value: u64) {
        let word = self.outgoing.words + hint as usize;
        if self.memory.load(word, Relaxed) != value {
            self.memory.store(word, value, Relaxed);
        }
    }

    pub fn peers_hint(&self, hint: Hint) -> u64 {
        self.memory.load(self.incoming.words + hint as usize, Relaxed)
    }

    pub fn total_read(&self) -> u64 {
        self.read.load(Relaxed)
    }

    pub fn total_written(&self) -> u64 {
        self.written.load(Relaxed)
    }

    /// The reader's cache line is fetched only when what is known to be free will not do.
    fn room(&self, written: u64, wanted: usize) -> io::Result<usize> {
        let known = self.capacity - self.distance(self.freed.load(Relaxed), written)?;
        if known >= wanted {
            return Ok(known);
        }
        let freed = self.memory.load(self.outgoing.words + READ, Acquire);
        let room = self.capacity - self.distance(freed, written)?;
        self.freed.store(freed, Relaxed);
        Ok(room)
    }

    fn distance(&self, read: u64, written: u64) -> io::Result<usize> {
        match written.checked_sub(read) {
            Some(unread) if unread <= self.capacity as u64 => Ok(unread as usize),
            _ => Err(garbled()),
        }
    }

    fn set_flag(&self, flag: usize) {
        self.memory.swap(flag, WAKE_ME);
        self.memory.fence();
    }

    fn take_flag(&self, flag: usize) -> bool {
        self.memory.fence();
        self.memory.load(flag, Relaxed) == WAKE_ME && self.memory.swap(flag, AWAKE) == WAKE_ME
    }
}

pub fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the connection's shared memory was overwritten")
}

impl RingMemory for Mapping {
    fn size(&self) -> usize {
        self.size()
    }

    #[inline]
    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    fn swap(&self, word: usize, value: u64) -> u64 {
        self.word(word).swap(value, Relaxed)
    }

    fn fence(&self) {
        fence(SeqCst);
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) {
        self.copy_in(offset, bytes);
    }

    fn copy_out(&self, offset: usize, buffer: &mut [u8]) {
        self.copy_out(offset, buffer);
    }

    #[inline]
    fn prefetch(&self, offset: usize) {
        std::hint::black_box(self.word(offset.min(self.size() - 1) / 8).load(Relaxed));
    }
}
