//! What `yfs status`, `yfs break` and `yfs evict` do.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::general::{YFS_EXCLUSIVE, YFS_SHARED, read_name};
use super::yfs_lock_client;
use crate::ffi::arguments::{fill_sized, required};
use crate::ffi::guard::guard;
use crate::ffi::handle::{Handle, free_box, hold};
use crate::lock::{AwaitedClient, LockStatus, Mode, Party, PartyKind, Query};
use crate::{ErrorKind, Result};

/// Flags of lock_client_status: the name is a prefix; only locks that have waiters.
pub const YFS_STATUS_PREFIX: u32 = 1;
pub const YFS_STATUS_CONTENDED: u32 = 2;

/// A row's state: a holder; one that may be keeping the lock unused; one that has been told of a
/// break; a waiter; and a client that a recovering server waits for, which may hold any lock.
pub const YFS_HELD: c_int = 0;
pub const YFS_CACHED: c_int = 1;
pub const YFS_BREAKING: c_int = 2;
pub const YFS_WAITING: c_int = 3;
pub const YFS_AWAITED: c_int = 4;
/// The state of what is left of a minimum hold, after its holder has let go.
pub const YFS_MINIMUM_HOLD: c_int = 5;

/// Bytes that are lent. They have no final NUL.
#[repr(C)]
pub struct yfs_bytes {
    pub bytes: *const c_char,
    pub length: usize,
}

impl From<&[u8]> for yfs_bytes {
    fn from(lent: &[u8]) -> Self {
        // An empty slice points at no memory, which `%.*s` must not be given.
        Self { bytes: if lent.is_empty() { c"".as_ptr() } else { lent.as_ptr().cast() }, length: lent.len() }
    }
}

/// A holder or a waiter. Set `size` to sizeof(yfs_status_row) first.
#[repr(C)]
pub struct yfs_status_row {
    pub size: usize,
    /// The lock's name; empty for YFS_AWAITED.
    pub lock: yfs_bytes,
    /// All the lock's holders and waiters, of which the first 1,000 each have a row. For
    /// YFS_AWAITED, `holder_count` is the number of such clients.
    pub holder_count: u64,
    pub waiter_count: u64,
    pub state: c_int,
    pub mode: c_int,
    /// 0 unless it holds the lock.
    pub token: u64,
    /// How long it has held or waited.
    pub age_ms: u64,
    /// For lock_client_evict. It is 0 in the one row for the awaited clients that may not be shown.
    pub client: u64,
    /// Its IP address, or "unix"; then what it says of itself.
    pub address: yfs_bytes,
    pub host: yfs_bytes,
    pub label: yfs_bytes,
    pub pid: u32,
    /// If not, only a release or a break frees its locks.
    pub has_lease: bool,
    /// It waits to turn its shared hold into an exclusive one.
    pub upgrading: bool,
    /// It holds or wants `take` of the lock's slots; both are 0 for a plain lock. `slots` lends a
    /// holder's, and is otherwise NULL.
    pub slot_count: u32,
    pub take: u32,
    pub slots: *const u32,
    pub value: yfs_bytes,
    pub minimum_left_ms: u64,
}

/// A listing of locks that is under way. It is for one thread at a time.
pub struct yfs_status {
    handle: Arc<yfs_lock_client>,
    /// For the next page; none after the last.
    query: Option<Query>,
    awaited: Vec<AwaitedClient>,
    awaited_count: u64,
    page: Vec<LockStatus>,
    /// The next row: of the awaited clients, then of the page and of that lock.
    next_awaited: usize,
    next_lock: usize,
    next_party: usize,
}

impl yfs_status {
    fn next_row(&mut self) -> Result<yfs_status_row> {
        if let Some(awaited) = self.awaited.get(self.next_awaited) {
            self.next_awaited += 1;
            return Ok(awaited_row(awaited, self.awaited_count));
        }
        loop {
            let Some(lock) = self.page.get(self.next_lock) else {
                self.turn_page()?;
                continue;
            };
            if let Some(party) = lock.holders.iter().chain(&lock.waiters).nth(self.next_party) {
                self.next_party += 1;
                return Ok(party_row(lock, party, self.next_party <= lock.holders.len()));
            }
            (self.next_lock, self.next_party) = (self.next_lock + 1, 0);
        }
    }

    fn turn_page(&mut self) -> Result<()> {
        let Some(query) = &mut self.query else {
            return Err(ErrorKind::NotFound.because("the listing has no more rows"));
        };
        (self.page, self.next_lock) = (self.handle.client.status(query)?, 0);
        query.after = self.page.last().map(|lock| lock.name.clone());
        if query.after.is_none() || query.name.is_some() {
            self.query = None;
        }
        Ok(())
    }
}

fn awaited_row(awaited: &AwaitedClient, count: u64) -> yfs_status_row {
    yfs_status_row {
        size: 0,
        lock: [][..].into(),
        holder_count: count,
        waiter_count: 0,
        state: YFS_AWAITED,
        mode: YFS_EXCLUSIVE,
        token: 0,
        age_ms: 0,
        client: awaited.client,
        address: [][..].into(),
        host: awaited.host[..].into(),
        label: awaited.label[..].into(),
        pid: awaited.pid,
        has_lease: true,
        upgrading: false,
        slot_count: 0,
        take: 0,
        slots: std::ptr::null(),
        value: [][..].into(),
        minimum_left_ms: 0,
    }
}

fn party_row(lock: &LockStatus, party: &Party, holds: bool) -> yfs_status_row {
    yfs_status_row {
        size: 0,
        lock: lock.name.as_bytes().into(),
        holder_count: lock.holder_count,
        waiter_count: lock.waiter_count,
        state: match party {
            _ if !holds => YFS_WAITING,
            Party { breaking: true, .. } => YFS_BREAKING,
            Party { cached: true, .. } => YFS_CACHED,
            Party { kind: PartyKind::MinimumHold, .. } => YFS_MINIMUM_HOLD,
            _ => YFS_HELD,
        },
        mode: if party.mode == Mode::Shared { YFS_SHARED } else { YFS_EXCLUSIVE },
        token: party.token,
        age_ms: party.age.as_millis() as u64,
        client: party.client,
        address: party.address.as_bytes().into(),
        host: party.host[..].into(),
        label: party.label[..].into(),
        pid: party.pid,
        has_lease: party.kind == PartyKind::Leased,
        upgrading: party.upgrading,
        slot_count: party.slot_count,
        // C reads `take` of them, so a server's word on that is not enough.
        take: if party.slots.is_empty() { party.take } else { party.slots.len() as u32 },
        slots: if party.slots.is_empty() { std::ptr::null() } else { party.slots.as_ptr() },
        value: party.value[..].into(),
        minimum_left_ms: party.minimum_left.as_millis() as u64,
    }
}

/// Begins to list the holders and waiters of one lock, or with a `length` of 0, of all that the
/// client may see. `flags` are YFS_STATUS_ flags, or 0. Blocks for the first page.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_status(
    client: *mut yfs_lock_client,
    name: *const c_char,
    length: usize,
    flags: u32,
    out: Option<&mut MaybeUninit<Box<yfs_status>>>,
) -> c_int {
    guard(|| {
        let out = required(out, "out")?;
        // SAFETY: the header's rules.
        let (handle, name) = unsafe { (hold(client)?, read_name(name, length)?) };
        if flags & !(YFS_STATUS_PREFIX | YFS_STATUS_CONTENDED) != 0 {
            return Err(ErrorKind::Invalid.because(format!("{flags:#x} has a flag that is not known")));
        }
        let mut query = Query { contended: flags & YFS_STATUS_CONTENDED != 0, ..Query::default() };
        if flags & YFS_STATUS_PREFIX != 0 {
            query.prefix = Some(name);
        } else if length > 0 {
            query.name = Some(name);
        }
        // Asked first, so that a list which recovery left incomplete never passes for the whole.
        let recovery = match handle.client.condition() {
            Err(error) if error.kind() == ErrorKind::Unsupported => None,
            condition => condition?.recovery,
        };
        let (mut awaited, awaited_count) =
            recovery.map(|recovery| (recovery.awaited, recovery.awaited_count)).unwrap_or_default();
        if awaited.is_empty() && awaited_count > 0 {
            let (host, label, remaining) = Default::default();
            awaited.push(AwaitedClient { client: 0, host, pid: 0, label, remaining });
        }
        let mut status = yfs_status {
            handle,
            query: Some(query),
            awaited,
            awaited_count,
            page: Vec::new(),
            next_awaited: 0,
            next_lock: 0,
            next_party: 0,
        };
        status.turn_page()?;
        out.write(Box::new(status));
        Ok(())
    })
}

/// Gives the next row, or YFS_NOENT at the end. Awaited clients come first; then the locks in the
/// order of their names, each with its holders and then its queue. The row's bytes are lent until
/// the next call. Blocks to fetch a page now and then, so the listing is not of one moment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn yfs_status_next(status: Option<&mut yfs_status>, row: *mut yfs_status_row) -> c_int {
    // SAFETY: the header's rules, and the struct starts with its size.
    guard(|| unsafe { fill_sized(row, "row", || required(status, "status")?.next_row()) })
}

/// It and its client may be freed in either order.
#[unsafe(no_mangle)]
pub extern "C" fn yfs_status_free(status: Option<Box<yfs_status>>) {
    free_box(status, |status| status.handle.origin());
}

/// Takes a lock from its holders, or gives YFS_NOENT if it has none. Blocks until those with a lease
/// have let go or run out. With `force` it evicts them instead, as `yfs break --force` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_break(
    client: *mut yfs_lock_client,
    name: *const c_char,
    length: usize,
    force: bool,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (handle, name) = unsafe { (hold(client)?, read_name(name, length)?) };
        if force { handle.client.force_break(&name).map(drop) } else { handle.client.break_lock(&name) }
    })
}

/// Ends the session of a row's `client`, or gives YFS_NOENT if it has none. Blocks until its locks
/// have passed on. It must be dead: one that lives may believe in them until its lease runs out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_client_evict(client: *mut yfs_lock_client, evicted: u64) -> c_int {
    // SAFETY: the header's rules.
    guard(|| unsafe { hold(client) }?.client.evict(evicted))
}
