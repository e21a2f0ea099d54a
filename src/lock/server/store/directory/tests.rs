//! A failure, or a crash, at each system call of a save.

use std::cell::RefCell;
use std::collections::VecDeque;

use super::super::state::Change;
use super::*;

thread_local! {
    /// The error number for each coming step, or zero to let it run.
    static SCRIPT: RefCell<VecDeque<i32>> = RefCell::default();
}

pub fn injected_failure() -> io::Result<()> {
    match SCRIPT.with_borrow_mut(VecDeque::pop_front) {
        None | Some(0) => Ok(()),
        Some(number) => Err(io::Error::from_raw_os_error(number)),
    }
}

/// How the opening of the draft goes, and the number of steps after that.
const WAYS: [(i32, usize); 2] = [(0, 4), (libc::EMFILE, 10)];

/// Each version of the state is shorter than the last, so that a spare's old tail would show.
fn write(store: &mut Directory, version: u64, script: impl IntoIterator<Item = i32>) -> Result<()> {
    let mut batch = Batch::default();
    batch.push(Change::TokenCeiling(version));
    for name in 0..8 {
        batch.push(if name < version { Change::Unpin(name.into()) } else { Change::Pin(name.into()) });
    }
    SCRIPT.set(script.into_iter().collect());
    let outcome = store.write(&batch);
    SCRIPT.take();
    outcome
}

fn stored_version(path: &Path) -> u64 {
    let snapshot = state_file::decode(&fs::read(path.join(STATE)).unwrap()).unwrap();
    assert_eq!(snapshot.pinned.len() as u64, 8 - snapshot.token_ceiling);
    snapshot.token_ceiling
}

/// Leaves version 2 in a spare, and then fails to save version 3.
fn fail_at(path: &Path, (opening, steps): (i32, usize), failing: usize) -> Directory {
    let mut store = Directory::open(path).unwrap();
    for version in [1, 2] {
        write(&mut store, version, [libc::ENFILE]).unwrap();
    }
    let mut script = vec![0; steps + 1];
    script[0] = opening;
    script[failing] = libc::EIO;
    let error = write(&mut store, 3, script).unwrap_err();
    assert!(error.kind() == ErrorKind::Store && error.to_string().contains("Input/output"), "{error}");
    // Only the sync of the directory comes after the rename.
    assert_eq!(stored_version(path), if failing == steps { 3 } else { 2 });
    store
}

#[test]
fn a_failure_at_any_step_leaves_a_whole_state_and_the_next_saves_work() {
    for way in WAYS {
        for failing in 0..=way.1 {
            for (retry, _) in WAYS {
                let directory = tempfile::tempdir().unwrap();
                let mut store = fail_at(directory.path(), way, failing);
                write(&mut store, 4, [retry]).unwrap();
                assert_eq!(stored_version(directory.path()), 4);
                // The file that is `state` now must not be the one that is written next.
                let old = File::open(directory.path().join(STATE)).unwrap();
                write(&mut store, 5, [libc::EMFILE]).unwrap();
                assert_eq!(stored_version(directory.path()), 5);
                assert_ne!(
                    old.metadata().unwrap().ino(),
                    fs::metadata(directory.path().join(STATE)).unwrap().ino()
                );
            }
        }
    }
}

#[test]
fn a_crash_at_any_step_leaves_a_directory_that_opens() {
    for way in WAYS {
        for failing in 0..=way.1 {
            let directory = tempfile::tempdir().unwrap();
            drop(fail_at(directory.path(), way, failing));
            let version = stored_version(directory.path());
            let mut store = Directory::open(directory.path()).unwrap();
            assert_eq!(store.snapshot.token_ceiling, version);
            write(&mut store, 4, [libc::EMFILE]).unwrap();
            assert_eq!(stored_version(directory.path()), 4);
        }
    }
}

#[test]
fn the_tests_above_know_of_every_step() {
    for (opening, steps) in WAYS {
        let directory = tempfile::tempdir().unwrap();
        let mut store = Directory::open(directory.path()).unwrap();
        write(&mut store, 1, [vec![opening], vec![0; steps], vec![libc::EIO]].concat()).unwrap();
    }
}
