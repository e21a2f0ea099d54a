//! What keeps a server from granting locks, in words for an operator or a waiter.

use std::fmt;
use std::time::Duration;

use super::name::Name;
use crate::rpc::protocol::marshal::wire_struct;

/// A sentence names this many of the awaited clients, and counts the rest.
pub const CLIENTS_IN_A_SENTENCE: usize = 3;

wire_struct! {
    /// What, if anything, keeps a server from its ordinary work. It displays as a sentence.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    #[non_exhaustive]
    pub struct Condition {
        /// It has restarted or taken over, and grants nothing yet.
        pub recovery: Option<Recovery>,
        /// Why its last write to the state store failed, if that did.
        pub store_failure: Option<String>,
    }
}

wire_struct! {
    /// A server's wait for the clients that may hold locks from before it started.
    #[derive(Clone, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub struct Recovery {
        /// How long it lasts if none of them returns.
        pub remaining: Duration,
        /// The first 1,000 of them; none, under an access file, unless the caller may see every lock.
        pub awaited: Vec<AwaitedClient>,
        /// All of them.
        pub awaited_count: u64,
    }
}

wire_struct! {
    /// A client that has yet to reclaim its locks.
    #[derive(Clone, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub struct AwaitedClient {
        /// Its number, which [`Client::evict`](crate::lock::Client::evict) takes.
        pub client: u64,
        /// The host name that it reported.
        pub host: Vec<u8>,
        /// The process id that it reported.
        pub pid: u32,
        /// Its `label` option.
        pub label: Vec<u8>,
        /// How much longer the server waits for it.
        pub remaining: Duration,
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(recovery) = &self.recovery {
            recovery.fmt(f)?;
        }
        match (&self.recovery, &self.store_failure) {
            (None, None) => f.write_str("the server is in order"),
            (Some(_), None) => Ok(()),
            (None, Some(cause)) => write!(f, "the server's store is failing: {}", escaped(cause.as_bytes())),
            (Some(_), Some(cause)) => write!(f, "; and its store is failing: {}", escaped(cause.as_bytes())),
        }
    }
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let remaining = Duration::from_secs(self.remaining.as_secs_f64().ceil() as u64);
        write!(f, "the server is recovering for up to {} more", humantime::format_duration(remaining))?;
        let named = &self.awaited[..self.awaited.len().min(CLIENTS_IN_A_SENTENCE)];
        for (index, client) in named.iter().enumerate() {
            write!(f, "{}{client}", if index == 0 { ", and waits for " } else { ", " })?;
        }
        match self.awaited_count.saturating_sub(named.len() as u64) {
            0 => Ok(()),
            1 if named.is_empty() => f.write_str(", and waits for 1 client"),
            others if named.is_empty() => write!(f, ", and waits for {others} clients"),
            others => write!(f, " and {others} more"),
        }
    }
}

impl fmt::Display for AwaitedClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&client_in_words(self.client, self.pid, &self.host, &self.label))
    }
}

pub fn client_in_words(client: u64, pid: u32, host: &[u8], label: &[u8]) -> String {
    let label = if label.is_empty() { String::new() } else { format!(", label {}", escaped(label)) };
    format!("client {client:016x} (pid {pid} on {}{label})", escaped(host))
}

/// Clients choose these bytes, so they are shown as a name is.
fn escaped(text: &[u8]) -> Name {
    Name::from(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recovery(clients: u64) -> Recovery {
        let remaining = Duration::from_millis(3_599_200);
        let client =
            |client| AwaitedClient { client, host: b"db1".into(), pid: 40, label: b"a\n".into(), remaining };
        Recovery { remaining, awaited: (1..=clients).map(client).collect(), awaited_count: clients }
    }

    #[test]
    fn a_recovery_says_for_whom_it_waits_and_how_long() {
        let condition = Condition { recovery: Some(recovery(1)), store_failure: Some("disk full".into()) };
        assert_eq!(
            condition.to_string(),
            "the server is recovering for up to 1h more, and waits for client 0000000000000001 \
             (pid 40 on db1, label a\\n); and its store is failing: disk full"
        );
    }

    #[test]
    fn a_crowd_is_counted() {
        let sentence = recovery(10).to_string();
        assert!(sentence.ends_with("0003 (pid 40 on db1, label a\\n) and 7 more"), "{sentence}");
    }
}
