//! The listing for people.

use std::io::{self, Write};

use console::measure_text_width;
use yfs::lock::{Condition, LockStatus, Party, PartyKind, Query, Recovery};

use super::Listing;
use super::cycles::{Cycle, Step};
use crate::text;

const HEADINGS: [&str; 9] = ["LOCK", "STATE", "MODE", "AGE", "TOKEN", "HOST", "PID", "CLIENT", "LABEL"];
/// Shown only on request, since scripts count the columns.
const CLIENT_COLUMN: usize = 7;
/// A longer cell pushes its own row out of line, rather than widening every row.
const MAX_COLUMN_WIDTH: usize = 48;

type Row = [String; HEADINGS.len()];

pub struct StatusTable {
    /// They only grow, since earlier pages are printed already.
    widths: [usize; HEADINGS.len()],
    /// What to say if no row comes; `None` once one has.
    if_empty: Option<String>,
    shows_clients: bool,
}

impl StatusTable {
    pub fn new(query: &Query, shows_clients: bool) -> Self {
        let under = query.prefix.as_ref().map(|prefix| format!(" under {prefix}")).unwrap_or_default();
        let if_empty = match (&query.name, query.contended) {
            (None, false) => format!("no locks are held{under}"),
            (None, true) => format!("nobody is waiting{under}"),
            (Some(name), false) => format!("{name} is free"),
            (Some(name), true) => format!("nobody is waiting for {name}"),
        };
        Self { widths: Default::default(), if_empty: Some(if_empty), shows_clients }
    }
}

impl Listing for StatusTable {
    fn page(&mut self, locks: &[LockStatus], out: &mut dyn Write) -> io::Result<()> {
        let headings = self.if_empty.take().map(|_| HEADINGS.map(String::from));
        let rows: Vec<_> = headings.into_iter().chain(locks.iter().flat_map(rows)).collect();
        for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
            self.widths[column] = self.widths[column].max(measure_text_width(cell).min(MAX_COLUMN_WIDTH));
        }
        for row in &rows {
            let mut line = String::new();
            for (column, (cell, width)) in row.iter().zip(self.widths).enumerate() {
                if column == CLIENT_COLUMN && !self.shows_clients {
                    continue;
                }
                line += cell;
                line.extend(std::iter::repeat_n(' ', width.saturating_sub(measure_text_width(cell)) + 2));
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }

    fn end(&mut self, condition: &Condition, cycles: &[Cycle], out: &mut dyn Write) -> io::Result<()> {
        match &self.if_empty {
            // An awaited client may hold any lock, so none can be called free.
            Some(_) if condition.recovery.is_some() => writeln!(out, "nothing to list yet")?,
            Some(message) => writeln!(out, "{message}")?,
            None => {}
        }
        if let Some(cause) = &condition.store_failure {
            writeln!(out, "\nThe server's store is failing: {}", text::inert(cause.as_bytes()))?;
        }
        if let Some(recovery) = &condition.recovery {
            write_recovery(recovery, out)?;
        }
        for cycle in cycles {
            writeln!(out, "\nDeadlock? These clients wait for each other in a cycle:")?;
            for Step { waiter, lock, holder } in cycle {
                writeln!(out, "  {} waits for {lock}, held by {}", text::who(waiter), text::who(holder))?;
            }
        }
        Ok(())
    }
}

fn write_recovery(recovery: &Recovery, out: &mut dyn Write) -> io::Result<()> {
    let (until, remaining) = (text::time_after(recovery.remaining), text::age(recovery.remaining));
    writeln!(out, "\nThe server is recovering, until {until} at the latest ({remaining} more).")?;
    if recovery.awaited.is_empty() {
        return writeln!(out, "It grants nothing meanwhile. Clients awaited: {}.", recovery.awaited_count);
    }
    writeln!(out, "It grants nothing while it waits for these clients; `yfs evict` skips a dead one:")?;
    for awaited in &recovery.awaited {
        writeln!(out, "  {awaited}, for up to {}", text::age(awaited.remaining))?;
    }
    let unlisted = recovery.awaited_count.saturating_sub(recovery.awaited.len() as u64);
    if unlisted > 0 {
        writeln!(out, "  and {unlisted} more")?;
    }
    Ok(())
}

fn rows(lock: &LockStatus) -> Vec<Row> {
    let mut rows = Vec::new();
    for (parties, count, holds) in
        [(&lock.holders, lock.holder_count, true), (&lock.waiters, lock.waiter_count, false)]
    {
        rows.extend(parties.iter().map(|party| row(lock, party, holds)));
        let unlisted = (count as usize).saturating_sub(parties.len());
        if unlisted > 0 {
            let mut row = Row::default();
            row[0] = lock.name.to_string();
            row[1] = format!("+{unlisted} {}", if holds { "holding" } else { "waiting" });
            rows.push(row);
        }
    }
    rows
}

fn row(lock: &LockStatus, party: &Party, holds: bool) -> Row {
    let state = match party {
        _ if !holds => "waiting",
        Party { breaking: true, .. } => "breaking",
        Party { cached: true, .. } => "cached",
        Party { kind: PartyKind::MinimumHold, .. } => "minimum",
        _ => "held",
    };
    let mode = match party {
        Party { upgrading: true, .. } => "upgrade".into(),
        Party { slot_count: 0, .. } => text::mode(party.mode).into(),
        _ if holds => format!("slot:{}/{}", text::list(&party.slots), party.slot_count),
        _ => format!("take:{}/{}", party.take, party.slot_count),
    };
    let mut label = text::inert(&party.label);
    if !party.value.is_empty() {
        label += &format!(" [value {}]", text::inert(&party.value));
    }
    if !party.minimum_left.is_zero() {
        label += &format!(" [minimum hold for {} more]", text::age(party.minimum_left));
    }
    let note = match party.kind {
        PartyKind::Unleased => " [no lease]",
        PartyKind::Classic => " [classic client]",
        PartyKind::BeforeRestart => " [from before the restart]",
        _ => "",
    };
    let or_dash = |text: String| if text.is_empty() || text == "0" { "-".into() } else { text };
    [
        lock.name.to_string(),
        state.into(),
        mode,
        text::age(party.age),
        or_dash(party.token.to_string()),
        or_dash(text::host(party)),
        or_dash(party.pid.to_string()),
        text::client_id(party.client),
        (label + note).trim_start().into(),
    ]
}
