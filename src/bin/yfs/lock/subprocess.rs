//! Starting this program again as a subprocess, joined to its parent by a pair of pipes.
//!
//! A subprocess has a name of its own and reads the job from the wrapper's command line, so that
//! killing processes by the name of `yfs` or of the command leaves the supervisor to clean up.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::sys::prctl;
use nix::unistd::{Pid, close, pipe2};

use crate::failure::{Failure, Status};

#[derive(Clone, Copy)]
pub enum Role {
    Supervisor,
    /// The command's process, until the lock is granted.
    Command,
}

impl Role {
    /// What `ps` shows.
    fn name(self) -> &'static CStr {
        match self {
            Self::Supervisor => c"lock-keeper",
            Self::Command => c"lock-starter",
        }
    }

    fn program(self) -> &'static OsStr {
        OsStr::from_bytes(self.name().to_bytes())
    }
}

/// One process's ends of the pipes. `input` ends when the other process does.
pub struct Pipes {
    pub input: File,
    pub output: File,
}

/// Starts a subprocess for the job of `wrapper`. It inherits the standard streams.
pub fn spawn(role: Role, wrapper: Pid) -> Result<(Pid, Pipes), Failure> {
    let start = || -> io::Result<_> {
        let (its_input, output) = pipe2(OFlag::O_CLOEXEC)?;
        let (input, its_output) = pipe2(OFlag::O_CLOEXEC)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(role.program()).arg(wrapper.to_string());
        for end in [&its_input, &its_output] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::empty()))?;
            command.arg(end.as_raw_fd().to_string());
        }
        let pid = Pid::from_raw(command.spawn()?.id().cast_signed());
        Ok((pid, Pipes { input: input.into(), output: output.into() }))
    };
    start().map_err(|cause| Status::System.because(format!("cannot start a process: {cause}")))
}

/// A subprocess's view of how it was started.
pub struct Subprocess {
    pub role: Role,
    pub wrapper: Pid,
    pub parent: Pipes,
}

impl Subprocess {
    pub fn from_arguments() -> Option<io::Result<Self>> {
        let mut arguments = std::env::args_os();
        let program = arguments.next()?;
        let role = [Role::Supervisor, Role::Command].into_iter().find(|role| role.program() == program)?;
        let mut number = || arguments.next()?.to_str()?.parse().ok();
        Some(Self::new(role, Pid::from_raw(number()?), number()?, number()?))
    }

    fn new(role: Role, wrapper: Pid, input: RawFd, output: RawFd) -> io::Result<Self> {
        prctl::set_name(role.name())?;
        // Opening them again is the safe way to own them, and marks them close-on-exec.
        let parent = Pipes {
            input: File::open(format!("/proc/self/fd/{input}"))?,
            output: File::options().write(true).open(format!("/proc/self/fd/{output}"))?,
        };
        close(input)?;
        close(output)?;
        Ok(Self { role, wrapper, parent })
    }

    /// Empty if the wrapper has died.
    pub fn wrapper_arguments(&self) -> Vec<OsString> {
        let line = fs::read(format!("/proc/{}/cmdline", self.wrapper)).unwrap_or_default();
        let Some(line) = line.strip_suffix(b"\0") else { return Vec::new() };
        line.split(|&byte| byte == 0).map(|word| OsStr::from_bytes(word).into()).collect()
    }
}
