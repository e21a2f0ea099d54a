//! How bytes travel: addresses, and sockets with or without TLS behind one stream.

pub mod address;
pub mod buffer;
pub mod lossy;
mod socket;
pub mod spin;
pub mod stream;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
pub mod tls;
