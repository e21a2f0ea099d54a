//! Finding the active server among a client's addresses.

use std::time::Duration;

use super::session::Binding;
use super::settings::Settings;
use crate::lock::protocol::messages::{self, Greeting, Term};
use crate::rpc::client::channel::Channel;
use crate::rpc::transport::address::Endpoint;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result, rpc};

/// With several servers, a silent one must not use up the lease.
const PROBE_TIMEOUT: Duration = Duration::from_millis(750);
/// A closed port is given this long to open, which covers a server started a moment ago.
const STARTUP_GRACE: Duration = Duration::from_secs(1);
/// Enough for a few redials, so that a cut connection does not pass for a closed port.
const REFUSAL_TIME: Duration = Duration::from_millis(10);
pub const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(50);

pub struct Found {
    pub channel: Channel,
    pub link: Binding,
    /// A classic server has none.
    pub term: Option<Term>,
}

enum Probe {
    Active(Box<Found>),
    Standby(Option<Endpoint>),
}

/// Waits for a first server.
pub fn find_first(settings: &Settings) -> Result<Found> {
    let started = Time::now();
    loop {
        let error = match search(settings, None) {
            Ok(found) => return Ok(found),
            Err(error) => error,
        };
        let patience = match error.kind() {
            ErrorKind::Unreachable => settings.timeout.unwrap_or(STARTUP_GRACE),
            ErrorKind::Standby | ErrorKind::Timeout | ErrorKind::ServerRestarted => settings.patience(),
            _ => Duration::ZERO,
        };
        if Time::now() - started >= patience {
            return Err(error);
        }
        std::thread::sleep(PAUSE_BETWEEN_ROUNDS);
    }
}

/// Asks each server once. The `suspect` is asked last.
pub fn search(settings: &Settings, suspect: Option<&Endpoint>) -> Result<Found> {
    let mut untried = settings.endpoints.clone();
    untried.sort_by_key(|endpoint| Some(endpoint) == suspect);
    untried.reverse();
    let (mut tried, mut errors) = (Vec::new(), Vec::<Error>::new());
    while let Some(endpoint) = untried.pop().filter(|_| tried.len() < 2 * settings.endpoints.len()) {
        if tried.contains(&endpoint) {
            continue;
        }
        match probe(settings, &endpoint) {
            Ok(Probe::Active(found)) => return Ok(*found),
            Ok(Probe::Standby(leader)) => {
                errors
                    .push(ErrorKind::Standby.because(format!("the lock server at {endpoint} is a standby")));
                untried.extend(leader.filter(|leader| Some(leader) != suspect || !untried.contains(leader)));
            }
            Err(error) => errors.push(error),
        }
        tried.push(endpoint);
    }
    // The kind that gives the most hope decides how long the caller goes on.
    let rank = |kind: &ErrorKind| {
        [ErrorKind::Standby, ErrorKind::Timeout].iter().position(|hopeful| hopeful == kind).unwrap_or(2)
    };
    let kind = errors.iter().map(Error::kind).min_by_key(rank).unwrap_or(ErrorKind::Unreachable);
    Err(kind.because(errors.iter().map(Error::to_string).collect::<Vec<_>>().join("; ")))
}

fn probe(settings: &Settings, endpoint: &Endpoint) -> Result<Probe> {
    let timeout = if settings.endpoints == std::slice::from_ref(endpoint) {
        settings.patience()
    } else {
        PROBE_TIMEOUT
    };
    let client = rpc::Client::to(endpoint.clone(), &settings.transport, true)?;
    client.bind_unless_down(timeout, REFUSAL_TIME).map_err(|error| match error.kind() {
        ErrorKind::Unreachable => no_server(endpoint, &client.why_unreachable()),
        _ => error,
    })?;
    // A classic server would abort on a procedure that it does not know.
    let hello =
        client.is_extended()?.then(|| client.call_bytes(messages::HELLO, &[messages::VERSION], timeout));
    let (link, term) = match hello
        .map(|reply| reply.and_then(|reply| messages::decode_result::<Greeting>(&reply.value)))
    {
        Some(Ok(Greeting { term: None, leader, .. })) => {
            return Ok(Probe::Standby(leader.and_then(|leader| Endpoint::parse(&leader).ok())));
        }
        Some(Ok(greeting)) => (Binding::greeted(&greeting)?.expect("it has a term"), greeting.term),
        Some(Err(error)) if error.kind() != ErrorKind::NoProcedure => return Err(error),
        _ if settings.needs_extensions => {
            return Err(ErrorKind::Unsupported
                .because(format!("{endpoint} is a classic lab server, which has no leases and no caching")));
        }
        _ => (Binding::Classic { clt: client.id(), stat_procedure: settings.stat_procedure }, None),
    };
    Ok(Probe::Active(Box::new(Found { channel: client.into_channel(), link, term })))
}

fn no_server(endpoint: &Endpoint, cause: &str) -> Error {
    let argument = match endpoint {
        Endpoint::Tcp { host, port } if host == "127.0.0.1" || host == "localhost" => port.to_string(),
        _ => endpoint.to_string(),
    };
    ErrorKind::Unreachable
        .because(format!("no lock server at {endpoint} ({cause}); start one with `lock_server {argument}`"))
}
