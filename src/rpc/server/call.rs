//! A call as a handler sees it.

use std::sync::Arc;

use super::commands::{Command, CommandSender};
use crate::rpc::protocol::marshal::{Decode, Encode, Reader};
use crate::rpc::server::reply_cache::CallId;
use crate::{Error, ErrorKind, Result};

/// A call that is owed its reply. It may be kept, and answered later from any thread.
///
/// Dropping it unanswered fails it with [`ErrorKind::Handler`].
pub struct Call {
    server: Arc<CommandSender>,
    /// Taken by the reply.
    id: Option<CallId>,
    arguments: Vec<u8>,
}

impl Call {
    pub(super) fn new(server: Arc<CommandSender>, id: CallId, arguments: Vec<u8>) -> Self {
        Self { server, id: Some(id), arguments }
    }

    /// The marshalled arguments.
    pub fn arguments(&self) -> &[u8] {
        &self.arguments
    }

    pub(crate) fn take_arguments(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.arguments)
    }

    /// All the arguments; use a tuple for several.
    pub fn decode<A: Decode>(&self) -> Result<A> {
        Reader::new(&self.arguments).read_last()
    }

    /// Answers with a status of zero or above, and a result.
    pub fn reply(self, status: i32, result: &(impl Encode + ?Sized)) {
        let mut bytes = Vec::new();
        result.encode(&mut bytes);
        self.reply_bytes(status, bytes);
    }

    /// Answers with a result that is marshalled already.
    pub fn reply_bytes(mut self, status: i32, result: Vec<u8>) {
        self.finish(match status {
            0.. => Ok((status, result)),
            _ if status == ErrorKind::BadArguments.code() => Err(ErrorKind::BadArguments.into()),
            // Any other negative status would pass for one of the library's, such as "did not run".
            _ => Err(ErrorKind::Handler.because(format!("the handler returned {status}"))),
        });
    }

    /// Answers with an error. The caller gets its text, and [`ErrorKind::BadArguments`] if
    /// that is its kind, or else [`ErrorKind::Handler`].
    pub fn fail(mut self, error: Error) {
        self.finish(Err(match error.kind() {
            ErrorKind::BadArguments => error,
            _ => ErrorKind::Handler.because(error.to_string()),
        }));
    }

    fn finish(&mut self, outcome: Result<(i32, Vec<u8>)>) {
        if let Some(call) = self.id.take() {
            self.server.send(Command::Reply(call, outcome));
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.id.is_some() {
            self.finish(Err(ErrorKind::Handler.because("the handler ended without a reply")));
        }
    }
}
