//! Asking one address whether the active server is there. It blocks, and needs one descriptor.

use std::time::Duration;

use super::search::{Found, Search, Step, Verdict};
use super::session::{Binding, Session};
use super::settings::Settings;
use crate::lock::protocol::messages::{self, OK, decode_result};
use crate::rpc::client::channel::Channel;
use crate::rpc::transport::address::Endpoint;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result, rpc};

/// Enough for a few redials, so that a cut connection does not pass for a closed port.
const REFUSAL_TIME: Duration = Duration::from_millis(10);

/// Waits for a first server, and connects the session to it.
pub fn find_first(settings: &Settings, search: &mut Search, session: &mut Session) -> Result<Channel> {
    loop {
        let (found, channel) = match search.poll(Time::now(), session) {
            Step::Probe { server, timeout } => probe(settings, &server, timeout),
            Step::Wait(until) => {
                std::thread::sleep(until - Time::now());
                continue;
            }
            Step::Idle => unreachable!("a first server is always wanted"),
        };
        match search.probed(Time::now(), session, found) {
            Verdict::Connect(binding) => {
                session.connect(Time::now(), binding);
                return Ok(channel.expect("a server that answered has a channel"));
            }
            Verdict::GiveUp(error) => return Err(error),
            Verdict::Redial | Verdict::Discard => {}
        }
    }
}

/// There is a channel if something was found.
pub fn probe(settings: &Settings, server: &Endpoint, timeout: Duration) -> (Result<Found>, Option<Channel>) {
    let server = &match settings.starter.as_ref().map(|starter| starter.start(timeout)) {
        Some(Ok(started)) => started,
        Some(Err(error)) => return (Err(error), None),
        None => server.clone(),
    };
    let client = match rpc::Client::for_one_thread(server.clone(), &settings.transport) {
        Ok(client) => client,
        Err(error) => return (Err(error), None),
    };
    match greet(&client, settings, server, timeout) {
        Ok(found) => (Ok(found), Some(client.into_channel())),
        Err(error) => (Err(error), None),
    }
}

fn greet(client: &rpc::Client, settings: &Settings, server: &Endpoint, timeout: Duration) -> Result<Found> {
    client.bind_unless_down(timeout, REFUSAL_TIME).map_err(|error| match error.kind() {
        ErrorKind::Unreachable => no_server(server, &client.why_unreachable()),
        _ => error,
    })?;
    // A classic server would abort on a procedure that it does not know.
    if client.is_extended()? {
        match client.call_bytes(messages::HELLO, &[messages::VERSION], timeout) {
            Ok(rpc::Reply { status: OK, value }) => return Found::greeted(&decode_result(&value)?),
            Ok(rpc::Reply { status, .. }) => {
                let cause = format!("{server} answered hello with status {status}");
                return Err(ErrorKind::BadReply.because(cause));
            }
            Err(error) if error.kind() != ErrorKind::NoProcedure => return Err(error),
            Err(_) => {}
        }
    }
    if settings.starter.is_some() {
        return Err(ErrorKind::Standby.because(format!("the lock server at {server} is still starting")));
    }
    if settings.needs_extensions {
        return Err(ErrorKind::Unsupported
            .because(format!("{server} is a classic lab server, which has no leases and no caching")));
    }
    Ok(Found::Active(Binding::Classic { clt: client.id(), stat_procedure: settings.stat_procedure }))
}

fn no_server(server: &Endpoint, cause: &str) -> Error {
    let argument = match server {
        Endpoint::Tcp { host, port } if host == "127.0.0.1" || host == "localhost" => port.to_string(),
        _ => server.to_string(),
    };
    ErrorKind::Unreachable
        .because(format!("no lock server at {server} ({cause}); start one with `lock_server {argument}`"))
}
