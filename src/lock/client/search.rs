//! Finding the active server among a client's addresses: whom to ask, when, and what then.
//!
//! A state machine. Its driver makes one probe at a time, which is a bind and a hello.

use std::time::Duration;

use super::session::{Binding, ClientSession};
use crate::lock::protocol::messages::{Greeting, VERSION, check_versions};
use crate::rpc::client::redial::{Pace, Redial};
use crate::rpc::transport::address::Endpoint;
use crate::sys::Time;
use crate::{Error, ErrorKind, Result};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// With several servers, a silent one must not use up the lease.
const PROBE_TIMEOUT: Duration = Duration::from_millis(750);
/// A closed port is given this long to open, which covers a server started a moment ago.
const STARTUP_GRACE: Duration = Duration::from_secs(1);
/// Even a probe that begins as the timeout ends gets this long.
const SHORTEST_PROBE: Duration = Duration::from_millis(100);
/// Between rounds. The first retry is immediate, so that a probe that was cut costs no time.
const PACE: Pace =
    Pace { free_tries: 1, first_pause: Duration::from_millis(60), longest_pause: Duration::from_millis(300) };

/// Of the errors of a round, the one that says most about the right server gives its kind,
/// whatever the order of the list.
const MOST_TELLING: [ErrorKind; 8] = [
    ErrorKind::Standby,
    ErrorKind::Denied,
    ErrorKind::System,
    ErrorKind::Limit,
    ErrorKind::Unsupported,
    ErrorKind::ServerRestarted,
    ErrorKind::Timeout,
    ErrorKind::Unreachable,
];

/// What the driver does next.
#[derive(Debug, PartialEq, Eq)]
pub enum ProbeStep {
    /// Or until [`ServerSearch::is_wanted`].
    Wait(Time),
    /// Then call [`ServerSearch::probed`].
    Probe { server: Endpoint, timeout: Duration },
}

/// What a probe found.
#[derive(Debug)]
pub enum ProbeResult {
    Active(Binding),
    /// With where it thinks the active server is.
    Standby(Option<Endpoint>),
    /// Its name is still being looked up.
    Unresolved(Error),
}

impl ProbeResult {
    pub fn greeted(greeting: &Greeting) -> Result<Self> {
        check_versions(VERSION, greeting.version)?;
        Ok(match greeting.term {
            Some(term) => Self::Active(Binding::Extended { term }),
            None => Self::Standby(greeting.leader.as_ref().and_then(|leader| Endpoint::parse(leader).ok())),
        })
    }
}

/// What the driver does with the probe's RPC client. It is dropped in every case but the first.
#[derive(Debug, PartialEq, Eq)]
pub enum ProbeVerdict {
    /// The session is now bound to its server, so use it from here on.
    Connect,
    /// The bound server answers a new connection, so it is the old one that is dead. Dial as the probe did.
    Redial,
    Discard,
    /// No first server was found in time. The search goes on if it is polled again.
    GiveUp(Error),
}

pub struct ServerSearch {
    servers: Vec<Endpoint>,
    /// The option `timeout`.
    timeout: Option<Duration>,
    first_poll: Option<Time>,
    /// The server that was found last. It is the suspect, so it is asked last.
    in_use: Option<(Endpoint, Binding)>,
    round: Round,
    probing: bool,
    redial: Redial,
}

/// Asks each server once.
#[derive(Default)]
struct Round {
    /// The next is at the end.
    untried: Vec<Endpoint>,
    tried: Vec<Endpoint>,
    errors: Vec<Error>,
    /// How long a first search goes on for the sake of the most hopeful server.
    patience: Duration,
}

impl ServerSearch {
    pub fn new(servers: Vec<Endpoint>, timeout: Option<Duration>) -> Self {
        assert!(!servers.is_empty(), "an address names a server");
        Self {
            servers,
            timeout,
            first_poll: None,
            in_use: None,
            round: Round::default(),
            probing: false,
            redial: Redial::new(&PACE),
        }
    }

    pub fn is_wanted(&self, now: Time, session: &ClientSession) -> bool {
        self.in_use.is_none() || session.wants_server(now)
    }

    pub fn is_probing(&self) -> bool {
        self.probing
    }

    /// Why the last round found no server, while the search goes on.
    pub fn failure(&self) -> Option<&Error> {
        self.redial.trouble().map(|trouble| &trouble.cause)
    }

    pub fn poll(&mut self, now: Time, session: &ClientSession) -> ProbeStep {
        assert!(!self.probing, "a search makes one probe at a time");
        let first_poll = *self.first_poll.get_or_insert(now);
        if !self.is_wanted(now, session) {
            self.round = Round::default();
            self.redial.forget_failures();
            return ProbeStep::Wait(Time::NEVER);
        }
        if self.round.untried.is_empty() {
            if now < self.redial.at() {
                return ProbeStep::Wait(self.redial.at());
            }
            let (mut untried, others): (Vec<_>, Vec<_>) =
                self.servers.iter().rev().cloned().partition(|server| self.is_suspect(server));
            untried.extend(others);
            self.round.untried = untried;
        }
        let server = self.round.untried.pop().expect("a round has a server");
        let is_only = self.servers == std::slice::from_ref(&server);
        let mut timeout = if is_only { self.patience() } else { PROBE_TIMEOUT };
        if self.in_use.is_none() {
            // Silent servers early in the list must leave time for the rest.
            let share = (first_poll + self.patience() - now) / (self.round.untried.len() as u32 + 1);
            timeout = timeout.min(share).max(SHORTEST_PROBE);
        }
        self.round.tried.push(server.clone());
        self.probing = true;
        ProbeStep::Probe { server, timeout }
    }

    pub fn probed(
        &mut self,
        now: Time,
        session: &mut ClientSession,
        found: Result<ProbeResult>,
    ) -> ProbeVerdict {
        assert!(self.probing, "a probe ended twice");
        self.probing = false;
        let server = self.round.tried.last().expect("it was tried").clone();
        let had_term = self.in_use.as_ref().is_some_and(|(_, binding)| binding.term().is_some());
        let error = match found {
            // A restarted program that has yet to attach its lock server looks like a classic one.
            Ok(ProbeResult::Active(Binding::Classic { .. })) if had_term => {
                ErrorKind::Standby.because(format!("the server at {server} has no lock service yet"))
            }
            Ok(ProbeResult::Active(binding)) => return self.found_active(now, session, server, binding),
            Ok(ProbeResult::Standby(leader)) => {
                if let Some(leader) = leader
                    && !(self.is_suspect(&leader) && self.round.untried.contains(&leader))
                {
                    self.round.untried.push(leader);
                }
                ErrorKind::Standby.because(format!("the lock server at {server} is a standby"))
            }
            Ok(ProbeResult::Unresolved(error)) => {
                self.round.patience = self.patience();
                error
            }
            Err(error) => error,
        };
        self.round.patience = self.round.patience.max(match error.kind() {
            ErrorKind::Unreachable => self.timeout.unwrap_or(STARTUP_GRACE),
            ErrorKind::Standby | ErrorKind::Timeout | ErrorKind::ServerRestarted => self.patience(),
            _ => Duration::ZERO,
        });
        let Round { untried, tried, errors, .. } = &mut self.round;
        errors.push(error);
        untried.retain(|server| !tried.contains(server));
        // Standbys that keep naming new servers do not make a round endless.
        if untried.is_empty() || tried.len() >= 2 * self.servers.len() {
            return self.found_none(now);
        }
        ProbeVerdict::Discard
    }

    fn found_active(
        &mut self,
        now: Time,
        session: &mut ClientSession,
        server: Endpoint,
        binding: Binding,
    ) -> ProbeVerdict {
        self.redial.pause(now);
        self.redial.connected(now);
        self.round = Round::default();
        let same_term = self.in_use.as_ref().is_some_and(|(_, old)| old.term() == binding.term());
        if !same_term || session.server().binding().is_none() {
            self.in_use = Some((server, binding));
            session.connect(now, binding);
            return ProbeVerdict::Connect;
        }
        if !session.wants_server(now) {
            return ProbeVerdict::Discard;
        }
        self.in_use = Some((server, binding));
        ProbeVerdict::Redial
    }

    fn found_none(&mut self, now: Time) -> ProbeVerdict {
        let Round { errors, patience, .. } = std::mem::take(&mut self.round);
        let kind = MOST_TELLING.into_iter().find(|&kind| errors.iter().any(|error| error.kind() == kind));
        let kind = kind.unwrap_or(errors[0].kind());
        let failure = kind.because(errors.iter().map(Error::to_string).collect::<Vec<_>>().join("; "));
        self.redial.broke(now, failure.clone());
        if self.in_use.is_none() {
            let deadline = self.first_poll.unwrap_or(now) + patience;
            if now >= deadline {
                self.first_poll = None;
                return ProbeVerdict::GiveUp(failure);
            }
            self.redial.end_pause_by(deadline);
        }
        ProbeVerdict::Discard
    }

    fn is_suspect(&self, server: &Endpoint) -> bool {
        self.in_use.as_ref().is_some_and(|(in_use, _)| in_use == server)
    }

    fn patience(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }
}

#[cfg(test)]
mod tests;
