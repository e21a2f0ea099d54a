//! The lab's own lock server, which has no sessions: it knows a waiting acquire, a release and a stat of one
//! numbered lock.

use super::op::{Acquiring, Op, OpKind};
use crate::lock::protocol::messages::Message;
use crate::lock::protocol::name::{Mode, Name};
use crate::{Error, ErrorKind, Result};

/// The lock's number, if such an acquire can be served.
pub fn lock_id(locks: &[(Name, Mode)], may_stop_waiting: bool) -> Result<u64> {
    match locks {
        [(name, Mode::Exclusive)] if !may_stop_waiting => name.id().ok_or_else(unsupported),
        _ => Err(unsupported()),
    }
}

/// The server knows this client as `clt`.
pub fn message(op: &Op, clt: u32) -> Result<Message> {
    match &op.kind {
        OpKind::Acquire(Acquiring { locks, terms: None, .. }) => {
            Ok(Message::ClassicAcquire { clt, lid: lock_id(locks, !op.waits_for_ever())? })
        }
        OpKind::Release(grants) => {
            Ok(Message::ClassicRelease { clt, lid: grants[0].0.id().ok_or_else(unsupported)? })
        }
        OpKind::Query(message) => match **message {
            Message::ClassicStat { procedure, clt, lid } => Ok(Message::ClassicStat { procedure, clt, lid }),
            _ => Err(unsupported()),
        },
        _ => Err(unsupported()),
    }
}

#[cold]
pub fn refusal(status: i32) -> Error {
    let kind = ErrorKind::from_code(status).unwrap_or(ErrorKind::Rpc);
    kind.because(format!("the server answered with status {status}"))
}

#[cold]
pub fn unsupported() -> Error {
    ErrorKind::Unsupported.because(
        "this is a classic lab server, which supports only a waiting acquire, release and stat of one \
         numbered lock",
    )
}
