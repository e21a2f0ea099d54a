//! The lock server's options for etcd.

use std::net::SocketAddr;

use super::layout::Layout;
use super::login::Login;
use super::members::Members;
use crate::rpc::transport::address::{Endpoint, Options};
use crate::{Error, ErrorKind, Result};

const DEFAULT_PREFIX: &str = "/yfs";

pub struct EtcdSettings {
    urls: Vec<String>,
    prefix: String,
    login: Login,
    advertise: Option<Endpoint>,
}

impl EtcdSettings {
    /// `None` without the option `etcd`.
    pub fn from_options(options: &mut Options) -> Result<Option<Self>> {
        let urls =
            options.bytes("etcd").map(|list| parse_urls(&String::from_utf8_lossy(&list))).transpose()?;
        let prefix = options.parsed("etcd_prefix", "a key prefix such as /yfs", |text| {
            (!text.is_empty()).then(|| text.to_owned())
        })?;
        let advertise =
            options.parsed("advertise", "HOST:PORT or unix:PATH", |text| Endpoint::parse(text).ok())?;
        let login = Login::from_options(options)?;
        let has_tls = login.tls().is_some();
        let Some(urls) = urls else {
            let stray =
                prefix.is_some() || advertise.is_some() || has_tls || login.user_and_password().is_some();
            return if stray {
                Err(invalid("the options \"advertise\" and \"etcd_...\" need the option \"etcd\""))
            } else {
                Ok(None)
            };
        };
        if let Some(url) = urls.iter().find(|url| url.starts_with("https:") != has_tls) {
            return Err(invalid(&format!(
                "cannot use etcd at {url:?}: https and the option \"etcd_ca\" go together"
            )));
        }
        Ok(Some(Self { urls, prefix: prefix.unwrap_or_else(|| DEFAULT_PREFIX.into()), login, advertise }))
    }

    pub(super) fn members(&self) -> Result<Members> {
        Members::new(&self.urls, self.login.clone())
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

fn parse_urls(list: &str) -> Result<Vec<String>> {
    // Before anything that would quote the list. On a command line, every user could read it.
    if list.contains('@') {
        return Err(invalid(
            "a URL in option \"etcd\" cannot hold a user or a password; give \"etcd_user\" and \"etcd_password_file\"",
        ));
    }
    let parse = |url: &str| {
        let host = url.strip_prefix("http://").or(url.strip_prefix("https://"))?;
        (!host.is_empty()).then(|| url.to_owned())
    };
    let urls: Option<_> = list.split(',').map(str::trim).map(parse).collect();
    urls.ok_or_else(|| {
        invalid(&format!("option \"etcd\" takes URLs such as http://a:2379,http://b:2379, not {list:?}"))
    })
}

fn invalid(cause: &str) -> Error {
    ErrorKind::Invalid.because(cause)
}
