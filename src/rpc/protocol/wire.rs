//! Frames: a 24-byte header, then the arguments or the result. `docs/protocol.md` has the layout.

use super::marshal::{Decode, Encode, Raw, Reader, wire_struct};
use crate::limits::MAX_FRAME_BYTES;
use crate::{Error, ErrorKind, Result};

pub const HEADER_BYTES: usize = 24;
pub const MAX_BODY_BYTES: usize = MAX_FRAME_BYTES - HEADER_BYTES;

/// The first byte of a TLS connection. That of a frame is zero.
pub const TLS_HANDSHAKE: u8 = 22;

pub const BIND: u32 = 1;
/// One-way frames from an extended client: "forget this call", and "forget me".
pub const FORGET: u32 = 0xffff_ff01;
pub const GOODBYE: u32 = 0xffff_ff02;
/// One-way as well: "pass me this many bytes of shared memory".
pub const SHARE_MEMORY: u32 = 0xffff_ff04;

pub fn is_reserved(procedure: u32) -> bool {
    procedure == BIND || procedure >= 0xffff_ff00
}

pub type Xid = u32;
pub type Nonce = u32;
/// An extended client runs one call at a time on each lane, and each lane has its own xids.
pub type Lane = u32;

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct RequestHeader {
        pub xid: Xid,
        pub procedure: u32,
        pub clt_nonce: Nonce,
        pub srv_nonce: Nonce,
        pub xid_rep: Xid,
    }
}

/// A lane's `xid_rep` is always `xid - 1`, so the field is free to carry the lane, as a
/// distance below that. Lane 0 thus sends the lab's very bytes. The function is its own inverse.
pub fn swap_lane_and_xid_rep(xid: Xid, either: u32) -> u32 {
    xid.wrapping_sub(1).wrapping_sub(either)
}

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ReplyHeader {
        pub xid: Xid,
        pub status: i32,
        /// Padding to a classic peer, which may put anything here.
        pub lane: Lane,
        pub padding: u64,
    }
}

pub fn reply_header(xid: Xid, lane: Lane, status: i32) -> ReplyHeader {
    ReplyHeader { xid, status, lane, padding: 0 }
}

/// Appends a whole frame, or nothing if it would be too large.
pub fn write_frame(out: &mut Vec<u8>, header: &impl Encode, body: &(impl Encode + ?Sized)) -> Result<()> {
    let start = out.len();
    (0u32, header, body).encode(out);
    let length = out.len() - start;
    if length > MAX_FRAME_BYTES {
        out.truncate(start);
        return Err(too_large(length - HEADER_BYTES));
    }
    out[start..start + 4].copy_from_slice(&(length as u32).to_be_bytes());
    Ok(())
}

/// A reply to xid 0, which no call has: it is about the connection. Classic clients ignore it.
pub fn refusal_frame(error: &Error) -> Vec<u8> {
    let mut frame = Vec::new();
    let header = reply_header(0, 0, error.kind().code());
    write_frame(&mut frame, &header, &Raw(error.to_string().as_bytes())).expect("a reason is short");
    frame
}

pub fn too_large(body_bytes: usize) -> Error {
    ErrorKind::Limit.because(format!("a message of {body_bytes} bytes is over the limit of {MAX_BODY_BYTES}"))
}

/// The length of the frame that starts these bytes, once its length field is whole.
pub fn frame_length(bytes: &[u8]) -> Result<Option<usize>> {
    let Some(field) = bytes.first_chunk() else {
        return Ok(None);
    };
    match u32::from_be_bytes(*field) as usize {
        length @ HEADER_BYTES..=MAX_FRAME_BYTES => Ok(Some(length)),
        _ if field[..2] == [TLS_HANDSHAKE, 3] => {
            Err(ErrorKind::Denied.because("the client speaks TLS and this port is plain"))
        }
        length => Err(ErrorKind::BadArguments
            .because(format!("a frame length of {length} is impossible; the peer does not speak yfs RPC"))),
    }
}

/// Splits a frame whose length `frame_length` has accepted.
pub fn split_frame<Header: Decode>(frame: &[u8]) -> (Header, &[u8]) {
    let header = Reader::new(&frame[4..HEADER_BYTES]).read_last();
    (header.expect("both headers are 20 bytes"), &frame[HEADER_BYTES..])
}

/// A reply that came from a handler: the status is zero or above.
#[derive(Clone, Copy, Debug)]
pub struct Answer<'a> {
    pub status: i32,
    pub body: &'a [u8],
}

impl<'a> Answer<'a> {
    /// A negative status is an error. An extended server puts its reason in the body.
    pub fn from_frame(status: i32, body: &'a [u8]) -> Result<Self> {
        if status >= 0 {
            return Ok(Self { status, body });
        }
        Err(match ErrorKind::from_code(status) {
            Some(kind) => kind.because(printable(body)),
            None => ErrorKind::Handler.because(format!("the server answered {status}")),
        })
    }

    pub fn decode<T: Decode>(self) -> Result<T> {
        let value = Reader::new(self.body).read_last();
        value.map_err(|cause| ErrorKind::BadReply.because(format!("unexpected reply: {cause}")))
    }
}

/// A peer's words end up in terminals and logs.
pub fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(1024)]).replace(char::is_control, "?")
}

#[cfg(test)]
mod tests;
