//! Calls into a MapReduce plugin. The types mirror `include/yfs_mr_plugin.h`.

use std::ffi::{CStr, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{Error, ErrorKind, Result};

const VERSION: u32 = 1;

#[derive(Clone, Copy)]
#[repr(C)]
struct LentBytes {
    data: *const u8,
    length: usize,
}

impl LentBytes {
    fn lend(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr(), length: bytes.len() }
    }

    /// # Safety
    /// Unless `length` is 0, `data` points to that many bytes, which outlive the result.
    unsafe fn borrow<'a>(self) -> &'a [u8] {
        if self.length == 0 {
            return &[];
        }
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.data, self.length) }
    }
}

#[repr(C)]
struct PairsTable {
    emit: unsafe extern "C" fn(*mut PairsTable, LentBytes, LentBytes),
}

#[repr(C)]
struct ValuesTable {
    next: unsafe extern "C" fn(*mut ValuesTable, *mut LentBytes) -> c_int,
    emit: unsafe extern "C" fn(*mut ValuesTable, LentBytes),
}

type MapFunction = unsafe extern "C" fn(*const c_char, LentBytes, *mut PairsTable) -> *const c_char;
type FoldFunction = unsafe extern "C" fn(LentBytes, *mut ValuesTable) -> *const c_char;

#[derive(Clone, Copy)]
#[repr(C)]
struct Exports {
    version: u32,
    input: u32,
    map: Option<MapFunction>,
    reduce: Option<FoldFunction>,
    combine: Option<FoldFunction>,
}

/// One call of the plugin. The plugin sees only the table, which comes first.
#[repr(C)]
struct PluginCall<Table, S> {
    table: Table,
    state: S,
    failure: Option<Error>,
}

impl<Table, S> PluginCall<Table, S> {
    /// After the first failure the plugin runs to its end without effect.
    #[inline(always)]
    fn serve<T: Default>(&mut self, step: impl FnOnce(&mut S) -> Result<T>) -> T {
        if self.failure.is_none() {
            match catch_unwind(AssertUnwindSafe(|| step(&mut self.state))) {
                Ok(Ok(value)) => return value,
                Ok(Err(error)) => self.failure = Some(error),
                Err(_) => self.failure = Some(ErrorKind::Internal.into()),
            }
        }
        T::default()
    }

    /// # Safety
    /// `message` is null or a C string.
    unsafe fn verdict(self, message: *const c_char) -> Result<()> {
        if let Some(error) = self.failure {
            return Err(error);
        }
        if message.is_null() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let message = unsafe { CStr::from_ptr(message) };
        Err(ErrorKind::Handler.because(format!("the plugin reported {message:?}")))
    }
}

/// The values of one key.
pub(crate) trait Values {
    fn next(&mut self) -> Result<Option<&[u8]>>;
}

/// A loaded plugin. It is trusted to keep to its header, as any code in the process is.
pub(crate) struct Plugin {
    map: MapFunction,
    exports: Exports,
    _library: Library,
}

impl Plugin {
    pub fn load(path: &Path) -> Result<Self> {
        let refuse =
            |reason: String| ErrorKind::Invalid.because(format!("cannot use {path:?} as a plugin: {reason}"));
        // A name without a slash would be looked for in the system's library folders.
        let located = path.canonicalize().map_err(|e| refuse(e.to_string()))?;
        // SAFETY: running this object's code, its constructors included, is what the user asked.
        let library = unsafe { Library::open(Some(&located), RTLD_NOW | RTLD_LOCAL) }
            .map_err(|e| refuse(std::error::Error::source(&e).unwrap_or(&e).to_string()))?;
        // SAFETY: the header declares the symbol as this structure.
        let exports = *unsafe { library.get::<*const Exports>("yfs_mr_app") }
            .map_err(|_| refuse("it does not define yfs_mr_app".into()))?;
        // SAFETY: every version of the structure starts with its version.
        let version = unsafe { exports.cast::<u32>().read() };
        if version != VERSION {
            return Err(refuse(format!("it has version {version}, and yfs takes {VERSION}")));
        }
        // SAFETY: the version matches, so the layout does.
        let exports = unsafe { exports.read() };
        let map = exports.map.ok_or_else(|| refuse("it has no map function".into()))?;
        Ok(Self { map, exports, _library: library })
    }

    /// The value of the `input` field.
    pub fn input(&self) -> u32 {
        self.exports.input
    }

    pub fn reducer(&self) -> Option<Fold<'_>> {
        self.exports.reduce.as_ref().map(Fold)
    }

    pub fn combiner(&self) -> Option<Fold<'_>> {
        self.exports.combine.as_ref().map(Fold)
    }

    pub fn map<E>(&self, name: &CStr, content: &[u8], emit: E) -> Result<()>
    where
        E: FnMut(&[u8], &[u8]) -> Result<()>,
    {
        unsafe extern "C" fn emit_pair<E>(table: *mut PairsTable, key: LentBytes, value: LentBytes)
        where
            E: FnMut(&[u8], &[u8]) -> Result<()>,
        {
            // SAFETY: the plugin hands back our context, with bytes that last for this call.
            let (context, key, value) =
                unsafe { (&mut *table.cast::<PluginCall<PairsTable, E>>(), key.borrow(), value.borrow()) };
            context.serve(|emit| emit(key, value));
        }

        let table = PairsTable { emit: emit_pair::<E> };
        let mut context = PluginCall { table, state: emit, failure: None };
        // SAFETY: the arguments outlive the call, which returns null or a C string.
        unsafe {
            let message = (self.map)(name.as_ptr(), LentBytes::lend(content), (&raw mut context).cast());
            context.verdict(message)
        }
    }
}

/// A plugin's `reduce` or `combine`.
#[derive(Clone, Copy)]
pub(crate) struct Fold<'plugin>(&'plugin FoldFunction);

impl Fold<'_> {
    pub fn call<V, E>(self, key: &[u8], values: V, emit: E) -> Result<()>
    where
        V: Values,
        E: FnMut(&[u8]) -> Result<()>,
    {
        unsafe extern "C" fn next<V: Values, E>(table: *mut ValuesTable, out: *mut LentBytes) -> c_int {
            // SAFETY: the plugin hands back our context.
            let context = unsafe { &mut *table.cast::<PluginCall<ValuesTable, (V, E)>>() };
            let Some(value) = context.serve(|(values, _)| Ok(values.next()?.map(LentBytes::lend))) else {
                return 0;
            };
            // SAFETY: the header asks for a place to put the value.
            unsafe { out.write(value) };
            1
        }

        unsafe extern "C" fn emit_value<V, E>(table: *mut ValuesTable, value: LentBytes)
        where
            E: FnMut(&[u8]) -> Result<()>,
        {
            // SAFETY: the plugin hands back our context, with bytes that last for this call.
            let (context, value) =
                unsafe { (&mut *table.cast::<PluginCall<ValuesTable, (V, E)>>(), value.borrow()) };
            context.serve(|(_, emit)| emit(value));
        }

        let table = ValuesTable { next: next::<V, E>, emit: emit_value::<V, E> };
        let mut context = PluginCall { table, state: (values, emit), failure: None };
        // SAFETY: the arguments outlive the call, which returns null or a C string.
        unsafe {
            let message = (self.0)(LentBytes::lend(key), (&raw mut context).cast());
            context.verdict(message)
        }
    }
}
