//! A lock client's address string.

use std::sync::Arc;
use std::time::Duration;

use super::search::DEFAULT_TIMEOUT;
use super::session::{Patience, SessionOptions};
use crate::limits::{DEFAULT_LEASE, MAX_LABEL_BYTES, MAX_LEASE, MAX_SERVERS, MIN_LEASE};
use crate::lock::local::Starter;
use crate::lock::protocol::messages::{Profile, STAT};
use crate::rpc::transport::address::host::Host;
use crate::rpc::transport::address::{self, Endpoint, Options};
use crate::rpc::transport::lifeline::Lifeline;
use crate::rpc::transport::stream::Transport;
use crate::{Error, ErrorKind, Result, sys};

pub struct ClientSettings {
    pub endpoints: Vec<Endpoint>,
    /// For `local:DIR`.
    pub starter: Option<Starter>,
    /// Those of `endpoints`, and then, oldest first, those that a standby has named or that were started. They outlast
    /// each probe, so a search needs no lookup. One that cannot be used fails only its own probes.
    hosts: Vec<(Endpoint, Result<Arc<Host>>)>,
    pub transport: Transport,
    pub timeout: Option<Duration>,
    pub session: SessionOptions,
    /// An option was given that a classic server cannot honour.
    pub needs_extensions: bool,
    pub stat_procedure: u32,
}

impl ClientSettings {
    pub fn parse(address: &str) -> Result<Self> {
        let (endpoints, mut options) = address::split(address)?;
        let starter = Starter::parse(endpoints, &mut options)?;
        let endpoints = match &starter {
            Some(starter) => vec![starter.endpoint()],
            None => endpoints.split(',').map(|text| Endpoint::parse(text.trim())).collect::<Result<_>>()?,
        };
        if endpoints.len() > MAX_SERVERS {
            return Err(ErrorKind::Limit.because(format!("an address lists at most {MAX_SERVERS} servers")));
        }
        let lease = options.parsed("lease", "off, or a time from 200ms to 1h", |value| match value {
            "off" => Some(None),
            _ => humantime::parse_duration(value)
                .ok()
                .filter(|lease| (MIN_LEASE..=MAX_LEASE).contains(lease))
                .map(Some),
        })?;
        let cache = options.switch("cache")?.unwrap_or(false);
        let releases_async = is_not_wait(&mut options, "release", "async")?;
        let fails_on_deadlock = is_not_wait(&mut options, "deadlock", "fail")?;
        let label = options.bytes("label").unwrap_or_default();
        if label.len() > MAX_LABEL_BYTES {
            return Err(
                ErrorKind::Limit.because(format!("option \"label\" is at most {MAX_LABEL_BYTES} bytes"))
            );
        }
        let pid = options.parsed("pid", "a process id", |value| value.parse().ok())?;
        // `yfs lock` lends its file or its lifeline to the processes that it holds locks for. No error
        // suggests the option.
        let lends = options.has("lend") && options.switch("lend")? == Some(true);
        let ends_with_process = pid.is_none() || lends;
        let has_files = starter.is_some() && ends_with_process;
        let stat_procedure = options.parsed("stat_procedure", "a number such as 0x7004", |value| {
            u32::from_str_radix(value.strip_prefix("0x")?, 16).ok()
        })?;
        let timeout = options.duration("timeout")?;
        let mut transport = Transport::from_options(&mut options)?;
        // A dial holds the client's mutex, and must leave a loss half of its margin.
        transport.file_patience = transport.file_patience.min(lease.flatten().unwrap_or(DEFAULT_LEASE) / 10);
        options.finish()?;
        if ends_with_process && !has_files && endpoints.iter().any(|it| matches!(it, Endpoint::Unix(_))) {
            transport.lifeline = Some(Arc::new(
                Lifeline::new().map_err(|cause| Error::system("make a pair of sockets", cause))?,
            ));
        }
        // Every name is looked up from now, all at once.
        let listed = endpoints.iter().filter(|_| starter.is_none());
        Ok(Self {
            hosts: listed.map(|endpoint| (endpoint.clone(), Host::new(endpoint.clone()))).collect(),
            session: SessionOptions {
                profile: Profile {
                    // A file shows that its client lives.
                    lease: lease.unwrap_or(if has_files { None } else { Some(DEFAULT_LEASE) }),
                    cache,
                    pid: pid.unwrap_or_else(std::process::id),
                    host: sys::host_name().into(),
                    label,
                },
                folder: starter.as_ref().map(Starter::folder),
                has_files,
                patience: Patience {
                    time: timeout.unwrap_or(DEFAULT_TIMEOUT),
                    waits_out_outages: timeout.is_none(),
                    server_leaves: starter.is_some(),
                },
                releases_async,
                fails_on_deadlock,
            },
            endpoints,
            starter,
            timeout,
            transport,
            needs_extensions: cache || fails_on_deadlock || lease.flatten().is_some(),
            stat_procedure: stat_procedure.unwrap_or(STAT),
        })
    }

    /// Where to dial this server. For `local:DIR` it starts one first, if need be.
    pub fn host(&mut self, server: &Endpoint, timeout: Duration) -> Result<Arc<Host>> {
        let server =
            self.starter.as_ref().map_or_else(|| Ok(server.clone()), |starter| starter.start(timeout))?;
        if let Some((_, host)) = self.hosts.iter().find(|(known, _)| *known == server) {
            return host.clone();
        }
        if self.hosts.len() == self.endpoints.len() + MAX_SERVERS {
            drop(self.hosts.remove(self.endpoints.len()));
        }
        let host = Host::new(server.clone())?;
        self.hosts.push((server, Ok(host.clone())));
        Ok(host)
    }
}

/// Whether an option that is `wait` by default has its one other value.
fn is_not_wait(options: &mut Options, name: &'static str, other: &str) -> Result<bool> {
    let is_other = |value: &str| (value == "wait" || value == other).then_some(value == other);
    Ok(options.parsed(name, &format!("wait or {other}"), is_other)? == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hung_certificate_file_cannot_use_up_a_short_leases_margin() {
        let patience = |address| ClientSettings::parse(address).unwrap().transport.file_patience.as_millis();
        assert_eq!([patience("1?lease=300ms"), patience("1"), patience("1?lease=1h")], [30, 1000, 1000]);
    }
}
