//! MapReduce with C plugins or shell commands, whose output is exact through any crash.
//!
//! ```
//! use std::ops::ControlFlow;
//! use yfs::mapreduce::{Job, Program};
//!
//! let folder = tempfile::tempdir()?;
//! let (input, output) = (folder.path().join("in"), folder.path().join("out"));
//! std::fs::write(&input, "b\na\nb\n")?;
//!
//! let program = Program::Commands { map: "cat".into(), reduce: Some("uniq".into()) };
//! let mut job = Job::new(program, vec![input], output.clone());
//! job.reduces = 1;
//! job.run_sequential(|_| ControlFlow::Continue(()))?;
//! assert_eq!(std::fs::read_to_string(output.join("mr-out-0"))?, "a\nb\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod activity;
mod coordinator;
mod counters;
mod encoding;
mod errors;
// For the `yfs` program of the same version; not part of the API.
#[doc(hidden)]
pub mod flags;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod input;
mod job;
mod limits;
mod pipeline;
mod program;
mod shell;
mod shuffle;
mod spark;
#[cfg(test)]
mod testing;
mod worker;

pub use coordinator::Coordinator;
pub use job::{Job, Progress};
pub use program::Program;
pub use shuffle::order::ValueOrder;
// For the `yfs` program of the same version; not part of the API.
#[doc(hidden)]
pub use spark::executor::run_spark_task;
pub use worker::work;
