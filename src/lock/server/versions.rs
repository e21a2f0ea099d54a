//! The version of the lock protocol that each RPC client agreed to in its last hello.

use std::collections::BTreeMap;

use crate::Result;
use crate::lock::protocol::messages::{FIRST_VERSION, agree_on_version};
use crate::rpc::server::reply_cache::Caller;

/// It outlasts a term, and has no more entries than the reply cache has clients.
#[derive(Default)]
pub struct Versions(BTreeMap<Caller, u8>);

impl Versions {
    pub fn agree(&mut self, caller: Caller, theirs: u8) -> Result<()> {
        self.0.insert(caller, agree_on_version(theirs)?);
        Ok(())
    }

    pub fn of(&self, caller: Caller) -> u8 {
        self.0.get(&caller).copied().unwrap_or(FIRST_VERSION)
    }

    pub fn forget(&mut self, caller: Caller) {
        self.0.remove(&caller);
    }
}
