//! One end of a TLS connection, made to behave like the non-blocking socket under it.

use std::io::{self, IoSlice, Read, Write};

use rustls::{Connection, Side};
use socket2::Socket;

use super::refusal::explain;
use super::trust::Recheck;
use super::with_ample_stack;
use crate::rpc::protocol::marshal::Reader;
use crate::rpc::protocol::wire::{self, Lane, ReplyHeader, Xid};
use crate::rpc::transport::socket::{closed, zero_if_not_now};
use crate::sys::log_later;
use crate::{ErrorKind, Result};

#[derive(Debug)]
pub struct TlsSession {
    /// Boxed, since it is large and callers' stacks may be small.
    connection: Box<Connection>,
    /// The last byte taken is not counted as sent until its record has left. So whoever sends
    /// sees bytes unsent, and waits for the socket, exactly while some are.
    owes_a_byte: bool,
    /// A client has spoken TLS to this server.
    greeted: bool,
    /// On a server.
    recheck: Option<Recheck>,
}

impl TlsSession {
    pub(super) fn new(connection: Connection, recheck: Option<Recheck>) -> Self {
        Self { connection: Box::new(connection), owes_a_byte: false, greeted: false, recheck }
    }

    /// As `Stream::send`. The bytes that it did not take must come first in the next call.
    pub fn send(&mut self, socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
        self.check_after_reload()?;
        if !self.flush(socket)? {
            return Ok(0);
        }
        let mut taken = usize::from(std::mem::take(&mut self.owes_a_byte));
        while taken < bytes.len() {
            match self.connection.writer().write(&bytes[taken..])? {
                0 => return Err(closed()),
                count => taken += count,
            }
            if !self.flush(socket)? {
                self.owes_a_byte = true;
                return Ok(taken - 1);
            }
        }
        Ok(taken)
    }

    /// As `Stream::receive`: unless it fills the buffer, nothing more has arrived.
    /// It also moves the handshake on. An error that holds a [`crate::Error`] is a refusal.
    pub fn receive(&mut self, socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decrypt(socket, buffer)?;
        // Afterwards, since a request may come with the end of a handshake that a reload crossed.
        self.check_after_reload()?;
        Ok(count)
    }

    /// The failure is not a refusal: the client may have a new certificate, and dials again with that.
    fn check_after_reload(&mut self) -> io::Result<()> {
        let chain = self.connection.peer_certificates().filter(|_| !self.connection.is_handshaking());
        let (Some(recheck), Some(chain)) = (&mut self.recheck, chain) else { return Ok(()) };
        let Err(error) = recheck.check(chain) else { return Ok(()) };
        let (who, why) =
            (self.identity().and_then(Result::ok).unwrap_or_default(), explain(Side::Server, &error));
        log_later!(Warn, "closed a connection of {who:?} after a reload: {why}");
        Err(io::Error::other(error))
    }

    fn decrypt(&mut self, socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.greeted
            && self.side() == Side::Server
            && let Err(error) = self.expect_hello(socket)
        {
            return zero_if_not_now(error);
        }
        let mut wire = TlsSocket { socket, drained: false };
        let mut count = 0;
        loop {
            let ended = match self.connection.reader().read(&mut buffer[count..]) {
                Ok(more) => {
                    count += more;
                    more == 0
                }
                Err(error) => error.kind() != io::ErrorKind::WouldBlock,
            };
            if ended && count == 0 {
                return Err(closed());
            }
            if ended || count == buffer.len() || wire.drained {
                return Ok(count);
            }
            match self.connection.read_tls(&mut wire) {
                Ok(_) => self.process(socket)?,
                Err(error) if count == 0 => return zero_if_not_now(error),
                Err(_) => return Ok(count),
            }
        }
    }

    /// Whether `receive` has something although the socket may not be readable.
    pub fn has_unread(&self) -> bool {
        !self.connection.is_handshaking() && !self.connection.wants_read()
    }

    /// Once the handshake is done, the first DNS name in the peer's certificate.
    pub fn identity(&self) -> Option<Result<String>> {
        let chain = self.connection.peer_certificates().filter(|_| !self.connection.is_handshaking())?;
        let certificate = chain.first().and_then(|own| webpki::EndEntityCert::try_from(own).ok());
        let name = certificate.and_then(|certificate| certificate.valid_dns_names().next().map(String::from));
        Some(name.ok_or_else(|| {
            ErrorKind::Denied.because("the client's certificate names nobody; it needs a DNS subjectAltName")
        }))
    }

    fn side(&self) -> Side {
        if matches!(*self.connection, Connection::Client(_)) { Side::Client } else { Side::Server }
    }

    /// Takes a client's first bytes. A plain client would not understand an alert, so it gets frames.
    fn expect_hello(&mut self, socket: &Socket) -> io::Result<()> {
        let (mut wire, mut first) = (TlsSocket { socket, drained: false }, [0; 64]);
        let count = wire.read(&mut first)?;
        if *first[..count].first().ok_or_else(closed)? == wire::TLS_HANDSHAKE {
            self.greeted = true;
            self.connection.read_tls(&mut &first[..count])?;
            return self.process(socket);
        }
        let refusal = ErrorKind::Denied
            .because("the client is plain and the port takes only TLS; give it tls_cert, tls_key and tls_ca");
        let mut frames = wire::refusal_frame(&refusal);
        // A classic client ignores that frame, and heeds an answer to its call.
        if let Ok((_length, xid)) = Reader::new(&first[..count]).read::<(u32, u32)>() {
            let _ = wire::write_frame(
                &mut frames,
                &ReplyHeader { xid: Xid(xid), lane: Lane::FIRST, status: refusal.kind().code() },
                &(),
            );
        }
        let _ = wire.write(&frames);
        Err(io::Error::other(refusal))
    }

    fn process(&mut self, socket: &Socket) -> io::Result<()> {
        let handshaking = self.connection.is_handshaking();
        let mut process = || self.connection.process_new_packets();
        match if handshaking { with_ample_stack(process) } else { process() } {
            // The limit on certificates lets each step fit in the socket's empty buffer.
            Ok(_) if handshaking && !self.flush(socket)? => {
                Err(io::Error::other("the TLS handshake stalled"))
            }
            Ok(_) => Ok(()),
            Err(error) => {
                // Sends the alert that tells the peer why.
                let _ = self.flush(socket);
                // A client hears the verdict on its certificate after its own part has ended.
                Err(match handshaking || matches!(error, rustls::Error::AlertReceived(_)) {
                    true => io::Error::other(explain(self.side(), &error)),
                    false => io::Error::other(error),
                })
            }
        }
    }

    /// False if the socket would not take everything.
    pub fn flush(&mut self, socket: &Socket) -> io::Result<bool> {
        while self.connection.wants_write() {
            if self
                .connection
                .write_tls(&mut TlsSocket { socket, drained: false })
                .or_else(zero_if_not_now)?
                == 0
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The socket as rustls sees it.
struct TlsSocket<'a> {
    socket: &'a Socket,
    /// The last read was short, so another would be a wasted system call.
    drained: bool,
}

impl Read for TlsSocket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.socket.read(buffer)?;
        self.drained = count < buffer.len();
        Ok(count)
    }
}

impl Write for TlsSocket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, records: &[IoSlice<'_>]) -> io::Result<usize> {
        self.socket.send_vectored_with_flags(records, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
