//! `yfs lock`, which runs as three processes:
//!
//! ```text
//! wrapper        what the shell started; passes signals on, and returns the exit status
//!  └ keeper      holds the lock, in a session of its own, and adopts every orphan below it
//!     └ starter  waits in the wrapper's process group for the grant, then becomes the command
//! ```
//!
//! What the terminal or `kill` does to the job misses the keeper. So it renews the lease through
//! Ctrl-Z, and it is there to stop the command when the wrapper is killed. If the keeper is
//! killed, the wrapper stops the command instead.

mod acquire;
mod family;
mod keeper;
mod link;
mod nesting;
mod signals;
mod starter;
mod terminal;
mod wrapper;

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use clap::{Args, Parser, ValueHint};
use yfs::lock::{Mode, Name};

use self::link::{Helper, Role};
pub use self::nesting::enclosing_pids;
use crate::connection::ServerFlag;
use crate::failure::{Failure, Status};
use crate::{common, text};

const USAGE: &str = "\
yfs lock [OPTIONS] NAME COMMAND [ARGUMENT]...
       yfs lock [OPTIONS] NAME -c STRING";

const AFTER_HELP: &str = "\
Examples:
  yfs lock backup ./backup.sh --full
  yfs lock -n -E 0 nightly ./nightly.sh   # skip it if it runs elsewhere
  yfs lock -s -w 30 data -c 'grep -c ERROR /data/* > counts'
  yfs lock deploy -c './deploy.sh --fence \"$YFS_LOCK_TOKEN\"'

Environment:
  YFS_SERVER      the server, unless --server is given
  YFS_LOCK_TOKEN  set for the command: the fencing token of this grant
  SHELL           runs the STRING of -c; /bin/sh by default

Exit status:
  The command's own, 128+N if signal N ended it, or:
  1   the lock was not obtained under -n or -w (see -E)
  64  bad arguments
  68  the server could not be reached
  69  the command could not be started
  71  the operating system refused something
  75  the lock was lost, and the command was stopped
  76  the server refused
  77  permission denied";

/// Run a command while holding a lock
///
/// Like flock(1), across machines. The lock is held until the command and every process that it
/// started have ended. If the lock is lost or yfs is killed, they are all stopped first.
#[derive(Args)]
#[command(override_usage = USAGE, after_help = AFTER_HELP, args_override_self = true, infer_long_args = true)]
pub struct Arguments {
    /// Share the lock with other -s holders
    #[arg(short, long, overrides_with = "exclusive")]
    shared: bool,

    /// Hold the lock alone (the default)
    #[arg(short = 'x', short_alias = 'e', long)]
    exclusive: bool,

    /// Fail rather than wait
    #[arg(short, long, aliases = ["nb", "nonblocking"])]
    nonblock: bool,

    /// Fail after waiting this long; fractions are allowed
    #[arg(short = 'w', long, visible_alias = "wait", value_name = "SECONDS")]
    #[arg(value_parser = text::seconds, allow_negative_numbers = true)]
    timeout: Option<Duration>,

    /// The exit status when -n or -w fails
    #[arg(short = 'E', long, value_name = "CODE", default_value_t = 1)]
    conflict_exit_code: u8,

    /// Free the lock when the command exits, and let what it left in the background run on
    #[arg(short = 'o', long)]
    close: bool,

    /// Say how long getting the lock took, or why it failed
    #[arg(long)]
    verbose: bool,

    /// What `yfs status` shows for this holder [default: the command's name]
    #[arg(long, value_name = "TEXT")]
    label: Option<OsString>,

    #[command(flatten)]
    server: ServerFlag,

    /// The lock's name, then the command with its arguments, or -c and a string for the shell
    #[arg(required = true, trailing_var_arg = true, value_name = "NAME COMMAND")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    words: Vec<OsString>,
}

/// The arguments, checked.
struct Job {
    address: String,
    name: Name,
    mode: Mode,
    patience: Duration,
    conflict_status: u8,
    lets_leftovers_go: bool,
    verbose: bool,
    /// Never empty.
    command: Vec<OsString>,
}

impl Arguments {
    pub fn run(&self, outer: &ServerFlag) -> Result<u8, Failure> {
        wrapper::run(&self.job(outer)?)
    }

    fn job(&self, outer: &ServerFlag) -> Result<Job, Failure> {
        let command = command(&self.words[1..])?;
        Ok(Job {
            address: self.labelled(self.server.address(outer)?, &command),
            name: text::lock_name(&self.words[0])?,
            mode: if self.shared { Mode::Shared } else { Mode::Exclusive },
            patience: if self.nonblock { Duration::ZERO } else { self.timeout.unwrap_or(Duration::MAX) },
            conflict_status: self.conflict_exit_code,
            lets_leftovers_go: self.close,
            verbose: self.verbose,
            command,
        })
    }

    fn labelled(&self, mut address: String, command: &[OsString]) -> String {
        if self.label.is_some() || !common::has_option(&address, "label") {
            let label = self.label.as_ref().map_or_else(|| program_name(command), |label| label.as_bytes());
            common::add_option(&mut address, "label", &nesting::marked(label));
        }
        address
    }
}

/// For a shell's `-c`, the string's first word. Arguments and assignments may hold secrets.
fn program_name(command: &[OsString]) -> &[u8] {
    let first_word = match command {
        [shell, flag, script, ..] if flag == "-c" && shell.as_bytes().ends_with(b"sh") => script
            .as_bytes()
            .trim_ascii()
            .split(|byte| byte.is_ascii_whitespace() || b";&|<>".contains(byte))
            .next(),
        _ => None,
    };
    let program = first_word.filter(|word| !word.is_empty() && !word.contains(&b'='));
    let name =
        program.unwrap_or(command[0].as_bytes()).rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    &name[..name.len().min(yfs::lock::MAX_LABEL_BYTES)]
}

/// What follows the lock's name, as a program and its arguments.
fn command(words: &[OsString]) -> Result<Vec<OsString>, Failure> {
    let usage = |message| Err(Status::Usage.because(message));
    match (words.first().map(|word| word.as_bytes()), words) {
        (None, _) | (Some(b"--"), [_]) => usage("no command to run; write `yfs lock NAME COMMAND...`"),
        (Some(b"--"), _) => Ok(words[1..].to_vec()),
        (Some(b"-c" | b"--command"), [_, script]) => {
            let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty());
            Ok(vec![shell.unwrap_or("/bin/sh".into()), "-c".into(), script.clone()])
        }
        (Some(b"-c" | b"--command"), _) => usage("-c takes exactly one argument; put the command in quotes"),
        (Some([b'-', ..]), _) => usage("options go before the lock's name: `yfs lock -n NAME COMMAND...`"),
        _ => Ok(words.to_vec()),
    }
}

/// Plays the keeper or the starter, if this process was started as one.
pub fn run_as_helper() -> Option<Result<u8, Failure>> {
    Helper::from_arguments().map(|helper| {
        let helper = helper?;
        let Ok(crate::Arguments { server, command: crate::Command::Lock(arguments) }) =
            crate::Arguments::try_parse_from(helper.wrapper_arguments())
        else {
            // A dead wrapper has no arguments, and nobody waits for this status.
            return Ok(Status::System as u8);
        };
        let job = arguments.job(&server)?;
        match helper.role {
            Role::Keeper => keeper::run(job, helper),
            Role::Starter => starter::run(&job, helper),
        }
    })
}
