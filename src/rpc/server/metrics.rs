//! What a server counts for each procedure.

use std::time::Duration;

use crate::prometheus::Page;

/// The figures of one procedure, since it was first registered. A copy of a request is not counted.
///
/// Each call is in one of `queued`, `running`, `refusals`, `abandoned` and `time_count`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcedureMetrics {
    /// The procedure's number.
    pub procedure: u32,
    /// Calls that have arrived.
    pub calls: u64,
    /// Calls that the handler failed, or whose arguments did not fit.
    pub errors: u64,
    /// Calls that did not run, because the server was overloaded, short of threads or stopping.
    pub refusals: u64,
    /// Calls that did not run, because their callers gave up first.
    pub abandoned: u64,
    /// Calls that wait for a thread now.
    pub queued: u64,
    /// Calls that have started, and have no reply yet.
    pub running: u64,
    /// Calls that the handler has answered, errors included.
    pub time_count: u64,
    /// How long those took in all, from their arrival to their reply.
    pub time_total: Duration,
    /// How many of them took at most 100 µs, 1 ms, and so on by tens to 100 s.
    pub time_buckets: Vec<(Duration, u64)>,
}

impl ProcedureMetrics {
    pub(super) fn new(procedure: u32) -> Self {
        let time_buckets = (2..=8).map(|power| (Duration::from_micros(10u64.pow(power)), 0)).collect();
        Self { procedure, time_buckets, ..Self::default() }
    }

    pub(super) fn answered(&mut self, took: Duration, succeeded: bool) {
        self.running -= 1;
        self.errors += u64::from(!succeeded);
        self.time_count += 1;
        self.time_total += took;
        for (bound, count) in &mut self.time_buckets {
            *count += u64::from(took <= *bound);
        }
    }
}

/// A name, its kind, its help and its value.
type Family = (&'static str, &'static str, &'static str, fn(&ProcedureMetrics) -> u64);

const FAMILIES: [Family; 6] = [
    ("rpc_calls_total", "counter", "Calls that arrived.", |of| of.calls),
    ("rpc_errors_total", "counter", "Calls that failed, or whose arguments did not fit.", |of| of.errors),
    ("rpc_refusals_total", "counter", "Calls that the server was too busy to run.", |of| of.refusals),
    ("rpc_abandoned_total", "counter", "Calls given up before they started.", |of| of.abandoned),
    ("rpc_queued_calls", "gauge", "Calls that wait for a thread.", |of| of.queued),
    ("rpc_running_calls", "gauge", "Calls that have started and have no reply yet.", |of| of.running),
];

/// The only label is the procedure's number, so no peer's text is in it.
pub fn prometheus_text(procedures: &[ProcedureMetrics], unknown_calls: u64) -> String {
    let (mut page, label) =
        (Page::default(), |of: &ProcedureMetrics| format!("procedure=\"{:#x}\"", of.procedure));
    for (name, kind, help, value) in FAMILIES {
        page.family(name, kind, help);
        for of in procedures {
            page.sample(&label(of), &value(of));
        }
    }
    page.family("rpc_call_seconds", "histogram", "Time from a call's arrival to its handler's reply.");
    for of in procedures {
        page.histogram(&label(of), &of.time_buckets, of.time_total, of.time_count);
    }
    page.family("rpc_unknown_calls_total", "counter", "Calls to procedures that are not registered.");
    page.sample("", &unknown_calls);
    page.text
}
