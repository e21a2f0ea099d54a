//! The one call between a worker and its coordinator: a report in, an order out.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

use super::task::TaskSpec;
use crate::rpc::protocol::marshal::{malformed, wire_struct};
use crate::rpc::{Decode, Encode, Reader};
use crate::{Error, ErrorKind, Result};

/// Raised whenever these messages change, or what a worker makes of them.
pub const VERSION: u32 = 3;

pub const POLL: u32 = procedure(VERSION);

/// Each version has a procedure of its own, so that no peer misreads another's.
pub const fn procedure(version: u32) -> u32 {
    0x6d72_0000 + version
}

pub fn other_version(worker: u32, coordinator: u32) -> Error {
    ErrorKind::Denied.because(format!(
        "the worker speaks version {worker} of the MapReduce protocol, and the coordinator version \
         {coordinator}; run the same release of yfs on both"
    ))
}

/// Gives a worker the identity under which the coordinator that started it expects it.
pub const WORKER_ID_VARIABLE: &str = "YFS_MR_WORKER_ID";

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub struct WorkerId { pub number: u64 }
}

wire_struct! {
    /// It names the attempt's file.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
    pub struct AttemptId { pub number: u64 }
}

/// What a worker says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WorkerReport {
    Idle,
    Running { attempt: AttemptId, progress: u64 },
    Finished { attempt: AttemptId, records: u64 },
    Failed { attempt: AttemptId, reason: String, fatal: bool },
    Leaving,
}

wire_struct! {
    pub struct WorkerPoll {
        pub worker: WorkerId,
        /// The first call is answered with the job's `Shell` and not with an order. Its digest
        /// leaves out the scripts, which the worker may need the job's variables to find.
        pub joining: bool,
        pub program_digest: Vec<u8>,
        pub report: WorkerReport,
    }
}

wire_struct! {
    pub struct Assignment {
        pub attempt: AttemptId,
        pub task: TaskSpec,
        pub heartbeat: Duration,
        /// How long an abandoned attempt may take to stop.
        pub stop_timeout: Duration,
    }
}

pub enum WorkerOrder {
    Run(Box<Assignment>),
    /// Carry on, working or waiting, and report again.
    Continue,
    Abandon,
    Exit {
        failure: Option<String>,
    },
}

impl Encode for WorkerOrder {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Run(assignment) => (0u8, &**assignment).encode(out),
            Self::Continue => 1u8.encode(out),
            Self::Abandon => 2u8.encode(out),
            Self::Exit { failure } => (3u8, failure).encode(out),
        }
    }
}

impl Decode for WorkerOrder {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        Ok(match input.read::<u8>()? {
            0 => Self::Run(Box::new(input.read()?)),
            1 => Self::Continue,
            2 => Self::Abandon,
            3 => Self::Exit { failure: input.read()? },
            other => return Err(malformed(format!("unknown order {other}"))),
        })
    }
}

impl Encode for WorkerReport {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Idle => 0u8.encode(out),
            Self::Running { attempt, progress } => (1u8, attempt, progress).encode(out),
            Self::Finished { attempt, records } => (2u8, attempt, records).encode(out),
            Self::Failed { attempt, reason, fatal } => (3u8, attempt, reason, fatal).encode(out),
            Self::Leaving => 4u8.encode(out),
        }
    }
}

impl Decode for WorkerReport {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        Ok(match input.read::<u8>()? {
            0 => Self::Idle,
            1 => Self::Running { attempt: input.read()?, progress: input.read()? },
            2 => Self::Finished { attempt: input.read()?, records: input.read()? },
            3 => Self::Failed { attempt: input.read()?, reason: input.read()?, fatal: input.read()? },
            4 => Self::Leaving,
            other => return Err(malformed(format!("unknown report {other}"))),
        })
    }
}

/// A string of any bytes.
impl Encode for OsString {
    fn encode(&self, out: &mut Vec<u8>) {
        self.as_bytes().encode(out);
    }
}

impl Decode for OsString {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        input.read().map(Self::from_vec)
    }
}

/// A string of any bytes.
impl Encode for PathBuf {
    fn encode(&self, out: &mut Vec<u8>) {
        self.as_os_str().as_bytes().encode(out);
    }
}

impl Decode for PathBuf {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        input.read::<OsString>().map(Self::from)
    }
}
