//! Refusals at a limit, and the server's allowance of memory.

use super::owners::Owner;
use crate::limits::{MAX_LOCKS, MAX_LOCKS_PER_CLIENT, MAX_WAITERS, MAX_WAITERS_PER_CLIENT};
use crate::lock::server::table::Totals;
use crate::{Error, ErrorKind, Result};

#[inline]
pub fn check_limit(wanted: usize, limit: usize, what: &str) -> Result<()> {
    #[cold]
    fn refusal(limit: usize, what: &str) -> Error {
        ErrorKind::Limit.because(format!("the limit of {limit} {what} is reached"))
    }
    if wanted > limit { Err(refusal(limit, what)) } else { Ok(()) }
}

/// For an acquire of so many locks.
#[inline]
pub fn check_counts(owner: &Owner, totals: &Totals, count: usize) -> Result<()> {
    check_limit(owner.hold_count() + count, MAX_LOCKS_PER_CLIENT, "locks held by one client")?;
    check_limit(owner.waiter_count() + 1, MAX_WAITERS_PER_CLIENT, "waiting acquires of one client")?;
    check_limit(totals.holds + count, MAX_LOCKS, "locks held on one server")?;
    check_limit(totals.waiters + 1, MAX_WAITERS, "waiting acquires on one server")
}

/// How far a message may fill the allowance. One message may take the server past that.
#[derive(Clone, Copy)]
pub enum Claim {
    /// A client that takes all it can must leave room for the others.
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
    pub(super) fn check(&self, used: usize, claim: Claim) -> Result<()> {
        let most = match claim {
            Claim::Greedy => self.limit - self.limit / 4,
            Claim::Modest => self.limit,
            Claim::Reclaim => self.limit.saturating_add(self.limit / 2),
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
