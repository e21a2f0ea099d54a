//! Passing a descriptor over a Unix socket, along with some bytes.

use std::io;
use std::mem::{self, offset_of};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use super::{ReservedStdio, checked};

/// A control message with room for one descriptor, and by its padding perhaps for a second.
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    descriptors: [RawFd; 2],
}

const DESCRIPTORS_AT: usize = offset_of!(Control, descriptors);

fn empty_control() -> Control {
    // SAFETY: it holds only integers.
    unsafe { mem::zeroed() }
}

fn message(bytes: &mut libc::iovec, control: &mut Control) -> libc::msghdr {
    // SAFETY: it holds only integers and raw pointers.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (bytes, 1);
    (message.msg_control, message.msg_controllen) = ((&raw mut *control).cast(), size_of::<Control>() as _);
    message
}

/// The descriptor goes with the first byte. It never raises SIGPIPE.
pub fn send_with_descriptor(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    passed: BorrowedFd<'_>,
) -> io::Result<usize> {
    let mut control = empty_control();
    (control.header.cmsg_level, control.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    control.header.cmsg_len = (DESCRIPTORS_AT + size_of::<RawFd>()) as _;
    control.descriptors[0] = passed.as_raw_fd();
    let mut bytes = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let message = message(&mut bytes, &mut control);
    // SAFETY: the message points to buffers of the stated sizes, which are only read.
    Ok(checked(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL) })? as usize)
}

/// If this process has no descriptor free, the bytes come without it.
pub fn receive_with_descriptor(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut control = empty_control();
    let mut bytes = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let mut message = message(&mut bytes, &mut control);
    let _stdio = ReservedStdio::new();
    // SAFETY: the message points to writable buffers of the stated sizes.
    let count = checked(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) })?;
    let mut passed = None;
    if (control.header.cmsg_level, control.header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
        let length: usize = control.header.cmsg_len as _;
        for &fd in &control.descriptors[..(length - DESCRIPTORS_AT) / size_of::<RawFd>()] {
            // SAFETY: the kernel has just opened it, so nothing else owns it.
            passed = Some(unsafe { OwnedFd::from_raw_fd(fd) });
        }
    }
    Ok((count as usize, passed))
}
