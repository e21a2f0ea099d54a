//! The folder that an address names.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{self, PathBuf};

use crate::rpc::transport::address::{self, Options};
use crate::{ErrorKind, Result, sys};

/// `None` for another kind of address. It takes the option `dir`.
pub fn folder_of(endpoints: &str, options: &mut Options) -> Result<Option<PathBuf>> {
    let Some(text) = endpoints.strip_prefix("local:") else { return Ok(None) };
    let is_port = |text: &str| text.trim().parse::<u16>().is_ok();
    let bad = |cause| Err(ErrorKind::Invalid.because(format!("bad address {endpoints:?}: {cause}")));
    // That has always been a port of the host called "local".
    if text.split(',').next().is_some_and(is_port) {
        return Ok(None);
    }
    if text.split(',').skip(1).any(|other| other.contains(':') || is_port(other)) {
        return bad("local:DIR cannot be one of several servers");
    }
    if ["tls_ca", "tls_cert", "tls_key"].iter().any(|name| options.has(name)) {
        return bad("local:DIR has no TLS; the folder's permissions say who may use it");
    }
    match (options.bytes("dir"), text.split_once('/').unwrap_or((text, ""))) {
        (Some(path), _) if text.is_empty() && !path.is_empty() => Ok(Some(OsString::from_vec(path).into())),
        // No shell expands it after a colon in an argument.
        (None, ("~", rest)) => match std::env::home_dir().filter(|_| sys::trusts_environment()) {
            Some(home) => Ok(Some(home.join(rest.trim_start_matches('/')))),
            None => bad("the home folder is not known; write the whole path"),
        },
        (None, _) if text.starts_with('~') => {
            bad("write the whole path of that home folder, or ./ before it")
        }
        (None, _) if !text.is_empty() => Ok(Some(text.into())),
        _ => bad("name one folder, as in local:DIR"),
    }
}

/// Whether it is a well-formed `local:DIR`.
pub fn is_local(address: &str) -> bool {
    address::split(address)
        .is_ok_and(|(text, mut options)| matches!(folder_of(text, &mut options), Ok(Some(_))))
}

/// A `local:` address that means the same in any working directory, and with any home. `None` if this
/// one does, or is of another kind.
pub fn resolve(address: &str) -> Option<String> {
    let (endpoints, mut options) = address::split(address).ok()?;
    let folder = folder_of(endpoints, &mut options).ok()??;
    if folder.is_absolute() && !endpoints.starts_with("local:~") {
        return None;
    }
    let folder = path::absolute(folder).ok()?;
    let others = address.split_once('?').map_or("", |(_, options)| options).trim().split('&');
    let others = Vec::from_iter(others.filter(|it| !it.is_empty() && !it.starts_with("dir="))).join("&");
    let others = if others.is_empty() { others } else { format!("?{others}") };
    match folder.to_str().filter(|text| !text.contains(['?', ',']) && text.trim() == *text) {
        Some(text) => Some(format!("local:{text}{others}")),
        None => {
            let mut address = format!("local:{others}");
            Options::append(&mut address, "dir", folder.as_os_str().as_bytes());
            Some(address)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resolved_address_names_the_same_folder_and_keeps_its_options() {
        let parse = |address: &str| {
            let (endpoints, mut options) = address::split(address).unwrap();
            (
                path::absolute(folder_of(endpoints, &mut options).unwrap().unwrap()).unwrap(),
                options.bytes("idle"),
            )
        };
        for address in
            ["local:a", "local:../a?idle=1s", "local:?dir=a%3F%FF&idle=2s", "local:~", "local:~/a,b"]
        {
            let resolved = resolve(address).unwrap();
            assert_eq!((parse(&resolved), resolve(&resolved)), (parse(address), None), "{resolved}");
        }
        for address in ["local:/a", "local:7749", "7749", "local:"] {
            assert_eq!(resolve(address), None);
        }
    }
}
