use proptest::prelude::*;

use super::*;

#[test]
fn only_lengths_from_a_header_to_ten_mebibytes_are_possible() {
    let length = |length: u32| frame_length(&length.to_be_bytes()).ok();
    assert_eq!([23, 24].map(length), [None, Some(Some(24))]);
    assert_eq!([10_485_760, 10_485_761].map(length), [Some(Some(10_485_760)), None]);
    assert_eq!(frame_length(&[255; 3]), Ok(None));
}

#[test]
fn a_frame_that_is_too_large_leaves_the_queue_as_it_was() {
    let (mut queue, header) = (vec![1, 2], ReplyHeader { xid: Xid(1), lane: Lane::FIRST, status: 0 });
    let written = write_frame(&mut queue, &header, &Raw(&vec![0; MAX_BODY_BYTES + 1]));
    assert_eq!((written, queue), (Err(too_large(MAX_BODY_BYTES + 1)), vec![1, 2]));
}

/// A request that has been given each of these times in turn.
fn stamped(xid: u32, lane: u32, times: &[Duration]) -> RequestHeader {
    let (mut frame, xid_rep) = (Vec::new(), Lane(lane).as_xid_rep(Xid(xid)));
    write_frame(&mut frame, &RequestHeader::from_words([xid, 9, 7, 8, xid_rep.0]), &()).unwrap();
    for &left in times {
        set_time_left(&mut frame, left);
    }
    split_frame(&frame).0
}

#[test]
fn the_time_left_is_kept_where_its_count_overflows() {
    let told = |left| stamped(2, 3, &[left]).time_left().map(|told| told.as_millis());
    let times = [0, 4_094, 4_095, 4_096, 8_191].map(Duration::from_millis);
    assert_eq!(times.map(told), [1, 4_095, 4_096, 4_098, 8_192].map(Some));
    assert_eq!([told(Duration::from_secs(1 << 40)), stamped(2, 3, &[]).time_left().map(|_| 0)], [None; 2]);
    assert_eq!(told(Duration::MAX), None);
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn a_frame_splits_into_what_was_written(fields: [u32; 5], body: Vec<u8>, queued: Vec<u8>) {
        let header = RequestHeader::from_words(fields);
        let mut bytes = queued.clone();
        write_frame(&mut bytes, &header, &Raw(&body))?;
        let frame = &bytes[queued.len()..];
        prop_assert_eq!(frame_length(frame), Ok(Some(frame.len())));
        prop_assert_eq!(split_frame(frame), (header, &body[..]));
    }

    #[test]
    fn a_lane_survives_its_trip_in_xid_rep(xid in 1..=u32::MAX, lane in 0..65_536u32) {
        prop_assert_eq!(stamped(xid, lane, &[]).lane(), Lane(lane));
        prop_assert_eq!(Lane::FIRST.as_xid_rep(Xid(xid)), Xid(xid - 1));
    }

    #[test]
    fn the_time_left_is_rounded_up_a_little_and_leaves_the_lane_alone(
        xid in 1..=u32::MAX, lane in 0..65_536u32, bits in 0..48u32, noise: u64,
    ) {
        let left = Duration::from_micros(noise % (1 << bits));
        let request = stamped(xid, lane, &[Duration::from_secs(7), left]);
        prop_assert_eq!((request.xid.0, request.lane().0), (xid, lane));
        match request.time_left() {
            Some(told) => prop_assert!(left < told && told <= left + left / 2_000 + Duration::from_millis(1)),
            None => prop_assert!(left > Duration::from_secs(37 * 3_600)),
        }
    }

    #[test]
    fn a_peers_reason_holds_no_control_character(status in -30..0, reason: Vec<u8>) {
        let error = Answer::from_frame(status, &reason).unwrap_err();
        prop_assert!(error.kind().code() < 0 && !error.to_string().contains(char::is_control));
    }
}
