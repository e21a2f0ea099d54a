//! A few bulky buffers that are kept for the next message.
//!
//! Once a call has freed several, glibc gives their pages back, and the next call faults each one in again.
//! That takes three times as long as the rest of a call of a megabyte.

use std::mem;
use std::sync::Mutex;

use crate::limits::{MAX_SPARE_BUFFER_BYTES, MAX_SPARE_BUFFERS};

/// The allocator reuses smaller ones well.
const MIN_SPARE_BYTES: usize = 128 << 10;

/// Oldest first. It is only ever tried, so nobody waits, not even a child that a fork left it locked in.
static SPARES: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// As `Vec::reserve`.
#[inline]
pub fn reserve(buffer: &mut Vec<u8>, additional: usize) {
    if additional >= MIN_SPARE_BYTES {
        move_to_spare(buffer, buffer.len() + additional);
    }
    buffer.reserve(additional);
}

/// As `extend_from_slice`.
#[inline]
pub fn append(buffer: &mut Vec<u8>, bytes: &[u8]) {
    reserve(buffer, bytes.len());
    buffer.extend_from_slice(bytes);
}

/// As `to_vec`.
#[inline]
pub fn copy(bytes: &[u8]) -> Vec<u8> {
    if bytes.len() < MIN_SPARE_BYTES {
        return bytes.to_vec();
    }
    let mut buffer = Vec::new();
    append(&mut buffer, bytes);
    buffer
}

/// A spare is no emptier than a buffer that has just doubled.
#[cold]
fn move_to_spare(buffer: &mut Vec<u8>, needed: usize) {
    if buffer.capacity() < needed
        && let Ok(mut spares) = SPARES.try_lock()
        && let Some(index) =
            spares.iter().rposition(|spare| (needed..=2 * needed).contains(&spare.capacity()))
    {
        let mut spare = spares.remove(index);
        drop(spares);
        spare.extend_from_slice(buffer);
        *buffer = spare;
    }
}

/// Takes the memory of a buffer that is no longer needed.
#[inline]
pub fn recycle(buffer: &mut Vec<u8>) {
    let mut buffer = mem::take(buffer);
    if (MIN_SPARE_BYTES..=MAX_SPARE_BUFFER_BYTES).contains(&buffer.capacity())
        && let Ok(mut spares) = SPARES.try_lock()
    {
        if spares.len() == MAX_SPARE_BUFFERS {
            spares.remove(0);
        }
        buffer.clear();
        spares.push(buffer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_that_is_used_again_has_only_its_new_bytes_and_few_are_kept() {
        for byte in 0..20 {
            let (mut buffer, bytes) = (vec![byte; 3], vec![byte; 2 * MIN_SPARE_BYTES - usize::from(byte)]);
            append(&mut buffer, &bytes);
            assert_eq!(buffer, vec![byte; 3 + bytes.len()]);
            recycle(&mut buffer);
            recycle(&mut vec![0xff; MAX_SPARE_BUFFER_BYTES]);
            assert!(buffer.is_empty() && SPARES.lock().unwrap().len() <= MAX_SPARE_BUFFERS);
        }
    }
}
