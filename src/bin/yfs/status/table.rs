//! The listing for people.

use std::io::{self, Write};

use console::measure_text_width;
use yfs::lock::{LockStatus, Mode, Party, PartyKind, Query};

use super::Format;
use super::cycles::{Cycle, Step};
use crate::text;

const HEADINGS: [&str; 8] = ["LOCK", "STATE", "MODE", "AGE", "TOKEN", "HOST", "PID", "LABEL"];
/// A longer cell pushes its own row out of line, rather than widening every row.
const MAX_COLUMN_WIDTH: usize = 48;

type Row = [String; HEADINGS.len()];

pub struct Table {
    /// They only grow, since earlier pages are printed already.
    widths: [usize; HEADINGS.len()],
    /// What to say if no row comes; `None` once one has.
    if_empty: Option<String>,
}

impl Table {
    pub fn new(query: &Query) -> Self {
        let if_empty = match (&query.name, query.contended) {
            (None, false) => "no locks are held".into(),
            (None, true) => "nobody is waiting".into(),
            (Some(name), false) => format!("{name} is free"),
            (Some(name), true) => format!("nobody is waiting for {name}"),
        };
        Self { widths: Default::default(), if_empty: Some(if_empty) }
    }
}

impl Format for Table {
    fn page(&mut self, locks: &[LockStatus], out: &mut dyn Write) -> io::Result<()> {
        let headings = self.if_empty.take().map(|_| HEADINGS.map(String::from));
        let rows: Vec<_> = headings.into_iter().chain(locks.iter().flat_map(rows)).collect();
        for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
            self.widths[column] = self.widths[column].max(measure_text_width(cell).min(MAX_COLUMN_WIDTH));
        }
        for row in &rows {
            let mut line = String::new();
            for (cell, width) in row.iter().zip(self.widths) {
                line += cell;
                line.extend(std::iter::repeat_n(' ', width.saturating_sub(measure_text_width(cell)) + 2));
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }

    fn end(&mut self, cycles: &[Cycle], out: &mut dyn Write) -> io::Result<()> {
        if let Some(message) = &self.if_empty {
            writeln!(out, "{message}")?;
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
        _ => "held",
    };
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
        mode(party.mode).into(),
        text::age(party.age),
        or_dash(party.token.to_string()),
        or_dash(text::host(party)),
        or_dash(party.pid.to_string()),
        (text::inert(&party.label) + note).trim_start().into(),
    ]
}

pub fn mode(mode: Mode) -> &'static str {
    match mode {
        Mode::Exclusive => "exclusive",
        Mode::Shared => "shared",
    }
}
