//! Mutual TLS 1.3: the options, and the two ends that are made from them.

mod acceptor;
mod authorities;
mod connector;
mod files;
mod refusal;
mod session;
mod stack;
mod trust;

use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;

pub use self::acceptor::Acceptor;
pub use self::connector::Connector;
use self::connector::LatestContents;
use self::files::Files;
#[cfg(feature = "etcd")]
pub use self::files::read_pem;
pub use self::refusal::BUSY_ALERT;
pub use self::session::TlsSession;
use super::address::{Endpoint, Options};
use crate::{ErrorKind, Result};

/// What one end shows, and whom it trusts. Its clones share what they read.
#[derive(Clone, Debug)]
pub struct Credentials {
    latest: Arc<LatestContents>,
    server_name: Option<ServerName<'static>>,
}

impl Credentials {
    pub fn from_options(options: &mut Options) -> Result<Option<Self>> {
        let paths = ["tls_cert", "tls_key", "tls_ca", "tls_crl"].map(|option| options.path(option));
        let server_name = options.parsed("tls_name", "a host name or an IP address", |name| {
            ServerName::try_from(name.to_owned()).ok()
        })?;
        match paths {
            [Some(certificate), Some(key), Some(authorities), revocations] => {
                let latest = LatestContents::read(Files { certificate, key, authorities, revocations })?;
                Ok(Some(Self { latest: Arc::new(latest), server_name }))
            }
            [None, None, None, None] if server_name.is_none() => Ok(None),
            _ => Err(ErrorKind::Invalid.because("TLS needs all three of tls_cert, tls_key and tls_ca")),
        }
    }

    pub fn connector(&self, endpoint: &Endpoint, patience: Duration) -> Result<Connector> {
        let server_name = self.server_name.clone().or_else(|| match endpoint {
            Endpoint::Tcp { host, .. } => ServerName::try_from(host.clone()).ok(),
            Endpoint::Unix(_) => None,
        });
        let server_name = server_name.ok_or_else(|| {
            ErrorKind::Invalid
                .because(format!("TLS to {endpoint} needs tls_name, the name in its certificate"))
        })?;
        Ok(Connector::new(self.latest.clone(), server_name, patience))
    }

    pub fn acceptor(&self) -> Result<Acceptor> {
        if self.server_name.is_some() {
            return Err(ErrorKind::Invalid.because("option \"tls_name\" is for clients"));
        }
        Acceptor::new(self.latest.files().clone(), &self.latest.get())
    }
}
