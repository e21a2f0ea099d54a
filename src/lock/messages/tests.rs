use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

fn encoded(message: &Message) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.encode(&mut bytes);
    bytes
}

/// One of each kind.
fn messages() -> impl Strategy<Value = Vec<Message>> {
    let name = || vec(any::<u8>(), 1..30).prop_map(|bytes| Name::from(&*bytes));
    let mode = prop_oneof![Just(Mode::Exclusive), Just(Mode::Shared)];
    (vec((name(), mode, any::<Token>()), 0..4), name(), any::<([u64; 3], u32, bool)>())
        .prop_map(|(claims, name, ([session, term, number], clt, flag))| {
            let (lid, request, token) = (number, number, number);
            let locks = claims.iter().map(|(name, mode, _)| (name.clone(), *mode)).collect();
            let grants = claims.iter().map(|(name, _, token)| (name.clone(), *token)).collect();
            let lease = flag.then(|| Duration::from_millis(clt.into()));
            let profile =
                Profile { lease, cache: flag, pid: clt, host: name.as_bytes().into(), label: vec![] };
            vec![
                Message::ClassicAcquire { clt, lid },
                Message::ClassicRelease { clt, lid },
                Message::ClassicStat { procedure: STAT + clt % 3, clt, lid },
                Message::Hello { version: clt as u8 },
                Message::Open { term, profile: Box::new(profile) },
                Message::Reclaim { term, session, claims, last: flag },
                Message::Renew { session },
                Message::Watch { session },
                Message::Acquire { session, request, is_try: flag, locks },
                Message::Cancel { session, request },
                Message::Release { session, grants },
                Message::Busy { session, name: name.clone(), token },
                Message::Close { session },
                Message::Status(Query { name: flag.then(|| name.clone()), after: None, contended: flag }),
                Message::Break { name, below: flag.then_some(token) },
                Message::GrantCount,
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
    fn a_damaged_message_is_refused_or_read_to_its_last_byte(messages in messages(), at: usize, byte: u8) {
        for message in messages {
            let mut bytes = encoded(&message);
            let at = at % bytes.len().max(1);
            bytes.get_mut(at).into_iter().for_each(|original| *original = byte);
            match Message::parse(message.procedure(), &bytes) {
                Ok(parsed) => prop_assert_eq!(encoded(&parsed).len(), bytes.len()),
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::BadArguments),
            }
        }
    }
}

#[test]
fn a_reserved_number_is_no_procedure() {
    assert_eq!(Message::parse(LAST_RESERVED, &[]), Err(ErrorKind::NoProcedure.into()));
}
