//! The `yfs` command line.

mod break_lock;
#[path = "../common/mod.rs"]
mod common;
mod connection;
mod evict;
mod failure;
mod health;
mod leader;
mod lock;
#[cfg_attr(not(feature = "mapreduce"), path = "no_mr.rs")]
mod mr;
mod nesting;
mod status;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::connection::ServerFlag;
use self::failure::{Failure, Status};

// With the unwinder linked in, each `yfs lock` has one shared library fewer to load.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "it declares nothing")]
#[link(name = "gcc_eh", kind = "static")]
unsafe extern "C" {}

const AFTER_HELP: &str = "\
Examples:
  lock_server 7749 &
  yfs lock backup ./backup.sh   # run it while holding the lock \"backup\"
  yfs status                    # see who holds what
  yfs break backup              # take a stuck lock from its holder";

/// Locks and MapReduce from the shell
#[derive(Parser)]
#[command(name = "yfs", version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(flatten)]
    server: ServerFlag,

    #[command(subcommand)]
    command: Command,
}

// Only the subcommand that runs has its flags built, which a short job would notice.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a command while holding a lock
    ///
    /// Like flock(1), across machines. The lock is held until the command and every process that it
    /// started have ended. If the lock is lost or yfs is killed, they are all stopped first.
    ///
    /// NAME is not a file: unlike with flock(1), L and ./L are two different locks.
    Lock(lock::Arguments),
    /// Print the value that a lock's holder has attached
    ///
    /// Of several holders it is the oldest. A recovering server is waited for until it knows.
    Leader(leader::Arguments),
    /// Show who holds locks and who waits for them
    ///
    /// Prints a row for each holder and each waiter, in the order of the locks' names, and points
    /// out clients that wait for each other in a cycle. It also says when the server is recovering
    /// from a restart, and for whom it waits, and when its store is failing.
    Status(status::Arguments),
    /// Take a stuck lock away from its holders
    ///
    /// The holder is told first, and has until its lease ends to let go, or 3 seconds without one. A
    /// classic client is not waited for: make sure that it is dead. The lock then goes to the next in line.
    Break(break_lock::Arguments),
    /// End the session of a client that is known to be dead
    ///
    /// Its locks pass on without waiting for its lease, a recovering server stops waiting for it,
    /// and it can never reclaim them. This needs the right to break any lock, and is logged.
    ///
    /// It sets aside the guarantees that two clients never hold one lock, that a holder hears of a
    /// loss first, and that a restart takes no lock from a holder. If the client is alive, it may
    /// work on beside the next holder until its lease runs out. Only a resource that checks fencing
    /// tokens is safe from that.
    Evict(evict::Arguments),
    /// Say whether a server is healthy, or ready for clients
    ///
    /// Prints its state: ok, recovering, store failing, standby or full. In each it is healthy, since
    /// a restart would not help. Of several servers it asks each, and succeeds if one does.
    Health(health::Arguments),
    /// Run MapReduce jobs
    #[command(subcommand)]
    Mr(mr::Command),
    /// For `make install`: write the man pages and completions under this directory
    #[command(hide = true)]
    WriteManuals { share: PathBuf },
}

fn main() -> ExitCode {
    ExitCode::from(run(common::parse_arguments()).unwrap_or_else(Failure::report))
}

/// Returns the exit status.
fn run(Arguments { server, command }: Arguments) -> Result<u8, Failure> {
    match command {
        Command::Lock(arguments) => return arguments.run(&server),
        Command::Leader(arguments) => return arguments.run(&server),
        Command::Status(arguments) => arguments.run(&server)?,
        Command::Break(arguments) => arguments.run(&server)?,
        Command::Evict(arguments) => arguments.run(&server)?,
        Command::Health(arguments) => return arguments.run(&server),
        Command::Mr(command) => command.run().map_err(|error| Status::General.because(error))?,
        Command::WriteManuals { share } => common::manual::write_all(Arguments::command(), &share)?,
    }
    Ok(0)
}
