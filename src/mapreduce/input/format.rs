//! How a text input is stored: perhaps compressed, perhaps not as UTF-8, or in a form that we refuse.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::UTF_8;

use super::compression::{Decompressor, Signature};
use super::lines::{LineEnds, ends_lines_with_returns};
use super::text::BYTE_ORDER_MARK;
use crate::mapreduce::encoding::Encoding;
use crate::mapreduce::errors::cannot;
use crate::mapreduce::limits::BLOCK_BYTES;
use crate::{ErrorKind, Result};

/// Formats that we do not read. Several have no signature, and a short file of theirs can pass for text.
const FOREIGN_EXTENSIONS: &str = "7z arrow avro deflate feather lz lzma lzo lzo_deflate orc parquet snappy sqlite sqlite3 tlz xls xlsx zip";

/// Text has these names too. Hadoop's `.lz4` is here, since it is not the lz4 program's format.
const DOUBTFUL_EXTENSIONS: &str = "br bz2 db gz lz4 pdf seq sz tar tgz txz xz z zlib zst zstd zz";

/// Hive and Hadoop give these no extension, and `infer` does not know them.
const TABLE_SIGNATURES: [(&[u8], &str); 4] =
    [(b"PAR1", "parquet"), (b"ORC", "orc"), (b"Obj\x01", "avro"), (b"SEQ\x06", "SequenceFile")];

pub struct FileFormat {
    pub compressed: bool,
    pub encoding: Encoding,
    /// Whether a CR alone ends a line.
    pub ends_at_returns: bool,
    /// The start of the file, decompressed.
    head: Vec<u8>,
    is_all: bool,
}

impl FileFormat {
    pub fn as_stored() -> Self {
        Self {
            compressed: false,
            encoding: Encoding::Bytes,
            ends_at_returns: false,
            head: Vec::new(),
            is_all: false,
        }
    }

    /// Looks at the first `head_bytes`. A format that we do not read is refused here, by its name,
    /// since the advice to name an encoding would not help.
    pub fn of(file: &File, name: &Path, named: Encoding, head_bytes: usize) -> Result<Self> {
        let unreadable = cannot("read", name);
        let mut head = first_bytes(file, head_bytes).map_err(&unreadable)?;
        let compressed = is_compressed(&head, name);
        if compressed {
            head = Decompressor::new(file)
                .and_then(|text| first_bytes(text, head_bytes))
                .map_err(&unreadable)?;
        }
        let is_all = head.len() < head_bytes;
        let Encoding::Text(named) = named else {
            return Ok(Self { compressed, encoding: Encoding::Bytes, ends_at_returns: false, head, is_all });
        };
        let encoding = encoding_rs::Encoding::for_bom(&head).map_or(named, |(marked, _)| marked);
        if let Some(format) = foreign_format(&head, &extension(name, compressed), encoding) {
            let verb = if compressed { "holds" } else { "is" };
            let advice = "convert it to text, plain or in gzip, zstd, bzip2, xz or lz4 frames, \
                          or choose other files with --include";
            return Err(ErrorKind::Invalid.because(format!("{name:?} {verb} {format}; {advice}")));
        }
        let ends_at_returns = if encoding.is_ascii_compatible() {
            ends_lines_with_returns(&head)
        } else {
            ends_lines_with_returns(encoding.decode(&head).0.as_bytes())
        };
        Ok(Self { compressed, encoding: Encoding::Text(encoding), ends_at_returns, head, is_all })
    }

    pub fn can_be_split(&self) -> bool {
        !self.compressed && self.encoding.is_ascii_compatible()
    }

    /// The start of the text as a mapper gets it, but not checked.
    pub fn clean_head(&self) -> Vec<u8> {
        let mut text = match self.encoding {
            Encoding::Text(encoding) => {
                encoding.decode_without_bom_handling(&self.head).0.into_owned().into()
            }
            Encoding::Bytes => self.head.clone(),
        };
        if self.is_all && text.last().is_some_and(|&last| last != b'\n') {
            text.push(b'\n');
        }
        let text = LineEnds::new(self.ends_at_returns).normalize(&mut text);
        text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).to_vec()
    }
}

/// In lower case, and for `a.csv.gz` that of `a.csv`.
pub fn extension(name: &Path, compressed: bool) -> String {
    let name = if compressed { name.file_stem().unwrap_or_default().as_ref() } else { name };
    name.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

fn first_bytes(source: impl Read, count: usize) -> io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(BLOCK_BYTES);
    source.take(count as u64).read_to_end(&mut head)?;
    Ok(head)
}

fn is_compressed(head: &[u8], name: &Path) -> bool {
    // Text can start with bzip2's three letters too.
    let is_text = || is_utf8_text(head) && extension(name, false) != "bz2";
    Signature::of(head).is_some_and(|found| found != Signature::Bzip2 || !is_text())
}

fn is_utf8_text(head: &[u8]) -> bool {
    let is_cut = |error: std::str::Utf8Error| error.error_len().is_none() && head.len() >= BLOCK_BYTES;
    !head.contains(&0) && str::from_utf8(head).err().is_none_or(is_cut)
}

fn format_by_signature(head: &[u8]) -> Option<&'static str> {
    if let Some((_, format)) = TABLE_SIGNATURES.iter().find(|(signature, _)| head.starts_with(signature)) {
        return Some(format);
    }
    Some(infer::get(head).filter(|known| known.matcher_type() != infer::MatcherType::Text)?.extension())
}

fn foreign_format(head: &[u8], extension: &str, encoding: &'static encoding_rs::Encoding) -> Option<String> {
    if let [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] = head {
        return Some("UTF-32".into());
    }
    // Some signatures are two letters, as in `BMW`, so one counts only beside bytes that no text has.
    // Hive's separators, 1 to 3, and ASCII's own are text.
    let is_binary = encoding.is_ascii_compatible()
        && head.iter().fold(false, |found, byte| found | matches!(byte, 0 | 4..=6 | 14..=25));
    let is_among = |list: &str| list.split(' ').any(|listed| listed == extension);
    let known = if is_binary { format_by_signature(head) } else { None };
    let format = match known {
        Some(known) => known,
        None if is_among(FOREIGN_EXTENSIONS) && !head.is_empty() => extension,
        None if is_among(DOUBTFUL_EXTENSIONS) && (is_binary || encoding == UTF_8) && !is_utf8_text(head) => {
            return Some(format!("a {extension} file of a kind that yfs does not read"));
        }
        None => return None,
    };
    Some(match format {
        "gz" => "another gzip file".into(),
        "tar" | "zip" => format!("a {format} archive"),
        _ => format!("in the {format} format"),
    })
}
