//! Refusals at a limit, and the server's allowance of memory.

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

pub struct Allowance {
    limit: usize,
    /// What the modules outside the core keep.
    charged: usize,
}

impl Allowance {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, charged: 0 }
    }

    pub fn charge(&mut self, bytes: usize) {
        self.charged += bytes;
    }

    pub fn refund(&mut self, bytes: usize) {
        self.charged -= bytes;
    }

    pub(super) fn charged(&self) -> usize {
        self.charged
    }

    #[inline]
    pub(super) fn check(&self, used: usize, share: Share) -> Result<()> {
        let most = match share {
            Share::Greedy => self.limit - self.limit / 4,
            Share::Modest => self.limit,
            Share::Reclaim => self.limit.saturating_add(self.limit / 2),
        };
        if used < most { Ok(()) } else { Err(self.refusal()) }
    }

    #[cold]
    fn refusal(&self) -> Error {
        let limit = self.limit >> 20;
        ErrorKind::Limit
            .because(format!("the server's {limit} MiB for locks, values and waiters are used up"))
    }
}
