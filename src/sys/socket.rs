//! What the kernel knows of a connection, and passing a descriptor over one.

use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

use super::ReservedStdio;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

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

/// The bytes that were written, and that the peer's kernel has yet to take.
pub fn undelivered_bytes(socket: BorrowedFd<'_>) -> usize {
    let mut count: c_int = 0;
    // SAFETY: this request writes one int, and `count` is one.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count as usize
}

/// Whether the peer has closed the connection, even if some of its bytes are unread.
pub fn has_hung_up(socket: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}

/// The descriptor goes with the first byte. It never waits, or raises SIGPIPE.
pub fn send_with_descriptor(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    passed: BorrowedFd<'_>,
) -> io::Result<usize> {
    let (passed, mut space) = ([passed], [MaybeUninit::uninit(); CONTROL_BYTES]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&passed));
    Ok(sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?)
}

/// If this process has no descriptor free, the bytes come without it. Any after the first are closed.
pub fn receive_with_descriptor(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let _stdio = ReservedStdio::new();
    let received = recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let passed = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut descriptors)) => descriptors.next(),
        _ => None,
    };
    Ok((received.bytes, passed))
}
