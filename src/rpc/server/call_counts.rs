//! The lab's `RPC_COUNT` report. Unlike the metrics it has binds and a service's procedures, and costs nothing when off.

use std::fmt::Write as _;
use std::io::Write as _;

pub struct CallCounts {
    /// Zero for never.
    report_every: u64,
    total: u64,
    /// In the order of the procedures' numbers.
    counts: Vec<(u32, u64)>,
}

impl CallCounts {
    pub fn new(report_every: u32) -> Self {
        Self { report_every: report_every.into(), total: 0, counts: Vec::new() }
    }

    #[inline]
    pub fn count(&mut self, procedure: u32) {
        if self.report_every != 0 {
            self.count_and_report(procedure);
        }
    }

    #[cold]
    fn count_and_report(&mut self, procedure: u32) {
        match self.counts.binary_search_by_key(&procedure, |&(procedure, _)| procedure) {
            Ok(index) => self.counts[index].1 += 1,
            Err(index) => self.counts.insert(index, (procedure, 1)),
        }
        self.total += 1;
        if self.total.is_multiple_of(self.report_every) {
            let mut line = String::from("RPC STATS: ");
            for (procedure, count) in &self.counts {
                let _ = write!(line, "{procedure:x}:{count} ");
            }
            let _ = writeln!(std::io::stdout(), "{line}");
        }
    }
}
