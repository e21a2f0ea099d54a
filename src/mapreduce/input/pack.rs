//! Groups small files into map tasks, since a task costs far more than a small file does.
//! The groups depend on the input alone, so any number of workers gives the same output.

use std::ops::Range;

use super::survey::SurveyedSplit;
use crate::mapreduce::limits::{FILE_COST_BYTES, MAX_PACKED_FILES};

/// A task for each input.
pub fn unpacked(inputs: &[SurveyedSplit]) -> Vec<Range<usize>> {
    (0..inputs.len()).map(|input| input..input + 1).collect()
}

/// Neighbours share a task of up to `split_size` bytes, or less if that leaves under `least_tasks`.
pub fn packed(inputs: &[SurveyedSplit], split_size: u64, least_tasks: u64) -> Vec<Range<usize>> {
    let cost = |input: &SurveyedSplit| (input.split.end - input.split.start).saturating_add(FILE_COST_BYTES);
    let most = split_size.min(inputs.iter().map(cost).fold(0, u64::saturating_add) / least_tasks);
    let (mut tasks, mut filled) = (Vec::<Range<usize>>::new(), 0u64);
    for (number, input) in inputs.iter().enumerate() {
        filled = filled.saturating_add(cost(input));
        match tasks.last_mut() {
            Some(task) if input.can_follow && filled <= most && task.len() < MAX_PACKED_FILES => {
                task.end += 1
            }
            _ => {
                tasks.push(number..number + 1);
                filled = cost(input);
            }
        }
    }
    tasks
}
