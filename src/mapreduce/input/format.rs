//! How a text input is stored: perhaps compressed, perhaps not as UTF-8, or in a form that we refuse.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::compression::Compression;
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

pub struct Format {
    pub compression: Option<Compression>,
    /// None for UTF-8, whose bytes pass untouched.
    pub encoding: Option<&'static Encoding>,
    /// The first block, decompressed and decoded.
    pub head: Vec<u8>,
}

impl Format {
    /// Refuses a file that would pass for lines and give a wrong answer without a word.
    pub fn of(file: &File, name: &Path, encoding: Option<&'static Encoding>) -> Result<Self> {
        let unreadable = cannot("read", name);
        let mut head = first_block(file).map_err(&unreadable)?;
        let compression = compression_of(&head, name);
        if let Some(compression) = compression {
            let whole = BufReader::new(head.as_slice().chain(file));
            let content = first_block(compression.read(Box::new(whole))).map_err(&unreadable)?;
            head = content;
        }
        let compressed = compression.is_some();
        let encoding = Encoding::for_bom(&head).map(|(marked, _)| marked).or(encoding);
        if let Some(format) = foreign_format(&head, &extension(name, compressed), encoding) {
            let verb = if compressed { "holds" } else { "is" };
            let advice = "convert it to text, plain or in gzip, zstd, bzip2, xz or lz4 frames";
            return Err(ErrorKind::Invalid.because(format!("{name:?} {verb} {format}; {advice}")));
        }
        let encoding = encoding.filter(|&encoding| encoding != UTF_8);
        if let Some(encoding) = encoding {
            head = encoding.decode_with_bom_removal(&head).0.into_owned().into_bytes();
        }
        Ok(Self { compression, encoding, head })
    }

    /// Whether a reader can start after any newline byte.
    pub fn can_be_split(&self) -> bool {
        self.compression.is_none() && self.encoding.is_none_or(Encoding::is_ascii_compatible)
    }

    /// Whether the first block suggests that it is read in the wrong encoding.
    pub fn is_garbled(&self) -> bool {
        // The block may end inside a character, which a decoder has then replaced.
        let replaced = |text: &[u8]| memchr::memmem::find(text, "\u{fffd}".as_bytes());
        !is_utf8_text(&self.head)
            || (self.encoding.is_some() && replaced(&self.head).is_some_and(|at| at + 3 < self.head.len()))
    }
}

pub fn decode<'a>(source: impl Read + 'a, encoding: &'static Encoding) -> impl Read + 'a {
    DecodeReaderBytesBuilder::new().encoding(Some(encoding)).build(source)
}

/// In lower case, and for `a.csv.gz` that of `a.csv`.
pub fn extension(name: &Path, compressed: bool) -> String {
    let name = if compressed { name.file_stem().unwrap_or_default().as_ref() } else { name };
    name.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

fn first_block(source: impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::with_capacity(BLOCK_BYTES);
    source.take(BLOCK_BYTES as u64).read_to_end(&mut head)?;
    Ok(head)
}

fn compression_of(head: &[u8], name: &Path) -> Option<Compression> {
    // Text can start with bzip2's three letters too.
    let is_text = || is_utf8_text(head) && extension(name, false) != "bz2";
    Compression::of(head).filter(|&found| found != Compression::Bzip2 || !is_text())
}

fn is_utf8_text(head: &[u8]) -> bool {
    let is_cut = |error: std::str::Utf8Error| error.error_len().is_none() && head.len() == BLOCK_BYTES;
    !head.contains(&0) && str::from_utf8(head).err().is_none_or(is_cut)
}

fn format_by_signature(head: &[u8]) -> Option<&'static str> {
    if let Some((_, format)) = TABLE_SIGNATURES.iter().find(|(signature, _)| head.starts_with(signature)) {
        return Some(format);
    }
    Some(infer::get(head).filter(|known| known.matcher_type() != infer::MatcherType::Text)?.extension())
}

fn foreign_format(head: &[u8], extension: &str, encoding: Option<&'static Encoding>) -> Option<String> {
    if let [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] = head {
        return Some("UTF-32".into());
    }
    // Some signatures are two letters, as in `BMW`, so one counts only beside bytes that no text has.
    // Hive's separators, 1 to 3, and ASCII's own are text.
    let is_binary = encoding.is_none_or(Encoding::is_ascii_compatible)
        && head.iter().fold(false, |found, byte| found | matches!(byte, 0 | 4..=6 | 14..=25));
    let is_among = |list: &str| list.split(' ').any(|listed| listed == extension);
    let known = if is_binary { format_by_signature(head) } else { None };
    let format = match known {
        Some(known) => known,
        None if is_among(FOREIGN_EXTENSIONS) && !head.is_empty() => extension,
        None if is_among(DOUBTFUL_EXTENSIONS) && (is_binary || encoding.is_none()) && !is_utf8_text(head) => {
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
