//! Lets a program of ours outlive a mapped file that somebody shortens. A page that is gone reads as
//! zeros from then on, and what is written to it stays in this process.
//!
//! It takes a signal handler, so the library never does this in its host.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use slab::Slab;

/// Set once the handler is there.
static PAGE_SIZE: OnceLock<usize> = OnceLock::new();
static COVERED: Mutex<Slab<Range<usize>>> = Mutex::new(Slab::new());

/// Covers the mappings that are made from now on.
pub fn survive() -> io::Result<()> {
    // SAFETY: all zeros are a valid `sigaction`, and the handler has the form that `SA_SIGINFO` asks for.
    unsafe {
        PAGE_SIZE.get_or_init(|| libc::sysconf(libc::_SC_PAGESIZE) as usize);
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_bus_error as *const () as usize, libc::SA_SIGINFO);
        if libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut()) != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// A mapping's place in the handler's list. It must be dropped before the mapping is removed.
#[derive(Debug)]
pub(super) struct Cover(usize);

impl Cover {
    /// `None` in a process that has no handler.
    pub fn new(addresses: Range<usize>) -> Option<Self> {
        PAGE_SIZE.get()?;
        Some(Self(covered().insert(addresses)))
    }
}

impl Drop for Cover {
    fn drop(&mut self) {
        covered().remove(self.0);
    }
}

fn covered() -> MutexGuard<'static, Slab<Range<usize>>> {
    super::locked(&COVERED)
}

extern "C" fn on_bus_error(_: c_int, info: &libc::siginfo_t, _: *mut c_void) {
    // SAFETY: with this code the signal has an address.
    if info.si_code != libc::BUS_ADRERR || !replace_page(unsafe { info.si_addr() }) {
        // SAFETY: no pointers are passed. The signal ends the process once this returns.
        unsafe {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
            libc::raise(libc::SIGBUS);
        }
    }
}

/// A thread that touches a mapping does not have the list locked, so its handler may lock it.
fn replace_page(address: *mut c_void) -> bool {
    let Some(&size) = PAGE_SIZE.get() else { return false };
    if !covered().iter().any(|(_, addresses)| addresses.contains(&address.addr())) {
        return false;
    }
    let (page, access) =
        (address.map_addr(|address| address & !(size - 1)), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the page is a `Mapping`'s, whose bytes may change at any time, and the thread is still using that.
    unsafe { mmap_anonymous(page, size, access, MapFlags::PRIVATE | MapFlags::FIXED) }.is_ok()
}
