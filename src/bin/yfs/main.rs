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

use self::connection::{ServerFlag, WithServer};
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
struct YfsArguments {
    #[command(flatten)]
    server: ServerFlag,

    #[command(subcommand)]
    command: YfsCommand,
}

// Only the subcommand that runs has its flags built, which a short job would notice.
#[derive(Subcommand)]
#[command(defer = true)]
enum YfsCommand {
    /// Run a command while holding a lock
    ///
    /// Like flock(1), across machines. The lock is held until the command and every process that it
    /// started have ended. If the lock is lost or yfs is killed, they are all stopped first.
    ///
    /// NAME is not a file: unlike with flock(1), L and ./L are two different locks.
    Lock(WithServer<lock::LockArguments>),
    /// Print the value that a lock's holder has attached
    ///
    /// Of several holders it is the oldest. A recovering server is waited for until it knows.
    Leader(WithServer<leader::LeaderArguments>),
    /// Show who holds locks and who waits for them
    ///
    /// Prints a row for each holder and each waiter, in the order of the locks' names, and points
    /// out clients that wait for each other in a cycle. It also says when the server is recovering
    /// from a restart, and for whom it waits, and when its store is failing.
    Status(WithServer<status::StatusArguments>),
    /// Take a stuck lock away from its holders
    ///
    /// The holder is told first, and has until its lease ends to let go, or 3 seconds without one. A
    /// classic client is not waited for: make sure that it is dead. The lock then goes to the next in line.
    Break(WithServer<break_lock::BreakArguments>),
    /// End the session of a client that is known to be dead
    ///
    /// Its locks pass on without waiting for its lease, a recovering server stops waiting for it,
    /// and it can never reclaim them. This needs the right to break any lock, and is logged.
    ///
    /// It sets aside the guarantees that two clients never hold one lock, that a holder hears of a
    /// loss first, and that a restart takes no lock from a holder. If the client is alive, it may
    /// work on beside the next holder until its lease runs out. Only a resource that checks fencing
    /// tokens is safe from that.
    Evict(WithServer<evict::EvictArguments>),
    /// Say whether a server is healthy, or ready for clients
    ///
    /// Prints its state: ok, recovering, store failing, standby or full. In each it is healthy, since
    /// a restart would not help. Of several servers it asks each, and succeeds if one does.
    Health(WithServer<health::HealthArguments>),
    /// Run MapReduce jobs
    #[command(subcommand)]
    Mr(mr::MapReduceCommand),
    /// For `make install`: write the man pages and completions under this directory
    #[command(hide = true)]
    WriteManuals { share: PathBuf },
}

fn main() -> ExitCode {
    ExitCode::from(run(common::parse_arguments().0).unwrap_or_else(Failure::report))
}

/// Returns the exit status.
fn run(YfsArguments { server, command }: YfsArguments) -> Result<u8, Failure> {
    match command {
        YfsCommand::Lock(given) => return given.arguments.run(given.address(server)?),
        YfsCommand::Leader(given) => return given.arguments.run(&given.existing_address(server)?),
        YfsCommand::Status(given) => given.arguments.run(&given.existing_address(server)?)?,
        YfsCommand::Break(given) => given.arguments.run(&given.existing_address(server)?)?,
        YfsCommand::Evict(given) => given.arguments.run(&given.existing_address(server)?)?,
        YfsCommand::Health(given) => return given.arguments.run(&given.existing_address(server)?),
        YfsCommand::Mr(command) => command.run().map_err(|error| Status::General.because(error))?,
        YfsCommand::WriteManuals { share } => common::manual::write_all(YfsArguments::command(), &share)?,
    }
    Ok(0)
}
