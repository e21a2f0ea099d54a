//! A connection's bytes, and what the kernel knows of it.

use std::ffi::{c_int, c_long};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::checked;

/// As libc's `send`, which would pay two atomic operations to be a cancellation point. It raises no SIGPIPE.
#[inline(always)]
pub fn send(socket: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<usize> {
    let (fd, flags) = (c_long::from(socket.as_raw_fd()), c_long::from(libc::MSG_NOSIGNAL));
    // SAFETY: the kernel reads no more than `bytes`, and no address is given.
    let sent =
        unsafe { libc::syscall(libc::SYS_sendto, fd, bytes.as_ptr(), bytes.len(), flags, 0usize, 0usize) };
    checked(sent).map(|count| count as usize)
}

/// Likewise for `recv`.
#[inline(always)]
pub fn receive(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
    let (fd, start, room) = (c_long::from(socket.as_raw_fd()), buffer.as_mut_ptr(), buffer.len());
    // SAFETY: the kernel writes no more than `buffer`, and no address is asked for.
    let received = unsafe { libc::syscall(libc::SYS_recvfrom, fd, start, room, 0usize, 0usize, 0usize) };
    checked(received).map(|count| count as usize)
}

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
