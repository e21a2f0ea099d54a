//! The listing for programs: one object with `locks` and `cycles`, on one line of printable ASCII.

use std::io::{self, Write};

use serde_json::{Value, json};
use yfs::lock::{AwaitedClient, Condition, LockStatus, Party, PartyKind, Recovery};

use super::Listing;
use super::cycles::{Cycle, Step};
use crate::text;

const OPENING: &str = r#"{"locks":["#;

#[derive(Default)]
pub struct Json {
    opened: bool,
}

impl Listing for Json {
    fn page(&mut self, locks: &[LockStatus], out: &mut dyn Write) -> io::Result<()> {
        for lock in locks {
            let separator = if std::mem::replace(&mut self.opened, true) { "," } else { OPENING };
            write!(out, "{separator}{}", ascii(&lock_object(lock)))?;
        }
        Ok(())
    }

    fn end(&mut self, condition: &Condition, cycles: &[Cycle], out: &mut dyn Write) -> io::Result<()> {
        let cycles = cycles.iter().map(|cycle| cycle.iter().map(step_object).collect::<Value>()).collect();
        write!(out, r#"{}],"cycles":{}"#, if self.opened { "" } else { OPENING }, ascii(&cycles))?;
        if let Some(recovery) = &condition.recovery {
            write!(out, r#","recovery":{}"#, ascii(&recovery_object(recovery)))?;
        }
        if let Some(cause) = &condition.store_failure {
            write!(out, r#","store_failure":{}"#, ascii(&json!(cause)))?;
        }
        writeln!(out, "}}")
    }
}

fn recovery_object(recovery: &Recovery) -> Value {
    json!({
        "remaining_seconds": recovery.remaining.as_secs_f64(),
        "until": text::time_after(recovery.remaining),
        "awaited": recovery.awaited.iter().map(awaited_object).collect::<Value>(),
        "awaited_count": recovery.awaited_count,
    })
}

fn awaited_object(awaited: &AwaitedClient) -> Value {
    let mut object = json!({
        "client": text::client_id(awaited.client),
        "pid": (awaited.pid != 0).then_some(awaited.pid),
        "remaining_seconds": awaited.remaining.as_secs_f64(),
    });
    set_bytes(&mut object, "host", &awaited.host);
    set_bytes(&mut object, "label", &awaited.label);
    object
}

fn lock_object(lock: &LockStatus) -> Value {
    let mut object = json!({
        "holders": lock.holders.iter().map(party_object).collect::<Value>(),
        "holder_count": lock.holder_count,
        "waiters": lock.waiters.iter().map(party_object).collect::<Value>(),
        "waiter_count": lock.waiter_count,
    });
    set_bytes(&mut object, "name", lock.name.as_bytes());
    object
}

fn party_object(party: &Party) -> Value {
    let kind = match party.kind {
        PartyKind::Leased => "leased",
        PartyKind::Unleased => "unleased",
        PartyKind::Classic => "classic",
        PartyKind::BeforeRestart => "before_restart",
        PartyKind::MinimumHold => "minimum_hold",
        _ => "unknown",
    };
    let mut object = json!({
        // Strings, because many readers of JSON round numbers past 2^53.
        "client": text::client_id(party.client),
        "token": (party.token != 0).then(|| party.token.to_string()),
        "kind": kind,
        "address": party.address,
        "pid": (party.pid != 0).then_some(party.pid),
        "mode": text::mode(party.mode),
        "age_seconds": party.age.as_secs_f64(),
        "cached": party.cached,
        "breaking": party.breaking,
    });
    set_bytes(&mut object, "host", &party.host);
    set_bytes(&mut object, "label", &party.label);
    if party.slot_count > 0 {
        (object["mode"], object["slot_count"]) = (json!("slots"), json!(party.slot_count));
        (object["take"], object["slots"]) = (json!(party.take), json!(party.slots));
    }
    if !party.value.is_empty() {
        set_bytes(&mut object, "value", &party.value);
    }
    if !party.minimum_left.is_zero() {
        object["minimum_left_seconds"] = party.minimum_left.as_secs_f64().into();
    }
    if party.upgrading {
        object["upgrading"] = true.into();
    }
    object
}

fn step_object(Step { waiter, lock, holder }: &Step) -> Value {
    let mut object = json!({ "waiter": party_object(waiter), "holder": party_object(holder) });
    set_bytes(&mut object, "lock", lock.as_bytes());
    object
}

/// JSON holds only Unicode, so other bytes also go into `KEY_hex`.
fn set_bytes(object: &mut Value, key: &str, bytes: &[u8]) {
    object[key] = String::from_utf8_lossy(bytes).into();
    if str::from_utf8(bytes).is_err() {
        object[format!("{key}_hex")] = hex::encode(bytes).into();
    }
}

/// JSON lets DEL, C1 controls and bidirectional overrides through, and a terminal acts on them.
fn ascii(value: &Value) -> String {
    let mut text = String::new();
    for unit in value.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => text.push(byte.into()),
            _ => text += &format!("\\u{unit:04x}"),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_bytes_print_as_plain_ascii_and_read_back(
            bytes in prop_oneof![any::<Vec<u8>>(), any::<Vec<char>>().prop_map(|text| String::from_iter(text).into())]
        ) {
            let mut object = json!({});
            set_bytes(&mut object, "name", &bytes);
            let printed = ascii(&object);
            prop_assert!(printed.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
            let read: Value = serde_json::from_str(&printed)?;
            match read["name_hex"].as_str() {
                Some(exact) => prop_assert_eq!(hex::decode(exact)?, bytes),
                None => prop_assert_eq!(read["name"].as_str().unwrap().as_bytes(), bytes),
            }
        }
    }
}
