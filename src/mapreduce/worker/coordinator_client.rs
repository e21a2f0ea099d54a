//! A worker's calls to its coordinator.

use std::time::Duration;

use super::messages::{
    POLL, VERSION, WorkerId, WorkerOrder, WorkerPoll, WorkerReport, other_version, procedure,
};
use crate::mapreduce::limits::{CALL_TIMEOUT, MAX_HEARTBEAT};
use crate::mapreduce::program::Program;
use crate::mapreduce::shell::Shell;
use crate::rpc::Client;
use crate::{ErrorKind, Result};

pub struct CoordinatorClient {
    client: Client,
    worker: WorkerId,
    program_digest: Vec<u8>,
}

impl CoordinatorClient {
    pub fn join(address: &str, worker: WorkerId, program: &Program) -> Result<Self> {
        let poll = WorkerPoll {
            worker,
            joining: true,
            program_digest: program.digest(None)?,
            report: WorkerReport::Idle,
        };
        let client = Client::connect(address, 2 * CALL_TIMEOUT)?;
        let shell = match try_twice(|| client.call::<Shell>(POLL, &poll, CALL_TIMEOUT)) {
            Ok(reply) => reply.value,
            Err(error) if error.kind() == ErrorKind::NoProcedure => {
                return Err(earlier_version(&client).map_or(error, |theirs| other_version(VERSION, theirs)));
            }
            Err(error) => return Err(error),
        };
        Ok(Self { client, worker, program_digest: program.digest(Some(&shell))? })
    }

    pub fn report(&self, report: WorkerReport) -> Result<WorkerOrder> {
        try_twice(|| self.call(report.clone(), CALL_TIMEOUT))
    }

    /// A coordinator that does not hear of it notices the silence.
    pub fn leave(self) {
        let _ = self.call(WorkerReport::Leaving, MAX_HEARTBEAT);
    }

    fn call(&self, report: WorkerReport, timeout: Duration) -> Result<WorkerOrder> {
        let program_digest = self.program_digest.clone();
        let poll = WorkerPoll { worker: self.worker, joining: false, program_digest, report };
        Ok(self.client.call(POLL, &poll, timeout)?.value)
    }
}

/// A coordinator calls an empty message to its own procedure malformed.
fn earlier_version(client: &Client) -> Option<u32> {
    (1..VERSION).rev().find(|&version| {
        let answer = client.call::<()>(procedure(version), &(), CALL_TIMEOUT);
        answer.is_err_and(|error| error.kind() == ErrorKind::BadArguments)
    })
}

/// A call also times out if this process is stopped during it.
fn try_twice<T>(call: impl Fn() -> Result<T>) -> Result<T> {
    match call() {
        Ok(answer) => Ok(answer),
        Err(_) => call(),
    }
}
