//! The certificate files, and what was read from them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use webpki::{EndEntityCert, KeyUsage};

use super::authorities::Authorities;
use super::refusal::KEY_KINDS;
use super::with_ample_stack;
use crate::limits::{MAX_CERTIFICATE_CHAIN_BYTES, MAX_PEM_FILE_BYTES};
use crate::rpc::transport::setting_file;
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub authorities: PathBuf,
    pub revocations: Option<PathBuf>,
}

/// What one end shows, and whom it trusts.
#[derive(Debug)]
pub struct Contents {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
    /// When the first certificate of its own chain expires.
    pub expires: Option<SystemTime>,
    pub authorities: Arc<Authorities>,
}

impl TlsFiles {
    pub fn read(&self) -> Result<Contents> {
        with_ample_stack(|| self.parse())
    }

    pub fn read_again(&self) -> Result<Contents> {
        for path in [&self.certificate, &self.key, &self.authorities].into_iter().chain(&self.revocations) {
            setting_file::check_rereadable(path).map_err(|cause| unusable(path, cause))?;
        }
        self.read()
    }

    fn parse(&self) -> Result<Contents> {
        let Self { certificate, key, authorities, revocations } = self;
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
        let expires = chain.iter().filter_map(expiry).min();
        let secret = read_pem::<PrivateKeyDer<'_>>(key, "unencrypted private key")?.1.remove(0);
        let own = CertifiedKey::from_der(chain, secret, &provider).map_err(|cause| match cause {
            rustls::Error::InconsistentKeys(_) => {
                unusable(key, format!("it is not the key of {certificate:?}"))
            }
            rustls::Error::InvalidCertificate(_) => unusable(certificate, cause),
            _ => unusable(key, format!("it is damaged, or is none of {KEY_KINDS}")),
        })?;
        let mut roots = RootCertStore::empty();
        for authority in read_pem(authorities, "certificate")?.1 {
            roots.add(authority).map_err(|cause| unusable(authorities, cause))?;
        }
        let lists = match revocations {
            Some(path) => read_pem(path, "revocation list")?.1,
            None => Vec::new(),
        };
        let trusted = Authorities::new(roots, &lists, &provider)
            .map_err(|cause| unusable(revocations.as_ref().unwrap_or(authorities), cause))?;
        Contents::new(provider, Arc::new(own.into()), Arc::new(trusted), expires)
            .map_err(|cause| ErrorKind::Internal.because(format!("cannot set up TLS: {cause}")))
    }
}

impl Contents {
    fn new(
        provider: Arc<CryptoProvider>,
        own: Arc<SingleCertAndKey>,
        authorities: Arc<Authorities>,
        expires: Option<SystemTime>,
    ) -> Result<Self, rustls::Error> {
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(authorities.clone())
            .with_client_cert_resolver(own.clone());
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(authorities.clone())
            .with_cert_resolver(own);
        // A resumed connection would skip the check of the certificate's dates.
        client.resumption = Resumption::disabled();
        server.send_tls13_tickets = 0;
        Ok(Self { client: Arc::new(client), server: Arc::new(server), expires, authorities })
    }
}

/// webpki gives the date only as its reason for refusing the certificate at the end of time.
fn expiry(certificate: &CertificateDer<'_>) -> Option<SystemTime> {
    let (certificate, never) = (EndEntityCert::try_from(certificate).ok()?, Duration::from_secs(u64::MAX));
    let never = UnixTime::since_unix_epoch(never);
    match certificate.verify_for_usage(&[], &[], &[], never, KeyUsage::server_auth(), None, None) {
        Err(webpki::Error::CertExpired { not_after, .. }) => {
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(not_after.as_secs()))
        }
        _ => None,
    }
}

/// A PEM file's text, and its sections of one kind, of which there is at least one.
pub fn read_pem<T: PemObject>(path: &Path, kind: &str) -> Result<(String, Vec<T>)> {
    let text = setting_file::read(path, MAX_PEM_FILE_BYTES).map_err(|cause| unusable(path, cause))?;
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
