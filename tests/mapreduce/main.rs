//! MapReduce through the `yfs` command, as its users run it.

mod commands;
mod data;
mod faults;
mod flags;
mod inputs;
mod lab;
mod manual;
mod publishing;
mod scarcity;
#[path = "../scarcity/shim.rs"]
mod shim;
mod spark;
mod support;
