//! What the server's operator lets a client ask for.

use std::time::Duration;

use humantime::format_duration;

use crate::limits::{MAX_LEASE, MIN_LEASE};
use crate::lock::protocol::messages::Message;
use crate::rpc::transport::address::Options;
use crate::rpc::transport::stream::Peer;
use crate::{ErrorKind, Result};

pub struct Access {
    /// The TLS identities that may break locks and evict clients; anyone, if there is no list.
    breakers: Option<Vec<String>>,
    max_lease: Option<Duration>,
}

impl Access {
    pub fn from_options(options: &mut Options) -> Result<Self> {
        let names = |list: &str| Some(list.split(',').map(String::from).collect());
        let breakers = options.parsed("breakers", "names", names)?;
        let max_lease = options.duration("max_lease")?;
        if max_lease.is_some_and(|lease| !(MIN_LEASE..=MAX_LEASE).contains(&lease)) {
            let (least, most) = (format_duration(MIN_LEASE), format_duration(MAX_LEASE));
            return Err(
                ErrorKind::Invalid.because(format!("option \"max_lease\" must be from {least} to {most}"))
            );
        }
        Ok(Self { breakers, max_lease })
    }

    pub fn check(&self, message: &Message, peer: &Peer) -> Result<()> {
        match message {
            Message::Break { .. } | Message::Evict { .. } => self.check_breaker(peer),
            // Not a reclaim: a lease that was granted under an earlier setting is honoured.
            Message::Open { profile, .. } => self.check_lease(profile.lease),
            _ => Ok(()),
        }
    }

    fn check_breaker(&self, peer: &Peer) -> Result<()> {
        let Some(breakers) = &self.breakers else { return Ok(()) };
        let who = match &peer.identity {
            Some(name) if breakers.contains(name) => return Ok(()),
            Some(name) => format!("{name:?}"),
            None => "a client without a certificate".into(),
        };
        Err(ErrorKind::Denied.because(format!("{who} is not among the identities that may break locks")))
    }

    fn check_lease(&self, lease: Option<Duration>) -> Result<()> {
        let Some(longest) = self.max_lease else { return Ok(()) };
        let asked = match lease {
            Some(lease) if lease <= longest => return Ok(()),
            Some(lease) => format_duration(lease).to_string(),
            None => "off".into(),
        };
        let longest = format_duration(longest);
        Err(ErrorKind::Limit
            .because(format!("lease={asked} is refused: the longest lease on this server is {longest}")))
    }
}
