//! The client's part: before each probe, see that the folder has a server.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::folder::{Folder, SOCKET, failure};
use super::program::{self, Environment};
use crate::rpc::transport::address::{Endpoint, Options};
use crate::sys::ReservedStdio;
use crate::{ErrorKind, Result};

const DEFAULT_IDLE: Duration = Duration::from_secs(60);
/// A server that left sooner might never see the client that started it.
const MIN_IDLE: Duration = Duration::from_millis(100);

pub struct Starter {
    /// As it was given.
    path: PathBuf,
    idle: Duration,
    environment: Environment,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    folder: Option<Folder>,
    /// The client has been told that the folder is gone.
    told: bool,
}

impl Starter {
    /// `None` for another kind of address. It touches no file.
    pub fn parse(endpoints: &str, options: &mut Options) -> Result<Option<Self>> {
        let Some(text) = endpoints.strip_prefix("local:") else { return Ok(None) };
        let is_port = |text: &str| text.trim().parse::<u16>().is_ok();
        let bad = |cause| Err(ErrorKind::Invalid.because(format!("bad address {endpoints:?}: {cause}")));
        // That has always been a port of the host called "local".
        if text.split(',').next().is_some_and(is_port) {
            return Ok(None);
        }
        if text.split(',').skip(1).any(|other| other.contains(':') || is_port(other)) {
            return bad("local:DIR cannot be one of several servers");
        }
        if ["tls_ca", "tls_cert", "tls_key"].iter().any(|name| options.has(name)) {
            return bad("local:DIR has no TLS; the folder's permissions say who may use it");
        }
        let path = match options.path("dir") {
            None if !text.is_empty() => text.into(),
            Some(path) if text.is_empty() && !path.as_os_str().is_empty() => path,
            _ => return bad("name one folder, as in local:DIR"),
        };
        let idle = options.parsed("idle", "a time of 100ms or more", |value| {
            humantime::parse_duration(value).ok().filter(|&idle| idle >= MIN_IDLE)
        })?;
        Ok(Some(Self {
            path,
            idle: idle.unwrap_or(DEFAULT_IDLE),
            environment: Environment::read(),
            state: Mutex::default(),
        }))
    }

    /// For the search's list. A probe asks [`Starter::start`] instead.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::Unix(self.path.join(SOCKET))
    }

    /// Starts a server if there is none, and returns where it listens.
    ///
    /// [`ErrorKind::Lost`] says, once, that the folder is gone. Only a client that needs a server
    /// after that makes a new one.
    pub fn start(&self, timeout: Duration) -> Result<Endpoint> {
        let State { folder, told } = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let _stdio = ReservedStdio::new();
        let folder = match folder {
            Some(folder) => folder,
            None => folder.insert(Folder::create(&self.path)?),
        };
        if *told {
            folder.create_again()?;
            *told = false;
        }
        if folder.is_gone() {
            *told = true;
            let cause = format!("the folder {:?} was removed or replaced", folder.path());
            return Err(ErrorKind::Lost.because(cause));
        }
        match folder.is_served() {
            Ok(true) => {}
            // The socket may be a dead server's, from before the folder was shared.
            Err(cause) if cause.kind() != std::io::ErrorKind::PermissionDenied => {
                return Err(failure(folder.path(), cause));
            }
            _ => program::start(&self.environment, folder.path(), self.idle, timeout)?,
        }
        Ok(Endpoint::Unix(folder.socket()))
    }
}
