//! A connected, non-blocking socket, plain, under TLS or with shared memory, and the options that both
//! of its ends take.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use super::address::Options;
use super::lifeline::{Lifeline, PassedLifeline};
use super::lossy;
use super::shm::Shm;
use super::socket;
use super::tls::{Acceptor, Connector, Credentials, TlsSession};
use crate::sys::{self, Event, Readiness, Time, locked};
use crate::{Error, Result};

/// How an end of a connection behaves.
#[derive(Clone, Debug)]
pub struct Transport {
    /// Poll briefly before sleeping.
    pub poll: bool,
    /// Move a plain Unix socket's bytes to shared memory.
    pub shm: bool,
    pub loss_percent: u32,
    pub tls: Option<Credentials>,
    /// How long a dial waits for the TLS files to be read again.
    pub file_patience: Duration,
    /// A client passes it to each server on a plain Unix socket.
    pub lifeline: Option<Arc<Lifeline>>,
}

impl Transport {
    pub fn from_options(options: &mut Options) -> Result<Self> {
        Ok(Self {
            poll: options.switch("poll")?.unwrap_or(true),
            shm: options.switch("shm")?.unwrap_or(true),
            loss_percent: lossy::percent_from_environment()?,
            tls: Credentials::from_options(options)?,
            file_patience: crate::limits::MAX_CERTIFICATE_READ_TIME,
            lifeline: None,
        })
    }
}

/// Who is at the other end of an accepted connection.
#[derive(Clone, Debug, Default)]
pub struct Peer {
    /// An IP address, or "unix".
    pub host: String,
    pub port: Option<u16>,
    /// Known over a Unix socket, where the kernel vouches for them.
    pub pid: Option<u32>,
    pub uid: Option<u32>,
    /// Known over TLS, where the certificate vouches for it.
    pub identity: Option<String>,
    /// Such as `uid:1000`, over a Unix socket without TLS.
    pub user: Option<String>,
    pub lifeline: Option<PassedLifeline>,
}

impl Peer {
    /// Readable once the client's process has ended, if it passed one.
    pub fn lifeline(&self) -> Option<BorrowedFd<'_>> {
        Some(self.lifeline.as_ref()?.get()?.as_fd())
    }

    /// What an operator calls it.
    pub fn name(&self) -> Option<&str> {
        self.identity.as_deref().or(self.user.as_deref())
    }
}

#[derive(Debug)]
pub struct Stream {
    socket: Socket,
    /// Locked, because one thread of a client may send while another reads.
    tls: Option<Mutex<TlsSession>>,
    /// Every plain Unix socket has this, whether or not it ever gets the memory.
    shm: Option<Arc<Shm>>,
}

impl Stream {
    /// Starts to connect. Until that ends `send` would block, and afterwards it reports a failure.
    pub fn dial(address: &SockAddr, tls: Option<&Connector>) -> io::Result<Self> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        let stream = Self::prepare(socket, address)?;
        if !address.is_unix() {
            // A host that vanished sends no reset; without this the kernel retries for 15 minutes.
            stream.socket.set_tcp_user_timeout(Some(Duration::from_secs(30)))?;
        }
        match stream.socket.connect(address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            // Dialling a closed local port can pick that very port as the source.
            _ if !address.is_unix() && stream.socket.local_addr()? == *address => {
                stream.socket.set_linger(Some(Duration::ZERO))?;
                Err(io::Error::from_raw_os_error(libc::ECONNREFUSED))
            }
            _ => stream.secure(tls.map(Connector::session)),
        }
    }

    pub fn accepted(socket: Socket, from: &SockAddr, tls: Option<&Acceptor>) -> io::Result<(Self, Peer)> {
        let mut peer = match from.as_socket() {
            Some(from) => Peer {
                host: from.ip().to_canonical().to_string(),
                port: Some(from.port()),
                ..Peer::default()
            },
            None => {
                let (pid, uid) = sys::peer_pid_and_uid(socket.as_fd());
                let user = uid.filter(|_| tls.is_none()).map(|uid| format!("uid:{uid}"));
                Peer { host: "unix".into(), port: None, pid, uid, user, ..Peer::default() }
            }
        };
        let stream = Self::prepare(socket, from)?.secure(tls.map(Acceptor::session))?;
        peer.lifeline = stream.shm().map(|shm| shm.expect_lifeline());
        Ok((stream, peer))
    }

    fn prepare(socket: Socket, remote: &SockAddr) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        if !remote.is_unix() {
            socket.set_tcp_nodelay(true)?;
            // Lets a server listen on a port that this socket leaves in TIME_WAIT.
            socket.set_reuse_address(true)?;
            let probes =
                TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5));
            socket.set_tcp_keepalive(&probes.with_retries(3))?;
        }
        Ok(Self { socket, tls: None, shm: remote.is_unix().then(Arc::default) })
    }

    fn secure(self, session: Option<io::Result<TlsSession>>) -> io::Result<Self> {
        Ok(match session.transpose()? {
            Some(session) => Self { tls: Some(Mutex::new(session)), shm: None, ..self },
            None => self,
        })
    }

    fn session(&self) -> Option<MutexGuard<'_, TlsSession>> {
        self.tls.as_ref().map(locked)
    }

    pub fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub fn shm(&self) -> Option<&Arc<Shm>> {
        self.shm.as_ref()
    }

    /// As [`Shm::drain_doorbells`].
    pub fn drain_doorbells(&self) -> bool {
        self.shm().is_some_and(|shm| shm.drain_doorbells(&self.socket))
    }

    /// The name in the peer's certificate, once the handshake is done.
    pub fn identity(&self) -> Option<Result<String>> {
        self.session()?.identity()
    }

    /// False until a dial has connected, and under TLS has sent its hello.
    pub fn finish_connecting(&self) -> io::Result<bool> {
        if let Some(mut session) = self.session() {
            return session.flush(&self.socket);
        }
        if self.socket.peer_addr().is_ok() {
            return Ok(true);
        }
        self.socket.take_error()?.map_or(Ok(false), Err)
    }

    /// Whether `receive` has something although the socket may not be readable.
    #[inline]
    pub fn has_unread(&self) -> bool {
        self.session().is_some_and(|session| session.has_unread())
    }

    /// Sleeps until the stream is ready, as `sys::wait_for_socket` does.
    #[inline(always)]
    pub fn wait(&self, readiness: Readiness, interrupt: Option<&Event>, until: Time) {
        match &self.shm {
            Some(shm) => shm.wait(&self.socket, readiness, interrupt, until),
            None if self.has_unread() => {}
            None => sys::wait_for_socket(Some((self.as_fd(), readiness)), interrupt, until),
        }
    }

    /// Zero bytes means "not now". What it does not take must come first next time.
    /// It never raises SIGPIPE.
    ///
    /// Inlined, as are its callers: after a system call the processor mispredicts each return.
    #[inline(always)]
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(mut session) = self.session() {
            return session.send(&self.socket, bytes);
        }
        if let Some(shm) = &self.shm {
            return shm.send(&self.socket, bytes);
        }
        socket::send(&self.socket, bytes)
    }

    /// Zero bytes means "not now"; the end of the stream is an error.
    #[inline(always)]
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(mut session) = self.session() {
            return session.receive(&self.socket, buffer);
        }
        if let Some(shm) = &self.shm {
            return shm.receive(&self.socket, buffer);
        }
        socket::receive(&self.socket, buffer)
    }

    /// Ends the connection even if a forked child, or another thread, still has the socket.
    pub fn shut_down(&self) {
        // Fails only when the connection has ended already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// The reason, if a stream failed because one end will not have the other.
pub fn refusal_in(error: &io::Error) -> Option<&Error> {
    error.get_ref()?.downcast_ref()
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
