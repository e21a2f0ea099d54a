//! Stands in for `tls` in a build without that feature. Its types have no values.

use std::io;
use std::time::Duration;
use std::time::SystemTime;

use socket2::Socket;

use super::address::{Endpoint, Options};
use crate::Result;

/// No port takes TLS, so none sends this.
pub const BUSY_ALERT: [u8; 0] = [];

#[derive(Clone, Debug)]
pub enum Credentials {}
pub enum Connector {}
#[derive(Clone)]
pub enum Acceptor {}
#[derive(Debug)]
pub enum TlsSession {}

impl Credentials {
    pub fn from_options(options: &mut Options) -> Result<Option<Self>> {
        options.refuse_without_feature("tls", "tls_")?;
        Ok(None)
    }

    pub fn connector(&self, _: &Endpoint, _: Duration) -> Result<Connector> {
        match *self {}
    }

    pub fn acceptor(&self) -> Result<Acceptor> {
        match *self {}
    }
}

impl Connector {
    pub fn session(&self) -> io::Result<TlsSession> {
        match *self {}
    }
}

impl Acceptor {
    pub fn reload(&self) -> Result<()> {
        match *self {}
    }

    pub fn expires(&self) -> Option<SystemTime> {
        match *self {}
    }

    pub fn session(&self) -> io::Result<TlsSession> {
        match *self {}
    }
}

impl TlsSession {
    pub fn send(&mut self, _: &Socket, _: &[u8]) -> io::Result<usize> {
        match *self {}
    }

    pub fn receive(&mut self, _: &Socket, _: &mut [u8]) -> io::Result<usize> {
        match *self {}
    }

    pub fn flush(&mut self, _: &Socket) -> io::Result<bool> {
        match *self {}
    }

    pub fn has_unread(&self) -> bool {
        match *self {}
    }

    pub fn identity(&self) -> Option<Result<String>> {
        match *self {}
    }
}

#[cfg(test)]
mod tests {
    use crate::ErrorKind;
    use crate::rpc::{Client, Server};

    #[test]
    fn a_tls_option_is_refused_by_its_features_name() {
        for refusal in
            [Client::new("1?tls_ca=a").err(), Server::listen("0?tls_ca=a").err()].map(Option::unwrap)
        {
            assert_eq!(refusal.kind(), ErrorKind::Unsupported);
            assert!(refusal.to_string().contains("\"tls_ca\" needs the Cargo feature `tls`"), "{refusal}");
        }
    }
}
