//! A lock server's options, and the store that they choose.

use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::Duration;

use crate::lock::server::access::{self, Access};
use crate::lock::server::default_state;
use crate::lock::server::manager::LocalFolder;
use crate::lock::server::store::directory::{ChosenBy, Directory};
#[cfg(feature = "etcd")]
use crate::lock::server::store::etcd::{Etcd, EtcdSettings};
use crate::lock::server::store::local;
use crate::lock::server::store::writer::{self, Store};
use crate::lock::server::store::{Reporter, Snapshot, StoreEvent};
use crate::rpc::transport::address::Options;
use crate::sys::Time;
use crate::{ErrorKind, Result, rpc};

pub struct Settings {
    pub storage: Storage,
    pub access: Access,
    pub access_file: Option<PathBuf>,
    pub local: Option<LocalFolder>,
}

impl Settings {
    pub fn from_options(options: &mut Options) -> Result<Self> {
        let storage = Storage::from_options(options)?;
        let access_file = options.path("access");
        let rules = access_file.as_deref().map(access::file::read).transpose()?.unwrap_or_default();
        Ok(Self { storage, access: Access::new(options, rules)?, access_file, local: None })
    }
}

pub enum Storage {
    /// A directory that is named after the server's address.
    Default,
    Nothing,
    Directory(PathBuf),
    Local(PathBuf),
    #[cfg(feature = "etcd")]
    Etcd(Box<EtcdSettings>),
}

impl Storage {
    fn from_options(options: &mut Options) -> Result<Self> {
        let invalid = |cause: &str| Err(ErrorKind::Invalid.because(cause.to_owned()));
        let keeps_nothing = options.switch("no_state")?.unwrap_or(false);
        match (options.path("state"), Self::in_etcd(options)?) {
            (None, None) if keeps_nothing => Ok(Self::Nothing),
            _ if keeps_nothing => invalid("the option \"no_state\" cannot go with \"state\" or \"etcd\""),
            (None, etcd) => Ok(etcd.unwrap_or(Self::Default)),
            (Some(_), Some(_)) => invalid("give the option \"state\" or \"etcd\", not both"),
            (Some(path), None) if path.as_os_str().is_empty() => {
                invalid("option \"state\" needs a directory")
            }
            (Some(path), None) => Ok(Self::Directory(path)),
        }
    }

    #[cfg(feature = "etcd")]
    fn in_etcd(options: &mut Options) -> Result<Option<Self>> {
        Ok(EtcdSettings::from_options(options)?.map(|settings| Self::Etcd(Box::new(settings))))
    }

    #[cfg(not(feature = "etcd"))]
    fn in_etcd(options: &mut Options) -> Result<Option<Self>> {
        match options.refuse_without_feature("etcd", "etcd") {
            Ok(()) => Ok(None),
            Err(error) => Err(error.kind().because(format!("{error}; build it with `make FEATURES=etcd`"))),
        }
    }

    /// The lab's way of working needs a restarted server to be empty, so only a store that was
    /// asked for keeps the locks of its clients.
    pub fn pins_for_classic_clients(&self) -> bool {
        !matches!(self, Self::Default)
    }

    /// Starts the store's thread, if there is a store.
    pub fn start(
        &self,
        reporter: &Reporter,
        rpc: &rpc::Server,
        max_lease: Option<Duration>,
    ) -> Result<Option<JoinHandle<()>>> {
        let store: Box<dyn Store> = match self {
            // No client will look for the next server at a port that the kernel chose.
            Self::Default if !rpc.is_on_any_port() => {
                Box::new(default_state::open(rpc.endpoint(), max_lease)?)
            }
            Self::Default | Self::Nothing => {
                reporter.report(StoreEvent::ServeUntil(Time::NEVER));
                reporter.report(StoreEvent::TermBegan(None));
                return Ok(None);
            }
            Self::Directory(path) => {
                Box::new(Directory::open(path, ChosenBy::Operator, Snapshot::default())?)
            }
            Self::Local(path) => Box::new(local::open(path)?),
            #[cfg(feature = "etcd")]
            Self::Etcd(settings) => Box::new(Etcd::open(settings, &rpc.address(), reporter)?),
        };
        writer::start(store, reporter).map(Some)
    }
}

#[cfg(all(test, not(feature = "etcd")))]
mod tests {
    #[test]
    fn a_build_without_etcd_says_how_to_get_it() {
        let refusal = crate::lock::Server::listen("0?advertise=a:1&etcd=http://127.0.0.1:1").err().unwrap();
        assert!(refusal.to_string().contains("make FEATURES=etcd"), "{refusal}");
    }
}
