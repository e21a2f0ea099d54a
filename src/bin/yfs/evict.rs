//! `yfs evict`.

use std::io::{self, Write};

use clap::Args;
use yfs::ErrorKind;
use yfs::lock::Client;

use crate::failure::{Failure, OTHER_STATUSES, Status};
use crate::text;

const AFTER_HELP: &str = "\
Examples:
  yfs status --clients         # find its id, and make sure that it is dead
  yfs evict 00065f2a9c41d7e3

Exit status:
  0   its session has ended
  1   it has no session";

#[derive(Args)]
#[command(after_help = [AFTER_HELP, OTHER_STATUSES].concat())]
pub struct EvictArguments {
    /// The client's id, as `yfs status --clients` shows it
    #[arg(value_parser = text::parse_client_id)]
    client: u64,
}

impl EvictArguments {
    pub fn run(&self, address: &str) -> Result<(), Failure> {
        let id = text::client_id(self.client);
        match Client::connect(address)?.evict(self.client) {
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
