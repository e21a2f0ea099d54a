//! The listening socket.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};

use socket2::{SockAddr, Socket, Type};

use super::socket_file::SocketFile;
use crate::rpc::protocol::wire::refusal_frame;
use crate::rpc::transport::address::Endpoint;
use crate::rpc::transport::stream::{Peer, Stream};
use crate::rpc::transport::tls::{self, Acceptor};
use crate::sys::{ReservedStdio, log_later};
use crate::{Error, ErrorKind, Result};

pub enum Accepted {
    Connection(Stream, Peer),
    /// It was turned away, or had ended already. More may wait.
    Nothing,
    NoMore,
}

pub struct Listener {
    file: Option<SocketFile>,
    socket: Socket,
    /// With the port that the kernel chose.
    endpoint: Endpoint,
    /// Given up when descriptors run out, to accept a client just long enough to tell it so.
    spare: Option<File>,
    tls: Option<Acceptor>,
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
        Ok(Self { file, socket, endpoint, spare: File::open("/dev/null").ok(), tls })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn tls(&self) -> Option<&Acceptor> {
        self.tls.as_ref()
    }

    /// After an error, try again later.
    pub fn accept(&mut self) -> io::Result<Accepted> {
        let _stdio = ReservedStdio::new();
        let accepted = match self.socket.accept() {
            Ok((socket, from)) => Ok(match Stream::accepted(socket, &from, self.tls.as_ref()) {
                Ok((stream, peer)) => Accepted::Connection(stream, peer),
                Err(_) => Accepted::Nothing,
            }),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                self.turn_away(&error).map(|()| Accepted::Nothing)
            }
            Err(error) => Err(error),
        };
        if self.spare.is_none() {
            self.spare = File::open("/dev/null").ok();
        }
        match accepted {
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => Ok(Accepted::Nothing),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(Accepted::NoMore),
            other => other,
        }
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
