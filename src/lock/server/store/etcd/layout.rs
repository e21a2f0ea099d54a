//! The keys under the prefix, and their values.
//!
//! ```text
//! leader               who serves, and the epoch
//! state/tokens         the token ceiling
//! state/session/ID     a session that may reclaim locks
//! state/pinned/NAME    a lock that a client without a lease may hold
//! state/minimum/TOKEN/NAME   a minimum or maximum hold
//! ```
//!
//! Each value starts with the format version. In the keys' names, it would let servers of two
//! versions each elect a leader.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::lock::protocol::messages::SessionId;
use crate::lock::protocol::name::{Name, Token};
use crate::lock::server::store::format;
use crate::lock::server::store::state::Change;
use crate::rpc::{Decode, Encode, Reader};
use crate::{Error, ErrorKind, Result};

/// Of every value but those under `state/minimum/`.
const VERSION: u32 = 1;
/// By default etcd takes 128 operations and 1.5 MiB in a transaction. One is for the leader key.
const MAX_EDITS: usize = 127;
const MAX_EDIT_BYTES: usize = 1 << 20;

const TOKENS: &[u8] = b"tokens";
const SESSION: &[u8] = b"session/";
const PINNED: &[u8] = b"pinned/";
const MINIMUM: &[u8] = b"minimum/";

/// New values, or `None` to delete. etcd refuses a transaction that writes a key twice.
pub type Edits = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

pub struct Layout {
    prefix: String,
}

impl Layout {
    pub fn new(prefix: &str) -> Self {
        Self { prefix: prefix.trim_end_matches('/').into() }
    }

    #[cfg_attr(not(feature = "etcd"), allow(dead_code))]
    pub fn leader_key(&self) -> Vec<u8> {
        format!("{}/leader", self.prefix).into()
    }

    /// The first key of the state, and the first after it: `0` follows `/`.
    pub fn state_range(&self) -> (Vec<u8>, Vec<u8>) {
        (self.state_key(&[]), format!("{}/state0", self.prefix).into())
    }

    /// Splits the changes, in order, into runs that each fit a transaction.
    pub fn transactions<'a>(&self, changes: impl IntoIterator<Item = &'a Change>) -> Vec<Edits> {
        let (mut runs, mut run_bytes) = (Vec::<Edits>::new(), 0);
        for (key, value) in changes.into_iter().map(|change| self.edit_for(change)) {
            let bytes = key.len() + value.as_ref().map_or(0, Vec::len);
            run_bytes += bytes;
            match runs.last_mut().filter(|run| run.len() < MAX_EDITS && run_bytes <= MAX_EDIT_BYTES) {
                Some(run) => _ = run.insert(key, value),
                None => {
                    runs.push(Edits::from([(key, value)]));
                    run_bytes = bytes;
                }
            }
        }
        runs
    }

    /// The change that wrote a key of the state.
    pub fn change_from(&self, key: &[u8], value: &[u8]) -> Result<Change> {
        let name = key.strip_prefix(&*self.state_key(&[])).unwrap_or_default();
        if let Some((token, lock)) = minimum_named(name) {
            let record = decode_with(2..=format::VERSION, key, value, format::read_timed)?;
            return Ok(Change::PutTimed(token, lock, Box::new(record)));
        }
        let session =
            name.strip_prefix(SESSION).and_then(|id| str::from_utf8(id).ok()?.parse().ok()).map(SessionId);
        match (session, name.strip_prefix(PINNED)) {
            (Some(id), _) => decode(key, value).map(|record| Change::PutSession(id, Box::new(record))),
            (_, Some(lock)) => decode(key, value).map(|()| Change::Pin(lock.into())),
            _ if name == TOKENS => decode(key, value).map(Change::TokenCeiling),
            _ => Err(unusable(key, FOREIGN)),
        }
    }

    fn edit_for(&self, change: &Change) -> (Vec<u8>, Option<Vec<u8>>) {
        let session_key = |id: &u64| self.state_key(&[SESSION, id.to_string().as_bytes()]);
        let minimum_key = |token: &Token, name: &Name| {
            self.state_key(&[MINIMUM, token.to_string().as_bytes(), b"/", name.as_bytes()])
        };
        match change {
            Change::TokenCeiling(ceiling) => (self.state_key(&[TOKENS]), Some(encode(ceiling))),
            Change::PutSession(id, record) => (session_key(&id.0), Some(encode(&**record))),
            Change::EndSession(id) => (session_key(&id.0), None),
            Change::Pin(name) => (self.state_key(&[PINNED, name.as_bytes()]), Some(encode(&()))),
            Change::Unpin(name) => (self.state_key(&[PINNED, name.as_bytes()]), None),
            Change::PutTimed(token, name, record) => {
                (minimum_key(token, name), Some(encode_version(format::VERSION, &**record)))
            }
            Change::EndTimed(token, name) => (minimum_key(token, name), None),
        }
    }

    fn state_key(&self, parts: &[&[u8]]) -> Vec<u8> {
        [self.prefix.as_bytes(), b"/state/", &parts.concat()].concat()
    }
}

const FOREIGN: &str = "is damaged, or belongs to another program";

fn minimum_named(name: &[u8]) -> Option<(Token, Name)> {
    let mut parts = name.strip_prefix(MINIMUM)?.splitn(2, |&byte| byte == b'/');
    Some((Token(str::from_utf8(parts.next()?).ok()?.parse().ok()?), parts.next()?.into()))
}

pub fn encode(content: &impl Encode) -> Vec<u8> {
    encode_version(VERSION, content)
}

fn encode_version(version: u32, content: &impl Encode) -> Vec<u8> {
    let mut value = Vec::new();
    (version, content).encode(&mut value);
    value
}

pub fn decode<T: Decode>(key: &[u8], value: &[u8]) -> Result<T> {
    decode_with(VERSION..=VERSION, key, value, |_, input| input.read())
}

fn decode_with<T>(
    known: RangeInclusive<u32>,
    key: &[u8],
    value: &[u8],
    read: impl FnOnce(u32, &mut Reader<'_>) -> Result<T>,
) -> Result<T> {
    let (mut input, newest) = (Reader::new(value), *known.end());
    let foreign = |_| unusable(key, FOREIGN);
    match input.read::<u32>().map_err(foreign)? {
        version if known.contains(&version) => {
            let content = read(version, &mut input).map_err(foreign)?;
            input.read_last::<()>().map_err(foreign)?;
            Ok(content)
        }
        version if (newest..=format::MAX_VERSION).contains(&version) => Err(unusable(
            key,
            &format!("has format version {version}, newer than this server's {newest}; upgrade the server"),
        )),
        _ => Err(unusable(key, FOREIGN)),
    }
}

fn unusable(key: &[u8], cause: &str) -> Error {
    ErrorKind::Store.because(format!("the etcd key \"{}\" {cause}", key.escape_ascii()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::lock::server::store::state::{SessionRecord, Snapshot};

    fn change() -> impl Strategy<Value = Change> {
        let name = || any::<[u8; 1]>().prop_map(|bytes| Name::from(&bytes[..]));
        let record = |broken| SessionRecord {
            broken: vec![(Name::from(&[7; 1024][..]), Token(1)); broken],
            ..SessionRecord::default()
        };
        prop_oneof![
            1 => any::<u64>().prop_map(Token).prop_map(Change::TokenCeiling),
            1 => (0..50u64, 0..150usize).prop_map(move |(id, broken)| Change::PutSession(SessionId(id), Box::new(record(broken)))),
            1 => (0..50u64).prop_map(|id| Change::EndSession(SessionId(id))),
            4 => name().prop_map(Change::Pin),
            4 => name().prop_map(Change::Unpin),
            2 => (0..3u64, name()).prop_map(|(token, name)| Change::PutTimed(Token(token), name, Box::default())),
            2 => (0..3u64, name()).prop_map(|(token, name)| Change::EndTimed(Token(token), name)),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::rpc::seeded() })]

        #[test]
        fn changes_fit_transactions_and_read_back(changes in prop::collection::vec(change(), 0..600)) {
            let (layout, mut keys) = (Layout::new("/yfs/"), Edits::new());
            for edits in layout.transactions(&changes) {
                let bytes: usize = edits.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)).sum();
                prop_assert!(edits.len() <= MAX_EDITS && bytes <= MAX_EDIT_BYTES);
                keys.extend(edits);
            }
            let (mut expected, mut read) = (Snapshot::default(), Snapshot::default());
            for change in &changes { expected.apply(change); }
            let (first, end) = layout.state_range();
            for (key, value) in keys.range(first..end).filter_map(|(key, value)| Some((key, value.as_ref()?))) {
                read.apply(&layout.change_from(key, value)?);
            }
            prop_assert_eq!(read, expected);
        }
    }

    #[test]
    fn a_newer_or_foreign_value_is_refused_by_name() {
        let refusal =
            |key: &[u8], value: &[u8]| Layout::new("/a").change_from(key, value).unwrap_err().to_string();
        assert!(refusal(b"/a/state/tokens", &[0, 0, 0, 2]).contains("format version 2"));
        assert!(refusal(b"/a/state/tokens", &[0, 0, 0, 1, 9]).contains(FOREIGN));
        assert!(refusal(b"/a/state/tokens", b"some text").contains(FOREIGN));
        assert!(refusal(b"/a/state/\x1b", &encode(&())).contains("/a/state/\\x1b"));
    }
}
