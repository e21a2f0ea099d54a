//! `yfs mr`: arguments.

mod display;
mod interrupt;

use std::ffi::OsString;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, Subcommand};
use humantime::parse_duration;
use yfs::mapreduce::{self, Coordinator, Job, Program, Progress};
use yfs::{ErrorKind, Result};

use self::display::Display;
use self::interrupt::Interrupt;

#[derive(Subcommand)]
pub enum Command {
    /// Run a job on worker processes, replacing any that die
    Run {
        #[command(flatten)]
        job: JobArguments,
        /// Worker processes [default: one per core]
        #[arg(long, value_name = "N")]
        workers: Option<u32>,
        /// Run on this Spark cluster instead, through spark-submit
        #[arg(long, value_name = "MASTER")]
        #[arg(conflicts_with_all = ["workers", "resume", "worker_timeout", "backup_after"])]
        spark: Option<String>,
    },
    /// Hand a job's tasks to workers that are started separately
    Coordinator {
        #[command(flatten)]
        job: JobArguments,
        /// [host:]port or unix:PATH; the address in use is printed
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0")]
        listen: String,
    },
    /// Run tasks for a coordinator until its job ends
    Worker {
        #[command(flatten)]
        program: ProgramArguments,
        /// The coordinator's address
        address: String,
    },
    /// Run a job in this one process, for a debugger
    Sequential(JobArguments),
    #[command(hide = true)]
    SparkTask {
        #[command(flatten)]
        program: ProgramArguments,
        scratch: PathBuf,
        result: PathBuf,
    },
}

#[derive(Args)]
pub struct ProgramArguments {
    /// A shared object written against yfs_mr_plugin.h
    #[arg(long, value_name = "PLUGIN", conflicts_with_all = ["map", "reduce"])]
    #[arg(required_unless_present = "map")]
    app: Option<PathBuf>,
    /// A shell command that turns input lines into key<TAB>value lines
    #[arg(long, value_name = "COMMAND")]
    map: Option<OsString>,
    /// A shell command that turns those lines, sorted by key, into output
    #[arg(long, value_name = "COMMAND")]
    reduce: Option<OsString>,
}

impl From<ProgramArguments> for Program {
    fn from(ProgramArguments { app, map, reduce }: ProgramArguments) -> Self {
        match map {
            Some(map) => Self::Commands { map, reduce },
            None => Self::Plugin(app.expect("clap requires --app without --map")),
        }
    }
}

#[derive(Args)]
pub struct JobArguments {
    #[command(flatten)]
    program: ProgramArguments,
    /// The folder of mr-out-N files, which appears when the whole job has succeeded
    #[arg(long, value_name = "FOLDER")]
    output: PathBuf,
    /// Files, plain or gzip, and folders of them
    #[arg(required = true, value_name = "FILE")]
    inputs: Vec<PathBuf>,
    /// Reduce tasks and output files; 0 makes the job map-only [default: 10]
    #[arg(long, value_name = "R")]
    reduces: Option<u32>,
    /// What each worker may use to combine, sort and merge [default: 64MiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// The most of a plain file that one map task takes [default: 32MiB]
    #[arg(long, value_name = "SIZE")]
    split_size: Option<ByteSize>,
    /// Replace an earlier job's output, once this job has succeeded
    #[arg(long)]
    overwrite: bool,
    /// Reuse an interrupted run's finished tasks, if inputs and program are unchanged
    #[arg(long)]
    resume: bool,
    /// Failed attempts at one task that fail the job [default: 20]
    #[arg(long, value_name = "N")]
    attempts: Option<u32>,
    /// Take a worker for dead after this much silence [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    worker_timeout: Option<Duration>,
    /// Fail an attempt that reads and writes nothing for this long [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    task_timeout: Option<Duration>,
    /// Have an idle worker race such an attempt after this long [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    backup_after: Option<Duration>,
    /// Print nothing but errors
    #[arg(long, short)]
    quiet: bool,
}

impl JobArguments {
    fn prepare(self) -> (Job, Display) {
        let mut job = Job::new(self.program.into(), self.inputs, self.output);
        job.reduces = self.reduces.unwrap_or(job.reduces);
        job.memory = self.memory.map_or(job.memory, |size| size.as_u64());
        job.split_size = self.split_size.map_or(job.split_size, |size| size.as_u64());
        (job.overwrite, job.resume) = (self.overwrite, self.resume);
        job.attempts = self.attempts.unwrap_or(job.attempts);
        job.worker_timeout = self.worker_timeout.unwrap_or(job.worker_timeout);
        job.task_timeout = self.task_timeout.unwrap_or(job.task_timeout);
        job.backup_after = self.backup_after.unwrap_or(job.backup_after);
        (job, Display::start(self.quiet))
    }
}

impl Command {
    pub fn run(self) -> Result<()> {
        let interrupt = Interrupt::default();
        self.run_until(&interrupt).inspect_err(|_| interrupt.obey())
    }

    fn run_until(self, interrupt: &Interrupt) -> Result<()> {
        let observe = |display: &Display, progress: &Progress| {
            display.show(progress);
            interrupt.check()
        };
        match self {
            Self::Run { job, workers, spark } => {
                let (job, display) = job.prepare();
                let yfs = std::env::current_exe().map_err(|error| {
                    ErrorKind::System.because(format!("cannot find this executable: {error}"))
                })?;
                display.finish(match spark {
                    // Spark draws its own progress.
                    Some(master) => job.run_on_spark(&yfs, &master, |_| interrupt.check()),
                    None => job.run(&yfs, workers, |progress| observe(&display, progress)),
                })
            }
            Self::Coordinator { job, listen } => {
                let (job, display) = job.prepare();
                let coordinator = Coordinator::listen(&job, &listen)?;
                println!("{}", coordinator.address());
                display.finish(coordinator.run(|progress| observe(&display, progress)))
            }
            Self::Sequential(job) => {
                let (job, display) = job.prepare();
                // Signals keep their default here, since a task cannot be cancelled.
                display.finish(job.run_sequential(|progress| {
                    display.show(progress);
                    ControlFlow::Continue(())
                }))
            }
            Self::Worker { program, address } => mapreduce::work(&program.into(), &address),
            Self::SparkTask { program, scratch, result } => {
                mapreduce::run_spark_task(&program.into(), scratch, result)
            }
        }
    }
}
