//! The rings and their wake-ups under loom, which tries the interleavings and the weak orderings.
//! A lost wake-up is a deadlock to it, and a byte that is not yet published a data race.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU64, fence};

use super::ring::{HEADER_BYTES, Moved, RingEnd, RingMemory, Rings};

struct World {
    words: Vec<AtomicU64>,
    /// Each byte, and a cell by which loom sees who touches it.
    bytes: Vec<(std::sync::atomic::AtomicU8, UnsafeCell<()>)>,
    doorbells: [Notify; 2],
    has_fences: bool,
}

impl RingMemory for Arc<World> {
    fn size(&self) -> usize {
        HEADER_BYTES + self.bytes.len()
    }

    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.words[word].load(order)
    }

    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.words[word].store(value, order);
    }

    fn swap(&self, word: usize, value: u64) -> u64 {
        self.words[word].swap(value, Ordering::Relaxed)
    }

    fn fence(&self) {
        if self.has_fences {
            fence(Ordering::SeqCst);
        }
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) {
        for ((place, cell), &byte) in self.bytes[offset - HEADER_BYTES..].iter().zip(bytes) {
            cell.with_mut(|_| place.store(byte, Ordering::Relaxed));
        }
    }

    fn copy_out(&self, offset: usize, buffer: &mut [u8]) {
        for ((place, cell), byte) in self.bytes[offset - HEADER_BYTES..].iter().zip(buffer) {
            *byte = cell.with(|_| place.load(Ordering::Relaxed));
        }
    }
}

impl World {
    fn ring_for(&self, peer: RingEnd, moved: Moved) -> usize {
        if moved.wake_peer {
            self.doorbells[peer as usize].notify();
        }
        moved.count
    }
}

/// A client writes these messages, and a server reads them in pieces. Each sleeps whenever it is stuck.
fn check(capacity: usize, messages: &'static [&'static [u8]], piece: usize, has_fences: bool) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        #[allow(clippy::arc_with_non_send_sync, reason = "loom's threads share one of the system's")]
        let world = Arc::new(World {
            words: Vec::from_iter((0..HEADER_BYTES / 8).map(|_| AtomicU64::new(0))),
            bytes: Vec::from_iter((0..2 * capacity).map(|_| (0.into(), UnsafeCell::new(())))),
            doorbells: [Notify::new(), Notify::new()],
            has_fences,
        });
        let theirs = world.clone();
        loom::thread::spawn(move || {
            let rings = Rings::new(theirs.clone(), RingEnd::Client);
            for mut rest in messages.iter().copied() {
                loop {
                    rest = &rest[theirs.ring_for(RingEnd::Server, rings.write(rest).unwrap())..];
                    if rest.is_empty() {
                        break;
                    }
                    rings.ask_for_room();
                    if !rings.has_room() {
                        theirs.doorbells[RingEnd::Client as usize].wait();
                    }
                }
            }
        });
        let (rings, expected, mut received) =
            (Rings::new(world.clone(), RingEnd::Server), messages.concat(), vec![]);
        while received.len() < expected.len() {
            rings.ask_for_bytes();
            if !rings.has_unread() {
                world.doorbells[RingEnd::Server as usize].wait();
            }
            rings.stop_asking_for_bytes();
            let mut buffer = vec![0; piece];
            let count = world.ring_for(RingEnd::Client, rings.read(&mut buffer).unwrap());
            received.extend_from_slice(&buffer[..count]);
        }
        assert_eq!(received, expected);
    });
}

#[test]
fn a_reader_that_sleeps_is_woken_for_each_message() {
    check(16, &[b"a", b"b"], 2, true);
}

#[test]
fn a_writer_that_fills_the_ring_is_woken_and_overwrites_nothing_unread() {
    check(2, &[b"abc"], 2, true);
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_the_fences_a_wake_up_is_lost() {
    check(16, &[b"a", b"b"], 2, false);
}
