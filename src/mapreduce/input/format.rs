//! How a text input is stored: plain, as gzip, or in a form that we refuse.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::GzDecoder;

use crate::mapreduce::errors::cannot;
use crate::{ErrorKind, Result};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const TAR_MAGIC_PLACE: usize = 257;

#[derive(PartialEq)]
pub enum Packing {
    Plain,
    Gzip,
}

/// Refuses a file that would pass for lines and give a wrong answer without a word.
pub fn check_text(file: &File, name: &Path) -> Result<Packing> {
    let stored = head(file).map_err(cannot("read", name))?;
    let (packing, verb, content) = if stored.starts_with(GZIP_MAGIC) {
        let whole = BufReader::new(stored.as_slice().chain(file));
        (Packing::Gzip, "holds", head(gunzip(whole)).map_err(cannot("read", name))?)
    } else {
        (Packing::Plain, "is", stored)
    };
    let Some(format) = foreign_format(&content) else {
        return Ok(packing);
    };
    Err(ErrorKind::Invalid
        .because(format!("{name:?} {verb} {format}; convert it to UTF-8 text, plain or gzip")))
}

fn head(source: impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    source.take(512).read_to_end(&mut head)?;
    Ok(head)
}

fn foreign_format(head: &[u8]) -> Option<&'static str> {
    match head {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Some("UTF-16"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Some("a zstd file"),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some("an xz file"),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y', ..] => Some("a bzip2 file"),
        [b'P', b'K', 3, 4, ..] => Some("a zip archive"),
        _ if head.starts_with(GZIP_MAGIC) => Some("another gzip file"),
        _ => {
            let rest = head.get(TAR_MAGIC_PLACE..)?;
            (rest.starts_with(b"ustar\0") || rest.starts_with(b"ustar  \0")).then_some("a tar archive")
        }
    }
}

pub fn gunzip(stored: impl BufRead) -> impl Read {
    Gzip(Some(GzDecoder::new(stored)))
}

/// Every member of a gzip file. Like gzip, and unlike `MultiGzDecoder`, it allows zero padding.
struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(out)?;
            if count > 0 || out.is_empty() {
                return Ok(count);
            }
            let rest = member.get_mut();
            while rest.fill_buf()?.first() == Some(&0) {
                rest.consume(1);
            }
            if rest.fill_buf()?.is_empty() {
                self.0 = None;
            } else if let Some(done) = self.0.take() {
                self.0 = Some(GzDecoder::new(done.into_inner()));
            }
        }
        Ok(0)
    }
}
