//! Every fuzz target in one libFuzzer program. `YFS_FUZZ_TARGET` picks one, and `run` sets it.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, process};

use yfs::fuzzing::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("YFS_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!(
            "no target is named {name:?}; there are {:?}",
            Vec::from_iter(TARGETS.iter().map(|target| target.name))
        );
        process::exit(2)
    })
});

fn write_seeds() {
    let Some(corpus) = env::var_os("YFS_FUZZ_CORPUS") else { return };
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    (TARGET.check)(input);
});
