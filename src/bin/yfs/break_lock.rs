//! `yfs break`.

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Args;
use yfs::ErrorKind;
use yfs::lock::Client;

use crate::connection::ServerFlag;
use crate::failure::{Failure, Status};
use crate::{status, text};

const AFTER_HELP: &str = "\
Examples:
  yfs status backup   # look first
  yfs break backup

Exit status:
  0   the lock's holders no longer have it
  1   nobody held it
  64  bad arguments
  68  the server could not be reached
  76  the server refused
  77  permission denied";

/// Take a stuck lock away from its holders
///
/// A holder with a lease is told first, or its lease is waited out. One without a lease, such
/// as a classic client, is not waited for: make sure that it is dead. The lock then goes to the
/// next in line.
#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    /// The lock
    name: OsString,

    #[command(flatten)]
    server: ServerFlag,
}

impl Arguments {
    pub fn run(&self, outer: &ServerFlag) -> Result<(), Failure> {
        let name = text::lock_name(&self.name)?;
        let client = Client::connect(&self.server.address(outer)?)?;
        let holders = status::of_lock(&client, &name)?.as_ref().and_then(text::held_by);
        client.break_lock(&name).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                Status::General.because(format!("nobody holds {name}; `yfs status` lists the held locks"))
            }
            _ => error.into(),
        })?;
        let holders = holders.map(|holders| format!(", {holders}")).unwrap_or_default();
        let _ = writeln!(io::stdout(), "broke {name}{holders}");
        Ok(())
    }
}
