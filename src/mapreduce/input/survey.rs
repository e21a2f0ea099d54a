//! Looks into each input file before any work: refuses it, warns of it, and cuts it into splits.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};

use super::compression::Compression;
use super::csv;
use super::find::Found;
use super::format::{Format, extension};
use super::pipe::copy_pipe;
use super::split::{Split, modified};
use crate::mapreduce::encoding::encoding_named;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::job::Job;
use crate::mapreduce::limits::{MAX_CONTENT_BYTES, MAX_SPLITS};
use crate::mapreduce::program::Reading;
use crate::rpc::Encode;
use crate::{ErrorKind, Result};

/// A split, with what only the plan needs to know of it.
pub struct Input {
    pub split: Split,
    /// Differs if the file was replaced, even by one with the same size and date.
    pub stamp: Vec<u8>,
    /// Whether one task may read it straight after the input before it.
    pub can_follow: bool,
    pub compression: Option<Compression>,
}

/// Pipes are copied into the folder `copies`.
pub fn survey(job: &Job, files: Vec<Found>, reading: Reading, copies: &Path) -> Result<Vec<Input>> {
    let mut survey = Survey {
        job,
        reading,
        encoding: job.encoding.as_deref().map(encoding_named).transpose()?,
        inputs: Vec::new(),
        first_inputs: HashMap::new(),
        last_header: None,
        warnings: Default::default(),
    };
    for (number, Found { name, path }) in files.into_iter().enumerate() {
        match path {
            Some(path) => survey.add(name, path, None)?,
            None => {
                let copy = copies.join(number.to_string());
                let hash = copy_pipe(&name, &copy)?;
                survey.add(name, copy, Some(hash))?;
            }
        }
    }
    for (first, count) in survey.warnings {
        match count {
            0 => {}
            1 => log::warn!("{first}"),
            _ => log::warn!("{first} (the first of {count} such files)"),
        }
    }
    Ok(survey.inputs)
}

/// Each is given once, however many files deserve it.
enum Warning {
    Garbled,
    CountsTwice,
    LargeCsv,
    SplitTsv,
}

struct Survey<'a> {
    job: &'a Job,
    reading: Reading,
    encoding: Option<&'static Encoding>,
    inputs: Vec<Input>,
    /// By device and inode.
    first_inputs: HashMap<(u64, u64), usize>,
    /// That of the last file, if another may follow it.
    last_header: Option<Vec<u8>>,
    warnings: [(String, u64); 4],
}

impl Survey<'_> {
    fn add(&mut self, name: PathBuf, path: PathBuf, content_hash: Option<Vec<u8>>) -> Result<()> {
        let file = File::open(&path).map_err(cannot("read", &name))?;
        let metadata = file.metadata().map_err(cannot("read", &name))?;
        let first = *self.first_inputs.entry((metadata.dev(), metadata.ino())).or_insert(self.inputs.len());
        if let Some(first) = self.inputs.get(first) {
            let text = format!("{name:?} is the same file as {:?}, so it counts twice", first.split.name);
            self.warn(Warning::CountsTwice, text);
        }
        let format = match self.reading {
            Reading::WholeBytes => Format { compression: None, encoding: None, head: Vec::new() },
            _ => Format::of(&file, &name, self.encoding)?,
        };
        if self.encoding != Some(UTF_8) && format.is_garbled() {
            let read_as = format.encoding.unwrap_or(UTF_8).name();
            let text = format!("{name:?} has NULs or invalid {read_as}; if it is text, name its --encoding");
            self.warn(Warning::Garbled, text);
        }
        let size = metadata.len();
        if self.reading != Reading::Lines && size > MAX_CONTENT_BYTES as u64 {
            let reason = format!("is over {MAX_CONTENT_BYTES} bytes, and the plugin takes whole files");
            return Err(ErrorKind::Limit.because(format!("{name:?} {reason}")));
        }
        let whole = Split {
            name,
            path,
            compressed: format.compression.is_some(),
            encoding: format.encoding.map(|encoding| encoding.name().to_owned()),
            header: 0,
            start: 0,
            end: size,
            size,
            modified: modified(&metadata),
        };
        let stamp = content_hash.unwrap_or_else(|| {
            let mut changed = Vec::new();
            (metadata.ctime(), metadata.ctime_nsec()).encode(&mut changed);
            changed
        });

        let splits = self.cut(&file, &whole, &format)?;
        let header = if splits.len() == 1 { self.shared_header(&whole.name, &format) } else { None };
        let can_follow = header.is_some() && header == self.last_header;
        self.last_header = header;
        for split in splits {
            self.inputs.push(Input {
                split,
                stamp: stamp.clone(),
                can_follow,
                compression: format.compression,
            });
        }
        Ok(())
    }

    fn cut(&mut self, file: &File, whole: &Split, format: &Format) -> Result<Vec<Split>> {
        let Split { name, size, .. } = whole;
        let can_be_split = self.reading == Reading::Lines && format.can_be_split();
        let mut pieces = if can_be_split { size.div_ceil(self.job.split_size).max(1) } else { 1 };
        if pieces > 1 && self.is_unannounced("csv", name, format) {
            pieces = 1;
            let advice = "--csv would split it between records, and give each piece the header";
            self.warn(
                Warning::LargeCsv,
                format!("{name:?} is named as CSV, so it is one map task; {advice}"),
            );
        }
        if pieces > 1 && self.is_unannounced("tsv", name, format) {
            let advice = "if it has a header or quoted line breaks, use --csv";
            self.warn(Warning::SplitTsv, format!("{name:?} is split between lines; {advice}"));
        }
        if pieces > (MAX_SPLITS - self.inputs.len()) as u64 {
            return Err(ErrorKind::Limit.because(format!("{name:?} takes the job past {MAX_SPLITS} splits")));
        }
        let (header, starts) = if self.job.csv && pieces > 1 {
            csv::find_cuts(file, self.job.header, size.div_ceil(pieces), *size)
                .map_err(cannot("read", name))?
        } else {
            let start = |piece| (u128::from(*size) * u128::from(piece) / u128::from(pieces)) as u64;
            (0, (0..pieces).map(start).collect())
        };
        let ends = starts.iter().skip(1).chain([size]);
        let split = |(&start, &end)| Split {
            header: if start > 0 { header } else { 0 },
            start,
            end,
            ..whole.clone()
        };
        Ok(starts.iter().zip(ends).map(split).collect())
    }

    /// Whether a command gets a file that is named as such a table, in a job without `--csv`.
    fn is_unannounced(&self, table: &str, name: &Path, format: &Format) -> bool {
        !self.job.csv
            && !self.job.program.is_plugin()
            && extension(name, format.compression.is_some()) == table
    }

    /// A command sees no border between files, so only those with one header can share it.
    fn shared_header(&self, name: &Path, format: &Format) -> Option<Vec<u8>> {
        if self.is_unannounced("csv", name, format) {
            return None;
        }
        if !(self.job.csv && self.job.header) || self.job.program.is_plugin() {
            return Some(Vec::new());
        }
        let text = format.head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&format.head);
        let header = text[..csv::header_length(text)?].strip_suffix(b"\n")?;
        Some(header.strip_suffix(b"\r").unwrap_or(header).to_vec())
    }

    fn warn(&mut self, warning: Warning, text: String) {
        let (first, count) = &mut self.warnings[warning as usize];
        if *count == 0 {
            *first = text;
        }
        *count += 1;
    }
}
