//! The pages behind `--metrics`. No lock name or label appears in them.

use std::time::SystemTime;

use yfs::lock::Metrics;
use yfs::prometheus::Page;

use crate::http::Response;

const OK: &str = "200 OK";
const UNAVAILABLE: &str = "503 Service Unavailable";

/// `read` gives `None` when the server does not answer.
pub fn answer(path: &str, read: impl FnOnce() -> Option<Metrics>) -> Response {
    if !["/metrics", "/health", "/ready"].contains(&path) {
        return ("404 Not Found", "try /metrics, /health or /ready\n".into());
    }
    let Some(metrics) = read() else { return (UNAVAILABLE, "not serving\n".into()) };
    if path == "/metrics" {
        return (OK, exposition(&metrics));
    }
    let state = match metrics {
        Metrics { active: false, store_failing: true, .. } => "standby, store failing",
        Metrics { active: false, .. } => "standby",
        Metrics { store_failing: true, .. } => "store failing",
        Metrics { recovering: true, .. } => "recovering",
        _ => "ok",
    };
    // A restart mends none of these, and holders must reach the active server to reclaim and renew.
    (if path == "/health" || metrics.active { OK } else { UNAVAILABLE }, format!("{state}\n"))
}

fn exposition(metrics: &Metrics) -> String {
    let counters = [
        ("grants_total", "Acquires granted.", metrics.grants),
        ("waits_total", "Acquires that had to queue.", metrics.waits),
        ("expiries_total", "Sessions whose lease ran out or whose process died.", metrics.expiries),
        ("breaks_total", "Holds broken by an operator, or at their at_most limit.", metrics.breaks),
        ("upgrades_total", "Shared holds that became exclusive.", metrics.upgrades),
        ("downgrades_total", "Exclusive holds that became shared.", metrics.downgrades),
        ("deadlocks_total", "Acquires failed to end a deadlock.", metrics.deadlocks),
        ("duplicates_total", "Repeated requests that were not run again.", metrics.duplicates),
    ];
    let gauges = [
        ("connections", "Open client connections.", metrics.connections),
        ("sessions", "Client sessions.", metrics.sessions),
        ("held_locks", "Locks held now.", metrics.held_locks),
        ("held_slots", "Slots held now.", metrics.held_slots),
        ("minimum_holds", "Minimum holds that have yet to run out.", metrics.minimum_holds),
        ("watchers", "Watchers waiting for a change of leader.", metrics.watchers),
        ("waiters", "Acquires queued now.", metrics.waiters),
        ("active", "1 unless this server is a standby.", metrics.active.into()),
        ("recovering", "1 while holders reclaim their locks after a restart.", metrics.recovering.into()),
        ("store_failing", "1 while the state store cannot be used.", metrics.store_failing.into()),
    ];
    let mut page = Page::default();
    for (kind, rows) in [("counter", &counters[..]), ("gauge", &gauges[..])] {
        for (name, help, value) in rows {
            page.family(name, kind, help);
            page.sample("", value);
        }
    }
    if let Some(expires) = metrics.certificate_expires {
        let seconds =
            |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        let left = i128::from(seconds(expires)) - i128::from(seconds(SystemTime::now()));
        page.family("certificate_expiry_seconds", "gauge", "Time until the server's certificate expires.");
        page.sample("", &left);
    }
    page.family("wait_seconds", "histogram", "Time from queueing to grant.");
    page.histogram("", &metrics.wait_time_buckets, metrics.wait_time_total, metrics.wait_time_count);
    page.text
}
