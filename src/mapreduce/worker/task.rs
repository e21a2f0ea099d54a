//! What an attempt at a task is told. Every way of running a job runs its tasks through here.

use std::path::PathBuf;

use super::{with_commands, with_plugin};
use crate::Result;
use crate::mapreduce::activity::Activity;
use crate::mapreduce::input::split::Split;
use crate::mapreduce::program::App;
use crate::mapreduce::shell::Shell;
use crate::mapreduce::shuffle::merge::{Merge, Scratch};
use crate::mapreduce::shuffle::order::ValueOrder;
use crate::mapreduce::shuffle::segment::Segment;
use crate::rpc::protocol::marshal::wire_struct;

wire_struct! {
    /// All that an attempt needs, except the program.
    #[derive(Clone, Debug)]
    pub struct TaskSpec {
        /// Its number among the maps, or among the reduces.
        pub number: u32,
        /// A map task's input. A reduce task has none.
        pub splits: Vec<Split>,
        pub maps: u32,
        pub reduces: u32,
        pub memory: u64,
        pub csv: bool,
        pub sort_values: Option<ValueOrder>,
        pub tab_output: bool,
        pub shell: Shell,
        /// Holds the accepted map outputs, each named by its number.
        pub map_outputs: PathBuf,
        /// Holds spills.
        pub scratch: PathBuf,
        /// The attempt's own name in the work folder, after which its notes are named.
        pub attempt_file: PathBuf,
        /// That file, or on Spark one on the executor's disk.
        pub result: PathBuf,
    }
}

impl TaskSpec {
    /// Gives the number of records written. An error of kind `Handler` is the program's own.
    pub fn run(&self, app: &App, activity: &Activity) -> Result<u64> {
        match app {
            App::Plugin(plugin) if self.splits.is_empty() => with_plugin::reduce(self, plugin, activity),
            App::Plugin(plugin) => with_plugin::map(self, plugin, activity),
            App::Commands(scripts) => with_commands::run(self, scripts, activity),
        }
    }

    pub fn scratch<'a>(&'a self, activity: &'a Activity) -> Scratch<'a> {
        Scratch { folder: &self.scratch, memory: self.memory as usize, activity }
    }

    /// A reduce task's input.
    pub fn merge<'a>(&'a self, activity: &'a Activity) -> Result<Merge<'a>> {
        Merge::new(self.segments(), self.scratch(activity))
    }

    /// Whether this is one of several reduce tasks, and no key falls to it.
    pub fn is_spare(&self, activity: &Activity) -> Result<bool> {
        for segment in self.segments() {
            activity.record_step()?;
            if !segment?.is_empty() {
                return Ok(false);
            }
        }
        Ok(self.reduces > 1)
    }

    fn segments(&self) -> impl ExactSizeIterator<Item = Result<Segment>> {
        (0..self.maps).map(|map| Segment::of_map_output(self.map_outputs.join(map.to_string()), self.number))
    }
}
