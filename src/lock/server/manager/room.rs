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

#[derive(Clone, Copy)]
pub struct Allowance {
    pub used: usize,
    pub limit: usize,
}

impl Allowance {
    /// For a message that adds to what the server keeps.
    #[inline]
    pub fn check(self, share: Share) -> Result<()> {
        let most = match share {
            Share::Greedy => self.limit - self.limit / 4,
            Share::Modest => self.limit,
            Share::Reclaim => self.limit.saturating_add(self.limit / 2),
        };
        if self.used < most {
            return Ok(());
        }
        let limit = self.limit >> 20;
        Err(ErrorKind::Limit
            .because(format!("the server's {limit} MiB for locks, values and waiters are used up")))
    }
}
