//! `yfs break`.

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Args;
use yfs::ErrorKind;
use yfs::lock::Client;

use crate::connection;
use crate::failure::{Failure, OTHER_STATUSES, Status, say};
use crate::text;

const AFTER_HELP: &str = "\
Examples:
  yfs status backup   # look first
  yfs break backup
  yfs break --force backup   # its holder is known to be dead

Exit status:
  0   the lock's holders no longer have it
  1   nobody held it";

#[derive(Args)]
#[command(after_help = [AFTER_HELP, OTHER_STATUSES].concat())]
pub struct BreakArguments {
    /// The lock
    name: OsString,

    /// Do not wait for the lease of a holder that is known to be dead
    ///
    /// This evicts the holders, as `yfs evict` does, so they lose their other locks too. While the
    /// server is recovering and knows no holder, it evicts the client that is awaited, or lists
    /// them if there are several.
    ///
    /// It sets aside the guarantees that two clients never hold one lock, that a holder hears of a
    /// loss first, and that a restart takes no lock from a holder. A holder that is alive may work
    /// on beside the next one until its lease runs out.
    #[arg(long)]
    force: bool,
}

impl BreakArguments {
    pub fn run(&self, address: &str) -> Result<(), Failure> {
        let name = text::lock_name(&self.name)?;
        let client = Client::connect(address)?;
        let holders = connection::held_by(&client, &name)?;
        let condition = connection::condition(&client)?;
        if condition != Default::default() {
            say(&condition);
        }
        let broken =
            if self.force { client.force_break(&name) } else { client.break_lock(&name).map(|()| None) };
        let awaited = broken.map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                Status::General.because(format!("nobody holds {name}; `yfs status` lists the held locks"))
            }
            _ => error.into(),
        })?;
        let done = match (awaited.map(text::client_id), holders) {
            (Some(client), _) => {
                format!("evicted client {client}, which was awaited and may have held {name}")
            }
            (None, Some(holders)) => format!("broke {name}, {holders}"),
            (None, None) => format!("broke {name}"),
        };
        let _ = writeln!(io::stdout(), "{done}");
        Ok(())
    }
}
