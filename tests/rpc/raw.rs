//! A peer that reads and writes frames by hand, sharing no code with the library.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::support::LONG;

pub const BIND: u32 = 1;

pub fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// The `index`th 32-bit word of a frame; the length is word 0.
pub fn word(frame: &[u8], index: usize) -> u32 {
    u32::from_be_bytes(frame[index * 4..][..4].try_into().unwrap())
}

pub fn frame(header: [u32; 5], body: &[u8]) -> Vec<u8> {
    [&words(&[24 + body.len() as u32]), &words(&header), body].concat()
}

pub fn reply(xid: u32, status: i32, result: &[u32]) -> Vec<u8> {
    frame([xid, status as u32, 0, 0, 0], &words(result))
}

pub fn receive(stream: &mut impl Read) -> Vec<u8> {
    let mut frame = vec![0; 4];
    stream.read_exact(&mut frame).unwrap();
    frame.resize(word(&frame, 0) as usize, 0);
    stream.read_exact(&mut frame[4..]).unwrap();
    frame
}

pub struct Wire(pub TcpStream);

impl Wire {
    pub fn connect(address: &str) -> Self {
        Self::over(TcpStream::connect(address).unwrap())
    }

    pub fn accept(listener: &TcpListener) -> Self {
        Self::over(listener.accept().unwrap().0)
    }

    fn over(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(LONG)).unwrap();
        Self(stream)
    }

    pub fn send(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    pub fn receive(&mut self) -> Vec<u8> {
        receive(&mut self.0)
    }

    pub fn exchange(&mut self, request: &[u8]) -> Vec<u8> {
        self.send(request);
        self.receive()
    }

    #[track_caller]
    pub fn assert_closed(&mut self) {
        let read = self.0.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(read, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{read:?}");
    }
}

/// A client as the lab's library is one.
pub struct ClassicClient {
    pub wire: Wire,
    pub nonce: u32,
    pub server_nonce: u32,
}

impl ClassicClient {
    /// Bind takes xid 1.
    pub fn bind(address: &str, nonce: u32) -> Self {
        let mut wire = Wire::connect(address);
        let bound = wire.exchange(&frame([1, BIND, nonce, 0, 0], &words(&[0])));
        let server_nonce = word(&bound, 6);
        assert_eq!(bound, reply(1, 0, &[server_nonce]));
        Self { wire, nonce, server_nonce }
    }

    pub fn request(&self, xid: u32, xid_rep: u32, procedure: u32, arguments: &[u32]) -> Vec<u8> {
        frame([xid, procedure, self.nonce, self.server_nonce, xid_rep], &words(arguments))
    }

    pub fn send(&mut self, xid: u32, xid_rep: u32, procedure: u32, arguments: &[u32]) {
        self.wire.send(&self.request(xid, xid_rep, procedure, arguments));
    }

    pub fn call(&mut self, xid: u32, xid_rep: u32, procedure: u32, arguments: &[u32]) -> Vec<u8> {
        self.wire.exchange(&self.request(xid, xid_rep, procedure, arguments))
    }
}
