//! Says once for each procedure that it was called wrongly. A caller that ignores its status would
//! otherwise leave no clue.

use std::io::Write;

use crate::limits::MAX_COMPLAINTS;
use crate::rpc::protocol::wire;
use crate::sys::log_later;
use crate::{Error, ErrorKind};

pub struct Complaints {
    made: Vec<(u32, ErrorKind)>,
    prints: bool,
}

impl Complaints {
    pub fn new(prints: bool) -> Self {
        Self { made: Vec::new(), prints }
    }

    /// A call has failed with this error.
    pub fn note(&mut self, procedure: u32, error: &Error) {
        let fault = match error.kind() {
            ErrorKind::BadArguments => format!("its arguments do not fit ({error})"),
            ErrorKind::NoProcedure if !wire::is_probe(procedure) => "no such procedure is registered".into(),
            _ => return,
        };
        if self.made.len() < MAX_COMPLAINTS && !self.made.contains(&(procedure, error.kind())) {
            self.made.push((procedure, error.kind()));
            let line =
                wire::printable(format!("refused a call to procedure {procedure:#x}: {fault}").as_bytes());
            log_later!(Warn, "{line}");
            if self.prints {
                let _ = writeln!(std::io::stderr(), "rpcs: {line}");
            }
        }
    }
}
