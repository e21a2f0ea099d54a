//! Lists a job's input files: in the order given, within a folder by name, and each file once.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use walkdir::os::unix::FileTypeExt;
use walkdir::{DirEntry, WalkDir};

use super::hadoop::{self, Signs};
use super::notice::OneWarning;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::job::{Job, output_number};
use crate::mapreduce::limits::MAX_SPLITS;
use crate::{ErrorKind, Result};

pub const STANDARD_INPUT: &str = "-";

pub struct FoundFile {
    /// As the user typed it.
    pub name: PathBuf,
    /// Without links. A pipe has none.
    pub path: Option<PathBuf>,
}

pub fn find_files(job: &Job) -> Result<Vec<FoundFile>> {
    let pattern = |text: &String| {
        Pattern::new(text)
            .map_err(|cause| ErrorKind::Invalid.because(format!("include cannot be {text:?}: {cause}")))
    };
    let mut finder = Finder {
        include: job.include.iter().map(pattern).collect::<Result<_>>()?,
        output: job.output.canonicalize().ok(),
        ..Finder::default()
    };
    let inputs = finder.undo_wildcards(&job.inputs);
    if let Some(input) = inputs.iter().find(|input| input.iter().any(|part| part == "_temporary")) {
        log::warn!("{input:?} is read, though _temporary holds the unfinished output of Hadoop or Spark");
    }
    let mut has_standard_input = false;
    for &input in &inputs {
        if input.as_os_str() != STANDARD_INPUT {
            finder.walk(input)?;
        } else if !has_standard_input {
            has_standard_input = true;
            finder.found.push(Some(FoundFile { name: input.into(), path: None }));
        }
    }
    finder.skipped.log();
    finder.hard_links.log();
    if finder.found.is_empty() {
        let others = if job.inputs.len() > 1 { " or the other inputs" } else { "" };
        let cause = match &job.include[..] {
            [] => "; hidden files and the bookkeeping of Hadoop and Spark are left out".to_owned(),
            globs => format!(" matches --include {globs:?}"),
        };
        let reason = format!("the job has no input: no file in {:?}{others}{cause}", job.inputs[0]);
        return Err(ErrorKind::Invalid.because(reason));
    }
    Ok(finder.found.into_iter().flatten().collect())
}

/// The name under which a file is read.
struct Chosen {
    /// In `Finder::found`.
    place: usize,
    /// How many of the name's last parts are those of the file's real path. A link has fewer.
    directness: usize,
}

#[derive(Default)]
struct Finder {
    include: Vec<Pattern>,
    output: Option<PathBuf>,
    /// None where a more direct name of the same file came later.
    found: Vec<Option<FoundFile>>,
    /// By device and inode.
    chosen: HashMap<(u64, u64), Chosen>,
    /// The last file's folder: as named, absolute, and without links. Most files share it.
    folder: Option<[PathBuf; 3]>,
    /// Of each folder that has a name which Hadoop or Spark would skip.
    signs: HashMap<PathBuf, Signs>,
    skipped: OneWarning,
    hard_links: OneWarning,
}

impl Finder {
    fn walk(&mut self, input: &Path) -> Result<()> {
        let walk = WalkDir::new(input).follow_links(true);
        let mut walk =
            walk.sort_by(|a, b| rank(last_part(a.path())).cmp(&rank(last_part(b.path())))).into_iter();
        while let Some(entry) = walk.next() {
            match entry {
                Ok(entry) if entry.file_type().is_dir() => {
                    let is_output =
                        || self.output.is_some() && entry.path().canonicalize().ok() == self.output;
                    if entry.depth() > 0 && (is_output() || self.leaves_out(entry.path())) {
                        walk.skip_current_dir();
                    }
                }
                Ok(entry) => {
                    let path = entry.path();
                    if entry.depth() == 0 || (self.includes(input, path) && !self.leaves_out(path)) {
                        self.add(entry)?;
                    }
                }
                Err(error) => {
                    let path = error.path().unwrap_or(input).to_owned();
                    // Links to nowhere, such as editors leave, fail before they are filtered.
                    let may_be_wanted = self.includes(input, &path) || path.is_dir();
                    if path == input || (may_be_wanted && !self.leaves_out(&path)) {
                        let cause =
                            error.into_io_error().unwrap_or_else(|| io::Error::other("a loop of links"));
                        return Err(cannot("read", &path)(cause));
                    }
                }
            }
        }
        Ok(())
    }

    /// A pattern with a slash is for the path below the input, and any other for the file's name.
    fn includes(&self, input: &Path, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches = |pattern: &Pattern| {
            let below = path.strip_prefix(input).unwrap_or(path).as_os_str();
            let subject = if pattern.as_str().contains('/') { below } else { last_part(path) };
            pattern.matches_with(&subject.to_string_lossy(), options)
        };
        self.include.is_empty() || self.include.iter().any(matches)
    }

    /// For an entry of a folder. It warns of one that may be the user's own.
    fn leaves_out(&mut self, path: &Path) -> bool {
        let name = last_part(path);
        let is_bookkeeping = hadoop::is_bookkeeping(name);
        if is_hidden(name) || !(is_bookkeeping || hadoop::is_skipped_there(name)) {
            return is_hidden(name);
        }
        let folder = parent(path);
        let signs = *self.signs.entry(folder.to_owned()).or_insert_with(|| Signs::of(folder));
        let is_hadoops = signs.has_bookkeeping || signs.has_data;
        if is_hadoops && !(is_bookkeeping && signs.has_data) {
            let advice = "to read it, name it as an input";
            self.skipped
                .add(format!("{path:?} is left out, as Hadoop and Spark do in their folders; {advice}"));
        }
        is_hadoops
    }

    fn add(&mut self, entry: DirEntry) -> Result<()> {
        let name = entry.path();
        // In a folder a pipe may have no writer, and opening it would wait for ever.
        let is_pipe = entry.file_type().is_fifo() && entry.depth() == 0;
        if !is_pipe && !entry.file_type().is_file() {
            let reason = "is not a regular file, nor a pipe that is named as an input";
            return Err(ErrorKind::Invalid.because(format!("{name:?} {reason}")));
        }
        if self.chosen.len() == MAX_SPLITS {
            return Err(ErrorKind::Limit.because(format!("{name:?} takes the job past {MAX_SPLITS} files")));
        }
        let unreadable = cannot("read", name);
        let [_, absolute, resolved] = self.folder_of(name).map_err(&unreadable)?;
        let full_name = absolute.join(entry.file_name());
        let path = if is_pipe {
            None
        } else if entry.path_is_symlink() || entry.depth() == 0 {
            Some(name.canonicalize().map_err(&unreadable)?)
        } else {
            Some(resolved.join(entry.file_name()))
        };
        let directness = match &path {
            Some(path) if path.as_os_str() == full_name => usize::MAX,
            Some(path) => path.iter().rev().zip(full_name.iter().rev()).take_while(|(a, b)| a == b).count(),
            None => 0,
        };
        let file = name.metadata().map_err(&unreadable)?;
        let identity = (file.dev(), file.ino());
        if let Some(earlier) = self.chosen.get(&identity) {
            let other = &mut self.found[earlier.place];
            // Unlike a symbolic link, it does not show, and may be a copy that was merged to save space.
            if let Some(other) = other.as_ref().filter(|other| other.path != path) {
                self.hard_links
                    .add(format!("{name:?} is the same file as {:?}, so it counts once", other.name));
            }
            if directness <= earlier.directness {
                return Ok(());
            }
            *other = None;
        }
        self.chosen.insert(identity, Chosen { place: self.found.len(), directness });
        self.found.push(Some(FoundFile { name: name.to_owned(), path }));
        Ok(())
    }

    fn folder_of(&mut self, name: &Path) -> io::Result<&[PathBuf; 3]> {
        let named = parent(name);
        let folder = match self.folder.take() {
            Some(last) if last[0].as_os_str() == named => last,
            _ => [named.to_owned(), std::path::absolute(named)?, named.canonicalize()?],
        };
        Ok(self.folder.insert(folder))
    }

    /// A shell's `out/*` has the same faults as a folder that is read by name, and is mended likewise.
    fn undo_wildcards<'a>(&mut self, inputs: &'a [PathBuf]) -> Vec<&'a Path> {
        let is_bookkeeping = |path: &Path| hadoop::is_bookkeeping(last_part(path));
        let has_other_input = inputs.iter().any(|path| !is_bookkeeping(path));
        let mut mended = Vec::new();
        for siblings in inputs.chunk_by(|a, b| a.parent() == b.parent()) {
            let mut siblings = Vec::from_iter(siblings.iter().map(PathBuf::as_path));
            let is_doubtful = |path: &Path| is_bookkeeping(path) || hadoop::is_skipped_there(last_part(path));
            if siblings.iter().any(|path| is_doubtful(path)) {
                let is_wildcard = is_whole_folder(&siblings);
                let is_entry = |path: &Path| is_wildcard || (has_other_input && is_bookkeeping(path));
                siblings.retain(|path| !(is_doubtful(path) && is_entry(path) && self.leaves_out(path)));
            }
            let number = |path: &Path| output_number(last_part(path));
            for run in siblings.chunk_by_mut(|a, b| number(a).is_some() && number(b).is_some()) {
                // Any other order was chosen.
                if number(run[0]) == Some(0) && run.is_sorted() {
                    run.sort_by_key(|path| number(path));
                }
            }
            mended.extend(siblings);
        }
        mended
    }
}

fn is_whole_folder(siblings: &[&Path]) -> bool {
    let entries = parent(siblings[0]).read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| !is_hidden(&entry.file_name())).count() == siblings.len()
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

/// Quicker than `Path::file_name`, which matters in a sort.
fn last_part(path: &Path) -> &OsStr {
    let bytes = path.as_os_str().as_bytes();
    OsStr::from_bytes(&bytes[memchr::memrchr(b'/', bytes).map_or(0, |slash| slash + 1)..])
}

fn is_hidden(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".")
}

/// Names sort by their bytes, but a job's output files by number.
fn rank(name: &OsStr) -> (&OsStr, Option<u64>) {
    output_number(name).map_or((name, None), |number| ("mr-out-0".as_ref(), Some(number)))
}
