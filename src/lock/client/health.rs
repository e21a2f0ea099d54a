//! Asking one server how it is, as a supervisor's or a proxy's probe does.

use std::fmt;
use std::time::Duration;

use super::session::CallTag;
use super::settings::ClientSettings;
use crate::lock::protocol::condition::Condition;
use crate::lock::protocol::messages::{self, Greeting, Message, decode_result};
use crate::rpc::Decode;
use crate::rpc::client::channel::Channel;
use crate::{ErrorKind, Result};

/// A server that answers. Whatever its state, a restart would not help it.
///
/// It displays as the state's name, and then any detail.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// Clients belong here, even while it grants nothing: holders must reclaim and renew.
    Active(Condition),
    /// With what it says of the active server, or of etcd.
    Standby(String),
    /// It has no descriptor for another connection.
    Full,
}

impl Health {
    /// Asks the one server in a client's address, and no other that it may name. It opens no
    /// session, and needs no right. For `local:DIR` it starts the server, as any client would.
    pub fn of(address: &str) -> Result<Self> {
        let mut settings = ClientSettings::parse(address)?;
        let [server] = &settings.endpoints.clone()[..] else {
            return Err(ErrorKind::Invalid.because("ask each server for its health apart"));
        };
        let timeout = settings.session.patience.time;
        let mut channel = Channel::probe(settings.host(server, timeout)?, &settings.transport)?;
        match channel.bind_alone(timeout).and_then(|()| condition(&mut channel, timeout)) {
            Ok(condition) => Ok(Self::Active(condition)),
            Err(error) if error.kind() == ErrorKind::Standby => Ok(Self::Standby(error.to_string())),
            Err(error) if error.kind() == ErrorKind::Limit => Ok(Self::Full),
            Err(error) if error.kind() == ErrorKind::Unreachable => Err(error.kind().because(format!(
                "no lock server at {} ({})",
                channel.endpoint(),
                channel.brief_cause_of_silence()
            ))),
            Err(error) => Err(error),
        }
    }
}

fn condition(channel: &mut Channel<CallTag>, timeout: Duration) -> Result<Condition> {
    // A classic server would abort on a procedure that it does not know.
    if !channel.calls().is_extended() {
        return Ok(Condition::default());
    }
    let greeting: Greeting = ask(channel, &Message::Hello { version: messages::VERSION }, timeout)?;
    messages::check_versions(messages::VERSION, greeting.version)?;
    ask(channel, &Message::Condition, timeout)
}

fn ask<T: Decode>(channel: &mut Channel<CallTag>, message: &Message, timeout: Duration) -> Result<T> {
    decode_result(&channel.call_alone(message.procedure(), message, timeout)?.value)
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Active(condition) if condition.store_failure.is_some() => {
                write!(f, "store failing: {condition}")
            }
            Self::Active(condition) if condition.recovery.is_some() => write!(f, "recovering: {condition}"),
            Self::Active(_) => f.write_str("ok"),
            Self::Standby(detail) => write!(f, "standby: {detail}"),
            Self::Full => f.write_str("full: the server cannot take more connections"),
        }
    }
}
