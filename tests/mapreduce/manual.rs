//! The manual's examples print what it shows.

use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::*;

const MANUAL: &str = include_str!("../../docs/mapreduce.md");

/// What is typed in the console blocks of `text`, and what they show.
fn examples(text: &str) -> (String, String) {
    let blocks = text.split("```console\n").skip(1);
    let lines = blocks.flat_map(|block| block.split("```").next().unwrap().split_inclusive('\n'));
    let (typed, shown): (Vec<_>, Vec<_>) =
        lines.partition(|line| line.starts_with("$ ") || line.starts_with("> "));
    (typed.iter().map(|line| &line[2..]).collect(), shown.concat())
}

#[test]
fn the_console_examples_print_what_they_show() {
    let sandbox = Sandbox::new();
    for folder in ["include", "examples"] {
        symlink(Path::new(SOURCES).join(folder), sandbox.path(folder)).unwrap();
    }
    for app in ["wc", "indexer"] {
        sandbox.write(format!("target/release/mrapps/{app}.so"), std::fs::read(plugin(app)).unwrap());
    }
    symlink(YFS, sandbox.path("target/release/yfs")).unwrap();

    let (script, shown) = examples(MANUAL);
    assert!(!shown.is_empty());
    let script = format!("export LC_ALL=C PATH=$PWD/target/release:$PATH; exec > printed\n{script}");
    sandbox.command("sh").args(["-ec", &script]).succeeds();
    assert_eq!(sandbox.read("printed"), shown);
}

const QUERIES: &str = r#"
import duckdb
def save(name, query):
    duckdb.execute(f"COPY ({query}) TO '{name}' (HEADER false, DELIMITER ' ')")
def table(folder, separator, **columns):
    return f"read_csv('{folder}/*', header = false, delim = '{separator}', columns = {columns}) AS {folder}"
save("expected-sessions", f"""
    SELECT who, min(time), max(time), count(*) FROM (
        SELECT *, sum(starts::INT) OVER (PARTITION BY who ORDER BY time) AS session FROM (
            SELECT *, coalesce(time - lag(time) OVER (PARTITION BY who ORDER BY time) > 1800, true) AS starts
            FROM {table("log", " ", time="BIGINT", who="TEXT")}))
    GROUP BY who, session""")
tab = "\t"
save("expected-joined", f"""SELECT id, name, item FROM {table("users", tab, id="TEXT", name="TEXT")}
    JOIN {table("orders", tab, id="TEXT", item="TEXT")} USING (id)""")
"#;

#[test]
#[ignore = "needs DuckDB: make test-duckdb"]
fn the_recipes_agree_with_duckdb() {
    let sandbox = Sandbox::new();
    let mut random = fastrand::Rng::with_seed(1);
    for (folder, lines) in [("log", 20_000), ("users", 100), ("orders", 5000)] {
        for file in ["b", "c"] {
            let mut line = |n| {
                // Some differ only as text.
                let id = format!("{}{}", random.choice(["", "0"]).unwrap(), random.u32(..150));
                match folder {
                    "log" => format!("{} {id}\n", random.u32(..200_000)),
                    _ => format!("{id}\t{folder}{n}\n"),
                }
            };
            sandbox.write(format!("{folder}/{file}"), String::from_iter((0..lines).map(&mut line)));
        }
    }
    let recipes = MANUAL.split_once("## Recipes").unwrap().1.split("\n## ").next().unwrap();
    let script =
        examples(recipes).0.replace("mkdir", "mkdir -p").replace("mr run", "mr run --split-size 30kB");
    sandbox.sh(&format!("exec > printed\n{script}")).succeeds();
    sandbox.command("python3").args(["-c", QUERIES]).succeeds();
    for job in ["sessions", "joined"] {
        sandbox.sh(&format!("sort {job}/* > ours; sort expected-{job} | cmp - ours >&2")).succeeds();
        assert!(sandbox.read("ours").lines().count() > 1000);
    }
}
