//! Reads a command's standard error. Hadoop Streaming's `reporter:` lines are taken, and the rest passed on.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::sync::Arc;
use std::thread::JoinHandle;

use crate::mapreduce::activity::Activity;
use crate::mapreduce::counters::Counters;
use crate::mapreduce::limits::BLOCK_BYTES;
use crate::{Error, ErrorKind, Result, sys};

pub struct Reporter {
    pipe: PipeWriter,
    /// Ends the reading, since a process that has left the command's group may hold the pipe for ever.
    last_line: String,
    reader: JoinHandle<io::Result<Counters>>,
}

impl Reporter {
    /// Also gives the command's end of the pipe.
    pub fn start(activity: &Arc<Activity>, counters: Counters) -> Result<(Self, PipeWriter)> {
        let no_pipe = |error| Error::system("make a pipe", error);
        let (errors, pipe) = io::pipe().map_err(no_pipe)?;
        let commands_end = pipe.try_clone().map_err(no_pipe)?;
        let last_line = format!("reporter:end:{}\n", sys::random_u64());
        let (activity, awaited) = (activity.clone(), last_line.clone());
        let reader = sys::spawn("yfs-mr-errors", move || read(errors, &awaited, &activity, counters));
        let reader = reader.map_err(|error| Error::system("start a thread", error))?;
        Ok((Self { pipe, last_line, reader }, commands_end))
    }

    /// For when the command has ended.
    pub fn finish(mut self) -> Result<Counters> {
        let unreadable = |error| Error::system("read the command's standard error", error);
        self.pipe.write_all(self.last_line.as_bytes()).map_err(unreadable)?;
        drop(self.pipe);
        self.reader.join().map_err(|_| ErrorKind::Internal)?.map_err(unreadable)
    }
}

fn read(
    errors: PipeReader,
    last_line: &str,
    activity: &Activity,
    mut counters: Counters,
) -> io::Result<Counters> {
    let (mut errors, mut buffer) = (BufReader::new(errors), Vec::new());
    loop {
        buffer.clear();
        errors.by_ref().take(BLOCK_BYTES as u64).read_until(b'\n', &mut buffer)?;
        let unfinished = buffer.strip_suffix(last_line.as_bytes());
        let line = unfinished.unwrap_or(&buffer);
        if line.starts_with(b"reporter:status:")
            || line.strip_prefix(b"reporter:counter:").is_some_and(|text| counters.count(text))
        {
            // A cancelled attempt is ended by its own thread.
            let _ = activity.record_step();
        } else {
            // A closed standard error is no reason to lose the job.
            let _ = io::stderr().write_all(line);
        }
        if unfinished.is_some() || buffer.is_empty() {
            return Ok(counters);
        }
    }
}
