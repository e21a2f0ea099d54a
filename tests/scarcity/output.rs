//! Standard streams that take no message.
#![expect(unsafe_code, reason = "the streams are replaced between fork and exec")]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;

pub const STDOUT: RawFd = 1;
pub const STDERR: RawFd = 2;

/// A pipe that the test fills, so that the program's next write blocks.
pub struct Pipe(File);

impl Pipe {
    pub fn attach(command: &mut Command, stream: RawFd) -> Self {
        let (reader, writer) = io::pipe().unwrap();
        redirect(command, stream, writer);
        // Opened again, so that only our side is non-blocking.
        let path = format!("/proc/self/fd/{}", reader.as_raw_fd());
        Self(File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path).unwrap())
    }

    pub fn fill(&mut self) {
        for size in [4096, 1] {
            while self.0.write(&vec![b'\n'; size]).is_ok() {}
        }
    }

    pub fn drain(&mut self) -> String {
        let mut bytes = Vec::new();
        assert_eq!(self.0.read_to_end(&mut bytes).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        String::from_utf8(bytes).unwrap()
    }
}

/// The ways in which a write can fail at once.
#[derive(Clone, Copy, Debug)]
pub enum Broken {
    Closed,
    NoReader,
    DiskFull,
}

impl Broken {
    pub const ALL: [Self; 3] = [Self::Closed, Self::NoReader, Self::DiskFull];

    pub fn attach(self, command: &mut Command, stream: RawFd) {
        match self {
            // SAFETY: the closure makes one system call and allocates nothing, as a forked child requires.
            Self::Closed => _ = unsafe { command.pre_exec(move || Ok(nix::unistd::close(stream)?)) },
            Self::NoReader => redirect(command, stream, io::pipe().unwrap().1),
            Self::DiskFull => redirect(command, stream, File::create("/dev/full").unwrap()),
        }
    }
}

/// Overrides the file that `Process` gives the stream.
fn redirect(command: &mut Command, stream: RawFd, target: impl AsRawFd + Send + Sync + 'static) {
    // SAFETY: the closure owns `target`, makes one system call and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            Errno::result(libc::dup2(target.as_raw_fd(), stream))?;
            Ok(())
        });
    }
}
