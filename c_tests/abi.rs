//! The header and the shared library say the same, and nothing more.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::harness::{Build, library_dir, source, succeed};

const GENERATED: &str = include_str!(concat!(env!("OUT_DIR"), "/yfs.h"));

#[test]
fn the_committed_header_is_the_generated_one() {
    let committed = source("include/yfs.h");
    if std::env::var_os("YFS_UPDATE_HEADER").is_some() {
        fs::write(&committed, GENERATED).unwrap();
    }
    assert!(fs::read_to_string(committed).unwrap() == GENERATED, "include/yfs.h is stale: run `make header`");
}

#[test]
fn the_header_is_valid_from_c99_and_cpp98() {
    let dir = tempfile::tempdir().unwrap();
    for (file, standards) in [("user.c", ["c99", "c17"]), ("user.cc", ["gnu++98", "c++20"])] {
        fs::write(dir.path().join(file), "#include <yfs.h>\n#include <yfs.h>\n").unwrap();
        for standard in standards {
            Build::new(dir.path().join(file)).std(standard).args(["-pedantic"]).check();
        }
    }
}

#[test]
fn the_library_exports_what_the_header_declares() {
    let library = library_dir().join("libyfs.so");
    let symbols =
        succeed(Command::new("nm").args(["-D", "--defined-only", "--format=just-symbols"]).arg(library));
    let exported: BTreeSet<_> =
        symbols.lines().filter(|&name| !(cfg!(debug_assertions) && name == "yfs_test_panic_at")).collect();
    let declared: BTreeSet<_> = GENERATED
        .lines()
        .filter(|line| line.starts_with(|c: char| c.is_ascii_lowercase()) && !line.starts_with("typedef"))
        .filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next())
        .collect();
    assert_eq!(exported, declared);
    let prefixes = ["lock_client_", "lock_server_", "rpcc_", "rpcs_", "marshall_", "unmarshall_", "yfs_"];
    for symbol in exported {
        assert!(prefixes.iter().any(|prefix| symbol.starts_with(prefix)), "{symbol} has no prefix of ours");
    }
}

#[test]
fn the_library_has_its_soname_and_is_never_unloaded() {
    let dynamic = succeed(Command::new("readelf").arg("-d").arg(library_dir().join("libyfs.so")));
    assert!(dynamic.contains("[libyfs.so.0]") && dynamic.contains("NODELETE"), "{dynamic}");
}
