//! What a server must remember through a restart, and the interface to where it is kept.

pub mod directory;
#[cfg(feature = "etcd")]
pub mod etcd;
pub mod writer;

use std::collections::{BTreeMap, BTreeSet};

use self::writer::Authority;
use crate::Result;
use crate::lock::protocol::messages::{Profile, SessionId};
use crate::lock::protocol::name::{Name, Token};
use crate::rpc::protocol::marshal::wire_struct;
use crate::sys::Time;

wire_struct! {
    /// Part of the stored formats: a change here needs a new version of each.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct SessionRecord {
        pub profile: Profile,
        /// The TLS identity that opened it.
        pub identity: Option<String>,
        /// Grants that an operator has broken, and that the client has yet to give up.
        pub broken: Vec<(Name, Token)>,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// Above every token and session id that was ever handed out.
    pub token_ceiling: Token,
    /// The sessions that may reclaim locks.
    pub sessions: BTreeMap<SessionId, SessionRecord>,
    /// Locks that a client without a lease may hold.
    pub pinned: BTreeSet<Name>,
}

/// Applying one twice does no harm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    TokenCeiling(Token),
    PutSession(SessionId, Box<SessionRecord>),
    EndSession(SessionId),
    Pin(Name),
    Unpin(Name),
}

impl Snapshot {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::TokenCeiling(ceiling) => self.token_ceiling = *ceiling,
            Change::PutSession(id, record) => _ = self.sessions.insert(*id, (**record).clone()),
            Change::EndSession(id) => _ = self.sessions.remove(id),
            Change::Pin(name) => _ = self.pinned.insert(name.clone()),
            Change::Unpin(name) => _ = self.pinned.remove(name),
        }
    }
}

/// A place for the state. Its methods run on a thread of their own, and may block.
pub trait Store: Send {
    /// Waits until this server is the only one that may serve, and reads the state. No earlier
    /// server may grant or renew anything after it returns. It must call
    /// [`Authority::serve_until`] first, and give up with an error once the server is stopping.
    fn begin_term(&mut self, authority: &Authority) -> Result<Snapshot>;

    /// Makes the changes durable, in order. After an error it is called again, with the same
    /// changes first, for as long as the term lasts.
    fn write(&mut self, changes: &[Change]) -> Result<()>;

    /// When to call [`Store::renew`], unless there is something to write first.
    fn renewal_due(&self) -> Time {
        Time::NEVER
    }

    /// Extends the term, if this server still has it.
    fn renew(&mut self) -> Result<()> {
        Ok(())
    }

    /// The server has stopped granting and renewing, so another may begin at once.
    fn end_term(&mut self) {}
}
