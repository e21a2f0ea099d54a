//! The `yfs` command line.

mod mr;

use std::process::ExitCode;

use clap::Parser;

/// Locks and MapReduce from the shell.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run MapReduce jobs
    #[command(subcommand)]
    Mr(mr::Command),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Mr(command) => command.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("yfs: {error}");
            ExitCode::FAILURE
        }
    }
}
