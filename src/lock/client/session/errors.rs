//! The wording of a session's errors.

use crate::limits::MAX_WAITERS_PER_CLIENT;
use crate::lock::protocol::messages::{OK, decode_result};
use crate::lock::protocol::name::{Mode, Name};
use crate::rpc::protocol::wire::{Answer, printable};
use crate::{Error, ErrorKind, Result};

#[cold]
pub fn not_held(name: &Name) -> Error {
    ErrorKind::NotHeld.because(format!("this client does not hold lock {name}"))
}

pub fn gave_up(locks: &[(Name, Mode)], why: ErrorKind) -> Error {
    let others = if locks.len() > 1 { " and the others" } else { "" };
    let verb = if why == ErrorKind::Cancelled { "cancelled the wait for" } else { "did not obtain" };
    why.because(format!("{verb} lock {}{others}", locks[0].0))
}

/// For an acquire that was answered with RETRY, perhaps after it was `cancelled`.
pub fn refusal(locks: &[(Name, Mode)], cancelled: Option<ErrorKind>, body: &[u8]) -> Error {
    let gave_up = gave_up(locks, cancelled.unwrap_or(ErrorKind::Retry));
    match decode_result::<Option<String>>(body) {
        _ if gave_up.kind() != ErrorKind::Retry => gave_up,
        Ok(None) => gave_up,
        Ok(Some(outage)) => in_outage(&gave_up, &printable(outage.as_bytes())),
        Err(error) => error,
    }
}

pub fn in_outage(gave_up: &Error, outage: &str) -> Error {
    Error::outage(format!("{gave_up}: {outage}"))
}

pub fn unknown_session() -> Error {
    ErrorKind::Lost.because(
        "the server does not know this client's session; it ran out or was evicted, or the server \
         restarted without its state",
    )
}

pub fn moved() -> Error {
    ErrorKind::Conflict.because(
        "the local folder was moved or replaced; this client gets no new lock until it has released \
         those that it holds",
    )
}

#[cold]
pub fn too_many_requests() -> Error {
    ErrorKind::Limit.because(format!("this client has {MAX_WAITERS_PER_CLIENT} requests waiting, the limit"))
}

#[cold]
pub fn closed() -> Error {
    ErrorKind::Cancelled.because("the client was closed")
}

#[cold]
pub fn no_session_files() -> Error {
    ErrorKind::Unsupported.because(concat!(
        "this client is of release ",
        env!("CARGO_PKG_VERSION"),
        ", and the folder's server of release 0.1; upgrade lock_server, and then kill the one that is running",
    ))
}

#[cold]
pub fn unsupported() -> Error {
    ErrorKind::Unsupported.because(
        "this is a classic lab server, which supports only a waiting acquire, release and stat of one \
         numbered lock",
    )
}

pub fn classic_restart() -> Error {
    ErrorKind::ServerRestarted.because("the lock server has restarted, and has forgotten its locks")
}

/// For an answer whose status is the lab's. Returns its result.
pub fn check_status(Answer { status, body }: Answer<'_>) -> Result<&[u8]> {
    if status == OK {
        return Ok(body);
    }
    let kind = ErrorKind::from_code(status).unwrap_or(ErrorKind::Rpc);
    Err(kind.because(format!("the server answered with status {status}")))
}

pub fn unknown_status(status: i32) -> Error {
    ErrorKind::BadReply
        .because(format!("the server answered with status {status}, which has no meaning here"))
}
