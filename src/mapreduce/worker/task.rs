//! Runs one attempt at one task. Every way of running a job comes through here.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use super::command::{self, Feed, LineRecords};
use super::output::OutputFile;
use crate::mapreduce::activity::Activity;
use crate::mapreduce::input::split::{Reading, Split};
use crate::mapreduce::input::text::read_split;
use crate::mapreduce::program::{App, no_reducer};
use crate::mapreduce::shuffle::combiner::Combiner;
use crate::mapreduce::shuffle::merge::{Merge, Scratch};
use crate::mapreduce::shuffle::record::check_size;
use crate::mapreduce::shuffle::segment::Segment;
use crate::mapreduce::shuffle::sorter::Sorter;
use crate::rpc::protocol::marshal::wire_struct;
use crate::sys::plugin::Plugin;
use crate::{ErrorKind, Result};

wire_struct! {
    /// All that an attempt needs, except the program.
    #[derive(Clone, Debug)]
    pub struct Task {
        /// Its number among the maps, or among the reduces.
        pub number: u32,
        /// A map task's input. A reduce task has none.
        pub split: Option<Split>,
        pub maps: u32,
        pub reduces: u32,
        pub memory: u64,
        /// Holds the accepted map outputs, each named by its number.
        pub map_outputs: PathBuf,
        /// Holds spills.
        pub scratch: PathBuf,
        /// The one file that this attempt writes, and no other does.
        pub result: PathBuf,
    }
}

impl Task {
    /// Gives the number of records written. An error of kind `Handler` is the program's own.
    pub fn run(&self, app: &App, activity: &Arc<Activity>) -> Result<u64> {
        match (app, &self.split) {
            (App::Plugin(plugin), Some(split)) => {
                self.map_with_plugin(plugin, app.reading()?, split, activity)
            }
            (App::Plugin(plugin), None) => self.reduce_with_plugin(plugin, activity),
            (App::Commands { map, .. }, Some(split)) => self.map_with_command(map, split, activity),
            (App::Commands { reduce, .. }, None) => {
                self.reduce_with_command(reduce.as_ref().ok_or_else(no_reducer)?, activity)
            }
        }
    }

    fn scratch<'a>(&'a self, activity: &'a Activity) -> Scratch<'a> {
        Scratch { folder: &self.scratch, memory: self.memory as usize, activity }
    }

    fn map_with_plugin(
        &self,
        plugin: &Plugin,
        reading: Reading,
        split: &Split,
        activity: &Activity,
    ) -> Result<u64> {
        let mapping = Mapping { plugin, reading, split, activity };
        if self.reduces == 0 {
            let mut output = OutputFile::create(&self.result)?;
            mapping.run(|key, value| output.write_pair(key, value))?;
            return output.finish();
        }
        let mut scratch = self.scratch(activity);
        let (mut sorter, records);
        if let Some(combine) = plugin.combiner() {
            scratch.memory /= 2;
            sorter = Sorter::new(self.reduces, scratch);
            let mut combiner = Combiner::new(combine, scratch.memory, &mut sorter);
            records = mapping.run(|key, value| combiner.push(key, value))?;
            combiner.flush()?;
        } else {
            sorter = Sorter::new(self.reduces, scratch);
            records = mapping.run(|key, value| sorter.push(key, value))?;
        }
        sorter.finish(&self.result)?;
        Ok(records)
    }

    fn reduce_with_plugin(&self, plugin: &Plugin, activity: &Activity) -> Result<u64> {
        let reduce = plugin.reducer().ok_or_else(no_reducer)?;
        let mut output = OutputFile::create(&self.result)?;
        self.merge(activity)?.drain_groups(|key, values| {
            reduce.call(key, values, |value| {
                activity.record_step()?;
                output.write_pair(key, value)
            })
        })?;
        output.finish()
    }

    fn merge<'a>(&'a self, activity: &'a Activity) -> Result<Merge<'a>> {
        let open = |map: u32| Segment::of_map_output(self.map_outputs.join(map.to_string()), self.number);
        Merge::new((0..self.maps).map(open), self.scratch(activity))
    }

    /// The variables have the names that Hadoop Streaming gives them.
    fn shell(&self, script: &OsStr) -> Command {
        let mut command = command::shell(script);
        command.env("mapreduce_task_partition", self.number.to_string());
        if let Some(split) = &self.split {
            command.env("mapreduce_map_input_file", &split.name);
        }
        command
    }

    fn map_with_command(&self, script: &OsStr, split: &Split, activity: &Arc<Activity>) -> Result<u64> {
        let (split, feed_activity) = (split.clone(), activity.clone());
        let feed = move |input: &mut Feed| {
            read_split(&split, Reading::Lines, |lines| {
                feed_activity.record_step()?;
                input.write(lines)
            })
        };
        if self.reduces == 0 {
            return self.command_to_output(script, activity, feed);
        }
        let mut sorter = Sorter::new(self.reduces, self.scratch(activity));
        let mut records = 0;
        let mut push = |key: &[u8], value: &[u8]| {
            records += 1;
            sorter.push(key, value)
        };
        let mut lines = LineRecords::default();
        command::run(&mut self.shell(script), activity, feed, |bytes| lines.feed(bytes, &mut push))?;
        lines.finish(push)?;
        sorter.finish(&self.result)?;
        Ok(records)
    }

    fn reduce_with_command(&self, script: &OsStr, activity: &Arc<Activity>) -> Result<u64> {
        let (task, feed_activity) = (self.clone(), activity.clone());
        self.command_to_output(script, activity, move |input| {
            task.merge(&feed_activity)?.drain(|key, value| {
                input.write(key)?;
                input.write(value)?;
                input.write(b"\n")
            })
        })
    }

    fn command_to_output(
        &self,
        script: &OsStr,
        activity: &Activity,
        feed: impl FnOnce(&mut Feed) -> Result<()> + Send + 'static,
    ) -> Result<u64> {
        let mut output = OutputFile::create(&self.result)?;
        command::run(&mut self.shell(script), activity, feed, |bytes| output.write(bytes))?;
        output.finish()
    }
}

/// A plugin's pass over one split.
struct Mapping<'a> {
    plugin: &'a Plugin,
    reading: Reading,
    split: &'a Split,
    activity: &'a Activity,
}

impl Mapping<'_> {
    fn run(&self, mut take: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<u64> {
        let name = CString::new(self.split.name.as_os_str().as_bytes());
        let name = name.map_err(|_| ErrorKind::Invalid.because("an input's name holds a NUL"))?;
        let mut records = 0;
        read_split(self.split, self.reading, |content| {
            self.activity.record_step()?;
            self.plugin.map(&name, content, |key, value| {
                self.activity.record_step()?;
                check_size(key.len().saturating_add(value.len()))?;
                records += 1;
                take(key, value)
            })
        })?;
        Ok(records)
    }
}
