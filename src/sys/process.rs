//! Facts about this process.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use rustix::process::{getegid, geteuid, getgroups};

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

pub fn user() -> u32 {
    geteuid().as_raw()
}

pub fn is_in_group(group: u32) -> bool {
    getgroups().unwrap_or_default().into_iter().chain([getegid()]).any(|own| own.as_raw() == group)
}

/// False in a set-user-id program, whose environment is a stranger's.
pub fn trusts_environment() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) == 0 }
}

/// A path that leads to what the descriptor has open, wherever that has gone.
pub fn path_of(descriptor: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd()).into()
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
