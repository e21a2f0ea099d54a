//! Bind: how two ends agree on a version of the extensions, or on none.

use super::marshal::{Decode, Encode, Reader, wire_struct};
use super::wire::{Answer, Nonce};
use crate::{ErrorKind, Result};

/// A version of the extensions. A later one only adds what a client may ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RpcVersion(u8);

impl Encode for RpcVersion {
    fn encode(&self, out: &mut Vec<u8>) {
        self.0.encode(out);
    }
}

impl Decode for RpcVersion {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        input.read().map(Self)
    }
}

/// The lab's protocol, with no extensions.
pub const CLASSIC: RpcVersion = RpcVersion(0);
/// The first in which a request may say how long its caller will wait.
pub const DEADLINES: RpcVersion = RpcVersion(3);
pub const HIGHEST: RpcVersion = DEADLINES;
/// The lowest that a client takes from a server.
const LOWEST: RpcVersion = RpcVersion(2);

/// Bind's argument when a client offers the extensions: "yfs", then its highest version.
const OFFER_PREFIX: u32 = u32::from_be_bytes(*b"yfs\0");
pub const OFFER: u32 = OFFER_PREFIX | HIGHEST.0 as u32;

/// The version that a server whose highest is `highest` uses with a client that sent this argument.
pub fn agree(argument: u32, highest: RpcVersion) -> RpcVersion {
    if argument & !0xff == OFFER_PREFIX { highest.min(RpcVersion(argument as u8)) } else { CLASSIC }
}

wire_struct! {
    /// What follows the server's nonce in bind's result, for a client that made the offer.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Extension {
        pub version: RpcVersion,
        /// Chosen by the server, so that no two clients share one.
        pub clt_nonce: Nonce,
    }
}

/// Reads bind's result: the server's nonce, and the extension with the version to use.
pub fn read_result(answer: Answer<'_>) -> Result<(Nonce, Option<Extension>)> {
    if answer.body.len() <= size_of::<Nonce>() {
        return Ok((answer.decode()?, None));
    }
    let (srv_nonce, extension): (Nonce, Extension) = answer.decode()?;
    if extension.version < LOWEST {
        return Err(ErrorKind::Unsupported.because(format!(
            "the server speaks version {} of the RPC extensions, and this client version {}; upgrade the server",
            extension.version.0, HIGHEST.0
        )));
    }
    Ok((srv_nonce, Some(Extension { version: extension.version.min(HIGHEST), ..extension })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_or_newer_client_gets_the_lower_version() {
        assert_eq!(
            [1, 2, 3, 255].map(|version| agree(OFFER_PREFIX | version, RpcVersion(2)).0),
            [1, 2, 2, 2]
        );
    }

    #[test]
    fn the_labs_argument_is_no_offer() {
        assert_eq!([0, 1, OFFER_PREFIX].map(|argument| agree(argument, HIGHEST)), [CLASSIC; 3]);
    }
}
