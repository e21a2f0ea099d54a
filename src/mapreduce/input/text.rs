//! Reads a split as clean text: decompressed, decoded, without a byte order mark, every line ending in LF.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use memchr::{memchr, memmem, memrchr};

use super::compression::Compression;
use super::format::decode;
use super::split::Split;
use crate::Result;
use crate::mapreduce::encoding::encoding_named;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::limits::{BLOCK_BYTES, MAX_CONTENT_BYTES};
use crate::mapreduce::program::Reading;

/// Passes the split's content to `take`: once, or for `Lines` a block at a time.
pub fn read_split(split: &Split, reading: Reading, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let unreadable = cannot("read", &split.name);
    let file = File::open(&split.path).map_err(&unreadable)?;
    let mut source = open(split, &file).map_err(&unreadable)?;
    if let Some(label) = &split.encoding {
        source = Box::new(decode(source, encoding_named(label)?));
    }
    let mut buffer = Vec::with_capacity(BLOCK_BYTES);
    let mut at_start = split.start == 0 || split.header > 0;
    loop {
        let searched = buffer.len();
        let mut block = source.by_ref().take(BLOCK_BYTES as u64);
        let at_end = block.read_to_end(&mut buffer).map_err(&unreadable)? < BLOCK_BYTES;
        if buffer.len() > MAX_CONTENT_BYTES {
            let unit = if reading == Reading::Lines { "a line" } else { "its content" };
            let cause = format!("{unit} is over {MAX_CONTENT_BYTES} bytes");
            return Err(unreadable(io::Error::other(cause)));
        }
        if reading != Reading::WholeBytes {
            if std::mem::take(&mut at_start) && buffer.starts_with("\u{feff}".as_bytes()) {
                buffer.drain(..3);
            }
            if at_end && buffer.last().is_some_and(|&last| last != b'\n') {
                buffer.push(b'\n');
            }
        }
        let ready = match reading {
            Reading::Lines => memrchr(b'\n', &buffer[searched..]).map(|last| searched + last + 1),
            _ => at_end.then_some(buffer.len()),
        };
        if let Some(ready) = ready {
            let content = &mut buffer[..ready];
            take(if reading == Reading::WholeBytes { content } else { drop_returns(content) })?;
            buffer.drain(..ready);
        }
        if at_end {
            return split.check_unchanged(&file);
        }
    }
}

fn open<'a>(split: &Split, mut file: &'a File) -> io::Result<Box<dyn Read + 'a>> {
    if split.compressed {
        let mut stored = BufReader::with_capacity(BLOCK_BYTES, file);
        let compression = Compression::of(stored.fill_buf()?);
        return Ok(compression
            .ok_or_else(|| io::Error::other("it changed while the job ran"))?
            .read(Box::new(stored)));
    }
    // Files under /proc claim a size of 0, so a whole file is read to its real end.
    if (split.start, split.end) == (0, split.size) {
        return Ok(Box::new(file));
    }
    let mut header = vec![0; split.header as usize];
    file.read_exact(&mut header)?;
    let start = line_start(file, split.start)?;
    let end = line_start(file, split.end)?;
    file.seek(SeekFrom::Start(start))?;
    Ok(Box::new(io::Cursor::new(header).chain(file.take(end.saturating_sub(start)))))
}

/// Where the first line at or after `offset` starts.
fn line_start(mut file: &File, offset: u64) -> io::Result<u64> {
    let Some(before) = offset.checked_sub(1) else {
        return Ok(0);
    };
    file.seek(SeekFrom::Start(before))?;
    Ok(before + BufReader::new(file).skip_until(b'\n')? as u64)
}

/// Turns CRLF into LF, in place.
fn drop_returns(text: &mut [u8]) -> &[u8] {
    let Some(mut kept) = memchr(b'\r', text) else {
        return text;
    };
    let line_end = memmem::Finder::new(b"\r\n");
    let mut from = kept;
    while from < text.len() {
        let until = line_end.find(&text[from..]).map_or(text.len(), |found| from + found);
        text.copy_within(from..until, kept);
        kept += until - from;
        from = until + 1;
    }
    &text[..kept]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::mapreduce::testing::{seeded, splits_of};

    proptest! {
        #![proptest_config(seeded(200))]
        #[test]
        fn splits_of_any_size_add_up_to_the_clean_text(
            body in "(a|é|\r|\n|\r\n){0,30}",
            marked: bool,
            long: bool,
            split_size in 1u64..20,
        ) {
            let padding = if long { BLOCK_BYTES - 20 } else { 0 };
            let text = "x".repeat(padding) + &body;
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, format!("{}{text}", if marked { "\u{feff}" } else { "" })).unwrap();
            let split_size = split_size + padding as u64;

            let ended = if text.is_empty() || text.ends_with('\n') { text } else { text + "\n" };
            for reading in [Reading::Lines, Reading::WholeText] {
                let mut read = Vec::new();
                for split in splits_of(file.path(), reading, |job| job.split_size = split_size) {
                    read_split(&split, reading, |lines| {
                        assert!(lines.last().is_none_or(|&last| last == b'\n'));
                        read.extend_from_slice(lines);
                        Ok(())
                    })
                    .unwrap();
                }
                prop_assert_eq!(String::from_utf8(read).unwrap(), ended.replace("\r\n", "\n"));
            }
        }
    }
}
