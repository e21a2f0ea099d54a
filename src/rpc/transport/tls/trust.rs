//! Whom a server accepts, as of its last reload.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::version::TLS13;

use super::authorities::Authorities;
use super::files::{Contents, cannot_configure};
use crate::Result;
use crate::sys::locked;

#[derive(Clone, Debug)]
pub struct Configuration {
    pub server: Arc<ServerConfig>,
    pub expires: Option<SystemTime>,
    authorities: Arc<Authorities>,
}

impl Configuration {
    pub fn new(contents: &Contents) -> Result<Self> {
        let Contents { provider, own, expires, authorities } = contents;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(cannot_configure)?
            .with_client_cert_verifier(authorities.clone())
            .with_cert_resolver(own.clone());
        // A resumed connection would skip the check of the certificate's dates.
        server.send_tls13_tickets = 0;
        Ok(Self { server: Arc::new(server), expires: *expires, authorities: authorities.clone() })
    }
}

#[derive(Debug)]
pub struct Trust {
    current: Mutex<Configuration>,
    reloads: AtomicU64,
}

impl Trust {
    pub fn new(configuration: Configuration) -> Self {
        Self { current: Mutex::new(configuration), reloads: 0.into() }
    }

    pub fn current(&self) -> Configuration {
        locked(&self.current).clone()
    }

    pub fn replace(&self, mut configuration: Configuration) {
        // Swapped, so that the old one is freed after the lock.
        std::mem::swap(&mut *locked(&self.current), &mut configuration);
        self.reloads.fetch_add(1, Ordering::Release);
    }
}

/// One connection's standing. Each checks itself when next used, so a reload is no long job.
#[derive(Debug)]
pub struct Admission {
    trust: Arc<Trust>,
    reloads: u64,
    opened: UnixTime,
}

impl Admission {
    /// Call it before taking the configuration, so that no reload falls between the two.
    pub fn begin(trust: &Arc<Trust>) -> Self {
        Self { trust: trust.clone(), reloads: trust.reloads.load(Ordering::Acquire), opened: UnixTime::now() }
    }

    /// Dates are judged as of the opening: a reload must not end what would have lasted without it.
    pub fn check(&mut self, chain: &[CertificateDer<'_>]) -> Result<(), rustls::Error> {
        let reloads = self.trust.reloads.load(Ordering::Acquire);
        if reloads != self.reloads {
            let (own, intermediates) = chain.split_first().ok_or(rustls::Error::NoCertificatesPresented)?;
            self.trust.current().authorities.verify_client_cert(own, intermediates, self.opened)?;
            self.reloads = reloads;
        }
        Ok(())
    }
}
