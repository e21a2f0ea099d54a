//! The line by which a work folder is known to belong to the same job: the folder's version, and a
//! hash of all that decides the output. The version is raised whenever the files in a work folder
//! change their form or meaning. Those of versions 1 and 2 have today's form.

use std::ops::Range;

use encoding_rs::UTF_8;
use sha2::{Digest, Sha256};

use crate::mapreduce::encoding::BYTES;
use crate::mapreduce::input::split::Split;
use crate::mapreduce::input::survey::SurveyedSplit;
use crate::mapreduce::input::text::read_split;
use crate::mapreduce::job::Job;
use crate::mapreduce::pipeline::has_pipeline;
use crate::mapreduce::program::{InputUnit, Program};
use crate::mapreduce::shell::Shell;
use crate::rpc::Encode;

/// All that decides a job's output.
#[derive(Clone, Copy)]
pub struct Manifest<'a> {
    pub job: &'a Job,
    pub program_digest: &'a [u8],
    pub shell: &'a Shell,
    pub inputs: &'a [SurveyedSplit],
    pub maps: &'a [Range<usize>],
}

impl Manifest<'_> {
    pub fn line(&self) -> String {
        let mut hash = self.start_with(self.shell);
        self.add_maps(&mut hash, |hash, split| add(hash, split));
        line(3, hash)
    }

    /// Whether `earlier` is what an earlier version wrote for this job, whose tasks gave what they would today.
    pub fn continues_released(&self, earlier: &str, unit: InputUnit) -> bool {
        // Without pipefail, which was the default, a finished task may hide a failed stage.
        let is_lenient = !self.shell.pipefail || !self.job.program.scripts().into_iter().any(has_pipeline);
        let is_same_job = (self.shell.pipefail && self.version_2(true) == earlier)
            || (is_lenient && self.version_2(false) == earlier)
            || (is_lenient && self.version_1().as_deref() == Some(earlier));
        is_same_job && (unit == InputUnit::WholeBytes || self.reads_as_released())
    }

    fn version_2(&self, pipefail: bool) -> String {
        let mut hash = self.start_with((&self.shell.named, &self.shell.given, pipefail));
        self.add_maps(&mut hash, |hash, split| {
            let Split { name, path, compressed, header, start, end, size, modified, .. } = split;
            add(hash, (name, path, compressed, released_encoding(split)));
            add(hash, (header, start, end, size, modified));
        });
        line(2, hash)
    }

    /// If it could have run this job. Where it read other files, or cut or ordered them otherwise,
    /// it was wrong, and its hash differs from this one.
    fn version_1(&self) -> Option<String> {
        let Self { job, inputs, .. } = *self;
        let reads_alike = !job.csv && inputs.iter().all(|input| released_encoding(&input.split).is_none());
        let runs_alike = job.env.is_empty() && !matches!(job.program, Program::CombinedCommands { .. });
        let writes_alike = job.sort_values.is_none() && !job.tab_output && self.maps.len() == inputs.len();
        let mut hash = Sha256::new_with_prefix(self.program_digest);
        hash.update(job.reduces.to_le_bytes());
        for SurveyedSplit { split, stamp, .. } in inputs {
            let Split { name, path, compressed, start, end, size, modified, .. } = split;
            add(&mut hash, (name, path, compressed, start, end, size, modified));
            hash.update(stamp);
        }
        (reads_alike && runs_alike && writes_alike).then(|| line(1, hash))
    }

    /// Versions 1 and 2 checked no text, ended no line at a CR, took any first record for a header,
    /// and ran commands in the C locale. It takes a pass over the input to see whether that mattered.
    fn reads_as_released(&self) -> bool {
        let program = &self.job.program;
        let needs_ascii = !program.is_plugin() && !self.shell.needs_no_default_locale();
        if needs_ascii && !program.texts(self.shell).all(|text| text.is_ascii()) {
            return false;
        }
        self.inputs.iter().all(|SurveyedSplit { split, .. }| {
            let mut is_ascii = true;
            let read = read_split(split, InputUnit::Lines, |lines| {
                is_ascii &= lines.is_ascii();
                Ok(())
            });
            let is_cut_alike = !(split.header_in_doubt && program.is_plugin());
            read.is_ok() && (is_ascii || !needs_ascii) && is_cut_alike && !split.ends_at_returns
        })
    }

    fn start_with(&self, shell: impl Encode) -> Sha256 {
        let Job { reduces, csv, header, sort_values, tab_output, .. } = self.job;
        let mut hash = Sha256::new_with_prefix(self.program_digest);
        add(&mut hash, (reduces, csv, header, sort_values, tab_output, shell));
        hash
    }

    fn add_maps(&self, hash: &mut Sha256, add_split: fn(&mut Sha256, &Split)) {
        for map in self.maps {
            add(hash, map.len() as u32);
            for input in &self.inputs[map.clone()] {
                add_split(hash, &input.split);
                add(hash, &input.stamp);
            }
        }
    }
}

/// What they called UTF-8 passed unchecked.
fn released_encoding(split: &Split) -> Option<&String> {
    Some(&split.encoding).filter(|&name| name != UTF_8.name() && name != BYTES)
}

fn add(hash: &mut Sha256, value: impl Encode) {
    let mut bytes = Vec::new();
    value.encode(&mut bytes);
    hash.update(bytes);
}

fn line(version: u32, hash: Sha256) -> String {
    format!("yfs-mr {version} {}\n", hex::encode(hash.finalize()))
}
