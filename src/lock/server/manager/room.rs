//! Refusals at a limit, and at the server's allowance of memory.

use crate::{Error, ErrorKind, Result};

#[inline]
pub fn check_limit(wanted: usize, limit: usize, what: &str) -> Result<()> {
    #[cold]
    fn refusal(limit: usize, what: &str) -> Error {
        ErrorKind::Limit.because(format!("the limit of {limit} {what} is reached"))
    }
    if wanted > limit { Err(refusal(limit, what)) } else { Ok(()) }
}

/// How far a message may fill the allowance. One message may take the server past that.
#[derive(Clone, Copy)]
pub enum Share {
    /// For a client with many locks, which must leave room for the others.
    Greedy,
    Modest,
    /// Holders get more room than acquires, which must not be able to crowd them out.
    Reclaim,
}

#[inline]
pub fn check_memory(used: usize, limit: usize, share: Share) -> Result<()> {
    #[cold]
    fn refusal(mebibytes: usize) -> Error {
        ErrorKind::Limit
            .because(format!("the server's {mebibytes} MiB for locks, values and waiters are used up"))
    }
    let most = match share {
        Share::Greedy => limit - limit / 4,
        Share::Modest => limit,
        Share::Reclaim => limit.saturating_add(limit / 2),
    };
    if used < most { Ok(()) } else { Err(refusal(limit >> 20)) }
}
