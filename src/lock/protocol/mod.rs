//! What clients and servers say to each other. `docs/protocol.md` has the bytes.

pub mod condition;
mod ids;
pub mod leader;
pub mod messages;
pub mod name;
pub mod report;
mod results;
pub mod session_file;
pub mod terms;
pub mod word;
