//! Finds a job's input files and cuts them into splits, one for each map task.

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::format::{Packing, check_text};
use crate::mapreduce::errors::cannot;
use crate::mapreduce::limits::{MAX_CONTENT_BYTES, MAX_MAP_TASKS};
use crate::rpc::protocol::marshal::wire_struct;
use crate::{ErrorKind, Result};

/// What a mapper is given at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    WholeText,
    Lines,
    WholeBytes,
}

wire_struct! {
    /// The lines of a file that start within `start..end`.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Split {
        /// As the user typed it.
        pub name: PathBuf,
        /// Absolute, for workers that started elsewhere.
        pub path: PathBuf,
        pub gzip: bool,
        pub start: u64,
        pub end: u64,
        pub size: u64,
        pub modified: u64,
    }
}

impl Split {
    pub fn check_unchanged(&self, file: &File) -> Result<()> {
        let now = file.metadata().map_err(cannot("read", &self.name))?;
        if (now.len(), modified(&now)) == (self.size, self.modified) {
            return Ok(());
        }
        Err(ErrorKind::Invalid.because(format!("{:?} changed while the job ran", self.name)))
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.name)?;
        if self.end - self.start < self.size {
            write!(f, ", bytes {} to {}", self.start, self.end)?;
        }
        Ok(())
    }
}

fn modified(file: &Metadata) -> u64 {
    file.mtime().wrapping_mul(1_000_000_000).wrapping_add(file.mtime_nsec()) as u64
}

/// The splits in the order of the inputs, and within a folder by name. A name counts once.
pub fn find_splits(
    inputs: &[PathBuf],
    output: &Path,
    split_size: u64,
    reading: Reading,
) -> Result<Vec<Split>> {
    let output = output.canonicalize().ok();
    let is_input = |entry: &DirEntry| {
        let hidden = entry.file_name().as_bytes().starts_with(b".");
        let is_output = || entry.file_type().is_dir() && entry.path().canonicalize().ok() == output;
        entry.depth() == 0 || !(hidden || is_output())
    };
    let mut splits = Vec::new();
    let mut seen = HashSet::new();
    for input in inputs {
        let walk = WalkDir::new(input).follow_links(true).sort_by_file_name();
        for entry in walk.into_iter().filter_entry(is_input) {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    let path = error.path().unwrap_or(input).to_owned();
                    // Editors leave hidden links to nowhere, which fail before they are filtered.
                    let hidden = path.file_name().is_some_and(|n| n.as_bytes().starts_with(b"."));
                    if hidden && path != *input {
                        continue;
                    }
                    let cause = error.into_io_error();
                    let cause = cause.unwrap_or_else(|| std::io::Error::other("a loop of links"));
                    return Err(cannot("read", &path)(cause));
                }
            };
            // `in/a` and `./in/a` are one name. A link is another, as it is for `cat`.
            let full_name = std::path::absolute(entry.path()).map_err(cannot("read", entry.path()))?;
            if !entry.file_type().is_dir() && seen.insert(full_name) {
                add_file(entry.path(), reading, split_size, &mut splits)?;
            }
        }
    }
    Ok(splits)
}

fn add_file(name: &Path, reading: Reading, split_size: u64, splits: &mut Vec<Split>) -> Result<()> {
    let refuse = |kind: ErrorKind, reason: &str| Err(kind.because(format!("{name:?} {reason}")));
    let metadata = fs::metadata(name).map_err(cannot("read", name))?;
    if !metadata.is_file() {
        return refuse(ErrorKind::Invalid, "is not a regular file, and a retry must read it again");
    }
    let file = File::open(name).map_err(cannot("read", name))?;
    let gzip = reading != Reading::WholeBytes && check_text(&file, name)? == Packing::Gzip;
    let size = metadata.len();
    if reading != Reading::Lines && size > MAX_CONTENT_BYTES as u64 {
        let reason = format!("is over {MAX_CONTENT_BYTES} bytes, and the plugin takes whole files");
        return refuse(ErrorKind::Limit, &reason);
    }
    let pieces = if reading == Reading::Lines && !gzip { size.div_ceil(split_size).max(1) } else { 1 };
    if splits.len() as u64 + pieces > MAX_MAP_TASKS as u64 {
        return refuse(ErrorKind::Limit, &format!("takes the job past {MAX_MAP_TASKS} map tasks"));
    }
    let path = name.canonicalize().map_err(cannot("read", name))?;
    let boundary = |piece| (u128::from(size) * u128::from(piece) / u128::from(pieces)) as u64;
    splits.extend((0..pieces).map(|piece| Split {
        name: name.to_owned(),
        path: path.clone(),
        gzip,
        start: boundary(piece),
        end: boundary(piece + 1),
        size,
        modified: modified(&metadata),
    }));
    Ok(())
}
