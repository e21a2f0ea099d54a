//! Finds where CSV records end. Fields are the mapper's business, so the text is never changed.
//!
//! A quote opens a field only after a separator, and a file does not say which one it has. So a
//! line ends a record only if it does in each likely dialect: a doubt costs a cut, not a record.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, BufReader, Seek};

use csv_core::{ReadFieldResult, Reader, ReaderBuilder, Terminator};

use super::lines::count_lines;
use super::split::Split;
use super::text::{BYTE_ORDER_MARK, read_split};
use crate::Result;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::limits::{BLOCK_BYTES, MAX_CONTENT_BYTES, MAX_DOUBTFUL_BYTES, MAX_HEADER_BYTES};
use crate::mapreduce::program::InputUnit;

const SEPARATORS: [u8; 4] = *b",;\t|";

#[derive(Clone, Copy, PartialEq, Eq)]
struct Dialect {
    separator: u8,
    /// Spark writes a quote inside a field as `\"`.
    escape: Option<u8>,
}

impl Dialect {
    fn plain(separator: u8) -> Self {
        Self { separator, escape: None }
    }

    fn with_backslashes(self) -> Self {
        Self { escape: Some(b'\\'), ..self }
    }
}

struct Parser {
    dialect: Dialect,
    reader: Reader,
    in_record: bool,
}

impl Parser {
    fn new(dialect: Dialect) -> Self {
        let mut builder = ReaderBuilder::new();
        builder.delimiter(dialect.separator).escape(dialect.escape).terminator(Terminator::Any(b'\n'));
        Self { dialect, reader: builder.build(), in_record: false }
    }

    /// Whether the record has quotes only around its fields, and doubled within them. Only between records.
    fn fits(&mut self, record: &[u8]) -> bool {
        let mut fits = true;
        let read = self.read_record(record, |field| {
            fits &= match field.trim_ascii_end() {
                [b'"', within @ .., b'"'] => within.split(|&byte| byte != b'"').all(|run| run.len() % 2 == 0),
                bare => !bare.contains(&b'"'),
            };
        });
        // A new reader would take as long as a hundred records.
        self.reader.reset();
        self.in_record = false;
        fits && read == record.len()
    }

    fn read_line(&mut self, line: &[u8]) {
        if self.in_record || line.contains(&b'"') {
            self.read_record(line, |_| {});
        }
    }

    /// Reads up to the end of a record, passes `take` each field as it is written, and gives the bytes read.
    fn read_record<'t>(&mut self, text: &'t [u8], mut take: impl FnMut(&'t [u8])) -> usize {
        let (mut start, mut read, mut unused) = (0, 0, [0; 256]);
        self.in_record = true;
        while self.in_record && read < text.len() {
            let (result, count, _) = self.reader.read_field(&text[read..], &mut unused);
            read += count;
            if let ReadFieldResult::Field { record_end } = result {
                take(&text[start..read - 1]);
                (start, self.in_record) = (read, !record_end);
            }
        }
        read
    }
}

/// How much of `text` comes before its first record: blank lines, and Excel's `sep=;`.
pub fn preamble_length(text: &[u8]) -> usize {
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let is_preamble = |line: &&[u8]| {
        matches!(line.trim_ascii(), [] | [b's', b'e', b'p', b'='] | [b's', b'e', b'p', b'=', _])
    };
    lines.take_while(is_preamble).map(<[u8]>::len).sum::<usize>()
}

/// Of those that occur, the ones that fit the first record best: they divide it, and leave quotes
/// only around its fields. The one that makes most fields is first.
fn likely_separators(head: &[u8]) -> Vec<u8> {
    let head = &head[preamble_length(head)..];
    let mut ranked = Vec::new();
    for separator in SEPARATORS.into_iter().filter(|separator| head.contains(separator)) {
        let (mut fields, mut tidy) = (0, true);
        Parser::new(Dialect::plain(separator)).read_record(head, |field| {
            fields += 1;
            tidy &= !field.contains(&b'"') || matches!(field.trim_ascii_end(), [b'"', .., b'"']);
        });
        ranked.push(((fields > 1, fields > 1 && tidy), fields, separator));
    }
    ranked.sort_by_key(|&(fit, fields, _)| Reverse((fit, fields)));
    let Some(&(best, ..)) = ranked.first() else { return vec![b','] };
    ranked.into_iter().filter(|&(fit, ..)| fit == best).map(|(.., separator)| separator).collect()
}

/// Where the first record ends, if it does within `text`.
pub fn header_length(text: &[u8]) -> Option<usize> {
    let mut parser = Parser::new(Dialect::plain(likely_separators(text)[0]));
    let preamble = preamble_length(text);
    let length = parser.read_record(&text[preamble..], |_| {});
    (!parser.in_record).then_some(preamble + length)
}

/// Up to `count` whole records from the start of `text`. Their fields lack the quotes and spaces around them.
pub fn first_records(text: &[u8], count: usize) -> Vec<Vec<&[u8]>> {
    let mut parser = Parser::new(Dialect::plain(likely_separators(text)[0]));
    let (mut rest, mut records) = (text, Vec::new());
    while records.len() < count {
        let mut fields = Vec::new();
        let length = parser.read_record(rest, |field| match field.trim_ascii() {
            [b'"', within @ .., b'"'] => fields.push(within.trim_ascii()),
            bare => fields.push(bare),
        });
        if parser.in_record {
            break;
        }
        records.push(fields);
        rest = &rest[length..];
    }
    records
}

fn long_record() -> io::Error {
    io::Error::other(format!("a CSV record is over {MAX_CONTENT_BYTES} bytes; a quote may be left open"))
}

/// Starts with the dialects that the first record suggests. That may be a title, and the first
/// quote may come late, so any record can add others.
struct RecordEnds {
    parsers: Vec<Parser>,
    /// The lines since the last record ended, as far as they fit.
    record: Vec<u8>,
    record_bytes: usize,
}

impl RecordEnds {
    fn like(head: &[u8]) -> Self {
        let dialects = likely_separators(head).into_iter().map(Dialect::plain);
        Self { parsers: dialects.map(Parser::new).collect(), record: Vec::new(), record_bytes: 0 }
    }

    /// Takes the next line, and tells whether a record ends with it.
    fn end_with(&mut self, line: &[u8]) -> bool {
        if self.record.is_empty() && memchr::memchr(b'"', line).is_none() {
            return true;
        }
        if self.record.len() < MAX_HEADER_BYTES {
            self.record.extend_from_slice(line);
        }
        self.record_bytes += line.len();
        for parser in &mut self.parsers {
            parser.read_line(line);
        }
        // What the others took for an opening quote was a stray one.
        if self.record_bytes > MAX_DOUBTFUL_BYTES && self.parsers.iter().any(|parser| !parser.in_record) {
            self.parsers.retain(|parser| !parser.in_record);
            self.record.clear();
        }
        while self.parsers.iter().all(|parser| !parser.in_record) {
            let Some(mut parser) = self.overlooked_dialect().map(Parser::new) else {
                self.record.clear();
                self.record_bytes = 0;
                return true;
            };
            for line in self.record.split_inclusive(|&byte| byte == b'\n') {
                parser.read_line(line);
            }
            self.parsers.push(parser);
        }
        false
    }

    /// One that has no parser yet, and that would take a quote of this record otherwise.
    fn overlooked_dialect(&mut self) -> Option<Dialect> {
        let known = || self.parsers.iter().map(|parser| parser.dialect);
        let is_new = |dialect: &Dialect| known().all(|other| other != *dialect);
        let mut opening = None;
        for quote in memchr::memchr_iter(b'"', &self.record) {
            let separator = match self.record[..quote] {
                [.., b'\\'] => match known().map(Dialect::with_backslashes).find(is_new) {
                    Some(escaping) => return Some(escaping),
                    None => continue,
                },
                // Some readers skip a space after the separator.
                [.., separator, b' '] if SEPARATORS.contains(&separator) => b' ',
                [.., separator] if SEPARATORS.contains(&separator) => separator,
                _ => continue,
            };
            opening = opening.or(Some(Dialect::plain(separator)).filter(is_new));
        }
        let opening = opening?;
        let is_explained = self.parsers.iter_mut().any(|parser| parser.fits(&self.record));
        (!is_explained).then_some(opening)
    }
}

/// For a plain file that starts with the clean text `head`: gives the length in which its header is
/// stored, and where each piece of at least `piece` bytes starts.
pub fn find_cuts(whole: &Split, file: &File, head: &[u8], piece: u64) -> io::Result<(u64, Vec<u64>)> {
    let (ends, mut stored) = (whole.line_ends(), BufReader::with_capacity(BLOCK_BYTES, file));
    stored.rewind()?;
    let mut header_bytes = 0;
    for _ in 0..count_lines(&head[..whole.clean_header as usize]) {
        header_bytes += ends.read_line(&mut stored, |_| {})?;
    }
    let (mut records, mut line) = (RecordEnds::like(head), Vec::new());
    let (mut starts, mut place, mut next_cut) = (vec![0], header_bytes, piece);
    while next_cut < whole.size {
        line.clear();
        let length = ends.read_line(&mut stored, |part| {
            if line.len() < MAX_CONTENT_BYTES {
                line.extend_from_slice(part);
            }
        })?;
        if length == 0 {
            break;
        }
        if line.len() >= MAX_CONTENT_BYTES {
            return Err(long_record());
        }
        // A mark would hide a quote that opens the first field.
        let text = line.strip_prefix(BYTE_ORDER_MARK).filter(|_| place == 0).unwrap_or(&line);
        place += length;
        if records.end_with(text) && (next_cut..whole.size).contains(&place) {
            starts.push(place);
            next_cut = place + piece;
        }
    }
    Ok((header_bytes, starts))
}

/// Passes `take` the header followed by some whole records, until none are left.
pub fn read_records(split: &Split, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let header = split.clean_header as usize;
    let (mut text, mut records, mut scanned, mut has_taken) = (Vec::new(), None, header, false);
    read_split(split, InputUnit::Lines, |lines| {
        text.extend_from_slice(lines);
        if text.len() > MAX_CONTENT_BYTES {
            return Err(cannot("read", &split.name)(long_record()));
        }
        let Some(unscanned) = text.get(scanned..) else { return Ok(()) };
        let records = records.get_or_insert_with(|| RecordEnds::like(&text));
        let mut ready = header;
        for line in unscanned.split_inclusive(|&byte| byte == b'\n') {
            scanned += line.len();
            if records.end_with(line) {
                ready = scanned;
            }
        }
        if ready > header {
            take(&text[..ready])?;
            text.drain(header..ready);
            (scanned, has_taken) = (text.len(), true);
        }
        Ok(())
    })?;
    if text.len() > header || !(has_taken || text.is_empty()) {
        take(&text)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::mapreduce::testing::{seeded, splits_of};

    proptest! {
        #![proptest_config(seeded(48))]
        #[test]
        fn every_piece_is_the_header_and_whole_records(
            rows in vec([r#"[a,;\t"\n]{0,4}"#; 3], 1..12),
            separator in prop::sample::select(vec![",", ";", "\t"]),
            ending in prop::sample::select(vec!["\n", "\r\n", "\r"]),
            marked: bool,
            has_header: bool,
            split_size in 1u64..60,
        ) {
            let quote = |field: &str| match field.contains(['"', '\n']) || field.contains(separator) {
                true => format!("\"{}\"", field.replace('"', "\"\"")),
                false => field.to_owned(),
            };
            let row = |fields: [&str; 3]| format!("x{separator}{}\n", fields.map(quote).join(separator));
            let header = if has_header { row(["one, two;", "three\nfour", "five"]) } else { String::new() };
            let rows = Vec::from_iter(rows.iter().map(|fields| row(fields.each_ref().map(String::as_str))));
            let text = header.clone() + &rows.concat();
            let stored = format!("{}{}", if marked { "\u{feff}" } else { "" }, text.replace('\n', ending));

            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, stored).unwrap();
            let splits = splits_of(file.path(), InputUnit::Lines, |job| {
                (job.csv, job.header, job.split_size) = (true, has_header, split_size);
                job.trust_header = has_header;
            });
            let mut expected = rows.iter();
            for split in splits {
                read_records(&split, |piece| {
                    let (first, mut rest) = piece.split_at(split.clean_header as usize);
                    assert_eq!(first, header.as_bytes());
                    while !rest.is_empty() {
                        rest = rest.strip_prefix(expected.next().unwrap().as_bytes()).unwrap();
                    }
                    Ok(())
                })
                .unwrap();
            }
            prop_assert_eq!(expected.next(), None);
        }
    }

    /// Whether a record ends with each line of `text`, in a file that starts with `head`.
    fn ends(head: &str, text: &str) -> Vec<bool> {
        let mut records = RecordEnds::like(head.as_bytes());
        text.split_inclusive('\n').map(|line| records.end_with(line.as_bytes())).collect()
    }

    #[test]
    fn no_record_ends_inside_quotes_that_the_first_record_does_not_foretell() {
        let starts =
            [r#"1, "a"#, r#"1;"a"#, r#"1;"say ""x"",""y"""#, r#""x";""#, r#"1,"say \"hi\""#, r#"1|"say \""#];
        for head in ["id,note\n", "# export; 2020\n", "a;b;c,d\n", "title\n"] {
            for start in starts {
                let text = format!("{start}\nb\nc\"\n2\n");
                assert_eq!(ends(head, &text), [false, false, true, true], "{head:?} {text:?}");
            }
        }
    }

    #[test]
    fn a_stray_quote_costs_the_cuts_of_a_bounded_stretch() {
        let row = format!("1,{}\n", "x".repeat(MAX_DOUBTFUL_BYTES / 4));
        for stray in [r#"0,"C:\a\""#, r#"0,he said; "hello"#] {
            let found = ends("id,note\n", &format!("{stray}\n{}", row.repeat(5)));
            assert_eq!(found, [false, false, false, false, true, true], "{stray:?}");
        }
    }

    #[test]
    fn what_a_quoted_field_holds_costs_no_cut() {
        for record in [r#"1,"a;""b""#, r#"1,"a, ""#, r#"1,"a|",2"#, r#"5" tall,"x""#] {
            assert_eq!(ends("id,note\n", &format!("{record}\n").repeat(3)), [true; 3], "{record:?}");
        }
    }
}
