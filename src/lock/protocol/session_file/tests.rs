use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use super::memory::MemoryFolder;
use super::*;
use crate::lock::protocol::messages::{Profile, SessionId};

fn begin(folder: &MemoryFolder) -> (OwnFile, Ledger) {
    let (id, file) = folder.create().unwrap();
    let longest = vec![b'x'; crate::limits::MAX_LABEL_BYTES];
    let profile = Profile { host: longest.clone(), label: longest, ..Profile::default() };
    let ledger = Ledger::begin(folder.open(id).unwrap(), SessionId(7), &profile).unwrap();
    assert!(Ledger::begin(folder.open(id).unwrap(), SessionId(8), &profile).is_err());
    let mut own = OwnFile::new(file);
    own.map().unwrap();
    (own, ledger)
}

fn by_token(grants: Vec<Listed>) -> BTreeMap<Token, Listed> {
    grants.into_iter().map(|grant| (grant.token, grant)).collect()
}

#[test]
fn the_next_server_finds_what_is_held_and_the_client_what_was_taken() {
    let mut times_full = 0;
    for seed in 0..20 {
        let (mut rng, folder) = (fastrand::Rng::with_seed(seed), MemoryFolder::default());
        let (mut own, mut ledger) = begin(&folder);
        let (mut held, mut taken) = (BTreeMap::<Token, Listed>::new(), BTreeMap::new());
        for token in (10..200).map(Token) {
            let old = rng.choice(held.keys()).copied().filter(|_| rng.u8(..3) > 0);
            match (old.and_then(|old| held.remove(&old)), rng.u8(..4)) {
                (None, _) => {
                    let name = Name::from(&*vec![b'n'; rng.usize(1..=1024) >> rng.u8(..8) | 1]);
                    let attachment = Attachment { value: vec![1; rng.usize(..40)], ..Attachment::default() };
                    match ledger.list(&name, Mode::Shared, token, Some(&attachment)) {
                        Ok(()) => {
                            assert!(own.accept(token));
                            _ = held.insert(token, Listed { name, mode: Mode::Shared, token, attachment })
                        }
                        Err(_) => times_full += 1,
                    }
                }
                (Some(mut grant), 0) => {
                    ledger.convert(&grant.name, grant.token, Mode::Exclusive, token);
                    grant.attachment.note_upgrade_from(grant.token);
                    held.insert(token, Listed { mode: Mode::Exclusive, token, ..grant });
                }
                (Some(grant), 1) => {
                    assert!(!own.has_new_marks());
                    ledger.mark_taken(&grant.name, grant.token);
                    taken.insert(grant.token, grant);
                    assert!(own.has_new_marks());
                    let Marks::Taken(marked) = own.read_marks() else { panic!("it has not ended") };
                    assert_eq!(by_token(marked), taken, "seed {seed}");
                }
                (Some(grant), _) => ledger.unlist(&grant.name, grant.token),
            }
            if rng.u8(..20) == 0 {
                let found = folder.find_sessions().pop().unwrap();
                assert_eq!((found.session.0, by_token(found.holds)), (7, held.clone()), "seed {seed}");
                ledger = found.ledger;
                own.read_marks();
            }
        }
        ledger.end();
        assert!(own.has_new_marks() && folder.find_sessions().is_empty());
        assert_eq!(own.read_marks(), Marks::SessionEnded);
    }
    assert!(times_full > 0);
}

#[test]
fn the_next_server_withdraws_a_grant_that_was_listed_and_never_accepted() {
    let folder = MemoryFolder::default();
    let (own, mut ledger) = begin(&folder);
    ledger.list(&"a".into(), Mode::Shared, Token(10), None).unwrap();
    assert!(own.accept(Token(10)));
    // An upgrade is never accepted, and stays also when it is listed again with a value.
    ledger.convert(&"a".into(), Token(10), Mode::Exclusive, Token(11));
    ledger.list(&"a".into(), Mode::Exclusive, Token(11), Some(&Attachment::default())).unwrap();
    ledger.list(&"b".into(), Mode::Exclusive, Token(12), None).unwrap();

    let holds = folder.find_sessions().pop().unwrap().holds;
    assert_eq!(Vec::from_iter(by_token(holds).into_keys()), [Token(11)]);
    assert!(!own.accept(Token(12)));
}

#[test]
fn a_grant_that_comes_and_goes_takes_no_more_space() {
    let (_own, mut ledger) = begin(&MemoryFolder::default());
    for token in (1..1_000).map(Token) {
        ledger.list(&"a".into(), Mode::Exclusive, token, None).unwrap();
        if token.0 % 2 == 0 {
            ledger.mark_taken(&"a".into(), token);
        }
        ledger.unlist(&"a".into(), token);
    }
    assert_eq!(ledger.grants().count(), 0);
}

#[test]
fn whatever_a_client_writes_among_its_entries_is_read_without_harm() {
    for seed in 0..200 {
        let (mut rng, folder) = (fastrand::Rng::with_seed(seed), MemoryFolder::default());
        let (mut own, mut ledger) = begin(&folder);
        for token in (1..10).map(Token) {
            ledger.list(&"a".into(), Mode::Shared, token, None).unwrap();
            assert!(own.accept(token));
            let scribble = [rng.u64(..), rng.u64(..4), 1 << rng.u8(..64)][rng.usize(..3)];
            own.file.words()[header::WORDS + rng.usize(..160)].store(scribble, Relaxed);
        }
        own.read_marks();
        let Found { holds, mut ledger, .. } = folder.find_sessions().pop().unwrap();
        assert!(holds.len() < 10 && holds.iter().all(|hold| hold.token.0 < 1 << 60), "seed {seed}");
        ledger.list(&"b".into(), Mode::Shared, Token(10), None).unwrap();
    }
}

#[test]
fn a_later_version_is_refused_with_both_numbers() {
    let folder = MemoryFolder::default();
    let (mut own, _) = begin(&folder);
    own.file.words()[header::VERSION].store(2, Relaxed);
    let refusal = Ledger::find(folder.open(FileId(0)).unwrap()).err().unwrap().to_string();
    assert!(refusal.contains("version 2, and this server reads 1"), "{refusal}");
    assert!(own.map().is_err());
}
