//! Where a server keeps its state when it is not told, and what it assumes on finding none there.

use std::env;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::store::directory::{ChosenBy, Directory};
use super::store::{SessionRecord, Snapshot};
use crate::limits::DEFAULT_LEASE;
use crate::lock::protocol::messages::{Profile, SessionId};
use crate::lock::protocol::name::Token;
use crate::rpc::transport::address::Endpoint;
use crate::{Error, ErrorKind, Result, sys};

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// `endpoint` is what the server has bound, so it is the same however the address was spelled.
pub fn open(endpoint: &Endpoint, max_lease: Option<Duration>) -> Result<Directory> {
    let path = folder_for(endpoint).map_err(with_advice)?;
    let wait = is_open_to_network(endpoint).then(|| max_lease.unwrap_or(DEFAULT_LEASE));
    let first_state = wait.map(unknown_client).unwrap_or_default();
    let directory = Directory::open(&path, ChosenBy::Default, first_state).map_err(with_advice)?;
    match (directory.is_new(), wait) {
        (false, _) => log::info!("keeping the state in {path:?}"),
        (true, None) => {
            log::info!("keeping the state in {path:?}, which is new: it knows of no earlier holder")
        }
        (true, Some(wait)) => log::warn!(
            "keeping the state in {path:?}, which is new: clients of an earlier server may still hold locks, so \
             grants begin in {}. A folder that is named with --state has no such wait",
            humantime::format_duration(wait)
        ),
    }
    Ok(directory)
}

fn folder_for(endpoint: &Endpoint) -> Result<PathBuf> {
    let suffix = match endpoint {
        Endpoint::Tcp { port, .. } => port.to_string(),
        Endpoint::Unix(socket) => match socket.as_os_str().as_bytes().strip_prefix(b"\0") {
            // A socket with an abstract name has no file to lie beside.
            Some(name) => format!("@{}", percent_encode(name, ESCAPED_IN_NAMES)),
            None => {
                // The host may change its working directory.
                let mut path = path::absolute(socket).unwrap_or_else(|_| socket.clone());
                path.as_mut_os_string().push(".state");
                return Ok(path);
            }
        },
    };
    // With the host's name, since several may share one home.
    let name = format!("{}-{suffix}", percent_encode(sys::host_name().as_bytes(), ESCAPED_IN_NAMES));
    let home =
        state_home().ok_or_else(|| ErrorKind::Store.because("there is no home folder for the state"))?;
    Ok(home.join(name))
}

/// A relative path would lead elsewhere after a restart from another folder.
fn state_home() -> Option<PathBuf> {
    let from_systemd = env::var_os("STATE_DIRECTORY").and_then(|list| env::split_paths(&list).next());
    let from_xdg = env::var_os("XDG_STATE_HOME").map(|home| PathBuf::from(home).join("yfs"));
    let in_home = env::home_dir().map(|home| home.join(".local/state/yfs"));
    [from_systemd, from_xdg, in_home].into_iter().flatten().find(|path| path.is_absolute())
}

fn is_open_to_network(endpoint: &Endpoint) -> bool {
    let Endpoint::Tcp { host, .. } = endpoint else { return false };
    !host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
}

/// A container may lose its folder while clients on other machines hold locks. This session stands for
/// them all: it never reclaims, so nothing is granted until their leases have run out.
fn unknown_client(lease: Duration) -> Snapshot {
    let label = "whoever held locks before this state folder was made";
    let profile =
        Profile { lease: Some(lease), host: "unknown".into(), label: label.into(), ..Default::default() };
    let sessions = [(SessionId(1), SessionRecord { profile, ..SessionRecord::default() })].into();
    Snapshot { token_ceiling: Token(2), sessions, ..Snapshot::default() }
}

fn with_advice(error: Error) -> Error {
    error.kind().because(format!(
        "{error}; name a folder with --state DIR (the option state=DIR), or keep nothing with --no-state (no_state=on)"
    ))
}
