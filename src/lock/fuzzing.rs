//! The fuzz targets for lock messages, addresses and the state file.

use std::fmt::{Debug, Display};
use std::time::Duration;

use super::client::settings::ClientSettings;
use super::protocol::condition::{AwaitedClient, Condition, Recovery};
use super::protocol::messages::{
    Granted, Greeting, Message, Profile, Recall, Recalls, RequestNumber, STAT, SessionId, Term, decode_result,
};
use super::protocol::name::{Mode, Name, Token};
use super::protocol::report::{LockStatus, Party, Query, StatusPage};
use super::protocol::terms::{Amendment, Attachment, Slots, Terms};
use super::server::store::format;
use crate::rpc::transport::address::Endpoint;
use crate::rpc::{Decode, Encode};

/// No lock procedure has these numbers, so in an input they stand for the types of results.
const GREETING: u16 = 0;
const GRANTED: u16 = 1;
const RECALLS: u16 = 2;
const STATUS: u16 = 3;
const CONDITION: u16 = 4;
const PAGE: u16 = 5;

const RELEASED_STATE: &[u8] = include_bytes!("../../tests/compat/fixtures/directory/state/state");

fn encoded(value: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.encode(&mut bytes);
    bytes
}

fn assert_printable(text: impl Display) {
    let text = text.to_string();
    assert!(!text.is_empty() && !text.contains(char::is_control), "{text:?}");
}

/// An input is a procedure's number in two bytes, then its arguments.
pub fn message_seeds() -> Vec<Vec<u8>> {
    let (name, mode, session, token) = (Name::from("a"), Mode::Shared, SessionId(7), Token(9));
    let (time, text) = (Duration::from_secs(10), || b"web1".to_vec());
    let profile = Profile { lease: Some(time), host: text(), ..Profile::default() };
    let terms = Terms { slots: vec![Some(Slots { count: 4, take: 2 })], value: text(), ..Terms::default() };
    let attachments = vec![Attachment {
        slot_count: 4,
        slots: vec![0, 2],
        edition: 1,
        value: text(),
        first_token: Token::NONE,
    }];
    let requests = [
        Message::ClassicAcquire { clt: 1, lid: 2 },
        Message::ClassicRelease { clt: 1, lid: 2 },
        Message::ClassicStat { procedure: STAT, clt: 1, lid: 2 },
        Message::Hello { version: 2 },
        Message::Open { file: None, term: Term(1), profile: Box::new(profile) },
        Message::Reclaim {
            term: Term(1),
            session,
            claims: vec![(name.clone(), mode, token)],
            attachments: vec![],
            last: true,
        },
        Message::Renew { session },
        Message::Acquire {
            session,
            request: RequestNumber(1),
            is_try: true,
            locks: [(name.clone(), mode)].into(),
            releases: Default::default(),
            terms: None,
        },
        Message::Acquire {
            session,
            request: RequestNumber(2),
            is_try: false,
            locks: [(name.clone(), mode)].into(),
            releases: [(name.clone(), token)].into(),
            terms: None,
        },
        Message::Cancel { session, request: RequestNumber(1) },
        Message::Release { session, grants: [(name.clone(), token)].into() },
        Message::Busy { session, name: name.clone(), token },
        Message::Status(Query::named("a name that is too long to be kept inline")),
        Message::Break { name: name.clone(), below: Some(token) },
        Message::Acquire {
            session,
            request: RequestNumber(1),
            is_try: true,
            locks: [(name.clone(), mode)].into(),
            releases: Default::default(),
            terms: Some(Box::new(terms)),
        },
        Message::Reclaim {
            term: Term(1),
            session,
            claims: vec![(name.clone(), mode, token)],
            attachments,
            last: true,
        },
        Message::Amend {
            session,
            name: name.clone(),
            token,
            amendment: Amendment::Value { edition: 1, value: text() },
        },
        Message::Observe { request: RequestNumber(1), name: name.clone(), seen: None },
        Message::Evict { session },
    ];
    let holder = Party {
        host: text(),
        label: text(),
        token: token.0,
        client: session.0,
        mode,
        age: time,
        ..Party::default()
    };
    let lock = LockStatus {
        name: name.clone(),
        holders: vec![holder],
        waiters: vec![],
        holder_count: 1,
        waiter_count: 0,
    };
    let awaited =
        vec![AwaitedClient { client: session.0, host: text(), pid: 1, label: text(), remaining: time }];
    let recovery = Some(Recovery { remaining: time, awaited, awaited_count: 1 });

    let mut seeds = vec![
        encoded(&(GREETING, Greeting { version: 2, term: Some(Term(1)), leader: Some("a:1".into()) })),
        encoded(&(GRANTED, Granted { token, cached: true })),
        encoded(&(RECALLS, vec![Recall { name, token, broken: true }], "ops")),
        encoded(&(PAGE, StatusPage(vec![lock.clone()]))),
        encoded(&(STATUS, vec![lock])),
        encoded(&(CONDITION, Condition { recovery, store_failure: Some("full".into()) })),
    ];
    for request in requests {
        seeds.push(encoded(&(request.procedure() as u16, request)));
    }
    seeds
}

/// A message is refused or means exactly its bytes, so that nothing unknown is misread.
pub fn check_message(input: &[u8]) -> bool {
    let Some((number, body)) = input.split_first_chunk() else { return false };
    match u16::from_be_bytes(*number) {
        GREETING => check_result::<Greeting>(body).is_some(),
        GRANTED => check_result::<Granted>(body).is_some(),
        RECALLS => check_result::<Recalls>(body).is_some(),
        STATUS => check_result::<Vec<LockStatus>>(body).is_some(),
        // Its end is optional, so it need not encode to the same bytes.
        PAGE => decode_result::<StatusPage>(body).is_ok(),
        CONDITION => {
            let Some(condition) = check_result::<Condition>(body) else { return false };
            assert_printable(condition);
            true
        }
        procedure => match Message::parse(procedure.into(), body) {
            Ok(message) => {
                assert_eq!((message.procedure(), &*encoded(&message)), (procedure.into(), body));
                true
            }
            Err(error) => {
                assert_printable(error);
                false
            }
        },
    }
}

fn check_result<T: Encode + Decode + Debug>(body: &[u8]) -> Option<T> {
    match decode_result::<T>(body) {
        Ok(result) => {
            assert_eq!(encoded(&result), body, "{result:?}");
            Some(result)
        }
        Err(error) => {
            assert_printable(error);
            None
        }
    }
}

pub fn address_seeds() -> Vec<Vec<u8>> {
    let addresses = [
        "7749",
        "locks-a:7749, [::1]:7749?lease=1m30s&cache=on&timeout=500ms",
        "unix:run/locks?label=caf%E9&poll=off&lease=off",
        "127.0.0.1:1?pid=42&stat_procedure=0x7004\r\n",
    ];
    addresses.map(Vec::from).to_vec()
}

/// An address is refused in printable words, or its endpoints print as they are read. Nothing is looked up.
pub fn check_address(input: &[u8]) -> bool {
    let address = String::from_utf8_lossy(input);
    // These options name files, which would be opened.
    if address.contains("tls_") {
        return false;
    }
    match ClientSettings::parse(&address) {
        Ok(settings) => {
            assert!(!settings.endpoints.is_empty());
            for endpoint in settings.endpoints {
                assert_eq!(Endpoint::parse(&endpoint.to_string()), Ok(endpoint));
            }
            true
        }
        Err(error) => {
            assert_printable(error);
            false
        }
    }
}

/// An input lacks the checksum, which hardly any mutation would get past.
pub fn state_seeds() -> Vec<Vec<u8>> {
    let files = [RELEASED_STATE, &format::encode_file(&Default::default())];
    files.map(|file| file[..file.len() - size_of::<u32>()].to_vec()).to_vec()
}

/// A state that is accepted survives the next write, and is refused with any other checksum.
pub fn check_state(input: &[u8]) -> bool {
    let with_checksum = |checksum: u32| [input, &checksum.to_be_bytes()].concat();
    let checksum = crc32fast::hash(input);
    assert!(format::decode_file(&with_checksum(!checksum)).is_err());
    match format::decode_file(&with_checksum(checksum)) {
        Ok(snapshot) => {
            assert_eq!(format::decode_file(&format::encode_file(&snapshot)), Ok(snapshot));
            true
        }
        Err(cause) => {
            assert_printable(cause.to_string());
            false
        }
    }
}

#[test]
fn the_released_state_file_is_read_and_written_back_whole() {
    let snapshot = format::decode_file(RELEASED_STATE).unwrap();
    let identities = Vec::from_iter(snapshot.sessions.values().map(|session| session.identity.as_deref()));
    assert_eq!(identities, [None, None, None, Some("alice")]);
    assert!(snapshot.sessions.keys().all(|&session| session.0 < snapshot.token_ceiling.0));
    // Between the version and the checksum, it has only gained an empty list of minimum holds.
    let (written, content) = (format::encode_file(&snapshot), 12..RELEASED_STATE.len() - 4);
    assert_eq!(written[12..written.len() - 4], [&RELEASED_STATE[content], &[0; 4]].concat());
}
