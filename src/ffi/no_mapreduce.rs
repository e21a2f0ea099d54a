//! Stands in for `mapreduce.rs` without its feature, so that every build has the same exports.

use std::ffi::{c_char, c_int, c_void};

use super::guard::guard;
use crate::ErrorKind;

#[unsafe(no_mangle)]
extern "C" fn yfs_mr_run(
    _settings: *const *const c_char,
    _setting_count: usize,
    _inputs: *const *const c_char,
    _input_count: usize,
    _progress: Option<unsafe extern "C" fn(*mut c_void, *const c_void) -> bool>,
    _user: *mut c_void,
) -> c_int {
    let refusal = "yfs_mr_run needs the Cargo feature `mapreduce`, which this build lacks";
    guard(|| Err(ErrorKind::Unsupported.because(refusal)))
}
