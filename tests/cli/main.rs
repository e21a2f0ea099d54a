//! Drives the real `lock_server` and `yfs` programs.

mod daemon;
mod flock;
mod local;
mod manuals;
mod recovery;
mod safety;
mod signals;
mod status;
mod support;
mod terminal;
