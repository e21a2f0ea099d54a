//! A job's settings by name: the flags of `yfs mr`, which `yfs_mr_run` takes without their dashes.
//! The comments on the fields are the lines of `--help`.
#![allow(rustdoc::invalid_html_tags, reason = "the help shows a tab as <TAB>")]

use std::ffi::{OsStr, OsString};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{ArgAction, Args, Command, FromArgMatches};

use super::job::{DEFAULT_SPLIT_SIZE, Job, Progress};
use super::program::Program;
use super::shuffle::order::ValueOrder;
use crate::{Error, ErrorKind, Result};

#[derive(Args)]
pub struct ProgramFlags {
    /// A shared object written against yfs_mr_plugin.h
    #[arg(long, value_name = "PLUGIN", required_unless_present = "map")]
    #[arg(conflicts_with_all = ["map", "combine", "reduce"])]
    app: Option<PathBuf>,
    /// A shell command that turns input lines into key<TAB>value lines
    #[arg(long, value_name = "COMMAND")]
    map: Option<OsString>,
    /// A shell command that shrinks each map task's lines, sorted by key
    #[arg(long, value_name = "COMMAND", requires = "reduce")]
    combine: Option<OsString>,
    /// A shell command that turns those lines, sorted by key, into output
    #[arg(long, value_name = "COMMAND")]
    reduce: Option<OsString>,
}

impl ProgramFlags {
    pub fn program(self) -> Program {
        match (self.app, self.map.unwrap_or_default(), self.combine, self.reduce) {
            (Some(plugin), ..) => Program::Plugin(plugin),
            (None, map, Some(combine), Some(reduce)) => Program::CombinedCommands { map, combine, reduce },
            (None, map, _, reduce) => Program::Commands { map, reduce },
        }
    }
}

#[derive(Args)]
pub struct JobFlags {
    #[command(flatten)]
    program: ProgramFlags,
    /// The folder of mr-out-N files, which appears when the whole job has succeeded
    #[arg(long, value_name = "FOLDER")]
    output: PathBuf,
    /// Reduce tasks and output files; 0 makes the job map-only
    #[arg(long, value_name = "R", default_value = "10")]
    reduces: u32,
    /// What each worker may use to combine, sort and merge
    #[arg(long, value_name = "SIZE", default_value = "64MiB")]
    memory: ByteSize,
    /// Cut plain files into pieces of this size; without it or --csv, a command gets whole files
    #[arg(long, value_name = "SIZE")]
    split_size: Option<ByteSize>,
    /// From folders, read only the files that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    include: Vec<OsString>,
    /// The encoding of text without a byte order mark, such as latin1; `bytes` passes anything
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// Split the inputs between CSV records, and give each piece the header
    #[arg(long)]
    csv: bool,
    /// With --csv: the first record is the header, whatever it looks like
    #[arg(long, requires = "csv", conflicts_with = "no_header")]
    header: bool,
    /// With --csv: the first record is data
    #[arg(long, requires = "csv")]
    no_header: bool,
    /// Let small files share a map task, also for a command or a map-only job
    #[arg(long)]
    pack: bool,
    /// Give each file a map task of its own, also for a plugin
    #[arg(long, conflicts_with = "pack")]
    no_pack: bool,
    /// Sort each key's values, by `bytes` (if no order is named) or by `number`
    #[arg(long, value_name = "ORDER", value_parser = order, num_args = 0..=1, default_missing_value = "")]
    sort_values: Option<ValueOrder>,
    /// End a plugin's keys with a tab, so that a command can read its output
    #[arg(long)]
    tab_output: bool,
    /// Set a variable for the commands, on every worker; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<(OsString, OsString)>,
    /// Fail a pipeline if any of its commands fails; this is the default
    #[arg(long, conflicts_with = "app")]
    pipefail: bool,
    /// Give a pipeline the status of its last command alone
    #[arg(long, conflicts_with_all = ["app", "pipefail"])]
    no_pipefail: bool,
    /// Replace an earlier job's output, once this job has succeeded
    #[arg(long)]
    overwrite: bool,
    /// Reuse an interrupted run's finished tasks, if inputs and program are unchanged
    #[arg(long)]
    resume: bool,
    /// Failed attempts at one task that fail the job
    #[arg(long, value_name = "N", default_value = "20")]
    attempts: u32,
    /// Take a worker for dead after this much silence
    #[arg(long, value_name = "TIME", default_value = "10s")]
    worker_timeout: humantime::Duration,
    /// Fail an attempt that reads and writes nothing for this long
    #[arg(long, value_name = "TIME", default_value = "10m")]
    task_timeout: humantime::Duration,
    /// Have an idle worker race such an attempt after this long
    #[arg(long, value_name = "TIME", default_value = "30s")]
    backup_after: humantime::Duration,
}

impl JobFlags {
    pub fn job(self, inputs: Vec<PathBuf>) -> Job {
        Job {
            program: self.program.program(),
            inputs,
            output: self.output,
            reduces: self.reduces,
            memory: self.memory.as_u64(),
            split_size: self.split_size.map_or(DEFAULT_SPLIT_SIZE, |size| size.as_u64()),
            split: self.split_size.is_some(),
            overwrite: self.overwrite,
            resume: self.resume,
            attempts: self.attempts,
            worker_timeout: self.worker_timeout.into(),
            task_timeout: self.task_timeout.into(),
            backup_after: self.backup_after.into(),
            // Names that are not UTF-8 are matched in this form too.
            include: self.include.iter().map(|glob| glob.to_string_lossy().into()).collect(),
            encoding: self.encoding,
            csv: self.csv,
            header: !self.no_header,
            trust_header: self.header,
            pack: (self.pack || self.no_pack).then_some(self.pack),
            sort_values: self.sort_values,
            tab_output: self.tab_output,
            env: self.env,
            pipefail: !self.no_pipefail,
        }
    }
}

#[derive(Args)]
pub struct RunFlags {
    #[command(flatten)]
    job: JobFlags,
    /// Worker processes [default: one per core]
    #[arg(long, value_name = "N")]
    workers: Option<u32>,
    /// Run on this Spark cluster instead, through spark-submit
    // Spark does its own scheduling.
    #[arg(long, value_name = "MASTER")]
    #[arg(conflicts_with_all = ["workers", "resume", "worker_timeout", "backup_after"])]
    spark: Option<String>,
}

impl RunFlags {
    /// Reads `name=value` strings, and also gives the executable that the setting `yfs` names.
    /// Of two with one name the later counts, unless the flag may be repeated.
    pub(crate) fn from_settings(settings: &[&OsStr]) -> Result<(Self, PathBuf)> {
        let command = Self::augment_args(Command::new("yfs").no_binary_name(true).disable_help_flag(true));
        let given = Vec::from_iter(settings.iter().map(|setting| name_and_value(setting)));
        let (mut words, mut yfs) = (Vec::new(), PathBuf::from("yfs"));
        for (place, &(name, value)) in given.iter().enumerate() {
            let flag = command.get_arguments().find(|flag| flag.get_long().is_some_and(|long| long == name));
            let is_repeated = given[place + 1..].iter().any(|&(later, _)| later == name);
            let word =
                |separator: &str| OsString::from_iter(["--".as_ref(), name, separator.as_ref(), value]);
            match flag.map(|flag| flag.get_action()) {
                None if name == "yfs" => yfs = value.into(),
                None => {
                    return Err(invalid(format!("unknown setting \"{}\"", name.as_bytes().escape_ascii())));
                }
                Some(ArgAction::Set | ArgAction::SetTrue) if is_repeated => {}
                Some(ArgAction::SetTrue) if value.is_empty() => words.push(word("")),
                Some(ArgAction::SetTrue) => {
                    return Err(invalid(format!("{} takes no value", name.display())));
                }
                Some(_) => words.push(word("=")),
            }
        }
        // The parser would speak of only one of the two ways.
        let is_given = |wanted: &str| given.iter().any(|&(name, _)| name == wanted);
        if is_given("app") == is_given("map") {
            return Err(invalid("a job takes either the setting app, or map and reduce".into()));
        }
        let flags = command.try_get_matches_from(words).and_then(|matches| Self::from_arg_matches(&matches));
        Ok((flags.map_err(without_usage)?, yfs))
    }

    pub fn is_on_spark(&self) -> bool {
        self.spark.is_some()
    }

    /// Runs the job on worker processes, or on Spark.
    pub fn run(
        self,
        yfs: &Path,
        inputs: Vec<PathBuf>,
        observe: impl FnMut(&Progress) -> ControlFlow<()>,
    ) -> Result<Progress> {
        let job = self.job.job(inputs);
        match self.spark {
            Some(master) => job.run_on_spark(yfs, &master, observe),
            None => job.run(yfs, self.workers, observe),
        }
    }
}

fn invalid(reason: String) -> Error {
    ErrorKind::Invalid.because(reason)
}

/// On one line, even if it quotes a value of several.
fn without_usage(error: clap::Error) -> Error {
    let text = error.to_string();
    let cause = text.rsplit_once("\n\nUsage: ").map_or(&*text, |(cause, _)| cause);
    invalid(Vec::from_iter(cause.trim_start_matches("error: ").split_whitespace()).join(" "))
}

/// What comes before the first `=`, and what comes after it.
fn name_and_value(text: &OsStr) -> (&OsStr, &OsStr) {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

fn variable(text: OsString) -> Result<(OsString, OsString), &'static str> {
    let (name, value) = name_and_value(&text);
    if name.is_empty() || name == text { Err("it takes NAME=VALUE") } else { Ok((name.into(), value.into())) }
}

fn order(text: &str) -> Result<ValueOrder, &'static str> {
    match text {
        "" | "bytes" => Ok(ValueOrder::Bytes),
        "number" => Ok(ValueOrder::Number),
        _ => Err("the order is bytes or number"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn job_with(settings: &str) -> Result<Job> {
        let (flags, _) = RunFlags::from_settings(&Vec::from_iter(settings.split(' ').map(OsStr::new)))?;
        Ok(flags.job.job(Vec::new()))
    }

    #[test]
    fn the_help_and_the_manual_state_the_real_defaults() {
        let defaults = Job::new(Program::Plugin("a".into()), Vec::new(), "o".into());
        assert_eq!(format!("{:?}", job_with("app=a output=o").unwrap()), format!("{defaults:?}"));
        let manual = include_str!("../../docs/mapreduce.md");
        for flag in JobFlags::augment_args(Command::new("yfs")).get_arguments() {
            let name = flag.get_long().unwrap();
            assert!(manual.contains(&format!("`--{name}")) || name == "app", "{name}");
            let [default] = flag.get_default_values() else { continue };
            let row = manual.lines().find(|line| line.starts_with(&format!("| `--{name} ")));
            assert_eq!(row.unwrap().split('|').nth(2).unwrap().trim_matches([' ', '`']), default);
        }
    }

    #[test]
    fn each_setting_reaches_its_own_field() {
        let settings = "app=a=b output=o reduces=x reduces=1 memory=2 split-size=3 overwrite attempts=4 \
                        worker-timeout=5s task-timeout=6s backup-after=7s include=-a include=b sort-values";
        let job = job_with(settings).unwrap();
        assert_eq!((job.program, job.output), (Program::Plugin("a=b".into()), "o".into()));
        assert_eq!((job.reduces, job.memory, job.split_size, job.attempts), (1, 2, 3, 4));
        assert_eq!((job.overwrite, job.resume), (true, false));
        assert_eq!((job.include, job.sort_values), (vec!["-a".into(), "b".into()], Some(ValueOrder::Bytes)));
        let times = [job.worker_timeout, job.task_timeout, job.backup_after];
        assert_eq!(times, [5, 6, 7].map(Duration::from_secs));
    }

    #[test]
    fn a_refusal_is_one_line_that_names_the_setting() {
        for (settings, name) in [
            ("map=cat", "output"),
            ("map=cat output=", "output"),
            ("map=cat output=o spark=local resume", "resume"),
            ("map=cat output=o reduces=1\n\n2", "reduces"),
            ("map=cat output=o memory=\x1b[31m", "memory"),
            ("map=cat output=o help", "unknown setting \"help\""),
            ("map=cat output=o version", "unknown setting \"version\""),
            ("map=cat output=o --csv", "unknown setting \"--csv\""),
        ] {
            let refusal = job_with(settings).unwrap_err().to_string();
            assert!(refusal.contains(name) && !refusal.contains(char::is_control), "{refusal:?}");
            assert!(!refusal.contains("Usage") && !refusal.contains("--help"), "{refusal:?}");
        }
    }
}
