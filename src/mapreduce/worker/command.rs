//! Runs a map or reduce command between pipes, with a thread for each.

use std::io::{self, BufRead, BufReader, BufWriter, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread;

use crate::mapreduce::activity::Activity;
use crate::mapreduce::counters::Counters;
use crate::mapreduce::errors::{cannot, no_thread};
use crate::mapreduce::limits::BLOCK_BYTES;
use crate::mapreduce::shuffle::record::check_size;
use crate::sys::children::ProcessGroup;
use crate::{Error, ErrorKind, Result, sys};

/// A command's standard input. Like `head`, a command may stop reading, and the rest is then
/// dropped. Its status tells whether that was meant.
pub struct Feed(Option<BufWriter<PipeWriter>>);

impl Feed {
    pub fn is_closed(&self) -> bool {
        self.0.is_none()
    }

    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(pipe) = &mut self.0 else { return Ok(()) };
        pipe.write_all(bytes).or_else(|error| self.handle_error(error))
    }

    fn flush(&mut self) -> Result<()> {
        let Some(pipe) = &mut self.0 else { return Ok(()) };
        pipe.flush().or_else(|error| self.handle_error(error))
    }

    #[cold]
    fn handle_error(&mut self, error: io::Error) -> Result<()> {
        if error.kind() != io::ErrorKind::BrokenPipe {
            return Err(Error::system("write to the command", error));
        }
        self.0 = None;
        Ok(())
    }
}

/// Runs `command` on what `feed` writes, passes its output to `take`, and adds to `counters`.
pub fn run(
    mut command: Command,
    activity: &Activity,
    counters: &mut Counters,
    feed: impl FnOnce(&mut Feed) -> Result<()> + Send,
    take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<ExitStatus> {
    let no_pipe = |error| Error::system("make a pipe", error);
    let (stdin, input) = io::pipe().map_err(no_pipe)?;
    let (errors, mut stderr) = io::pipe().map_err(no_pipe)?;
    command.stdin(stdin).stderr(stderr.try_clone().map_err(no_pipe)?);
    // Ends the reading, since a process that has left the command's group may hold the pipe for ever.
    let last_line = &format!("reporter:end:{}\n", sys::random_u64());
    let read_errors = || read_errors(errors, last_line, activity, counters);
    let write_input = || {
        let mut input = Feed(Some(BufWriter::with_capacity(BLOCK_BYTES, input)));
        feed(&mut input).and_then(|()| input.flush()).inspect_err(|_| activity.cancel())
    };
    // The threads come first, so that no command runs without them. On them a closed pipe raises no SIGPIPE.
    thread::scope(move |scope| {
        let reporter = sys::spawn_scoped(scope, "yfs-mr-errors", read_errors).map_err(no_thread)?;
        let feeder = sys::spawn_scoped(scope, "yfs-mr-feed", write_input).map_err(no_thread)?;
        let status = run_to_end(command, activity, take);
        let unreadable = |error| Error::system("read the command's standard error", error);
        stderr.write_all(last_line.as_bytes()).map_err(unreadable)?;
        drop(stderr);
        reporter.join().map_err(|_| ErrorKind::Internal)?.map_err(unreadable)?;
        feeder.join().map_err(|_| ErrorKind::Internal)??;
        status
    })
}

/// Nothing is left of the command's group afterwards.
fn run_to_end(
    mut command: Command,
    activity: &Activity,
    take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<ExitStatus> {
    let cannot_run = |error| Error::system("run /bin/sh", error);
    let group = Arc::new(ProcessGroup::new().map_err(cannot_run)?);
    let mut child = group.spawn(command.stdout(Stdio::piped())).map_err(cannot_run)?;
    // It holds the end of the pipe whose closing the feeder must notice.
    drop(command);
    activity.watch(&group);
    let taken = read_output(child.stdout.take().expect("it is piped"), activity, take);
    if taken.is_err() {
        group.kill();
    }
    let status = child.wait();
    taken.and(status.map_err(cannot_run))
}

fn read_output(
    mut stdout: impl Read,
    activity: &Activity,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut block = vec![0; BLOCK_BYTES];
    loop {
        activity.record_step()?;
        match stdout.read(&mut block) {
            Ok(0) => return Ok(()),
            Ok(count) => take(&block[..count])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(Error::system("read from the command", error)),
        }
    }
}

/// Takes Hadoop Streaming's `reporter:` lines, and passes on the rest.
fn read_errors(
    errors: PipeReader,
    last_line: &str,
    activity: &Activity,
    counters: &mut Counters,
) -> io::Result<()> {
    let (mut errors, mut buffer) = (BufReader::new(errors), Vec::new());
    loop {
        let count = errors.by_ref().take(BLOCK_BYTES as u64).read_until(b'\n', &mut buffer)?;
        let has_ended = buffer.ends_with(last_line.as_bytes());
        // A part of a long line may end with the start of `last_line`, so its end waits for the next part.
        let is_cut = count == BLOCK_BYTES && !buffer.ends_with(b"\n");
        let length = buffer.len() - if has_ended || is_cut { last_line.len() } else { 0 };
        let line = &buffer[..length];
        if line.starts_with(b"reporter:status:")
            || line.strip_prefix(b"reporter:counter:").is_some_and(|text| counters.count(text))
        {
            // A cancelled attempt is ended by its own thread.
            let _ = activity.record_step();
        } else {
            // A closed standard error is no reason to lose the job.
            let _ = io::stderr().write_all(line);
        }
        if has_ended || count == 0 {
            return Ok(());
        }
        buffer.drain(..length);
    }
}

/// Fails if the command has, or if its pipelines have noted a stage in the file `failures`.
pub fn check_status(status: ExitStatus, failures: &Path) -> Result<()> {
    let (subject, status) = match std::fs::read_to_string(failures) {
        Ok(statuses) => {
            // A full disk leaves the file empty.
            let code = statuses.lines().next().and_then(|code| code.parse().ok()).unwrap_or(u8::MAX);
            ("a stage of the command's pipeline", ExitStatus::from_raw(i32::from(code) << 8))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(cannot("read", failures)(error)),
        Err(_) if status.success() => return Ok(()),
        Err(_) => ("the command", status),
    };
    let (kind, advice) = match status.code() {
        Some(1) => {
            (ErrorKind::Handler, "; if that is grep finding nothing, write { grep PATTERN || [ $? = 1 ]; }")
        }
        // The shell could not find or start it, which no retry will mend.
        Some(126 | 127) => (ErrorKind::Invalid, ""),
        _ => (ErrorKind::Handler, ""),
    };
    Err(kind.because(format!("{subject} {}{advice}", describe_exit(status))))
}

/// How a process ended, as the rest of a sentence about it.
pub fn describe_exit(status: ExitStatus) -> String {
    let signal = |number| match signal_hook::low_level::signal_name(number) {
        Some(name) => format!("signal {number} ({name})"),
        None => format!("signal {number}"),
    };
    match status.code() {
        Some(code @ 129..=159) => {
            format!("exited with status {code}, which a shell gives for {}", signal(code - 128))
        }
        Some(code) => format!("exited with status {code}"),
        None => format!("was killed by {}", signal(status.signal().unwrap_or_default())),
    }
}

/// Cuts a mapper's output into records. A value keeps its leading tab, so that the reducer gets
/// each line exactly as the mapper wrote it.
#[derive(Default)]
pub struct LineRecords {
    unfinished: Vec<u8>,
}

impl LineRecords {
    pub fn feed(&mut self, bytes: &[u8], mut take: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', bytes) {
            let mut line = &bytes[start..end];
            if !self.unfinished.is_empty() {
                self.unfinished.extend_from_slice(line);
                line = &self.unfinished;
            }
            let (key, value) = line.split_at(memchr::memchr(b'\t', line).unwrap_or(line.len()));
            take(key, value)?;
            self.unfinished.clear();
            start = end + 1;
        }
        self.unfinished.extend_from_slice(&bytes[start..]);
        check_size(self.unfinished.len())
    }

    pub fn finish(mut self, take: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        if self.unfinished.is_empty() { Ok(()) } else { self.feed(b"\n", take) }
    }
}
