//! Version 1 of a worker's call, which release 54091a8 speaks. Its tasks say less.

use std::path::PathBuf;

use super::messages::{Assignment, Order, Poll};
use super::task::Task;
use crate::Result;
use crate::mapreduce::input::split::Split;
use crate::mapreduce::shell::Shell;
use crate::rpc::{Decode, Encode, Reader};

pub const POLL_1: u32 = 0x6d72_0001;

/// A message in the form that version 1 gives it.
pub struct Version1<T>(pub T);

impl Encode for Version1<&Poll> {
    fn encode(&self, out: &mut Vec<u8>) {
        let Poll { worker, program_digest, report, .. } = self.0;
        (worker, program_digest, report).encode(out);
    }
}

impl Decode for Version1<Poll> {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        let (worker, program_digest, report) = input.read()?;
        Ok(Self(Poll { worker, joining: false, program_digest, report }))
    }
}

/// Only for a plan that suits version 1, since it leaves out all but the first split, and the newer settings.
impl Encode for Version1<&Assignment> {
    fn encode(&self, out: &mut Vec<u8>) {
        let Assignment { attempt, task, heartbeat, stop_timeout } = self.0;
        let split = task.splits.first().map(Version1);
        (attempt, task.number, split, task.maps, task.reduces, task.memory).encode(out);
        (&task.map_outputs, &task.scratch, &task.result, heartbeat, stop_timeout).encode(out);
    }
}

impl Decode for Version1<Assignment> {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        let (attempt, number) = input.read()?;
        let split: Option<Version1<Split>> = input.read()?;
        let (maps, reduces, memory, map_outputs, scratch) = input.read()?;
        let result: PathBuf = input.read()?;
        let (heartbeat, stop_timeout) = input.read()?;
        let task = Task {
            number,
            splits: Vec::from_iter(split.map(|Version1(split)| split)),
            maps,
            reduces,
            memory,
            csv: false,
            header: true,
            sort_values: None,
            tab_output: false,
            shell: Shell::default(),
            map_outputs,
            scratch,
            attempt_file: result.clone(),
            result,
        };
        Ok(Self(Assignment { attempt, task, heartbeat, stop_timeout }))
    }
}

impl Encode for Version1<&Order> {
    fn encode(&self, out: &mut Vec<u8>) {
        self.0.encode_with(out, |assignment, out| Version1(assignment).encode(out));
    }
}

impl Decode for Version1<Order> {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        Order::decode_with(input, |input| Ok(input.read::<Version1<Assignment>>()?.0)).map(Self)
    }
}

impl Encode for Version1<&Split> {
    fn encode(&self, out: &mut Vec<u8>) {
        let Split { name, path, compressed, start, end, size, modified, .. } = self.0;
        (name, path, compressed, start, end, size, modified).encode(out);
    }
}

impl Decode for Version1<Split> {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        let (name, path, compressed, start, end, size, modified) = input.read()?;
        Ok(Self(Split { name, path, compressed, encoding: None, header: 0, start, end, size, modified }))
    }
}
