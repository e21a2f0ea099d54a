//! The access file: an identity, rights and a prefix on each line.

use std::path::Path;

use percent_encoding::percent_decode_str;

use super::rules::{Right, Rights, Rules};
use crate::limits::{MAX_ACCESS_FILE_BYTES, MAX_NAME_BYTES, MAX_PREFIXES_PER_RIGHT};
use crate::lock::protocol::name::Name;
use crate::rpc::transport::setting_file;
use crate::{Error, ErrorKind, Result};

pub fn read(path: &Path) -> Result<Rules> {
    let bytes = setting_file::read(path, MAX_ACCESS_FILE_BYTES).map_err(|cause| unusable(path, cause))?;
    let rules = parse(&bytes).map_err(|cause| unusable(path, cause))?;
    if rules == Rules::new(Rights::default()) {
        log::warn!("the access file {path:?} has no rules, so every client is refused");
    }
    Ok(rules)
}

pub fn read_again(path: &Path) -> Result<Rules> {
    setting_file::check_rereadable(path).map_err(|cause| unusable(path, cause))?;
    read(path)
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    ErrorKind::Invalid.because(format!("cannot use the access file {path:?}: {cause}"))
}

pub fn parse(bytes: &[u8]) -> Result<Rules, String> {
    // Joining files leaves a byte order mark in the middle too.
    let text = String::from_utf8_lossy(bytes).replace('\u{feff}', "").replace("\r\n", "\n");
    let mut rights = Rights::default();
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        add_line(line, &mut rights).map_err(|cause| format!("line {}: {cause}", index + 1))?;
    }
    Ok(Rules::new(rights))
}

fn add_line(line: &str, rights: &mut Rights) -> Result<(), String> {
    let fields = Vec::from_iter(line.split_whitespace().take_while(|field| !field.starts_with('#')));
    if line.contains('\0') || fields.iter().any(|field| field.contains(char::REPLACEMENT_CHARACTER)) {
        return Err("it is not UTF-8 text".into());
    }
    let (identity, words, prefix) = match fields[..] {
        [] => return Ok(()),
        [identity, words, prefix] => (parse_identity(identity)?, words, parse_prefix(prefix)?),
        _ => {
            return Err(format!(
                "a rule has 3 fields, as in `alice lock,see team-a/`, and this has {}",
                fields.len()
            ));
        }
    };
    let names = rights.entry(identity).or_default();
    for word in words.split(',') {
        let Some(right) = Right::ALL.into_iter().find(|right| right.word() == word) else {
            return Err(format!("{word:?} is not a right; they are lock, see and break"));
        };
        names[right as usize].add(prefix.clone());
        if names[right as usize].count() > MAX_PREFIXES_PER_RIGHT {
            return Err(format!(
                "one identity may have a right for {MAX_PREFIXES_PER_RIGHT} prefixes at most"
            ));
        }
    }
    Ok(())
}

/// What no client could ever be called is a mistake, which must not pass in silence.
fn parse_identity(field: &str) -> Result<String, String> {
    if let Some(Ok(uid)) = field.strip_prefix("uid:").map(str::parse::<u32>) {
        return Ok(format!("uid:{uid}"));
    }
    if field.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
        return Ok(field.into());
    }
    Err(format!("{field:?} is not an identity; write the DNS name in a certificate, or uid:NUMBER"))
}

fn parse_prefix(field: &str) -> Result<Name, String> {
    if field == "*" {
        return Ok(Name::from(""));
    }
    // Taken as they stand, these would match nothing that their writer meant.
    if let Some(odd) = field.chars().find(|&c| "*,\"'“”‘’".contains(c) || is_invisible(c)) {
        return Err(format!(
            "the prefix {field:?} has {odd:?}; write one prefix as names start, such as team-a/, or * \
             alone for all, and escape such a character as in %2A"
        ));
    }
    let prefix = Vec::from_iter(percent_decode_str(field));
    if prefix.len() > MAX_NAME_BYTES {
        return Err(format!("the prefix is longer than any name, which has {MAX_NAME_BYTES} bytes at most"));
    }
    Ok(Name::from(&*prefix))
}

fn is_invisible(character: char) -> bool {
    character.is_control() || matches!(character, '\u{200b}' | '\u{2060}')
}
