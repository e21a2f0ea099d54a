//! Mutual TLS 1.3: the options, and the two ends that are made from them.

mod authorities;
mod files;
mod refusal;
mod session;
mod trust;

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::pki_types::ServerName;
use rustls::{ClientConnection, ServerConnection};

use self::files::TlsFiles;
#[cfg(feature = "etcd")]
pub use self::files::read_pem;
pub use self::refusal::BUSY_ALERT;
pub use self::session::TlsSession;
use self::trust::{Recheck, Trust};
use super::address::{Endpoint, Options};
use crate::{ErrorKind, Result};

/// What one end shows, and whom it trusts. Its clones share what they read.
#[derive(Clone, Debug)]
pub struct Credentials {
    trust: Arc<Trust>,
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
                let trust = Trust::read(TlsFiles { certificate, key, authorities, revocations })?;
                Ok(Some(Self { trust, server_name }))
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
        Ok(Connector { trust: self.trust.clone(), server_name, patience })
    }

    pub fn acceptor(&self) -> Result<Acceptor> {
        if self.server_name.is_some() {
            return Err(ErrorKind::Invalid.because("option \"tls_name\" is for clients"));
        }
        Ok(Acceptor(self.trust.clone()))
    }
}

/// A client's end.
pub struct Connector {
    trust: Arc<Trust>,
    server_name: ServerName<'static>,
    patience: Duration,
}

impl Connector {
    pub fn session(&self) -> io::Result<TlsSession> {
        self.trust.refresh(self.patience);
        with_ample_stack(|| {
            let connection =
                ClientConnection::new(self.trust.contents().client.clone(), self.server_name.clone());
            Ok(TlsSession::new(connection.map_err(io::Error::other)?.into(), None))
        })
    }
}

/// A server's end.
#[derive(Clone)]
pub struct Acceptor(Arc<Trust>);

impl Acceptor {
    pub fn session(&self) -> io::Result<TlsSession> {
        let recheck = Recheck::begin(&self.0);
        let connection = ServerConnection::new(self.0.contents().server.clone()).map_err(io::Error::other)?;
        Ok(TlsSession::new(connection.into(), Some(recheck)))
    }

    pub fn reload(&self) -> Result<()> {
        self.0.reload()
    }

    pub fn expires(&self) -> Option<SystemTime> {
        self.0.contents().expires
    }
}

/// Key and handshake code needs more than the 32 KiB stacks that lab programs call from.
fn with_ample_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(256 << 10, 512 << 10, work)
}
