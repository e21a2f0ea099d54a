//! Inputs that are compressed, in another encoding, or not text at all.

use crate::inputs::gzip;
use crate::support::*;

fn copy(sandbox: &Sandbox, words: &str) -> Invocation {
    sandbox.mr(&format!("sequential --map cat --reduces 0 --overwrite --output out {words}"))
}

fn copied(sandbox: &Sandbox) -> Vec<u8> {
    let files = sandbox.files("out");
    (0..files.len()).flat_map(|number| files[&format!("mr-out-{number}")].clone()).collect()
}

const COMPRESSORS: [&str; 4] = ["zstd -q", "bzip2", "xz", "lz4 -q"];

#[test]
#[ignore = "needs bzip2, lz4, xz and zstd: make test-tools"]
fn every_frame_of_a_compressed_file_is_read() {
    let parts = [prose(1, 20_000) + "cut in a ", String::new(), "line\n".into()];
    let sandbox = Sandbox::with_inputs(&parts);
    sandbox.write("skipped", b"\x5a\x2a\x4d\x18\x02\0\0\0ab");
    let between = ["cat skipped", "head -c 8 /dev/zero", "head -c 8 /dev/zero", "cat skipped"];
    for (compress, between) in COMPRESSORS.into_iter().zip(between) {
        sandbox.sh(&format!("for part in in/*; do {compress} < $part; {between}; done > stored")).succeeds();
        copy(&sandbox, "--split-size 1000 stored").succeeds();
        assert!(copied(&sandbox) == parts.concat().as_bytes(), "{compress}");
    }
}

#[test]
#[ignore = "needs bzip2, lz4 and zstd: make test-tools"]
fn a_compressed_file_that_its_own_tool_reads_is_read() {
    let sandbox = Sandbox::new();
    sandbox.write("skipped", [&b"\x50\x2a\x4d\x18\0\0\x02\0"[..], &[7; 0x2_0000]].concat());
    for (tool, script) in [
        ("bzip2", "echo a | bzip2; echo b | bzip2; head -c 100000 /dev/zero"),
        ("bzip2", "printf 'a\nb\n' | bzip2; echo"),
        ("lz4", "echo a | lz4 -l; : | lz4 -l; echo b | lz4 -l"),
        ("lz4", "echo a | lz4 -l; cat skipped; echo b | lz4"),
        ("lz4", "cat skipped; echo a | lz4; echo b | lz4 -l"),
        ("zstd", "cat skipped; echo a | zstd; echo b | gzip"),
    ] {
        sandbox.sh(&format!("({script}) > stored; {tool} -dc stored > expected")).succeeds();
        copy(&sandbox, "stored").succeeds();
        assert_eq!([sandbox.read("out/mr-out-0"), sandbox.read("expected")], ["a\nb\n"; 2], "{script}");
    }
    for script in ["echo a | bzip2; echo data", "echo a | lz4 -l; echo data", "seq 99 | lz4 -l | head -c 50"]
    {
        sandbox.sh(&format!("({script}) > stored")).succeeds();
        assert_mentions(&copy(&sandbox, "stored").fails(), &["cannot read \"stored\""]);
    }
}

#[test]
#[ignore = "needs bzip2, lz4, xz and zstd: make test-tools"]
fn a_compressed_file_that_is_cut_or_altered_fails_the_job() {
    let sandbox = Sandbox::with_inputs([prose(1, 20_000)]);
    for compress in COMPRESSORS {
        sandbox.sh(&format!("{compress} < in/1 > stored")).succeeds();
        let frame = std::fs::read(sandbox.path("stored")).unwrap();
        let (size, twice) = (frame.len(), frame.repeat(2));
        let mut altered = frame.clone();
        altered[size - 3] ^= 1;
        let cuts = [size / 2, size - 8, size - 4, size - 1, size + 1, size + 4, size + 7, 2 * size - 1];
        for content in cuts.map(|cut| &twice[..cut]).into_iter().chain([&altered[..]]) {
            sandbox.write("stored", content);
            assert_mentions(&copy(&sandbox, "stored").fails(), &["cannot read \"stored\""]);
        }
    }
    assert!(!sandbox.has("out"));
}

#[test]
#[ignore = "needs xz and zstd: make test-tools"]
fn a_file_that_asks_its_decoder_for_too_much_memory_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.sh("echo a | zstd --long=27 > fits; echo a | zstd --long=28 > zstd").succeeds();
    sandbox.sh("echo a | xz -T1 --lzma2=preset=0,dict=192MiB > xz").succeeds();
    copy(&sandbox, "fits").succeeds();
    for name in ["zstd", "xz"] {
        assert_mentions(&copy(&sandbox, name).fails(), &[&format!("cannot read \"{name}\"")]);
    }
}

#[test]
fn a_format_that_we_do_not_read_is_refused_unless_the_plugin_asks_for_bytes() {
    let sandbox = Sandbox::new();
    let binary = b"\x01a\x01\xff";
    let endings =
        ["parquet", "ORC", "avro", "deflate", "snappy", "lzo", "lz4", "zst", "lzma", "lz", "tlz", "Z"];
    for ending in endings {
        let name = format!("a.{ending}");
        sandbox.write(&name, binary);
        assert_mentions(&copy(&sandbox, &name).fails(), &[&name, "convert it"]);
    }
    sandbox.write("a.parquet.gz", gzip(binary));
    assert_mentions(&copy(&sandbox, "a.parquet.gz").fails(), &["holds", "parquet"]);
    for (start, format) in [("SQLite format 3", "sqlite"), ("PAR1", "parquet"), ("SEQ\x06", "SequenceFile")] {
        sandbox.write("nameless", format!("{start}\0\x10\0"));
        assert_mentions(&copy(&sandbox, "nameless").fails(), &["nameless", format]);
    }
    copy(&sandbox, "--encoding bytes a.parquet").succeeds();
    sandbox.mr("run --overwrite --output out a.parquet").app("join").succeeds();
    assert_eq!(sandbox.output(), [r"a \xff"]);
}

#[test]
fn text_that_only_resembles_another_format_passes_without_a_word() {
    let sandbox = Sandbox::with_inputs(["BMW\n", "MZ\n", "BZh9\n", "ID3\n", "ORCHID\n", "%!\n", "<html>\n"]);
    sandbox.write("in/example.com.br", "a\n");
    sandbox.write("in/unpacked.gz", "x".repeat((64 << 10) - 1) + "é\n");
    assert_eq!(copy(&sandbox, "in").succeeds().lines().count(), 1);
    assert_eq!(sandbox.output().len(), 9);
}

#[test]
fn what_is_no_text_fails_the_job_wherever_it_lies_unless_bytes_are_asked_for() {
    let late = |end: &[u8]| ["line\n".repeat(30_000).as_bytes(), end].concat();
    for (content, place) in [
        (b"BMW caf\xe9\n".to_vec(), "line 1 has an invalid byte in column 8"),
        (b"a\0b\0\n".to_vec(), "line 1 has a NUL in column 2"),
        (late(b"caf\xe9\rx\n"), "line 30001 has an invalid byte in column 4"),
        (late(b"\0\n"), "line 30001 has a NUL in column 1"),
    ] {
        for stored in [content.clone(), gzip(&content)] {
            let sandbox = Sandbox::with_inputs([stored]);
            let job = || sandbox.mr("run --split-size 70kB --output out in");
            // The second mapper reads none of it.
            for error in [job().app("wc").fails(), job().commands("true", "cat").fails()] {
                assert_mentions(&error, &["\"in/1\" is not UTF-8", place, "--encoding bytes"]);
            }
            assert_mentions(&copy(&sandbox, "--encoding utf-8 in").fails(), &[place]);
            assert!(!sandbox.has("out"));
            assert_eq!(copy(&sandbox, "--encoding bytes in").succeeds().lines().count(), 1);
            assert!(copied(&sandbox) == content);
        }
    }
}

#[test]
fn bytes_that_are_invalid_in_a_named_or_marked_encoding_fail_the_job() {
    for (content, flags, cause) in [
        (&b"a\ncaf\xe9\n"[..], "--encoding shift_jis", "not Shift_JIS text: line 2"),
        (b"a\0\n\0", "--encoding latin1", "line 1 has a NUL"),
        (b"\xff\xfea\0\n\0\0\xd8b\0", "", "not UTF-16LE text: line 2"),
        (b"\xff\xfea\0\n", "", "not UTF-16LE text: line 1"),
        (b"\xef\xbb\xbfcaf\xe9", "--encoding latin1", "not UTF-8 text: line 1"),
    ] {
        let sandbox = Sandbox::with_inputs([content]);
        assert_mentions(&copy(&sandbox, &format!("{flags} in")).fails(), &["in/1", cause]);
    }
}

#[test]
fn other_encodings_reach_the_mapper_as_utf8() {
    // In UTF-16 the second letter holds a newline's byte.
    let text = "é上𐐀\r\n".repeat(3);
    let little = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let marked = format!("\u{feff}{text}");
    let big = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_be_bytes));
    for (content, flags, line) in [
        (little(&marked), "", "é上𐐀\n"),
        (big, "--encoding latin1", "é上𐐀\n"),
        (gzip(little(&marked)), "", "é上𐐀\n"),
        (little(&text), "--encoding UTF-16LE", "é上𐐀\n"),
        (marked.clone().into(), "--encoding latin1", "é上𐐀\n"),
        (b"caf\xe9\n".repeat(3), "--encoding latin1", "café\n"),
        (b"\x95\x5c\r\n".repeat(3), "--encoding shift_jis", "表\n"),
    ] {
        let sandbox = Sandbox::with_inputs([content]);
        let report = copy(&sandbox, &format!("--split-size 3 {flags} in")).succeeds();
        assert_eq!(
            (String::from_utf8(copied(&sandbox)).unwrap(), report.lines().count()),
            (line.repeat(3), 1)
        );
    }
}

#[test]
fn an_interrupted_read_loses_no_frame() {
    let sandbox = Sandbox::new();
    sandbox.write("stored", [gzip("a\n"), vec![0; 1 << 20], gzip("b\n")].concat());
    copy(&sandbox, "stored").env("LD_PRELOAD", &plugin("interrupted")).succeeds();
    assert_eq!(sandbox.read("out/mr-out-0"), "a\nb\n");
}
