//! The wording of a session's errors.

use crate::lock::protocol::name::{Mode, Name};
use crate::{Error, ErrorKind};

#[cold]
pub fn not_held(name: &Name) -> Error {
    ErrorKind::NotHeld.because(format!("this client does not hold lock {name}"))
}

#[cold]
pub fn lost(name: &Name) -> Error {
    ErrorKind::Lost.because(format!("lock {name} was lost"))
}

pub fn gave_up(locks: &[(Name, Mode)], why: ErrorKind) -> Error {
    let others = if locks.len() > 1 { " and the others" } else { "" };
    let verb = if why == ErrorKind::Cancelled { "cancelled the wait for" } else { "did not obtain" };
    why.because(format!("{verb} lock {}{others}", locks[0].0))
}

pub fn gave_up_in_outage(locks: &[(Name, Mode)], outage: &str) -> Error {
    Error::outage(format!("{}: {outage}", gave_up(locks, ErrorKind::Retry)))
}

pub fn stopped_watching(name: &Name, why: ErrorKind) -> Error {
    why.because(match why {
        ErrorKind::Cancelled => format!("cancelled the watch of lock {name}"),
        _ => format!("no news of lock {name}'s leader in time"),
    })
}

pub fn closed() -> Error {
    ErrorKind::Cancelled.because("the client was closed")
}

pub fn classic_server() -> Error {
    ErrorKind::Unsupported.because(
        "this is a classic lab server, which supports only a waiting acquire, release and stat of one \
         numbered lock",
    )
}

pub fn unknown_status(status: i32) -> Error {
    ErrorKind::BadReply
        .because(format!("the server answered with status {status}, which has no meaning here"))
}
