//! The lock procedures. `docs/protocol.md` has their layout.

use std::time::Duration;

use smallvec::SmallVec;

pub use super::ids::{RequestNumber, SessionId, Term};
use super::leader::Seen;
use super::name::{Grants, Locks, Mode, Name, Token};
use super::report::Query;
pub use super::results::{Granted, Greeting, Recall, Recalls, decode_result};
use super::session_file::FileId;
use super::terms::{Amendment, Attachment, Terms, count_at_most, read_at_most};
use crate::limits::{MAX_ATTACHMENTS_PER_MESSAGE, MAX_LOCKS_PER_CALL, MAX_NAMES_PER_MESSAGE};
use crate::rpc::protocol::marshal::{malformed, wire_struct};
use crate::rpc::{Decode, Encode, Reader};
use crate::{ErrorKind, Result};

/// Of the lock protocol. Each end gives its own in hello.
pub const VERSION: u8 = 2;

pub fn check_versions(client: u8, server: u8) -> Result<()> {
    if client != server {
        return Err(ErrorKind::Unsupported.because(format!(
            "the client speaks version {client} of the lock protocol, and the server version {server}; \
             upgrade the older one"
        )));
    }
    Ok(())
}

pub const OK: i32 = 0;
/// Not granted; to a renewal, "not extended while a broken lock is out".
pub const RETRY: i32 = ErrorKind::Retry as i32;
/// No such session; to a break, "the lock is free".
pub const NOENT: i32 = ErrorKind::NotFound as i32;
pub const IOERR: i32 = ErrorKind::NotHeld as i32;

const ACQUIRE: u32 = 0x7001;
pub const RELEASE: u32 = 0x7002;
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
const CONDITION: u32 = 0x710b;
const EVICT: u32 = 0x710c;
const RELEASE_AND_ACQUIRE: u32 = 0x710d;
const ACQUIRE_ON_TERMS: u32 = 0x7110;
const RECLAIM_ATTACHED: u32 = 0x7111;
const AMEND: u32 = 0x7112;
const OBSERVE: u32 = 0x7113;
const UNOBSERVE: u32 = 0x7114;
const WAITER_COUNT: u32 = 0x7115;
const OPEN_WITH_FILE: u32 = 0x7116;
const LAST_RESERVED: u32 = 0x71ff;

/// The lab's acquire and release have exactly this many bytes, and ours always have more.
const CLASSIC_ARGUMENT_BYTES: usize = 12;

pub fn is_lock_procedure(procedure: u32) -> bool {
    matches!(procedure, ACQUIRE..=LAST_STAT | HELLO..=LAST_RESERVED)
}

wire_struct! {
    /// What a client says of itself when it opens a session. The state and session files have these bytes too.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub struct Profile {
        pub lease: Option<Duration>,
        pub cache: bool,
        pub pid: u32,
        pub host: Vec<u8>,
        pub label: Vec<u8>,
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
        /// In the server's `local:` folder. The session lasts while the client keeps it locked.
        file: Option<FileId>,
    },
    /// Carries a session into a new term, with the locks that it holds.
    Reclaim {
        term: Term,
        session: SessionId,
        claims: Vec<(Name, Mode, Token)>,
        /// Empty, or one for each claim.
        attachments: Vec<Attachment>,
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
        request: RequestNumber,
        is_try: bool,
        locks: Locks,
        /// Done first, as by `Release`.
        releases: Grants,
        /// With slots, the grant is followed by a list of slots for each lock.
        terms: Option<Box<Terms>>,
    },
    /// The acquire's own reply tells how it ended.
    Cancel {
        session: SessionId,
        request: RequestNumber,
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
    /// Asks whether the server is recovering, or its store failing.
    Condition,
    /// Ends a session without waiting for its lease. Answered once that is stored.
    Evict {
        session: SessionId,
    },
    /// IOERR if there is no such hold.
    Amend {
        session: SessionId,
        name: Name,
        token: Token,
        amendment: Amendment,
    },
    /// Answered with the leader, once that is not the one seen; or with RETRY, to be asked again.
    Observe {
        request: RequestNumber,
        name: Name,
        seen: Option<Seen>,
    },
    /// Has the caller's `Observe` answered with RETRY.
    Unobserve {
        request: RequestNumber,
    },
    WaiterCount {
        name: Name,
    },
}

impl Message {
    pub fn procedure(&self) -> u32 {
        match self {
            Self::Acquire { releases, terms, .. } => acquire_procedure(releases, terms.as_deref()),
            Self::ClassicAcquire { .. } => ACQUIRE,
            Self::ClassicRelease { .. } | Self::Release { .. } => RELEASE,
            Self::ClassicStat { procedure, .. } => *procedure,
            Self::Hello { .. } => HELLO,
            Self::Open { file: None, .. } => OPEN,
            Self::Open { .. } => OPEN_WITH_FILE,
            Self::Reclaim { attachments, .. } if attachments.is_empty() => RECLAIM,
            Self::Reclaim { .. } => RECLAIM_ATTACHED,
            Self::Renew { .. } => RENEW,
            Self::Watch { .. } => WATCH,
            Self::Cancel { .. } => CANCEL,
            Self::Busy { .. } => BUSY,
            Self::Close { .. } => CLOSE,
            Self::Status(_) => STATUS,
            Self::Break { .. } => BREAK,
            Self::GrantCount => GRANT_COUNT,
            Self::Condition => CONDITION,
            Self::Evict { .. } => EVICT,
            Self::Amend { .. } => AMEND,
            Self::Observe { .. } => OBSERVE,
            Self::Unobserve { .. } => UNOBSERVE,
            Self::WaiterCount { .. } => WAITER_COUNT,
        }
    }

    /// Whether a healthy server answers it without waiting for anyone.
    pub fn is_prompt(&self) -> bool {
        !matches!(
            self,
            Self::ClassicAcquire { .. }
                | Self::Acquire { .. }
                | Self::Watch { .. }
                | Self::Observe { .. }
                | Self::Break { .. }
                | Self::Evict { .. }
        )
    }

    pub fn parse(procedure: u32, arguments: &[u8]) -> Result<Self> {
        let mut input = Reader::strict(arguments);
        let classic = arguments.len() == CLASSIC_ARGUMENT_BYTES;
        match procedure {
            ACQUIRE if classic => input.read_last().map(|(clt, lid)| Self::ClassicAcquire { clt, lid }),
            RELEASE if classic => input.read_last().map(|(clt, lid)| Self::ClassicRelease { clt, lid }),
            STAT..=LAST_STAT => input.read_last().map(|(clt, lid)| Self::ClassicStat { procedure, clt, lid }),
            HELLO => input.read_last().map(|version| Self::Hello { version }),
            OPEN | OPEN_WITH_FILE => {
                let (term, profile) = (input.read()?, Box::new(input.read()?));
                let file = if procedure == OPEN { None } else { Some(input.read()?) };
                input.read_last().map(|()| Self::Open { term, profile, file })
            }
            RECLAIM | RECLAIM_ATTACHED => {
                let (term, session) = input.read()?;
                let claims = read_at_most(MAX_NAMES_PER_MESSAGE, "locks", &mut input)?;
                let (last, mut attachments) = (input.read()?, Vec::new());
                if procedure == RECLAIM_ATTACHED {
                    attachments = read_at_most(MAX_ATTACHMENTS_PER_MESSAGE, "attachments", &mut input)?;
                    if attachments.is_empty() || attachments.len() != claims.len() {
                        return Err(malformed("the attachments do not match the claims"));
                    }
                }
                input.read_last().map(|()| Self::Reclaim { term, session, claims, attachments, last })
            }
            RENEW => input.read_last().map(|session| Self::Renew { session }),
            WATCH => input.read_last().map(|session| Self::Watch { session }),
            ACQUIRE | RELEASE_AND_ACQUIRE | ACQUIRE_ON_TERMS => Self::parse_acquire(procedure, input),
            CANCEL => input.read_last().map(|(session, request)| Self::Cancel { session, request }),
            RELEASE => {
                let session = input.read()?;
                input.read_last().map(|Few(grants)| Self::Release { session, grants })
            }
            BUSY => input.read_last().map(|(session, name, token)| Self::Busy { session, name, token }),
            CLOSE => input.read_last().map(|session| Self::Close { session }),
            STATUS => input.read_last().map(Self::Status),
            BREAK => input.read_last().map(|(name, below)| Self::Break { name, below }),
            GRANT_COUNT => input.read_last().map(|()| Self::GrantCount),
            CONDITION => input.read_last().map(|()| Self::Condition),
            EVICT => input.read_last().map(|session| Self::Evict { session }),
            AMEND => {
                let (session, name, token, amendment) = input.read_last()?;
                Ok(Self::Amend { session, name, token, amendment })
            }
            OBSERVE => input.read_last().map(|(request, name, seen)| Self::Observe { request, name, seen }),
            UNOBSERVE => input.read_last().map(|request| Self::Unobserve { request }),
            WAITER_COUNT => input.read_last().map(|name| Self::WaiterCount { name }),
            _ => Err(ErrorKind::NoProcedure.into()),
        }
    }

    fn parse_acquire(procedure: u32, mut input: Reader<'_>) -> Result<Self> {
        let mut releases = Grants::new();
        if procedure != ACQUIRE {
            Few(releases) = input.read()?;
        }
        if procedure == RELEASE_AND_ACQUIRE && releases.is_empty() {
            return Err(malformed("a release of no lock"));
        }
        let (session, request, is_try, Few(locks)) =
            (input.read()?, input.read()?, input.read()?, input.read()?);
        let terms = if procedure == ACQUIRE_ON_TERMS { Some(Box::new(input.read()?)) } else { None };
        input.read_last::<()>()?;
        Ok(Self::Acquire { session, request, is_try, locks, releases, terms })
    }
}

impl Encode for Message {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::ClassicAcquire { clt, lid }
            | Self::ClassicRelease { clt, lid }
            | Self::ClassicStat { clt, lid, .. } => (clt, lid).encode(out),
            Self::Hello { version } => version.encode(out),
            Self::Open { term, profile, file: None } => (term, &**profile).encode(out),
            Self::Open { term, profile, file: Some(file) } => (term, &**profile, file).encode(out),
            Self::Reclaim { term, session, claims, attachments, last } => {
                (term, session, claims, last).encode(out);
                if !attachments.is_empty() {
                    attachments.encode(out);
                }
            }
            Self::Renew { session }
            | Self::Watch { session }
            | Self::Close { session }
            | Self::Evict { session } => session.encode(out),
            Self::Acquire { session, request, is_try, locks, releases, terms } => {
                write_acquire(out, releases, (*session, *request, *is_try), locks, terms.as_deref());
            }
            Self::Cancel { session, request } => (session, request).encode(out),
            Self::Release { session, grants } => _ = write_release(out, *session, grants),
            Self::Busy { session, name, token } => (session, name, token).encode(out),
            Self::Status(query) => query.encode(out),
            Self::Break { name, below } => (name, below).encode(out),
            Self::Amend { session, name, token, amendment } => (session, name, token, amendment).encode(out),
            Self::Observe { request, name, seen } => (request, name, seen).encode(out),
            Self::Unobserve { request } => request.encode(out),
            Self::WaiterCount { name } => name.encode(out),
            Self::GrantCount | Self::Condition => {}
        }
    }
}

/// Encodes an acquire from its parts, and returns its procedure.
#[inline(always)]
pub fn write_acquire(
    out: &mut Vec<u8>,
    releases: &[(Name, Token)],
    (session, request, is_try): (SessionId, RequestNumber, bool),
    locks: &[(Name, Mode)],
    terms: Option<&Terms>,
) -> u32 {
    let procedure = acquire_procedure(releases, terms);
    if procedure != ACQUIRE {
        releases.encode(out);
    }
    (session, request, is_try).encode(out);
    locks.encode(out);
    if let Some(terms) = terms {
        terms.encode(out);
    }
    procedure
}

/// Likewise a release.
#[inline]
pub fn write_release(out: &mut Vec<u8>, session: SessionId, grants: &[(Name, Token)]) -> u32 {
    session.encode(out);
    grants.encode(out);
    RELEASE
}

pub fn acquire_procedure(releases: &[(Name, Token)], terms: Option<&Terms>) -> u32 {
    match (releases, terms) {
        (_, Some(_)) => ACQUIRE_ON_TERMS,
        ([], None) => ACQUIRE,
        (_, None) => RELEASE_AND_ACQUIRE,
    }
}

/// The locks of one call, which are read without an allocation when there is one.
struct Few<T>(SmallVec<[(Name, T); 1]>);

impl<T: Decode> Decode for Few<T> {
    #[inline(always)]
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        let count = count_at_most(MAX_LOCKS_PER_CALL, "locks", input)?;
        if count == 1 {
            return Ok(Self(SmallVec::from_buf([(input.read()?, input.read()?)])));
        }
        (0..count).map(|_| input.read()).collect::<Result<_>>().map(Self)
    }
}

#[cfg(test)]
mod tests;
