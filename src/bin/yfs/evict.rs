//! `yfs evict`.

use std::io::{self, Write};

use clap::Args;
use yfs::ErrorKind;
use yfs::lock::Client;

use crate::connection::ServerFlag;
use crate::failure::{Failure, Status};
use crate::text;

const AFTER_HELP: &str = "\
Examples:
  yfs status --clients         # find its id, and make sure that it is dead
  yfs evict 00065f2a9c41d7e3

Exit status:
  0   its session has ended
  1   it has no session
  64  bad arguments
  68  the server could not be reached
  76  the server refused
  77  permission denied";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    /// The client's id, as `yfs status --clients` shows it
    #[arg(value_parser = text::parse_client_id)]
    client: u64,

    #[command(flatten)]
    server: ServerFlag,
}

impl Arguments {
    pub fn run(&self, outer: &ServerFlag) -> Result<(), Failure> {
        let id = text::client_id(self.client);
        match Client::connect(&self.server.existing_address(outer)?)?.evict(self.client) {
            Ok(()) => {
                let _ = writeln!(io::stdout(), "evicted client {id}");
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Err(Status::General
                .because(format!("client {id} has no session; `yfs status --clients` shows the ids"))),
            Err(error) => Err(error.into()),
        }
    }
}
