//! `yfs mr`: the progress bar, warnings and closing summary, all on standard error.

use std::io::Write;

use indicatif::{ProgressBar, ProgressStyle};
use yfs::Result;
use yfs::mapreduce::Progress;

#[derive(Clone)]
pub struct JobDisplay {
    /// Draws only on a terminal.
    bar: ProgressBar,
    quiet: bool,
}

impl JobDisplay {
    pub fn start(quiet: bool) -> Self {
        let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
        let style = ProgressStyle::with_template("{msg:6} {wide_bar} {pos}/{len} tasks {elapsed}");
        let display = Self { bar: bar.with_style(style.expect("the template is valid")), quiet };
        if !quiet {
            let display = display.clone();
            yfs::logger::install(log::LevelFilter::Info, move |record| {
                // Below warnings, only what a job says of itself: its counters.
                if record.level() <= log::Level::Warn || record.target().starts_with("yfs::mapreduce") {
                    display.say(*record.args());
                }
            });
        }
        display
    }

    pub fn show(&self, progress: &Progress) {
        self.bar.update(|state| {
            state.set_len(progress.maps + progress.reduces);
            state.set_pos(progress.finished);
        });
        let is_reducing = progress.reduces > 0 && progress.finished >= progress.maps;
        self.bar.set_message(if is_reducing { "reduce" } else { "map" });
    }

    pub fn finish(&self, outcome: Result<Progress>) -> Result<()> {
        self.bar.finish_and_clear();
        let Progress { maps, reduces, reused, retries, map_records, output_records, .. } = outcome?;
        let seconds = self.bar.elapsed().as_secs_f64();
        self.say(format_args!(
            "done in {seconds:.2} s: {maps} map and {reduces} reduce tasks, {reused} reused, \
             {retries} retried; {map_records} records mapped, {output_records} written"
        ));
        Ok(())
    }

    fn say(&self, message: std::fmt::Arguments) {
        if !self.quiet {
            // A closed standard error is no reason to lose the job.
            let line = format!("yfs: {message}\n");
            let _ = self.bar.suspend(|| std::io::stderr().write_all(line.as_bytes()));
        }
    }
}
