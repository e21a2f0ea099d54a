//! A reply that the caller owns.

use crate::Result;
use crate::rpc::protocol::marshal::Decode;
use crate::rpc::protocol::spare;
use crate::rpc::protocol::wire::Answer;

/// What a handler returned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply<T> {
    /// Zero or above; its meaning is the procedure's own.
    pub status: i32,
    /// The result, which is present whatever the status.
    pub value: T,
}

impl Reply<Vec<u8>> {
    pub(super) fn copied(answer: Answer<'_>) -> Self {
        Self { status: answer.status, value: spare::copy(answer.body) }
    }

    /// Reads the result from its bytes.
    pub fn decode<T: Decode>(&self) -> Result<Reply<T>> {
        Ok(Reply { status: self.status, value: Answer { status: self.status, body: &self.value }.decode()? })
    }
}
