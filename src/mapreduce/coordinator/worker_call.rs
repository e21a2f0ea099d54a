//! A worker's call, in the present protocol or in version 1, whose tasks say less.

use crate::mapreduce::worker::messages::{Assignment, Order, POLL, Poll};
use crate::rpc::{Call, Encode};
use crate::{Error, Result};

const POLL_1: u32 = 0x6d72_0001;

pub const PROCEDURES: [u32; 2] = [POLL, POLL_1];

pub struct WorkerCall {
    procedure: u32,
    call: Call,
}

impl WorkerCall {
    pub fn new(procedure: u32, call: Call) -> Self {
        Self { procedure, call }
    }

    pub fn is_version_1(&self) -> bool {
        self.procedure == POLL_1
    }

    pub fn poll(&self) -> Result<Poll> {
        if !self.is_version_1() {
            return self.call.decode();
        }
        let (worker, program_digest, report) = self.call.decode()?;
        Ok(Poll { worker, joining: false, program_digest, report })
    }

    pub fn order(self, order: &Order) {
        match order {
            Order::Run(assignment) if self.is_version_1() => self.reply(&RunInVersion1(assignment)),
            _ => self.reply(order),
        }
    }

    pub fn reply(self, answer: &impl Encode) {
        self.call.reply(0, answer);
    }

    pub fn fail(self, error: Error) {
        self.call.fail(error);
    }
}

/// Only for a plan that suits version 1, since it leaves out all but the first split, and the newer settings.
struct RunInVersion1<'a>(&'a Assignment);

impl Encode for RunInVersion1<'_> {
    fn encode(&self, out: &mut Vec<u8>) {
        let Assignment { attempt, task, heartbeat, stop_timeout } = self.0;
        let split = task.splits.first().map(|split| {
            (&split.name, &split.path, split.compressed, split.start, split.end, split.size, split.modified)
        });
        (0u8, attempt, task.number, split, task.maps, task.reduces, task.memory).encode(out);
        (&task.map_outputs, &task.scratch, &task.result, heartbeat, stop_timeout).encode(out);
    }
}
