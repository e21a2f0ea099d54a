//! Runs a task by calling a plugin.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;

use super::notes::Bookmark;
use super::output::OutputFile;
use super::task::TaskSpec;
use crate::mapreduce::activity::Activity;
use crate::mapreduce::input::csv::read_records;
use crate::mapreduce::input::text::read_split;
use crate::mapreduce::program::{InputUnit, no_reducer};
use crate::mapreduce::shuffle::combiner::Combiner;
use crate::mapreduce::shuffle::merge::Scratch;
use crate::mapreduce::shuffle::record::check_size;
use crate::mapreduce::shuffle::sorter::Sorter;
use crate::sys::plugin::Plugin;
use crate::{ErrorKind, Result};

pub fn map(task: &TaskSpec, plugin: &Plugin, activity: &Activity) -> Result<u64> {
    if task.reduces == 0 {
        let mut output = OutputFile::create(&task.result)?;
        map_splits(task, plugin, activity, |key, value| output.write_pair(key, value, task.tab_output))?;
        return output.finish();
    }
    let scratch = task.scratch(activity);
    let (mut sorter, records);
    // A combiner joins values that are neighbours in the input, which a sort would have parted.
    if let Some(combine) = plugin.combiner().filter(|_| task.sort_values.is_none()) {
        let memory = scratch.memory / 2;
        sorter = Sorter::new(task.reduces, None, Scratch { memory, ..scratch });
        let mut combiner = Combiner::new(combine, memory, &mut sorter);
        records = map_splits(task, plugin, activity, |key, value| combiner.push(key, value))?;
        combiner.flush()?;
    } else {
        sorter = Sorter::new(task.reduces, task.sort_values, scratch);
        records = map_splits(task, plugin, activity, |key, value| sorter.push(key, value))?;
    }
    sorter.finish(&task.result)?;
    Ok(records)
}

pub fn reduce(task: &TaskSpec, plugin: &Plugin, activity: &Activity) -> Result<u64> {
    let reduce = plugin.reducer().ok_or_else(no_reducer)?;
    let mut output = OutputFile::create(&task.result)?;
    task.merge(activity)?.drain_groups(task.sort_values, |key, values| {
        reduce.call(key, values, |value| {
            activity.record_step()?;
            output.write_pair(key, value, task.tab_output)
        })
    })?;
    output.finish()
}

/// A plugin's pass over a task's splits. Gives the number of records.
fn map_splits(
    task: &TaskSpec,
    plugin: &Plugin,
    activity: &Activity,
    mut take: impl FnMut(&[u8], &[u8]) -> Result<()>,
) -> Result<u64> {
    let bookmark = if task.splits.len() > 1 { Some(Bookmark::create(&task.attempt_file)?) } else { None };
    let mark = |number| bookmark.as_ref().map_or(Ok(()), |bookmark| bookmark.set(number));
    let mut records = 0;
    for (number, split) in task.splits.iter().enumerate() {
        mark(number)?;
        let name = CString::new(split.name.as_os_str().as_bytes());
        let name = name.map_err(|_| ErrorKind::Invalid.because("an input's name holds a NUL"))?;
        let map = |content: &[u8]| {
            activity.record_step()?;
            plugin.map(&name, content, |key, value| {
                activity.record_step()?;
                check_size(key.len().saturating_add(value.len()))?;
                records += 1;
                take(key, value)
            })
        };
        match InputUnit::of(plugin)? {
            InputUnit::Lines if split.header_in_doubt => read_split(split, InputUnit::WholeText, map)?,
            // A plugin cannot tell its first call from the others, so each gets the header.
            InputUnit::Lines if task.csv => read_records(split, map)?,
            unit => read_split(split, unit, map)?,
        }
    }
    mark(task.splits.len())?;
    Ok(records)
}
