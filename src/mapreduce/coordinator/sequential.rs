//! Runs a job in the calling thread, where a debugger can follow it.

use std::ops::ControlFlow;

use super::plan::Plan;
use crate::mapreduce::activity::Activity;
use crate::mapreduce::job::{Job, Progress};
use crate::mapreduce::worker::messages::AttemptId;
use crate::{Result, sys};

impl Job {
    /// Runs every task once, in order, in this process. `observe` is as for [`Job::run`].
    pub fn run_sequential(&self, mut observe: impl FnMut(&Progress) -> ControlFlow<()>) -> Result<Progress> {
        let plan = Plan::new(self)?;
        let (finished, mut progress) = plan.starting_point();
        for task in (0..plan.tasks()).filter(|&task| !finished[task]) {
            progress.show(&mut observe)?;
            let attempt = AttemptId { number: sys::random_u64() };
            let records = plan.task(task, attempt).run(plan.app(), &Activity::default());
            let records = records.map_err(|error| plan.failure(task, attempt, 1, &error.to_string()))?;
            plan.accept(task, attempt)?;
            progress.count_finished(task, records);
        }
        plan.publish()?;
        Ok(progress)
    }
}
