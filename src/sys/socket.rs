//! What the kernel knows of a connection.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The bytes that were written, and that the peer's kernel has yet to take.
pub fn undelivered_bytes(socket: BorrowedFd<'_>) -> usize {
    let mut count: c_int = 0;
    // SAFETY: this request writes one int, and `count` is one.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count as usize
}

/// Whether the peer has closed the connection, even if some of its bytes are unread.
pub fn has_hung_up(socket: BorrowedFd<'_>) -> bool {
    let mut entry = libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
    // SAFETY: there is the one entry stated.
    unsafe { libc::poll(&raw mut entry, 1, 0) > 0 }
}
