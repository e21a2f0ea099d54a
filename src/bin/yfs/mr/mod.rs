//! `yfs mr`: arguments.

mod display;
mod interrupt;

use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use yfs::mapreduce::flags::{JobFlags, ProgramFlags, RunFlags};
use yfs::mapreduce::{self, Coordinator};
use yfs::{ErrorKind, Result};

use self::display::JobDisplay;

#[derive(Subcommand)]
pub enum MapReduceCommand {
    /// Run a job on worker processes, replacing any that die
    Run {
        #[command(flatten)]
        flags: RunFlags,
        #[command(flatten)]
        job: JobArguments,
    },
    /// Hand a job's tasks to workers that are started separately
    Coordinator {
        #[command(flatten)]
        flags: JobFlags,
        #[command(flatten)]
        job: JobArguments,
        /// [host:]port or unix:PATH; the address in use is printed
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0")]
        listen: String,
    },
    /// Run tasks for a coordinator until its job ends
    Worker {
        #[command(flatten)]
        flags: ProgramFlags,
        /// The coordinator's address
        address: String,
    },
    /// Run a job in this one process, for a debugger
    Sequential {
        #[command(flatten)]
        flags: JobFlags,
        #[command(flatten)]
        job: JobArguments,
    },
    #[command(hide = true)]
    SparkTask {
        #[command(flatten)]
        flags: ProgramFlags,
        scratch: PathBuf,
        result: PathBuf,
        attempt_file: PathBuf,
    },
}

#[derive(Args)]
pub struct JobArguments {
    /// Files, plain or compressed, folders of them, pipes, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    inputs: Vec<PathBuf>,
    /// Print nothing but errors
    #[arg(long, short)]
    quiet: bool,
}

impl MapReduceCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Run { flags, job } => {
                let yfs = std::env::current_exe().map_err(|error| {
                    ErrorKind::System.because(format!("cannot find this executable: {error}"))
                })?;
                let (display, is_on_spark) = (JobDisplay::start(job.quiet), flags.is_on_spark());
                display.finish(flags.run(&yfs, job.inputs, |progress| {
                    // Spark draws its own progress.
                    if !is_on_spark {
                        display.show(progress);
                    }
                    interrupt::check()
                }))
            }
            Self::Coordinator { flags, job, listen } => {
                let display = JobDisplay::start(job.quiet);
                let coordinator = Coordinator::listen(&flags.job(job.inputs), &listen)?;
                println!("{}", coordinator.address());
                display.finish(coordinator.run(|progress| {
                    display.show(progress);
                    interrupt::check()
                }))
            }
            Self::Sequential { flags, job } => {
                let display = JobDisplay::start(job.quiet);
                // Signals keep their default here, since a task cannot be cancelled.
                display.finish(flags.job(job.inputs).run_sequential(|progress| {
                    display.show(progress);
                    ControlFlow::Continue(())
                }))
            }
            Self::Worker { flags, address } => mapreduce::work(&flags.program(), &address),
            Self::SparkTask { flags, scratch, result, attempt_file } => {
                mapreduce::run_spark_task(&flags.program(), scratch, result, attempt_file)
            }
        }
        .inspect_err(|_| interrupt::raise_again())
    }
}
