//! MapReduce through the `yfs` command, as its users run it.

mod commands;
mod data;
mod faults;
mod inputs;
mod lab;
mod manual;
mod publishing;
mod spark;
mod support;
