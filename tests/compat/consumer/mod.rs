//! A Rust program written against 54091a8, which uses every public item of that release.
//!
//! A change to the library that needs an edit here breaks its users. Types are spelled out, and
//! matches and struct literals are exhaustive wherever the release allowed that.

mod errors;
mod locks;
mod mapreduce;
mod rpc;

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(90);

fn is_handle<T: Send + Sync + Unpin>() {}

fn is_unwind_safe<T: UnwindSafe + RefUnwindSafe>() {}

fn is_data<T: Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}

fn is_value<T: Clone + Debug + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}

fn is_copy<T: Copy>() {}

fn round_trip<T: yfs::rpc::Encode + yfs::rpc::Decode + PartialEq + Debug>(value: T) {
    let mut bytes = Vec::new();
    value.encode(&mut bytes);
    assert_eq!(yfs::rpc::Reader::new(&bytes).read_last::<T>(), Ok(value));
}
