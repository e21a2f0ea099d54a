//! A job given as `name=value` strings, which is how the C API takes one.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt::Display;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytesize::ByteSize;
use humantime::parse_duration;

use super::{Job, Program, Progress};
use crate::{Error, ErrorKind, Result};

const NOT_ON_SPARK: [&str; 4] = ["workers", "resume", "worker-timeout", "backup-after"];

pub(crate) struct Settings {
    job: Job,
    yfs: PathBuf,
    workers: Option<u32>,
    spark: Option<String>,
}

impl Settings {
    pub fn parse(settings: &[&OsStr], inputs: &[&OsStr]) -> Result<Self> {
        let mut given = Given::new(settings);
        let has = |name: &str| given.0.contains_key(name.as_bytes());
        if let Some(other) = NOT_ON_SPARK.into_iter().find(|&other| has("spark") && has(other)) {
            return Err(invalid(format!("the setting {other} cannot be used with spark")));
        }
        let program = match (given.take("app"), given.take("map"), given.take("reduce")) {
            (Some(plugin), None, None) => Program::Plugin(plugin.into()),
            (None, Some(map), reduce) => {
                Program::Commands { map: map.into(), reduce: reduce.map(Into::into) }
            }
            _ => return Err(invalid("a job takes either the setting app, or map and reduce")),
        };
        let output = given.take("output").ok_or_else(|| invalid("the setting output is missing"))?;
        let size = |text: &str| text.parse().map(|size: ByteSize| size.as_u64());
        let flag = |text: &str| if text.is_empty() { Ok(true) } else { Err("it takes no value") };

        let mut job = Job::new(program, inputs.iter().map(Into::into).collect(), output.into());
        job.reduces = given.parse("reduces", str::parse)?.unwrap_or(job.reduces);
        job.memory = given.parse("memory", size)?.unwrap_or(job.memory);
        job.split_size = given.parse("split-size", size)?.unwrap_or(job.split_size);
        job.overwrite = given.parse("overwrite", flag)?.is_some();
        job.resume = given.parse("resume", flag)?.is_some();
        job.attempts = given.parse("attempts", str::parse)?.unwrap_or(job.attempts);
        job.worker_timeout = given.parse("worker-timeout", parse_duration)?.unwrap_or(job.worker_timeout);
        job.task_timeout = given.parse("task-timeout", parse_duration)?.unwrap_or(job.task_timeout);
        job.backup_after = given.parse("backup-after", parse_duration)?.unwrap_or(job.backup_after);
        let settings = Self {
            job,
            yfs: given.take("yfs").unwrap_or("yfs".as_ref()).into(),
            workers: given.parse("workers", str::parse)?,
            spark: given.parse("spark", str::parse)?,
        };
        match given.0.keys().next() {
            Some(unknown) => Err(invalid(format!("unknown setting \"{}\"", unknown.escape_ascii()))),
            None => Ok(settings),
        }
    }

    pub fn run(&self, observe: impl FnMut(&Progress) -> ControlFlow<()>) -> Result<Progress> {
        match &self.spark {
            Some(master) => self.job.run_on_spark(&self.yfs, master, observe),
            None => self.job.run(&self.yfs, self.workers, observe),
        }
    }
}

fn invalid(reason: impl Into<String>) -> Error {
    ErrorKind::Invalid.because(reason)
}

/// The settings not yet taken. Of two with one name, the later counts.
struct Given<'a>(BTreeMap<&'a [u8], &'a OsStr>);

impl<'a> Given<'a> {
    fn new(settings: &[&'a OsStr]) -> Self {
        let split = |setting: &&'a OsStr| {
            let mut parts = setting.as_bytes().splitn(2, |&byte| byte == b'=');
            (parts.next().unwrap_or_default(), OsStr::from_bytes(parts.next().unwrap_or_default()))
        };
        Self(settings.iter().map(split).collect())
    }

    fn take(&mut self, name: &str) -> Option<&'a OsStr> {
        self.0.remove(name.as_bytes())
    }

    fn parse<T, E: Display>(
        &mut self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let parse = |value: &OsStr| {
            parse(&value.to_string_lossy())
                .map_err(|cause| invalid(format!("{name} cannot be {value:?}: {cause}")))
        };
        self.take(name).map(parse).transpose()
    }
}
