//! The one error type, whose kinds are the C API's status codes.

use std::{fmt, io};

/// The result of any fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! error_kinds {
    ($($name:ident = $code:literal, $summary:literal;)*) => {
        /// What went wrong. The values are the status codes of the C API and of the wire.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[repr(i32)]
        pub enum ErrorKind {
            $(#[doc = $summary] $name = $code,)*
        }

        impl ErrorKind {
            /// The kind that a status code stands for. Success and unknown codes have none.
            pub fn from_code(code: i32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }

            /// The summary with a final NUL, so that C can borrow it.
            pub(crate) fn terminated_summary(self) -> &'static str {
                match self {
                    $(Self::$name => concat!($summary, "\0"),)*
                }
            }
        }
    };
}

error_kinds! {
    Retry = 1, "the lock was not obtained";
    Rpc = 2, "the server reported an RPC error";
    NotFound = 3, "not found";
    NotHeld = 4, "the lock is not held by this client";
    Timeout = -1, "no reply in time; the call may have run, once";
    BadArguments = -2, "the arguments do not fit the procedure; the call did not run";
    BadReply = -3, "the reply does not fit the expected result";
    Forgotten = -4, "the server no longer has the reply; the call may have run, once";
    ServerRestarted = -5, "the server has restarted; the call may have run, once";
    Bind = -6, "the client is not bound, or is bound already";
    Cancelled = -7, "cancelled";
    Unreachable = -8, "the server could not be reached; the call did not run";
    Invalid = -9, "invalid argument";
    NoProcedure = -10, "no such procedure; the call did not run";
    Limit = -11, "a limit was reached";
    System = -12, "the operating system refused";
    Handler = -13, "the handler ran and failed";
    Lost = -14, "the lock was lost";
    Unsupported = -15, "the server does not support this";
    Forked = -16, "the handle belongs to the parent process";
    Internal = -17, "internal error in yfs";
    Denied = -18, "permission denied";
    Store = -19, "the state store cannot be used";
    Standby = -20, "the server is not the active one";
    JobFailed = -21, "the MapReduce job failed";
    Deadlock = -22, "waiting would be a deadlock";
    Conflict = -23, "another client's request rules this one out";
}

impl ErrorKind {
    /// The status code.
    pub fn code(self) -> i32 {
        self as i32
    }

    /// An error of this kind that says more than the summary.
    pub fn because(self, detail: impl Into<String>) -> Error {
        Error::new(self, detail.into())
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.terminated_summary().trim_end_matches('\0'))
    }
}

/// A failure: a kind for programs, and a sentence for people.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<ErrorFacts>);

/// Boxed, so that a `Result` is little larger than its success, and is cheap to pass on and to drop.
#[derive(Clone, PartialEq, Eq)]
struct ErrorFacts {
    kind: ErrorKind,
    detail: String,
    is_outage: bool,
    is_remote: bool,
}

impl Error {
    #[cold]
    fn new(kind: ErrorKind, detail: String) -> Self {
        Self(Box::new(ErrorFacts { kind, detail, is_outage: false, is_remote: false }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether an acquire gave up because the server could not grant for now, as while it recovers
    /// from a restart, and not because another client has the lock. The kind is [`ErrorKind::Retry`].
    pub fn is_outage(&self) -> bool {
        self.0.is_outage
    }

    pub(crate) fn outage(detail: impl Into<String>) -> Self {
        let mut error = ErrorKind::Retry.because(detail);
        error.0.is_outage = true;
        error
    }

    /// Whether it is another server's word that the arguments sent to it did not fit.
    pub(crate) fn is_remote(&self) -> bool {
        self.0.is_remote
    }

    pub(crate) fn remote_bad_arguments(detail: String) -> Self {
        let mut error = ErrorKind::BadArguments.because(detail);
        error.0.is_remote = true;
        error
    }

    pub(crate) fn system(action: impl fmt::Display, cause: io::Error) -> Self {
        ErrorKind::System.because(format!("cannot {action}: {cause}"))
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        kind.because(String::new())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.detail.is_empty() { self.0.kind.fmt(f) } else { f.write_str(&self.0.detail) }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error").field("kind", &self.0.kind).field("detail", &self.0.detail).finish()
    }
}

impl std::error::Error for Error {}
