//! Locks that are released at the end of a scope.

use std::time::Duration;

use smallvec::SmallVec;

use super::handle::Client;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::{ErrorKind, Result};

impl Client {
    /// Takes one lock exclusively, waiting as long as it takes.
    pub fn lock(&self, name: impl Into<Name>) -> Result<Guard<'_>> {
        self.acquire(&[(name.into(), Mode::Exclusive)], Duration::MAX)
    }

    /// Takes all these locks or none. A zero timeout tries, and `Duration::MAX` waits for ever.
    ///
    /// [`ErrorKind::Retry`] means that they were not obtained in time.
    pub fn acquire(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<Guard<'_>> {
        let token = self.acquire_token(locks, timeout)?;
        Ok(Guard { client: self, names: locks.iter().map(|(name, _)| name.clone()).collect(), token })
    }
}

/// One grant of one or more locks. Dropping it releases them, and ignores any error.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard<'a> {
    client: &'a Client,
    names: SmallVec<[Name; 1]>,
    token: Token,
}

impl Guard<'_> {
    /// The grant's fencing token. It is 0 from a classic server, which has none.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Whether the locks are still held. It sends no message.
    pub fn check(&self) -> Result<()> {
        for name in &self.names {
            self.client.check(name, self.token).map_err(as_loss)?;
        }
        Ok(())
    }

    /// Releases the locks. [`ErrorKind::Lost`] means that they were lost first.
    pub fn release(mut self) -> Result<()> {
        self.client.release(&std::mem::take(&mut self.names), Some(self.token)).map_err(as_loss)
    }

    /// Leaves the locks held, for [`Client::release`].
    pub fn keep(mut self) -> Token {
        self.names.clear();
        self.token
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        if !self.names.is_empty() {
            let _ = self.client.release(&self.names, Some(self.token));
        }
    }
}

impl std::fmt::Debug for Guard<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Guard").field("names", &self.names).field("token", &self.token).finish()
    }
}

/// A guard did hold its locks, so it can only have lost them.
fn as_loss(error: crate::Error) -> crate::Error {
    if error.kind() == ErrorKind::NotHeld { ErrorKind::Lost.because(error.to_string()) } else { error }
}
