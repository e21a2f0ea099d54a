//! `yfs status`.

mod cycles;
mod json;
mod table;

use std::ffi::OsString;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::thread;
use std::time::Duration;

use clap::Args;
use console::{Term, truncate_str};
use yfs::lock::{Client, Condition, LockStatus, Query};

use self::cycles::{Cycle, cycles_among};
use self::json::Json;
use self::table::StatusTable;
use crate::connection;
use crate::failure::{Failure, OTHER_STATUSES, say};
use crate::text;

const AFTER_HELP: &str = "\
Examples:
  yfs status
  yfs status --watch --contended
  yfs status --json backup | jq '.locks[].holders[].host'

Exit status:
  0   the status was shown, whether or not anything is held";

/// Keeps `--watch=0` from flooding the server.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// Holders and waiters that are searched for cycles: about 100 MB.
const MAX_PARTIES: usize = 400_000;

#[derive(Args)]
#[command(after_help = [AFTER_HELP, OTHER_STATUSES].concat())]
pub struct StatusArguments {
    /// Show only this lock
    name: Option<OsString>,

    /// Show only locks whose names start with this
    #[arg(long, conflicts_with = "name")]
    prefix: Option<OsString>,

    /// Show only locks that have waiters
    #[arg(long)]
    contended: bool,

    /// Add a column with each client's id, which `yfs evict` takes
    #[arg(long)]
    clients: bool,

    /// Print one JSON object, on one line
    #[arg(long)]
    json: bool,

    /// Show it again every second, or at this interval, until interrupted
    #[arg(long, value_name = "SECONDS", value_parser = text::time)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    watch: Option<Duration>,
}

/// Prints the locks as they arrive, so that only one page is ever in memory.
trait Listing {
    fn page(&mut self, locks: &[LockStatus], out: &mut dyn Write) -> io::Result<()>;
    fn end(&mut self, condition: &Condition, cycles: &[Cycle], out: &mut dyn Write) -> io::Result<()>;
}

enum Interruption {
    Server(yfs::Error),
    Output(io::Error),
}

impl From<yfs::Error> for Interruption {
    fn from(error: yfs::Error) -> Self {
        Self::Server(error)
    }
}

impl From<io::Error> for Interruption {
    fn from(error: io::Error) -> Self {
        Self::Output(error)
    }
}

impl StatusArguments {
    pub fn run(&self, address: &str) -> Result<(), Failure> {
        let name = self.name.as_deref().map(text::lock_name).transpose()?;
        let client = Client::connect(address)?;
        let mut query = Query::default();
        (query.name, query.contended) = (name, self.contended);
        query.prefix = self.prefix.as_ref().map(|prefix| prefix.as_encoded_bytes().into());
        let redraws = self.watch.is_some() && !self.json && io::stdout().is_terminal();
        loop {
            let shown =
                if redraws { redraw(&client, &query, self.clients) } else { self.print(&client, &query) };
            match shown {
                Ok(()) => {}
                Err(Interruption::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
                    return Ok(());
                }
                Err(Interruption::Output(error)) => return Err(error.into()),
                // A watch goes on through a restart of the server.
                Err(Interruption::Server(error)) if self.watch.is_some() => {
                    // The last table must not pass for the present one.
                    if redraws {
                        Term::stdout().clear_screen()?;
                    }
                    say(Failure::from(error));
                }
                Err(Interruption::Server(error)) => return Err(error.into()),
            }
            let Some(interval) = self.watch else { return Ok(()) };
            thread::sleep(interval.max(MIN_INTERVAL));
        }
    }

    fn print(&self, client: &Client, query: &Query) -> Result<(), Interruption> {
        // Asked first, so that a list which recovery left incomplete never passes for the whole.
        let condition = connection::condition(client)?;
        let mut out = BufWriter::new(io::stdout().lock());
        let format: &mut dyn Listing =
            if self.json { &mut Json::default() } else { &mut StatusTable::new(query, self.clients) };
        let mut contended = false;
        for (index, page) in pages(client, query).enumerate() {
            // Ends a line that the failure cuts short, for the sake of a watch's next one.
            if page.is_err() && index > 0 {
                writeln!(out)?;
            }
            let page = page?;
            contended |= page.iter().any(|lock| lock.waiter_count > 0);
            format.page(&page, &mut out)?;
        }
        let cycles = if contended { find_cycles(client, query) } else { Ok(Vec::new()) };
        if cycles.is_err() {
            writeln!(out)?;
        }
        format.end(&condition, &cycles?, &mut out)?;
        if self.watch.is_some() && !self.json {
            writeln!(out)?;
        }
        Ok(out.flush()?)
    }
}

/// Fills the terminal with as much as fits, fetching no more than that.
fn redraw(client: &Client, query: &Query, shows_clients: bool) -> Result<(), Interruption> {
    let (height, width) = Term::stdout().size();
    let height = usize::from(height).saturating_sub(2);
    let condition = connection::condition(client)?;
    let mut table = StatusTable::new(query, shows_clients);
    let (mut rows, mut notes) = (Vec::new(), Vec::new());
    let mut room = height;
    for page in pages(client, query) {
        let page = page?;
        table.page(&page[..room.min(page.len())], &mut rows)?;
        room = room.saturating_sub(page.len());
        if room == 0 {
            break;
        }
    }
    table.end(&condition, &find_cycles(client, query)?, &mut notes)?;

    let (rows, notes) = (String::from_utf8_lossy(&rows), String::from_utf8_lossy(&notes));
    let notes: Vec<_> = notes.lines().take(height / 2).collect();
    let mut lines: Vec<_> = rows.lines().collect();
    if lines.len() + notes.len() > height {
        lines.truncate(height - notes.len());
        lines.push("... and more; try --contended or a lock's name");
    }
    // Home, each line cleared to its end, then the rest of the screen: nothing flickers.
    let mut frame = String::from("\x1b[H");
    for line in lines.iter().chain(&notes) {
        frame += &format!("{}\x1b[K\n", truncate_str(line, usize::from(width).saturating_sub(1), ">"));
    }
    let mut out = io::stdout().lock();
    write!(out, "{frame}\x1b[J")?;
    Ok(out.flush()?)
}

/// One short call for each page, so that the server serves others in between.
fn pages(client: &Client, query: &Query) -> impl Iterator<Item = yfs::Result<Vec<LockStatus>>> {
    let mut next = Some(query.clone());
    std::iter::from_fn(move || {
        let mut query = next.take()?;
        let page = client.status(&query);
        if let Ok(locks) = &page {
            query.after = Some(locks.last()?.name.clone());
            next = query.name.is_none().then_some(query);
        }
        Some(page)
    })
}

/// A cycle runs through other locks too, so it takes a look at all that have waiters.
fn find_cycles(client: &Client, query: &Query) -> yfs::Result<Vec<Cycle>> {
    let (mut locks, mut parties) = (Vec::new(), 0);
    let mut queued = Query::default();
    queued.contended = true;
    for page in pages(client, &queued) {
        let page = page?;
        parties += page.iter().map(|lock| lock.holders.len() + lock.waiters.len()).sum::<usize>();
        locks.extend(page);
        if parties >= MAX_PARTIES {
            say("too many clients wait to search them all for cycles");
            break;
        }
    }
    let mut cycles = cycles_among(&locks, query.name.as_ref());
    if let Some(prefix) = &query.prefix {
        cycles.retain(|cycle| cycle.iter().any(|step| step.lock.as_bytes().starts_with(prefix.as_bytes())));
    }
    Ok(cycles)
}
