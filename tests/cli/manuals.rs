//! The man pages, the completions, the systemd unit and the examples in the manual.

use std::fs;
use std::path::Path;

use crate::support::{LOCK_SERVER, Scene, assert_contains};

fn shell_examples(page: &str) -> Vec<&str> {
    let examples: Vec<_> =
        page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!examples.is_empty());
    examples
}

fn scene_with_manuals() -> Scene {
    let scene = Scene::new();
    scene.shell("yfs write-manuals share && lock_server --write-manuals share").exits_with(0);
    scene
}

#[test]
fn the_command_line_examples_run() {
    let scene = Scene::new();
    for example in shell_examples(include_str!("../../docs/command-line.md")) {
        scene.shell(&format!("set -e\n{example}")).exits_with(0);
    }
}

#[test]
fn the_server_examples_start_a_server() {
    for example in shell_examples(include_str!("../../docs/server.md")).concat().lines() {
        let on_free_ports = example.replace("0.0.0.0", "127.0.0.1").replace("7749", "0").replace("9749", "0");
        let scene = Scene::with(&on_free_ports.split(' ').skip(1).collect::<Vec<_>>());
        scene.yfs(&["lock", "a", "true"]).exits_with(0);
    }
}

#[test]
#[ignore = "needs groff: make test-tools"]
fn the_man_pages_format_without_a_warning() {
    let scene = scene_with_manuals();
    for (page, words) in [
        ("lock_server", "--state"),
        ("yfs", "yfs-lock(1)"),
        ("yfs-lock", "EXIT STATUS"),
        ("yfs-status", "EXAMPLES"),
        ("yfs-break", "stuck lock"),
        ("yfs-evict", "guarantees"),
    ] {
        let groff =
            scene.shell(&format!("groff -man -ww -Tascii -P-cbou share/man/man1/{page}.1")).exits_with(0);
        assert_contains(&groff.stdout(), words);
        assert_eq!(groff.stderr(), "");
    }
}

#[test]
fn the_completions_complete() {
    let scene = scene_with_manuals();
    let bash = "source share/bash-completion/completions/yfs; COMP_WORDS=(yfs status --js); COMP_CWORD=2
                _yfs yfs --js status; echo $COMPREPLY";
    assert_eq!(scene.shell(bash).exits_with(0).stdout(), "--json\n");
    for file in ["zsh/site-functions/_lock_server", "fish/vendor_completions.d/lock_server.fish"] {
        assert_contains(&fs::read_to_string(scene.path("share").join(file)).unwrap(), "metrics");
    }
}

#[test]
#[ignore = "needs systemd-analyze: make test-tools"]
fn systemd_accepts_the_unit() {
    let scene = scene_with_manuals();
    let programs = Path::new(LOCK_SERVER).parent().unwrap().to_str().unwrap();
    let unit = include_str!("../../packaging/lock_server.service.in").replace("@BINDIR@", programs);
    fs::write(scene.path("lock_server.service"), unit).unwrap();
    let check = scene.shell("systemd-analyze verify --man=no ./lock_server.service").exits_with(0);
    assert!(!check.stderr().contains("lock_server"), "{}", check.stderr());
}
