//! The files that the release wrote. `README.md` says how.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::support::Process;

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compat/fixtures").join(name)
}

pub fn text(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}

/// A folder's content, for a test to change.
pub fn copy(folder: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    Process::start(Command::new("cp").arg("-R").arg(path(folder).join(".")).arg(copy.path())).exits_with(0);
    copy
}
