//! The lock procedures. `docs/protocol.md` has their layout.

use std::time::Duration;

use smallvec::{Array, SmallVec};

use super::name::{Grants, Locks, Mode, Name, Token};
use super::report::Query;
use crate::rpc::protocol::marshal::wire_struct;
use crate::rpc::{Decode, Encode, Reader};
use crate::{ErrorKind, Result};

pub const VERSION: u8 = 1;

pub const OK: i32 = 0;
/// Not granted; to a renewal, "not extended while a broken lock is out".
pub const RETRY: i32 = ErrorKind::Retry as i32;
/// No such session; to a break, "the lock is free".
pub const NOENT: i32 = ErrorKind::NotFound as i32;
pub const IOERR: i32 = ErrorKind::NotHeld as i32;

const ACQUIRE: u32 = 0x7001;
const RELEASE: u32 = 0x7002;
/// Stat moved between the lab's editions, so all three numbers are served.
pub const STAT: u32 = 0x7003;
const LAST_STAT: u32 = 0x7005;
pub const HELLO: u32 = 0x7100;
const OPEN: u32 = 0x7101;
const RECLAIM: u32 = 0x7102;
const RENEW: u32 = 0x7103;
const WATCH: u32 = 0x7104;
const CANCEL: u32 = 0x7105;
const BUSY: u32 = 0x7106;
const CLOSE: u32 = 0x7107;
const STATUS: u32 = 0x7108;
const BREAK: u32 = 0x7109;
const GRANT_COUNT: u32 = 0x710a;
const LAST_RESERVED: u32 = 0x71ff;

/// The lab's acquire and release have exactly this many bytes, and ours always have more.
const CLASSIC_ARGUMENT_BYTES: usize = 12;

pub fn is_lock_procedure(procedure: u32) -> bool {
    matches!(procedure, ACQUIRE..=LAST_STAT | HELLO..=LAST_RESERVED)
}

pub type SessionId = u64;
/// Differs each time a server starts to serve, after a restart or a failover.
pub type Term = u64;

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Greeting {
        pub version: u8,
        /// A standby has none.
        pub term: Option<Term>,
        /// Where a standby thinks the active server is.
        pub leader: Option<String>,
    }
}

wire_struct! {
    /// What a client says of itself when it opens a session.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Profile {
        pub lease: Option<Duration>,
        pub cache: bool,
        pub pid: u32,
        pub host: Vec<u8>,
        pub label: Vec<u8>,
    }
}

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Granted {
        pub token: Token,
        /// The client may keep the lock after use, until it is recalled.
        pub cached: bool,
    }
}

wire_struct! {
    /// The server wants a grant back.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Recall {
        pub name: Name,
        pub token: Token,
        /// Now, by an operator's order; otherwise once it is not in use.
        pub broken: bool,
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    ClassicAcquire {
        clt: u32,
        lid: u64,
    },
    ClassicRelease {
        clt: u32,
        lid: u64,
    },
    ClassicStat {
        procedure: u32,
        clt: u32,
        lid: u64,
    },
    Hello {
        version: u8,
    },
    /// It and `Reclaim` name their term, so a session is never tied to one that its client has not met.
    Open {
        term: Term,
        profile: Box<Profile>,
    },
    /// Carries a session into a new term, with the locks that it holds.
    Reclaim {
        term: Term,
        session: SessionId,
        claims: Vec<(Name, Mode, Token)>,
        last: bool,
    },
    Renew {
        session: SessionId,
    },
    /// Answered when there are recalls.
    Watch {
        session: SessionId,
    },
    Acquire {
        session: SessionId,
        request: u64,
        is_try: bool,
        locks: Locks,
    },
    /// The acquire's own reply tells how it ended.
    Cancel {
        session: SessionId,
        request: u64,
    },
    /// Names its grants by token, so a late copy frees nothing.
    Release {
        session: SessionId,
        grants: Grants,
    },
    /// A recalled lock is in use, so a try need not wait for it.
    Busy {
        session: SessionId,
        name: Name,
        token: Token,
    },
    Close {
        session: SessionId,
    },
    Status(Query),
    /// Without a bound, asks for one. With it, breaks the grants below it, and so may be repeated.
    Break {
        name: Name,
        below: Option<Token>,
    },
    GrantCount,
}

impl Message {
    pub fn procedure(&self) -> u32 {
        match self {
            Self::ClassicAcquire { .. } | Self::Acquire { .. } => ACQUIRE,
            Self::ClassicRelease { .. } | Self::Release { .. } => RELEASE,
            Self::ClassicStat { procedure, .. } => *procedure,
            Self::Hello { .. } => HELLO,
            Self::Open { .. } => OPEN,
            Self::Reclaim { .. } => RECLAIM,
            Self::Renew { .. } => RENEW,
            Self::Watch { .. } => WATCH,
            Self::Cancel { .. } => CANCEL,
            Self::Busy { .. } => BUSY,
            Self::Close { .. } => CLOSE,
            Self::Status(_) => STATUS,
            Self::Break { .. } => BREAK,
            Self::GrantCount => GRANT_COUNT,
        }
    }

    /// Whether a healthy server answers it without waiting for anyone.
    pub fn is_prompt(&self) -> bool {
        !matches!(
            self,
            Self::ClassicAcquire { .. } | Self::Acquire { .. } | Self::Watch { .. } | Self::Break { .. }
        )
    }

    pub fn parse(procedure: u32, arguments: &[u8]) -> Result<Self> {
        let input = Reader::new(arguments);
        let classic = arguments.len() == CLASSIC_ARGUMENT_BYTES;
        match procedure {
            ACQUIRE if classic => input.read_last().map(|(clt, lid)| Self::ClassicAcquire { clt, lid }),
            RELEASE if classic => input.read_last().map(|(clt, lid)| Self::ClassicRelease { clt, lid }),
            STAT..=LAST_STAT => input.read_last().map(|(clt, lid)| Self::ClassicStat { procedure, clt, lid }),
            HELLO => input.read_last().map(|version| Self::Hello { version }),
            OPEN => input.read_last().map(|(term, profile)| Self::Open { term, profile: Box::new(profile) }),
            RECLAIM => input.read_last().map(|(term, session, claims, last)| Self::Reclaim {
                term,
                session,
                claims,
                last,
            }),
            RENEW => input.read_last().map(|session| Self::Renew { session }),
            WATCH => input.read_last().map(|session| Self::Watch { session }),
            ACQUIRE => input.read_last().map(|(session, request, is_try, Few(locks))| Self::Acquire {
                session,
                request,
                is_try,
                locks,
            }),
            CANCEL => input.read_last().map(|(session, request)| Self::Cancel { session, request }),
            RELEASE => input.read_last().map(|(session, Few(grants))| Self::Release { session, grants }),
            BUSY => input.read_last().map(|(session, name, token)| Self::Busy { session, name, token }),
            CLOSE => input.read_last().map(|session| Self::Close { session }),
            STATUS => input.read_last().map(Self::Status),
            BREAK => input.read_last().map(|(name, below)| Self::Break { name, below }),
            GRANT_COUNT => input.read_last().map(|()| Self::GrantCount),
            _ => Err(ErrorKind::NoProcedure.into()),
        }
    }
}

impl Encode for Message {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::ClassicAcquire { clt, lid }
            | Self::ClassicRelease { clt, lid }
            | Self::ClassicStat { clt, lid, .. } => (clt, lid).encode(out),
            Self::Hello { version } => version.encode(out),
            Self::Open { term, profile } => (term, &**profile).encode(out),
            Self::Reclaim { term, session, claims, last } => (term, session, claims, last).encode(out),
            Self::Renew { session } | Self::Watch { session } | Self::Close { session } => {
                session.encode(out)
            }
            Self::Acquire { session, request, is_try, locks } => {
                (session, request, is_try, locks.as_slice()).encode(out)
            }
            Self::Cancel { session, request } => (session, request).encode(out),
            Self::Release { session, grants } => (session, grants.as_slice()).encode(out),
            Self::Busy { session, name, token } => (session, name, token).encode(out),
            Self::Status(query) => query.encode(out),
            Self::Break { name, below } => (name, below).encode(out),
            Self::GrantCount => {}
        }
    }
}

/// A vector that is read without an allocation when it is short.
struct Few<A: Array>(SmallVec<A>);

impl<A: Array<Item: Decode>> Decode for Few<A> {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        (0..input.count()?).map(|_| input.read()).collect::<Result<_>>().map(Self)
    }
}

#[cfg(test)]
mod tests;
