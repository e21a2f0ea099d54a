//! Tables with a header and quoted line breaks.

use crate::support::*;

fn rows(separator: char, count: usize) -> String {
    String::from_iter((0..count).map(|n| format!("{n}{separator}\"one, \"\"two\"\";\nthree\n\"\n")))
}

/// What each map task reads, and the job's report.
fn pieces(sandbox: &Sandbox, words: &str) -> (Vec<String>, String) {
    let report =
        sandbox.mr(&format!("run --map cat --reduces 0 --overwrite --output out {words}")).succeeds();
    let read = |number| sandbox.read(&format!("out/mr-out-{number}"));
    ((0..sandbox.files("out").len()).map(read).collect(), report)
}

#[test]
fn a_command_gets_a_file_that_is_named_as_csv_whole() {
    let sandbox = Sandbox::new();
    let table = format!("n,text\n{}", rows(',', 20));
    sandbox.write("a.CsV", &table);
    let (read, report) = pieces(&sandbox, "--split-size 100 a.CsV");
    assert_eq!(read, [table]);
    assert_mentions(&report, &["a.CsV", "--csv"]);
    assert!(!pieces(&sandbox, "a.CsV").1.contains("--csv"));
}

#[test]
fn under_csv_each_piece_is_the_header_and_whole_records() {
    for separator in [',', ';', '\t'] {
        let (header, rows) = (format!("n{separator}\"long\ntext\"\n"), rows(separator, 20));
        let table = header.clone() + &rows;
        let windows = format!("\u{feff}{}", table.trim_end().replace('\n', "\r\n"));
        for (stored, flags, header) in
            [(&table, "", &*header), (&windows, "", &header), (&rows, "--no-header", "")]
        {
            let sandbox = Sandbox::with_inputs([stored]);
            let read = pieces(&sandbox, &format!("--csv {flags} --split-size 100 in")).0;
            let bodies = Vec::from_iter(read.iter().map(|piece| piece.strip_prefix(header).unwrap()));
            assert!(bodies.len() > 3 && bodies.iter().all(|body| body.ends_with("\n\"\n")), "{read:?}");
            assert_eq!(bodies.concat(), rows);
        }
    }
}

#[test]
fn each_call_of_a_plugin_gets_the_header() {
    let sandbox = Sandbox::with_inputs([format!("head,er\n{}", rows(',', 10_000))]);
    sandbox.mr("run --csv --reduces 0 --split-size 200kB --output out in").app("wc").succeeds();
    let words = sandbox.read("out/mr-out-0") + &sandbox.read("out/mr-out-1");
    let calls = Vec::from_iter(words.split("head 1\ner 1\n").skip(1));
    assert!(
        calls.len() > 2 && calls.iter().all(|call| call.starts_with("one") && call.ends_with("three 1\n"))
    );
    assert_eq!(calls.concat(), "one 1\ntwo 1\nthree 1\n".repeat(10_000));
}

#[test]
fn packed_tables_share_a_task_only_under_one_header() {
    let sandbox = Sandbox::new();
    for (name, table) in
        [("1", "a,b\n1,2"), ("2", "\u{feff}a,b\r\n3,4\r\n"), ("3", "a,b\n"), ("4", "b,a\n5,6\n")]
    {
        sandbox.write(format!("in/{name}.csv"), table);
    }
    assert_eq!(pieces(&sandbox, "--pack --csv in").0, ["a,b\n1,2\n3,4\n", "b,a\n5,6\n"]);
    assert_eq!(pieces(&sandbox, "--pack in").0.len(), 4);
}
