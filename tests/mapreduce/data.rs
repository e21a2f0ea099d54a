//! Keys and values of any bytes and any amount.

use std::collections::BTreeMap;

use crate::support::*;

pub fn awkward_records() -> Vec<u8> {
    let keys: [&[u8]; 9] = [b"", b"a", b"a\0", b"a\tb", b"a\nb", b"a b", b"a\\nb", "é".as_bytes(), b"\xff"];
    records(keys.into_iter().flat_map(|key| [(key, key), (key, &b"\r"[..])]))
}

#[test]
fn any_bytes_pass_through_a_plugin_and_are_written_unambiguously() {
    let sandbox = Sandbox::with_inputs([awkward_records()]);
    let expected = [
        r" ,\r",
        r"a a,\r",
        r"a\x00 a\x00,\r",
        "a\\tb a\tb,\\r",
        r"a\nb a\nb,\r",
        r"a\x20b a b,\r",
        r"a\\nb a\\nb,\r",
        r"é é,\r",
        r"\xff \xff,\r",
    ];
    for app in ["join", "join -DCOMBINE"] {
        sandbox.mr("run --reduces 1 --overwrite --output out in").app(app).succeeds();
        assert_eq!(sandbox.read("out/mr-out-0"), expected.join("\n") + "\n");
    }
}

#[test]
fn a_key_that_spans_many_spills_is_reduced_once_with_its_values_in_order() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut pair = |n| {
        let key = if n % 4 == 0 { 0 } else { random.u32(..20_000) };
        (format!("k{key:05}"), format!("{n:0100}"))
    };
    let pairs = Vec::from_iter((0..90_000).map(&mut pair));
    let file = |pairs: &[(String, String)]| records(pairs.iter().map(|(k, v)| (k.as_bytes(), v.as_bytes())));
    // Nine spills in the first map, and twelve maps: both more than one merge takes in 1 MiB.
    let (large, small) = pairs.split_at(79_000);
    let sandbox = Sandbox::new();
    for (number, pairs) in [large].into_iter().chain(small.chunks(1000)).enumerate() {
        sandbox.write(format!("in/{number:02}"), file(pairs));
    }
    let mut groups = BTreeMap::<_, Vec<&str>>::new();
    for (key, value) in &pairs {
        groups.entry(key).or_default().push(value);
    }

    for (app, taken) in [("join", usize::MAX), ("join -DCOMBINE", usize::MAX), ("join -DFIRST", 1)] {
        sandbox.mr("run --memory 1MiB --reduces 2 --overwrite --output out in").app(app).succeeds();
        let line = |(key, all): (_, &Vec<&str>)| format!("{key} {}", all[..taken.min(all.len())].join(","));
        assert!(sandbox.output() == Vec::from_iter(groups.iter().map(line)), "{app}");
    }
}

#[test]
fn a_combiner_that_finds_few_repeats_is_given_up_and_values_keep_their_order() {
    let pairs = Vec::from_iter((0..150_000).map(|n| (format!("{:020}", n % 50_000), n.to_string())));
    let sandbox = Sandbox::with_inputs([records(pairs.iter().map(|(k, v)| (k.as_bytes(), v.as_bytes())))]);
    sandbox.mr("sequential --memory 4MiB --output out in").app("join -DCOMBINE").succeeds();
    let line = |n| format!("{n:020} {n},{},{}", n + 50_000, n + 100_000);
    assert!(sandbox.output() == Vec::from_iter((0..50_000).map(line)));
}

#[test]
fn a_gigabyte_under_one_key_streams_through_a_small_budget() {
    let sandbox = Sandbox::with_inputs(["100000\n"]);
    sandbox.mr("run --workers 1 --attempts 1 --memory 64MiB --output out in").app("flood").succeeds();
    assert_eq!(sandbox.output(), ["key 100000 1000000000"]);
}

#[test]
fn a_combiner_changes_nothing_for_keys_of_any_length_and_values_that_repeat() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut pair = || {
        let mut key = vec![0; random.usize(..20)];
        for _ in 0..key.len().min(random.usize(..3)) {
            let place = random.usize(..key.len());
            key[place] = random.u8(..);
        }
        (key, [&b"1"[..], b"1", b"1", b"2", b"", b"1\0"][random.usize(..6)])
    };
    let pairs = Vec::from_iter(std::iter::repeat_with(&mut pair).take(60_000));
    let sandbox = Sandbox::with_inputs([records(pairs.iter().map(|(key, value)| (&key[..], *value)))]);
    sandbox.mr("sequential --output expected in").app("join").succeeds();
    for memory in ["1MiB", "64MiB"] {
        let job = sandbox.mr(&format!("sequential --memory {memory} --overwrite --output out in"));
        job.app("join -DCOMBINE").succeeds();
        assert!(sandbox.files("out") == sandbox.files("expected"), "{memory}");
    }
}
