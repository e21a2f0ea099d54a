//! What a host does on becoming a daemon.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{env, fs, io, thread};

use yfs::lock::Server;

use crate::counter::{Counter, connect, count};
use crate::isolation::in_a_process;
use crate::support::*;

/// Closes descriptors 0 to 2 while `body` runs.
fn without_stdio<T>(body: impl FnOnce() -> T) -> T {
    let saved = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()]
        .map(|stream| stream.try_clone_to_owned().unwrap());
    for fd in 0..3 {
        // SAFETY: the standard library takes a closed standard stream for an empty one.
        unsafe { libc::close(fd) };
    }
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    for (fd, stream) in (0..).zip(&saved) {
        // SAFETY: it puts back what was there.
        unsafe { libc::dup2(stream.as_raw_fd(), fd) };
    }
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn flags(fd: i32) -> Option<i32> {
    // SAFETY: it only asks.
    Some(unsafe { libc::fcntl(fd, libc::F_GETFL) }).filter(|&flags| flags >= 0)
}

/// What the descriptor is, unless the host could neither read nor write it.
fn usable(fd: i32) -> Option<String> {
    (flags(fd)? & libc::O_PATH == 0).then(|| format!("{:?}", fs::read_link(format!("/proc/self/fd/{fd}"))))
}

#[test]
fn no_descriptor_of_a_client_or_a_server_is_ever_0_1_or_2() {
    in_a_process(|| {
        let (folder, done) = (tempfile::tempdir().unwrap(), AtomicBool::new(false));
        let path = folder.path().display();
        // SAFETY: no other thread reads the environment yet.
        unsafe { env::set_var("YFS_LOCK_SERVER", env!("CARGO_BIN_EXE_lock_server")) };
        let use_everything = || {
            for endpoint in [format!("unix:{path}/socket"), "localhost:0".into()] {
                let server = Server::listen(&format!("{endpoint}?state={path}/state")).unwrap();
                let address = server.address().replace("127.0.0.1", "localhost");
                for address in [address, format!("local:{path}/local?idle=100ms")] {
                    let holder = yfs::lock::Client::connect(&address).unwrap();
                    let _guard = lock_soon(&holder, "a");
                    assert!(holder.fd().unwrap().as_raw_fd() > 2);
                    assert_eq!((0..3).find_map(usable), None);
                }
                let counter = Counter::at(&endpoint.replace("socket", "counter"));
                assert_eq!(count(&connect(&counter.server.address())), Ok(1));
            }
        };
        without_stdio(|| {
            thread::scope(|scope| {
                // A host may print at any moment, so a descriptor that is soon moved or closed counts too.
                let watcher = scope.spawn(|| {
                    while !done.load(SeqCst) {
                        // Not those that are only read, since malloc itself reads files now and then.
                        let is_writable = |&fd: &i32| flags(fd).is_some_and(|it| it & libc::O_ACCMODE != 0);
                        assert_eq!((0..3).filter(is_writable).find_map(usable), None);
                    }
                });
                let user = scope
                    .spawn(|| {
                        for _ in 0..5 {
                            use_everything()
                        }
                    })
                    .join();
                done.store(true, SeqCst);
                watcher.join().and(user).unwrap();
            });
            // The host's own next files get the numbers that it expects.
            eventually("0 to 2 are free", || {
                (0..3).all(|fd| !Path::new(&format!("/proc/self/fd/{fd}")).exists())
            });
        });
    });
}

#[test]
fn a_relative_path_means_the_same_after_a_change_of_directory_and_environment() {
    in_a_process(|| {
        let folder = tempfile::tempdir().unwrap();
        // The second is too deep for a socket's address.
        for home in [folder.path().join("home"), folder.path().join("deep".repeat(40))] {
            let elsewhere = tempfile::tempdir().unwrap();
            let start_in = |directory: &Path| {
                fs::create_dir_all(directory).unwrap();
                env::set_current_dir(directory).unwrap();
                (Server::listen("unix:locks?state=state").unwrap(), Counter::at("unix:counter"))
            };
            let first = start_in(&home);
            let (holder, caller) = (client("unix:locks", "lease=1h"), connect("unix:counter?rebind=on"));
            let guard = lock_soon(&holder, "a");

            let (decoy, decoy_counter) = start_in(elsewhere.path());
            drop(first);
            assert!(!home.join("locks").exists() && elsewhere.path().join("locks").exists());
            let (second, counter) = start_in(&home);
            env::set_current_dir(&elsewhere).unwrap();
            // SAFETY: no other thread reads the environment, which is what this test shows.
            unsafe { env::set_var("RPC_LOSSY", "not a number") };

            lock_soon(&holder, "b").release().unwrap();
            guard.release().unwrap();
            assert_eq!((count(&caller), counter.runs(), decoy_counter.runs()), (Ok(1), 1, 0));
            assert_eq!([second, decoy].map(|server| server.metrics().unwrap().grants > 0), [true, false]);
            // SAFETY: as above.
            unsafe { env::remove_var("RPC_LOSSY") };
        }
    });
}

#[test]
fn a_local_client_starts_its_next_server_as_it_did_the_first() {
    in_a_process(|| {
        let folder = tempfile::tempdir().unwrap();
        env::set_current_dir(&folder).unwrap();
        std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_lock_server"), "server").unwrap();
        // SAFETY: no other thread reads the environment yet.
        unsafe { env::set_var("YFS_LOCK_SERVER", "./server") };
        let holder = client("local:locks", "idle=100ms");
        env::set_current_dir("/").unwrap();
        // SAFETY: no other thread reads the environment, which is what this test shows.
        unsafe { env::set_var("YFS_LOCK_SERVER", "/no/such/program") };

        let socket = folder.path().join("locks/yfs.sock");
        fs::remove_dir_all(socket.parent().unwrap()).unwrap();
        // One that comes before the news of the old folder may be lost at once.
        eventually("a new server grants", || holder.lock("a").is_ok() && socket.exists());
    });
}
