//! The results of a hello, an acquire and a watch.

use super::ids::Term;
use super::name::{Name, Token};
use crate::rpc::protocol::marshal::wire_struct;
use crate::rpc::{Decode, Encode, Reader};
use crate::{ErrorKind, Result};

/// Reads the result of a lock procedure, and refuses any flag that it does not know.
#[inline]
pub fn decode_result<T: Decode>(body: &[u8]) -> Result<T> {
    let result = Reader::strict(body).read_last();
    result.map_err(|cause| ErrorKind::BadReply.because(format!("unexpected reply: {cause}")))
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Greeting {
        pub version: u8,
        /// A standby has none.
        pub term: Option<Term>,
        /// Where a standby thinks the active server is.
        pub leader: Option<String>,
    }
}

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Granted {
        pub token: Token,
        /// The client may keep the lock after use, until it is recalled.
        pub cached: bool,
    }
}

wire_struct! {
    /// The server wants a grant back.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Recall {
        pub name: Name,
        pub token: Token,
        /// Now, by an operator's order; otherwise once it is not in use.
        pub broken: bool,
    }
}

/// A watch's result.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recalls {
    pub grants: Vec<Recall>,
    /// Who broke each of the broken ones, in order.
    pub breakers: Vec<String>,
}

impl Encode for Recalls {
    fn encode(&self, out: &mut Vec<u8>) {
        self.grants.encode(out);
        for (_, breaker) in self.grants.iter().filter(|grant| grant.broken).zip(&self.breakers) {
            breaker.encode(out);
        }
    }
}

impl Decode for Recalls {
    fn decode(input: &mut Reader<'_>) -> Result<Self> {
        let grants: Vec<Recall> = input.read()?;
        let breakers =
            grants.iter().filter(|grant| grant.broken).map(|_| input.read()).collect::<Result<_>>()?;
        Ok(Self { grants, breakers })
    }
}
