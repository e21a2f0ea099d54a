//! The manual's examples print what it shows.

use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::*;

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

    let blocks = include_str!("../../docs/mapreduce.md").split("```console\n").skip(1);
    let lines = blocks.flat_map(|block| block.split("```").next().unwrap().split_inclusive('\n'));
    let (typed, shown): (Vec<_>, Vec<_>) = lines.partition(|line| line.starts_with("$ "));
    assert!(!shown.is_empty());
    let script = String::from_iter(typed.iter().map(|line| &line[2..]));
    let script = format!("export LC_ALL=C PATH=$PWD/target/release:$PATH; exec > printed\n{script}");
    sandbox.command("sh").args(["-ec", &script]).succeeds();
    assert_eq!(sandbox.read("printed"), shown.concat());
}
