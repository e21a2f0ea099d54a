//! Prometheus's text format, version 0.0.4. Nothing is escaped, so no user's text may be given to it.

use std::fmt::{Display, Write};
use std::time::Duration;

/// Families of metrics, each followed by its samples.
#[derive(Default)]
pub struct Page {
    /// What has been written.
    pub text: String,
    family: &'static str,
}

impl Page {
    /// Begins a family, whose name gets the prefix `yfs_`.
    pub fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        let _ = writeln!(self.text, "# HELP yfs_{name} {help}\n# TYPE yfs_{name} {kind}");
    }

    /// `label` is empty, or such as `procedure="0x5001"`.
    pub fn sample(&mut self, label: &str, value: &dyn Display) {
        self.line("", label, value);
    }

    /// Each bucket counts those before it too.
    pub fn histogram(&mut self, label: &str, buckets: &[(Duration, u64)], total: Duration, count: u64) {
        let comma = if label.is_empty() { "" } else { "," };
        for (bound, count) in buckets {
            self.line("_bucket", &format!("{label}{comma}le=\"{}\"", seconds(*bound)), count);
        }
        self.line("_bucket", &format!("{label}{comma}le=\"+Inf\""), &count);
        self.line("_sum", label, &seconds(total));
        self.line("_count", label, &count);
    }

    fn line(&mut self, suffix: &str, labels: &str, value: &dyn Display) {
        let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
        let _ = writeln!(self.text, "yfs_{}{suffix}{open}{labels}{close} {value}", self.family);
    }
}

/// Without the code that prints a float, which is large.
fn seconds(time: Duration) -> String {
    let digits = format!("{}.{:09}", time.as_secs(), time.subsec_nanos());
    digits.trim_end_matches('0').trim_end_matches('.').into()
}
