//! Which server to talk to, and the questions that several commands ask it.

use std::env::{self, VarError};

use clap::Args;
use yfs::ErrorKind;
use yfs::lock::{Client, Condition, Name, Query, local};
use yfs::rpc::Options;

use crate::failure::{Failure, Status};
use crate::text;

pub const VARIABLE: &str = "YFS_SERVER";
const DEFAULT: &str = "7749";

#[derive(Args)]
pub struct ServerFlag {
    /// The lock server: [HOST:]PORT, unix:PATH or local:DIR [default: $YFS_SERVER, or 7749]
    ///
    /// local:DIR needs no running server: the first client starts one for that folder.
    /// Options may follow, as in "locks:7749?lease=30s&timeout=5s".
    #[arg(long, value_name = "ADDRESS")]
    server: Option<String>,
}

// A subcommand's arguments, and the flag, which may also come before the subcommand.
#[derive(Args)]
pub struct WithServer<T: Args> {
    #[command(flatten)]
    pub arguments: T,
    #[command(flatten)]
    server: ServerFlag,
}

impl<T: Args> WithServer<T> {
    pub fn address(&self, outer: ServerFlag) -> Result<String, Failure> {
        match (self.server.server.clone().or(outer.server), env::var(VARIABLE)) {
            (Some(address), _) => Ok(address),
            (None, Err(VarError::NotPresent)) => Ok(DEFAULT.into()),
            (None, Ok(address)) if !address.is_empty() => Ok(address),
            // Falling back to the default would take a lock that nobody else looks at.
            (None, _) => Err(Status::Usage
                .because(format!("{VARIABLE} is empty or not text; set it to [HOST:]PORT or unix:PATH"))),
        }
    }

    /// For a command that takes no lock. A new `local:` folder would show a slip of the pen as an idle server.
    pub fn existing_address(&self, outer: ServerFlag) -> Result<String, Failure> {
        let mut address = self.address(outer)?;
        if local::is_local(&address) && !Options::of(&address)?.has("create") {
            Options::append(&mut address, "create", b"off");
        }
        Ok(address)
    }
}

/// The lab's server cannot be asked, and so has nothing to report.
pub fn condition(client: &Client) -> yfs::Result<Condition> {
    match client.condition() {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(Condition::default()),
        answer => answer,
    }
}

/// The lock's holders in words; `None` if it has none, or the caller may not see them.
pub fn held_by(client: &Client, name: &Name) -> yfs::Result<Option<String>> {
    match client.status(&Query::named(name.clone())) {
        Err(error) if error.kind() == ErrorKind::Denied => Ok(None),
        page => Ok(page?.first().and_then(text::held_by)),
    }
}
