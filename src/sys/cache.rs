//! Hints to the processor and the kernel.

/// Starts to load `place` into the cache, without waiting for it.
#[inline]
pub fn prefetch<T>(place: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(place).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = place;
}

/// Asks for huge pages under all the room in `buffer`. A kernel that has none goes on as before.
pub fn prefer_huge_pages<T>(buffer: &Vec<T>) {
    // SAFETY: it takes no pointers.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    // Advice for only a part would cut the mapping in two, and it could then grow only by being copied.
    let before = buffer.as_ptr().addr() % page;
    let start = buffer.as_ptr().wrapping_byte_sub(before).cast_mut().cast();
    // SAFETY: this advice changes no content and no rights, whatever else lies in those pages.
    unsafe { libc::madvise(start, before + buffer.capacity() * size_of::<T>(), libc::MADV_HUGEPAGE) };
}
