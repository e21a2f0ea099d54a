use proptest::prelude::*;

use super::file::parse;
use super::*;
use crate::limits::MAX_PREFIXES_PER_RIGHT;
use crate::lock::protocol::messages::{SessionId, Term};
use crate::lock::protocol::name::{Mode, Token};

const IDENTITIES: [&str; 3] = ["alice", "a.b-c_d", "uid:1000"];

fn peer(identity: &str) -> Peer {
    Peer { identity: Some(identity.into()), ..Peer::default() }
}

fn access(text: &str) -> Access {
    Access { breakers: None, max_lease: None, rules: parse(text.as_bytes()).unwrap() }
}

#[test]
fn a_bad_line_is_refused_with_its_number_and_its_fault() {
    let long = format!("alice lock {}", "n".repeat(1025));
    for (line, fault) in [
        (&b"alice lock"[..], "this has 2"),
        (b"alice lock, see a/", "this has 4"),
        (b"alice lock #a", "this has 2"),
        (b"alice write a/", "\"write\" is not a right"),
        (b"alice lock,,see a/", "\"\" is not a right"),
        (b"uid:bob lock a/", "not an identity"),
        (b"* lock a/", "not an identity"),
        (b"alice,bob lock a/", "not an identity"),
        (b"alice lock a/*", "has '*'"),
        (b"alice lock a/,b/", "has ','"),
        (b"alice lock \"a/\"", "has '\"'"),
        (b"alice lock a\x1b[2J", "has '\\u{1b}'"),
        (b"alice lock caf\xe9/", "not UTF-8"),
        (b"#\0 \0a\0", "not UTF-8"),
        (long.as_bytes(), "longer than any name"),
    ] {
        let refusal = parse(&[b"# caf\xe9\r\n\r\n", line, b"\nops see *"].concat()).unwrap_err();
        assert!(refusal.starts_with("line 3: ") && refusal.contains(fault), "{refusal}");
    }
}

#[test]
fn one_identitys_prefixes_have_a_limit() {
    let file = |count| String::from_iter((0..count).map(|index| format!("alice see {index}/\n")));
    parse(file(MAX_PREFIXES_PER_RIGHT).as_bytes()).unwrap();
    assert!(parse(file(MAX_PREFIXES_PER_RIGHT + 1).as_bytes()).unwrap_err().starts_with("line 1001: "));
}

#[test]
fn a_reclaim_takes_no_lock_that_an_acquire_could_not_and_a_release_needs_no_right() {
    let (access, alice) = (access("alice lock a/\nalice see b/"), peer("alice"));
    let reclaim = |last_name: &str| {
        let claims = Vec::from_iter(["a/1", last_name].map(|name| (name.into(), Mode::Exclusive, Token(1))));
        access.check(
            &Message::Reclaim {
                term: Term(1),
                session: SessionId(1),
                claims,
                attachments: vec![],
                last: true,
            },
            &alice,
        )
    };
    reclaim("a/2").unwrap();
    assert_eq!(reclaim("b/1").unwrap_err().to_string(), "\"alice\" lacks the right \"lock\" for lock b/1");
    let grants = [("b/1".into(), Token(1))].into();
    access.check(&Message::Release { session: SessionId(1), grants }, &alice).unwrap();
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn however_a_file_is_laid_out_it_allows_what_one_of_its_lines_does(
        lines in prop::collection::vec((0..3usize, 1..8usize, "[ab /é*#%]{0,3}"), 0..12),
        names in prop::collection::vec("[ab /é*#%]{1,4}", 30),
        (mark, gap, tail, end) in ("\u{feff}?", "[ \t]{1,3}", "( |\t| # see \\*)?", "(\n|\r\n|\r){1,2}"),
    ) {
        let has = |bits: usize, right: Right| bits >> right as usize & 1 == 1;
        let written = lines.iter().map(|(identity, bits, prefix)| {
            let words = Vec::from_iter(Right::ALL.into_iter().filter(|&right| has(*bits, right)).map(Right::word));
            let prefix = prefix.replace('%', "%25").replace(' ', "%20").replace('*', "%2A").replace('#', "%23");
            let prefix = if prefix.is_empty() { "*" } else { &prefix };
            format!("{mark}{}{gap}{}{gap}{prefix}{tail}", IDENTITIES[*identity], words.join(","))
        });
        let rules = parse(Vec::from_iter(written).join(&end).as_bytes()).unwrap();
        for name in &names {
            for (identity, right) in (0..3).flat_map(|identity| Right::ALL.map(|right| (identity, right))) {
                let expected = lines.iter().any(|line| line.0 == identity && has(line.1, right) && name.starts_with(&line.2));
                prop_assert_eq!(rules.allows(&peer(IDENTITIES[identity]), right, &Name::from(&**name)), expected);
                prop_assert!(!rules.allows(&Peer::default(), right, &Name::from(&**name)));
            }
        }
    }

    #[test]
    fn any_bytes_are_read_or_refused_in_printable_words(
        pieces in prop::collection::vec(prop_oneof![
            any::<[u8; 1]>().prop_map(Vec::from),
            "alice |uid:|lock |see,|\\*|%|\n".prop_map(Vec::from),
        ], 0..12),
    ) {
        if let Err(refusal) = parse(&pieces.concat()) {
            prop_assert!(refusal.starts_with("line ") && !refusal.contains(char::is_control), "{refusal:?}");
        }
    }
}
