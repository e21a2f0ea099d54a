//! `yfs lock`, which runs as three processes:
//!
//! ```text
//! wrapper         what the shell started; passes signals on, and returns the exit status
//!  └ supervisor   holds the lock, in a session of its own, and adopts every orphan below it
//!     └ command   waits in the wrapper's process group for the grant, then executes the program
//! ```
//!
//! What the terminal or `kill` does to the job misses the supervisor. So it renews the lease
//! through Ctrl-Z, and it is there to stop the command when the wrapper is killed. If the
//! supervisor is killed, the wrapper stops the command instead.
//!
//! On one host all three have the session's lifeline open, so no kill frees the lock under the command.

mod acquire;
mod background;
mod command;
mod descendants;
mod job;
mod signals;
mod subprocess;
mod supervisor;
mod terminal;
mod wrapper;

use std::env;
use std::ffi::{CStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use clap::{Args, ValueHint};
use nix::unistd::getpid;
use yfs::lock::{MAX_MINIMUM_HOLD, MAX_SLOTS, MAX_VALUE_BYTES, Mode, Name, Request, local};
use yfs::rpc::Options;

use self::job::LockJob;
use self::signals::Signals;
use self::subprocess::Forked;
use self::wrapper::Wrapper;
use crate::failure::{Failure, Status};
use crate::{nesting, text};

const SUPERVISOR: &CStr = c"lock-keeper";

const USAGE: &str = "\
yfs lock [OPTIONS] NAME COMMAND [ARGUMENT]...
       yfs lock [OPTIONS] NAME -c STRING";

const AFTER_HELP: &str = "\
Examples:
  yfs lock backup ./backup.sh --full
  yfs lock -n -E 0 nightly ./nightly.sh   # skip it if it runs elsewhere
  yfs lock -s -w 30 data -c 'grep -c ERROR /data/* > counts'
  yfs lock --slots 4 gpu -c 'CUDA_VISIBLE_DEVICES=$YFS_LOCK_SLOT ./train'
  yfs lock -n -E 0 --at-least 30s hourly ./hourly.sh   # once, of many hosts
  yfs lock --also db cache ./migrate.sh   # both, or neither
  yfs lock deploy -c './deploy.sh --fence \"$YFS_LOCK_TOKEN\"'

Environment:
  YFS_SERVER      the server, unless --server is given
  YFS_LOCK_TOKEN  set for the command: the fencing token of this grant
  YFS_LOCK_SLOT   set for the command under --slots: its slots, as 0 or 0,2
  SHELL           runs the STRING of -c; /bin/sh by default

Exit status:
  The command's own, 128+N if signal N ended it, or:
  1   the lock was not obtained under -n or -w (see -E)
  64  bad arguments
  68  the server could not be reached, or under -n or -w could not grant yet
  69  the command could not be started
  71  the operating system refused something
  75  the lock was lost, and the command was stopped
  76  the server refused
  77  permission denied";

#[derive(Args)]
#[command(override_usage = USAGE, after_help = AFTER_HELP, args_override_self = true, infer_long_args = true)]
pub struct LockArguments {
    /// Share the lock with other -s holders
    #[arg(short, long, overrides_with = "exclusive")]
    shared: bool,

    /// Hold the lock alone (the default)
    #[arg(short = 'x', short_alias = 'e', long)]
    exclusive: bool,

    /// Hold this lock too; all are taken in one step, so their order cannot deadlock
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    also: Vec<OsString>,

    /// Let up to N hold the lock, each in a slot of its own
    #[arg(long, value_name = "N", conflicts_with_all = ["shared", "exclusive"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_SLOTS)))]
    slots: Option<u32>,

    /// Take K of the slots [default: 1]
    #[arg(long, value_name = "K", requires = "slots")]
    take: Option<u32>,

    /// What `yfs leader` prints while this command holds the lock
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    value: Option<OsString>,

    /// Keep the lock taken this long from the grant, even if the command ends sooner
    #[arg(long, value_name = "TIME", value_parser = text::time)]
    at_least: Option<Duration>,

    /// Stop the command, with status 75, if it has had the lock for this long
    #[arg(long, value_name = "TIME", value_parser = text::time)]
    at_most: Option<Duration>,

    /// Fail rather than wait
    ///
    /// A recovering server is waited for, up to the address option "timeout" (10s by default).
    #[arg(short, long, aliases = ["nb", "nonblocking"])]
    nonblock: bool,

    /// Fail after waiting this long: seconds, such as 0.5, or a time such as 5m
    // flock(1) takes --t and --v, which our further options would make ambiguous.
    #[arg(short = 'w', long, alias = "t", visible_alias = "wait", value_name = "TIME")]
    #[arg(value_parser = text::time, allow_negative_numbers = true)]
    timeout: Option<Duration>,

    /// The exit status when -n or -w fails
    #[arg(short = 'E', long, value_name = "CODE", default_value_t = 1)]
    conflict_exit_code: u8,

    /// Free the lock when the command exits, and let what it left in the background run on
    #[arg(short = 'o', long)]
    close: bool,

    /// Say how long getting the lock took, or why it failed
    #[arg(long, alias = "v")]
    verbose: bool,

    /// What `yfs status` shows for this holder [default: the command's name]
    #[arg(long, value_name = "TEXT")]
    label: Option<OsString>,

    /// The lock's name, then the command with its arguments, or -c and a string for the shell
    #[arg(required = true, trailing_var_arg = true, value_name = "NAME COMMAND")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    words: Vec<OsString>,
}

impl LockArguments {
    #[expect(unsafe_code, reason = "it forks")]
    pub fn run(&self, address: String) -> Result<u8, Failure> {
        let (job, wrapper_pid) = (self.job(address)?, getpid());
        let (wrapper, signals) = (Wrapper::new()?, Signals::block()?);
        // SAFETY: nothing has started a thread yet.
        let to_wrapper = match unsafe { subprocess::fork(SUPERVISOR) }? {
            Forked::Parent(supervisor, link) => return wrapper.run(&job, &signals, supervisor, &link),
            Forked::Child(link) => link,
        };
        drop(wrapper);
        let supervisor_pid = getpid();
        // SAFETY: a new child has one thread, and the job has its own copy of the arguments.
        let forked = unsafe {
            subprocess::set_title(SUPERVISOR);
            subprocess::fork(c"lock-starter")
        };
        let command = match forked {
            Ok(Forked::Child(link)) => {
                drop(to_wrapper);
                // SAFETY: a new child has one thread.
                return unsafe { command::run(&job, wrapper_pid, supervisor_pid, &link) };
            }
            Ok(Forked::Parent(command, link)) => Ok((command, link)),
            Err(failure) => Err(failure),
        };
        subprocess::share_one_heap();
        Ok(supervisor::run(job, signals, to_wrapper, command))
    }

    fn job(&self, address: String) -> Result<LockJob, Failure> {
        let command = command_line(&self.words[1..])?;
        let mut names = vec![text::lock_name(&self.words[0])?];
        for name in &self.also {
            // A script may well come to the same name twice.
            names.extend(Some(text::lock_name(name)?).filter(|name| !names.contains(name)));
        }
        Ok(LockJob {
            address: self.with_options(address, &command)?,
            request: self.request(&names)?,
            has_slots: self.slots.is_some(),
            names,
            max_wait: if self.nonblock { Duration::ZERO } else { self.timeout.unwrap_or(Duration::MAX) },
            conflict_status: self.conflict_exit_code,
            lets_leftovers_go: self.close,
            verbose: self.verbose,
            command,
        })
    }

    fn request(&self, names: &[Name]) -> Result<Request, Failure> {
        let usage = |message: String| Err(Status::Usage.because(message));
        let (value, at_least) =
            (self.value.as_deref().unwrap_or_default(), self.at_least.unwrap_or_default());
        if value.len() > MAX_VALUE_BYTES {
            return usage(format!(
                "--value takes up to {MAX_VALUE_BYTES} bytes, and this one has {}",
                value.len()
            ));
        }
        if at_least > MAX_MINIMUM_HOLD {
            return usage(format!("--at-least takes up to {} days", MAX_MINIMUM_HOLD.as_secs() / 86_400));
        }
        let mode = if self.shared { Mode::Shared } else { Mode::Exclusive };
        let mut request = Request::new().value(value.as_bytes()).at_least(at_least);
        if let Some(at_most) = self.at_most {
            if at_most.is_zero() || !(at_least..=MAX_MINIMUM_HOLD).contains(&at_most) {
                let days = MAX_MINIMUM_HOLD.as_secs() / 86_400;
                return usage(format!(
                    "--at-most takes up to {days} days, more than 0, and no less than --at-least"
                ));
            }
            request = request.at_most(at_most);
        }
        let request = match (self.slots, self.take.unwrap_or(1)) {
            (None, _) => request.lock(names[0].clone(), mode),
            (Some(count), take) if (1..=count).contains(&take) => {
                request.slots(names[0].clone(), count, take)
            }
            (Some(count), take) => return usage(format!("cannot take {take} of {count} slots")),
        };
        Ok(names[1..].iter().fold(request, |request, name| request.lock(name.clone(), mode)))
    }

    fn with_options(&self, mut address: String, command: &[OsString]) -> Result<String, Failure> {
        let given = Options::of(&address)?;
        if self.label.is_some() || !given.has("label") {
            let label = self.label.as_ref().map_or_else(|| program_name(command), |label| label.as_bytes());
            Options::append(&mut address, "label", &nesting::marked(label));
        }
        // Operators then see the pid that the shell knows.
        Options::append(&mut address, "pid", getpid().to_string().as_bytes());
        Options::append(&mut address, "lend", b"on");
        // There the lock is free once we have ended, so a stopped server holds the job up only for the exit hook's time.
        if local::is_local(&address) && !given.has("release") {
            Options::append(&mut address, "release", b"async");
        }
        // A handful of calls would not repay the making of shared memory.
        if !given.has("shm") {
            Options::append(&mut address, "shm", b"off");
        }
        Ok(address)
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
fn command_line(words: &[OsString]) -> Result<Vec<OsString>, Failure> {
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
