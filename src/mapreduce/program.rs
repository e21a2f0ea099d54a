//! The user's code: naming it, loading it, and telling whether it has changed.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::errors::cannot;
use super::input::split::Reading;
use crate::sys::plugin::Plugin;
use crate::{Error, ErrorKind, Result};

/// The code that a job runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Program {
    /// A shared object written against `yfs_mr_plugin.h`.
    Plugin(PathBuf),
    /// Shell commands that read and write lines, as in Hadoop Streaming.
    Commands {
        /// Turns input lines into `key<TAB>value` lines.
        map: OsString,
        /// Turns those lines, sorted by key, into output. A map-only job has none.
        reduce: Option<OsString>,
    },
}

impl Program {
    /// The flags that name this program on a worker's command line.
    pub(super) fn flags(&self) -> Vec<OsString> {
        let flag = |name: &str, value: &OsStr| OsString::from_iter([name.as_ref(), value]);
        match self {
            Self::Plugin(path) => vec![flag("--app=", path.as_ref())],
            Self::Commands { map, reduce } => {
                let reduce = reduce.iter().map(|reduce| flag("--reduce=", reduce));
                reduce.chain([flag("--map=", map)]).collect()
            }
        }
    }

    /// A hash of the plugin, or of the commands and the scripts that they name.
    pub(super) fn digest(&self) -> Result<Vec<u8>> {
        let mut hash = Sha256::new();
        let files = match self {
            Self::Plugin(path) => vec![path.clone()],
            Self::Commands { map, reduce } => {
                for flag in self.flags() {
                    hash.update(Sha256::digest(flag.as_bytes()));
                }
                reduce.iter().chain([map]).flat_map(|command| scripts_in(command)).collect()
            }
        };
        for path in files {
            hash.update(Sha256::digest(fs::read(&path).map_err(cannot("read", &path))?));
        }
        Ok(hash.finalize().to_vec())
    }

    pub(super) fn load(&self) -> Result<App> {
        Ok(match self.clone() {
            Self::Plugin(path) => App::Plugin(Plugin::load(&path)?),
            Self::Commands { map, reduce } => App::Commands { map, reduce },
        })
    }
}

/// Other files that a command names may be its logs, which change while the program does not.
fn scripts_in(command: &OsStr) -> impl Iterator<Item = PathBuf> {
    const ENDINGS: [&str; 10] = ["awk", "jar", "jq", "js", "pl", "py", "R", "rb", "sed", "sh"];
    let words = command.as_bytes().split(|byte| b" \t\n;|&()'\"".contains(byte));
    words.map(|word| expand_start(OsStr::from_bytes(word).as_ref())).filter(|path| {
        let is_source = path.extension().is_some_and(|ending| ENDINGS.iter().any(|e| ending == *e));
        fs::metadata(path)
            .is_ok_and(|file| file.is_file() && (is_source || file.permissions().mode() & 0o111 != 0))
    })
}

/// Replaces a first component that is `~`, `$NAME` or `${NAME}`, as the shell will.
fn expand_start(path: &Path) -> PathBuf {
    let mut components = path.iter();
    let variable = match components.next().map(OsStr::as_bytes) {
        Some(b"~") => b"HOME",
        Some([b'$', b'{', name @ .., b'}'] | [b'$', name @ ..]) => name,
        _ => return path.to_owned(),
    };
    let start = std::env::var_os(OsStr::from_bytes(variable)).unwrap_or_default();
    [start.as_os_str()].into_iter().chain(components).collect()
}

/// A program that is ready to be called.
pub(super) enum App {
    Plugin(Plugin),
    Commands { map: OsString, reduce: Option<OsString> },
}

impl App {
    pub fn reading(&self) -> Result<Reading> {
        let Self::Plugin(plugin) = self else {
            return Ok(Reading::Lines);
        };
        match plugin.input() {
            0 => Ok(Reading::WholeText),
            1 => Ok(Reading::Lines),
            2 => Ok(Reading::WholeBytes),
            other => {
                Err(ErrorKind::Invalid
                    .because(format!("the plugin asks for an unknown kind of input, {other}")))
            }
        }
    }

    pub fn check_reduces(&self, reduces: u32) -> Result<()> {
        match self {
            Self::Plugin(plugin) if reduces > 0 && plugin.reducer().is_none() => Err(no_reducer()),
            Self::Commands { reduce: None, .. } if reduces > 0 => Err(no_reducer()),
            Self::Commands { reduce: Some(_), .. } if reduces == 0 => {
                Err(ErrorKind::Invalid.because("with --reduces 0 the reduce command would not run"))
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn no_reducer() -> Error {
    ErrorKind::Invalid.because("the program has no reducer; a map-only job takes --reduces 0")
}
