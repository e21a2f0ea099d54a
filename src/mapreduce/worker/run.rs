//! One attempt at one task. Every way of running a job comes through here.

use std::sync::Arc;

use super::task::Task;
use super::{with_commands, with_plugin};
use crate::Result;
use crate::mapreduce::activity::Activity;
use crate::mapreduce::program::App;

/// Gives the number of records written. An error of kind `Handler` is the program's own.
pub fn run_task(task: &Task, app: &App, activity: &Arc<Activity>) -> Result<u64> {
    match app {
        App::Plugin(plugin) if task.splits.is_empty() => with_plugin::reduce(task, plugin, activity),
        App::Plugin(plugin) => with_plugin::map(task, plugin, app.reading()?, activity),
        App::Commands(commands) => with_commands::run(task, commands, activity),
    }
}
