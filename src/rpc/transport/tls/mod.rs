//! Mutual TLS 1.3: the certificate files, and the configuration of each end.

mod refusal;
mod session;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection};

pub use self::refusal::BUSY_ALERT;
pub use self::session::Session;
use self::session::with_ample_stack;
use super::address::{Endpoint, Options};
use crate::limits::{MAX_CERTIFICATE_CHAIN_BYTES, MAX_PEM_FILE_BYTES};
use crate::{Error, ErrorKind, Result};

/// What one end shows, and whom it trusts.
#[derive(Clone, Debug)]
pub struct Credentials {
    provider: Arc<CryptoProvider>,
    own: Arc<SingleCertAndKey>,
    authorities: Arc<RootCertStore>,
    server_name: Option<ServerName<'static>>,
}

impl Credentials {
    pub fn from_options(options: &mut Options) -> Result<Option<Self>> {
        let files = ["tls_cert", "tls_key", "tls_ca"].map(|option| options.path(option));
        let server_name = options.parsed("tls_name", "a host name or an IP address", |name| {
            ServerName::try_from(name.to_owned()).ok()
        })?;
        match files {
            [Some(certificate), Some(key), Some(authorities)] => {
                with_ample_stack(|| Self::load(&certificate, &key, &authorities, server_name)).map(Some)
            }
            [None, None, None] if server_name.is_none() => Ok(None),
            _ => Err(ErrorKind::Invalid.because("TLS needs all three of tls_cert, tls_key and tls_ca")),
        }
    }

    fn load(
        certificate: &Path,
        key: &Path,
        authorities: &Path,
        server_name: Option<ServerName<'static>>,
    ) -> Result<Self> {
        // rustls marks ring for its lack of post-quantum key exchange, which `docs/tls.md` states.
        #[allow(deprecated)]
        let provider = Arc::new(ring::default_provider());
        let chain: Vec<CertificateDer<'_>> = read_pem(certificate, "certificate")?.1;
        if chain.iter().map(|link| link.len()).sum::<usize>() > MAX_CERTIFICATE_CHAIN_BYTES {
            return Err(unusable(
                certificate,
                format!("its chain is over {MAX_CERTIFICATE_CHAIN_BYTES} bytes"),
            ));
        }
        let secret = read_pem::<PrivateKeyDer<'_>>(key, "unencrypted private key")?.1.remove(0);
        let own = CertifiedKey::from_der(chain, secret, &provider).map_err(|cause| match cause {
            rustls::Error::InconsistentKeys(_) => {
                unusable(key, format!("it is not the key of {certificate:?}"))
            }
            rustls::Error::InvalidCertificate(_) => unusable(certificate, cause),
            _ => unusable(key, cause),
        })?;
        let mut roots = RootCertStore::empty();
        for authority in read_pem(authorities, "certificate")?.1 {
            roots.add(authority).map_err(|cause| unusable(authorities, cause))?;
        }
        Ok(Self { provider, own: Arc::new(own.into()), authorities: Arc::new(roots), server_name })
    }

    pub fn connector(&self, endpoint: &Endpoint) -> Result<Connector> {
        let server_name = self.server_name.clone().or_else(|| match endpoint {
            Endpoint::Tcp { host, .. } => ServerName::try_from(host.clone()).ok(),
            Endpoint::Unix(_) => None,
        });
        let server_name = server_name.ok_or_else(|| {
            ErrorKind::Invalid
                .because(format!("TLS to {endpoint} needs tls_name, the name in its certificate"))
        })?;
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(cannot_configure)?
            .with_root_certificates(self.authorities.clone())
            .with_client_cert_resolver(self.own.clone());
        config.resumption = Resumption::disabled();
        Ok(Connector { config: Arc::new(config), server_name })
    }

    pub fn acceptor(&self) -> Result<Acceptor> {
        if self.server_name.is_some() {
            return Err(ErrorKind::Invalid.because("option \"tls_name\" is for clients"));
        }
        let verifier =
            WebPkiClientVerifier::builder_with_provider(self.authorities.clone(), self.provider.clone())
                .clear_root_hint_subjects()
                .build()
                .map_err(cannot_configure)?;
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(cannot_configure)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(self.own.clone());
        // A resumed connection would skip the check of the certificate's dates.
        config.send_tls13_tickets = 0;
        Ok(Acceptor(Arc::new(config)))
    }
}

pub struct Connector {
    config: Arc<ClientConfig>,
    server_name: ServerName<'static>,
}

impl Connector {
    pub fn session(&self) -> std::io::Result<Session> {
        with_ample_stack(|| {
            let connection = ClientConnection::new(self.config.clone(), self.server_name.clone());
            Ok(Session::new(connection.map_err(std::io::Error::other)?.into()))
        })
    }
}

pub struct Acceptor(Arc<ServerConfig>);

impl Acceptor {
    pub fn session(&self) -> std::io::Result<Session> {
        Ok(Session::new(ServerConnection::new(self.0.clone()).map_err(std::io::Error::other)?.into()))
    }
}

/// A PEM file's text, and its sections of one kind, of which there is at least one.
pub fn read_pem<T: PemObject>(path: &Path, kind: &str) -> Result<(String, Vec<T>)> {
    let mut text = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_PEM_FILE_BYTES as u64 + 1).read_to_end(&mut text))
        .map_err(|cause| unusable(path, cause))?;
    if text.len() > MAX_PEM_FILE_BYTES {
        return Err(unusable(path, format!("it is over {MAX_PEM_FILE_BYTES} bytes")));
    }
    // Joining files leaves a byte order mark in the middle too, where it would hide a section.
    let text = String::from_utf8_lossy(&text).replace('\u{feff}', "");
    match T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(sections) if sections.is_empty() => Err(unusable(path, format!("it holds no {kind} in PEM form"))),
        Ok(sections) => Ok((text, sections)),
        Err(cause) => Err(unusable(path, format!("its PEM is damaged: {cause}"))),
    }
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    ErrorKind::Invalid.because(format!("cannot use {path:?} for TLS: {cause}"))
}

fn cannot_configure(cause: impl std::fmt::Display) -> Error {
    ErrorKind::Internal.because(format!("cannot set up TLS: {cause}"))
}
