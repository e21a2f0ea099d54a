//! The lab's own lock server, which has no sessions: it knows a waiting acquire, a release and a stat of one
//! numbered lock.

use super::grant::Grant;
use super::holds::Holds;
use super::op::{Acquiring, Done, Op, OpKind, RequestId};
use super::ops::Ops;
use crate::lock::protocol::messages::{Message, OK};
use crate::lock::protocol::name::{Mode, Token};
use crate::rpc::protocol::wire::Answer;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

/// The lock's number, if such an acquire can be served.
pub fn lock_id(acquire: &Acquiring, may_stop_waiting: bool) -> Result<u64> {
    match (&acquire.locks[..], &acquire.terms) {
        ([(name, Mode::Exclusive)], None) if !may_stop_waiting => name.id().ok_or_else(unsupported),
        _ => Err(unsupported()),
    }
}

/// The server knows this client as `clt`.
pub fn message(op: &Op, clt: u32) -> Result<Message> {
    match &op.kind {
        OpKind::Acquire(acquire) => {
            Ok(Message::ClassicAcquire { clt, lid: lock_id(acquire, !op.waits_for_ever())? })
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

/// Its grants have no token, and a failed call ends only its own op.
#[inline(never)]
pub fn answered(holds: &mut Holds, ops: &mut Ops, now: Time, id: RequestId, answer: Result<Answer<'_>>) {
    let Some(op) = ops.get(id) else { return };
    let result = match (&op.kind, answer) {
        (_, Err(error)) => Err(error),
        (OpKind::Query(_), Ok(Answer { status, body })) => Ok(Done::Answer { status, body: body.into() }),
        (OpKind::Acquire(_), Ok(Answer { status: OK, .. })) if op.recipient.is_nobody() => {
            return ops.decline_grant(now, id, Token::NONE, Some(ErrorKind::Cancelled.into()));
        }
        (OpKind::Acquire(Acquiring { locks, .. }), Ok(Answer { status: OK, .. })) => {
            holds.add(&locks[0].0, Grant::new(Token::NONE, Mode::Exclusive, op.recipient.waiting(), None));
            Ok(Done::Token(Token::NONE))
        }
        (_, Ok(Answer { status: OK, .. })) => Ok(Done::Released),
        (_, Ok(Answer { status, .. })) => {
            let kind = ErrorKind::from_code(status).unwrap_or(ErrorKind::Rpc);
            Err(kind.because(format!("the server answered with status {status}")))
        }
    };
    ops.finish(id, result);
}

#[cold]
pub fn unsupported() -> Error {
    ErrorKind::Unsupported.because(
        "this is a classic lab server, which supports only a waiting acquire, release and stat of one \
         numbered lock",
    )
}
