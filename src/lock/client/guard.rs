//! Locks that are released at the end of a scope.

use smallvec::SmallVec;

use super::Client;
use crate::lock::protocol::name::{Name, Token};
use crate::{ErrorKind, Result};

/// One grant of one or more locks. Dropping it releases them, and ignores any error.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard<'a> {
    pub(super) client: &'a Client,
    pub(super) names: SmallVec<[Name; 1]>,
    pub(super) token: Token,
}

impl Guard<'_> {
    /// The grant's fencing token. It is 0 from a classic server, which has none.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Whether the locks are still held. It sends no message.
    pub fn check(&self) -> Result<()> {
        self.names.iter().try_for_each(|name| self.client.check(name, self.token)).map_err(as_loss)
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
