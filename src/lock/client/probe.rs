//! Asking one address whether the active server is there. It blocks, and needs one descriptor.

use std::sync::Arc;
use std::time::Duration;

use super::search::{ProbeResult, ProbeStep, ProbeVerdict, ServerSearch};
use super::session::{Binding, CallTag, ClientSession};
use super::settings::ClientSettings;
use crate::lock::protocol::messages::{self, Greeting, Message, OK, decode_result};
use crate::rpc::client::channel::Channel;
use crate::rpc::transport::address::Endpoint;
use crate::rpc::transport::address::host::{Host, NO_LOOKUP_ANSWER, Next};
use crate::sys::Time;
use crate::{Error, ErrorKind, Result, rpc};

/// How long a lookup keeps the other servers waiting. It goes on, and a later round has its result.
const LOOKUP_TIME: Duration = Duration::from_millis(250);

/// Waits for a first server, and connects the session to it.
pub fn find_first(
    settings: &mut ClientSettings,
    search: &mut ServerSearch,
    session: &mut ClientSession,
) -> Result<Channel<CallTag>> {
    loop {
        let mut channel = None;
        let found = match search.poll(Time::now(), session) {
            ProbeStep::Probe { server, timeout } => probe(settings, &server, timeout, &mut channel),
            ProbeStep::Wait(until) => {
                std::thread::sleep(until - Time::now());
                continue;
            }
        };
        match search.probed(Time::now(), session, found) {
            ProbeVerdict::Connect => return Ok(channel.expect("a server that answered has a channel")),
            ProbeVerdict::GiveUp(error) => return Err(error),
            ProbeVerdict::Redial | ProbeVerdict::Discard => {}
        }
    }
}

/// If the server is the active one, its channel is left in `adopted`.
pub fn probe(
    settings: &mut ClientSettings,
    server: &Endpoint,
    timeout: Duration,
    adopted: &mut Option<Channel<CallTag>>,
) -> Result<ProbeResult> {
    let host = settings.host(server, timeout)?;
    let (server, until) = (host.endpoint(), Time::now() + timeout);
    if !await_address(&host, until)? {
        let cause = format!("cannot reach {server} ({NO_LOOKUP_ANSWER})");
        return Ok(ProbeResult::Unresolved(ErrorKind::Unreachable.because(cause)));
    }
    let mut channel = Channel::probe(host.clone(), &settings.transport)?;
    let found = greet(&mut channel, settings, server, until - Time::now())?;
    if let ProbeResult::Active(_) = found {
        adopted.insert(channel).adopt();
    }
    Ok(found)
}

/// False if a first lookup is still under way.
fn await_address(host: &Arc<Host>, until: Time) -> Result<bool> {
    loop {
        let now = Time::now();
        match host.next(now) {
            Next::Dial(_) => return Ok(true),
            Next::Unresolved(error) => return Err(error),
            Next::Lookup { began, .. } if now >= until.min(began + LOOKUP_TIME) => return Ok(false),
            Next::Lookup { ask_again, .. } => std::thread::sleep(ask_again - now),
        }
    }
}

fn greet(
    channel: &mut Channel<CallTag>,
    settings: &ClientSettings,
    server: &Endpoint,
    timeout: Duration,
) -> Result<ProbeResult> {
    let until = Time::now() + timeout;
    let clt = channel.calls().clt_nonce();
    channel.bind_alone(timeout).map_err(|error| match error.kind() {
        ErrorKind::Unreachable => no_server(server, &channel.brief_cause_of_silence()),
        ErrorKind::Timeout if settings.starter.is_some() => ErrorKind::Timeout.because(format!(
            "the lock server at {server} does not answer; it may be stopped, along with the job that \
             started it, and yfs.log in that folder has its process id"
        )),
        _ => error,
    })?;
    // A classic server would abort on a procedure that it does not know.
    if channel.calls().is_extended() {
        // Over a slow link, bind's two round trips leave too little for one more.
        let timeout = (until - Time::now()).max(timeout / 2);
        match channel.call_alone(messages::HELLO, &messages::VERSION, timeout) {
            Ok(rpc::Reply { status: OK, value }) => {
                let greeting = decode_result(&value)?;
                explain_lone_standby(channel, server, &greeting, until - Time::now())?;
                return ProbeResult::greeted(&greeting);
            }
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
    Ok(ProbeResult::Active(Binding::Classic { clt, stat_procedure: settings.stat_procedure }))
}

/// One that knows of no active server may be cut off from etcd, and only its refusals say so.
fn explain_lone_standby(
    channel: &mut Channel<CallTag>,
    server: &Endpoint,
    greeting: &Greeting,
    timeout: Duration,
) -> Result<()> {
    let (question, is_lone) = (Message::Condition, greeting.term.is_none() && greeting.leader.is_none());
    if is_lone
        && let Err(refusal) = channel.call_alone(question.procedure(), &(), timeout)
        && refusal.kind() == ErrorKind::Standby
    {
        return Err(ErrorKind::Standby.because(format!("{server}: {refusal}")));
    }
    Ok(())
}

fn no_server(server: &Endpoint, cause: &str) -> Error {
    let argument = match server {
        Endpoint::Tcp { host, port } if host == "127.0.0.1" || host == "localhost" => port.to_string(),
        _ => server.to_string(),
    };
    ErrorKind::Unreachable
        .because(format!("no lock server at {server} ({cause}); start one with `lock_server {argument}`"))
}
