//! `local:DIR`: a Unix socket and a store in a folder, and a server that the first client starts.
//!
//! Only the server's program has a use for what is public here.

mod folder;
mod program;

mod daemon;
mod starter;

pub use self::daemon::{PROCESS_NAME, serve};
pub use self::program::{FLAG, set_program};
pub(super) use self::starter::Starter;
