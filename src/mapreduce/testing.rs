//! What the unit tests share.

use std::path::Path;

use proptest::test_runner::{Config, RngSeed};

use super::input::find::find_files;
use super::input::split::Split;
use super::input::survey::survey;
use super::program::InputUnit;
use super::{Job, Program};

pub fn splits_of(file: &Path, unit: InputUnit, adjust: impl FnOnce(&mut Job)) -> Vec<Split> {
    let mut job = Job::new(Program::Plugin("".into()), vec![file.into()], "".into());
    adjust(&mut job);
    let inputs = survey(&job, find_files(&job).unwrap(), unit, "".as_ref()).unwrap();
    inputs.into_iter().map(|input| input.split).collect()
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(6824), failure_persistence: None, ..Config::default() }
}
