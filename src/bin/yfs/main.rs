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

#[derive(Subcommand)]
enum Command {
    Lock(lock::Arguments),
    Leader(leader::Arguments),
    Status(status::Arguments),
    Break(break_lock::Arguments),
    Evict(evict::Arguments),
    Health(health::Arguments),
    /// Run MapReduce jobs
    #[command(subcommand)]
    Mr(mr::Command),
    /// For `make install`: write the man pages and completions under this directory
    #[command(hide = true)]
    WriteManuals {
        share: PathBuf,
    },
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
