//! The small files that an address names, and that are read again while the program runs.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use crate::sys::ReservedStdio;

pub fn read(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = {
        let _stdio = ReservedStdio::new();
        File::open(path)?
    };
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::other(format!("it is over {limit} bytes")));
    }
    Ok(bytes)
}

/// A pipe gives its text once. The second time it would hang, or seem empty.
pub fn check_rereadable(path: &Path) -> io::Result<()> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("only a regular file can be read again"));
    }
    Ok(())
}
