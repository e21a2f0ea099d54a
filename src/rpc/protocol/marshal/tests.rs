use proptest::prelude::*;

use super::*;

type Mixed =
    (bool, (i8, u8, i16, u16), (i32, u32, i64, u64), String, Vec<Option<Vec<u8>>>, BTreeMap<u8, i32>);

fn bytes_of(value: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::new();
    value.encode(&mut bytes);
    bytes
}

fn decode<T: Decode>(bytes: &[u8]) -> Result<T> {
    Reader::new(bytes).read_last()
}

#[test]
fn integers_are_big_endian_and_sequences_are_counted() {
    assert_eq!(bytes_of(&(0x0102u16, -2i32, "a\0")), [1, 2, 255, 255, 255, 254, 0, 0, 0, 2, b'a', 0]);
    assert_eq!(bytes_of(&BTreeMap::from([(2u8, false), (1, true)])), [0, 0, 0, 2, 1, 1, 2, 0]);
}

#[test]
fn a_float_is_its_bits_as_in_the_typed_header() {
    assert_eq!(bytes_of(&(1f64, -2f32)), [0x3f, 0xf0, 0, 0, 0, 0, 0, 0, 0xc0, 0, 0, 0]);
    assert_eq!(decode(&[0xc0, 0, 0, 0]), Ok(-2f32));
}

#[test]
fn a_false_count_is_refused_before_any_element_is_read() {
    let error = decode::<Vec<u64>>(&[1, 0, 0, 0, 9]).unwrap_err();
    assert_eq!(error, malformed("a count of 16777216 with 1 bytes left"));
}

#[test]
fn only_bytes_may_hold_invalid_utf8() {
    assert!(decode::<String>(&[0, 0, 0, 1, 0xff]).is_err());
    assert_eq!(decode(&[0, 0, 0, 1, 0xff]), Ok(vec![0xffu8]));
}

#[test]
fn a_duration_too_long_for_the_wire_saturates() {
    assert_eq!(decode(&bytes_of(&Duration::MAX)), Ok(Duration::from_micros(u64::MAX)));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::rpc::seeded() })]

    #[test]
    fn a_value_comes_back_from_exactly_its_own_bytes(value: Mixed, cut: prop::sample::Index) {
        let mut bytes = bytes_of(&value);
        prop_assert_eq!(decode(&bytes), Ok(value));
        prop_assert!(decode::<Mixed>(&bytes[..cut.index(bytes.len())]).is_err());
        bytes.push(0);
        prop_assert!(decode::<Mixed>(&bytes).is_err());
    }
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn noise_is_refused_or_is_the_encoding_of_what_was_read(
        noise in prop::collection::vec(prop_oneof![6 => Just(0u8), 2 => 0..3u8, 1 => any::<u8>()], 0..24),
    ) {
        let mut reader = Reader::new(&noise);
        match reader.read::<Vec<Vec<u16>>>() {
            Ok(value) => prop_assert_eq!([&bytes_of(&value), reader.rest()].concat(), noise),
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::BadArguments),
        }
    }
}
