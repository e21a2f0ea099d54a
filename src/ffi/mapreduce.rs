//! Running a MapReduce job.

use std::ffi::{OsStr, c_char, c_int, c_void};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;

use super::arguments::{array, c_string};
use super::guard::guard;
use crate::Result;
use crate::mapreduce::Progress;
use crate::mapreduce::flags::RunFlags;

/// How far a MapReduce job has come. Later versions may add fields at the end.
#[repr(C)]
pub struct yfs_mr_progress {
    pub maps: u64,
    pub reduces: u64,
    /// Tasks, reused ones included.
    pub finished: u64,
    pub reused: u64,
    pub retries: u64,
    pub map_records: u64,
    pub output_records: u64,
}

/// Runs on the thread that called yfs_mr_run, many times a second, and must be quick. `progress` is
/// borrowed until it returns. Returning false cancels the job. After a success it is called once
/// more, with the totals, and its result is ignored. May be NULL.
pub type yfs_mr_progress_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, progress: *const yfs_mr_progress) -> bool>;

/// Runs a MapReduce job as `yfs mr run` does, and blocks until it ends. `settings` are that command's
/// flags, but for --quiet, without their dashes: "app=wc.so", "output=out", "workers=4", "overwrite".
/// Workers are child processes of the `yfs` on the PATH, or of the one that "yfs=PATH" names. A plugin is
/// also loaded into this process, but not called. A job that starts and fails gives YFS_JOB_FAILED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn yfs_mr_run(
    settings: *const *const c_char,
    setting_count: usize,
    inputs: *const *const c_char,
    input_count: usize,
    progress: yfs_mr_progress_fn,
    user: *mut c_void,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (settings, inputs) = unsafe {
            (strings(settings, setting_count, "settings")?, strings(inputs, input_count, "inputs")?)
        };
        let observe = |now: &Progress| {
            let Some(progress) = progress else { return ControlFlow::Continue(()) };
            let Progress { maps, reduces, finished, reused, retries, map_records, output_records } = *now;
            let now =
                yfs_mr_progress { maps, reduces, finished, reused, retries, map_records, output_records };
            // SAFETY: the header's rules; `now` outlives the call.
            let go_on = unsafe { progress(user, &now) };
            if go_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let inputs = inputs.into_iter().map(Into::into).collect();
        let (flags, yfs) = RunFlags::from_settings(&settings)?;
        let totals = flags.run(&yfs, inputs, observe)?;
        let _ = observe(&totals);
        Ok(())
    })
}

/// Safety: `items` is NULL or has `count` items, each NULL or a C string that outlives `'a`.
unsafe fn strings<'a>(items: *const *const c_char, count: usize, name: &str) -> Result<Vec<&'a OsStr>> {
    // SAFETY: the caller's promise.
    unsafe {
        array(items, count, name)?
            .iter()
            .map(|&item| Ok(OsStr::from_bytes(c_string(item, name)?.to_bytes())))
            .collect()
    }
}
