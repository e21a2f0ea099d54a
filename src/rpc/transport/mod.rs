//! How bytes travel: addresses, and sockets with or without TLS behind one stream.

pub mod address;
pub mod buffer;
pub mod lossy;
pub mod spin;
pub mod stream;
pub mod tls;
