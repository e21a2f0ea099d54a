//! Forking a subprocess that is joined to its parent by a socket. Starting this program again would
//! cost as much as all of flock(1).
//!
//! A subprocess has a name and a command line of its own, so that killing processes by the name of
//! `yfs` or of the command leaves the supervisor to clean up.
#![expect(unsafe_code, reason = "a fork, a new command line and a setting of malloc have no safe form")]

use std::ffi::{CStr, c_char};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::prctl;
use nix::unistd::{ForkResult, Pid};
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, socketpair};

use crate::failure::{Failure, Status};

/// The longest is the go-ahead, with a token and the numbers of 1,024 slots.
const MAX_MESSAGE_BYTES: usize = 8192;

pub enum Forked {
    Parent(Pid, ProcessLink),
    Child(ProcessLink),
}

/// `name` is what `ps` shows for the child.
///
/// # Safety
///
/// The process has one thread.
pub unsafe fn fork(name: &CStr) -> Result<Forked, Failure> {
    let fail = |cause: io::Error| Status::System.because(format!("cannot start a process: {cause}"));
    let (parents, childs) = ProcessLink::pair().map_err(fail)?;
    // SAFETY: there is no other thread, which might hold a lock that the child needs.
    match unsafe { nix::unistd::fork() }.map_err(|cause| fail(cause.into()))? {
        ForkResult::Parent { child } => Ok(Forked::Parent(child, parents)),
        ForkResult::Child => {
            let _ = prctl::set_name(name);
            Ok(Forked::Child(childs))
        }
    }
}

/// Writes over the command line, as much of `title` as fits.
///
/// # Safety
///
/// The process has one thread, and does not read its arguments again.
pub unsafe fn set_title(title: &CStr) {
    unsafe extern "C" {
        static program_invocation_name: *mut c_char;
    }
    let length: usize = std::env::args_os().map(|argument| argument.len() + 1).sum();
    // SAFETY: the kernel lays the arguments end to end in writable memory, and this points to the
    // first. The last byte stays NUL.
    unsafe {
        program_invocation_name.write_bytes(0, length);
        program_invocation_name.copy_from(title.as_ptr(), title.count_bytes().min(length - 1));
    }
}

/// glibc would map and fault in a heap for each thread, which a short job would notice.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointers, and only sets a limit.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

/// One process's end. It carries small messages, which never fill it, and each may bring a descriptor.
pub struct ProcessLink(OwnedFd);

impl ProcessLink {
    fn pair() -> io::Result<(Self, Self)> {
        let (one, other) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(one), Self(other)))
    }

    pub fn send(&self, message: &[u8], descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
        match descriptor {
            Some(descriptor) => yfs::send_with_descriptor(self.as_fd(), message, descriptor)?,
            None => rustix::net::send(self, message, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?,
        };
        Ok(())
    }

    /// Waits for a message, which is empty once the other process has ended.
    pub fn receive(&self) -> (Vec<u8>, Option<OwnedFd>) {
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        loop {
            match yfs::receive_with_descriptor(self.as_fd(), &mut buffer) {
                Ok((length, descriptor)) => return (buffer[..length].to_vec(), descriptor),
                // If it ended with a message of ours unread, that is reported ahead of its last word.
                Err(cause) if matches!(cause.kind(), ErrorKind::ConnectionReset | ErrorKind::Interrupted) => {
                }
                Err(_) => return (Vec::new(), None),
            }
        }
    }
}

impl AsFd for ProcessLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_last_word_arrives_from_a_process_that_left_a_message_unread() {
        let (wrapper, supervisor) = ProcessLink::pair().unwrap();
        wrapper.send(b"signal", None).unwrap();
        supervisor.send(b"status", None).unwrap();
        drop(supervisor);
        assert_eq!([wrapper.receive().0, wrapper.receive().0], [&b"status"[..], b""]);
    }
}
