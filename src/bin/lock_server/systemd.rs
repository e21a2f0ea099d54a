//! The notice that a unit of `Type=notify` waits for.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// A standby or a recovering server sends it too, or systemd would kill it for starting slowly.
pub fn notify_ready(listening: &str) {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET").filter(|socket| !socket.is_empty()) else { return };
    let notice = format!("READY=1\nSTATUS=listening on {}\n", listening.escape_debug());
    if let Err(cause) = send(&socket, &notice) {
        log::warn!("cannot tell systemd at {socket:?} that the server is ready: {cause}");
    }
}

fn send(socket: &OsStr, notice: &str) -> io::Result<usize> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(notice.as_bytes(), &address)
}
