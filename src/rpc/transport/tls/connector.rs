//! A client's end. It reads its files again for each connection, so that renewing them is enough.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam::channel::bounded;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::version::TLS13;
use rustls::{ClientConfig, ClientConnection};

use super::files::{Contents, Files, cannot_configure};
use super::session::TlsSession;
use super::stack::with_ample_stack;
use crate::Result;
use crate::sys::{self, locked, log_later};

pub struct Connector {
    latest: Arc<LatestContents>,
    server_name: ServerName<'static>,
    patience: Duration,
}

impl Connector {
    pub(super) fn new(
        latest: Arc<LatestContents>,
        server_name: ServerName<'static>,
        patience: Duration,
    ) -> Self {
        Self { latest, server_name, patience }
    }

    pub fn session(&self) -> io::Result<TlsSession> {
        self.latest.refresh(self.patience);
        with_ample_stack(|| {
            let config = configure(&self.latest.get()).map_err(io::Error::other)?;
            let connection = ClientConnection::new(Arc::new(config), self.server_name.clone());
            Ok(TlsSession::new(connection.map_err(io::Error::other)?.into(), None))
        })
    }
}

fn configure(contents: &Contents) -> Result<ClientConfig> {
    let Contents { provider, own, authorities, .. } = contents;
    let mut config = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])
        .map_err(cannot_configure)?
        .dangerous()
        .with_custom_certificate_verifier(authorities.clone())
        .with_client_cert_resolver(own.clone());
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// What the files held when they were last good. They are not while a renewal is half written, nor
/// after the host has given up the right to read its key.
#[derive(Debug)]
pub struct LatestContents {
    files: Files,
    contents: Mutex<Arc<Contents>>,
    is_being_read: AtomicBool,
    is_failing: AtomicBool,
}

impl LatestContents {
    pub fn read(files: Files) -> Result<Self> {
        let contents = Mutex::new(Arc::new(files.read()?));
        Ok(Self { files, contents, is_being_read: false.into(), is_failing: false.into() })
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    pub fn get(&self) -> Arc<Contents> {
        locked(&self.contents).clone()
    }

    /// The caller holds its client's mutex, so a file system that hangs must keep another thread.
    fn refresh(self: &Arc<Self>, patience: Duration) {
        if self.is_being_read.swap(true, Ordering::Acquire) {
            return;
        }
        let (latest, (reading, done)) = (self.clone(), bounded::<()>(0));
        let read = move || {
            latest.read_again();
            drop(reading);
        };
        match sys::spawn("yfs-tls-files", read) {
            Ok(_) => _ = done.recv_timeout(patience),
            Err(_) => self.is_being_read.store(false, Ordering::Release),
        }
    }

    fn read_again(&self) {
        let outcome = self.files.read_again();
        let was_failing = self.is_failing.swap(outcome.is_err(), Ordering::Relaxed);
        match outcome {
            Ok(contents) => *locked(&self.contents) = Arc::new(contents),
            Err(_) if was_failing => {}
            Err(error) => log_later!(Warn, "{error}; going on with what was read before"),
        }
        self.is_being_read.store(false, Ordering::Release);
    }
}
