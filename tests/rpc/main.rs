//! RPC over real sockets: our client and server against each other, and against raw frames.

mod at_most_once;
mod bad_input;
mod classic_server;
mod controls;
mod lab_bytes;
mod raw;
mod serving;
mod support;
mod tls;
