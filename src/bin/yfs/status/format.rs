//! What the table and the JSON have in common.

use std::io::{self, Write};

use yfs::lock::{Condition, LockStatus};

use super::cycles::Cycle;

/// Prints a listing as it arrives, so that only one page is ever in memory.
pub trait Format {
    fn page(&mut self, locks: &[LockStatus], out: &mut dyn Write) -> io::Result<()>;
    fn end(&mut self, condition: &Condition, cycles: &[Cycle], out: &mut dyn Write) -> io::Result<()>;
}
