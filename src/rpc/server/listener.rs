//! The listening socket.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use socket2::{SockAddr, Socket, Type};

use super::connections::Connections;
use super::event_loop::SLICE;
use super::socket_file::SocketFile;
use crate::rpc::protocol::wire::refusal_frame;
use crate::rpc::transport::address::Endpoint;
use crate::rpc::transport::stream::Stream;
use crate::rpc::transport::tls::{self, Acceptor};
use crate::sys::{ReservedStdio, Time, log_later};
use crate::{Error, ErrorKind, Result};

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Listener {
    file: Option<SocketFile>,
    socket: Socket,
    /// With the port that the kernel chose.
    endpoint: Endpoint,
    /// Given up when descriptors run out, to accept a client just long enough to tell it so.
    spare: Option<File>,
    tls: Option<Acceptor>,
    /// The last try failed, and the log has been told.
    is_failing: bool,
}

impl Listener {
    pub fn open(endpoint: &Endpoint, mode: Option<u32>, tls: Option<Acceptor>) -> Result<Self> {
        let address = &endpoint.resolve()?[0];
        if mode.is_some() && address.as_pathname().is_none() {
            return Err(ErrorKind::Invalid.because("option \"socket_mode\" is for a unix:PATH address"));
        }
        Self::open_at(endpoint, address, mode, tls)
            .map_err(|cause| Error::system(format_args!("listen on {endpoint}"), cause))
    }

    fn open_at(
        endpoint: &Endpoint,
        address: &SockAddr,
        mode: Option<u32>,
        tls: Option<Acceptor>,
    ) -> io::Result<Self> {
        let _stdio = ReservedStdio::new();
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        let mut file = None;
        match endpoint {
            Endpoint::Unix(_) if address.as_abstract_namespace().is_some() => socket.bind(address)?,
            Endpoint::Unix(path) => file = Some(SocketFile::bind(&socket, path, address, mode)?),
            Endpoint::Tcp { .. } => {
                socket.set_reuse_address(true)?;
                socket.bind(address)?;
            }
        }
        socket.listen(i32::MAX)?;
        socket.set_nonblocking(true)?;
        let local = socket.local_addr()?.as_socket();
        if let Some(open) = local.filter(|local| tls.is_none() && !local.ip().to_canonical().is_loopback()) {
            log::warn!("{open} is open to the network without TLS, so anyone who can reach it is trusted");
        }
        let endpoint = match local {
            Some(local) => Endpoint::Tcp { host: local.ip().to_string(), port: local.port() },
            None => endpoint.clone(),
        };
        Ok(Self { file, socket, endpoint, spare: File::open("/dev/null").ok(), tls, is_failing: false })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Accepts for one slice, and returns when to go on.
    pub fn accept_some(&mut self, connections: &mut Connections) -> Time {
        let now = connections.now();
        loop {
            let accepted = self.accept(connections);
            let was_failing = std::mem::take(&mut self.is_failing);
            match accepted {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Time::NEVER,
                Err(cause) if cause.kind() != io::ErrorKind::ConnectionAborted => {
                    if !was_failing {
                        log_later!(Warn, "cannot accept a connection: {cause}");
                    }
                    self.is_failing = true;
                    return now + ACCEPT_RETRY;
                }
                _ if Time::now() >= now + SLICE => return Time::ZERO,
                _ => {}
            }
        }
    }

    fn accept(&mut self, connections: &mut Connections) -> io::Result<()> {
        let _stdio = ReservedStdio::new();
        let accepted = match self.socket.accept() {
            Ok((socket, from)) => match Stream::accepted(socket, &from, self.tls.as_ref()) {
                Ok((stream, peer)) => connections.add(stream, peer).map(drop),
                // It has ended already.
                Err(_) => Ok(()),
            },
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                self.turn_away(&error)
            }
            Err(error) => Err(error),
        };
        if self.spare.is_none() {
            self.spare = File::open("/dev/null").ok();
        }
        accepted
    }

    fn turn_away(&mut self, cause: &io::Error) -> io::Result<()> {
        self.spare = None;
        let (socket, _) = self.socket.accept()?;
        log_later!(Warn, "refused a connection: {cause}");
        let frame = refusal_frame(
            &ErrorKind::Limit.because(format!("the server cannot take more connections: {cause}")),
        );
        let refusal = if self.tls.is_some() { &tls::BUSY_ALERT } else { &frame[..] };
        let _ = socket.send_with_flags(refusal, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
        Ok(())
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // First, since from the shutdown on another server may take the file for abandoned.
        self.file = None;
        // Frees the port even while a forked child has the socket.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
