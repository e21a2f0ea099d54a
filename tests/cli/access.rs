//! `--access`, for the Unix user that runs the tests. `tests/rpc/tls/reloads.rs` has several identities.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use tempfile::TempDir;
use yfs::lock::{Client, Mode, Name, Query};
use yfs::{ErrorKind, rpc};

use crate::probes::strand_a_holder;
use crate::support::{LOCK_SERVER, Process, Scene, assert_contains, wait_until};

/// A server on a Unix socket, under rules that are all for this user.
struct Guarded {
    scene: Scene,
    file: PathBuf,
    _directory: TempDir,
}

impl Guarded {
    fn new(rules: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let file = directory.path().join("access");
        write_rules(&file, rules);
        let scene = Scene::with(&["unix:socket", "--state", "state", "--access", file.to_str().unwrap()]);
        Self { scene, file, _directory: directory }
    }

    fn reload(&self, rules: &[&str]) {
        let reloads = || self.scene.server.stderr().matches("reload").count();
        let before = reloads();
        write_rules(&self.file, rules);
        self.scene.server.signal(Signal::SIGHUP);
        wait_until("the reload", || reloads() > before);
    }

    fn restart(&mut self) {
        self.scene.restart(&["--state", "state", "--access", self.file.to_str().unwrap()]);
    }

    #[track_caller]
    fn assert_denied(&self, command: &str, right: &str) {
        let refused = self.scene.shell(command).exits_with(77);
        assert_contains(&refused.stderr(), &format!("lacks the right \"{right}\""));
    }
}

fn write_rules(file: &PathBuf, rules: &[&str]) {
    let uid = fs::metadata(file.parent().unwrap()).unwrap().uid();
    fs::write(file, String::from_iter(rules.iter().map(|rule| format!("uid:{uid} {rule}\n")))).unwrap();
}

fn names(client: &Client, prefix: Option<&[u8]>) -> Vec<Name> {
    let (mut names, mut query) = (Vec::new(), Query::default());
    query.prefix = prefix.map(Name::from);
    loop {
        let page = client.status(&query).unwrap();
        let Some(last) = page.last() else { return names };
        query.after = Some(last.name.clone());
        names.extend(page.into_iter().map(|lock| lock.name));
    }
}

fn hold(client: &Client, names: &[Name]) {
    for some in names.chunks(256) {
        let locks = Vec::from_iter(some.iter().map(|name| (name.clone(), Mode::Exclusive)));
        client.acquire(&locks, Duration::MAX).unwrap().keep();
    }
}

#[test]
fn each_right_allows_its_commands_under_its_prefix_and_a_refusal_names_it() {
    let guarded = Guarded::new(&["lock l/", "see s/", "lock,break b/"]);
    let scene = &guarded.scene;
    scene.shell("yfs lock l/1 true && yfs status s/1 && yfs status && yfs health").exits_with(0);
    guarded.assert_denied("yfs lock s/1 true", "lock");
    guarded.assert_denied("yfs lock l true", "lock");
    guarded.assert_denied("yfs status l/1", "see");
    guarded.assert_denied("yfs break l/1", "break");
    guarded.assert_denied("yfs evict 0000000000000001", "break");

    let client = scene.client();
    let both = ["l/1", "s/1"].map(|name| (name.into(), Mode::Shared));
    assert_eq!(client.acquire(&both, Duration::MAX).unwrap_err().kind(), ErrorKind::Denied);
    let _held = client.lock("b/1").unwrap();
    assert_eq!(scene.yfs(&["break", "b/1"]).exits_with(0).stdout(), "broke b/1\n");

    guarded.reload(&[]);
    assert_contains(&scene.server.stderr(), "has no rules");
    guarded.assert_denied("yfs status", "see");
    guarded.assert_denied("yfs lock l/1 true", "lock");
}

#[test]
fn a_classic_client_is_no_way_round_it() {
    let guarded = Guarded::new(&["lock 4"]);
    let address = format!("unix:{}", guarded.scene.path("socket").display());
    for options in ["", "?retransmit=off"] {
        let client = rpc::Client::connect(&format!("{address}{options}"), Duration::MAX).unwrap();
        let call = |procedure, lid: u64| client.call::<i32>(procedure, &(client.id(), lid), Duration::MAX);
        for acquire_or_release in [0x7001, 0x7002] {
            assert_eq!(call(acquire_or_release, 42).unwrap().status, 0);
            assert_eq!(call(acquire_or_release, 52).unwrap_err().kind(), ErrorKind::Denied);
        }
    }
    let plain = Scene::with(&["0", "--access", guarded.file.to_str().unwrap()]);
    assert_contains(&plain.yfs(&["lock", "42", "true"]).exits_with(77).stderr(), "without a certificate");
}

#[test]
fn status_passes_over_pages_of_hidden_locks() {
    let guarded = Guarded::new(&["lock *", "see b/", "see c/", "see e/1", "see z"]);
    let client = guarded.scene.client();
    let under =
        |prefix: &str| Vec::from_iter((1000..2200).map(|number| Name::from(format!("{prefix}/{number}"))));
    hold(&client, &["a", "b", "d", "e"].map(under).concat());
    assert_eq!(names(&client, None), [&under("b"), &under("e")[..1000]].concat());
    assert_eq!(names(&client, Some(b"e")), under("e")[..1000]);
    assert_eq!(names(&client, Some(b"a/")), []);
}

#[test]
fn a_prefix_lists_the_names_that_start_with_it() {
    let scene = Scene::new();
    let client = scene.client();
    let last_of_a = [&b"a"[..], &[0xff; 1023]].concat();
    let held =
        [&b"\0"[..], b"a", b"a\0", b"a\0b", &last_of_a, b"b", b"b/1", b"c", b"\xff\xff"].map(Name::from);
    hold(&client, &held);
    for prefix in held.iter().map(Name::as_bytes).chain([&b""[..], b"b/", b"d", b"\xff", &[b'a'; 2000]]) {
        let expected =
            Vec::from_iter(held.iter().filter(|name| name.as_bytes().starts_with(prefix)).cloned());
        assert_eq!(names(&client, Some(prefix)), expected, "{prefix:?}");
    }
    assert_eq!(scene.yfs(&["status", "--prefix", "b"]).exits_with(0).stdout().lines().count(), 3);
    assert_eq!(scene.yfs(&["status", "--prefix", "d"]).exits_with(0).stdout(), "no locks are held under d\n");
}

#[test]
fn a_reload_loses_no_lock_and_a_bad_file_changes_nothing() {
    let guarded = Guarded::new(&["lock old/"]);
    let client = guarded.scene.client();
    let held = client.lock("old/1").unwrap();
    guarded.reload(&["lock new/"]);
    assert_eq!(client.lock("old/2").unwrap_err().kind(), ErrorKind::Denied);

    guarded.reload(&["lock *", "everything *"]);
    assert_contains(&guarded.scene.server.stderr(), "line 2: \"everything\" is not a right");
    assert_eq!(client.lock("old/2").unwrap_err().kind(), ErrorKind::Denied);
    client.lock("new/1").unwrap().release().unwrap();
    held.release().unwrap();

    let refused = Process::start(Command::new(LOCK_SERVER).args(["0", "--access"]).arg(&guarded.file));
    assert_contains(&refused.exits_with(64).stderr(), "line 2");
}

#[test]
fn a_lock_outlives_restarts_at_which_the_file_comes_and_goes() {
    let mut guarded = Guarded::new(&["lock,see *"]);
    let mut held = Vec::new();
    for (name, has_file) in [("a", false), ("b", true), ("c", true)] {
        let client =
            Client::connect(&format!("unix:{}?lease=60s", guarded.scene.path("socket").display())).unwrap();
        client.lock(name).unwrap().keep();
        held.push((client, Name::from(name)));
        if has_file {
            guarded.restart();
        } else {
            guarded.scene.restart(&["--state", "state"]);
        }
        guarded.scene.yfs(&["lock", "recovered", "true"]).exits_with(0);
        assert_eq!(
            names(&guarded.scene.client(), None),
            Vec::from_iter(held.iter().map(|(_, name)| name.clone()))
        );
    }
}

#[test]
fn an_awaited_client_is_shown_only_to_one_who_may_see_every_lock() {
    let mut guarded = Guarded::new(&["lock *", "see mine/"]);
    let _holder = strand_a_holder(&guarded.scene, "secret");
    guarded.restart();
    let told = || {
        let commands =
            "exec 2>&1; yfs status; yfs status --json; yfs health; yfs lock -w 0.1 mine/1 true; true";
        guarded.scene.shell(commands).exits_with(0).stdout()
    };
    let hidden = told();
    assert_contains(&hidden, "waits for 1 client");
    assert!(!hidden.contains("secret") && !hidden.contains("pid"), "{hidden}");
    guarded.reload(&["see *"]);
    assert_contains(&told(), "secret");
}

#[test]
fn a_leader_is_for_those_who_may_see_or_lock_it_also_after_a_reload() {
    let guarded = Guarded::new(&["lock a/", "see b/"]);
    let (scene, client) = (&guarded.scene, guarded.scene.client());
    let guard = client.lock("a/1").unwrap();
    guard.set_value(b"v").unwrap();
    scene.yfs(&["leader", "b/1"]).exits_with(1);
    guarded.assert_denied("yfs leader c/1", "see");
    guarded.assert_denied("yfs lock --slots 2 --at-least 1h b/1 true", "lock");
    assert_eq!(client.waiter_count(&"c/1".into()).unwrap_err().kind(), ErrorKind::Denied);

    let mut watch = scene.yfs(&["leader", "--watch", "a/1"]);
    assert_eq!(watch.first_line().unwrap(), "v");
    guarded.reload(&["see b/"]);
    watch.exits_with(77);
    assert_eq!(guard.set_value(b"w").unwrap_err().kind(), ErrorKind::Denied);
}

#[test]
fn a_deadlock_error_shows_only_what_its_client_may_see() {
    let guarded = Guarded::new(&["lock *"]);
    let address = format!("unix:{}?deadlock=fail", guarded.scene.path("socket").display());
    let clients = [(); 3].map(|()| Client::connect(&address).unwrap());
    let _held = [0, 1, 2].map(|id| clients[id].lock(id as u64).unwrap());
    for id in 1..3u64 {
        clients[id as usize - 1].start(&[(id.into(), Mode::Exclusive)], Duration::MAX).unwrap();
        wait_until("the queue", || clients[0].waiter_count(&id.into()).unwrap() == 1);
    }
    assert_eq!(
        clients[2].lock(0).unwrap_err().to_string(),
        "deadlock: this client waits for lock 0, held by another client, which waits for another lock, held by \
         another client, which waits for lock 2, held by this client"
    );
}
