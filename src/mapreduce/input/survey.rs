//! Looks into each input file before any work: refuses it, or cuts it into splits as far as that
//! cannot change the result.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::csv;
use super::find::FoundFile;
use super::format::{FileFormat, extension};
use super::header::starts_with_header;
use super::notice::OneWarning;
use super::pipe::copy_pipe;
use super::split::{Split, modified};
use crate::mapreduce::encoding::Encoding;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::job::Job;
use crate::mapreduce::limits::{BLOCK_BYTES, MAX_CONTENT_BYTES, MAX_HEADER_BYTES, MAX_SPLITS};
use crate::mapreduce::program::InputUnit;
use crate::rpc::Encode;
use crate::{ErrorKind, Result};

const HEADER_ADVICE: &str =
    "if the first record is the header, add --header, and if there is none, --no-header";

/// A split, with what only the plan needs to know of it.
pub struct SurveyedSplit {
    pub split: Split,
    /// Differs if the file was replaced, even by one with the same size and date.
    pub stamp: Vec<u8>,
    /// Whether one task may read it straight after the input before it.
    pub can_follow: bool,
}

/// Pipes are copied into the folder `copies`.
pub fn survey(
    job: &Job,
    files: Vec<FoundFile>,
    unit: InputUnit,
    copies: &Path,
) -> Result<Vec<SurveyedSplit>> {
    let mut survey = Survey {
        job,
        unit,
        encoding: Encoding::named(job.encoding.as_deref())?,
        inputs: Vec::new(),
        last_header: None,
        left_whole: OneWarning::default(),
        unpacked: OneWarning::default(),
    };
    for (number, FoundFile { name, path }) in files.into_iter().enumerate() {
        match path {
            Some(path) => survey.add(name, path, None)?,
            None => {
                let copy = copies.join(number.to_string());
                let hash = copy_pipe(&name, &copy)?;
                survey.add(name, copy, Some(hash))?;
            }
        }
    }
    survey.left_whole.log();
    survey.unpacked.log();
    Ok(survey.inputs)
}

struct Survey<'a> {
    job: &'a Job,
    unit: InputUnit,
    encoding: Encoding,
    inputs: Vec<SurveyedSplit>,
    /// That of the last file, if another may follow it.
    last_header: Option<Vec<u8>>,
    left_whole: OneWarning,
    unpacked: OneWarning,
}

impl Survey<'_> {
    fn add(&mut self, name: PathBuf, path: PathBuf, content_hash: Option<Vec<u8>>) -> Result<()> {
        let file = File::open(&path).map_err(cannot("read", &name))?;
        let metadata = file.metadata().map_err(cannot("read", &name))?;
        let head_bytes = if self.job.csv { MAX_HEADER_BYTES } else { BLOCK_BYTES };
        let format = match self.unit {
            InputUnit::WholeBytes => FileFormat::as_stored(),
            _ => FileFormat::of(&file, &name, self.encoding, head_bytes)?,
        };
        let head = if self.job.csv { format.clean_head() } else { Vec::new() };
        let header = self.header(&head);
        let size = metadata.len();
        let whole = Split {
            name,
            path,
            compressed: format.compressed,
            encoding: format.encoding.name().to_owned(),
            ends_at_returns: format.ends_at_returns,
            header: 0,
            clean_header: header.map_or(0, <[u8]>::len) as u64,
            header_in_doubt: header.is_none(),
            start: 0,
            end: size,
            size,
            modified: modified(&metadata),
        };
        self.check_size(&whole)?;
        let stamp = content_hash.unwrap_or_else(|| {
            let mut changed = Vec::new();
            (metadata.ctime(), metadata.ctime_nsec()).encode(&mut changed);
            changed
        });

        let pieces = self.pieces(&whole, &format)?;
        let (header_bytes, starts) = match header {
            Some(_) if self.job.csv && pieces > 1 => {
                let cuts = csv::find_cuts(&whole, &file, &head, size.div_ceil(pieces));
                cuts.map_err(cannot("read", &whole.name))?
            }
            _ => {
                let start = |piece| (u128::from(size) * u128::from(piece) / u128::from(pieces)) as u64;
                (0, (0..pieces).map(start).collect())
            }
        };
        // A command sees no border between files, so only those with one header can share it.
        let shared = match header {
            _ if starts.len() > 1 || self.is_unannounced_table(&whole) => None,
            _ if self.job.program.is_plugin() => Some(Vec::new()),
            header => header.map(<[u8]>::to_vec),
        };
        if header.is_none() && shared.is_none() && self.job.pack == Some(true) {
            self.unpacked
                .add(format!("{:?} is not packed: its header is in doubt; {HEADER_ADVICE}", whole.name));
        }
        let can_follow = shared.is_some() && shared == self.last_header;
        self.last_header = shared;
        for (&start, &end) in starts.iter().zip(starts.iter().skip(1).chain([&size])) {
            let header = if start > 0 { header_bytes } else { 0 };
            let split = Split { header, start, end, ..whole.clone() };
            self.inputs.push(SurveyedSplit { split, stamp: stamp.clone(), can_follow });
        }
        Ok(())
    }

    /// The lines that each piece starts with, unless they are in doubt.
    fn header<'h>(&self, head: &'h [u8]) -> Option<&'h [u8]> {
        if !self.job.header || head.is_empty() {
            return Some(&[]);
        }
        let first = &head[..csv::header_length(head)?];
        let is_known = self.job.trust_header || self.last_header.as_deref() == Some(first);
        (is_known || starts_with_header(head)).then_some(first)
    }

    fn check_size(&self, whole: &Split) -> Result<()> {
        let cause = if self.unit != InputUnit::Lines {
            "the plugin takes whole files".to_owned()
        } else if whole.header_in_doubt && self.job.program.is_plugin() {
            format!("the plugin gets it whole, since its header is in doubt; {HEADER_ADVICE}")
        } else {
            return Ok(());
        };
        if whole.size <= MAX_CONTENT_BYTES as u64 {
            return Ok(());
        }
        Err(ErrorKind::Limit
            .because(format!("{:?} is over {MAX_CONTENT_BYTES} bytes, and {cause}", whole.name)))
    }

    fn pieces(&mut self, whole: &Split, format: &FileFormat) -> Result<u64> {
        let Split { name, size, .. } = whole;
        let can_be_split = self.unit == InputUnit::Lines && format.can_be_split();
        let mut pieces = if can_be_split { size.div_ceil(self.job.split_size).max(1) } else { 1 };
        if pieces > 1
            && let Some(reason) = self.reason_not_to_cut(whole)
        {
            self.left_whole.add(format!("{name:?} is one map task, and could be {pieces}: {reason}"));
            pieces = 1;
        }
        if pieces > (MAX_SPLITS - self.inputs.len()) as u64 {
            return Err(ErrorKind::Limit.because(format!("{name:?} takes the job past {MAX_SPLITS} splits")));
        }
        Ok(pieces)
    }

    fn reason_not_to_cut(&self, whole: &Split) -> Option<String> {
        if whole.header_in_doubt {
            return Some(format!("its header is in doubt; {HEADER_ADVICE}"));
        }
        if self.is_unannounced_table(whole) {
            return Some("--csv would cut it between records, and give each piece the header".into());
        }
        if self.job.csv || self.job.program.is_plugin() || self.job.commands_take_pieces() {
            return None;
        }
        Some("if the mapper can start at any line, add --split-size 32MiB, and for a table, --csv".into())
    }

    /// Whether a command gets a file that is named as a table, in a job without `--csv`.
    fn is_unannounced_table(&self, file: &Split) -> bool {
        !self.job.csv
            && !self.job.program.is_plugin()
            && matches!(extension(&file.name, file.compressed).as_str(), "csv" | "tsv")
    }
}
