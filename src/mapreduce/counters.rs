//! The counters that commands raise with `reporter:counter:GROUP,NAME,AMOUNT` lines.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::errors::cannot;
use super::limits::{MAX_COUNTER_NAME_BYTES, MAX_COUNTERS};
use crate::Result;
use crate::rpc::{Encode, Reader};

/// By `GROUP,NAME`.
#[derive(Default)]
pub struct Counters(BTreeMap<String, i64>);

impl Counters {
    /// Takes `GROUP,NAME,AMOUNT`, unless it is malformed or past a limit.
    pub fn count(&mut self, text: &[u8]) -> bool {
        let text = String::from_utf8_lossy(text.trim_ascii());
        let Some((name, amount)) = text.rsplit_once(',') else { return false };
        let is_name = name.contains(',') && name.len() <= MAX_COUNTER_NAME_BYTES;
        is_name && amount.trim().parse().is_ok_and(|amount| self.add(name, amount))
    }

    fn add(&mut self, name: &str, amount: i64) -> bool {
        if let Some(total) = self.0.get_mut(name) {
            *total = total.saturating_add(amount);
        } else if self.0.len() < MAX_COUNTERS {
            self.0.insert(name.to_owned(), amount);
        } else {
            return false;
        }
        true
    }

    /// Writes no file if there are none.
    pub fn save(&self, path: &Path) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut bytes = Vec::new();
        self.0.encode(&mut bytes);
        fs::write(path, bytes).map_err(cannot("write", path))
    }

    /// Logs the sums over the files in `folder`.
    pub fn log_totals(folder: &Path) -> Result<()> {
        let (mut totals, mut complete) = (Self::default(), true);
        for entry in fs::read_dir(folder).map_err(cannot("read", folder))? {
            let path = entry.map_err(cannot("read", folder))?.path();
            let bytes = fs::read(&path).map_err(cannot("read", &path))?;
            for (name, amount) in Reader::new(&bytes).read_last::<BTreeMap<String, i64>>()? {
                complete &= totals.add(&name, amount);
            }
        }
        for (name, total) in totals.0 {
            log::info!("counter {} = {total}", name.escape_debug());
        }
        if !complete {
            log::warn!("only {MAX_COUNTERS} counters are shown");
        }
        Ok(())
    }
}
