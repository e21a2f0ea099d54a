//! What the operating system provides, behind safe functions. rustix makes the system calls; libc is for those
//! that it lacks, and for what belongs to the C library, such as threads, signals and the clock.
#![allow(unsafe_code)]

mod alarm;
#[cfg(feature = "mapreduce")]
mod cache;
#[cfg(feature = "mapreduce")]
pub(crate) mod children;
mod clock;
pub(crate) mod daemon;
pub(crate) mod deferred_log;
mod event;
#[cfg(feature = "mapreduce")]
pub(crate) mod files;
mod fork;
pub mod logger;
mod mapping;
mod memory;
mod per_process;
#[cfg(feature = "mapreduce")]
pub(crate) mod plugin;
mod process;
pub(crate) mod shortened;
mod socket;
mod spin_mutex;
mod stdio;
mod thread;
mod unforked;

pub use alarm::Alarm;
#[cfg(feature = "mapreduce")]
pub use cache::{prefer_huge_pages, prefetch};
#[cfg(test)]
pub use clock::SIMULATED_TIME;
pub use clock::{CycleClock, Time};
pub use deferred_log::LogThread;
pub(crate) use deferred_log::log_later;
pub use event::{Event, Readiness, wait_for_socket};
pub use fork::Origin;
pub use mapping::{Mapping, current_processor};
pub use memory::{affordable, memory_room};
pub use per_process::PerProcess;
pub use process::{
    at_exit, host_name, is_in_group, path_of, random_u64, return_free_memory, trusts_environment, user,
};
pub use socket::{
    has_hung_up, peer_pid_and_uid, receive_with_descriptor, send_with_descriptor, undelivered_bytes,
};
pub use spin_mutex::{SpinGuard, SpinMutex};
pub use stdio::ReservedStdio;
#[cfg(test)]
pub use thread::refuse_threads;
#[cfg(feature = "mapreduce")]
pub use thread::spawn_scoped;
pub use thread::{NoCancel, ThreadId, cpu_is_rationed, default_stack_bytes, locked, spawn, spawn_with_stack};
pub use unforked::UnforkedFile;
