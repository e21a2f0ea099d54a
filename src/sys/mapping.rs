//! Memory that is shared with another process, which may write to any of it at any time.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::AtomicU64;

use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals, memfd_create,
};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::process::{Resource, getrlimit};

use super::shortened::Cover;
use super::{Origin, ReservedStdio};

/// No reference to its bytes is ever made: they are copied, or read as atomics.
#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    size: usize,
    origin: Origin,
    cover: Option<Cover>,
}

// SAFETY: the memory belongs to no thread, and every access allows for other writers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory, and the descriptor with which another process maps it. Nobody can change its size.
    pub fn create(size: usize) -> io::Result<(Self, OwnedFd)> {
        // Going past it would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let _stdio = ReservedStdio::new();
        let file = File::from(memfd_create(c"yfs-rings", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        // Allocated now, since a shortage at the first touch would be a SIGBUS.
        fallocate(&file, FallocateFlags::empty(), 0, size as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::of(&file, size)?, file.into()))
    }

    /// Maps a file that has exactly this size, and is sealed so that it keeps it.
    pub fn of(file: &File, size: usize) -> io::Result<Self> {
        if !fcntl_get_seals(file)?.contains(SealFlags::SHRINK) || file.metadata()?.len() != size as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Self::of_unsealed(file, size)
    }

    /// Maps the start of a file. Whoever shortens that ends this process with a SIGBUS, unless it has
    /// prepared to [survive](super::shortened::survive).
    pub fn of_unsealed(file: &File, size: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe { mmap(ptr::null_mut(), size, access, MapFlags::SHARED, file, 0) }?;
        let cover = Cover::new(start.addr()..start.addr() + size);
        let mapping = Self { start: start.cast(), size, origin: Origin::here(), cover };
        // SAFETY: the range is the new mapping. A child never uses it, since its handles check their origin.
        unsafe { madvise(start, size, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: they are inside the mapping, which is aligned to a page and outlives the reference.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.size / 8) }
    }

    /// The eight bytes from `8 * index`.
    #[inline]
    pub fn word(&self, index: usize) -> &AtomicU64 {
        &self.words()[index]
    }

    #[inline]
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        assert!(offset <= self.size && bytes.len() <= self.size - offset);
        // SAFETY: the range is inside the mapping, to which no slice points.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start.add(offset), bytes.len()) };
    }

    #[inline]
    pub fn copy_out(&self, offset: usize, buffer: &mut [u8]) {
        assert!(offset <= self.size && buffer.len() <= self.size - offset);
        // SAFETY: as in `copy_in`. A peer that writes meanwhile changes only which bytes the copy has.
        unsafe { ptr::copy_nonoverlapping(self.start.add(offset), buffer.as_mut_ptr(), buffer.len()) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.cover = None;
        // A forked child lacks the mapping, and may have something else at its address.
        if self.origin.is_here() {
            // SAFETY: the range is this mapping, and no reference into it outlives `self`.
            let _ = unsafe { munmap(self.start.cast(), self.size) };
        }
    }
}

/// The processor that runs this thread, for the moment.
#[inline]
pub fn current_processor() -> u64 {
    // SAFETY: no pointers are passed.
    unsafe { libc::sched_getcpu() as u64 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_does_not_have_the_memory() {
        let (mapping, _) = Mapping::create(4096).unwrap();
        let mut status = 0;
        // SAFETY: the child makes only system calls, and none of them touches the memory.
        unsafe {
            let is_mapped = || libc::msync(mapping.start.cast(), mapping.size, libc::MS_ASYNC) == 0;
            let child = libc::fork();
            if child == 0 {
                libc::_exit(if is_mapped() { 1 } else { 7 });
            }
            libc::waitpid(child, &mut status, 0);
            assert!(is_mapped());
        }
        assert_eq!(libc::WEXITSTATUS(status), 7);
    }
}
