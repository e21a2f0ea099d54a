//! A pipe gives its bytes once, and a retry must read them again, so the job keeps a copy.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use super::find::STANDARD_INPUT;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::limits::BLOCK_BYTES;
use crate::{Result, sys};

/// Gives a hash of the content, by which alone a later run knows it again.
pub fn copy_pipe(name: &Path, copy: &Path) -> Result<Vec<u8>> {
    let (unreadable, unwritable) = (cannot("read", name), cannot("write", copy));
    let mut pipe: Box<dyn Read> = if name.as_os_str() == STANDARD_INPUT {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(name).map_err(&unreadable)?)
    };
    fs::create_dir_all(copy.parent().unwrap_or(copy)).map_err(&unwritable)?;
    let mut file = File::create(copy).map_err(&unwritable)?;
    let (mut hash, mut block) = (Sha256::new(), Vec::with_capacity(BLOCK_BYTES));
    while pipe.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut block).map_err(&unreadable)? > 0 {
        hash.update(&block);
        file.write_all(&block).map_err(&unwritable)?;
        block.clear();
    }
    file.set_modified(SystemTime::UNIX_EPOCH).map_err(&unwritable)?;
    sys::files::close(file).map_err(&unwritable)?;
    Ok(hash.finalize().to_vec())
}
