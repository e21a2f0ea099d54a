//! An interactive bash on a pseudo-terminal, typed at as a person would.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::thread;

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};

use crate::support::{Scene, wait_for, wait_until};

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

struct Terminal {
    shell: Child,
    keyboard: File,
    unread: Arc<Mutex<String>>,
}

impl Terminal {
    fn open(scene: &Scene) -> Self {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).and(unlockpt(&master)).unwrap();
        let start =
            "exec setsid env --default-signal sh -c 'exec bash --norc --noediting -i <>$0 >&0 2>&0' $0";
        let mut command = scene.command("sh");
        command.args(["-c", start, &ptsname_r(&master).unwrap()]).env("HISTFILE", "").env("LC_ALL", "C");
        let shell = command.spawn().unwrap();

        let keyboard = File::from(std::os::fd::OwnedFd::from(master));
        let (mut screen, unread) = (keyboard.try_clone().unwrap(), Arc::<Mutex<String>>::default());
        let shown = unread.clone();
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = screen.read(&mut bytes) {
                *shown.lock().unwrap() += &String::from_utf8_lossy(&bytes[..count]);
            }
        });
        let mut terminal = Self { shell, keyboard, unread };
        terminal.expect("bash");
        // Without echo, whatever is expected must come from a program.
        terminal.press("stty -echo rows 10 cols 100; PS1='[$?] '\n").expect("[0] ");
        terminal
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for the text to appear, and returns what came before it.
    #[track_caller]
    fn expect(&mut self, text: &str) -> String {
        wait_for(text, || {
            let mut unread = self.unread.lock().unwrap();
            let (before, after) =
                unread.split_once(text).map(|(before, after)| (before.into(), after.into()))?;
            *unread = after;
            Some(before)
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("on the screen: {:?}", self.unread.lock());
        }
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}

#[test]
fn the_command_reads_the_terminal_and_keeps_its_lock_through_ctrl_z() {
    let scene = Scene::new();
    let mut terminal = Terminal::open(&scene);
    terminal
        .press("yfs lock a -c 'echo $$ >pid; echo name?; read name </dev/tty; echo hello $name; exit 3'\n")
        .expect("name?");
    terminal.press(CTRL_Z).expect("Stopped");
    // The shell waits only for its own child to stop. Until the command has too, it can take a key.
    let stat = format!("/proc/{}/stat", scene.wait_for_line("pid").trim());
    wait_until("the command to stop", || std::fs::read_to_string(&stat).unwrap().contains(") T "));
    terminal.press("yfs lock -n a true\n").expect("[1] ");
    terminal.press("fg\nworld\n").expect("hello world");
    terminal.expect("[3] ");
    assert!(scene.lock_status("a").is_none());
}

#[test]
fn ctrl_c_ends_the_command_and_the_loop_around_it() {
    let scene = Scene::new();
    let mut terminal = Terminal::open(&scene);
    terminal.press("bash -c 'for n in 1 2; do yfs lock a -c \"echo round $n; exec sleep 200\"; done'\n");
    terminal.expect("round 1");
    assert!(!terminal.press(CTRL_C).expect("[130] ").contains("round 2"));
    assert!(scene.lock_status("a").is_none());
}

#[test]
fn ctrl_c_reaches_the_command_once() {
    let scene = Scene::new();
    let mut terminal = Terminal::open(&scene);
    let script = "trap 'echo interrupted' INT; trap exit USR1; echo ready; while :; do sleep 0.02; done";
    std::fs::write(scene.path("script"), script).unwrap();
    terminal.press("sh -c 'trap : INT; yfs lock a sh script; exit'\n").expect("ready");
    // Held back, a second SIGINT cannot merge with the first. SIGUSR1 would arrive behind it.
    let wrapper = scene.lock_status("a").unwrap().holders[0].pid;
    scene.shell(&format!("kill -STOP {wrapper}")).exits_with(0);
    terminal.press(CTRL_C).expect("interrupted");
    scene.shell(&format!("kill -USR1 {wrapper}; kill -CONT {wrapper}")).exits_with(0);
    assert!(!terminal.expect("] ").contains("interrupted"));
}

#[test]
fn a_long_wait_names_the_holder_and_ctrl_c_ends_it() {
    let scene = Scene::new();
    let holder = scene.hold(&["--label", "nightly", "a"]);
    let mut terminal = Terminal::open(&scene);
    terminal.press("yfs lock a true\n").expect(&format!("waiting for a, held by pid {} on ", holder.pid()));
    terminal.expect("(nightly) for ");
    terminal.press(CTRL_C).expect("[130] ");
    assert_eq!(scene.lock_status("a").unwrap().waiter_count, 0);
}

#[test]
fn a_suspended_waiter_lets_others_pass_and_runs_once_resumed() {
    let scene = Scene::new();
    let holder = scene.hold(&["a"]);
    let mut terminal = Terminal::open(&scene);
    terminal.press("yfs lock a sh -c 'echo ran $((6 * 7))'\n").expect("waiting for a");
    terminal.press(CTRL_Z).expect("Stopped");
    drop(holder);
    scene.yfs(&["lock", "a", "true"]).exits_with(0);
    terminal.press("fg\n").expect("ran 42");
    terminal.expect("[0] ");
}

#[test]
fn a_suspended_job_ends_when_its_shell_dies() {
    let scene = Scene::new();
    let mut terminal = Terminal::open(&scene);
    terminal.press("yfs lock a -c 'echo ready; exec sleep 200'\n").expect("ready");
    terminal.press(CTRL_Z).expect("Stopped");
    drop(terminal);
    wait_until("the lock to be free", || scene.lock_status("a").is_none());
}

#[test]
fn a_watch_redraws_what_fits_on_the_screen() {
    let scene = Scene::new();
    let mut terminal = Terminal::open(&scene);
    terminal.press("yfs status --watch=0.1\n").expect("no locks are held");
    let client = scene.client();
    let _guards: Vec<_> = (10..40).map(|id| client.lock(id).unwrap()).collect();
    let frame = terminal.expect("... and more");
    assert!(frame.rsplit("\x1b[H").next().unwrap().lines().count() < 10, "{frame}");
    terminal.press(CTRL_C).expect("[130] ");
}

#[test]
fn a_stopped_command_does_not_leave_the_terminal_raw() {
    let scene = Scene::new();
    let mut terminal = Terminal::open(&scene);
    terminal.press("yfs lock a -c 'stty -icanon; echo ready; exec sleep 200'\n").expect("ready");
    scene.yfs(&["break", "a"]).exits_with(0);
    terminal.expect("[75] ");
    assert!(terminal.press("stty -a\n").expect("[0] ").contains(" icanon"));
}
