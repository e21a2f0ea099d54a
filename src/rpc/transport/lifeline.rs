//! A pair of sockets by which a server on a Unix socket learns of a client's death.
//!
//! The client keeps one, and passes the other with the first bytes of each connection. The end of a
//! connection proves nothing, and a pid means nothing in another namespace. But this pair ends exactly
//! when the last process that has it does, and a proxy that cannot pass it on leaves the server with none.
//!
//! The server can also send descriptors down it, whatever carries the connection's bytes.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, sockopt};

use crate::sys::{self, ReservedStdio, UnforkedFile};

/// The client's side.
pub struct Lifeline {
    kept: UnforkedFile,
    passed: UnixStream,
}

impl Lifeline {
    pub fn new() -> io::Result<Self> {
        let (_stdio, mut passed) = (ReservedStdio::new(), None);
        let kept = UnforkedFile::new(|| {
            let (kept, other) = UnixStream::pair()?;
            kept.set_nonblocking(true)?;
            passed = Some(other);
            Ok(OwnedFd::from(kept).into())
        })?;
        Ok(Self { kept, passed: passed.expect("the pair was made") })
    }

    /// The client counts as alive for as long as a copy of this is open.
    pub fn kept(&self) -> BorrowedFd<'_> {
        self.kept.as_fd()
    }

    pub fn passed(&self) -> BorrowedFd<'_> {
        self.passed.as_fd()
    }

    /// The last descriptor that a server has sent since the last call. It does not wait.
    pub fn receive_last(&self) -> Option<io::Result<OwnedFd>> {
        let mut last = None;
        for _ in 0..MOST_RECEIVED_AT_ONCE {
            let Ok((1, descriptor)) = sys::receive_with_descriptor(self.kept(), &mut [0]) else { break };
            // The kernel drops one for which this process has no room.
            last =
                Some(descriptor.ok_or_else(|| io::Error::other("this process had no descriptor to spare")));
        }
        last
    }
}

/// A server sends one for each session, and one that never stops must not hold the client up.
const MOST_RECEIVED_AT_ONCE: usize = 64;

impl fmt::Debug for Lifeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.passed.fmt(f)
    }
}

/// The server's side, which is set by the first bytes of a connection, or never.
pub type PassedLifeline = Arc<OnceLock<OwnedFd>>;

/// A client chose it, and the server will write to it.
pub fn is_lifeline(passed: &OwnedFd) -> bool {
    sockopt::socket_domain(passed) == Ok(AddressFamily::UNIX)
}

/// It never waits, whatever the client has made of the socket.
pub fn send(passed: BorrowedFd<'_>, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    sys::send_with_descriptor(passed, &[0], descriptor).map(drop)
}

/// Being readable is not enough, since a process that has inherited the other end may write to it.
pub fn has_ended(passed: BorrowedFd<'_>) -> bool {
    let mut ends = [PollFd::new(&passed, PollFlags::empty())];
    poll(&mut ends, Some(&Timespec::default())).is_ok() && ends[0].revents().contains(PollFlags::HUP)
}
