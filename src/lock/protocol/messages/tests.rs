use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::lock::protocol::messages::{SessionId, Term};
use crate::lock::protocol::terms::Slots;

fn encoded(message: &Message) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.encode(&mut bytes);
    bytes
}

/// One of each kind.
fn messages() -> impl Strategy<Value = Vec<Message>> {
    let name = || vec(any::<u8>(), 1..30).prop_map(|bytes| Name::from(&*bytes));
    let mode = prop_oneof![Just(Mode::Exclusive), Just(Mode::Shared)];
    (vec((name(), mode, any::<u64>().prop_map(Token)), 0..4), name(), any::<([u64; 3], u32, bool)>())
        .prop_map(|(claims, name, ([session, term, number], clt, flag))| {
            let (lid, request, token) = (number, RequestNumber(number), number);
            let (session, term) = (SessionId(session), Term(term));
            let locks: Locks = claims.iter().map(|(name, mode, _)| (name.clone(), *mode)).collect();
            let grants: Grants = claims.iter().map(|(name, _, token)| (name.clone(), *token)).collect();
            let lease = flag.then(|| Duration::from_millis(clt.into()));
            let profile =
                Profile { lease, cache: flag, pid: clt, host: name.as_bytes().into(), label: vec![] };
            let (value, slots) = (name.as_bytes().to_vec(), Slots { count: clt as u16, take: 1 });
            let attachment = Attachment {
                slot_count: 9,
                slots: vec![1, 8],
                edition: number,
                value: value.clone(),
                first_token: Token(token),
            };
            let (attached, attachments) = (claims.clone(), vec![attachment; claims.len()]);
            let terms = Some(Box::new(Terms {
                slots: vec![flag.then_some(slots); locks.len()],
                value: value.clone(),
                at_least: lease.unwrap_or_default(),
                at_most: lease.filter(|_| flag),
                upgrades: flag.then_some(Token(token)),
                fails_on_deadlock: flag,
            }));
            let amend =
                |amendment| Message::Amend { session, name: name.clone(), token: Token(token), amendment };
            let seen = flag.then_some(Seen { newest: (Token(token), term.0), is_vacant: flag });
            vec![
                Message::ClassicAcquire { clt, lid },
                Message::ClassicRelease { clt, lid },
                Message::ClassicStat { procedure: STAT + clt % 3, clt, lid },
                Message::Hello { version: clt as u8 },
                Message::Open { term, profile: Box::new(profile), file: flag.then_some(FileId(lid)) },
                Message::Reclaim { term, session, claims, attachments: vec![], last: flag },
                Message::Reclaim { term, session, claims: attached, attachments, last: flag },
                Message::Acquire {
                    session,
                    request,
                    is_try: flag,
                    locks: locks.clone(),
                    releases: grants.clone(),
                    terms,
                },
                amend(Amendment::Value { edition: number, value }),
                amend(if flag { Amendment::Downgrade } else { Amendment::Decline }),
                Message::Observe { request, name: name.clone(), seen },
                Message::Unobserve { request },
                Message::WaiterCount { name: name.clone() },
                Message::Renew { session },
                Message::Watch { session },
                Message::Acquire {
                    session,
                    request,
                    is_try: flag,
                    locks: locks.clone(),
                    releases: Grants::new(),
                    terms: None,
                },
                Message::Acquire {
                    session,
                    request,
                    is_try: flag,
                    locks,
                    releases: grants.clone(),
                    terms: None,
                },
                Message::Cancel { session, request },
                Message::Release { session, grants },
                Message::Busy { session, name: name.clone(), token: Token(token) },
                Message::Close { session },
                Message::Status(Query {
                    name: flag.then(|| name.clone()),
                    contended: flag,
                    ..Query::default()
                }),
                Message::Break { name, below: flag.then_some(Token(token)) },
                Message::GrantCount,
                Message::Condition,
                Message::Evict { session },
            ]
        })
        // A release of nothing would have the lab's length, and no client sends one.
        .prop_map(|all| {
            all.into_iter()
                .filter(|it| !matches!(it, Message::Release { grants, .. } if grants.is_empty()))
                .collect()
        })
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn every_message_parses_back(messages in messages()) {
        for message in messages {
            prop_assert!(is_lock_procedure(message.procedure()));
            prop_assert_eq!(Message::parse(message.procedure(), &encoded(&message)), Ok(message));
        }
    }

    #[test]
    fn a_message_that_is_cut_short_or_padded_is_refused(messages in messages(), cut: usize, extra: u8) {
        for message in messages {
            let whole = encoded(&message);
            let (short, long) = (&whole[..cut % whole.len().max(1)], [&whole, &[extra][..]].concat());
            for bytes in [short, &long].into_iter().filter(|bytes| *bytes != whole) {
                let refused = Message::parse(message.procedure(), bytes).map_err(|error| error.kind());
                let is_the_labs = bytes.len() == CLASSIC_ARGUMENT_BYTES && message.procedure() <= RELEASE;
                prop_assert!(is_the_labs || refused == Err(ErrorKind::BadArguments), "{refused:?}");
            }
        }
    }

    #[test]
    fn a_damaged_message_is_refused_or_means_exactly_its_bytes(messages in messages(), at: usize, byte: u8) {
        for message in messages {
            let mut bytes = encoded(&message);
            let at = at % bytes.len().max(1);
            if let Some(original) = bytes.get_mut(at) {
                *original = byte;
            }
            match Message::parse(message.procedure(), &bytes) {
                Ok(parsed) => prop_assert_eq!(encoded(&parsed), bytes),
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::BadArguments),
            }
        }
    }
}

#[test]
fn a_reserved_number_is_no_procedure() {
    assert_eq!(Message::parse(LAST_RESERVED, &[]), Err(ErrorKind::NoProcedure.into()));
}

#[test]
fn an_unknown_mode_or_flag_is_refused() {
    let acquire = |is_try: u8, mode: u8| {
        let mut bytes = Vec::new();
        (7u64, 1u64, is_try, vec![(Name::from("a"), mode)]).encode(&mut bytes);
        Message::parse(ACQUIRE, &bytes).map_err(|error| error.to_string())
    };
    assert!(acquire(1, 1).is_ok());
    assert_eq!(acquire(1, 2), Err("malformed message: an unknown mode, 2".into()));
    assert_eq!(acquire(2, 1), Err("malformed message: an unknown flag, 2".into()));

    let granted = |cached: u8| decode_result::<Granted>(&[0, 0, 0, 0, 0, 0, 0, 9, cached]);
    assert_eq!(granted(1), Ok(Granted { token: Token(9), cached: true }));
    assert_eq!(granted(2).unwrap_err().kind(), ErrorKind::BadReply);
}

#[test]
fn a_list_past_its_limit_is_refused() {
    let release = |count| Message::Release {
        session: SessionId(1),
        grants: vec![(Name::from("a"), Token(1)); count].into(),
    };
    let reclaim = |count| Message::Reclaim {
        term: Term(1),
        session: SessionId(1),
        claims: vec![(Name::from("a"), Mode::Shared, Token(1)); count],
        attachments: vec![],
        last: true,
    };
    let refusal = |message: Message| {
        Message::parse(message.procedure(), &encoded(&message)).err().map(|error| error.kind())
    };
    assert_eq!(refusal(release(MAX_LOCKS_PER_CALL)), None);
    assert_eq!(refusal(release(MAX_LOCKS_PER_CALL + 1)), Some(ErrorKind::Limit));
    assert_eq!(refusal(reclaim(MAX_NAMES_PER_MESSAGE)), None);
    assert_eq!(refusal(reclaim(MAX_NAMES_PER_MESSAGE + 1)), Some(ErrorKind::Limit));
}
