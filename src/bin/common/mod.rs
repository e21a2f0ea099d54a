//! What both programs need: usage errors, threads, and their own documentation.

pub mod manual;

use std::process::exit;
use std::{io, thread};

use clap::{ArgMatches, Parser};

/// `EX_USAGE`, as flock(1) has it.
pub const USAGE_STATUS: u8 = 64;

/// Parses the command line, or exits with the help or the reason.
pub fn parse_arguments<T: Parser>() -> (T, ArgMatches) {
    let parsed = T::command().try_get_matches().and_then(|given| Ok((T::from_arg_matches(&given)?, given)));
    parsed.unwrap_or_else(|error| {
        let _ = error.print();
        exit(if error.use_stderr() { USAGE_STATUS.into() } else { 0 })
    })
}

pub fn start_thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    match thread::Builder::new().name(name.into()).spawn(body) {
        Ok(_) => Ok(()),
        Err(cause) => Err(io::Error::new(cause.kind(), format!("cannot start a thread: {cause}"))),
    }
}
