//! Stands in for `yfs mr` in a build without MapReduce.

use std::ffi::OsString;

#[derive(clap::Subcommand)]
pub enum MapReduceCommand {
    #[command(external_subcommand)]
    Any(#[expect(dead_code, reason = "clap needs a place for the words")] Vec<OsString>),
}

impl MapReduceCommand {
    pub fn run(self) -> Result<(), &'static str> {
        Err("`yfs mr` needs the Cargo feature `mapreduce`, which this build lacks")
    }
}
