//! A job that has been checked and cut into tasks: the maps, numbered from 0, then the reduces.

use std::ops::Range;
use std::path::PathBuf;
use std::{fs, io};

use super::manifest;
use super::workspace::{Destination, Workspace};
use crate::mapreduce::activity::Activity;
use crate::mapreduce::counters::Counters;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::input::compression::Compression;
use crate::mapreduce::input::find::find_files;
use crate::mapreduce::input::pack::{packed, unpacked};
use crate::mapreduce::input::split::Split;
use crate::mapreduce::input::survey::{Input, survey};
use crate::mapreduce::job::{Job, OUTPUT_PREFIX, Progress};
use crate::mapreduce::limits::{MIN_PACKED_TASKS, TASKS_WORTH_PACKING};
use crate::mapreduce::program::{App, INPUT_VARIABLES, Reading};
use crate::mapreduce::shell::Shell;
use crate::mapreduce::worker::notes::{Bookmark, counters_file};
use crate::mapreduce::worker::task::Task;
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
    /// Whether a worker of protocol version 1 can do each task.
    suits_version_1: bool,
}

fn map_tasks(job: &Job, shell: &Shell, inputs: &[Input]) -> Vec<Range<usize>> {
    match job.pack {
        Some(true) => packed(inputs, job.split_size, 1),
        // In a map-only job each task is an output file.
        None if job.program.is_plugin() && job.reduces > 0 => {
            packed(inputs, job.split_size, MIN_PACKED_TASKS)
        }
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

fn is_read_by_version_1(input: &Input) -> bool {
    input.split.encoding.is_none() && input.compression.is_none_or(|kind| kind == Compression::Gzip)
}

/// Version 1 sets only the present one. A script that names both tries each.
fn needs_former_input_variable(job: &Job, shell: &Shell) -> bool {
    let [present, former] = INPUT_VARIABLES;
    job.program.names_any(&[former], shell) && !job.program.names_any(&[present], shell)
}

impl Plan {
    /// Refuses whatever can be refused before any work.
    pub fn new(job: &Job) -> Result<Self> {
        job.check()?;
        let destination = Destination::new(&job.output, job.overwrite)?;
        let app = job.program.load()?;
        app.check_reduces(job.reduces)?;
        let reading = app.reading()?;
        if reading == Reading::WholeBytes && job.encoding.is_some() {
            return Err(
                ErrorKind::Invalid.because("the plugin takes files as stored, so --encoding cannot apply")
            );
        }
        let shell = Shell::new(&job.program.scripts(), &job.env, job.pipefail);
        if job.pack == Some(true) && job.program.names_any(&INPUT_VARIABLES, &shell) {
            let reason = "with --pack a mapper reads several files, so no variable can name its input file";
            return Err(ErrorKind::Invalid.because(reason));
        }
        let (program_digest, joining_digest) = (job.program.digest(Some(&shell))?, job.program.digest(None)?);
        let files = find_files(job)?;
        let workspace = Workspace::lock(destination)?;
        let inputs = survey(job, files, reading, &workspace.pipes())?;

        let earlier = workspace.manifest().filter(|_| job.resume);
        let version_1 =
            earlier.filter(|line| manifest::version_1(job, &program_digest, &inputs).as_ref() == Some(line));
        let maps = if version_1.is_some() { unpacked(&inputs) } else { map_tasks(job, &shell, &inputs) };
        let current = || manifest::current(job, &program_digest, &shell, &inputs, &maps);
        workspace.prepare(&version_1.clone().unwrap_or_else(current), job.resume)?;
        let suits_version_1 = manifest::has_only_settings_of_version_1(job)
            && maps.len() == inputs.len()
            && inputs.iter().all(is_read_by_version_1)
            && !needs_former_input_variable(job, &shell);
        let splits = inputs.into_iter().map(|input| input.split).collect();
        let plan = Self {
            job: job.clone(),
            app,
            shell,
            program_digest,
            joining_digest,
            workspace,
            splits,
            maps,
            suits_version_1,
        };
        // Whatever the earlier run's version, a worker of version 1 may have taken part.
        if job.resume && suits_version_1 {
            plan.empty_spare_outputs()?;
        }
        Ok(plan)
    }

    /// Version 1 keeps what a reduce command writes without any input.
    pub fn empty_spare_outputs(&self) -> Result<()> {
        if self.job.program.is_plugin() || !(0..self.maps()).all(|task| self.accepted(task).exists()) {
            return Ok(());
        }
        for task in self.maps()..self.tasks() {
            let output = self.accepted(task);
            if output.exists() && self.task(task, 0).is_spare(&Activity::default())? {
                fs::File::create(&output)
                    .and_then(|file| file.sync_all())
                    .map_err(cannot("write", &output))?;
            }
        }
        Ok(())
    }

    pub fn suits_version_1(&self) -> bool {
        self.suits_version_1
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

    pub fn task(&self, task: usize, attempt: u64) -> Task {
        Task {
            number: self.number(task) as u32,
            splits: self.splits(task).to_vec(),
            maps: self.maps() as u32,
            reduces: self.job.reduces,
            memory: self.job.memory,
            csv: self.job.csv,
            header: self.job.header,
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
    pub fn describe(&self, task: usize, attempt: u64) -> String {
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

    pub fn failure(&self, task: usize, attempt: u64, attempts: u32, reason: &str) -> Error {
        let times = if attempts > 1 { format!(" {attempts} times") } else { String::new() };
        ErrorKind::JobFailed.because(format!("{} failed{times}: {reason}", self.describe(task, attempt)))
    }

    fn attempt_file(&self, attempt: u64) -> PathBuf {
        self.workspace.attempts().join(attempt.to_string())
    }

    fn accepted(&self, task: usize) -> PathBuf {
        if task < self.maps() && self.job.reduces > 0 {
            return self.workspace.maps().join(task.to_string());
        }
        self.workspace.output().join(format!("{OUTPUT_PREFIX}{}", self.number(task)))
    }

    pub fn accept(&self, task: usize, attempt: u64) -> Result<()> {
        // First, so that a finished task has its counters after any crash.
        self.accept_counters(task, attempt)?;
        let file = self.attempt_file(attempt);
        fs::rename(&file, self.accepted(task)).map_err(cannot("accept", &file))
    }

    pub fn accept_counters(&self, task: usize, attempt: u64) -> Result<()> {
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
    pub fn discard(&self, attempt: u64) {
        let _ = fs::remove_file(self.attempt_file(attempt));
    }
}
