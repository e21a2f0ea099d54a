//! Address strings: `7749`, `host:7749`, `[::1]:7749`, `unix:PATH`, `unix:@NAME`, with `?name=value&...` options.

pub mod host;

use std::ffi::OsString;
use std::fs::File;
use std::net::ToSocketAddrs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, io};

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use socket2::SockAddr;

use crate::sys::{ReservedStdio, path_of};
use crate::{Error, ErrorKind, Result};

const ONE_SERVER: &str = "it is a list, which only a lock client takes";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Tcp {
        host: String,
        port: u16,
    },
    /// As for the kernel, a leading NUL makes it an abstract name, which has no file.
    Unix(PathBuf),
}

impl Endpoint {
    pub fn parse(text: &str) -> Result<Self> {
        // No message may show a password.
        if !text.starts_with("unix:") && !text.starts_with("local:") && text.contains('@') {
            let cause = "an address cannot hold a user or a password, and an abstract socket is unix:@NAME";
            return Err(ErrorKind::Invalid.because(cause));
        }
        let bad = |cause: &str| {
            ErrorKind::Invalid.because(format!(
                "bad address {text:?}: {cause}; write PORT, HOST:PORT, [IPV6]:PORT, unix:PATH or unix:@NAME"
            ))
        };
        if let Some(path) = text.strip_prefix("unix:") {
            return match path.strip_prefix('@') {
                Some("") => Err(bad("the name is empty")),
                Some(name) => Ok(Self::Unix(format!("\0{name}").into())),
                None if path.is_empty() => Err(bad("the path is empty")),
                None if path.contains(",unix:") => Err(bad(ONE_SERVER)),
                None => Ok(Self::Unix(path.into())),
            };
        }
        if text.strip_prefix("local:").is_some_and(|rest| rest.parse::<u16>().is_err()) {
            return Err(bad("local:DIR is for a lock client, as its only server, which it starts itself"));
        }
        if let Some((scheme, _)) = text.split_once("://") {
            return Err(bad(&format!("it is not a URL, so leave out {:?}", format!("{scheme}://"))));
        }
        if text.contains(',') {
            return Err(bad(ONE_SERVER));
        }
        if text.contains('/') {
            return Err(bad("a socket's path needs unix: before it, and a folder of locks needs local:"));
        }
        let (host, port) = match text.rsplit_once(':') {
            _ if text.is_empty() => return Err(bad("it is empty")),
            Some(host_and_port) if !text.ends_with(']') => host_and_port,
            _ if text.chars().all(|c| c.is_ascii_digit()) => ("127.0.0.1", text),
            _ => return Err(bad("it has no port")),
        };
        let port = port.parse().map_err(|_| bad("the port is not a number from 0 to 65535"))?;
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(bracketed) => bracketed,
            None if host.contains(':') => return Err(bad("an IPv6 host needs brackets")),
            None => host,
        };
        if host.is_empty() || !host.chars().all(|c| c.is_ascii_graphic() && !"[]".contains(c)) {
            return Err(bad("the host is not a name or an IP address"));
        }
        Ok(Self::Tcp { host: host.into(), port })
    }

    /// For a server, which may block. A client goes through a [`Host`](host::Host).
    pub fn resolve(&self) -> Result<Vec<SockAddr>> {
        let addresses = match self {
            Self::Unix(path) => SockAddr::unix(path).map(|address| vec![address]),
            Self::Tcp { host, port } => look_up(host, *port),
        };
        addresses.map_err(|cause| self.unresolvable(&cause))
    }

    pub fn unresolvable(&self, cause: &io::Error) -> Error {
        ErrorKind::Invalid.because(format!("cannot resolve {self}: {cause}"))
    }
}

/// Blocks. There is at least one address, and IPv4 comes first, since that is all a classic peer has.
pub fn look_up(host: &str, port: u16) -> io::Result<Vec<SockAddr>> {
    let _stdio = ReservedStdio::new();
    let (mut found, ipv6): (Vec<_>, Vec<_>) =
        (host, port).to_socket_addrs()?.map(SockAddr::from).partition(SockAddr::is_ipv4);
    found.extend(ipv6);
    if found.is_empty() { Err(io::Error::other("it has no IP address")) } else { Ok(found) }
}

/// A Unix socket's path that means the same after the host has changed its working directory.
pub struct SocketPath {
    path: PathBuf,
    _directory: Option<File>,
}

impl SocketPath {
    pub fn new(given: &Path) -> Result<Self> {
        let plain = |path| Ok(Self { path, _directory: None });
        let fits = |path: &Path| SockAddr::unix(path).is_ok();
        // A leading NUL names no file.
        if given.is_absolute() || given.as_os_str().as_bytes().starts_with(b"\0") {
            return plain(given.into());
        }
        if let Ok(here) = env::current_dir()
            && here.exists()
            && fits(&here.join(given))
        {
            return plain(here.join(given));
        }
        // The way from the root is too long for a socket's address, or is closed to this user.
        let _stdio = ReservedStdio::new();
        let directory = File::options().read(true).custom_flags(libc::O_PATH).open(".");
        let directory = directory.map_err(|cause| Error::system("open the working directory", cause))?;
        let here = path_of(&directory);
        if here.exists() && fits(&here.join(given)) {
            return Ok(Self { path: here.join(given), _directory: Some(directory) });
        }
        plain(given.into())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => match path.to_string_lossy().strip_prefix('\0') {
                Some(name) => write!(f, "unix:@{name}"),
                None => write!(f, "unix:{}", path.display()),
            },
        }
    }
}

/// Splits an address into its endpoints' text and its options.
pub fn split(address: &str) -> Result<(&str, Options)> {
    let (endpoints, options) = address.split_once('?').unwrap_or((address, ""));
    Ok((endpoints.trim(), Options::parse(options)?))
}

/// An address's options; nothing else reads or writes their syntax.
///
/// Each layer takes those that it knows, and `finish` refuses the rest.
#[derive(Debug, Default)]
pub struct Options {
    given: Vec<(String, Vec<u8>)>,
    known: Vec<&'static str>,
}

impl Options {
    /// Reads what follows the `?`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut options = Self::default();
        for pair in text.trim().split('&').filter(|pair| !pair.is_empty()) {
            // The rest of a password that has an `&` in it, which no message may show.
            if pair.split('=').next().is_some_and(|name| name.contains('@')) {
                return Err(ErrorKind::Invalid.because("an address cannot hold a user or a password"));
            }
            let (name, value) =
                pair.split_once('=').ok_or_else(|| invalid(pair, "needs a value, as in name=value"))?;
            if options.has(name) {
                return Err(invalid(name, "is given twice"));
            }
            options.given.push((name.into(), percent_decode_str(value).collect()));
        }
        Ok(options)
    }

    /// The options of a whole address.
    pub fn of(address: &str) -> Result<Self> {
        Ok(split(address)?.1)
    }

    /// Adds an option to an address, escaping its value.
    pub fn append(address: &mut String, name: &str, value: &[u8]) {
        let separator = if address.contains('?') { '&' } else { '?' };
        *address = format!("{}{separator}{name}={}", address.trim(), percent_encode(value, NON_ALPHANUMERIC));
    }

    /// Whether the option is given, and has not been taken.
    pub fn has(&self, name: &str) -> bool {
        self.given.iter().any(|(given, _)| given == name)
    }

    /// For a build without a Cargo feature, whose options start with `prefix`.
    pub fn refuse_without_feature(&self, feature: &str, prefix: &str) -> Result<()> {
        match self.given.iter().find(|(name, _)| name.starts_with(prefix)) {
            None => Ok(()),
            Some((name, _)) => Err(ErrorKind::Unsupported.because(format!(
                "option {name:?} needs the Cargo feature `{feature}`, which this build lacks"
            ))),
        }
    }

    /// Takes an option, with its escapes undone.
    pub fn bytes(&mut self, name: &'static str) -> Option<Vec<u8>> {
        self.known.push(name);
        let index = self.given.iter().position(|(given, _)| given == name)?;
        Some(self.given.remove(index).1)
    }

    /// Takes a path, which need not be UTF-8. It is made absolute, since the host may change its
    /// working directory.
    pub fn path(&mut self, name: &'static str) -> Option<PathBuf> {
        let path = PathBuf::from(OsString::from_vec(self.bytes(name)?));
        // If it is empty, or the working directory is gone, opening it gives the error.
        Some(std::path::absolute(&path).unwrap_or(path))
    }

    /// `expected` completes the sentence "it takes ...".
    pub fn parsed<T>(
        &mut self,
        name: &'static str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(bytes) = self.bytes(name) else { return Ok(None) };
        let value = String::from_utf8_lossy(&bytes);
        parse(&value).map(Some).ok_or_else(|| invalid(name, &format!("takes {expected}, not {value:?}")))
    }

    /// Takes `on` or `off`.
    pub fn switch(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.parsed(name, "on or off", |value| match value {
            "on" => Some(true),
            "off" => Some(false),
            _ => None,
        })
    }

    /// Takes a time with its unit.
    pub fn duration(&mut self, name: &'static str) -> Result<Option<Duration>> {
        self.parsed(name, "a time such as 500ms or 2s", |value| humantime::parse_duration(value).ok())
    }

    /// Refuses an option that nobody has taken.
    pub fn finish(self) -> Result<()> {
        match self.given.first() {
            None => Ok(()),
            Some((name, _)) => {
                Err(invalid(name, &format!("is unknown; the options here are {}", self.known.join(", "))))
            }
        }
    }
}

fn invalid(option: &str, cause: &str) -> Error {
    ErrorKind::Invalid.because(format!("option {option:?} {cause}"))
}

#[cfg(test)]
mod tests;
