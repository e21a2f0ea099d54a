//! The fuzz target for the rings: two ends take steps, and between them anything may be written anywhere.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use super::ring::{HEADER_BYTES, RingEnd, RingMemory, Rings};

const CAPACITY: usize = 200;
const SIZE: usize = HEADER_BYTES + 2 * CAPACITY;

/// One end's access to the memory, which fails if a copy leaves the ring that it is meant for.
struct Fenced<'a>(&'a RefCell<[u8; SIZE]>, RingEnd);

fn assert_inside(ring: usize, offset: usize, length: usize) {
    let start = HEADER_BYTES + ring * CAPACITY;
    assert!(start <= offset && offset + length <= start + CAPACITY, "{length} bytes at {offset}");
}

impl RingMemory for Fenced<'_> {
    fn size(&self) -> usize {
        SIZE
    }

    fn load(&self, word: usize, _: Ordering) -> u64 {
        u64::from_le_bytes(self.0.borrow().as_chunks().0[word])
    }

    fn store(&self, word: usize, value: u64, _: Ordering) {
        self.0.borrow_mut().as_chunks_mut().0[word] = value.to_le_bytes();
    }

    fn swap(&self, word: usize, value: u64) -> u64 {
        let old = self.load(word, Ordering::Relaxed);
        self.store(word, value, Ordering::Relaxed);
        old
    }

    fn fence(&self) {}

    fn copy_in(&self, offset: usize, bytes: &[u8]) {
        assert_inside(self.1 as usize, offset, bytes.len());
        self.0.borrow_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn copy_out(&self, offset: usize, buffer: &mut [u8]) {
        assert_inside(1 - self.1 as usize, offset, buffer.len());
        buffer.copy_from_slice(&self.0.borrow()[offset..][..buffer.len()]);
    }
}

/// A step is three bytes: what to do, and two numbers.
pub fn ring_seeds() -> Vec<Vec<u8>> {
    let traffic = [[0, 150, 1], [3, 90, 0], [0, 255, 2], [3, 255, 0], [1, 40, 3], [2, 255, 0]];
    // The processor hint, and a byte of the first ring.
    let harmless = [[4, 8, 9], [6, 7, 7]];
    vec![traffic.concat().repeat(2), [traffic.concat(), harmless.concat(), traffic.concat()].concat()]
}

/// False if an end refused the memory, or the last step is not whole.
pub fn check_rings(input: &[u8]) -> bool {
    let memory = RefCell::new([0; SIZE]);
    let ends = [RingEnd::Client, RingEnd::Server].map(|end| Rings::new(Fenced(&memory, end), end));
    let mut unread = [VecDeque::<u8>::new(), VecDeque::new()];
    let (mut intact, mut refused) = (true, false);
    let (steps, rest) = input.as_chunks::<3>();
    for &[step, number, value] in steps {
        let (end, number) = (usize::from(step % 2), usize::from(number));
        let rings = &ends[end];
        let outcome = match step % 7 {
            0 | 1 => {
                let bytes = Vec::from_iter((0..number).map(|index| value.wrapping_add(index as u8)));
                let had_room = rings.has_room();
                rings.write(&bytes).map(|moved| {
                    assert!(moved.count <= number.min(CAPACITY));
                    assert!(!intact || number == 0 || had_room == (moved.count > 0));
                    unread[end].extend(&bytes[..moved.count]);
                    assert!(!intact || unread[end].len() <= CAPACITY);
                })
            }
            2 | 3 => {
                let (mut buffer, had_unread) = (vec![0; number], rings.has_unread());
                let outcome = rings.read(&mut buffer);
                // Else a poll would spin for ever, or sleep on an error.
                assert!(number == 0 || had_unread != outcome.as_ref().is_ok_and(|moved| moved.count == 0));
                outcome.map(|moved| {
                    assert!(moved.count <= CAPACITY);
                    if intact {
                        let count = number.min(unread[1 - end].len());
                        assert_eq!(buffer[..moved.count], Vec::from_iter(unread[1 - end].drain(..count)));
                    }
                })
            }
            place => {
                memory.borrow_mut()[(usize::from(place - 4) * 256 + number) % SIZE] = value;
                intact = false;
                Ok(())
            }
        };
        assert!(outcome.is_ok() || !intact);
        refused |= outcome.is_err();
    }
    !refused && rest.is_empty()
}
