//! Looking at a server, breaking its locks, and evicting its clients.

use std::time::Duration;

use super::handle::Client;
use super::session::Binding;
use crate::limits::MAX_NAME_BYTES;
use crate::lock::protocol::condition::Condition;
use crate::lock::protocol::messages::{Message, SessionId};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::protocol::report::{LockStatus, Party, PartyKind, Query, StatusPage};
use crate::{Error, ErrorKind, Result};

/// With nobody left to await, a recovery ends within a few slices of the server's work.
const RECOVERY_POLL: Duration = Duration::from_millis(10);

/// An operator's calls.
impl Client {
    /// One page of the locks that are held or waited for, in name order; empty at the end.
    /// Under an access file it has only those that the caller may see.
    pub fn status(&self, query: &Query) -> Result<Vec<LockStatus>> {
        let prefix = query.prefix.as_ref().map_or(&[][..], Name::as_bytes);
        let after = query.after.clone().max(last_name_before(prefix));
        let StatusPage(mut page) = self.query(Message::Status(Query { after, ..query.clone() }))?;
        page.retain(|lock| lock.name.as_bytes().starts_with(prefix));
        Ok(page)
    }

    /// The lab's stat. Our server gives its count of grants, whatever the lock; a classic one
    /// gives what its author chose.
    pub fn stat(&self, lid: u64) -> Result<u64> {
        let binding = self.state()?.user.session.server().binding();
        match binding {
            Some(Binding::Classic { clt, stat_procedure: procedure }) => {
                self.query::<u32>(Message::ClassicStat { procedure, clt, lid }).map(u64::from)
            }
            _ => self.query(Message::GrantCount),
        }
    }

    /// Whether the server is recovering, and for whom it waits, and whether its store is failing.
    pub fn condition(&self) -> Result<Condition> {
        self.query(Message::Condition)
    }

    /// Ends the session of the client that has this number in [`Client::status`] or
    /// [`Client::condition`]. Its locks pass on as soon as that is stored, and it can never reclaim
    /// them. [`ErrorKind::NotFound`] if there is no such session.
    ///
    /// This is for a client that is known to be dead. One that lives gets no margin, and may
    /// believe in its locks until its lease runs out; only tokens then protect the resource.
    pub fn evict(&self, client: u64) -> Result<()> {
        let session = SessionId(client);
        self.query(Message::Evict { session }).map_err(|error| match error.kind() {
            ErrorKind::NotFound => ErrorKind::NotFound.because(format!("client {session} has no session")),
            _ => error,
        })
    }

    /// Takes a lock from its present holders, and returns once they are gone. One with a lease is
    /// told first, or its lease is waited out. [`ErrorKind::NotFound`] if the lock is free.
    pub fn break_lock(&self, name: &Name) -> Result<()> {
        name.check()?;
        let below = self.query(Message::Break { name: name.clone(), below: None });
        let below = below
            .map_err(|error| if error.kind() == ErrorKind::NotFound { not_held(name) } else { error })?;
        self.query(Message::Break { name: name.clone(), below: Some(below) })
    }

    /// Takes a lock from holders that are known to be dead, without waiting out their leases:
    /// it [evicts](Client::evict) them, with the same risk, so they lose their other locks too.
    ///
    /// A recovering server does not know what the clients that it awaits held. If it awaits one
    /// and the lock may be that one's, it is evicted, and its number is returned. If it awaits
    /// several, the error names them.
    pub fn force_break(&self, name: &Name) -> Result<Option<u64>> {
        name.check()?;
        // Asked first, so that a client that reclaims meanwhile is seen as the holder.
        let recovery = self.condition()?.recovery;
        let holders = self.holders_of(name)?;
        if let (Some(recovery), []) = (&recovery, &holders[..]) {
            let [awaited] = &recovery.awaited[..] else {
                return Err(ErrorKind::Invalid.because(format!(
                    "who holds lock {name} is not known, so evict each client that is dead: {recovery}"
                )));
            };
            self.evict(awaited.client)?;
            self.break_inherited(name)?;
            return Ok(Some(awaited.client));
        }
        self.evict_holders(name, holders).map(|()| None)
    }

    /// A minimum hold, or what a client without a lease held before the restart, shows only after recovery.
    fn break_inherited(&self, name: &Name) -> Result<()> {
        while self.condition()?.recovery.is_some_and(|recovery| recovery.awaited_count == 0) {
            std::thread::sleep(RECOVERY_POLL);
        }
        let mut holders = self.holders_of(name)?;
        holders.retain(|holder| matches!(holder.kind, PartyKind::BeforeRestart | PartyKind::MinimumHold));
        match holders.iter().map(|holder| holder.token).max() {
            Some(newest) => self.query(Message::Break { name: name.clone(), below: Some(Token(newest + 1)) }),
            None => Ok(()),
        }
    }

    fn evict_holders(&self, name: &Name, mut holders: Vec<Party>) -> Result<()> {
        let Some(newest) = holders.iter().map(|holder| holder.token).max() else {
            return Err(not_held(name));
        };
        // Status lists only the first holders. Those granted since we began are not the dead ones.
        loop {
            holders.retain(|holder| holder.token <= newest);
            if holders.is_empty() {
                return Ok(());
            }
            holders.retain(|holder| holder.kind == PartyKind::Leased);
            if holders.is_empty() {
                // No lease is left to wait for, so an ordinary break is immediate.
                return self.query(Message::Break {
                    name: name.clone(),
                    below: Some(Token(newest.saturating_add(1))),
                });
            }
            for holder in &holders {
                match self.evict(holder.client) {
                    Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                    _ => {}
                }
            }
            holders = self.holders_of(name)?;
        }
    }

    fn holders_of(&self, name: &Name) -> Result<Vec<Party>> {
        Ok(self.status(&Query::named(name.clone()))?.pop().map(|lock| lock.holders).unwrap_or_default())
    }
}

/// No name sorts between this and `prefix`.
fn last_name_before(prefix: &[u8]) -> Option<Name> {
    let mut name = prefix.to_vec();
    if let Some(lower) = name.pop()?.checked_sub(1) {
        name.push(lower);
        name.resize(MAX_NAME_BYTES.max(name.len()), u8::MAX);
    }
    Some(Name::from(&*name))
}

fn not_held(name: &Name) -> Error {
    ErrorKind::NotFound.because(format!("lock {name} is not held"))
}
