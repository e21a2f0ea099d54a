//! Finding the server's program, and running it.
//!
//! It is run as `PROGRAM --serve-local DIR IDLE_MILLISECONDS`, and at once starts a detached copy of
//! itself, which is then nobody's child. That prints one line, a status code and its cause, when a server
//! listens or when none will.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use once_cell::race::OnceBox;

use super::folder::refusal;
use crate::rpc::protocol::wire::printable;
use crate::sys::{self, daemon};
use crate::{Error, ErrorKind, Result};

/// The first argument of a program that is to call [`serve`](super::serve) with the others.
pub const FLAG: &str = "--serve-local";
/// Set for a program that was started detached, and so is the server itself.
pub const DETACHED: &str = "YFS_LOCAL_SERVER_DETACHED";
const NAME: &str = "lock_server";
const VARIABLE: &str = "YFS_LOCK_SERVER";
/// The rest of the environment may hold secrets, and would outlive its owner.
const PASSED_ON: [&str; 2] = ["LD_LIBRARY_PATH", "YFS_LOG"];
const MAX_REPORT_BYTES: u64 = 16 << 10;

static BUILT_IN: OnceBox<PathBuf> = OnceBox::new();

/// For a package that carries its own server: the program to run in place of `lock_server`.
/// The first call stands.
pub fn set_program(program: PathBuf) {
    let _ = BUILT_IN.set(Box::new(program));
}

/// The variables as they were when the client was made, since a host may change them, and its
/// working directory, before a server has to be started again.
pub struct Environment {
    program: Option<PathBuf>,
    path: Option<OsString>,
    passed_on: [Option<OsString>; PASSED_ON.len()],
}

impl Environment {
    pub fn read() -> Self {
        let path = variable("PATH");
        let program = variable(VARIABLE).map(|program| match program.as_encoded_bytes().contains(&b'/') {
            true => std::path::absolute(&program).unwrap_or(program.into()),
            false => on_path(path.as_ref(), &program).unwrap_or(program.into()),
        });
        Self { program, path, passed_on: PASSED_ON.map(variable) }
    }
}

/// Returns once a server listens in the folder, this one or another.
pub fn start(environment: &Environment, folder: &Path, idle: Duration, timeout: Duration) -> Result<()> {
    let Some(mut command) = find(environment) else {
        let cause = format!(
            "the program {NAME} is not beside this program or library, nor on PATH; install it, or name it \
             in {VARIABLE}"
        );
        return Err(refusal(ErrorKind::System, folder, cause));
    };
    command.arg(FLAG).arg(folder).arg(idle.as_millis().to_string());
    command.env_clear();
    for (name, value) in PASSED_ON.iter().zip(&environment.passed_on) {
        if let Some(value) = value {
            command.env(name, value);
        }
    }
    let program = PathBuf::from(command.get_program());
    let (kind, cause) = match run(command, timeout) {
        Ok(report) => match read_report(&report) {
            Some(outcome) => return outcome,
            None if report.is_empty() => (ErrorKind::Unreachable, "it ended without a word".into()),
            None => (ErrorKind::System, format!("it may be too old, and said: {}", printable(&report))),
        },
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => (ErrorKind::Timeout, "timed out".into()),
        Err(cause) => (ErrorKind::System, cause.to_string()),
    };
    Err(refusal(kind, folder, format_args!("cannot start {program:?}: {cause}")))
}

/// The line that the program prints.
pub fn report(outcome: &Result<()>) -> String {
    match outcome {
        Ok(()) => "0 \n".into(),
        Err(error) => format!("{} {error}\n", error.kind().code()),
    }
}

fn read_report(line: &[u8]) -> Option<Result<(), Error>> {
    let (code, cause) = str::from_utf8(line).ok()?.split_once(' ')?;
    match code.parse().ok()? {
        0 => Some(Ok(())),
        code => Some(Err(ErrorKind::from_code(code)?.because(cause))),
    }
}

/// Reads a line, not to the end: a child that the host forks meanwhile keeps the other end open.
fn run(mut command: Command, timeout: Duration) -> io::Result<Vec<u8>> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
    let theirs = OwnedFd::from(theirs);
    command.stdin(Stdio::null()).stdout(theirs.try_clone()?).stderr(theirs);
    // Then the server would become our child anyway, and the host would not know to reap it.
    let stays_our_child = daemon::adopts_orphans();
    if stays_our_child {
        daemon::detach(&mut command)?.env(DETACHED, "1");
    } else {
        command.process_group(0);
    }
    let mut child = command.spawn()?;
    drop(command);
    let mut line = Vec::new();
    let outcome = BufReader::new(ours.take(MAX_REPORT_BYTES)).read_until(b'\n', &mut line);
    line.pop_if(|last| *last == b'\n');
    // What is not our program may never end.
    let serves = matches!(read_report(&line), Some(Ok(())));
    if !serves && matches!(child.try_wait(), Ok(None)) {
        let _ = child.kill();
    }
    // It fails if the host reaps every child, or ignores them.
    let mut reap = move || drop(child.wait());
    if serves && stays_our_child {
        let _ = sys::spawn("yfs-reaper", reap);
    } else {
        reap();
    }
    outcome.map(|_| line)
}

fn find(environment: &Environment) -> Option<Command> {
    if let Some(program) = environment.program.as_ref().or(BUILT_IN.get()) {
        return Some(Command::new(program));
    }
    for own in [own_file(), env::current_exe().ok()].into_iter().flatten() {
        // A folder such as /tmp is everyone's, so what lies near is not always ours.
        let owners = [0, sys::user(), fs::metadata(&own).map_or(0, |own| own.uid())];
        for place in [".", "../bin", "../../bin"] {
            let program = own.with_file_name(place).join(NAME);
            if owner_of_program(&program).is_some_and(|owner| owners.contains(&owner)) {
                return Some(Command::new(program));
            }
        }
    }
    on_path(environment.path.as_ref(), NAME.as_ref()).map(Command::new)
}

fn on_path(path: Option<&OsString>, name: &OsStr) -> Option<PathBuf> {
    let mut programs = env::split_paths(path?).map(|place| place.join(name));
    programs.find(|program| program.is_absolute() && owner_of_program(program).is_some())
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty() && sys::trusts_environment())
}

fn owner_of_program(path: &Path) -> Option<u32> {
    fs::metadata(path).ok().filter(|file| file.is_file() && file.mode() & 0o111 != 0).map(|file| file.uid())
}

/// The shared library or program that holds this code.
fn own_file() -> Option<PathBuf> {
    let here = (own_file as *const ()).addr();
    let maps = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        if range.contains(&here) { Some(line[line.find('/')?..].into()) } else { None }
    })
}
