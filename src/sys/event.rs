//! Waking a thread that waits on a socket.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::ptr;

use super::{ReservedStdio, Time, checked};

/// A flag that `poll` can wait for: readable from `set` until `clear`.
#[derive(Debug)]
pub struct Event(File);

impl Event {
    pub fn new() -> io::Result<Self> {
        let _stdio = ReservedStdio::new();
        // SAFETY: no pointers are passed.
        let fd = checked(unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(fd) }))
    }

    pub fn set(&self) {
        // Fails only when the counter is full, and then the flag is set already.
        let _ = (&self.0).write(&1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // Fails only when the flag is clear already.
        let _ = (&self.0).read(&mut [0; 8]);
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What a socket is waited for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    Read,
    ReadOrWrite,
}

/// Sleeps until the socket is ready, the event is set, a signal arrives or the deadline passes.
/// The caller looks for itself which it was. The event is left clear.
pub fn wait_for_socket(socket: Option<(BorrowedFd<'_>, Readiness)>, event: Option<&Event>, until: Time) {
    let entry = |fd, events| libc::pollfd { fd, events, revents: 0 };
    let mut entries = [
        entry(event.map_or(-1, |event| event.0.as_raw_fd()), libc::POLLIN),
        match socket {
            Some((fd, Readiness::Read)) => entry(fd.as_raw_fd(), libc::POLLIN),
            Some((fd, _)) => entry(fd.as_raw_fd(), libc::POLLIN | libc::POLLOUT),
            None => entry(-1, 0),
        },
    ];
    let timeout = until
        .timeout()
        .map(|span| libc::timespec { tv_sec: span.as_secs() as _, tv_nsec: span.subsec_nanos() as _ });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the array has the two entries stated, and the timeout is null or outlives the call.
    unsafe { libc::ppoll(entries.as_mut_ptr(), 2, timeout, ptr::null()) };
    if let Some(event) = event
        && entries[0].revents != 0
    {
        event.clear();
    }
}
