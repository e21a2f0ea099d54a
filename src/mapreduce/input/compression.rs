//! Reads every frame of a compressed file. A frame that is cut short or damaged is an error, and so
//! is anything but padding between or after the frames, since it may be data.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use lzma_rust2::XzReader;
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::mapreduce::limits::{BLOCK_BYTES, MAX_WINDOW_BYTES};

/// What tapes, block devices, old transfers and editors add. No frame starts with one of these.
const PADDING: &[u8] = b"\0\xff\x1a\r\n ";

/// The text in a block of what `lz4 -l` writes, and the most that this can be stored in.
const LEGACY_BLOCK_BYTES: usize = 8 << 20;
const MAX_LEGACY_STORED_BYTES: usize = LEGACY_BLOCK_BYTES + LEGACY_BLOCK_BYTES / 255 + 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signature {
    Bzip2,
    Gzip,
    Lz4,
    LegacyLz4,
    /// A frame without text, which zstd and lz4 share.
    Skippable,
    Xz,
    Zstd,
}

impl Signature {
    const LONGEST: u64 = 6;

    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [b'B', b'Z', b'h', ..] => Some(Self::Bzip2),
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x04, 0x22, 0x4d, 0x18, ..] => Some(Self::Lz4),
            [0x02, 0x21, 0x4c, 0x18, ..] => Some(Self::LegacyLz4),
            [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Skippable),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

type Stored<'a> = BufReader<&'a File>;

/// The file, which is inside the decoder of its current frame.
pub enum Decompressor<'a> {
    Bzip2(BzDecoder<Stored<'a>>),
    Gzip(Box<GzDecoder<Stored<'a>>>),
    Lz4(Box<lz4_flex::frame::FrameDecoder<Stored<'a>>>),
    LegacyLz4(Stored<'a>, Cursor<Vec<u8>>),
    Xz(Box<XzReader<Stored<'a>>>),
    Zstd(Stored<'a>, Box<FrameDecoder>),
    Ended,
}

impl<'a> Decompressor<'a> {
    pub fn new(mut file: &'a File) -> io::Result<Self> {
        file.rewind()?;
        Self::at_next_frame(BufReader::with_capacity(BLOCK_BYTES, file))
    }

    fn at_next_frame(mut stored: Stored<'a>) -> io::Result<Self> {
        loop {
            // Unlike `fill_buf`, it retries when interrupted. A caller that retried would find the file ended.
            let Some(first) = stored.by_ref().bytes().next().transpose()? else { return Ok(Self::Ended) };
            if PADDING.contains(&first) {
                continue;
            }
            stored.seek_relative(-1)?;
            return Ok(match Signature::of(&peek(&mut stored, Signature::LONGEST)?) {
                None => return Err(io::Error::other("something else follows its last compressed frame")),
                Some(Signature::Skippable) => {
                    stored.seek_relative(4)?;
                    let length = read_length(&mut stored)? as u64;
                    if io::copy(&mut stored.by_ref().take(length), &mut io::sink())? < length {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                    continue;
                }
                Some(Signature::Bzip2) => Self::Bzip2(BzDecoder::new(stored)),
                Some(Signature::Gzip) => Self::Gzip(GzDecoder::new(stored).into()),
                Some(Signature::Lz4) => Self::Lz4(lz4_flex::frame::FrameDecoder::new(stored).into()),
                Some(Signature::LegacyLz4) => {
                    stored.seek_relative(4)?;
                    Self::LegacyLz4(stored, Cursor::default())
                }
                Some(Signature::Xz) => {
                    // The decoder's own tables take less than the mebibyte that is added.
                    let kibibytes = (MAX_WINDOW_BYTES >> 10) + 1024;
                    Self::Xz(XzReader::new_mem_limit(stored, true, kibibytes).into())
                }
                Some(Signature::Zstd) => {
                    let mut frame = Box::new(FrameDecoder::new());
                    frame.set_max_window_size(MAX_WINDOW_BYTES.into());
                    frame.reset(&mut stored).map_err(io::Error::other)?;
                    Self::Zstd(stored, frame)
                }
            });
        }
    }
}

impl Read for Decompressor<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = match self {
                Self::Bzip2(frame) => frame.read(out),
                Self::Gzip(frame) => frame.read(out),
                Self::Lz4(frame) => frame.read(out),
                Self::LegacyLz4(stored, block) => read_legacy_lz4(stored, block, out),
                Self::Xz(frame) => frame.read(out),
                Self::Zstd(stored, frame) => read_zstd(stored, frame, out),
                Self::Ended => Ok(0),
            }?;
            if count > 0 || out.is_empty() {
                return Ok(count);
            }
            *self = Self::at_next_frame(match std::mem::replace(self, Self::Ended) {
                Self::Bzip2(frame) => frame.into_inner(),
                Self::Gzip(frame) => frame.into_inner(),
                Self::Lz4(frame) => frame.into_inner(),
                Self::Xz(frame) => frame.into_inner(),
                Self::LegacyLz4(stored, _) | Self::Zstd(stored, _) => stored,
                Self::Ended => return Ok(0),
            })?;
        }
    }
}

/// Such a frame has no end mark. It ends where the next length is none that a block can have.
fn read_legacy_lz4(stored: &mut Stored, block: &mut Cursor<Vec<u8>>, out: &mut [u8]) -> io::Result<usize> {
    while block.fill_buf()?.is_empty() {
        let length = peek(stored, 4)?.first_chunk().map_or(0, |&length| u32::from_le_bytes(length) as usize);
        if !(1..=MAX_LEGACY_STORED_BYTES).contains(&length) {
            return Ok(0);
        }
        let mut packed = vec![0; read_length(stored)?];
        stored.read_exact(&mut packed)?;
        let mut text = vec![0; LEGACY_BLOCK_BYTES];
        let length = lz4_flex::block::decompress_into(&packed, &mut text).map_err(io::Error::other)?;
        text.truncate(length);
        *block = Cursor::new(text);
    }
    block.read(out)
}

fn read_zstd(stored: &mut impl Read, frame: &mut FrameDecoder, out: &mut [u8]) -> io::Result<usize> {
    while frame.can_collect() == 0 && !frame.is_finished() {
        frame.decode_blocks(&mut *stored, BlockDecodingStrategy::UptoBlocks(1)).map_err(io::Error::other)?;
    }
    // The decoder leaves this comparison to its caller.
    let is_wrong = |sum| Some(sum) != frame.get_calculated_checksum();
    if frame.can_collect() == 0 && frame.get_checksum_from_data().is_some_and(is_wrong) {
        return Err(io::Error::other("a zstd frame has the wrong checksum"));
    }
    frame.read(out)
}

/// The next `count` bytes, unless the file ends first.
fn peek(stored: &mut Stored, count: u64) -> io::Result<Vec<u8>> {
    let mut next = Vec::new();
    stored.take(count).read_to_end(&mut next)?;
    stored.seek_relative(-(next.len() as i64))?;
    Ok(next)
}

fn read_length(stored: &mut Stored) -> io::Result<usize> {
    let mut length = [0; 4];
    stored.read_exact(&mut length)?;
    Ok(u32::from_le_bytes(length) as usize)
}
