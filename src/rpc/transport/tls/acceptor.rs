//! A server's end, which reads its files again when told to.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use rustls::ServerConnection;

use super::files::{Contents, Files};
use super::session::TlsSession;
use super::trust::{Admission, Configuration, Trust};
use crate::Result;
use crate::sys::locked;

/// Its clones share one configuration.
#[derive(Clone)]
pub struct Acceptor {
    /// Locked through a reload, so that older contents never follow newer ones.
    files: Arc<Mutex<Files>>,
    trust: Arc<Trust>,
}

impl Acceptor {
    pub(super) fn new(files: Files, contents: &Contents) -> Result<Self> {
        let trust = Arc::new(Trust::new(Configuration::new(contents)?));
        Ok(Self { files: Arc::new(Mutex::new(files)), trust })
    }

    pub fn session(&self) -> io::Result<TlsSession> {
        let admission = Admission::begin(&self.trust);
        let connection = ServerConnection::new(self.trust.current().server).map_err(io::Error::other)?;
        Ok(TlsSession::new(connection.into(), Some(admission)))
    }

    pub fn reload(&self) -> Result<()> {
        let files = locked(&self.files);
        self.trust.replace(Configuration::new(&files.read_again()?)?);
        Ok(())
    }

    pub fn expires(&self) -> Option<SystemTime> {
        self.trust.current().expires
    }
}
