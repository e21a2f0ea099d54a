//! Why a command failed, and the exit status that says so.

use std::fmt::{self, Display};
use std::io::{self, Write};

use yfs::ErrorKind;

use crate::common::USAGE_STATUS;

/// Ends the help of each command that only asks the server something.
pub const OTHER_STATUSES: &str = "
  64  bad arguments
  68  the server could not be reached
  76  the server refused
  77  permission denied";

/// From `sysexits.h`, where flock(1) takes its own.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Status {
    General = 1,
    Usage = USAGE_STATUS,
    Unreachable = 68,
    CannotExecute = 69,
    System = 71,
    Lost = 75,
    Refused = 76,
    Denied = 77,
}

impl Status {
    pub fn because(self, message: impl Display) -> Failure {
        Failure { status: self, message: message.to_string() }
    }
}

#[derive(Debug)]
pub struct Failure {
    status: Status,
    message: String,
}

impl Failure {
    /// Prints the message, and returns the exit status.
    pub fn report(self) -> u8 {
        say(&self);
        self.status as u8
    }
}

/// One line on standard error, in one write. Unlike `eprintln!`, it survives a closed terminal.
pub fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("yfs: {message}\n").as_bytes());
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Some of it may be a server's words.
        f.write_str(&self.message.replace(char::is_control, "\u{fffd}"))
    }
}

impl From<yfs::Error> for Failure {
    fn from(error: yfs::Error) -> Self {
        let status = match error.kind() {
            _ if error.is_outage() => Status::Unreachable,
            ErrorKind::Invalid => Status::Usage,
            ErrorKind::Unreachable | ErrorKind::Timeout | ErrorKind::Standby => Status::Unreachable,
            ErrorKind::System => Status::System,
            ErrorKind::Denied => Status::Denied,
            _ => Status::Refused,
        };
        status.because(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Status::System.because(error)
    }
}

impl From<nix::Error> for Failure {
    fn from(error: nix::Error) -> Self {
        io::Error::from(error).into()
    }
}
