//! How this server proves itself to etcd, and checks it: certificates and a password.

use std::path::{Path, PathBuf};

use etcd_client::{Certificate, Identity, TlsOptions};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::limits::MAX_PASSWORD_FILE_BYTES;
use crate::rpc::transport::address::Options;
use crate::rpc::transport::setting_file;
use crate::rpc::transport::tls::read_pem;
use crate::sys::log_later;
use crate::{ErrorKind, Result};

/// It has no `Debug`, so that no secret finds its way into a log.
#[derive(Clone)]
pub struct Login {
    files: Files,
    tls: Option<TlsOptions>,
    user_and_password: Option<(String, String)>,
    is_failing: bool,
}

#[derive(Clone)]
struct Files {
    authorities: Option<PathBuf>,
    chain_and_key: Option<(PathBuf, PathBuf)>,
    user_and_password: Option<(String, PathBuf)>,
}

impl Files {
    fn check_rereadable(&self) -> Result<()> {
        let own = self.chain_and_key.iter().flat_map(|(chain, key)| [chain, key]);
        let password = self.user_and_password.iter().map(|(_, path)| path);
        for path in self.authorities.iter().chain(own).chain(password) {
            setting_file::check_rereadable(path).map_err(|cause| {
                ErrorKind::Invalid.because(format!("cannot use {path:?} for etcd: {cause}"))
            })?;
        }
        Ok(())
    }
}

impl Login {
    pub fn from_options(options: &mut Options) -> Result<Self> {
        let invalid = |cause| Err(ErrorKind::Invalid.because(cause));
        let [authorities, chain, key, password] =
            ["etcd_ca", "etcd_cert", "etcd_key", "etcd_password_file"].map(|option| options.path(option));
        let user = options.parsed("etcd_user", "a name", |name| Some(name.to_owned()))?;
        if chain.is_some() != key.is_some() || (chain.is_some() && authorities.is_none()) {
            return invalid("the options \"etcd_cert\" and \"etcd_key\" go together, and need \"etcd_ca\"");
        }
        // etcdctl takes NAME:PASSWORD, so the value must not be shown.
        if user.as_ref().is_some_and(|user| user.is_empty() || user.contains(':')) {
            return invalid(
                "option \"etcd_user\" takes only a name; give the password in \"etcd_password_file\"",
            );
        }
        if user.is_some() != password.is_some() {
            return invalid("the options \"etcd_user\" and \"etcd_password_file\" go together");
        }
        Self::read(Files {
            authorities,
            chain_and_key: chain.zip(key),
            user_and_password: user.zip(password),
        })
    }

    fn read(files: Files) -> Result<Self> {
        let certificates = |path| read_pem::<CertificateDer<'_>>(path, "certificate").map(|(text, _)| text);
        let mut tls = None;
        if let Some(authorities) = &files.authorities {
            let mut options =
                TlsOptions::new().ca_certificate(Certificate::from_pem(certificates(authorities)?));
            if let Some((chain, key)) = &files.chain_and_key {
                let (key, _) = read_pem::<PrivateKeyDer<'_>>(key, "unencrypted private key")?;
                options = options.identity(Identity::from_pem(certificates(chain)?, key));
            }
            tls = Some(options);
        }
        let user_and_password = match &files.user_and_password {
            Some((user, path)) => Some((user.clone(), read_password(path)?)),
            None => None,
        };
        Ok(Self { files, tls, user_and_password, is_failing: false })
    }

    /// Takes up a renewed certificate or a new password. What cannot be read stays as it was.
    pub fn read_again(&mut self) {
        match self.files.check_rereadable().and_then(|()| Self::read(self.files.clone())) {
            Ok(login) => *self = login,
            Err(_) if self.is_failing => {}
            Err(error) => {
                log_later!(Warn, "{error}; going on with what was read before");
                self.is_failing = true;
            }
        }
    }

    pub fn tls(&self) -> Option<&TlsOptions> {
        self.tls.as_ref()
    }

    pub fn user_and_password(&self) -> Option<&(String, String)> {
        self.user_and_password.as_ref()
    }
}

fn read_password(path: &Path) -> Result<String> {
    // Not by its path, which may be the password itself, given by mistake.
    let unusable = |cause: &dyn std::fmt::Display| {
        ErrorKind::Invalid.because(format!("cannot use the file of option \"etcd_password_file\": {cause}"))
    };
    let bytes = setting_file::read(path, MAX_PASSWORD_FILE_BYTES).map_err(|cause| unusable(&cause))?;
    let text = str::from_utf8(&bytes).unwrap_or_default();
    let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    if password.is_empty() || password.contains(['\r', '\n', '\0']) {
        return Err(unusable(&"it must hold the password alone, on one line of UTF-8"));
    }
    Ok(password.into())
}
