//! Facts about this process and its neighbours.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, BorrowedFd};

use super::Time;

/// Differs between calls and between processes, forked ones too. Not a secret.
pub fn random_u64() -> u64 {
    #[cfg(test)]
    if super::SIMULATED_TIME.get().is_some() {
        return fastrand::u64(..);
    }
    // A forked child inherits the hasher's keys, so the pid and the time go in as well.
    RandomState::new().hash_one((std::process::id(), Time::now() - Time::ZERO))
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The process at the other end of a Unix socket, if it is visible from here, and its user.
pub fn peer_pid_and_uid(socket: BorrowedFd<'_>) -> (Option<u32>, Option<u32>) {
    // rustix has no value for the pid 0, which a process in another namespace shows.
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: `peer` is writable, and `length` is its size.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    };
    (
        u32::try_from(peer.pid).ok().filter(|&pid| pid != 0),
        Some(peer.uid).filter(|&uid| uid != libc::uid_t::MAX),
    )
}

pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the library is linked with `nodelete`, so the hook's code stays mapped.
    unsafe { libc::atexit(hook) };
}

/// Hands freed pages back to the system, which glibc does not do for small blocks.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that has been freed.
    unsafe {
        libc::malloc_trim(0)
    };
}
