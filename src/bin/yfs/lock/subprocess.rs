//! Forking a subprocess that is joined to its parent by a socket. Starting this program again would
//! cost as much as all of flock(1).
//!
//! A subprocess has a name and a command line of its own, so that killing processes by the name of
//! `yfs` or of the command leaves the supervisor to clean up.
#![expect(unsafe_code, reason = "a fork, a new command line and a setting of malloc have no safe form")]

use std::ffi::{CStr, c_char};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::sys::prctl;
use nix::unistd::{ForkResult, Pid};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

use crate::failure::{Failure, Status};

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
    let (parents, childs) = UnixStream::pair().map_err(fail)?;
    // SAFETY: there is no other thread, which might hold a lock that the child needs.
    match unsafe { nix::unistd::fork() }.map_err(|cause| fail(cause.into()))? {
        ForkResult::Parent { child } => Ok(Forked::Parent(child, ProcessLink(parents))),
        ForkResult::Child => {
            let _ = prctl::set_name(name);
            Ok(Forked::Child(ProcessLink(childs)))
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
pub struct ProcessLink(UnixStream);

impl ProcessLink {
    pub fn send(&self, bytes: &[u8], descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            attached.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        sendmsg(&self.0, &[IoSlice::new(bytes)], &mut attached, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
        Ok(())
    }

    /// Waits for so many bytes. It fails once the other process has ended.
    pub fn receive(&self, bytes: &mut [u8]) -> io::Result<Option<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut attached, length) = (RecvAncillaryBuffer::new(&mut space), bytes.len());
        let receive = || {
            recvmsg(
                &self.0,
                &mut [IoSliceMut::new(bytes)],
                &mut attached,
                RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC,
            )
        };
        if rustix::io::retry_on_intr(receive)?.bytes < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(attached.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        }))
    }
}

impl AsFd for ProcessLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
