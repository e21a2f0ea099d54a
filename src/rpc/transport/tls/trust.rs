//! What the files held when they were last good. They are not while a renewal is half written, nor after
//! the host has given up the right to read its key.
//!
//! A server reads them again when told to. A client does so for each connection, so renewing them is enough.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crossbeam::channel::bounded;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;

use super::files::{Contents, TlsFiles};
use crate::Result;
use crate::sys::{self, locked, log_later};

#[derive(Debug)]
pub struct Trust {
    /// Locked through a reload, so that older contents never follow newer ones.
    files: Mutex<TlsFiles>,
    contents: Mutex<Arc<Contents>>,
    reloads: AtomicU64,
    is_refreshing: AtomicBool,
    is_failing: AtomicBool,
}

impl Trust {
    pub fn read(files: TlsFiles) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            contents: Mutex::new(Arc::new(files.read()?)),
            files: Mutex::new(files),
            reloads: 0.into(),
            is_refreshing: false.into(),
            is_failing: false.into(),
        }))
    }

    pub fn contents(&self) -> Arc<Contents> {
        locked(&self.contents).clone()
    }

    pub fn reload(&self) -> Result<()> {
        let files = locked(&self.files);
        let contents = Arc::new(files.read_again()?);
        // The old ones are freed after the lock.
        let _old = std::mem::replace(&mut *locked(&self.contents), contents);
        self.reloads.fetch_add(1, Ordering::Release);
        Ok(())
    }

    /// A client's reload. The caller holds its mutex, so a file system that hangs must keep another thread.
    pub fn refresh(self: &Arc<Self>, patience: Duration) {
        if self.is_refreshing.swap(true, Ordering::Acquire) {
            return;
        }
        let (trust, (reading, done)) = (self.clone(), bounded::<()>(0));
        let read = move || {
            let outcome = trust.reload();
            let was_failing = trust.is_failing.swap(outcome.is_err(), Ordering::Relaxed);
            if let (Err(error), false) = (outcome, was_failing) {
                log_later!(Warn, "{error}; going on with what was read before");
            }
            trust.is_refreshing.store(false, Ordering::Release);
            drop(reading);
        };
        match sys::spawn("yfs-tls-files", read) {
            Ok(_) => _ = done.recv_timeout(patience),
            Err(_) => self.is_refreshing.store(false, Ordering::Release),
        }
    }
}

/// A server's check of one connection, made again at its next use after a reload. So a reload is no long job.
#[derive(Debug)]
pub struct Recheck {
    trust: Arc<Trust>,
    reloads: u64,
    opened: UnixTime,
}

impl Recheck {
    /// Call it before taking the contents, so that no reload falls between the two.
    pub fn begin(trust: &Arc<Trust>) -> Self {
        Self { trust: trust.clone(), reloads: trust.reloads.load(Ordering::Acquire), opened: UnixTime::now() }
    }

    /// Dates are judged as of the opening: a reload must not end what would have lasted without it.
    pub fn check(&mut self, chain: &[CertificateDer<'_>]) -> Result<(), rustls::Error> {
        let reloads = self.trust.reloads.load(Ordering::Acquire);
        if reloads != self.reloads {
            let (own, intermediates) = chain.split_first().ok_or(rustls::Error::NoCertificatesPresented)?;
            self.trust.contents().authorities.verify_client_cert(own, intermediates, self.opened)?;
            self.reloads = reloads;
        }
        Ok(())
    }
}
