//! The lock daemon.

#[path = "../common/mod.rs"]
mod common;
mod descriptors;
mod http;
mod metrics;
mod systemd;

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgMatches, CommandFactory, Id, Parser};
use log::LevelFilter;
use nix::sys::signal::{SigSet, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use yfs::lock::{Server, local};
use yfs::logger;
use yfs::rpc::Options;

const FAILOVER: &str = "Failover (in a build made with `make FEATURES=etcd`)";

const AFTER_HELP: &str = "\
Examples:
  lock_server 7749
  lock_server unix:locks.sock
  lock_server 0.0.0.0:7749 --state /var/lib/yfs --metrics 9749

Exit status:
  0   stopped by SIGINT or SIGTERM
  1   could not start
  64  bad arguments";

/// Serve locks to yfs clients
///
/// Prints one line saying where it listens, then serves until SIGINT or SIGTERM.
/// SIGHUP reloads the certificates and the access file. The log goes to standard error.
#[derive(Parser)]
// `full_address` makes each flag the option of its name, so a new option needs only a field here.
#[group(skip)]
#[command(name = "lock_server", version, after_help = AFTER_HELP)]
struct ServerArguments {
    /// [HOST:]PORT or unix:PATH. A bare port means loopback, and port 0 a free one
    #[arg(required_unless_present = "write_manuals")]
    address: Option<String>,

    /// Keep the state, which carries locks through a restart, in this directory
    ///
    /// By default it is PATH.state for unix:PATH. For a port it is HOSTNAME-PORT under
    /// $STATE_DIRECTORY, $XDG_STATE_HOME/yfs or ~/.local/state/yfs. Port 0 has none.
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,

    /// Keep no state: after a restart, grant at once even the locks that clients still hold
    #[arg(long, conflicts_with_all = ["state", "etcd"], num_args = 0, default_missing_value = "on")]
    no_state: Option<String>,

    /// Keep state in etcd, and stand by for the other servers that do
    #[arg(long, value_name = "URL[,URL...]", help_heading = FAILOVER)]
    etcd: Option<OsString>,

    /// Where standbys send clients while this server is active [default: its address]
    #[arg(long, value_name = "HOST:PORT", help_heading = FAILOVER)]
    advertise: Option<OsString>,

    /// Servers with the same prefix are one service [default: /yfs]
    #[arg(long, value_name = "PREFIX", help_heading = FAILOVER)]
    etcd_prefix: Option<OsString>,

    /// The authority that signed etcd's certificates, for https URLs
    #[arg(long, value_name = "FILE", help_heading = FAILOVER)]
    etcd_ca: Option<PathBuf>,

    /// The certificate to show to etcd
    #[arg(long, value_name = "FILE", help_heading = FAILOVER)]
    etcd_cert: Option<PathBuf>,

    /// Its private key
    #[arg(long, value_name = "FILE", help_heading = FAILOVER)]
    etcd_key: Option<PathBuf>,

    /// The user to log in to etcd as
    #[arg(long, value_name = "NAME", help_heading = FAILOVER)]
    etcd_user: Option<OsString>,

    /// A file that holds its password
    #[arg(long, value_name = "FILE", help_heading = FAILOVER)]
    etcd_password_file: Option<PathBuf>,

    /// Who may connect to a Unix socket, as for chmod [default: by the umask]
    #[arg(long, value_name = "OCTAL")]
    socket_mode: Option<OsString>,

    /// Allow only what this file's rules allow
    ///
    /// A rule is a line such as "alice lock,see team-a/": the name in a certificate or uid:NUMBER,
    /// then rights among lock, see and break, then a prefix of lock names, or * for all.
    #[arg(long, value_name = "FILE")]
    access: Option<PathBuf>,

    /// Serve /metrics, /health and /ready over HTTP
    #[arg(long, value_name = "[HOST:]PORT")]
    metrics: Option<String>,

    /// Take only TLS clients, and show them this certificate (PEM)
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "tls_ca"])]
    tls_cert: Option<PathBuf>,

    /// The certificate's private key (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// The authorities whose client certificates are accepted (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,

    /// Refuse the client certificates on these revocation lists (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_crl: Option<PathBuf>,

    /// Let only these identities break locks and evict clients
    #[arg(long, value_name = "NAME,NAME")]
    breakers: Option<String>,

    /// Refuse clients that ask for a longer lease, or for none [default: no limit]
    ///
    /// It bounds how long a dead client keeps its locks, minimum holds apart, and how long recovery
    /// takes after a restart. It sets aside no guarantee. Clients ask for 10s unless told otherwise.
    /// Classic clients, which cannot have a lease, are still served.
    #[arg(long, value_name = "TIME")]
    max_lease: Option<OsString>,

    /// How much to log
    #[arg(long, value_name = "LEVEL", env = "YFS_LOG", default_value = "info", ignore_case = true)]
    #[arg(value_parser = level_parser())]
    log_level: LevelFilter,

    /// For `make install`: write the man page and completions under this directory
    #[arg(long, hide = true, value_name = "DIR")]
    write_manuals: Option<PathBuf>,
}

fn level_parser() -> impl TypedValueParser<Value = LevelFilter> {
    PossibleValuesParser::new(["off", "error", "warn", "info", "debug", "trace"])
        .try_map(|level| level.parse().map_err(|error| format!("{error}")))
}

/// The address, with every flag that is not this program's own as an option.
fn full_address(matches: &ArgMatches) -> String {
    let mut address = matches.get_one::<String>("address").cloned().unwrap_or_default();
    for option in matches.ids().map(Id::as_str) {
        if !["address", "metrics", "log_level"].contains(&option) {
            for value in matches.get_raw(option).into_iter().flatten() {
                Options::append(&mut address, option, value.as_bytes());
            }
        }
    }
    address
}

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|first| first == local::FLAG) {
        return local::serve(&Vec::from_iter(std::env::args_os().skip(2))).into();
    }
    let (arguments, matches) = common::parse_arguments::<ServerArguments>();
    let outcome = match &arguments.write_manuals {
        Some(share) => common::manual::write_all(ServerArguments::command(), share).map_err(Into::into),
        None => serve(&arguments, &full_address(&matches)),
    };
    log::logger().flush();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "lock_server: {error}");
            match error.downcast_ref().map(yfs::Error::kind) {
                Some(yfs::ErrorKind::Invalid) => common::USAGE_STATUS.into(),
                _ => ExitCode::FAILURE,
            }
        }
    }
}

fn serve(arguments: &ServerArguments, address: &str) -> Result<(), Box<dyn Error>> {
    // A log file at its size limit would kill the server, and a terminal with `tostop` suspend it.
    SigSet::from_iter([Signal::SIGXFSZ, Signal::SIGTTOU]).thread_block()?;
    let made_room = descriptors::make_room();
    logger::install_in_background(arguments.log_level, logger::dated_lines(io::stderr()));
    #[cfg(feature = "etcd")]
    hide_tokios_panic();
    if let Err(cause) = made_room {
        log::warn!("cannot raise the limit on open files: {cause}");
    }
    // First, so that a mistake here does not cost the clients a restart of the store.
    let metrics_listener = arguments.metrics.as_deref().map(http::listen).transpose()?;

    // A reload must not kill a server that is starting, but the other two must end one that hangs.
    let unwatched = |cause| format!("cannot watch for signals: {cause}");
    let mut signals = Signals::new([SIGHUP]).map_err(unwatched)?;
    let server = Arc::new(Server::listen(address)?);
    signals.add_signal(SIGINT).and_then(|()| signals.add_signal(SIGTERM)).map_err(unwatched)?;
    if let Some(listener) = metrics_listener {
        log::info!("metrics at http://{}/metrics", listener.local_addr()?);
        let server = Arc::downgrade(&server);
        http::serve(listener, move |path| metrics::answer(path, || server.upgrade()?.metrics().ok()))?;
    }
    // A full or closed standard output is no reason not to serve, nor to miss a signal.
    let listening = server.address();
    common::start_thread("announce", move || {
        systemd::notify_ready(&listening);
        log::logger().flush();
        let _ = writeln!(io::stdout(), "lock_server: listening on {listening}");
    })?;

    for signal in signals.forever() {
        if signal != SIGHUP {
            log::info!("stopping on {}", signal_hook::low_level::signal_name(signal).unwrap_or("a signal"));
            break;
        }
        match server.reload() {
            Ok(()) => log::info!("reloaded on SIGHUP"),
            Err(error) => log::error!("cannot reload, so the old files stay in force: {error}"),
        }
    }
    stop(server);
    Ok(())
}

/// tokio can say that it got no thread only by a panic, which the library turns into an error.
#[cfg(feature = "etcd")]
fn hide_tokios_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let message = panic.payload().downcast_ref::<String>();
        if !message.is_some_and(|message| message.starts_with("OS can't spawn worker thread")) {
            report(panic);
        }
    }));
}

/// Drops the server on this thread, so that the process outlives its shutdown. A scrape may
/// be borrowing it for a moment.
fn stop(mut server: Arc<Server>) {
    while let Err(shared) = Arc::try_unwrap(server) {
        server = shared;
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
