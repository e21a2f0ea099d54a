//! The file of a listening Unix socket.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use socket2::{SockAddr, Socket};

use crate::rpc::transport::address::SocketPath;
use crate::rpc::transport::stream::Stream;

/// Dropping it removes the file, unless that has been replaced.
pub struct SocketFile {
    path: SocketPath,
    /// No other file gets these while the socket is open, even after an unlink.
    device_and_inode: (u64, u64),
}

impl SocketFile {
    /// The socket does not listen yet, so nobody connects before the mode is set.
    pub fn bind(socket: &Socket, path: &Path, address: &SockAddr, mode: Option<u32>) -> io::Result<Self> {
        let anchored = SocketPath::new(path).map_err(io::Error::other)?;
        if is_abandoned(path, address) {
            fs::remove_file(path)?;
        }
        socket.bind(address)?;
        let file = Self { path: anchored, device_and_inode: device_and_inode(path)? };
        if let Some(mode) = mode {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(file)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if device_and_inode(self.path.path()).is_ok_and(|found| found == self.device_and_inode) {
            let _ = fs::remove_file(self.path.path());
        }
    }
}

fn device_and_inode(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}

/// A socket file that a killed server left behind.
fn is_abandoned(path: &Path, address: &SockAddr) -> bool {
    fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && Stream::dial(address, None).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}
