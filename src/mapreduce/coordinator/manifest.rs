//! The line by which a work folder is known to belong to the same job.

use std::ops::Range;

use sha2::{Digest, Sha256};

use crate::mapreduce::input::survey::Input;
use crate::mapreduce::job::Job;
use crate::mapreduce::program::Program;
use crate::mapreduce::shell::Shell;
use crate::mapreduce::worker::version_1::Version1;
use crate::rpc::Encode;

/// A hash of all that decides the output. The version is raised whenever the files in a work
/// folder change their form or meaning.
pub fn current(
    job: &Job,
    program_digest: &[u8],
    shell: &Shell,
    inputs: &[Input],
    maps: &[Range<usize>],
) -> String {
    let mut hash = Sha256::new_with_prefix(program_digest);
    add(&mut hash, (job.reduces, job.csv, job.header, job.sort_values, job.tab_output, shell));
    for map in maps {
        add(&mut hash, map.len() as u32);
        for input in &inputs[map.clone()] {
            add(&mut hash, (&input.split, &input.stamp));
        }
    }
    line(2, hash)
}

/// What version 1 wrote, if it could have run this job. It packed no files. Where it read other
/// files, or cut or ordered them otherwise, it was wrong, and its hash differs from this one.
pub fn version_1(job: &Job, program_digest: &[u8], inputs: &[Input]) -> Option<String> {
    if !has_only_settings_of_version_1(job) {
        return None;
    }
    let mut hash = Sha256::new_with_prefix(program_digest);
    hash.update(job.reduces.to_le_bytes());
    for input in inputs {
        add(&mut hash, Version1(&input.split));
        hash.update(&input.stamp);
    }
    Some(line(1, hash))
}

pub fn has_only_settings_of_version_1(job: &Job) -> bool {
    let reads_alike = !job.csv && job.encoding.is_none() && job.env.is_empty() && !job.pipefail;
    let writes_alike = job.sort_values.is_none() && !job.tab_output && job.pack != Some(true);
    reads_alike && writes_alike && !matches!(job.program, Program::CombinedCommands { .. })
}

fn add(hash: &mut Sha256, value: impl Encode) {
    let mut bytes = Vec::new();
    value.encode(&mut bytes);
    hash.update(bytes);
}

fn line(version: u32, hash: Sha256) -> String {
    format!("yfs-mr {version} {}\n", hex::encode(hash.finalize()))
}
