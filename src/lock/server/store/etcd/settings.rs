//! The lock server's options for etcd.

use std::net::SocketAddr;
use std::path::Path;

use etcd_client::{Certificate, Identity, TlsOptions};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::layout::Layout;
use super::members::Members;
use crate::rpc::transport::address::{Endpoint, Options};
use crate::rpc::transport::tls::read_pem;
use crate::{Error, ErrorKind, Result};

const DEFAULT_PREFIX: &str = "/yfs";

pub struct Settings {
    urls: Vec<String>,
    prefix: String,
    tls: Option<TlsOptions>,
    advertise: Option<Endpoint>,
}

impl Settings {
    /// `None` without the option `etcd`.
    pub fn from_options(options: &mut Options) -> Result<Option<Self>> {
        let urls = options.parsed("etcd", "URLs such as http://a:2379,http://b:2379", parse_urls)?;
        let prefix = options.parsed("etcd_prefix", "a key prefix such as /yfs", |text| {
            (!text.is_empty()).then(|| text.to_owned())
        })?;
        let advertise =
            options.parsed("advertise", "HOST:PORT or unix:PATH", |text| Endpoint::parse(text).ok())?;
        let tls = tls_from(options)?;
        let Some(urls) = urls else {
            let stray = prefix.is_some() || advertise.is_some() || tls.is_some();
            return if stray {
                Err(invalid("the options \"advertise\" and \"etcd_...\" need the option \"etcd\""))
            } else {
                Ok(None)
            };
        };
        if let Some(url) = urls.iter().find(|url| url.starts_with("https:") != tls.is_some()) {
            return Err(invalid(&format!(
                "cannot use etcd at {url:?}: https and the option \"etcd_ca\" go together"
            )));
        }
        Ok(Some(Self { urls, prefix: prefix.unwrap_or_else(|| DEFAULT_PREFIX.into()), tls, advertise }))
    }

    pub(super) fn members(&self) -> Result<Members> {
        Members::new(&self.urls, self.tls.clone())
    }

    pub(super) fn layout(&self) -> Layout {
        Layout::new(&self.prefix)
    }

    /// The address that standbys give to clients while this server is the active one.
    pub(super) fn advertised(&self, listening: &str) -> Result<String> {
        let address = self.advertise.as_ref().map_or_else(|| listening.into(), Endpoint::to_string);
        if address.parse().is_ok_and(|address: SocketAddr| address.ip().is_unspecified()) {
            return Err(invalid(&format!(
                "clients cannot be sent to {address}; give this server's HOST:PORT as the option \"advertise\""
            )));
        }
        Ok(address)
    }
}

fn parse_urls(list: &str) -> Option<Vec<String>> {
    let parse = |url: &str| {
        let host = url.strip_prefix("http://").or(url.strip_prefix("https://"))?;
        (!host.is_empty()).then(|| url.to_owned())
    };
    list.split(',').map(str::trim).map(parse).collect()
}

fn tls_from(options: &mut Options) -> Result<Option<TlsOptions>> {
    let certificates =
        |path: &Path| read_pem::<CertificateDer<'_>>(path, "certificate").map(|(text, _)| text);
    let trusting = |path: &Path| {
        certificates(path).map(|text| TlsOptions::new().ca_certificate(Certificate::from_pem(text)))
    };
    match ["etcd_ca", "etcd_cert", "etcd_key"].map(|option| options.path(option)) {
        [None, None, None] => Ok(None),
        [Some(authorities), None, None] => trusting(&authorities).map(Some),
        [Some(authorities), Some(chain), Some(key)] => {
            let (key, _) = read_pem::<PrivateKeyDer<'_>>(&key, "unencrypted private key")?;
            Ok(Some(trusting(&authorities)?.identity(Identity::from_pem(certificates(&chain)?, key))))
        }
        _ => Err(invalid("the options \"etcd_cert\" and \"etcd_key\" go together, and need \"etcd_ca\"")),
    }
}

fn invalid(cause: &str) -> Error {
    ErrorKind::Invalid.because(cause)
}
