//! The embedded lock server.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;

use super::arguments::{required, text};
use super::guard::guard;
use super::handle::hold;
use super::rpcs::yfs_rpcs;
use crate::lock::Server;

/// A lock server inside this process. It serves from its own threads.
pub struct yfs_lock_server {
    server: Server,
    address: CString,
}

impl yfs_lock_server {
    fn new(server: Server) -> Box<Self> {
        Box::new(Self { address: CString::new(server.address()).unwrap_or_default(), server })
    }
}

/// Listens at once. The address is as for rpcs_new. With the option state=DIR, as in
/// "7749?state=/var/lib/locks", locks survive a restart. Blocks to open that directory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_server_new(
    address: *const c_char,
    out: Option<&mut MaybeUninit<Box<yfs_lock_server>>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        required(out, "out")?
            .write(yfs_lock_server::new(Server::listen(unsafe { text(address, "address") }?)?));
        Ok(())
    })
}

/// Serves locks on your own RPC server, which takes one lock server in its life. `options` is like
/// "state=DIR", or NULL. The two may be freed in either order. Blocks as lock_server_new does.
/// It takes over the procedures 0x7001 to 0x7005 and 0x7100 to 0x71ff.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lock_server_attach(
    server: *mut yfs_rpcs,
    options: *const c_char,
    out: Option<&mut MaybeUninit<Box<yfs_lock_server>>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's rules.
        let (rpcs, options) =
            unsafe { (hold(server)?, if options.is_null() { "" } else { text(options, "options")? }) };
        required(out, "out")?.write(yfs_lock_server::new(Server::attach(&rpcs.server, options)?));
        Ok(())
    })
}

/// Stops the server and frees it. Blocks until its threads have ended.
#[unsafe(no_mangle)]
pub extern "C" fn lock_server_free(server: Option<Box<yfs_lock_server>>) {
    guard(|| {
        // Leaked after a fork, as every handle is.
        if server.as_ref().is_some_and(|server| server.server.origin().is_here()) {
            drop(server);
        } else {
            std::mem::forget(server);
        }
        Ok(())
    });
}

/// The TCP port; 0 for a Unix socket, and for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn lock_server_port(server: Option<&yfs_lock_server>) -> u16 {
    server.and_then(|server| server.server.port()).unwrap_or(0)
}

/// Where it listens, in the form that lock_client_new takes; lent for the server's life. NULL for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn lock_server_address(server: Option<&yfs_lock_server>) -> *const c_char {
    server.map_or(ptr::null(), |server| server.address.as_ptr())
}
