use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// Short enough to collide, and on both sides of a word's end and of the inline length.
fn similar_bytes() -> impl Strategy<Value = Vec<u8>> {
    (prop_oneof![Just(0), Just(6), Just(14), Just(INLINE_BYTES - 2)], vec(0..2u8, 0..5))
        .prop_map(|(padding, tail)| [vec![0; padding], tail].concat())
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn names_compare_as_their_bytes_do(left in similar_bytes(), right in similar_bytes()) {
        let names = (Name::from(&*left), Name::from(&*right));
        prop_assert_eq!(names.0.as_bytes(), &left);
        prop_assert_eq!(names.0.cmp(&names.1), left.cmp(&right));
        prop_assert_eq!(names.0 == names.1, left == right);
    }

    #[test]
    fn a_lock_id_is_the_name_that_spells_it(id: u64) {
        prop_assert_eq!(Name::from(id), Name::from(&*id.to_string()));
        prop_assert_eq!(Name::from(id).id(), Some(id));
    }

    #[test]
    fn a_name_displays_without_control_characters(bytes: Vec<u8>) {
        prop_assert!(!Name::from(&*bytes).to_string().contains(char::is_control));
    }
}

#[test]
fn only_the_plain_spelling_of_a_number_is_a_lock_id() {
    for name in ["007", "+7", " 7", "-1", "18446744073709551616", ""] {
        assert_eq!(Name::from(name).id(), None, "{name}");
    }
}

#[test]
fn an_escape_cannot_be_mistaken_for_its_spelling() {
    let shown =
        [&b"a\n"[..], b"a\\n", b"\xff", "é'\u{202e}".as_bytes()].map(|name| Name::from(name).to_string());
    assert_eq!(shown, [r"a\n", r"a\\n", r"\xff", r"é'\u{202e}"]);
}

#[test]
fn a_call_names_from_one_to_the_limit_of_distinct_locks_of_a_legal_length() {
    let refusal = |names: &[Name]| check_names(names.iter()).err().map(|error| error.kind());
    let many: Vec<_> = (0..=MAX_LOCKS_PER_CALL as u64).map(Name::from).collect();
    let of_length = |length| [Name::from(&*"x".repeat(length))];
    assert_eq!([refusal(&many[1..]), refusal(&of_length(MAX_NAME_BYTES))], [None; 2]);
    assert_eq!([refusal(&many), refusal(&of_length(MAX_NAME_BYTES + 1))], [Some(ErrorKind::Limit); 2]);
    let twice = [7.into(), "7".into()];
    assert_eq!([refusal(&[]), refusal(&of_length(0)), refusal(&twice)], [Some(ErrorKind::Invalid); 3]);
}
