//! The numbers that name things in the lock protocol.

use std::fmt;
use std::ops::Add;

use crate::Result;
use crate::rpc::{Decode, Encode, Reader};

macro_rules! wire_number {
    ($(#[$meta:meta])* $name:ident) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, f)
            }
        }

        impl Encode for $name {
            #[inline]
            fn encode(&self, out: &mut Vec<u8>) {
                self.0.encode(out);
            }
        }

        impl Decode for $name {
            #[inline]
            fn decode(input: &mut Reader<'_>) -> Result<Self> {
                input.read().map(Self)
            }
        }
    };
}

wire_number! {
    /// Names a session. It displays as status shows it.
    SessionId
}

wire_number! {
    /// Differs each time a server starts to serve, after a restart or a failover.
    Term
}

wire_number! {
    /// A client's own number for one of its requests, by which it cancels it. Later ones are higher.
    RequestNumber
}

wire_number! {
    /// The random part of the name of a session's file.
    FileId
}

wire_number! {
    /// A fencing token. For any one lock, each grant's is above all earlier ones. Programs get its number.
    Token
}

impl Token {
    /// Below that of every grant.
    pub const NONE: Self = Self(0);
}

impl Add<u64> for Token {
    type Output = Self;

    #[inline]
    fn add(self, steps: u64) -> Self {
        Self(self.0 + steps)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
