//! Lists a job's input files: in the order given, and within a folder by name.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use walkdir::os::unix::FileTypeExt;
use walkdir::{DirEntry, WalkDir};

use crate::mapreduce::errors::cannot;
use crate::mapreduce::job::{Job, output_number};
use crate::mapreduce::limits::MAX_SPLITS;
use crate::{ErrorKind, Result};

pub const STANDARD_INPUT: &str = "-";

pub struct Found {
    /// As the user typed it.
    pub name: PathBuf,
    /// Without links. A pipe has none.
    pub path: Option<PathBuf>,
}

/// A name counts once.
pub fn find_files(job: &Job) -> Result<Vec<Found>> {
    let pattern = |text: &String| {
        Pattern::new(text)
            .map_err(|cause| ErrorKind::Invalid.because(format!("include cannot be {text:?}: {cause}")))
    };
    let mut finder = Finder {
        include: job.include.iter().map(pattern).collect::<Result<_>>()?,
        output: job.output.canonicalize().ok(),
        seen: HashSet::new(),
        folder: None,
        found: Vec::new(),
    };
    let inputs = undo_wildcards(&job.inputs);
    if let Some(input) = inputs.iter().find(|input| input.iter().any(|part| part == "_temporary")) {
        log::warn!("{input:?} is read, though _temporary holds the unfinished output of Hadoop or Spark");
    }
    for input in inputs {
        if input.as_os_str() != STANDARD_INPUT {
            finder.walk(input)?;
        } else if finder.seen.insert(input.into()) {
            finder.found.push(Found { name: input.into(), path: None });
        }
    }
    if finder.found.is_empty() && !job.include.is_empty() {
        log::warn!("no file matches --include, so the job has no input");
    }
    Ok(finder.found)
}

struct Finder {
    include: Vec<Pattern>,
    output: Option<PathBuf>,
    seen: HashSet<PathBuf>,
    /// The last file's folder: as named, absolute, and without links. Most files share it.
    folder: Option<[PathBuf; 3]>,
    found: Vec<Found>,
}

impl Finder {
    fn walk(&mut self, input: &Path) -> Result<()> {
        let output = self.output.clone();
        let is_input = |entry: &DirEntry| {
            let is_output = || entry.file_type().is_dir() && entry.path().canonicalize().ok() == output;
            entry.depth() == 0 || !(is_left_out(entry.file_name()) || is_output())
        };
        let walk = WalkDir::new(input).follow_links(true);
        let walk = walk.sort_by(|a, b| rank(last_part(a.path())).cmp(&rank(last_part(b.path()))));
        for entry in walk.into_iter().filter_entry(is_input) {
            match entry {
                Ok(entry) if entry.file_type().is_dir() => {}
                Ok(entry) if self.includes(input, entry.path()) => self.add(entry)?,
                Ok(_) => {}
                Err(error) => {
                    let path = error.path().unwrap_or(input).to_owned();
                    // Links to nowhere, such as editors leave, fail before they are filtered.
                    let unwanted =
                        is_left_out(last_part(&path)) || !(self.includes(input, &path) || path.is_dir());
                    if path == input || !unwanted {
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
        self.include.is_empty() || path == input || self.include.iter().any(matches)
    }

    fn add(&mut self, entry: DirEntry) -> Result<()> {
        let name = entry.path();
        // In a folder a pipe may have no writer, and opening it would wait for ever.
        let is_pipe = entry.file_type().is_fifo() && entry.depth() == 0;
        if !is_pipe && !entry.file_type().is_file() {
            let reason = "is not a regular file, nor a pipe that is named as an input";
            return Err(ErrorKind::Invalid.because(format!("{name:?} {reason}")));
        }
        if self.found.len() == MAX_SPLITS {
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
        // `in/a` and `./in/a` are one name. A link is another, as it is for `cat`.
        if self.seen.insert(full_name) {
            self.found.push(Found { name: name.to_owned(), path });
        }
        Ok(())
    }

    fn folder_of(&mut self, name: &Path) -> io::Result<&[PathBuf; 3]> {
        let named = name.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let folder = match self.folder.take() {
            Some(last) if last[0].as_os_str() == named => last,
            _ => [named.to_owned(), std::path::absolute(named)?, named.canonicalize()?],
        };
        Ok(self.folder.insert(folder))
    }
}

/// Quicker than `Path::file_name`, which matters in a sort.
fn last_part(path: &Path) -> &OsStr {
    let bytes = path.as_os_str().as_bytes();
    OsStr::from_bytes(&bytes[memchr::memrchr(b'/', bytes).map_or(0, |slash| slash + 1)..])
}

fn is_left_out(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".") || is_hadoops_own(name)
}

fn is_hadoops_own(name: &OsStr) -> bool {
    name == "_temporary" || name == "_SUCCESS"
}

/// Names sort by their bytes, but a job's output files by number.
fn rank(name: &OsStr) -> (&OsStr, Option<u64>) {
    output_number(name).map_or((name, None), |number| ("mr-out-0".as_ref(), Some(number)))
}

/// A shell's `out/*` has the same faults as a folder that is read by name, and is mended likewise.
fn undo_wildcards(inputs: &[PathBuf]) -> Vec<&Path> {
    let has_other_input = inputs.iter().any(|path| !is_hadoops_own(last_part(path)));
    let mut mended = Vec::new();
    for siblings in inputs.chunk_by(|a, b| a.parent() == b.parent()) {
        let mut siblings = Vec::from_iter(siblings.iter().map(PathBuf::as_path));
        if has_other_input {
            siblings.retain(|path| !is_hadoops_own(last_part(path)));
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
