//! The lab's `rpcs`.

mod buffer_budget;
mod call;
mod call_counts;
mod commands;
mod complaints;
mod connection;
mod connections;
mod dispatch;
mod event_loop;
mod handlers;
mod listener;
mod metrics;
mod overload;
mod procedure;
mod read_queue;
pub mod reply_cache;
mod rings;
pub mod service;
mod settings;
mod socket_file;
#[cfg(test)]
pub(super) mod stepped;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

pub use self::call::Call;
use self::commands::NetworkCommand;
pub(crate) use self::commands::Ticker;
use self::event_loop::EventLoop;
use self::handlers::Handlers;
pub(crate) use self::handlers::Thread;
use self::listener::Listener;
pub use self::metrics::ProcedureMetrics;
use self::service::Service;
use self::settings::ListenSettings;
use crate::limits::{MAX_POOL_QUEUE, MIN_NETWORK_STACK_BYTES};
use crate::rpc::pool::ThreadPool;
use crate::rpc::protocol::wire;
use crate::rpc::transport::address::{self, Endpoint, Options};
use crate::rpc::transport::tls::{Acceptor, Credentials};
use crate::sys::{self, LogThread, Origin, ThreadId, locked};
use crate::{Error, ErrorKind, Result};

/// An RPC server. It serves from its own threads until it is stopped or dropped.
pub struct Server {
    handlers: Arc<Handlers>,
    endpoint: Endpoint,
    is_on_any_port: bool,
    tls: Option<Acceptor>,
    thread: Mutex<Option<JoinHandle<()>>>,
    thread_id: Arc<OnceLock<ThreadId>>,
    /// Set from the moment that a service is being made.
    has_service: AtomicBool,
    origin: Origin,
    _log: LogThread,
}

impl Server {
    /// Listens at once. A bare port means loopback, and port 0 a free one.
    ///
    /// The address takes these options:
    /// - `handlers=N` runs at most so many pool handlers at once. Other calls queue, and those that could not
    ///   finish in time are refused with [`ErrorKind::Limit`]. By default there is a thread for each call.
    /// - `stack=SIZE`, such as `256KiB`, is each handler's stack. The default is that of the process's threads.
    /// - `print_errors=on` prints to standard error, once for each procedure, that it was called wrongly.
    /// - `poll=off`, `shm=off`, and `count=N`, which overrides `RPC_COUNT`.
    /// - `socket_mode=OCTAL` sets who may connect to a Unix socket.
    /// - With `tls_cert`, `tls_key` and `tls_ca` it takes only clients that the authority vouches for.
    pub fn listen(address: &str) -> Result<Self> {
        let (endpoint, options) = address::split(address)?;
        Self::listen_with(endpoint, options)
    }

    pub(crate) fn listen_with(endpoint: &str, options: Options) -> Result<Self> {
        let settings = ListenSettings::from_options(options)?;
        let tls = settings.transport.tls.as_ref().map(Credentials::acceptor).transpose()?;
        let endpoint = Endpoint::parse(endpoint)?;
        let listener = Listener::open(&endpoint, settings.socket_mode, tls.clone())?;
        let is_on_any_port = matches!(endpoint, Endpoint::Tcp { port: 0, .. });
        let (endpoint, stack_bytes, polls) =
            (listener.endpoint().clone(), settings.stack_bytes, settings.transport.poll);
        let pool =
            ThreadPool::with_settings("yfs-handler", settings.handlers, MAX_POOL_QUEUE, stack_bytes, polls);
        let _stdio = sys::ReservedStdio::new();
        let (mut event_loop, handlers) = EventLoop::new(listener, &settings, pool)
            .map_err(|cause| Error::system("start a server", cause))?;
        let (_log, thread_id) = (LogThread::keep(), Arc::new(OnceLock::new()));
        let its_id = thread_id.clone();
        // A panic there drops the loop, which closes the port and every connection.
        let thread =
            sys::spawn_with_stack("yfs-server", stack_bytes.max(MIN_NETWORK_STACK_BYTES), move || {
                its_id.get_or_init(ThreadId::current);
                event_loop.run();
            });
        let thread =
            Mutex::new(Some(thread.map_err(|cause| Error::system("start a server's thread", cause))?));
        let (has_service, origin) = (AtomicBool::new(false), Origin::here());
        Ok(Self { handlers, endpoint, is_on_any_port, tls, thread, thread_id, has_service, origin, _log })
    }

    /// Where it listens, in a form that a client takes.
    pub fn address(&self) -> String {
        self.endpoint.to_string()
    }

    /// The TCP port; `None` for a Unix socket.
    pub fn port(&self) -> Option<u16> {
        match self.endpoint {
            Endpoint::Tcp { port, .. } => Some(port),
            Endpoint::Unix(_) => None,
        }
    }

    /// Sets a procedure's handler, in place of any earlier one.
    ///
    /// Handlers run on pool threads, several at once. They may block and make calls.
    /// Procedure 1 and those from `0xffffff00` up are reserved.
    pub fn register(&self, procedure: u32, handler: impl Fn(Call) + Send + Sync + 'static) -> Result<()> {
        self.register_on(Thread::Pool, procedure, Box::new(handler))
    }

    /// Like [`Server::register`], for a handler that never blocks: it runs on the network thread.
    ///
    /// That saves two switches between threads, but the server does nothing else meanwhile, so it suits
    /// work of a few microseconds. The handler may keep its call, and have it answered later.
    pub fn register_inline(
        &self,
        procedure: u32,
        handler: impl Fn(Call) + Send + Sync + 'static,
    ) -> Result<()> {
        self.register_on(Thread::Network, procedure, Box::new(handler))
    }

    pub(crate) fn register_on(
        &self,
        thread: Thread,
        procedure: u32,
        handler: Box<dyn Fn(Call) + Send + Sync>,
    ) -> Result<()> {
        wire::check_not_reserved(procedure)?;
        self.handlers()?.register(procedure, thread, handler);
        Ok(())
    }

    /// Removes a procedure's handler, and its metrics. Calls that have arrived run on.
    pub fn unregister(&self, procedure: u32) -> Result<()> {
        self.handlers()?.unregister(procedure).map(drop).ok_or_else(|| not_registered(procedure))
    }

    /// The figures of each registered procedure, in the order of their numbers.
    pub fn metrics(&self) -> Result<Vec<ProcedureMetrics>> {
        Ok(self.handlers()?.metrics())
    }

    /// The same figures in Prometheus's text format, for the program to serve or to write to a file.
    /// It also has the number of calls to procedures that are not registered.
    pub fn metrics_text(&self) -> Result<String> {
        Ok(metrics::prometheus_text(&self.metrics()?, self.handlers.unknown_calls()))
    }

    /// Reads the certificate, the authorities and the revocation lists again, if it has any. If one
    /// of them cannot be used, nothing changes. A connection that they would not have accepted is
    /// closed before it is served again.
    pub fn reload(&self) -> Result<()> {
        self.origin.check()?;
        self.tls.as_ref().map_or(Ok(()), Acceptor::reload)
    }

    /// While unreachable the server discards requests. For testing partitions.
    pub fn set_reachable(&self, reachable: bool) -> Result<()> {
        self.handlers()?.set_reachable(reachable);
        Ok(())
    }

    /// Refuses new and queued calls, waits up to `patience` for running handlers, sends their replies, and
    /// frees the port. [`ErrorKind::Timeout`] means that some handlers still run.
    ///
    /// Dropping a server that was not stopped waits for them as long as it takes.
    /// A handler may stop its own server. An inline one then waits for nothing.
    pub fn stop(&self, patience: Duration) -> Result<()> {
        self.origin.check()?;
        let is_inline = self.thread_id.get() == Some(&ThreadId::current());
        let handlers_ended = self.handlers.stop(if is_inline { Duration::ZERO } else { patience });
        self.handlers.commands().send(NetworkCommand::Stop);
        if !is_inline && let Some(thread) = locked(&self.thread).take() {
            let _ = thread.join();
        }
        self.handlers.unregister_all();
        match handlers_ended {
            true => Ok(()),
            false => Err(ErrorKind::Timeout.because("the server has stopped, but some handlers still run")),
        }
    }

    /// A server takes one service in its life: a second would not know what the first granted.
    pub(crate) fn attach(&self, make: impl FnOnce(Ticker) -> Result<Box<dyn Service>>) -> Result<()> {
        self.origin.check()?;
        if self.has_service.swap(true, Ordering::Relaxed) {
            return Err(ErrorKind::Invalid.because("this server has had a lock server attached already"));
        }
        let commands = self.handlers.commands();
        commands.send(NetworkCommand::AwaitService);
        match make(Ticker(commands.clone())) {
            Ok(service) => commands.send(NetworkCommand::Attach(Some(service))),
            Err(error) => {
                commands.send(NetworkCommand::Attach(None));
                self.has_service.store(false, Ordering::Relaxed);
                return Err(error);
            }
        }
        Ok(())
    }

    fn handlers(&self) -> Result<&Handlers> {
        self.origin.check().map(|()| &*self.handlers)
    }

    /// What it has bound.
    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Whether it was given port 0.
    pub(crate) fn is_on_any_port(&self) -> bool {
        self.is_on_any_port
    }

    pub(crate) fn tls(&self) -> Option<&Acceptor> {
        self.tls.as_ref()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }
}

pub(crate) fn not_registered(procedure: u32) -> Error {
    ErrorKind::NotFound.because(format!("procedure {procedure:#x} is not registered"))
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !self.origin.is_here() {
            // The thread exists only in the parent.
            std::mem::forget(thread.take());
        } else if thread.is_some() {
            let _ = self.stop(Duration::MAX);
        }
    }
}
