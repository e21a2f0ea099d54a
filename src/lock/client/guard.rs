//! Locks that are released at the end of a scope.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use smallvec::SmallVec;

use super::handle::Client;
use super::request::Request;
use super::session::Recipient;
use crate::lock::protocol::name::{Mode, Name, Token};
use crate::lock::protocol::terms::Terms;
use crate::{Error, ErrorKind, Result};

/// Taking locks.
impl Client {
    /// Takes one lock exclusively, waiting as long as it takes.
    pub fn lock(&self, name: impl Into<Name>) -> Result<Guard<'_>> {
        self.acquire(&[(name.into(), Mode::Exclusive)], Duration::MAX)
    }

    /// Takes all these locks or none. A zero timeout tries, and `Duration::MAX` waits for ever.
    ///
    /// [`ErrorKind::Retry`] means that they were not obtained in time.
    pub fn acquire(&self, locks: &[(Name, Mode)], timeout: Duration) -> Result<Guard<'_>> {
        self.acquire_on(locks, None, timeout)
    }

    /// Like [`acquire`](Self::acquire). A grant with slots, a value or a minimum hold is never cached.
    pub fn request(&self, request: &Request) -> Result<Guard<'_>> {
        let (locks, terms, timeout) = request.parts()?;
        self.acquire_on(locks, terms, timeout)
    }

    /// [`lock`](Self::lock), as a future for any runtime. Dropping it at any point leaves nothing held.
    ///
    /// ```
    /// # async fn example(client: &yfs::lock::Client) -> yfs::Result<()> {
    /// let guard = client.lock_async("nightly-report").await?;
    /// println!("working under fencing token {}", guard.token());
    /// guard.release().await
    /// # }
    /// ```
    pub async fn lock_async(&self, name: impl Into<Name>) -> Result<AsyncGuard<'_>> {
        let locks = [(name.into(), Mode::Exclusive)];
        let token = self.acquire_async(&locks, None, Duration::MAX).await?;
        Ok(AsyncGuard(Guard::new(self, &locks, token)))
    }

    /// [`request`](Self::request), in the way of [`lock_async`](Self::lock_async). Its timeout needs no
    /// timer of the runtime's.
    pub async fn request_async(&self, request: &Request) -> Result<AsyncGuard<'_>> {
        let (locks, terms, timeout) = request.parts()?;
        let token = self.acquire_async(locks, terms, timeout).await?;
        Ok(AsyncGuard(Guard::new(self, locks, token)))
    }

    #[inline]
    fn acquire_on(
        &self,
        locks: &[(Name, Mode)],
        terms: Option<Box<Terms>>,
        timeout: Duration,
    ) -> Result<Guard<'_>> {
        if let ([(name, mode)], None) = (locks, &terms)
            && let Some(token) = self.take(name, *mode, true)
        {
            return Ok(Guard::new(self, locks, token));
        }
        Ok(Guard::new(self, locks, self.acquire_the_long_way(locks, terms, timeout, true)?))
    }
}

/// One grant of one or more locks. Dropping it releases them, and ignores any error.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard<'a> {
    client: &'a Client,
    /// None once they are released or kept.
    names: SmallVec<[Name; 1]>,
    token: Token,
    is_token_read: AtomicBool,
}

impl<'a> Guard<'a> {
    #[inline]
    fn new(client: &'a Client, locks: &[(Name, Mode)], token: Token) -> Self {
        // One name is usual, and this spares it the iterator.
        let names = match locks {
            [(name, _)] => SmallVec::from_buf([name.clone()]),
            _ => locks.iter().map(|(name, _)| name.clone()).collect(),
        };
        Self { client, names, token, is_token_read: AtomicBool::new(false) }
    }

    /// The grant's fencing token. It is 0 from a classic server, which has none.
    pub fn token(&self) -> u64 {
        self.is_token_read.store(true, Relaxed);
        self.token.0
    }

    /// Whether the locks are still held. It sends no message.
    pub fn check(&self) -> Result<()> {
        for name in &self.names {
            self.client.check(name, self.token.0).map_err(as_loss)?;
        }
        Ok(())
    }

    /// Its slots of the first of its locks that has any. [`Client::slots`] gives those of
    /// the others.
    pub fn slots(&self) -> Result<Vec<u32>> {
        for name in &self.names {
            let slots = self.client.slots(name, self.token.0).map_err(as_loss)?;
            if !slots.is_empty() {
                return Ok(slots);
            }
        }
        Ok(Vec::new())
    }

    /// [`Client::set_value`], for each of its locks.
    pub fn set_value(&self, value: &[u8]) -> Result<()> {
        for name in &self.names {
            self.client.set_value(name, self.token.0, value).map_err(as_loss)?;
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
        self.client.downgrade(self.only_name()?, self.token.0).map_err(as_loss)
    }

    /// [`Client::upgrade`], for a guard of one lock. The guard takes the new token.
    pub fn upgrade(&mut self, timeout: Duration) -> Result<()> {
        self.token.0 = self.client.upgrade(self.only_name()?, self.token.0, timeout).map_err(as_loss)?;
        Ok(())
    }

    /// Releases the locks. [`ErrorKind::Lost`] means that they were lost first.
    pub fn release(mut self) -> Result<()> {
        let names = std::mem::take(&mut self.names);
        self.client.release_as(&names, Some(self.token), self.is_unread()).map_err(as_loss)
    }

    /// Leaves the locks held, for [`Client::release`].
    pub fn keep(mut self) -> u64 {
        self.names.clear();
        self.token.0
    }

    fn is_unread(&self) -> bool {
        !self.is_token_read.load(Relaxed)
    }

    fn only_name(&self) -> Result<&Name> {
        match &self.names[..] {
            [name] => Ok(name),
            _ => Err(ErrorKind::Invalid.because("a grant of several locks is converted one name at a time")),
        }
    }

    fn describe(&self, kind: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(kind).field("names", &self.names).field("token", &self.token()).finish()
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        if !self.names.is_empty() {
            let _ = self.client.release_as(&self.names, Some(self.token), self.is_unread());
        }
    }
}

impl fmt::Debug for Guard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("Guard", f)
    }
}

/// A [`Guard`] for async code: dropping it releases the locks without blocking.
#[must_use = "dropping the guard releases the lock"]
pub struct AsyncGuard<'a>(Guard<'a>);

impl AsyncGuard<'_> {
    /// The grant's fencing token.
    pub fn token(&self) -> u64 {
        self.0.token()
    }

    /// Whether the locks are still held. It sends no message.
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }

    /// Releases the locks, and waits for the server to confirm. [`ErrorKind::Lost`] means that they were lost
    /// first. They are released even if this is dropped, polled or not.
    pub async fn release(mut self) -> Result<()> {
        let Some(names) = self.names_for_the_long_way() else { return Ok(()) };
        self.0.client.release_async(&names, self.0.token.0).await.map_err(as_loss)
    }

    /// Leaves the locks held, for [`Client::release_async`].
    pub fn keep(mut self) -> u64 {
        self.0.names.clear();
        self.0.token.0
    }

    /// Leaves the guard with none. `None` if they are released already, or now by the short way.
    fn names_for_the_long_way(&mut self) -> Option<SmallVec<[Name; 1]>> {
        let names = std::mem::take(&mut self.0.names);
        match &names[..] {
            [] => None,
            [name] if self.0.client.put_one_back(name, Some(self.0.token), self.0.is_unread()) => None,
            _ => Some(names),
        }
    }
}

impl Drop for AsyncGuard<'_> {
    fn drop(&mut self) {
        if let Some(names) = self.names_for_the_long_way() {
            let _ = self.0.client.begin_release(&names, self.0.token, Recipient::Nobody);
        }
    }
}

impl fmt::Debug for AsyncGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe("AsyncGuard", f)
    }
}

/// A guard did hold its locks, so it can only have lost them.
fn as_loss(error: Error) -> Error {
    if error.kind() == ErrorKind::NotHeld { ErrorKind::Lost.because(error.to_string()) } else { error }
}
