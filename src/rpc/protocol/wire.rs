//! Frames: a 24-byte header, then the arguments or the result. `docs/protocol.md` has the layout.

use std::time::Duration;

use super::marshal::{Decode, Encode, Raw, Reader};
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
/// No server has it, and an extended one says so at once.
pub const PING: u32 = 0xffff_ff03;
/// One-way: "pass me this many bytes of shared memory".
pub const SHARE_MEMORY: u32 = 0xffff_ff04;

fn is_reserved(procedure: u32) -> bool {
    procedure == BIND || procedure >= 0xffff_ff00
}

#[inline]
pub fn check_not_reserved(procedure: u32) -> Result<()> {
    if is_reserved(procedure) {
        return Err(ErrorKind::Invalid.because(format!("procedure {procedure:#x} is reserved")));
    }
    Ok(())
}

/// Whether our own clients call it to learn if it is there: a reserved one, or the lock protocol's hello.
pub fn is_probe(procedure: u32) -> bool {
    is_reserved(procedure) || procedure == 0x7100
}

/// A call's number, in its client's series or its lane's. Zero is no call's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Xid(pub u32);

impl Xid {
    pub const NONE: Self = Self(0);
    pub const LAST: Self = Self(u32::MAX);
}

/// Names a client, or one life of a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nonce(pub u32);

impl Nonce {
    /// That of an anonymous client, or of a server that is not known yet.
    pub const NONE: Self = Self(0);

    /// Of 31 bits, as the lab's are, and not zero.
    pub fn random() -> Self {
        Self((crate::sys::random_u64() as u32 >> 1).max(1))
    }
}

impl Encode for Nonce {
    fn encode(&self, out: &mut Vec<u8>) {
        self.0.encode(out);
    }
}

impl Decode for Nonce {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        input.read().map(Self)
    }
}

/// An extended client runs one call at a time on each lane, and each lane has its own xids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane(pub u32);

impl Lane {
    /// A classic client has no other.
    pub const FIRST: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// A lane's `xid_rep` is always `xid - 1`, so the field is free to carry the lane, as a
    /// distance below that. Lane 0 thus sends the lab's very bytes.
    pub fn as_xid_rep(self, xid: Xid) -> Xid {
        Xid(xid.0.wrapping_sub(1).wrapping_sub(self.0))
    }
}

/// The five words that follow a frame's length.
pub trait Header {
    fn to_words(&self) -> [u32; 5];
    fn from_words(words: [u32; 5]) -> Self;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestHeader {
    pub xid: Xid,
    pub procedure: u32,
    pub clt_nonce: Nonce,
    pub srv_nonce: Nonce,
    pub xid_rep: Xid,
}

impl Header for RequestHeader {
    fn to_words(&self) -> [u32; 5] {
        [self.xid.0, self.procedure, self.clt_nonce.0, self.srv_nonce.0, self.xid_rep.0]
    }

    fn from_words([xid, procedure, clt_nonce, srv_nonce, xid_rep]: [u32; 5]) -> Self {
        let (clt_nonce, srv_nonce) = (Nonce(clt_nonce), Nonce(srv_nonce));
        Self { xid: Xid(xid), procedure, clt_nonce, srv_nonce, xid_rep: Xid(xid_rep) }
    }
}

/// The lane takes the low half of its distance in `xid_rep`. The high half is how long the caller will wait:
/// a count of milliseconds, and above it how often to double them. Zero is for ever.
const LANE_BITS: u32 = 16;
const MILLISECOND_BITS: u32 = 12;

/// These are only for an extended client's request.
impl RequestHeader {
    pub fn lane(&self) -> Lane {
        Lane(self.distance() % (1 << LANE_BITS))
    }

    fn distance(&self) -> u32 {
        self.xid.0.wrapping_sub(1).wrapping_sub(self.xid_rep.0)
    }

    pub fn time_left(&self) -> Option<Duration> {
        let code = u64::from(self.distance() >> LANE_BITS);
        let milliseconds = (code % (1 << MILLISECOND_BITS)) << (code >> MILLISECOND_BITS);
        (code != 0).then(|| Duration::from_millis(milliseconds))
    }
}

/// Notes in a request how long its caller will still wait. It is rounded up, since a server
/// must not drop a call that is still wanted.
pub fn set_time_left(frame: &mut [u8], left: Duration) {
    let (mut count, mut doublings) = (left.as_millis() + 1, 0);
    while count >> MILLISECOND_BITS != 0 {
        (count, doublings) = (count.div_ceil(2), doublings + 1);
    }
    let code = u16::try_from((doublings << MILLISECOND_BITS) | count);
    let (request, _) = split_frame::<RequestHeader>(frame);
    let xid_rep =
        request.lane().as_xid_rep(request.xid).0.wrapping_sub(u32::from(code.unwrap_or(0)) << LANE_BITS);
    frame[20..HEADER_BYTES].copy_from_slice(&xid_rep.to_be_bytes());
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplyHeader {
    pub xid: Xid,
    pub status: i32,
    /// Padding to a classic peer, which may put anything here.
    pub lane: Lane,
}

impl Header for ReplyHeader {
    fn to_words(&self) -> [u32; 5] {
        [self.xid.0, self.status as u32, self.lane.0, 0, 0]
    }

    fn from_words([xid, status, lane, ..]: [u32; 5]) -> Self {
        Self { xid: Xid(xid), status: status as i32, lane: Lane(lane) }
    }
}

/// The bytes before a body of this size.
#[inline]
pub fn head(header: &impl Header, body_bytes: usize) -> [u8; HEADER_BYTES] {
    let (mut head, [a, b, c, d, e]) = ([0; HEADER_BYTES], header.to_words());
    for (field, word) in
        head.as_chunks_mut().0.iter_mut().zip([(HEADER_BYTES + body_bytes) as u32, a, b, c, d, e])
    {
        *field = word.to_be_bytes();
    }
    head
}

/// Appends a whole frame, or nothing if it would be too large.
#[inline]
pub fn write_frame(out: &mut Vec<u8>, header: &impl Header, body: &(impl Encode + ?Sized)) -> Result<()> {
    let start = out.len();
    out.extend_from_slice(&head(header, 0));
    body.encode(out);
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
    let header = ReplyHeader { xid: Xid::NONE, lane: Lane::FIRST, status: error.kind().code() };
    write_frame(&mut frame, &header, &Raw(error.to_string().as_bytes())).expect("a reason is short");
    frame
}

pub fn too_large(body_bytes: usize) -> Error {
    ErrorKind::Limit.because(format!("a message of {body_bytes} bytes is over the limit of {MAX_BODY_BYTES}"))
}

/// The length of the frame that starts these bytes, once its length field is whole.
#[inline]
pub fn frame_length(bytes: &[u8]) -> Result<Option<usize>> {
    let Some(&field) = bytes.first_chunk() else {
        return Ok(None);
    };
    match u32::from_be_bytes(field) as usize {
        length @ HEADER_BYTES..=MAX_FRAME_BYTES => Ok(Some(length)),
        _ => Err(impossible_length(field)),
    }
}

#[cold]
fn impossible_length(field: [u8; 4]) -> Error {
    if field[..2] == [TLS_HANDSHAKE, 3] {
        return ErrorKind::Denied.because("the client speaks TLS and this port is plain");
    }
    let length = u32::from_be_bytes(field);
    ErrorKind::BadArguments
        .because(format!("a frame length of {length} is impossible; the peer does not speak yfs RPC"))
}

/// Splits a frame whose length `frame_length` has accepted.
#[inline]
pub fn split_frame<H: Header>(frame: &[u8]) -> (H, &[u8]) {
    let (head, body) = frame.split_at(HEADER_BYTES);
    let fields = head[4..].as_chunks().0;
    (H::from_words(std::array::from_fn(|index| u32::from_be_bytes(fields[index]))), body)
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
            Some(ErrorKind::BadArguments) => Error::remote_bad_arguments(printable(body)),
            Some(kind) => kind.because(printable(body)),
            None => ErrorKind::Handler.because(format!("the server answered {status}")),
        })
    }

    pub fn decode<T: Decode>(self) -> Result<T> {
        Reader::new(self.body).read_last().map_err(unexpected_reply)
    }
}

/// The reader's own error would say that the call did not run.
#[cold]
pub fn unexpected_reply(cause: Error) -> Error {
    ErrorKind::BadReply.because(format!("unexpected reply: {cause}"))
}

/// A peer's words end up in terminals and logs.
pub fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(1024)]).replace(char::is_control, "?")
}

#[cfg(test)]
mod tests;
