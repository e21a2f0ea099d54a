//! `yfs leader`.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use yfs::lock::{Client, Watch};

use crate::failure::{Failure, OTHER_STATUSES, Status};
use crate::text;

const AFTER_HELP: &str = "\
Examples:
  yfs lock --value \"$(hostname):8080\" api ./serve &
  curl \"http://$(yfs leader api)/\"
  yfs leader --watch api | while read -r address; do ./follow \"$address\"; done

Exit status:
  0   the value was printed
  1   nobody holds the lock";

#[derive(Args)]
#[command(after_help = [AFTER_HELP, OTHER_STATUSES].concat())]
pub struct LeaderArguments {
    /// The lock's name
    name: OsString,

    /// Print a line now and at each change, an empty one for no holder, until interrupted
    #[arg(long)]
    watch: bool,
}

impl LeaderArguments {
    /// Returns the exit status.
    pub fn run(&self, address: &str) -> Result<u8, Failure> {
        let mut watch = Watch::new(text::lock_name(&self.name)?);
        let client = Client::connect(address)?;
        loop {
            let value = match client.next_leader(&mut watch, Duration::MAX)? {
                Some(leader) => leader.value,
                None if self.watch => Vec::new(),
                None => return Ok(Status::General as u8),
            };
            match self.print(value) {
                Ok(()) if self.watch => {}
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
                _ => return Ok(0),
            }
        }
    }

    /// The holder chose these bytes. They must do nothing in a terminal, and be one line of a watch.
    fn print(&self, mut value: Vec<u8>) -> io::Result<()> {
        let mut out = io::stdout().lock();
        if out.is_terminal() || (self.watch && value.iter().any(u8::is_ascii_control)) {
            value = text::inert(&value).into();
        }
        value.push(b'\n');
        out.write_all(&value)?;
        out.flush()
    }
}
