//! `yfs health`.

use std::io::{self, Write};

use clap::Args;
use yfs::lock::Health;

use crate::failure::{Failure, OTHER_STATUSES, Status};

const AFTER_HELP: &str = "\
Examples:
  yfs health           # restart the server if this fails
  yfs health --ready   # send clients to it if this succeeds

Exit status:
  0   it is healthy, or with --ready, ready
  1   with --ready, it is a standby";

#[derive(Args)]
#[command(after_help = [AFTER_HELP, OTHER_STATUSES].concat())]
pub struct HealthArguments {
    /// Fail unless clients should be sent to it, that is, on a standby
    #[arg(long)]
    ready: bool,
}

impl HealthArguments {
    /// Returns the exit status.
    pub fn run(&self, address: &str) -> Result<u8, Failure> {
        let (servers, options) = address.split_once('?').unwrap_or((address, ""));
        let mut best = u8::MAX;
        // A folder's name may have commas.
        for server in servers.splitn(if servers.starts_with("local:") { 1 } else { usize::MAX }, ',') {
            let status = match Health::of(&format!("{server}?{options}")) {
                Ok(health) => {
                    let which =
                        if server == servers { String::new() } else { format!("{}: ", server.trim()) };
                    let _ = writeln!(io::stdout(), "{which}{health}");
                    if self.ready && matches!(health, Health::Standby(_)) { Status::General as u8 } else { 0 }
                }
                Err(error) => Failure::from(error).report(),
            };
            best = best.min(status);
        }
        Ok(best)
    }
}
