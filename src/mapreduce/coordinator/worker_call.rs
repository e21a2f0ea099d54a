//! A worker's call, which is answered in the version of the protocol that it came in.

use crate::mapreduce::worker::messages::{Order, POLL, Poll};
use crate::mapreduce::worker::version_1::{POLL_1, Version1};
use crate::rpc::{Call, Encode};
use crate::{Error, Result};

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
        if self.is_version_1() { Ok(self.call.decode::<Version1<Poll>>()?.0) } else { self.call.decode() }
    }

    pub fn order(self, order: &Order) {
        if self.is_version_1() { self.reply(&Version1(order)) } else { self.reply(order) }
    }

    pub fn reply(self, answer: &impl Encode) {
        self.call.reply(0, answer);
    }

    pub fn fail(self, error: Error) {
        self.call.fail(error);
    }
}
