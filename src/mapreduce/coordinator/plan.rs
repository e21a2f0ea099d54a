//! A job that has been checked and cut into tasks: the maps, numbered from 0, then the reduces.

use std::ops::Range;
use std::path::PathBuf;
use std::{fs, io};

use super::manifest::Manifest;
use super::workspace::{Workspace, destination};
use crate::mapreduce::activity::Activity;
use crate::mapreduce::counters::Counters;
use crate::mapreduce::encoding::Encoding;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::input::find::find_files;
use crate::mapreduce::input::pack::{packed, unpacked};
use crate::mapreduce::input::split::Split;
use crate::mapreduce::input::survey::{SurveyedSplit, survey};
use crate::mapreduce::job::{Job, OUTPUT_PREFIX, Progress};
use crate::mapreduce::limits::{MIN_PACKED_TASKS, TASKS_WORTH_PACKING};
use crate::mapreduce::program::{App, INPUT_VARIABLES, InputUnit};
use crate::mapreduce::shell::Shell;
use crate::mapreduce::worker::messages::AttemptId;
use crate::mapreduce::worker::notes::{Bookmark, counters_file};
use crate::mapreduce::worker::task::TaskSpec;
use crate::{Error, ErrorKind, Result};

pub struct Plan {
    job: Job,
    app: App,
    shell: Shell,
    program_digest: Vec<u8>,
    /// Without the scripts that commands name.
    joining_digest: Vec<u8>,
    workspace: Workspace,
    splits: Vec<Split>,
    /// The splits of each map task.
    maps: Vec<Range<usize>>,
}

fn map_tasks(job: &Job, shell: &Shell, inputs: &[SurveyedSplit]) -> Vec<Range<usize>> {
    match job.pack {
        Some(true) => packed(inputs, job.split_size, 1),
        None if packs_unasked(job) => packed(inputs, job.split_size, MIN_PACKED_TASKS),
        Some(false) => unpacked(inputs),
        None => {
            let (tasks, fewer) = (inputs.len(), packed(inputs, job.split_size, 1).len());
            if tasks - fewer >= TASKS_WORTH_PACKING && !job.program.names_any(&INPUT_VARIABLES, shell) {
                let advice = format!("if the mapper can take several at once, --pack makes {fewer} of them");
                log::warn!("small files make this job slow, with {tasks} map tasks; {advice}");
            }
            unpacked(inputs)
        }
    }
}

/// Packing does not change such a job's output. In a map-only job each task is an output file.
fn packs_unasked(job: &Job) -> bool {
    job.pack.is_none() && job.program.is_plugin() && job.reduces > 0
}

/// The map tasks of the run that wrote the manifest `earlier`, if its finished tasks can be reused.
fn resumed_tasks(earlier: &str, planned: Manifest, unit: InputUnit) -> Option<Vec<Range<usize>>> {
    // Version 1 packed no files, and a job keeps the tasks that it started with.
    let one_each = packs_unasked(planned.job).then(|| unpacked(planned.inputs));
    [planned.maps.to_vec()].into_iter().chain(one_each).find(|maps| {
        let manifest = Manifest { maps, ..planned };
        manifest.line() == earlier || manifest.continues_released(earlier, unit)
    })
}

impl Plan {
    /// Refuses whatever can be refused before any work.
    pub fn new(job: &Job) -> Result<Self> {
        job.check()?;
        let destination = destination(&job.output, job.overwrite)?;
        let app = job.program.load()?;
        app.check_reduces(job.reduces)?;
        let unit = app.unit()?;
        let encoding = Encoding::named(job.encoding.as_deref())?;
        if unit == InputUnit::WholeBytes && job.encoding.is_some() && encoding != Encoding::Bytes {
            return Err(
                ErrorKind::Invalid.because("the plugin takes files as stored, so --encoding cannot apply")
            );
        }
        let shell = Shell::new(&job.program.scripts(), &job.env, job.pipefail, encoding);
        if job.pack == Some(true) && job.program.names_any(&INPUT_VARIABLES, &shell) {
            let reason = "with --pack a mapper reads several files, so no variable can name its input file";
            return Err(ErrorKind::Invalid.because(reason));
        }
        let (program_digest, joining_digest) = (job.program.digest(Some(&shell))?, job.program.digest(None)?);
        let files = find_files(job)?;
        let workspace = Workspace::lock(destination, job.overwrite)?;
        let inputs = survey(job, files, unit, &workspace.pipes())?;

        let maps = map_tasks(job, &shell, &inputs);
        let planned =
            Manifest { job, program_digest: &program_digest, shell: &shell, inputs: &inputs, maps: &maps };
        let earlier = workspace.manifest().filter(|_| job.resume);
        let resumed = earlier.as_ref().and_then(|earlier| resumed_tasks(earlier, planned, unit));
        if earlier.is_some() && resumed.is_none() {
            log::warn!("the inputs, program, settings or defaults have changed, so no task is reused");
        }
        workspace.prepare(resumed.is_some())?;
        let manifest = Manifest { maps: resumed.as_ref().unwrap_or(&maps), ..planned }.line();
        let is_upgraded = resumed.is_some() && earlier.as_ref() != Some(&manifest);

        let maps = resumed.unwrap_or(maps);
        let splits = inputs.into_iter().map(|input| input.split).collect();
        let plan =
            Self { job: job.clone(), app, shell, program_digest, joining_digest, workspace, splits, maps };
        if is_upgraded {
            plan.empty_spare_outputs()?;
        }
        plan.workspace.write_manifest(&manifest)?;
        Ok(plan)
    }

    /// A folder of version 1 or 2 may hold what a reduce command wrote without any input.
    fn empty_spare_outputs(&self) -> Result<()> {
        if self.job.program.is_plugin() || !(0..self.maps()).all(|task| self.accepted(task).exists()) {
            return Ok(());
        }
        for task in self.maps()..self.tasks() {
            let output = self.accepted(task);
            if output.exists() && self.task(task, AttemptId::default()).is_spare(&Activity::default())? {
                fs::File::create(&output)
                    .and_then(|file| file.sync_all())
                    .map_err(cannot("write", &output))?;
            }
        }
        Ok(())
    }

    pub fn job(&self) -> &Job {
        &self.job
    }

    pub fn app(&self) -> &App {
        &self.app
    }

    pub fn shell(&self) -> &Shell {
        &self.shell
    }

    pub fn program_digest(&self, joining: bool) -> &[u8] {
        if joining { &self.joining_digest } else { &self.program_digest }
    }

    pub fn attempts_folder(&self) -> PathBuf {
        self.workspace.attempts()
    }

    pub fn maps(&self) -> usize {
        self.maps.len()
    }

    pub fn tasks(&self) -> usize {
        self.maps() + self.job.reduces as usize
    }

    /// Which tasks an earlier run has finished, and the progress that this makes.
    pub fn starting_point(&self) -> (Vec<bool>, Progress) {
        let finished = Vec::from_iter((0..self.tasks()).map(|task| self.accepted(task).exists()));
        let reused = finished.iter().filter(|&&finished| finished).count() as u64;
        let (maps, reduces) = (self.maps() as u64, self.job.reduces.into());
        (finished, Progress { maps, reduces, finished: reused, reused, ..Progress::default() })
    }

    fn number(&self, task: usize) -> usize {
        task.checked_sub(self.maps()).unwrap_or(task)
    }

    fn splits(&self, task: usize) -> &[Split] {
        self.maps.get(task).map_or(&[], |splits| &self.splits[splits.clone()])
    }

    pub fn task(&self, task: usize, attempt: AttemptId) -> TaskSpec {
        TaskSpec {
            number: self.number(task) as u32,
            splits: self.splits(task).to_vec(),
            maps: self.maps() as u32,
            reduces: self.job.reduces,
            memory: self.job.memory,
            csv: self.job.csv,
            sort_values: self.job.sort_values,
            tab_output: self.job.tab_output,
            shell: self.shell.clone(),
            map_outputs: self.workspace.maps(),
            scratch: self.workspace.attempts(),
            attempt_file: self.attempt_file(attempt),
            result: self.attempt_file(attempt),
        }
    }

    /// Of several files, names the one at which `attempt` ended, if that is known.
    pub fn describe(&self, task: usize, attempt: AttemptId) -> String {
        match self.splits(task) {
            [] => format!("reduce {}", self.number(task)),
            [split] => format!("map {task} ({split})"),
            all @ [first, .., last] => {
                match Bookmark::read(&self.attempt_file(attempt)).and_then(|at| all.get(at)) {
                    Some(split) => format!("map {task} (at {split}, one of {} files)", all.len()),
                    None => format!("map {task} ({} files, {first} to {last})", all.len()),
                }
            }
        }
    }

    pub fn failure(&self, task: usize, attempt: AttemptId, attempts: u32, reason: &str) -> Error {
        let times = if attempts > 1 { format!(" {attempts} times") } else { String::new() };
        ErrorKind::JobFailed.because(format!("{} failed{times}: {reason}", self.describe(task, attempt)))
    }

    fn attempt_file(&self, attempt: AttemptId) -> PathBuf {
        self.workspace.attempts().join(attempt.number.to_string())
    }

    fn accepted(&self, task: usize) -> PathBuf {
        if task < self.maps() && self.job.reduces > 0 {
            return self.workspace.maps().join(task.to_string());
        }
        self.workspace.output().join(format!("{OUTPUT_PREFIX}{}", self.number(task)))
    }

    pub fn accept(&self, task: usize, attempt: AttemptId) -> Result<()> {
        // First, so that a finished task has its counters after any crash.
        self.accept_counters(task, attempt)?;
        let file = self.attempt_file(attempt);
        fs::rename(&file, self.accepted(task)).map_err(cannot("accept", &file))
    }

    pub fn accept_counters(&self, task: usize, attempt: AttemptId) -> Result<()> {
        let file = counters_file(&self.attempt_file(attempt));
        let accepted = self.workspace.counters().join(task.to_string());
        // A run that crashed between its two renames has left another attempt's.
        let _ = fs::remove_file(&accepted);
        match fs::rename(&file, accepted) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            renamed => renamed.map_err(cannot("accept", &file)),
        }
    }

    /// Makes the output appear, once every task has been accepted, and logs the counters.
    pub fn publish(&self) -> Result<()> {
        self.workspace.publish()?;
        if let Err(error) = Counters::log_totals(&self.workspace.counters()) {
            log::warn!("the counters are lost: {error}");
        }
        Ok(())
    }

    /// Frees a dead attempt's space early. What this misses goes with the work folder.
    pub fn discard(&self, attempt: AttemptId) {
        let _ = fs::remove_file(self.attempt_file(attempt));
    }
}
