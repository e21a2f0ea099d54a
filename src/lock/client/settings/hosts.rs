//! The addresses of a client's servers, which outlast each probe: a search then needs no lookup.

use std::sync::{Arc, Mutex};

use crate::Result;
use crate::limits::MAX_SERVERS;
use crate::rpc::transport::address::Endpoint;
use crate::rpc::transport::address::host::Host;
use crate::sys::locked;

pub struct Hosts {
    /// An entry that cannot be used fails only its own probes.
    listed: Vec<(Endpoint, Result<Arc<Host>>)>,
    /// Those that a standby has named, or that were started for `local:DIR`; oldest first.
    named: Mutex<Vec<Arc<Host>>>,
}

impl Hosts {
    /// Every name is looked up from now, all at once.
    pub fn new(endpoints: &[Endpoint]) -> Self {
        let listed = endpoints.iter().map(|endpoint| (endpoint.clone(), Host::new(endpoint.clone())));
        Self { listed: listed.collect(), named: Mutex::default() }
    }

    pub fn get(&self, endpoint: &Endpoint) -> Result<Arc<Host>> {
        if let Some((_, host)) = self.listed.iter().find(|(listed, _)| listed == endpoint) {
            return host.clone();
        }
        let mut named = locked(&self.named);
        if let Some(host) = named.iter().find(|host| host.endpoint() == endpoint) {
            return Ok(host.clone());
        }
        if named.len() == MAX_SERVERS {
            named.remove(0);
        }
        let host = Host::new(endpoint.clone())?;
        named.push(host.clone());
        Ok(host)
    }
}
