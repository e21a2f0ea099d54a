//! Locks that are released at the end of a scope.

use std::time::Duration;

use smallvec::SmallVec;

use super::handle::Client;
use crate::lock::protocol::name::{Mode, Name};
use crate::{ErrorKind, Result};

/// One grant of one or more locks. Dropping it releases them, and ignores any error.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard<'a> {
    client: &'a Client,
    names: SmallVec<[Name; 1]>,
    token: u64,
}

impl<'a> Guard<'a> {
    #[inline]
    pub(super) fn new(client: &'a Client, locks: &[(Name, Mode)], token: u64) -> Self {
        // One name is usual, and this spares it the iterator.
        let names = match locks {
            [(name, _)] => SmallVec::from_buf([name.clone()]),
            _ => locks.iter().map(|(name, _)| name.clone()).collect(),
        };
        Self { client, names, token }
    }

    /// The grant's fencing token. It is 0 from a classic server, which has none.
    pub fn token(&self) -> u64 {
        self.client.show_token(&self.names[0], self.token)
    }

    /// Whether the locks are still held. It sends no message.
    pub fn check(&self) -> Result<()> {
        for name in &self.names {
            self.client.check(name, self.token).map_err(as_loss)?;
        }
        Ok(())
    }

    /// Its slots of the first of its locks that has any. [`Client::slots`] gives those of the others.
    pub fn slots(&self) -> Result<Vec<u32>> {
        for name in &self.names {
            let slots = self.client.slots(name, self.token).map_err(as_loss)?;
            if !slots.is_empty() {
                return Ok(slots);
            }
        }
        Ok(Vec::new())
    }

    /// [`Client::set_value`], for each of its locks.
    pub fn set_value(&self, value: &[u8]) -> Result<()> {
        for name in &self.names {
            self.client.set_value(name, self.token, value).map_err(as_loss)?;
        }
        Ok(())
    }

    /// Whether anyone waits for any of its locks. It asks the server.
    pub fn has_waiters(&self) -> Result<bool> {
        for name in &self.names {
            if self.client.waiter_count(name)? > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// [`Client::downgrade`], for a guard of one lock.
    pub fn downgrade(&self) -> Result<()> {
        self.client.downgrade(self.only_name()?, self.token).map_err(as_loss)
    }

    /// [`Client::upgrade`], for a guard of one lock. The guard takes the new token.
    pub fn upgrade(&mut self, timeout: Duration) -> Result<()> {
        self.token = self.client.upgrade(self.only_name()?, self.token, timeout).map_err(as_loss)?;
        Ok(())
    }

    /// Releases the locks. [`ErrorKind::Lost`] means that they were lost first.
    pub fn release(mut self) -> Result<()> {
        self.client.release(&std::mem::take(&mut self.names), Some(self.token)).map_err(as_loss)
    }

    /// Leaves the locks held, for [`Client::release`].
    pub fn keep(mut self) -> u64 {
        let token = self.token();
        self.names.clear();
        token
    }

    fn only_name(&self) -> Result<&Name> {
        match &self.names[..] {
            [name] => Ok(name),
            _ => Err(ErrorKind::Invalid.because("a grant of several locks is converted one name at a time")),
        }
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
        f.debug_struct("Guard").field("names", &self.names).field("token", &self.token()).finish()
    }
}

/// A guard did hold its locks, so it can only have lost them.
pub(super) fn as_loss(error: crate::Error) -> crate::Error {
    if error.kind() == ErrorKind::NotHeld { ErrorKind::Lost.because(error.to_string()) } else { error }
}
