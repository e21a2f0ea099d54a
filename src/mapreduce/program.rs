//! The user's code: naming it, loading it, and telling whether it has changed.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::errors::cannot;
use super::shell::{Shell, words};
use crate::sys::plugin::Plugin;
use crate::{Error, ErrorKind, Result};

/// Hadoop Streaming's present and former names for a mapper's input file.
pub(super) const INPUT_VARIABLES: [&str; 2] = ["mapreduce_map_input_file", "map_input_file"];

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
    /// The same, with a combiner.
    CombinedCommands {
        /// Turns input lines into `key<TAB>value` lines.
        map: OsString,
        /// Turns one map task's lines, sorted by key, into fewer that `reduce` takes alike.
        combine: OsString,
        /// Turns those lines, sorted by key, into output.
        reduce: OsString,
    },
}

impl Program {
    pub(super) fn is_plugin(&self) -> bool {
        matches!(self, Self::Plugin(_))
    }

    /// Each command after its flag. Work folders hold a hash of them in this order.
    fn flagged_scripts(&self) -> Vec<(&'static str, &OsStr)> {
        match self {
            Self::Plugin(_) => Vec::new(),
            Self::Commands { map, reduce: None } => vec![("--map=", map)],
            Self::Commands { map, reduce: Some(reduce) } => vec![("--reduce=", reduce), ("--map=", map)],
            Self::CombinedCommands { map, combine, reduce } => {
                vec![("--reduce=", reduce), ("--map=", map), ("--combine=", combine)]
            }
        }
    }

    pub(super) fn scripts(&self) -> Vec<&OsStr> {
        self.flagged_scripts().into_iter().map(|(_, script)| script).collect()
    }

    /// The commands, and the scripts that they name.
    pub(super) fn texts(&self, shell: &Shell) -> impl Iterator<Item = Vec<u8>> {
        self.scripts().into_iter().flat_map(|command| {
            // The digest reports a script that cannot be read.
            let scripts = scripts_in(command, shell).filter_map(|path| fs::read(path).ok());
            [command.as_bytes().to_vec()].into_iter().chain(scripts)
        })
    }

    /// Whether a command, or a script that it names, names one of these variables.
    pub(super) fn names_any(&self, variables: &[&str], shell: &Shell) -> bool {
        let is_one = |word: &OsStr| variables.iter().any(|name| word == *name);
        self.texts(shell).any(|text| words(OsStr::from_bytes(&text)).any(is_one))
    }

    /// The flags that name this program on a worker's command line.
    pub(super) fn flags(&self) -> Vec<OsString> {
        let flag = |(name, value): (&str, &OsStr)| OsString::from_iter([name.as_ref(), value]);
        match self {
            Self::Plugin(path) => vec![flag(("--app=", path.as_ref()))],
            commands => commands.flagged_scripts().into_iter().map(flag).collect(),
        }
    }

    /// A hash of the plugin, or of the commands. Given the `shell`, whose variables may lead to
    /// them, it also covers the scripts that the commands name.
    pub(super) fn digest(&self, shell: Option<&Shell>) -> Result<Vec<u8>> {
        let mut hash = Sha256::new();
        let mut files = Vec::new();
        if let Self::Plugin(path) = self {
            files.push(path.clone());
        } else {
            for flag in self.flags() {
                hash.update(Sha256::digest(flag.as_bytes()));
            }
        }
        if let Some(shell) = shell {
            files.extend(self.scripts().into_iter().flat_map(|command| scripts_in(command, shell)));
        }
        for path in files {
            hash.update(Sha256::digest(fs::read(&path).map_err(cannot("read", &path))?));
        }
        Ok(hash.finalize().to_vec())
    }

    pub(super) fn load(&self) -> Result<App> {
        Ok(match self.clone() {
            Self::Plugin(path) => App::Plugin(Plugin::load(&path)?),
            Self::Commands { map, reduce } => App::Commands(Scripts { map, combine: None, reduce }),
            Self::CombinedCommands { map, combine, reduce } => {
                App::Commands(Scripts { map, combine: Some(combine), reduce: Some(reduce) })
            }
        })
    }
}

/// Other files that a command names may be its logs, which change while the program does not.
fn scripts_in(command: &OsStr, shell: &Shell) -> impl Iterator<Item = PathBuf> {
    const ENDINGS: [&str; 10] = ["awk", "jar", "jq", "js", "pl", "py", "R", "rb", "sed", "sh"];
    let words = command.as_bytes().split(|byte| b" \t\n;|&()'\"".contains(byte));
    words.map(|word| expand_start(OsStr::from_bytes(word).as_ref(), shell)).filter(|path| {
        let is_source = path.extension().is_some_and(|ending| ENDINGS.iter().any(|e| ending == *e));
        fs::metadata(path)
            .is_ok_and(|file| file.is_file() && (is_source || file.permissions().mode() & 0o111 != 0))
    })
}

/// Replaces a first component that is `~`, `$NAME` or `${NAME}`, as the shell will.
fn expand_start(path: &Path, shell: &Shell) -> PathBuf {
    let mut components = path.iter();
    let variable = match components.next().map(OsStr::as_bytes) {
        Some(b"~") => b"HOME",
        Some([b'$', b'{', name @ .., b'}'] | [b'$', name @ ..]) => name,
        _ => return path.to_owned(),
    };
    let start = shell.variable(OsStr::from_bytes(variable)).unwrap_or_default();
    [start.as_os_str()].into_iter().chain(components).collect()
}

/// What a mapper is given at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum InputUnit {
    WholeText,
    Lines,
    WholeBytes,
}

impl InputUnit {
    pub fn of(plugin: &Plugin) -> Result<Self> {
        let number = plugin.input();
        let unit = [Self::WholeText, Self::Lines, Self::WholeBytes].get(number as usize).copied();
        let reason = || format!("the plugin asks for an unknown kind of input, {number}");
        unit.ok_or_else(|| ErrorKind::Invalid.because(reason()))
    }
}

/// A program that is ready to be called.
pub(super) enum App {
    Plugin(Plugin),
    Commands(Scripts),
}

pub(super) struct Scripts {
    pub map: OsString,
    pub combine: Option<OsString>,
    pub reduce: Option<OsString>,
}

impl App {
    pub fn unit(&self) -> Result<InputUnit> {
        if let Self::Plugin(plugin) = self { InputUnit::of(plugin) } else { Ok(InputUnit::Lines) }
    }

    pub fn check_reduces(&self, reduces: u32) -> Result<()> {
        match self {
            Self::Plugin(plugin) if reduces > 0 && plugin.reducer().is_none() => Err(no_reducer()),
            Self::Commands(Scripts { reduce: None, .. }) if reduces > 0 => Err(no_reducer()),
            Self::Commands(Scripts { reduce: Some(_), .. }) if reduces == 0 => {
                Err(ErrorKind::Invalid.because("with --reduces 0 the reduce command would not run"))
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn no_reducer() -> Error {
    ErrorKind::Invalid.because("the program has no reducer; a map-only job takes --reduces 0")
}
