//! The folder: its permissions, its path, and its removal.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use yfs::ErrorKind;
use yfs::lock::{Client, Mode, Server};

use super::{PATIENCE, Place, losses, wait_for_end};
use crate::support::{YFS, assert_contains, wait_for};

#[test]
fn holders_hear_of_a_folder_that_is_removed() {
    let place = Place::new();
    let holder = place.client("top/d");
    let (losses, guard) = (losses(&holder), holder.lock("a").unwrap());
    let (server, token) = (place.server("top/d").unwrap(), guard.token());
    place.shell("rm -r top/d").exits_with(0);
    wait_for_end(server);
    assert_eq!(losses.recv_timeout(PATIENCE), Ok(token));
    assert_eq!(guard.release().unwrap_err().kind(), ErrorKind::Lost);
    assert!(!place.path("top/d").exists());
    assert!(holder.lock("a").unwrap().token() > token);
}

#[test]
fn holders_go_with_a_folder_that_moves_and_come_back_once_they_hold_nothing() {
    for (change, moved) in [("mv top/d e", "e"), ("mv top up", "up/d"), ("mv top/d e; cp -a e top/d", "e")] {
        let place = Place::new();
        let holder = place.client("top/d");
        let (losses, guard) = (losses(&holder), holder.lock("a").unwrap());
        let token = guard.token();
        place.shell(change).exits_with(0);
        // A client trusts its last look at the path for this long.
        std::thread::sleep(Duration::from_millis(5));
        let refusal = holder.lock("b").unwrap_err();
        assert!(refusal.kind() == ErrorKind::Conflict && refusal.to_string().contains("moved"), "{refusal}");
        place.shell(&format!("yfs lock --server local:{moved} -n a true")).exits_with(1);
        place.shell(&format!("yfs lock --server local:{moved} -w 60 b true")).exits_with(0);
        guard.release().unwrap();
        assert!(losses.try_recv().is_err(), "{change}");

        let guard = holder.lock("a").unwrap();
        assert!(guard.token() > token);
        place.shell("yfs lock --server local:top/d -n a true").exits_with(1);
        place.shell(&format!("yfs lock --server local:{moved} -n a true")).exits_with(0);
    }
}

#[test]
fn a_server_that_has_yet_to_see_its_folder_replaced_grants_nothing() {
    let place = Place::new();
    // The second has no file in the folder.
    let clients = ["d", "d?pid=1&lease=off"].map(|address| place.client(address));
    for round in 0..6 {
        let early = &clients[round % 2];
        early.lock("a").unwrap().release().unwrap();
        // By a link, which the server has no way to notice.
        fs::create_dir(place.path(&format!("new{round}"))).unwrap();
        fs::rename(place.path("d"), place.path(&format!("old{round}"))).unwrap();
        std::os::unix::fs::symlink(format!("new{round}"), place.path("d")).unwrap();
        let late = place.client("d");
        let _guard = late.lock("a").unwrap();
        let refusal = early.acquire(&[("a".into(), Mode::Exclusive)], Duration::ZERO).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Retry);
        // What the old server granted is free again.
        place.shell(&format!("yfs lock --server local:old{round} -w 20 a true")).exits_with(0);
    }
}

#[test]
fn no_lock_is_taken_from_the_cache_once_the_folder_is_replaced() {
    let place = Place::new();
    let early = place.client("d?cache=on");
    for name in ["a", "b"] {
        early.lock(name).unwrap().release().unwrap();
    }
    fs::rename(place.path("d"), place.path("old")).unwrap();
    let late = place.client("d");
    let _guard = late.lock("a").unwrap();
    let refusal = early.acquire(&[("a".into(), Mode::Exclusive)], Duration::from_secs(1)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Retry);
    let _guard = early.lock("c").unwrap();
    place.shell("yfs lock -n c true").exits_with(1);
}

#[test]
fn no_cached_lock_passes_between_threads_once_the_folder_is_replaced() {
    let place = Place::new();
    let early = place.client("d?cache=on");
    let in_use = early.lock("a").unwrap();
    let waiting = early.start(&[("a".into(), Mode::Exclusive)], Duration::MAX).unwrap();
    fs::rename(place.path("d"), place.path("old")).unwrap();
    let late = place.client("d");
    let guard = late.lock("a").unwrap();
    let token = guard.token();
    in_use.release().unwrap();
    assert!(early.next().unwrap().is_none());
    guard.release().unwrap();
    let finished = wait_for("the grant", || early.next().unwrap());
    assert!(finished.request == waiting && finished.result.unwrap() > token);
}

#[test]
fn a_removed_socket_or_state_costs_no_lock() {
    let place = Place::new();
    let holder = place.client("d");
    let guard = holder.lock("a").unwrap();
    for file in ["d/yfs.sock", "d/yfs.state.0"] {
        let server = place.server("d").unwrap();
        fs::remove_file(place.path(file)).unwrap();
        wait_for("another server", || place.server("d").filter(|&new| new != server));
        place.shell("yfs lock -n a true").exits_with(1);
        assert!(place.path(file).exists());
    }
    guard.release().unwrap();
}

#[test]
fn any_path_works_and_all_its_spellings_are_one() {
    let (place, long) = (Place::new(), "long, with a comma ".repeat(10) + "/d");
    let holder = place.client(&long);
    let guard = holder.lock("a").unwrap();
    kill(place.server(&long).unwrap(), Signal::SIGKILL).unwrap();
    place.shell(&format!("ln -s '{long}' d; yfs lock b true; yfs lock -n a true")).exits_with(1);
    guard.release().unwrap();
    fs::remove_dir_all(place.path(&long)).unwrap();
    // One that comes before the news may be lost at once.
    wait_for("a lock in a new folder", || holder.lock("a").ok().filter(|_| place.path(&long).exists()))
        .release()
        .unwrap();

    place.shell("yfs lock --server 'local:?dir=a%3F%FF' a true; test -S $'a?\\xff/yfs.sock'").exits_with(0);
}

#[test]
fn a_new_folder_is_private_and_its_files_follow_its_permissions() {
    let place = Place::new();
    let mode = |name: &str| fs::metadata(place.path(name)).unwrap().mode() & 0o777;
    place.shell("umask 0; yfs lock a true").exits_with(0);
    assert_eq!((mode("d"), mode("d/yfs.sock")), (0o700, 0o600));
    for (folder, files) in [(0o770, 0o660), (0o755, 0o600), (0o777, 0o666)] {
        let server = place.server("d").unwrap();
        fs::set_permissions(place.path("d"), Permissions::from_mode(folder)).unwrap();
        wait_for_end(server);
        place.shell("umask 77; yfs lock a true").exits_with(0);
        for file in fs::read_dir(place.path("d")).unwrap().map(Result::unwrap) {
            assert_eq!(file.metadata().unwrap().mode() & 0o777, files, "{file:?}");
        }
    }
}

#[test]
#[ignore = "needs setpriv, and root: make test-tools"]
fn as_root_the_folders_permissions_say_who_may_use_it() {
    let place = Place::new();
    let setup = format!("chmod 755 .; cp {YFS} $(which lock_server) .; mkdir -m 770 d; chown 4001:4000 d");
    place.shell(&setup).exits_with(0);
    let run = |user: u32, groups: &str| {
        place.shell(&format!("setpriv --reuid {user} --regid {user} --groups {groups} ./yfs lock a true"))
    };
    for user in [4002, 4001] {
        run(user, "4000").exits_with(0);
        run(4003, "4000").exits_with(0);
        assert_contains(&run(4004, "4004").exits_with(77).stderr(), "Permission denied");
        let server = place.server("d").unwrap();
        kill(server, Signal::SIGKILL).unwrap();
        wait_for_end(server);
    }
    assert_contains(&place.shell("yfs status").exits_with(77).stderr(), "user 4001 controls it");
}

#[test]
fn a_bad_folder_or_address_gets_a_clear_error() {
    let place = Place::new();
    let setup = "touch file; mkdir -m 1777 sticky; mkdir linked damaged; ln -s ../file linked/yfs.state.0
                 echo rubbish | tee damaged/yfs.state.{0,1}";
    place.shell(setup).exits_with(0);
    for (address, status, words) in [
        ("local:", 64, "name one folder"),
        ("local:file", 64, "not a folder"),
        ("local:sticky", 77, "name a folder inside it"),
        ("local:linked", 76, "yfs.state.0"),
        ("local:damaged", 76, "remove the directory"),
        ("local:a,local:b", 64, "one of several"),
        ("unix:a,local:b", 64, "its only server"),
        ("local:a?idle=0s", 64, "100ms or more"),
    ] {
        assert_contains(
            &place.shell(&format!("yfs status --server '{address}'")).exits_with(status).stderr(),
            words,
        );
    }
    assert_contains(&Server::listen("local:d").err().unwrap().to_string(), "is for a lock client");
    assert!(Client::connect(&format!("local:{}?misspelt=1", place.path("a").display())).is_err());
    assert!(!place.path("a").exists());
}

#[test]
fn a_folder_is_the_same_after_a_cd_and_may_be_under_the_home() {
    let place = Place::new();
    place.shell("mkdir sub; yfs lock x sh -c 'cd sub; yfs lock -n x true'").exits_with(1);
    assert!(!place.path("sub/d").exists());
    let script = "export HOME=$PWD/sub YFS_SERVER='local:~/e'; yfs lock x env HOME=/ yfs lock -n x true";
    place.shell(script).exits_with(1);
    assert!(place.path("sub/e/yfs.sock").exists() && !place.path("~").exists());
}

#[test]
fn a_relative_path_moves_with_the_working_directory() {
    let place = Place::new();
    let script = "mkdir top; cd top
                  yfs lock a -c 'echo >held; until test -e go; do sleep 0.02; done' & until test -e held; do sleep 0.02; done
                  yfs lock a true & until yfs status | grep -q waiting; do sleep 0.02; done
                  mv ../top ../up; echo >go; wait $!";
    place.shell(script).exits_with(0);
    assert!(!place.path("top").exists());
}

#[test]
fn git_cleans_around_it_and_the_top_of_a_work_tree_is_left_alone() {
    let place = Place::new();
    let script = "git init -q; yfs lock a -c 'git clean -fdq; git status --short; test -S d/yfs.sock'";
    assert_eq!(place.shell(script).exits_with(0).stdout(), "");
    let script = "mkdir e; touch e/other e/.gitignore; yfs lock --server local:e a -c 'git clean -fdq; ls e'";
    assert_contains(&place.shell(script).exits_with(0).stdout(), "yfs.sock");
    place.shell("yfs lock --server local:. a test ! -e .gitignore").exits_with(0);
}

#[test]
fn a_command_that_takes_no_lock_makes_no_folder() {
    let place = Place::new();
    for command in ["status", "leader a", "health", "break a", "evict 0123456789abcdef"] {
        let errors =
            place.shell(&format!("yfs {command} --server local:d?timeout=100ms")).exits_with(68).stderr();
        assert_contains(&errors, "no such folder");
        assert!(!place.path("d").exists());
    }
}

#[test]
#[ignore = "needs setpriv, setfacl, and root: make test-tools"]
fn as_root_a_posix_acl_says_who_may_use_it() {
    let place = Place::new();
    let setup = "mkdir -m 750 d; chown 4001:4000 d; setfacl -m u:4002:rwx,g:4005:rwx,u:4006:rx d";
    place.shell(&format!("chmod 755 .; cp {YFS} $(which lock_server) .; {setup}")).exits_with(0);
    let run = |user: u32, groups: u32, server: &str| {
        place.shell(&format!(
            "setpriv --reuid {user} --regid {user} --groups {groups} ./yfs lock --server {server} a true"
        ))
    };
    let writers = [(4001, 4000), (4002, 4002), (4003, 4005)];
    for starter in writers {
        for (user, groups) in [starter].into_iter().chain(writers) {
            run(user, groups, "local:d").exits_with(0);
        }
        for (user, groups) in [(4004, 4000), (4006, 4006)] {
            run(user, groups, "local:d").exits_with(77);
            let mut direct = run(user, groups, "unix:d/yfs.sock?timeout=100ms");
            assert!(!direct.wait().success());
            assert_contains(&direct.stderr(), "Permission denied");
        }
        let server = place.server("d").unwrap();
        kill(server, Signal::SIGKILL).unwrap();
        wait_for_end(server);
    }
}
