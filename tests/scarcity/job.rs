//! A `yfs lock` whose command has a child, and the demand that a break ends both.

use std::process::Command;

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use yfs::lock::Client;

use crate::support::{Process, Scene, YFS};

/// It outlives its child's end, so each has to be stopped.
pub const SCRIPT: &str = "sleep 200 & echo $PPID $$ $!; exec sleep 200";

pub struct Job {
    pub wrapper: Process,
    pub supervisor: Pid,
    pub command: Pid,
    pub child: Pid,
}

/// `yfs lock` on the lock `a`. The lease leaves a busy machine 8 s to stop the command.
pub fn yfs_lock(scene: &Scene, flags: &[&str], script: &str) -> Command {
    let mut command = scene.command(YFS);
    command.env("YFS_LOG", "warn").env("YFS_SERVER", format!("{}?lease=40s", scene.address));
    command.arg("lock").args(flags).args(["a", "-c", script]);
    command
}

impl Job {
    /// The error is a `yfs lock` that ended without running the command.
    pub fn start(command: &mut Command) -> Result<Self, Process> {
        let mut wrapper = Process::start(command);
        let Some(line) = wrapper.first_line() else { return Err(wrapper) };
        let pids: Vec<_> = line.split(' ').map(|pid| Pid::from_raw(pid.parse().unwrap())).collect();
        Ok(Self { wrapper, supervisor: pids[0], command: pids[1], child: pids[2] })
    }

    pub fn running(command: &mut Command) -> Self {
        Self::start(command).unwrap_or_else(|wrapper| panic!("{}", wrapper.stderr()))
    }

    /// A break returns when the lock can pass on, so by then nothing may be left.
    #[track_caller]
    pub fn assert_stopped_by_break(&self, operator: &Client) {
        assert!(is_running(self.child));
        operator.break_lock(&"a".into()).unwrap();
        assert!(!is_running(self.command) && !is_running(self.child), "{}", self.wrapper.stderr());
    }
}

pub fn is_running(pid: Pid) -> bool {
    kill(pid, None) != Err(Errno::ESRCH)
}
