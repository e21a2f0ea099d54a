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
    let (mut queue, header) = (vec![1, 2], ReplyHeader { xid: 1, status: 0, lane: 0, padding: 0 });
    let written = write_frame(&mut queue, &header, &Raw(&vec![0; MAX_BODY_BYTES + 1]));
    assert_eq!((written, queue), (Err(too_large(MAX_BODY_BYTES + 1)), vec![1, 2]));
}

proptest! {
    #![proptest_config(crate::rpc::seeded())]

    #[test]
    fn a_frame_splits_into_what_was_written(fields: [u32; 5], body: Vec<u8>, queued: Vec<u8>) {
        let [xid, procedure, clt_nonce, srv_nonce, xid_rep] = fields;
        let header = RequestHeader { xid, procedure, clt_nonce, srv_nonce, xid_rep };
        let mut bytes = queued.clone();
        write_frame(&mut bytes, &header, &Raw(&body))?;
        let frame = &bytes[queued.len()..];
        prop_assert_eq!(frame_length(frame), Ok(Some(frame.len())));
        prop_assert_eq!(split_frame(frame), (header, &body[..]));
    }

    #[test]
    fn a_lane_survives_its_trip_in_xid_rep(xid in 1..=Xid::MAX, lane: Lane) {
        prop_assert_eq!(swap_lane_and_xid_rep(xid, swap_lane_and_xid_rep(xid, lane)), lane);
        prop_assert_eq!(swap_lane_and_xid_rep(xid, 0), xid - 1);
    }

    #[test]
    fn a_peers_reason_holds_no_control_character(status in -30..0, reason: Vec<u8>) {
        let error = Answer::from_frame(status, &reason).unwrap_err();
        prop_assert!(error.kind().code() < 0 && !error.to_string().contains(char::is_control));
    }
}
