//! The signals that are passed on. They are blocked and read, never handled, so that the command
//! inherits the dispositions that yfs was given, such as those of `nohup`.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use nix::sys::signal::Signal::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};

use super::subprocess::ProcessLink;

/// A signal that one of our processes received.
#[derive(Clone, Copy)]
pub struct Received {
    pub signal: Signal,
    /// Ctrl-C or Ctrl-\, which the terminal sends to the whole process group.
    pub typed: bool,
}

impl Received {
    pub fn to_bytes(self) -> [u8; 2] {
        [self.signal as u8, self.typed.into()]
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let &[number, typed] = bytes else { return None };
        Some(Self { signal: Signal::try_from(i32::from(number)).ok()?, typed: typed != 0 })
    }
}

/// What ends a wait.
pub enum WaitEnd {
    Signal(Received),
    /// The link has one, or has closed.
    Message,
}

pub fn watched() -> SigSet {
    SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGCHLD])
}

pub struct Signals(SignalFd);

impl Signals {
    /// Call it before any thread or child is started, since they inherit the mask. After a fork,
    /// each process reads its own signals from it.
    pub fn block() -> io::Result<Self> {
        // If our parent left SIGCHLD ignored, the kernel would discard our children's statuses.
        signal_hook::flag::register(SIGCHLD as i32, Arc::default())?;
        watched().thread_block()?;
        Ok(Self(SignalFd::with_flags(&watched(), SfdFlags::SFD_CLOEXEC)?))
    }

    /// None at the deadline, or if it is interrupted.
    pub fn wait(&self, link: Option<&ProcessLink>, deadline: Option<Instant>) -> Option<WaitEnd> {
        let mut sources = vec![PollFd::new(&self.0, PollFlags::IN)];
        sources.extend(link.map(|link| PollFd::new(link, PollFlags::IN)));
        let left = deadline.and_then(|at| at.saturating_duration_since(Instant::now()).try_into().ok());
        poll(&mut sources, left.as_ref()).ok()?;
        if sources.iter().position(|source| !source.revents().is_empty())? > 0 {
            return Some(WaitEnd::Message);
        }
        let info = self.0.read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo.cast_signed()).ok()?;
        let typed = info.ssi_code == libc::SI_KERNEL && matches!(signal, SIGINT | SIGQUIT);
        Some(WaitEnd::Signal(Received { signal, typed }))
    }
}
