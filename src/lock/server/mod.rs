//! The lock server's handle.

pub(super) mod access;
mod default_state;
mod lifelines;
pub(super) mod manager;
mod memory;
mod round_robin;
mod service;
mod settings;
pub(super) mod store;
mod table;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{Sender, bounded, unbounded};

use self::access::Rules;
use self::manager::{LocalFolder, Policy};
use self::service::{LockService, Order};
use self::settings::{Settings, Storage};
use self::store::Reporter;
use crate::limits::{LOCK_SERVER_MEMORY_DIVISOR, MAX_LOCK_SERVER_BYTES};
use crate::lock::protocol::report::Metrics;
use crate::rpc::server::Ticker;
use crate::rpc::transport::address::{self, Options};
use crate::rpc::transport::tls::Acceptor;
use crate::sys::{self, Origin};
use crate::{ErrorKind, Result, rpc};

/// The network thread never blocks, so one that takes this long to answer is stuck.
const ORDER_TIMEOUT: Duration = Duration::from_secs(10);

/// A lock server. It serves from its own threads until it is dropped.
///
/// Holders keep their locks through its restart. For that it keeps state: beside a Unix socket, under
/// `~/.local/state/yfs` for a fixed port, and none for port 0. The option `state=DIR` names another
/// folder, and with `no_state=on` a restarted server grants every lock again at once.
///
/// Its other options are `access=FILE`, the rules of
/// `docs/access.md`; `breakers=NAME,NAME`, the only identities that may break locks and evict
/// clients; and `max_lease=TIME`, which refuses a longer lease and `lease=off`.
/// With the cargo feature `etcd`, servers given the same
/// `etcd=URL,URL` stand by for each other; `docs/deployment.md` has the options that go with it.
pub struct Server {
    orders: Sender<Order>,
    ticker: Ticker,
    reporter: Reporter,
    store_thread: Option<JoinHandle<()>>,
    address: String,
    port: Option<u16>,
    origin: Origin,
    tls: Option<Acceptor>,
    /// Locked through a reload, so that older contents never follow newer ones. It has the rules
    /// in force too, so that the network thread is not the one to free them.
    access_file: Mutex<(Option<PathBuf>, Rules)>,
    /// Present unless the RPC server is the caller's. It stops last.
    _own_rpc: Option<rpc::Server>,
}

impl Server {
    /// Listens as [`rpc::Server::listen`] does. The address takes this server's options too.
    pub fn listen(address: &str) -> Result<Self> {
        let (endpoint, mut options) = address::split(address)?;
        let settings = Settings::from_options(&mut options)?;
        let rpc = rpc::Server::listen_with(endpoint, options)?;
        let mut server = Self::start(&rpc, settings)?;
        server._own_rpc = Some(rpc);
        Ok(server)
    }

    /// The server of `local:DIR`, for one who holds the folder's lock.
    pub(super) fn listen_local(folder: &Path, socket: &str, local: LocalFolder) -> Result<Self> {
        let mut options = Options::default();
        let mut settings = Settings::from_options(&mut options)?;
        (settings.storage, settings.local) = (Storage::Local(folder.into()), Some(local));
        let rpc = rpc::Server::listen_with(&format!("unix:{}", folder.join(socket).display()), options)?;
        let mut server = Self::start(&rpc, settings)?;
        server._own_rpc = Some(rpc);
        Ok(server)
    }

    /// Adds the lock procedures to a server of your own; `options` is like `state=DIR`, or empty.
    /// They take the numbers 0x7001 to 0x7005 and 0x7100 to 0x71ff.
    ///
    /// An RPC server takes one lock server in its life.
    pub fn attach(rpc: &rpc::Server, options: &str) -> Result<Self> {
        let mut options = Options::parse(options)?;
        let settings = Settings::from_options(&mut options)?;
        options.finish()?;
        Self::start(rpc, settings)
    }

    fn start(rpc: &rpc::Server, settings: Settings) -> Result<Self> {
        let mut server = None;
        rpc.attach(|ticker| {
            let (orders, inbox) = unbounded();
            let waker = ticker.clone();
            let (reporter, store_events) = Reporter::new(move || waker.tick());
            let (rules, max_lease) = (settings.access.rules().clone(), settings.access.max_lease());
            let memory_limit = MAX_LOCK_SERVER_BYTES.min(sys::memory_room() / LOCK_SERVER_MEMORY_DIVISOR);
            log::debug!("locks, values and waiters may take {} MiB", memory_limit >> 20);
            let pins_for_classic_clients = settings.storage.pins_for_classic_clients();
            let policy = Policy { pins_for_classic_clients, memory_limit };
            let service = LockService::new(store_events, inbox, settings.access, policy, settings.local);
            let store_thread = settings.storage.start(&reporter, rpc, max_lease)?;
            server = Some(Self {
                orders,
                ticker,
                reporter,
                store_thread,
                address: rpc.address(),
                port: rpc.port(),
                origin: rpc.origin(),
                tls: rpc.tls().cloned(),
                access_file: Mutex::new((settings.access_file, rules)),
                _own_rpc: None,
            });
            Ok(Box::new(service))
        })?;
        server.ok_or_else(|| ErrorKind::Internal.into())
    }

    /// Where it listens, in a form that a client takes.
    pub fn address(&self) -> String {
        self.address.clone()
    }

    /// The TCP port; `None` for a Unix socket.
    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// Asks the serving thread for its figures, so success also shows that it is alive.
    pub fn metrics(&self) -> Result<Metrics> {
        self.origin.check()?;
        let (reply, answer) = bounded(1);
        self.order(Order::Metrics(reply));
        let metrics = answer
            .recv_timeout(ORDER_TIMEOUT)
            .map_err(|_| ErrorKind::Unreachable.because("the lock server is not running"))?;
        let certificate_expires = self.tls.as_ref().and_then(Acceptor::expires);
        Ok(Metrics { certificate_expires, ..metrics })
    }

    /// Reads the access file again, and the RPC server's certificate, authorities and revocation
    /// lists. If one of them cannot be used, nothing changes. Locks that are held stay held, but
    /// for those of a client whose certificate is no longer accepted.
    pub fn reload(&self) -> Result<()> {
        self.origin.check()?;
        let (path, in_force) = &mut *sys::locked(&self.access_file);
        let rules = path.as_deref().map(access::file::read_again).transpose()?;
        if let Some(tls) = &self.tls {
            tls.reload()?;
        }
        if let Some(rules) = rules {
            self.order(Order::Enforce(rules.clone()));
            // Orders are obeyed in turn, so this answer shows that the rules are in force.
            self.metrics()?;
            *in_force = rules;
        }
        Ok(())
    }

    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }

    fn order(&self, order: Order) {
        // If the service is gone the order is dropped, and with it the way to answer.
        let _ = self.orders.send(order);
        self.ticker.tick();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            // The thread exists only in the parent.
            return std::mem::forget(self.store_thread.take());
        }
        self.reporter.stop();
        let (done, ended_terms) = unbounded();
        self.order(Order::Stop(done));
        for term in ended_terms {
            drop(term);
        }
        if let Some(thread) = self.store_thread.take() {
            let _ = thread.join();
        }
    }
}
