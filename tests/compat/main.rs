//! What release 54091a8 wrote, and what was written against it, still works.

mod consumer;
mod fixtures;
mod job;
mod roster;
#[allow(dead_code)]
#[path = "../cli/support.rs"]
mod support;

use std::collections::BTreeSet;
use std::process::Command;

use crate::support::{Process, Scene};

#[test]
fn the_released_state_directory_opens_whole() {
    let copy = fixtures::copy("directory");
    let scene = Scene::with(&["0", "--state", copy.path().join("state").to_str().unwrap()]);
    roster::assert_served_whole(&scene.address, &fixtures::text("directory/status.json"));
}

#[test]
fn every_released_symbol_is_exported() {
    let library = std::env::current_exe().unwrap().with_file_name("libyfs.so");
    let mut nm = Command::new("nm");
    nm.args(["-D", "--defined-only", "--format=just-symbols"]).arg(library);
    let (exported, released) =
        (Process::start(&mut nm).exits_with(0).stdout(), fixtures::text("symbols.txt"));
    let (exported, released) = (BTreeSet::from_iter(exported.lines()), BTreeSet::from_iter(released.lines()));
    assert!(released.contains("lock_client_acquire"));
    assert!(released.is_subset(&exported), "no longer exported: {:?}", released.difference(&exported));
}
