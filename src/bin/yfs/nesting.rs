//! One `yfs lock` inside another. They are separate clients, and the server cannot know that the
//! outer one waits for the inner. So the inner one says so in its label, for `yfs status` to read.

use std::env;

use yfs::lock::MAX_LABEL_BYTES;

use crate::text::list;

/// Set for the command: the pids under which its locks are held, the innermost first.
pub const VARIABLE: &str = "YFS_LOCK_PIDS";
const MARK: &str = " under pid ";
/// Deeper nesting works, but the mark must fit in a label.
const MAX_MARKED_DEPTH: usize = 4;

/// The variable's value for a command that `wrapper` runs.
pub fn variable_under(wrapper: u32) -> String {
    list(&[vec![wrapper], inherited()].concat())
}

/// The label, marked if this job runs under others' locks and there is room.
pub fn marked(label: &[u8]) -> Vec<u8> {
    let pids = list(&inherited());
    let marked = [label, MARK.as_bytes(), pids.as_bytes()].concat();
    if pids.is_empty() || marked.len() > MAX_LABEL_BYTES { label.into() } else { marked }
}

/// The clients, on the same host, that wait for the one with this label.
pub fn enclosing_pids(label: &[u8]) -> Vec<u32> {
    String::from_utf8_lossy(label).rsplit_once(MARK).map(|(_, pids)| parse(pids)).unwrap_or_default()
}

fn inherited() -> Vec<u32> {
    parse(&env::var(VARIABLE).unwrap_or_default())
}

fn parse(pids: &str) -> Vec<u32> {
    pids.split(',').map_while(|pid| pid.parse().ok()).take(MAX_MARKED_DEPTH).collect()
}
