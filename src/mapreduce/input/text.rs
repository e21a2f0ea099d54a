//! Reads a split as clean text: decompressed, decoded and checked, without a byte order mark, every
//! line ending in LF.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};

use encoding_rs::{Decoder, DecoderResult};

use super::compression::Decompressor;
use super::lines::{count_lines, last_line};
use super::split::Split;
use crate::mapreduce::encoding::Encoding;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::limits::{BLOCK_BYTES, MAX_CONTENT_BYTES};
use crate::mapreduce::program::InputUnit;
use crate::{Error, ErrorKind, Result};

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Passes the split's content to `take`: once, or for `Lines` a block at a time.
pub fn read_split(split: &Split, unit: InputUnit, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let unreadable = cannot("read", &split.name);
    let file = &File::open(&split.path).map_err(&unreadable)?;
    if unit == InputUnit::WholeBytes {
        let mut content = Vec::new();
        file.take(MAX_CONTENT_BYTES as u64 + 1).read_to_end(&mut content).map_err(&unreadable)?;
        check_length(&content, unit).map_err(&unreadable)?;
        take(&content)?;
        return split.check_unchanged(file);
    }
    // Files under /proc claim a size of 0, so a whole file is read to its real end.
    let is_whole = (split.start, split.end) == (0, split.size);
    let fault = if is_whole {
        read_whole(split, file, unit, &mut take)?
    } else {
        read_piece(split, file, &mut take)?
    };
    split.check_unchanged(file)?;
    match fault {
        Some(_) => Err(first_fault(split, file)?),
        None => Ok(()),
    }
}

/// A byte that is no text, and what came between the last lines that were taken and it.
struct BadByte {
    is_nul: bool,
    before: Vec<u8>,
}

type Take<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

fn read_whole(split: &Split, file: &File, unit: InputUnit, take: Take) -> Result<Option<BadByte>> {
    if !split.compressed {
        return read_text(split, file, true, unit, take);
    }
    read_text(split, Decompressor::new(file).map_err(cannot("read", &split.name))?, true, unit, take)
}

fn read_piece(split: &Split, mut file: &File, take: Take) -> Result<Option<BadByte>> {
    if let Some(fault) = read_text(split, file.take(split.header), true, InputUnit::Lines, take)? {
        return Ok(Some(fault));
    }
    let unreadable = cannot("read", &split.name);
    let start = line_start(split, file, split.start).map_err(&unreadable)?;
    let end = line_start(split, file, split.end).map_err(&unreadable)?;
    file.seek(SeekFrom::Start(start)).map_err(&unreadable)?;
    read_text(split, file.take(end.saturating_sub(start)), start == 0, InputUnit::Lines, take)
}

/// Where the first line at or after `offset` starts.
fn line_start(split: &Split, file: &File, offset: u64) -> io::Result<u64> {
    let Some(before) = offset.checked_sub(1) else {
        return Ok(0);
    };
    let mut stored = BufReader::new(file);
    stored.seek(SeekFrom::Start(before))?;
    Ok(before + split.line_ends().read_line(&mut stored, |_| {})?)
}

fn read_text(
    split: &Split,
    mut source: impl Read,
    mut at_start: bool,
    unit: InputUnit,
    take: Take,
) -> Result<Option<BadByte>> {
    let (unreadable, ends) = (cannot("read", &split.name), split.line_ends());
    let mut decoder = match Encoding::named(Some(&split.encoding))? {
        Encoding::Text(encoding) => Some(encoding.new_decoder_without_bom_handling()),
        Encoding::Bytes => None,
    };
    let (mut block, mut text) = (Vec::with_capacity(BLOCK_BYTES), Vec::new());
    loop {
        block.clear();
        source.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut block).map_err(&unreadable)?;
        let at_end = block.len() < BLOCK_BYTES;
        // The last byte may be a CR that waited for the next.
        let searched = text.len().saturating_sub(1);
        if let Some(decoder) = &mut decoder {
            if let Some(fault) = decode(decoder, &block, at_end, &mut text) {
                return Ok(Some(fault));
            }
        } else {
            text.extend_from_slice(&block);
        }
        check_length(&text, unit).map_err(&unreadable)?;
        if std::mem::take(&mut at_start) && text.starts_with(BYTE_ORDER_MARK) {
            text.drain(..BYTE_ORDER_MARK.len());
        }
        if at_end && text.last().is_some_and(|&last| last != b'\n') {
            text.push(b'\n');
        }
        let ready = match unit {
            InputUnit::Lines => ends.whole_lines(&text[searched..]).map(|length| searched + length),
            _ => at_end.then_some(text.len()),
        };
        if let Some(ready) = ready {
            take(ends.normalize(&mut text[..ready]))?;
            text.drain(..ready);
        }
        if at_end {
            return Ok(None);
        }
    }
}

/// Reads the file from its start, so that the message is the same however it was cut.
fn first_fault(split: &Split, mut file: &File) -> Result<Error> {
    let Split { name, encoding, .. } = split;
    file.rewind().map_err(cannot("read", name))?;
    let mut line = 1;
    let mut count = |lines: &[u8]| {
        line += count_lines(lines);
        Ok(())
    };
    let Some(mut fault) = read_whole(split, file, InputUnit::Lines, &mut count)? else {
        return Ok(split.changed());
    };
    let before = split.line_ends().normalize(&mut fault.before);
    line += count_lines(before);
    let column = String::from_utf8_lossy(last_line(before)).chars().count() + 1;
    let (what, likely) = if fault.is_nul { ("a NUL", "utf-16le") } else { ("an invalid byte", "latin1") };
    Ok(ErrorKind::Invalid.because(format!(
        "{name:?} is not {encoding} text: line {line} has {what} in column {column}; name its encoding, as in \
         --encoding {likely}, or pass it unchecked with --encoding bytes"
    )))
}

/// Appends `block` to `text`, as UTF-8.
fn decode(decoder: &mut Decoder, block: &[u8], at_end: bool, text: &mut Vec<u8>) -> Option<BadByte> {
    let most = decoder.max_utf8_buffer_length_without_replacement(block.len()).expect("a block is small");
    let mut decoded = String::with_capacity(most);
    let (result, _) = decoder.decode_to_string_without_replacement(block, &mut decoded, at_end);
    let nul = memchr::memchr(0, decoded.as_bytes());
    text.extend_from_slice(&decoded.as_bytes()[..nul.unwrap_or(decoded.len())]);
    if nul.is_none() && result == DecoderResult::InputEmpty {
        return None;
    }
    Some(BadByte { is_nul: nul.is_some(), before: std::mem::take(text) })
}

fn check_length(content: &[u8], unit: InputUnit) -> io::Result<()> {
    if content.len() <= MAX_CONTENT_BYTES {
        return Ok(());
    }
    let unit = if unit == InputUnit::Lines { "a line" } else { "its content" };
    Err(io::Error::other(format!("{unit} is over {MAX_CONTENT_BYTES} bytes")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::mapreduce::input::lines::ends_lines_with_returns;
    use crate::mapreduce::testing::{seeded, splits_of};

    fn read_all(stored: &[u8], unit: InputUnit, encoding: &str, split_size: u64) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, stored).unwrap();
        let mut read = Vec::new();
        for split in splits_of(file.path(), unit, |job| {
            (job.encoding, job.split_size) = (Some(encoding.into()), split_size);
        }) {
            read_split(&split, unit, |lines| {
                assert!(lines.last().is_none_or(|&last| last == b'\n'));
                read.extend_from_slice(lines);
                Ok(())
            })?;
        }
        Ok(String::from_utf8(read).unwrap())
    }

    #[test]
    fn a_return_ends_lines_only_in_a_file_whose_lines_end_so() {
        for (stored, expected) in [
            ("a\rb\r\rc", "a\nb\n\nc\n"),
            ("\"a\nb\nc\",1\rd,2\r", "\"a\nb\nc\",1\nd,2\n"),
            ("5\" tall\rb\r", "5\" tall\nb\n"),
            ("GET /a\rb\nGET /c\n", "GET /a\rb\nGET /c\n"),
            ("\"a\rb\rc\",1\n", "\"a\rb\rc\",1\n"),
            ("a\r\r\nb\r\r\n", "a\r\nb\r\n"),
        ] {
            assert_eq!(read_all(stored.as_bytes(), InputUnit::Lines, "utf-8", 3).unwrap(), expected);
        }
    }

    proptest! {
        #![proptest_config(seeded(200))]
        #[test]
        fn splits_of_any_size_add_up_to_the_clean_text(
            body in "(a|é|\r|\n|\r\n|\n\u{feff}){0,30}",
            marked: bool,
            long: bool,
            split_size in 1u64..20,
        ) {
            let padding = if long { BLOCK_BYTES - 20 } else { 0 };
            let text = "x".repeat(padding) + &body;
            let stored = format!("{}{text}", if marked { "\u{feff}" } else { "" });
            let ended = if text.is_empty() || text.ends_with('\n') { text } else { text + "\n" };
            let as_bytes = ended.replace("\r\n", "\n");
            let at_returns = ends_lines_with_returns(&stored.as_bytes()[..stored.len().min(BLOCK_BYTES)]);
            let as_text = as_bytes.replace('\r', if at_returns { "\n" } else { "\r" });
            for unit in [InputUnit::Lines, InputUnit::WholeText] {
                let read = |encoding| read_all(stored.as_bytes(), unit, encoding, split_size + padding as u64);
                prop_assert_eq!(&read("utf-8").unwrap(), &as_text);
                prop_assert_eq!(&read("bytes").unwrap(), &as_bytes);
            }
        }

        #[test]
        fn the_first_fault_is_named_however_the_file_is_cut(
            lines in prop::collection::vec("(a|é){1,3}", 2..9),
            ending in "\r|\n|\r\n",
            column in 1usize..4,
            fault in prop::sample::select(vec![&b"\0"[..], b"\xe9\n\0", b"\xc3"]),
            split_size in 1u64..40,
        ) {
            let stored = [(lines.join(&ending) + &ending).as_bytes(), "é".repeat(column - 1).as_bytes(), fault].concat();
            let error = read_all(&stored, InputUnit::Lines, "utf-8", split_size).unwrap_err().to_string();
            let what = if fault == b"\0" { "a NUL" } else { "an invalid byte" };
            let place = format!("line {} has {what} in column {column};", lines.len() + 1);
            prop_assert!(error.contains(&place), "{}", error);
        }
    }
}
