//! The lab's own lock server, which has no sessions: it knows a waiting acquire, a release and a stat of one
//! numbered lock. Its grants have no token, and a failed call ends only its own op.

use super::errors;
use super::holds::Holds;
use super::op::{Done, OpKind, RequestId};
use super::ops::Ops;
use crate::lock::protocol::name::Token;
use crate::rpc::protocol::wire::Answer;
use crate::sys::Time;
use crate::{ErrorKind, Result};

#[inline(never)]
pub fn answered(holds: &mut Holds, ops: &mut Ops, now: Time, id: RequestId, answer: Result<Answer<'_>>) {
    let Some(op) = ops.get(id) else { return };
    let result = match (&op.kind, answer.and_then(errors::check_status)) {
        (_, Err(error)) => Err(error),
        (OpKind::Query(_), Ok(body)) => Ok(Done::Answer(body.into())),
        (OpKind::Acquire(_), _) if op.recipient.is_nobody() => {
            return ops.decline_grant(now, id, Token::NONE, Some(ErrorKind::Cancelled.into()));
        }
        (OpKind::Acquire(acquire), _) => {
            holds.add(&acquire.locks()[0].0, acquire.grant(0, Token::NONE, op.recipient.waiting(), &[]));
            Ok(Done::Token(Token::NONE))
        }
        _ => Ok(Done::Released),
    };
    ops.finish(id, result);
}
