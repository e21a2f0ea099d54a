//! Runs a task through shell commands, as Hadoop Streaming does.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use super::command::{self, Feed, LineRecords};
use super::notes::{counters_file, failures_file};
use super::output::OutputFile;
use super::task::TaskSpec;
use crate::mapreduce::activity::Activity;
use crate::mapreduce::counters::Counters;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::input::text::read_split;
use crate::mapreduce::pipeline::FAILURES_VARIABLE;
use crate::mapreduce::program::{INPUT_VARIABLES, InputUnit, Scripts, no_reducer};
use crate::mapreduce::shuffle::merge::Merge;
use crate::mapreduce::shuffle::segment::Segment;
use crate::mapreduce::shuffle::sorter::Sorter;
use crate::{ErrorKind, Result};

pub fn run(task: &TaskSpec, scripts: &Scripts, activity: &Activity) -> Result<u64> {
    let mut streaming = Streaming { task, activity, counters: Counters::default() };
    let records = if task.splits.is_empty() {
        streaming.reduce(scripts.reduce.as_ref().ok_or_else(no_reducer)?)?
    } else {
        streaming.map(&scripts.map, scripts.combine.as_deref())?
    };
    streaming.counters.save(&counters_file(&task.attempt_file))?;
    Ok(records)
}

/// Writes a command's input, on a thread of its own.
type Feeder<'a> = &'a (dyn Fn(&mut Feed) -> Result<()> + Sync);

struct Streaming<'a> {
    task: &'a TaskSpec,
    activity: &'a Activity,
    counters: Counters,
}

impl Streaming<'_> {
    fn map(&mut self, map: &OsStr, combine: Option<&OsStr>) -> Result<u64> {
        let Self { task, activity, .. } = *self;
        let splits = |input: &mut Feed| feed_splits(task, activity, input);
        if task.reduces == 0 {
            return self.write_output(map, &splits);
        }
        let Some(combine) = combine else {
            return self.sort_output(map, &splits, task.reduces, &task.result);
        };
        // One partition, so that one run of the combiner sees all keys in order.
        let sorted = task.result.with_extension("uncombined");
        let records = self.sort_output(map, &splits, 1, &sorted)?;
        let segment = Segment::of_map_output(sorted.clone(), 0)?;
        std::fs::remove_file(&sorted).map_err(cannot("remove", &sorted))?;
        if records == 0 {
            // Like a reducer, a combiner may make up a line when it gets none.
            Sorter::new(task.reduces, None, task.scratch(activity)).finish(&task.result)?;
        } else {
            let merge = || Merge::new([Ok(segment.clone())].into_iter(), task.scratch(activity));
            self.sort_output(
                combine,
                &|input| feed_merge(task, merge()?, input),
                task.reduces,
                &task.result,
            )?;
        }
        Ok(records)
    }

    fn reduce(&mut self, script: &OsStr) -> Result<u64> {
        let Self { task, activity, .. } = *self;
        if task.is_spare(activity)? {
            // As in Hadoop it runs, and may fail, but what it writes and counts is dropped.
            self.run(script, &|_| Ok(()), |_| Ok(()))?;
            self.counters = Counters::default();
            return OutputFile::create(&task.result)?.finish();
        }
        self.write_output(script, &|input| feed_merge(task, task.merge(activity)?, input))
    }

    /// Stores the command's lines as a map output, and gives their number.
    fn sort_output(&mut self, script: &OsStr, feed: Feeder, partitions: u32, path: &Path) -> Result<u64> {
        let mut sorter = Sorter::new(partitions, self.task.sort_values, self.task.scratch(self.activity));
        let (mut lines, mut records) = (LineRecords::default(), 0);
        let mut push = |key: &[u8], value: &[u8]| {
            records += 1;
            sorter.push(key, value)
        };
        self.run(script, feed, |bytes| lines.feed(bytes, &mut push))?;
        lines.finish(push)?;
        sorter.finish(path)?;
        Ok(records)
    }

    fn write_output(&mut self, script: &OsStr, feed: Feeder) -> Result<u64> {
        let mut output = OutputFile::create(&self.task.result)?;
        self.run(script, feed, |bytes| output.write(bytes))?;
        output.finish()
    }

    fn run(&mut self, script: &OsStr, feed: Feeder, take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let number = OsString::from(self.task.number.to_string());
        let input = match &self.task.splits[..] {
            [split] => Some(split.name.as_os_str()),
            _ => None,
        };
        let [new_name, old_name] = INPUT_VARIABLES;
        let variables = [("mapreduce_task_partition", Some(&*number)), (new_name, input), (old_name, input)];
        let mut command = self.task.shell.command(script, &variables)?;
        let failures = failures_file(&self.task.attempt_file);
        command.env(FAILURES_VARIABLE, &failures);
        let status = command::run(command, self.activity, &mut self.counters, feed, take)?;
        command::check_status(status, &failures)
    }
}

fn feed_splits(task: &TaskSpec, activity: &Activity, input: &mut Feed) -> Result<()> {
    for (number, split) in task.splits.iter().enumerate() {
        // The first file has given the same header.
        let mut to_skip = if number > 0 { split.clean_header as usize } else { 0 };
        // All is read even if the command stops reading, so that a fault in it fails the job every time.
        read_split(split, InputUnit::Lines, |lines| {
            activity.record_step()?;
            let skipped = to_skip.min(lines.len());
            to_skip -= skipped;
            input.write(&lines[skipped..])
        })?;
    }
    Ok(())
}

fn feed_merge(task: &TaskSpec, merge: Merge, input: &mut Feed) -> Result<()> {
    let fed = merge.drain_records(task.sort_values, |key, value| {
        input.write(key)?;
        input.write(value)?;
        input.write(b"\n")?;
        if input.is_closed() { Err(ErrorKind::Cancelled.into()) } else { Ok(()) }
    });
    if input.is_closed() { Ok(()) } else { fed }
}
