//! A server's options.

use bytesize::ByteSize;

use crate::limits::{CLIENT_BYTES, HANDLER_STACK_BYTES, MAX_CLIENTS, MAX_POOL_THREADS};
use crate::rpc::transport::address::Options;
use crate::rpc::transport::lossy;
use crate::rpc::transport::stream::Transport;
use crate::{Result, sys};

pub struct ListenSettings {
    pub transport: Transport,
    pub socket_mode: Option<u32>,
    pub max_clients: usize,
    pub handlers: usize,
    pub stack_bytes: usize,
    pub prints_errors: bool,
    /// The lab's `RPC_COUNT`.
    pub report_every: u32,
}

impl ListenSettings {
    pub fn from_options(mut options: Options) -> Result<Self> {
        let transport = Transport::from_options(&mut options)?;
        let socket_mode = options.parsed("socket_mode", "an octal mode such as 660", |value| {
            u32::from_str_radix(value, 8).ok().filter(|&mode| mode <= 0o777)
        })?;
        let handlers =
            options.parsed("handlers", &format!("a number from 1 to {MAX_POOL_THREADS}"), |value| {
                value.parse().ok().filter(|count| (1..=MAX_POOL_THREADS).contains(count))
            })?;
        let stack_bytes = options.parsed("stack", "a size from 64KiB to 1GiB", |value| {
            let bytes = usize::try_from(value.parse::<ByteSize>().ok()?.as_u64());
            bytes.ok().filter(|bytes| HANDLER_STACK_BYTES.contains(bytes))
        })?;
        let prints_errors = options.switch("print_errors")?.unwrap_or(false);
        let report_every = options.parsed("count", "a whole number", |value| value.parse().ok())?;
        options.finish()?;
        Ok(Self {
            transport,
            socket_mode,
            max_clients: sys::affordable(MAX_CLIENTS, CLIENT_BYTES),
            handlers: handlers.unwrap_or(MAX_POOL_THREADS),
            stack_bytes: stack_bytes.unwrap_or_else(sys::default_stack_bytes),
            prints_errors,
            report_every: report_every.map_or_else(|| lossy::number_from_environment("RPC_COUNT"), Ok)?,
        })
    }
}
