//! A file, or a piece of one, as a map task reads it.

use std::fmt;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::lines::LineEnds;
use crate::mapreduce::errors::cannot;
use crate::rpc::protocol::marshal::wire_struct;
use crate::{Error, ErrorKind, Result};

wire_struct! {
    /// The lines of a file that start within `start..end`.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Split {
        /// As the user typed it.
        pub name: PathBuf,
        /// Absolute, for workers that started elsewhere.
        pub path: PathBuf,
        pub compressed: bool,
        /// As `--encoding` takes it.
        pub encoding: String,
        /// Whether a CR alone ends a line.
        pub ends_at_returns: bool,
        /// So many bytes from the file's start are read first.
        pub header: u64,
        /// The length of the header as a mapper gets it.
        pub clean_header: u64,
        /// A table whose first record may be no header, and so is never repeated.
        pub header_in_doubt: bool,
        pub start: u64,
        pub end: u64,
        pub size: u64,
        pub modified: u64,
    }
}

impl Split {
    pub fn line_ends(&self) -> LineEnds {
        LineEnds::new(self.ends_at_returns)
    }

    pub fn check_unchanged(&self, file: &File) -> Result<()> {
        let now = file.metadata().map_err(cannot("read", &self.name))?;
        if (now.len(), modified(&now)) == (self.size, self.modified) {
            return Ok(());
        }
        Err(self.changed())
    }

    pub fn changed(&self) -> Error {
        ErrorKind::Invalid.because(format!("{:?} changed while the job ran", self.name))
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

pub fn modified(file: &Metadata) -> u64 {
    file.mtime().wrapping_mul(1_000_000_000).wrapping_add(file.mtime_nsec()) as u64
}
