//! The work that is not a message's own.

use crate::lock::protocol::messages::{RequestNumber, SessionId};
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::table::WaiterId;
use crate::rpc::server::reply_cache::{CallId, Caller};

/// It only says where to look. Running one that turns out to have nothing to do is harmless.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    CheckLease(SessionId),
    LookAtFile(SessionId),
    FollowStore,
    /// It has come or gone, and has waiters.
    FollowCaller(Caller),
    /// It has ended.
    ClearSession(SessionId),
    Recover,
    Break(Name),
    /// Its holder has no lease to run out, and has had its time to let go.
    TakeBroken(Token, Name),
    /// Its broken grants have changed.
    RecordSession(SessionId),
    AnswerWatch(SessionId),
    CheckTimeLimit(Token, Name),
    PassLocksOn,
    ShowLeader(Name),
    /// Those of a caller that has left, or else all from before the last change of rules.
    DismissWatchers(Option<Caller>),
    SuspectDeadlock,
    SearchForDeadlocks,
    Unpin(Name),
    Report,
}

impl Chore {
    pub const KINDS: usize = 12;

    /// Kinds take turns in this order, so a crowd of one kind holds up no other. Who has left or come
    /// back is settled before locks pass on, and a broken holder is told first.
    pub fn kind(&self) -> usize {
        match self {
            Self::CheckLease(_) | Self::LookAtFile(_) => 0,
            Self::FollowStore => 1,
            Self::FollowCaller(_) => 2,
            Self::ClearSession(_) => 3,
            Self::Recover | Self::Break(_) | Self::TakeBroken(..) => 4,
            Self::RecordSession(_) | Self::AnswerWatch(_) => 5,
            Self::CheckTimeLimit(..) => 6,
            Self::PassLocksOn => 7,
            Self::ShowLeader(_) | Self::DismissWatchers(_) => 8,
            Self::SuspectDeadlock | Self::SearchForDeadlocks => 9,
            Self::Unpin(_) => 10,
            Self::Report => 11,
        }
    }
}

/// What waits until every change before it is in the store. All but the first are refused if a write fails.
pub enum Pending {
    /// Its locks may pass on only then, however long that takes.
    End(SessionId),
    Open(SessionId, CallId),
    Close(SessionId, CallId),
    Evict(SessionId, CallId),
    Break(CallId),
    /// For the pins of its names.
    Acquire(WaiterId),
    /// For its time limits.
    Grant((SessionId, RequestNumber), Token),
}
