//! Names and times from the command line, and clients as a person reads them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use yfs::lock::{LockStatus, MAX_NAME_BYTES, Mode, Name, Party, PartyKind};

use crate::failure::{Failure, Status};

pub fn lock_name(argument: &OsStr) -> Result<Name, Failure> {
    match argument.len() {
        1..=MAX_NAME_BYTES => Ok(argument.as_bytes().into()),
        length => Err(Status::Usage
            .because(format!("a lock name takes 1 to {MAX_NAME_BYTES} bytes, and this one has {length}"))),
    }
}

pub fn time(argument: &str) -> Result<Duration, &'static str> {
    let seconds = argument.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or(humantime::parse_duration(argument).ok());
    time.ok_or("give a number of seconds, such as 10 or 0.5, or a time, such as 30s, 5m or 1h30m")
}

/// Such as `0,2`.
pub fn list(numbers: &[u32]) -> String {
    numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

pub fn client_id(id: u64) -> String {
    format!("{id:016x}")
}

pub fn parse_client_id(argument: &str) -> Result<u64, &'static str> {
    // All the digits, so that a pid or half an id does not pass for one.
    let id =
        u64::from_str_radix(argument, 16).ok().filter(|&id| client_id(id).eq_ignore_ascii_case(argument));
    id.ok_or("give a client's id: the 16 hexadecimal digits that `yfs status --clients` shows")
}

pub fn mode(mode: Mode) -> &'static str {
    match mode {
        Mode::Exclusive => "exclusive",
        Mode::Shared => "shared",
    }
}

/// When a wait ends, by this machine's clock, such as `2026-03-01T04:05:06Z`.
pub fn time_after(remaining: Duration) -> String {
    // The formatter panics past the year 9999, and the duration is a server's word.
    let remaining = remaining.min(Duration::from_secs(u32::MAX.into()));
    humantime::format_rfc3339_seconds(SystemTime::now() + remaining).to_string()
}

/// Any bytes, escaped as lock names are, so that they do nothing in a terminal.
pub fn inert(bytes: &[u8]) -> String {
    Name::from(bytes).to_string()
}

/// The two largest units: `0s`, `59s`, `3m07s`, `2h05m`, `4d01h`.
pub fn age(age: Duration) -> String {
    let seconds = age.as_secs();
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m{:02}s", seconds % 60),
        3600..86_400 => format!("{hours}h{:02}m", minutes % 60),
        _ => format!("{days}d{:02}h", hours % 24),
    }
}

/// A classic client gives no host name, so its address stands in.
pub fn host(party: &Party) -> String {
    inert(if party.host.is_empty() { party.address.as_bytes() } else { &party.host })
}

/// Such as `pid 4242 on web1 (backup.sh)`.
pub fn who(party: &Party) -> String {
    let mut text = match party.pid {
        0 => format!("a client at {}", host(party)),
        pid => format!("pid {pid} on {}", host(party)),
    };
    if !party.label.is_empty() {
        text += &format!(" ({})", inert(&party.label));
    }
    text
}

/// Such as `held by pid 4242 on web1 (backup.sh) for 3m07s, and by 2 more`.
pub fn held_by(lock: &LockStatus) -> Option<String> {
    let first = lock.holders.first()?;
    let mut text = match first.kind {
        PartyKind::MinimumHold => format!("under a minimum hold for {} more", age(first.minimum_left)),
        _ => format!("held by {} for {}", who(first), age(first.age)),
    };
    if lock.holder_count > 1 {
        text += &format!(", and by {} more", lock.holder_count - 1);
    }
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_shows_its_two_largest_units() {
        let ages = [0, 59, 60, 3599, 3600, 86_399, 90_000].map(|seconds| age(Duration::from_secs(seconds)));
        assert_eq!(ages, ["0s", "59s", "1m00s", "59m59s", "1h00m", "23h59m", "1d01h"]);
    }
}
