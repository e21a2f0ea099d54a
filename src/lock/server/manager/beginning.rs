//! What a term begins with.

use super::client_files::LocalFolder;
use super::register::PoolMaker;
use crate::limits::MAX_LOCK_SERVER_BYTES;
use crate::lock::protocol::messages::Term;
use crate::lock::protocol::name::Token;
use crate::lock::protocol::report::Metrics;
use crate::lock::server::store::Snapshot;

#[derive(Default)]
pub struct Beginning {
    pub term: Term,
    /// The date in microseconds. Tokens start there or above.
    pub token_floor: Token,
    /// `None` without a state store.
    pub stored: Option<Snapshot>,
    /// With this it also serves sessions that have a file.
    pub local: Option<LocalFolder>,
    /// With this it also lends words to sessions that have a lifeline.
    pub pool_maker: Option<PoolMaker>,
    /// What the terms before have counted.
    pub counters: Metrics,
    pub policy: Policy,
}

#[derive(Clone, Copy)]
pub struct Policy {
    /// Otherwise their locks are free after a restart, as in the lab.
    pub pins_for_classic_clients: bool,
    /// For all that clients can make it keep.
    pub memory_limit: usize,
}

impl Default for Policy {
    fn default() -> Self {
        Self { pins_for_classic_clients: true, memory_limit: MAX_LOCK_SERVER_BYTES }
    }
}
